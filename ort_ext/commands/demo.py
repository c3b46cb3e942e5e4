"""Run a graph network in the stock runtime and optimized, and compare outputs and times."""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
import onnx.parser
import onnxruntime

from ort_ext.commands import CommandError
from ort_ext.providers import CPU

FEATURES = 64
# The stock runtime needs about 1 kB for each edge.
_MAX_SIZE = 5_000_000

# One GraphSAGE layer, in the standard operators that torch.onnx writes.
_LAYER = """
    messages{n} = Gather({x}, sources)
    sums{n} = ScatterElements<reduction = "add">(zeros, index, messages{n})
    means{n} = Div(sums{n}, divisors)
    near{n} = Gemm(means{n}, near_weights{n}, bias{n})
    own{n} = Gemm({x}, own_weights{n})
    {y} = Add(near{n}, own{n})
"""
_NETWORK = f"""
<ir_version: 10, opset_import: ["" : 20]>
graph_sage (float[nodes, {FEATURES}] x, int64[2, edges] edge_index) => (float[nodes, {FEATURES}] y)
<int64 first = {{0}}, int64 second = {{1}}, int64[2] column = {{-1, 1}}, float one = {{1}},
 int64[1] features = {{{FEATURES}}}>
{{
    sources = Gather(edge_index, first)
    targets = Gather(edge_index, second)
    node_count = Shape<end = 1>(x)
    edge_count = Shape(targets)

    no_edges = ConstantOfShape(node_count)
    ones = Expand(one, edge_count)
    degrees = ScatterElements<reduction = "add">(no_edges, targets, ones)
    clamped = Max(degrees, one)
    divisors = Reshape(clamped, column)

    target_column = Reshape(targets, column)
    messages_shape = Concat<axis = 0>(edge_count, features)
    index = Expand(target_column, messages_shape)
    rows_shape = Concat<axis = 0>(node_count, features)
    zeros = ConstantOfShape(rows_shape)
    {_LAYER.format(n=1, x="x", y="hidden")}
    activated = Relu(hidden)
    {_LAYER.format(n=2, x="activated", y="y")}
}}
"""


def build_model() -> onnx.ModelProto:
    """A two-layer GraphSAGE with seeded random weights, in standard ONNX."""
    model = onnx.parser.parse_model(_NETWORK)
    random = np.random.default_rng(0)
    for layer in (1, 2):
        for name, rank in (("near_weights", 2), ("own_weights", 2), ("bias", 1)):
            values = random.normal(0, FEATURES**-0.5, [FEATURES] * rank).astype(np.float32)
            model.graph.initializer.append(onnx.numpy_helper.from_array(values, f"{name}{layer}"))
    return model


def build_inputs(nodes: int, edges: int) -> dict[str, npt.NDArray[Any]]:
    """A seeded random graph."""
    random = np.random.default_rng(1)
    return {
        "x": random.standard_normal((nodes, FEATURES), np.float32),
        "edge_index": random.integers(nodes, size=(2, edges)),
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nodes", type=int, default=20_000, help="default: %(default)s")
    parser.add_argument("--edges", type=int, default=200_000, help="default: %(default)s")


def run(arguments: argparse.Namespace) -> int:
    # Imported here, so that the other commands and --help start without the optimizer.
    from ort_ext.commands.comparison import compare
    from ort_ext.commands.printing import print_comparison, print_report
    from ort_ext.rewrite import optimize_with_report
    from ort_ext.session import create_session

    nodes, edges = arguments.nodes, arguments.edges
    if not (0 < nodes <= _MAX_SIZE and 0 <= edges <= _MAX_SIZE):
        raise CommandError(f"--nodes must be 1 to {_MAX_SIZE:,}, and --edges 0 to {_MAX_SIZE:,}")
    print(f"Two-layer GraphSAGE: {nodes:,} nodes, {edges:,} edges, {FEATURES} features, CPU\n")
    model = build_model()
    optimized, report = optimize_with_report(model)
    print_report(report)
    comparison = compare(
        lambda options: onnxruntime.InferenceSession(model.SerializeToString(), options, [CPU]),
        lambda options: create_session(optimized, options, [CPU], optimize=False),
        build_inputs(nodes, edges),
    )
    print_comparison(comparison)
    if not comparison.differences or not all(d.is_allowed for d in comparison.differences):
        raise CommandError("the optimized model disagrees with the stock runtime")
    return 0
