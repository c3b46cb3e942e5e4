"""DLRM's products of features."""

import numpy as np
import pytest

from ort_ext.rewrite import optimize_with_report
from tests.rewrite.support import (
    assert_close,
    check,
    check_left_alone,
    floats,
    op_counts,
    our_session,
    parse,
    retyped,
)

PARTS = "float[B, 8] a, float[B, 8] b, float[B, 16] c"
CAT = "joined = Concat<axis = 1>(a, b, c)  x = Reshape(joined, features)"
STACKS = [
    CAT,
    """a1 = Unsqueeze(a, axis)  b1 = Unsqueeze(b, axis)  c2 = Reshape(c, two)
       x = Concat<axis = -2>(a1, b1, c2)""",
    """ab = Concat<axis = 1>(a, b)  ab2 = Reshape(ab, two)  c2 = Reshape(c, two)
       x = Concat<axis = 1>(ab2, c2)""",
]
PRODUCT = "t = Transpose<perm = [0, 2, 1]>(x)  z = MatMul(x, t)"
SHAPES = {"features": [-1, 4, 8], "two": [-1, 2, 8], "axis": [1], "flat": [-1, 16]}
SAMPLES = [{"a": floats(n, 8), "b": floats(n, 8, seed=1), "c": floats(n, 16)} for n in (5, 1)]
# As the default exporter, the legacy exporter and `z.flatten(1)[:, positions]` spell it.
SELECTIONS = [
    "last = Transpose<perm = [1, 2, 0]>(z)  picked = GatherND(last, pairs)  y = Transpose(picked)",
    """last = Transpose<perm = [1, 2, 0]>(z)  merged = Flatten<axis = 2>(last)
       size = Shape<start = 2>(z)  starts = Mul(rows, size)  at = Add(columns, starts)
       picked = Gather(merged, at)  y = Transpose(picked)""",
    "merged = Reshape(z, flat)  y = Gather<axis = 1>(merged, positions)",
]


def whole(body, outputs=""):
    return parse(f"({PARTS}) => (float[B, ?, ?] z{outputs})", body, **SHAPES)


def selected(selection, rows, columns, outputs=""):
    rows, columns = np.array(rows), np.array(columns)
    where = {"pairs": np.stack([rows, columns], 1), "positions": rows * 4 + columns}
    signature, body = f"({PARTS}) => (float[B, ?] y{outputs})", f"{CAT} {PRODUCT} {selection}"
    return parse(signature, body, rows=rows, columns=columns, **where, **SHAPES)


def inputs_of(model):
    (node,) = (node for node in model.graph.node if node.op_type == "PairwiseDot")
    return node.input


@pytest.mark.parametrize("product", [PRODUCT, 'z = Einsum<equation = "bid, bjd -> bij">(x, x)'])
@pytest.mark.parametrize("stack", STACKS)
def test_the_stack_is_never_made(stack, product):
    result, _ = check(whole(f"{stack} {product}"), *SAMPLES)
    assert inputs_of(result)[:2] == ["a", "b"]
    assert not {"Concat", "Transpose", "MatMul", "Einsum"} & op_counts(result).keys()


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_other_float_types(dtype):
    """NumPy is the reference, since ONNX Runtime 1.24 cannot load the float64 original."""
    feeds = {name: array.astype(dtype) for name, array in SAMPLES[0].items()}
    result, report = optimize_with_report(retyped(whole(f"{CAT} {PRODUCT}"), dtype))
    assert report.operators == {"PairwiseDot": 1}
    x = np.concatenate(list(feeds.values()), axis=1).reshape(-1, 4, 8)
    assert_close(our_session(result).run(None, feeds), [x @ x.transpose(0, 2, 1)])


def test_stack_that_is_needed_anyway_is_read_as_it_is():
    result, _ = check(whole(f"{CAT} {PRODUCT}", ", float[B, 32] joined"), *SAMPLES)
    assert inputs_of(result) == ["x"]


@pytest.mark.parametrize(
    "stack",
    [
        "joined = Concat<axis = 0>(a, b)  x = Reshape(joined, two)",
        "joined = Concat<axis = 1>(a, b, c)  x = Reshape(joined, halves)",
        "c2 = Reshape(c, two)  x = Concat<axis = 2>(c2, c2)",
    ],
)
def test_parts_that_are_not_whole_features_of_a_sample_stay_joined(stack):
    model = parse(
        f"({PARTS}) => (float[?, ?, ?] z)", f"{stack} {PRODUCT}", halves=[-1, 2, 16], **SHAPES
    )
    assert inputs_of(check(model, *SAMPLES)[0]) == ["x"]


@pytest.mark.parametrize("selection", SELECTIONS)
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("side", ["lower", "upper"])
def test_triangle(side, offset, selection):
    pairs = np.tril_indices(4, -offset) if side == "lower" else np.triu_indices(4, offset)
    result, _ = check(selected(selection, *pairs), *SAMPLES)
    assert op_counts(result).keys() <= {"*PairwiseDot", "Constant", "Reshape"}


@pytest.mark.parametrize("selection", SELECTIONS)
@pytest.mark.parametrize(
    "pairs", [([1, 2, 2, 3, 3], [0, 0, 1, 0, 1]), ([1, 2, 3, 2, 3, 3], [0, 0, 0, 1, 1, 2])]
)
def test_any_other_choice_of_pairs_stays(selection, pairs):
    result, _ = check(selected(selection, *pairs), *SAMPLES)
    assert {"Gather", "GatherND"} & op_counts(result).keys()


def test_products_that_are_needed_whole_are_computed_once():
    model = selected(SELECTIONS[0], *np.tril_indices(4, -1), outputs=", float[B, 4, 4] z")
    assert check(model, *SAMPLES)[1].operators == {"PairwiseDot": 1}


@pytest.mark.parametrize(
    ("shape", "body"),
    [
        ("B, 27, 16", PRODUCT),
        ("B, 65, 512", PRODUCT),
        ("B, F, 8", PRODUCT),
        ("1, 4, 8", PRODUCT),
        ("B, 4, 8", "t = Transpose<perm = [0, 2, 1]>(other)  z = MatMul(x, t)"),
        ("4, 4, 4", "t = Transpose<perm = [1, 0, 2]>(x)  z = MatMul(x, t)"),
        ("B, 4, 8", 'z = Einsum<equation = "bdi,bdj->bij">(x, x)'),
        ("B, 4, 4", 'z = Einsum<equation = "bid,bdj->bij">(x, x)'),
    ],
)
def test_near_miss_or_no_gain(shape, body):
    check_left_alone(parse(f"(float[{shape}] x, float[{shape}] other) => (float[?, ?, ?] z)", body))
