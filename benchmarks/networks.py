"""The PyTorch models that the benchmarks export. Needs torch and PyG."""

import inspect
import logging
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import torch
import torch_geometric
from torch import Tensor, nn

from benchmarks.runtime import Array, make_array
from benchmarks.workloads import Workload, mlp

FEATURES = 64


_LAYERS = {
    "GCN": lambda: torch_geometric.nn.GCNConv(FEATURES, FEATURES),
    "GraphSAGE": lambda: torch_geometric.nn.SAGEConv(FEATURES, FEATURES),
    "GIN": lambda: torch_geometric.nn.GINConv(mlp(FEATURES, FEATURES, FEATURES)),
    # The default exporter cannot export its self loops.
    "GAT": lambda: torch_geometric.nn.GATConv(FEATURES, FEATURES // 4, 4, add_self_loops=False),
}


class GraphNetwork(nn.Module):
    def __init__(self, layer: str, depth: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(_LAYERS[layer]() for _ in range(depth))
        # Untrained biases are 0, and adding 0 would be optimized away.
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.normal_(parameter, std=0.1)
        self.eval()

    def forward(self, x: Tensor, edges: Tensor, batch: Tensor | None = None) -> Tensor:
        for index, layer in enumerate(self.layers):
            x = layer(x.relu() if index else x, edges)
        return x if batch is None else torch_geometric.nn.global_add_pool(x, batch)


def to_csr(layer: str, edges: Tensor, nodes: int) -> Tensor:
    """The transposed adjacency matrix."""
    if layer == "GCN":
        # From an edge list GCNConv replaces self loops; on a matrix it would add to them.
        edges = edges[:, edges[0] != edges[1]]
    return torch_geometric.utils.to_torch_csr_tensor(edges.flip(0), size=(nodes, nodes))


class Recommender(nn.Module):
    """DLRM's shape: a bag for each sparse feature, pairwise products, and two MLPs."""

    TABLES, ROWS, WIDTH, DENSE, BAG_SIZE = 4, 100_000, 32, 13, 10

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        bags = (nn.EmbeddingBag(self.ROWS, self.WIDTH, mode="sum") for _ in range(self.TABLES))
        self.bags = nn.ModuleList(bags)
        self.bottom = mlp(self.DENSE, 64, self.WIDTH)
        self.top = mlp(self.WIDTH + (self.TABLES + 1) ** 2, 64, 1)
        self.eval()

    def forward(self, dense: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
        x = self.bottom(dense)
        pooled = [bag(indices[i], offsets[i]) for i, bag in enumerate(self.bags)]
        features = torch.stack([x, *pooled], 1)
        products = (features @ features.transpose(1, 2)).flatten(1)
        return self.top(torch.cat([x, products], 1)).sigmoid()

    def make_feeds(self, bags: int) -> dict[str, Array]:
        random, count = np.random.default_rng(0), bags * self.BAG_SIZE
        offsets = np.sort(random.integers(count, size=(self.TABLES, bags)))
        offsets[:, 0] = 0
        return {
            "dense": make_array((bags, self.DENSE)),
            "indices": random.integers(self.ROWS, size=(self.TABLES, count)),
            "offsets": offsets,
        }


class Interaction(nn.Module):
    """The reference DLRM's: the products of the features, below the diagonal."""

    FEATURES = 27

    def __init__(self) -> None:
        super().__init__()
        self.pairs = torch.tril_indices(self.FEATURES, self.FEATURES, -1).tolist()
        self.eval()

    def forward(self, *features: Tensor) -> Tensor:
        stack = torch.cat(features, 1).view(-1, self.FEATURES, features[0].shape[1])
        rows, columns = map(torch.tensor, self.pairs)
        return torch.bmm(stack, stack.transpose(1, 2))[:, rows, columns]


def _export(
    module: nn.Module,
    example: Mapping[str, Array],
    sizes: list[Any] | None,
    exporter: Any = torch.onnx.export,
) -> onnx.ModelProto:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    parameters = list(inspect.signature(module.forward).parameters.values())
    sizes = sizes and sizes[: len(example)]
    if sizes and parameters[-1].kind is inspect.Parameter.VAR_POSITIONAL:
        sizes = [*sizes[: len(parameters) - 1], tuple(sizes[len(parameters) - 1 :])]
    program = exporter(
        module,
        tuple(map(torch.from_numpy, example.values())),
        input_names=list(example),
        dynamic_shapes=sizes and tuple(sizes),
        verbose=False,
    )
    return program.model_proto


def export_graph_network(module: GraphNetwork, example: Mapping[str, Array]) -> onnx.ModelProto:
    nodes, edges = torch.export.dims("nodes", "edges")
    return _export(module, example, [{0: nodes}, {1: edges}, {0: nodes}])


def export_recommender(module: Recommender) -> onnx.ModelProto:
    bags, entries = torch.export.dims("bags", "entries")
    return _export(module, module.make_feeds(7), [{0: bags}, {1: entries}, {1: bags}])


def export_workload(workload: Workload, exporter: Any = torch.onnx.export) -> onnx.ModelProto:
    """An axis is dynamic if the example and the timed input differ in it."""
    sizes = [
        {axis: torch.export.Dim.DYNAMIC for axis in range(a.ndim) if a.size(axis) != b.size(axis)}
        for a, b in zip(workload.example, workload.timed, strict=True)
    ]
    example = {f"input{at}": x.numpy() for at, x in enumerate(workload.example)}
    return _export(workload.module, example, sizes, exporter)


def export_interaction(module: Interaction, example: Mapping[str, Array]) -> onnx.ModelProto:
    return _export(module, example, None)
