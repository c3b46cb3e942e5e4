"""The nodes that only move the elements of a row. They write no line of a program."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from onnx_ir import DataType

from ort_ext.rewrite.analysis.layout import permutation
from ort_ext.rewrite.analysis.terms import FLOATS, Term
from ort_ext.rewrite.programs.columns import Columns
from ort_ext.rewrite.programs.rows import leading_axes, row_count
from ort_ext.rewrite.programs.step import RowStep, broadcasting, on_rows, translates
from ort_ext.rewrite.programs.writer import ProgramWriter
from ort_ext.rewrite.targets import Target
from ort_ext.schema import STEPS


def _moved(term: Term, move: Callable[[Columns], Columns]) -> RowStep | None:
    """`move` rearranges a row of the first input."""
    if term.reshaped_from:
        return None
    return on_rows(term, [term[0]], lambda writer: move(writer.columns(term[0])), cost=0)


def _along(term: Term, axis: int, places: slice | np.typing.NDArray[np.int64]) -> RowStep | None:
    own = term[0].axis(axis) - leading_axes(term[0])
    return _moved(term, lambda row: row[(*[slice(None)] * own, places)]) if own >= 0 else None


@translates("Transpose")
def _transpose(term: Term, _: Target) -> RowStep | None:
    order, leading = permutation(term), leading_axes(term[0])
    if order[:leading] != list(range(leading)):
        return None
    return _moved(term, lambda row: row.transpose([axis - leading for axis in order[leading:]]))


@translates("Slice")
def _slice(term: Term, _: Target) -> RowStep | None:
    given = [term[name] for name in ("starts", "ends", "axes", "steps")]
    if not all(x.static and x.elements for x in given if x) or (
        given[3] and min(given[3].ints) < 1
    ):
        return None
    starts, ends = given[0].ints, given[1].ints
    axes = given[2].ints if given[2] else range(len(starts))
    steps = given[3].ints if given[3] else [1] * len(starts)
    places = {
        term[0].axis(axis): slice(*each)
        for axis, *each in zip(axes, starts, ends, steps, strict=True)
    }
    leading = leading_axes(term[0])
    within = tuple(places.get(axis, slice(None)) for axis in range(leading, term.rank))
    return _moved(term, lambda row: row[within])


@translates("Split")
def _split(term: Term, _: Target) -> RowStep | None:
    axis, index, node = term.axis(term.get("axis")), term.value.index() or 0, term.value.producer()
    whole, size, sizes = term["input"].dims[axis], term.dims[axis], term["split"]
    if not (node and isinstance(whole, int) and isinstance(size, int)) or (
        sizes and not sizes.static
    ):
        return None
    start = sum(sizes.ints[:index]) if sizes else index * -(-whole // len(node.outputs))
    return _along(term, axis, slice(start, start + size))


@translates("Gather")
def _gather(term: Term, _: Target) -> RowStep | None:
    size, places = term["data"].dims[term["data"].axis(term.get("axis"))], term["indices"].array
    if (
        places is None
        or not isinstance(size, int)
        or not np.all((-size <= places) & (places < size))
    ):
        return None
    return _along(term, term.get("axis"), places)


@translates("Concat")
def _concat(term: Term, _: Target) -> RowStep | None:
    if (axis := term.axis(term.get("axis")) - leading_axes(term)) < 0:
        return None
    return on_rows(
        term, term.inputs, lambda w: np.concatenate([*map(w.columns, term.inputs)], axis), 0
    )


@translates("Pad")
def _pad(term: Term, _: Target) -> RowStep | None:
    pads, filling, leading = term["pads"], term["constant_value"], leading_axes(term)
    if term.get("mode") != "constant" or term[3] or not (pads.static and pads.elements):
        return None
    widths = list(zip(pads.ints[: term.rank], pads.ints[term.rank :], strict=True))
    if min(pads.ints) < 0 or any(map(any, widths[:leading])) or (filling and filling.fill is None):
        return None

    def write(writer: ProgramWriter) -> Columns:
        (number,) = writer.number((filling.fill or 0) if filling else 0)
        return np.pad(writer.columns(term[0]), widths[leading:], constant_values=number)

    return on_rows(term, [term[0]], write, cost=0)


@translates("Expand")
def _expand(term: Term, _: Target) -> RowStep | None:
    source = term["input"]
    if term.reshaped_from or source.rank != term.rank or row_count(source) != row_count(term):
        return None
    return broadcasting(term, [source], lambda _, columns: columns, cost=0)


@translates("Cast")
def _cast(term: Term, _: Target) -> RowStep | None:
    """A mask that a program has made is 1 and 0 already."""
    mask = term[0]
    is_own = mask.dtype == DataType.BOOL and mask.op in STEPS and mask[0].dtype in FLOATS
    return broadcasting(term, [mask], lambda _, columns: columns, cost=0) if is_own else None
