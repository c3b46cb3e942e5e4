"""The table of inference steps, and the fall-backs to the library's and onnx's shape rules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import onnx
import onnx_ir as ir

from ort_ext.rewrite.analysis.sizes import Size, Symbol, is_small, unknown
from ort_ext.rewrite.analysis.terms import Term, require
from ort_ext.schema import SCHEMAS, StaticInput, infer_shapes

# A step fills in what it can prove of a term, or returns an earlier term that equals it.
Step = Callable[[Term], Term | None]
STEPS: dict[str, Step] = {}

# onnx's inference gives every operator's types and ranks. Its sizes are used only for these:
# elsewhere (pooling, ConvTranspose, STFT, Resize) it has disagreed with runtimes.
_TRUSTED_SIZES = frozenset(
    "ArgMax ArgMin BatchNormalization DequantizeLinear Dropout GRU "  # noqa: SIM905
    "GlobalAveragePool GlobalMaxPool GroupNormalization InstanceNormalization IsInf IsNaN LSTM "
    "LayerNormalization MatMul NonZero Pad QuantizeLinear RMSNormalization RNN Split TopK".split()
)
_KEEP_CHANNELS = frozenset(["AveragePool", "ConvTranspose", "LpPool", "MaxPool"])


def infers(ops: str) -> Callable[[Step], Step]:
    def register(step: Step) -> Step:
        STEPS.update(dict.fromkeys(ops.split(), step))
        return step

    return register


def set_shape(term: Term, dims: Iterable[Size | None]) -> None:
    """Sets the shape, with a new symbol for each unknown size."""
    term.shape = tuple(
        size if size is not None and is_small(size) else unknown(Symbol(term, axis))
        for axis, size in enumerate(dims)
    )


def infer_with_library(outputs: Sequence[Term]) -> None:
    """Fills in the `outputs` of one of our operators."""
    first = outputs[0]
    schema = SCHEMAS[first.op]
    inputs = [
        StaticInput(term.shape, term.elements[0] if term.elements else None) if term else None
        for term in first.inputs
    ]
    shapes = infer_shapes(schema, inputs, first.attributes)
    require(len(shapes) == len(outputs))
    for term, dims in zip(outputs, shapes, strict=True):
        if dims is not None:
            set_shape(term, dims)
    if (own_type := first[0].dtype) in schema.types:
        for term, code in zip(outputs, schema.output_types(own_type, len(outputs)), strict=True):
            term.dtype = ir.DataType(code)


def infer_with_onnx(node: ir.Node, schema: onnx.defs.OpSchema, outputs: Sequence[Term]) -> None:
    """Fills in the `outputs` of a standard operator."""
    inputs = outputs[0].inputs
    if any(term and not term.dtype for term in inputs):
        return
    symbols: dict[Size, str] = {}

    def spell(size: Size) -> int | str:
        return size if isinstance(size, int) else symbols.setdefault(size, f"s{len(symbols)}")

    types, constants = {}, {}
    for value, term in zip(node.inputs, inputs, strict=True):
        if value is not None and value.name:
            dims = None if term.shape is None else list(map(spell, term.shape))
            types[value.name] = onnx.helper.make_tensor_type_proto(term.dtype, dims)
            if term.elements is not None and (array := term.array) is not None:
                constants[value.name] = onnx.numpy_helper.from_array(array)
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            schema, ir.serde.serialize_node(node), types, constants
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return
    sizes = {name: size for size, name in symbols.items()}
    for term in outputs:
        result = inferred.get(term.value.name or "", onnx.TypeProto()).tensor_type
        term.dtype = ir.DataType(result.elem_type)
        if result.HasField("shape"):
            found = [
                dim.dim_value if dim.HasField("dim_value") else sizes.get(dim.dim_param)
                for dim in result.shape.dim
            ]
            all_trusted = term.op in _TRUSTED_SIZES
            trusted = len(found) if all_trusted else 2 * (term.op in _KEEP_CHANNELS)
            set_shape(term, [size if i < trusted else None for i, size in enumerate(found)])
