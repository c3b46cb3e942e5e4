"""Inlining local functions, in time linear in the result. onnx_ir's own pass is quadratic."""

import graphlib
import itertools
from collections.abc import Callable, Iterator

import onnx_ir as ir

MAX_INLINED_NODES = 2_000_000
WITH_SUBGRAPHS = frozenset(["If", "Loop", "Scan", "SequenceMap"])


class InliningError(ValueError):
    """The functions cannot be inlined; the message says why."""


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    graphs: list[ir.Graph] = []
    # Few standard operators have any, and reading all attributes of all nodes is slow.
    for attribute in (
        node.attributes.values() if node.domain or node.op_type in WITH_SUBGRAPHS else ()
    ):
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            graphs.append(attribute.value)
        elif attribute.type == ir.AttributeType.GRAPHS and not attribute.is_ref():
            graphs += attribute.value
    return graphs


def callees_first(model: ir.Model) -> list[ir.Function]:
    functions = model.functions
    calls = {
        key: {node.op_identifier() for node in function.all_nodes()} & functions.keys()
        for key, function in functions.items()
    }
    try:
        return [functions[key] for key in graphlib.TopologicalSorter(calls).static_order()]
    except graphlib.CycleError:
        raise InliningError("they call one another without end") from None


def inline_functions(model: ir.Model, is_chosen: Callable[[ir.Function], bool]) -> None:
    """Replaces each call of a chosen function by its nodes, and removes those functions."""
    chosen = {f.identifier(): f for f in callees_first(model) if is_chosen(f)}
    sizes: dict[ir.OperatorIdentifier, int] = {}
    for key, function in chosen.items():
        sizes[key] = sum(sizes.get(node.op_identifier(), 1) for node in function.all_nodes())
    kept = [model.graph, *(f.graph for key, f in model.functions.items() if key not in chosen)]
    nodes = [(graph, node) for graph in kept for node in graph.all_nodes()]
    if sum(sizes.get(node.op_identifier(), 0) for _, node in nodes) > MAX_INLINED_NODES:
        raise InliningError(f"that would make over {MAX_INLINED_NODES:,} nodes")
    # Every new name ends in a mark that no old one holds.
    names = str([(node.name, [value.name for value in node.outputs]) for _, node in nodes])
    mark = next(mark for n in itertools.count() if (mark := f"/call{n}_") not in names)
    serials = itertools.count()
    while nodes:
        graph, node = nodes.pop()
        if function := chosen.get(node.op_identifier()):  # type: ignore[assignment]
            for domain, version in function.opset_imports.items():
                graph.opset_imports.setdefault(domain, version)
            suffix = f"{mark}{next(serials)}"
            nodes += [(graph, inner) for inner in _inline(node, function, suffix)]
    for key in chosen:
        del model.functions[key]


def _inline(call: ir.Node, function: ir.Function, suffix: str) -> list[ir.Node]:
    """Returns the new nodes, at any depth."""
    if len(call.inputs) > len(function.inputs) or len(call.outputs) > len(function.outputs):
        raise InliningError(f"a call of {function.name} has more inputs or outputs than it takes")
    assert call.graph is not None
    body = function.graph.clone()
    added, results = list(body.all_nodes()), list(body.outputs)
    for node in added:
        node.name = node.name and node.name + suffix
        node.metadata_props.update(call.metadata_props | node.metadata_props)
        _resolve_references(node, call, function)
        for value in _defined_by(node):
            value.name = value.name and value.name + suffix
    body.outputs.clear()
    actuals = dict(itertools.zip_longest(body.inputs, call.inputs))
    for formal, actual in actuals.items():
        for reader, index in formal.uses():
            reader.replace_input_with(index, actual)
    body.remove(nodes := list(body))
    call.prepend(nodes)
    for old, result in zip(call.outputs, results, strict=False):
        if result in actuals or results.count(result) > 1:
            call.prepend(copy := ir.node("Identity", [actuals.get(result, result)]))
            (result,) = copy.outputs
        if old.name:
            result.name, result.type, result.shape = old.name, old.type, old.shape
            result.doc_string = old.doc_string
            result.metadata_props.update(old.metadata_props)
        old.replace_all_uses_with(result, replace_graph_outputs=True)
    call.graph.remove(call, safe=True)
    return added


def _defined_by(node: ir.Node) -> Iterator[ir.Value]:
    yield from node.outputs
    for graph in subgraphs(node):
        yield from {*graph.inputs, *graph.initializers.values()}


def _resolve_references(node: ir.Node, call: ir.Node, function: ir.Function) -> None:
    for name, attribute in list(node.attributes.items()):
        if (reference := attribute.ref_attr_name) is None:
            continue
        del node.attributes[name]
        given = call.attributes.get(reference) or function.attributes.get(reference)
        if given is not None and given.type in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS):
            raise InliningError(f"{function.name} takes a graph as an attribute")
        if given is not None and (given.value is not None or given.is_ref()):
            node.attributes.add(ir.Attr(name, given.type, given.value, given.ref_attr_name))
