"""Functions that torch lacks. Each trains in eager mode and exports as one node.

Each is an operator `torch.ops.ort_ext.*` composed of torch's own, so autograd, every device and
torch.compile serve it, while torch.export keeps it whole.
"""

import functools
import math
from collections.abc import Callable
from typing import ParamSpec, cast

import torch
from torch import Tensor

P = ParamSpec("P")
TORCH_REDUCTIONS = {
    "sum": "sum",
    "mean": "sum",
    "sqrt_n": "sum",
    "prod": "prod",
    "min": "amin",
    "max": "amax",
}


def _operator(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    name = f"ort_ext::{function.__name__}"
    torch.library.define(name, torch.library.infer_schema(function, mutates_args=()))
    torch.library.impl(name, "CompositeImplicitAutograd", function)
    operator = getattr(torch.ops.ort_ext, function.__name__).default

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        result: Tensor = operator(*args, **kwargs)
        return result

    return call


def _widen(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def _widen_float(name: str, x: Tensor) -> Tensor:
    if not x.is_floating_point():
        raise TypeError(f"{name} takes a floating-point tensor, not {x.dtype}")
    return _widen(x)


@_operator
def lisht(x: Tensor) -> Tensor:
    """x tanh x."""
    wide = _widen_float("lisht", x)
    return (wide * wide.tanh()).to(x.dtype)


@_operator
def rational_tanh(x: Tensor) -> Tensor:
    """A rational approximation of 1.7159 tanh(2x/3). Integers give float32."""
    x = x if x.is_floating_point() else x.float()
    u = (_widen(x) * (2 / 3)).clamp(-1e6, 1e6)
    size = u.abs()
    ratio = 1 + size + 1.41645 * size**3
    return (1.7159 * u * ratio / (1 + size * ratio)).to(x.dtype)


@_operator
def snake(x: Tensor, alpha: Tensor, scale: Tensor | None = None) -> Tensor:
    """x + scale sin^2(alpha x), where scale defaults to 1 / alpha. Both broadcast to x."""
    wide = _widen_float("snake", x)
    alpha = alpha.to(wide.dtype)
    wave = torch.sin(alpha.expand_as(wide) * wide)
    if scale is not None:
        return (wide + scale.to(wide.dtype).expand_as(wide) * wave * wave).to(x.dtype)
    # sin(alpha x) / alpha tends to x, which also lets an alpha of 0 learn.
    is_zero = alpha == 0
    quotient = torch.where(is_zero, wide, wave / alpha.masked_fill(is_zero, 1))
    return (wide + wave * quotient).to(x.dtype)


@_operator
def sparsemax(x: Tensor, dim: int = -1) -> Tensor:
    """The Euclidean projection of each row onto the probability simplex. -inf is a mask."""
    z = _widen_float("sparsemax", x).movedim(dim, -1)
    if isinstance(z.size(-1), int) and z.size(-1) == 0:
        return x.clone()
    z = (z - z.detach().amax(-1, keepdim=True)).clamp(min=-2)
    descending = z.detach().sort(descending=True).values
    k = torch.arange(1, z.size(-1) + 1, device=z.device)
    support = z > ((descending.cumsum(-1) - 1) / k).amax(-1, keepdim=True)
    # The threshold again, in the form whose derivative is right at ties.
    threshold = ((z * support).sum(-1, keepdim=True) - 1) / support.sum(-1, keepdim=True)
    return ((z - threshold).clamp(min=0) * support).movedim(-1, dim).to(x.dtype)


def _rows(
    data: Tensor, segment_ids: Tensor, num_segments: int | None
) -> tuple[Tensor, Tensor, int]:
    """The messages with one leading axis, their ids, and the number of segments."""
    rank = segment_ids.dim()
    if segment_ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"segment_ids must be int32 or int64, not {segment_ids.dtype}")
    if data.shape[:rank] != segment_ids.shape:
        raise ValueError(
            f"the shape of segment_ids, {list(segment_ids.shape)}, "
            f"must be a prefix of that of the data, {list(data.shape)}"
        )
    ids = segment_ids.flatten().long()
    if num_segments is None:
        num_segments = cast(int, torch.cat([ids + 1, ids.new_zeros(1)]).max().item())
    return data.reshape(ids.size(0), *data.shape[rank:]), ids, num_segments


def _reduce(rows: Tensor, ids: Tensor, count: int, reduction: str) -> Tensor:
    column = (1,) * (rows.dim() - 1)
    index = ids.view(ids.size(0), *column).expand_as(rows)
    # torch shares a maximum's gradient with a start value that ties with it, though it is excluded.
    start = math.nan if reduction in ("min", "max") and rows.is_floating_point() else 0
    out = rows.new_full((count, *rows.shape[1:]), 1 if reduction == "prod" else start)
    out = out.scatter_reduce(
        0, index, rows, TORCH_REDUCTIONS[reduction], include_self=reduction not in ("min", "max")
    )
    if reduction in ("sum", "prod"):
        return out
    sizes = ids.new_zeros(count).scatter_add(0, ids, torch.ones_like(ids)).view(count, *column)
    if reduction in ("min", "max"):
        return out.masked_fill(sizes == 0, 0)
    sizes = sizes.clamp(min=1).to(rows.dtype)
    if reduction == "sqrt_n":
        return out / sizes.sqrt()
    return out.div(sizes, rounding_mode=None if rows.is_floating_point() else "trunc")


@_operator
def segment_reduce(
    data: Tensor, segment_ids: Tensor, num_segments: int | None = None, reduction: str = "sum"
) -> Tensor:
    """Reduces the rows of `data` that share an id: sum, prod, min, max, mean or sqrt_n.

    Ids may come in any order. `num_segments` defaults to the largest id + 1. An empty segment is
    0, or 1 for prod.
    """
    if reduction not in TORCH_REDUCTIONS:
        raise ValueError(f"reduction is {reduction!r}, but must be one of {list(TORCH_REDUCTIONS)}")
    wide = _widen_float("sqrt_n", data) if reduction == "sqrt_n" else _widen(data)
    if not (data.is_floating_point() or data.is_complex()) and data.element_size() < 4:
        wide = data.long()  # Neither a mean's total nor its count may wrap.
    return _reduce(*_rows(wide, segment_ids, num_segments), reduction).to(data.dtype)


@_operator
def segment_softmax(scores: Tensor, segment_ids: Tensor, num_segments: int | None = None) -> Tensor:
    """Softmax over the rows that share an id, column by column."""
    if num_segments is None and torch.compiler.is_compiling():
        # A tracer refuses a size read from data unless the result has it, so renumber the ids.
        segment_ids = torch.searchsorted(segment_ids.flatten().sort().values, segment_ids)
        num_segments = segment_ids.numel()
    rows, ids, count = _rows(_widen_float("segment_softmax", scores), segment_ids, num_segments)
    e = (rows - _reduce(rows.detach(), ids, count, "max").index_select(0, ids)).exp()
    out = e / _reduce(e, ids, count, "sum").index_select(0, ids)
    return out.reshape(scores.shape).to(scores.dtype)


@_operator
def in_top_k(predictions: Tensor, targets: Tensor, k: int) -> Tensor:
    """Whether each row's target is among its k best scores.

    Ties are hits. A target out of range, or a row with a score that is not finite, is a miss.
    """
    if predictions.dim() != 2 or targets.shape != predictions.shape[:1]:
        raise ValueError(
            "in_top_k takes predictions [batch, classes] and targets [batch], "
            f"not {list(predictions.shape)} and {list(targets.shape)}"
        )
    scores = _widen_float("in_top_k", predictions)
    is_target = torch.arange(scores.size(1), device=scores.device) == targets[:, None]
    own = (scores * is_target).sum(1, keepdim=True)
    return is_target.any(1) & scores.isfinite().all(1) & ((scores > own).sum(1) < k)
