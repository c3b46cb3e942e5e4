"""tf2onnx handlers for our operators. They apply only to conversions that import our domain."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from onnx import TensorProto, helper
from tf2onnx import utils
from tf2onnx.graph import Graph, Node
from tf2onnx.handler import tf_op
from tf2onnx.onnx_opset.controlflow import Select
from tf2onnx.onnx_opset.tensor import ScatterND

from ort_ext.schema import DOMAIN, OPSET, SCHEMAS

Handler = Callable[[Graph, Node], None]

REDUCTIONS = {
    "Sum": "sum",
    "Prod": "prod",
    "Min": "min",
    "Max": "max",
    "Mean": "mean",
    "SqrtN": "sqrt_n",
}
# TensorFlow's name and ours, where the inputs and attributes correspond as they are.
RENAMED = {
    **{name: name for name in ("Selu", "Elu", "InTopK", "QuantizedAdd")},
    **{f"{name}Grad": f"{name}Grad" for name in ("Selu", "Elu", "Relu", "Relu6", "Softplus")},
    **{
        f"Addons>{name.capitalize()}{suffix}": name + suffix
        for name in ("Lisht", "Mish", "TanhShrink", "SoftShrink", "HardShrink")
        for suffix in ("", "Grad")
    },
    "InTopKV2": "InTopK",
}
SPARSE_SEGMENTS = {
    f"SparseSegment{kind}{suffix}": REDUCTIONS[kind]
    for kind in ("Sum", "Mean", "SqrtN")
    for suffix in ("", "WithNumSegments")
}
SORTED_SEGMENTS = {f"Segment{kind}": REDUCTIONS[kind] for kind in list(REDUCTIONS)[:5]}
COUNTED_SEGMENTS = {
    name: REDUCTIONS[kind]
    for kind in ("Sum", "Prod", "Min", "Max")
    for name in (f"UnsortedSegment{kind}", f"Segment{kind}V2")
}
TENSOR_SCATTERS = {
    f"TensorScatter{kind}": reduction
    for kind, reduction in zip(
        ["Update", "Add", "Sub", "Min", "Max"], ["none", "add", "add", "min", "max"], strict=True
    )
}


def handles(names: Iterable[str]) -> Callable[[Handler], None]:
    def register(handler: Handler) -> None:
        tf_op.register_handler(
            lambda graph, node, **_: handler(graph, node), OPSET, list(names), DOMAIN, {}
        )

    return register


def become(graph: Graph, node: Node, op_type: str, inputs: list[str], **attributes: Any) -> None:
    """Turns `node` into one of ours, keeping only the attributes that ours has too."""
    known = {attribute.name for attribute in SCHEMAS[op_type].attributes}
    for name in set(node.attr) - known:
        del node.attr[name]
    node.type, node.domain = op_type, DOMAIN
    graph.replace_inputs(node, inputs)
    for name, value in attributes.items():
        node.set_attr(name, value)


def constant(graph: Graph, value: float | list[int], dtype: int) -> str:
    array = np.array(value, helper.tensor_dtype_to_np_dtype(dtype))
    return str(graph.make_const(utils.make_name("constant"), array).output[0])


@handles(RENAMED)
def rename(graph: Graph, node: Node) -> None:
    become(graph, node, RENAMED[node.type], list(node.input))


@handles(["QuantizedBiasAdd"])
def quantized_bias_add(graph: Graph, node: Node) -> None:
    become(graph, node, "QuantizedAdd", list(node.input), headroom_bits=17)


@handles(["LeakyReluGrad"])
def leaky_relu_gradient(graph: Graph, node: Node) -> None:
    (dy, x), dtype = node.input, graph.get_dtype(node.input[0])
    alpha = constant(graph, node.get_attr_value("alpha", 0.2), dtype)
    positive = graph.make_node("Greater", [x, constant(graph, 0, dtype)]).output[0]
    node.type = "Where"
    graph.replace_inputs(node, [positive, dy, graph.make_node("Mul", [dy, alpha]).output[0]])


@handles(["Select", "SelectV2"])
def select(graph: Graph, node: Node) -> None:
    """A real Where. tf2onnx multiplies by the mask, so a NaN or infinity not chosen leaks out."""
    ranks = [graph.get_rank(name) for name in node.input]
    if node.type == "Select" and not (ranks[0] == 0 or (ranks[0] and ranks[0] in ranks[1:])):
        # Its condition lines up with the first axes, and not the last, whatever the ranks.
        rank = _emit(graph, "Shape", _emit(graph, "Shape", node.input[1]))
        one = helper.make_tensor("value", TensorProto.INT64, [1], [1])
        padded = _emit(
            graph,
            "Concat",
            _emit(graph, "Shape", node.input[0]),
            _emit(graph, "ConstantOfShape", rank, value=one),
            axis=0,
        )
        shape = _emit(graph, "Slice", padded, constant(graph, [0], TensorProto.INT64), rank)
        graph.replace_input(node, node.input[0], _emit(graph, "Reshape", node.input[0], shape), 0)
    node.type = "SelectV2"
    if graph.get_dtype(node.output[0]) in SCHEMAS["Lisht"].types:
        node.type = "Where"
    else:
        Select.version_9(graph, node)


def _emit(graph: Graph, op_type: str, *inputs: str, **attributes: Any) -> str:
    return str(graph.make_node(op_type, list(inputs), attr=attributes).output[0])


def _ignores_bad_indices(node: Node) -> bool:
    policy = node.attr.pop("bad_indices_policy", None)
    return policy is not None and bool(policy.s == b"IGNORE")


def _are_inside(graph: Graph, indices: str, table: str) -> str:
    """For each tuple of int64 coordinates, whether it lies within `table`."""
    zero, last = (constant(graph, [n], TensorProto.INT64) for n in (0, -1))
    depth = _emit(graph, "Gather", _emit(graph, "Shape", indices), last)
    limits = _emit(graph, "Slice", _emit(graph, "Shape", table), zero, depth)
    is_bad = _emit(
        graph,
        "Or",
        _emit(graph, "Less", indices, zero),
        _emit(graph, "GreaterOrEqual", indices, limits),
    )
    count = _emit(
        graph, "ReduceSum", _emit(graph, "Cast", is_bad, to=TensorProto.INT64), last, keepdims=0
    )
    return _emit(graph, "Not", _emit(graph, "Cast", count, to=TensorProto.BOOL))


def _places_inside(graph: Graph, indices: str, table: str) -> str:
    """Where in `indices` the good tuples stand, in the form that GatherND takes."""
    is_good = _are_inside(graph, indices, table)
    return _emit(graph, "Transpose", _emit(graph, "NonZero", is_good), perm=[1, 0])


def _with_leading_axis(graph: Graph, name: str) -> str:
    """A lone tuple has no place to stand in without one."""
    return _emit(graph, "Unsqueeze", name, constant(graph, [0], TensorProto.INT64))


def _drop_bad_updates(graph: Graph, scatter: Node) -> None:
    base, indices, updates = scatter.input
    indices, updates = (_with_leading_axis(graph, name) for name in (indices, updates))
    places = _places_inside(graph, indices, base)
    graph.replace_inputs(
        scatter, [base, *(_emit(graph, "GatherND", x, places) for x in (indices, updates))]
    )


@handles(TENSOR_SCATTERS)
def tensor_scatter(graph: Graph, node: Node) -> None:
    reduction, ignores = TENSOR_SCATTERS[node.type], _ignores_bad_indices(node)
    utils.make_sure(reduction == "none" or graph.opset >= 16, "%s needs opset 16", node.type)
    graph.insert_new_node_on_input(node, "Cast", node.input[1], to=TensorProto.INT64)
    if node.type == "TensorScatterSub":
        graph.insert_new_node_on_input(node, "Neg", node.input[2])
    node.type = "ScatterND"
    if reduction != "none":
        node.set_attr("reduction", reduction)
    if ignores:
        _drop_bad_updates(graph, node)


@handles(["GatherNd"])
def gather_nd(graph: Graph, node: Node) -> None:
    """A bad index that is ignored gives zeros."""
    table, indices = node.input[0], _emit(graph, "Cast", node.input[1], to=TensorProto.INT64)
    node.type = "GatherND"
    if not _ignores_bad_indices(node):
        graph.replace_inputs(node, [table, indices])
        return
    indices = _with_leading_axis(graph, indices)
    places = _places_inside(graph, indices, table)
    rows = _emit(graph, "GatherND", table, _emit(graph, "GatherND", indices, places))
    first, second, last, end = (constant(graph, [n], TensorProto.INT64) for n in (0, 1, -1, 2**62))
    leading = _emit(graph, "Slice", _emit(graph, "Shape", indices), first, last)
    row_shape = _emit(graph, "Slice", _emit(graph, "Shape", rows), second, end)
    zero = constant(graph, 0, graph.get_dtype(table))
    zeros = _emit(graph, "Expand", zero, _emit(graph, "Concat", leading, row_shape, axis=0))
    node.type = "Squeeze"
    graph.replace_inputs(node, [_emit(graph, "ScatterND", zeros, places, rows), first])


@handles(["ScatterNd"])
def scatter_nd(graph: Graph, node: Node) -> None:
    """TensorFlow adds the updates of a repeated index, where tf2onnx keeps the last."""
    utils.make_sure(graph.opset >= 16, "ScatterNd needs opset 16 or later")
    ignores = _ignores_bad_indices(node)
    ScatterND.version_11(graph, node)
    node.type = "ScatterND"
    node.set_attr("reduction", "add")
    if ignores:
        _drop_bad_updates(graph, node)


def reduce_segments(graph: Graph, node: Node, inputs: list[str], **attributes: str) -> None:
    dtype = graph.get_dtype(inputs[0])
    become(graph, node, "SegmentReduce", inputs, **attributes)
    if dtype in SCHEMAS["SegmentReduce"].types:
        return
    numpy_type = helper.tensor_dtype_to_np_dtype(dtype)
    wraps = attributes["reduction"] in ("sum", "prod")
    fits = numpy_type.kind in "iu" and (wraps or dtype != TensorProto.UINT64)
    utils.make_sure(fits, "a segment %s of %s", attributes["reduction"], numpy_type)
    wide = graph.make_node("Cast", [inputs[0]], attr={"to": TensorProto.INT64}).output[0]
    graph.replace_input(node, inputs[0], wide, 0)
    out = node.output[0]
    graph.insert_new_node_on_output("Cast", out, to=dtype)
    graph.set_dtype(out, TensorProto.INT64)
    if not wraps:  # An empty segment holds the extreme of the narrow type.
        limits = np.iinfo(numpy_type)
        bounds = [constant(graph, limit, TensorProto.INT64) for limit in (limits.min, limits.max)]
        graph.insert_new_node_on_output("Clip", out, inputs=[out, *bounds])


@handles(SORTED_SEGMENTS)
def sorted_segments(graph: Graph, node: Node) -> None:
    reduce_segments(graph, node, list(node.input), reduction=SORTED_SEGMENTS[node.type])


@handles(COUNTED_SEGMENTS)
def counted_segments(graph: Graph, node: Node) -> None:
    reduction = COUNTED_SEGMENTS[node.type]
    reduce_segments(
        graph, node, list(node.input), reduction=reduction, negative_ids="drop", empty="extreme"
    )


@handles(SPARSE_SEGMENTS)
def sparse_segments(graph: Graph, node: Node) -> None:
    data, indices, ids, count = [*node.input, ""][:4]
    reduce_segments(graph, node, [data, ids, count, indices], reduction=SPARSE_SEGMENTS[node.type])
