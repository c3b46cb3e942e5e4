"""Builds the term of each value, node by node, in the order of execution."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import typing
from collections import ChainMap
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from ort_ext.expansions.inlining import subgraphs
from ort_ext.expansions.opset import standard_opset
from ort_ext.rewrite.analysis import arithmetic, einsums, layout  # noqa: F401  (they register)
from ort_ext.rewrite.analysis.assumptions import Assumptions, Axis
from ort_ext.rewrite.analysis.inference import STEPS, infer_with_library, infer_with_onnx, set_shape
from ort_ext.rewrite.analysis.signatures import (
    OPSETS,
    RUNTIME_DOMAIN,
    RUNTIME_OPERATORS,
    find_signature,
)
from ort_ext.rewrite.analysis.sizes import Size, Symbol, origins, unknown
from ort_ext.rewrite.analysis.terms import (
    ABSENT,
    EXACT,
    FLOATS,
    INTEGERS,
    MAX_ELEMENTS,
    MalformedError,
    Term,
    UnprovedError,
    require,
)
from ort_ext.schema import DOMAIN, OPSET

_RANDOM = ("Random", "Bernoulli", "Dropout", "Multinomial")
# After this many tries, nothing is assumed of the sizes that a loop carries.
_MOST_LOOP_TRIES = 3
# PyTorch's default exporter marks with this the constants that it worked out itself.
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_CONSTANT_TYPES = {"value_int": np.int64, "value_float": np.float32}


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
    """Holds the terms of one model. A node must be added after the nodes that it reads.

    Args:
        assumptions: What earlier passes learned of the model. This one adds to it.
        is_literal: Whether arithmetic that changes nothing, such as `x + 0`, stays in sight.
    """

    def __init__(
        self, model: ir.Model, assumptions: Assumptions, *, is_literal: bool = False
    ) -> None:
        self.malformed: set[ir.Node] = set()
        self._opset = standard_opset(model) or OPSETS[-1]
        self._assumptions, self._is_literal = assumptions, is_literal
        self._is_from_tf2onnx = model.producer_name == "tf2onnx"
        self._axes: dict[Axis, Symbol] = {}
        self._terms: dict[ir.Value, Term] = {}
        self._computed: ChainMap[Hashable, Term] = ChainMap()
        # For each value that a loop carries, the axes that it may change, or None for its rank.
        self._unstable: dict[ir.Value, set[int] | None] = {}
        for value in model.graph.inputs:
            self._add_input(value)

    def __getitem__(self, value: ir.Value | None) -> Term:
        if value is None or not value.name:
            return ABSENT
        if value not in self._terms:
            self._terms[value] = self._opaque(value)
        return self._terms[value]

    def get(self, value: ir.Value) -> Term | None:
        """The term of `value`, if its node has been added."""
        return self._terms.get(value)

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
        try:
            terms, is_pure = self._analyze(node)
        except MalformedError:
            # It may be in a branch that never runs. No rule will match it.
            self.malformed.add(node)
            terms, is_pure = list(map(self._opaque, node.outputs)), False
        for value, term in zip(node.outputs, terms, strict=True):
            if term.value is value and (term.op or not term.static):
                term = self._finish(term, shared=is_pure and (term.ours or len(terms) == 1))
            self._terms[value] = term

    def _analyze(self, node: ir.Node) -> tuple[list[Term], bool]:
        """The terms of the outputs, and whether equal inputs give equal outputs."""
        op, ours, graphs = node.op_type, node.domain == DOMAIN, subgraphs(node)
        is_known = (
            ours or not node.domain or (node.domain == RUNTIME_DOMAIN and op in RUNTIME_OPERATORS)
        )
        signature = find_signature(op, OPSET if ours else self._opset, node.domain)
        if signature is None or not is_known:
            for graph in graphs:
                self._add_graph(graph)
            return list(map(self._opaque, node.outputs)), False
        require(signature.admits(node))
        inputs = [self[value] for value in node.inputs]
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        if op == "Constant" and (tensor := _constant_tensor(attributes)) is not None:
            return [self._constant(node.outputs[0], tensor)], False
        is_pure = not graphs and not op.startswith(_RANDOM)
        static = is_pure and not ours and all(term.static for term in inputs)
        terms = [
            Term(value, op, inputs, attributes, ours, self.depth, signature, static=static)
            for value in node.outputs
        ]
        if ours:
            infer_with_library(terms)
            if op == "DenseUpdate" and terms[0].get("mode") == "assign":
                terms[0].elements = terms[0]["update"].elements
        elif op in STEPS:
            terms = [self._step(terms[0])]
        elif op == "If":
            terms = self._infer_if(node, terms)
        elif op == "Loop":
            self._infer_loop(graphs[0], terms)
        elif graphs:
            for graph in graphs:
                self._add_graph(graph)
        else:
            infer_with_onnx(node, signature.schema, terms)
        return terms, is_pure

    def _step(self, term: Term) -> Term:
        term.dtype = term[0].dtype
        if not self._is_literal and (operand := arithmetic.idle_operand(term)):
            return operand
        try:
            return STEPS[term.op](term) or term
        except UnprovedError:
            return term

    def learn_from(self, node: ir.Node) -> None:
        """Takes note of the sizes that `node`, one of the model's own, demands to be equal."""
        if self.depth == 1 and node.op_type in ("Concat", "ScatterElements") and node.outputs:
            for first, second in layout.sizes_held_equal(self[node.outputs[0]]):
                self._assumptions.learn_equal(first, second)

    def add_initializer(self, value: ir.Value, tensor: ir.TensorProtocol) -> Term:
        self._terms[value] = self._constant(value, tensor)
        return self._terms[value]

    def find_constant(self, dtype: ir.DataType, array: npt.NDArray[Any]) -> Term | None:
        return self._computed.get((dtype, array.shape, array.tobytes()))

    def forget(self, term: Term) -> None:
        """Stops offering `term`, whose node has been replaced, for later nodes that repeat it."""
        if self._computed.maps[0].get(key := _computation(term)) is term:
            del self._computed[key]

    def live_subgraphs(self, node: ir.Node) -> list[ir.Graph]:
        """The subgraphs that can run, with terms for their inputs."""
        if node in self.malformed:
            return []
        if (
            node.op_type == "If"
            and not node.domain
            and (condition := self[node.inputs[0]].fill) is not None
        ):
            return [node.attributes["then_branch" if condition else "else_branch"].as_graph()]
        return subgraphs(node)

    def _opaque(self, value: ir.Value) -> Term:
        return Term(value, depth=self.depth, dtype=_declared_type(value))

    def _add_input(self, value: ir.Value) -> None:
        term = self._opaque(value)
        # tf2onnx declares an input of unknown rank as a scalar, and the runtime lets any through.
        may_be_open = self._is_from_tf2onnx and value.shape == [] and term.dtype not in INTEGERS
        if value.shape is not None and term.dtype and not may_be_open:
            dims: list[Size] = []
            for axis, dim in enumerate(value.shape):
                # Equal to the axes that it must equal, but still read where the graph reads it.
                same = self._axes.setdefault(
                    self._assumptions.representative((value, axis)), Symbol()
                )
                symbol = dataclasses.replace(same, origin=term, axis=axis)
                dims.append(dim if isinstance(dim, int) and dim >= 0 else unknown(symbol))
            term.shape = tuple(dims)
        self._terms[value] = self._finish(term, shared=False)

    def _constant(self, value: ir.Value, tensor: ir.TensorProtocol) -> Term:
        shape = tuple(tensor.shape.numpy())
        term = Term(value, depth=self.depth, dtype=tensor.dtype, shape=shape, static=True)
        if value.name in self._assumptions.replaced and value.is_initializer():
            term.is_weight = True
            return term
        is_folded = _FOLDED_FROM in value.metadata_props
        term.is_weight = value.is_initializer() and tensor.dtype in FLOATS and not is_folded
        is_at_hand = not isinstance(tensor, ir.ExternalTensor) or tensor.base_dir
        term.tensor = tensor if is_at_hand and tensor.dtype in FLOATS | EXACT else None
        if term.is_weight or tensor.size > MAX_ELEMENTS or (array := term.array) is None:
            return term
        if tensor.dtype in EXACT and len(shape) < 2:
            term.elements = tuple(map(int, array.flat))
        return self._computed.setdefault((term.dtype, shape, array.tobytes()), term)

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
        require(all(len(outputs) == len(terms) for outputs in branches))
        results = []
        for term, *choices in zip(terms, *branches, strict=True):
            term.dtype = choices[0].dtype
            if (dims := self._common_shape(*choices)) is not None:
                set_shape(term, dims)
            passes_on = choices[0] is choices[-1] and choices[0].depth <= self.depth
            results.append(choices[0] if passes_on else term)
        return results

    def _infer_loop(self, body: ir.Graph, terms: list[Term]) -> None:
        """Assumes that carried values keep their first shapes, and weakens that until it holds.

        What had to go is remembered, so that a loop within loops is not solved afresh each time.
        """
        initial = terms[0].inputs[2:]
        require(len(body.inputs) == len(initial) + 2 and len(body.outputs) == len(terms) + 1)
        require(len(terms) >= len(initial))
        counter, condition, *carried = body.inputs
        for tries in itertools.count(1):
            assumed = [self._assumed_shape(*pair) for pair in zip(carried, initial, strict=True)]
            self._bind(counter, ir.DataType.INT64, None if counter.shape else ())
            self._bind(condition, ir.DataType.BOOL, None)
            for value, term, dims in zip(carried, initial, assumed, strict=True):
                self._bind(value, term.dtype, dims)
            results = self._add_graph(body)[1:]
            held = [self._common_shape(self[v], r) for v, r in zip(carried, results, strict=False)]
            if held == assumed:
                break
            for value, dims in zip(carried, held, strict=True):
                lost = {axis for axis, size in enumerate(dims or ()) if size is None}
                self._unstable[value] = None if dims is None or tries >= _MOST_LOOP_TRIES else lost
        scanned = [self._common_shape(result) for result in results[len(carried) :]]
        # With no iterations the runtime makes up a scanned output's sizes, so only its rank holds.
        shapes = [*held, *(None if dims is None else [None] * (len(dims) + 1) for dims in scanned)]
        for term, result, dims in zip(terms, results, shapes, strict=True):
            term.dtype = result.dtype
            if dims is not None:
                set_shape(term, dims)

    def _assumed_shape(self, carried: ir.Value, initial: Term) -> Sequence[Size | None] | None:
        unstable, dims = self._unstable.get(carried, set()), self._common_shape(initial)
        if unstable is None or dims is None:
            return None
        return [None if axis in unstable else size for axis, size in enumerate(dims)]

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


def _is_default(value: Any, default: Any) -> bool:
    return default is not None and value == default


def _computation(term: Term) -> Hashable:
    """Equal for two terms that apply the same operation to equal inputs."""
    inputs = tuple(
        x if x.elements is None or x.ours else (x.dtype, x.shape, x.elements) for x in term.inputs
    )
    given = term.attributes.items()
    defaults = term.signature.defaults if term.signature else {}
    attributes = frozenset((k, _hashable(v)) for k, v in given if not _is_default(v, defaults[k]))
    return term.op, term.ours, inputs, attributes, term.value.index()
