"""Graph networks in the forms and sizes that people ship. Needs torch and PyG.

Each builder gives a `Workload`. Nothing here is written with ort-ext in mind.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch_geometric import nn as gnn
from torch_geometric.utils import scatter

from benchmarks.workloads import Inputs, Workload, mlp


def summed(messages: Tensor, targets: Tensor, nodes: Tensor) -> Tensor:
    return messages.new_zeros(nodes.size(0), messages.size(1)).index_add_(0, targets, messages)


def random_edges(nodes: int, edges: int) -> Tensor:
    return torch.randint(nodes, (2, edges))


def neighbour_edges(points: Tensor, neighbours: int) -> Tensor:
    closest = torch.cdist(points, points).topk(neighbours + 1, largest=False).indices[:, 1:]
    return torch.stack([closest.flatten(), torch.arange(closest.numel()) // neighbours])


class MeshGraphNet(nn.Module):
    def __init__(self, width: int = 128, depth: int = 5) -> None:
        super().__init__()

        def block(inputs: int) -> nn.Module:
            return nn.Sequential(mlp(inputs, width, width, width), nn.LayerNorm(width))

        self.nodes_in, self.edges_in, self.head = block(11), block(3), mlp(width, width, width, 2)
        self.on_edges = nn.ModuleList(block(3 * width) for _ in range(depth))
        self.on_nodes = nn.ModuleList(block(2 * width) for _ in range(depth))

    def forward(self, x: Tensor, e: Tensor, edges: Tensor) -> Tensor:
        x, e = self.nodes_in(x), self.edges_in(e)
        for on_edges, on_nodes in zip(self.on_edges, self.on_nodes, strict=True):
            e = e + on_edges(torch.cat([x[edges[0]], x[edges[1]], e], -1))
            x = x + on_nodes(torch.cat([x, scatter(e, edges[1], 0, x.size(0))], -1))
        return self.head(x)


def meshgraphnet() -> Workload:
    def mesh(nodes: int) -> Inputs:
        edges = neighbour_edges(torch.rand(nodes, 2), 6)
        return torch.randn(nodes, 11), torch.randn(6 * nodes, 3), edges

    return Workload(MeshGraphNet(), mesh(50), mesh(2000))


class Tracking(nn.Module):
    """An interaction network that scores the edges between a detector's hits."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()

        def block(inputs: int, depth: int = 2) -> nn.Module:
            pairs = itertools.pairwise([inputs, *[width] * depth])
            steps = [(nn.Linear(*pair), nn.LayerNorm(width), nn.SiLU()) for pair in pairs]
            return nn.Sequential(*itertools.chain(*steps))

        self.nodes_in, self.edges_in = block(3), block(2 * width)
        self.on_nodes, self.on_edges = block(3 * width), block(3 * width)
        self.head = nn.Sequential(block(3 * width, 1), nn.Linear(width, 1))

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        start, end, x = edges[0], edges[1], self.nodes_in(x)
        e = self.edges_in(torch.cat([x[start], x[end]], 1))
        for _ in range(4):
            x = x + self.on_nodes(torch.cat([x, summed(e, start, x), summed(e, end, x)], 1))
            e = e + self.on_edges(torch.cat([x[start], x[end], e], 1))
        return self.head(torch.cat([x[start], x[end], e], 1)).squeeze(-1).sigmoid()


def tracking() -> Workload:
    small, large = ((torch.randn(n, 3), random_edges(n, 6 * n)) for n in (50, 10_000))
    return Workload(Tracking(), small, large)


class Layers(nn.Module):
    def __init__(self, *layers: nn.Module, between: type[nn.Module] = nn.ReLU) -> None:
        super().__init__()
        self.layers, self.between = nn.ModuleList(layers), between()

    def forward(self, x: Tensor, *graph: Tensor) -> Tensor:
        for depth, layer in enumerate(self.layers):
            x = layer(self.between(x) if depth else x, *graph)
        return x


def _cloud(points: int, neighbours: int = 20) -> Inputs:
    positions = torch.randn(points, 3)
    return positions, neighbour_edges(positions, neighbours)


def edgeconv() -> Workload:
    layers = (gnn.EdgeConv(mlp(*widths)) for widths in [(6, 64, 64), (128, 64, 64), (128, 128)])
    return Workload(Layers(*layers, between=nn.Identity), _cloud(50), _cloud(2048))


def _graph(nodes: int, edges: int) -> Inputs:
    return torch.randn(nodes, 64), random_edges(nodes, edges)


def _twice(layer: Callable[[], nn.Module], nodes: int = 10_000) -> Workload:
    return Workload(Layers(layer(), layer()), _graph(50, 170), _graph(nodes, 10 * nodes))


def gatv2() -> Workload:
    return _twice(lambda: gnn.GATv2Conv(64, 16, heads=4))


def transformerconv() -> Workload:
    return _twice(lambda: gnn.TransformerConv(64, 16, heads=4))


def pna() -> Workload:
    degrees = random_edges(10_000, 100_000)[1].bincount().bincount()
    kinds, scalers = ["mean", "min", "max", "std"], ["identity", "amplification", "attenuation"]
    return _twice(lambda: gnn.PNAConv(64, 64, kinds, scalers, degrees), nodes=5000)


def rgcn() -> Workload:
    small, large = ((*_graph(n, 10 * n), torch.randint(8, (10 * n,))) for n in (50, 10_000))
    return Workload(Layers(gnn.RGCNConv(64, 64, 8), gnn.RGCNConv(64, 64, 8)), small, large)


class FixedGraph(nn.Module):
    def __init__(self, layout: torch.layout, nodes: int = 10_000) -> None:
        super().__init__()
        self.layers = Layers(*(gnn.GCNConv(64, 64, normalize=False) for _ in range(2)))
        matrix = torch.sparse_coo_tensor(
            random_edges(nodes, 10 * nodes), torch.rand(10 * nodes), (nodes, nodes)
        )
        self.register_buffer("adjacency", matrix.coalesce().to_sparse(layout=layout))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x, self.adjacency)


def gcn_csr(layout: torch.layout = torch.sparse_csr) -> Workload:
    return Workload(FixedGraph(layout), (torch.randn(10_000, 64),), (torch.randn(10_000, 64),))


def gcn_coo() -> Workload:
    return gcn_csr(torch.sparse_coo)


class LinkScores(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = Layers(gnn.SAGEConv(64, 64), gnn.SAGEConv(64, 64))

    def forward(self, x: Tensor, edges: Tensor, candidates: Tensor) -> Tensor:
        x = self.encoder(x, edges)
        return (x[candidates[0]] * x[candidates[1]]).sum(-1)


def link_dot() -> Workload:
    small, large = ((*_graph(n, 10 * n), random_edges(n, 20 * n)) for n in (50, 10_000))
    return Workload(LinkScores(), small, large)


class _TwoSages(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = gnn.SAGEConv(64, 64), gnn.SAGEConv(64, 64)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.second(self.first(x, edge_index).relu(), edge_index)


class Shop(nn.Module):
    KINDS = (("user", "buys", "item"), ("item", "sold_to", "user"), ("user", "follows", "user"))

    METADATA = ["user", "item"], list(KINDS)

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(
        self, users: Tensor, items: Tensor, buys: Tensor, sold_to: Tensor, follows: Tensor
    ) -> Inputs:
        edges = dict(zip(self.KINDS, (buys, sold_to, follows), strict=True))
        x = {"user": users, "item": items}
        for layer in self.layers:
            x = layer(x, edges)
        return x["user"], x["item"]


def _shop(*layers: nn.Module) -> Workload:
    def shop(users: int, items: int, sales: int) -> Inputs:
        buys = torch.stack([torch.randint(count, (sales,)) for count in (users, items)])
        features = torch.randn(users, 64), torch.randn(items, 64)
        return *features, buys, buys.flip(0), random_edges(users, sales // 2)

    return Workload(Shop(*layers), shop(50, 30, 170), shop(6000, 4000, 40_000))


def hetero_sage() -> Workload:
    return _shop(gnn.to_hetero(_TwoSages(), Shop.METADATA))


def hgt() -> Workload:
    return _shop(*(gnn.HGTConv(64, 64, Shop.METADATA, heads=4) for _ in range(2)))


def _molecules(count: int, atom_features: int, bond_features: int) -> Inputs:
    """Each is a chain of 25 atoms with three rings. Edges 2k and 2k + 1 are one bond."""
    bonds = torch.tensor([*((atom, atom - 1) for atom in range(1, 25)), (5, 0), (12, 7), (20, 15)])
    bonds = (bonds + 25 * torch.arange(count).view(-1, 1, 1)).view(-1, 2)
    edges = torch.stack([bonds.flatten(), bonds.flip(1).flatten()])
    features = torch.randn(25 * count, atom_features), torch.randn(54 * count, bond_features)
    return *features, edges, torch.arange(25 * count) // 25, torch.zeros(count)


class MoleculeNetwork(nn.Module):
    def __init__(self, layers: Sequence[nn.Module], width: int) -> None:
        super().__init__()
        self.atoms_in, self.bonds_in = nn.Linear(39, width), nn.Linear(10, width)
        self.layers, self.head = nn.ModuleList(layers), mlp(width, width, 1)
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in layers)

    def forward(self, x: Tensor, e: Tensor, edges: Tensor, batch: Tensor, graphs: Tensor) -> Tensor:
        x, e = self.atoms_in(x), self.bonds_in(e)
        for layer, norm in zip(self.layers, self.norms, strict=True):
            is_global = isinstance(layer, gnn.GPSConv)
            y = layer(x, edges, batch, edge_attr=e) if is_global else layer(x, edges, e)
            x = x + norm(y).relu()
        return self.head(gnn.global_mean_pool(x, batch, graphs.size(0)))


def gine(count: int = 32) -> Workload:
    module = MoleculeNetwork([gnn.GINEConv(mlp(128, 128, 128)) for _ in range(5)], 128)
    return Workload(module, _molecules(3, 39, 10), _molecules(count, 39, 10))


def gps() -> Workload:
    layers = [gnn.GPSConv(64, gnn.GINEConv(mlp(64, 64, 64)), heads=4) for _ in range(3)]
    return Workload(MoleculeNetwork(layers, 64), _molecules(3, 39, 10), _molecules(32, 39, 10))


def nnconv() -> Workload:
    layers = [gnn.NNConv(64, 64, mlp(64, 128, 64 * 64), aggr="mean") for _ in range(2)]
    return Workload(MoleculeNetwork(layers, 64), _molecules(3, 39, 10), _molecules(32, 39, 10))


class DirectedBonds(nn.Module):
    """Chemprop's message passing, with its way of reducing."""

    def __init__(self, width: int = 300) -> None:
        super().__init__()
        self.start, self.step = (
            nn.Linear(86, width, bias=False),
            nn.Linear(width, width, bias=False),
        )
        self.finish, self.head = nn.Linear(72 + width, width), mlp(width, width, 1)

    @staticmethod
    def _reduced(rows: Tensor, ids: Tensor, like: Tensor, kind: str) -> Tensor:
        index = ids.unsqueeze(1).repeat(1, rows.size(1))
        zeros = rows.new_zeros(like.size(0), rows.size(1))
        return zeros.scatter_reduce_(0, index, rows, kind, include_self=False)

    def forward(
        self, x: Tensor, e: Tensor, edges: Tensor, batch: Tensor, graphs: Tensor, reverse: Tensor
    ) -> Tensor:
        initial = self.start(torch.cat([x[edges[0]], e], 1))
        state = initial.relu()
        for _ in range(2):
            arriving = self._reduced(state, edges[1], x, "sum")[edges[0]] - state[reverse]
            state = (initial + self.step(arriving)).relu()
        x = self.finish(torch.cat([x, self._reduced(state, edges[1], x, "sum")], 1)).relu()
        return self.head(self._reduced(x, batch, graphs, "mean"))


def dmpnn(count: int = 32) -> Workload:
    small, large = ((*_molecules(n, 72, 14), torch.arange(54 * n) ^ 1) for n in (3, count))
    return Workload(DirectedBonds(), small, large)


class Equivariant(nn.Module):
    """EGNN, which moves its points as it updates their features."""

    def __init__(self, width: int = 64, depth: int = 3) -> None:
        super().__init__()
        network = functools.partial(mlp, activation=nn.SiLU)
        self.on_edges = nn.ModuleList(network(2 * width + 1, width, width) for _ in range(depth))
        self.pulls = nn.ModuleList(network(width, width, 1) for _ in range(depth))
        self.on_nodes = nn.ModuleList(network(2 * width, width, width) for _ in range(depth))

    def forward(self, x: Tensor, points: Tensor, edges: Tensor) -> Inputs:
        other, own = edges[0], edges[1]
        for on_edges, pull, on_nodes in zip(self.on_edges, self.pulls, self.on_nodes, strict=True):
            offset = points[own] - points[other]
            distance = offset.pow(2).sum(1, keepdim=True)
            message = nn.functional.silu(on_edges(torch.cat([x[own], x[other], distance], 1)))
            points = points + scatter(offset * pull(message), own, 0, x.size(0), "mean")
            x = x + on_nodes(torch.cat([x, summed(message, own, x)], 1))
        return x, points


def _featured_cloud(points: int) -> Inputs:
    return torch.randn(points, 64), *_cloud(points, 16)


def egnn() -> Workload:
    return Workload(Equivariant(), _featured_cloud(50), _featured_cloud(2000))


def cgcnn() -> Workload:
    def crystals(count: int) -> Inputs:
        own = torch.arange(30 * count).repeat_interleave(12)
        edges = torch.stack([own // 30 * 30 + torch.randint(30, own.shape), own])
        features = torch.randn(30 * count, 39), torch.randn(len(own), 10)
        return *features, edges, torch.arange(30 * count) // 30, torch.zeros(count)

    layers = [gnn.CGConv(64, 64, batch_norm=True) for _ in range(3)]
    return Workload(MoleculeNetwork(layers, 64), crystals(3), crystals(64))


class PointAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            gnn.PointTransformerConv(64, 64, mlp(3, 64, 64), mlp(64, 64, 64), add_self_loops=False)
            for _ in range(2)
        )

    def forward(self, x: Tensor, points: Tensor, edges: Tensor) -> Tensor:
        for layer in self.layers:
            x = x + layer(x, points, edges).relu()
        return x


def point_transformer() -> Workload:
    return Workload(PointAttention(), _featured_cloud(50), _featured_cloud(2048))
