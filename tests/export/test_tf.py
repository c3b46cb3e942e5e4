"""Converted models against live TensorFlow."""

import ctypes
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

tf = pytest.importorskip("tensorflow")
pytest.importorskip("tf2onnx")

from ort_ext.tf import ConversionError, convert  # noqa: E402
from tests.export.checks import Exported, our_nodes  # noqa: E402

pytestmark = pytest.mark.frameworks

ROWS = tf.TensorSpec([None, 3], tf.float32, "x")
IDS = tf.TensorSpec([None], tf.int32, "ids")


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int32)


def check_conversion(cpu, function, samples, reference=None, **options):
    """Converts for any first dimensions. `function` returns many labelled forms at once."""
    specs = [tf.TensorSpec([None, *x.shape[1:]][: x.ndim], x.dtype) for x in samples[0]]
    exported = Exported(convert(tf.function(function), specs, **options), cpu)
    for inputs in samples:
        results = (reference or function)(*map(tf.constant, inputs))
        exported.check(inputs, dict(sorted(results.items())))
    return exported


def test_scatter_nd_adds_the_updates_of_a_repeated_index(cpu):
    def forms(x, ids):
        return {
            "rows": tf.scatter_nd(ids[:, None], x, [4, 3]),
            "cells": tf.scatter_nd(tf.stack([ids, ids], 1), x[:, 0], [4, 4]),
        }

    model = check_conversion(cpu, forms, [(normal(5, 3), ints(1, 1, 3, 0, 1))]).model
    assert our_nodes(model)["SegmentReduce"] == 2


def test_sorted_and_sparse_segments(cpu):
    def forms(x, ids, indices):
        out = {
            kind: getattr(tf.math, f"segment_{kind}")(x, ids)
            for kind in ("sum", "prod", "min", "max", "mean")
        }
        for kind in ("sum", "mean", "sqrt_n"):
            reduce = getattr(tf.sparse, f"segment_{kind}")
            out[f"sparse_{kind}"] = reduce(x, indices, ids)
            out[f"counted_{kind}"] = reduce(x, indices, ids, num_segments=7)
        return out

    samples = [
        (normal(5, 3), ints(1, 1, 3, 4, 4), ints(4, 0, 0, 2, 1)),
        (normal(0, 3), ints(), ints()),
    ]
    model = check_conversion(cpu, forms, samples).model
    assert our_nodes(model)["SegmentReduce"] == len(model.graph.node) == 11


@pytest.mark.parametrize("opset", [13, 18])
def test_unsorted_segments_with_negative_and_rank_2_ids(cpu, opset):
    def forms(x, ids, count):
        out = {
            f"{kind}_{rank}": getattr(tf.math, f"unsorted_segment_{kind}")(x, chosen, count)
            for kind in ("sum", "prod", "min", "max", "mean", "sqrt_n")
            for rank, chosen in [(1, ids[:, 0]), (2, ids)]
        }
        for dtype in (tf.float16, tf.float64, tf.int32, tf.int64, tf.int8, tf.uint8):
            typed = tf.cast(tf.floor(tf.abs(x) * 9), dtype)
            out[f"max_{dtype.name}"] = tf.math.unsorted_segment_max(typed, ids, count)
            out[f"sum_{dtype.name}"] = tf.math.unsorted_segment_sum(typed, ids, count)
        return out

    ids = ints([3, 0], [-1, 3], [0, -5], [3, 1])
    samples = [(normal(4, 2, 3), ids, np.array(5)), (normal(0, 2, 3), ids[:0], np.array(2))]
    check_conversion(cpu, forms, samples, opset=opset)


def test_embedding_lookup_sparse(cpu):
    table = tf.Variable(normal(6, 3))

    def forms(positions, values, weights):
        ids, scales = (tf.SparseTensor(positions, x, [5, 3]) for x in (values, weights))
        out = {"safe": tf.nn.safe_embedding_lookup_sparse(table, ids, scales)}
        for combiner in ("sum", "mean", "sqrtn"):
            out[combiner] = tf.nn.embedding_lookup_sparse(table, ids, None, combiner)
            out[f"weighted_{combiner}"] = tf.nn.embedding_lookup_sparse(
                table, ids, scales, combiner
            )
        return out

    positions = np.array([[0, 0], [0, 2], [2, 1], [3, 0], [3, 1]])
    inputs = positions, np.array([5, 1, 5, 0, 1]), np.abs(normal(5))
    check_conversion(cpu, forms, [inputs, [x[:2] for x in inputs]])


def test_a_sparse_tensor_as_input_is_one_lookup_node(cpu):
    table = tf.constant(normal(6, 3))
    ids = tf.SparseTensor([[0, 0], [0, 1], [2, 0]], np.array([5, 1, 5]), [3, 2])

    def lookup(ids):
        return tf.nn.embedding_lookup_sparse(table, ids, None, max_norm=None)

    model = convert(lookup, [tf.SparseTensorSpec([None, None], tf.int64)])
    assert "Unique" not in {node.op_type for node in model.graph.node}
    assert (
        model.graph.node[-1].input[0]
        == max(model.graph.initializer, key=lambda x: len(x.dims)).name
    )
    Exported(model, cpu).check([ids.indices, ids.values, ids.dense_shape], {"mean": lookup(ids)})


def test_activations_and_their_gradients(cpu):
    def forms(x, dy):
        out = {}
        for name in ("selu", "elu", "relu", "relu6", "softplus", "leaky_relu"):
            with tf.GradientTape() as tape:
                tape.watch(x)
                out[name] = getattr(tf.nn, name)(x)
            out[f"{name}_gradient"] = tape.gradient(out[name], x, dy)
        out["selu_op"] = tf.raw_ops.SeluGrad(gradients=dy, outputs=out["selu"])
        out["elu_op"] = tf.raw_ops.EluGrad(gradients=dy, outputs=out["elu"])
        return out

    x = np.concatenate([normal(20) * 5, np.array([0, 6, -1e-3], np.float32)])
    nodes = our_nodes(check_conversion(cpu, forms, [(x, normal(23))]).model)
    assert {"Selu", "Elu", "SeluGrad", "EluGrad", "ReluGrad", "Relu6Grad"} <= set(nodes)


def test_in_top_k(cpu):
    def forms(scores, targets, k):
        return {
            "input": tf.math.in_top_k(targets, scores, k),
            "attribute": tf.raw_ops.InTopK(predictions=scores, targets=targets, k=1),
        }

    scores = np.round(normal(30, 4))
    scores[0, 1] = np.nan
    targets = np.resize(ints(0, 1, 2, 3, 4, -1, 2), 30)
    model = check_conversion(cpu, forms, [(scores, targets, np.array(2, np.int32))]).model
    assert our_nodes(model) == {"InTopK": 2}


@pytest.mark.parametrize("name", ["QuantizedAdd", "QuantizedBiasAdd"])
def test_quantized_add(cpu, name):
    def add(x, y):
        if name == "QuantizedAdd":
            return tf.raw_ops.QuantizedAdd(x=x, y=y, min_x=-1, max_x=3, min_y=0, max_y=6)
        return tf.raw_ops.QuantizedBiasAdd(
            input=x, bias=y, min_input=-1, max_input=3, min_bias=0, max_bias=6, out_type=tf.qint32
        )

    x, y = np.array([[0, 7, 255], [90, 128, 31]], np.uint8), np.array([255, 0, 44], np.uint8)
    model = convert(add, [tf.TensorSpec([None, 3], tf.quint8), tf.TensorSpec([3], tf.quint8)])
    expected = add(tf.bitcast(x, tf.quint8), tf.bitcast(y, tf.quint8))
    for session in Exported(model, cpu).sessions.values():
        z, *limits = session.run(None, {"x": x, "y": y})
        # TensorFlow's fixed-point arithmetic is this coarse.
        np.testing.assert_allclose(z, tf.bitcast(expected[0], tf.int32), rtol=0, atol=128)
        assert limits == [expected[1], expected[2]]


def test_a_quantized_constant(cpu):
    def add(x):
        y = tf.constant(np.array([255, 0], tf.quint8.as_numpy_dtype), tf.quint8)
        return tf.raw_ops.QuantizedAdd(x=x, y=y, min_x=0, max_x=1, min_y=0, max_y=2)

    session = cpu.session(convert(add, [tf.TensorSpec([2], tf.quint8)]))
    z, _, max_z = session.run(None, {"x": np.array([255, 51], np.uint8)})
    np.testing.assert_allclose(z * max_z / 2**31, [3, 0.2], rtol=1e-4)


def declare_op(name, inputs):
    """Declares an op as TensorFlow Addons does; it has no release for this TensorFlow."""
    api = ctypes.CDLL(str(Path(tf.sysconfig.get_lib()) / "libtensorflow_framework.so.2"))
    api.TF_NewOpDefinitionBuilder.restype = api.TF_NewStatus.restype = ctypes.c_void_p
    builder = ctypes.c_void_p(api.TF_NewOpDefinitionBuilder(name.encode()))
    api.TF_OpDefinitionBuilderAddAttr(builder, b"T: {float}")
    for input_name in inputs:
        api.TF_OpDefinitionBuilderAddInput(builder, f"{input_name}: T".encode())
    api.TF_OpDefinitionBuilderAddOutput(builder, b"result: T")
    api.TF_RegisterOpDefinition(builder, ctypes.c_void_p(api.TF_NewStatus()))

    def call(*tensors):
        attributes = {"T": tf.compat.v1.AttrValue(type=tf.float32.as_datatype_enum)}
        graph = tf.compat.v1.get_default_graph()
        node = graph.create_op(name, tensors, [tf.float32], name="addon", attrs=attributes)
        return tf.reshape(node.outputs[0], [-1])

    return call


def test_addons_lisht_and_its_gradient(cpu):
    lisht = declare_op("Addons>Lisht", ["features"])
    gradient = declare_op("Addons>LishtGrad", ["gradients", "features"])

    def reference(x, dy):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = x * tf.tanh(x)
        return {"y": y, "dx": tape.gradient(y, x, dy)}

    samples = [(normal(9), normal(10)[1:])]
    check_conversion(cpu, lambda x, dy: {"y": lisht(x), "dx": gradient(dy, x)}, samples, reference)


def sparsemax_as_in_addons(x):
    """Like that one, it selects between its result and a tensor of NaN."""
    descending, _ = tf.math.top_k(x, tf.shape(x)[1])
    totals = tf.cumsum(descending, 1)
    ranks = tf.range(1, tf.cast(tf.shape(x)[1], x.dtype) + 1)
    support = tf.reduce_sum(tf.cast(1 + ranks * descending > totals, tf.int32), 1)
    last = tf.stack([tf.range(tf.shape(x)[0]), tf.maximum(support, 1) - 1], 1)
    threshold = (tf.gather_nd(totals, last) - 1) / tf.cast(support, x.dtype)
    is_bad = (support == 0) | tf.math.is_nan(totals[:, -1])
    return tf.where(
        is_bad[:, None], tf.fill(tf.shape(x), np.nan), tf.maximum(x - threshold[:, None], 0)
    )


def test_what_tf2onnx_gets_wrong(cpu):
    def forms(x, gapped, negative, scores):
        return {
            "max": tf.math.segment_max(x, gapped),
            "mean": tf.math.segment_mean(x, gapped),
            "rows": tf.compat.v1.where(scores[:, 0] > 0, scores, scores / 0),
            "sparsemax": sparsemax_as_in_addons(scores),
            "sum": tf.math.unsorted_segment_sum(x * x + x - 1, negative, 2),
        }

    inputs = np.float32([1, 2]), ints(0, 2), ints(0, -1), np.float32([[1, 2, 3]])
    right = [1, 0, 2], [1, 0, 2], [[1, 2, 3]], [[0, 0, 1]], [1, 0]
    check_conversion(cpu, forms, [inputs]).check(
        inputs, dict(enumerate(map(np.float32, right))), 0, 0
    )


PEAK_MEMORY = """
import sys
import numpy as np, ort_ext
ids = np.arange(100_000, dtype=np.int32) // 10
if sys.argv[2] == "skewed":
    ids[:2_000] = 0
session = ort_ext.create_session(sys.argv[1], optimize=False)
(out,) = session.run(None, {"x": np.ones((len(ids), 3), np.float32), "ids": ids})
assert out.sum() == 3 * len(ids)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def test_skewed_ids_need_no_more_memory_than_uniform_ones(tmp_path):
    path = tmp_path / "sum.onnx"
    convert(lambda x, ids: tf.math.segment_sum(x, ids), [ROWS, IDS], path)
    uniform, skewed = (
        int(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, path, kind]))
        for kind in ("uniform", "skewed")
    )
    assert skewed < uniform + 8_000  # kB; padding every segment to the longest would add 240,000


def test_keras_models(cpu):
    layers = tf.keras.layers
    image, extra = tf.keras.Input((6, 6, 2), name="image"), tf.keras.Input((3,), name="extra")
    h = layers.Conv2D(2, 3, activation="selu")(image)
    h = layers.Flatten()(layers.BatchNormalization()(layers.Conv2D(2, 3, activation="elu")(h)))
    h = layers.Dropout(0.5)(layers.Concatenate()([h, extra]))
    model = tf.keras.Model([image, extra], layers.Dense(4, activation="sparsemax")(h))
    inputs = [normal(5, 6, 6, 2), normal(5, 3)]
    converted = convert(model)
    assert [entry.name for entry in converted.graph.input] == ["image", "extra"]
    assert our_nodes(converted) == {"Selu": 1, "Elu": 1, "Sparsemax": 1}
    Exported(converted, cpu).check(inputs, {"y": model(inputs)})

    sequence = tf.keras.Sequential([tf.keras.Input((3,)), layers.Dense(2, activation="mish")])
    for signature in (None, [ROWS]):
        Exported(convert(sequence, signature), cpu).check(inputs[1:], {"y": sequence(inputs[1])})


def test_a_keras_subclass_with_two_arguments(cpu):
    class Pool(tf.keras.Model):
        def call(self, x, ids):
            return tf.math.segment_sum(x, ids)

    inputs = normal(2, 3), ints(0, 2)
    Exported(convert(Pool(), [ROWS, IDS]), cpu).check(inputs, {"y": Pool()(*inputs)})
    with pytest.raises(ValueError, match="input_signature is needed"):
        convert(Pool())


def test_a_saved_vocabulary(cpu, tmp_path):
    module = tf.Module()
    entries = tf.lookup.KeyValueTensorInitializer(["tea", "café"], np.array([2, 0]))
    module.table = tf.lookup.StaticHashTable(entries, -1)
    module.count = tf.function(
        lambda words: tf.math.unsorted_segment_sum(tf.ones(3), module.table.lookup(words), 3),
        input_signature=[tf.TensorSpec([3], tf.string)],
    )
    tf.saved_model.save(module, tmp_path, module.count)
    (counts,) = cpu.session(convert(tmp_path)).run(None, {"words": ["tea", "milk", "café"]})
    assert counts.tolist() == [1, 0, 1]


def test_saved_models(cpu, tmp_path):
    module = tf.Module()
    module.weights = tf.Variable(normal(3, 2))
    module.pool = tf.function(
        lambda x, ids: {
            "pooled": tf.math.unsorted_segment_max(x @ module.weights, ids, 4),
            "doubled": 2 * ids,
        },
        input_signature=[ROWS, IDS],
    )
    folder, path = tmp_path / "saved modèle", tmp_path / "out.onnx"
    tf.saved_model.save(module, folder, signatures={"pool": module.pool})
    feeds = {"x": normal(3, 3), "ids": ints(2, 0, 2)}
    for source, signature in [(folder, None), (tf.saved_model.load(folder), [ROWS, IDS])]:
        assert convert(source, signature, path) == onnx.load(path)
        exported, expected = Exported(onnx.load(path), cpu), module.pool(**feeds)
        graph = exported.model.graph
        exported.check(
            [feeds[entry.name] for entry in graph.input],
            {entry.name: expected[entry.name] for entry in graph.output},
        )
    with pytest.raises(ValueError, match=r"no signature 'other'.*pool"):
        convert(folder, signature_key="other")
    with pytest.raises(FileNotFoundError, match="not the folder of a SavedModel"):
        convert(tmp_path)


def test_our_operators_inside_control_flow(cpu):
    def forms(x, ids):
        return {
            "y": tf.cond(ids[0] > 0, lambda: tf.math.segment_mean(x, ids), lambda: tf.nn.selu(x))
        }

    def loop(x, ids):
        for _ in tf.range(ids[1]):
            x = tf.ensure_shape(tf.gather(tf.math.segment_sum(x, ids), ids), [None, 3]) * 2
        return {"y": x}

    for function in (forms, loop):
        check_conversion(cpu, function, [(normal(2, 3), ints(1, 3)), (normal(2, 3), ints(0, 2))])


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: tf.math.digamma(x), "Digamma"),
        (lambda x: tf.cond(x[0, 0] > 0, lambda: tf.math.digamma(x), lambda: x), "Digamma"),
        (lambda x: tf.math.segment_sum(tf.complex(x, x), [0, 1]), "Complex|complex"),
        (lambda x: tf.asinh(tf.cast(x, tf.float64)), "cannot load.*Asinh"),
    ],
)
def test_what_cannot_run_is_an_error_at_conversion(tmp_path, function, cause):
    with pytest.raises(ConversionError, match=cause):
        convert(function, [ROWS], tmp_path / "out.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"input_signature": "out.onnx"}, "'out.onnx', but must be a list.*output_path"),
        ({"input_signature": ROWS}, "must be a list"),
        ({"opset": 12}, "opset is 12, but must be from 13 to"),
        ({"opset": 99}, "opset is 99, but must be from 13 to"),
    ],
)
def test_bad_arguments(arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        convert(tf.nn.selu, **arguments)


def test_bfloat16_keeps_its_range(cpu):
    def forms(x, ids):
        return {"y": tf.cast(tf.math.segment_max(tf.cast(x, tf.bfloat16), ids), tf.float32)}

    check_conversion(cpu, forms, [(np.float32([2**20, 2**100]), ints(0, 1))])


def test_bad_indices_that_tensorflow_ignores(cpu):
    def forms(x, ids):
        policy, pairs = {"bad_indices_policy": "IGNORE"}, tf.stack([ids, ids], 1)
        base, at = tf.ones([3, 3]), ids[:, None]
        scatters = {
            kind: getattr(tf.raw_ops, f"TensorScatter{kind}")(
                tensor=base, indices=at, updates=x, **policy
            )
            for kind in ("Add", "Sub", "Min", "Max", "Update")
        }
        return scatters | {
            "rows": tf.scatter_nd(at, x, [3, 3], **policy),
            "cells": tf.scatter_nd(pairs, x[:, 0], [3, 2], **policy),
            "lookup": tf.gather_nd(x, at, **policy),
            "one cell": tf.gather_nd(x, pairs[0], **policy),
        }

    check_conversion(
        cpu, forms, [(normal(4, 3), ints(*i)) for i in ([0, -1, 2, 7], [-1, -2, 9, 4])]
    )


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_select_picks_rows_whatever_is_known_of_the_ranks(cpu, dtype):
    function = tf.function(lambda c, x: tf.compat.v1.where(c, x, -x))
    x = np.ones((2, 2), dtype)
    for shapes in [(None, [None, 2]), ([None], None), (None, None)]:
        specs = [tf.TensorSpec(shapes[0], tf.bool, "c"), tf.TensorSpec(shapes[1], dtype, "x")]
        session = cpu.session(convert(function, specs))
        for condition in [[True, False], *[True, [[True, False]] * 2] * (shapes[0] is None)]:
            (actual,) = session.run(None, {"c": np.array(condition), "x": x})
            np.testing.assert_array_equal(actual, function(np.array(condition), x))
