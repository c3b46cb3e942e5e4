"""The reductions by segment, which end a program."""

from __future__ import annotations

import numpy as np

from ort_ext.rewrite.analysis.sizes import stretches_to
from ort_ext.rewrite.analysis.terms import Term
from ort_ext.rewrite.programs.columns import Columns, storage_order
from ort_ext.rewrite.programs.rows import leading_axes, row_width, unviewed
from ort_ext.rewrite.programs.step import RowStep, translates
from ort_ext.rewrite.programs.writer import Group, ProgramWriter
from ort_ext.rewrite.rules.reduction import Reduction
from ort_ext.rewrite.targets import Target
from ort_ext.schema import STEPS


def _scores_of(weights: Term, reduction: Reduction) -> Term | None:
    """The scores, if `weights` is their softmax over the reduction's own segments."""
    softmax = unviewed(weights)
    if softmax.op != "SegmentSoftmax" or not softmax["num_segments"]:
        return None
    own = reduction.changed(
        ids=softmax["segment_ids"],
        count=softmax["num_segments"],
        negative_ids=softmax.get("negative_ids"),
    )
    is_plain_sum = reduction.kind == "sum" and not reduction.base
    return softmax["scores"] if is_plain_sum and own.groups_like(reduction) else None


def _step_for(r: Reduction) -> str | None:
    name = f"{'scatter' if r.base else 'segment'}_{r.kind}"
    is_usual = r.include_self and r.empty == "zero" and r.negative_ids != "drop"
    return name if name in STEPS and is_usual and (r.count or r.base) and r.ids.rank == 1 else None


@translates("ScatterReduce", "SegmentReduce")
def _reduce(term: Term, _: Target) -> RowStep | None:
    if not (found := Reduction.of(term)) or not (step := _step_for(found)):
        return None
    values = [x for x in (term, found.data, found.weights) if x]
    if not all(row_width(x) and leading_axes(x) == 1 for x in values):
        return None
    can_swap = found.weights.shape == found.data.shape and not found.indices
    is_swapped = can_swap and _scores_of(found.data, found)
    r = found.changed(data=found.weights, weights=found.data) if is_swapped else found
    scores = _scores_of(r.weights, r)
    group = Group(r.ids, r.count or r.base.dims[0], r.negative_ids)

    def write(w: ProgramWriter) -> Columns:
        messages = (w.lookup(r.data, r.indices) if r.indices else w.columns(r.data)).ravel()
        if scores:
            operands = [w.blocks.joined(x) for x in (w.columns(scores), messages)]
            return w.output(
                term, np.arange(messages.size), "segment_softmax_sum", *operands, w.group(group)
            )
        if r.weights:
            weights = w.columns(r.weights).ravel()
            weights = weights.repeat(messages.size // weights.size)
            messages = w.mapped(lambda _, *names: w.step("Mul", *names), messages, weights)
        base, order = w.table(r.base) if r.base else (None, storage_order(messages))
        operands = [w.blocks.joined(messages[order]), w.group(group), *filter(None, [base])]
        return w.output(term, order, step, *operands)

    operands = [x for x in (None if r.indices else r.data, scores or r.weights) if x]
    # The operator demands as many messages as ids, so either length stands for both.
    rows = r.ids.dims[0]
    if operands and (not r.indices or stretches_to(rows, operands[0].dims[0])):
        rows = operands[0].dims[0]
    return RowStep(rows, operands, write, group, [r.weights] if scores else [])
