"""The segment operators, on ScatterElements: ScatterND's reductions race in the stock runtime."""

import math
from typing import Any

import onnx_ir as ir

from ort_ext.expansions.expr import (
    DOUBLE,
    FLOAT,
    INT64,
    Expr,
    checked,
    concat,
    exp,
    full,
    isnan,
    op,
    require,
    where,
)
from ort_ext.expansions.registry import expansion

# Each reduction's name in ScatterElements, and the opset that introduced it.
SCATTERS = {
    "sum": ("add", 16),
    "mean": ("add", 16),
    "sqrt_n": ("add", 16),
    "prod": ("mul", 16),
    "min": ("min", 18),
    "max": ("max", 18),
}


class Segments:
    """The output row of each message. Messages and rows are matrices here.

    Dropped messages go to a spare last row. Bad ids point past it, which the runtime refuses.
    """

    def __init__(self, ids: Expr, count: Expr | None, negative_ids: str) -> None:
        require(negative_ids != "wrap" or count is not None, "wrap needs num_segments")
        self._rank = ids.shape.shape
        ids = ids.cast(INT64).reshape([-1])
        if count is None:
            count = concat(ids, [-1]).reduce("Max", 0) + 1
        self.count = count = count.cast(INT64).reshape([1])
        if negative_ids == "wrap":
            ids = where(ids < 0, ids + count, ids)
        self.dropped = ids < 0
        bad = count + 1
        negative = count if negative_ids == "drop" else bad
        self.ids = where(self.dropped, negative, where(ids < count, ids, bad))

    def row_shape(self, messages: Expr) -> Expr:
        return messages.shape.slice(self._rank)

    def as_matrix(self, messages: Expr) -> Expr:
        width = concat([1], self.row_shape(messages)).reduce("Prod", 0)
        return messages.reshape(self.ids.shape, width)

    def filled(self, messages: Expr, value: float) -> Expr:
        """Output rows as wide as `messages` that hold `value`."""
        return full(concat(self.count, messages.shape.slice([1])), value, messages.dtype)

    def scatter(self, start: Expr, messages: Expr, reduction: str) -> Expr:
        name, opset = SCATTERS[reduction]
        start.body.needs_opset(opset)
        if name == "add" and start.dtype == FLOAT and start.body.has_float64:
            # One by one, a float32 sum would drift, and stop growing at 2^24 messages.
            return self.scatter(start.cast(DOUBLE), messages.cast(DOUBLE), reduction).cast(FLOAT)
        # Not Expand, which the stock runtime drops when the rows are known to be empty.
        index = op("Tile", self.ids.reshape([-1, 1]), concat([1], messages.shape.slice([1])))
        rows = op("ScatterElements", with_spare_row(start), index, messages, reduction=name)
        return rows.slice([0], self.count)

    def reduce(self, start: Expr, messages: Expr, reduction: str) -> Expr:
        """As `scatter`, but NaN survives min and max."""
        rows = self.scatter(start, messages, reduction)
        if reduction in ("min", "max") and rows.dtype.is_floating_point():
            nans = [where(isnan(x), x, 0) for x in (start, messages)]
            return rows + self.scatter(nans[0], nans[1], "sum")
        return rows

    def sizes(self) -> Expr:
        ones = full(concat(self.ids.shape, [1]), 1, INT64)
        return self.scatter(self.filled(ones, 0), ones, "sum")

    def gather(self, rows: Expr) -> Expr:
        """For each message, its segment's row."""
        return op("Gather", with_spare_row(rows), self.ids)


def with_spare_row(rows: Expr) -> Expr:
    return concat(rows, full(concat([1], rows.shape.slice([1])), 0, rows.dtype))


def make_messages(data: Expr, indices: Expr | None, weights: Expr | None) -> Expr:
    messages = (data if indices is None else op("Gather", data, indices)).widen()
    if weights is None:
        return messages
    rank = messages.shape.shape
    padded = concat(weights.shape, full(rank, 1, INT64)).slice([0], rank)
    return messages * weights.cast(messages.dtype).reshape(padded)


def neutral(reduction: str, dtype: ir.DataType, finite: bool = False) -> float:
    """What a reduction starts from."""
    if reduction not in ("min", "max"):
        return int(reduction == "prod")
    if dtype.is_floating_point() and not finite:
        return math.inf if reduction == "min" else -math.inf
    limit = dtype.max if reduction == "min" else dtype.min
    return float(limit) if dtype.is_floating_point() else int(limit)


def reduce_segments(
    segments: Segments, messages: Expr, dtype: ir.DataType, reduction: str, empty: str
) -> Expr:
    require(reduction != "sqrt_n" or dtype.is_floating_point(), "sqrt_n needs float data")
    matrix = segments.as_matrix(messages)
    start = segments.filled(matrix, neutral(reduction, dtype, finite=empty == "extreme"))
    rows = segments.reduce(start, matrix, reduction)
    if reduction in ("mean", "sqrt_n"):
        sizes = segments.sizes()
        divisor = where(sizes > 0, sizes, 1).cast(rows.dtype)
        rows /= divisor if reduction == "mean" else op("Sqrt", divisor)
    elif reduction in ("min", "max") and empty == "zero":
        rows = where(segments.sizes() > 0, rows, 0)
    return rows.reshape(segments.count, segments.row_shape(messages)).cast(dtype)


@expansion("SegmentReduce")
def segment_reduce(
    data: Expr,
    segment_ids: Expr,
    num_segments: Expr | None,
    indices: Expr | None,
    weights: Expr | None,
    *,
    reduction: str,
    negative_ids: str,
    empty: str,
) -> Expr:
    segments = Segments(segment_ids, num_segments, negative_ids)
    messages = make_messages(data, indices, weights)
    return reduce_segments(segments, messages, data.dtype, reduction, empty)


@expansion("ScatterReduce")
def scatter_reduce(
    base: Expr,
    segment_ids: Expr,
    data: Expr,
    indices: Expr | None,
    weights: Expr | None,
    *,
    reduction: str,
    include_self: int,
    negative_ids: str,
) -> Expr:
    segments = Segments(segment_ids, base.shape.slice([0], [1]), negative_ids)
    kept = base.widen()
    matrix = segments.as_matrix(make_messages(data, indices, weights).cast(kept.dtype))
    kept = kept.reshape(segments.count, matrix.shape.slice([1]))
    nothing = segments.filled(matrix, neutral(reduction, kept.dtype))
    if include_self and reduction in ("sum", "mean"):
        # The base comes last, or a large one would swallow small messages one by one.
        rows = kept + segments.reduce(nothing, matrix, reduction)
    else:
        rows = segments.reduce(kept if include_self else nothing, matrix, reduction)
    sizes = segments.sizes()
    if reduction == "mean":
        rows /= (sizes + 1 if include_self else where(sizes > 0, sizes, 1)).cast(rows.dtype)
    if not include_self:
        rows = where(sizes > 0, rows, kept)
    return rows.reshape(base.shape).cast(base.dtype)


@expansion("ScatterAlong")
def scatter_along(
    base: Expr,
    index: Expr,
    updates: Expr,
    *,
    axis: int,
    span: int,
    reduction: str,
    include_self: int,
    negative_ids: str,
) -> Expr:
    sizes, first = (
        base.shape,
        base.shape.shape + axis if axis < 0 else base.body.constant([axis], INT64),
    )
    outer, positions, inner, count = (
        concat([1], x).reduce("Prod", 0)
        for x in (
            sizes.slice([0], first),
            sizes.slice(first, first + span),
            sizes.slice(first + span),
            updates.shape.slice(first, first + 1),
        )
    )
    index = index.cast(INT64)
    index = where(index < 0, index + positions, index) if negative_ids == "wrap" else index
    index = checked(index, (index < 0) | ~(index < positions))
    shape = concat(outer, count, inner)
    index = op(
        "Expand", index.reshape(where(index.shape.shape > 1, shape, concat([1], count, [1]))), shape
    )
    rows, data = base.reshape(outer, positions, inner), updates.reshape(shape)
    if reduction == "replace":
        return (
            op("ScatterElements", rows.widen(), index, data.widen(), axis=1)
            .cast(base.dtype)
            .reshape(sizes)
        )
    blocks, columns = (op("Range", 0, x.reshape([]), 1) for x in (outer, inner))
    ids = (op("Unsqueeze", blocks, [1, 2]) * positions + index) * inner + columns
    options: dict[str, Any] = {
        "reduction": reduction,
        "include_self": include_self,
        "negative_ids": "error",
    }
    return scatter_reduce(
        base.reshape([-1]), ids.reshape([-1]), data.reshape([-1]), None, None, **options
    ).reshape(sizes)


@expansion("SegmentSoftmax")
def segment_softmax(
    scores: Expr, segment_ids: Expr, num_segments: Expr | None, *, negative_ids: str
) -> Expr:
    segments = Segments(segment_ids, num_segments, negative_ids)
    x = segments.as_matrix(scores.widen())
    e = exp(x - segments.gather(segments.scatter(segments.filled(x, -math.inf), x, "max")))
    y = e / segments.gather(segments.scatter(segments.filled(x, 0), e, "sum"))
    if negative_ids == "drop":
        y = where(segments.dropped.reshape([-1, 1]), 0, y)
    return y.reshape(scores.shape).cast(scores.dtype)


@expansion("SortSegments")
def sort_segments(
    segment_ids: Expr, num_segments: Expr | None, indices: Expr | None, *, negative_ids: str
) -> tuple[Expr, Expr]:
    segments = Segments(segment_ids, num_segments, negative_ids)
    # The lookup refuses bad ids, and gives dropped messages the highest.
    limit = segments.count.reshape([]) + 1
    ids = op("Gather", op("Range", 0, limit, 1), segments.ids)
    kept = concat([0], (~segments.dropped).cast(INT64)).reduce("Sum", 0)
    # Of equal elements, TopK takes the earlier first.
    order = op("TopK", ids, kept, outputs=2, result=1, largest=0)
    names = order if indices is None else op("Gather", indices, order).cast(INT64)
    return op("Gather", ids, order).cast(ir.DataType.INT32), names


@expansion("RepeatIndices")
def repeat_indices(counts: Expr) -> Expr:
    """An element's index is the number of runs that end at or before it."""
    ends = op("CumSum", concat([0], checked(counts.cast(INT64), counts < 0)), [0])
    total = ends.slice([-1])
    ending = Segments(ends.slice([1]), total + 1, "error").sizes().reshape([-1])
    return op("CumSum", ending, [0]).slice([0], total)
