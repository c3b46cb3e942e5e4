"""The marks that exporters leave where they are known to be wrong."""

from __future__ import annotations

import contextlib
import math

from ort_ext.rewrite.analysis.terms import MALFORMED, Term, UnprovedError
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.patterns import ANY, ANY_NUMBER, op, variable
from ort_ext.rewrite.rules.bags import match_legacy_loop
from ort_ext.rewrite.rules.scatters import WEAKEST

_TORCH = "Export again with ort_ext.torch.export."
_TF = "Convert again with ort_ext.tf.convert."


def _overwrites(term: Term) -> bool:
    return term.op in ("ScatterElements", "ScatterND") and term.get("reduction", "none") == "none"


def _mean_that_overwrites(editor: Editor, term: Term) -> bool:
    if not _overwrites(term) or term[2].fill is not None:
        return False
    after_reset = _overwrites(term[0]) and term[0][1] is term[1] and term[0][2].fill == 0
    return after_reset or (term.value.name or "").startswith("scatter_reduce")


def _sum_that_overwrites(editor: Editor, term: Term) -> bool:
    def is_mark(scatter: Term, base: Term) -> bool:
        return _overwrites(scatter) and scatter[0].fill == 0 and scatter[0].shape == base.shape

    return is_mark(term[0], term[1]) or is_mark(term[1], term[0])


def _extreme_that_counts_the_base(editor: Editor, term: Term) -> bool:
    bound = WEAKEST.get(term.get("reduction"))
    return bound is not None and bound.match(editor, term[2]) is not None


def _softmax_shifted_by_zero(editor: Editor, term: Term) -> bool:
    scores, peaks = variable(), variable()
    match = op.Exp(scores - op.Gather(peaks, ANY)).match(editor, term)
    if match is None or (peak := match[peaks]).op != "ScatterReduce":
        return False
    counts_zero = peak[0].fill == 0 and peak.get("include_self", 1)
    return bool(counts_zero) and peak.get("reduction") == "max" and peak[2] is match[scores]


def _traced_number_of_rows(editor: Editor, term: Term) -> bool:
    base, index = term[0], term[1]
    # Only the legacy exporter spells out the zero of the base.
    is_legacy = editor.model.producer_name == "pytorch" and base.get("value") is not None
    if not is_legacy or base.op != "ConstantOfShape" or _overwrites(term):
        return False
    axis = base.axis(term.get("axis", 0))
    given = [editor.terms[value].dims[:1] for value in editor.model.graph.inputs]
    is_frozen = isinstance(base.dims[axis], int) and (base.dims[axis],) not in given
    return is_frozen and not isinstance(index.dims[axis], int)


def _maximum_of_empty_bag(editor: Editor, term: Term) -> bool:
    found = match_legacy_loop(editor, term)
    return found is not None and found[1] == "max"


# tf2onnx pads each segment with row -1, after sorting the ids with TopK.
_positions = op.ScatterND(-1, ANY, op.TopK(ANY, ANY))


def _padded_segments(editor: Editor, term: Term) -> bool:
    return _positions.match(editor, term) is not None


_nan = ANY_NUMBER.where(lambda term, _: math.isnan(term.fill or 0))


def _nan_times_mask(editor: Editor, term: Term) -> bool:
    return (op.Cast(ANY) * _nan).match(editor, term) is not None


_MARKS = [
    (
        "ScatterElements",
        _mean_that_overwrites,
        "This looks like scatter_reduce(mean), but it keeps the last value of each segment "
        f"instead of their mean. {_TORCH}",
    ),
    (
        "Add",
        _sum_that_overwrites,
        "This looks like index_add or an accumulating index_put, but of repeated indices it adds "
        f"only the last. {_TORCH}",
    ),
    (
        "ScatterElements",
        _extreme_that_counts_the_base,
        "This looks like a max or min with include_self=False, but it counts the base: the max "
        f"of negative values comes out as 0. {_TORCH}",
    ),
    (
        "Exp",
        _softmax_shifted_by_zero,
        "This looks like a segment softmax, but its shift is never below 0, so a segment of very "
        f"negative scores gives zeros. {_TORCH}",
    ),
    (
        "ScatterElements",
        _traced_number_of_rows,
        "This scatter always gives the same number of rows. If it pools a batch of graphs, the "
        f"example's number of graphs was frozen into the model. {_TORCH}",
    ),
    (
        "Loop",
        _maximum_of_empty_bag,
        f"This EmbeddingBag gives -inf for an empty bag, where torch gives 0. {_TORCH}",
    ),
    (
        "ScatterND",
        _padded_segments,
        "This is a segment operation from tf2onnx. It pads every segment to the longest, wraps "
        f"negative ids instead of dropping them, and gives an empty segment NaN for a mean and "
        f"an infinity for a max or min. {_TF}",
    ),
    (
        "Mul",
        _nan_times_mask,
        "This looks like tf.where with a NaN branch, as in TensorFlow Addons' sparsemax, but it "
        f"multiplies by the mask, so every element is NaN. {_TF}",
    ),
]


def find_fault(editor: Editor, term: Term) -> str | None:
    """What to tell the user, if `term` bears a mark."""
    for op_type, is_marked, message in _MARKS:
        if term.op == op_type:
            with contextlib.suppress(UnprovedError, *MALFORMED):
                if is_marked(editor, term):
                    return message
    return None
