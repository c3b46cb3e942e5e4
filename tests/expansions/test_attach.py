"""attach_functions and make_model on whole models."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from onnx import helper, inliner, numpy_helper, parser

from ort_ext import make_model, ops
from ort_ext.expansions import attach_functions
from tests.expansions.stock import portable_model
from tests.support.conformance import CASES
from tests.support.sessions import (
    RUNTIME_ERRORS,
    feeds_of,
    run,
    session_options,
    stock_session,
    value_info,
)

X = np.array([[-1, 2], [3, -4], [5, 6]], np.float32)
IDS = np.array([1, 0, 1])
MAXIMA = np.array([[3, -4], [5, 6]], np.float32)


def attach(text, opset=18):
    imports = f'"" : {opset}, "ai.ort_ext" : 1, "local" : 1'
    model = ir.from_proto(parser.parse_model(f"<ir_version: 8, opset_import: [{imports}]> {text}"))
    notes = attach_functions(model)
    return ir.to_proto(model), notes


def opset_of(model):
    return next(entry.version for entry in model.opset_import if entry.domain == "")


def run_both_ways(cpu, model, **feeds):
    onnx.checker.check_model(model, full_check=True)
    return run(stock_session(model), feeds), run(cpu.session(model), feeds)


def test_with_the_library_the_kernel_runs_and_not_the_body(cpu, tmp_path):
    for case in {case.op: case for case in CASES if not case.is_error}.values():
        options = session_options()
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / case.op)
        session = cpu.session(portable_model(case.op, case.inputs, case.attributes), 1, options)
        case.check(run(session, feeds_of(case.inputs)))
        with open(session.end_profiling()) as profile:
            ran = {
                event["args"]["op_name"] for event in json.load(profile) if event["cat"] == "Node"
            }
        assert ran == {case.op}


def test_nodes_share_a_function_only_if_types_and_attributes_agree(cpu):
    model, notes = attach("""
        g (float[3, 2] x) => (float[3, 2] a, float[3, 2] b, double[3, 2] c) {
            t = ai.ort_ext.SoftShrink(x)
            a = ai.ort_ext.SoftShrink(t)
            b = ai.ort_ext.SoftShrink<upper = 2.0>(x)
            wide = Cast<to = 11>(x)
            c = ai.ort_ext.SoftShrink(wide)
        }""")
    assert (sum(bool(function.overload) for function in model.functions), notes) == (3, [])
    expected = [X - X.clip(-1, 1), X - X.clip(-0.5, 2), X - X.clip(-0.5, 0.5)]
    for outputs in run_both_ways(cpu, model, x=X):
        np.testing.assert_array_equal(outputs, expected)


def test_a_runtime_that_ignores_overloads_refuses_the_model_unless_it_is_inlined(cpu):
    model, _ = attach("""
        g (float[3, 2] x) => (float[3, 2] a, float[3, 2] b) {
            a = ai.ort_ext.SoftShrink<upper = 1.0>(x)
            b = ai.ort_ext.SoftShrink<upper = 2.0>(x)
        }""")
    inlined = stock_session(inliner.inline_local_functions(model))

    # What ONNX Runtime saw before 1.27: no overloads, and the last function of each name.
    del model.functions[:-1]
    for node in model.graph.node:
        node.overload = ""
    with pytest.raises(RUNTIME_ERRORS, match=r"needs ONNX Runtime 1\.27 or later, or the ort-ext"):
        ort.InferenceSession(model.SerializeToString(), session_options())
    for session in (inlined, cpu.session(model)):
        expected = [X - X.clip(-0.5, 1), X - X.clip(-0.5, 2)]
        np.testing.assert_array_equal(run(session, {"x": X}), expected)


def test_attaching_twice_changes_nothing():
    text = "g (float[3] x, int64[3] i) => (float[?] y) { y = ai.ort_ext.SegmentReduce(x, i) }"
    once, _ = attach(text, opset=13)
    twice = ir.from_proto(once)
    assert attach_functions(twice) == []
    assert ir.to_proto(twice) == once


def test_a_model_without_our_nodes_is_untouched():
    text = '<ir_version: 7, opset_import: ["" : 13]> g (float[1] x) => (float[1] y) { y = Relu(x) }'
    model = ir.from_proto(parser.parse_model(text))
    before = ir.to_proto(model)
    assert attach_functions(model) == []
    assert ir.to_proto(model) == before


def test_subgraphs_and_functions_that_are_generic_in_type_and_attributes(cpu):
    model, notes = attach("""
        g (float[3, 2] x, bool flag) => (float[3, 2] a, double[3, 2] b) {
            a = If(flag) <
                then_branch = t () => (float[3, 2] u) { u = local.Outer<top = 2.0>(x) },
                else_branch = e () => (float[3, 2] v) { v = ai.ort_ext.Relu(x) }>
            wide = Cast<to = 11>(x)
            b = local.Outer<top = 4.0>(wide)
        }
        <domain: "local", opset_import: ["local" : 1]>
        Outer <top> (x) => (y) { y = local.Inner<top: float = @top>(x) }
        <domain: "local", opset_import: ["ai.ort_ext" : 1]>
        Inner <top> (x) => (y) { y = ai.ort_ext.HardShrink<upper: float = @top>(x) }""")
    assert notes == []
    for flag, first in [(True, X * ((X < 0) | (X > 2))), (False, X.clip(0))]:
        for outputs in run_both_ways(cpu, model, x=X, flag=np.array(flag)):
            np.testing.assert_array_equal(outputs, [first, X * ((X < 0) | (X > 4))])


def test_raising_the_opset_keeps_the_meaning_of_other_nodes(cpu):
    rest = """
        mean = ReduceMean<axes = [1], keepdims = 0>(x)
        left, right = Split<axis = 1>(x)
        image = Constant<value = float[1, 1, 3, 3] {1, 5, 2, 7, 3, 9, 4, 8, 6}>()
        box = Constant<value = float[1, 4] {0, 0, 1.5, 2}>()
        batch = Constant<value = int64[1] {0}>()
        pooled = RoiAlign(image, box, batch)
        least = local.Least(x)
    }
    <domain: "local", opset_import: ["" : 13]> Least (x) => (y) { y = ReduceMin<axes = [0]>(x) }"""
    head = """g (float[3, 2] x, int64[3] ids) => (float[?, 2] y, float[3] mean, float[3, 1] right,
        float[1, 1, 1, 1] pooled, float[1, 2] least) {"""
    original, _ = attach(f"{head} y = Identity(x) {rest}", opset=13)
    model, notes = attach(
        f'{head} y = ai.ort_ext.SegmentReduce<reduction = "max">(x, ids) {rest}', 13
    )
    assert (opset_of(model), len(notes)) == (18, 1)
    assert "from 13 to 18" in notes[0]
    expected = [MAXIMA, *run(stock_session(original), {"x": X, "ids": IDS})[1:]]
    for outputs in run_both_ways(cpu, model, x=X, ids=IDS):
        for actual, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_array_equal(actual, wanted)


def test_an_opset_that_cannot_be_raised_means_that_the_library_is_needed(cpu):
    text = """g (float[3, 2] x, int64[3] ids) => (float[?, 2] y) {
        maxima = ai.ort_ext.SegmentReduce<reduction = "max">(x, ids)
        roi = Constant<value_floats = [0.0, 0.0, 1.0, 1.0]>()
        same = Constant<value_floats = [1.0, 1.0]>()
        y = Resize<coordinate_transformation_mode = "tf_half_pixel_for_nn">(maxima, roi, same)
    }"""
    model, (note,) = attach(text, opset=12)
    assert "needs the ort-ext library for SegmentReduce" in note and "Resize" in note
    assert (opset_of(model), len(model.functions)) == (12, 0)
    (y,) = run(cpu.session(model), {"x": X, "ids": IDS})
    np.testing.assert_array_equal(y, MAXIMA)


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("y, a, b = ai.ort_ext.GroupByWindow<window_size = 2>(ids)", "no form in standard ONNX"),
        ('y = ai.ort_ext.SegmentReduce<reduction = "median">(ids, ids)', "reduction is 'median'"),
        ('y = ai.ort_ext.SegmentReduce<reduction = "sqrt_n">(ids, ids)', "needs float"),
        ("y = ai.ort_ext.SegmentReduce<axis = 1>(ids, ids)", "no attribute axis"),
        ("y = ai.ort_ext.SegmentReduce(ids)", "segment_ids is missing"),
        ("y = ai.ort_ext.DenseUpdate(ids, ids)", "mode is missing"),
        ("y = ai.ort_ext.Lisht(ids)", "x is INT64"),
    ],
)
def test_a_node_without_a_body_gets_a_note_and_does_not_load_in_stock(node, cause):
    model, (note,) = attach(f"g (int64[3] ids) => (int64[?] y) {{ {node} }}")
    assert cause in note
    with pytest.raises(RUNTIME_ERRORS, match="not a registered"):
        stock_session(model)


def test_make_model_infers_shapes_and_sets_versions():
    nodes = [ops.lisht("x", "t"), helper.make_node("Gelu", ["t"], ["y"])]
    output = helper.make_empty_tensor_value_info("y")
    graph = helper.make_graph(nodes, "g", [value_info("x", np.float32, ["n", 2])], [output])
    before = graph.SerializeToString()
    model = make_model(graph, producer_name="test")
    onnx.checker.check_model(model, full_check=True)
    assert graph.SerializeToString() == before
    assert (model.ir_version, opset_of(model), model.producer_name) == (10, 21, "test")
    assert model.graph.output[0].type == model.graph.input[0].type


def test_make_model_keeps_sparse_initializers(cpu):
    values, positions = numpy_helper.from_array(X[0], "w"), numpy_helper.from_array(IDS[1:])
    graph = helper.make_graph(
        [ops.relu("w", "y")],
        "g",
        [],
        [value_info("y", np.float32, [3])],
        sparse_initializer=[helper.make_sparse_tensor(values, positions, [3])],
    )
    assert run(cpu.session(make_model(graph)), {})[0].tolist() == [0, 2, 0]
