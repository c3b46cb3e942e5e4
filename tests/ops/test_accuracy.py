"""The ULP bounds of the activations, over the whole range of each type.

`python -m tests.ops.test_accuracy` prints the worst errors of a denser sweep as a table.
"""

from functools import cache, lru_cache

import ml_dtypes
import numpy as np
import pytest

from ort_ext.library import describe
from tests.support.arrays import normal
from tests.support.backends import Backend
from tests.support.calls import Call
from tests.support.references import ACTIVATIONS
from tests.support.samples import ELEMENTWISE
from tests.support.sessions import FLOATS

POINTS, POINTS_FOR_THE_TABLE = 60_000, 2_000_000
KINKS = [0, 0.3, 0.5, 1, 1.7, 2.5, 3, 6]
OPERATORS = [*ELEMENTWISE, "Snake", "SnakeGrad"]


@cache
def sweep(dtype, points):
    """Every value of a half type. Otherwise the edge cases, every binade, and where e^x lives."""
    if dtype.itemsize == 2:
        return np.arange(2**16, dtype=np.uint16).view(dtype)
    random, info, share = np.random.default_rng(0), np.finfo(dtype), points // 6
    underflow = -np.log(info.smallest_normal)
    edges = np.array([*KINKS, info.smallest_normal, info.max, np.inf, np.nan], dtype)
    with np.errstate(over="ignore"):
        edges = np.concatenate([edges, np.nextafter(edges, 0), np.nextafter(edges, np.inf)])
    magnitudes = [
        2 ** random.uniform(info.minexp - info.nmant, info.maxexp - 0.01, share),
        2 ** random.uniform(-info.nmant - 5, 7, share),
        random.uniform(0, 1.2, share),
        random.uniform(0, 4, share),
        random.uniform(0, 24, share),
        random.uniform(0, underflow, share // 2),
        random.choice([0.5, 1], share // 2) * (underflow + random.uniform(-4, 12, share // 2)),
    ]
    magnitudes = np.concatenate(magnitudes).astype(dtype)
    signs = random.choice([-1, 1], magnitudes.size).astype(dtype)
    return np.concatenate([edges, -edges, signs * magnitudes])


def snake_calls(op, leading, x):
    alpha = normal(x.shape, x.dtype, seed=2, scale=2)
    if op == "SnakeGrad":
        # The slope has no limit as the angle grows, so keep the angle finite.
        with np.errstate(all="ignore"):
            x = np.where(np.isinf(x.astype(np.float64) * 16) | np.isinf(x * 16), alpha, x)
    scale = normal(x.shape, x.dtype, seed=3)
    return [Call(op, *leading, x, alpha), Call(op, *leading, x, alpha, scale)]


@lru_cache(1)
def sweep_calls(op, dtype, points=POINTS):
    x = sweep(dtype, points)
    # A large dy, as loss scaling gives, lifts a slope from below the normal range into it.
    scales = 2.0 ** np.random.default_rng(0).integers(-4, 14, x.shape)
    leading = [normal(x.shape, dtype, 1, scales)] if op.endswith("Grad") else []
    if op.startswith("Snake"):
        return snake_calls(op, leading, x)
    variants = ACTIVATIONS[op.removesuffix("Grad")].variants
    return [Call(op, *leading, x, **attributes) for attributes in ({}, *variants)]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("op", OPERATORS)
def test_error_is_within_the_bound(backend, op, dtype):
    for call in sweep_calls(op, dtype):
        call.check(backend)


@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
@pytest.mark.parametrize("op", ["Lisht", "TanhShrink", "TanhShrinkGrad"])
def test_just_past_each_change_of_range_reduction(backend, op, dtype):
    """Terms cancel most there, and a sweep of the whole range is too thin to find the worst."""
    random = np.random.default_rng(0)
    x = np.outer([np.log(2) / 4, np.log(2) * 3 / 4, 1], random.uniform(1, 1.06, 30_000))
    leading = [random.uniform(1, 2, x.shape).astype(dtype)] if op.endswith("Grad") else []
    Call(op, *leading, x.astype(dtype)).check(backend)


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_a_huge_dy_lifts_a_sigmoid_that_underflows_and_spares_its_neighbours(backend, dtype):
    info = ml_dtypes.finfo(dtype)
    x = (np.log(float(info.smallest_normal)) * np.linspace(0, 1.95, 3001)).astype(dtype)
    dy = np.full_like(x, info.max)
    (in_order,) = Call("SoftplusGrad", dy, x).check(backend)
    order = np.random.default_rng(0).permutation(x.size)
    np.testing.assert_array_equal(backend("SoftplusGrad", dy, x[order]), in_order[order])


def worst_error(backends, op, dtype):
    """In ULP, over the results in the normal range."""
    worst, smallest = 0, float(ml_dtypes.finfo(dtype).smallest_normal)
    for call in sweep_calls(op, dtype, POINTS_FOR_THE_TABLE):
        (expected,) = call.expected
        counted = ~(abs(expected.exact) < smallest)
        for backend in backends:
            worst = max(worst, expected.errors(*call.run(backend))[counted].max())
    return worst


def print_table():
    backends = [Backend(name) for name in describe()["instruction_sets"]]
    print(f"| Operator, then its gradient | {' | '.join(map(str, FLOATS))} |")
    print("|---" * (1 + len(FLOATS)) + "|")
    for op in (*ACTIVATIONS, "Snake"):
        cells = [
            " / ".join(f"{worst_error(backends, name, dtype):.2f}" for name in (op, f"{op}Grad"))
            for dtype in FLOATS
        ]
        print(f"| {op} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    print_table()
