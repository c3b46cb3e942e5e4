"""The element-wise loop: lengths, alignment, aliasing, threads and special values."""

from functools import lru_cache

import numpy as np
import pytest

from tests.support.arrays import normal, numbers
from tests.support.calls import Call
from tests.support.references import ACTIVATIONS
from tests.support.samples import ELEMENTWISE, sample
from tests.support.sessions import FLOATS, INTEGERS

GUARD = 77
GRADIENTS = [f"{op}Grad" for op in ACTIVATIONS]


def elementwise_call(op, dtype, size):
    x, other = (normal(size, dtype, seed, scale=3) for seed in (0, 1))
    attributes = {"mode": "sub"} if op == "DenseUpdate" else {}
    inputs = {"Snake": [x, other], "SnakeGrad": [other, x, other], "DenseUpdate": [x, other]}
    return Call(op, *inputs.get(op, [other, x] if op in GRADIENTS else [x]), **attributes)


last_call = lru_cache(1)(elementwise_call)


def check_in_pieces(backend, op, dtype, lengths):
    """Cuts the arrays into pieces that start anywhere, and writes apart or over each input."""
    call = last_call(op, dtype, sum(lengths))
    for overwritten in (None, *range(min(2, len(call.inputs)))):
        pieces, start = [], 0
        for length in lengths:
            inputs = [array[start : start + length] for array in call.inputs]
            buffer = np.full(length + 80, GUARD, dtype)
            margin = 1 + length % 13
            out = buffer[margin : margin + length]
            if overwritten is not None:
                out[:] = inputs[overwritten]
                inputs[overwritten] = out
            pieces.append(backend.run_into(out, op, *inputs, **call.attributes).copy())
            out[:] = GUARD
            assert np.all(buffer == GUARD), f"wrote outside an output of length {length}"
            start += length
        call.check_outputs([np.concatenate(pieces)])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("op", ["Lisht", "SeluGrad", "Snake", "SnakeGrad", "DenseUpdate"])
def test_every_length_unaligned_and_in_place(backend, op, dtype):
    check_in_pieces(backend, op, dtype, [*range(70), *range(124, 133), *range(250, 262), 513])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("op", ELEMENTWISE)
def test_tails_of_every_operator(backend, op, dtype):
    check_in_pieces(backend, op, dtype, [0, 1, 3, 7, 16, 17, 63, 129])


@pytest.mark.large
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("op", ["Selu", "LishtGrad", "DenseUpdate"])
def test_tensors_far_larger_than_the_cache(backend, op, dtype):
    """A period of prime length repeats, so a short reference checks it all."""
    call, repeats = last_call(op, dtype, 1009), 70_000 // dtype.itemsize
    inputs = [np.tile(array, repeats) for array in call.inputs]
    (period,) = call.check(backend)
    spare = np.empty(inputs[0].size + 64, dtype)
    aligned = -spare.ctypes.data % 64 // dtype.itemsize  # Only such an output bypasses the cache.
    for out in (*(spare[at:][: inputs[0].size] for at in (aligned, aligned + 1)), inputs[0]):
        spare[:] = GUARD
        backend.run_into(out, op, *inputs, threads=2, **call.attributes)
        assert np.all(out.view(np.uint8).reshape(repeats, -1) == period.view(np.uint8))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("op", ["Mish", "LishtGrad", "Snake", "DenseUpdate"])
@pytest.mark.large
def test_same_bits_on_any_thread_count(backend, op, dtype):
    last_call(op, dtype, 300_007).check_on_threads(backend)


@pytest.mark.parametrize("shape", [(), (1,), (0,), (2, 0, 3), (2, 1, 3, 1, 2, 1, 2, 1, 2)], ids=str)
@pytest.mark.parametrize("op", ["Relu", "MishGrad", "Snake", "SnakeGrad", "DenseUpdate"])
def test_any_shape(backend, op, shape):
    elementwise_call(op, np.float32, shape).check(backend)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("op", GRADIENTS)
def test_nan_in_dy_survives_a_zero_slope(backend, op, dtype):
    x = np.array([-np.inf, -1000, -3, 0, 0.25, 7, 1000, np.inf], dtype)
    assert np.isnan(backend(op, np.full_like(x, np.nan), x)).all()


@pytest.mark.parametrize(
    ("op", "inputs", "limit"),
    [
        ("Mish", [-np.inf], 0),
        ("Softplus", [-np.inf], 0),
        ("Lisht", [-np.inf], np.inf),
        ("LishtGrad", [1, np.inf], 1),
        ("MishGrad", [1, -np.inf], 0),
        ("RationalTanhGrad", [1, np.inf], 0),
        ("HardSigmoid", [np.inf], 1),
        ("Snake", [-np.inf, 2], -np.inf),
    ],
)
def test_infinity_gives_exactly_the_limit(backend, op, inputs, limit):
    for dtype in FLOATS:
        assert backend(op, *(np.array(value, dtype) for value in inputs)) == limit


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_hard_sigmoid_has_no_slope_at_its_kinks(backend, dtype):
    x = np.array([-2, -1.5, 1.5, 2], dtype)
    slopes = backend("HardSigmoidGrad", np.ones_like(x), x, alpha=0.25)
    assert slopes.tolist() == [0, 0.25, 0.25, 0]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_level_hard_sigmoid_is_level_at_infinity_too(backend, dtype):
    x = np.array([-np.inf, 3, np.inf, np.nan], dtype)
    y = backend("HardSigmoid", x, alpha=0.0, beta=0.25)
    np.testing.assert_array_equal(y.astype(np.float64), [0.25, 0.25, 0.25, np.nan])


@pytest.mark.parametrize("alpha", [0.0, -1.5])
def test_elu_takes_any_alpha(backend, alpha):
    Call("Elu", *sample("Elu").inputs, alpha=alpha).check(backend)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_rational_tanh_takes_integers(backend, dtype):
    limits = np.iinfo(dtype)
    small = np.arange(-130, 131).astype(dtype)
    x = np.concatenate([small, np.array([limits.min, limits.max], dtype), numbers(100, dtype)])
    Call("RationalTanh", x).check(backend)
