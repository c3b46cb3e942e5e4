"""Reductions over the same edges share one SortSegments, where each would sort by itself."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable

from ort_ext.rewrite.analysis.sizes import Size, is_below, product, stretches_to
from ort_ext.rewrite.analysis.terms import ABSENT, Term
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.rule import Rule
from ort_ext.rewrite.rules.reduction import REDUCTION, Reduction
from ort_ext.rewrite.rules.views import gathered_rows, is_sorted_constant, unstretched
from ort_ext.rewrite.targets import Target

# A weight that is a product of more lookups than this is reordered as a whole.
_DEEPEST_PRODUCT = 3


def sorting_rule(terms: Iterable[Term], target: Target) -> Rule | None:
    """A rule for those of `terms` that gain by it, if any do. No single term can tell."""
    saving = functools.partial(_saving, target)
    groups: defaultdict[Hashable, list[Term]] = defaultdict(list)
    for term in terms:
        if (reduction := Reduction.of(term)) and _can_sort(reduction, target) and saving(term):
            edges = reduction.ids, reduction.indices, reduction.weights, reduction.negative_ids
            count = _count(reduction) or reduction.count
            groups[term.value.graph, count, *edges].append(term)
    # The node sorts constant edges only once.
    paying = (
        group
        for group in groups.values()
        if sum(map(saving, group)) >= target.sorting_costs or _has_constant_edges(group[0])
    )
    chosen = {term.value for group in paying for term in group}
    pattern = REDUCTION.where(lambda term, _: term.value in chosen)
    return Rule("Sort of edges that several reductions share", pattern, _sort) if chosen else None


def _has_constant_edges(term: Term) -> bool:
    return all(term[name].static for name in ("segment_ids", "indices", "weights")) and isinstance(
        term.dims[0], int
    )


def _count(reduction: Reduction) -> tuple[Size, ...] | None:
    return reduction.base.dims[:1] if reduction.base else reduction.count.elements


def _has_a_row_each(term: Term, reduction: Reduction) -> bool:
    """If it has only one row after all, reading it in the sorted order fails, as the model did."""
    return term.rank > 0 and term.dims[0] != 1 and stretches_to(term.dims[0], reduction.ids.dims[0])


def _is_one_a_message(weights: Term, reduction: Reduction) -> bool:
    return _has_a_row_each(weights, reduction) and product(weights.dims[1:]) == 1


def _can_sort(reduction: Reduction, target: Target) -> bool:
    ids, weights = reduction.ids, reduction.weights
    if any(x and x.shape is None for x in (ids, weights, reduction.base, reduction.data)):
        return False
    # A Range counts up, and needs no sort.
    if ids.op in ("Range", "SortSegments") or ids.rank != 1:
        return False
    if is_sorted_constant(ids):
        return False
    if is_below(ids.dims[0], target.fewest_sorted_edges):
        return False
    if weights and not _is_one_a_message(weights, reduction):
        return False
    return bool(reduction.indices) or _has_a_row_each(reduction.data, reduction)


def _saving(target: Target, term: Term) -> float:
    width = product(term.dims[1:]) if term.shape else None
    size = width * term.dtype.itemsize if isinstance(width, int) and term.dtype else 0
    return next((saving for least, saving in target.sorting_saves.items() if size >= least), 0)


def _sort(editor: Editor, term: Term) -> Term | None:
    if (reduction := Reduction.of(term)) is None:
        return None
    count = editor.sizes(sizes) if (sizes := _count(reduction)) else reduction.count

    def sort(indices: Term) -> list[Term]:
        return editor.ours_with_outputs(
            "SortSegments", reduction.ids, count, indices, negative_ids=reduction.negative_ids
        )

    ids, indices = sort(reduction.indices)
    weights = reduction.weights and _looked_up_again(
        editor, reduction.weights, reduction, ids, indices
    )
    if weights is None:
        ids, order = sort(ABSENT)
        indices, weights = (
            editor.op("GatherElements", editor.flatten(vector), order) if vector else order
            for vector in (reduction.indices, reduction.weights)
        )
    return reduction.emit(editor, ids=ids, indices=indices, weights=weights, negative_ids="error")


def _looked_up_again(
    editor: Editor, weights: Term, reduction: Reduction, ids: Term, indices: Term, depth: int = 0
) -> Term | None:
    """`weights` for the sorted `ids` and `indices`, if it is a product of lookups as in GCN."""
    if weights.shape == ():
        return weights
    weights = unstretched(weights)
    weights = weights.reshaped_from or weights
    if weights.shape is None or not _is_one_a_message(weights, reduction):
        return None
    if weights.op == "Mul" and depth < _DEEPEST_PRODUCT:
        left, right = (
            _looked_up_again(editor, x, reduction, ids, indices, depth + 1) for x in weights.inputs
        )
        return left and right and editor.op("Mul", left, right)
    table, positions = gathered_rows(editor, weights) or (ABSENT, ABSENT)
    if not table or table.rank != 1:
        return None
    if positions is unstretched(reduction.indices):
        return editor.op("GatherElements", table, indices)
    # A negative id has been wrapped by the number of segments.
    is_by_id = positions is unstretched(reduction.ids) and table.dims == _count(reduction)
    return editor.op("GatherElements", table, ids) if is_by_id else None
