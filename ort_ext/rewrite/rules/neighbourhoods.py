"""Point networks keep k neighbours along an axis, where graph networks keep a list of edges.

As edges, their layers get the same algebra and the same programs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from ort_ext import lowering
from ort_ext.rewrite.analysis.arithmetic import ELEMENTWISE
from ort_ext.rewrite.analysis.layout import permutation
from ort_ext.rewrite.analysis.sizes import product
from ort_ext.rewrite.analysis.terms import ABSENT, Term
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.patterns import ANY, STORED, among_inputs, op
from ort_ext.rewrite.programs.rows import float_type
from ort_ext.rewrite.rule import rule
from ort_ext.rewrite.rules.pointwise import has_channels_last
from ort_ext.rewrite.rules.pooling import KINDS, reduced

TITLE = "Neighbours along an axis as edges"
_MOST_STEPS = 64

_LOOKUP = op.Gather(...) | op.GatherND(...) | op.GatherElements(...)
_RELATIVE = (_LOOKUP | op.Reshape(_LOOKUP, ANY)) - ANY
_GROUPED = _RELATIVE | among_inputs("Concat", _RELATIVE)


@rule(
    TITLE,
    op.Conv(op.Transpose(_GROUPED | op.Unsqueeze(_GROUPED, ANY)), ...)
    | op.MatMul(_GROUPED, STORED),
)
def layer_over_neighbours(term: Term) -> Term | None:
    return term if term.rank > 2 else None


@rule(TITLE, reduced(op.Transpose(ANY)))
def reduce_before_transpose(editor: Editor, term: Term) -> Term | None:
    moved, axes = term["data"], term.reduced_axes()
    if (
        len(axes) != 1
        or axes[0] < 2
        or moved.rank < 4
        or not has_channels_last(moved)
        or not editor.has_one_reader(moved)
    ):
        return None
    order = permutation(moved)
    gone = order.pop(axes[0])
    if (rows := _as_segments(editor, term.op, moved["data"], gone)) is None:
        return None
    return editor.reshape(
        editor.op("Transpose", rows, perm=[x - (x > gone) for x in order]), term.dims
    )


@rule(TITLE, reduced(ANY))
def reduce_over_neighbours(editor: Editor, term: Term) -> Term | None:
    axes = term.reduced_axes() if term["data"].shape else []
    rows = _as_segments(editor, term.op, term["data"], axes[0]) if len(axes) == 1 else None
    return rows and editor.reshape(rows, term.dims)


def _operands(term: Term) -> list[Term]:
    """Those with rows, if `term` makes each of its rows from one row of each."""
    if term.reshaped_from:
        return [term[0]] if term[0].dims[-1:] == term.dims[-1:] else []
    if term.op == "MatMul" or (term.op == "BatchNormalization" and term.rank == 2):
        is_plain = term[1].static and term[1].rank <= 2 and term[0].rank == term.rank
        return [term[0]] if is_plain else []
    is_joined = term.op == "Concat" and term.axis(term.get("axis")) == term.rank - 1
    return [x for x in term.inputs if x and x.shape] if is_joined or term.op in ELEMENTWISE else []


def _steps(editor: Editor, last: Term) -> list[Term]:
    """The row-wise steps that lead to `last`, and to nothing else."""
    steps: list[Term] = []
    edges, pending = product(last.dims[:-1]), [last]
    while pending and len(steps) < _MOST_STEPS:
        term = pending.pop()
        is_own = term is last or all(reader in steps for reader in editor.readers(term))
        has_edges = term.shape and term.rank > 1 and product(term.dims[:-1]) == edges
        if term not in steps and is_own and has_edges and (operands := _operands(term)):
            steps.append(term)
            pending += operands
    return steps


def _as_segments(editor: Editor, op_type: str, last: Term, axis: int) -> Term | None:
    if (
        last.rank < 3
        or axis != last.rank - 2
        or float_type(last) != last.dtype
        or not editor.has_one_reader(last)
    ):
        return None
    *leading, k, width = last.dims
    steps = _steps(editor, last) if isinstance(k, int) and k > 1 and isinstance(width, int) else []
    sources = {x.reshaped_from or x for step in steps for x in _operands(step)}
    if not any(x.op == "MatMul" for x in steps) or not any(
        _LOOKUP.match(editor, x) for x in sources
    ):
        return None
    centres = product(leading)
    places = lowering.counting(editor, editor.sizes([centres * k]))
    ids = editor.op("Div", places, editor.sizes([k]))

    @functools.cache
    def as_edges(term: Term, within: tuple[object, ...]) -> Term:
        own = term[0] if term.op == "Expand" and term[0].dims[-1:] == term.dims[-1:] else term
        if all(size == 1 for size in own.dims[:-1]) and own is term:
            return editor.reshape(term, term.dims[-1:])
        if within[-1] == k and own.dims[:-1] == (*within[:-1], 1):
            return editor.op("Gather", editor.reshape(own, [centres, own.dims[-1]]), ids)
        if term not in steps or term.dims[:-1] != within:
            full = editor.expand(term, [*within, term.dims[-1]])  # type: ignore[list-item]
            return editor.reshape(full, [centres * k, term.dims[-1]])
        return _rebuilt(editor, term, as_edges)

    messages = as_edges(last, last.dims[:-1])
    rows = editor.ours(
        "SegmentReduce", messages, ids, editor.sizes([centres]), reduction=KINDS[op_type]
    )
    return editor.reshape(rows, [*leading, width])


def _rebuilt(editor: Editor, step: Term, as_edges: Callable[..., Term]) -> Term:
    if step.reshaped_from:
        return as_edges(step[0], step[0].dims[:-1])
    operands = _operands(step)
    inputs = [as_edges(x, step.dims[:-1]) if x in operands else x or ABSENT for x in step.inputs]
    attributes = {"axis": 1} if step.op == "Concat" else step.attributes
    return editor.op(step.op, *inputs, **attributes)
