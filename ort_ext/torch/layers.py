"""The operators of `functional`, each as one node, and those of torch's that float64 needs anew."""

from typing import Any

import onnx
import onnx_ir as ir
import onnxscript
import torch
from onnxscript.function_libs.torch_lib.ops.nn import aten_elu

from ort_ext.schema import DOMAIN, OPSET, SCHEMAS
from ort_ext.torch import functional  # noqa: F401  (it defines the operators)
from ort_ext.torch.nodes import dtype_of, op, ours, scalar, translates

operators = torch.ops.ort_ext


def _count(count: ir.Value | int | None) -> ir.Value | None:
    return None if count is None else scalar(count, ir.DataType.INT64)


@translates(operators.lisht.default)
def lisht(x: ir.Value) -> Any:
    return ours.Lisht(x)


@translates(torch.ops.aten.selu.default)
def selu(x: ir.Value) -> Any:
    # The standard operator has float32 constants, and the runtime has no float64 kernel for it.
    return ours.Selu(x)


@translates(torch.ops.aten.leaky_relu.default)
def leaky_relu(x: ir.Value, negative_slope: float = 0.01) -> Any:
    if dtype_of(x) != ir.DataType.DOUBLE:
        return op.LeakyRelu(x, alpha=negative_slope)
    # An attribute would round the slope to float32.
    scaled = op.Mul(x, scalar(negative_slope, ir.DataType.DOUBLE))
    return op.Where(op.Less(x, scalar(0, ir.DataType.DOUBLE)), scaled, x)


@translates(torch.ops.aten.elu.default)
def elu(x: ir.Value, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Any:
    if dtype_of(x) != ir.DataType.DOUBLE or (scale, input_scale) != (1, 1):
        return aten_elu(x, alpha, scale, input_scale)
    scaled = op.Mul(op.Elu(x), scalar(alpha, ir.DataType.DOUBLE))
    return op.Where(op.Less(x, scalar(0, ir.DataType.DOUBLE)), scaled, x)


@translates(operators.rational_tanh.default)
def rational_tanh(x: ir.Value) -> Any:
    return ours.RationalTanh(op.Cast(x, to=ir.DataType.FLOAT) if x.dtype == ir.DataType.BOOL else x)


@translates(operators.snake.default)
def snake(x: ir.Value, alpha: ir.Value, scale: ir.Value | None = None) -> Any:
    # As in eager mode, mixed types compute in float32 or float64, and the result has that of x.
    inputs = [x, alpha] if scale is None else [x, alpha, scale]
    if all(value.dtype == x.dtype for value in inputs):
        return ours.Snake(*inputs)
    wide = ir.DataType.DOUBLE if x.dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT
    return op.Cast(ours.Snake(*(op.Cast(value, to=wide) for value in inputs)), to=dtype_of(x))


@translates(operators.sparsemax.default)
def sparsemax(x: ir.Value, dim: int = -1) -> Any:
    return ours.Sparsemax(x, axis=dim)


@translates(operators.segment_reduce.default)
def segment_reduce(
    data: ir.Value,
    segment_ids: ir.Value,
    num_segments: ir.Value | int | None = None,
    reduction: str = "sum",
) -> Any:
    count, dtype = _count(num_segments), dtype_of(data)
    if dtype in SCHEMAS["SegmentReduce"].types:
        return ours.SegmentReduce(data, segment_ids, count, reduction=reduction)
    # As in eager mode, narrow integers and booleans are reduced in int64.
    wide = op.Cast(data, to=ir.DataType.INT64)
    return op.Cast(ours.SegmentReduce(wide, segment_ids, count, reduction=reduction), to=dtype)


@translates(operators.segment_softmax.default)
def segment_softmax(
    scores: ir.Value, segment_ids: ir.Value, num_segments: ir.Value | int | None = None
) -> Any:
    return ours.SegmentSoftmax(scores, segment_ids, _count(num_segments))


@translates(operators.in_top_k.default)
def in_top_k(predictions: ir.Value, targets: ir.Value, k: ir.Value | int) -> Any:
    # onnxscript refuses an input and an attribute of one name, so it is shown only the input.
    full = onnx.defs.get_schema("InTopK", domain=DOMAIN)
    types = [(t.type_param_str, t.allowed_type_strs, "") for t in full.type_constraints]
    schema = onnx.defs.OpSchema(
        full.name, DOMAIN, OPSET, inputs=full.inputs, outputs=full.outputs, type_constraints=types
    )
    return onnxscript.values.Op(ours, full.name, schema)(predictions, targets, _count(k))
