"""Sparse tensors, ragged ones and gradients against live TensorFlow, and stock tf2onnx files."""

import numpy as np
import onnx
import pytest

tf = pytest.importorskip("tensorflow")
tf2onnx = pytest.importorskip("tf2onnx")

import ort_ext  # noqa: E402
from benchmarks.tf_models import MODELS, gradient  # noqa: E402
from ort_ext.rewrite import optimize_with_report  # noqa: E402
from ort_ext.tf import ConversionError, convert, freezing  # noqa: E402
from tests.export.checks import Exported, our_nodes  # noqa: E402
from tests.export.test_tf import check_conversion, ints, normal  # noqa: E402

pytestmark = pytest.mark.frameworks
SLOW_GLUE = {"TopK", "Unique", "NonZero", "Tile"}


def samples_of(served):
    for arrays in (served.make(9, 1), served.make(40, 0)):
        yield arrays, {"output": tf.function(served.function)(*map(tf.constant, arrays))}


@pytest.mark.parametrize("name", MODELS)
def test_served_functions(cpu, name):
    served = MODELS[name]
    exported = Exported(convert(served.function, served.signature), cpu)
    for arrays, expected in samples_of(served):
        exported.check(arrays, expected, atol=1e-4 * np.abs(expected["output"]).max())
    if "gradient" not in name:
        assert not SLOW_GLUE & {node.op_type for node in exported.model.graph.node}


@pytest.mark.parametrize("name", ["mean_layer", "lookup", "ragged_sum"])
def test_stock_files_of_served_functions(cpu, name):
    served = MODELS[name]
    stock = tf2onnx.convert.from_function(tf.function(served.function), served.signature, opset=15)[
        0
    ]
    result, _ = optimize_with_report(stock)
    assert not SLOW_GLUE & {node.op_type for node in result.graph.node}
    for arrays, expected in samples_of(served):
        Exported(result, cpu).check(arrays, expected)


@pytest.mark.parametrize("opset", [11, 18])
def test_every_segment_graph_of_tf2onnx_is_mended(cpu, opset):
    def forms(x, ids, loose):
        out = {
            x_: getattr(tf.math, f"segment_{x_}")(x, ids)
            for x_ in ("sum", "prod", "min", "max", "mean")
        }
        for kind in ("sum", "prod", "min", "max", "mean", "sqrt_n"):
            out[f"unsorted_{kind}"] = getattr(tf.math, f"unsorted_segment_{kind}")(x, loose, 7)
        out["counted_max"] = tf.math.unsorted_segment_max(x[:, 0], ids, tf.reduce_max(ids) + 1)
        for kind in ("sum", "mean", "sqrt_n"):
            reduce = getattr(tf.sparse, f"segment_{kind}")
            out[f"sparse_{kind}"] = reduce(x, tf.abs(loose), ids)
            out[f"sparse_counted_{kind}"] = reduce(x, tf.abs(loose), ids, num_segments=9)
        return dict(sorted(out.items()))

    arrays = normal(6, 3), ints(0, 0, 2, 2, 2, 5), ints(4, -1, 4, 0, 2, 0)
    specs = [tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in arrays]
    stock = tf2onnx.convert.from_function(tf.function(forms), specs, opset=opset)[0]
    result, report = optimize_with_report(stock)
    assert report.mended and not SLOW_GLUE & {node.op_type for node in result.graph.node}
    Exported(result, cpu).check(arrays, forms(*map(tf.constant, arrays)))
    assert optimize_with_report(stock, mend=False)[1].faults


def test_sparse_tensors(cpu):
    def forms(places, values, x):
        cube = tf.SparseTensor(places, values, [4, 3, 5])
        matrix = tf.sparse.reshape(cube, [-1, 5])
        filled, is_empty = tf.sparse.fill_empty_rows(matrix, 7.0)
        sparse_sum = tf.sparse.reduce_sum(cube, [1], output_is_sparse=True)
        product = tf.sparse.sparse_dense_matmul
        return {
            "all": tf.sparse.reduce_sum(cube),
            "middle": tf.sparse.reduce_sum(cube, -2, keepdims=True),
            "outer": tf.sparse.reduce_max(cube, [0, 2]),
            "sparse_places": sparse_sum.indices,
            "sparse_values": sparse_sum.values,
            "softmax": tf.sparse.softmax(cube).values,
            "filled_places": filled.indices,
            "filled_values": filled.values,
            "is_empty": is_empty,
            "product": product(matrix, x[:5]),
            "adjoint": product(matrix, tf.transpose(x), adjoint_a=True, adjoint_b=True),
        }

    places = np.argwhere(normal(4, 3, 5) > 0.7)
    check_conversion(
        cpu, forms, [(places[:n], normal(len(places))[:n], normal(12, 2)) for n in (99, 1)]
    )


def test_bincount(cpu):
    def forms(values, weights):
        count = tf.math.bincount
        return {
            "plain": count(values),
            "weighted": count(values, weights, minlength=9),
            "capped": count(values, weights, maxlength=3),
            "binary": count(values, binary_output=True, axis=-1, minlength=6),
            "by_row": count(values, weights, axis=-1, maxlength=4),
        }

    check_conversion(cpu, forms, [(ints([1, 1, 5], [0, 3, 1]), normal(2, 3))])


def test_ragged_tensors_even_with_only_empty_rows(cpu):
    table = tf.constant(normal(9, 3))

    def forms(ids, splits):
        rows = tf.RaggedTensor.from_row_splits(ids, splits, validate=False)
        by_id = tf.RaggedTensor.from_value_rowids(
            ids, rows.value_rowids(), rows.nrows(), validate=False
        )
        nested = tf.RaggedTensor.from_row_splits(
            rows, tf.stack([0, 1, rows.nrows()]), validate=False
        )
        return {
            "plain": rows.to_tensor(),
            "cut": rows.to_tensor(-1, shape=[None, 2]),
            "more_rows": by_id.to_tensor(shape=[6, None]),
            "nested": nested.to_tensor(5),
            "wide": tf.gather(table, rows).to_tensor(shape=[None, 2, 3]),
            "sum": tf.reduce_sum(tf.gather(table, rows), 1),
            "repeated": tf.repeat(table[: tf.size(splits) - 1], rows.row_lengths(), axis=0),
        }

    samples = [([3, 1, 4, 1, 5], [0, 2, 2, 5]), ([], [0, 0, 0])]
    check_conversion(cpu, forms, [tuple(map(np.int64, each)) for each in samples])


def test_gradients_of_every_segment_operation(cpu):
    @tf.function
    def forms(x, ids, loose):
        out = {}
        for kind in ("sum", "prod", "min", "max", "mean"):
            out[kind] = gradient(getattr(tf.math, f"segment_{kind}"))(x, ids)
        for kind in ("sum", "prod", "min", "max", "mean", "sqrt_n"):
            out[f"unsorted_{kind}"] = gradient(
                lambda x, k=kind: tf.gather(
                    getattr(tf.math, f"unsorted_segment_{k}")(x, loose, 5), [0, 2, 4]
                )
            )(x)
        for kind in ("sum", "mean", "sqrt_n"):
            for by_row in (False, True):
                reduce = getattr(tf.sparse, f"segment_{kind}")
                out[f"sparse_{kind}_{by_row}"] = gradient(
                    lambda x, f=reduce, s=by_row: f(x, tf.abs(loose), ids, sparse_gradient=s)
                )(x)
        return out

    check_conversion(
        cpu,
        forms.python_function,
        [(normal(6, 3), ints(0, 0, 2, 2, 2, 3), ints(4, -1, 4, 0, 2, 0))],
        forms,
    )


def test_a_formula_that_does_not_apply_says_why():
    def total(places, values, axis):
        return tf.sparse.reduce_sum(tf.SparseTensor(places, values, [3, 3]), axis)

    specs = [
        tf.TensorSpec([None, 2], tf.int64),
        tf.TensorSpec([None]),
        tf.TensorSpec([1], tf.int32),
    ]
    with pytest.raises(ConversionError, match=r"SparseReduceSum.*axes must be a constant"):
        convert(total, specs)


@pytest.mark.parametrize("rows", [500, pytest.param(9_000_000, marks=pytest.mark.slow)])
def test_tables_too_large_for_a_graph(rows, tmp_path, monkeypatch):
    monkeypatch.setattr(freezing, "MOST_BYTES", min(freezing.MOST_BYTES, rows * 64))
    table, weight = (
        tf.Variable(tf.random.stateless_normal([rows, 64], [0, 0])),
        tf.Variable(normal(64, 2)),
    )

    def score(ids):
        return tf.function(lambda x: x @ weight)(tf.reduce_sum(tf.gather(table, ids), 1))

    path, ids = tmp_path / "model.onnx", ints([0, rows - 1], [7, rows // 2])
    assert our_nodes(convert(score, [tf.TensorSpec([None, 2], tf.int32)], path))["PaddedBag"] == 1
    assert [x.name for x in onnx.load(path, load_external_data=False).graph.input] == ["ids"]
    (actual,) = ort_ext.create_session(path).run(None, {"ids": ids})
    np.testing.assert_allclose(actual, score(ids), rtol=1e-4)


def test_keras_masked_pooling_is_a_bag(cpu):
    layers = tf.keras.layers
    model = tf.keras.Sequential(
        [
            layers.Input([None], dtype="int32"),
            layers.Embedding(20, 8, mask_zero=True),
            layers.GlobalAveragePooling1D(),
        ]
    )
    converted, ids = convert(model), ints([3, 4, 0], [7, 0, 0])
    assert our_nodes(converted)["EmbeddingBag"] == 1
    Exported(converted, cpu).check([ids], {"means": model(ids)})
