"""Raising a model's opset and IR version, in place and without touching its weights."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

# From opset 7 to 18 an operator's new versions only add types, or options whose defaults keep
# the old meaning, except for those that `_upgrade` and `_is_safe` name.
OLDEST_OPSET, _NEWEST_REVIEWED = 7, 18
# The forms that replace those from before opset 13 need this one.
_LEAST_FROM_OLD = 16

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
# The opset in which attributes became inputs, and their names in the inputs' order.
_BECAME_INPUTS = {
    "Upsample": (9, ["scales"]),
    "Slice": (10, ["starts", "ends", "axes"]),
    "TopK": (10, ["k"]),
    "Clip": (11, ["min", "max"]),
    "Pad": (11, ["pads", "value"]),
    "Split": (13, ["split"]),
    **dict.fromkeys(["ReduceSum", "Squeeze", "Unsqueeze"], (13, ["axes"])),
    **{f"Reduce{kind}": (18, ["axes"]) for kind in _REDUCTIONS},
}
# The runtime has its own of these in every opset.
_OF_THE_RUNTIME = ("LayerNormalization", "SimplifiedLayerNormalization")


def standard_opset(model: ir.Model) -> int | None:
    return model.opset_imports.get("", model.opset_imports.get("ai.onnx"))


def _scopes(model: ir.Model) -> list[ir.Graph | ir.Function]:
    return [model.graph, *model.functions.values()]


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """Every node, in subgraphs and local functions too."""
    for graph in _scopes(model):
        yield from graph.all_nodes()


def raise_ir_version(model: ir.Model, version: int) -> None:
    """Before version 4 every initializer was an input, and yet a constant. It stays one."""
    if model.ir_version < 4 <= version:
        for graph in model.graphs():
            graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    model.ir_version = max(model.ir_version, version)


def raise_opset(model: ir.Model, old: int, new: int) -> str | None:
    """Raises the opset to at least `new`, or changes nothing and names an operator in the way."""
    new = max(new, _LEAST_FROM_OLD) if old < 13 else new
    nodes = [node for node in all_nodes(model) if node.domain == ""]
    for node in nodes:
        if not _is_safe(node, old, new):
            return node.op_type
    for node in nodes:
        _upgrade(node, range(old + 1, new + 1))
        node.version = None
    for graph in _scopes(model):
        graph.opset_imports.pop("ai.onnx", None)
        graph.opset_imports[""] = new
    raise_ir_version(
        model, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", new)])
    )
    return None


def _attribute(node: ir.Node, name: str, default: Any) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def _is_safe(node: ir.Node, old: int, new: int) -> bool:
    op, later_outputs = node.op_type, [value for value in node.outputs[1:] if value.name]
    if not onnx.defs.has(op, old):
        return op in _OF_THE_RUNTIME
    before, after = (onnx.defs.get_schema(op, version).since_version for version in (old, new))
    if before == after:
        return True
    if old < OLDEST_OPSET or after > _NEWEST_REVIEWED:
        return False
    if old < 13 and (not all(node.inputs[:1]) or any(a.is_ref() for a in node.attributes.values())):
        return False
    if op == "BatchNormalization":  # Its training outputs were redefined in 14.
        return _attribute(node, "spatial", 1) == 1 and not (old < 14 and len(node.outputs) > 1)
    if op == "Dropout":  # Its mask was of floats.
        return old >= 10 or not any(x.uses() or x.is_graph_output() for x in later_outputs)
    if op == "Resize" and old == 10:
        return len(node.inputs) == 2 and _rounding_of_resize(node) is not None
    if op == "Resize":
        return bool(
            _attribute(node, "coordinate_transformation_mode", "") != "tf_half_pixel_for_nn"
        )
    return op != "Scan" or old >= 9


def _rounding_of_resize(node: ir.Node) -> str | None:
    """Opset 10 rounds down along an axis that grows, and up along one that shrinks."""
    if node.op_type == "Upsample" or _attribute(node, "mode", "nearest") != "nearest":
        return "floor"
    scales = node.inputs[1]
    tensor = scales and not scales.is_graph_input() and ir.convenience.get_const_tensor(scales)
    if not tensor or isinstance(tensor, ir.ExternalTensor):
        return None
    return (
        "floor" if np.all(tensor.numpy() >= 1) else "ceil" if np.all(tensor.numpy() <= 1) else None
    )


def _upgrade(node: ir.Node, crossed: range) -> None:
    op, attributes = node.op_type, node.attributes
    if op in _BECAME_INPUTS and _BECAME_INPUTS[op][0] in crossed:
        for position, name in enumerate(_BECAME_INPUTS[op][1], 1):
            if name in attributes:
                _set_input(node, position, _as_input(node, attributes.pop(name)))
    if 9 in crossed and op == "BatchNormalization":
        attributes.pop("spatial", None)
    if 11 in crossed and op in ("Resize", "Upsample"):
        attributes.add(ir.AttrString("nearest_mode", _rounding_of_resize(node) or "floor"))
        attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
        node.op_type = "Resize"
        _set_input(node, 2, node.inputs[-1])
        _set_input(node, 1, None)
    if op == "Scatter":
        node.op_type = "ScatterElements"
    if 12 in crossed and op == "Dropout":
        attributes.pop("ratio", None)
        if 10 in crossed:
            node.resize_outputs(1)
    if 13 in crossed and op in ("Hardmax", "LogSoftmax", "Softmax"):
        _flatten_around(node)
    if 16 in crossed and op == "RoiAlign":
        attributes.add(ir.AttrString("coordinate_transformation_mode", "output_half_pixel"))
    if 18 in crossed and op == "Split" and not any(node.inputs[1:]):
        _set_input(node, 1, _equal_parts(node))


def _before(node: ir.Node, role: str, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
    name = next((value.name for value in node.outputs if value.name), node.name)
    node.prepend(added := ir.node(op_type, inputs, attributes))
    added.outputs[0].name = f"{name}/{role}_for_a_later_opset"
    return added.outputs[0]


def _set_input(node: ir.Node, position: int, value: ir.Value | None) -> None:
    node.resize_inputs(max(len(node.inputs), position + 1))
    node.replace_input_with(position, value)


def _as_input(node: ir.Node, given: ir.Attr) -> ir.Value:
    if given.type == ir.AttributeType.INT:
        given = ir.AttrInt64s(given.name, [given.value])
    kind = f"value_{given.type.name.lower()}"
    content = ir.Attr(kind, given.type, given.value, given.ref_attr_name)
    value = _before(node, given.name, "Constant", **{kind: content})
    if given.type == ir.AttributeType.FLOAT:
        return _before(node, f"typed_{given.name}", "CastLike", value, node.inputs[0])
    return value


def _equal_parts(split: ir.Node) -> ir.Value:
    """Their sizes. With num_outputs, ONNX Runtime 1.24 would refuse an empty axis."""
    axis = split.attributes.get("axis", ir.AttrInt64("axis", 0))
    given = ir.Attr("value_int", axis.type, axis.value, axis.ref_attr_name)
    shape = _before(split, "shape", "Shape", split.inputs[0])
    size = _before(
        split, "size", "Gather", shape, _before(split, "axis", "Constant", value_int=given)
    )
    counts = _before(
        split, "counts", "Constant", value_ints=[len(split.outputs)] * len(split.outputs)
    )
    return _before(split, "parts", "Div", size, counts)


def _flatten_around(node: ir.Node) -> None:
    """Before opset 13 these took all axes from `axis` on as one."""
    if (axis := _attribute(node, "axis", 1)) == -1:
        return
    rows = _before(node, "rows", "Flatten", node.inputs[0], axis=axis)
    shape = _before(node, "shape", "Shape", node.inputs[0])
    _set_input(node, 0, _before(node, "result", node.op_type, rows))
    _set_input(node, 1, shape)
    node.op_type = "Reshape"
    node.attributes.clear()
    node.attributes.add(ir.AttrInt64("allowzero", 1))
