"""Puts our nodes back where another tool has inlined their bodies."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ort_ext.expansions import manifest
from ort_ext.expansions.attach import operators_in_body
from ort_ext.expansions.expr import NoBodyError, require
from ort_ext.expansions.inlining import subgraphs
from ort_ext.expansions.manifest import Entry, Port
from ort_ext.schema import DOMAIN, OPSET

# What the simplifications of ONNX Runtime and others turn a body's nodes into.
_SIMPLIFIED = {"Constant", "Gemm", "Identity", "Reshape", "Split", "Squeeze", "Unsqueeze"}
_LARGEST_BODY = 50_000


def recover_nodes(model: ir.Model) -> int:
    """Returns how many came back. A body stays if it was changed beyond being simplified."""
    if not (entries := manifest.read(model)):
        return 0
    graph, count = model.graph, 0
    values = {x.name: x for x in (*graph.inputs, *graph.initializers.values())}
    values |= {x.name: x for node in graph for x in node.outputs}
    for entry in entries:
        # The errors besides the first come from a list that was edited.
        with contextlib.suppress(NoBodyError, TypeError, ValueError):
            _recover(model, entry, values)
            count += 1
    if count:
        model.opset_imports.setdefault(DOMAIN, OPSET)
        graph.sort()
    return count


def _reads(node: ir.Node) -> Iterator[ir.Value]:
    for each in (node, *(inner for graph in subgraphs(node) for inner in graph.all_nodes())):
        yield from (x for x in each.inputs if x is not None and x.graph is node.graph)


def _between(
    inputs: set[ir.Value], outputs: list[ir.Value]
) -> tuple[list[ir.Node], list[ir.Value]]:
    """The nodes that make `outputs` from `inputs`, and the constants that they read besides."""
    nodes: dict[ir.Node, None] = {}
    constants: dict[ir.Value, None] = {}
    pending = list(outputs)
    while pending:
        if (value := pending.pop()) in inputs or (node := value.producer()) in nodes:
            continue
        require(not value.is_graph_input() and len(nodes) < _LARGEST_BODY, "it reads more")
        if manifest.constant_of(value) is not None:
            constants[value] = None
        if node is not None:
            require(not node.domain, "it has another domain's node")
            nodes[node] = None
            pending += _reads(node)
    return list(nodes), list(constants)


def _unfolded(port: Port, constants: list[ir.Value]) -> ir.Value:
    """The constant that `port` was, before a tool reshaped or transposed it."""
    dtype, shape = ir.DataType(port.dtype), port.shape or []
    found = [] if port.content is None else [np.array(port.content, dtype.numpy())]
    for tensor in filter(None, map(manifest.constant_of, constants)):
        if tensor.dtype == dtype and tensor.size == math.prod(shape):
            array = manifest.elements_of(tensor)
            found += [x for x in (array, array.T) if manifest.digest_of(x) == port.digest][:1]
    found = [x.reshape(shape) for x in found]
    require(bool(found) and all(np.array_equal(x, found[0]) for x in found[1:]), "it is lost")
    tensor = ir.tensor(np.asarray(found[0], order="C"), name=port.name)
    return ir.val(port.name, dtype, shape, const_value=tensor)


def _recover(model: ir.Model, entry: Entry, values: dict[str | None, ir.Value]) -> None:
    graph = model.graph
    present = {x.name: values[x.name] for x in entry.inputs + entry.outputs if x.name in values}
    present = {name: x for name, x in present.items() if x.graph is graph}
    old = [present[port.name] for port in entry.outputs if port.name in present]
    require(bool(old) and all(manifest.constant_of(x) is None for x in old), "it is gone")
    measured = {x.name: x.measures for x in entry.inputs if x.measures and x.name not in present}
    require(all(name in values for name, _ in measured.values()), "a size is lost")
    given = {present[x.name] for x in entry.inputs if x.name in present}
    nodes, constants = _between(given | {values[name] for name, _ in measured.values()}, old)
    present |= {name: ir.Value(name=name) for name in measured}
    inputs = [
        None if not port.name else present.get(port.name) or _unfolded(port, constants)
        for port in entry.inputs
    ]
    outputs = [ir.Value(name=port.name) for port in entry.outputs]
    for port, value in zip(entry.inputs + entry.outputs, inputs + outputs, strict=True):
        if value is not None:
            require(
                present.get(port.name, value).dtype in (None, port.dtype), "its type has changed"
            )
            value.dtype = ir.DataType(port.dtype)
    # With stand-ins for inputs, the node is not yet a reader of the graph's values.
    stand_ins = [x and ir.Value(type=x.type) for x in inputs]
    new = ir.node(entry.op_type, stand_ins, entry.attributes, domain=DOMAIN, outputs=outputs)
    allowed = operators_in_body(new, model) | _SIMPLIFIED
    require(bool(nodes) and all(node.op_type in allowed for node in nodes), "it was changed")

    for name, (source, attributes) in measured.items():
        graph.append(ir.node("Shape", [values[source]], attributes, outputs=[present[name]]))
        values[name] = present[name]
    for at, value in enumerate(inputs):
        if value is not None and value.name not in present:
            graph.register_initializer(value)
            present[value.name or ""] = values[value.name] = value
        new.replace_input_with(at, value and present[value.name or ""])
    graph.append(new)
    for value in outputs:
        if before := present.get(value.name or ""):
            value.shape = before.shape
            before.replace_all_uses_with(value, replace_graph_outputs=True)
            before.name = f"{value.name}/inlined"
        values[value.name] = value
    _remove_unread(nodes, constants)


def _remove_unread(nodes: list[ir.Node], constants: list[ir.Value]) -> None:
    own, pending = set(nodes), list(nodes)
    while pending:
        node = pending.pop()
        if node.graph is None or any(x.uses() or x.is_graph_output() for x in node.outputs):
            continue
        pending += own.intersection(x.producer() for x in _reads(node))
        for inner in (x for graph in subgraphs(node) for x in graph.all_nodes()):
            for at in range(len(inner.inputs)):
                inner.replace_input_with(at, None)
        node.graph.remove(node, safe=True)
    for value in constants:
        if value.graph and value.is_initializer() and not (value.uses() or value.is_graph_output()):
            del value.graph.initializers[value.name or ""]
