"""The runtime's own optimizers must not take our operators for their standard namesakes."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

import ort_ext
from tests.support.arrays import normal
from tests.support.references import expect
from tests.support.sessions import (
    DOMAIN,
    bare_model,
    run,
    session_options,
    stock_session,
    value_info,
)

NAMESAKES = ["Relu", "Selu", "Elu", "HardSigmoid", "Softplus", "Mish", "Sparsemax"]
IMAGE, FILTERS = (1, 16, 6, 5), (16, 16, 3, 3)
# The shapes of x and w, the nodes that make our input, and the node that reads our output.
NEIGHBOURS = {
    "conv": (IMAGE, FILTERS, [("Conv", "x w", {})], ("Neg", "", {})),
    "conv_add": (
        IMAGE,
        FILTERS,
        [("Conv", "x w", {"pads": [1] * 4}), ("Add", "t0 x", {})],
        ("Neg", "", {}),
    ),
    "gemm": ((4, 8), (8, 5), [("Gemm", "x w", {})], ("Neg", "", {})),
    "transpose": (
        IMAGE,
        (1,),
        [("Transpose", "x", {"perm": [0, 2, 3, 1]})],
        ("Transpose", "", {"perm": [0, 3, 1, 2]}),
    ),
    "clip": ((4, 8), (), [("Neg", "x", {})], ("Clip", "w", {})),
}


def surrounded(op, neighbours):
    """The graph, and its input. Small whole numbers make what precedes our node exact."""
    x_shape, w_shape, before, (after, extra, attributes) = NEIGHBOURS[neighbours]
    x, w = (
        np.round(normal(x_shape) * 2) / 8,
        np.asarray(np.round(normal(w_shape, seed=1)) - 1, np.float32),
    )
    nodes = [
        helper.make_node(name, inputs.split(), [f"t{i}"], **given)
        for i, (name, inputs, given) in enumerate(before)
    ]
    nodes.append(helper.make_node(op, nodes[-1].output, ["ours"], domain=DOMAIN))
    nodes.append(helper.make_node(after, ["ours", *extra.split()], ["y"], **attributes))
    inputs, outputs = [value_info("x", np.float32, x_shape)], [value_info("y", np.float32)]
    return helper.make_graph(nodes, "graph", inputs, outputs, [numpy_helper.from_array(w, "w")]), x


def run_stock(graph, nodes, array):
    """Runs some of `graph`'s standard nodes on their own."""
    name, last = nodes[0].input[0], nodes[-1].output[0]
    ends = [value_info(name, np.float32)], [value_info(last, np.float32)]
    part = helper.make_graph(nodes, "part", *ends, graph.initializer)
    return run(stock_session(bare_model(part)), {name: array})[0]


@pytest.mark.parametrize("portable", [False, True], ids=["bare", "portable"])
@pytest.mark.parametrize("neighbours", NEIGHBOURS)
@pytest.mark.parametrize("op", NAMESAKES)
def test_our_node_survives_full_optimization(cpu, op, neighbours, portable, tmp_path):
    graph, x = surrounded(op, neighbours)
    options = session_options()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    model = ort_ext.make_model(graph) if portable else bare_model(graph)
    (y,) = run(cpu.session(model, options=options), {"x": x})

    kept = onnx.load(options.optimized_model_filepath).graph.node
    assert [node.op_type for node in kept if node.domain == DOMAIN] == [op]
    (ours,) = expect(op, run_stock(graph, graph.node[:-2], x))
    expected = run_stock(graph, graph.node[-1:], ours.exact.astype(np.float32))
    np.testing.assert_allclose(y, expected, rtol=2e-6, atol=5e-7)
