"""Reductions over the same edges share one SortSegments, where each would sort by itself."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable

import onnx_ir as ir

from ort_ext.rewrite.analysis.sizes import Size, is_below, product
from ort_ext.rewrite.analysis.terms import ABSENT, Term
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.rule import Rule, Stage
from ort_ext.rewrite.rules.reduction import REDUCTIONS, Reduction
from ort_ext.rewrite.rules.views import gathered_rows

TITLE = "Sort of edges that several reductions share"
# What sorted ids save a reduction with rows of at least so many bytes, in sorts, as measured.
_SAVINGS = {128: 1.0, 64: 0.25}
_WORTHWHILE = 2
_FEWEST_EDGES = 1024


def sorting_rules(terms: Iterable[Term]) -> dict[str, list[Rule]]:
    """A rule for those of `terms` that gain by it, if any do. No single term can tell."""
    groups: defaultdict[Hashable, list[Term]] = defaultdict(list)
    for term in terms:
        if (reduction := Reduction.of(term)) and _can_sort(reduction) and _saving(term):
            edges = reduction.ids, reduction.indices, reduction.weights, reduction.negative_ids
            count = _count(reduction) or reduction.count
            groups[term.value.graph, count, *edges].append(term)
    paying = (group for group in groups.values() if sum(map(_saving, group)) >= _WORTHWHILE)
    chosen = {term.value for group in paying for term in group}
    rule = Rule(TITLE, Stage.STREAMLINE, functools.partial(_sort, chosen))
    return {op_type: [rule] for op_type in REDUCTIONS.split() if chosen}


def _count(reduction: Reduction) -> tuple[Size, ...] | None:
    return reduction.base.dims[:1] if reduction.base else reduction.count.elements


def _is_one_a_message(weights: Term, reduction: Reduction) -> bool:
    return weights.dims[:1] == reduction.ids.dims and product(weights.dims[1:]) == 1


def _can_sort(reduction: Reduction) -> bool:
    ids, weights = reduction.ids, reduction.weights
    if any(x and x.shape is None for x in (ids, weights, reduction.base, reduction.data)):
        return False
    # A Range counts up, and needs no sort.
    if ids.op in ("Range", "SortSegments") or ids.rank != 1 or is_below(ids.dims[0], _FEWEST_EDGES):
        return False
    if weights and not _is_one_a_message(weights, reduction):
        return False
    return bool(reduction.indices) or reduction.data.dims[:1] == ids.dims


def _saving(term: Term) -> float:
    width = product(term.dims[1:]) if term.shape else None
    size = width * term.dtype.itemsize if isinstance(width, int) and term.dtype else 0
    return next((saving for least, saving in _SAVINGS.items() if size >= least), 0)


def _sort(chosen: set[ir.Value], editor: Editor, term: Term) -> Term | None:
    if term.value not in chosen or (reduction := Reduction.of(term)) is None:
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
    editor: Editor, weights: Term, reduction: Reduction, ids: Term, indices: Term
) -> Term | None:
    """`weights` for the sorted `ids` and `indices`, if it is a product of lookups as in GCN."""
    if weights.shape == ():
        return weights
    weights = weights.reshaped_from or weights
    if weights.shape is None or not _is_one_a_message(weights, reduction):
        return None
    if weights.op == "Mul":
        left, right = (_looked_up_again(editor, x, reduction, ids, indices) for x in weights.inputs)
        return left and right and editor.op("Mul", left, right)
    table, positions = gathered_rows(editor, weights) or (ABSENT, ABSENT)
    if not table or table.rank != 1:
        return None
    if positions is reduction.indices:
        return editor.op("GatherElements", table, indices)
    # A negative id has been wrapped by the number of segments.
    is_by_id = positions is reduction.ids and table.dims == _count(reduction)
    return editor.op("GatherElements", table, ids) if is_by_id else None
