"""The smallest inputs that reach each strategy of the CUDA kernels, and both sides of its limits.

They are small enough for the emulated GPU and for compute-sanitizer.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.ops.test_sparsemax import rows_of_every_kind, with_gradient
from tests.support.arrays import normal, numbers, segment_ids
from tests.support.calls import Call
from tests.support.sessions import feeds_of, run

# Around the longest short segment and the size of a chunk, for wide rows and for the narrowest.
WIDE_LENGTHS = [128, 0, 129, 511, 512, 3, 513, 1025, 0, 4700]
NARROW_LENGTHS = [4096, 4097, 0, 16_384, 1, 16_385, 33_000]
SEGMENT_SHAPES = [
    pytest.param(NARROW_LENGTHS, 1, np.float32, id="32-splits"),
    pytest.param(WIDE_LENGTHS + [0] * 3000, 1, np.int64, id="one-lane"),
    pytest.param(NARROW_LENGTHS[:4], 8, np.float16, id="one-packet"),
    pytest.param(WIDE_LENGTHS, 3, np.float64, id="idle-column"),
    pytest.param(WIDE_LENGTHS, 35, np.float32, id="two-tiles"),
    pytest.param(WIDE_LENGTHS, 132, np.float32, id="two-tiles-of-packets"),
]


def ids_of(lengths, shuffled):
    ids = np.repeat(np.arange(len(lengths)), lengths)
    return np.random.default_rng(0).permutation(ids) if shuffled else ids


def shifted(array, elements=1):
    """A copy that starts that far past a 16-byte boundary."""
    memory = np.empty(array.size + 32, array.dtype)
    start = -memory.ctypes.data % 16 // array.itemsize + elements
    memory[start : start + array.size] = array.ravel()
    return memory[start : start + array.size].reshape(array.shape)


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(("lengths", "width", "dtype"), SEGMENT_SHAPES)
def test_short_and_long_segments(backend, lengths, width, dtype, shuffled):
    ids, count = ids_of(lengths, shuffled), len(lengths)
    data, base = numbers((ids.size, width), dtype), numbers((count, width), dtype, 1)
    indices, weights = segment_ids("uniform", ids.size, 50), numbers(ids.size, dtype, 2)
    data[0, 0] = 1e-35  # Too small for a fixed point, so that float32 sums are grouped too.
    Call("SegmentReduce", data, ids, None, reduction="min").check(backend)
    Call("SegmentReduce", data, ids, None, indices).check(backend)
    Call("ScatterReduce", base, ids, data, indices, weights).check(backend)
    if not shuffled:
        offsets, given = np.cumsum([0, *lengths[:-1]]), {"reduction": "mean", "padding_idx": 7}
        Call(
            "EmbeddingBag",
            (data // 2**20 if dtype == np.int64 else data),
            indices,
            offsets,
            **given,
        ).check(backend)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int32])
@pytest.mark.parametrize(("count", "width"), [(3, 1), (5000, 1), (900, 5)])
def test_tallies_whose_cells_fit_a_block_and_do_not(backend, count, width, dtype):
    ids, data = segment_ids("uniform", 3000, count), numbers((3000, width), dtype)
    for reduction in ("sum", "min", "max"):
        Call("SegmentReduce", data, ids, count, reduction=reduction).check(backend)
    Call("SegmentReduce", normal((3000, width)), ids, count, reduction="mean").check(backend)


@pytest.mark.parametrize("scale", [1e-38, 1e-20, 1, 1e38])
@pytest.mark.parametrize("spread", [0, 20, 45, 70, 100, 240])
def test_a_small_segment_keeps_its_digits_beside_a_large_one(backend, scale, spread):
    """Past some spread the sums need a fraction, and then no fixed point will do."""
    data = np.resize([1 / 3, -1 / 7, 1 / 11], (2, 30)) * scale * [[1 / 30], [2.0**-spread / 30]]
    ids = np.repeat([0, 1], 30)
    Call("SegmentReduce", data.astype(np.float32).ravel(), ids, 2).check(backend)


@pytest.mark.parametrize("outlier", [60, 70, 1e30, np.inf, np.nan])
def test_an_outlier_that_the_sample_misses(backend, outlier):
    data, ids = np.full(70_000, 0.75, np.float32), np.arange(70_000) % 3
    data[1] = outlier
    state = np.ones(3, np.float32)
    backend.run_into(state, "ScatterReduce", state, ids, data)
    Call("ScatterReduce", np.ones_like(state), ids, data).check_outputs([state])


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("width", [1, 6])
def test_mostly_empty_outputs_are_filled_first(backend, width, shuffled):
    ids, count = ids_of([1, 2, 0, 1, 5, 64, 200, 3, 130], shuffled) * 100, 900
    ids[ids == 800] = -1
    data, base = normal((ids.size, width), np.float64), normal((count, width), np.float64, 1)
    for reduction in ("sum", "mean", "prod", "max"):
        given = {"reduction": reduction, "negative_ids": "drop"}
        for empty in ("zero", "extreme"):
            Call("SegmentReduce", data, ids, count, empty=empty, **given).check(backend)
        for include_self in (0, 1):
            call = Call("ScatterReduce", base, ids, data, include_self=include_self, **given)
            call.check(backend)
            state = base.copy()
            backend.run_into(state, call.op, state, ids, data, **call.attributes)
            call.check_outputs([state])


@pytest.mark.parametrize("dtype", [np.float32, np.float64], ids=["tallied", "grouped"])
@pytest.mark.parametrize("spacing", [1, 100_000])
@pytest.mark.parametrize(("lengths", "width"), [(NARROW_LENGTHS[:4], 1), (WIDE_LENGTHS, 35)])
def test_softmax_of_short_long_and_dropped_segments(backend, lengths, width, spacing, dtype):
    """The wide spacing makes more segments than messages."""
    for shuffled in (False, True):
        ids = ids_of(lengths, shuffled)
        scores = normal((ids.size, width), dtype, scale=5)
        scores[::3] = -np.inf
        dropped = np.where(ids == len(lengths) - 1, -1, ids * spacing)
        for given in (ids * spacing, dropped):
            Call("SegmentSoftmax", scores, given, negative_ids="drop").check(backend)


def test_a_segment_of_more_pieces_than_chunks(backend):
    size, table = 2048 * 512 + 700, np.arange(3 * 17, dtype=np.int32).reshape(3, 17)
    indices = segment_ids("uniform", size, 3)
    out = backend("EmbeddingBag", table, indices, [0, 100])
    assert out.tolist() == [(np.bincount(bag) @ table).tolist() for bag in np.split(indices, [100])]


def test_a_bad_index_is_named_when_the_bags_are_large(backend):
    call = Call("EmbeddingBag", np.zeros((0, 2**26 + 1), np.float16), [3], [0])
    call.check_refused(backend, "indices[0]", 3)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize(
    ("length", "axis"), [(1032, -1), (2056, -1), (33_000, -1), (33_001, -1), (256, 0), (4200, 0)]
)
def test_sparsemax_rows_for_a_warp_and_for_the_largest_block(backend, length, axis, dtype):
    rows = rows_of_every_kind(length, dtype)[[0, 2, 8] if length > 10_000 else slice(None)]
    for call in with_gradient(np.moveaxis(rows, 1, axis), axis=axis):
        call.check(backend)


@pytest.mark.parametrize("classes", [1032, 1033, 40_000, 40_001])
def test_in_top_k_reads_on_until_it_knows(backend, classes):
    scores = np.tile(np.arange(classes, dtype=np.float32), (4, 1))
    scores[3, -2] = np.inf
    hits = backend("InTopK", scores, [0, classes - 6, classes - 5, classes - 1], k=5)
    assert hits.tolist() == [False, False, True, False]


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("shifts", [(0, 0), (1, 1), (3, 3), (0, 1), (2, 0)])
def test_elementwise_over_several_blocks_at_any_alignment(backend, shifts, dtype):
    x, alpha = normal((3, 5, 701), dtype), normal((5, 1), dtype, 1)
    for call in (Call("Mish", x), Call("Snake", x, alpha), Call("Snake", x, x[0, 0])):
        out = shifted(np.zeros_like(x), shifts[1])
        backend.run_into(out, call.op, shifted(x, shifts[0]), *call.inputs[1:])
        call.check_outputs([out])


def test_rows_that_are_whole_packets_but_misaligned(backend):
    x, ids = normal((40, 8)), segment_ids("uniform", 40, 40)
    for call in (
        Call("ScatterReduce", x, ids, x + 1, None, x + 2),
        *with_gradient(x),
        Call("InTopK", x, ids % 8, k=3),
    ):
        (expected,) = call.check(backend)
        for moved in range(len(call.inputs) + 1):
            *inputs, out = (
                shifted(array) if i == moved and array is not None else array
                for i, array in enumerate([*call.inputs, np.zeros_like(expected)])
            )
            call.check_outputs([backend.run_into(out, call.op, *inputs, **call.attributes)])


@pytest.mark.parametrize("bits", [0, 1, 31, 32, 62, 63])
def test_keys_that_take_one_two_and_three_sorts(backend, bits):
    distinct = numbers(40, np.int64) >> (63 - bits)
    Call("GroupByWindow", distinct[segment_ids("power_law", 900, 40)], window_size=4).check(backend)


def test_concurrent_runs_keep_their_scratch_apart(backend):
    ids = ids_of(WIDE_LENGTHS[:6], shuffled=True)
    calls = [Call("SegmentReduce", normal((ids.size, 20), seed=seed), ids) for seed in range(12)]
    session = backend.node_session("SegmentReduce", *calls[0].inputs)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: run(session, feeds_of(call.inputs)), calls))
    for call, outputs in zip(calls, results, strict=True):
        call.check_outputs(outputs)
