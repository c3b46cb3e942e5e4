"""PairwiseDot."""

import numpy as np
import pytest

from tests.support.arrays import normal
from tests.support.calls import Call
from tests.support.sessions import FLOATS

PARTS = [{}, *({"pairs": p, "diagonal": d} for p in ("lower", "upper") for d in (0, 1))]


@pytest.mark.parametrize(
    ("part", "products"),
    [
        ({}, [[1, 2, 3], [2, 29, 41], [3, 41, 58]]),
        ({"pairs": "lower"}, [2, 3, 41]),
        ({"pairs": "lower", "diagonal": 1}, [1, 2, 29, 3, 41, 58]),
        ({"pairs": "upper", "diagonal": 1}, [1, 2, 3, 29, 41, 58]),
    ],
)
def test_worked_example(backend, part, products):
    one, two = np.float32([[1, 0]]), np.float32([[[2, 5], [3, 7]]])
    assert backend("PairwiseDot", one, two, **part).tolist() == [products]


@pytest.mark.parametrize("part", PARTS, ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_sizes_around_the_tiles_and_vectors(backend, dtype, part):
    for features, width in [(1, 3), (2, 1), (3, 16), (4, 33), (5, 32), (9, 7), (27, 17), (64, 5)]:
        Call("PairwiseDot", normal((3, features, width), dtype), **part).check(backend)


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0), (0, 3, 2**40)], ids=str)
def test_empty_input(backend, shape):
    for part in PARTS[:2]:
        Call("PairwiseDot", np.zeros(shape, np.float32), **part).check(backend)


def test_as_many_inputs_as_features(backend):
    features = [normal((5, 6), seed=seed) for seed in range(64)]
    Call("PairwiseDot", *features, normal((5, 0, 6)), pairs="lower").check(backend)


def test_nan_and_infinity_reach_only_their_own_pairs(backend):
    features = normal((4, 6, 19))
    features[1, 5, 18], features[2, 0, 0] = np.nan, np.inf
    (products,) = Call("PairwiseDot", features).check(backend)
    assert np.sum(~np.isfinite(products), axis=(1, 2)).tolist() == [0, 11, 11, 0]


@pytest.mark.parametrize(("samples", "features"), [(700, 5), (70, 27)])
def test_samples_across_tasks_and_blocks_on_any_threads(backend, samples, features):
    inputs = normal((samples, 40)), normal((samples, features - 1, 40))
    Call("PairwiseDot", *inputs, pairs="upper").check_on_threads(backend)
