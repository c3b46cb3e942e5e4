"""Brings a model into the one form that the rules read: flat, of a known opset, names unique."""

from __future__ import annotations

import itertools

import onnx_ir as ir

from ort_ext.expansions.inlining import InliningError, inline_functions, subgraphs
from ort_ext.expansions.opset import OLDEST_OPSET, raise_ir_version, raise_opset, standard_opset
from ort_ext.rewrite.analysis.signatures import OPSETS
from ort_ext.schema import DOMAIN


class UnreadableError(Exception):
    """The rules cannot read this model. The message says why."""


def can_inline(function: ir.Function) -> bool:
    # In these domains a function is only the fall-back for a kernel.
    return not function.domain.startswith(("com.microsoft", "ai.onnx", DOMAIN))


def normalized(model: ir.Model) -> tuple[ir.Model, list[str]]:
    """Returns `model`, or a copy if more than names had to change, and notes on that copy."""
    opset = standard_opset(model) or OPSETS[-1]
    if not OLDEST_OPSET <= opset <= OPSETS[-1]:
        raise UnreadableError(
            f"it has opset {opset}, and this version of ort-ext knows "
            f"{OLDEST_OPSET} to {OPSETS[-1]}"
        )
    notes = []
    has_functions = any(map(can_inline, model.functions.values()))
    if has_functions or opset not in OPSETS or model.ir_version < 4:
        model = model.clone()
        raise_ir_version(model, 4)
    if has_functions:
        try:
            inline_functions(model, can_inline)
        except InliningError as error:
            raise UnreadableError(f"its local functions cannot be inlined, since {error}") from None
    _unhide_names(model)
    if opset not in OPSETS:
        if blocker := raise_opset(model, opset, OPSETS[0]):
            raise UnreadableError(f"its {blocker} cannot safely be raised from opset {opset}")
        notes.append(f"Raised the opset from {opset} to {standard_opset(model)}.")
    return model, notes


def _values(graph: ir.Graph) -> list[ir.Value]:
    outputs = (value for node in graph for value in node.outputs)
    return [*dict.fromkeys([*graph.inputs, *graph.initializers.values()]), *outputs]


def _unhide_names(model: ir.Model) -> None:
    """Renames each value that bears the name of one in a graph around it.

    An edit may then hand any outer value to a subgraph, and the file will mean the same.
    """
    values = {graph: _values(graph) for graph in model.graphs()}
    taken = {value.name for each in values.values() for value in each}
    serials = itertools.count()

    def visit(graph: ir.Graph, outer: list[set[str | None]]) -> None:
        for value in values[graph] if outer else ():
            if value.name and any(value.name in names for names in outer):
                candidates = (f"{value.name}_{serial}" for serial in serials)
                value.name = next(name for name in candidates if name not in taken)
        own = {value.name for value in values[graph]}
        for node in graph:
            for subgraph in subgraphs(node):
                visit(subgraph, [*outer, own])

    if len(values) > 1:
        visit(model.graph, [])
