"""BiasAdd, PairwiseDot, InTopK, QuantizedAdd and DenseUpdate."""

import math

import onnx_ir as ir

from ort_ext.expansions.expr import (
    DOUBLE,
    FLOAT,
    INT64,
    Expr,
    checked,
    clamp,
    concat,
    full,
    maximum,
    minimum,
    op,
    require,
    where,
)
from ort_ext.expansions.registry import activation, expansion


@activation("BiasAdd")
def bias_add(x: Expr, bias: Expr, residual: Expr | None, *, activation: str) -> Expr:
    total = x + bias if residual is None else x + bias + residual
    return where(total < 0, 0, total) if activation == "relu" else total


def as_features(x: Expr) -> Expr:
    """[B, D] as [B, 1, D], and [B, K, D] as it is."""
    count = concat([1], x.shape.slice([1], [-1])).reduce("Prod", 0)
    return x.reshape(x.shape.slice([0], [1]), count, x.shape.slice([-1]))


@expansion("PairwiseDot")
def pairwise_dot(*features: Expr, pairs: str, diagonal: int) -> Expr:
    dtype = features[0].dtype
    stack = op("Concat", *map(as_features, features), axis=1).widen()
    # ONNX Runtime 1.24 leaves a product of width 0 unwritten, and merges a Transpose just before a
    # MatMul into a node that lacks float64. One more column of zeros avoids both.
    rows = op("Pad", stack, [0, 0, 0, 0, 0, 1])
    columns = op("Pad", op("Transpose", stack, perm=[0, 2, 1]), [0, 0, 0, 0, 1, 0])
    products = op("MatMul", rows, columns).cast(dtype)
    if pairs == "all":
        return products
    upper = int(pairs == "upper")  # Trilu has opset 14, as has the reshaping above.
    offset = stack.body.constant(0 if diagonal else 2 * upper - 1, INT64)
    triangle = op("Trilu", full(products.shape.slice([1]), 1, INT64), offset, upper=upper)
    kept = op("Squeeze", op("NonZero", triangle.reshape([-1])), [0])
    return op("Gather", op("Flatten", products), kept, axis=1)


@expansion("InTopK")
def in_top_k(predictions: Expr, targets: Expr, k_input: Expr | None, *, k: int | None) -> Expr:
    require((k_input is None) != (k is None), "k must be either an input or an attribute")
    scores, targets = predictions.widen(), targets.cast(INT64)
    classes = scores.shape.slice([1])
    in_range = (targets > -1) & (targets < classes)
    # Bad targets read a spare column, which exists even with no classes.
    column = op("Unsqueeze", where(in_range, targets, classes), [1])
    own = op("GatherElements", op("Pad", scores, [0, 0, 0, 1]), column, axis=1)
    better = count_per_row(scores > own)
    limit = (k or 0) if k_input is None else k_input.cast(INT64)
    return in_range & count_per_row(abs(scores) < math.inf).equals(classes) & (better < limit)


def count_per_row(mask: Expr) -> Expr:
    return mask.cast(INT64).reduce("Sum", 1, keepdims=False)


def round_half_away(x: Expr) -> Expr:
    x = x.cast(DOUBLE)
    return op("Sign", x) * op("Floor", abs(x) + 0.5)


def dequantize(codes: Expr, low: Expr, high: Expr) -> Expr:
    require(codes.dtype != ir.DataType.UNDEFINED, "the type of its codes is unknown")
    step = (high - low) / 255
    lowest = round_half_away(low / step).cast(FLOAT) * step
    return (codes.cast(DOUBLE) - int(codes.dtype.min)) * step.cast(DOUBLE) + lowest.cast(DOUBLE)


@expansion("QuantizedAdd")
def quantized_add(x: Expr, y: Expr, *ranges: Expr, headroom_bits: int) -> tuple[Expr, ...]:
    require(2 <= headroom_bits <= 23, f"headroom_bits is {headroom_bits}, but must be in [2, 23]")
    min_x, max_x, min_y, max_y = (bound.cast(FLOAT).reshape([]) for bound in ranges)
    is_good = (max_x > min_x) & (max_y > min_y) & (abs(min_x) < math.inf)
    is_good &= (abs(max_x) < math.inf) & (abs(min_y) < math.inf) & (abs(max_y) < math.inf)
    min_x = checked(min_x, ~is_good)
    reach = 2**headroom_bits * maximum(abs(minimum(min_x, min_y)), abs(maximum(max_x, max_y)))
    total = dequantize(x, min_x, max_x) + dequantize(y, min_y, max_y)
    z = round_half_away(total * ((2**32 - 1) / 2 / reach.cast(DOUBLE)))
    return clamp(z, -(2**31), 2**31 - 1).cast(ir.DataType.INT32), -reach, reach


@expansion("DenseUpdate")
def dense_update(params: Expr, update: Expr, *, mode: str) -> Expr:
    if mode == "assign":
        return op("Identity", update)
    # Opset 13 has no arithmetic on narrow integers; casting back wraps as they would.
    is_narrow = params.dtype.is_integer() and params.dtype.bitwidth < 32
    wide = params.cast(ir.DataType.INT32) if is_narrow else params.widen()
    update = update.cast(wide.dtype)
    return (wide + update if mode == "add" else wide - update).cast(params.dtype)
