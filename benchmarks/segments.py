"""The segment operators, over widths, sizes, id distributions, reductions and types."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import helper

from benchmarks import peers
from benchmarks.harness import Case, Contest, Run, Settings
from benchmarks.runtime import Array, aligned, make_array, nodes_call, read_and_write_floors
from ort_ext import ops

WIDTHS = (1, 3, 16, 64, 100, 512)
MESSAGES = (500_000, 10_000_000, 10_000, 100)  # A large one first, so torch.compile uses threads.
DISTRIBUTIONS = ("sorted", "uniform", "power-law", "one huge", "mostly empty")
MAX_ELEMENTS = 160_000_000
Peers = dict[str, Callable[[], Run]]


def make_ids(distribution: str, messages: int) -> tuple[Array, int]:
    """Ten messages to a segment on average; in "mostly empty", three segments to a message."""
    rng = np.random.default_rng(0)
    segments = messages * 3 if distribution == "mostly empty" else messages // 10
    ids = rng.integers(0, segments, messages)
    if distribution == "sorted":
        ids.sort()
    elif distribution == "power-law":
        ids = rng.permutation(segments)[(segments ** rng.random(messages)).astype(np.int64) - 1]
    elif distribution == "one huge":
        ids[rng.random(messages) < 0.9] = segments // 2
    return ids, segments


def tolerance_for(dtype: str) -> float:
    return 0.2 if "16" in dtype else 1e-2  # Peers add long segments in sequence, in the type.


@dataclass(frozen=True)
class Reduction:
    distribution: str
    messages: int
    width: int
    gather: bool = False
    reduction: str = "sum"
    dtype: str = "float32"

    def case(self, settings: Settings, prefix: str = "") -> Case:
        order = "sorted" if self.distribution == "sorted" else "unsorted"
        group = f"SegmentReduce, {order}" + " with indices" * self.gather
        name = (
            f"{prefix}{'gather + ' * self.gather}{self.reduction} {self.messages}x{self.width} "
            f"{self.distribution} {self.dtype}"
        )
        return Case(group, name, lambda: self.contest(settings))

    def contest(self, settings: Settings) -> Contest:
        ids, segments = make_ids(self.distribution, self.messages)
        data = make_array((self.messages // (10 if self.gather else 1), self.width), self.dtype)
        feeds = {"data": data, "ids": ids}
        if self.gather:
            feeds["indices"] = np.random.default_rng(2).integers(0, len(data), self.messages)
        indices = "indices" if self.gather else None
        node = ops.segment_reduce(
            "data", "ids", "out", num_segments="n", indices=indices, reduction=self.reduction
        )
        read = sum(array.nbytes for array in feeds.values())
        return Contest(
            nodes_call([node], feeds, settings, {"n": np.array(segments)}),
            {
                **self._stock(feeds, segments, settings),
                **self._torch(list(feeds.values()), segments),
                **self._tensorflow_and_jax(list(feeds.values()), segments),
            },
            read_and_write_floors(read, segments * data[0].nbytes, settings),
            goal=5 if self.gather and self.distribution != "sorted" else 2,
            tolerance=tolerance_for(self.dtype),
        )

    def _stock(self, feeds: dict[str, Array], segments: int, settings: Settings) -> Peers:
        """ScatterND is the runtime's fastest form, but it loses updates on several threads."""
        if self.reduction != "sum" or (settings.threads > 1 and self.messages > 10_000):
            return {}
        zero = helper.make_tensor(
            "", helper.np_dtype_to_tensor_dtype(feeds["data"].dtype), [1], [0]
        )
        constants = {"shape": np.array([segments, self.width]), "last": np.array([-1])}
        nodes = [helper.make_node("Gather", ["data", "indices"], ["rows"])] * self.gather + [
            helper.make_node("ConstantOfShape", ["shape"], ["zeros"], value=zero),
            helper.make_node("Unsqueeze", ["ids", "last"], ["column"]),
        ]
        rows = "rows" if self.gather else "data"
        if settings.threads == 1:
            scatter = helper.make_node(
                "ScatterND", ["zeros", "column", rows], ["y"], reduction="add"
            )
        else:
            nodes.append(helper.make_node("Shape", [rows], ["size"]))
            nodes.append(helper.make_node("Expand", ["column", "size"], ["index"]))
            inputs = ["zeros", "index", rows]
            scatter = helper.make_node("ScatterElements", inputs, ["y"], reduction="add")
        return {"stock": lambda: nodes_call([*nodes, scatter], feeds, settings, constants)}

    def _torch(self, arrays: list[Array], segments: int) -> Peers:
        data, ids, *indices = arrays
        out = np.zeros((segments, self.width), data.dtype)
        if self.width == 1:  # torch has faster loops for vectors.
            data, out = data[:, 0], out[:, 0]
        arguments = (out, data, ids, *indices)
        contestants: Peers = {}
        if self.reduction == "sum":
            contestants["torch (index_add)"] = lambda: peers.torch_call(_index_add, *arguments)
            contestants["torch.compile"] = lambda: peers.compiled_call(_index_add, *arguments)
        scatter = functools.partial(_scatter, {"max": "amax"}.get(self.reduction, self.reduction))
        contestants["torch (scatter)"] = lambda: peers.torch_call(scatter, *arguments)
        if self.distribution == "sorted":
            rows = indices[0] if indices else np.arange(self.messages)
            offsets = np.searchsorted(ids, np.arange(segments))
            contestants["torch (embedding_bag)"] = lambda: bag_call(
                arrays[0], rows, offsets, self.reduction
            )
        return contestants

    def _tensorflow_and_jax(self, arrays: list[Array], segments: int) -> Peers:
        is_sorted = self.distribution == "sorted"

        def tensorflow(tf: Any, data: Any, ids: Any, indices: Any = None) -> Any:
            if is_sorted and indices is not None and self.reduction != "max":
                return getattr(tf.sparse, f"segment_{self.reduction}")(data, indices, ids, segments)
            rows = data if indices is None else tf.gather(data, indices)
            if is_sorted and arrays[1][-1] == segments - 1:
                return getattr(tf.math, f"segment_{self.reduction}")(rows, ids)
            return getattr(tf.math, f"unsorted_segment_{self.reduction}")(rows, ids, segments)

        def jax(jax: Any, data: Any, ids: Any, indices: Any = None) -> Any:
            rows = data if indices is None else data[indices]
            options = {"num_segments": segments, "indices_are_sorted": is_sorted}
            if self.reduction == "max":
                top = jax.ops.segment_max(rows, ids, **options)
                return jax.numpy.where(top == -np.inf, 0, top)
            total = jax.ops.segment_sum(rows, ids, **options)
            if self.reduction == "sum":
                return total
            return total / jax.ops.segment_sum(rows[:, :1] * 0 + 1, ids, **options).clip(1)

        return {
            "TensorFlow": lambda: peers.tensorflow_call(tensorflow, *arrays),
            "JAX": lambda: peers.jax_call(jax, *arrays),
        }


def _index_add(torch: Any, out: Any, data: Any, ids: Any, indices: Any = None) -> Any:
    return out.zero_().index_add_(
        0, ids, data if indices is None else data.index_select(0, indices)
    )


def _scatter(how: str, torch: Any, out: Any, data: Any, ids: Any, indices: Any = None) -> Any:
    rows = data if indices is None else data.index_select(0, indices)
    index = ids if rows.dim() == 1 else ids[:, None].expand_as(rows)
    return out.zero_().scatter_reduce_(0, index, rows, how, include_self=how == "sum")


def bag_call(table: Array, indices: Array, offsets: Array, mode: str, *weights: Array) -> Run:
    def bag(torch: Any, table: Any, indices: Any, offsets: Any, weights: Any = None) -> Any:
        functional = torch.nn.functional
        return functional.embedding_bag(
            indices, table, offsets, mode=mode, per_sample_weights=weights
        )

    return peers.torch_call(bag, table, indices, offsets, *weights)


def _embedding_bag(
    settings: Settings, rows: int, width: int, messages: int, mode: str, dtype: str
) -> Contest:
    ids, bags = make_ids("sorted", messages)
    feeds = {
        "table": aligned(make_array((rows, width), dtype)),  # As frameworks keep their weights.
        "indices": np.random.default_rng(2).integers(0, rows, messages),
        "offsets": np.searchsorted(ids, np.arange(bags)),
    }
    if mode == "weighted":
        feeds["weights"], mode = make_array([messages], dtype), "sum"
    weights = "weights" if "weights" in feeds else None
    node = ops.embedding_bag("table", "indices", "offsets", "out", weights=weights, reduction=mode)
    table, indices, offsets, *rest = feeds.values()

    return Contest(
        nodes_call([node], feeds, settings),
        {"torch": lambda: bag_call(table, indices, offsets, mode, *rest)},
        goal=1.2,
        tolerance=tolerance_for(dtype),
    )


def _softmax(settings: Settings, distribution: str, messages: int, width: int) -> Contest:
    ids, segments = make_ids(distribution, messages)
    scores = make_array((messages, width))

    def pyg(_: Any, scores: Any, ids: Any) -> Any:
        from torch_geometric.utils import softmax

        return softmax(scores, ids, num_nodes=segments)

    node = ops.segment_softmax("scores", "ids", "out", num_segments="n")
    return Contest(
        nodes_call([node], {"scores": scores, "ids": ids}, settings, {"n": np.array(segments)}),
        {"PyG": lambda: peers.torch_call(pyg, scores, ids)},
        goal=3,
        tolerance=1e-2,
    )


def _scatter_reduce(settings: Settings, messages: int, width: int) -> Contest:
    ids, segments = make_ids("uniform", messages)
    feeds = {
        "base": make_array((segments, width)),
        "ids": ids,
        "data": make_array((messages, width)),
    }
    arrays = feeds.values()
    return Contest(
        nodes_call([ops.scatter_reduce(*feeds, "out")], feeds, settings),
        {
            "torch": lambda: peers.torch_call(lambda _, b, i, d: b.index_add(0, i, d), *arrays),
            "JAX": lambda: peers.jax_call(lambda _, b, i, d: b.at[i].add(d), *arrays),
        },
    )


def _reductions(quick: bool) -> Iterator[Reduction]:
    if quick:
        for distribution, gather in itertools.product(("sorted", "uniform"), (False, True)):
            yield Reduction(distribution, 500_000, 64, gather)
        return
    for gather, messages, width, distribution in itertools.product(
        (False, True), MESSAGES, WIDTHS, DISTRIBUTIONS
    ):
        if (messages, width) == (500_000, 512):
            messages = 100_000
        if messages * width * (3 if distribution == "mostly empty" else 1) <= MAX_ELEMENTS:
            yield Reduction(distribution, messages, width, gather)
    variants = [("max", "float32"), ("mean", "float32")]
    variants += [("sum", dtype) for dtype in ("float16", "bfloat16", "float64", "int32")]
    for (reduction, dtype), width, distribution, gather in itertools.product(
        variants, (1, 64), ("sorted", "uniform"), (False, True)
    ):
        yield Reduction(distribution, 500_000, width, gather, reduction, dtype)
    for (reduction, dtype), width in itertools.product(variants[:3], (3, 16)):
        yield Reduction("mostly empty", 500_000, width, False, reduction, dtype)


UNTUNED = [
    Reduction("uniform", 77_777, 7),
    Reduction("power-law", 2_345_678, 2, reduction="max"),
    Reduction("sorted", 333_333, 24, reduction="mean"),
    Reduction("power-law", 123_456, 200, gather=True),
    Reduction("uniform", 31_415, 1433, gather=True, reduction="mean"),
    Reduction("one huge", 1_234_567, 33),
]
"""Sizes that no kernel was tuned on."""


def cases(settings: Settings) -> Iterator[Case]:
    yield from (reduction.case(settings) for reduction in _reductions(settings.quick))
    bags = [(50_000, 64, 500_000, "sum", "float32")]
    softmaxes = [("uniform", 500_000, 4)]
    scatters = [(500_000, 64)]
    if not settings.quick:
        yield from (reduction.case(settings, "untuned ") for reduction in UNTUNED)
        bags += [(50_000, 64, 500_000, mode, "float32") for mode in ("mean", "max", "weighted")]
        bags += [(50_000, 64, 500_000, "sum", dtype) for dtype in ("float16", "bfloat16")]
        bags += [(50_000, width, 200_000, "sum", "float32") for width in (3, 16, 100, 512)]
        bags += [(rows, 64, 200_000, "sum", "float32") for rows in (1_000, 4_000_000)]
        bags += [(50_000, 64, messages, "sum", "float32") for messages in (100, 10_000)]
        softmaxes = list(itertools.product(DISTRIBUTIONS, (10_000, 500_000), (1, 4, 8)))
        softmaxes += [("uniform", 5_000_000, 4), ("uniform", 200_000, 64)]
        scatters += [(10_000, 16), (500_000, 3)]
    for bag in bags:
        name = "bag {3} {2} of {0}x{1} {4}".format(*bag)
        yield Case("EmbeddingBag", name, functools.partial(_embedding_bag, settings, *bag))
    for softmax in softmaxes:
        name = "softmax {1}x{2} {0}".format(*softmax)
        yield Case("SegmentSoftmax", name, functools.partial(_softmax, settings, *softmax))
    for scatter in scatters:
        name = "scatter {}x{}".format(*scatter)
        yield Case("ScatterReduce", name, functools.partial(_scatter_reduce, settings, *scatter))
