"""Divisions by a segment's count or total: the mean and the softmax."""

from __future__ import annotations

from collections.abc import Iterator

from ort_ext.rewrite.analysis.terms import FLOATS, Term, UnprovedError
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.patterns import Match, Pattern, match_all, number, op, variable
from ort_ext.rewrite.rule import rule
from ort_ext.rewrite.rules.reduction import Reduction
from ort_ext.rewrite.rules.scatters import is_identity
from ort_ext.rewrite.rules.views import gathered_rows, vector_along

counts = variable()
_as_given_or_cast = op.Cast(counts) | counts
_clamped = op.Max(_as_given_or_cast, 1) | op.Clip(_as_given_or_cast, 1)
AT_LEAST_ONE = _clamped | op.Cast(_clamped) | op.Where(counts < 1, 1, counts)


def _segment(term: Term, kind: str) -> Reduction | None:
    reduction = Reduction.of(term)
    return reduction if reduction and not reduction.base and reduction.kind == kind else None


def _counts_messages(editor: Editor, divisor: Term, total: Reduction) -> bool:
    """Whether `divisor` is the number of messages in each segment of `total`, but at least 1."""
    for match in AT_LEAST_ONE.matches(editor, divisor):
        counted = match[counts].reshaped_from or match[counts]
        tally = _segment(counted, "sum")
        # A cast to a narrow type would change a count by more than rounding.
        exact = all(step.dtype.bitwidth >= 32 for step in match.steps if step.op == "Cast")
        exact = exact and all(one.broadcasts_into(match[counts]) for one in match.numbers)
        if tally and tally.is_plain and tally.data.fill == 1 and tally.groups_like(total):
            return exact and counted.dims[0] == divisor.dims[0]
    return False


@rule("Division by segment counts", "Div")
def mean(editor: Editor, term: Term) -> Term | None:
    total, divisor = term.inputs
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


def _looked_up(table: Pattern) -> Pattern:
    """`table[ids]`, however it is spelt."""

    def matcher(term: Term, match: Match) -> Iterator[Match]:
        if found := gathered_rows(match.editor, term):
            yield from match_all([table, ids], found, match.with_step(term))

    return Pattern(matcher)


scores, ids, peaks, totals, epsilon = variable(), variable(), variable(), variable(), number()
powers = variable(op.Exp(scores - _looked_up(peaks)))
SOFTMAX = powers / (_looked_up(totals + epsilon | totals) | _looked_up(totals) + epsilon)


def _reduces(term: Term, kind: str, data: Term, by: Term) -> Reduction | None:
    """The reduction of `data` that `term` is, if no row with a message depends on anything else."""
    found = Reduction.of(term)
    if not (found and found.is_plain and found.kind == kind and found.negative_ids != "drop"):
        return None
    ignores_base = not (found.base and found.include_self)
    ignores_base = ignores_base or is_identity(found.base.fill, kind, term.dtype)
    return found if ignores_base and found.data is data and found.ids.equals(by) else None


@rule("Segment softmax", "Div")
def softmax(editor: Editor, term: Term) -> Term | None:
    for match in SOFTMAX.matches(editor, term) if term.dtype in FLOATS else ():
        peak = _reduces(match[peaks], "max", match[scores], match[ids])
        total = _reduces(match[totals], "sum", match[powers], match[ids])
        if not (peak and total):
            continue
        has_base = peak.base or total.base
        if not (match[peaks].dims == match[totals].dims if has_base else peak.groups_like(total)):
            continue
        if not all(n.broadcasts_into(match[x]) for n in match.numbers for x in (totals, scores)):
            continue
        # A segment's total is at least 1, so a tiny epsilon is lost in rounding.
        if epsilon in match and abs(match.number(epsilon)) > term.resolution:
            raise UnprovedError("the epsilon in its divisor changes the result")
        if not editor.is_private([*match.steps, match[peaks], match[totals]], term):
            raise UnprovedError("one of its steps is needed elsewhere too")
        count = editor.sizes(match[totals].dims[:1]) if total.base else total.count
        wraps = peak.negative_ids == total.negative_ids == "wrap"
        negative_ids = "wrap" if wraps else "error"
        return editor.ours(
            "SegmentSoftmax", match[scores], match[ids], count, negative_ids=negative_ids
        )
    return None
