"""InTopK."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.arrays import normal
from tests.support.calls import Call
from tests.support.sessions import FLOATS, INDEX_TYPES


@settings(max_examples=100)
@given(
    shape=st.tuples(st.integers(0, 9), st.integers(0, 150)),
    k=st.integers(-1, 40),
    dtype=st.sampled_from(FLOATS),
    target_type=st.sampled_from(INDEX_TYPES),
    k_type=st.sampled_from([None, *INDEX_TYPES]),
    seed=st.integers(0, 2**32),
)
def test_scores_with_ties_and_bad_targets(backend, shape, k, dtype, target_type, k_type, seed):
    random = np.random.default_rng(seed)
    scores = (np.round(random.normal(size=shape) * 4) / 4).astype(dtype)
    targets = random.integers(-1, shape[1] + 1, shape[0]).astype(target_type)
    if k_type is None:
        Call("InTopK", scores, targets, k=k).check(backend)
    else:
        Call("InTopK", scores, targets, np.array(k, k_type)).check(backend)


@pytest.mark.parametrize("classes", [1, 7, 65, 300])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_exactly_the_k_best_are_hits(backend, dtype, classes):
    """Negative scores also show a vector's padding being counted as zeros."""
    ranks = np.random.default_rng(0).permutation(classes)
    scores = np.tile((-(1.02**ranks)).astype(dtype), (classes, 1))
    for k in (1, 5, classes - 1, classes, 2**40):
        assert backend("InTopK", scores, np.arange(classes), k).tolist() == (ranks < k).tolist()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_score_that_is_not_finite_anywhere_is_a_miss(backend, dtype, value):
    scores = normal((151, 150), dtype)
    np.fill_diagonal(scores[:150], value)
    assert backend("InTopK", scores, np.full(151, 3), k=150).tolist() == [False] * 150 + [True]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_zeros_of_both_signs_tie(backend, dtype):
    assert backend("InTopK", np.array([[-0.0] + [0.0] * 70], dtype), [0], k=1).all()


def test_wide_targets_and_k_are_not_cut_to_32_bits(backend):
    scores = np.float32([[2, 1]] * 4)
    assert backend("InTopK", scores, [2**32, -(2**32), -(2**63), 0], 2).tolist() == [0, 0, 0, 1]
    assert not backend("InTopK", scores, [0] * 4, -(2**32) + 1).any()


@pytest.mark.large
@pytest.mark.parametrize("shape", [(700, 1008), (5000, 10), (3, 150_001)], ids=str)
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_large_batches(backend, dtype, shape):
    targets = np.random.default_rng(0).integers(0, shape[1], shape[0])
    Call("InTopK", normal(shape, dtype), targets, k=shape[1] // 2).check_on_threads(backend)


def test_early_misses_and_hits_in_any_order_among_a_few_long_rows(backend):
    scores = normal((12, 20_001), np.float32)
    for first_hit in (0, 1, 7, 11, 12):
        hits = (np.arange(12) >= first_hit) & (np.arange(12) != 9)
        targets = np.where(hits, scores.argmax(1), scores.argmin(1))
        assert backend("InTopK", scores, targets, k=5).tolist() == hits.tolist()
