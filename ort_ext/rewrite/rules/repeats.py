"""What an overwriting scatter does where its index repeats."""

from __future__ import annotations

import enum

import numpy as np

from ort_ext.rewrite.analysis.arithmetic import ELEMENTWISE
from ort_ext.rewrite.analysis.layout import permutation
from ort_ext.rewrite.analysis.terms import Term, UnprovedError
from ort_ext.rewrite.rules.scatters import axis_of

_RESHAPES = frozenset(["Cast", "Expand", "Flatten", "Reshape", "Squeeze", "Tile", "Unsqueeze"])


class Repeats(enum.Enum):
    # The index never repeats, so overwriting and summing agree.
    NONE = enum.auto()
    # The updates at a repeated index are equal, so overwriting has a meaning.
    AGREE = enum.auto()
    # Which update wins is defined neither in ONNX nor in the frameworks.
    DIFFER = enum.auto()


def repeats_of(scatter: Term) -> Repeats:
    try:
        if _never_repeats(scatter):
            return Repeats.NONE
    except UnprovedError:
        pass
    return Repeats.AGREE if _updates_agree(scatter) else Repeats.DIFFER


def _unwrapped(term: Term) -> Term:
    while term.op in _RESHAPES:
        term = term[0]
    return term


def _never_repeats(scatter: Term) -> bool:
    index = scatter["indices"]
    source = _unwrapped(index)
    if scatter.op == "ScatterND":
        lengths = [size for size in index.dims[:-1] if size != 1]
        is_from_mask = source.op == "Transpose" and source[0].op == "NonZero"
        if not lengths or (is_from_mask and source.dims == index.dims):
            return True
    else:
        axis = axis_of(scatter)
        lengths = [index.dims[axis]]
        if lengths == [1] or (index.op == "TopK" and index.axis(index.get("axis")) == axis):
            return True
    # Otherwise it must be a vector of distinct numbers, laid along the axis of the updates.
    if not _is_laid_along(index, source, 0 if scatter.op == "ScatterND" else axis_of(scatter)):
        return False
    if (array := source.array) is not None:
        is_one_sign = array.min(initial=0) >= 0 or array.max(initial=-1) < 0
        return bool(is_one_sign and len(np.unique(array)) == array.size)
    is_counting = source.op == "Range" and source["start"].fill == 0 and source["delta"].fill == 1
    return is_counting or source.op == "TopK"


def _is_laid_along(index: Term, vector: Term, axis: int) -> bool:
    spread = index["input"] if index.op == "Expand" else index
    is_column = spread.rank == index.rank and (spread.reshaped_from or spread) is vector
    return (
        vector.rank == 1 and is_column and spread.dims[axis] == index.dims[axis] == vector.dims[0]
    )


def _updates_agree(scatter: Term) -> bool:
    """Whether the updates are made only of constants, and of what the index itself looks up.

    It walks back from the updates, and follows the axis that counts them for as long as it can.
    """
    keys = _keys(scatter["indices"])
    axis = None
    if (shape := scatter["updates"].shape) is not None and scatter["indices"].shape is not None:
        axis = axis_of(scatter) if scatter.op == "ScatterElements" else 0
        is_one_axis = scatter.op == "ScatterElements" or scatter["indices"].rank == 2
        axis = axis if is_one_axis and shape else None
    pending, seen = [(scatter["updates"], axis)], set()
    while pending:
        if (place := pending.pop()) in seen:
            continue
        seen.add(place)
        term, axis = place
        is_single = term.shape is not None and all(
            size == 1 for at, size in enumerate(term.shape) if axis in (None, at)
        )
        if is_single or term.fill is not None or term.op == "ConstantOfShape":
            continue
        if _unwrapped(term) in keys or (
            term.op.startswith("Gather") and _unwrapped(term[1]) in keys
        ):
            continue
        if (sources := _sources(term, axis)) is None:
            return False
        pending += sources
    return True


def _keys(index: Term) -> set[Term]:
    """The index, or the coordinates that were joined to make it."""
    source = _unwrapped(index)
    rank = len(source.shape or ())
    is_joined = source.op == "Concat" and rank > 1 and source.get("axis") in (-1, rank - 1)
    return {source, *map(_unwrapped, source.inputs if is_joined else ())}


def _sources(term: Term, axis: int | None) -> list[tuple[Term, int | None]] | None:
    """The values that `term` is made of along `axis`; None if its position there may matter."""
    first = term[0]
    if term.op in ELEMENTWISE or term.op in ("Cast", "CastLike", "Expand"):
        operands = term.inputs if term.op in ELEMENTWISE else [first]
        found: list[tuple[Term, int | None]] = []
        for operand in filter(None, operands):
            if axis is None or operand.shape is None or term.shape is None:
                found.append((operand, None))
            elif (own := axis - term.rank + operand.rank) >= 0:
                found.append((operand, own))
        return found
    if axis is None or term.shape is None or first.shape is None:
        is_rearranged = term.op in _RESHAPES or term.op in ("Slice", "Transpose")
        return [(first, None)] if is_rearranged else None
    if term.op == "Transpose":
        return [(first, permutation(term)[axis])]
    if term.op == "Concat":
        return None if term.axis(term.get("axis")) == axis else [(x, axis) for x in term.inputs]
    if term.op in ("Gemm", "MatMul") and axis < term.rank - 1 and len(term[1].shape or ()) == 2:
        return None if term.op == "Gemm" and term.get("transA") else [(first, axis)]
    if term.op in _RESHAPES or term.op == "Slice":
        # A slice along the axis is how the exporter trims the updates to the index.
        keeps_axis = term.op == "Slice" or first.dims[: axis + 1] == term.dims[: axis + 1]
        return [(first, axis if keeps_axis else None)]
    is_by_row = term.op.startswith("Reduce") or term.op.endswith(
        ("Normalization", "Softmax", "Split")
    )
    return (
        [(first, axis)] if is_by_row and first.dims[: axis + 1] == term.dims[: axis + 1] else None
    )
