"""Arithmetic that records standard ONNX nodes, so that an expansion reads like its formula."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from ort_ext.schema import DOMAIN

BOOL, INT64 = ir.DataType.BOOL, ir.DataType.INT64
FLOAT, DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE
LOWEST_OPSET = 13

# A number takes the type of the tensors beside it; a list is an int64 vector.
Operand: TypeAlias = "Expr | float | list[int]"


class NoBodyError(Exception):
    """A node cannot be written in standard ONNX; the message says why."""


def require(condition: bool, reason: str) -> None:
    if not condition:
        raise NoBodyError(reason)


class Body:
    """The nodes of one function, and the lowest opset in which they can be written."""

    def __init__(
        self, opset: int, is_for_any_provider: bool = False, has_our_operators: bool = False
    ) -> None:
        self.opset, self.has_our_operators = opset, has_our_operators
        self.has_float64 = self.has_loops = not is_for_any_provider
        self.needed_opset = LOWEST_OPSET
        self.tape = self._outermost = ir.tape.Tape()
        self._constants: dict[tuple[str, ir.DataType], Expr] = {}

    def needs_opset(self, opset: int) -> None:
        self.needed_opset = max(self.needed_opset, opset)

    def constant(self, value: npt.ArrayLike, dtype: ir.DataType) -> Expr:
        key = repr(value), dtype
        if key not in self._constants:
            tensor = ir.tensor(np.array(value, dtype.numpy()))
            self._constants[key] = Expr(
                self, self._outermost.op("Constant", [], {"value": tensor}), dtype
            )
        return self._constants[key]


class Expr:
    """A tensor in a function body. Its type is known; its rank is not."""

    def __init__(self, body: Body, value: ir.Value, dtype: ir.DataType) -> None:
        self.body, self.value, self.dtype = body, value, dtype

    def cast(self, dtype: ir.DataType) -> Expr:
        return self if dtype == self.dtype else op("Cast", self, dtype=dtype, to=int(dtype))

    def widen(self) -> Expr:
        """The half types compute in float32."""
        is_half = self.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
        return self.cast(FLOAT) if is_half else self

    @property
    def shape(self) -> Expr:
        return op("Shape", self, dtype=INT64)

    def reshape(self, *parts: Operand) -> Expr:
        """Reshapes to the concatenation of `parts`, in which 0 means 0."""
        if len(parts) == 1 and isinstance(parts[0], list):
            return op("Reshape", self, parts[0])
        self.body.needs_opset(14)
        return op("Reshape", self, concat(*parts), allowzero=1)

    def slice(self, start: Operand, stop: Operand | None = None) -> Expr:
        return op("Slice", self, start, [2**63 - 1] if stop is None else stop)

    def reduce(self, kind: str, axis: int, keepdims: bool = True) -> Expr:
        if kind == "Sum" or self.body.opset >= 18:
            return op(f"Reduce{kind}", self, [axis], keepdims=int(keepdims))
        return op(f"Reduce{kind}", self, axes=[axis], keepdims=int(keepdims))

    def __add__(self, other: Operand) -> Expr:
        return op("Add", self, other)

    def __sub__(self, other: Operand) -> Expr:
        return op("Sub", self, other)

    def __mul__(self, other: Operand) -> Expr:
        return op("Mul", self, other)

    def __truediv__(self, other: Operand) -> Expr:
        return op("Div", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> Expr:
        return op("Sub", other, self)

    def __rtruediv__(self, other: float) -> Expr:
        return op("Div", other, self)

    def __neg__(self) -> Expr:
        return op("Neg", self)

    def __abs__(self) -> Expr:
        return op("Abs", self)

    def __lt__(self, other: Operand) -> Expr:
        return op("Less", self, other, dtype=BOOL)

    def __gt__(self, other: Operand) -> Expr:
        return op("Greater", self, other, dtype=BOOL)

    def equals(self, other: Operand) -> Expr:
        return op("Equal", self, other, dtype=BOOL)

    def __and__(self, other: Expr) -> Expr:
        return op("And", self, other, dtype=BOOL)

    def __or__(self, other: Expr) -> Expr:
        return op("Or", self, other, dtype=BOOL)

    def __invert__(self) -> Expr:
        return op("Not", self, dtype=BOOL)


def op(
    op_type: str,
    *operands: Operand,
    dtype: ir.DataType | None = None,
    outputs: int = 1,
    result: int = 0,
    is_ours: bool = False,
    **attributes: Any,
) -> Expr:
    """Records a node and returns output `result`, by default typed as its first non-mask input."""
    tensors = [operand for operand in operands if isinstance(operand, Expr)]
    body = tensors[0].body
    common = next((tensor.dtype for tensor in tensors if tensor.dtype != BOOL), BOOL)
    inputs = [
        x if isinstance(x, Expr) else body.constant(x, INT64 if isinstance(x, list) else common)
        for x in operands
    ]
    values = [x.value for x in inputs]
    results = body.tape.op_multi_out(
        op_type, values, attributes, num_outputs=outputs, domain=DOMAIN if is_ours else ""
    )
    return Expr(body, results[result], dtype or common)


def repeated(count: Expr, step: Callable[..., Sequence[Expr]], *state: Expr) -> list[Expr]:
    """A loop. `step` takes its number and the state, and gives the next state and any more results.

    This gives the last state, and a stack of each other result. With no steps, a stack's shape is
    made up.
    """
    body, outer = count.body, count.body.tape
    counter, goes_on = (ir.Value(type=ir.TensorType(x), shape=ir.Shape([])) for x in (INT64, BOOL))
    carried = [Expr(body, ir.Value(type=ir.TensorType(x.dtype)), x.dtype) for x in state]
    always = body.constant(True, BOOL)
    body.tape = inner = ir.tape.Tape()
    still = op("Identity", Expr(body, goes_on, BOOL)).value
    results = step(Expr(body, counter, INT64), *carried)
    body.tape = outer
    inputs = [counter, goes_on, *(x.value for x in carried)]
    # A name may not hide one of the graph around it.
    for at, value in enumerate([*inputs, *(x for node in inner.nodes for x in node.outputs)]):
        value.name = f"loop{len(outer.nodes)}_{at}"
    for result in results:
        result.value.dtype = result.dtype
    still.type, still.shape = goes_on.type, goes_on.shape
    graph = ir.Graph(inputs, [still, *(x.value for x in results)], nodes=inner.nodes, name="step")
    given = [x.value for x in (count, always, *state)]
    outputs = outer.op_multi_out("Loop", given, {"body": graph}, num_outputs=len(results))
    return [Expr(body, output, x.dtype) for output, x in zip(outputs, results, strict=True)]


def concat(*parts: Operand) -> Expr:
    return op("Concat", *parts, axis=0)


def full(shape: Expr, value: float, dtype: ir.DataType) -> Expr:
    tensor = ir.tensor(np.array([value], dtype.numpy()))
    return op("ConstantOfShape", shape, dtype=dtype, value=tensor)


def checked(x: Expr, is_bad: Expr) -> Expr:
    """`x`, in a run that fails if any of `is_bad` is true."""
    faults = concat([0], is_bad.cast(INT64).reshape([-1])).reduce("Sum", 0)
    # A Reshape after this one would be merged with it, and the check lost.
    one = op("Reshape", x.body.constant([1], INT64), faults + 1).reduce("Sum", 0, keepdims=False)
    return x * one.cast(x.dtype)


def where(condition: Expr, chosen: Operand, otherwise: Operand) -> Expr:
    return op("Where", condition, chosen, otherwise)


def isnan(x: Expr) -> Expr:
    return op("IsNaN", x, dtype=BOOL)


def maximum(x: Expr, y: Operand) -> Expr:
    return op("Max", x, y)


def minimum(x: Expr, y: Operand) -> Expr:
    return op("Min", x, y)


def clamp(x: Expr, lower: float, upper: float) -> Expr:
    return minimum(maximum(x, lower), upper)


def exp(x: Expr) -> Expr:
    return op("Exp", x)


def tanh(x: Expr) -> Expr:
    return op("Tanh", x)


def sin(x: Expr) -> Expr:
    return op("Sin", x)


def expm1(x: Expr) -> Expr:
    """e^x - 1 for x <= 0, without cancellation near 0."""
    t = tanh(0.5 * x)
    return 2 * t / (1 - t)


def log1p(x: Expr) -> Expr:
    """ln(1 + x) for x in [0, 1]; the quotient undoes the rounding of 1 + x."""
    rounded = 1 + x
    return where(rounded.equals(1), x, op("Log", rounded) * (x / (rounded - 1)))
