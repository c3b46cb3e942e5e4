"""The same value, seen as a vector, as gathered rows, or with its leading axes merged."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx_ir import DataType

from ort_ext import lowering
from ort_ext.rewrite.analysis.sizes import Size, product
from ort_ext.rewrite.analysis.terms import Term
from ort_ext.rewrite.editor import Editor


def vector_along(editor: Editor, term: Term, axis: int) -> Term | None:
    """The vector that `term` repeats, if it varies only along `axis`.

    The vector's length is that of the axis, or 1: Expand may stretch it there too.
    """
    while True:
        source = term[0]
        if term.op == "Expand" and (source_axis := axis - term.rank + source.rank) >= 0:
            axis = source_axis
        elif not (term.op == "Tile" and term["repeats"].sizes[axis] == 1) and not (
            term.op == "Cast" and (source.dtype, term.dtype) == (DataType.INT32, DataType.INT64)
        ):
            break
        term = source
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
    if term.op == "Gather" and table.axis(term.get("axis")) == 0 and indices.rank == 1:
        return table, indices
    if term.op == "GatherND" and not term.get("batch_dims") and indices.dims[1:] == (1,):
        return table, editor.flatten(indices)
    if term.op == "GatherElements" and table.rank == 1:
        return table, indices
    is_by_rows = term.op == "GatherElements" and table.axis(term.get("axis")) == 0
    if is_by_rows and indices.dims[1:] == table.dims[1:]:
        vector = vector_along(editor, indices, 0)
        return None if vector is None else (table, editor.expand(vector, indices.dims[:1]))
    return None


def is_sorted_constant(ids: Term) -> bool:
    """Whether `ids` is a constant that starts at 0 or above and never falls."""
    if (array := ids.array) is None:
        return False
    flat = array.ravel()
    return bool(np.all(flat[:1] >= 0) and np.all(flat[1:] >= flat[:-1]))


def unstretched(term: Term) -> Term:
    """What `term` was expanded from, if only its first axis may have been stretched from 1."""
    while (
        term.op == "Expand" and term.shape and term[0].shape and term[0].dims[1:] == term.dims[1:]
    ):
        term = term[0]
    return term


def with_rank(editor: Editor, term: Term, rank: int) -> Term:
    """`term` with the leading axes that broadcasting gives it."""
    if term.rank == rank:
        return term
    return editor.op("Unsqueeze", term, editor.constant(range(rank - term.rank)))


def in_every_block(editor: Editor, ids: Term, dims: Sequence[Size]) -> Term:
    """The ids along the last of `dims`, repeated for each position in the others, once merged."""
    if (blocks := product(dims[:-1])) == 1:
        return ids
    return lowering.in_every_block(editor, ids, editor.sizes([blocks]), editor.sizes(dims[-1:]))


def merge_axes(editor: Editor, term: Term, count: int, *, opens_products: bool = True) -> Term:
    """`term` with its first `count` axes as one. A Gather, or its product, stays one."""
    if count == 1:
        return term
    leading, trailing = term.dims[:count], term.dims[count:]
    lookup = term[0] if term.op == "Expand" else term
    if lookup.op == "Gather" and lookup["indices"].rank == 1 and lookup.rank == term.rank:
        table = lookup["data"]
        is_along = table.axis(lookup.get("axis")) == count - 1
        if is_along and (table.dims[: count - 1], table.dims[count:]) == (leading[:-1], trailing):
            indices = editor.expand(lookup["indices"], leading[-1:])
            rows = editor.reshape(table, [product(table.dims[:count]), *trailing])
            return editor.op("Gather", rows, in_every_block(editor, indices, table.dims[:count]))
    if term.op == "Mul" and opens_products and any(x.op == "Gather" for x in term.inputs):
        factors = (with_rank(editor, factor, term.rank) for factor in term.inputs)
        spread = (editor.expand(factor, [*leading, *factor.dims[count:]]) for factor in factors)
        return editor.op(
            "Mul", *(merge_axes(editor, x, count, opens_products=False) for x in spread)
        )
    return editor.reshape(term, [product(leading), *trailing])
