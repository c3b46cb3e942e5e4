"""TensorFlow functions on segments, sparse tensors and ragged ones, as people serve them.

`make(rows, shortest)` gives a function's arguments, with rows of `shortest` to 19 entries.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.runtime import Array, make_array

WIDTH, VOCABULARY = 64, 50_000
_random = np.random.default_rng(0)
_table, _weight, _attention = (
    tf.Variable(make_array(shape)) for shape in [(VOCABULARY, WIDTH), (WIDTH, WIDTH), (WIDTH, 1)]
)

Arguments = tuple[Array, ...]


@dataclasses.dataclass(frozen=True)
class Served:
    function: Callable[..., Any]
    make: Callable[[int, int], Arguments]

    @property
    def signature(self) -> list[Any]:
        """An axis is dynamic unless it has one size for two numbers of rows."""
        pairs = zip(self.make(30, 1), self.make(300, 1), strict=True)
        return [
            tf.TensorSpec(
                [m if m == n else None for m, n in zip(a.shape, b.shape, strict=True)], a.dtype
            )
            for a, b in pairs
        ]


def _lengths(rows: int, shortest: int) -> Array:
    return np.append(_random.integers(shortest, 20, rows - 1), 3)


def _segments(rows: int, shortest: int) -> Arguments:
    ids = np.arange(rows).repeat(_lengths(rows, shortest))
    return make_array((len(ids), WIDTH)), ids


def _graph(rows: int, shortest: int) -> Arguments:
    targets = _random.permutation(np.arange(rows).repeat(_lengths(rows, shortest)))
    return make_array((rows, WIDTH)) / 8, _random.integers(rows, size=len(targets)), targets


def _adjacency(rows: int, shortest: int) -> Arguments:
    x, *ends = _graph(rows, shortest)
    pairs = np.unique(np.stack(ends[::-1], 1), axis=0)
    return x, pairs, make_array((len(pairs),))


def _sparse(rows: int, shortest: int) -> Arguments:
    pairs = np.argwhere(np.arange(20) < _lengths(rows, shortest)[:, None])
    return pairs, _random.integers(VOCABULARY, size=len(pairs)), np.array([rows, 20])


def _ragged(rows: int, shortest: int, first: int = 0) -> Arguments:
    lengths = _lengths(rows, shortest)
    lengths[0] += first
    return _random.integers(VOCABULARY, size=lengths.sum()), np.append(0, lengths.cumsum())


_rows = functools.partial(tf.RaggedTensor.from_row_splits, validate=False)


def _matrix(x: Any, pairs: Any, values: Any) -> Any:
    return tf.SparseTensor(pairs, values, [tf.shape(x, tf.int64)[0]] * 2)


def _mean_layer(x: Any, sources: Any, targets: Any) -> Any:
    means = tf.math.unsorted_segment_mean(tf.gather(x, sources), targets, tf.shape(x)[0])
    return tf.nn.relu(means @ _weight + x)


def _attention_layer(x: Any, sources: Any, targets: Any) -> Any:
    nodes, h = tf.shape(x)[0], x @ _weight
    own = h @ _attention
    scores = tf.nn.leaky_relu(tf.gather(own, targets) + tf.gather(own, sources))
    powers = tf.exp(
        scores - tf.gather(tf.math.unsorted_segment_max(scores, targets, nodes), targets)
    )
    shares = powers / tf.gather(
        tf.math.unsorted_segment_sum(powers, targets, nodes) + 1e-9, targets
    )
    return tf.math.unsorted_segment_sum(shares * tf.gather(h, sources), targets, nodes)


def gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    def of_first(x: Any, *others: Any) -> Any:
        return tf.convert_to_tensor(tf.gradients(tf.reduce_sum(function(x, *others) ** 2), x)[0])

    return of_first


def _ragged_sum(*parts: Any) -> Any:
    return tf.reduce_sum(tf.gather(_table, _rows(*parts)), 1)


MODELS = {
    "segment_sum": Served(lambda *x: tf.math.segment_sum(*x), _segments),
    "segment_mean": Served(lambda *x: tf.math.segment_mean(*x), _segments),
    "segment_max": Served(lambda *x: tf.math.segment_max(*x), _segments),
    "mean_layer": Served(_mean_layer, _graph),
    "attention_layer": Served(_attention_layer, _graph),
    "lookup": Served(
        lambda *x: tf.nn.embedding_lookup_sparse(_table, tf.SparseTensor(*x), None), _sparse
    ),
    "safe_lookup": Served(
        lambda *x: tf.nn.safe_embedding_lookup_sparse(_table, tf.SparseTensor(*x)), _sparse
    ),
    "ragged_safe_lookup": Served(
        lambda *x: tf.nn.safe_embedding_lookup_sparse(_table, _rows(*x)), _ragged
    ),
    "ragged_sum": Served(_ragged_sum, _ragged),
    "ragged_sum_skewed": Served(_ragged_sum, functools.partial(_ragged, first=1000)),
    "ragged_to_tensor": Served(lambda *x: _rows(*x).to_tensor(shape=[None, 20]), _ragged),
    "sparse_matmul": Served(
        lambda *x: tf.sparse.sparse_dense_matmul(_matrix(*x), x[0] @ _weight), _adjacency
    ),
    "sparse_reduce_sum": Served(lambda *x: tf.sparse.reduce_sum(_matrix(*x), 1), _adjacency),
    "sparse_softmax": Served(lambda *x: tf.sparse.softmax(_matrix(*x)).values, _adjacency),
    "bincount": Served(lambda x, i: tf.math.bincount(tf.cast(i, tf.int32), x[:, 0]), _segments),
    "segment_max_gradient": Served(gradient(tf.math.segment_max), _segments),
    "mean_layer_gradient": Served(gradient(_mean_layer), _graph),
    "sparse_mean_gradient": Served(
        gradient(lambda x, i, j: tf.sparse.segment_mean(x, i, tf.sort(j))), _graph
    ),
}
