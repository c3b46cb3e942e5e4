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


def constant(graph: Graph, value: float, dtype: int) -> str:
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
    condition = node.input[0]
    if graph.get_dtype(node.output[0]) not in SCHEMAS["Lisht"].types:
        Select.version_9(graph, node)
        return
    ranks = [graph.get_rank(name) for name in node.input[1:]]
    rank = next((known for known in ranks if known is not None), None)
    if node.type == "Select" and graph.get_rank(condition) == 1 and rank != 1:
        utils.make_sure(rank is not None, "Select by rows needs inputs of known rank")
        axes = graph.make_const(utils.make_name("axes"), np.arange(1, rank, dtype=np.int64))
        column = graph.make_node("Unsqueeze", [condition, axes.output[0]]).output[0]
        graph.replace_input(node, condition, column, 0)
    node.type = "Where"


@handles(["ScatterNd"])
def scatter_nd(graph: Graph, node: Node) -> None:
    """TensorFlow adds the updates of a repeated index, where tf2onnx keeps the last."""
    utils.make_sure(graph.opset >= 16, "ScatterNd needs opset 16 or later")
    ScatterND.version_11(graph, node)
    node.type = "ScatterND"
    node.set_attr("reduction", "add")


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


def skip_unique(graph: Graph, nodes: list[Node]) -> list[Node]:
    """Reads table[ids] where embedding_lookup_sparse reads table[unique(ids)][positions].

    Unique serves TensorFlow's sharded tables, and takes longer than the whole lookup.
    """

    def source(name: str) -> Node:
        node = graph.get_node_by_output(name)
        return source(node.input[0]) if node.type == "Identity" else node

    def gathers_rows(node: Node) -> bool:
        if node.type != "GatherV2" or node.get_attr_value("batch_dims", 0):
            return False
        axis = source(node.input[2])
        return bool(axis.is_const() and axis.get_tensor_value() == 0)

    for node in nodes:
        if node.type in SPARSE_SEGMENTS or gathers_rows(node):
            rows, unique = source(node.input[0]), source(node.input[1])
            if (
                unique.type == "Unique"
                and gathers_rows(rows)
                and [rows.input[1], node.input[1]] == unique.output
            ):
                graph.replace_inputs(node, [rows.input[0], unique.input[0], *node.input[2:]])
    return nodes
