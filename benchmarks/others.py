"""Sparsemax, InTopK, QuantizedAdd, DenseUpdate and GroupByWindow."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import helper

from benchmarks import peers
from benchmarks.harness import Case, Contest, Run, Settings
from benchmarks.runtime import make_array, negation, nodes_call
from ort_ext import ops

Shape = tuple[int, ...]


def _sparsemax(settings: Settings, shape: Shape, axis: int, rows: str, dtype: str) -> Contest:
    """The yardstick is the runtime's Softmax, which is another function: nothing is compared."""
    x = make_array(shape, dtype, scale=0.001 if rows == "flat" else 1)
    if rows == "sorted":
        x = np.sort(make_array(shape, dtype, scale=0.1), axis)
    softmax = helper.make_node("Softmax", ["x"], ["y"], axis=axis)
    return Contest(
        nodes_call([ops.sparsemax("x", "y", axis=axis)], {"x": x}, settings),
        {"stock (Softmax)": lambda: nodes_call([softmax], {"x": x}, settings)},
        goal=1 / 1.25,
        tolerance=np.inf,
    )


def _sparsemax_gradient(settings: Settings, shape: Shape) -> Contest:
    feeds = {"dy": make_array(shape), "y": np.maximum(make_array(shape, seed=2) - 1, 0)}

    def formula(m: Any, dy: Any, y: Any) -> Any:
        mean = m.where(y > 0, dy, 0).sum(-1) / (y > 0).sum(-1).astype(dy.dtype)
        return m.where(y > 0, dy - mean[:, None], 0)

    return Contest(
        nodes_call([ops.sparsemax_grad("dy", "y", "dx")], feeds, settings),
        {"JAX": lambda: peers.jax_call(lambda jax, *a: formula(jax.numpy, *a), *feeds.values())},
        [negation(3 * feeds["y"].nbytes, settings)],
    )


def _in_top_k(settings: Settings, shape: Shape, targets: str) -> Contest:
    scores = make_array(shape)
    chosen = np.random.default_rng(0).integers(0, shape[1], shape[0])
    if targets == "hits":
        chosen = np.where(np.arange(shape[0]) % 10 == 0, chosen, scores.argmax(1))
    feeds = {"scores": scores, "targets": chosen}

    def tensorflow(tf: Any, scores: Any, targets: Any, k: Any) -> Any:
        return tf.raw_ops.InTopKV2(predictions=scores, targets=targets, k=k)

    return Contest(
        nodes_call([ops.in_top_k("scores", "targets", "hits", k=5)], feeds, settings),
        {"TensorFlow": lambda: peers.tensorflow_call(tensorflow, scores, chosen, np.array(5))},
        goal=2 if targets == "hits" else 1,
    )


def _quantized_add(settings: Settings, x_shape: Shape, y_shape: Shape) -> Contest:
    rng = np.random.default_rng(0)
    x, y = (rng.integers(0, 256, shape, np.uint8) for shape in (x_shape, y_shape))
    limits = {"min_x": -1.0, "max_x": 3.0, "min_y": 0.0, "max_y": 6.0}

    def tensorflow() -> Run:
        import tensorflow as tf

        codes = {name: tf.bitcast(array, tf.quint8) for name, array in {"x": x, "y": y}.items()}
        ranges = {name: tf.constant(limit) for name, limit in limits.items()}
        return lambda: tf.bitcast(tf.raw_ops.QuantizedAdd(**codes, **ranges)[0], tf.int32)

    node = ops.quantized_add("x", "y", *limits, "z", "min_z", "max_z")
    constants = {name: np.array(limit, np.float32) for name, limit in limits.items()}
    moved = x.size + y.size + 4 * np.broadcast(x, y).size
    return Contest(
        nodes_call([node], {"x": x, "y": y}, settings, constants),
        {"TensorFlow": tensorflow},
        [negation(moved, settings)],
        tolerance=1e-3,
    )


def _dense_update(settings: Settings, size: int, dtype: str) -> Contest:
    feeds = {"params": make_array([size], dtype), "update": make_array([size], dtype, seed=2)}
    arrays = [*feeds.values(), np.zeros(size, dtype)]
    add = helper.make_node("Add", list(feeds), ["out"])
    return Contest(
        nodes_call([ops.dense_update("params", "update", "out", mode="add")], feeds, settings),
        {
            "stock": lambda: nodes_call([add], feeds, settings),
            "torch": lambda: peers.torch_call(lambda t, a, b, out: t.add(a, b, out=out), *arrays),
        },
        [negation(3 * arrays[0].nbytes, settings)],
        tolerance=1e-2,
    )


def _group_by_window(settings: Settings, count: int, keys_are: str) -> Contest:
    rng = np.random.default_rng(0)
    values = np.arange(100) if keys_are == "small" else rng.integers(-(2**63), 2**63 - 1, 1000)
    keys = rng.choice(values, count)

    def tensorflow() -> Run:
        import tensorflow as tf

        table = tf.constant(keys)
        windows = tf.data.Dataset.range(count).group_by_window(
            lambda position: table[position], lambda _, window: window.batch(32), 32
        )
        return windows.unbatch().batch(count).get_single_element

    node = ops.group_by_window("keys", "order", "offsets", "window_keys", window_size=32)
    return Contest(
        nodes_call([node], {"keys": keys}, settings),
        {"TensorFlow": tensorflow},
        goal=10,
        tolerance=0,
    )


def cases(settings: Settings) -> Iterator[Case]:
    table = (1024, 1008)
    grids: dict[str, tuple[Any, list[tuple[Any, ...]]]] = {
        "Sparsemax": (
            _sparsemax,
            [(table, -1, rows, "float32") for rows in ("normal", "flat", "sorted")]
            + [(table, -1, "normal", dtype) for dtype in ("float16", "float64")]
            + [((1_000_000 // n, n), -1, "normal", "float32") for n in (4, 10, 32, 100, 32_000)]
            + [((1, 1_000_000), -1, rows, "float32") for rows in ("normal", "flat", "sorted")]
            + [(shape, 1, "normal", "float32") for shape in ((16, 21, 3000), (4, 1000, 250))],
        ),
        "SparsemaxGrad": (_sparsemax_gradient, [(table,), ((20_000, 100),)]),
        "InTopK": (
            _in_top_k,
            [(s, t) for s in (table, (100_000, 10), (64, 50_000)) for t in ("hits", "random")],
        ),
        "QuantizedAdd": (
            _quantized_add,
            [(table, table), (table, table[1:]), (table, (1,)), ((16 << 20,), (16 << 20,))],
        ),
        "DenseUpdate": (
            _dense_update,
            [(n, t) for n in (1 << 20, 1_000, 16 << 20) for t in ("float32", "float16", "int32")],
        ),
        "GroupByWindow": (_group_by_window, [(20_000, "small"), (20_000, "wide")]),
    }
    for op, (contest, grid) in grids.items():
        for arguments in grid[:1] if settings.quick else grid:
            words = ("x".join(map(str, a)) if isinstance(a, tuple) else str(a) for a in arguments)
            group = "Sparsemax, beside Softmax" if op == "Sparsemax" else op
            yield Case(
                group, " ".join([op, *words]), functools.partial(contest, settings, *arguments)
            )
