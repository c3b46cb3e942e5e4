"""Type and shape inference, in onnx and in the runtime: names survive and nothing is invented."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.support.calls import Call
from tests.support.samples import OPERATORS, sample
from tests.support.sessions import (
    bare_model,
    element_type,
    feeds_of,
    node_graph,
    run,
    value_info,
)

ANY = None  # a dimension, or a whole shape, that is not known
OMITTED = "omitted"
# The operator, its inputs' declared shapes, and the shapes of its outputs.
SYMBOLIC = [
    ("Lisht", [["N", 3, ANY]], [["N", 3, ANY]]),
    ("Lisht", [ANY], [ANY]),
    ("SeluGrad", [["N", 3], ["N", 3]], [["N", 3]]),
    ("Snake", [["N", 4, "T"], [1, 4, 1]], [["N", 4, "T"]]),
    ("Sparsemax", [["N", "C"]], [["N", "C"]]),
    ("DenseUpdate", [["N", 2], ["N", 2]], [["N", 2]]),
    ("SegmentReduce", [["E", "H", 8], ["E"]], [[ANY, "H", 8]]),
    ("SegmentReduce", [["A", "B", 8], ["A", "B"], []], [[ANY, 8]]),
    ("SegmentReduce", [["N", 8], []], [[ANY, "N", 8]]),
    ("SegmentReduce", [["N", 8], ["E"], OMITTED, ["E"]], [[ANY, 8]]),
    ("SegmentReduce", [["N", 8], ANY], [ANY]),
    ("SegmentReduce", [ANY, ["E"]], [ANY]),
    ("ScatterReduce", [["N", "F"], ["E"], ["E", "F"]], [["N", "F"]]),
    ("EmbeddingBag", [[100, "D"], ["E"], ["B"]], [["B", "D"]]),
    ("SegmentSoftmax", [["E", 4], ["E"]], [["E", 4]]),
    ("SortSegments", [["E"], [], ["E"]], [["E"], ["E"]]),
    ("BiasAdd", [["N", 4], [4]], [["N", 4]]),
    ("PairwiseDot", [["B", 3, "D"], ["B", "D"], ["B", 2, "D"]], [["B", 15]]),
    ("PairwiseDot", [["B", "K", 8], ["B", 8]], [ANY]),
    ("InTopK", [["B", 10], ["B"], []], [["B"]]),
    ("QuantizedAdd", [["N", 1], [1, 4], [], [], [], []], [["N", 4], [], []]),
    ("QuantizedAdd", [["N", 4], ["M", 1], [], [], [], []], [[ANY, 4], [], []]),
    ("QuantizedAdd", [["N", 4], ANY, [], [], [], []], [ANY, [], []]),
    ("GroupByWindow", [["N"]], [["N"], [ANY], [ANY]]),
]


def declared_model(call, shapes):
    inputs = [None if s == OMITTED else x for x, s in zip(call.inputs, shapes, strict=False)]
    graph = node_graph(call.op, inputs, call.attributes)
    for declared, shape in zip(graph.input, (s for s in shapes if s != OMITTED), strict=True):
        declared.type.CopyFrom(
            helper.make_tensor_type_proto(declared.type.tensor_type.elem_type, shape)
        )
    return bare_model(graph)


def shape_of(value):
    """onnx calls the dimensions that it does not know unk__0, unk__1 and so on."""
    if not value.type.tensor_type.HasField("shape"):
        return ANY
    sizes = [
        dim.dim_value if dim.HasField("dim_value") else dim.dim_param
        for dim in value.type.tensor_type.shape.dim
    ]
    return [ANY if size == "" or str(size).startswith("unk__") else size for size in sizes]


def inferred_outputs(model):
    return onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph.output


@pytest.mark.parametrize(("op", "inputs", "outputs"), SYMBOLIC, ids=str)
def test_onnx_keeps_symbolic_dimensions(op, inputs, outputs):
    assert list(map(shape_of, inferred_outputs(declared_model(sample(op), inputs)))) == outputs


@pytest.mark.parametrize(("op", "inputs", "outputs"), SYMBOLIC, ids=str)
def test_runtime_keeps_symbolic_dimensions(cpu, op, inputs, outputs):
    session = cpu.session(declared_model(sample(op), inputs))
    for output, shape in zip(session.get_outputs(), outputs, strict=True):
        # The C API cannot leave one size open, so such a shape may stay unknown, which reads as [].
        assert output.shape == shape or (output.shape == [] and (shape is ANY or ANY in shape))


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize("op", OPERATORS)
def test_onnx_infers_types_and_accepts_the_model(op, dtype):
    call = sample(op, dtype)
    model = bare_model(node_graph(op, call.inputs, call.attributes))
    for output in model.graph.output:
        output.ClearField("type")
    model = onnx.shape_inference.infer_shapes(model, strict_mode=True)
    onnx.checker.check_model(model, full_check=True)
    for output, expected in zip(model.graph.output, call.expected, strict=True):
        assert output.type.tensor_type.elem_type == element_type(expected.dtype)
        for size, true_size in zip(shape_of(output), expected.exact.shape, strict=True):
            assert size in (ANY, true_size)


def test_onnx_knows_that_rational_tanh_of_integers_is_float32():
    model = bare_model(node_graph("RationalTanh", [np.int8([1])], {}))
    model.graph.output[0].ClearField("type")
    assert inferred_outputs(model)[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT


def test_onnx_reads_a_constant_num_segments():
    graph = node_graph("SegmentReduce", sample("SegmentReduce").inputs[:3], {})
    del graph.input[2]
    graph.initializer.append(numpy_helper.from_array(np.array(8), "in2"))
    assert shape_of(inferred_outputs(bare_model(graph))[0]) == [8, 3, 5]


@pytest.mark.parametrize(
    "call",
    [
        Call("Lisht", np.int32([1])),
        Call("LishtGrad", np.float32([1]), np.float64([1])),
        Call("SegmentReduce", np.float32([1]), np.float32([0])),
        Call("Lisht", np.float32([1]), alpha=1.0),
        Call("DenseUpdate", np.float32([1]), np.float32([1])),
    ],
    ids=repr,
)
def test_onnx_checker_refuses_a_wrong_node(call):
    graph = node_graph(call.op, call.inputs, call.attributes)
    graph.output[0].CopyFrom(value_info("out0", call.inputs[0].dtype, [1]))
    errors = onnx.checker.ValidationError, onnx.shape_inference.InferenceError
    with pytest.raises(errors, match=call.op):
        onnx.checker.check_model(bare_model(graph), full_check=True)


DECLARATIONS = {
    "fixed": lambda shape: shape,
    "unnamed": lambda shape: [ANY] * len(shape),
    "first_unnamed": lambda shape: [ANY, *shape[1:]][: len(shape)],
    "unknown_rank": lambda shape: ANY,
}
SHAPED = [sample(op) for op in dict.fromkeys(op for op, _, _ in SYMBOLIC)]
SHAPED.append(Call("EmbeddingBag", *sample("EmbeddingBag").inputs, include_last_offset=1))
SHAPED.append(Call("SortSegments", [2, -1, 0], negative_ids="drop"))
SHAPED.append(Call("PairwiseDot", *sample("PairwiseDot").inputs))
SHAPED.append(Call("PairwiseDot", *sample("PairwiseDot").inputs, pairs="upper", diagonal=1))


@pytest.mark.parametrize("declaration", DECLARATIONS)
@pytest.mark.parametrize("call", SHAPED, ids=lambda call: call.op)
def test_a_later_shape_node_is_never_folded_to_a_wrong_value(cpu, call, declaration):
    model = declared_model(call, [DECLARATIONS[declaration](x.shape) for x in call.inputs])
    for output in model.graph.output:
        model.graph.node.append(helper.make_node("Shape", [output.name], [f"{output.name}_shape"]))
        output.CopyFrom(value_info(f"{output.name}_shape", np.int64))
    shapes = run(cpu.session(model), feeds_of(call.inputs))
    assert [tuple(shape) for shape in shapes] == [each.exact.shape for each in call.expected]
