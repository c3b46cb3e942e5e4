"""How a program sees a value: as rows of a fixed width, which all its leading axes count."""

from __future__ import annotations

from typing import cast

from onnx_ir import DataType

from ort_ext.rewrite.analysis.sizes import Size, is_below, product
from ort_ext.rewrite.analysis.terms import Term

# A value of fixed size is cut into rows of at most the first. A tile of more than the second would
# leave the cache.
_USUAL_WIDTH, WIDEST_ROW = 4096, 1 << 16
# Each is a lookup of its own.
_MOST_IDS_IN_A_ROW = 256


def leading_axes(term: Term) -> int:
    """All up to the last of dynamic size. The last axis of several always lies within the row."""
    dims = term.dims
    dynamic = [axis + 1 for axis, size in enumerate(dims) if not isinstance(size, int)]
    count = max(dynamic, default=1)
    while not dynamic and count < len(dims) - 1:
        if product(dims[:count]) != 1 and product(dims[count:]) <= _USUAL_WIDTH:  # type: ignore[operator]
            break
        count += 1
    return max(min(count, len(dims) - 1), 1)


def row_count(term: Term) -> Size:
    return product(term.dims[: leading_axes(term)])


def row_dims(term: Term) -> tuple[Size, ...]:
    return term.dims[leading_axes(term) :]


def row_shape(term: Term) -> tuple[int, ...]:
    """For a term that has a `row_width`."""
    return cast(tuple[int, ...], row_dims(term))


def float_type(term: Term) -> DataType | None:
    """The type of a program that could compute `term`. It holds a mask as 1 and 0."""
    dtype = term[0].dtype if term.dtype == DataType.BOOL else term.dtype
    return dtype if dtype in (DataType.FLOAT, DataType.DOUBLE) else None


def row_width(term: Term) -> int | None:
    """The number of elements in a row, if that is fixed, and neither 0 nor too large."""
    width = product(row_dims(term)) if term.shape else None
    return width if isinstance(width, int) and 0 < width <= WIDEST_ROW else None


def unviewed(term: Term) -> Term:
    """The value whose rows `term` only gives another shape."""
    found, width = term, term.reshaped_from and row_width(term)
    while width and term.reshaped_from:
        term = term[0]
        found = term if row_width(term) == width else found
    return found


def as_lookup(term: Term) -> tuple[Term, Term] | None:
    """The table and the ids, if `term` is rows of a table. A program repeats that for free."""
    table, ids = term[0], term[1]
    if (
        term.op not in ("Gather", "GatherElements")
        or term.static
        or not term.dtype.is_floating_point()
        or not float_type(term)
    ):
        return None
    if not ids.shape or not row_width(table) or not row_width(term):
        return None
    if table.axis(term.get("axis")) + 1 != leading_axes(table):
        return None
    if ids.rank == 1:
        is_by_rows = row_width(table) == row_width(term) and leading_axes(table) == leading_axes(
            term
        )
    else:
        in_a_row = product(ids.dims[leading_axes(term) :])
        is_plain = (
            term.op == "Gather" and leading_axes(table) == 1 and leading_axes(term) <= ids.rank
        )
        is_by_rows = is_plain and is_below(in_a_row, _MOST_IDS_IN_A_ROW + 1)
    return (table, ids) if is_by_rows else None


def id_columns(ids: Term, leading: int) -> tuple[Term, int, list[int]] | None:
    """The tensor that holds each row's ids, its width and their places, unless `ids` is a plain
    vector. `leading` of its axes count rows."""
    source = ids.reshaped_from or ids
    whole, count = source[0], cast(int, product(ids.dims[leading:]))
    is_cut = source.op in ("Gather", "Slice") and len(whole.shape or ()) == 2 and leading == 1
    if is_cut and isinstance(width := whole.dims[1], int) and whole.dims[:1] == ids.dims[:1]:
        places = columns_taken(source, range(width))
        if places is not None and len(places) == count:
            return whole, width, places
    return None if ids.rank == 1 else (ids, count, list(range(count)))


def columns_taken(term: Term, columns: range) -> list[int] | None:
    """Those that a Gather or a Slice of a matrix takes, if they are constant."""
    if not all(x.static and x.elements for x in term.inputs[1:] if x):
        return None
    if term.op == "Gather":
        fits = term.get("axis") in (1, -1) and all(
            -len(columns) <= x < len(columns) for x in term[1].ints
        )
        return [columns[at] for at in term[1].ints] if fits else None
    if term["steps"] and set(term["steps"].ints) != {1}:
        return None
    axes = term["axes"].ints if term["axes"] else range(2)
    cuts = zip(axes, term["starts"].ints, term["ends"].ints, strict=False)
    return next((list(columns[start:end]) for axis, start, end in cuts if axis % 2), None)
