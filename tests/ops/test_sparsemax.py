"""Sparsemax and its gradient, on rows of every length and kind, along every axis."""

from functools import lru_cache

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.arrays import normal
from tests.support.calls import Call
from tests.support.sessions import FLOATS

LENGTHS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 64, 65, 127, 129, 257, 1008, 4099]


def rows_of_every_kind(length, dtype):
    random = np.random.default_rng(length)
    noise, ramp = random.normal(size=length), np.linspace(0, 1, length)
    rows = [
        noise,
        noise * 30,
        noise / length,  # most are in the support
        noise / 50 + 1000,
        np.full(length, 0.3),
        ramp,
        -ramp / 100,
        np.round(noise),  # ties
        np.where(noise < noise.max(), -0.999, 0),  # a crowd just inside the support
        np.where(noise >= np.median(noise), noise, -np.inf),
        np.where(np.arange(length) % 16 == 0, noise / 50, -2),  # the support is in one lane
        np.where(ramp < 0.1, noise / length, noise / 10 - 0.3),  # crowded only at the start
        noise / length + 3,  # the mean is near the threshold, and rounds
        -(0.5 ** (ramp * 40)),  # few scores leave at each raising of the threshold
    ]
    return np.array(rows).astype(dtype)


def with_gradient(x, **attributes):
    forward = Call("Sparsemax", x, **attributes)
    y = forward.expected[0].exact.astype(np.float64).astype(x.dtype, order="C")
    dy = (normal(x.shape, np.float64, seed=1) + 2).astype(x.dtype)
    return forward, Call("SparsemaxGrad", dy, y, **attributes)


@lru_cache(1)
def row_calls(lengths, dtype, axis):
    rows = [rows_of_every_kind(length, dtype) for length in lengths]
    return [call for x in rows for call in with_gradient(np.moveaxis(x, 1, axis), axis=axis)]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("axis", [-1, 0])
def test_rows_of_every_kind(backend, axis, dtype):
    for call in row_calls(tuple(LENGTHS), dtype, axis):
        call.check(backend)


@pytest.mark.large
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_long_rows(backend, dtype):
    for call in row_calls((40_003,), dtype, -1):
        call.check_on_threads(backend)


@pytest.mark.large
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_one_row_shared_among_threads(backend, dtype):
    for x in rows_of_every_kind(140_001, dtype):
        Call("Sparsemax", x).check_on_threads(backend)


@pytest.mark.large
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_long_row_is_spoilt_from_any_chunk(backend, value):
    x = normal((4, 40_003), np.float32)
    x[[0, 1, 2], [0, 20_000, -1]] = value
    (y,) = Call("Sparsemax", x).check(backend)
    assert np.isnan(y).sum(1).tolist() == [40_003] * 3 + [0]


@lru_cache(1)
def million_calls():
    return with_gradient(rows_of_every_kind(1_000_000, np.float32)[[2, 5, 8]])


@pytest.mark.large
def test_rows_of_a_million(backend):
    for call in million_calls():
        call.check(backend)


@lru_cache(1)
def axis_calls(shape, axis, dtype):
    return with_gradient(normal(shape, dtype, scale=0.5), axis=axis)


@settings(max_examples=80)
@given(
    st.lists(st.sampled_from([0, 1, 2, 3, 6, 19]), min_size=1, max_size=4).map(tuple),
    st.sampled_from(FLOATS),
    st.data(),
)
def test_any_axis(backend, shape, dtype, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    for call in axis_calls(shape, axis, dtype):
        call.check(backend)


@pytest.mark.large
@pytest.mark.parametrize(
    ("shape", "axis"), [((30_001, 5), 1), ((301, 500), 1), ((7, 21, 1031), 1), ((300, 500), 0)]
)
def test_same_bits_on_any_thread_count(backend, shape, axis):
    for call in axis_calls(shape, axis, np.float32):
        call.check_on_threads(backend)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_long_rows_along_an_outer_axis(backend, dtype):
    for call in axis_calls((2, 301, 37), 1, dtype):
        call.check(backend)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_ties_whose_sum_overflows(backend, dtype):
    top = float(ml_dtypes.finfo(dtype).max)
    x = np.repeat(np.array([[top], [-top]], dtype), 128, axis=1)
    Call("Sparsemax", x).check(backend)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_huge_logits(backend, dtype):
    top = float(ml_dtypes.finfo(dtype).max)
    large = min(1e7, top)
    x = np.array([[large, large], [top, top], [-top, -top], [top, -top], [-np.inf, -top]], dtype)
    assert backend("Sparsemax", x).tolist() == [[0.5, 0.5]] * 3 + [[1, 0], [0, 1]]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("length", [1, 3, 16, 70])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_row_without_an_answer_is_nan_and_spares_the_others(backend, axis, length, dtype):
    clean, diagonal = normal((length, length), dtype), np.eye(length, dtype=bool)
    spoilt = [np.where(diagonal, dtype.type(value), clean) for value in (np.nan, np.inf)]
    x = np.concatenate([*spoilt, np.full((1, length), -np.inf, dtype), clean])
    (y,) = Call("Sparsemax", np.moveaxis(x, 1, axis), axis=axis).check(backend)
    assert np.isnan(y).sum() == (2 * length + 1) * length


@pytest.mark.parametrize("length", [2, 5, 70])
def test_gradient_is_nan_wherever_an_input_is(backend, length):
    dy, y = axis_calls((length, length), 1, np.float32)[1].inputs
    diagonal = np.eye(length, dtype=bool)
    Call("SparsemaxGrad", np.where(diagonal, np.nan, dy), y).check(backend)
    assert np.isnan(backend("SparsemaxGrad", dy, np.where(diagonal, np.nan, y))[diagonal]).all()


@pytest.mark.parametrize(
    ("shape", "axis"), [((9, 5), 1), ((3, 300), 1), ((1, 70_000), 1), ((4, 6, 19), 1)]
)
def test_in_place(backend, shape, axis):
    for call in axis_calls(shape, axis, np.float32):
        first, *rest = call.inputs
        out = first.copy()
        call.check_outputs([backend.run_into(out, call.op, out, *rest, axis=axis)])
