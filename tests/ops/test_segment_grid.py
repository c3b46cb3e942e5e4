"""The segment operators against the reference, across sizes, widths and id distributions.

The kernels choose a strategy from the input, so the sizes lie on both sides of where they do.
"""

import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.segment_calls import (
    SEGMENT_OPERATORS,
    SEGMENT_TYPES,
    Layout,
    reductions_of,
    segment_call,
)
from tests.support.arrays import ID_PATTERNS, normal
from tests.support.calls import Call

WIDTHS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 80, 100, 112, 127]
WIDTHS += [128, 129, 255, 257, 511, 512, 513, 1100]
MEDIUM = [
    Layout(511, 40, (3,)),
    Layout(513, 513, (16,)),
    Layout(1025, 3, (3, 11)),
    Layout(2049, 5000, (2,)),
    Layout(4099, 70, ()),
    Layout(700, 20, (2, 65)),
    Layout(600, 40_000, ()),
    Layout(600, 9000, (5,)),
]
LARGE = [
    Layout(70_001, 50, ()),
    Layout(70_001, 66_000, (1,)),
    Layout(150_001, 300_000, ()),
    Layout(70_001, 80_000, (3,)),
    Layout(30_011, 40_000, (21,)),
    Layout(40_003, 300, (4,)),
    Layout(40_003, 30_000, (7,)),
    Layout(20_011, 2100, (2, 8)),
    Layout(17_011, 17, (40,)),
    Layout(17_011, 5000, (4, 16)),
    Layout(5003, 700, (130,)),
    Layout(1501, 150, (600,)),
]
PLAIN = {"dtype": np.float32, "reduction": "sum", "negative_ids": "error"}
LAYOUTS = [*MEDIUM, *(pytest.param(layout, marks=pytest.mark.large) for layout in LARGE)]


def seed_of(*choices):
    return zlib.crc32(repr(choices).encode())


@settings(max_examples=150)
@given(
    st.sampled_from(ID_PATTERNS),
    st.builds(
        Layout,
        st.integers(0, 70),
        st.integers(1, 12),
        st.lists(st.sampled_from([0, 1, 2, 3, 3, 8, 17]), max_size=2).map(tuple),
    ),
    st.integers(0, 2**32),
)
@pytest.mark.parametrize("op", SEGMENT_OPERATORS)
def test_small_inputs(backend, op, pattern, layout, seed):
    segment_call(op, pattern, layout, seed).check(backend)


@pytest.mark.parametrize("width", [1, 5, 70])
@pytest.mark.parametrize("pattern", ["sorted_power_law", "uniform"])
@pytest.mark.parametrize("dtype", SEGMENT_TYPES, ids=str)
@pytest.mark.parametrize("op", SEGMENT_OPERATORS[:3])
def test_every_type_and_reduction(backend, op, dtype, pattern, width):
    for reduction in reductions_of(op, dtype):
        seed, layout = seed_of(op, dtype, pattern, width, reduction), Layout(150, 30, (width,))
        segment_call(op, pattern, layout, seed, dtype=dtype, reduction=reduction).check(backend)


@pytest.mark.parametrize("dtype", SEGMENT_TYPES, ids=str)
@pytest.mark.parametrize("pattern", ["sorted", "uniform"])
def test_every_width(backend, pattern, dtype):
    for width in WIDTHS:
        layout, seed = Layout(45, 7, (width,)), seed_of(pattern, dtype, width)
        segment_call("SegmentReduce", pattern, layout, seed, dtype=dtype).check(backend)
        if dtype not in SEGMENT_TYPES[4:]:
            given = {"dtype": dtype, "negative_ids": "error", "counted": False}
            segment_call("SegmentSoftmax", pattern, layout, seed, **given).check(backend)


@pytest.mark.parametrize("row", [(2, 3), (4, 16), (3, 50), (8, 1), (2, 300), (2, 3, 4)], ids=str)
@pytest.mark.parametrize("weights_rank", [0, 1, 2, 3])
def test_weights_per_message_head_and_element(backend, weights_rank, row):
    for pattern in ("sorted", "power_law"):
        for dtype in (np.float16, np.float32, np.int64):
            seed, given = seed_of(weights_rank, row, pattern, dtype), {"weights_rank": weights_rank}
            call = segment_call(
                "SegmentReduce", pattern, Layout(90, 40, row), seed, dtype=dtype, **given
            )
            call.check(backend)


@pytest.mark.parametrize("pattern", ID_PATTERNS)
@pytest.mark.parametrize("layout", MEDIUM, ids=str)
def test_inputs_of_a_few_blocks(backend, layout, pattern):
    for op in SEGMENT_OPERATORS:
        segment_call(op, pattern, layout, seed_of(op, layout, pattern)).check(backend)


@pytest.mark.large
@pytest.mark.parametrize("pattern", ID_PATTERNS)
@pytest.mark.parametrize("layout", LARGE, ids=str)
@pytest.mark.parametrize("op", ["SegmentReduce", "another"])
def test_large_inputs_give_the_same_right_bits_on_any_thread_count(backend, op, layout, pattern):
    seed = seed_of(op, layout, pattern)
    if op == "SegmentReduce":
        # Float sums show any change in the order of additions.
        call = segment_call(op, pattern, layout, seed, **PLAIN)
    else:
        turn = LARGE.index(layout) + ID_PATTERNS.index(pattern)
        call = segment_call(SEGMENT_OPERATORS[turn % 4], pattern, layout, seed)
    call.check_on_threads(backend)


@pytest.mark.large
@pytest.mark.parametrize("op", SEGMENT_OPERATORS[:3])
def test_a_large_output_with_gaps_whose_rows_end_within_cache_lines(backend, op):
    layout = Layout(15_013, 96_001, (67,))
    segment_call(op, "uniform", layout, 0, **PLAIN, gathers=True).check_on_threads(backend)


@pytest.mark.large
def test_a_long_stream_of_wide_unsorted_messages(backend):
    layout, given = Layout(70_001, 12_000, (61,)), {"gathers": False, "weights_rank": None}
    segment_call("SegmentReduce", "uniform", layout, 0, **PLAIN, **given).check_on_threads(backend)


@pytest.mark.parametrize("width", [1, 9])
@pytest.mark.parametrize("size", [1100, pytest.param(33_000, marks=pytest.mark.large)])
def test_ids_that_are_sorted_but_for_one_place(backend, size, width):
    """The one descent sits at and next to each power of two, where work is likely to be cut."""
    data = normal((size, width))
    ascending = np.arange(size) // 7
    places = {1, size - 1, *(2**k + d for k in range(3, size.bit_length()) for d in (-1, 0, 1))}
    for place in sorted(places):
        ids = np.roll(ascending, place)
        Call("SegmentReduce", data, ids).check(backend)


@pytest.mark.parametrize("pattern", ["uniform", "sorted", "one_segment"])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_every_strategy_refuses_a_bad_id_or_index(backend, layout, pattern):
    given = {"counted": True, "gathers": True, "index_type": np.int64, **PLAIN}
    good = segment_call("SegmentReduce", pattern, layout, 0, **given)
    place, rows = layout.messages * 2 // 3, len(good.inputs[0])
    for position, name, value in (
        (1, "segment_ids", layout.segments),
        (1, "segment_ids", -(2**63)),
        (3, "indices", rows),
        (3, "indices", 2**63 - 1),
        (3, "indices", -rows - 1),
    ):
        inputs = list(good.inputs)
        inputs[position] = np.where(np.arange(layout.messages) == place, value, inputs[position])
        bad = Call(good.op, *inputs, **good.attributes)
        bad.check_refused(backend, f"{name}[{place}]", value, threads=2)


@pytest.mark.parametrize("layout", MEDIUM, ids=str)
@pytest.mark.parametrize("pattern", ["uniform", "one_out_of_order"])
def test_scatter_into_its_own_base(backend, pattern, layout):
    call = segment_call("ScatterReduce", pattern, layout, 0, **PLAIN)
    state = call.inputs[0].copy()
    backend.run_into(state, call.op, state, *call.inputs[1:], **call.attributes)
    call.check_outputs([state])


@pytest.mark.large
@pytest.mark.parametrize("reduction", ["sum", "prod", "mean"])
@pytest.mark.parametrize(
    ("dtype", "width"),
    [(np.float32, 1), (np.float16, 3), (np.float64, 21), (np.float32, 16), (np.float16, 131)],
)
def test_a_few_messages_into_an_output_larger_than_the_cache(backend, dtype, width, reduction):
    count, data = 36_000_000 // (width * np.dtype(dtype).itemsize), normal((300, width), dtype)
    used = np.linspace(0, count - 1, 100).astype(np.int64)
    for ranks in (np.arange(300) // 3, np.arange(300) % 100):
        out = np.full(1 + count * width, 7, dtype)[1:].reshape(count, width)
        backend.run_into(out, "SegmentReduce", data, used[ranks], threads=2, reduction=reduction)
        Call("SegmentReduce", data, ranks, reduction=reduction).check_outputs([out[used]])
        out[used] = empty = dtype(reduction == "prod")
        assert np.all(out.view(f"u{out.itemsize}") == empty.view(f"u{out.itemsize}"))
