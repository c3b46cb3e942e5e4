"""The kernels fit the stack that docs/serving.md asks of a host's threads."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ort_ext.library import describe
from tests.ops.segment_calls import SEGMENT_OPERATORS, segment_call
from tests.ops.test_segment_grid import LARGE, MEDIUM
from tests.support.backends import Backend
from tests.support.samples import OPERATORS, sample

STACK_BYTES = 256 * 1024


def run_every_strategy():
    calls = [
        sample(op, dtype, rows=600) for op in OPERATORS for dtype in (np.float16, np.float64)
    ] + [
        segment_call(op, pattern, layout, seed)
        for op in SEGMENT_OPERATORS
        for pattern in ("sorted_power_law", "uniform")
        for seed, layout in enumerate(MEDIUM + LARGE)
    ]
    for backend in map(Backend, describe()["instruction_sets"]):
        for call in calls:
            call.run(backend)


def test_a_small_stack_is_enough():
    """In a process of its own, since an overflow ends it."""
    assert subprocess.run([sys.executable, "-m", __name__]).returncode == 0


if __name__ == "__main__":
    threading.stack_size(STACK_BYTES)
    ThreadPoolExecutor(1).submit(run_every_strategy).result()
