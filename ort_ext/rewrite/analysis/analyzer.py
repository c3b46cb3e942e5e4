"""Builds the term of each value, node by node, in the order of execution."""

from __future__ import annotations

import contextlib
import dataclasses
import typing
from collections import ChainMap
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ort_ext.rewrite.analysis import arithmetic, layout  # noqa: F401 (they fill STEPS)
from ort_ext.rewrite.analysis.inference import STEPS, infer_with_onnx, set_shape
from ort_ext.rewrite.analysis.sizes import Size, Symbol, origins, unknown
from ort_ext.rewrite.analysis.terms import (
    ABSENT,
    EXACT,
    FLOATS,
    INTEGERS,
    MALFORMED,
    MAX_ELEMENTS,
    Term,
    UnprovedError,
)
from ort_ext.schema import DOMAIN, SCHEMAS

_RANDOM = ("Random", "Bernoulli", "Dropout", "Multinomial")
# Converters write these for a size with no name, so two of them need not be equal.
_PLACEHOLDERS = frozenset(["?", "*", "-1", "None", "none", "unk", "unknown", "dynamic"])
_CONSTANT_TYPES = {"value_int": np.int64, "value_float": np.float32}


def standard_opset(model: ir.Model) -> int:
    imports = model.opset_imports
    return imports.get("", imports.get("ai.onnx", onnx.defs.onnx_opset_version()))


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    graphs: list[ir.Graph] = []
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            graphs.append(attribute.value)
        elif attribute.type == ir.AttributeType.GRAPHS:
            graphs += attribute.value
    return graphs


def _declared_type(value: ir.Value) -> ir.DataType:
    """Unlike a declared shape, this is safe to trust: the runtime refuses a wrong one."""
    return value.type.dtype if isinstance(value.type, ir.TensorType) else ir.DataType.UNDEFINED


def _hashable(value: Any) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    if isinstance(value, ir.Tensor | ir.TensorProtoTensor) and value.size == 1:
        return value.dtype, value.tobytes()
    return value if isinstance(value, str | int | float) else id(value)


class Analyzer:
    """Holds the terms of one model. A node must be added after the nodes that it reads."""

    def __init__(self, model: ir.Model) -> None:
        self._opsets = {**model.opset_imports, "": standard_opset(model)}
        self._terms: dict[ir.Value, Term] = {}
        self._computed: ChainMap[Hashable, Term] = ChainMap()
        self._named: dict[str, Symbol] = {}
        for value in model.graph.inputs:
            self._add_input(value)
        self._names = {unknown(symbol): name for name, symbol in self._named.items()}

    def __getitem__(self, value: ir.Value | None) -> Term:
        if value is None or not value.name:
            return ABSENT
        if value not in self._terms:
            self._terms[value] = self._opaque(value)
        return self._terms[value]

    def get(self, value: ir.Value) -> Term | None:
        """The term of `value`, if its node has been added."""
        return self._terms.get(value)

    def declared_shape(self, term: Term) -> ir.Shape | None:
        """The shape of `term` in numbers and the inputs' names, with any other size left open."""
        return (
            None
            if term.shape is None
            else ir.Shape(n if isinstance(n, int) else self._names.get(n) for n in term.shape)
        )

    @property
    def depth(self) -> int:
        """How many graphs are open."""
        return len(self._computed.maps) - 1

    @contextlib.contextmanager
    def scope(self, graph: ir.Graph) -> Iterator[None]:
        """Opens `graph`. What is computed inside it is never offered to the graphs around it."""
        self._computed = self._computed.new_child()
        for value in graph.initializers.values():
            # The caller may override an initializer that is also an input.
            if not value.is_graph_input() and value.const_value is not None:
                self._terms[value] = self._constant(value, value.const_value)
        yield
        self._computed = self._computed.parents

    def add(self, node: ir.Node) -> None:
        inputs = [self[value] for value in node.inputs]
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        ours = node.domain == DOMAIN and node.op_type in SCHEMAS
        op = node.op_type if ours or not node.domain else ""
        if op == "Constant" and (tensor := _constant_tensor(attributes)) is not None:
            self._terms[node.outputs[0]] = self._constant(node.outputs[0], tensor)
            return
        graphs = subgraphs(node)
        pure = bool(op) and not graphs and not op.startswith(_RANDOM)
        static = pure and not ours and all(term.static for term in inputs)
        terms = [
            Term(value, op, inputs, attributes, ours, self.depth, static=static)
            for value in node.outputs
        ]
        try:
            terms = self._infer(node, terms, graphs)
        except MALFORMED:
            # The node breaks its schema, perhaps in a branch that never runs. No rule may match it.
            terms = list(map(self._opaque, node.outputs))
        for value, term in zip(node.outputs, terms, strict=True):
            if term.value is value:
                term = self._finish(term, shared=pure and (ours or len(terms) == 1))
            self._terms[value] = term

    def forget(self, term: Term) -> None:
        """Stops offering `term`, whose node has been replaced, for later nodes that repeat it."""
        if self._computed.maps[0].get(key := _computation(term)) is term:
            del self._computed[key]

    def live_subgraphs(self, node: ir.Node) -> list[ir.Graph]:
        """The subgraphs that can run, with terms for their inputs."""
        if node.op_type == "If" and (condition := self[node.inputs[0]].fill) is not None:
            return [node.attributes["then_branch" if condition else "else_branch"].as_graph()]
        return subgraphs(node)

    def _opaque(self, value: ir.Value) -> Term:
        return Term(value, depth=self.depth, dtype=_declared_type(value))

    def _add_input(self, value: ir.Value) -> None:
        term = self._opaque(value)
        if value.shape is not None and term.dtype:
            dims: list[Size] = []
            for axis, dim in enumerate(value.shape):
                symbol = Symbol(term, axis)
                if not isinstance(dim, int) and dim.value and dim.value not in _PLACEHOLDERS:
                    # Equal to its namesakes, but still read where the graph reads it.
                    namesake = self._named.setdefault(dim.value, symbol)
                    symbol = dataclasses.replace(namesake, origin=term, axis=axis)
                dims.append(dim if isinstance(dim, int) and dim >= 0 else unknown(symbol))
            term.shape = tuple(dims)
        self._terms[value] = self._finish(term, shared=False)

    def _constant(self, value: ir.Value, tensor: ir.TensorProtocol) -> Term:
        shape = tuple(tensor.shape.numpy())
        term = Term(value, depth=self.depth, dtype=tensor.dtype, shape=shape, static=True)
        is_at_hand = not isinstance(tensor, ir.ExternalTensor) or tensor.base_dir
        term.tensor = tensor if is_at_hand and tensor.dtype in FLOATS | EXACT else None
        if tensor.size > MAX_ELEMENTS or (array := term.array) is None:
            return term
        if tensor.dtype in EXACT and len(shape) < 2:
            term.elements = tuple(map(int, array.flat))
        return self._computed.setdefault((term.dtype, shape, array.tobytes()), term)

    def _infer(self, node: ir.Node, terms: list[Term], graphs: list[ir.Graph]) -> list[Term]:
        first = terms[0]
        if first.op == "If":
            return self._infer_if(node, terms)
        if first.op == "Loop":
            self._infer_loop(graphs[0], terms)
        elif graphs or not first.op:
            for graph in graphs:
                self._add_graph(graph)
        elif first.op in STEPS:
            first.dtype = first[0].dtype
            with contextlib.suppress(UnprovedError):
                return [STEPS[first.op](first) or first]
        else:
            infer_with_onnx(node, self._opsets.get(node.domain, 1), terms)
        return terms

    def _finish(self, term: Term, *, shared: bool) -> Term:
        """Completes a new term, or returns the earlier one that computes the same."""
        term.dtype = term.dtype or _declared_type(term.value)
        count = term.shape[0] if term.shape else 1
        if term.shape is None or term.rank > 1 or not isinstance(count, int):
            count = MAX_ELEMENTS + 1
        if count > MAX_ELEMENTS:
            term.elements = None
        elif term.dtype in INTEGERS and term.computed_fill is not None:
            term.elements = (int(term.computed_fill),) * count
        if term.elements is not None:
            # Never shared: the earlier one may measure a large value that rules are about to drop.
            term.static = all(isinstance(size, int) for size in term.elements)
            return term
        if term.dtype in INTEGERS and count == 1:
            term.elements = (unknown(Symbol(term)),)
        return self._computed.setdefault(_computation(term), term) if shared else term

    def _add_graph(self, graph: ir.Graph) -> list[Term]:
        with self.scope(graph):
            for node in graph:
                self.add(node)
        return [self[value] for value in graph.outputs]

    def _common_shape(self, *terms: Term) -> Sequence[Size | None] | None:
        """The sizes that `terms` agree on, as far as the open graph can see them."""
        shapes = [term.shape for term in terms if term.shape is not None]
        if len(shapes) < len(terms) or len(set(map(len, shapes))) > 1:
            return None
        return [
            size
            if all(other == size for other in others)
            and all(origin.depth <= self.depth for origin in origins(size))
            else None
            for size, *others in zip(*shapes, strict=True)
        ]

    def _infer_if(self, node: ir.Node, terms: list[Term]) -> list[Term]:
        branches = [self._add_graph(graph) for graph in self.live_subgraphs(node)]
        results = []
        for term, *choices in zip(terms, *branches, strict=True):
            term.dtype = choices[0].dtype
            if (dims := self._common_shape(*choices)) is not None:
                set_shape(term, dims)
            passes_on = choices[0] is choices[-1] and choices[0].depth <= self.depth
            results.append(choices[0] if passes_on else term)
        return results

    def _infer_loop(self, body: ir.Graph, terms: list[Term]) -> None:
        """Assumes that carried values keep their first shapes, and weakens that until it holds."""
        initial = terms[0].inputs[2:]
        counter, condition, *carried = body.inputs
        assumed = [self._common_shape(term) for term in initial]
        while True:
            self._bind(counter, ir.DataType.INT64, None if counter.shape else ())
            self._bind(condition, ir.DataType.BOOL, None)
            for value, term, dims in zip(carried, initial, assumed, strict=True):
                self._bind(value, term.dtype, dims)
            results = self._add_graph(body)[1:]
            held = [self._common_shape(self[v], r) for v, r in zip(carried, results, strict=False)]
            if held == assumed:
                break
            assumed = held
        scanned = [self._common_shape(result) for result in results[len(carried) :]]
        # With no iterations the runtime makes up a scanned output's sizes, so only its rank holds.
        shapes = [*held, *(None if dims is None else [None] * (len(dims) + 1) for dims in scanned)]
        for term, result, dims in zip(terms, results, shapes, strict=True):
            term.dtype = result.dtype
            if dims is not None:
                set_shape(term, dims)

    def _bind(
        self, value: ir.Value, dtype: ir.DataType, dims: Sequence[Size | None] | None
    ) -> None:
        term = Term(value, depth=self.depth + 1, dtype=dtype)
        if dims is not None:
            set_shape(term, dims)
        self._terms[value] = self._finish(term, shared=False)


def _constant_tensor(attributes: dict[str, Any]) -> ir.TensorProtocol | None:
    for name, content in attributes.items():
        if name == "value":
            return typing.cast(ir.TensorProtocol, content)
        if dtype := _CONSTANT_TYPES.get(name.removesuffix("s")):
            return ir.Tensor(np.array(content, dtype))
    return None


def _computation(term: Term) -> Hashable:
    """Equal for two terms that apply the same operation to equal inputs."""
    inputs = tuple(x if x.elements is None else (x.dtype, x.shape, x.elements) for x in term.inputs)
    attributes = frozenset((name, _hashable(value)) for name, value in term.attributes.items())
    return term.op, term.ours, inputs, attributes, term.value.index()
