"""Keras's sparsemax, which sorts each row to find the threshold."""

from __future__ import annotations

import numpy as np

from ort_ext.rewrite.analysis.terms import Term
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.patterns import ANY, Match, op, reduction, select, variable
from ort_ext.rewrite.rules.activations import fuses, x
from ort_ext.rewrite.rules.views import vector_along


def _sorts_whole_rows(top: Term, match: Match) -> bool:
    descending = top.value.index() == 0 and top.get("largest", 1) and top.get("sorted", 1)
    along_rows = top.axis(top.get("axis", -1)) == top.rank - 1
    return bool(descending and along_rows and top[1].sizes == match[x].dims[-1:])


def _counts_from_one(term: Term, match: Match) -> bool:
    """Whether `term` is 1, 2, ... along the last axis, to the end of a row."""
    length = match[x].dims[-1]
    if not 0 < term.rank <= match[x].rank or any(size != 1 for size in term.dims[:-1]):
        return False
    vector = vector_along(match.editor, term, term.rank - 1)
    if vector is None:
        return False
    if (array := (term.array if vector.array is None else vector.array)) is not None:
        return length == array.size and np.array_equal(array.ravel(), np.arange(array.size) + 1)
    if vector.op == "Cast":
        vector = vector[0]
    if vector.op != "Range" or vector[0].fill != 1 or vector[2].fill != 1:
        return False
    limit = vector[1][0] if vector[1].op == "Cast" else vector[1]
    return length + 1 in (limit.fill, *(limit.elements or ()))


ranked = variable(op.TopK(x, ANY).where(_sorts_whole_rows))
running_sum = op.CumSum(ranked, ANY, exclusive=0, reverse=0).where(
    lambda term, _: term.axis(term[1].ints[0]) == term.rank - 1
)
support = variable(ranked - (running_sum - 1) / ANY.where(_counts_from_one) > 0)
support_sum = reduction("ReduceSum", select(support, ranked, 0), axis=-1, keepdims=1)
support_size = reduction("ReduceSum", op.Cast(support), axis=-1, keepdims=1)
shifted = x - (support_sum - 1) / support_size


@fuses("Sparsemax", "Max Relu", op.Max(shifted, 0) | op.Relu(shifted))
def sparsemax(editor: Editor, match: Match) -> Term:
    return editor.ours("Sparsemax", match[x])
