"""Files that the stock exporters get wrong, against the frameworks, each beside its honest twin."""

import io

import numpy as np
import onnx
import pytest

from ort_ext.rewrite import optimize_with_report
from tests.rewrite.support import assert_close, floats, op_counts, our_session
from tests.support.sessions import RUNTIME_ERRORS, stock_session

torch = pytest.importorskip("torch")
pyg = pytest.importorskip("torch_geometric")
pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]

IDS = np.array([2, 0, 2, 2, 5, 0])
ROWS = {"x": floats(7, 3), "i": IDS, "u": floats(6, 3, seed=1) - 4}
OTHER_ROWS = {"x": floats(9, 3), "i": np.array([8, 8, 1, 8]), "u": floats(4, 3) - 4}


class Formula(torch.nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula

    def forward(self, x, i, u):
        # Every input is read, or the exporter would drop it.
        return self.formula(x, i, u), x.sum() + i.sum() + u.sum()


def spread(i, u):
    return i.view(-1, 1).expand_as(u)


def export(formula, opset, is_dynamic):
    """By the default exporter if `opset` is None, and otherwise by the legacy one."""
    example, module = tuple(map(torch.from_numpy, ROWS.values())), Formula(formula).eval()
    names = {"input_names": list(ROWS), "output_names": ["named", "rest"]}
    if opset is None:
        shapes = [{0: torch.export.Dim.AUTO}] * 3 if is_dynamic else None
        return torch.onnx.export(module, example, dynamic_shapes=shapes, **names).model_proto
    axes = {name: {0: "batch"} for name in ROWS} if is_dynamic else None
    file = io.BytesIO()
    torch.onnx.export(
        module, example, file, dynamo=False, opset_version=opset, dynamic_axes=axes, **names
    )
    return onnx.load_from_string(file.getvalue())


def eager(formula, feeds):
    return [formula(*map(torch.from_numpy, feeds.values())).numpy()]


def mean(x, i, u, **options):
    return x.scatter_reduce(0, spread(i, u), u, "mean", **options)


scatter, softmax = pyg.utils.scatter, pyg.utils.softmax
LEGACY_SUMS = {
    "scatter_add": lambda x, i, u: x.scatter_add(0, spread(i, u), u),
    "scatter_add into zeros": lambda x, i, u: torch.zeros_like(x).scatter_add(0, spread(i, u), u),
    "degrees": lambda x, i, u: x.new_zeros(x.size(0)).scatter_add(0, i, torch.ones_like(u[:, 0])),
    "elements": lambda x, i, u: x.scatter_add(1, (u > -4).long(), u),
    "a network": lambda x, i, u: x.scatter_add(
        0, spread(i, u), (x[i] + u @ torch.eye(3)).softmax(1)
    ),
    "PyG's mean": lambda x, i, u: scatter(u, i, 0, x.size(0), "mean"),
    "neighbours": lambda x, i, u: x.scatter_add(0, spread(i, u), x[i.flip(0)]),
}
ANY_OPSET = {
    "index_add": lambda x, i, u: x.index_add(0, i, u),
    "index_add into zeros": lambda x, i, u: torch.zeros_like(x).index_add(0, i, u),
    "index_add along columns": lambda x, i, u: x.T.index_add(1, i, u.T),
    "index_put": lambda x, i, u: x.index_put((i,), u, accumulate=True),
    "index_put in two axes": lambda x, i, u: x.index_put((i, i % 3), u[:, 0], accumulate=True),
    "histogram": lambda x, i, u: torch.zeros_like(x).index_put((i,), x.new_ones(()), True),
}
WRONG = [
    *((name, f, opset) for name, f in LEGACY_SUMS.items() for opset in (11, 13, 15)),
    *((name, f, opset) for name, f in ANY_OPSET.items() for opset in (12, 18)),
    ("scatter_add", LEGACY_SUMS["scatter_add"], 9),
    ("PyG's max", lambda x, i, u: scatter(u, i, 0, x.size(0), "max"), 18),
    ("PyG's min", lambda x, i, u: scatter(-u, i, 0, x.size(0), "min"), 16),
    ("PyG's softmax", lambda x, i, u: softmax(u - 200, i, num_nodes=x.size(0)), 18),
    ("mean", mean, None),
    ("mean without self", lambda *a: mean(*a, include_self=False), None),
    ("mean of integers", lambda x, i, u: mean(x.long(), i, u.long()), None),
    ("mean of elements", lambda x, i, u: x.scatter_reduce(1, (u > -4).long(), u, "mean"), None),
]


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize(
    ("name", "formula", "opset"), WRONG, ids=lambda x: getattr(x, "__name__", x)
)
def test_wrong_export_is_mended(name, formula, opset, is_dynamic):
    if (name, is_dynamic) == ("PyG's softmax", False):
        pytest.skip("the stock runtime does not load this export")
    model = export(formula, opset, is_dynamic)
    samples = [ROWS, OTHER_ROWS] if is_dynamic else [ROWS]
    (stock, _) = stock_session(model).run(None, ROWS)
    assert not np.allclose(stock, eager(formula, ROWS)[0])
    fast, report = optimize_with_report(model)
    standard, _ = optimize_with_report(model, target="standard")
    assert report.mended and not report.faults
    assert not any(op.startswith("*") for op in op_counts(standard)) and not standard.functions
    for session in (our_session(fast), stock_session(fast), stock_session(standard)):
        for feeds in samples:
            assert_close(session.run(["named"], feeds), eager(formula, feeds))
    kept, report = optimize_with_report(model, mend=False)
    assert report.faults and not report.mended
    assert_close(our_session(kept).run(["named"], ROWS), [stock])


def mask(x, i, u):
    return torch.zeros_like(x).scatter(0, spread(i, u), torch.ones_like(u))


TWINS = {
    "mask of ones": mask,
    "mask by index_put": lambda x, i, u: torch.zeros_like(x).index_put((i,), x.new_ones(())),
    "mask before x": lambda x, i, u: mask(x, i, u) + x,
    "copy of rows": lambda x, i, u: torch.zeros_like(x).scatter(0, spread(i, u), x[i]),
    "reset and copy": lambda x, i, u: x.scatter(0, spread(i, u), 0.0).scatter(
        0, spread(i, u), x[i]
    ),
    "top two": lambda x, i, u: x + torch.zeros_like(x).scatter(1, x.topk(2).indices, 1.0),
    "max with zeros": lambda x, i, u: torch.zeros_like(x).scatter_reduce(
        0, spread(i, u), u, "amax"
    ),
}


@pytest.mark.parametrize("opset", [None, 18])
@pytest.mark.parametrize("name", TWINS)
def test_twin_that_means_what_it_says_is_not_mended(name, opset):
    result, report = optimize_with_report(export(TWINS[name], opset, is_dynamic=True))
    assert not report.mended and not report.faults
    assert_close(our_session(result).run(["named"], ROWS), eager(TWINS[name], ROWS))


def test_zeros_written_first_are_no_mean_in_a_legacy_file():
    def formula(x, i, u):
        return x.scatter(0, spread(i, u), 0.0).scatter(0, spread(i, u), u)

    assert not optimize_with_report(export(formula, 18, is_dynamic=True))[1].mended


def test_metadata_shows_that_a_mask_added_to_x_overwrites():
    def formula(x, i, u):
        return x + mask(x, i, u)

    result, report = optimize_with_report(export(formula, None, is_dynamic=True))
    assert not report.mended
    assert_close(our_session(result).run(["named"], ROWS), eager(formula, ROWS))


UPDATES = {
    "ones": lambda x, i, u: torch.ones_like(u),
    "a row": lambda x, i, u: x[0].expand_as(u),
    "looked up": lambda x, i, u: x[i],
    "the first of u": lambda x, i, u: u[:1].expand_as(u),
    "a repeated row": lambda x, i, u: u[0].repeat(u.size(0), 1),
    "looked up by a function": lambda x, i, u: x[i] * x[i // 2],
    "contracted": lambda x, i, u: torch.einsum("ed,kd->ek", x[i], x[:3]),
    "padded": lambda x, i, u: torch.nn.functional.pad(x[i][:, :2], (0, 1)),
    "a layer on those": lambda x, i, u: (x.index_select(0, i) @ torch.eye(3) + x[0]).relu() * 2,
}


@pytest.mark.parametrize("target", ["cpu", "standard"])
@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("name", UPDATES)
def test_scatter_with_two_sensible_readings_is_not_guessed(name, is_dynamic, target):
    def adds(x, i, u):
        return x.scatter_add(0, spread(i, u), UPDATES[name](x, i, u))

    def overwrites(x, i, u):
        return x + torch.zeros_like(x).scatter(0, spread(i, u), UPDATES[name](x, i, u))

    distinct = ROWS | {"i": np.array([6, 0, 1, 3, 2, 5])}
    for formula, mend in [(adds, "all"), (overwrites, False)]:
        model = export(formula, 15, is_dynamic)
        session = our_session(optimize_with_report(model, target=target)[0])
        assert_close(session.run(["named"], distinct), eager(formula, distinct))
        with pytest.raises(RUNTIME_ERRORS, match=r'mend="all".*mend=False'):
            session.run(None, ROWS)
        session = our_session(optimize_with_report(model, target=target, mend=mend)[0])
        assert_close(session.run(["named"], ROWS), eager(formula, ROWS))


def test_chemprop_without_metadata():
    """Tools that shrink a file drop the metadata, and the zeros written first still show."""

    def formula(x, i, u):
        return mean(torch.zeros_like(x), i, u, include_self=False)

    model = export(formula, None, is_dynamic=True)
    for node in model.graph.node:
        del node.metadata_props[:]
    result, report = optimize_with_report(model)
    assert report.operators == {"SegmentReduce": 1}
    assert_close(our_session(result).run(["named"], OTHER_ROWS), eager(formula, OTHER_ROWS))


def test_output_whose_shape_the_exporter_got_wrong():
    def formula(x, i, u):
        return u.new_zeros(7, 3).scatter_reduce(0, spread(i, u), u, "amax")

    result, _ = optimize_with_report(export(formula, 16, is_dynamic=False))
    for session in (our_session(result), stock_session(result)):
        assert_close(session.run(["named"], ROWS), eager(formula, ROWS))


def tensorflow_cases(tf):
    def at(i):
        return tf.cast(i[:, None], tf.int32)

    update = tf.tensor_scatter_nd_update
    return {
        "scatter_nd": (True, lambda x, i, u: tf.scatter_nd(at(i), u, tf.shape(x))),
        "fixed size": (True, lambda x, i, u: tf.scatter_nd(at(i), u, [7, 3], name="total")),
        "counts": (True, lambda x, i, u: tf.scatter_nd(at(i), tf.ones_like(u), tf.shape(x))),
        "safe log": (True, lambda x, i, u: tf.where(x > 0, tf.math.log(x), 0.0)),
        "NaN": (True, lambda x, i, u: tf.where(x > 99, tf.fill(tf.shape(x), np.nan), x)),
        "mask": (False, lambda x, i, u: update(tf.zeros_like(x), at(i), tf.ones_like(u))),
        "mask on zeros": (False, lambda x, i, u: update(tf.zeros(tf.shape(x)), at(i), 0 * u + 1)),
        "finite choice": (False, lambda x, i, u: tf.where(x > 0, x / 2, 0.0)),
    }


@pytest.mark.parametrize("opset", [11, 15, 18])
def test_tf2onnx(opset):
    tf, tf2onnx = pytest.importorskip("tensorflow"), pytest.importorskip("tf2onnx")
    specs = [tf.TensorSpec([None, *a.shape[1:]], a.dtype, name) for name, a in ROWS.items()]
    for name, (is_wrong, formula) in tensorflow_cases(tf).items():
        model = tf2onnx.convert.from_function(tf.function(formula), specs, opset=opset)[0]
        expected = [formula(*map(tf.constant, ROWS.values())).numpy()]
        for target in ("cpu", "standard"):
            result, report = optimize_with_report(model, target=target)
            assert (name, bool(report.mended), report.faults) == (name, is_wrong, [])
            assert_close(our_session(result).run(None, ROWS), expected)
