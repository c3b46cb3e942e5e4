"""Faster forms of what is left around the segment operators."""

from __future__ import annotations

import numpy as np
from onnx_ir import DataType

from ort_ext.rewrite.analysis.layout import permutation
from ort_ext.rewrite.analysis.sizes import origins, product
from ort_ext.rewrite.analysis.terms import EXACT, FLOATS, Term
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.patterns import ANY, op, reduction, variable
from ort_ext.rewrite.rule import Stage, rule
from ort_ext.rewrite.rules.reduction import Reduction
from ort_ext.rewrite.rules.views import counting, gathered_rows


@rule("Size read from where it arose", "Shape Size", Stage.STREAMLINE)
def read_sizes_at_origin(editor: Editor, term: Term) -> Term | None:
    """Otherwise a value that is no longer needed would be computed just to be measured."""
    measured = term[0]
    if term.elements is None or not measured.op:
        return None
    if any(measured in origins(size) for size in term.elements):
        return None
    return editor.reshape(editor.sizes(term.elements), term.dims)


mask = variable(ANY.where(lambda term, _: term.rank == 1 and term.dtype == DataType.BOOL))


def _take(editor: Editor, table: Term, positions: Term, axis: int) -> Term | None:
    """A quicker way than Gather to take `positions` along `axis`, if there is one."""
    match = op.NonZero(mask).match(editor, positions.reshaped_from or positions)
    if match and positions.rank == 1 and match[mask].dims[0] == table.dims[axis]:
        if table.op == "Transpose":
            order = permutation(table)
            kept = editor.op("Compress", table[0], match[mask], axis=order[axis])
            return editor.op("Transpose", kept, perm=order)
        return editor.op("Compress", table, match[mask], axis=axis)
    # Gather copies each element with a call of its own.
    if table.rank == 1 == positions.rank and table.elements is None:
        return editor.op("GatherElements", table, positions)
    return None


@rule("Slow form of indexing", "Gather GatherND", Stage.STREAMLINE)
def quicker_indexing(editor: Editor, term: Term) -> Term | None:
    if term.shape is None or term.dtype not in FLOATS | EXACT:
        return None
    if term.op == "Gather":
        return _take(editor, term[0], term[1], term[0].axis(term.get("axis", 0)))
    found = gathered_rows(editor, term)
    return found and (_take(editor, *found, axis=0) or editor.op("Gather", *found))


# Each limit is where the rule stopped paying in measurements.
_NARROW_ROW = 8
_MAX_HEADS = 16


@rule("Sum of two lookups of narrow rows", "Add", Stage.STREAMLINE)
def add_lookups(editor: Editor, term: Term) -> Term | None:
    """`a[i] + b[j]`, as in attention scores, is two sums over segments of one message each."""
    left, right = (gathered_rows(editor, operand) for operand in term.inputs)
    if not (left and right) or term.dtype != DataType.FLOAT or term[0].dims != term[1].dims:
        return None
    width = product(term.dims[1:])
    if term.rank < 2 or not isinstance(width, int) or width > _NARROW_ROW:
        return None
    if term[0].static or term[1].static or not editor.is_private(term.inputs, term):
        return None
    each = Reduction(left[0], counting(editor, term.dims[0]), "sum", "error", indices=left[1])
    first = each.emit(editor, count=editor.sizes(term.dims[:1]))
    return each.emit(editor, base=first, data=right[0], indices=right[1])


heads = variable(ANY.where(lambda term, _: term.rank == 3))
directions = variable(ANY.where(lambda term, _: term.array is not None))
HEADWISE_DOT = reduction("ReduceSum", heads * directions, axis=-1, keepdims=0)


@rule("Dot product for each head", "ReduceSum", Stage.STREAMLINE)
def headwise_dot(editor: Editor, term: Term) -> Term | None:
    """One pass by a block-diagonal matrix, in place of two and a stored product."""
    match = HEADWISE_DOT.match(editor, term)
    if match is None or term.dtype != DataType.FLOAT or not match.is_private(term):
        return None
    rows, count, width = match[heads].dims
    if not (isinstance(count, int) and isinstance(width, int) and 0 < count <= _MAX_HEADS):
        return None
    if match[directions].dims not in [(1, count, width), (count, width)] or not width:
        return None
    blocks = np.eye(count)[:, None, :] * np.asarray(match[directions].array).reshape(
        count, width, 1
    )
    matrix = editor.constant(blocks.reshape(count * width, count), term.dtype)
    return editor.op("MatMul", editor.reshape(match[heads], [rows, count * width]), matrix)
