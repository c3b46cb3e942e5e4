"""Real exports: each gets our operators and gives the same results."""

import re
from collections import Counter

import numpy as np
import onnx
import pytest

from ort_ext.rewrite import ExportFaultWarning, files, optimize, optimize_with_report
from tests.rewrite.support import (
    EXPORTS,
    assert_close,
    check,
    floats,
    ids,
    op_counts,
    our_session,
    retyped,
)
from tests.support.sessions import stock_session

NAMES = sorted(path.stem for path in EXPORTS.glob("*.onnx"))

# The first pattern that a name matches gives the operators that the model must end up with.
OPERATORS = {
    "^segment_": {"PaddedBag": 1},
    "index_(add|put_acc)_legacy|mean_noself": {},
    "bag_": {"EmbeddingBag": 1},
    "(_gat|agnn|transformer).*legacy": {"ScatterReduce": 1, "SegmentReduce": 2},
    "_gat|agnn|transformer": {"SegmentSoftmax": 1, "SegmentReduce": 1},
    "gen_legacy": {"ScatterReduce": 2, "SegmentReduce": 1},
    "gen_dynamo": {"SegmentSoftmax": 1, "ScatterReduce": 1},
    "gin_addpool_dynamo": {"SegmentReduce": 2},
    "segsoftmax_legacy|gin": {"ScatterReduce": 1, "SegmentReduce": 1},
    "segsoftmax": {"SegmentSoftmax": 1},
    "sage_max_legacy|scatter|index|_le_|resgated": {"ScatterReduce": 1},
    "sage|edge|film|graph": {"SegmentReduce": 1},
    "gcn|arma": {"SegmentReduce": 2},
    "appnp": {"SegmentReduce": 1, "ScatterReduce": 2},
    "tag": {"SegmentReduce": 3},
    "pna": {"SegmentReduce": 4},
    "schnet": {"SegmentReduce": 1, "Softplus": 2},
    "hard_?shrink": {"HardShrink": 1},
    "soft_?shrink": {"SoftShrink": 1},
    "tanh_?shrink": {"TanhShrink": 1},
    **{name.lower(): {name: 1} for name in ("Lisht", "Mish", "Selu", "Snake", "Sparsemax")},
}
FAULTS = {
    "mean_noself": ["kept the last value", "named like a scatter_reduce"],
    "index_(add|put_acc)_legacy": ["kept only the last update"],
    "(sage_max|_gat|agnn|transformer|gen|segsoftmax).*legacy": ["counted a 0"],
    "gin_addpool_legacy": ["frozen"],
    "bag_max.*legacy": ["-inf for the max of an empty bag"],
    "^segment_": ["padded every segment"],
    "": [],
}


def look_up(table, name):
    return next(value for pattern, value in table.items() if re.search(pattern, name))


def float32_operators(name):
    """The gated and attention layers also add two lookups of narrow rows. Wide ones have biases."""
    lookups = ["ScatterReduce", "SegmentReduce"] * ("gat" in name)
    biases = ["BiasAdd"] * look_up(
        {"schnet_legacy": 4, "gin": 2, "sage|film|gcn|_gat_": 1, "": 0}, name
    )
    return Counter(look_up(OPERATORS, name)) + Counter(lookups + biases)


def load(name):
    return onnx.load(EXPORTS / f"{name}.onnx")


def make_feeds(name, model, nodes, edges):
    """Ids are negative too, and with few edges most segments and bags are empty."""
    offsets = np.sort(np.random.default_rng(edges).integers(edges + 1, size=nodes + 1))
    offsets[0] = 0
    if name.startswith("segment_"):
        return {"x": floats(4, 3), "ids": np.array([0, 0, 1, 1], np.int32)}
    special = {
        "ei": ids(nodes, 2, edges),
        "idx": ids(nodes, edges),
        "batch": np.arange(nodes) % 4,
        "ids": ids(10, edges),
        "ids2": ids(10, nodes, 10),
        "off": offsets,
    }
    feeds = {}
    for value in model.graph.input:
        length = edges if value.name in ("src", "sc", "w", "dist", "rbf") else nodes
        shape = [dim.dim_value or length for dim in value.type.tensor_type.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        feeds[value.name] = (
            special[value.name] if value.name in special else floats(*shape, dtype=dtype)
        )
    return feeds


# These fail on zero edges in the stock runtime; the last three only in its older versions.
NEED_EDGES = "(_gat|gen|segsoftmax|sage_max).*legacy|index_add_legacy|agnn|gatv2|transformer"


def samples(name, model):
    sizes = [(13, 60), (9, 4), (1, 1)] + [(5, 0)] * (not re.search(NEED_EDGES, name))
    sizes += [(0, 0)] * name.startswith(("torch_gcn", "torch_sage_mean"))
    return [make_feeds(name, model, *size) for size in sizes]


@pytest.mark.parametrize("name", NAMES)
def test_export_gets_our_operators_and_keeps_its_results(name):
    model = load(name)
    result, report = check(model, *samples(name, model), target="unfused")
    assert report.operators == float32_operators(name)
    assert not report.left
    if report.operators and not name.startswith("segment_"):
        slow = {"Loop", "NonZero", "GatherND", "ScatterND", "TopK", "Sin"}
        assert not slow & op_counts(result).keys()
    marks = look_up(FAULTS, name)
    messages = dict.fromkeys(fault.message for fault in report.faults)
    assert all(mark in message for mark, message in zip(marks, messages, strict=True))


@pytest.mark.parametrize("name", [n for n in NAMES if re.search("pyg|gcn|sage|gin|gat|schnet", n)])
def test_export_keeps_its_results_in_programs(name):
    model = load(name)
    check(model, *samples(name, model))


@pytest.mark.parametrize("name", [n for n in NAMES if re.search("gcn|sage|gin|gat_|bag", n)])
def test_messages_are_gathered_by_our_operator(name):
    graph = optimize_with_report(load(name), target="unfused")[0].graph
    ours = [node for node in graph.node if node.domain and node.op_type != "BiasAdd"]
    last = ours[0 if "gin" in name else -1]
    table = last.input[2 if last.op_type == "ScatterReduce" else 0]
    assert last.op_type == "EmbeddingBag" or last.input[3]
    assert not any(node.op_type == "Gather" and node.input[0] == table for node in graph.node)


@pytest.mark.parametrize("name", NAMES)
def test_recorded_shapes_and_operand_order_do_not_matter(name):
    model = load(name)
    for graph in files.graphs(model):
        del graph.value_info[:]
        for node in graph.node:
            if node.op_type in ("Add", "Mul", "Max", "Equal", "Or"):
                node.input.reverse()
    result, report = optimize_with_report(model, mend=False, target="unfused")
    assert report.operators == float32_operators(name)
    feeds = make_feeds(name, model, 13, 60)
    assert_close(our_session(result).run(None, feeds), stock_session(model).run(None, feeds))


@pytest.mark.parametrize("name", [n for n in NAMES if re.search("^t", n) and look_up(OPERATORS, n)])
def test_float16_export(name):
    """The stock runtime cannot add float16 in a scatter, so float32 is the reference."""
    model = load(name)
    result, report = optimize_with_report(retyped(model, np.float16), mend=False)
    assert report.operators == look_up(OPERATORS, name)
    feeds = make_feeds(name, result, 13, 60)
    widened = {k: v.astype(np.float32) if v.dtype == np.float16 else v for k, v in feeds.items()}
    expected = [output.astype(np.float16) for output in stock_session(model).run(None, widened)]
    assert_close(our_session(result).run(None, feeds), expected)


def test_fault_is_a_warning_at_the_callers_line():
    with pytest.warns(ExportFaultWarning, match="is now mended") as caught:
        optimize(EXPORTS / "torch_index_add_legacy.onnx")
    assert [warning.filename for warning in caught] == [__file__]


def test_exports_hold_no_local_path():
    for name in NAMES:
        assert not re.search(rb"site-packages|\.py\b", (EXPORTS / f"{name}.onnx").read_bytes())
