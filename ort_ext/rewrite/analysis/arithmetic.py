"""Inference for operators that compute."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np
from onnx_ir import DataType

from ort_ext.rewrite.analysis.inference import infers, set_shape
from ort_ext.rewrite.analysis.sizes import (
    Size,
    broadcast_shapes,
    divide,
    is_natural,
    is_small,
    parts,
    product,
)
from ort_ext.rewrite.analysis.terms import FLOATS, INTEGERS, Term


def _equal(a: Size, b: Size) -> Size | None:
    if a == b:
        return 1
    return 0 if is_natural(a - b - 1) or is_natural(b - a - 1) else None


_ON_SIZES: dict[str, Callable[..., Size | None]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": divide,
    "Equal": _equal,
    "Where": lambda condition, a, b: {0: b, 1: a}.get(condition),
}
_ON_FLOATS = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}

# The right operand that changes nothing, and whether it also does so on the left.
_NEUTRAL = {"Add": (0, True), "Sub": (0, False), "Mul": (1, True), "Div": (1, False)}


def _fits(size: Size, dtype: DataType) -> bool:
    """Whether `size` is exact in an integer type. Lengths are taken to be, as the graph must."""
    if isinstance(size, int):
        return bool(dtype.min <= size <= dtype.max)
    return dtype == DataType.INT64 or all(s.is_length for part, _ in parts(size) for s in part)


def round_to(number: float, dtype: DataType) -> float:
    with np.errstate(over="ignore"):
        return float(np.array(number).astype(dtype.numpy()))


@infers(
    "Abs Ceil Clip Cos CumSum Elu Erf Exp Floor Gelu HardSigmoid HardSwish LeakyRelu Log "
    "LogSoftmax Mish Not PRelu Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Softmax Softplus "
    "Softsign Sqrt Tanh ScatterElements ScatterND ScatterReduce SegmentSoftmax "
    "BiasAdd HardShrink Lisht Snake SoftShrink Sparsemax TanhShrink"
)
def _same_shape(t: Term) -> None:
    t.shape = t[0].shape


@infers("Neg")
def _negate(t: Term) -> None:
    t.shape = t[0].shape
    if t.dtype in FLOATS and t[0].fill is not None:
        t.computed_fill = -t[0].fill


@infers("Cast CastLike")
def _cast(t: Term) -> Term | None:
    source = t[0]
    t.dtype = t[1].dtype if t.op == "CastLike" else DataType(t.get("to", 0))
    t.shape, t.static = source.shape, source.static
    if t.dtype and t.dtype == source.dtype:
        return source
    if t.dtype in INTEGERS and all(_fits(size, t.dtype) for size in source.elements or ()):
        t.elements = source.elements
    if source.fill is not None and t.dtype in FLOATS:
        t.computed_fill = round_to(source.fill, t.dtype)
    elif source.fill in (0, 1) and t.dtype in INTEGERS:
        t.computed_fill = int(source.fill or 0)
    return None


@infers(
    "Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Or Pow Sub Sum Where"
)
def _elementwise(t: Term) -> Term | None:
    if len(t.inputs) == 1:
        return t[0]
    if t.op.startswith(("Equal", "Greater", "Less")):
        t.dtype = DataType.BOOL
    elif t.op == "Where":
        t.dtype = t[1].dtype
    if t.op in _NEUTRAL:
        neutral, commutes = _NEUTRAL[t.op]
        for kept, other in [(t[0], t[1]), (t[1], t[0])][: 1 + commutes]:
            if other.fill == neutral and other.broadcasts_into(kept):
                return kept
    set_shape(t, broadcast_shapes(*(operand.dims for operand in t.inputs)))
    if t.dtype in FLOATS and t.op in _ON_FLOATS:
        if t[0].fill is not None and t[1].fill is not None:
            with np.errstate(all="ignore"):
                t.computed_fill = round_to(_ON_FLOATS[t.op](t[0].fill, t[1].fill), t.dtype)
    elif t.op in _ON_SIZES:
        _compute_elements(t)
    return None


def _compute_elements(t: Term) -> None:
    count = t.dims[0] if t.dims else 1
    if isinstance(count, int):
        operands = [x.sizes if len(x.sizes) == count else x.sizes * count for x in t.inputs]
        results = [size for size in map(_ON_SIZES[t.op], *operands) if size is not None]
        exact = t.dtype == DataType.BOOL or all(_fits(size, t.dtype) for size in results)
        if exact and len(results) == count and all(map(is_small, results)):
            t.elements = tuple(results)


@infers("ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum")
def _reduce(t: Term) -> None:
    axes, keep = t.reduced_axes(), t.get("keepdims", 1)
    t.shape = tuple(1 if i in axes else n for i, n in enumerate(t[0].dims) if keep or i not in axes)
    if t.op == "ReduceProd" and axes and t.dtype == DataType.INT64:
        t.elements = (product(t[0].sizes),)


@infers("Gemm")
def _gemm(t: Term) -> None:
    t.shape = (t[0].dims[t.get("transA", 0)], t[1].dims[1 - t.get("transB", 0)])


@infers("Conv")
def _conv(t: Term) -> None:
    """The weights give the rank and the channels, even after an operator that nothing infers."""
    channels, _, *kernel = t[1].dims
    set_shape(t, [t[0].shape[0] if t[0].shape else None, channels, *[None] * len(kernel)])


@infers("STFT")
def _stft(t: Term) -> None:
    set_shape(t, [t[0].dims[0], None, None, 2])
