"""ScatterAlong: the kernels and the body against the reference."""

import itertools

import numpy as np
import pytest

from tests.expansions.stock import run_body
from tests.support.calls import Call
from tests.support.sessions import FLOATS

# The base's shape, the axis, the span and the number of updates.
LAYOUTS = [
    ((6,), 0, 1, 9),
    ((3, 5, 4), 1, 1, 7),
    ((2, 3, 6), -1, 1, 20),
    ((2, 3, 2, 5), 1, 2, 4),
    ((4, 3), 0, 1, 0),
    ((0, 3), 1, 1, 2),
]
REDUCTIONS = ["sum", "prod", "min", "max", "mean", "replace"]


def calls(dtype, layouts=LAYOUTS):
    random = np.random.default_rng(0)
    cases = itertools.product(layouts, ["vector", "equal rows", "full"], REDUCTIONS)
    for turn, ((shape, axis, span, count), form, reduction) in enumerate(cases):
        first, wraps = axis % len(shape), turn % 5 < 2
        given, length = (
            (*shape[:first], count, *shape[first + span :]),
            np.prod(shape[first : first + span]),
        )
        varying = {
            "vector": count,
            "equal rows": given[: first + 1] + (1,) * (len(given) - first - 1),
            "full": given,
        }
        index = random.integers(
            -length * wraps, length, varying[form], [np.int32, np.int64][turn % 7 % 2]
        )
        index = index if form == "vector" else np.broadcast_to(index, given).copy()
        base, updates = (
            random.choice([-1, 1, 1, 2, 0], each).astype(dtype) for each in (shape, given)
        )
        options = {"include_self": turn // 6 % 2, "negative_ids": "wrap" if wraps else "error"}
        yield Call(
            "ScatterAlong",
            base,
            index,
            updates,
            axis=axis,
            span=span,
            reduction=reduction,
            **options,
        )


@pytest.mark.parametrize("dtype", [*FLOATS, np.dtype(np.int32), np.dtype(np.int64)], ids=str)
def test_every_layout(backend, dtype):
    for call in calls(dtype):
        call.check(backend)


@pytest.mark.large
def test_any_threads(backend):
    for call in calls(np.float32, [((5, 300, 24), 1, 1, 500)]):
        call.check_on_threads(backend)


def test_body():
    for call in calls(np.float32):
        call.check_outputs(run_body(call.op, *call.inputs, **call.attributes))
