"""QuantizedAdd."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from tests.support.arrays import numbers
from tests.support.calls import Call

CODE_TYPES = [np.uint8, np.int8]
RANGES = [(-1, 1), (0, 255), (-1, 3), (-20, 6), (2, 5), (-7.3, -7.1), (0, 1e-3), (-1e20, 3e19)]


def quantized_add(x, y, x_range=(-1, 3), y_range=(-20, 6), **attributes):
    return Call("QuantizedAdd", x, y, *np.float32([*x_range, *y_range]), **attributes)


@pytest.mark.parametrize("headroom_bits", [2, 14, 17, 23])
@pytest.mark.parametrize("y_type", CODE_TYPES)
@pytest.mark.parametrize("x_type", CODE_TYPES)
def test_each_operand_is_decoded_with_its_own_type_and_range(
    backend, x_type, y_type, headroom_bits
):
    x, y = np.arange(256).astype(x_type), np.arange(0, 256, 17).astype(y_type)[:, None]
    for x_range, y_range in zip(RANGES, RANGES[1:] + RANGES[:1], strict=True):
        for operands in ((x, y), (y, x), np.broadcast_arrays(x, y)):
            quantized_add(*operands, x_range, y_range, headroom_bits=headroom_bits).check(backend)


def test_halves_round_away_from_zero(backend):
    """Here min / step is -126.5, so the lowest code stands for -127 and code 127 for 0."""
    z, _, _ = quantized_add(np.uint8(127), np.uint8(0), (-126.5, 128.5), (0, 1)).run(backend)
    assert abs(z) <= 1


@settings(max_examples=100)
@given(
    mutually_broadcastable_shapes(num_shapes=2, max_dims=5, min_side=0, max_side=5),
    st.lists(st.sampled_from(CODE_TYPES), min_size=2, max_size=2),
    st.lists(st.tuples(st.floats(-100, 100), st.floats(0.01, 100)), min_size=2, max_size=2),
    st.integers(2, 23),
)
def test_any_shapes_and_ranges(backend, shapes, types, ranges, headroom_bits):
    operands = map(numbers, shapes.input_shapes, types, (0, 1))
    ranges = [(low, low + span) for low, span in ranges]
    quantized_add(*operands, *ranges, headroom_bits=headroom_bits).check(backend)


@pytest.mark.parametrize(
    "shapes",
    [
        ((3, 4), (3, 1)),
        ((3, 1), (1, 4)),
        ((1031,), ()),
        ((1500, 3), (3,)),
        ((1500, 2), (1500, 1)),
        ((3, 1, 1031), (2, 1)),
        pytest.param(((300_007,), (300_007,)), marks=pytest.mark.large),
        pytest.param(((60_001, 5), (5,)), marks=pytest.mark.large),
        pytest.param(((7, 1, 20_011), (3, 1)), marks=pytest.mark.large),
    ],
    ids=str,
)
def test_broadcasting_is_numpys(backend, shapes):
    x, y = map(numbers, shapes, CODE_TYPES, (0, 1))
    quantized_add(x, y).check_on_threads(backend)
    quantized_add(y, x).check(backend)


def test_every_length(backend):
    x, y = (numbers(140, dtype, seed) for seed, dtype in enumerate(CODE_TYPES))
    for start in range(141):
        quantized_add(x[start:], y[start:]).check(backend)


def test_a_range_too_wide_for_float32_is_refused(backend):
    quantized_add(np.uint8(1), np.uint8(2), (0, 1e37)).check_refused(backend, "max_z")
