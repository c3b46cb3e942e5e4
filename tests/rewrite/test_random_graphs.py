"""Random graphs against the stock runtime: the analysis must hold, and rewrites change nothing."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ort_ext.rewrite.analysis.analyzer import Analyzer
from ort_ext.rewrite.analysis.sizes import parts
from tests.rewrite.support import check, floats, ids, parse
from tests.support.sessions import RUNTIME_ERRORS, stock_session

CONSTANTS = {"one": [1], "zero": [0], "unit": 1.0, "half": 0.5, "nil": 0.0, "low": -3.4028235e38}
SCATTER = """
    @c = Unsqueeze({ids}, one)  @s = Shape({edge})  @i = Expand(@c, @s)
    @r = Shape({node})  @z = Expand({fill}, @r)
"""
REDUCE = 'ScatterElements<reduction = "{reduction}">'

# Each step makes a value with a row for each node, or for each edge, out of earlier ones.
STEPS = [
    ("edge", "@ = Gather({node}, {ids})"),
    ("edge", "@c = Unsqueeze({ids}, one)  @ = GatherND({node}, @c)"),
    ("edge", "@ = Mul({edge}, {weights})"),
    ("edge", "@ = Mul({edge2}, {edge})"),
    ("edge", "@g = Gather({node}, {ids})  @ = Mul({weights}, @g)"),
    ("edge", "@t = Tanh({edge})  @ = Mul({edge2}, @t)"),
    ("node", f"{SCATTER} @ = {REDUCE}(@z, @i, {{edge}})"),
    ("node", f"{SCATTER} @ = {REDUCE}({{node2}}, @i, {{edge2}})"),
    (
        "node",
        f"{SCATTER} @f = Expand({{fill}}, @s)"
        '@b = ScatterElements<reduction = "{first}">(@z, @i, @f)'
        f"@ = {REDUCE}(@b, @i, {{edge}})",
    ),
    (
        "node",
        '@c = Unsqueeze({ids}, one)  @ = ScatterND<reduction = "{reduction}">({node}, @c, {edge})',
    ),
    (
        "node",
        "@n = Shape<end = 1>(x)  @z = ConstantOfShape(@n)  @e = Shape({ids})  @o = Expand(unit, @e)"
        '@k = ScatterElements<reduction = "add">(@z, {ids}, @o)  @m = Max(@k, unit)'
        "@d = Unsqueeze(@m, one)  @ = Div({node}, @d)",
    ),
    ("node", "@ = Add({node}, {node2})"),
    ("node", "@p = Gemm({node}, matrix)  @ = Add(@p, {node2})"),
    ("node", "@p = Gemm({node}, matrix, row)  @ = Add({node2}, @p)"),
    ("node", "@ = Add({node}, row)"),
    ("node", "@ = Relu({node})"),
    ("node", "@ = Mul({node}, {fill2})"),
    ("node", "@t = Tanh({node})  @ = Sub({node2}, @t)"),
    ("node", "@a = Abs({node})  @g = Greater(@a, half)  @ = Where(@g, {node2}, {fill2})"),
]


@st.composite
def networks(draw, width):
    values, body = {"node": ["x"], "edge": ["u"]}, ""
    for number in range(draw(st.integers(2, 7))):
        kind, template = draw(st.sampled_from(STEPS))
        # Listed newest first, so that steps tend to chain.
        choices = {name + again: values[name][::-1][:3] for name in values for again in ("", "2")}
        choices |= {
            "ids": ["i", "j"],
            "weights": ["w", "single", "half", "row"],
            "fill": ["nil", "unit", "low"],
            "fill2": ["nil", "unit", "half"],
            "reduction": ["add", "max", "min"],
            "first": ["none", "min", "max"],
        }
        picks = {k: draw(st.sampled_from(v)) for k, v in choices.items() if f"{{{k}}}" in template}
        body += template.format(**picks).replace("@", f"v{number}") + "\n"
        values[kind].append(f"v{number}")
    made = {name: kind for kind in values for name in values[kind][1:]}
    outputs = sorted({f"v{number}", *draw(st.lists(st.sampled_from(sorted(made)), max_size=2))})
    inputs = f"float[N, {width}] x, float[E, {width}] u, int64[E] i, int64[E] j"
    results = ", ".join(f"float[?, {width}] {name}" for name in outputs)
    signature = f"({inputs}, float[E, 1] w, float[K, 1] single) => ({results})"
    matrix = floats(width, width) / (width + 2)
    return parse(signature, body, matrix=matrix, row=floats(width), **CONSTANTS)


@pytest.mark.parametrize("width", [3, 32])  # Wide rows share sorts and merge biases.
@settings(max_examples=150)
@given(st.data(), st.integers(1, 6), st.integers(0, 9))
def test_random_network(width, data, nodes, edges):
    model = data.draw(networks(width))
    feeds = {"x": floats(nodes, width), "u": floats(edges, width, seed=1), "w": floats(edges, 1)}
    feeds |= {"i": ids(nodes, edges), "j": ids(nodes, edges, seed=1), "single": floats(1, 1)}
    assume(all(np.all(np.abs(y) < 1e30) for y in stock_session(model).run(None, feeds)))
    check(model, feeds)


# Steps on a tensor of any shape, and on vectors of sizes. Many combinations are invalid.
LAYOUTS = [
    ("data", "@ = Reshape({data}, {sizes})"),
    ("data", "@ = Reshape<allowzero = 1>({data}, {sizes})"),
    ("data", "@ = Expand({data}, {sizes})"),
    ("data", "@ = Unsqueeze({data}, {small})"),
    ("data", "@ = Flatten({data})"),
    ("data", "@ = Transpose({data})"),
    ("data", "@ = Add({data}, {data2})"),
    ("data", "@ = Concat<axis = 0>({data}, {data2})"),
    ("data", "@ = Slice({data}, {small}, {sizes}, zero)"),
    ("data", "@ = Slice({data}, {small}, end)"),
    ("data", "@ = ConstantOfShape({sizes})"),
    ("data", "@ = ReduceSum({data}, one)"),
    ("sizes", "@ = Shape({data})"),
    ("sizes", "@ = Shape<end = 1>({data})"),
    ("sizes", "@ = Concat<axis = 0>({sizes}, {sizes2})"),
    ("sizes", "@ = Gather({sizes}, {small})"),
    ("sizes", "@ = Add({sizes}, {small})"),
    ("sizes", "@ = Mul({sizes}, {sizes2})"),
    ("sizes", "@ = Div({sizes}, two)"),
    ("sizes", "@e = Equal({sizes}, {small})  @ = Where(@e, one, {sizes})"),
]
SMALL = {"zero": [0], "one": [1], "two": [2], "minus": [-1]}


def evaluate(size, arrays):
    def value(symbol):
        if symbol.origin is None:
            return np.broadcast_shapes(*((evaluate(s, arrays),) for s in symbol.broadcast))[0]
        array = arrays[symbol.origin.value.name]
        return array.item() if symbol.axis is None else array.shape[symbol.axis]

    return sum(n * np.prod([value(s) for s in symbols], dtype=int) for symbols, n in parts(size))


@settings(max_examples=150)
@given(st.data(), st.tuples(*[st.integers(0, 3)] * 3))
def test_analysis_holds_at_run_time(data, lengths):
    feeds = {"x": floats(*lengths[:2]), "z": floats(lengths[2], 1)}
    values, body, arrays = (
        {"data": ["x", "z"], "sizes": ["shape", "minus"]},
        "shape = Shape(x)",
        feeds,
    )
    model = None
    for number in range(8):
        kind, template = data.draw(st.sampled_from(LAYOUTS))
        choices = {name + again: values[name][::-1] for name in values for again in ("", "2")}
        picks = {
            k: data.draw(st.sampled_from(v)) for k, v in (choices | {"small": list(SMALL)}).items()
        }
        longer = f"{body}\n{template.format(**picks).replace('@', f'v{number}')}"
        trial = parse("(float[A, B] x, float[C, 1] z) => ()", longer, end=[2**63 - 1], **SMALL)
        names = [node.output[0] for node in trial.graph.node]
        trial.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        try:
            results = stock_session(trial).run(None, feeds)
        except RUNTIME_ERRORS:
            continue
        if results[-1].size < 50 and (kind == "data" or np.abs(results[-1]).sum() < 12):
            model, body, arrays = trial, longer, feeds | dict(zip(names, results, strict=True))
            values[kind].append(f"v{number}")
    assume(model is not None)
    arrays |= {name: np.array(value) for name, value in SMALL.items()}
    converted = ir.from_proto(model)
    terms = Analyzer(converted)
    with terms.scope(converted.graph):
        for node in converted.graph:
            terms.add(node)
            term, array = terms[node.outputs[0]], arrays[node.outputs[0].name]
            np.testing.assert_array_equal(arrays[term.value.name], array, strict=True)
            if term.shape is not None:
                assert tuple(evaluate(size, arrays) for size in term.shape) == array.shape
            if term.elements is not None:
                assert [evaluate(size, arrays) for size in term.elements] == array.ravel().tolist()
            assert term.fill is None or np.all(array == term.fill)
