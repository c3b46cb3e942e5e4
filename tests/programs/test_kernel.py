"""RowProgram against NumPy and against its portable body."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper
from packaging.version import Version

from ort_ext.schema import STEPS
from tests.programs.drafts import ELEMENTWISE, OTHERS, Draft, RandomDraft
from tests.support.conformance import DATA
from tests.support.sessions import FLOATS, bare_model, run, stock_session

SAVED = DATA / "opset1" / "RowProgram.onnx"
INPUTS = {"rows", "table", "ids", "id_rows", "count", "vector", "matrix", "transposed_matrix"}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def grouped(draft, ids, count):
    return draft.group(draft.given("ids", ids), draft.given("count", np.array(count)))


def test_every_step_has_a_reference():
    assert set(STEPS) == {*ELEMENTWISE, *OTHERS, *INPUTS}


@pytest.mark.parametrize("batch", range(10))
def test_random_programs(backend, batch):
    for seed in range(30 * batch, 30 * batch + 30):
        draft = RandomDraft(seed, FLOATS[seed % 4] if seed % 3 == 0 else np.float32)
        draft.check(draft.run(backend, constants=draft.weights if seed % 2 else ()))


@pytest.mark.skipif(
    Version(ort.__version__) < Version("1.27"),
    reason="Bodies need 1.27. Before, it fuses float64 nodes into ones that it cannot run.",
)
@pytest.mark.parametrize("batch", range(4))
def test_random_programs_equal_their_bodies(cpu, batch):
    for seed in range(1000 + 25 * batch, 1025 + 25 * batch):
        draft = RandomDraft(seed, FLOATS[seed % 4] if seed % 5 == 0 else np.float64)
        from_body = run(stock_session(draft.portable_model()), draft.feeds)
        if draft.dtype == np.float64:
            draft.check(draft.run(cpu), from_body)
        draft.check(from_body)


@pytest.mark.large
@pytest.mark.parametrize("seed", range(2000, 2008))
def test_large_random_programs_give_the_same_bits_on_any_threads(backend, seed):
    draft = RandomDraft(seed, rows=12_007)
    first, *others = (draft.run(backend, threads) for threads in (1, 2, 7))
    draft.check(first)
    assert all([x.tobytes() for x in first] == [x.tobytes() for x in other] for other in others)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("step", [x for x in ELEMENTWISE if len(STEPS[x].operands) == 1])
def test_function_over_its_whole_range(backend, step, dtype):
    sizes = [0, np.inf, np.nan, *np.geomspace(1e-20, 1e20, 401), *np.linspace(0, 86, 999)]
    draft = Draft(dtype)
    x = draft.given("rows", np.array([sizes, np.negative(sizes)]).T)
    draft.write(getattr(draft, step)(x, *[0.25] * len(STEPS[step].numbers)))
    with np.errstate(over="ignore"):
        expected, eps = draft.expected[0].astype(dtype), np.finfo(dtype).eps
    # Near one of its zeros, a cosine is exact only beside 1.
    least = 4 * eps if step == "Cos" else np.finfo(dtype).tiny * 1e3
    np.testing.assert_allclose(draft.run(backend)[0], expected, rtol=8 * eps, atol=least)


@pytest.mark.parametrize("width", [700, 5000, 70_000])
def test_rows_whose_tile_exceeds_the_cache(backend, width):
    draft = Draft()
    x = draft.Tanh(draft.given("rows", normal(30, width)))
    y = draft.dense(x, draft.given("matrix", normal(width, 3) / width**0.5))
    draft.segment_max(x, grouped(draft, np.arange(30) % 4, 5))
    draft.write(y)
    draft.check(draft.run(backend, threads=2))


def test_leading_axes_count_rows(cpu):
    draft = Draft()
    x, table = draft.given("rows", normal(2, 5, 8)), draft.given("table", normal(2, 3, 8))
    draft.write(draft.Add(x, draft.lookup(table, draft.given("ids", np.arange(10) % 6))))
    draft.check(draft.run(cpu))
    draft.check(run(stock_session(draft.portable_model()), draft.feeds))


@pytest.mark.parametrize("heads", [1, 4, 6, 24])
@pytest.mark.parametrize("rows", [300, 40_000])
def test_softmax_of_scores_far_apart_or_infinite(backend, heads, rows):
    ids, scores = np.arange(rows) * 3 // rows, 300 * normal(rows, heads).round(1)
    scores[: rows // 4], scores[ids == 1, 0] = -np.inf, -np.inf
    draft = Draft()
    operands = draft.given("rows", scores), draft.given("rows", normal(rows, 24))
    draft.segment_softmax_sum(*operands, grouped(draft, ids, 4))
    assert np.isnan(draft.expected[0][1, 0]) and np.isfinite(draft.expected[0][0]).all()
    draft.check(draft.run(backend, threads=2))


@pytest.mark.parametrize("step", ["segment_sum", "segment_mean", "segment_min", "segment_max"])
def test_one_long_segment_neither_drifts_nor_loses_a_nan(backend, step):
    x = np.full((300_000, 2), 0.1)
    x[77, 1] = np.nan
    draft = Draft()
    getattr(draft, step)(draft.given("rows", x), grouped(draft, np.ones(len(x), np.int32), 3))
    draft.check(draft.run(backend, threads=2))


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("step", ["segment_sum", "segment_mean", "segment_max"])
@pytest.mark.parametrize("rows", [500, 50_000])
def test_last_layer_keeps_its_bias_and_its_empty_segments(backend, rows, step, is_weighted):
    draft = Draft()
    y = draft.dense(draft.given("rows", normal(rows, 20)), draft.given("matrix", normal(20, 9)))
    y = draft.Add(y, draft.given("vector", 5 + normal(9)))
    y = draft.Mul(y, draft.given("rows", 1 + normal(rows, 1))) if is_weighted else y
    ids = np.where(np.arange(rows) % 2, 3, np.arange(rows) % 50)
    getattr(draft, step)(y, grouped(draft, ids, 60))
    draft.check(outputs := draft.run(backend))
    assert not outputs[0][[1, 59]].any()


@pytest.mark.parametrize("rows", [1, 500, 20_000])
def test_scaled_layer_and_products_summed_by_segment(backend, rows):
    """As in PaiNN: a filter times a cutoff and the source's row, spread over three directions."""
    draft, each = Draft(), np.arange(rows)
    y = draft.dense(draft.given("rows", normal(rows, 20)), draft.given("matrix", normal(20, 64)))
    y = draft.Mul(
        draft.given("rows", normal(rows, 1)), draft.Add(y, draft.given("vector", normal(64)))
    )
    source = draft.lookup(draft.given("table", normal(9, 64)), draft.given("ids", each % 9))
    y = draft.Add(draft.Mul(y, source), draft.given("rows", normal(rows, 64)))
    directions = draft.repeat(draft.given("rows", normal(rows, 3)), 32)
    messages = draft.Mul(draft.concat(*[draft.slice(y, 32, 64)] * 3), directions)
    group = grouped(draft, np.where(each % 2, 3, each % 50), 60)
    draft.scatter_sum(messages, group, draft.given("table", normal(60, 96)))
    draft.check(draft.run(backend, threads=2))


def edge_differences(points, edges):
    draft = Draft()
    table = draft.given("table", points)
    ends = [draft.lookup(table, draft.given("ids", ids)) for ids in edges]
    draft.write(draft.dense(draft.Sub(*ends), draft.given("matrix", normal(16, 32))))
    return draft


@pytest.mark.parametrize("offsets", [[0], [1e6], [1e6, -1e6], [0] * 49 + [1e6], [0, np.inf]])
def test_layer_on_differences_does_not_cancel(backend, offsets):
    """Each edge stays within its cluster, and so is short wherever that lies."""
    clusters = len(offsets)
    points = np.resize(offsets, 100)[:, None] + 0.1 * normal(100, 16)
    start = np.arange(3000) % 100
    draft = edge_differences(points, [start, (start + clusters) % 100])
    draft.check(draft.run(backend))


@pytest.mark.parametrize("constant", ["ids", "all"])
def test_constant_graph_is_grouped_once_and_rightly(backend, constant):
    draft = Draft()
    x = draft.Relu(draft.given("rows", normal(3000, 8)))
    draft.segment_sum(x, grouped(draft, np.arange(3000) * 7 % 50 - 10, 50))
    _, ids, count = draft.feeds
    draft.check(draft.run(backend, constants=[ids] if constant == "ids" else [ids, count]))


def test_weights_that_are_inputs_are_read_in_every_run(cpu):
    draft = Draft()
    draft.write(draft.dense(draft.given("rows", normal(5, 4)), draft.given("matrix", normal(4, 3))))
    session, (rows, matrix) = cpu.session(bare_model(draft.graph())), draft.feeds
    for factor in (1, 2):
        feeds = {rows: draft.feeds[rows], matrix: factor * draft.feeds[matrix]}
        draft.check(run(session, feeds), [factor * draft.expected[0]])


def every_step():
    draft = Draft()
    x, table = draft.given("rows", 1.5 + normal(9, 4) / 4), draft.given("table", normal(3, 4))
    ids, count = draft.given("ids", np.arange(9) % 3), draft.given("count", np.array(4))
    y, u = draft.lookup(table, ids), draft.given("vector", 2 + normal(4) / 4)
    group = draft.group(ids, count)
    for step in ELEMENTWISE:
        operands = [x, y, u][: len(STEPS[step].operands)]
        draft.write(getattr(draft, step)(*operands, *[0.25] * len(STEPS[step].numbers)))
    joined = draft.concat(draft.slice(x, 1, 3), draft.repeat(draft.sum(y, 2), 2))
    draft.write(draft.dense(joined, draft.given("matrix", normal(6, 2))))
    draft.write(draft.dense(joined, draft.given("transposed_matrix", normal(2, 6))))
    draft.write(draft.Add(draft.layer_norm(y, u, u, 0.5), draft.number(2)))
    draft.write(draft.batch_norm(y, u, u, u, u, 0.5))
    for kind in ("sum", "mean", "min", "max"):
        getattr(draft, f"segment_{kind}")(x, group)
    base = draft.given("table", normal(4, 4))
    for kind in ("sum", "min", "max"):
        getattr(draft, f"scatter_{kind}")(x, group, base)
    draft.write(draft.max(y, 2))
    draft.write(draft.take(x, 3, 2, 0, 0, 2, 2))
    draft.write(draft.einsum(x, y, "i2k2", "k2j2", "j2i2"))
    draft.write(draft.dense(x, draft.given("matrix", normal(2, 3))))
    draft.segment_softmax_sum(draft.slice(y, 0, 2), x, group)
    columns = draft.given("id_rows", np.arange(18).reshape(9, 2) % 3)
    draft.write(draft.lookup(table, draft.column(columns, 1)))
    return draft


def test_saved_program_keeps_its_meaning(backend):
    """The file is never rewritten. Running this module writes it if it is missing."""
    model = onnx.load(SAVED)
    saved = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    expected = [saved[f"expected_{output.name}"] for output in model.graph.output]
    Draft().check(run(backend.session(model), {}), expected)


if __name__ == "__main__" and not SAVED.exists():
    draft = every_step()
    graph = draft.graph(constants=draft.feeds)
    for output, exact in zip(graph.output, draft.expected, strict=True):
        graph.initializer.append(numpy_helper.from_array(exact, f"expected_{output.name}"))
    onnx.save(bare_model(graph), SAVED)
