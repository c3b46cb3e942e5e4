"""BiasAdd."""

import numpy as np
import pytest

from tests.support.arrays import normal
from tests.support.calls import Call
from tests.support.sessions import FLOATS

SHAPES = [((), ()), ((0, 3), (3,)), ((37, 64), (64,)), ((5, 3, 67), (3, 1)), ((300, 7), (1, 7))]


@pytest.mark.parametrize("activation", ["none", "relu"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_type_with_and_without_a_residual(backend, dtype, activation):
    for shape, bias_shape in SHAPES:
        x, bias = normal(shape, dtype), normal(bias_shape, dtype, seed=1)
        for residual in (None, normal(shape, dtype, seed=2)):
            Call("BiasAdd", x, bias, residual, activation=activation).check(backend)


def test_relu_comes_last_and_passes_nan_on(backend):
    x, residual = np.float32([-3, 1, np.nan, -np.inf]), np.float32([5, -4, 0, 0])
    y = backend("BiasAdd", x, np.float32([1]), residual, activation="relu")
    np.testing.assert_array_equal(y, [3, 0, np.nan, 0])


@pytest.mark.large
def test_rows_across_tasks_on_any_threads(backend):
    x, residual = normal((1500, 50)), normal((1500, 50), seed=1)
    Call("BiasAdd", x, normal(50), residual, activation="relu").check_on_threads(backend)
