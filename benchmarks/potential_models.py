"""Interatomic potentials, which give energies and, by autograd, forces. Needs torch and PyG.

The host supplies the neighbour list. The builders that name a package need that package too.
"""

import math
from collections.abc import Callable
from typing import TypeVar
from unittest import mock

import torch
from torch import Tensor, nn
from torch_geometric import nn as gnn

from benchmarks.workloads import Inputs, Workload, mlp
from benchmarks.zoo_models import neighbour_edges

CUTOFF, ELEMENTS = 6.0, 3


def atoms(count: int, neighbours: int) -> Inputs:
    """A shaken cubic lattice: positions, elements and edges."""
    steps = torch.arange(math.ceil(count ** (1 / 3)), dtype=torch.get_default_dtype())
    positions = 1.7 * torch.cartesian_prod(steps, steps, steps)[:count] + 0.4 * torch.rand(count, 3)
    elements = torch.randint(1, ELEMENTS + 1, (count,))
    return positions, elements, neighbour_edges(positions, neighbours)


class WithForces(nn.Module):
    def __init__(self, energy: nn.Module) -> None:
        super().__init__()
        self.energy = energy

    def forward(self, positions: Tensor, elements: Tensor, edges: Tensor) -> Inputs:
        with torch.enable_grad():
            positions = positions.detach().requires_grad_()
            energy = self.energy(positions, elements, edges)
            (slope,) = torch.autograd.grad(energy.sum(), positions)
        return -slope, energy.detach()


class SchNet(nn.Module):
    """PyG's, without its own search for neighbours."""

    def __init__(self, **sizes: int) -> None:
        super().__init__()
        self.network = gnn.SchNet(**{"num_interactions": 3} | sizes, cutoff=CUTOFF)

    def forward(self, positions: Tensor, elements: Tensor, edges: Tensor) -> Tensor:
        net, distances = self.network, (positions[edges[0]] - positions[edges[1]]).norm(dim=-1)
        x, basis = net.embedding(elements), net.distance_expansion(distances)
        for interaction in net.interactions:
            x = x + interaction(x, edges, distances, basis)
        return net.lin2(net.act(net.lin1(x))).sum(0)


class _PaiNNLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.filters, self.mix = nn.Linear(20, 3 * width), nn.Linear(width, 2 * width, bias=False)
        self.context = mlp(width, width, 3 * width, activation=nn.SiLU)
        self.update = mlp(2 * width, width, 3 * width, activation=nn.SiLU)

    def forward(
        self, s: Tensor, v: Tensor, edges: Tensor, basis: Tensor, fade: Tensor, direction: Tensor
    ) -> Inputs:
        other, own = edges[0], edges[1]
        to_s, along, of_v = (self.filters(basis) * fade * self.context(s)[other]).chunk(3, -1)
        to_v = along[:, None] * direction[..., None] + of_v[:, None] * v[other]
        s = s + torch.zeros_like(s).index_add_(0, own, to_s)
        v = v + torch.zeros_like(v).index_add_(0, own, to_v)
        left, right = self.mix(v).chunk(2, -1)
        lengths = (left.pow(2).sum(1) + 1e-8).sqrt()
        shift, gate, weight = self.update(torch.cat([s, lengths], -1)).chunk(3, -1)
        return s + shift + weight * (left * right).sum(1), v + gate[:, None] * right


class PaiNN(nn.Module):
    def __init__(self, width: int = 128, depth: int = 3) -> None:
        super().__init__()
        self.embedding = nn.Embedding(10, width)
        self.layers = nn.ModuleList(_PaiNNLayer(width) for _ in range(depth))
        self.head = mlp(width, width // 2, 1, activation=nn.SiLU)
        self.register_buffer("centres", torch.linspace(0, CUTOFF, 20))

    def forward(self, positions: Tensor, elements: Tensor, edges: Tensor) -> Tensor:
        offset = positions[edges[0]] - positions[edges[1]]
        distance = offset.norm(dim=1, keepdim=True)
        basis = torch.exp(-5 * (distance - self.centres) ** 2)
        fade = 0.5 * (torch.cos(distance * math.pi / CUTOFF) + 1)
        s = self.embedding(elements)
        v = s.new_zeros(s.size(0), 3, s.size(1))
        for layer in self.layers:
            s, v = layer(s, v, edges, basis, fade, offset / distance)
        return self.head(s).sum(0)


class Mace(nn.Module):
    """The blocks of mace-torch's own model."""

    def __init__(self, channels: int = 64) -> None:
        super().__init__()
        with torch.serialization.safe_globals([slice]):
            import e3nn

            e3nn.set_optimization_defaults(jit_script_fx=False)
            from e3nn import o3
            from mace import modules

        block = modules.RealAgnosticResidualInteractionBlock
        self.register_buffer("kinds", torch.arange(1, ELEMENTS + 1))
        self.network = modules.MACE(
            r_max=CUTOFF,
            num_bessel=8,
            num_polynomial_cutoff=5,
            max_ell=3,
            interaction_cls=block,
            interaction_cls_first=block,
            num_interactions=2,
            num_elements=ELEMENTS,
            hidden_irreps=o3.Irreps(f"{channels}x0e+{channels}x1o"),
            MLP_irreps=o3.Irreps("16x0e"),
            atomic_energies=torch.zeros(ELEMENTS).numpy(),
            avg_num_neighbors=35,
            atomic_numbers=self.kinds.tolist(),
            correlation=3,
            gate=nn.functional.silu,
        )

    def forward(self, positions: Tensor, elements: Tensor, edges: Tensor) -> Tensor:
        net, kind = self.network, (elements[:, None] == self.kinds).to(positions.dtype)
        offset = positions[edges[1]] - positions[edges[0]]
        distance = offset.norm(dim=-1, keepdim=True)
        basis, fade = net.radial_embedding(distance, kind, edges, net.atomic_numbers)
        on_edges = {"edge_attrs": net.spherical_harmonics(offset), "edge_feats": basis}
        x, energy = net.node_embedding(kind), positions.new_zeros(1)
        for interaction, product, readout in zip(
            net.interactions, net.products, net.readouts, strict=True
        ):
            x, skip = interaction(kind, x, **on_edges, edge_index=edges, cutoff=fade)
            x = product(x, skip, kind)
            energy = energy + readout(x).sum(0)
        return energy


class SchnetpackPaiNN(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        # It imports a name that torch has since made private.
        with mock.patch("torch.utils.data.dataloader.T_co", TypeVar("T_co"), create=True):
            from schnetpack import nn as parts
            from schnetpack.representation import PaiNN

        self.network = PaiNN(width, 2, parts.GaussianRBF(20, CUTOFF), parts.CosineCutoff(CUTOFF))
        self.head = mlp(width, width // 2, 1, activation=nn.SiLU)

    def forward(self, positions: Tensor, elements: Tensor, edges: Tensor) -> Tensor:
        inputs = {"_atomic_numbers": elements, "_idx_i": edges[1], "_idx_j": edges[0]}
        inputs["_Rij"] = positions[edges[0]] - positions[edges[1]]
        return self.head(self.network(inputs)["scalar_representation"]).sum(0)


def with_triplets(positions: Tensor, elements: Tensor, edges: Tensor) -> Inputs:
    """Adds each pair of edges of which the first ends where the second begins."""
    follows = (edges[1, :, None] == edges[0]) & (edges[0, :, None] != edges[1])
    return positions, elements, edges, follows.nonzero().T.contiguous()


class DimeNetForces(nn.Module):
    """PyG's DimeNet++, whose own `forward` is given the host's edges and triplets."""

    def __init__(self) -> None:
        super().__init__()
        self.network = gnn.DimeNetPlusPlus(
            32, 1, 2, 16, 4, 32, 3, 4, CUTOFF, output_initializer="glorot_orthogonal"
        )

    def forward(self, positions: Tensor, elements: Tensor, edges: Tensor, pairs: Tensor) -> Inputs:
        first, second = pairs[0], pairs[1]
        corners = edges[1][second], edges[0][second], edges[0][first]
        with mock.patch.multiple(
            gnn.models.dimenet,
            radius_graph=lambda *_, **__: edges,
            triplets=lambda *_, **__: (edges[1], edges[0], *corners, first, second),
        ):
            energy = self.network(elements, positions.requires_grad_())
        return -torch.autograd.grad(energy.sum(), positions)[0], energy


def _builder(model: type[nn.Module], size: int, forces: bool) -> Callable[..., Workload]:
    def build(count: int = size) -> Workload:
        energy = model().requires_grad_(False)
        timed = atoms(count, 35 if count == size else 15)
        return Workload(WithForces(energy) if forces else energy, atoms(23, 11), timed)

    return build


schnet, schnet_f = (_builder(SchNet, 1000, forces) for forces in (False, True))
painn, painn_f = _builder(PaiNN, 1000, False), _builder(PaiNN, 400, True)
mace, mace_f = (_builder(Mace, 125, forces) for forces in (False, True))
