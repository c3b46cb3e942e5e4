"""A glance at a stored model's nodes, which tells cheaply whether a pattern may be among them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import onnx

from ort_ext.expansions import manifest
from ort_ext.rewrite import files

# The analysis sees through these where they change nothing.
_WRAPPERS = frozenset(
    ["Cast", "CastLike", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"]
)
# These give one number throughout if their inputs do.
_KEEP_UNIFORM = _WRAPPERS | {"Add", "Div", "Mul", "Neg", "Slice", "Sub", "Tile", "Transpose"}
_RENAMED = {"Scatter": "ScatterElements"}
_DEEPEST = 8


class Sketch:
    """A value, known only by the node that makes it. An input or an initializer has none."""

    def __init__(self, outline: Outline, name: str, node: onnx.NodeProto | None, op: str) -> None:
        self._outline, self._name, self._node, self.op = outline, name, node, op

    @property
    def may_be_anything(self) -> bool:
        """Whether it comes out of a branch or a function, or goes into a function."""
        return self.op in ("If", "?")

    @property
    def inputs(self) -> Sequence[Sketch]:
        return [self._outline[name] for name in self._node.input if name] if self._node else ()

    def get(self, attribute: str, default: Any) -> Any:
        for given in self._node.attribute if self._node else ():
            if given.name == attribute and not given.ref_attr_name:
                return given.s.decode(errors="replace") if given.s else given.i
        return default

    def layers(self) -> Iterator[Sketch]:
        """This value, and each that it may only be wrapping."""
        layer = self
        for _ in range(_DEEPEST):
            yield layer
            if layer.op not in _WRAPPERS or not (inputs := layer.inputs):
                return
            layer = inputs[0]

    def may_equal(self, other: Sketch) -> bool:
        *_, first = self.layers()
        *_, second = other.layers()
        if first._name == second._name or first.may_be_anything or second.may_be_anything:
            return True
        return first.may_be_uniform and second.may_be_uniform

    @property
    def may_be_uniform(self) -> bool:
        """Whether it may hold one known number throughout."""
        return self._may_be_uniform(_DEEPEST)

    def _may_be_uniform(self, depth: int) -> bool:
        if self.op not in _KEEP_UNIFORM:
            return self.may_be_anything or self.op.startswith("Constant")
        operands = self.inputs[: 2 if self.op in ("Add", "Div", "Mul", "Sub") else 1]
        return depth > 0 and all(operand._may_be_uniform(depth - 1) for operand in operands)


class Outline:
    """The nodes of all graphs and functions. A name that is used twice may mean anything."""

    def __init__(self, model: onnx.ModelProto) -> None:
        calls = {(function.domain, function.name) for function in model.functions}
        self._makers: dict[str, tuple[onnx.NodeProto | None, str]] = {}
        self._nodes: defaultdict[str, list[onnx.NodeProto]] = defaultdict(list)
        for graph in files.graphs(model):
            if isinstance(graph, onnx.FunctionProto):
                self._makers.update(dict.fromkeys(graph.input, (None, "?")))
            else:
                for tensor in graph.initializer:
                    self._add(tensor.name, None, "Constant")
            for node in graph.node:
                op = node.op_type
                op = "?" if calls and (node.domain, op) in calls else _RENAMED.get(op, op)
                self._nodes[op].append(node)
                for name in node.output:
                    self._add(name, node, op)
        self.operators = frozenset(self._nodes)
        self.had_our_nodes = any(entry.key == manifest.KEY for entry in model.metadata_props)

    def _add(self, name: str, node: onnx.NodeProto | None, op: str) -> None:
        self._makers[name] = (None, "?") if name in self._makers else (node, op)

    def __getitem__(self, name: str) -> Sketch:
        return Sketch(self, name, *self._makers.get(name, (None, "")))

    def made_by(self, op: str) -> Iterator[Sketch]:
        return (Sketch(self, "", node, op) for node in self._nodes.get(op, ()))
