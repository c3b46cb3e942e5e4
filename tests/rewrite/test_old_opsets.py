"""Each operator that changed between opsets 7 and 13 keeps its meaning when a model is raised."""

import numpy as np
import onnx
import pytest

from ort_ext.rewrite import optimize_with_report
from tests.rewrite.support import (
    assert_close,
    check_left_alone,
    floats,
    op_counts,
    our_session,
    parse,
)
from tests.support.sessions import stock_session

CONSTANTS = {
    "up": [1.0, 1.0, 1.5, 2.5],
    "down": [1.0, 1.0, 0.6, 0.4],
    "mixed": [1.0, 1.0, 0.6, 2.5],
    "channels": [0.5, 1.5, 2.0],
    "two": [2],
    "at": np.zeros((1, 1, 1, 1), np.int64),
    "corner": np.ones((1, 1, 1, 1), np.float32),
}
STEPS = {
    (7, 9): ["y = Slice<starts = [1, -3], ends = [9, -1]>(a)", "y, k = TopK<k = 2, axis = 1>(a)"],
    (7,): [
        "y = Slice<starts = [1], ends = [3], axes = [2]>(a)",
        "y = Upsample<scales = [1.0, 1.0, 2.0, 1.5]>(a)",
        "y = BatchNormalization<spatial = 1>(a, channels, channels, channels, channels)",
    ],
    (9,): ["y = Upsample(a, up)", 'y = Upsample<mode = "linear">(a, up)'],
    (9, 10): ["y = Scatter<axis = 2>(a, at, corner)"],
    (10,): ["y = Resize(a, up)", "y = Resize(a, down)", 'y = Resize<mode = "linear">(a, mixed)'],
    (7, 10): [
        "y = Clip<min = 0.5, max = 2.0>(a)",
        "y = Clip<max = 1.0>(a)",
        "y = Pad<pads = [0, 0, 1, 2, 0, 0, 0, 1], value = 1.5>(a)",
        'y = Pad<pads = [0, 0, 1, 2, 0, 0, 0, 1], mode = "reflect">(a)',
        "y, unused = Dropout<ratio = 0.3>(a)",
    ],
    (7, 11, 12): [
        "y = Softmax(a)",
        "y = Softmax<axis = 3>(a)",
        "y = LogSoftmax<axis = 2>(a)",
        "y = Hardmax<axis = 0>(a)",
        "s = ReduceSum<axes = [1]>(a)  t = Squeeze<axes = [1]>(s)  y = Unsqueeze<axes = [0, 3]>(t)",
        "y = ReduceSum<keepdims = 0>(a)",
        "y, rest = Split<axis = 2, split = [1, 4]>(a)",
        "y, rest = Split(a)",
        'y = AveragePool<kernel_shape = [2, 2], auto_pad = "SAME_UPPER", strides = [2, 2]>(a)',
    ],
}
FEEDS = {"x": floats(2, 3, 5, 5)}


def old_model(step, opset):
    signature = "(float[N, 3, 5, 5] x) => (float[] y)"
    return parse(signature, f"a = Softplus(x)  {step}", opset, **CONSTANTS)


@pytest.mark.parametrize(
    ("step", "opset"),
    [(step, opset) for opsets, steps in STEPS.items() for step in steps for opset in opsets],
)
def test_operator_keeps_its_meaning(step, opset):
    model = old_model(step, opset)
    result, report = optimize_with_report(model)
    assert report.operators == {"Softplus": 1}
    assert report.notes == [f"Raised the opset from {opset} to 16."]
    for session in (our_session(result), stock_session(result)):
        assert_close(session.run(None, FEEDS), stock_session(model).run(None, FEEDS))


def test_softmax_along_the_last_axis_stays_one_node():
    result, _ = optimize_with_report(old_model("y = Softmax<axis = 3>(a)", 11))
    assert op_counts(result) == {"*Softplus": 1, "Softmax": 1}


@pytest.mark.parametrize(
    ("step", "opset"), [("y = Resize(a, mixed)", 10), ("d, y = Dropout(a)", 7)]
)
def test_operator_with_no_later_form_keeps_the_model_as_it_is(step, opset):
    model = old_model(step, opset)
    check_left_alone(model)
    assert "cannot safely be raised" in optimize_with_report(model)[1].notes[0]


def test_scatter_that_cannot_be_checked_is_reported():
    step = "z = ConstantOfShape(two)  s = Scatter(z, at, a)  t = Add(a, s)  y = Resize(t, mixed)"
    (fault,) = optimize_with_report(old_model(step, 10))[1].faults
    assert "could not be checked" in fault.message


def test_model_with_nothing_to_gain_keeps_its_opset():
    check_left_alone(parse("(float[N, 3] x) => (float[N, 3] y)", "y = Softmax(x)", 9))


def test_weights_of_ir_version_3_stay_constants():
    signature = "(float[N, 3] x, float[3] w) => (float[N, 3] y)"
    model = parse(signature, "a = Softplus(x)  y = Add(a, w)", 8, w=floats(3))
    model.ir_version = 3
    result, _ = optimize_with_report(model)
    onnx.checker.check_model(result, full_check=True)
    assert not our_session(result).get_overridable_initializers()
