"""The same value, seen as a vector, as gathered rows, or with its axes in another order."""

from __future__ import annotations

import numpy as np
from onnx_ir import DataType

from ort_ext.rewrite.analysis.terms import Term
from ort_ext.rewrite.editor import Editor


def vector_along(editor: Editor, term: Term, axis: int) -> Term | None:
    """The vector that `term` repeats, if it varies only along `axis`.

    The vector's length is that of the axis, or 1: Expand may stretch it there too.
    """
    source = term[0]
    if term.op == "Expand" and (source_axis := axis - term.rank + source.rank) >= 0:
        return vector_along(editor, source, source_axis)
    if term.op == "Tile" and term[1].sizes[axis] == 1:
        return vector_along(editor, source, axis)
    if term.op == "Cast" and (source.dtype, term.dtype) == (DataType.INT32, DataType.INT64):
        return vector_along(editor, source, axis)
    if all(size == 1 for other, size in enumerate(term.dims) if other != axis):
        return editor.flatten(term)
    if (array := term.array) is not None and array.size:
        rows = np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)
        if np.all(rows == rows[:, :1]):
            return editor.constant(rows[:, 0], term.dtype)
    return None


def gathered_rows(editor: Editor, term: Term) -> tuple[Term, Term] | None:
    """The table and the vector of indices for which `term` is `table[indices]`."""
    table, indices = term[0], term[1]
    if table.shape is None or indices.shape is None:
        return None
    if term.op == "Gather" and table.axis(term.get("axis", 0)) == 0 and indices.rank == 1:
        return table, indices
    if term.op == "GatherND" and not term.get("batch_dims") and indices.dims[1:] == (1,):
        return table, editor.flatten(indices)
    is_by_rows = term.op == "GatherElements" and table.axis(term.get("axis", 0)) == 0
    if is_by_rows and indices.dims[1:] == table.dims[1:]:
        vector = vector_along(editor, indices, 0)
        return None if vector is None else (table, editor.expand(vector, indices.dims[:1]))
    return None


def with_rank(editor: Editor, term: Term, rank: int) -> Term:
    """`term` with the leading axes that broadcasting gives it."""
    if term.rank == rank:
        return term
    return editor.op("Unsqueeze", term, editor.constant(range(rank - term.rank)))


def swap_with_first(editor: Editor, term: Term, axis: int) -> Term:
    """`term` with `axis` and axis 0 swapped. Transposes the inputs where they are the smaller."""
    if axis == 0:
        return term
    order = list(range(term.rank))
    order[0], order[axis] = axis, 0
    if term.op == "Gather" and term[1].rank == 1 and term.axis(term.get("axis", 0)) == axis:
        return editor.op("Gather", editor.op("Transpose", term[0], perm=order), term[1])
    if term.op == "Mul" and any(factor.op == "Gather" for factor in term.inputs):
        factors = (with_rank(editor, factor, term.rank) for factor in term.inputs)
        return editor.op("Mul", *(swap_with_first(editor, factor, axis) for factor in factors))
    return editor.op("Transpose", term, perm=order)
