"""The bodies against recorded answers, and against the kernels."""

import itertools

import ml_dtypes
import numpy as np
import onnx
import pytest

from ort_ext.expansions.registry import EXPANSIONS
from ort_ext.schema import SCHEMAS
from tests.expansions.stock import portable_model, run_body
from tests.support.conformance import CASES
from tests.support.samples import sample
from tests.support.sessions import FLOATS, INTEGERS, RUNTIME_ERRORS, feeds_of, run, stock_session

# 24 is the newest that the oldest supported runtime loads.
OPSETS = range(13, 25)
ANSWERED = [case for case in CASES if case.op in EXPANSIONS and not case.is_error]
ONE_OF_EACH = {(case.op, case.attributes.get("reduction")): case for case in ANSWERED}.values()
ACTIVATIONS = [name for name in SCHEMAS if f"{name}Grad" in SCHEMAS and name != "Sparsemax"]
REDUCTIONS = ["sum", "prod", "min", "max", "mean", "sqrt_n"]
SPECIAL = [0, 0.5, 2.5, 6, 1e4, np.inf, np.nan]


def name_of(case):
    return case.name


def assert_same(cpu, op, *inputs, ulps=8, floor=0.0, **attributes):
    """The body is within `ulps` of the kernel, counted at no less than the size `floor`."""
    expected = cpu.outputs(op, *inputs, **attributes)
    for body, kernel in zip(run_body(op, *inputs, **attributes), expected, strict=True):
        assert (body.dtype, body.shape) == (kernel.dtype, kernel.shape)
        if kernel.dtype not in FLOATS:
            np.testing.assert_array_equal(body, kernel, err_msg=str(attributes))
            continue
        info = ml_dtypes.finfo(kernel.dtype)
        rtol = float(info.eps) * (ulps if kernel.itemsize > 2 else 1)
        atol = max(
            rtol * floor, 1e3 * float(info.tiny) if kernel.itemsize > 2 else float(info.tiny)
        )
        np.testing.assert_allclose(
            body.astype(float), kernel.astype(float), rtol, atol, err_msg=str(attributes)
        )


def sweep(dtype):
    info = ml_dtypes.finfo(dtype)
    tiny_to_huge = 2 ** np.linspace(info.minexp, info.maxexp - 1, 300)
    sizes = np.concatenate([tiny_to_huge, np.linspace(0, 20, 700), SPECIAL])
    return np.concatenate([sizes, -sizes]).astype(dtype)


def test_only_group_by_window_lacks_a_body():
    assert set(SCHEMAS) - set(EXPANSIONS) == {"GroupByWindow"}


@pytest.mark.parametrize("case", ANSWERED, ids=name_of)
def test_conformance(case):
    model = portable_model(case.op, case.inputs, case.attributes, shapes=True)
    case.check(run(stock_session(model), feeds_of(case.inputs)))


@pytest.mark.parametrize("opset", OPSETS)
def test_every_opset(opset):
    for case in ONE_OF_EACH:
        model = portable_model(case.op, case.inputs, case.attributes, opset, shapes=True)
        (function,) = model.functions
        used = function.opset_import[0].version
        assert used == opset or (opset < used <= 18 and case.op.startswith(("Seg", "Sca", "Emb")))
        assert not any(node.op_type == "ScatterND" for node in function.node)
        onnx.checker.check_model(model, full_check=True)
        case.check(run(stock_session(model), feeds_of(case.inputs)))


@pytest.mark.parametrize("opset", OPSETS)
@pytest.mark.parametrize("op", ["BiasAdd", "PairwiseDot", "SortSegments"])
def test_every_opset_of_operators_with_no_recorded_answers(op, opset):
    call = sample(op)
    model = portable_model(op, call.inputs, call.attributes, opset, shapes=True)
    assert model.functions[0].opset_import[0].version == max(opset, 13 + (op == "PairwiseDot"))
    onnx.checker.check_model(model, full_check=True)
    call.check_outputs(run(stock_session(model), feeds_of(call.inputs)))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("op", ACTIVATIONS)
def test_activations_and_gradients_over_the_whole_range(cpu, op, dtype):
    x, parameters = sweep(dtype), [[]]
    if op == "Snake":
        x = x[~(np.abs(x) > 100) | np.isinf(x)]
        alpha = np.resize([0.75, -2, 0], x.shape).astype(dtype)
        parameters = [[alpha], [alpha, np.array([0.25], dtype)]]
    dy = np.resize([1, -0.5, 2, 0, np.nan], x.shape).astype(dtype)
    for extra in parameters:
        # Where a function crosses zero, its error is relative to its largest term.
        assert_same(cpu, op, x, *extra, floor=op in ("HardSigmoid", "Snake"))
        crosses = op in ("Mish", "Selu", "Elu", "Snake")
        assert_same(cpu, f"{op}Grad", dy, x, *extra, ulps=16, floor=2 * crosses)


def test_level_hard_sigmoid(cpu):
    x = np.float32([-np.inf, 3, np.inf, np.nan])
    assert_same(cpu, "HardSigmoid", x, alpha=0.0)
    assert_same(cpu, "HardSigmoidGrad", np.ones_like(x), x, alpha=0.0)


def test_small_messages_add_up_before_they_meet_a_large_base(cpu):
    """The optimizer makes a base of what the model added afterwards."""
    messages = np.full(4096, 2.0**-12, np.float32)
    assert_same(cpu, "ScatterReduce", np.float32([1e4]), np.zeros(4096, np.int64), messages)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers(cpu, dtype):
    limits = np.iinfo(dtype)
    x = np.array([limits.min, 0, 1, 3, limits.max], dtype)
    assert_same(cpu, "RationalTanh", x)
    for mode in ("assign", "add", "sub"):
        assert_same(cpu, "DenseUpdate", x, x[::-1] // 2 + x, mode=mode)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_sparsemax(cpu, dtype, axis):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5, 6, 7))
    x[0, 0, :3], x[1, 1], x[2, 2, 2], x[3, 3, 3], x[4, 4] = -np.inf, -np.inf, np.nan, np.inf, 3e4
    for scores in (x.astype(dtype), np.zeros((0, 3, 0), dtype)):
        assert_same(cpu, "Sparsemax", scores, axis=axis, floor=1)
        y = cpu("Sparsemax", scores, axis=axis)
        dy = rng.normal(size=y.shape).astype(dtype)
        assert_same(cpu, "SparsemaxGrad", dy, y, axis=axis, floor=4)


def segment_data(rng, shape, dtype):
    data = rng.integers(-3, 4, shape).astype(dtype)
    if dtype in FLOATS and data.size > 20:
        data.flat[[1, 8, 14, -1]] = np.nan, np.inf, -np.inf, np.nan
    return data


SEGMENT_TYPES = [*FLOATS, np.dtype(np.int32), np.dtype(np.int64)]
TYPED_REDUCTIONS = [
    pytest.param(dtype, reduction, id=f"{dtype}-{reduction}")
    for dtype, reduction in itertools.product(SEGMENT_TYPES, REDUCTIONS)
    if reduction != "sqrt_n" or dtype in FLOATS
]


@pytest.mark.parametrize(("dtype", "reduction"), TYPED_REDUCTIONS)
def test_segment_reductions(cpu, dtype, reduction):
    rng = np.random.default_rng(0)
    table, base = segment_data(rng, (6, 2, 3), dtype), segment_data(rng, (7, 2, 3), dtype)
    ids = np.array([4, -1, 0, 4, -7, 2, 4, 0], np.int32)
    indices = np.array([5, 0, -1, 2, 2, -6, 3, 1])
    weights = rng.integers(1, 4, (8, 2)).astype(dtype)
    count = np.array(7)

    def check(op, *inputs, **attributes):
        assert_same(cpu, op, *inputs, reduction=reduction, **attributes)

    check("SegmentReduce", table, ids, count, indices, weights, negative_ids="wrap")
    check("SegmentReduce", table, ids, None, indices, negative_ids="drop", empty="extreme")
    check("SegmentReduce", table, abs(indices[:6, None] * [1, 2]), None, None, weights[:6, :1])
    check("SegmentReduce", table, np.array(1))
    check("SegmentReduce", table[:0], ids[:0], count[None])
    check("SegmentReduce", table[:, :0], abs(ids[:6]))
    check("EmbeddingBag", table, indices, np.array([0, 0, 3, 8]), weights, padding_idx=-1)
    check("EmbeddingBag", table, indices, np.array([0, 2, 2, 7]), include_last_offset=1)
    check("EmbeddingBag", table, indices, indices[:0])
    for include_self in (0, 1) if reduction != "sqrt_n" else ():
        inputs = base, ids, table, indices, weights
        check("ScatterReduce", *inputs, include_self=include_self, negative_ids="drop")
        check("ScatterReduce", base[:0], ids[:0], table[:0], include_self=include_self)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("negative_ids", ["drop", "wrap"])
def test_segment_softmax(cpu, dtype, negative_ids):
    scores = segment_data(np.random.default_rng(0), (8, 3), dtype) - dtype.type(200)
    ids, count = np.array([4, -1, 0, 4, -5, 2, 4, 0]), np.array(5, np.int32)
    for rows in (8, 0):
        inputs = scores[:rows], ids[:rows], count
        assert_same(cpu, "SegmentSoftmax", *inputs, negative_ids=negative_ids)


@pytest.mark.parametrize("negative_ids", ["drop", "wrap"])
def test_sort_segments(cpu, negative_ids):
    ids, indices = np.random.default_rng(0).integers(-7, 7, (2, 300), np.int32)
    for size, rest in itertools.product([300, 1, 0], [[], [indices]]):
        inputs = ids[:size], np.array(7), *(array[:size] for array in rest)
        assert_same(cpu, "SortSegments", *inputs, negative_ids=negative_ids)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("activation", ["none", "relu"])
def test_bias_add(cpu, dtype, activation):
    rng = np.random.default_rng(0)
    x, bias, residual = (segment_data(rng, shape, dtype) for shape in [(9, 4), 4, (9, 4)])
    assert_same(cpu, "BiasAdd", x, bias, activation=activation)
    assert_same(cpu, "BiasAdd", x, bias, residual[::-1], activation=activation)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("pairs", ["all", "lower", "upper"])
def test_pairwise_dot(cpu, dtype, pairs):
    rng = np.random.default_rng(0)
    several, one = segment_data(rng, (6, 3, 4), dtype), segment_data(rng, (6, 4), dtype)
    cases = [(several, one), (one,), (several[:0], one[:0]), (several[..., :0],)]
    for features, diagonal in itertools.product(cases, [0, 1]):
        assert_same(cpu, "PairwiseDot", *features, pairs=pairs, diagonal=diagonal)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_in_top_k(cpu, dtype):
    rng = np.random.default_rng(0)
    scores, targets = segment_data(rng, (40, 4), dtype), rng.integers(-1, 6, 40)
    assert_same(cpu, "InTopK", scores, targets, k=2)
    assert_same(cpu, "InTopK", scores, targets, np.array([3], np.int32))
    assert_same(cpu, "InTopK", scores[:, :0], targets, k=1)
    assert_same(cpu, "InTopK", scores[:0], targets[:0], k=1)


@pytest.mark.parametrize("headroom_bits", [2, 14, 23])
@pytest.mark.parametrize("types", list(itertools.product(["int8", "uint8"], repeat=2)), ids=str)
def test_quantized_add(cpu, types, headroom_bits):
    x, y = np.arange(256).astype(types[0])[:, None], np.arange(0, 256, 5).astype(types[1])
    inputs = x, y, *(np.array(bound, np.float32) for bound in (-1, 1, -20.3, 6.1))
    body = run_body("QuantizedAdd", *inputs, headroom_bits=headroom_bits)
    kernel = cpu.outputs("QuantizedAdd", *inputs, headroom_bits=headroom_bits)
    assert np.abs(body[0].astype(np.int64) - kernel[0]).max() <= 1
    assert body[1:] == kernel[1:]


@pytest.mark.parametrize(
    ("ids", "count", "negative_ids"),
    [
        ([0, 3], 3, "error"),
        ([0, -1], 3, "error"),
        ([0, 3], 3, "drop"),
        ([0, -4], 3, "wrap"),
        ([0, 0], 0, "error"),
    ],
)
def test_a_bad_id_is_still_an_error(ids, count, negative_ids):
    inputs = np.array(ids), np.array(count)
    for op, data in [("SegmentReduce", [np.ones(2, np.float32)]), ("SortSegments", [])]:
        with pytest.raises(RUNTIME_ERRORS, match="out of data bounds"):
            run_body(op, *data, *inputs, negative_ids=negative_ids)


def test_long_sum_does_not_drift():
    data = np.full(1_000_000, 0.1, np.float32)
    (total,) = run_body("SegmentReduce", data, np.zeros(len(data), np.int32))
    np.testing.assert_allclose(total, 100_000, rtol=1e-6)


@pytest.mark.parametrize("offsets", [[1, 2], [0, 2, 1]])
def test_bad_offsets_are_refused(offsets):
    with pytest.raises(RUNTIME_ERRORS, match="Reshape"):
        run_body("EmbeddingBag", np.ones((3, 2), np.float32), np.arange(3), np.array(offsets))


@pytest.mark.parametrize("high", [0, -1, np.inf, np.nan])
def test_bad_quantization_range_is_refused(high):
    codes = np.ones(2, np.uint8)
    with pytest.raises(RUNTIME_ERRORS, match="Reshape"):
        run_body("QuantizedAdd", codes, codes, *np.float32([0, 1, 0, high]))
