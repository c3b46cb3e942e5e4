"""What is shared between the layers of a graph network, and merged around their Gemms."""

import numpy as np
import pytest

from ort_ext.rewrite import optimize_with_report
from tests.rewrite.support import check, floats, ids, op_counts, our_session, parse
from tests.support.sessions import RUNTIME_ERRORS

WIDTH = 32
# The lists of edges are the rows of one input, as in PyG, which shows that they are equally long.
EDGES = "i = Gather(edges, first)  j = Gather(edges, second)  k = Gather(edges, third)"


def network(body, width=WIDTH, inputs="", **constants):
    signature = f"(float[N, {width}] x, int64[3, E] edges{inputs}) => (float[N, {width}] y)"
    start = "size = Shape(x)  n = Shape<end = 1>(x)  zeros = ConstantOfShape(size)"
    return parse(
        signature, f"{EDGES} {start} {body}", axis=[1], first=0, second=1, third=2, **constants
    )


def layer(x, y, ids="i", indices="j", weights=None, base="zeros", kind="add"):
    weigh = f"Mul({y}_rows, {weights})" if weights else f"Identity({y}_rows)"
    return f"""
        {y}_rows = Gather({x}, {indices})  {y}_messages = {weigh}  {y}_size = Shape({y}_messages)
        {y}_column = Unsqueeze({ids}, axis)  {y}_index = Expand({y}_column, {y}_size)
        {y} = ScatterElements<reduction = "{kind}">({base}, {y}_index, {y}_messages)
    """


def samples(width=WIDTH, **shapes):
    """`shapes` gives further inputs, by the numbers of nodes and edges."""
    return [
        {"x": floats(nodes, width)}
        | {"edges": ids(nodes, 3, edges)}
        | {name: floats(*shape(nodes, edges), seed=1) for name, shape in shapes.items()}
        for nodes, edges in [(13, 60), (9, 4), (5, 0)]
    ]


def stacked(depth, **options):
    names = ["x", *(f"h{n}" for n in range(1, depth)), "y"]
    return "".join(layer(*names[n : n + 2], **options) for n in range(depth))


@pytest.mark.parametrize(
    ("width", "depth", "sorts"), [(32, 1, 0), (32, 2, 1), (16, 2, 0), (16, 8, 1), (4, 10, 0)]
)
def test_edges_are_sorted_once_where_enough_layers_are_wide_enough(width, depth, sorts):
    _, report = check(network(stacked(depth), width), *samples(width))
    assert (report.operators["SortSegments"], report.operators["SegmentReduce"]) == (sorts, depth)


def test_reductions_of_any_kind_with_and_without_a_base_share_a_sort():
    body = layer("x", "h", base="x", kind="max") + layer("h", "y")
    result, _ = check(network(body), *samples())
    (sort,) = (node for node in result.graph.node if node.op_type == "SortSegments")
    readers = [node for node in result.graph.node if node.op_type.endswith("Reduce")]
    assert [[node.input[1], node.input[3]] for node in readers] == [sort.output] * 2


@pytest.mark.parametrize("other", [{"ids": "k"}, {"indices": "k"}, {"ids": "j", "indices": "i"}])
def test_layers_with_other_edges_share_nothing(other):
    _, report = check(network(layer("x", "h") + layer("h", "y", **other)), *samples())
    assert report.operators == {"SegmentReduce": 2}


def test_few_fixed_edges_are_not_worth_another_node():
    model = network(stacked(2))
    model.graph.input[1].type.tensor_type.shape.dim[1].dim_value = 60
    assert check(model, samples()[0])[1].operators == {"SegmentReduce": 2}


def test_two_edge_lists_get_a_sort_each():
    body = layer("x", "a") + layer("a", "b", ids="k") + layer("b", "c") + layer("c", "y", ids="k")
    assert check(network(body), *samples())[1].operators["SortSegments"] == 2


def test_equal_ids_with_another_number_of_segments_share_nothing():
    """A negative id means another row in each."""
    body = layer("x", "h") + "twice = Concat<axis = 0>(h, h)" + layer("h", "g", base="twice")
    model = network(f"{body} y = Slice(g, start, n)", start=[0])
    assert "SortSegments" not in check(model, *samples())[1].operators


def test_stored_messages_are_read_through_the_order():
    body = """column = Unsqueeze(i, axis)  length = Shape(u)  index = Expand(column, length)
        a = ScatterElements<reduction = "min">(x, index, u)
        y = ScatterElements<reduction = "add">(a, index, u)"""
    model = network(body, inputs=f", float[E, {WIDTH}] u")
    _, report = check(model, *samples(u=lambda nodes, edges: (edges, WIDTH)))
    assert report.operators == {"SortSegments": 1, "ScatterReduce": 2}


@pytest.mark.parametrize(("columns", "sorts"), [(1, 1), (WIDTH, 0)])
def test_shared_weights_are_reordered_if_there_is_one_a_message(columns, sorts):
    model = network(stacked(2, weights="w"), inputs=f", float[E, {columns}] w")
    _, report = check(model, *samples(w=lambda nodes, edges: (edges, columns)))
    assert report.operators["SortSegments"] == sorts


@pytest.mark.parametrize(
    ("table", "positions", "lookups"), [("d", "i", 2), ("longer", "i", 4), ("d", "k", 4)]
)
def test_normalization_is_looked_up_by_the_sorted_edges(table, positions, lookups):
    """In a longer table, a negative id names another element than the sorted id does."""
    weights = f"""d = ReduceSum<keepdims = 0>(x, axis)
        negated = Neg(d)  longer = Concat<axis = 0>(d, negated)
        a = Gather(d, j)  b = Gather({table}, {positions})  p = Mul(a, b)  w = Unsqueeze(p, axis)"""
    model = network(weights + stacked(2, weights="w"))
    result, _ = check(model, *samples())
    assert (op_counts(result)["*SortSegments"], op_counts(result)["GatherElements"]) == (1, lookups)


def test_steps_of_personalized_page_rank_are_one_node_each():
    body = """d = ReduceSum<keepdims = 0>(x, axis)
        a = Gather(d, j)  b = Gather(d, i)  p = Mul(a, b)  w = Unsqueeze(p, axis)
        home = Mul(x, tenth)"""
    for before, after in [("x", "h"), ("h", "g"), ("g", "y")]:
        body += layer(before, f"{after}_sum", weights="w")
        body += f"{after}_far = Mul(most, {after}_sum)  {after} = Add({after}_far, home) "
    model = network(body, tenth=0.1, most=0.9)
    counts = op_counts(check(model, *samples())[0])
    assert [counts[op] for op in ("*ScatterReduce", "Add", "Mul", "GatherElements")] == [3, 0, 3, 2]


@pytest.mark.parametrize(("base", "kind"), [("x", "add"), ("lowest", "max")])
def test_factor_stays_after_a_base_or_a_maximum(base, kind):
    body = "lowest = Expand(low, size)" + layer("x", "h", weights="w", base=base, kind=kind)
    low = np.finfo(np.float32).min
    model = network(f"{body} y = Mul(h, factor)", inputs=", float[E, 1] w", low=low, factor=-0.5)
    result, _ = check(model, *samples(w=lambda nodes, edges: (edges, 1)))
    assert result.graph.node[-1].op_type == "Mul"


@pytest.mark.parametrize("factor", [1e20, 1e-25])
def test_factor_stays_if_it_could_take_a_weight_out_of_range(factor):
    body = layer("x", "h", weights="w") + "y = Mul(h, factor)"
    model = network(body, inputs=", float[E, 1] w", factor=factor)
    feeds = samples(w=lambda nodes, edges: (edges, 1))[0]
    feeds |= {"x": feeds["x"] / np.float32(factor), "w": feeds["w"] * np.float32(factor)}
    assert check(model, feeds)[0].graph.node[-1].op_type == "Mul"


def test_each_branch_sorts_for_itself():
    def branch(name):
        body = layer("x", f"{name}_h") + layer(f"{name}_h", f"{name}_y")
        return f"{name}_branch = {name} () => (float[N, {WIDTH}] {name}_y) {{ {body} }}"

    model = network(f"y = If(flag) <{branch('then')}, {branch('else')}>", inputs=", bool flag")
    feeds = [samples()[0] | {"flag": np.array(flag)} for flag in (True, False)]
    assert check(model, *feeds)[1].operators["SortSegments"] == 2


@pytest.mark.parametrize(("row", "words"), [(0, "segment_ids"), (1, "indices")])
def test_an_edge_out_of_range_is_still_an_error(row, words):
    feeds = samples()[0]
    feeds["edges"][row, 7] = 13
    session = our_session(optimize_with_report(network(stacked(2)))[0])
    with pytest.raises(RUNTIME_ERRORS, match=rf"{words}\[\d+\] is 13"):
        session.run(None, feeds)


GEMM = "g = Gemm<alpha = 2.0, transB = 1>(h, w, b)"


def dense(body):
    constants = {"w": floats(WIDTH, WIDTH), "b": floats(WIDTH), "row": floats(1, WIDTH)}
    return network(layer("x", "h") + body, **constants)


@pytest.mark.parametrize(
    "body",
    [
        f"{GEMM} y = Neg(g)",
        f"{GEMM} y = Relu(g)",
        f"{GEMM} y = Add(x, g)",
        f"{GEMM} s = Add(g, x)  y = Relu(s)",
        "p = MatMul(h, w)  g = Add(b, p)  y = Relu(g)",
        "y = Add(h, b)",
        "g = Tanh(h)  y = Add(g, b)",
        "g = Add(b, h)  s = Add(g, x)  y = Relu(s)",
    ],
)
def test_bias_residual_and_relu_become_one_node(body):
    check(dense(body), *samples())
    counts = op_counts(check(dense(body), *samples(), target="unfused")[0])
    assert (counts["*BiasAdd"], counts["Add"], counts["Relu"]) == (1, 0, 0)


@pytest.mark.parametrize(
    "body",
    [
        f"{GEMM} y = Sigmoid(g)",
        "p = MatMul(h, w)  g = Add(p, b)  y = Tanh(g)",
        "g = Gemm<beta = 2.0>(h, w, b)  y = Relu(g)",
        "g = Gemm(h, w, x)  y = Relu(g)",
    ],
)
def test_gemm_keeps_its_bias(body):
    assert "BiasAdd" not in check(dense(body), *samples())[1].operators


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("r = Relu(g)  y = Add(r, x)", "Add"),
        ("s = Add(g, x)  y = Add(s, x)", "Add"),
        ("y = Add(g, row)", "Add"),
        ("y = Add(g, g)", "Add"),
        ("r = Relu(g)  y = Mul(g, r)", "Relu"),
    ],
)
def test_what_bias_add_cannot_take_on_stays_after_it(body, left):
    check(dense(f"{GEMM} {body}"), *samples())
    counts = op_counts(check(dense(f"{GEMM} {body}"), *samples(), target="unfused")[0])
    assert (counts["*BiasAdd"], counts[left]) == (1, 1)


def test_gemm_with_few_rows_keeps_the_runtimes_fusion():
    model = dense(f"{GEMM} y = Relu(g)")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 13
    assert "BiasAdd" not in check(model, samples()[0])[1].operators
