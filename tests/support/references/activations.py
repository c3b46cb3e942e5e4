"""The activations in extended precision, in forms that lose no digits to cancellation."""

from collections.abc import Callable
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from tests.support.references.expected import (
    Expected,
    Unspecified,
    is_float,
    require,
    ulp,
    widen,
    working_type,
)

Wide = np.longdouble  # 11 bits more than float64 on x86-64, and 60 more on aarch64
HUGE = Wide("1e1000")  # stands for infinity, so that each formula gives its limit
SELU_SCALE, SELU_NEGATIVE = Wide("1.0507009873554804934"), Wide("1.7580993408473768599")
RATIONAL_SCALE, RATIONAL_QUARTIC = Wide("1.7159"), Wide("1.41645")


def terms(first, second):
    """A sum that may cancel, paired with the term that its error is measured against."""
    return first + second, np.maximum(abs(first), abs(second))


def softplus(x):
    return np.logaddexp(0, x)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def mish_slope(x):
    return terms(np.tanh(softplus(x)), x * sigmoid(x) / np.cosh(softplus(x)) ** 2)


def elu(x, alpha, scale=1):
    return np.where(x < 0, alpha * np.expm1(x), scale * x)


def elu_slope(y, alpha, scale=1):
    return terms(np.minimum(y, 0), np.where(y < 0, alpha, scale))


def hard_sigmoid(x, alpha, beta):
    largest_unclamped_term = np.clip(abs(alpha * x), abs(beta), abs(beta) + 1)
    return np.clip(alpha * x + beta, 0, 1), largest_unclamped_term


def rational_tanh(x):
    u = 2 * abs(x) / 3
    excess = u + u**2 + RATIONAL_QUARTIC * u**4
    return RATIONAL_SCALE * np.sign(x) * excess / (1 + excess)


def rational_tanh_slope(x):
    u = 2 * abs(x) / 3
    a = 1 + u + u**2 + RATIONAL_QUARTIC * u**4
    return RATIONAL_SCALE * 2 / 3 * (1 + 2 * u + 4 * RATIONAL_QUARTIC * u**3) / a / a


def tanh_shrink(x):
    """Near 0, from Lambert's continued fraction tanh x = x / (1 + tail)."""
    tail = 0
    for odd in range(25, 1, -2):
        tail = x * x / (odd + tail)
    return np.where(abs(x) < 1, x * tail / (1 + tail), x - np.tanh(x))


def outside(x, lower, upper):
    return (x < lower) | (x > upper)


@dataclass
class Activation:
    """`value` and `slope` take x and the attributes, and return an array or what `terms` does."""

    value: Callable
    slope: Callable
    defaults: dict = field(default_factory=dict)
    variants: tuple = ()  # other attribute values worth testing
    slope_takes_y: bool = False
    bound: int = 4


SHRINK = (
    {"lower": -0.5, "upper": 0.5},
    ({"lower": -0.3, "upper": 1.7}, {"lower": 1.0, "upper": 1.0}),
)
ACTIVATIONS = {
    "Lisht": Activation(lambda x: x * np.tanh(x), lambda x: np.tanh(x) + x / np.cosh(x) ** 2),
    "Selu": Activation(
        lambda x: elu(x, SELU_NEGATIVE, SELU_SCALE),
        lambda y: elu_slope(y, SELU_NEGATIVE, SELU_SCALE),
        slope_takes_y=True,
    ),
    "Elu": Activation(elu, elu_slope, {"alpha": 1.0}, ({"alpha": 0.3},), slope_takes_y=True),
    "Relu": Activation(lambda x: np.maximum(x, 0), lambda x: x > 0),
    "Relu6": Activation(lambda x: np.clip(x, 0, 6), lambda x: (x > 0) & (x < 6)),
    "HardSigmoid": Activation(
        hard_sigmoid,
        lambda x, alpha, beta: alpha * ((alpha * x > -beta) & (alpha * x < 1 - beta)),
        {"alpha": 0.2, "beta": 0.5},
        ({"alpha": 1 / 6}, {"alpha": -0.7, "beta": 0.1}),
    ),
    "RationalTanh": Activation(rational_tanh, rational_tanh_slope),
    "RectifiedTanh": Activation(
        lambda x: np.maximum(np.tanh(x), 0), lambda x: (x > 0) / np.cosh(x) ** 2
    ),
    "Softplus": Activation(softplus, sigmoid),
    "Mish": Activation(lambda x: x * np.tanh(softplus(x)), mish_slope, bound=8),
    "TanhShrink": Activation(tanh_shrink, lambda x: np.tanh(x) ** 2),
    "SoftShrink": Activation(
        lambda x, lower, upper: x - np.clip(x, lower, upper), outside, *SHRINK
    ),
    "HardShrink": Activation(lambda x, **bounds: x * outside(x, **bounds), outside, *SHRINK),
}
GRADIENT_BOUND = 8


def _finite(array):
    return np.clip(widen(array, Wide), -HUGE, HUGE)


def _within_ulps(result, dtype, bound, inputs, factor=1):
    exact, largest_term = result if isinstance(result, tuple) else (result, 0)
    exact = np.asarray(exact * factor, Wide)
    for array in inputs:
        exact = np.where(np.isnan(widen(array)), np.nan, exact)
    bound = 1 if dtype.itemsize == 2 else bound
    magnitude = np.maximum(abs(exact), abs(largest_term * factor))
    # Below the normal range the contract promises no digits, only a result as small.
    smallest = Wide(float(ml_dtypes.finfo(dtype).smallest_normal))
    unit = np.where(magnitude < smallest, smallest / bound, ulp(magnitude, dtype))
    return Expected(exact, dtype, unit, bound)


def _attributes(activation, given):
    values = {name: Wide(np.float32(x)) for name, x in (activation.defaults | given).items()}
    if not np.all(np.isfinite(list(values.values()))):
        raise Unspecified
    require(values.get("lower", 0) <= values.get("upper", 0))
    return values


def forward(activation, x, **attributes):
    dtype = x.dtype if is_float(x.dtype) else np.dtype(np.float32)
    result = activation.value(_finite(x), **_attributes(activation, attributes))
    return _within_ulps(result, dtype, activation.bound, [x])


def gradient(activation, dy, x, **attributes):
    attributes = _attributes(activation, attributes)
    require(dy.shape == x.shape)
    require(not activation.slope_takes_y or attributes.get("alpha", 1) > 0)
    slope = activation.slope(_finite(x), **attributes)
    return _within_ulps(slope, x.dtype, GRADIENT_BOUND, [x], widen(dy, Wide))


def _snake_terms(x, alpha, scale):
    """The angle alpha x, rounded as the contract allows, with alpha and scale in full."""
    parameters = [alpha] if scale is None else [alpha, scale]
    for parameter in parameters:
        pairs = zip(parameter.shape[::-1], x.shape[::-1], strict=False)
        require(parameter.ndim <= x.ndim and all(size in (1, full) for size, full in pairs))
    angle = x.astype(working_type(x.dtype)) * alpha.astype(working_type(x.dtype))
    alpha = widen(alpha, Wide)
    angle = np.where(np.isfinite(angle), angle, _finite(x) * alpha)
    scale = np.where(alpha == 0, 0, 1 / alpha) if scale is None else widen(scale, Wide)
    return angle, alpha, scale


def snake(x, alpha, scale=None):
    angle, _, scale = _snake_terms(x, alpha, scale)
    return _within_ulps(terms(_finite(x), scale * np.sin(angle) ** 2), x.dtype, 4, [x])


def snake_grad(dy, x, alpha, scale=None):
    require(dy.shape == x.shape)
    angle, alpha, scale = _snake_terms(x, alpha, scale)
    slope = terms(1, scale * alpha * np.sin(2 * angle))
    return _within_ulps(slope, x.dtype, GRADIENT_BOUND, [x], widen(dy, Wide))


def sparsemax(x, axis=-1):
    """By sorting, as Martins and Astudillo define it."""
    require(-x.ndim <= axis < x.ndim)
    if x.size == 0:
        return Expected(x, x.dtype)
    scores = np.moveaxis(widen(x, Wide), axis, -1)
    scores = np.maximum(scores - scores.max(-1, keepdims=True), -2)
    descending = -np.sort(-scores, -1)
    thresholds = (descending.cumsum(-1) - 1) / np.arange(1, scores.shape[-1] + 1)
    exact = np.moveaxis(np.maximum(scores - thresholds.max(-1, keepdims=True), 0), -1, axis)
    return Expected(exact, x.dtype, ulp(1.0, x.dtype), 1 if x.itemsize == 2 else 4)


def sparsemax_grad(dy, y, axis=-1):
    require(dy.shape == y.shape and -y.ndim <= axis < y.ndim)
    if y.size == 0:
        return Expected(y, y.dtype)
    dy, support = widen(dy, Wide), widen(y) > 0
    mean = np.where(support, dy, 0).sum(axis, keepdims=True) / support.sum(axis, keepdims=True)
    exact = np.where(np.isnan(dy) | np.isnan(widen(y)), np.nan, np.where(support, dy - mean, 0))
    unit = ulp(np.fmax.reduce(abs(dy), axis, keepdims=True), y.dtype)
    return Expected(exact, y.dtype, unit, GRADIENT_BOUND)
