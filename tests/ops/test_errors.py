"""Bad inputs and attributes: the error names the operator and the value, and the session lives."""

import numpy as np
import pytest
from onnx.numpy_helper import from_array

from tests.support.arrays import normal, segment_ids
from tests.support.calls import Call
from tests.support.references import ACTIVATIONS, expect
from tests.support.references.expected import Refused
from tests.support.samples import sample


def floats(*shape):
    return normal(shape)


def quantized(x=(3,), y=(3,), ends=(0, 1, 0, 1), **attributes):
    codes = np.zeros(x, np.uint8), np.zeros(y, np.int8)
    return Call("QuantizedAdd", *codes, *map(np.float32, ends), **attributes)


X, IDS, BASE, ROWS = floats(4, 3), [0, 1, 1, 2], floats(5, 3), [3, 0, 1, 1]
CODES = np.zeros((4, 6), np.uint8)

# A call, then what its error must mention.
REFUSALS = [
    *((Call(f"{op}Grad", X, floats(3, 4)), "dy", "[4, 3]", "[3, 4]") for op in ACTIVATIONS),
    (Call("EluGrad", X, X, alpha=-2.0), "alpha", -2),
    (Call("EluGrad", X, X, alpha=0.0), "alpha", 0),
    (Call("SoftShrink", X, lower=2.5), "lower", 2.5, "upper"),
    (Call("HardShrinkGrad", X, X, upper=-1.5), "lower", "upper", -1.5),
    (Call("Snake", X, floats(4)), "alpha", "[4]", "[4, 3]"),
    (Call("Snake", floats(1, 3), floats(4, 3)), "alpha", "[4, 3]", "[1, 3]"),
    (Call("Snake", X, floats(3), floats(2, 4, 3)), "scale", "[2, 4, 3]"),
    (Call("SnakeGrad", floats(3), X, floats(3)), "dy", "[3]", "[4, 3]"),
    (Call("Sparsemax", X, axis=2), "axis", 2),
    (Call("Sparsemax", X, axis=-3), "axis", -3),
    (Call("Sparsemax", floats()), "axis"),
    (Call("SparsemaxGrad", X, floats(4)), "dy", "[4]"),
    (Call("SegmentReduce", X, [0, 1, 2, 7], 5), "segment_ids[3]", 7, "[0, 5)"),
    (Call("SegmentReduce", X, [0, 5, 2, 1], 5, negative_ids="drop"), "segment_ids[1]", 5),
    (Call("SegmentReduce", X, [0, -1, 2, 1]), "segment_ids[1]", -1),
    (Call("SegmentReduce", X, [0, -6, 2, 1], 5, negative_ids="wrap"), "segment_ids[1]", -6),
    (Call("SegmentReduce", X, IDS, negative_ids="wrap"), "wrap", "num_segments"),
    (Call("SegmentReduce", floats(4, 0), [0, 1, 2, 7], 5), "segment_ids[3]", 7),
    (Call("SegmentReduce", X, IDS, 0), "segment_ids[0]"),
    (Call("SegmentReduce", X, [0, 1, 2]), "segment_ids", "[3]", "[4, 3]"),
    (Call("SegmentReduce", X, IDS, [3, 3]), "num_segments", "[2]"),
    (Call("SegmentReduce", X, IDS, 3, [0, 4, 1, 1]), "indices[1]", 4),
    (Call("SegmentReduce", X, IDS, 3, [0, 1, -5, 1]), "indices[2]", -5),
    (Call("SegmentReduce", X, IDS, 3, [0, 1, 2**32, 1]), "indices[2]", 2**32),
    (Call("SegmentReduce", floats(0, 3), IDS, 3, [0, 0, 0, 0]), "indices[0]"),
    (Call("SegmentReduce", X, IDS, 3, [0, 1]), "indices", "[2]"),
    (Call("SegmentReduce", X, IDS, 3, None, floats(3)), "weights", "[3]"),
    (Call("SegmentReduce", X, IDS, 3, None, floats(1, 3)), "weights", "[1, 3]"),
    (Call("SegmentReduce", X, IDS, reduction="median"), "reduction", "median", "sqrt_n"),
    (Call("SegmentReduce", X, IDS, negative_ids="clip"), "negative_ids", "clip", "drop"),
    (Call("SegmentReduce", X, IDS, empty="nan"), "empty", "nan", "extreme"),
    (Call("SegmentReduce", IDS, IDS, reduction="sqrt_n"), "sqrt_n", "int64"),
    (Call("ScatterReduce", BASE, [0, 1, 5, 2], X), "segment_ids[2]", 5, "[0, 5)"),
    (Call("ScatterReduce", BASE, [0, 1, -1, 2], X), "segment_ids[2]", -1),
    (Call("ScatterReduce", BASE, IDS, floats(4, 2)), "base", "[5, 3]"),
    (Call("ScatterReduce", floats(), IDS, floats(4)), "base"),
    (Call("ScatterReduce", BASE, IDS, X, reduction="sqrt_n"), "reduction", "sqrt_n"),
    (Call("EmbeddingBag", X, [0, 4], [0]), "indices[1]", 4),
    (Call("EmbeddingBag", X, ROWS, [1, 2]), "offsets[0]", 1),
    (Call("EmbeddingBag", X, ROWS, [0, 3, 2]), "offsets[2]", 2),
    (Call("EmbeddingBag", X, ROWS, [0, -1]), "offsets[1]", -1),
    (Call("EmbeddingBag", X, ROWS, [0, 5]), "offsets[1]", 5),
    (Call("EmbeddingBag", X, ROWS, [0, 5], include_last_offset=1), "offsets[1]", 5),
    (Call("EmbeddingBag", X, ROWS, np.int64([]), include_last_offset=1), "offsets", "[0]"),
    (Call("EmbeddingBag", X, ROWS, [[0, 2]]), "offsets", "[1, 2]"),
    (Call("EmbeddingBag", X, ROWS, [0], floats(3)), "weights", "[3]"),
    (Call("EmbeddingBag", X, ROWS, [0], padding_idx=4), "padding_idx", 4),
    (Call("EmbeddingBag", X, ROWS, [0], padding_idx=-5), "padding_idx", -5),
    (Call("PaddedBag", X, [[0, 1], [4, 2]]), "indices[2]", 4),
    (Call("PaddedBag", X, 1), "indices", "[]"),
    (Call("QuantizedBag", CODES, [[0, -5]]), "indices[1]", -5),
    (Call("QuantizedBag", CODES, ROWS, [0, 5]), "offsets[1]", 5),
    (Call("QuantizedBag", CODES, ROWS, format="fused8"), "table", "[4, 6]", 8),
    (Call("QuantizedBag", CODES, ROWS, None, None, floats(3)), "scales", "[3]", "[4, 1]"),
    (Call("QuantizedBag", CODES, ROWS, format="int4", block_size=3), "block_size", 3),
    (Call("QuantizedBag", CODES.view(np.int8), ROWS, format="int4"), "table", "int8", "uint8"),
    (Call("RepeatIndices", [2, -1]), "counts[1]", -1),
    (Call("RepeatIndices", [2, 2**33]), "counts[1]", "2^33"),
    (Call("ScatterAlong", BASE, [0, 5, 1, 1], X), "index[1]", 5, "[0, 5)"),
    (Call("ScatterAlong", X, [[0, 1, -4]] * 4, X, axis=1, negative_ids="wrap"), "index[2]", -4),
    (Call("ScatterAlong", X, [0, 1, 3], X, axis=1, reduction="replace"), "index[2]", 3),
    (Call("ScatterAlong", BASE, [0, 1, 2], X, axis=1), "updates", "[4, 3]", "[5, 3]"),
    (Call("ScatterAlong", X, IDS, X, span=3), "span", 3),
    (Call("Neighbours", X, ROWS, k=1), "point_batch[1]", "sorted"),
    (Call("Neighbours", X, None, np.float32(-1), k=1), "radius", -1),
    (Call("Neighbours", X, None, None, floats(2, 2), k=1), "queries", "[2, 2]"),
    (Call("FarthestPoints", X), "ratio", "count"),
    (Call("FarthestPoints", X, None, np.float32(1.5)), "ratio", 1.5),
    (Call("SearchSorted", X, BASE), "values", "[5, 3]"),
    (Call("SegmentSoftmax", X, IDS, 2), "segment_ids[3]", 2),
    (Call("SegmentSoftmax", X, [0, -1, 1, 1]), "segment_ids[1]", -1),
    (Call("SegmentSoftmax", X, [0, 1]), "segment_ids", "[2]"),
    (Call("SortSegments", IDS, 2), "segment_ids[3]", 2),
    (Call("SortSegments", [-1, 0, 1]), "segment_ids[0]", -1),
    (Call("SortSegments", [IDS]), "segment_ids", "[1, 4]"),
    (Call("SortSegments", IDS, None, [0, 1]), "indices", "[2]", "[4]"),
    (Call("BiasAdd", X, floats(4)), "bias", "[4]", "[4, 3]"),
    (Call("BiasAdd", X, floats(3), floats(3)), "residual", "[3]", "[4, 3]"),
    (Call("PairwiseDot", X, floats(4)), "features[1]", "[4]"),
    (Call("PairwiseDot", X, X, floats(4, 2, 5)), "features[2]", "[4, 2, 5]", "[4, 3]"),
    (Call("PairwiseDot", X, floats(5, 3)), "features[1]", "[5, 3]"),
    (Call("PairwiseDot", X, floats(4, 64, 3)), "features[1]", 64),
    (Call("PairwiseDot", X, diagonal=2), "diagonal", 2),
    (Call("InTopK", X, IDS), "k"),
    (Call("InTopK", X, IDS, 2, k=2), "k"),
    (Call("InTopK", X, IDS, [1, 2]), "k", "[2]"),
    (Call("InTopK", X, [0, 1], k=1), "targets", "[2]"),
    (Call("InTopK", floats(4), IDS, k=1), "predictions", "[4]"),
    (quantized(y=(4,)), "[3]", "[4]"),
    (quantized(ends=(2.5, 2.5, 0, 1)), "min_x", 2.5),
    (quantized(ends=(0, 1, 3.5, 1)), "min_y", 3.5),
    (quantized(ends=(0, np.inf, 0, 1)), "max_x", "inf"),
    (quantized(ends=(0, 1, np.nan, 1)), "min_y", "nan"),
    (quantized(ends=([0, 0], 1, 0, 1)), "min_x", "[2]"),
    (quantized(headroom_bits=1), "headroom_bits", 1, 23),
    (quantized(headroom_bits=24), "headroom_bits", 24, 23),
    (Call("DenseUpdate", X, floats(3), mode="add"), "update", "[3]", "[4, 3]"),
    (Call("DenseUpdate", X, X, mode="mul"), "mode", "mul", "assign"),
    (Call("DenseUpdate", X, X), "mode"),
    (Call("GroupByWindow", IDS, window_size=0), "window_size", 0),
    (Call("GroupByWindow", IDS, window_size=-3), "window_size", -3),
    (Call("GroupByWindow", IDS), "window_size"),
    (Call("GroupByWindow", [IDS], window_size=2), "keys", "[1, 4]"),
]


@pytest.mark.parametrize("refusal", REFUSALS, ids=lambda r: "-".join(map(str, [r[0].op, *r[1:]])))
def test_error_names_the_cause(backend, refusal):
    call, *words = refusal
    with pytest.raises(Refused):
        expect(call.op, *call.inputs, **call.attributes)
    call.check_refused(backend, *words)


@pytest.mark.parametrize(
    ("op", "attribute", "value"),
    [
        ("Elu", "alpha", 2),
        ("Elu", "alpha", [2.0]),
        ("Elu", "alpha", from_array(floats())),
        ("Sparsemax", "axis", 0.0),
        ("SegmentReduce", "reduction", 1),
    ],
)
def test_an_attribute_of_the_wrong_type_is_not_taken_for_a_missing_one(cpu, op, attribute, value):
    Call(op, *sample(op).inputs, **{attribute: value}).check_refused(cpu, attribute)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("width", [1, 20])
@pytest.mark.parametrize("pattern", ["sorted", "uniform"])
@pytest.mark.parametrize("size", [600, pytest.param(40_003, marks=pytest.mark.large)])
def test_the_first_bad_id_is_named_and_the_session_lives(backend, size, pattern, width, threads):
    data, rows = normal((size, width)), np.arange(size)
    ids = segment_ids(pattern, size, size // 2)
    good = Call("SegmentReduce", data, ids, size // 2, rows)
    session = backend.node_session(good.op, *good.inputs, threads=threads)
    for places in ([0], [size - 1], [size // 2 + 1, size - 2]):
        for position, name in ((1, "segment_ids"), (3, "indices")):
            for value in (size, -size - 1, 2**32, -(2**63)):
                inputs = [array.copy() for array in good.inputs]
                inputs[position][places] = value
                words = f"{name}[{places[0]}]", value
                Call(good.op, *inputs).check_refused(backend, *words, threads=threads)
    assert backend.node_session(good.op, *good.inputs, threads=threads) is session
    good.check_outputs(good.run(backend, threads))
