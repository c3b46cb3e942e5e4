"""DenseUpdate, and the state that callers keep with it."""

import numpy as np
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

from ort_ext import ops
from tests.support.arrays import normal, numbers
from tests.support.backends import CPU
from tests.support.calls import Call
from tests.support.sessions import FLOATS, INTEGERS, bare_model, run, value_info


@pytest.mark.parametrize("mode", ["assign", "add", "sub"])
@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS], ids=str)
def test_every_type_and_mode_leaves_its_inputs_alone(backend, dtype, mode):
    for shape in [(), (0, 3), (5,), (3, 67), (1031,)]:
        params, update = numbers(shape, dtype, 0), numbers(shape, dtype, 1)
        call = Call("DenseUpdate", params.copy(), update.copy(), mode=mode)
        call.check(backend)
        assert [x.tobytes() for x in call.inputs] == [params.tobytes(), update.tobytes()]


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_every_half_value_rounds_once(backend, dtype):
    params = np.arange(2**16, dtype=np.uint16).view(dtype)
    for mode in ("assign", "add"):
        Call("DenseUpdate", params, np.roll(params, 700), mode=mode).check(backend)


def model_of(nodes, inputs, outputs, initializers=()):
    inputs, outputs = ([value_info(n, np.float32, [1000]) for n in ns] for ns in (inputs, outputs))
    return bare_model(helper.make_graph(nodes, "graph", inputs, outputs, initializers))


def on_device(backend, array):
    return ort.OrtValue.ortvalue_from_numpy(array, "cpu" if backend.provider == CPU else "cuda")


def test_bound_state_is_updated_in_place(backend):
    node = ops.dense_update("state", "update", "next", mode="add")
    session = backend.session(model_of([node], ["state", "update"], ["next"]))
    expected = normal(1000)
    state, binding = on_device(backend, expected.copy()), session.io_binding()
    binding.bind_ortvalue_input("state", state)
    binding.bind_ortvalue_output("next", state)
    for step in range(200):
        update = normal(1000, seed=step)
        binding.bind_cpu_input("update", update)
        session.run_with_iobinding(binding)
        expected += update
    assert binding.get_outputs()[0].data_ptr() == state.data_ptr()
    np.testing.assert_array_equal(state.numpy(), expected)


def test_state_with_another_reader_swaps_two_buffers(backend):
    nodes = [ops.relu("state", "step"), ops.dense_update("state", "step", "next", mode="add")]
    session = backend.session(model_of(nodes, ["state"], ["next"]))
    start, binding = normal(1000), session.io_binding()
    current, spare = (on_device(backend, start.copy()) for _ in range(2))
    for _ in range(20):
        binding.bind_ortvalue_input("state", current)
        binding.bind_ortvalue_output("next", spare)
        session.run_with_iobinding(binding)
        current, spare = spare, current
    np.testing.assert_array_equal(current.numpy(), np.where(start > 0, start * 2**20, start))


def test_initializers_and_values_with_other_readers_are_never_changed(backend):
    weights, x = normal(1000), normal(1000, seed=1)
    nodes = [
        ops.dense_update("weights", "x", "shared", mode="add"),
        ops.dense_update("shared", "x", "left", mode="add"),
        ops.dense_update("shared", "weights", "right", mode="sub"),
        ops.dense_update("left", "right", "difference", mode="sub"),
        helper.make_node("Neg", ["difference"], ["y"]),
    ]
    initializers = [numpy_helper.from_array(weights, "weights")]
    session, shared = backend.session(model_of(nodes, ["x"], ["y"], initializers)), weights + x
    for _ in range(3):
        np.testing.assert_array_equal(run(session, {"x": x})[0], (shared - weights) - (shared + x))
