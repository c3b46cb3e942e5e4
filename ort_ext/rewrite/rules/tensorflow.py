"""The subgraphs that tf2onnx writes for segment operations, and TensorFlow's glue around them."""

from __future__ import annotations

import functools
import re

from ort_ext.rewrite.analysis.terms import FLOATS, INTEGERS, Term
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.patterns import ANY, Match, Pattern, Variable, number, op
from ort_ext.rewrite.rule import rule
from ort_ext.rewrite.rules.reduction import Reduction
from ort_ext.rewrite.rules.scatters import is_identity

_KINDS = {"ReduceSum": "sum", "ReduceProd": "prod", "ReduceMin": "min", "ReduceMax": "max"}
_PADDED = (
    "This segment operation from tf2onnx padded every segment to the longest. It wrapped negative "
    "ids instead of dropping them, and gave an empty segment NaN for a mean and an infinity for a "
    "max or min"
)


def _uncast(term: Term) -> Term:
    while term.op == "Cast" and term.dtype in INTEGERS and term[0].dtype in INTEGERS:
        term = term[0]
    return term


def _cast_or_not(operand: Pattern) -> Pattern:
    return op.Cast(operand) | operand


def _output(index: int, operation: Pattern) -> Pattern:
    return operation.where(lambda term, _: term.value.index() == index)


def _in_order(ids: Variable, index: int = 0) -> Pattern:
    return _output(index, op.TopK(ids, ANY, largest=0))


def _padded_segments(data: Variable, ids: Variable, filler: Variable, grid: Variable) -> Pattern:
    """The grid lists each segment's messages, and then -1 for the filler after the last."""
    places = op.Concat(
        op.Unsqueeze(_in_order(ids), ANY), op.Unsqueeze(op.Mod(op.Range(0, ANY, 1), ANY), ANY)
    )
    listed = grid.of(op.ScatterND(-1, places, _in_order(ids, 1), reduction="none"))
    rows = op.Gather(op.Concat(data, number(filler), axis=0), listed, axis=0)
    each: list[Pattern] = [getattr(op, x)(rows, ..., keepdims=0) for x in _KINDS]
    return functools.reduce(Pattern.__or__, each)


def _is_counted_by_tf2onnx(count: Term) -> bool:
    """The operations on sorted ids have no count. Only its name tells this from a model's own."""
    node = count.value.producer()
    is_sum = count.op == "Add" and count[0].op == "ReduceMax"
    return bool(is_sum and node and re.fullmatch(r"Add__\d+", node.name or ""))


@rule(_PADDED, _padded_segments)
def padded_segments(
    editor: Editor, term: Term, data: Term, ids: Term, filler: Term, grid: Term
) -> Term | None:
    kind, sizes = _KINDS[term.op], grid["data"][0]
    if sizes.op != "Concat" or term.reduced_axes() != [1] or term.dtype not in FLOATS | INTEGERS:
        return None
    if not is_identity(filler.fill, kind, term.dtype):
        return None
    count = sizes[0].reshaped_from or sizes[0]
    if _is_counted_by_tf2onnx(count):
        return Reduction(data, ids, kind, "error").emit(editor)
    return Reduction(
        data, ids, kind, "drop", count=count, empty="extreme" if kind in ("min", "max") else "zero"
    ).emit(editor)


def _divided_by_counts(total: Variable, ids: Variable, root: Variable) -> Pattern:
    unique = op.Unique(_in_order(ids))
    counts: Pattern = op.Cast(
        op.ScatterElements(0, _output(0, unique), _output(3, unique), reduction="none")
    )
    scaled = root.of(op.Sqrt(counts)) | counts
    clamped: Pattern = op.Max(scaled, 1) | scaled
    return total.of(op.SegmentReduce(..., reduction="sum")) / (op.Unsqueeze(clamped, ANY) | clamped)


@rule(_PADDED, _divided_by_counts)
def padded_mean(editor: Editor, total: Term, ids: Term, root: Term) -> Term | None:
    reduction = Reduction.of(total)
    if reduction is None or reduction.ids is not ids:
        return None
    return reduction.emit(editor, kind="sqrt_n" if root else "mean")


def _distinct_rows(table: Variable, ids: Variable) -> Pattern:
    rows: Pattern = op.Gather(table, _cast_or_not(_output(0, op.Unique(ids))), axis=0)
    return rows


def _is_inverse(places: Term, ids: Term, match: Match) -> bool:
    unique, values = _uncast(places), next(x for x in match.steps if x.op == "Unique")
    is_same_node = unique.value.producer() is values.value.producer()
    return is_same_node and unique.value.index() == 2 and ids.rank == 1


@rule(
    "Lookup of distinct ids",
    lambda table, ids, places: op.Gather(_distinct_rows(table, ids), places, axis=0),
)
def skip_unique(editor: Editor, match: Match, table: Term, ids: Term, places: Term) -> Term | None:
    """Unique serves TensorFlow's sharded tables, and takes longer than the whole lookup."""
    return editor.op("Gather", table, ids) if _is_inverse(places, ids, match) else None


@rule(
    "Lookup of distinct ids", lambda table, ids: op.SegmentReduce(_distinct_rows(table, ids), ...)
)
def reduce_without_unique(
    editor: Editor, term: Term, match: Match, table: Term, ids: Term
) -> Term | None:
    reduction = Reduction.of(term)
    if reduction is None or not _is_inverse(reduction.indices, ids, match):
        return None
    return reduction.emit(editor, data=table, indices=ids)


def _repeated_by_mask(column: Variable, steps: Variable, counts: Variable) -> Pattern:
    mask = op.Less(
        _cast_or_not(steps.of(op.Range(0, ANY, 1))), _cast_or_not(op.Unsqueeze(counts, ANY))
    )
    places = op.Squeeze(op.Transpose(op.NonZero(op.Reshape(mask, ANY))), ...)
    repeated: Pattern = op.Gather(op.Reshape(op.Tile(column, ANY), ANY), places, axis=0)
    return repeated


@rule("Repeats by a mask", _repeated_by_mask)
def repeat(editor: Editor, term: Term, column: Term, steps: Term, counts: Term) -> Term | None:
    """tf.repeat tiles every element as often as the commonest, and then masks."""
    tiled, longest = term["data"][0], steps["limit"]
    is_longest = op.Max(0, op.ReduceMax(ANY.where(lambda x, _: x is counts), ...))
    if not is_longest.match(editor, longest) or counts.rank != 1 or counts.dtype not in INTEGERS:
        return None
    if column.dims[1:2] != (1,) or tiled["repeats"].sizes != (
        1,
        *longest.sizes,
        *[1] * (column.rank - 2),
    ):
        return None
    indices = editor.ours(
        "RepeatIndices", editor.op("Max", counts, editor.constant(0, counts.dtype))
    )
    source = editor.op("Squeeze", column, editor.constant([1]))
    if op.Range(0, ANY, 1).match(editor, source):
        return editor.cast(indices, term.dtype)
    return editor.op("Gather", source, indices)
