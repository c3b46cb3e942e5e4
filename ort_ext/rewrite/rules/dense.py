"""Moves a dense layer from the edges to the nodes, for a target whose programs leave it out.

On the CPU, a program's kernel does the same within each run.
"""

from __future__ import annotations

import functools

from ort_ext.rewrite.analysis.sizes import is_below
from ort_ext.rewrite.analysis.terms import ABSENT, Term
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.patterns import ANY, STORED, op
from ort_ext.rewrite.rule import rule
from ort_ext.rewrite.rules.reduction import Reduction
from ort_ext.rewrite.rules.views import gathered_rows

_LAYER = (op.MatMul(ANY, STORED) | op.Gemm(ANY, STORED, ..., alpha=1, beta=1, transA=0)).where(
    lambda term, match: (
        term[0].rank == term[1].rank == 2 and not match.editor.target.fuses_dense_layers
    )
)


def _product(
    editor: Editor, layer: Term, rows: Term, first: int = 0, end: int | None = None
) -> Term:
    """`rows` times some rows of the layer's matrix."""
    matrix, is_turned = layer[1], int(layer.op == "Gemm" and layer.get("transB"))
    if end is not None:
        matrix = editor.op(
            "Slice", matrix, *(editor.constant([x]) for x in (first, end, is_turned))
        )
    return editor.op("Gemm", rows, matrix, transB=is_turned)


def _bias(layer: Term) -> Term:
    return layer["C"] if layer.op == "Gemm" else ABSENT


def _of_nodes(editor: Editor, part: Term) -> tuple[Term, Term] | None:
    """A stored table may be far longer than its list of ids."""
    found = gathered_rows(editor, part)
    is_short = (
        found and isinstance(part.dims[0], int) and not is_below(2 * found[0].dims[0], part.dims[0])
    )
    return None if found is None or found[0].static or is_short else found


@rule("Dense layer before its lookups", _LAYER)
def before_lookups(editor: Editor, term: Term) -> Term | None:
    rows = term[0]
    parts = (
        list(rows.inputs) if rows.op == "Concat" and rows.axis(rows.get("axis")) == 1 else [rows]
    )
    if not any(_of_nodes(editor, x) for x in parts) or not all(
        isinstance(x.dims[1], int) for x in parts
    ):
        return None
    summands, first = [], 0
    for part in parts:
        table, ids = _of_nodes(editor, part) or (part, ABSENT)
        end = first + int(part.dims[1])  # type: ignore[arg-type]
        product = _product(editor, term, table, first, end)
        summands.append(editor.op("Gather", product, ids) if ids else product)
        first = end
    return functools.reduce(
        functools.partial(editor.op, "Add"), filter(None, [*summands, _bias(term)])
    )


@rule("Dense layer after its sum", op.SegmentReduce(_LAYER, ...))
def after_sum(editor: Editor, term: Term) -> Term | None:
    reduction, layer = Reduction.of(term), term["data"]
    if not (
        reduction
        and reduction.is_plain
        and reduction.kind in ("sum", "mean")
        and editor.has_one_reader(layer)
    ):
        return None
    if reduction.ids.rank != 1 or ((bias := _bias(layer)) and bias.rank > 1):
        return None
    result = _product(editor, layer, reduction.emit(editor, data=layer[0]))
    if not bias:
        return result
    ones = editor.expand(editor.constant([[1]], term.dtype), [layer.dims[0], 1])
    return editor.op("Add", result, editor.op("Mul", reduction.emit(editor, data=ones), bias))
