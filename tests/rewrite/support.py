"""Writing small models as text, and checking all that a rewrite promises."""

from collections import Counter
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

from ort_ext import create_session
from ort_ext.rewrite import files, optimize_with_report
from ort_ext.rewrite.engine import Optimizer
from ort_ext.rewrite.outline import Outline
from ort_ext.rewrite.targets import TARGETS, Target
from tests.support.backends import GPUS
from tests.support.sessions import session_options, stock_session

EXPORTS = Path(__file__).parents[1] / "data" / "exports"
TOLERANCES = {"bfloat16": 5e-2, "float16": 1e-2, "float32": 2e-5, "float64": 1e-12}
# The CPU without programs, which shows what the other rules make of a model.
TARGETS["unfused"] = Target(has_blocked_layout=False, runs_programs=False)
CPU = ["CPUExecutionProvider"]


def parse(signature, body, opset=20, functions="", **constants):
    """A model whose initializers are `constants`; Python floats are float32."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "ai.ort_ext" : 1, "local" : 1]>'
    model = onnx.parser.parse_model(f"{header} test {signature} {{ {body} }} {functions}")
    for name, value in constants.items():
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def floats(*shape, dtype=np.float32, seed=0):
    return (3 * np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def ids(rows, *shape, seed=0):
    """Negative ones too, as ONNX allows."""
    return np.random.default_rng([seed, rows, *shape]).integers(-rows, rows, shape)


def op_counts(model):
    """Of the model's own nodes, at any depth; our operators are marked with a star."""
    bare = onnx.ModelProto(graph=model.graph)
    nodes = (node for graph in files.graphs(bare) for node in graph.node)
    return Counter("*" * (node.domain == "ai.ort_ext") + node.op_type for node in nodes)


def our_session(model):
    return create_session(model, session_options(), CPU, optimize=False)


def assert_close(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        tolerance = TOLERANCES.get(wanted.dtype.name, 0)
        scale = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=1))
        if wanted.dtype.name == "bfloat16":
            got, wanted = got.astype(float), wanted.astype(float)
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance * scale)


def passes_full_check(model):
    try:
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError:
        return False
    return True


def check(model, *samples, reference=None, mend=False, target="cpu"):
    """Optimizes `model` and checks every promise. Returns the result and the report.

    Outputs are compared with those of `reference`, or else of `model`, in the stock runtime.
    """
    before = model.SerializeToString()
    result, report = optimize_with_report(model, mend=mend, target=target)
    assert model.SerializeToString() == before
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    assert optimize_with_report(result, mend=mend, target=target)[0] == result
    if report.has_changes and not any(op.startswith("*") for op in op_counts(model)):
        assert Optimizer("cpu", mend).may_apply(Outline(model)), "create_session would not look"
    onnx.checker.check_model(result, full_check=passes_full_check(model))
    original = stock_session(reference or model)
    sessions = [our_session(result), stock_session(result)]
    for gpu in GPUS:
        own = optimize_with_report(model, mend=mend, target="cuda")[0]
        assert optimize_with_report(own, mend=mend, target="cuda")[0] == own
        sessions += [gpu.session(x, is_whole_model=True) for x in (result, own)]
    for session in sessions:
        for feeds in samples:
            assert_close(session.run(None, feeds), original.run(None, feeds))
    return result, report


def check_left_alone(model, reason=None):
    result, report = optimize_with_report(model)
    assert result == model
    assert result is not model
    if reason is None:
        assert not report.left
    else:
        assert any(reason in finding.message for finding in report.left), report.left


def retyped(model, dtype):
    """`model` with every float32 tensor in `dtype`, as an export of the converted module has."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    code, single = helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), onnx.TensorProto.FLOAT

    def convert(tensor):
        if tensor.data_type == single:
            array = numpy_helper.to_array(tensor)
            lowest = np.where(array == np.finfo(np.float32).min, ml_dtypes.finfo(dtype).min, array)
            tensor.CopyFrom(numpy_helper.from_array(lowest.astype(dtype), tensor.name))

    for graph in files.graphs(model):
        for value in [*graph.input, *graph.output, *graph.value_info]:
            kind = (
                value.type.sequence_type.elem_type
                if value.type.HasField("sequence_type")
                else value.type
            )
            if kind.tensor_type.elem_type == single:
                kind.tensor_type.elem_type = code
        for tensor in graph.initializer:
            convert(tensor)
        for node in graph.node:
            if node.op_type in ("ConstantOfShape", "SequenceEmpty") and not node.attribute:
                zero = numpy_helper.from_array(np.zeros(1, np.float32))
                name, default = (
                    ("dtype", single) if node.op_type == "SequenceEmpty" else ("value", zero)
                )
                node.attribute.append(helper.make_attribute(name, default))
            for attribute in node.attribute:
                if attribute.name in ("to", "dtype") and attribute.i == single:
                    attribute.i = code
                elif attribute.HasField("t"):
                    convert(attribute.t)
    return model
