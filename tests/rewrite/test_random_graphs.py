"""Random graphs against the stock runtime: the analysis must hold, and rewrites change nothing."""

import re

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import assume, given, reject, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from ort_ext import create_session
from ort_ext.rewrite.analysis.analyzer import Analyzer
from ort_ext.rewrite.analysis.assumptions import Assumptions
from ort_ext.rewrite.analysis.sizes import parts
from tests.rewrite.support import assert_close, check, floats, ids, parse, retyped
from tests.support.sessions import RUNTIME_ERRORS, run, session_options, stock_session

CONSTANTS = {
    "one": [1],
    "two": [2],
    "zero": [0],
    "unit": 1.0,
    "half": 0.5,
    "nil": 0.0,
    "low": -3.4028235e38,
}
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
    (
        "node",
        "@h = Reshape({node}, heads)  @p = Mul(@h, directions)"
        "@k = ReduceSum<keepdims = 0>(@p, two)  @u = Unsqueeze(@k, two)  @m = Mul(@h, @u)"
        "@r = Shape({node})  @ = Reshape(@m, @r)",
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
def networks(draw, width, opset=20):
    """The body of a network on x, u, i, j, w and single, and its outputs' names."""
    values, body = {"node": ["x"], "edge": ["u"]}, ""
    steps = (
        STEPS
        if opset >= 18
        else [step for step in STEPS if not re.search("reduction|heads", step[1])]
    )
    for number in range(draw(st.integers(2, 7))):
        kind, template = draw(st.sampled_from(steps))
        # Listed newest first, so that steps tend to chain.
        choices = {name + again: values[name][::-1][:3] for name in values for again in ("", "2")}
        choices |= {
            "ids": ["i", "j"],
            "weights": ["w", "single", "half", "row"],
            "fill": ["nil", "unit", "low"],
            "fill2": ["nil", "unit", "half"],
            "reduction": ["add", "max", "min", "mul"],
            "first": ["none", "min", "max"],
        }
        picks = {k: draw(st.sampled_from(v)) for k, v in choices.items() if f"{{{k}}}" in template}
        body += template.format(**picks).replace("@", f"v{number}") + "\n"
        values[kind].append(f"v{number}")
    made = {name: kind for kind in values for name in values[kind][1:]}
    outputs = sorted({f"v{number}", *draw(st.lists(st.sampled_from(sorted(made)), max_size=2))})
    return body, outputs


def build(body, outputs, width, opset=20, names="NEEEEK"):
    """`names` has one for the first axis of each input. The runtime does not hold us to them."""
    inputs = f"float[{{}}, {width}] x, float[{{}}, {width}] u, int64[{{}}] i, int64[{{}}] j"
    inputs = f"{inputs}, float[{{}}, 1] w, float[{{}}, 1] single".format(*names)
    results = ", ".join(f"float[?, {width}] {name}" for name in outputs)
    if opset < 13:
        body = re.sub(r"Unsqueeze\((\w+), one\)", r"Unsqueeze<axes = [1]>(\1)", body)
    weights = {"matrix": floats(width, width) / (width + 2), "row": floats(width)}
    heads = 2 - width % 2
    weights |= {
        "heads": [-1, heads, width // heads],
        "directions": floats(heads, width // heads) / 9,
    }
    return parse(f"({inputs}) => ({results})", body, opset, **weights, **CONSTANTS)


def make_feeds(width, nodes, edges):
    feeds = {"x": floats(nodes, width), "u": floats(edges, width, seed=1), "w": floats(edges, 1)}
    return feeds | {"i": ids(nodes, edges), "j": ids(nodes, edges, seed=1), "single": floats(1, 1)}


def stock_results(model, feeds):
    """Skips a case that the stock runtime refuses."""
    try:
        return stock_session(model).run(None, feeds)
    except RUNTIME_ERRORS:
        reject()


def check_moderate(model, feeds):
    assume(all(np.all(np.abs(y) < 1e30) for y in stock_results(model, feeds)))
    check(model, feeds)


NODES, EDGES = st.integers(1, 6), st.integers(0, 9)


@pytest.mark.parametrize("width", [3, 32])  # Wide rows share sorts and merge biases.
@settings(max_examples=100)
@given(st.data(), NODES, EDGES)
def test_random_network(width, data, nodes, edges):
    check_moderate(build(*data.draw(networks(width)), width), make_feeds(width, nodes, edges))


@settings(max_examples=80)
@given(networks(32), NODES, EDGES, st.sets(st.sampled_from("uijw"), max_size=2))
def test_axes_that_share_a_name_but_not_a_size(network, nodes, edges, broadcast):
    feeds = make_feeds(32, nodes, edges)
    feeds |= {name: make_feeds(32, nodes, 1)[name] for name in broadcast}
    body, outputs = network
    body += f"all = Concat<axis = 0>({', '.join(outputs)})  size = Shape<end = 1>(u)"
    body += "cut = Slice(all, zero, size)"
    check_moderate(build(body, ["all", "cut"], 32, names="NNNNNN"), feeds)


@settings(max_examples=40)
@given(networks(3), NODES, EDGES, st.sampled_from(["x", "unit", "early"]))
def test_network_in_a_loop_that_hides_a_name(network, nodes, edges, hidden):
    body, outputs = network
    body = re.sub(r"\bx\b", "early", body) if hidden == "x" else body
    loop = f"""early = Identity(x)  alias = Identity({hidden})
        result = Loop(trips, "", half) <body = b (int64 k, bool go, float {hidden}_) =>
        (bool on, float next) {{ on = Identity(go)  {body}  both = Mul(alias, {hidden}_)
        a = ReduceSum<keepdims = 0>({outputs[-1]})  b = ReduceSum<keepdims = 0>(both)
        next = Add(a, b) }}>  y = Expand(result, wide)"""
    if hidden != "x":
        loop = loop.replace(body, re.sub(rf"\b{hidden}\b", "alias", body))
    model = build(loop.replace(f"{hidden}_", hidden), ["y"], 3)
    constants = {"trips": np.array(2), "wide": np.array([1, 3])}
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in constants.items())
    check_moderate(model, make_feeds(3, nodes, edges))


@pytest.mark.parametrize(("opset", "ir_version"), [(11, 3), (12, 7), (13, 3), (18, 8)])
@settings(max_examples=20)
@given(st.data(), NODES, EDGES)
def test_old_opsets_and_ir_versions(opset, ir_version, data, nodes, edges):
    body, outputs = data.draw(networks(3, opset))
    model = build(f"{body} soft = Softplus({outputs[0]})", [*outputs, "soft"], 3, opset)
    feeds, model.ir_version = make_feeds(3, nodes, edges), ir_version
    for tensor in model.graph.initializer if ir_version < 4 else ():
        model.graph.input.append(
            helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        )
    expected = stock_results(model, feeds)
    assume(all(np.all(np.abs(y) < 1e30) for y in expected))
    session = create_session(model, session_options(), mend=False)
    assert_close(session.run(None, feeds), expected)
    assert not session.get_overridable_initializers()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
@settings(max_examples=30)
@given(networks(32), NODES, EDGES)
def test_every_float_type(dtype, network, nodes, edges):
    """The result must load wherever the original does, and keep its results wherever that runs."""
    model = retyped(build(*network, 32), dtype)
    feeds = {
        k: (v / 4).astype(dtype) if v.dtype.kind == "f" else v
        for k, v in make_feeds(32, nodes, edges).items()
    }
    try:
        original = stock_session(model)
    except RUNTIME_ERRORS:
        return
    session = create_session(model, session_options(), mend=False)
    try:
        expected = run(original, feeds)
    except RUNTIME_ERRORS:
        return
    if all(np.all(np.abs(y.astype(float)) < 1e3) for y in expected):
        assert_close(run(session, feeds), expected)


@settings(max_examples=150)
@given(networks(4), NODES, st.integers(1, 9), st.integers(0, 99), st.booleans())
def test_magnitudes_far_apart_and_infinities(network, nodes, edges, seed, has_infinity):
    """Each element must be right by itself: a large neighbour is no excuse.

    Wherever float32 gives the stock runtime a finite and accurate answer, ours must have one too.
    """
    model, feeds, random = (
        build(*network, 4),
        make_feeds(4, nodes, edges),
        np.random.default_rng(seed),
    )
    for name in "xu":  # No signs, so that no sum cancels.
        feeds[name] = np.abs(feeds[name]) * np.float32(10) ** random.choice(
            [-12, 0, 12], (len(feeds[name]), 1)
        ).astype(np.float32)
    feeds["w"], feeds["single"] = np.abs(feeds["w"]), np.abs(feeds["single"])
    if has_infinity:
        feeds[random.choice(["x", "u"])][0, 0] = np.inf
    for tensor in model.graph.initializer:
        if tensor.name in ("matrix", "row", "directions"):
            tensor.CopyFrom(
                numpy_helper.from_array(np.abs(numpy_helper.to_array(tensor)), tensor.name)
            )
    assume(not re.search(r"Sub|low", network[0]))
    inner = onnx.ModelProto.FromString(model.SerializeToString())
    inner.graph.output.extend(
        onnx.ValueInfoProto(name=node.output[0])
        for node in inner.graph.node
        if node.output[0] not in network[1]
    )
    # The stock runtime's max and min drop NaN, and ours keep it.
    assume(not any(np.isnan(y).any() for y in stock_results(inner, feeds)))
    actual = create_session(model, session_options(), mend=False).run(None, feeds)
    for got, wanted in zip(actual, stock_results(model, feeds), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-30)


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
    terms = Analyzer(converted, Assumptions())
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
