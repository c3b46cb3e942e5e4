"""Adds and replaces nodes while keeping the analysis true."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from ort_ext.expansions.inlining import subgraphs
from ort_ext.expansions.opset import standard_opset
from ort_ext.rewrite.analysis.analyzer import Analyzer
from ort_ext.rewrite.analysis.sizes import (
    Size,
    Symbol,
    broadcast,
    broadcast_operands,
    parts,
    stretches_to,
)
from ort_ext.rewrite.analysis.terms import ABSENT, Term, UnprovedError
from ort_ext.rewrite.declarations import Declarations, is_wrongly_declared
from ort_ext.rewrite.targets import Target
from ort_ext.schema import DOMAIN, SCHEMAS


class Editor:
    """New nodes go before `cursor`. Those that end up unread are removed by `sweep_up`.

    Asking for a node that does nothing, or that is already there, gives the existing term, so a
    rule may build a value just to compare it with another.
    """

    cursor: ir.Node

    def __init__(self, model: ir.Model, terms: Analyzer, target: Target) -> None:
        self.model, self.terms, self.target = model, terms, target
        self.declarations = Declarations(model)
        self._has_replaced = False
        self._released: set[ir.Value] = set()
        self._created: set[ir.Value] = set()
        self._bytes_of: dict[Term, Term] = {}
        self._serials = itertools.count()

    def op(self, op_type: str, *inputs: Term, **attributes: Any) -> Term:
        """A standard operator."""
        result = self.terms[self._insert("", op_type, inputs, attributes)[0]]
        # Exporters store a formula's numbers as initializers too.
        weights = [x for x in inputs if x.is_weight and (x.shape or x.tensor is None)]
        if op_type in ("Shape", "Size") or not (
            weights and result.static and result.value in self._created
        ):
            return result
        # The runtime would fold the stored weight, even where a host has replaced it. It does not
        # fold through our operators, so the smallest input passes through one.
        smallest = min(
            filter(None, inputs), key=lambda term: (term.is_weight, len(term.shape or ()))
        )
        passed = self.ours("DenseUpdate", smallest, smallest, mode="assign")
        inputs = tuple(passed if term is smallest else term for term in inputs)
        return self.terms[self._insert("", op_type, inputs, attributes)[0]]

    def ours(self, op_type: str, *inputs: Term, **named: Any) -> Term:
        """One of our operators. `named` holds its attributes, and any inputs given by name."""
        (result,) = self.ours_with_outputs(op_type, *inputs, **named)
        return result

    def ours_with_outputs(
        self, op_type: str, *inputs: Term, outputs: int = 0, **named: Any
    ) -> list[Term]:
        """`outputs` is their number, where the schema leaves that open."""
        schema = SCHEMAS[op_type]
        inputs += tuple(named.pop(formal.name, ABSENT) for formal in schema.inputs[len(inputs) :])
        reals = {attribute.name for attribute in schema.attributes if attribute.kind == "float"}
        attributes = {key: float(value) if key in reals else value for key, value in named.items()}
        # The portable bodies are made for these types.
        for term in inputs:
            if term and term.dtype and term.value.type is None:
                term.value.dtype = term.dtype
        return [
            self.terms[value]
            for value in self._insert(
                DOMAIN, op_type, inputs, attributes, outputs or len(schema.outputs)
            )
        ]

    def constant(self, content: npt.ArrayLike, dtype: ir.DataType = ir.DataType.INT64) -> Term:
        array = np.array(content, dtype.numpy())
        known = self.terms.find_constant(dtype, array)
        return known or self.op("Constant", value=ir.AttrTensor("value", ir.Tensor(array)))

    def initializer(self, tensor: ir.TensorProtocol, like: Term, suffix: str) -> Term:
        """A new one in the graph of the initializer `like`, and named after it."""
        name = tensor.name = self._new_name(f"{like.value.name}_{suffix}")
        value = ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        assert like.value.graph is not None
        like.value.graph.register_initializer(value)
        self._released.add(value)
        return self.terms.add_initializer(value, tensor)

    def as_bytes(self, term: Term, shape: tuple[int, ...]) -> Term:
        """The bytes of the initializer `term`. External ones stay where they are."""
        if term in self._bytes_of:
            return self._bytes_of[term]
        old = term.value.const_value
        assert old is not None
        tensor: ir.TensorProtocol
        if isinstance(old, ir.ExternalTensor):
            place = old.location, old.offset, old.length, ir.DataType.UINT8
            tensor = ir.ExternalTensor(
                *place, shape=ir.Shape(shape), name="", base_dir=old.base_dir
            )
        else:
            tensor = ir.tensor(np.frombuffer(old.tobytes(), np.uint8).reshape(shape))
        return self._bytes_of.setdefault(term, self.initializer(tensor, term, "bytes"))

    def sizes(self, sizes: Iterable[Size]) -> Term:
        """An int64 vector that holds `sizes`, read from where each first arose."""
        sizes = list(sizes)
        if all(isinstance(size, int) for size in sizes):
            return self.constant(np.array(sizes))
        first, *rest = map(self._size, sizes)
        return self.op("Concat", first, *rest, axis=0) if rest else first

    def cast(self, term: Term, dtype: ir.DataType) -> Term:
        return term if term.dtype == dtype else self.op("Cast", term, to=int(dtype))

    def reshape(self, term: Term, dims: Iterable[Size]) -> Term:
        dims = list(dims)
        if term.shape == tuple(dims):
            return term
        dynamic = [size for size in dims if not isinstance(size, int)]
        if 0 not in dims and len(dynamic) <= 1:
            return self.op("Reshape", term, self.sizes(-1 if n in dynamic else n for n in dims))
        return self.op("Reshape", term, self.sizes(dims), allowzero=1)

    def flatten(self, term: Term) -> Term:
        for vector in (term, term.reshaped_from):
            if vector and len(vector.shape or ()) == 1:
                return vector
        return self.op("Reshape", term, self.constant([-1]))

    def expand(self, term: Term, dims: Iterable[Size]) -> Term:
        dims = tuple(dims)
        if term.shape == dims:
            return term
        # Expand broadcasts with the term's own sizes, so only the others need be worked out.
        own = (*[1] * len(dims), *(term.shape or ()))[-len(dims) :] if dims else ()
        others = [
            broadcast(x for x in broadcast_operands(size) if not stretches_to(x, has))
            for size, has in zip(dims, own, strict=True)
        ]
        return self.op("Expand", term, self.sizes(others))

    def branch(self, term: Term, name: str) -> Term:
        """What the branch `name` of an If gives for its output `term`."""
        return self.terms[term.get(name).outputs[term.value.index()]]

    def readers(self, term: Term) -> Iterator[Term]:
        """The terms made from the elements of `term`. An output of a graph counts as `ABSENT`."""
        pending = [term.value]
        while pending:
            value = pending.pop()
            if value.is_graph_output():
                yield ABSENT
            for node, _ in _uses(value):
                result = self.terms.get(node.outputs[0])
                if result is term:
                    pending.append(node.outputs[0])
                elif node.op_type not in ("Shape", "Size"):
                    yield result or ABSENT

    def has_one_reader(self, term: Term) -> bool:
        return len(list(itertools.islice(self.readers(term), 2))) == 1

    def is_private(self, inner: Iterable[Term], root: Term) -> bool:
        """Whether replacing `root` saves the work of `inner`: nothing else reads them."""
        group = {*inner, root}
        return all(reader in group for term in group - {root} for reader in self.readers(term))

    def is_unread_addition(self, term: Term) -> bool:
        """Whether `term` was added to the cursor's graph and nothing reads it yet."""
        value = term.value
        return value in self._created and value.graph is self.cursor.graph and not is_read(value)

    def can_become(self, term: Term, output: ir.Value) -> bool:
        """Whether `term` can take the place of a graph's output, with no copy."""
        producer = term.value.producer()
        is_free = producer is not None and not term.value.is_graph_output()
        return is_free and term.value.graph is output.graph

    def replace(self, old: ir.Value, new: Term) -> None:
        """Makes every reader of `old` read `new`."""
        value = new.value
        if (replaced := self.terms[old]).value is old:
            self.terms.forget(replaced)
        if old.is_graph_output():
            if not self.can_become(new, old) or is_wrongly_declared(old, new):
                (value,) = self._insert("", "Identity", [new], {})
            value.name, value.type, value.shape = old.name, old.type, old.shape
            value.doc_string = old.doc_string
            value.metadata_props.update(old.metadata_props)
            old.name = self._new_name("Unread")
        old.replace_all_uses_with(value, replace_graph_outputs=True)
        self._has_replaced = True
        # Removed at once, so that it no longer counts as a reader of its inputs.
        self._remove_if_unread(self.cursor)

    def sweep_up(self) -> None:
        """Removes unread nodes and their initializers; if nothing was replaced, only our own."""
        if self._created or self._has_replaced:
            self._sweep_up(self.model.graph)
        for value in self._released:
            if value.graph is not None and not (is_read(value) or value.is_graph_input()):
                del value.graph.initializers[value.name or ""]

    def _sweep_up(self, graph: ir.Graph) -> None:
        for node in reversed(graph):
            may_go = self._has_replaced or not self._created.isdisjoint(node.outputs)
            if not (may_go and self._remove_if_unread(node)):
                for subgraph in subgraphs(node):
                    self._sweep_up(subgraph)

    def _remove_if_unread(self, node: ir.Node) -> bool:
        if node.graph is None or any(map(is_read, node.outputs)):
            return False
        for inner in _with_inner_nodes(node):
            for index, value in enumerate(inner.inputs):
                if value is not None:
                    inner.replace_input_with(index, None)
                    self._released.update([value] if value.is_initializer() else [])
        node.graph.remove(node)
        return True

    @functools.cached_property
    def _taken_names(self) -> set[str | None]:
        names: set[str | None] = set()
        for graph in self.model.graphs():
            names.update(graph.initializers, (value.name for value in graph.inputs))
            for node in graph:
                names.update([node.name], (value.name for value in node.outputs))
        return names

    def _new_name(self, stem: str) -> str:
        names = (f"{stem}_{serial}" for serial in self._serials)
        return next(name for name in names if name not in self._taken_names)

    def _insert(
        self,
        domain: str,
        op_type: str,
        inputs: Iterable[Term],
        attributes: dict[str, Any],
        count: int = 1,
    ) -> list[ir.Value]:
        values = [term.value if term else None for term in inputs]
        fewest = SCHEMAS[op_type].fewest_inputs if domain else 0
        while len(values) > fewest and values[-1] is None:
            values.pop()
        outputs = [ir.Value(name=self._new_name(op_type)) for _ in range(count)]
        name = outputs[0].name
        node = ir.node(op_type, values, attributes, domain=domain, outputs=outputs, name=name)
        self.cursor.prepend(node)
        self._created.update(outputs)
        self.terms.add(node)
        if node in self.terms.malformed:
            raise UnprovedError("its inputs break ONNX's rules")
        for output in outputs:
            self.declarations.declare(output, self.terms[output])
        if self.terms[outputs[0]].value is not outputs[0] and op_type != "Identity":
            self._remove_if_unread(node)
        return outputs

    def _size(self, size: Size) -> Term:
        if isinstance(size, int):
            return self.constant([size])
        products = []
        for symbols, factor in parts(size):
            factors = list(map(self._symbol, symbols))
            factors += [self.constant([factor])] if factor != 1 or not symbols else []
            products.append(functools.reduce(functools.partial(self.op, "Mul"), factors))
        return functools.reduce(functools.partial(self.op, "Add"), products)

    def _symbol(self, symbol: Symbol) -> Term:
        if symbol.origin is None:
            result, *others = map(self._size, symbol.broadcast)
            for other in others:
                is_one = self.op("Equal", result, self.constant([1]))
                result = self.op("Where", is_one, other, result)
            return result
        if symbol.axis is None:
            return self.flatten(self.cast(symbol.origin, ir.DataType.INT64))
        if (standard_opset(self.model) or 0) >= 15:
            return self.op("Shape", symbol.origin, start=symbol.axis, end=symbol.axis + 1)
        return self.op("Gather", self.op("Shape", symbol.origin), self.constant([symbol.axis]))


def _uses(value: ir.Value) -> Collection[tuple[ir.Node, int]]:
    # Value.uses() copies them, which is quadratic for a value that every layer reads.
    return value._uses


def is_read(value: ir.Value) -> bool:
    return value.is_graph_output() or bool(_uses(value))


def _with_inner_nodes(node: ir.Node) -> Iterator[ir.Node]:
    yield node
    for graph in subgraphs(node):
        yield from graph.all_nodes()
