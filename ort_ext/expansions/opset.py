"""Raising a model's opset, in place and without touching its weights."""

from collections.abc import Iterator

import onnx
import onnx_ir as ir

# From opset 13 to 18 an operator's new versions only add types, or options whose defaults keep
# the old meaning, except for those that `_upgrade` and `_is_safe` name.
REVIEWED = range(14, 19)
AXES_INPUT_IN_18 = {
    f"Reduce{kind}"
    for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
}


def _scopes(model: ir.Model) -> list[ir.Graph | ir.Function]:
    return [model.graph, *model.functions.values()]


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """Every node, in subgraphs and local functions too."""
    for graph in _scopes(model):
        yield from graph.all_nodes()


def raise_opset(model: ir.Model, old: int, new: int) -> str | None:
    """Raises the opset and returns None, or changes nothing and names an operator in the way."""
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
    return None


def _is_safe(node: ir.Node, old: int, new: int) -> bool:
    if not onnx.defs.has(node.op_type, old):
        return False
    before, reviewed, after = (
        onnx.defs.get_schema(node.op_type, version).since_version
        for version in (old, max(old, REVIEWED.start - 1), new)
    )
    if before == after:
        return True
    if before != reviewed or after not in REVIEWED:
        return False
    # Its training outputs were redefined in 14.
    return not (node.op_type == "BatchNormalization" and old < 14 and len(node.outputs) > 1)


def _upgrade(node: ir.Node, crossed: range) -> None:
    if 16 in crossed and node.op_type == "RoiAlign":
        node.attributes.add(ir.AttrString("coordinate_transformation_mode", "output_half_pixel"))
    if 18 in crossed and node.op_type == "Split" and not any(node.inputs[1:]):
        node.attributes.add(ir.AttrInt64("num_outputs", len(node.outputs)))
    if 18 in crossed and node.op_type in AXES_INPUT_IN_18 and "axes" in node.attributes:
        axes = node.attributes.pop("axes")
        value = ir.Attr("value_ints", axes.type, axes.value, axes.ref_attr_name)
        constant = ir.Node("", "Constant", [], [value])
        constant.outputs[0].name = f"{node.outputs[0].name}/axes_for_opset_18"
        node.prepend(constant)
        node.resize_inputs(2)
        node.replace_input_with(1, constant.outputs[0])
