"""Keras's sparsemax, which sorts each row to find the threshold."""

from __future__ import annotations

import numpy as np

from ort_ext.rewrite.analysis.terms import Term
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.patterns import ANY, Match, Pattern, Variable, op, reduction, select
from ort_ext.rewrite.rules.activations import fuses
from ort_ext.rewrite.rules.views import vector_along


def _sorts_whole_rows(top: Term, match: Match) -> bool:
    descending = top.value.index() == 0 and top.get("largest") and top.get("sorted")
    along_rows = top.axis(top.get("axis")) == top.rank - 1
    return bool(descending and along_rows and top["K"].sizes == match["x"].dims[-1:])


def _counts_from_one(term: Term, match: Match) -> bool:
    """Whether `term` is 1, 2, ... along the last axis, to the end of a row."""
    length = match["x"].dims[-1]
    if not 0 < term.rank <= match["x"].rank or any(size != 1 for size in term.dims[:-1]):
        return False
    vector = vector_along(match.editor, term, term.rank - 1)
    if vector is None:
        return False
    if (array := (term.array if vector.array is None else vector.array)) is not None:
        return length == array.size and np.array_equal(array.ravel(), np.arange(array.size) + 1)
    if vector.op == "Cast":
        vector = vector[0]
    if vector.op != "Range" or vector["start"].fill != 1 or vector["delta"].fill != 1:
        return False
    limit = vector["limit"][0] if vector["limit"].op == "Cast" else vector["limit"]
    return length + 1 in (limit.fill, *(limit.elements or ()))


def _sparsemax(x: Variable, ranked: Variable, support: Variable) -> Pattern:
    descending = ranked.of(op.TopK(x, ANY).where(_sorts_whole_rows))
    running_sum = op.CumSum(descending, ANY, exclusive=0, reverse=0).where(
        lambda term, _: term.axis(term["axis"].ints[0]) == term.rank - 1
    )
    is_kept = support.of(descending - (running_sum - 1) / ANY.where(_counts_from_one) > 0)
    kept_sum = reduction("ReduceSum", select(is_kept, descending, 0), axis=-1, keepdims=1)
    shifted = x - (kept_sum - 1) / reduction("ReduceSum", op.Cast(is_kept), axis=-1, keepdims=1)
    return op.Max(shifted, 0) | op.Relu(shifted)


@fuses("Sparsemax", _sparsemax)
def sparsemax(editor: Editor, x: Term) -> Term:
    return editor.ours("Sparsemax", x)
