"""A function as a graph of constants. The largest stay outside it if all would not fit."""

import math
from typing import Any

import onnx_ir as ir
import tensorflow as tf
from tf2onnx import tf_loader

# A graph may have 2 GiB, and tf2onnx copies it many times.
MOST_BYTES = 256 << 20


def freeze(
    source: Any, concrete: Any, inputs: list[str], outputs: list[str]
) -> tuple[Any, Any, dict[str, Any]]:
    """The graph, its hash tables, and the array for each placeholder that it has gained."""
    sizes = (math.prod(x.shape) * x.dtype.size for x in concrete.variables)
    is_large = sum(sizes) > MOST_BYTES
    with tf.device("/cpu:0"):
        graph, tables = tf_loader.from_trackable(source, concrete, inputs, outputs, is_large)
    if not is_large:
        return graph, tables, {}
    constants = {x.name: x for x in graph.node if x.op == "Const"}
    lengths = {name: len(x.attr["value"].tensor.tensor_content) for name, x in constants.items()}
    arrays, left = {}, sum(lengths.values())
    for name in sorted(lengths, key=lengths.__getitem__, reverse=True):
        if left <= MOST_BYTES:
            break
        node, left = constants[name], left - lengths[name]
        tensor = node.attr["value"].tensor
        arrays[f"{name}:0"] = tf.make_ndarray(tensor)
        node.op = "Placeholder"
        node.attr["shape"].shape.CopyFrom(tensor.tensor_shape)
        del node.attr["value"]
    with tf.Graph().as_default():
        tf.import_graph_def(graph, name="")
        return tf_loader.tf_optimize([*inputs, *arrays], outputs, graph), tables, arrays


def restore_constants(model: ir.Model, arrays: dict[str, Any]) -> None:
    for value in [x for x in model.graph.inputs if x.name in arrays]:
        model.graph.inputs.remove(value)
        value.const_value = ir.tensor(arrays[value.name or ""], name=value.name)
        model.graph.register_initializer(value)
