"""What the translations share: the opsets that record nodes, and small shape helpers."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import onnx_ir as ir
import onnxscript

from ort_ext import lowering
from ort_ext.schema import DOMAIN, OPSET

F = TypeVar("F", bound=Callable[..., Any])

# Their stubs describe eager tensors; the exporter passes graph values.
op: Any = onnxscript.opset18
ours: Any = onnxscript.values.Opset(DOMAIN, OPSET)

TRANSLATIONS: dict[Any, Callable[..., Any]] = {}


def translates(*torch_operators: Any) -> Callable[[F], F]:
    def register(translation: F) -> F:
        # torch reads annotations as ONNX types, and logs a warning for each `ir.Value` among them.
        def unannotated(*arguments: Any, **keywords: Any) -> Any:
            return translation(*arguments, **keywords)

        TRANSLATIONS.update(dict.fromkeys(torch_operators, unannotated))
        return translation

    return register


def dims(x: ir.Value) -> list[int | ir.SymbolicDim]:
    """The traced shape of an operator's argument. Equal symbols are equal at run time."""
    assert x.shape is not None
    return list(x.shape)


def dtype_of(x: ir.Value) -> ir.DataType:
    assert x.dtype is not None
    return x.dtype


def scalar(value: ir.Value | float, dtype: ir.DataType) -> ir.Value:
    """A number, which the exporter passes as a value if it depends on the inputs' sizes."""
    if isinstance(value, ir.Value):
        return cast(ir.Value, value if value.dtype == dtype else op.Cast(value, to=dtype))
    return RECORDER.constant(value, dtype)


def ints(values: Sequence[int]) -> ir.Value:
    return RECORDER.constant(list(values))


class Recorder:
    """The builder that ort_ext.lowering writes to."""

    def op(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> Any:
        return getattr(op, op_type)(*inputs, **attributes)

    def ours(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> Any:
        return getattr(ours, op_type)(*inputs, **attributes)

    def constant(self, content: Any, dtype: ir.DataType = ir.DataType.INT64) -> Any:
        return op.Constant(value=ir.tensor(content, dtype=dtype))


RECORDER: lowering.Builder[ir.Value] = Recorder()


def transpose(x: ir.Value, order: list[int]) -> ir.Value:
    return x if order == sorted(order) else op.Transpose(x, perm=order)


def to_front(axes: Sequence[int], rank: int) -> list[int]:
    """The order of axes that puts `axes` first."""
    return [*axes, *(axis for axis in range(rank) if axis not in axes)]


def inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def arange(size: ir.Value) -> ir.Value:
    return lowering.counting(RECORDER, size)
