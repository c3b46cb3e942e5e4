"""The same value, seen as a vector, as gathered rows, or with its leading axes merged."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx_ir import DataType

from ort_ext.rewrite.analysis.sizes import Size, product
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
    if term.op == "GatherElements" and table.rank == 1:
        return table, indices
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


def counting(editor: Editor, size: Size) -> Term:
    """0, 1, ... up to `size`."""
    limit = editor.reshape(editor.sizes([size]), [])
    return editor.op("Range", editor.constant(0), limit, editor.constant(1))


def merged_index(editor: Editor, outer: Term, inner: Term, size: Size) -> Term:
    """Element `[outer, inner]` as one index, where `inner` runs along an axis of `size`."""
    start = editor.op("Mul", outer, editor.sizes([size]))
    # Gathering from a range wraps negative indices and refuses those out of bounds.
    return editor.op("Add", start, editor.op("Gather", counting(editor, size), inner))


def in_every_block(editor: Editor, ids: Term, dims: Sequence[Size]) -> Term:
    """The ids along the last of `dims`, repeated for each position in the others, once merged."""
    if (blocks := product(dims[:-1])) == 1:
        return ids
    column = editor.op("Unsqueeze", counting(editor, blocks), editor.constant([1]))
    return editor.flatten(merged_index(editor, column, ids, dims[-1]))


def merge_axes(editor: Editor, term: Term, count: int) -> Term:
    """`term` with its first `count` axes as one. A Gather, or its product, stays one."""
    if count == 1:
        return term
    leading, trailing = term.dims[:count], term.dims[count:]
    if term.op == "Gather" and term[1].rank == 1 and term.axis(term.get("axis", 0)) == count - 1:
        table = editor.reshape(term[0], [product(term[0].dims[:count]), *trailing])
        return editor.op("Gather", table, in_every_block(editor, term[1], term[0].dims[:count]))
    if term.op == "Mul" and any(factor.op == "Gather" for factor in term.inputs):
        factors = (with_rank(editor, factor, term.rank) for factor in term.inputs)
        spread = (editor.expand(factor, [*leading, *factor.dims[count:]]) for factor in factors)
        return editor.op("Mul", *(merge_axes(editor, factor, count) for factor in spread))
    return editor.reshape(term, [product(leading), *trailing])
