"""The mean and the softmax, and what only resembles them."""

import numpy as np
import pytest
from onnx import helper

from ort_ext.rewrite import optimize_with_report
from tests.rewrite.support import assert_close, check, floats, ids, op_counts, our_session, parse

INPUTS = "(float[N, 3] x, int64[E] i, int64[E] j, float[E, 3] u)"
SHARED = """
    column = Unsqueeze(i, one)  size = Shape(u)  index = Expand(column, size)
    rows = Shape(x)  zeros = ConstantOfShape(rows)
"""
MEAN = f"""{SHARED}
    sums = ScatterElements<reduction = "add">(zeros, index, u)
    n = Shape<end = 1>(x)  none = ConstantOfShape(n)  e = Shape<end = 1>(u)  ones = Expand(unit, e)
    counts = ScatterElements<reduction = "add">(none, i, ones)
    clamped = Max(counts, least)  divisor = Unsqueeze(clamped, one)
    y = Div(sums, divisor)
"""
SOFTMAX = f"""{SHARED}
    floor = Expand(lowest, rows)
    peaks = ScatterElements<reduction = "max">(floor, index, u)
    peak = Gather(peaks, i)  shifted = Sub(u, peak)  powers = Exp(shifted)
    sums = ScatterElements<reduction = "add">(zeros, index, powers)
    padded = Add(sums, epsilon)  total = Gather(padded, i)
    y = Div(powers, total)
"""
SAMPLES = [
    {"x": floats(n, 3), "i": ids(n, e), "j": ids(n, e, seed=1), "u": floats(e, 3)}
    for n, e in [(3, 12), (8, 3), (4, 0)]
]


def mean(body=MEAN, outputs="float[N, 3] y", unit=1.0, least=1.0):
    return parse(f"{INPUTS} => ({outputs})", body, one=[1], unit=unit, least=least)


def softmax(body=SOFTMAX, outputs="float[E, 3] y", lowest=-np.inf, epsilon=1e-16):
    return parse(f"{INPUTS} => ({outputs})", body, one=[1], lowest=lowest, epsilon=epsilon)


def has_mean(model):
    attributes = (attribute for node in model.graph.node for attribute in node.attribute)
    return any(helper.get_attribute_value(attribute) == b"mean" for attribute in attributes)


@pytest.mark.parametrize(
    "clamp",
    [
        "clamped = Max(counts, least)  divisor = Unsqueeze(clamped, one)",
        "clamped = Clip(counts, least)  divisor = Unsqueeze(clamped, one)",
        "upright = Unsqueeze(counts, one)  divisor = Max(least, upright)",
        "low = Less(counts, least)  c = Where(low, least, counts)  divisor = Unsqueeze(c, one)",
        'wide = Expand(unit, size)  c = ScatterElements<reduction = "add">(zeros, index, wide)'
        "divisor = Max(c, least)",
    ],
)
def test_mean(clamp):
    body = MEAN.replace("clamped = Max(counts, least)  divisor = Unsqueeze(clamped, one)", clamp)
    result, report = check(mean(body), *SAMPLES)
    assert has_mean(result)
    assert report.operators == {"SegmentReduce": 1}


@pytest.mark.parametrize(
    "model",
    [
        mean(least=2.0),
        mean(unit=2.0),
        mean(MEAN.replace("(none, i, ones)", "(none, j, ones)")),
        mean(MEAN.replace("Max(counts, least)", "Clip(counts, least, least)")),
        mean(MEAN.replace('"add">(zeros, index, u)', '"add">(x, index, u)')),
        mean(outputs="float[N, 3] y, float[N, 3] sums"),
    ],
)
def test_near_miss_of_a_mean(model):
    assert not has_mean(check(model, *SAMPLES)[0])


def test_counts_of_ids_that_may_be_broadcast_are_not_a_mean():
    model = mean(MEAN.replace("e = Shape<end = 1>(u)", "e = Shape(i)"))
    assert not has_mean(check(model, *SAMPLES, SAMPLES[0] | {"i": np.array([1])})[0])


def test_counts_that_divide_columns_are_not_a_mean():
    model = mean(MEAN.replace("Div(sums, divisor)", "Div(sums, clamped)"))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 3
    assert not has_mean(check(model, SAMPLES[0])[0])


@pytest.mark.parametrize("epsilon", [0.0, 1e-16])
def test_softmax(epsilon):
    extreme = SAMPLES[0] | {"u": floats(12, 3) - 200}
    result, report = check(softmax(epsilon=epsilon), *SAMPLES, extreme)
    assert report.operators == {"SegmentSoftmax": 1}
    assert "Exp" not in op_counts(result)


@pytest.mark.parametrize(
    "model",
    [
        softmax(lowest=0.0),
        softmax(epsilon=1e-3),
        softmax(SOFTMAX.replace("Gather(padded, i)", "Gather(padded, j)")),
        softmax(SOFTMAX.replace("(zeros, index, powers)", "(zeros, index, u)")),
        softmax(SOFTMAX.replace("(zeros, index, powers)", "(x, index, powers)")),
        softmax(outputs="float[E, 3] y, float[E, 3] powers"),
    ],
)
def test_near_miss_of_a_softmax(model):
    # Every segment has a message in the first sample, so none of these divides by 0.
    assert "SegmentSoftmax" not in check(model, SAMPLES[0])[1].operators


def test_softmax_over_our_own_scatters():
    model = softmax(
        """rows = Shape(x)  zeros = ConstantOfShape(rows)
        peaks = ai.ort_ext.ScatterReduce<reduction = "max", include_self = 0>(x, i, u)
        peak = Gather(peaks, i)  shifted = Sub(u, peak)  powers = Exp(shifted)
        sums = ai.ort_ext.ScatterReduce(zeros, i, powers)
        total = Gather(sums, i)  y = Div(powers, total)"""
    )
    result, report = optimize_with_report(model)
    assert report.operators == {"SegmentSoftmax": 1}
    feeds = SAMPLES[0] | {"i": np.repeat([2, 0], 6)}
    powers = np.exp(feeds["u"]).reshape(2, 6, 3)
    expected = (powers / powers.sum(1, keepdims=True)).reshape(12, 3)
    assert_close(our_session(result).run(None, feeds), [expected])
