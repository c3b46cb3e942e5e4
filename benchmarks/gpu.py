"""Times the CUDA kernels beside PyTorch and a copy. `make gpu-check` builds the library for it.

The tensors stay on the device. A time is that of many runs on one stream, divided by their number,
so it includes launches and the kernels' waits, but not the runtime's own cost of a run.
"""

import argparse
import ctypes
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.activation_peers import BACKWARD, FORWARD, IN_TORCH
from benchmarks.harness import _sample, disagreement
from benchmarks.runtime import Array, make_array
from benchmarks.segments import DISTRIBUTIONS, make_ids
from tests.support.backends import Backend
from tests.support.calls import Call

COPY_SHARE_GOAL = 0.9
GATHER_RATIO_GOAL = 2.0
DISAGREES = "DISAGREES"
TENSOR_BYTES = 1 << 28  # Several times any cache.


@dataclass(frozen=True)
class Case:
    name: str
    call: Call
    peer: Callable[..., Any] | None
    """Takes the call's inputs as tensors."""
    copy_share_goal: float = 0
    ratio_goal: float = 0


def _elementwise(tensor_bytes: int) -> Iterator[Case]:
    for dtype in ("float32", "float16", "bfloat16"):
        x = make_array((1, 64, tensor_bytes // 64 // np.dtype(dtype).itemsize), dtype, scale=2)
        dy, alpha = np.roll(x, 1), np.linspace(0.5, 2, 64).astype(dtype).reshape(1, 64, 1)
        for activation, forward in FORWARD.items():
            inputs = [x, alpha] if activation == "Snake" else [x]
            for op, arrays, formula in (
                (activation, inputs, forward),
                (f"{activation}Grad", [dy, *inputs], BACKWARD[activation]),
            ):
                peer = partial(_in_torch, op) if op in IN_TORCH else partial(formula, torch)
                yield Case(f"{op} {dtype}", Call(op, *arrays), peer, COPY_SHARE_GOAL)
        update = Call("DenseUpdate", x, dy, mode="add")
        yield Case(f"DenseUpdate {dtype}", update, torch.add, COPY_SHARE_GOAL)
    codes = np.resize(np.arange(251, dtype=np.uint8), tensor_bytes // 4)
    ranges = np.array([-1, 3, -20, 6], np.float32)
    quantized = Call("QuantizedAdd", codes, np.roll(codes, 1), *ranges)
    yield Case("QuantizedAdd", quantized, None, COPY_SHARE_GOAL)


def _in_torch(op: str, *tensors: Any) -> Any:
    return IN_TORCH[op](torch.ops.aten, *tensors, torch.empty_like(tensors[0]))


def _index_add(count: int, data: Any, ids: Any, _: Any, indices: Any = None) -> Any:
    messages = data if indices is None else data.index_select(0, indices)
    return data.new_zeros(count, data.shape[1]).index_add_(0, ids, messages)


def _bag(table: Any, indices: Any, offsets: Any) -> Any:
    return torch.nn.functional.embedding_bag(indices, table, offsets, mode="sum")


def _softmax(count: int, scores: Any, ids: Any, _: Any) -> Any:
    tops = scores.new_zeros(count, scores.shape[1])
    tops.scatter_reduce_(0, ids[:, None].expand_as(scores), scores, "amax", include_self=False)
    powers = (scores - tops[ids]).exp_()
    return powers / _index_add(count, powers, ids, None)[ids]


def _segments(tensor_bytes: int) -> Iterator[Case]:
    for width, messages in (
        (1, tensor_bytes // 32),
        (64, tensor_bytes // 512),
        (512, tensor_bytes // 1024),
    ):
        data = make_array((messages, width))
        for distribution in DISTRIBUTIONS:
            ids, count = make_ids(distribution, messages)
            name, peer = f"{messages} x {width} {distribution}", partial(_index_add, count)
            indices = np.random.default_rng(0).integers(0, messages // 10, messages)
            table = data[: messages // 10]
            gather = Call("SegmentReduce", table, ids, count, indices)
            yield Case(f"sum {name}", Call("SegmentReduce", data, ids, count), peer)
            yield Case(f"gather + sum {name}", gather, peer, ratio_goal=GATHER_RATIO_GOAL)
        bags = Call("EmbeddingBag", table, indices, np.arange(0, messages, 20))
        yield Case(f"EmbeddingBag {messages} x {width}", bags, _bag)
    ids, count = make_ids("uniform", tensor_bytes // 128)
    for heads in (1, 8):
        softmax = Call("SegmentSoftmax", make_array((ids.size, heads)), ids, count)
        yield Case(f"SegmentSoftmax {ids.size} x {heads}", softmax, partial(_softmax, count))


def _sparsemax(x: Any) -> Any:
    ordered = x.sort(descending=True).values
    ranks = torch.arange(1, x.shape[1] + 1, device=x.device)
    return (x - ((ordered.cumsum(1) - 1) / ranks).amax(1, keepdim=True)).relu_()


def _in_top_k(scores: Any, targets: Any) -> Any:
    return (scores > scores.gather(1, targets[:, None])).sum(1) < 5


def _others(tensor_bytes: int) -> Iterator[Case]:
    for length in (64, 1008, 50_000):
        x = make_array((max(tensor_bytes // 16 // length, 1), length))
        shape = f"{len(x)} x {length}"
        yield Case(f"Sparsemax {shape}", Call("Sparsemax", x), _sparsemax)
        yield Case(f"InTopK {shape}", Call("InTopK", x, x.argmax(1), k=5), _in_top_k)
    for features, width in [(5, 32), (27, 128)]:
        x = make_array((max(tensor_bytes // 4 // features // width, 1), features, width))
        name = f"PairwiseDot {len(x)} x {features} x {width}"
        yield Case(name, Call("PairwiseDot", x), lambda x: x @ x.mT)
    keys, _ = make_ids("uniform", tensor_bytes // 64)
    yield Case(f"GroupByWindow {keys.size}", Call("GroupByWindow", keys, window_size=8), None)


@dataclass(frozen=True)
class Timer:
    library: str
    device: torch.device
    repeats: int

    def ours(self, call: Call) -> tuple[list[Array], float]:
        seconds = ctypes.c_double()
        ctypes.CDLL(self.library).OrtExtTimeNextRun(self.repeats, ctypes.byref(seconds))
        return call.run(Backend(library=self.library)), seconds.value

    def peer(self, run: Callable[[], Any]) -> float:
        run()
        self._wait()
        start = time.perf_counter()
        for _ in range(self.repeats):
            run()
        self._wait()
        return (time.perf_counter() - start) / self.repeats

    def tensor(self, array: Array) -> Any:
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name)).to(self.device)

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()


def _row(case: Case, timer: Timer, copy_rate: float) -> tuple[str, str]:
    """A line of the table, and its verdict."""
    outputs, seconds = timer.ours(case.call)
    share = sum(array.nbytes for array in [*case.call.inputs, *outputs]) / seconds / copy_rate
    line, met = f"{case.name:<44}{seconds * 1e6:>9.1f}{share:>9.0%}", share >= case.copy_share_goal
    if case.peer:
        run = partial(case.peer, *map(timer.tensor, case.call.inputs))
        tolerance = {"float16": 2e-2, "bfloat16": 0.2}.get(outputs[0].dtype.name, 1e-3)
        if problem := disagreement(_sample(outputs), run().cpu(), tolerance):
            return f"{case.name}: PyTorch {problem}", DISAGREES
        theirs = timer.peer(run)
        line += f"{theirs * 1e6:>10.1f}{theirs / seconds:>8.2f}"
        met &= theirs / seconds >= case.ratio_goal
    return line, "ok" if met else "misses its goal"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", help="libort_ext_cuda_device.so")
    parser.add_argument(
        "--emulated", action="store_true", help="rehearse on tiny inputs, with no GPU"
    )
    arguments = parser.parse_args()
    device, repeats, size = (
        ("cpu", 1, 1 << 15) if arguments.emulated else ("cuda", 20, TENSOR_BYTES)
    )
    timer = Timer(arguments.library, torch.device(device), repeats)

    source = timer.tensor(make_array((size // 4,)))
    copy = partial(torch.empty_like(source).copy_, source)
    copy_rate = 2 * size / statistics.median(timer.peer(copy) for _ in range(5))
    card = "Emulated: no figure counts" if arguments.emulated else torch.cuda.get_device_name()
    print(f"{card}. A copy reads and writes {copy_rate / 1e9:.0f} GB/s.")
    print(f"{'':<44}{'ours, us':>9}{'of copy':>9}{'torch, us':>10}{'ratio':>8}")
    verdicts: Counter[str] = Counter()
    for group in (_elementwise, _segments, _others):
        for case in group(size):
            line, verdict = _row(case, timer, copy_rate)
            print(f"{line:<82}{verdict}", flush=True)
            verdicts[verdict] += 1
    print(", ".join(f"{verdict}: {count}" for verdict, count in verdicts.items()))
    return 1 if DISAGREES in verdicts else 0


if __name__ == "__main__":
    raise SystemExit(main())
