"""Runs a model before and after optimizing, and compares outputs and times."""

from __future__ import annotations

import ctypes
import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
import onnxruntime

from ort_ext.commands import CommandError

Array = npt.NDArray[Any]
Feeds = Mapping[str, Array]
Outputs = Mapping[str, Any]
OpenSession = Callable[[onnxruntime.SessionOptions], onnxruntime.InferenceSession]

# The largest relative L2 distance allowed between two outputs. Other types must be equal.
TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
TIMING_SECONDS = 0.5


@dataclasses.dataclass(frozen=True)
class Difference:
    output: str
    distance: float
    tolerance: float
    # Whether it is too far only because the original is further from the exact answer.
    is_more_exact: bool = False

    @property
    def is_allowed(self) -> bool:
        return self.distance <= self.tolerance or self.is_more_exact


@dataclasses.dataclass(frozen=True)
class Comparison:
    """With no `differences`, the original differs from itself and cannot be compared.

    `moved` is how far mending alone took each output, if the model was mended.
    """

    differences: list[Difference]
    moved: list[Difference]
    seconds_before: float
    seconds_after: float


def quiet_options(threads: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Errors arrive as exceptions.
    return options


def _to_ort_value(array: Array) -> onnxruntime.OrtValue:
    """Shares the memory of a contiguous `array`."""
    element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    bits = np.asarray(array, order="C").view(f"u{array.itemsize}")
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, element_type)


def _to_numpy(value: onnxruntime.OrtValue) -> Array:
    array = np.empty(value.shape(), onnx.helper.tensor_dtype_to_np_dtype(value.element_type()))
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


def run_on_numbers(session: onnxruntime.InferenceSession, feeds: Feeds) -> list[Array]:
    """`session.run(None, feeds)` for numeric tensors, bfloat16 included, which that refuses."""
    values = {name: _to_ort_value(array) for name, array in feeds.items()}
    return [_to_numpy(value) for value in session.run_with_ort_values(None, values)]


def _runner(session: onnxruntime.InferenceSession, feeds: Feeds) -> Callable[[], list[Any]]:
    ends = [*session.get_inputs(), *session.get_outputs()]
    if all(end.type != "tensor(bfloat16)" for end in ends):
        return lambda: session.run(None, dict(feeds))
    return lambda: run_on_numbers(session, feeds)


def _difference(name: str, expected: Any, actual: Any) -> Difference:
    """Of two tensors, or the worst of two sequences or maps of them."""
    if isinstance(expected, dict) and expected.keys() == actual.keys():
        expected, actual = list(expected.values()), [actual[key] for key in expected]
    if isinstance(expected, list) and len(expected) == len(actual):
        found = (_difference(name, *pair) for pair in zip(expected, actual, strict=True))
        return max(found, key=lambda d: d.distance - d.tolerance, default=Difference(name, 0, 0))
    if isinstance(expected, float):
        expected, actual = np.float32(expected), np.float32(actual)
    if isinstance(expected, list | dict) or np.shape(expected) != np.shape(actual):
        return Difference(name, np.inf, 0)
    tolerance = TOLERANCES.get(np.asarray(actual).dtype.name)
    if tolerance is None:
        return Difference(name, 0 if np.array_equal(expected, actual) else np.inf, 0)
    a, b = np.asarray(expected, np.float64), np.asarray(actual, np.float64)
    finite = np.isfinite(a) & np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return Difference(name, np.inf, tolerance)
    # Scaled first, so that squares neither overflow nor vanish.
    scale = np.abs(a[finite]).max(initial=np.finfo(np.float64).tiny)
    with np.errstate(all="ignore"):
        a, b = a[finite] / scale, b[finite] / scale
        error = np.linalg.norm(a - b)
        return Difference(name, float(error / np.linalg.norm(a)) if error else 0, tolerance)


def _median_seconds(run: Callable[[], Any]) -> float:
    run()
    times: list[float] = []
    while len(times) < 3 or sum(times) < TIMING_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _outputs(label: str, open_session: OpenSession, feeds: Feeds, runs: int) -> list[Outputs]:
    """On one thread, where the runtime's own scatters do not race."""
    try:
        session = open_session(quiet_options(threads=1))
        names = [output.name for output in session.get_outputs()]
        return [dict(zip(names, _runner(session, feeds)(), strict=True)) for _ in range(runs)]
    except Exception as error:  # The runtime's exceptions share no narrower base.
        raise CommandError(f"the {label} model does not run on these inputs: {error}") from error


def compare(
    original: OpenSession,
    optimized: OpenSession,
    feeds: Feeds,
    mended: OpenSession | None = None,
    exact: Callable[[], OpenSession | None] = lambda: None,
) -> Comparison:
    """Compares `optimized` with `mended`, or with `original` if nothing was mended.

    `exact` gives that model in float64, if it can. Only one session lives at a time, so a large
    model is never held twice.
    """
    expected, again = _outputs("original", original, feeds, runs=2)
    repeats = all(_difference(name, expected[name], again[name]).distance == 0 for name in expected)
    moved = []
    if mended is not None:
        (expected,) = _outputs("mended", mended, feeds, runs=1)
        moved = [_difference(name, expected[name], again[name]) for name in expected if repeats]
    (actual,) = _outputs("optimized", optimized, feeds, runs=1)
    differences = [_difference(name, expected[name], actual[name]) for name in expected if repeats]
    if not all(difference.is_allowed for difference in differences) and (wide := exact()):
        (truth,) = _outputs("float64", wide, feeds, runs=1)
        differences = [_judged(d, truth, expected, actual) for d in differences]
    sessions = (each(quiet_options(threads=0)) for each in (original, optimized))
    return Comparison(differences, moved, *(_median_seconds(_runner(s, feeds)) for s in sessions))


def _judged(
    difference: Difference, truth: Outputs, expected: Outputs, actual: Outputs
) -> Difference:
    name = difference.output
    theirs, ours = (
        _difference(name, truth[name], each[name]).distance for each in (expected, actual)
    )
    return dataclasses.replace(
        difference, is_more_exact=not difference.is_allowed and ours < theirs
    )
