"""Subgraphs, functions, opsets, metadata, and loops that are not quite EmbeddingBag."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from ort_ext.rewrite import files, optimize_with_report
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.patterns import ANY, op
from ort_ext.rewrite.rule import rule
from tests.rewrite.support import (
    EXPORTS,
    assert_close,
    check,
    check_left_alone,
    floats,
    ids,
    op_counts,
    our_session,
    parse,
)
from tests.support.sessions import RUNTIME_ERRORS, stock_session

LAYER = """
    g = Gather({x}, j)  size = Shape(g)  index = Expand(i, size)
    {y} = ScatterElements<reduction = "add">({x}, index, g)
""".format
INPUTS = "float[N, 3] x, int64[E, 1] i, int64[E] j"
FEEDS = {"x": floats(4, 3), "i": ids(4, 7, 1), "j": ids(4, 7, seed=1)}
LISHT = "t = Tanh(x)  y = Mul(x, t)"
VECTOR = "(float[N] x) => (float[N] y)"


def test_branches_of_an_if():
    model = parse(
        f"({INPUTS}, bool flag) => (float[N, 3] y)",
        f"""y = If(flag) <
            then_branch = a () => (float[N, 3] p) {{ {LAYER(x="x", y="p")} }},
            else_branch = b () => (float[N, 3] q) {{ {LAYER(x="x", y="r")}  q = Neg(r) }}>""",
    )
    result, _ = check(model, *(FEEDS | {"flag": np.array(flag)} for flag in (True, False)))
    assert (op_counts(result)["*ScatterReduce"], op_counts(result)["Gather"]) == (2, 0)


def loop(step, initial="x"):
    return parse(
        f"({INPUTS}) => (float[?, ?] y)",
        f"""y = Loop(three, yes, {initial}) <body = b (int64 n, bool go, float[?, ?] h)
            => (bool on, float[?, ?] next) {{ on = Identity(go)  {step} }}>""",
        three=3,
        yes=True,
    )


def test_state_carried_through_a_loop():
    result, _ = check(loop(LAYER(x="h", y="next")), FEEDS)
    assert op_counts(result)["*ScatterReduce"] == 1


def test_state_that_grows_in_a_loop_is_not_taken_at_its_first_size():
    step = """g = Gather(x, j)  size = Shape(g)  index = Expand(i, size)
        s = ScatterElements<reduction = "add">(h, index, g)  next = Concat<axis = 1>(s, x)"""
    assert op_counts(check(loop(step), FEEDS)[0])["*ScatterReduce"] == 1


def function(name, signature, body):
    return (
        f'<domain: "local", opset_import: ["" : 20, "local" : 1]> {name} {signature} {{ {body} }}'
    )


def test_local_functions_called_with_different_shapes():
    model = parse(
        f"({INPUTS}, float[N, 5] z) => (float[N, 3] y, float[N, 5] w)",
        "y = local.Outer(x, i, j)  w = local.Layer(z, i, j)",
        functions=function("Layer", "(x, i, j) => (y)", LAYER(x="x", y="y"))
        + function("Outer", "(x, i, j) => (y)", "h = local.Layer(x, i, j)  y = Relu(h)"),
    )
    result, _ = check(model, FEEDS | {"z": floats(4, 5)})
    assert (op_counts(result)["*ScatterReduce"], op_counts(result)["Gather"]) == (2, 0)


def test_function_with_nothing_to_gain_stays_a_function():
    functions = function("Double", "(x) => (y)", "y = Add(x, x)")
    check_left_alone(parse(VECTOR, "y = local.Double(x)", functions=functions))


def test_operator_of_another_domain_is_not_mistaken_for_a_standard_one():
    check_left_alone(parse(VECTOR, "t = local.Tanh(x)  y = Mul(x, t)"))


def test_random_values_are_never_taken_as_equal():
    body = "a = RandomUniformLike(x)  b = RandomUniformLike(x)  t = Tanh(a)  y = Mul(b, t)"
    check_left_alone(parse(VECTOR, body))


def test_nodes_out_of_order():
    model = parse(VECTOR, "y = Mul(x, t)  t = Tanh(x)")
    assert op_counts(check(model, {"x": floats(5)})[0]) == {"*Lisht": 1}


def test_two_outputs_that_become_one_node():
    model = parse(
        "(float[N] x) => (float[N] y, float[N] z)", f"{LISHT}  u = Tanh(x)  z = Mul(x, u)"
    )
    check(model, {"x": floats(5)})


def test_malformed_node_is_left_for_the_runtime_to_refuse():
    body = 'y = ScatterElements<axis = 7, reduction = "add">(x, i, x)  z = Mul(x)  w = Gather(x)'
    signature = "(float[N] x, int64[N] i) => (float[N] y, float[N] z, float[N] w)"
    check_left_alone(parse(signature, body), "breaks ONNX's rules")


def test_sizes_stay_small_in_a_deep_graph():
    """Each block would otherwise double the polynomial, or nest a broadcast one level deeper."""
    block = "c{0} = Concat<axis = 0>(x{0}, x0)  s{0} = Shape(c{0})  t{0} = Tile(c{0}, s{0})"
    body = "".join(f"{block.format(n)}  x{n + 1} = Add(t{n}, x0)\n" for n in range(600))
    model = parse("(float[N] x0) => (float[?] y)", f"{body}  t = Tanh(x600)  y = Mul(x600, t)")
    assert optimize_with_report(model)[1].operators == {"Lisht": 1}


def test_metadata_is_kept():
    model = parse(VECTOR, f"{LISHT}  unused = Neg(x)")
    model.doc_string, model.producer_name, model.model_version = "Déjà vu", "someone", 7
    model.graph.doc_string, model.graph.output[0].doc_string = "graph", "output"
    helper.set_model_props(model, {"labels": "a,b"})
    result, _ = check(model, {"x": floats(5)})
    for field in ("doc_string", "producer_name", "model_version"):
        assert getattr(result, field) == getattr(model, field)
    assert model.metadata_props[0] in result.metadata_props
    assert (result.graph.name, result.graph.doc_string) == ("test", "graph")


@pytest.mark.parametrize("opset", [6, 29])
def test_opset_that_the_rules_do_not_know_is_left_with_a_note(opset):
    model = parse(VECTOR, LISHT, opset=opset)
    check_left_alone(model)
    assert f"opset {opset}" in optimize_with_report(model)[1].notes[0]


def test_sparse_initializer_is_never_lost():
    model = parse(VECTOR, "s = Add(x, sparse)  t = Tanh(s)  y = Mul(s, t)")
    values = numpy_helper.from_array(np.ones(1, np.float32), "sparse")
    positions = numpy_helper.from_array(np.zeros(1, np.int64))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, positions, [3]))
    check_left_alone(model)


LEGACY_BAG = """
    n = Shape(ids)  bounds = Concat<axis = 0>(off, n)  ends = Slice(bounds, one, last, zero)
    count = Size(ends)
    y = Loop(count, yes) <body = b (int64 k, bool go) => (bool on, float[?] bag) {
        s = Gather(bounds, k)  e = Gather(ends, k)  s1 = Unsqueeze(s, zero)  e1 = Unsqueeze(e, zero)
        part = Slice(ids, s1, e1, zero)  picked = Gather(table, part)
        bag = ReduceMean<axes = [0], keepdims = 0>(picked)  on = Identity(yes) }>
"""
BAG_FEEDS = {"ids": ids(6, 9), "off": np.array([0, 2, 3, 7])}


def legacy_bag(body=LEGACY_BAG, yes=True):
    signature = "(int64[E] ids, int64[B] off) => (float[?, ?] y)"
    return parse(
        signature, body, 13, table=floats(6, 2), one=[1], zero=[0], last=[2**63 - 1], yes=yes
    )


def test_bag_at_opset_13_raises_the_opset_for_its_portable_body():
    result, report = check(legacy_bag(), BAG_FEEDS)
    assert op_counts(result) == {"*EmbeddingBag": 1}
    assert "Raised the opset" in report.notes[0]


@pytest.mark.parametrize(
    "model",
    [
        legacy_bag(yes=False),
        legacy_bag(LEGACY_BAG.replace("Slice(bounds, one,", "Slice(bounds, zero,")),
        legacy_bag(LEGACY_BAG.replace("Size(ends)", "Size(ids)")),
        legacy_bag(LEGACY_BAG.replace("axes = [0]", "axes = [1]")),
        legacy_bag(LEGACY_BAG.replace("ReduceMean", "ReduceL2")),
    ],
)
def test_near_miss_of_a_legacy_bag(model):
    check_left_alone(model)


@pytest.mark.parametrize("offsets", [[1, 3], [0, 5, 2], [0, 50]])
def test_offsets_that_torch_refuses_are_an_error(offsets):
    session = our_session(optimize_with_report(legacy_bag())[0])
    with pytest.raises(RUNTIME_ERRORS, match="EmbeddingBag: offsets"):
        session.run(None, BAG_FEEDS | {"off": np.array(offsets)})


@pytest.mark.parametrize("name", ["torch_bag_mean_dynamo", "bag_max_last_padding_dynamo"])
def test_no_change_to_one_node_of_a_loop_goes_unnoticed(name):
    """Swaps each operator for its neighbour in turn. The result may be rewritten only if equal."""
    swaps = {"Add": "Sub", "Sub": "Add", "Less": "Greater", "Equal": "Less", "Div": "Mul"}
    swaps |= {"Greater": "Less", "ReduceMean": "ReduceSum", "ReduceMax": "ReduceMin"}
    model = onnx.load(EXPORTS / f"{name}.onnx")
    nodes = [node for graph in files.graphs(model) for node in graph.node if node.op_type in swaps]
    feeds = {"ids": ids(10, 30), "off": np.array([0, 4, 4, 11, 20, 30])}
    assert len(nodes) > 10
    for node in nodes:
        original, node.op_type = node.op_type, swaps[node.op_type]
        result, report = optimize_with_report(model)
        if report.operators:
            assert_close(
                our_session(result).run(None, feeds), stock_session(model).run(None, feeds)
            )
        node.op_type = original


def tidied(inputs, output, body, opset=20, **constants):
    """With a scatter beside `body`, so that the whole model is tidied."""
    signature = f"({INPUTS}, {inputs}) => (float[N, 3] rows, {output})"
    return parse(signature, f"{LAYER(x='x', y='rows')} {body}", opset, **constants)


def test_sizes_that_onnx_infers_wrongly_are_not_used():
    body = """c = ConvTranspose<auto_pad = "SAME_UPPER", strides = [2], output_padding = [1]>(v, w)
        y = Shape(c)"""
    check(
        tidied("float[B, 1, 5] v", "int64[3] y", body, w=floats(1, 1, 3)),
        FEEDS | {"v": floats(2, 1, 5)},
    )


def test_masked_rows_of_a_type_that_compress_lacks():
    body = """table = Cast<to = 16>(x)  firsts = Gather<axis = 1>(x, first)
        keep = Less(firsts, limit)  found = NonZero(keep)  at = Squeeze(found, zero)
        kept = Gather(table, at)  y = Cast<to = 1>(kept)"""
    check(
        tidied("float limit", "float[?, 3] y", body, zero=[0], first=0),
        FEEDS | {"limit": np.array(0, np.float32)},
    )


def test_split_of_an_empty_axis_survives_a_raised_opset():
    model = tidied("float[2, K] v", "float[2, ?] y", "y, rest = Split<axis = 1>(v)", opset=16)
    model.graph.node[3].attribute[0].s = b"max"
    check(model, *(FEEDS | {"v": floats(2, width)} for width in (0, 4)))


def test_input_of_unknown_rank_that_tf2onnx_declared_a_scalar():
    model = tidied("float v", "float[] y", "y = Reshape(v, flat)", flat=np.zeros(0, np.int64))
    model.producer_name = "tf2onnx"
    result, _ = optimize_with_report(model)
    assert our_session(result).run(["y"], FEEDS | {"v": floats(1, 1)})[0].shape == ()


def test_rows_of_one_name_but_different_widths():
    body = """size = Shape(u)  index = Expand(i, size)
        y = ScatterElements<reduction = "add">(x, index, u)"""
    model = parse("(float[N, F] x, int64[E, 1] i, float[E, F] u) => (float[N, F] y)", body)
    samples = [{"x": floats(4, 3), "i": ids(4, 7, 1), "u": floats(7, width)} for width in (3, 2, 1)]
    assert check(model, *samples)[1].operators == {"ScatterReduce": 1}


def test_bug_in_a_rule_is_not_blamed_on_the_model(monkeypatch):
    monkeypatch.setattr(Editor, "ours", lambda *_: {}["bug"])
    with pytest.raises(KeyError, match="bug"):
        optimize_with_report(parse(VECTOR, LISHT))


def test_misspelt_patterns_are_refused():
    with pytest.raises(AttributeError, match="no operator Tahn"):
        op.Tahn(ANY)
    with pytest.raises(TypeError, match="no attribute axes"):
        op.Gather(ANY, ANY, axes=0)
    with pytest.raises(TypeError, match="no variable y"):
        rule("Title", lambda x: op.Tanh(x))(lambda y: y)
