"""Snake's broadcasting, and its angles far from zero."""

from functools import lru_cache

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.arrays import normal
from tests.support.calls import Call
from tests.support.sessions import FLOATS


def both_ways(x, *parameters):
    dy = normal(x.shape, x.dtype, seed=9)
    return Call("Snake", x, *parameters), Call("SnakeGrad", dy, x, *parameters)


@lru_cache(1)
def broadcast_calls(dtype, shape, *parameter_shapes):
    parameters = [normal(each, dtype, seed) for seed, each in enumerate(parameter_shapes, 1)]
    return both_ways(normal(shape, dtype, scale=3), *parameters)


@st.composite
def broadcastable_shapes(draw):
    shape = tuple(draw(st.lists(st.sampled_from([0, 1, 2, 3, 3, 5, 17]), max_size=4)))

    def parameter():
        kept = [size if draw(st.booleans()) else 1 for size in shape]
        return tuple(kept[draw(st.integers(0, len(shape))) :])

    return shape, *(parameter() for _ in range(draw(st.integers(1, 2))))


@settings(max_examples=100)
@given(st.sampled_from(FLOATS), broadcastable_shapes())
def test_parameters_broadcast(backend, dtype, shapes):
    for call in broadcast_calls(dtype, *shapes):
        call.check(backend)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 5, 1031), (1, 5, 1)),
        ((2, 3, 3072), (3, 1), (2, 1, 1)),
        ((3, 700, 2), (700, 1), (2,)),
        ((2100, 3), (3,), (2100, 1)),
        ((5, 1031), (1031,), ()),
        pytest.param(((2, 3, 30_011), (3, 1), (1, 3, 1)), marks=pytest.mark.large),
        pytest.param(((30_011, 5), (5,)), marks=pytest.mark.large),
    ],
    ids=str,
)
def test_short_and_long_inner_runs(backend, shapes, dtype):
    for call in broadcast_calls(dtype, *shapes):
        call.check_on_threads(backend)


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_huge_angles_where_the_sine_matters(backend, dtype):
    """A small x and a scale of 1 leave nothing to hide a wrong sine behind."""
    random = np.random.default_rng(0)
    top = ml_dtypes.finfo(dtype).maxexp - 2
    exponents = np.concatenate([random.uniform(0, 34, 4000), random.uniform(0, top, 2000)])
    alpha = (random.choice([-1, 1], exponents.size) * 2**exponents).astype(dtype)
    x = random.uniform(-1, 1, alpha.size).astype(dtype)
    Call("Snake", x, alpha, np.ones(1, dtype)).check(backend)
    Call("SnakeGrad", np.ones_like(x), x, alpha).check(backend)


@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
def test_angles_next_to_multiples_of_half_pi(backend, dtype):
    alpha = (np.pi / 2 * np.unique(np.geomspace(1, 1e7, 3000).astype(int)) * 1024).astype(dtype)
    for call in both_ways(np.full_like(alpha, 1 / 1024), alpha, np.ones(1, dtype)):
        call.check(backend)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_alpha_at_and_near_zero(backend, dtype):
    info = ml_dtypes.finfo(dtype)
    alpha = np.array([0, -0.0, info.smallest_subnormal, -info.smallest_normal, 1e-4], dtype)
    x = np.tile(np.array([[0], [1e-3], [-1], [300], [np.nan]], dtype), alpha.size)
    for call in (*both_ways(x, alpha), *both_ways(x, alpha, np.array(3, dtype))):
        call.check(backend)
    x = np.array([-np.inf, -2.5, 0, info.max], dtype)
    np.testing.assert_array_equal(backend("Snake", x, alpha[0]), x)


def test_zero_alpha_times_an_infinite_x_is_no_angle(backend):
    x, zero, one = np.float32([-np.inf, 2, np.inf]), np.float32(0), np.float32(1)
    np.testing.assert_array_equal(backend("Snake", x, zero, one), x)
    assert backend("SnakeGrad", np.float32([3, 4, 5]), x, zero).tolist() == [3, 4, 5]


def test_an_angle_that_overflows_leaves_x_and_has_no_slope(backend):
    x, one = np.float32([-1e20, 1e20]), np.float32(1)
    np.testing.assert_array_equal(backend("Snake", x, x, one), x)
    assert np.isnan(backend("SnakeGrad", np.ones_like(x), x, x, one)).all()


def test_nan_in_a_parameter_propagates(backend):
    x, nan, one = np.float32([0, 1, -50]), np.float32(np.nan), np.float32(1)
    for call in (*both_ways(x, nan), *both_ways(x, one, nan)):
        assert np.isnan(call.run(backend)).all()
