"""The bags. Each body is about as quick as the nodes that exporters write for it."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ort_ext.expansions.expr import (
    FLOAT,
    INT64,
    Expr,
    checked,
    concat,
    full,
    isnan,
    maximum,
    op,
    repeated,
    require,
    where,
)
from ort_ext.expansions.registry import expansion
from ort_ext.expansions.segments import Segments, make_messages, reduce_segments

# Gives the rows that a vector of indices names, times their weights.
Read = Callable[[Expr, Expr | None], Expr]


def _pool(rows: Expr, axis: Expr | list[int], reduction: str) -> tuple[Expr, ...]:
    """For `_finish`. The runtime's extremes may drop a NaN, which a sum of sizes keeps."""
    if reduction in ("sum", "mean"):
        return (op("ReduceSum", rows, axis, keepdims=0),)
    rows.body.needs_opset(18)
    return tuple(op(f"Reduce{kind}", rows, axis, keepdims=0) for kind in (reduction.title(), "L1"))


def _finish(pooled: tuple[Expr, ...], lengths: Expr, reduction: str) -> Expr:
    if reduction == "sum":
        return pooled[0]
    if reduction == "mean":
        return pooled[0] / maximum(lengths.cast(pooled[0].dtype), 1)
    return where(lengths > 0, where(isnan(pooled[1]), pooled[1], pooled[0]), 0)


def _by_loop(read: Read, indices: Expr, weights: Expr | None, bounds: Expr, reduction: str) -> Expr:
    starts, ends = (x.reshape([-1, 1]) for x in (bounds.slice([0], [-1]), bounds.slice([1])))

    def reduce_bag(bag: Expr) -> tuple[Expr, ...]:
        start, end = op("Gather", starts, bag), op("Gather", ends, bag)
        return _pool(
            read(indices.slice(start, end), weights and weights.slice(start, end)), [0], reduction
        )

    bags, row_shape = (
        starts.shape.slice([0], [1]),
        read(indices.slice([0], [0]), None).shape.slice([1]),
    )
    pooled = tuple(x.reshape(bags, row_shape) for x in repeated(bags.reshape([]), reduce_bag))
    return _finish(
        pooled, (ends - starts).reshape(bags, full(row_shape.shape, 1, INT64)), reduction
    )


def _by_offsets(
    read: Read,
    table: Expr,
    indices: Expr,
    offsets: Expr,
    weights: Expr | None,
    reduction: str,
    include_last_offset: int,
    padding_idx: int | None,
) -> Expr:
    """The result is in the type that `read` gives."""
    indices, offsets = indices.cast(INT64), offsets.cast(INT64)
    limits = concat(offsets, indices.shape)
    is_bad = concat(
        offsets.slice([0], [1]) > 0, limits.slice([1]) < limits.slice([0], [-1]), offsets < 0
    )
    bounds = checked(offsets if include_last_offset else limits, is_bad)
    if weights is not None:  # One weight may stand for all.
        own = concat(weights.shape, [1]).slice([1], [-1])
        weights = op("Expand", weights.widen(), concat(indices.shape, own))
    if padding_idx is not None:
        rows = table.shape.slice([0], [1])
        other_spelling = rows + padding_idx if padding_idx < 0 else padding_idx - rows
        kept = ~(indices.equals(padding_idx) | indices.equals(other_spelling))
        bounds = op("Gather", op("CumSum", concat([0], kept.cast(INT64)), [0]), bounds)
        indices = op("Compress", indices, kept, axis=0)
        weights = weights and op("Compress", weights, kept, axis=0)
    is_usual = reduction in ("sum", "mean", "max") and table.dtype not in (ir.DataType.INT32, INT64)
    if is_usual and table.body.has_loops:
        return _by_loop(read, indices, weights, bounds, reduction)
    # An entry's bag is the number of bounds at or before it, less one.
    starts = Segments(bounds, indices.shape + 1, "error").sizes().reshape([-1])
    ids, bags = op("CumSum", starts, [0]).slice([0], indices.shape) - 1, bounds.shape - 1
    segments, messages = Segments(where(ids < bags, ids, -1), bags, "drop"), read(indices, weights)
    return reduce_segments(segments, messages, messages.dtype, reduction, "zero")


@expansion("EmbeddingBag")
def embedding_bag(
    table: Expr,
    indices: Expr,
    offsets: Expr,
    weights: Expr | None,
    *,
    reduction: str,
    include_last_offset: int,
    padding_idx: int | None,
) -> Expr:
    def read(some: Expr, factors: Expr | None) -> Expr:
        return make_messages(table, some, factors)

    options = reduction, include_last_offset, padding_idx
    return _by_offsets(read, table, indices, offsets, weights, *options).cast(table.dtype)


def _along_last_axis(messages: Expr, indices: Expr, reduction: str) -> Expr:
    pooled = _pool(messages, indices.shape.shape - 1, reduction)
    return _finish(pooled, indices.shape.slice([-1]).reshape([]), reduction)


@expansion("PaddedBag")
def padded_bag(table: Expr, indices: Expr, weights: Expr | None, *, reduction: str) -> Expr:
    return _along_last_axis(make_messages(table, indices, weights), indices, reduction).cast(
        table.dtype
    )


def _quotient(x: Expr, divisor: int) -> Expr:
    """Of floats that are whole numbers."""
    return op("Floor", x * (1 / divisor))


def _nibbles(x: Expr, format: str) -> Expr:
    """A matrix of bytes as one of twice the width, in float32."""
    column = op("Unsqueeze", x.cast(FLOAT), [2])
    high = _quotient(column, 16)
    codes = op("Concat", column - 16 * high, high, axis=2)
    codes = codes - 16 * _quotient(codes, 8) if format == "int4" else codes
    return op("Flatten", codes)


def _as_floats(octets: Expr, dtype: ir.DataType) -> Expr:
    """The two finite numbers that each row of bytes holds. ONNX cannot reinterpret bits."""
    info = np.finfo(dtype.numpy())
    places = [256**at for at in range(dtype.numpy().itemsize)]
    pairs = octets.cast(INT64).reshape(octets.shape.slice([0], [1]), [2, len(places)])
    bits = (pairs * places).reduce("Sum", 2, keepdims=False)
    unit, exponents = 2**info.nmant, np.arange(2**info.nexp)
    powers = np.ldexp(1.0, np.maximum(exponents, 1) + info.minexp - 1 - info.nmant)
    leading = np.where(exponents > 0, unit, 0)
    steps, ones = (
        op("Gather", bits.body.constant(np.concatenate(halves).tolist(), FLOAT), bits / unit)
        for halves in [(powers, -powers), (leading, leading)]
    )
    return (op("Mod", bits, unit).cast(FLOAT) + ones) * steps


def _decoded(
    table: Expr,
    indices: Expr,
    scales: Expr | None,
    zero_points: Expr | None,
    format: str,
    block_size: int,
) -> Expr:
    """The rows that a vector of indices names."""
    codes = op("Gather", table, indices)
    if format.startswith("fused"):
        dtype = FLOAT if format == "fused8" else ir.DataType.FLOAT16
        ending = _as_floats(op("Slice", codes, [-2 * dtype.numpy().itemsize], [2**62], [1]), dtype)
        codes = op("Slice", codes, [0], [-2 * dtype.numpy().itemsize], [1])
        values = codes.cast(FLOAT) if format == "fused8" else _nibbles(codes, format)
        return values * op("Slice", ending, [0], [1], [1]) + op("Slice", ending, [1], [2], [1])
    values = codes.cast(FLOAT) if format == "plain" else _nibbles(codes, format)
    count, width = values.shape.slice([0], [1]), values.shape.slice([1])
    rows = op("Mod", indices.cast(INT64), table.shape.slice([0], [1])).reshape([-1, 1])
    blocks = (width + (block_size - 1)) / block_size if block_size else width * 0 + 1

    def places(stride: Expr, is_shared: Expr) -> Expr:
        return (rows * stride + op("Range", 0, blocks.reshape([]), 1)) * (~is_shared).cast(INT64)

    def for_each_block(x: Expr) -> Expr:
        return op("Gather", x.reshape([-1]), places(blocks, op("Size", x, dtype=INT64) < 2))

    def for_each_column(x: Expr) -> Expr:
        if not block_size:
            return x
        spread = op(
            "Expand",
            op("Unsqueeze", x, [2]),
            concat([1, 1], where(width < block_size, width, block_size)),
        )
        return op("Slice", op("Flatten", spread), [0], width, [1])

    if scales is not None and format == "plain" and not block_size:
        given = [for_each_block(x).reshape(count) for x in (scales, zero_points) if x is not None]
        return op("DequantizeLinear", codes, *given, dtype=FLOAT, axis=0)
    if zero_points is not None and format == "plain":
        values -= for_each_column(for_each_block(zero_points).cast(FLOAT))
    elif zero_points is not None:
        rank = zero_points.shape.shape
        at = places(where(rank > 1, (blocks + 1) / 2 * 2, blocks), rank < 1)
        pairs = _nibbles(op("Gather", zero_points.reshape([-1]), at / 2).reshape([-1, 1]), format)
        zeros = op("GatherElements", pairs, op("Mod", at, 2).reshape([-1, 1]), axis=1)
        values -= for_each_column(zeros.reshape(at.shape))
    return values if scales is None else values * for_each_column(for_each_block(scales))


@expansion("QuantizedBag")
def quantized_bag(
    table: Expr,
    indices: Expr,
    offsets: Expr | None,
    weights: Expr | None,
    scales: Expr | None,
    zero_points: Expr | None,
    *,
    reduction: str,
    include_last_offset: int,
    padding_idx: int | None,
    format: str,
    block_size: int,
) -> Expr:
    require(block_size >= 0, f"block_size is {block_size}")
    flat = indices.reshape([-1])
    rows = _decoded(table, flat, scales, zero_points, format, block_size)
    rows = make_messages(rows, None, weights and weights.reshape([-1]))
    width = rows.shape.slice([1])
    if offsets is None and padding_idx is None:
        return _along_last_axis(rows.reshape(indices.shape, width), indices, reduction)
    axes = indices.shape.slice([0], [-1])
    count = concat([1], axes).reduce("Prod", 0, keepdims=False)
    starts = offsets or op("Range", 0, count, 1) * indices.shape.slice([-1])
    # The decoded rows travel as weights, so that each bag only slices them.
    options = reduction, include_last_offset * bool(offsets), padding_idx
    out = _by_offsets(lambda _, own: own or rows, table, flat, starts, rows, *options)
    return out if offsets else out.reshape(axes, width)
