"""Each CPU strategy for segments, forced onto inputs that would not choose it."""

import re

import numpy as np
import pytest

from tests.ops.segment_calls import SEGMENT_OPERATORS, Layout, segment_call
from tests.support.arrays import ID_PATTERNS, normal
from tests.support.backends import Backend
from tests.support.sessions import RUNTIME_ERRORS, bare_model, node_graph, session_options

STRATEGIES = ["runs", "in_output", "tables", "sort"]


@pytest.fixture
def fresh(cpu):
    """It has no sessions that were made under another setting."""
    if "cuda" in (cpu.library or ""):
        pytest.skip("these are the CPU's strategies")
    return Backend(library=cpu.library)


def strategies_taken(backend, capfd, ids, count, width):
    inputs = [normal((len(ids), width)), ids, np.array(count)]
    options = session_options()
    options.log_severity_level = 0
    session = backend.session(bare_model(node_graph("SegmentReduce", inputs, {})), options=options)
    session.run(None, {f"in{i}": array for i, array in enumerate(inputs)})
    return re.findall(r"SegmentReduce strategy: (\w+)", capfd.readouterr().err)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("pattern", ID_PATTERNS)
def test_forced_strategy_is_right(fresh, monkeypatch, strategy, pattern):
    monkeypatch.setenv("ORT_EXT_STRATEGY", strategy)
    for seed, layout in enumerate([Layout(700, 20, (3,)), Layout(600, 900, (2, 17))] * 2):
        for op in SEGMENT_OPERATORS:
            segment_call(op, pattern, layout, seed).check(fresh)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_forced_strategy_is_taken(fresh, monkeypatch, capfd, strategy):
    monkeypatch.setenv("ORT_EXT_STRATEGY", strategy)
    assert strategies_taken(fresh, capfd, np.arange(100) // 3, 40, 8) == [strategy]


@pytest.mark.parametrize(
    ("ids", "count", "width", "expected"),
    [
        (np.arange(5000) // 3, 2000, 16, ["runs"]),
        (np.arange(5000) % 7, 7, 16, ["tables"]),
        (np.arange(5000) * 7919 % 50_000, 50_000, 16, ["in_output"]),
        (np.arange(5000) * 7 % 1000, 1000, 128, ["sort"]),
        (np.where(np.arange(5000) == 4321, 0, np.arange(5000) // 5), 1000, 128, ["runs", "sort"]),
    ],
)
def test_strategy_follows_the_input(fresh, capfd, ids, count, width, expected):
    assert strategies_taken(fresh, capfd, ids, count, width) == expected


def test_unknown_strategy_is_refused(fresh, monkeypatch):
    monkeypatch.setenv("ORT_EXT_STRATEGY", "magic")
    with pytest.raises(RUNTIME_ERRORS, match="ORT_EXT_STRATEGY is 'magic', but must be runs"):
        fresh("SegmentReduce", normal((3, 2)), np.arange(3))
