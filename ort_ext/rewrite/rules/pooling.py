"""A lookup that is summed, averaged or maximized along an axis of its indices is a bag."""

from __future__ import annotations

import dataclasses
import functools
import math
import re

from onnx_ir import DataType

from ort_ext.rewrite.analysis.sizes import Size, broadcast_shapes, is_natural
from ort_ext.rewrite.analysis.terms import ABSENT, Term
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.patterns import ANY, Pattern, op
from ort_ext.rewrite.programs.rows import as_lookup, leading_axes
from ort_ext.rewrite.rule import rule
from ort_ext.rewrite.rules.tables import Table, lookup_of
from ort_ext.rewrite.rules.views import with_rank

TITLE = "Lookup and pooling"
KINDS = {"ReduceSum": "sum", "ReduceMean": "mean", "ReduceMax": "max", "ReduceMin": "min"}
_WEIGHTED_SUM = re.compile(r"(\w*)(\w),\1\2(\w)->\1\3")

_GATHER = op.Gather(...)
_ROWS = (
    _GATHER
    | op.Cast(_GATHER)
    | op.DequantizeLinear(_GATHER | op.QuantizeLinear(_GATHER, ...), ...)
    | op.GatherBlockQuantized(...)
    | op.QuantizedBag(...)
)
_MESSAGES = _ROWS | _ROWS * ANY | op.Where(ANY, _ROWS, ANY) | op.Where(ANY, ANY, _ROWS)


def reduced(operand: Pattern) -> Pattern:
    """`operand` under any of the reductions in `KINDS`."""
    each: list[Pattern] = [getattr(op, op_type)(operand, ...) for op_type in KINDS]
    return functools.reduce(Pattern.__or__, each)


_POOLED = reduced(_MESSAGES)


@dataclasses.dataclass(frozen=True)
class _Entries:
    """The indices, and a weight or a mask for each, with the pooled axis last."""

    table: Table
    indices: Term
    each: Term

    @property
    def length(self) -> Size:
        return self.indices.dims[-1]


def _is_only_pooled(term: Term) -> bool:
    return all(node.op_type in KINDS for node in term.value.consumers())


def _entries(
    editor: Editor, rows: Term, each: Term, dims: tuple[Size, ...], axis: int
) -> _Entries | None:
    """`rows` and `each` broadcast to `dims`."""
    if (found := lookup_of(editor, rows)) is None or rows.rank != len(dims):
        return None
    table, indices = found
    rank = indices.rank
    # A single bag in a loop is left for the rules that replace the whole loop.
    if (rank == 1 and rows.depth > 1) or axis >= rank or rows.dims[rank:] != dims[rank:]:
        return None
    # A program reads rows that are needed anyway, and pools them too.
    is_shared = not (editor.has_one_reader(rows) or _is_only_pooled(rows))
    if is_shared and as_lookup(rows) and axis >= leading_axes(rows):
        return None
    if each:
        each = with_rank(editor, each, len(dims))
        if any(size != 1 for size in each.dims[rank:]):
            return None
        each = (
            editor.op("Squeeze", each, editor.constant(range(rank, each.rank)))
            if each.rank > rank
            else each
        )
    order = [*(at for at in range(rank) if at != axis), axis]
    indices, each = (
        x and editor.op("Transpose", editor.expand(x, dims[:rank]), perm=order)
        for x in (indices, each)
    )
    return _Entries(table, indices, each)


def _by_row(editor: Editor, each: Term, like: Term) -> Term:
    return editor.reshape(each, [*each.dims, *[1] * (like.rank - each.rank)])


def _nothing(editor: Editor, kind: str, dtype: DataType) -> Term:
    """What ONNX makes of the extreme of no rows."""
    return editor.constant(-math.inf if kind == "max" else math.inf, dtype)


def _weighted(editor: Editor, entries: _Entries, kind: str) -> Term:
    bags = entries.table.bags(editor, entries.indices, ABSENT, entries.each, reduction=kind)
    if kind in ("sum", "mean") or is_natural(entries.length - 1):
        return bags
    is_empty = editor.op("Equal", editor.sizes([entries.length]), editor.constant(0))
    shift = editor.op(
        "Where", is_empty, _nothing(editor, kind, bags.dtype), editor.constant(0, bags.dtype)
    )
    return editor.op("Add", bags, editor.reshape(shift, []))


def _masked(editor: Editor, entries: _Entries, kind: str, filling: Term) -> Term:
    """The masked entries are left out, so that nothing in their rows can reach the result."""
    one, axes = editor.constant([-1]), entries.indices.dims[:-1]
    counts = editor.op("ReduceSum", editor.cast(entries.each, DataType.INT64), one, keepdims=0)
    offsets = editor.op("CumSum", editor.flatten(counts), editor.constant(0), exclusive=1)
    kept = editor.op(
        "Compress", editor.flatten(entries.indices), editor.flatten(entries.each), axis=0
    )
    bags = entries.table.bags(
        editor, kept, offsets, ABSENT, reduction="sum" if kind == "mean" else kind
    )
    bags, length = editor.reshape(bags, [*axes, *bags.dims[1:]]), editor.sizes([entries.length])
    if kind == "mean":
        divisor = editor.op("Max", editor.cast(length, bags.dtype), editor.constant(1, bags.dtype))
        return editor.op("Div", bags, editor.reshape(divisor, []))
    if kind == "sum":
        return bags
    counts = _by_row(editor, counts, bags)
    is_partial = editor.op("Less", counts, editor.reshape(length, []))
    bound = editor.op(
        "Where",
        is_partial,
        editor.constant(filling.fill or 0, bags.dtype),
        _nothing(editor, kind, bags.dtype),
    )
    is_empty = editor.op("Equal", counts, editor.constant(0))
    return editor.op("Where", is_empty, bound, editor.op(kind.title(), bags, bound))


def _pool(editor: Editor, messages: Term, axis: int, kind: str) -> Term | None:
    dims = messages.dims
    if messages.op not in ("Mul", "Where"):
        entries = _entries(editor, messages, ABSENT, dims, axis)
        return _weighted(editor, entries, kind) if entries else None
    if not (editor.has_one_reader(messages) or _is_only_pooled(messages)):
        return None
    first, second = messages.inputs[-2:]
    for rows, other in [(first, second), (second, first)]:
        if messages.op == "Mul":
            if entries := _entries(editor, rows, other, dims, axis):
                return _weighted(editor, entries, kind)
        elif not other.is_weight or other.shape == ():
            is_neutral = other.fill == 0 or (kind in ("min", "max") and other.fill is not None)
            mask = (
                messages["condition"] if rows is first else editor.op("Not", messages["condition"])
            )
            if is_neutral and (entries := _entries(editor, rows, mask, dims, axis)):
                return _masked(editor, entries, kind, other)
    return None


@rule(TITLE, _POOLED)
def reduced_lookup(editor: Editor, term: Term) -> Term | None:
    if term.shape is None or len(axes := term.reduced_axes()) != 1:
        return None
    bags = _pool(editor, term["data"], axes[0], KINDS[term.op])
    if bags and term.get("keepdims"):
        return editor.op("Unsqueeze", bags, editor.constant(axes))
    return bags


@rule(TITLE, op.MatMul(ANY, _ROWS) | op.Einsum(ANY, _ROWS))
def weighted_lookup(editor: Editor, term: Term) -> Term | None:
    """Attention's weights times the looked-up history."""
    weights, rows = term.inputs
    if term.shape is None or rows.rank < 3:
        return None
    if term.op == "Einsum":
        if not _WEIGHTED_SUM.fullmatch(term.get("equation").replace(" ", "")):
            return None
    elif weights.rank != rows.rank or weights.dims[-2] != 1:
        return None
    else:
        weights = editor.op("Squeeze", weights, editor.constant([-2]))
    dims = (*broadcast_shapes(weights.dims[:-1], rows.dims[:-2]), *rows.dims[-2:])
    column = editor.op("Unsqueeze", weights, editor.constant([-1]))
    entries = _entries(editor, rows, column, dims, rows.rank - 2)
    bags = _weighted(editor, entries, "sum") if entries else None
    return (
        editor.op("Unsqueeze", bags, editor.constant([-2]))
        if bags and term.op == "MatMul"
        else bags
    )
