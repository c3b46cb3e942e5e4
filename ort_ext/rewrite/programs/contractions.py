"""The nodes that sum within a row: dense layers, Einsum, batched MatMul and reductions."""

from __future__ import annotations

import dataclasses
import math
import string
from collections.abc import Sequence
from typing import cast

import numpy as np

from ort_ext.rewrite.analysis.einsums import subscripts
from ort_ext.rewrite.analysis.sizes import product
from ort_ext.rewrite.analysis.terms import Term, UnprovedError
from ort_ext.rewrite.programs.columns import Columns, axes_as_stored
from ort_ext.rewrite.programs.rows import leading_axes, row_count, row_shape, row_width
from ort_ext.rewrite.programs.step import (
    FUNCTION_COST,
    RowStep,
    can_spread,
    is_per_row,
    on_rows,
    spread,
    translates,
)
from ort_ext.rewrite.programs.writer import ProgramWriter
from ort_ext.rewrite.targets import Target

# An axis of the first length fills vectors well enough to run along. Beyond the second, a longer
# one gains nothing.
_LONG_AXIS, _FULL_AXIS = 16, 64
_MOST_PRODUCTS = 4 << 20


@dataclasses.dataclass(frozen=True)
class _Operand:
    """A row with a letter for each axis, none of which has a size of 1."""

    columns: Columns
    letters: str
    is_constant: bool = False

    @classmethod
    def of(cls, columns: Columns, letters: str, is_constant: bool = False) -> _Operand:
        kept = "".join(x for x, size in zip(letters, columns.shape, strict=True) if size > 1)
        return cls(columns.squeeze(), kept, is_constant)

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.letters, self.columns.shape, strict=True))

    def as_stored(self) -> str:
        return "".join(self.letters[axis] for axis in axes_as_stored(self.columns))

    def along(self, letters: str) -> Columns:
        """With its axes in this order, and a size of 1 for each that it lacks."""
        moved = self.columns.transpose(
            [self.letters.index(x) for x in letters if x in self.letters]
        )
        return moved.reshape([self.sizes.get(x, 1) for x in letters])


def _last(letters: str, letter: str) -> str:
    return letters.replace(letter, "") + letter * (letter in letters)


def _contract(writer: ProgramWriter, a: _Operand, b: _Operand | None, result: str) -> _Operand:
    """Sums the product of the operands over every axis that is not in `result`."""
    operands = [a, b] if b else [a]
    sizes = a.sizes | (b.sizes if b else {})
    result = "".join(x for x in result if x in sizes)
    if len(result) == len(sizes):
        shape = [sizes[x] for x in result]
        spread_out = [np.broadcast_to(x.along(result), shape) for x in operands]
        product = (
            writer.mapped(lambda w, *names: w.step("Mul", *names), *spread_out)
            if b
            else spread_out[0]
        )
        return _Operand(product, result)

    widest = max(operands, key=lambda x: (not x.is_constant, x.columns.size)).as_stored()
    inner = max(
        sizes,
        key=lambda x: (
            min(sizes[x], _LONG_AXIS),
            x in result,
            min(sizes[x], _FULL_AXIS),
            widest.find(x),
        ),
    )
    order = "".join(sorted(result, key=widest.find))
    if inner not in result:
        kept = _contract(writer, a, b, order + inner)
        name = writer.step("sum", writer.blocks.joined(kept.along(order + inner)), sizes[inner])
        return _Operand(writer.made(name, [sizes[x] for x in order]), order)

    order, letters = _last(order, inner), dict(zip(sizes, string.ascii_lowercase, strict=False))
    both = a, b or _Operand(writer.number(1).squeeze(), "")
    orders = [x.letters if x.is_constant else _last(x.as_stored(), inner) for x in both]
    names = [writer.blocks.joined(x.along(own)) for x, own in zip(both, orders, strict=True)]
    texts = ["".join(f"{letters[x]}{sizes[x]}" for x in own) or "1" for own in (*orders, order)]
    return _Operand(
        writer.made(writer.step("einsum", *names, *texts), [sizes[x] for x in order]), order
    )


def _dense(writer: ProgramWriter, x: _Operand, matrix: Term, letters: str) -> _Operand:
    """`letters` name the axes of `matrix`, one of which is summed with that of `x`."""
    is_transposed = letters[1] in x.letters
    summed, made = letters[is_transposed], letters[not is_transposed]
    groups = x.as_stored().replace(summed, "")
    weights = writer.input(matrix, "transposed_matrix" if is_transposed else "matrix", *matrix.dims)
    name = writer.step("dense", writer.blocks.joined(x.along(groups + summed)), weights)
    shape = [*(x.sizes[letter] for letter in groups), cast(int, matrix.dims[not is_transposed])]
    return _Operand.of(writer.made(name, shape), groups + made)


def _contraction(
    term: Term, target: Target, given: Sequence[tuple[Term, str]], result: str
) -> RowStep | None:
    """`given` has one or two inputs, each with a letter for every axis."""
    leading = result[: leading_axes(term)]
    by_rows = [(x, letters) for x, letters in given if letters.startswith(leading)]
    whole = [(x, letters) for x, letters in given if not set(letters) & set(leading)]
    if (
        not by_rows
        or len(by_rows + whole) < len(given)
        or len({*"".join(x for _, x in given)}) > 26
    ):
        return None
    if any(len(set(letters)) < len(letters) for _, letters in given):
        return None
    if any(not row_width(x) or leading_axes(x) != len(leading) for x, _ in by_rows):
        return None
    if len(leading) > 1 and any(row_count(x) != row_count(term) for x, _ in by_rows):
        return None
    sizes: dict[str, int] = {}
    for x, letters in given:
        for letter, size in zip(letters, x.dims, strict=True):
            if letter not in leading and not (isinstance(size, int) and size > 0):
                return None
            sizes[letter] = 1 if letter in leading else max(cast(int, size), sizes.get(letter, 1))
    own, products = by_rows[0][1], math.prod(sizes.values())
    matrix, axes = whole[0] if whole else (term, "")
    summed, made = (
        [x for x in axes if (x in own, x in result) == kind] for kind in [(1, 0), (0, 1)]
    )
    is_dense = (
        len(axes) == 2 and len(summed) == len(made) == 1 and set(own) - set(result) == set(summed)
    )
    if is_dense:
        groups = max((sizes[x] for x in own if x in result), default=1)
        fits = by_rows[0][0].dims[own.index(summed[0])] == matrix.dims[axes.index(summed[0])]
        depth, width = sizes[summed[0]], sizes[made[0]]
        is_narrow = width < min(groups, _LONG_AXIS) or depth < _LONG_AXIS <= groups
        is_dense = fits and depth > 1 and not is_narrow
    is_deep = is_dense and sizes[summed[0]] > target.deepest_shallow_matrix
    if is_dense and not target.fuses_dense_layers:
        raise UnprovedError("cuBLAS multiplies by a matrix more quickly")
    if is_deep and sizes[summed[0]] * sizes[made[0]] > target.largest_fused_matrix:
        raise UnprovedError("the runtime's own product is quicker for a matrix this large")
    if not is_dense and products > _MOST_PRODUCTS:
        raise UnprovedError("it takes too many products in each row")

    def write(w: ProgramWriter) -> Columns:
        a, *others = (_Operand.of(w.columns(x), letters[len(leading) :]) for x, letters in by_rows)
        if is_dense:
            found = _dense(w, a, matrix, axes)
        else:
            others += [_Operand.of(w.constant(x), letters, True) for x, letters in whole]
            found = _contract(w, a, others[0] if others else None, result[len(leading) :])
        return found.along(result[len(leading) :])

    cost = 1 + products / (row_width(term) or 1) / 2
    return RowStep(row_count(term), [x for x, _ in by_rows], write, cost=cost)


@translates("Einsum")
def _einsum(term: Term, target: Target) -> RowStep | None:
    *given, result = subscripts(term)
    return (
        _contraction(term, target, [*zip(term.inputs, given, strict=True)], result)
        if len(given) < 3
        else None
    )


@translates("MatMul")
def _matmul(term: Term, target: Target) -> RowStep | None:
    a, b = term.inputs
    if a.rank < 2 or b.rank < 2 or term.rank > 20:
        return None
    batch = string.ascii_lowercase[: term.rank - 2]
    given = [(x, batch[term.rank - x.rank :] + axes) for x, axes in [(a, "MK"), (b, "KN")]]
    return _contraction(term, target, given, batch + "MN")


@translates("Gemm")
def _gemm(term: Term, target: Target) -> RowStep | None:
    bias = term["C"]
    if term.get("transA") or term.get("alpha") != 1 or term.get("beta") != 1:
        return None
    given = [(term["A"], "MK"), (term["B"], "NK" if term.get("transB") else "KN")]
    step = _contraction(term, target, given, "MN")
    if not (step and bias):
        return step
    if not can_spread(bias, term):
        return None

    def write(w: ProgramWriter) -> Columns:
        return w.mapped(
            lambda _, *names: w.step("Add", *names), step.write(w), spread(w, bias, term)
        )

    return dataclasses.replace(
        step, operands=[*step.operands, *[bias] * is_per_row(bias, term)], write=write
    )


@translates("ReduceL2", "ReduceMax", "ReduceMean", "ReduceSum")
def _reduce(term: Term, _: Target) -> RowStep | None:
    source, axes = term["data"], term.reduced_axes()
    size = product(source.dims[axis] for axis in axes)
    if not axes or axes[0] < leading_axes(source) or not isinstance(size, int) or source.rank > 26:
        return None
    letters = string.ascii_lowercase[leading_axes(source) : source.rank]
    kept = "".join(x for x in letters if string.ascii_lowercase.index(x) not in axes)

    def write(w: ProgramWriter) -> Columns:
        x = _Operand.of(w.columns(source), letters)
        if term.op == "ReduceMax":
            row = x.along(kept + "".join(letter for letter in letters if letter not in kept))
            return w.made(w.step("max", w.blocks.joined(row), size), row_shape(term))
        total = _contract(w, x, x if term.op == "ReduceL2" else None, kept).along(kept)
        if term.op == "ReduceL2":
            total = w.mapped(lambda _, name: w.step("Sqrt", name), total)
        elif term.op == "ReduceMean":
            total = w.mapped(lambda _, name: w.step("Div", name, w.step("number", size)), total)
        return total.reshape(row_shape(term))

    return on_rows(term, [source], write, cost=size)


@translates("Softmax")
def _softmax(term: Term, _: Target) -> RowStep | None:
    size = term.dims[-1]
    if term.rank < 2 or term.axis(term.get("axis")) != term.rank - 1:
        return None

    def write(w: ProgramWriter) -> Columns:
        x = w.blocks.joined(w.columns(term["input"]))
        powers = w.step("Exp", w.step("Sub", x, w.step("repeat", w.step("max", x, size), size)))
        total = w.step("repeat", w.step("sum", powers, size), size)
        return w.made(w.step("Div", powers, total), row_shape(term))

    return on_rows(term, term.inputs, write, FUNCTION_COST)
