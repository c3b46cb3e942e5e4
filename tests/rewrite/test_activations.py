"""Activations in other spellings than the recorded exports', and near misses."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from ort_ext import register
from ort_ext.rewrite import optimize, optimize_with_report
from tests.rewrite.support import (
    CPU,
    check,
    check_left_alone,
    floats,
    op_counts,
    parse,
    retyped,
)
from tests.support.sessions import session_options

SIGNATURE = "(float[N, 4] x) => (float[N, 4] y)"
NUMBERS = {"zero": 0.0, "half": 0.5, "low": -0.25, "quarter": 0.25, "two": 2.0, "twenty": 20.0}
FEEDS = {
    "x": np.concatenate([floats(8, 4), [[-0.5, -0.25, 0.5, 0], [30, -30, 20, 0.25]]], dtype="f")
}
SINE = "t = Mul(x, alpha)  s = Sin(t)"


def activation(body, signature=SIGNATURE, opset=20, **constants):
    constants = NUMBERS | {"alpha": [1.0, -2.0, 0.5, 3.0]} | constants
    return parse(signature, body, opset, **{k: v for k, v in constants.items() if k in body})


FORMS = [
    ("Lisht", "t = Tanh(x)  y = Mul(t, x)"),
    ("TanhShrink", "same = Identity(x)  t = Tanh(same)  y = Sub(x, t)"),
    ("Elu", "y = Elu<alpha = 0.3>(x)"),
    ("Selu", "y = Selu(x)"),
    ("Softplus", "s = Softplus(x)  big = Less(twenty, x)  y = Where(big, x, s)"),
    ("Mish", "s = Softplus(x)  t = Tanh(s)  y = Mul(t, x)"),
    ("HardShrink", "a = Less(x, low)  b = Less(half, x)  c = Or(a, b)  y = Where(c, x, zero)"),
    (
        "SoftShrink",
        "a = Less(x, low)  b = Greater(x, half)  up = Add(x, quarter)  down = Sub(x, half)"
        "inner = Where(a, up, zero)  y = Where(b, down, inner)",
    ),
    ("Snake", f"{SINE}  p = Mul(s, s)  q = Div(p, alpha)  y = Add(q, x)"),
    ("Snake", f"{SINE}  p = Pow(s, two)  q = Mul(p, half)  y = Add(x, q)"),
    ("Snake", "s = Sin(x)  p = Pow(s, two)  y = Add(x, p)"),
]


@pytest.mark.parametrize("opset", [13, 17, 21])
@pytest.mark.parametrize(("operator", "body"), FORMS)
def test_form(operator, body, opset):
    result, _ = check(activation(body, opset=opset), FEEDS)
    assert set(op_counts(result)) - {"Constant"} == {f"*{operator}"}


@pytest.mark.parametrize(
    "body",
    [
        "t = Tanh(x)  y = Sub(t, x)",
        "n = Neg(x)  t = Tanh(n)  y = Mul(x, t)",
        "y = Elu<alpha = -1.0>(x)",
        "s = Sigmoid(x)  y = Mul(x, s)",
        "a = Abs(x)  b = GreaterOrEqual(a, half)  y = Where(b, x, zero)",
        "a = Abs(x)  b = Greater(a, half)  y = Where(b, x, two)",
        "a = Abs(x)  b = Greater(a, low)  y = Where(b, x, zero)",
        "a = Abs(x)  b = Greater(a, alpha)  y = Where(b, x, zero)",
        "a = Less(x, low)  b = Greater(x, half)  up = Add(x, half)  down = Sub(x, half)"
        "inner = Where(a, up, zero)  y = Where(b, down, inner)",
        f"{SINE}  p = Pow(s, twenty)  y = Add(x, p)",
        f"{SINE}  p = Pow(s, two)  y = Add(t, half)",
        "s = Sin(x)  p = Pow(s, two)  q = Div(p, alpha)  y = Add(x, q)",
    ],
)
def test_near_miss(body):
    check_left_alone(activation(body))


def test_snake_after_an_operator_whose_shape_is_unknown():
    body = f"f = local.Unknown(wave)  x = Conv(f, w)  {SINE}  p = Pow(s, two)  y = Add(x, p)"
    signature = "(float[1, 2, T] wave) => (float[1, 4, T] y) <float[] f>"
    model = activation(body, signature, alpha=floats(1, 4, 1), w=floats(4, 2, 1))
    assert optimize_with_report(model)[1].operators == {"Snake": 1}


def test_low_softplus_threshold_stays():
    model = activation("s = Softplus(x)  big = Greater(x, two)  y = Where(big, x, s)")
    assert "Where" in op_counts(check(model, FEEDS)[0])


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (activation("y = Selu<alpha = 1.5>(x)"), "constants"),
        (
            activation(FORMS[0][1], "(float[N, 4] x) => (float[N, 4] y, float[N, 4] t)"),
            "needed elsewhere",
        ),
        (activation(FORMS[9][1], "(float[N, 1] x) => (float[N, 4] y)"), "larger than x"),
        (
            activation(FORMS[6][1], "(float[4] x) => (float[1, 4] y)", zero=[[0.0]]),
            "change the shape",
        ),
        (
            activation(
                "a = Abs(x)  b = Greater(a, half)  y = Where(b, x, zero)",
                SIGNATURE.replace("float", "double"),
                half=np.float64(0.1),
                zero=np.float64(0),
            ),
            "not float32",
        ),
    ],
)
def test_left_with_a_reason(model, reason):
    check_left_alone(model, reason)


def test_threshold_that_the_caller_may_override_is_not_an_attribute():
    signature = "(float[N, 4] x, float half) => (float[N, 4] y)"
    check_left_alone(
        activation("a = Abs(x)  b = Greater(a, half)  y = Where(b, x, zero)", signature)
    )


def test_float64_selu_keeps_its_float32_constants():
    check_left_alone(retyped(activation("y = Selu(x)"), np.float64), "float32")


SPARSEMAX = """
    width = Shape<start = -1>(x)  sorted, order = TopK(x, width)  running = CumSum(sorted, last)
    excess = Sub(running, unit)  bound = Div(excess, ranks)  above = Sub(sorted, bound)
    support = Greater(above, zero)  kept = Where(support, sorted, zero)
    total = ReduceSum(kept, axes)  flags = Cast<to = 1>(support)  size = ReduceSum(flags, axes)
    mass = Sub(total, unit)  tau = Div(mass, size)  shifted = Sub(x, tau)  y = Max(shifted, zero)
"""


def sparsemax(body=SPARSEMAX, ranks=(1.0, 2.0, 3.0, 4.0), axes=(-1,)):
    return activation(body, last=-1, unit=1.0, ranks=ranks, axes=axes)


def test_sparsemax_with_a_real_where():
    assert op_counts(check(sparsemax(), FEEDS)[0]) == {"*Sparsemax": 1}


@pytest.mark.parametrize(
    "model",
    [
        sparsemax(ranks=(1.0, 2.0, 3.0, 5.0)),
        sparsemax(axes=(0,)),
        sparsemax(SPARSEMAX.replace("TopK", "TopK<largest = 0>")),
        sparsemax(SPARSEMAX.replace("CumSum", "CumSum<exclusive = 1>")),
    ],
)
def test_near_miss_of_sparsemax(model):
    check_left_alone(model)


@pytest.mark.parametrize("step", ["Selu", "Elu", "Softplus"])
@pytest.mark.parametrize("layer", ["a = Gemm(x, w)", "p = MatMul(x, w)  a = Add(p, b)"])
def test_small_layer_keeps_the_activation_that_the_runtime_merges_into_it(layer, step):
    def model(rows):
        signature = f"(float[{rows}, 4] x) => (float[{rows}, 4] y)"
        return parse(signature, f"{layer}  y = {step}(a)", w=floats(4, 4), b=floats(4))

    check_left_alone(model(8), "the runtime's own is quicker")
    for rows in (256, "N"):
        assert check(model(rows), {"x": floats(256, 4)})[1].operators == {step: 1}


def test_lisht_stays_in_the_blocked_layout_of_two_convolutions():
    signature = "(float[N, 4, H, W] x) => (float[N, 4, H, W] y)"
    body = "a = Conv(x, w)  t = Tanh(a)  b = Mul(a, t)  y = Conv(b, w)"
    check_left_alone(parse(signature, body, w=floats(4, 4, 1, 1)))


@pytest.mark.parametrize("step", ["Relu", "HardSigmoid", "Tanh"])
@pytest.mark.parametrize(("layer", "shape"), [("Conv", [4, 4, 1]), ("Gemm", [4, 4])])
def test_runtime_still_fuses_its_own_activations(layer, shape, step, tmp_path):
    dims = f"float[N, {', '.join(map(str, shape[1:]))}]"
    body = f"a = {layer}(x, w)  b = {step}(a)  t = Tanh(b)  y = Mul(b, t)"
    model = optimize(parse(f"({dims} x) => ({dims} y)", body, w=floats(*shape)))
    options = register(session_options())
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    ort.InferenceSession(model.SerializeToString(), options, CPU)
    assert op_counts(onnx.load(tmp_path / "fused.onnx")) == {f"Fused{layer}": 1, "*Lisht": 1}
