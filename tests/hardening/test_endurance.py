"""Many threads, many sessions and many runs: right results and flat memory."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.calls import Call
from tests.support.samples import ELEMENTWISE, OPERATORS, sample
from tests.support.sessions import (
    RUNTIME_ERRORS,
    bare_model,
    feeds_of,
    node_graph,
    run,
    session_options,
)

FAMILIES = ["Mish", *(op for op in OPERATORS if op not in ELEMENTWISE)]


class HeapStatistics(ctypes.Structure):
    """glibc's struct mallinfo2."""

    _fields_ = (("fields", ctypes.c_size_t * 10),)


def heap_bytes():
    """Bytes in use. The resident size would hide a leak for as long as it fits in freed memory."""
    gc.collect()
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = HeapStatistics
    fields = mallinfo2().fields
    mapped, allocated = fields[4], fields[7]
    return mapped + allocated


def growth(step, count):
    """How much the heap grows over `count` steps, once a few have warmed it up."""
    for i in range(count // 20):
        step(i)
    before = heap_bytes()
    for i in range(count):
        step(i)
    return heap_bytes() - before


def spoilt(call):
    """The same call with a last id that is out of range."""
    ids = call.inputs[1].copy()
    ids[-1] = 2**40
    return Call(call.op, call.inputs[0], ids, *call.inputs[2:], **call.attributes)


def bits(outputs):
    return [output.tobytes() for output in outputs]


@pytest.mark.parametrize("op", FAMILIES)
def test_eight_threads_share_a_session(cpu, op):
    calls = [sample(op, rows=rows, seed=rows) for rows in (2, 9, 70, 600, 601, 3000, 9000, 20_000)]
    session = cpu.node_session(op, *calls[0].inputs, threads=3, **calls[0].attributes)
    answers = [bits(call.check(cpu)) for call in calls]

    def work(thread):
        for turn in range(thread, thread + 24):
            call, answer = calls[turn % 8], answers[turn % 8]
            if op.startswith(("Segment", "Scatter", "Embedding")) and turn % 3 == 0:
                with pytest.raises(RUNTIME_ERRORS, match=f"{op}: .* is {2**40}"):
                    run(session, feeds_of(spoilt(call).inputs))
            assert bits(run(session, feeds_of(call.inputs))) == answer

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_a_thousand_sessions(cpu):
    calls = [sample(op) for op in FAMILIES]
    models = [bare_model(node_graph(call.op, call.inputs, call.attributes)) for call in calls]
    answers = [bits(call.check(cpu)) for call in calls]

    def step(i):
        i %= len(calls)
        assert bits(run(cpu.session(models[i]), feeds_of(calls[i].inputs))) == answers[i]

    assert growth(step, 1000) < 1000 * 64


def test_a_hundred_thousand_runs_with_errors_among_them(cpu):
    """With no arena, scratch that a failed run kept would show at once."""
    jobs = []
    for op in ("SegmentReduce", "ScatterReduce", "EmbeddingBag", "SegmentSoftmax"):
        call, options = sample(op), session_options()
        options.enable_cpu_mem_arena = False
        model = bare_model(node_graph(op, call.inputs, call.attributes))
        feeds = feeds_of(call.inputs), feeds_of(spoilt(call).inputs)
        jobs.append((cpu.session(model, options=options), *feeds, bits(call.check(cpu))))

    def step(i):
        session, good, bad, answer = jobs[i % len(jobs)]
        if i % 7 == 0:
            with pytest.raises(RUNTIME_ERRORS, match=str(2**40)):
                session.run(None, bad)
        else:
            assert bits(session.run(None, good)) == answer

    assert growth(step, 100_000) < 100_000
