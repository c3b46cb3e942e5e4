"""What a benchmark case is, and how one is checked and timed."""

import ctypes
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnxruntime

Run = Callable[[], Any]

IDLE_SECONDS = 0.02
"""Long enough for the last contestant's threads to stop spinning."""
MORE_ROUNDS = 2
OVERHEAD_BOUND = 50e-6
"""Below this, a call's fixed cost hides the ratio, and the goal is to be ahead or at the floor."""


@dataclass(frozen=True)
class Settings:
    threads: int
    quick: bool
    peers: frozenset[str]
    """The installed peers that were asked for; a peer named "torch (csr)" belongs to "torch"."""


@dataclass
class Contest:
    """One piece of work. Each peer is a function that sets it up and returns what to time."""

    ours: Run
    peers: Mapping[str, Callable[[], Run]]
    floors: Sequence[Run] = ()
    """Ways to move as many bytes; the fastest counts."""
    goal: float = 2.0
    """The ratio to the fastest peer that meets the goal; 1.15 times the floor meets it too."""
    tolerance: float = 1e-4
    """A peer further from our result than this, relative to the largest value, is not timed."""
    budget: float = 0.025
    """Seconds for each contestant in each round."""


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    set_up: Callable[[], Contest]


@dataclass
class Result:
    group: str
    name: str
    threads: int
    ours: float
    goal: float
    floor: float | None = None
    peers: dict[str, float] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    """Peers that failed or disagreed, with the reason."""

    @property
    def fastest_peer(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        return min(self.peers.values()) / self.ours if self.peers else None

    @property
    def meets_goal(self) -> bool:
        if self.floor is not None and self.ours <= max(1.15 * self.floor, self.floor + 2e-6):
            return True
        if self.ratio is None:
            return False
        is_tiny = min(self.peers.values()) < OVERHEAD_BOUND
        return self.ratio >= (min(1.0, self.goal) if is_tiny else self.goal)


@dataclass(order=True)
class _Timed:
    seconds: float
    run: Run = field(compare=False)


def median_seconds(run: Run, budget: float = 0.05) -> float:
    """Warm up, then call for about `budget` seconds and at least five times, unless very slow."""
    time.sleep(IDLE_SECONDS)
    _repeat(run, budget / 3, 1)
    return statistics.median(_repeat(run, budget, 5))


def _repeat(run: Run, budget: float, at_least: int) -> list[float]:
    times: list[float] = []
    total = 0.0
    while total < budget or (len(times) < at_least and total < 0.5):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
        total += times[-1]
    return times


def _sample(output: Any) -> np.ndarray[Any, Any]:
    """Up to about 100,000 values of the first output of any framework."""
    if isinstance(output, list | tuple):
        output = output[0]
    if isinstance(output, onnxruntime.IOBinding):
        value = output.get_outputs()[0]
        data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
        output = np.frombuffer(data, onnx.helper.tensor_dtype_to_np_dtype(value.element_type()))
    elif hasattr(output, "detach"):
        flat = output.detach().reshape(-1)
        return np.asarray(flat[:: len(flat) // 100_003 + 1].double())
    flat = np.asarray(output).reshape(-1)
    return flat[:: len(flat) // 100_003 + 1].astype(np.float64)


def disagreement(ours: np.ndarray[Any, Any], output: Any, tolerance: float) -> str | None:
    theirs = _sample(output)
    if theirs.shape != ours.shape:
        return "gave another shape"
    error = np.abs(theirs - ours).max(initial=0) / max(np.abs(ours).max(initial=0), 1e-30)
    return None if error <= tolerance else f"differs by {error:.1e}"


def measure(case: Case, settings: Settings) -> Result:
    contest = case.set_up()
    expected = _sample(contest.ours())
    result = Result(case.group, case.name, settings.threads, 0.0, contest.goal)

    def timed(run: Run) -> _Timed:
        return _Timed(median_seconds(run, contest.budget), run)

    ours = timed(contest.ours)
    floor = min(map(timed, contest.floors), default=None)
    fastest = None
    for name, set_up in contest.peers.items():
        if name.partition(" (")[0] not in settings.peers:
            continue
        try:
            run = set_up()
            problem = disagreement(expected, run(), contest.tolerance)
        except Exception as error:  # A peer that lacks the type or the operator.
            problem = f"failed: {str(error).strip().splitlines()[0][:80]}"
        if problem is None:
            peer = timed(run)
            result.peers[name] = peer.seconds
            fastest = min(fastest or peer, peer)
        else:
            result.left_out[name] = problem

    # A shared machine's speed drifts, so those who decide the ratio take turns.
    finalists = [finalist for finalist in (ours, floor, fastest) if finalist]
    rounds = [[timed(finalist.run).seconds for finalist in finalists] for _ in range(MORE_ROUNDS)]
    for finalist, *times in zip(finalists, *rounds, strict=True):
        finalist.seconds = statistics.median([finalist.seconds, *times])
    result.ours, result.floor = ours.seconds, floor.seconds if floor else None
    if fastest and result.fastest_peer:
        result.peers[result.fastest_peer] = fastest.seconds
    if result.left_out and not result.peers:
        print(f"No peer confirms {case.name}: {result.left_out}", file=sys.stderr)
    return result
