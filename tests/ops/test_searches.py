"""Neighbours, FarthestPoints and SearchSorted: the kernels and the bodies against brute force."""

import itertools

import numpy as np
import pytest

from tests.expansions.stock import run_body
from tests.support.calls import Call

TYPES = [np.float32, np.float64]


def cloud(random, count, dimensions, dtype):
    """On a grid, so that distances are exact and many are tied. A few points are not finite."""
    points = (random.integers(-12, 13, (count, dimensions)) / 4).astype(dtype)
    points[5::41, 0], points[9::67, -1] = np.nan, np.inf
    return points


def batch_of(random, count):
    return np.sort(random.choice([-2, 0, 1, 5], count)).astype(random.choice([np.int32, np.int64]))


def searches(dtype, sizes):
    random = np.random.default_rng(0)
    for turn, (count, dimensions) in enumerate(itertools.product(sizes, [1, 2, 3, 7, 40])):
        points, batch = (
            cloud(random, count, dimensions, dtype),
            batch_of(random, count) if turn % 2 else None,
        )
        radius = dtype(dimensions**0.5 * 2 // 1) if turn % 3 == 0 else None
        k = [5, 1, 2**31 - 1, 20, 70, 3, 0][turn % 7]
        yield Call("Neighbours", points, batch, radius, k=k, exclude_self=turn // 2 % 2)
        own = batch_of(random, 33) if turn % 4 else None
        yield Call(
            "Neighbours", points, batch, radius, cloud(random, 33, dimensions, dtype), own, k=k
        )
        yield Call("FarthestPoints", points, batch, dtype([0.3, 1, 0][turn % 3]))
        yield Call("FarthestPoints", points, batch, count=k % 100)


@pytest.mark.parametrize("dtype", TYPES)
def test_searches(backend, dtype):
    for call in searches(dtype, [0, 1, 17, 150]):
        call.check(backend)


@pytest.mark.large
def test_deep_trees_on_any_threads(backend):
    for call in itertools.islice(searches(np.float32, [1500]), 8):
        call.check_on_threads(backend)


def test_search_bodies():
    for call in searches(np.float32, [0, 1, 50]):
        call.check_outputs(run_body(call.op, *call.inputs, **call.attributes))


@pytest.mark.large
@pytest.mark.parametrize("spread", [0, 1])
def test_many_points_take_no_time_that_is_quadratic(backend, spread):
    """All pairs would take minutes. Points at one place are the hard case for a tree."""
    points = np.arange(600_000, dtype=np.float32)[:, None] * np.float32([spread, 0, 0])
    _, rows = backend.outputs("Neighbours", points, k=1)
    np.testing.assert_array_equal(rows, spread * np.arange(len(points)))


def sorted_searches(dtype):
    random = np.random.default_rng(0)
    shapes = [
        ((9,), (4, 5)),
        ((3, 8), (3, 6)),
        ((0,), (2,)),
        ((1,), ()),
        ((2, 0, 4), (2, 0, 3)),
        ((300,), (700,)),
    ]
    for (rows, wanted), side in itertools.product(shapes, ["left", "right"]):
        values = np.array(random.integers(-7, 8, wanted), dtype)
        values.flat[3::5] = np.nan if dtype in TYPES else 99
        yield Call(
            "SearchSorted", np.sort(random.integers(-5, 6, rows)).astype(dtype), values, side=side
        )


@pytest.mark.parametrize("dtype", [*TYPES, np.int32, np.int64])
def test_search_sorted(backend, dtype):
    for call in sorted_searches(dtype):
        call.check(backend)
        call.check_outputs(run_body(call.op, *call.inputs, **call.attributes))
