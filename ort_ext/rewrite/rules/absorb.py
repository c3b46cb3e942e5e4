"""The segment operators take over the Gather and the Mul before them, and a Mul or Add after."""

from __future__ import annotations

from onnx_ir import DataType

from ort_ext.rewrite.analysis.sizes import product
from ort_ext.rewrite.analysis.terms import ABSENT, Term
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.patterns import op
from ort_ext.rewrite.rule import rule
from ort_ext.rewrite.rules.reduction import REDUCTION, Reduction
from ort_ext.rewrite.rules.views import gathered_rows, with_rank


def _is_prefix(weights: Term, messages: Term) -> bool:
    """Whether, after the first axis, `weights` has the messages' sizes and then only ones."""
    sizes = list(weights.dims[1:])
    while sizes and sizes[-1] == 1:
        sizes.pop()
    return tuple(sizes) == messages.dims[1 : 1 + len(sizes)]


def weighted_rows(editor: Editor, messages: Term) -> tuple[Term, Term] | None:
    """The rows and the weights, in a shape that our operators take, whose product is `messages`."""
    if messages.op != "Mul" or not messages.shape:
        return None
    length = messages.dims[0]
    factors = sorted(messages.inputs, key=lambda factor: gathered_rows(editor, factor) is None)
    for rows, weights in (factors, factors[::-1]):
        if rows.rank != messages.rank or rows.dims[1:] != messages.dims[1:]:
            continue
        weights = with_rank(editor, weights, messages.rank)
        if not _is_prefix(weights, messages):
            continue
        if rows.dims[0] != length:
            # One gathered row may be broadcast to all messages: stretch its index instead.
            if (gathered := gathered_rows(editor, rows)) is None:
                continue
            rows = editor.op("Gather", gathered[0], editor.expand(gathered[1], [length]))
        if weights.dims[0] == 1 and any(size != 1 for size in weights.dims) and length != 1:
            continue  # One weight a column: stretching it would store as much as the messages.
        return rows, editor.expand(weights, [length, *weights.dims[1:]])
    return None


@rule("Mul by per-message weights", REDUCTION)
def absorb_weights(editor: Editor, term: Term) -> Term | None:
    reduction = Reduction.of(term)
    if not (reduction and reduction.is_plain) or len(reduction.ids.shape or ()) != 1:
        return None
    # A product that is needed anyway is quicker to read than its two factors.
    if reduction.data.op != "Mul" or not all(map(Reduction.of, editor.readers(reduction.data))):
        return None
    found = weighted_rows(editor, reduction.data)
    return found and reduction.emit(editor, data=found[0], weights=found[1])


@rule("Gather of the messages", REDUCTION)
def absorb_gather(editor: Editor, term: Term) -> Term | None:
    reduction = Reduction.of(term)
    if not reduction or reduction.indices or len(reduction.ids.shape or ()) != 1:
        return None
    found = gathered_rows(editor, reduction.data)
    return found and reduction.emit(editor, data=found[0], indices=found[1])


@rule("Weights that are all 1", REDUCTION | op.EmbeddingBag(...))
def drop_unit_weights(editor: Editor, term: Term) -> Term | None:
    weights = term["weights"]
    if weights.is_weight or weights.fill != 1:
        return None
    return editor.ours(term.op, *term.inputs[:-1], **term.attributes)


_SUM = op.SegmentReduce(..., reduction="sum")


@rule("Scaling of a weighted segment sum", lambda total, factor: total.of(_SUM) * factor)
def absorb_factor(editor: Editor, term: Term, total: Term, factor: Term) -> Term | None:
    """Scaling one weight a message saves a pass over the result, and layers share the product."""
    reduction, weights = Reduction.of(total), total["weights"]
    is_scalar = factor.shape == () and weights.shape and product(weights.dims[1:]) == 1
    # No weight may overflow or vanish by it, as a small one would in a 16-bit type.
    is_mild = (
        term.dtype in (DataType.FLOAT, DataType.DOUBLE) and 1 / 16 <= abs(factor.fill or 0) <= 1
    )
    if reduction and is_scalar and is_mild and editor.is_private([total], term):
        return reduction.emit(editor, weights=editor.op("Mul", weights, factor))
    return None


@rule("Add to a segment sum", lambda total, addend: total.of(_SUM) + addend)
def absorb_addend(editor: Editor, term: Term, total: Term, addend: Term) -> Term | None:
    """Summing into the addend saves a pass over the result. The kernel still adds it last."""
    reduction = Reduction.of(total)
    fits = addend is not total and addend.shape is not None and addend.shape == total.shape
    if reduction and reduction.count and fits and editor.is_private([total], term):
        return reduction.emit(editor, base=addend, count=ABSENT)
    return None
