"""The activations as a user of another framework would write them; `m` is its NumPy-like module."""

from collections.abc import Callable
from typing import Any

SCALE, ALPHA = 1.0507009873554805, 1.6732632423543772
Formula = Callable[..., Any]


def _softplus(m: Any, x: Any) -> Any:
    return m.log1p(m.exp(x))


def _rational_tanh(m: Any, x: Any) -> Any:
    u = x * (2 / 3)
    square = u * u
    return 1.7159 * m.sign(u) * (1 - 1 / (1 + m.abs(u) + square + 1.41645 * square * square))


def _rational_tanh_gradient(m: Any, dy: Any, x: Any) -> Any:
    u = m.abs(x) * (2 / 3)
    square = u * u
    a = 1 + u + square + 1.41645 * square * square
    return dy * (1.7159 * 2 / 3) * (1 + 2 * u + 4 * 1.41645 * square * u) / a / a


def _lisht_gradient(m: Any, dy: Any, x: Any) -> Any:
    t = m.tanh(x)
    return dy * (t + x * (1 - t * t))


def _mish_gradient(m: Any, dy: Any, x: Any) -> Any:
    t = m.tanh(_softplus(m, x))
    return dy * (t + x * (1 - t * t) / (1 + m.exp(-x)))


FORWARD: dict[str, Formula] = {
    "Lisht": lambda m, x: x * m.tanh(x),
    "Selu": lambda m, x: m.where(x < 0, SCALE * ALPHA * (m.exp(x) - 1), SCALE * x),
    "Elu": lambda m, x: m.where(x < 0, m.exp(x) - 1, x),
    "Relu": lambda m, x: m.clip(x, 0, float("inf")),
    "Relu6": lambda m, x: m.clip(x, 0, 6),
    "HardSigmoid": lambda m, x: m.clip(0.2 * x + 0.5, 0, 1),
    "RationalTanh": _rational_tanh,
    "RectifiedTanh": lambda m, x: m.clip(m.tanh(x), 0, 1),
    "Softplus": _softplus,
    "Mish": lambda m, x: x * m.tanh(_softplus(m, x)),
    "TanhShrink": lambda m, x: x - m.tanh(x),
    "SoftShrink": lambda m, x: x - m.clip(x, -0.5, 0.5),
    "HardShrink": lambda m, x: m.where(m.abs(x) > 0.5, x, 0),
    "Snake": lambda m, x, alpha: x + m.square(m.sin(alpha * x)) * (1 / alpha),
}

BACKWARD: dict[str, Formula] = {
    "Lisht": _lisht_gradient,
    "Selu": lambda m, dy, y: m.where(y < 0, dy * (y + SCALE * ALPHA), dy * SCALE),
    "Elu": lambda m, dy, y: m.where(y < 0, dy * (y + 1), dy),
    "Relu": lambda m, dy, x: m.where(x > 0, dy, 0),
    "Relu6": lambda m, dy, x: m.where((x > 0) & (x < 6), dy, 0),
    "HardSigmoid": lambda m, dy, x: m.where(m.abs(x) < 2.5, 0.2 * dy, 0),
    "RationalTanh": _rational_tanh_gradient,
    "RectifiedTanh": lambda m, dy, x: m.where(x > 0, dy * (1 - m.square(m.tanh(x))), 0),
    "Softplus": lambda m, dy, x: dy / (1 + m.exp(-x)),
    "Mish": _mish_gradient,
    "TanhShrink": lambda m, dy, x: dy * m.square(m.tanh(x)),
    "SoftShrink": lambda m, dy, x: m.where(m.abs(x) > 0.5, dy, 0),
    "HardShrink": lambda m, dy, x: m.where(m.abs(x) > 0.5, dy, 0),
    "Snake": lambda m, dy, x, alpha: dy * (1 + m.sin(2 * alpha * x)),
}

IN_TORCH: dict[str, Formula] = {
    "Lisht": lambda aten, x, out: aten.tanh(x, out=out).mul_(x),
    "Selu": lambda aten, x, out: aten.elu(x, ALPHA, SCALE, out=out),
    "Elu": lambda aten, x, out: aten.elu(x, out=out),
    "Relu": lambda aten, x, out: aten.clamp_min(x, 0, out=out),
    "Relu6": lambda aten, x, out: aten.clamp(x, 0, 6, out=out),
    "RectifiedTanh": lambda aten, x, out: aten.tanh(x, out=out).relu_(),
    "Softplus": lambda aten, x, out: aten.softplus(x, out=out),
    "Mish": lambda aten, x, out: aten.mish(x, out=out),
    "TanhShrink": lambda aten, x, out: aten.sub(x, aten.tanh(x, out=out), out=out),
    "SoftShrink": lambda aten, x, out: aten.softshrink(x, out=out),
    "HardShrink": lambda aten, x, out: aten.hardshrink(x, out=out),
    "SeluGrad": lambda aten, dy, y, out: aten.elu_backward(
        dy, ALPHA, SCALE, 1, True, y, grad_input=out
    ),
    "EluGrad": lambda aten, dy, y, out: aten.elu_backward(dy, 1, 1, 1, True, y, grad_input=out),
    "ReluGrad": lambda aten, dy, x, out: aten.threshold_backward(dy, x, 0, grad_input=out),
    "Relu6Grad": lambda aten, dy, x, out: aten.hardtanh_backward(dy, x, 0, 6, grad_input=out),
    "SoftplusGrad": lambda aten, dy, x, out: aten.softplus_backward(dy, x, 1, 20, grad_input=out),
    "MishGrad": lambda aten, dy, x, _: aten.mish_backward(dy, x),
    "SoftShrinkGrad": lambda aten, dy, x, out: aten.softshrink_backward(dy, x, 0.5, grad_input=out),
    "HardShrinkGrad": lambda aten, dy, x, out: aten.hardshrink_backward(dy, x, 0.5, grad_input=out),
}
"""Where eager torch has a kernel of its own, with a preallocated output as the last argument."""
