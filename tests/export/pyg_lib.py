"""pyg-lib's searches by brute force, under its own names. It has no build for our torch."""

import contextlib
from unittest import mock

import torch

_LIBRARY = torch.library.Library("pyg", "FRAGMENT")


def _clouds(bounds, points):
    return torch.zeros(len(points)) if bounds is None else torch.repeat_interleave(bounds.diff())


def _knn(x, y, x_bounds, y_bounds, k, cosine, workers):
    distances = (y[:, None] - x).square().sum(-1)
    distances[_clouds(y_bounds, y)[:, None] != _clouds(x_bounds, x)] = torch.inf
    nearest, rows = (part[:, :k] for part in distances.sort(stable=True))
    return torch.stack([nearest.isfinite().nonzero()[:, 0], rows[nearest.isfinite()]])


_LIBRARY.define(
    "knn(Tensor x, Tensor y, Tensor? ptr_x, Tensor? ptr_y, int k, bool cosine, int n) -> Tensor"
)
_LIBRARY.impl("knn", _knn, "CPU")


@contextlib.contextmanager
def stand_in_for_pyg_lib():
    with mock.patch("torch_geometric.typing.WITH_KNN", True):
        yield
