"""Element-wise activations, as the exporters spell them."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from onnx_ir import DataType

from ort_ext.rewrite.analysis.arithmetic import round_to
from ort_ext.rewrite.analysis.sizes import is_below, product
from ort_ext.rewrite.analysis.terms import ABSENT, FLOATS, Term, UnprovedError
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.patterns import (
    ANY_NUMBER,
    Match,
    Operand,
    Pattern,
    number,
    op,
    select,
    variable,
)
from ort_ext.rewrite.rule import TOO_SMALL, rule

Build = Callable[[Editor, Match], Term | None]

x = variable()


def fuses(title: str, roots: str, formula: Pattern) -> Callable[[Build], Build]:
    """Registers a rule that replaces `formula`, a function of `x` with the shape of `x`."""

    def register(build: Build) -> Build:
        @rule(title, roots)
        def fuse(editor: Editor, term: Term) -> Term | None:
            for match in formula.matches(editor, term) if term.dtype in FLOATS else ():
                if match[x].dtype != term.dtype or (result := build(editor, match)) is None:
                    continue
                if not all(constant.broadcasts_into(match[x]) for constant in match.numbers):
                    raise UnprovedError("a constant in it may change the shape")
                if not match.is_private(term):
                    raise UnprovedError("one of its steps is needed elsewhere too")
                return result
            return None

        return build

    return register


def _is_outside_blocked_layout(term: Term, match: Match) -> bool:
    """Between two 2-D convolutions the runtime runs Tanh and Mul in the layout that those use."""
    source = match[x][0] if match[x].op == "BatchNormalization" else match[x]
    feeds_conv = any(node.op_type == "Conv" for node in term.value.consumers())
    return not (feeds_conv and source.op == "Conv" and source[1].rank == 4)


@fuses("x * tanh(x)", "Mul", (x * op.Tanh(x)).where(_is_outside_blocked_layout))
def lisht(editor: Editor, match: Match) -> Term:
    return editor.ours("Lisht", match[x])


@fuses("x - tanh(x)", "Sub", x - op.Tanh(x))
def tanh_shrink(editor: Editor, match: Match) -> Term:
    return editor.ours("TanhShrink", match[x])


# torch's softplus returns x itself above a threshold.
threshold = number()
GUARDED_SOFTPLUS = op.Where(x > threshold, x, op.Softplus(x))


def _namesake(
    editor: Editor, op_type: str, operand: Term, fewest: int, **attributes: float
) -> Term:
    """The runtime merges its own into a Gemm, which wins below `fewest` elements."""
    layers = operand.inputs if operand.op == "Add" else [operand]
    is_fused = any(layer.op in ("Gemm", "MatMul") for layer in layers)
    if is_fused and operand.shape is not None and is_below(product(operand.dims), fewest):
        raise UnprovedError(TOO_SMALL)
    return editor.ours(op_type, operand, **attributes)


@fuses("Softplus", "Softplus", op.Softplus(x).where(lambda term, _: not term.ours))
def softplus(editor: Editor, match: Match) -> Term:
    return _namesake(editor, "Softplus", match[x], fewest=128)


@fuses("Threshold around softplus", "Where", GUARDED_SOFTPLUS)
def guarded_softplus(editor: Editor, match: Match) -> Term | None:
    """Above t, softplus(x) exceeds x by less than e^-t."""
    t = match.number(threshold)
    is_rounding = t > 0 and math.exp(-t) <= t * match[x].resolution / 2
    return editor.ours("Softplus", match[x]) if is_rounding else None


# From 20 on, tanh is 1 in every type.
_saturated = GUARDED_SOFTPLUS.where(lambda _, match: match.number(threshold) >= 20)
_standard_mish = op.Mish(x).where(lambda term, _: not term.ours)


@fuses("Mish", "Mish Mul", _standard_mish | x * op.Tanh(op.Softplus(x) | _saturated))
def mish(editor: Editor, match: Match) -> Term:
    return editor.ours("Mish", match[x])


@rule("Selu", "Selu")
def selu(editor: Editor, term: Term) -> Term | None:
    if term.ours or term.dtype not in FLOATS:
        return None
    if term.dtype == DataType.DOUBLE:
        raise UnprovedError("its constants are float32, and ours have float64's full precision")
    exact = {"alpha": 1.6732632423543772, "gamma": 1.0507009873554805}
    if any(np.float32(term.get(name, value)) != np.float32(value) for name, value in exact.items()):
        raise UnprovedError("its constants are not the usual ones")
    return _namesake(editor, "Selu", term[0], fewest=1024)


@rule("Elu", "Elu")
def elu(editor: Editor, term: Term) -> Term | None:
    alpha = term.get("alpha", 1.0)
    fits = not term.ours and term.dtype in FLOATS and 0 < alpha < math.inf
    return _namesake(editor, "Elu", term[0], fewest=1024, alpha=alpha) if fits else None


lower, upper, lift = number(), number(), number()
zero = x * 0 | 0


def _widened(operand: Pattern) -> Pattern:
    return op.Cast(operand).where(
        lambda t, _: t.dtype == DataType.FLOAT and t[0].dtype.bitwidth < 32
    )


# The default exporter compares the half types in float32, as our kernels do.
_narrowed = op.Cast(op.Abs(_widened(x))).where(lambda term, match: term.dtype == match[x].dtype)
magnitude = op.Abs(x) | _widened(_narrowed | op.Abs(x))
rounded_upper = ANY_NUMBER.where(
    lambda term, match: term.fill == round_to(match.number(upper), term.dtype)
)


def _shrink(editor: Editor, op_type: str, match: Match) -> Term | None:
    high = match.number(upper)
    low = match.number(lower) if lower in match else -high
    if not -math.inf < low <= high < math.inf or (lift in match and match.number(lift) != -low):
        return None
    if any(bound != round_to(bound, DataType.FLOAT) for bound in (low, high)):
        raise UnprovedError("its bounds are not float32 numbers, as attributes must be")
    return editor.ours(op_type, match[x], lower=low, upper=high)


def _outside(if_below: Operand, if_above: Operand) -> Pattern:
    """A function that is 0 from `lower` to `upper`."""
    below, above = x < lower, x > upper
    return (
        select(above, if_above, select(below, if_below, zero))
        | select(below, if_below, select(above, if_above, zero))
        | select(above, if_above, zero) + select(below, if_below, zero)
    )


HARD_SHRINK = (
    select(magnitude > upper, x, zero)
    | select(magnitude <= upper, zero, x)
    | select(op.Or(x < lower, x > upper), x, zero)
    | select(op.And(x >= lower, x <= upper), zero, x)
    | _outside(x, x)
)
SOFT_SHRINK = select(magnitude > upper, x - op.Sign(x) * rounded_upper, zero) | _outside(
    x + lift | x - lower, x - upper
)


@fuses("Hard shrink", "Add Where", HARD_SHRINK)
def hard_shrink(editor: Editor, match: Match) -> Term | None:
    return _shrink(editor, "HardShrink", match)


@fuses("Soft shrink", "Add Where", SOFT_SHRINK)
def soft_shrink(editor: Editor, match: Match) -> Term | None:
    return _shrink(editor, "SoftShrink", match)


alpha, scale, frequency, height = variable(), variable(), number(), number()
_sine = variable(op.Sin(alpha * x | x))
_square = op.Pow(_sine, 2) | _sine * _sine


@fuses("Snake", "Add", x + (scale * _square | _square / alpha | _square))
def snake(editor: Editor, match: Match) -> Term | None:
    one = editor.constant(1, match[x].dtype)
    divides = any(step.op == "Div" for step in match.steps)
    if divides and match[_sine][0] is match[x]:
        return None
    factors = [match.bound.get(alpha, one), ABSENT if divides else match.bound.get(scale, one)]
    if not all(factor.broadcasts_into(match[x]) for factor in factors if factor):
        raise UnprovedError("alpha or the scale may be larger than x")
    return editor.ours("Snake", match[x], *factors)


@fuses("Snake", "Add", x + ((1 - op.Cos(frequency * x)) * height))
def snake_by_cosine(editor: Editor, match: Match) -> Term:
    """1 - cos(2a) = 2 sin(a)^2."""
    factors = match.number(frequency) / 2, match.number(height) * 2
    return editor.ours("Snake", match[x], *(editor.constant(n, match[x].dtype) for n in factors))
