"""Standard scatters that reduce whole rows become ScatterReduce."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx_ir import DataType

from ort_ext.rewrite.analysis.sizes import Size, is_below, product
from ort_ext.rewrite.analysis.terms import ABSENT, FLOATS, INTEGERS, Term, UnprovedError
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.patterns import ANY, Pattern, op, variable
from ort_ext.rewrite.rule import TOO_SMALL, rule
from ort_ext.rewrite.rules.reduction import Reduction
from ort_ext.rewrite.rules.views import (
    in_every_block,
    merge_axes,
    merged_index,
    vector_along,
)

SCATTER_ND = "ScatterND with a reduction"
_KINDS = {"add": "sum", "mul": "prod", "min": "min", "max": "max"}


def _kind(scatter: Term) -> str | None:
    kind = _KINDS.get(scatter.get("reduction"))
    if kind and scatter.dtype not in FLOATS | INTEGERS:
        raise UnprovedError(f"ScatterReduce has no kernel for {scatter.dtype.name.lower()}")
    return kind


def _row_ids(editor: Editor, scatter: Term, axis: int) -> Term:
    """The ids of a ScatterElements that moves whole slices along `axis`."""
    base, index, updates = scatter.inputs
    ids = vector_along(editor, index, axis)
    if ids is None:
        raise UnprovedError("the index may vary along a row")
    # torch lets the updates be larger than the index, and exports that although ONNX does not. So
    # the index decides, and our kernel refuses updates that do not fit, as the stock one does.
    for other, size in enumerate(base.dims):
        if other != axis and index.dims[other] != size:
            raise UnprovedError("the updates may be narrower than the rows that they go into")
    lengths = [term.dims[axis] for term in (index, updates) if term.shape is not None]
    return ids if ids.dims[0] in lengths else editor.expand(ids, lengths[:1])


def _is_too_small(editor: Editor, scatter: Term, axis: int) -> bool:
    """Whether fixed sizes show that the runtime's own is quicker. The limits are measured."""
    base, index, updates = scatter.inputs
    # Ours also saves making the messages, and may merge with another scatter.
    spread = index[0] if index.op == "Expand" else index
    ids = spread.reshaped_from or spread
    is_lone = all(len(editor.readers(term)) == 1 for term in {index, spread, ids})
    if not is_lone or updates.op in ("Gather", "GatherND", "GatherElements", "Mul"):
        return False
    moved = product(index.dims)
    if axis == 0:
        return index.rank == 1 and is_below(moved, 512)
    # Along a later axis, ours first numbers the rows of all blocks, and may copy its result.
    in_block, block = (product(term.dims[axis:]) for term in (index, base))
    return is_below(moved, 2048) or is_below(in_block, 16) or is_below(16 * in_block - block, 0)


@rule("ScatterElements of whole rows", "ScatterElements")
def scatter_elements(editor: Editor, scatter: Term) -> Term | None:
    if (kind := _kind(scatter)) is None:
        return None
    axis = scatter.axis(scatter.get("axis", 0))
    base, _, updates = scatter.inputs
    is_too_small = scatter[1].shape is not None and _is_too_small(editor, scatter, axis)
    ids = _row_ids(editor, scatter, axis)
    if is_too_small:
        raise UnprovedError(TOO_SMALL)
    if axis == 0:
        return Reduction(updates, ids, kind, "wrap", base).emit(editor)
    # Merging the leading axes is free, where moving the axis to the front would copy the base.
    ids = in_every_block(editor, ids, base.dims[: axis + 1])
    rows, messages = (merge_axes(editor, term, axis + 1) for term in (base, updates))
    return editor.reshape(Reduction(messages, ids, kind, "wrap", rows).emit(editor), base.dims)


def _flat_ids(editor: Editor, index: Term, dims: Sequence[Size]) -> Term:
    """Each tuple of coordinates as one number."""
    first, *rest = (
        editor.op("Gather", index, editor.constant(i), axis=-1) for i in range(len(dims))
    )
    # Unless it overflows, a first coordinate that is out of range or negative makes the number so.
    # The bounds fit int32, beyond which Clip compares wrongly in ONNX Runtime 1.24.
    flat = editor.op("Clip", first, editor.constant(-(2**31)), editor.constant(2**31 - 1))
    for coordinate, size in zip(rest, dims[1:], strict=True):
        flat = merged_index(editor, flat, coordinate, size)
    return editor.flatten(flat)


@rule(SCATTER_ND, "ScatterND")
def scatter_nd(editor: Editor, scatter: Term) -> Term | None:
    if (kind := _kind(scatter)) is None:
        return None
    base, index, updates = scatter.inputs
    *leading, depth = index.dims
    if not isinstance(depth, int) or depth == 0:
        raise UnprovedError("the number of indexed axes is known only at run time")
    if len(leading) != 1:
        updates = editor.reshape(updates, [product(leading), *base.dims[depth:]])
    if depth == 1:
        return Reduction(updates, editor.flatten(index), kind, "wrap", base).emit(editor)
    rows = editor.reshape(base, [product(base.dims[:depth]), *base.dims[depth:]])
    ids = _flat_ids(editor, index, base.dims[:depth])
    return editor.reshape(Reduction(updates, ids, kind, "wrap", rows).emit(editor), base.dims)


def is_identity(number: float | None, kind: str, dtype: DataType) -> bool:
    """Whether reducing `number` with any finite value gives that value."""
    if number is None or kind not in _KINDS.values():
        return False
    if kind in ("sum", "prod"):
        return number == (kind == "prod")
    exact = float if dtype in FLOATS else int
    return number <= exact(dtype.min) if kind == "max" else number >= exact(dtype.max)


def _overwritten(editor: Editor, term: Term, outer: Reduction) -> tuple[Term, float | None] | None:
    """The base and the number, if `term` writes a number to just the rows that `outer` reaches."""
    if inner := Reduction.of(term):
        # Taking the minimum with the lowest value overwrites, and so does its mirror image.
        opposite = {"min": "max", "max": "min"}.get(inner.kind, "")
        wins = inner.is_plain and is_identity(inner.data.fill, opposite, term.dtype)
        if wins and inner.base and inner.groups_like(outer):
            return inner.base, inner.data.fill
    elif term.op.startswith("Scatter") and term.get("reduction", "none") == "none":
        if term[2].fill is None or outer.negative_ids == "drop":
            return None
        if term.op == "ScatterND":
            ids = editor.flatten(term[1]) if term[1].dims[1:] == (1,) else None
        else:
            ids = _row_ids(editor, term, 0) if term.axis(term.get("axis", 0)) == 0 else None
        if ids is not None and ids.equals(outer.ids):
            return term[0], term[2].fill
    return None


@rule("Two scatters for include_self=False", "ScatterReduce")
def exclude_self(editor: Editor, term: Term) -> Term | None:
    """Resetting the rows that are about to get messages is the same as not counting them."""
    outer = Reduction.of(term)
    if outer is None or (found := _overwritten(editor, outer.base, outer)) is None:
        return None
    base, number = found
    if not is_identity(number, outer.kind, term.dtype):
        return None
    return outer.emit(editor, base=base, include_self=False)


bounded = variable()


def _everywhere(extreme: Pattern) -> Pattern:
    of_all = extreme.where(lambda t, _: len(t.reduced_axes()) == t[0].rank)
    return op.Expand(of_all | of_all + 0, ANY)


# The legacy exporter's stand-in for the identity of each reduction.
WEAKEST = {"max": _everywhere(op.ReduceMin(bounded)), "min": _everywhere(op.ReduceMax(bounded))}


@rule("Scatter of a bound that cannot win", "ScatterReduce")
def drop_bound(editor: Editor, term: Term) -> Term | None:
    """The least of all messages never beats the messages of a row."""
    outer, inner = Reduction.of(term), Reduction.of(term[0])
    if not (outer and inner and inner.base and inner.kind == outer.kind and outer.kind in WEAKEST):
        return None
    if not (inner.is_plain and outer.is_plain and inner.include_self and inner.groups_like(outer)):
        return None
    match = WEAKEST[outer.kind].match(editor, inner.data)
    return outer.emit(editor, base=inner.base) if match and match[bounded] is outer.data else None


@rule("Constant base of a scatter", "ScatterReduce")
def drop_base(editor: Editor, term: Term) -> Term | None:
    """A base that equals what SegmentReduce gives an empty segment need not exist."""
    scatter = Reduction.of(term)
    if scatter is None or (fill := scatter.base.fill) is None or scatter.base.shape is None:
        return None
    if scatter.include_self and not is_identity(fill, scatter.kind, term.dtype):
        return None
    if fill == (scatter.kind == "prod"):
        empty = "zero"
    elif is_identity(fill, scatter.kind, term.dtype) and math.isfinite(fill):
        empty = "extreme"
    else:
        return None
    count = editor.sizes(scatter.base.dims[:1])
    return scatter.emit(editor, base=ABSENT, count=count, empty=empty)
