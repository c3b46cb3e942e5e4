"""Trains a small point network, and exports it as one file that goes from raw points to classes.

Needs: pip install 'ort-ext[torch]'
"""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

import ort_ext
import ort_ext.torch

SHAPES = ("sphere", "cube", "ring")
CENTRES, NEIGHBOURS = 24, 8


def clouds(count: int, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The points of `count` random shapes, the cloud of each point, and the class of each cloud."""
    labels, x = torch.randint(len(SHAPES), (count,)), torch.randn(count, size, 3)
    forms = [
        normalize(x, dim=2),
        normalize(x, torch.inf, 2),
        normalize(x * torch.tensor([1, 1, 0.1]), dim=2),
    ]
    points = torch.stack(forms)[labels, torch.arange(count)]
    return points.flatten(0, 1), torch.arange(count).repeat_interleave(size), labels


class Classifier(nn.Module):
    """Samples centres, describes the points around each, and pools the descriptions by cloud."""

    def __init__(self) -> None:
        super().__init__()
        self.local = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 32))
        self.head = nn.Sequential(nn.ReLU(), nn.Linear(32, len(SHAPES)))

    def forward(self, points: Tensor, batch: Tensor) -> Tensor:
        chosen = ort_ext.torch.fps(points, batch, count=CENTRES)
        centres, owners = points[chosen], batch[chosen]
        own, other = ort_ext.torch.knn(points, centres, NEIGHBOURS, batch, owners)
        messages = self.local(torch.cat([points[other] - centres[own], centres[own]], 1))
        patches = ort_ext.torch.segment_reduce(messages, own, centres.size(0), "max")
        scores: Tensor = self.head(
            ort_ext.torch.segment_reduce(patches, owners, int(batch.max()) + 1, "max")
        )
        return scores


def train() -> Classifier:
    model = Classifier()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(80):
        points, batch, labels = clouds(16, 128)
        optimizer.zero_grad()
        cross_entropy(model(points, batch), labels).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
    return model.eval()


def main() -> None:
    torch.manual_seed(0)
    path, sizes = Path("point_cloud.onnx"), {"points": {0: "points"}, "batch": {0: "points"}}
    ort_ext.torch.export(
        train(), clouds(2, 50)[:2], path, dynamic_shapes=sizes, external_data=False, verbose=False
    )
    points, batch, labels = (x.numpy() for x in clouds(100, 200))
    (scores,) = ort_ext.create_session(path).run(None, {"points": points, "batch": batch})
    print(f"{path} names {(scores.argmax(1) == labels).sum()} of {len(labels)} new clouds rightly.")


if __name__ == "__main__":
    main()
