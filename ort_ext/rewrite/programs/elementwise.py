"""The nodes that work element by element, and the norms."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from ort_ext.rewrite.analysis.sizes import product
from ort_ext.rewrite.analysis.terms import Term, UnprovedError
from ort_ext.rewrite.programs.columns import Columns
from ort_ext.rewrite.programs.rows import leading_axes, row_shape, row_width
from ort_ext.rewrite.programs.step import FUNCTION_COST, RowStep, broadcasting, on_rows, translates
from ort_ext.rewrite.programs.writer import ProgramWriter
from ort_ext.rewrite.targets import Target
from ort_ext.schema import STEPS

_ARITHMETIC = frozenset(["Abs", "Add", "Max", "Min", "Mul", "Neg", "Relu", "Sub"])
# Programs work these out an element at a time, which only narrow rows repay.
_BY_ELEMENT, _WIDEST_BY_ELEMENT = ("Atan", "Log"), 4


def _formula(
    term: Term, operands: Sequence[Term], formula: Callable[..., str], cost: float = 1
) -> RowStep | None:
    """`formula` takes the writer and the operands' names, and gives the name of the result."""
    return broadcasting(term, operands, lambda w, *columns: w.mapped(formula, *columns), cost)


@translates(*(name for name, step in STEPS.items() if step.is_elementwise))
def _step(term: Term, _: Target) -> RowStep | None:
    step, name, operands = STEPS[term.op], term.op, term.inputs
    if (name in ("Selu", "Swish") and not term.ours) or len(operands) != len(step.operands):
        return None
    if name in _BY_ELEMENT and (row_width(term) or 0) > _WIDEST_BY_ELEMENT:
        raise UnprovedError("the runtime's own is quicker for rows this wide")
    if name == "Add":
        return broadcasting(term, operands, _add)
    for x, gate in (operands, operands[::-1]) if name == "Mul" else ():
        if gate.op == "Sigmoid" and gate[0] is x and len(gate.value.uses()) == 1:
            swish = _formula(term, [x], lambda w, given: w.step("Swish", given), FUNCTION_COST)
            return swish and dataclasses.replace(swish, absorbs=[gate])
    cost = 1 if name in _ARITHMETIC else FUNCTION_COST
    numbers = list(map(term.get, step.numbers))
    return _formula(term, operands, lambda w, *names: w.step(name, *names, *numbers), cost)


def _add(writer: ProgramWriter, x: Columns, y: Columns) -> Columns:
    """A backward pass adds up slices that it has padded with zeros. That only joins them."""

    def add(w: ProgramWriter, *names: str) -> str:
        return w.step("Add", *names)

    lacks_x, lacks_y = writer.is_zero(x), writer.is_zero(y)
    if not (lacks_x.any() or lacks_y.any()):
        return writer.mapped(add, x, y)
    total = np.where(lacks_x, y, x)
    if (both := ~(lacks_x | lacks_y)).any():
        total[both] = writer.mapped(add, x[both], y[both])
    return total


@translates("SoftplusGrad")
def _softplus_gradient(term: Term, _: Target) -> RowStep | None:
    return _formula(
        term, term.inputs, lambda w, dy, x: w.step("Mul", dy, w.step("Sigmoid", x)), FUNCTION_COST
    )


@translates("Gelu")
def _gelu(term: Term, _: Target) -> RowStep | None:
    def formula(w: ProgramWriter, x: str) -> str:
        def times(name: str, number: float) -> str:
            return w.step("Mul", name, w.step("number", number))

        if term.get("approximate") == "tanh":
            cube = w.step("Mul", w.step("Mul", x, x), x)
            inner = times(w.step("Add", x, times(cube, 0.044715)), math.sqrt(8 / math.pi))
            return w.step("Mul", x, w.step("Sigmoid", inner))
        half = times(x, 0.5)
        return w.step("Add", half, w.step("Mul", half, w.step("Erf", times(x, math.sqrt(0.5)))))

    return _formula(term, term.inputs, formula, FUNCTION_COST)


@translates("Pow")
def _power(term: Term, _: Target) -> RowStep | None:
    exponent = term["Y"].fill
    if not exponent or exponent not in range(-8, 9) or not term["Y"].broadcasts_into(term["X"]):
        return None

    def raised(w: ProgramWriter, x: str, times: int = int(exponent)) -> str:
        if times < 2:
            return x if times == 1 else raised(w, w.step("Reciprocal", x), -times)
        square = w.step("Mul", half := raised(w, x, times // 2), half)
        return w.step("Mul", square, x) if times % 2 else square

    return _formula(term, [term["X"]], raised)


@translates("PRelu")
def _prelu(term: Term, _: Target) -> RowStep | None:
    def formula(w: ProgramWriter, x: str, slope: str) -> str:
        return w.step("Where", w.step("Less", x, w.step("number", 0.0)), w.step("Mul", x, slope), x)

    return _formula(term, term.inputs, formula, cost=3)


@translates("Clip")
def _clip(term: Term, _: Target) -> RowStep | None:
    bounds = {step: term[name] for step, name in [("Max", "min"), ("Min", "max")] if term[name]}

    def formula(writer: ProgramWriter, result: str, *limits: str) -> str:
        for step, limit in zip(bounds, limits, strict=True):
            result = writer.step(step, result, limit)
        return result

    return _formula(term, [term["input"], *bounds.values()], formula)


@translates("BiasAdd")
def _bias_add(term: Term, _: Target) -> RowStep | None:
    def formula(writer: ProgramWriter, total: str, *addends: str) -> str:
        for addend in addends:
            total = writer.step("Add", total, addend)
        return writer.step("Relu", total) if term.get("activation") == "relu" else total

    return _formula(term, [x for x in term.inputs if x], formula)


def _norm(term: Term, step: str, cost: float) -> RowStep | None:
    x, *vectors = term.inputs
    node = term.value.producer()
    if node is None or term.value.index() != 0 or any(output.name for output in node.outputs[1:]):
        return None
    if any(not v or product(v.dims) != row_width(term) or v.dtype != term.dtype for v in vectors):
        return None

    def write(w: ProgramWriter) -> Columns:
        name = w.step(
            step, w.blocks.joined(w.columns(x)), *map(w.vector, vectors), term.get("epsilon")
        )
        return w.made(name, row_shape(term))

    return on_rows(term, [x], write, cost)


@translates("LayerNormalization")
def _layer_norm(term: Term, _: Target) -> RowStep | None:
    axis = term.get("axis") % term.rank
    is_whole_row = axis >= leading_axes(term) and product(term.dims[axis:]) == row_width(term)
    return _norm(term, "layer_norm", FUNCTION_COST) if is_whole_row and term["B"] else None


@translates("BatchNormalization")
def _batch_norm(term: Term, _: Target) -> RowStep | None:
    return (
        _norm(term, "batch_norm", 1) if term.rank == 2 and not term.get("training_mode") else None
    )
