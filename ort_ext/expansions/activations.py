"""The activations and their gradients. Both arms of a `where` are evaluated."""

import math

import numpy as np

from ort_ext.expansions.expr import (
    DOUBLE,
    INT64,
    Expr,
    clamp,
    concat,
    exp,
    expm1,
    full,
    isnan,
    log1p,
    maximum,
    minimum,
    op,
    require,
    sin,
    tanh,
    where,
)
from ort_ext.expansions.registry import activation, slope

SELU_SCALE, SELU_SCALE_ALPHA = 1.0507009873554804934, 1.7580993408473768599
# Past this, e^-|x| is 0 in every type. Clamping to it turns inf * 0 into the limit.
SATURATED = 1000.0


def sech_squared(x: Expr) -> Expr:
    e = exp(-2 * abs(x))
    return 4 * e / ((1 + e) * (1 + e))


def sigmoid(x: Expr) -> Expr:
    return exp(minimum(x, 0)) / (1 + exp(-abs(x)))


@activation("Lisht")
def lisht(x: Expr) -> Expr:
    return x * tanh(x)


@slope("LishtGrad")
def lisht_slope(x: Expr) -> Expr:
    return tanh(x) + clamp(x, -SATURATED, SATURATED) * sech_squared(x)


@activation("Selu")
def selu(x: Expr) -> Expr:
    return where(x < 0, SELU_SCALE_ALPHA * expm1(x), SELU_SCALE * x)


@slope("SeluGrad")
def selu_slope(y: Expr) -> Expr:
    return where(y < 0, y + SELU_SCALE_ALPHA, SELU_SCALE)


@activation("Elu")
def elu(x: Expr, *, alpha: float) -> Expr:
    return where(x < 0, alpha * expm1(x), x)


@slope("EluGrad")
def elu_slope(y: Expr, *, alpha: float) -> Expr:
    require(alpha > 0, f"alpha is {alpha}, but must be positive")
    return where(y < 0, y + alpha, 1)


@activation("Relu")
def relu(x: Expr) -> Expr:
    return maximum(x, 0)


@slope("ReluGrad")
def relu_slope(x: Expr) -> Expr:
    return x > 0


@activation("Relu6")
def relu6(x: Expr) -> Expr:
    return clamp(x, 0, 6)


@slope("Relu6Grad")
def relu6_slope(x: Expr) -> Expr:
    return (x > 0) & (x < 6)


@activation("HardSigmoid")
def hard_sigmoid(x: Expr, *, alpha: float, beta: float) -> Expr:
    if alpha == 0:  # Zero times infinity would be NaN.
        x = clamp(x, 0, 1)
    return clamp(alpha * x + beta, 0, 1)


@slope("HardSigmoidGrad")
def hard_sigmoid_slope(x: Expr, *, alpha: float, beta: float) -> Expr:
    line = alpha * x + beta
    return alpha * ((line > 0) & (line < 1)).cast(x.dtype)


def rational_terms(x: Expr, limit: float) -> tuple[Expr, Expr]:
    """|u| and A - 1, with |u| capped so that A stays finite."""
    u = minimum(abs(x) * (2 / 3), limit)
    return u, u * (1 + u * (1 + 1.41645 * u * u))


@activation("RationalTanh")
def rational_tanh(x: Expr) -> Expr:
    _, rise = rational_terms(x, 1e6)
    return 1.7159 * op("Sign", x) * (rise / (1 + rise))


@slope("RationalTanhGrad")
def rational_tanh_slope(x: Expr) -> Expr:
    u, rise = rational_terms(x, 1e70 if x.dtype == DOUBLE else 2e9)
    return 1.7159 * 2 / 3 * (1 + u * (2 + 4 * 1.41645 * u * u)) / (1 + rise) / (1 + rise)


@activation("RectifiedTanh")
def rectified_tanh(x: Expr) -> Expr:
    return maximum(tanh(x), 0)


@slope("RectifiedTanhGrad")
def rectified_tanh_slope(x: Expr) -> Expr:
    return where(x > 0, sech_squared(x), 0)


@activation("Softplus")
def softplus(x: Expr) -> Expr:
    return maximum(x, 0) + log1p(exp(-abs(x)))


@slope("SoftplusGrad")
def softplus_slope(x: Expr) -> Expr:
    return sigmoid(x)


@activation("Mish")
def mish(x: Expr) -> Expr:
    return maximum(x, -SATURATED) * tanh(softplus(x))


@slope("MishGrad")
def mish_slope(x: Expr) -> Expr:
    s = softplus(x)
    return tanh(s) + clamp(x, -SATURATED, SATURATED) * sigmoid(x) * sech_squared(s)


@activation("TanhShrink")
def tanh_shrink(x: Expr) -> Expr:
    # Near 0 the difference cancels. There tanh x = x / (1 + d), d = x^2 / (3 + x^2 / (5 + ...)).
    square = x * x
    last = 19 if x.dtype == DOUBLE else 11
    d = square / last
    for odd in range(last - 2, 1, -2):
        d = square / (odd + d)
    return where(square < 1, x * d / (1 + d), x - tanh(x))


@slope("TanhShrinkGrad")
def tanh_shrink_slope(x: Expr) -> Expr:
    t = tanh(x)
    return t * t


def outside(x: Expr, *, lower: float, upper: float) -> Expr:
    require(lower <= upper, f"lower is {lower}, but must not exceed upper, {upper}")
    return (x < lower) | (x > upper)


@activation("SoftShrink")
def soft_shrink(x: Expr, *, lower: float, upper: float) -> Expr:
    return where(outside(x, lower=lower, upper=upper) | isnan(x), x - clamp(x, lower, upper), 0)


@activation("HardShrink")
def hard_shrink(x: Expr, *, lower: float, upper: float) -> Expr:
    return where(outside(x, lower=lower, upper=upper) | isnan(x), x, 0)


slope("SoftShrinkGrad")(outside)
slope("HardShrinkGrad")(outside)


@activation("Snake")
def snake(x: Expr, alpha: Expr, scale: Expr | None) -> Expr:
    largest = float(np.finfo(x.dtype.numpy()).max)
    s = sin(clamp(alpha * clamp(x, -largest, largest), -largest, largest))
    return x + s * (s / where(alpha.equals(0), 1, alpha) if scale is None else s * scale)


@slope("SnakeGrad")
def snake_slope(x: Expr, alpha: Expr, scale: Expr | None) -> Expr:
    wave = where(alpha.equals(0), 0, sin(2 * (alpha * x)))
    return 1 + (wave if scale is None else scale * alpha * wave)


@activation("Sparsemax")
def sparsemax(x: Expr, *, axis: int) -> Expr:
    # The threshold is the largest of (sum of the k best scores - 1) / k, and at least max - 1.
    z = maximum(x - x.reduce("Max", axis), -1)
    # TopK cannot order NaN, and in ONNX Runtime 1.24 it crashes on no rows.
    grow = x.shape.equals(0).cast(INT64)
    sortable = op("Pad", where(isnan(z), 0, z), concat(0 * grow, grow))
    length = op("Gather", sortable.shape, [axis]).reshape([1])
    descending = op("TopK", sortable, length, outputs=2, axis=axis)
    k = op("CumSum", full(sortable.shape, 1, x.dtype), [axis])
    threshold = ((op("CumSum", descending, [axis]) - 1) / k).reduce("Max", axis)
    return where(isnan(z.reduce("Sum", axis)), math.nan, maximum(z - threshold, 0))


@activation("SparsemaxGrad")
def sparsemax_gradient(dy: Expr, y: Expr, *, axis: int) -> Expr:
    support = y > 0
    mean = where(support, dy, 0).reduce("Sum", axis) / support.cast(y.dtype).reduce("Sum", axis)
    return where(isnan(dy) | isnan(y), math.nan, where(support, dy - mean, 0))
