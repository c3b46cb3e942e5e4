"""What the segment operators promise about precision, special values and shapes."""

import ml_dtypes
import numpy as np
import pytest

from tests.ops.segment_calls import SEGMENT_TYPES
from tests.support.arrays import normal, numbers, segment_ids
from tests.support.calls import Call
from tests.support.sessions import FLOATS, HALVES, INDEX_TYPES


def ids_with_one_stray(size, stray):
    """Segment 0 has `size` messages; one more, for segment 1, leaves the ids sorted or not."""
    return np.insert(np.zeros(size, np.int32), size if stray == "last" else size // 2, 1)


@pytest.mark.parametrize("stray", ["last", "middle"])
@pytest.mark.parametrize("width", [1, 20])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_types_accumulate_in_float32(backend, dtype, width, stray):
    ids, ones = ids_with_one_stray(5000, stray), np.ones((5001, width), dtype)
    total = dtype.type(5000)
    assert np.all(backend("SegmentReduce", ones, ids)[0] == total)
    assert np.all(backend("ScatterReduce", np.zeros((2, width), dtype), ids, ones)[0] == total)
    assert np.all(backend("EmbeddingBag", ones, ids, [0, 5000])[0] == total)
    assert np.all(backend("SegmentReduce", ones * dtype.type(64), ids, reduction="mean") == 64)


@pytest.mark.large
@pytest.mark.parametrize("segments", [2, 3_000_000])
@pytest.mark.parametrize("stray", ["last", "middle"])
def test_twenty_million_float32_ones(backend, stray, segments):
    ids = ids_with_one_stray(20_000_000, stray)
    sums = backend("SegmentReduce", np.ones(ids.size, np.float32), ids, segments, threads=2)
    assert sums[:2].tolist() == [20_000_000, 1]


@pytest.mark.large
@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("period", [2, 2048])
def test_a_long_segment_among_many_empty_ones_does_not_drift(backend, period, width):
    """Added one by one, half a million tenths are off by half a percent."""
    size = 1_000_000
    ids = np.where(np.arange(size) % period < period // 2, np.arange(size)[::-1] * 2 + 1, 0)
    sums = backend("SegmentReduce", np.full((size, width), 0.1, np.float32), ids, threads=2)
    np.testing.assert_allclose(sums[0], 0.1 * np.sum(ids == 0), rtol=1e-4)


@pytest.mark.large
@pytest.mark.parametrize("reduction", ["sum", "mean"])
@pytest.mark.parametrize("segments", [16, 100_000, 1_500_000])
@pytest.mark.parametrize(("width", "period"), [(1, 16), (1, 2048), (1, 0), (3, 0), (17, 16)])
def test_several_long_segments_do_not_drift(backend, width, period, segments, reduction):
    size = 2_000_000
    ids = np.arange(size) % period * 16 // period if period else segment_ids("uniform", size, 16)
    tenths, indices = np.full((1, width), 0.1, np.float32), np.zeros(size, np.int32)
    out = backend("SegmentReduce", tenths, ids, segments, indices, reduction=reduction, threads=2)
    counts = np.bincount(ids) if reduction == "sum" else np.ones(16)
    np.testing.assert_allclose(out[:16], counts[:, None] * tenths, rtol=1e-4)


@pytest.mark.large
def test_a_bag_of_twenty_million(backend):
    indices, table = np.zeros(20_000_000, np.int32), np.ones((1, 3), np.float32)
    assert np.all(backend("EmbeddingBag", table, indices, [0], threads=2) == 20_000_000)


@pytest.mark.parametrize("width", [1, 3, 35])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("reduction", ["min", "max"])
def test_nan_survives_in_any_position(backend, reduction, dtype, width):
    """Segment i has its NaN, of either sign, in message i."""
    length = 37
    data = normal((length, length, width), dtype)
    data[range(length), range(length), np.arange(length) % width] = np.resize([np.nan, -np.nan], 37)
    ids = np.repeat(np.arange(length), length).reshape(length, length)
    base, given = normal((length, width), dtype, seed=1), {"reduction": reduction}
    for messages, order in ((data, ids), (data.swapaxes(0, 1), ids.T)):
        for call in (
            Call("SegmentReduce", messages, order, **given),
            Call("SegmentReduce", messages, order, empty="extreme", **given),
            Call("ScatterReduce", base, order, messages, **given),
        ):
            assert np.isnan(call.check(backend)).sum() == length
    bags = data.reshape(-1, width), np.arange(ids.size), np.arange(length) * length
    Call("EmbeddingBag", *bags, **given).check(backend)


@pytest.mark.large
@pytest.mark.parametrize("width", [1, 20])
@pytest.mark.parametrize("stray", ["last", "middle"])
@pytest.mark.parametrize("reduction", ["min", "max"])
def test_nan_survives_in_a_long_segment(backend, reduction, stray, width):
    ids, clean = ids_with_one_stray(20_000, stray), normal((20_001, width))
    for place in (0, 511, 512, 8192, 16_385, 19_999):
        data = clean.copy()
        data[place, -1] = np.nan
        out = backend("SegmentReduce", data, ids, reduction=reduction, threads=2)
        assert np.argwhere(np.isnan(out)).tolist() == [[0, width - 1]]


@pytest.mark.parametrize("width", [1, 19])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("reduction", "sign"), [("max", -1), ("min", 1)])
def test_infinity_is_kept_unless_the_start_is_extreme(backend, reduction, sign, dtype, width):
    data = np.full((3, width), sign * np.inf, dtype)
    extreme = sign * float(ml_dtypes.finfo(dtype).max)
    for ids in ([0, 0, 2], [2, 0, 2]):
        kept = backend("SegmentReduce", data, ids, reduction=reduction)
        assert kept[:, -1].tolist() == [sign * np.inf, 0, sign * np.inf]
        started = backend("SegmentReduce", data, ids, reduction=reduction, empty="extreme")
        assert np.all(started.astype(np.float64) == extreme)


@pytest.mark.parametrize("width", [1, 19])
@pytest.mark.parametrize("reduction", ["sum", "prod", "max", "mean"])
def test_what_is_left_out_cannot_spoil_the_result(backend, reduction, width):
    data = np.tile(np.float32([[np.nan], [2], [np.inf], [3]]), width)
    weights, given = np.float32([np.nan, 1, 0, 1]), {"reduction": reduction}
    padded = data, [0, 1, -4, 3], [0, 3], weights
    for call in (
        Call("SegmentReduce", data, [-1, 1, -9, 0], 2, None, weights, negative_ids="drop", **given),
        Call("ScatterReduce", data, [2, 0], data[[1, 3]], include_self=0, **given),
        Call("EmbeddingBag", *padded, padding_idx=0, **given),
    ):
        assert np.isfinite(call.check(backend)).all()


@pytest.mark.parametrize("dtype", INDEX_TYPES, ids=str)
def test_integer_sums_wrap_and_means_round_toward_zero(backend, dtype):
    top = np.iinfo(dtype).max
    assert backend("SegmentReduce", np.array([top, 2], dtype), [0, 0]) == -top
    data = np.array([-7, 0, 7, 0, top - 2, 0, -top - 1], dtype)
    means = backend("SegmentReduce", data, [0, 0, 1, 1, 2, 2, 3], reduction="mean")
    assert means.tolist() == [-3, 3, (top - 2) // 2, -top - 1]


@pytest.mark.parametrize("dtype", SEGMENT_TYPES, ids=str)
@pytest.mark.parametrize("rank", [0, 1, 2, 3])
def test_ids_cover_any_prefix_of_the_data(backend, rank, dtype):
    data = numbers((2, 3, 4), dtype)
    ids = segment_ids("uniform", np.prod(data.shape[:rank], dtype=int), 5).reshape(
        data.shape[:rank]
    )
    for weights in (None, *(numbers(data.shape[:axes], dtype, 1) for axes in range(4))):
        Call("SegmentReduce", data, ids, 5, None, weights).check(backend)
    Call("ScatterReduce", numbers((5, *data.shape[rank:]), dtype), ids, data).check(backend)


def test_no_segments_at_all(backend):
    nothing, rows = np.zeros(0, np.int64), normal((3, 2))
    for call in (
        Call("SegmentReduce", rows[:0], nothing),
        Call("SegmentReduce", rows[:0], nothing, 0, nothing),
        Call("SegmentReduce", rows, [-1, -2, -1], negative_ids="drop"),
        Call("SegmentReduce", rows, [-1, -2, -1], 0, negative_ids="drop"),
        Call("ScatterReduce", rows[:0], nothing, rows[:0]),
        Call("EmbeddingBag", rows, nothing, nothing),
        Call("EmbeddingBag", rows, nothing, [0], include_last_offset=1),
        Call("SegmentSoftmax", rows[:0], nothing),
    ):
        assert call.check(backend)[0].shape == (0, 2)


def test_the_last_offset_may_leave_indices_over(backend):
    Call("EmbeddingBag", normal((4, 3)), [3, 1, 0, 2], [0, 1, 3], include_last_offset=1).check(
        backend
    )


@pytest.mark.parametrize("pattern", ["sorted", "uniform"])
def test_scatter_changes_its_base_only_when_bound_to_it(backend, pattern):
    base, ids, data = normal((50, 9)), segment_ids(pattern, 80, 50), normal((80, 9), seed=1)
    for given in ({}, {"reduction": "mean"}, {"reduction": "max", "include_self": 0}):
        call, state = Call("ScatterReduce", base.copy(), ids, data, **given), base.copy()
        call.check(backend)
        np.testing.assert_array_equal(call.inputs[0], base)
        call.check_outputs([backend.run_into(state, "ScatterReduce", state, ids, data, **given)])


@pytest.mark.parametrize("heads", [1, 4, 19])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_softmax_with_masks_and_huge_scores(backend, dtype, heads):
    top, inf = float(ml_dtypes.finfo(dtype).max), np.inf
    pairs = [[-inf, 3], [-inf, -inf], [top, top], [-top, -top], [top, -top], [np.nan, 1], [1, inf]]
    answers = [[0, 1], [np.nan] * 2, [0.5, 0.5], [0.5, 0.5], [1, 0], [np.nan] * 2, [np.nan] * 2]
    scores, ids = normal((14, heads), dtype), np.repeat(np.arange(7), 2)
    scores[:, -1] = np.ravel(pairs)
    for order in (np.arange(14), np.random.default_rng(0).permutation(14)):
        (out,) = Call("SegmentSoftmax", scores[order], ids[order]).check(backend)
        np.testing.assert_array_equal(out[:, -1].astype(float), np.ravel(answers)[order])


@pytest.mark.large
@pytest.mark.parametrize("stray", ["last", "middle"])
def test_softmax_of_a_huge_segment_loses_no_terms(backend, stray):
    ids = ids_with_one_stray(3_000_000, stray)
    scores = np.full(ids.size, -1, np.float32)
    scores[0] = 0
    first = backend("SegmentSoftmax", scores, ids, threads=2)[0]
    assert first == pytest.approx(1 / (1 + 2_999_999 / np.e), rel=1e-5, abs=0)


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["sorted", "uniform"])
def test_more_than_two_billion_elements(backend, pattern):
    rows, width, segments = 2**22 + 5, 512, 1000
    ids, column = segment_ids(pattern, rows, segments), np.arange(rows) % 7 - 3
    data = np.empty((rows, width), np.float16)
    data[:] = column[:, None].astype(np.float16)
    assert data.size > 2**31
    sums = backend("SegmentReduce", data, ids, threads=2)
    assert np.all(sums == np.bincount(ids, column)[:, None].astype(np.float16))
    bags = backend("EmbeddingBag", data, [rows - 1, 0, -2], [0, 1])
    assert np.all(bags == np.array([[column[-1]], [column[0] + column[-2]]]))
    backend.run_into(data, "Relu", data, threads=2)
    assert np.all(data[:, -1] == np.maximum(column, 0))


@pytest.mark.slow
def test_an_output_of_more_than_two_billion_elements(backend):
    out = np.full((2**22 + 5, 512), 9, np.float16)
    ids = np.array([len(out) - 1, 0, len(out) - 1])
    backend.run_into(out, "SegmentReduce", np.ones((3, 512), np.float16), ids, threads=2)
    assert np.all(out[0] == 1) and np.all(out[-1] == 2) and not out[1:-1].view(np.uint16).any()


@pytest.mark.parametrize("rows", [2, 100_000])
@pytest.mark.parametrize("width", [1, 4, 40])
def test_large_base_does_not_swallow_small_messages(backend, rows, width):
    base, ids = np.full((rows, width), 2**25, np.float32), np.arange(2000) % 2 * (rows - 1)
    out = backend("ScatterReduce", base, ids, np.ones((2000, width), np.float32))
    np.testing.assert_array_equal(out[[0, -1]], 2**25 + 1000)


@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize("width", [1, 3, 40])
def test_product_is_taken_in_order_from_the_base(backend, width, is_sorted):
    """In any other order these overflow or vanish. Powers of two keep every step exact."""
    factors = [[2.0**4] * 45, [2.0**4] * 45, [2.0**-4] * 50, [2.0**100, 2.0**-100] * 3000]
    ids = np.repeat(range(4), list(map(len, factors)))
    data = np.repeat(np.float32(np.concatenate(factors))[:, None], width, 1)
    if not is_sorted:
        ids = 3 - ids
    base, expected = np.float32([0, 2.0**-100, 2.0**100, 1]), np.array([0, 2.0**80, 2.0**-100, 1])
    step = 1 if is_sorted else -1
    out = backend("ScatterReduce", np.tile(base[::step, None], width), ids, data, reduction="prod")
    np.testing.assert_array_equal(out, np.tile(expected[::step, None], width))
