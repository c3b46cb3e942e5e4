"""What an overwriting scatter does where its index repeats."""

from __future__ import annotations

import enum

import numpy as np

from ort_ext.rewrite.analysis.arithmetic import ELEMENTWISE
from ort_ext.rewrite.analysis.layout import permutation
from ort_ext.rewrite.analysis.terms import Term, UnprovedError
from ort_ext.rewrite.rules.scatters import axis_of

_RESHAPES = frozenset(["Cast", "Expand", "Flatten", "Reshape", "Squeeze", "Tile", "Unsqueeze"])

# A value, and its axis that counts the updates if that is known.
Place = tuple[Term, int | None]


class Repeats(enum.Enum):
    # The index never repeats, so overwriting and summing agree.
    NONE = enum.auto()
    # The updates at a repeated index may always be equal, and then overwriting has a meaning.
    AGREE = enum.auto()
    # Which update wins is defined neither in ONNX nor in the frameworks.
    DIFFER = enum.auto()


def repeats_of(scatter: Term) -> Repeats:
    try:
        if _never_repeats(scatter):
            return Repeats.NONE
    except UnprovedError:
        pass
    return Repeats.DIFFER if _updates_vary(scatter) else Repeats.AGREE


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


def _updates_vary(scatter: Term) -> bool:
    """Whether the updates are seen to depend on their position, other than through the index.

    It walks back along the axis that counts them. What it cannot follow is no proof.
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
        if _unwrapped(term) in keys:
            continue
        if not term.op or term.op in ("Constant", "Range"):
            if axis is not None or not term.static:
                return True
        elif (sources := _sources(term, axis)) is None:
            return True
        else:
            pending += sources
    return False


def _keys(index: Term) -> set[Term]:
    """The index, or the coordinates that were joined to make it."""
    source = _unwrapped(index)
    rank = len(source.shape or ())
    is_joined = source.op == "Concat" and rank > 1 and source.get("axis") in (-1, rank - 1)
    return {source, *map(_unwrapped, source.inputs if is_joined else ())}


def _sources(term: Term, axis: int | None) -> list[Place] | None:
    """The values that `term` is made of along `axis`; None if it moves them along that axis."""
    first = term[0]
    if term.op in ELEMENTWISE or term.op in ("Cast", "CastLike", "Expand"):
        operands = term.inputs if term.op in ELEMENTWISE else [first]
        found: list[Place] = []
        for operand in filter(None, operands):
            if axis is None or operand.shape is None or term.shape is None:
                found.append((operand, None))
            elif (own := axis - term.rank + operand.rank) >= 0:
                found.append((operand, own))
        return found
    if term.op.startswith("Gather"):
        return [_source_of_lookup(term, axis)]
    if axis is None or term.shape is None or first.shape is None:
        return [(first, None)] if first and term.op not in ("Shape", "Size") else []
    if term.op == "Transpose":
        return [(first, permutation(term)[axis])]
    if term.op == "Concat":
        return None if term.axis(term.get("axis")) == axis else [(x, axis) for x in term.inputs]
    if term.op == "Slice":
        return _sources_of_slice(term, axis)
    if term.op == "Einsum" and "." not in (equation := term.get("equation").replace(" ", "")):
        formulas, _, result = equation.partition("->")
        letter, named = result[axis : axis + 1], zip(term.inputs, formulas.split(","), strict=False)
        return [(x, letters.index(letter)) for x, letters in named if letter and letter in letters]
    if term.op == "Gemm" and term.get("transA"):
        return [(first, 1)] if axis == 0 else []
    if term.op in ("Tile", "Pad") or first.dims[: axis + 1] == term.dims[: axis + 1]:
        return [(first, axis)]
    if term.op in _RESHAPES:
        is_added = term.dims[axis] not in first.dims
        return [(first, None if is_added else first.dims.index(term.dims[axis]))]
    return [(first, 0)] if axis == 0 and first.rank else []


def _source_of_lookup(term: Term, axis: int | None) -> Place:
    table, index = term.inputs
    if axis is None or table.shape is None or index.shape is None:
        return (table if index.shape == () else index), None
    if term.op != "Gather":
        return index, min(axis, index.rank - 1)
    start = table.axis(term.get("axis"))
    if start <= axis < start + index.rank:
        return index, axis - start
    return table, axis if axis < start else axis - index.rank + 1


def _sources_of_slice(term: Term, axis: int) -> list[Place] | None:
    data, starts, ends = term["data"], term["starts"].elements, term["ends"].elements
    axes = term["axes"].elements if term["axes"] else range(len(starts or ()))
    steps = term["steps"].elements if term["steps"] else [1] * len(starts or ())
    for at, along in enumerate(axes or ()):
        if along not in (axis, axis - data.rank) or not (starts and steps):
            continue
        start, end = starts[at], ends[at] if ends else None
        if isinstance(start, int) and (end == start + 1 or (start == -1 and steps[at] == 1)):
            return []
        # From 0 on is how the exporter trims the updates to the index.
        if (start, steps[at]) != (0, 1):
            return None
    return [(data, axis)]
