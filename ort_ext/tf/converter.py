"""tf2onnx with our operators."""

import contextlib
import itertools
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import onnx
import onnx_ir as ir
import onnxruntime
import tensorflow as tf
from onnx_ir.passes.common import ShapeInferencePass
from tf2onnx import constants, optimizer, shape_inference, tf_utils, tfonnx

from ort_ext.expansions.expr import NoBodyError
from ort_ext.rewrite import files, rewrite
from ort_ext.rewrite.targets import TargetName
from ort_ext.schema import DOMAIN, OPSET, SCHEMAS
from ort_ext.session import create_session
from ort_ext.tf import freezing, sources, sparse  # noqa: F401  (it registers formulas)
from ort_ext.tf.formulas import expand_formulas

DEFAULT_OPSET = 18
# tf2onnx lacks the first two, and would read bfloat16 as float16, which overflows.
EXTRA_TYPES = {
    tf.qint8.as_datatype_enum: onnx.TensorProto.INT8,
    tf.qint32.as_datatype_enum: onnx.TensorProto.INT32,
    tf.bfloat16.as_datatype_enum: onnx.TensorProto.BFLOAT16,
}

logger = logging.getLogger(__name__)


class ConversionError(RuntimeError):
    """The model holds something that ONNX Runtime could not run."""


def convert(
    function: Any,
    input_signature: Sequence[Any] | None = None,
    output_path: str | os.PathLike[str] | None = None,
    *,
    opset: int = DEFAULT_OPSET,
    signature_key: str | None = None,
    target: TargetName = "cpu",
    **options: Any,
) -> onnx.ModelProto:
    """Converts a tf.function, a Keras model or a SavedModel to an optimized, portable model.

    A SavedModel is given loaded or by its folder, and `signature_key` picks one of its signatures.
    `input_signature` may be omitted where the model has its own. `target` is the optimizer's.
    `options`, such as `inputs_as_nchw`, go to tf2onnx's `process_tf_graph`.
    """
    newest = max(constants.OPSET_TO_IR_VERSION)
    if not 13 <= opset <= newest:
        raise ValueError(f"opset is {opset}, but must be from 13 to {newest}, tf2onnx's newest")
    if not isinstance(input_signature, list | tuple | None):
        raise TypeError(
            f"input_signature is {input_signature!r}, but must be a list of tf.TensorSpec; "
            "the file to write is output_path"
        )
    source = sources.load(function)
    concrete = sources.trace(source, input_signature, signature_key)
    model = _run_tf2onnx(source, concrete, opset, options)
    _restore_domain(model)
    _check_converted(model)
    if any(value.shape is None for value in model.graph.outputs):
        ShapeInferencePass(check_type=False, strict_mode=False)(model)
    logger.info("%s", rewrite(model, target=target, mend=False))
    proto = ir.to_proto(model)
    _check_loads(proto)
    if output_path is not None and (content := files.serialize(proto)) is not None:
        Path(output_path).write_bytes(content)
    elif output_path is not None:
        ir.save(model, output_path, "protobuf", f"{Path(output_path).name}.data", 1024)
    return proto


def _run_tf2onnx(source: Any, concrete: Any, opset: int, options: dict[str, Any]) -> ir.Model:
    arguments = concrete.inputs[: len(concrete.inputs) - len(concrete.captured_inputs)]
    inputs = [tensor.name for tensor in arguments]
    outputs = [tensor.name for tensor in concrete.outputs if tensor.dtype != tf.resource]
    frozen, tables, arrays = freezing.freeze(source, concrete, inputs, outputs)
    with tf.Graph().as_default() as tf_graph, _extra_types(), _unknown_ranks_kept():
        tf.import_graph_def(frozen, name="")
        try:
            graph = tfonnx.process_tf_graph(
                tf_graph,
                opset=opset,
                extra_opset=[onnx.helper.make_opsetid(DOMAIN, OPSET)],
                input_names=[*inputs, *arrays],
                output_names=outputs,
                tensors_to_rename=_public_names(arguments, outputs, concrete.structured_outputs),
                initialized_tables=tables,
                **options,
            )
        except ValueError as error:
            raise ConversionError(f"tf2onnx cannot convert this model: {error}") from error
    model: ir.Model = ir.from_proto(
        optimizer.optimize_graph(graph).make_model("converted by ort-ext")
    )
    freezing.restore_constants(model, arrays)
    try:
        expand_formulas(model)
    except NoBodyError as error:
        raise ConversionError(f"cannot convert {error}") from None
    return model


def _public_names(arguments: list[Any], outputs: list[str], results: Any) -> dict[str, str]:
    """Inputs are named as their spec or argument; outputs by their key, or output_0 and so on."""
    wanted = {}
    for tensor in arguments:
        given = tensor.op.node_def.attr["_user_specified_name"].s.decode()
        wanted[tensor.name] = given or tensor.op.name
    wanted |= {name: f"output_{at}" for at, name in enumerate(outputs)}
    if isinstance(results, Mapping) and len(results) == len(outputs):
        wanted |= dict(zip(outputs, sorted(results), strict=True))  # TensorFlow sorts them too.
    names: dict[str, str] = {}
    for tensor_name, name in wanted.items():  # The parts of a SparseTensor share a name.
        candidates = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(1)))
        names[tensor_name] = next(free for free in candidates if free not in names.values())
    return names


@contextlib.contextmanager
def _extra_types() -> Iterator[None]:
    """Teaches tf2onnx these types, and quantized constants, for one conversion."""
    plain_tensor = tf_utils.tf_to_onnx_tensor

    def any_tensor(tensor: Any, name: str = "") -> Any:
        if not tf.as_dtype(tensor.dtype).is_quantized:
            return plain_tensor(tensor, name)
        records = tf.make_ndarray(tensor)
        return onnx.numpy_helper.from_array(records.view(records.dtype[0]), name)

    with (
        mock.patch.dict(tf_utils.TF_TO_ONNX_DTYPE, EXTRA_TYPES),
        mock.patch.object(tf_utils, "tf_to_onnx_tensor", any_tensor),
    ):
        yield


def _unknown_ranks_kept() -> contextlib.AbstractContextManager[Any]:
    """tf2onnx would take an input of unknown rank for a scalar, and convert its readers so."""
    infer = shape_inference.infer_shape_for_op

    def infer_unless_input(operation: Any) -> Any:
        is_open = operation.type == "Placeholder" and operation.get_attr("shape").unknown_rank
        return not is_open and infer(operation)

    return mock.patch.object(shape_inference, "infer_shape_for_op", infer_unless_input)


def _unknown_nodes(model: ir.Model) -> list[ir.Node]:
    opset = model.opset_imports[""]
    nodes = model.graph.all_nodes()
    return [node for node in nodes if node.domain == "" and not onnx.defs.has(node.op_type, opset)]


def _restore_domain(model: ir.Model) -> None:
    """tf2onnx forgets the domain of a node that it copies into a branch or a loop."""
    for node in _unknown_nodes(model):
        if node.op_type in SCHEMAS:
            node.domain = DOMAIN


def _check_converted(model: ir.Model) -> None:
    """tf2onnx only logs an op that it does not know, and leaves it in the graph."""
    if left := {node.op_type: node.name for node in _unknown_nodes(model)}:
        names = ", ".join(f"{op_type} (node {name})" for op_type, name in left.items())
        raise ConversionError(f"nothing converts these TensorFlow ops: {names}")


def _check_loads(model: onnx.ModelProto) -> None:
    """Catches the rest, such as a type that the runtime has no kernel for."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    try:
        create_session(model, options, providers=["CPUExecutionProvider"], optimize=False)
    except Exception as error:  # The runtime's exceptions share no narrower base.
        raise ConversionError(f"ONNX Runtime cannot load the converted model: {error}") from error
