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
    Formula,
    Match,
    Operand,
    Pattern,
    Variable,
    number,
    op,
    select,
)
from ort_ext.rewrite.rule import NEEDED_ELSEWHERE, TOO_SMALL, Rewrite, Rule

_HALVES = (DataType.FLOAT16, DataType.BFLOAT16)


class Fusion(Rule):
    """A rule that replaces a function of `x` that has the type and the shape of `x`."""

    def rewrite(self, term: Term, match: Match) -> Term | None:
        x = match["x"]
        if term.dtype not in FLOATS or x.dtype != term.dtype:
            return None
        if (result := super().rewrite(term, match)) is None:
            return None
        if not all(constant.broadcasts_into(x) for constant in match.numbers):
            raise UnprovedError("a constant in it may change the shape")
        if not match.is_private(term):
            raise UnprovedError(NEEDED_ELSEWHERE)
        return result


def fuses(title: str, formula: Formula) -> Callable[[Rewrite], Rule]:
    return lambda rewrite: Fusion(title, formula, rewrite)


def _value(term: Term) -> float:
    return term.fill or 0


def _standard(pattern: Pattern) -> Pattern:
    return pattern.where(lambda term, _: not term.ours)


@fuses("x * tanh(x)", lambda x: x * op.Tanh(x))
def lisht(editor: Editor, term: Term, x: Term) -> Term | None:
    source = x["X"] if x.op == "BatchNormalization" else x
    if editor.target.has_blocked_layout and source.op == "Conv":
        feeds_conv = any(node.op_type == "Conv" for node in term.value.consumers())
        if feeds_conv and len(source["W"].shape or ()) == 4:
            return None
    return editor.ours("Lisht", x)


@fuses("x - tanh(x)", lambda x: x - op.Tanh(x))
def tanh_shrink(editor: Editor, x: Term) -> Term:
    return editor.ours("TanhShrink", x)


def _namesake(editor: Editor, op_type: str, x: Term, **attributes: float) -> Term:
    layers = x.inputs if x.op == "Add" else [x]
    is_merged = any(layer.op in ("Gemm", "MatMul") for layer in layers) and x.shape is not None
    if is_merged and is_below(product(x.dims), editor.target.merged_into_gemm[op_type]):
        raise UnprovedError(TOO_SMALL)
    return editor.ours(op_type, x, **attributes)


@fuses("Softplus", lambda x: _standard(op.Softplus(x)))
def softplus(editor: Editor, x: Term) -> Term:
    return _namesake(editor, "Softplus", x)


def _guarded_softplus(x: Variable, threshold: Variable) -> Pattern:
    """torch's softplus returns x itself above a threshold."""
    return op.Where(x > number(threshold), x, op.Softplus(x))


@fuses("Threshold around softplus", _guarded_softplus)
def guarded_softplus(editor: Editor, x: Term, threshold: Term) -> Term | None:
    """Above t, softplus(x) exceeds x by less than e^-t."""
    t = _value(threshold)
    is_rounding = t > 0 and math.exp(-t) <= t * x.resolution / 2
    return editor.ours("Softplus", x) if is_rounding else None


def _mish(x: Variable, threshold: Variable) -> Pattern:
    # From 20 on, tanh is 1 in every type.
    saturated = _guarded_softplus(x, threshold).where(lambda _, m: _value(m["threshold"]) >= 20)
    return _standard(op.Mish(x)) | x * op.Tanh(op.Softplus(x) | saturated)


@fuses("Mish", _mish)
def mish(editor: Editor, x: Term) -> Term:
    return editor.ours("Mish", x)


@fuses("Selu", lambda x: _standard(op.Selu(x)))
def selu(editor: Editor, term: Term, x: Term) -> Term:
    if term.dtype == DataType.DOUBLE:
        raise UnprovedError("its constants are float32, and ours have float64's full precision")
    exact = {"alpha": 1.6732632423543772, "gamma": 1.0507009873554805}
    if any(np.float32(term.get(name)) != np.float32(value) for name, value in exact.items()):
        raise UnprovedError("its constants are not the usual ones")
    return _namesake(editor, "Selu", x)


@fuses("Elu", lambda x: _standard(op.Elu(x)))
def elu(editor: Editor, term: Term, x: Term) -> Term | None:
    alpha = term.get("alpha")
    return _namesake(editor, "Elu", x, alpha=alpha) if 0 < alpha < math.inf else None


def _widened(operand: Pattern) -> Pattern:
    return op.Cast(operand).where(lambda t, _: t.dtype == DataType.FLOAT and t[0].dtype in _HALVES)


def _magnitude(x: Variable) -> Pattern:
    """The default exporter compares the half types in float32, as our kernels do."""
    narrowed = op.Cast(op.Abs(_widened(x))).where(lambda t, match: t.dtype == match["x"].dtype)
    return op.Abs(x) | _widened(narrowed | op.Abs(x))


def _zero(x: Variable) -> Pattern:
    return x * 0 | 0


def _outside(x: Variable, low: Pattern, high: Pattern, below: Operand, above: Operand) -> Pattern:
    """A function that is 0 from `low` to `high`."""
    return (
        select(x > high, above, select(x < low, below, _zero(x)))
        | select(x < low, below, select(x > high, above, _zero(x)))
        | select(x > high, above, _zero(x)) + select(x < low, below, _zero(x))
    )


def _hard_shrink(x: Variable, lower: Variable, upper: Variable) -> Pattern:
    low, high = number(lower), number(upper)
    return (
        select(_magnitude(x) > high, x, _zero(x))
        | select(_magnitude(x) <= high, _zero(x), x)
        | select(op.Or(x < low, x > high), x, _zero(x))
        | select(op.And(x >= low, x <= high), _zero(x), x)
        | _outside(x, low, high, x, x)
    )


def _soft_shrink(x: Variable, lower: Variable, upper: Variable, lift: Variable) -> Pattern:
    low, high = number(lower), number(upper)
    rounded = ANY_NUMBER.where(lambda t, m: t.fill == round_to(_value(m["upper"]), t.dtype))
    by_sign = select(_magnitude(x) > high, x - op.Sign(x) * rounded, _zero(x))
    # A shift by 0 is never seen: that shrink is a hard one.
    return by_sign | _outside(x, low, high, x + number(lift) | x - low, x - high)


def _shrink(op_type: str, match: Match) -> Term | None:
    high = _value(match["upper"])
    low = _value(match["lower"]) if match["lower"] else -high
    if not -math.inf < low <= high < math.inf or (match["lift"] and _value(match["lift"]) != -low):
        return None
    if any(bound != round_to(bound, DataType.FLOAT) for bound in (low, high)):
        raise UnprovedError("its bounds are not float32 numbers, as attributes must be")
    return match.editor.ours(op_type, match["x"], lower=low, upper=high)


@fuses("Hard shrink", _hard_shrink)
def hard_shrink(match: Match) -> Term | None:
    return _shrink("HardShrink", match)


@fuses("Soft shrink", _soft_shrink)
def soft_shrink(match: Match) -> Term | None:
    return _shrink("SoftShrink", match)


def _snake(x: Variable, alpha: Variable, scale: Variable, sine: Variable) -> Pattern:
    wave = sine.of(op.Sin(alpha * x | x))
    square = op.Pow(wave, 2) | wave * wave
    return x + (scale * square | square / alpha | square)


@fuses("Snake", _snake)
def snake(
    editor: Editor, match: Match, x: Term, alpha: Term, scale: Term, sine: Term
) -> Term | None:
    one = editor.constant(1, x.dtype)
    divides = any(step.op == "Div" for step in match.steps)
    if divides and sine[0] is x:
        return None
    factors = [alpha or one, ABSENT if divides else scale or one]
    if not all(factor.broadcasts_into(x) for factor in factors if factor):
        raise UnprovedError("alpha or the scale may be larger than x")
    return editor.ours("Snake", x, *factors)


@fuses("Snake", lambda x, rate, height: x + (1 - op.Cos(number(rate) * x)) * number(height))
def snake_by_cosine(editor: Editor, x: Term, rate: Term, height: Term) -> Term:
    """1 - cos(2a) = 2 sin(a)^2."""
    factors = _value(rate) / 2, _value(height) * 2
    return editor.ours("Snake", x, *(editor.constant(n, x.dtype) for n in factors))
