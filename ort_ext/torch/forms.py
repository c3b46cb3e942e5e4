"""Other forms of torch functions, for those whose own backward pass exports badly or not at all.

A form gives None for a call that it does not cover.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ort_ext.torch.einsum import einsum, tensordot
from ort_ext.torch.substitutes import substitutes

_MOST_FACTORS = 16
_WIDEST_DIFFERENCE = 8


def _determinant(m: Tensor) -> Any:
    """A cell's volume. torch factorizes the matrix, for which ONNX has no operator."""
    size = m.size(-1)
    if not isinstance(size, int) or not 1 <= size <= 3:
        return None
    if size == 1:
        return m[..., 0, 0]
    if size == 2:
        return m[..., 0, 0] * m[..., 1, 1] - m[..., 0, 1] * m[..., 1, 0]
    return (m[..., 0, :] * torch.linalg.cross(m[..., 1, :], m[..., 2, :])).sum(-1)


def _product(x: Tensor, dim: int | None = None, keepdim: bool = False, **more: Any) -> Any:
    """torch's derivative branches on whether a factor is 0."""
    x, axis = (x.flatten(), 0) if dim is None else (x, dim)
    size = x.size(axis) if x.dim() and x.is_floating_point() and not more else None
    if not isinstance(size, int) or not 1 <= size <= _MOST_FACTORS:
        return None
    return functools.reduce(torch.mul, torch.split(x, 1, axis) if keepdim else x.unbind(axis))


@substitutes(torch.cdist)
def _distances(x1: Tensor, x2: Tensor, p: float = 2, compute_mode: str = "") -> Any:
    """Differences are exact near zero, but those of wide rows would take too much memory."""
    is_wide = not isinstance(x1.size(-1), int) or x1.size(-1) > _WIDEST_DIFFERENCE
    if p != 2 or not is_wide or compute_mode.startswith("donot"):
        return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)
    first, second = (x.square().sum(-1, keepdim=True) for x in (x1, x2))
    return (first - 2 * (x1 @ x2.mT) + second.mT).clamp(min=0).sqrt()


FORMS: dict[Any, Callable[..., Tensor | None]] = {
    # The derivative of a root is infinite where two points meet.
    torch.cdist: lambda x1, x2, p=2, compute_mode="": _distances(
        x1, x2, p, "donot_use_mm_for_euclid_dist"
    ),
    torch.einsum: einsum,
    torch.tensordot: tensordot,
    **dict.fromkeys([torch.det, torch.linalg.det, Tensor.det], _determinant),
    **dict.fromkeys([torch.prod, Tensor.prod], _product),
}
