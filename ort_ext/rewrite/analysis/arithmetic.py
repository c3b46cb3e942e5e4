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
from ort_ext.rewrite.analysis.terms import FLOATS, INTEGERS, MAX_ELEMENTS, Term, require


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

_DATA_TYPES = {int(dtype): dtype for dtype in DataType}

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


_UNARY = (
    "Abs Acos Asin Atan Tan "
    "BitwiseNot Ceil Clip Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish LeakyRelu Log Mish "
    "Not PRelu Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Softplus Softsign Sqrt Tanh"
)
_BROADCASTING = (
    "Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Or Pow Sub Sum Where"
)
ELEMENTWISE = frozenset(f"{_UNARY} {_BROADCASTING} Neg".split())


@infers(f"{_UNARY} LogSoftmax QuickGelu Softmax")
def _same_shape(t: Term) -> None:
    t.shape = t[0].shape


@infers("CumSum")
def _running_sum(t: Term) -> None:
    t.shape = t["x"].shape
    require(len(t["axis"].ints) == 1)
    t.axis(t["axis"].ints[0])


@infers("Neg")
def _negate(t: Term) -> None:
    t.shape = t[0].shape
    if t.dtype in FLOATS and t[0].fill is not None:
        t.computed_fill = -t[0].fill


@infers("Cast CastLike")
def _cast(t: Term) -> Term | None:
    source = t[0]
    t.dtype = t[1].dtype if t.op == "CastLike" else _DATA_TYPES.get(t.get("to"), DataType.UNDEFINED)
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


def idle_operand(t: Term) -> Term | None:
    """The operand that `t` gives back unchanged, as in `x + 0`."""
    if t.op in _NEUTRAL:
        neutral, commutes = _NEUTRAL[t.op]
        for kept, other in [(t[0], t[1]), (t[1], t[0])][: 1 + commutes]:
            if not other.is_weight and other.fill == neutral and other.broadcasts_into(kept):
                return kept
    return None


@infers(_BROADCASTING)
def _elementwise(t: Term) -> Term | None:
    if len(t.inputs) == 1:
        return t[0]
    if t.op.startswith(("Equal", "Greater", "Less")):
        t.dtype = DataType.BOOL
    elif t.op == "Where":
        t.dtype = t[1].dtype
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
    if isinstance(count, int) and count <= MAX_ELEMENTS:
        operands = [x.sizes if len(x.sizes) == count else x.sizes * count for x in t.inputs]
        require(all(len(sizes) == count for sizes in operands))
        results = [size for size in map(_ON_SIZES[t.op], *operands) if size is not None]
        exact = t.dtype == DataType.BOOL or all(_fits(size, t.dtype) for size in results)
        if exact and len(results) == count and all(map(is_small, results)):
            t.elements = tuple(results)


@infers("ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum")
def _reduce(t: Term) -> None:
    axes, keep = t.reduced_axes(), t.get("keepdims")
    t.shape = tuple(1 if i in axes else n for i, n in enumerate(t[0].dims) if keep or i not in axes)
    if t.op == "ReduceProd" and axes and t.dtype == DataType.INT64:
        t.elements = (total,) if is_small(total := product(t[0].sizes)) else None


@infers("FusedMatMul")
def _only_the_type(_: Term) -> None:
    """A rule takes it apart."""


@infers("Gemm FusedGemm")
def _gemm(t: Term) -> None:
    require(t["A"].rank == t["B"].rank == 2)
    t.shape = (t["A"].dims[bool(t.get("transA"))], t["B"].dims[not t.get("transB")])


def is_pointwise(conv: Term) -> bool:
    is_narrow = all(size == 1 for size in conv["W"].dims[2:]) and not any(conv.get("pads") or ())
    return is_narrow and set(conv.get("strides") or [1]) == {1}


@infers("Conv")
def _conv(t: Term) -> None:
    """The weights give the rank and the channels, even after an operator that nothing infers."""
    require(t["W"].rank > 2)
    channels, _, *kernel = t["W"].dims
    keeps_sizes = is_pointwise(t) and len(t[0].shape or ()) == t["W"].rank
    sizes = t[0].dims[2:] if keeps_sizes else [None] * len(kernel)
    set_shape(t, [t[0].shape[0] if t[0].shape else None, channels, *sizes])


@infers("STFT")
def _stft(t: Term) -> None:
    require(t["signal"].rank > 0)
    set_shape(t, [t["signal"].dims[0], None, None, 2])
