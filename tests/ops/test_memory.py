"""Under a memory cap: absurd sizes are refused, and scratch follows the number of messages."""

import numpy as np
import pytest

from tests.support.arrays import normal, numbers, segment_ids
from tests.support.calls import Call
from tests.support.memory import MEGABYTE, run_capped
from tests.support.sessions import RUNTIME_ERRORS

pytestmark = pytest.mark.large
X = normal((3, 2))
SCRATCH_BYTES_PER_MESSAGE = 48


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        *(
            (call, str(value))
            for value in (2**31, 2**32, 2**62, 2**63 - 1)
            for call in (
                Call("SegmentReduce", X, [0, value, 1]),
                Call("SegmentReduce", X, [0, 1, value], negative_ids="drop"),
                Call("SegmentReduce", X, [0, 1, 1], value),
                Call("SegmentReduce", X, [0, 1, 1], -value),
                Call("SegmentSoftmax", X, [0, value, 1]),
                Call("SegmentSoftmax", X, [0, 1, 1], value),
                Call("ScatterReduce", X, [0, value, 1], X),
                Call("EmbeddingBag", X, [0, 1], [0, value]),
            )
        ),
        (Call("SegmentReduce", X, np.int32([0, 2**31 - 1, 1])), str(2**31 - 1)),
        (Call("EmbeddingBag", X, [0, 1], [0, 2, 1]), "offsets"),
        (Call("SegmentReduce", X, [0, 1, 1], 2**31 - 1), "(memory|alloc)"),
    ],
)
def test_absurd_sizes_are_refused(cpu, call, cause):
    with pytest.raises(RUNTIME_ERRORS, match=f"{call.op}: .*{cause}"):
        run_capped(cpu, call, 64 * MEGABYTE)


@pytest.mark.parametrize(
    "call",
    [
        Call("SegmentSoftmax", X, [2**31 - 2, 0, 2**31 - 2]),
        Call("SegmentSoftmax", X, [0, 0, 1], 2**31 - 1),
        Call("GroupByWindow", [2**63 - 1, -(2**63), 0, 2**31], window_size=2**62),
    ],
)
def test_memory_follows_the_elements_and_not_their_values(cpu, call):
    call.check_outputs(run_capped(cpu, call, 64 * MEGABYTE))


@pytest.mark.parametrize("pattern", ["sorted", "uniform", "power_law"])
def test_gathered_messages_are_never_stored(cpu, pattern):
    size, nodes, width = 2_000_000, 20_000, 64
    ids, sources = segment_ids(pattern, size, nodes), segment_ids("uniform", size, nodes, seed=1)
    ones, weights = np.ones((nodes, width), np.float32), np.full(size, 2, np.float32)
    call = Call("SegmentReduce", ones, ids, nodes, sources, weights)
    (out,) = run_capped(cpu, call, size * SCRATCH_BYTES_PER_MESSAGE + 2 * ones.nbytes)
    assert np.all(out == 2 * np.bincount(ids, minlength=nodes)[:, None])


def test_grouping_takes_a_few_words_an_element(cpu):
    keys = numbers(1_000_000, np.int64)
    outputs_and_their_copies = 6 * keys.nbytes
    cap = outputs_and_their_copies + keys.size * SCRATCH_BYTES_PER_MESSAGE
    order, _, _ = run_capped(cpu, Call("GroupByWindow", keys, window_size=3), cap)
    np.testing.assert_array_equal(order, np.argsort(keys))


def test_running_out_of_scratch_is_an_error(cpu):
    call = Call("GroupByWindow", numbers(20_000_000, np.int64), window_size=3)
    with pytest.raises(RUNTIME_ERRORS, match=r"GroupByWindow: .*(memory|alloc)"):
        run_capped(cpu, call, 16 * MEGABYTE)
