"""Point-cloud networks in the forms and sizes that people ship. Needs torch and PyG."""

import torch
from torch import Tensor, nn
from torch_geometric.utils import scatter

from benchmarks.workloads import Inputs, Workload, mlp


def _block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs), nn.LeakyReLU(0.2)
    )


class DynamicGraph(nn.Module):
    """DGCNN, which finds each point's neighbours again in every layer's features."""

    def __init__(self) -> None:
        super().__init__()
        widths = (3, 64), (64, 64), (64, 128), (128, 256)
        self.layers = nn.ModuleList(_block(2 * inputs, outputs) for inputs, outputs in widths)
        self.wide, self.head = _block(512, 1024), mlp(2048, 512, 256, 40)

    @staticmethod
    def _edge_features(x: Tensor, k: int = 20) -> Tensor:
        clouds, width, count = x.shape
        rows, norms = x.transpose(1, 2), (x**2).sum(1, keepdim=True)
        closeness = -norms + 2 * (rows @ x) - norms.transpose(1, 2)
        ids = closeness.topk(k).indices + torch.arange(clouds).view(-1, 1, 1) * count
        others = rows.reshape(-1, width)[ids.flatten()].view(clouds, count, k, width)
        own = rows.unsqueeze(2).expand(-1, -1, k, -1)
        return torch.cat([others - own, own], 3).permute(0, 3, 1, 2)

    def forward(self, x: Tensor) -> Tensor:
        levels = [x := layer(self._edge_features(x)).amax(3) for layer in self.layers]
        x = self.wide(torch.cat(levels, 1).unsqueeze(3)).squeeze(3)
        return self.head(torch.cat([x.amax(2), x.mean(2)], 1))


def dgcnn() -> Workload:
    return Workload(DynamicGraph(), (torch.randn(1, 3, 100),), (torch.randn(1, 3, 1024),))


class Pillars(nn.Module):
    """Pools the points above each cell of a grid into a channels-first image."""

    SIDE = 256

    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Sequential(nn.Linear(7, 64, bias=False), nn.BatchNorm1d(64), nn.ReLU())

    def forward(self, points: Tensor) -> Tensor:
        places = (points[:, :2] * self.SIDE).long().clamp(0, self.SIDE - 1)
        cells, count = places[:, 0] * self.SIDE + places[:, 1], self.SIDE**2
        offsets = points[:, :3] - scatter(points[:, :3], cells, 0, count, "mean")[cells]
        pooled = scatter(self.layer(torch.cat([points, offsets], 1)), cells, 0, count, "max")
        return pooled.T.reshape(1, -1, self.SIDE, self.SIDE).contiguous()


def pillars() -> Workload:
    return Workload(Pillars(), (torch.rand(500, 4),), (torch.rand(100_000, 4),))


class Canvas(nn.Module):
    """PointPillars' last step before its convolutions."""

    SIDE = 432

    def forward(self, features: Tensor, cells: Tensor) -> Tensor:
        canvas = features.new_zeros(features.size(1), self.SIDE**2)
        canvas[:, cells] = features.T
        return canvas.view(1, -1, self.SIDE, self.SIDE)


def pillar_canvas() -> Workload:
    def filled(count: int) -> Inputs:
        return torch.randn(count, 64), torch.randperm(Canvas.SIDE**2)[:count].clone()

    return Workload(Canvas(), filled(100), filled(12_000))
