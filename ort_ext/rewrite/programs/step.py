"""How a program computes one node, and what the translations of nodes share."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from ort_ext.rewrite.analysis.sizes import Size, product
from ort_ext.rewrite.analysis.terms import Term, UnprovedError
from ort_ext.rewrite.programs.columns import Columns
from ort_ext.rewrite.programs.rows import leading_axes, row_count, row_shape, row_width
from ort_ext.rewrite.programs.writer import Group, ProgramWriter
from ort_ext.rewrite.targets import Target

Write = Callable[[ProgramWriter], Columns]

# Of a function such as Exp, in passes over a tile.
FUNCTION_COST = 8


@dataclasses.dataclass(frozen=True)
class RowStep:
    """How a program computes a term.

    Attributes:
        rows: How many rows it works on.
        operands: The inputs that it reads a row at a time. It needs any others whole.
        write: Adds its steps to a program, and gives the result.
        absorbs: The inputs that it does not read at all, since it does their work too.
        group: Set for a reduction.
        cost: For each column of its result, in passes over a tile. It is 0 for one that only
            moves columns.
    """

    rows: Size
    operands: Sequence[Term]
    write: Write
    group: Group | None = None
    absorbs: Sequence[Term] = ()
    cost: float = 1


Translate = Callable[[Term, Target], RowStep | None]
TRANSLATIONS: dict[str, Translate] = {}


def translates(*operators: str) -> Callable[[Translate], Translate]:
    """A translation gives None for a node that is not row-wise, and raises UnprovedError to say why
    a program cannot take one that is."""

    def register(translate: Translate) -> Translate:
        TRANSLATIONS.update(dict.fromkeys(operators, translate))
        return translate

    return register


def _aligned(operand: Term, term: Term) -> tuple[tuple[Size, ...], tuple[Size, ...]]:
    """The sizes of `operand` along the leading axes of `term`, and along those of its rows."""
    dims = (*[1] * term.rank, *operand.dims)[operand.rank :]
    return dims[: leading_axes(term)], dims[leading_axes(term) :]


def is_per_row(operand: Term, term: Term) -> bool:
    if product(_aligned(operand, term)[0]) != 1:
        return True
    return row_count(term) == 1 and operand.rank == term.rank and not operand.static


def can_spread(operand: Term, term: Term) -> bool:
    leading, own = _aligned(operand, term)
    if not all(isinstance(size, int) for size in own):
        return False
    # Along one leading axis a program broadcasts as ONNX does, but not along several.
    fits = len(leading) == 1 or leading == term.dims[: len(leading)]
    return not is_per_row(operand, term) or (fits and row_width(operand) == product(own))


def spread(writer: ProgramWriter, operand: Term, term: Term) -> Columns:
    """`operand`, broadcast within the row to the shape of `term`."""
    columns = writer.columns(operand) if is_per_row(operand, term) else writer.constant(operand)
    own = cast(tuple[int, ...], _aligned(operand, term)[1])
    return np.broadcast_to(columns.reshape(own), row_shape(term))


def reading(term: Term, operands: Sequence[Term], write: Write, cost: float) -> RowStep | None:
    """Rows of one number are not read, if another operand shows how many there are."""
    filled = [x for x in operands if x.computed_fill is not None]
    others = [x for x in operands if x not in filled]
    if not any(row_count(x) == row_count(term) for x in others):
        filled, others = [], list(operands)

    def write_with_numbers(writer: ProgramWriter) -> Columns:
        for operand in filled:
            writer.take_for_a_number(operand)
        return write(writer)

    return (
        RowStep(row_count(term), others, write_with_numbers, None, filled, cost) if others else None
    )


def broadcasting(
    term: Term, operands: Sequence[Term], write: Callable[..., Columns], cost: float = 1
) -> RowStep | None:
    """`write` takes the writer, and then each operand broadcast to `term`."""
    if not all(can_spread(operand, term) for operand in operands):
        raise UnprovedError("it may broadcast along a leading axis")
    per_row = [operand for operand in operands if is_per_row(operand, term)]
    return reading(term, per_row, lambda w: write(w, *(spread(w, x, term) for x in operands)), cost)


def on_rows(term: Term, operands: Sequence[Term], write: Write, cost: float = 1) -> RowStep | None:
    """A step on operands that have the same rows as `term`."""
    leading = term.dims[: leading_axes(term)]
    fits = all(row_width(x) and x.dims[: leading_axes(x)] == leading for x in operands)
    return reading(term, operands, write, cost) if fits else None
