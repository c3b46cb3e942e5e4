"""Faster forms of what is left around the segment operators."""

from __future__ import annotations

import functools

from onnx_ir import DataType

from ort_ext import lowering
from ort_ext.rewrite.analysis.layout import permutation
from ort_ext.rewrite.analysis.sizes import is_below, origins, product
from ort_ext.rewrite.analysis.terms import EXACT, FLOATS, INTEGERS, Term
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.patterns import Pattern, Variable, op
from ort_ext.rewrite.programs.rows import columns_taken
from ort_ext.rewrite.rule import rule
from ort_ext.rewrite.rules.reduction import Reduction
from ort_ext.rewrite.rules.views import gathered_rows

_LOOKUP = op.Gather(...) | op.GatherND(...) | op.GatherElements(...)


def _softmax_of_rows(x: Variable, rows: Variable, softmax: Variable) -> Pattern:
    flat = rows.of(op.Flatten(x))
    either = op.Softmax(flat, axis=-1) | op.LogSoftmax(flat, axis=-1) | op.Hardmax(flat, axis=-1)
    return op.Reshape(softmax.of(either), op.Shape(x))


@rule("Softmax along the last axis", _softmax_of_rows)
def unflatten_softmax(editor: Editor, x: Term, rows: Term, softmax: Term) -> Term | None:
    """The runtime's own fusions expect the plain form."""
    return editor.op(softmax.op, x) if rows.get("axis") == x.rank - 1 else None


@rule("Size read from where it arose", lambda measured: op.Shape(measured) | op.Size(measured))
def read_sizes_at_origin(editor: Editor, term: Term, measured: Term) -> Term | None:
    """Otherwise a value that is no longer needed would be computed just to be measured."""
    if term.elements is None or not measured.op:
        return None
    if any(measured in origins(size) for size in term.elements):
        return None
    return editor.reshape(editor.sizes(term.elements), term.dims)


@rule("Sum before axes of size 1", op.ReduceSum(...))
def sum_along_last_axis(editor: Editor, term: Term) -> Term | None:
    """The runtime takes a slow loop unless the summed axis is the last. A count of a mask is so."""
    data = term["data"]
    if term.shape is None or len(axes := term.reduced_axes()) != 1 or axes[0] == data.rank - 1:
        return None
    if product(data.dims[axes[0] + 1 :]) != 1 or isinstance(data.dims[axes[0]], int):
        return None
    rows = editor.op("Squeeze", data, editor.constant(range(axes[0] + 1, data.rank)))
    total = editor.op("ReduceSum", rows, editor.constant([-1]), keepdims=0)
    return editor.op("Unsqueeze", total, editor.constant(range(total.rank, term.rank)))


def _take(editor: Editor, table: Term, positions: Term, axis: int) -> Term | None:
    """A quicker way than Gather to take `positions` along `axis`, if there is one."""
    found = positions.reshaped_from or positions
    mask = found[0]
    is_masked = found.op == "NonZero" and mask.dtype == DataType.BOOL and positions.rank == 1
    # Compress lacks bfloat16.
    if is_masked and mask.shape == (table.dims[axis],) and table.dtype != DataType.BFLOAT16:
        if table.op == "Transpose":
            order = permutation(table)
            kept = editor.op("Compress", table["data"], mask, axis=order[axis])
            return editor.op("Transpose", kept, perm=order)
        return editor.op("Compress", table, mask, axis=axis)
    # Gather copies each element with a call of its own.
    if table.rank == 1 == positions.rank and table.elements is None:
        return editor.op("GatherElements", table, positions)
    return None


@rule("Slow form of indexing", _LOOKUP)
def quicker_indexing(editor: Editor, term: Term) -> Term | None:
    if term.shape is None or term.dtype not in FLOATS | EXACT:
        return None
    if term.op == "Gather" and term.reshaped_from:
        return editor.op("Squeeze", term["data"], editor.constant([term.get("axis")]))
    if term.op == "Gather":
        return _take(editor, term["data"], term["indices"], term["data"].axis(term.get("axis")))
    found = gathered_rows(editor, term) if term.op == "GatherND" or term.rank > 1 else None
    return found and (_take(editor, *found, axis=0) or editor.op("Gather", *found))


@rule("Sum of two lookups of narrow rows", _LOOKUP + _LOOKUP)
def add_lookups(editor: Editor, term: Term) -> Term | None:
    """`a[i] + b[j]`, as in attention scores, is two sums over segments of one message each."""
    left, right = (gathered_rows(editor, operand) for operand in term.inputs)
    if not (left and right) or term.dtype != DataType.FLOAT or term[0].dims != term[1].dims:
        return None
    width = product(term.dims[1:])
    if term.rank < 2 or not isinstance(width, int) or width > editor.target.widest_summed_lookup:
        return None
    if term[0].static or term[1].static or not editor.is_private(term.inputs, term):
        return None
    count = editor.sizes(term.dims[:1])
    each = Reduction(left[0], lowering.counting(editor, count), "sum", "error", indices=left[1])
    return each.emit(editor, base=each.emit(editor, count=count), data=right[0], indices=right[1])


@rule("Slow form of indexing", op.NonZero(...))
def places_in_a_vector(editor: Editor, term: Term) -> Term | None:
    mask = term["X"]
    if (
        mask.dtype != DataType.BOOL
        or len(mask.shape or ()) != 1
        or is_below(mask.dims[0], editor.target.fewest_of_a_vector)
    ):
        return None
    places = editor.ours("RepeatIndices", editor.cast(mask, DataType.INT32))
    return editor.op("Unsqueeze", places, editor.constant([0]))


@rule("Slow form of indexing", op.Gather(...) | op.Slice(...))
def column_of_pairs(editor: Editor, term: Term) -> Term | None:
    """Transposing a list of index tuples is quicker than copying each element of one column."""
    matrix, widest = term["data"], editor.target.widest_transposed_list
    if matrix.dtype not in INTEGERS or len(matrix.shape or ()) != 2 or term.shape is None:
        return None
    (rows, width), is_column = matrix.dims, term.dims[1:] in [(), (1,)]
    if not (is_column and term.dims[:1] == (rows,) and is_below(width, widest + 1)) or isinstance(
        rows, int
    ):
        return None
    if not (places := columns_taken(term, range(width))):  # type: ignore[arg-type]
        return None
    column = editor.op("Gather", editor.op("Transpose", matrix), editor.constant(places[0]))
    return editor.op("Unsqueeze", column, editor.constant([1])) if term.rank == 2 else column


def _unspread(editor: Editor, operand: Term, others: list[Term]) -> Term:
    """What `operand` repeats, if broadcasting with the others would do that too."""
    source = operand[0]
    if (
        operand.op not in ("Expand", "Tile")
        or operand.shape is None
        or len(source.shape or ()) != operand.rank
    ):
        return operand
    for axis in range(-operand.rank, 0):
        size, own = operand.dims[axis], source.dims[axis]
        is_supplied = any(x.rank >= -axis and x.dims[axis] == size for x in others)
        if own != size and not (own == 1 and is_supplied):
            return operand
    return source


@rule(
    "Repeats that broadcasting makes",
    functools.reduce(
        Pattern.__or__, (getattr(op, x)(...) for x in ("Add", "And", "Div", "Mul", "Sub", "Where"))
    ),
)
def drop_repeats(editor: Editor, term: Term) -> Term | None:
    for at, operand in enumerate(term.inputs if term.shape else ()):
        others = [*term.inputs[:at], *term.inputs[at + 1 :]]
        if (source := _unspread(editor, operand, others)) is not operand:
            return editor.op(term.op, *others[:at], source, *others[at:])
    return None
