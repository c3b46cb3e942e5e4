"""The functions of `functional` as layers."""

import torch
from torch import Tensor, nn

from ort_ext.torch import functional


class LiSHT(nn.Module):
    """x tanh x."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.lisht(x)


class RationalTanh(nn.Module):
    """A rational approximation of 1.7159 tanh(2x/3)."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.rational_tanh(x)


class Snake(nn.Module):
    """x + sin^2(alpha x) / alpha, learning an alpha for each channel of [batch, channels, ...]."""

    def __init__(self, channels: int = 1, alpha: float = 1.0) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.full((channels,), float(alpha)))

    def forward(self, x: Tensor) -> Tensor:
        return functional.snake(x, self.alpha.view(-1, *[1] * (x.dim() - 2)))

    def extra_repr(self) -> str:
        return f"channels={len(self.alpha)}"


class Sparsemax(nn.Module):
    """A softmax whose small outputs are exactly 0."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return functional.sparsemax(x, self.dim)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


class SegmentReduce(nn.Module):
    """Reduces the rows that share an id."""

    def __init__(self, reduction: str = "sum") -> None:
        super().__init__()
        self.reduction = reduction

    def forward(self, data: Tensor, segment_ids: Tensor, num_segments: int | None = None) -> Tensor:
        return functional.segment_reduce(data, segment_ids, num_segments, self.reduction)

    def extra_repr(self) -> str:
        return f"reduction={self.reduction!r}"


class SegmentSoftmax(nn.Module):
    """Softmax over the rows that share an id."""

    def forward(
        self, scores: Tensor, segment_ids: Tensor, num_segments: int | None = None
    ) -> Tensor:
        return functional.segment_softmax(scores, segment_ids, num_segments)


class InTopK(nn.Module):
    """Whether each row's target is among its k best scores."""

    def __init__(self, k: int) -> None:
        super().__init__()
        self.k = k

    def forward(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return functional.in_top_k(predictions, targets, self.k)

    def extra_repr(self) -> str:
        return f"k={self.k}"
