"""Searches over all pairs, neighbours along an axis, and scatters along later axes."""

import numpy as np
import pytest

from tests.rewrite.support import check, check_left_alone, floats, ids, op_counts, parse

CLOUDS = "(float[B, N, 3] q, float[B, M, 3] p) => (int64[B, N, 4] y)"
PARTS = """
    t = Transpose<perm=[0, 2, 1]>(p) inner = MatMul(q, t) twice = Mul(inner, two)
    qq = Mul(q, q) qn = ReduceSum(qq, last) tt = Pow(t, two) pn = ReduceSum(tt, one)
    a = Unsqueeze(q, at2) b = Unsqueeze(p, one) gap = Sub(a, b)
"""
NEAREST = "v, y = TopK<largest=0>(d, k)"
DISTANCES = {
    "closeness": "s = Sub(twice, pn) d = Sub(s, qn) v, y = TopK(d, k)",
    "negated": "n = Neg(pn) m = Neg(twice) s = Sub(n, m) d = Sub(s, qn) v, y = TopK(d, k)",
    "cdist": f"s = Sub(qn, twice) e = Add(s, pn) c = Clip(e, nought) d = Sqrt(c) {NEAREST}",
    "differences": f"s = Pow(gap, two) d = ReduceSum<keepdims=0>(s, last) {NEAREST}",
    "norm": f"d = ReduceL2<keepdims=0>(gap, last) {NEAREST}",
}
NUMBERS = {"two": 2.0, "nought": 0.0, "last": [-1], "one": [1], "at2": [2], "k": [4]}


def search(formula, signature=CLOUDS):
    return parse(signature, f"{PARTS} {formula}", **NUMBERS)


@pytest.mark.parametrize("form", DISTANCES)
def test_top_k_over_distances(form):
    samples = [
        {"q": floats(b, n, 3), "p": floats(b, m, 3, seed=1)} for b, n, m in [(2, 9, 30), (1, 1, 4)]
    ]
    result, _ = check(search(DISTANCES[form]), *samples)
    assert op_counts(result).keys() & {"*Neighbours", "TopK", "MatMul"} == {"*Neighbours"}


def test_a_point_that_is_not_finite_is_the_farthest():
    p = floats(1, 8, 3)
    p[0, 2] = np.inf
    check(search(DISTANCES["differences"]), {"q": floats(1, 5, 3), "p": p})


@pytest.mark.parametrize(
    "formula",
    [
        f"d = Sub(twice, pn) {NEAREST}",
        f"d = Sub(pn, inner) {NEAREST}",
        f"s = Sub(pn, twice) d = Clip(s, nought) {NEAREST}",
        "d = ReduceL2<keepdims=0>(gap, last) v, y = TopK(d, k)",
    ],
    ids=["farthest", "another factor", "clipped without its own norm", "largest"],
)
def test_other_rankings_stay(formula):
    check_left_alone(search(formula))


GROUPED = """
    near = Gather(x, i) own = Unsqueeze(x, one) offset = Sub(near, own)
    spread = Expand(own, wide) both = Concat<axis=-1>(offset, spread)
"""
LAYERS = {
    "dense": "h = MatMul(both, w) r = Relu(h) y = ReduceMax<keepdims=0>(r, one)",
    "mean": "h = MatMul(both, w) r = Tanh(h) m = Mul(r, offset) y = ReduceMean<keepdims=0>(m, one)",
    "convolution": "u = Unsqueeze(both, zero) t = Transpose<perm=[0, 3, 2, 1]>(u)"
    " h = Conv(t, kernel) r = LeakyRelu(h) m = ReduceMax<keepdims=0>(r, at2)"
    " s = Squeeze(m, zero) y = Transpose(s)",
}


@pytest.mark.parametrize("form", LAYERS)
def test_neighbours_along_an_axis(form):
    weights = {"w": floats(32, 16), "kernel": floats(16, 32, 1, 1)}
    model = parse(
        "(float[N, 16] x, int64[N, 5] i) => (float[N, 16] y)",
        GROUPED + LAYERS[form],
        zero=[0],
        wide=[1, 5, 1],
        **weights,
        **NUMBERS,
    )
    result, _ = check(model, *({"x": floats(n, 16) / 9, "i": ids(n, n, 5)} for n in (1, 70)))
    assert not op_counts(result).keys() & {"Conv", "ReduceMax", "ReduceMean"}


@pytest.mark.parametrize("axis", [0, 1])
def test_a_full_index_is_one_node(axis):
    base, given = [("N, 8", "E, 8"), ("8, N", "8, E")][axis]
    signature = f"(float[{base}] x, int64[{given}] i, float[{given}] u) => (float[{base}] y)"
    model = parse(signature, f'y = ScatterElements<axis={axis}, reduction="add">(x, i, u)')
    sample = {"x": floats(6, 8), "i": ids(6, 20, 8), "u": floats(20, 8)}
    result, _ = check(model, {name: x.T.copy() if axis else x for name, x in sample.items()})
    assert op_counts(result) == {"*ScatterAlong": 1}


def test_a_canvas_is_written_once():
    body = """zeros = ConstantOfShape(size) turned = Transpose(zeros) places = Unsqueeze(i, one)
        filled = ScatterND(turned, places, u) canvas = Transpose(filled)
        y = Reshape(canvas, image)"""
    model = parse(
        "(int64[E] i, float[E, 3] u) => (float[1, 3, 4, 5] y)",
        body,
        size=[3, 20],
        one=[1],
        image=[1, 3, 4, 5],
    )
    result, _ = check(
        model, *({"i": np.array([7, -1, 0, 12])[:n], "u": floats(n, 3)} for n in (4, 0))
    )
    assert result.graph.node[-1].op_type == "ScatterAlong"
