"""SortSegments."""

import numpy as np
import pytest

from tests.support.arrays import ID_PATTERNS, numbers, segment_ids
from tests.support.calls import Call
from tests.support.sessions import INDEX_TYPES

SIZES = [700, pytest.param(70_001, marks=pytest.mark.large)]


@pytest.mark.parametrize(
    ("negative_ids", "sorted_ids", "order"),
    [("wrap", [0, 1, 1, 2, 2], [3, 0, 4, 1, 2]), ("drop", [0, 1, 1, 2], [3, 0, 4, 2])],
)
def test_worked_example(backend, negative_ids, sorted_ids, order):
    outputs = backend.outputs("SortSegments", [1, -1, 2, 0, 1], 3, negative_ids=negative_ids)
    assert [output.tolist() for output in outputs] == [sorted_ids, order]


@pytest.mark.parametrize("pattern", ID_PATTERNS)
@pytest.mark.parametrize("size", [0, 1, *SIZES])
def test_patterns_of_ids_on_any_threads(backend, size, pattern):
    for segments in (5, 3000, 100_000):
        ids = segment_ids(pattern, size, segments)
        for indices in (None, ids[::-1].copy()):
            Call("SortSegments", ids, segments, indices).check_on_threads(backend)


@pytest.mark.parametrize("index_type", INDEX_TYPES, ids=str)
@pytest.mark.parametrize("id_type", INDEX_TYPES, ids=str)
@pytest.mark.parametrize("size", SIZES)
def test_indices_of_any_value_travel_unchanged(backend, size, id_type, index_type):
    ids = segment_ids("uniform", size, size // 9).astype(id_type)
    Call("SortSegments", ids, None, numbers(size, index_type)).check(backend)


@pytest.mark.parametrize("index", [-1, 2**33 - 1, 2**33])
def test_one_index_at_the_limit_of_a_sort_key(backend, index):
    Call("SortSegments", [2, 0, 1, 0], 3, [5, 6, 7, index]).check(backend)


@pytest.mark.parametrize("negative_ids", ["drop", "wrap"])
@pytest.mark.parametrize("pattern", ["sorted", "uniform", "one_segment"])
@pytest.mark.parametrize("size", SIZES)
def test_negative_ids(backend, size, pattern, negative_ids):
    ids = segment_ids(pattern, size, size // 5) - size // 8
    Call("SortSegments", ids, size // 7, negative_ids=negative_ids).check(backend)


@pytest.mark.parametrize("pattern", ["sorted", "uniform"])
@pytest.mark.parametrize("size", SIZES)
def test_the_first_bad_id_is_named(backend, size, pattern):
    ids = segment_ids(pattern, size, size // 9)
    ids[[333, -2]] = size
    Call("SortSegments", ids, size // 9, ids).check_refused(backend, "segment_ids[333]", size)


def test_the_largest_id_takes_no_memory(backend):
    Call("SortSegments", np.array([2**31 - 2, 0, 7, 0])).check(backend)
