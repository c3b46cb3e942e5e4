"""Each gradient operator against finite differences of its forward operator, and torch autograd."""

import numpy as np
import pytest

from tests.support.arrays import normal
from tests.support.references import ACTIVATIONS

X, DY = normal((40, 3, 9), np.float64, 0, scale=3), normal((40, 3, 9), np.float64, 1)
ALPHA, SCALE = np.array([[0.7], [-1.3], [2.0]]), np.array([[1.5], [0.4], [-0.8]])
TAKES_Y = ["Sparsemax", *(op for op, entry in ACTIVATIONS.items() if entry.slope_takes_y)]
CASES = [
    *((op, [], given) for op, entry in ACTIVATIONS.items() for given in ({}, *entry.variants)),
    ("Snake", [ALPHA], {}),
    ("Snake", [ALPHA, SCALE], {}),
    ("Sparsemax", [], {}),
    ("Sparsemax", [], {"axis": 1}),
]


def gradient(backend, op, parameters, attributes):
    at = backend(op, X, **attributes) if op in TAKES_Y else X
    return backend(f"{op}Grad", DY, at, *parameters, **attributes)


@pytest.mark.parametrize(("op", "parameters", "attributes"), CASES)
def test_gradient_matches_finite_differences(backend, op, parameters, attributes):
    # Every Jacobian here is symmetric, so the gradient is the derivative in the direction of dy.
    step = 1e-6
    above, below = (backend(op, X + h * DY, *parameters, **attributes) for h in (step, -step))
    np.testing.assert_allclose(
        gradient(backend, op, parameters, attributes), (above - below) / (2 * step), atol=1e-7
    )


def torch_formulas(torch):
    functional = torch.nn.functional

    def rational_tanh(x):
        u = 2 * x / 3
        return 1.7159 * u.sign() * (1 - 1 / (1 + u.abs() + u**2 + 1.41645 * u**4))

    def sparsemax(x):
        sums = x.sort(descending=True).values.cumsum(-1)
        thresholds = (sums - 1) / torch.arange(1, x.shape[-1] + 1)
        return (x - thresholds.amax(-1, keepdim=True)).relu()

    return {
        "Lisht": lambda x: x * x.tanh(),
        "Selu": functional.selu,
        "Elu": functional.elu,
        "Relu": functional.relu,
        "Relu6": functional.relu6,
        "HardSigmoid": lambda x: (float(np.float32(0.2)) * x + 0.5).clamp(0, 1),
        "RationalTanh": rational_tanh,
        "RectifiedTanh": lambda x: x.tanh().relu(),
        "Softplus": functional.softplus,
        "Mish": functional.mish,
        "TanhShrink": functional.tanhshrink,
        "SoftShrink": functional.softshrink,
        "HardShrink": functional.hardshrink,
        "Snake": lambda x, alpha: x + (alpha * x).sin() ** 2 / alpha,
        "Sparsemax": sparsemax,
    }


@pytest.mark.frameworks
def test_gradients_match_torch_autograd(backend):
    torch = pytest.importorskip("torch")
    for op, formula in torch_formulas(torch).items():
        parameters = [ALPHA] if op == "Snake" else []
        x = torch.tensor(X, requires_grad=True)
        formula(x, *map(torch.tensor, parameters)).backward(torch.tensor(DY))
        actual = gradient(backend, op, parameters, {})
        np.testing.assert_allclose(actual, x.grad.numpy(), rtol=1e-10, atol=1e-13, err_msg=op)
