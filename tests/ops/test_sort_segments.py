"""SortSegments."""

import numpy as np
import pytest

from tests.support.arrays import ID_PATTERNS, numbers, segment_ids
from tests.support.calls import Call
from tests.support.sessions import INDEX_TYPES


@pytest.mark.parametrize(
    ("negative_ids", "sorted_ids", "order"),
    [("wrap", [0, 1, 1, 2, 2], [3, 0, 4, 1, 2]), ("drop", [0, 1, 1, 2], [3, 0, 4, 2])],
)
def test_worked_example(backend, negative_ids, sorted_ids, order):
    outputs = backend.outputs("SortSegments", [1, -1, 2, 0, 1], 3, negative_ids=negative_ids)
    assert [output.tolist() for output in outputs] == [sorted_ids, order]


@pytest.mark.parametrize("pattern", ID_PATTERNS)
@pytest.mark.parametrize("size", [0, 1, 700, pytest.param(70_001, marks=pytest.mark.large)])
def test_patterns_of_ids_on_any_threads(backend, size, pattern):
    for segments in (5, 3000, 100_000):
        ids = segment_ids(pattern, size, segments)
        for indices in (None, ids[::-1].copy()):
            Call("SortSegments", ids, segments, indices).check_on_threads(backend)


@pytest.mark.parametrize("index_type", INDEX_TYPES, ids=str)
@pytest.mark.parametrize("id_type", INDEX_TYPES, ids=str)
def test_indices_of_any_value_travel_unchanged(backend, id_type, index_type):
    ids = segment_ids("uniform", 900, 40).astype(id_type)
    Call("SortSegments", ids, None, numbers(900, index_type)).check(backend)


@pytest.mark.parametrize("negative_ids", ["drop", "wrap"])
@pytest.mark.parametrize("pattern", ["sorted", "uniform", "one_segment"])
def test_negative_ids(backend, pattern, negative_ids):
    ids = segment_ids(pattern, 900, 40) - 25
    Call("SortSegments", ids, 30, negative_ids=negative_ids).check(backend)


def test_the_largest_id_takes_no_memory(backend):
    Call("SortSegments", np.array([2**31 - 2, 0, 7, 0])).check(backend)
