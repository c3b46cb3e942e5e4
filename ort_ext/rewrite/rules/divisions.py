"""Divisions by a segment's count or total: the mean and the softmax."""

from __future__ import annotations

from collections.abc import Iterator

from onnx_ir import DataType

from ort_ext.rewrite.analysis.terms import FLOATS, INTEGERS, Term, UnprovedError
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.patterns import (
    Custom,
    Match,
    Pattern,
    Variable,
    match_all,
    number,
    op,
    pattern_of,
)
from ort_ext.rewrite.rule import NEEDED_ELSEWHERE, rule
from ort_ext.rewrite.rules.reduction import REDUCTION, Reduction
from ort_ext.rewrite.rules.scatters import is_identity
from ort_ext.rewrite.rules.views import gathered_rows, unstretched, vector_along


def _at_least_one(counts: Variable) -> Pattern:
    as_given_or_cast = op.Cast(counts) | counts
    clamped: Pattern = op.Max(as_given_or_cast, 1) | op.Clip(as_given_or_cast, 1)
    return clamped | op.Cast(clamped) | op.Where(counts < 1, 1, counts)


_AT_LEAST_ONE = pattern_of(_at_least_one)
_WIDE = INTEGERS | {DataType.FLOAT, DataType.DOUBLE}


def _segment(term: Term, kind: str) -> Reduction | None:
    reduction = Reduction.of(term)
    return reduction if reduction and not reduction.base and reduction.kind == kind else None


def _counts_messages(editor: Editor, divisor: Term, total: Reduction) -> bool:
    """Whether `divisor` is the number of messages in each segment of `total`, but at least 1."""
    for match in _AT_LEAST_ONE.matches(editor, divisor):
        counts = match["counts"]
        counted = counts.reshaped_from or counts
        tally = _segment(counted, "sum")
        # A cast to a narrow type would change a count by more than rounding.
        exact = all(step.dtype in _WIDE for step in match.steps if step.op == "Cast")
        exact = exact and all(one.broadcasts_into(counts) for one in match.numbers)
        if tally and tally.is_plain and tally.data.fill == 1 and tally.groups_like(total):
            return exact and counted.dims[0] == divisor.dims[0]
    return False


@rule(
    "Division by segment counts", lambda total, divisor: total.of(op.SegmentReduce(...)) / divisor
)
def mean(editor: Editor, term: Term, total: Term, divisor: Term) -> Term | None:
    reduction = _segment(total, "sum")
    if reduction is None or total.shape is None or divisor.shape is None:
        return None
    if divisor.rank != total.rank or not divisor.broadcasts_into(total):
        return None
    column = vector_along(editor, divisor, 0)
    candidates = [divisor, column, column and column.reshaped_from]
    if not any(x and _counts_messages(editor, x, reduction) for x in candidates):
        return None
    if not editor.is_private([total], term):
        raise UnprovedError("the sum is needed elsewhere too")
    return reduction.emit(editor, kind="mean")


def _looked_up(table: Pattern, ids: Pattern) -> Pattern:
    """`table[ids]`, however it is spelt."""

    def extend(term: Term, match: Match) -> Iterator[Match]:
        if found := gathered_rows(match.editor, term):
            yield from match_all([table, ids], found, match.with_step(term))

    return Custom(
        extend, like=op.Gather(table, ...) | op.GatherND(table, ...) | op.GatherElements(table, ...)
    )


def _softmax(
    scores: Variable,
    ids: Variable,
    peaks: Variable,
    powers: Variable,
    totals: Variable,
    epsilon: Variable,
) -> Pattern:
    sums, tiny = totals.of(REDUCTION), number(epsilon)
    divisor = _looked_up(sums + tiny | sums, ids) | _looked_up(sums, ids) + tiny
    return powers.of(op.Exp(scores - _looked_up(peaks, ids))) / divisor


def _reduces(term: Term, kind: str, data: Term, by: Term) -> Reduction | None:
    """The reduction of `data` that `term` is, if no row with a message depends on anything else."""
    found = Reduction.of(term)
    if not (found and found.is_plain and found.kind == kind and found.negative_ids != "drop"):
        return None
    ignores_base = not (found.base and found.include_self)
    ignores_base = ignores_base or is_identity(found.base.fill, kind, term.dtype)
    return (
        found
        if ignores_base and found.data is data and unstretched(found.ids).equals(unstretched(by))
        else None
    )


@rule("Segment softmax", _softmax)
def softmax(
    editor: Editor, term: Term, match: Match, scores: Term, ids: Term, peaks: Term, totals: Term
) -> Term | None:
    peak = _reduces(peaks, "max", scores, ids) if term.dtype in FLOATS else None
    total = _reduces(totals, "sum", match["powers"], ids)
    if not (peak and total):
        return None
    if not (
        peaks.dims == totals.dims
        if peak.base or total.base
        else peak.groups_like(total.changed(ids=peak.ids))
    ):
        return None
    if not all(n.broadcasts_into(x) for n in match.numbers for x in (totals, scores)):
        return None
    # A segment's total is at least 1, so a tiny epsilon is lost in rounding.
    if not abs(match["epsilon"].fill or 0) <= term.resolution:
        raise UnprovedError("the epsilon in its divisor changes the result")
    if not editor.is_private([*match.steps, peaks, totals], term):
        raise UnprovedError(NEEDED_ELSEWHERE)
    count = editor.sizes(totals.dims[:1]) if total.base else total.count
    negative_ids = "wrap" if peak.negative_ids == total.negative_ids == "wrap" else "error"
    return editor.ours("SegmentSoftmax", scores, peak.ids, count, negative_ids=negative_ids)
