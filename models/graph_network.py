"""Trains a graph network in PyG, exports it, and labels a larger graph in ONNX Runtime.

Needs: pip install 'ort-ext[torch]' torch_geometric
"""

from pathlib import Path

import torch
from torch import Tensor
from torch_geometric.nn import GATConv, GCNConv

import ort_ext
import ort_ext.torch

COMMUNITIES, FEATURES = 4, 16


class Network(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convolve = GCNConv(FEATURES, 32)
        self.attend = GATConv(32, COMMUNITIES, heads=2, concat=False)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        logits: Tensor = self.attend(self.convolve(x, edge_index).relu(), edge_index)
        return logits


def make_graph(nodes: int) -> tuple[Tensor, Tensor, Tensor]:
    """Noisy features, edges that mostly stay within a community, and each node's community."""
    labels = torch.arange(nodes) % COMMUNITIES
    x = torch.randn(nodes, FEATURES) + 2 * torch.eye(COMMUNITIES, FEATURES)[labels]
    edges = torch.randint(nodes, (2, 16 * nodes))
    keep = (labels[edges[0]] == labels[edges[1]]) | (torch.rand(16 * nodes) < 0.03)
    return x, edges[:, keep], labels


def train() -> Network:
    network = Network()
    x, edge_index, labels = make_graph(400)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.02)
    for _ in range(40):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(x, edge_index), labels).backward()
        optimizer.step()
    return network.eval()


def export(network: Network, path: Path) -> None:
    x, edge_index, _ = make_graph(20)
    shapes = {"x": {0: "nodes"}, "edge_index": {1: "edges"}}
    ort_ext.torch.export(
        network, (x, edge_index), path, dynamic_shapes=shapes, external_data=False, verbose=False
    )


def main() -> None:
    torch.manual_seed(0)
    path = Path("graph_network.onnx")
    export(train(), path)

    x, edge_index, labels = make_graph(2000)
    session = ort_ext.create_session(path)
    (logits,) = session.run(None, {"x": x.numpy(), "edge_index": edge_index.numpy()})
    print(f"accuracy on a new graph: {(logits.argmax(1) == labels.numpy()).mean():.1%}")


if __name__ == "__main__":
    main()
