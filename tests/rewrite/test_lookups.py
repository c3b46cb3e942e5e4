"""Pooled lookups, quantized tables, and lookups that programs read."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import ort_ext
from tests.rewrite.support import (
    check,
    check_left_alone,
    floats,
    ids,
    op_counts,
    our_session,
    parse,
)
from tests.support.sessions import stock_session

TABLE = floats(50, 16)
PADDED = "(int64[B, L] i, bool[C, M] keep, float[D, N] w) => (float[] y)"
PREAMBLE = (
    "rows = Gather(table, i) k = Unsqueeze(keep, two) v = Unsqueeze(w, two) f = Cast<to=1>(k)"
)
POOLINGS = {
    "sum": "y = ReduceSum<keepdims=0>(rows, one)",
    "mean": "y = ReduceMean(rows, one)",
    "max": "y = ReduceMax<keepdims=0>(rows, one)",
    "sequence first": "y = ReduceMin<keepdims=0>(rows, zero)",
    "masked": "m = Mul(f, rows) s = ReduceSum(m, one) n = ReduceSum(f, one)"
    " c = Max(n, half) y = Div(s, c)",
    "weighted max": "m = Mul(rows, v) y = ReduceMax<keepdims=0>(m, one)",
    "chosen sum": "m = Where(k, rows, nought) y = ReduceSum<keepdims=0>(m, one)",
    "chosen mean": "m = Where(k, nought, rows) y = ReduceMean<keepdims=0>(m, one)",
    "filled max": "m = Where(k, lowest, rows) y = ReduceMax<keepdims=0>(m, one)",
    "filled min": "m = Where(k, rows, half) y = ReduceMin(m, one)",
    "attention": "a = Unsqueeze(w, one) y = MatMul(a, rows)",
    "einsum": 'y = Einsum<equation="bl,bld->bd">(w, rows)',
}
CONSTANTS = {"zero": [0], "one": [1], "two": [2], "nought": 0.0, "half": 0.5, "lowest": -np.inf}


def pooling(formula, preamble=PREAMBLE, signature=PADDED, **tables):
    model = parse(signature, f"{preamble} {formula}", 21, **CONSTANTS, **tables or {"table": TABLE})
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    model.graph.output[0].CopyFrom(onnx.shape_inference.infer_shapes(model).graph.output[0])
    return model


def histories(*shapes):
    for shape, other in shapes or [[(5, 7)] * 2, [(1, 1)] * 2, [(1, 4), (3, 4)], [(40, 90)] * 2]:
        keep = ids(2, *other) > -1
        keep[0] = False
        yield {"i": ids(50, *shape), "keep": keep, "w": floats(*other)}


@pytest.mark.parametrize("name", POOLINGS)
def test_a_pooled_lookup_is_a_bag(name):
    result, report = check(pooling(POOLINGS[name]), *histories())
    assert report.operators["EmbeddingBag" if "Where" in POOLINGS[name] else "PaddedBag"] == 1
    assert not any(x.op_type == "Gather" and x.input[0] == "table" for x in result.graph.node)


@pytest.mark.parametrize("name", ["sum", "max", "masked", "chosen sum", "filled max", "filled min"])
def test_histories_of_no_length(name):
    check(pooling(POOLINGS[name]), *histories([(3, 0)] * 2))


def test_a_row_that_is_not_chosen_cannot_leak():
    table = np.where(np.arange(50)[:, None] == 0, np.nan, TABLE).astype(np.float32)
    indices = np.array([[0, 3, 0], [0, 0, 0]])
    check(
        pooling(POOLINGS["chosen sum"], table=table),
        {"i": indices, "keep": indices > 0, "w": floats(2, 3)},
    )


@pytest.mark.parametrize(
    "formula",
    [
        "y = ReduceSum(rows, two)",
        "y = ReduceSum(rows)",
        "m = Where(k, rows, half) y = ReduceSum(m, one)",
        "m = Mul(rows, rows) y = ReduceSum(m, one)",
    ],
)
def test_other_reductions_are_left(formula):
    check_left_alone(pooling(formula))


def codes(dtype, *shape):
    info = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(shape).integers(info.min, info.max + 1, shape).astype(dtype)


def block_gather(**attributes):
    listed = ", ".join(f"{name}={value}" for name, value in attributes.items())
    return f"rows = com.microsoft.GatherBlockQuantized<{listed}>(q, i, s"


WHOLE = "t = DequantizeLinear{}(q, s, z) rows = Gather(t, i)"
INT4, UINT4 = ml_dtypes.int4, ml_dtypes.uint4
# The nodes, the type of the codes, their width, and the shapes of the scales and the zero points.
QUANTIZED = {
    "dynamic": ("g = Gather(q, i) rows = DequantizeLinear(g, s, z)", np.uint8, 48, (), ()),
    "pairs": (
        "t = DequantizeLinear(q, s, z) g = Gather(t, i) c = QuantizeLinear(g, s, z)"
        " rows = DequantizeLinear(c, s, z)",
        np.int8, 48, (), (),
    ),
    "by row": (WHOLE.format("<axis=0>"), np.int8, 48, (50,), (50,)),
    "nibbles": (WHOLE.format(""), UINT4, 48, (), ()),
    "blocks": (WHOLE.format("<axis=1, block_size=16>"), INT4, 48, (50, 3), (50, 3)),
    "gathered int4": (block_gather(block_size=16) + ", z)", INT4, 48, (50, 3), (50, 3)),
    "gathered uint4": (block_gather(block_size=32) + ")", UINT4, 48, (50, 2), ()),
    "gathered bytes": (block_gather(block_size=16, bits=8) + ")", np.uint8, 48, (50, 3), ()),
    "packed": (block_gather(block_size=16, bits=4) + ")", np.uint8, 24, (50, 3), ()),
    "packed points": (block_gather(block_size=16, bits=4) + ", z)", np.uint8, 24, (50, 3), (50, 2)),
    "half": ("g = Gather(q, i) rows = Cast<to=1>(g)", np.float16, 48, (), ()),
    "half table": ("t = Cast<to=1>(q) rows = Gather(t, i)", np.float16, 48, (), ()),
}  # fmt: skip


def quantized(name, formula, rank=2):
    nodes, dtype, width, scales, points = QUANTIZED[name]
    q = floats(50, width, dtype=dtype) if dtype == np.float16 else codes(dtype, 50, width)
    given = {
        "q": q,
        "s": np.abs(floats(*scales)) / 100,
        "z": codes(np.uint8 if dtype == np.float16 else dtype, *points),
    }
    signature = PADDED.replace("[]", f"[{', '.join('?' * rank)}]")
    return pooling(formula, PREAMBLE.replace("rows = Gather(table, i)", nodes), signature, **given)


@pytest.mark.parametrize("formula", ["sum", "filled max"])
@pytest.mark.parametrize("name", QUANTIZED)
def test_quantized_rows_are_pooled_in_place(name, formula):
    model = quantized(name, POOLINGS[formula])
    result, report = check(model, *histories())
    assert report.operators["QuantizedBag"] == 1
    assert not op_counts(result).keys() & {"DequantizeLinear", "GatherBlockQuantized"}
    sizes = [sum(len(x.raw_data) for x in each.graph.initializer) for each in (result, model)]
    assert sizes[0] <= sizes[1]


@pytest.mark.parametrize("name", ["by row", "blocks", "gathered int4"])
def test_slow_lookups_of_quantized_rows_are_replaced(name):
    result, _ = check(quantized(name, "y = Relu(rows)", rank=3), *histories())
    assert op_counts(result)["*QuantizedBag"] == 1


def test_scales_by_column_are_left_to_the_runtime():
    nodes = WHOLE.format("<axis=1>") + " y = Relu(rows)"
    check_left_alone(
        pooling(nodes, "", q=codes(np.int8, 50, 50), s=floats(50), z=codes(np.int8, 50))
    )


def test_external_nibbles_stay_in_their_file(tmp_path):
    model, path = quantized("blocks", POOLINGS["sum"]), tmp_path / "model.onnx"
    (feeds, *_), expected = histories(), stock_session(model)
    onnx.save(model, path, save_as_external_data=True, size_threshold=100)
    actual = ort_ext.create_session(path).run(None, feeds)[0]
    np.testing.assert_allclose(actual, expected.run(None, feeds)[0], atol=1e-4)


FEATURES = """
    a = Gather<axis=1>(i, first) ra = Gather(table, a)
    b = Slice(i, one, two, one) sb = Squeeze(b, one) rb = Gather(other, sb)
    all = Gather(table, i) flat = Flatten(all)
    x = Concat<axis=1>(ra, rb, flat) h = MatMul(x, weight) r = Relu(h)
    s = ReduceSum<keepdims=0>(all, one) y = Mul(r, s)
"""


@pytest.mark.parametrize("batch", ["B", 6])
def test_features_are_read_by_one_program(batch):
    given = {"table": TABLE / 9, "other": floats(60, 5), "weight": floats(69, 16), "first": -3}
    model = parse(
        f"(int32[{batch}, 3] i) => (float[{batch}, 16] y)", FEATURES, **CONSTANTS, **given
    )
    samples = [
        {"i": ids(50, n, 3).astype(np.int32)} for n in ([6, 0, 1, 300] if batch == "B" else [6])
    ]
    result, _ = check(model, *samples)
    assert op_counts(result) == {"*RowProgram": 1}
    with pytest.raises(Exception, match=r"\[4\] is 77"):
        our_session(result).run(None, {"i": np.int32([[0] * 3] * 4 + [[0, 0, 77]] * 2)})


def test_attention_over_a_history_stores_no_rows():
    body = """
        keys = Gather(table, i) candidate = Gather(table, j) column = Unsqueeze(candidate, one)
        shape = Shape(keys) query = Expand(column, shape) gap = Sub(query, keys)
        x = Concat<axis=2>(query, keys, gap) scores = MatMul(x, weight)
        shares = Softmax<axis=1>(scores)
        weighted = Mul(keys, shares) y = ReduceSum<keepdims=0>(weighted, one)
    """
    model = parse(
        "(int64[B, L] i, int64[C] j) => (float[?, 16] y)",
        body,
        one=[1],
        table=TABLE,
        weight=floats(48, 1) / 30,
    )
    result, report = check(
        model, *({"i": ids(50, b, n), "j": ids(50, c)} for b, n, c in [(4, 9, 4), (4, 1, 1)])
    )
    assert report.operators == {"RowProgram": 1, "PaddedBag": 1}
    assert not op_counts(result)["Gather"]


@pytest.mark.parametrize(("bits", "error"), [(16, 1e-3), (8, 1e-2), (4, 0.12)])
@pytest.mark.parametrize("is_optimized", [False, True])
def test_quantize_tables(bits, error, is_optimized):
    given = {"table": floats(900, 16), "other": floats(60, 5), "weight": floats(69, 16), "first": 0}
    model = parse("(int64[B, 3] i) => (float[B, 16] y)", FEATURES, **CONSTANTS, **given)
    result = ort_ext.quantize_tables(ort_ext.optimize(model) if is_optimized else model, bits)
    largest = max(len(x.raw_data) for x in result.graph.initializer)
    assert largest == 900 * {16: 32, 8: 24, 4: 12}[bits]
    feeds = {"i": ids(50, 200, 3)}
    (expected,) = stock_session(model).run(None, feeds)
    for session in (our_session(result), stock_session(result)):
        distance = np.linalg.norm(session.run(None, feeds)[0] - expected) / np.linalg.norm(expected)
        assert error / 30 < distance < error


def test_quantize_tables_says_what_it_left():
    body = "rows = Gather(table, i) y = Gemm<transB=1>(rows, table)"
    model = parse("(int64[B] i) => (float[B, 900] y)", body, table=floats(900, 16))
    with pytest.warns(UserWarning, match="other than a table"):
        assert (
            numpy_helper.to_array(ort_ext.quantize_tables(model).graph.initializer[0]).dtype
            == np.float32
        )
    with pytest.raises(ValueError, match="4, 8 or 16"):
        ort_ext.quantize_tables(model, 3)
