"""GroupByWindow."""

from functools import lru_cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.arrays import numbers
from tests.support.calls import Call

LOWEST, HIGHEST = -(2**63), 2**63 - 1
KEY_SETS = {
    "one": [-5],
    "few": np.arange(-3, 4),
    "dense": np.arange(20_000) + 2**40,
    "extremes": [LOWEST, LOWEST + 1, -1, 0, HIGHEST - 1, HIGHEST],
    "scattered": numbers(30_000, np.int64),
    "same_low_bits": np.arange(-2000, 2000) << 48,
}


def test_the_worked_example(backend):
    keys = [5, -2, 5, 9, 0, 9, 5, 3, -7]
    order, offsets, window_keys = backend.outputs("GroupByWindow", keys, window_size=2)
    windows = [window.tolist() for window in np.split(order, offsets[1:-1])]
    assert windows == [[0, 2], [3, 5], [8], [1], [4], [7], [6]]
    assert window_keys.tolist() == [5, 9, -7, -2, 0, 3, 5]


@settings(max_examples=100)
@given(
    st.lists(st.integers(-3, 3) | st.sampled_from(KEY_SETS["extremes"]), max_size=40),
    st.sampled_from([1, 2, 3, 5, 2**32, HIGHEST]),
)
def test_any_keys(backend, keys, window_size):
    Call("GroupByWindow", np.array(keys, np.int64), window_size=window_size).check(backend)


@lru_cache(1)
def call_on(key_set, size, window_size):
    keys = np.random.default_rng(0).choice(KEY_SETS[key_set], size)
    return Call("GroupByWindow", keys, window_size=window_size)


@pytest.mark.parametrize("window_size", [1, 3, 64])
@pytest.mark.parametrize("size", [1500, pytest.param(70_001, marks=pytest.mark.large)])
@pytest.mark.parametrize("key_set", KEY_SETS)
def test_many_keys(backend, key_set, size, window_size):
    call_on(key_set, size, window_size).check_on_threads(backend)


def test_windows_feed_embedding_bag(backend):
    keys = np.random.default_rng(0).integers(-9, 9, 200)
    order, offsets, window_keys = backend.outputs("GroupByWindow", keys, window_size=4)
    given = {"reduction": "mean", "include_last_offset": 1}
    means = backend("EmbeddingBag", keys[:, None], order, offsets, **given)
    np.testing.assert_array_equal(means[:, 0], window_keys)
