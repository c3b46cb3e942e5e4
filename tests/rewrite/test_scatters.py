"""Row scatters and what they absorb, with the near misses that must stay as they are."""

import numpy as np
import pytest

from ort_ext.rewrite import optimize_with_report
from tests.rewrite.support import (
    assert_close,
    check,
    check_left_alone,
    floats,
    ids,
    op_counts,
    our_session,
    parse,
)
from tests.support.sessions import RUNTIME_ERRORS

ROWS = "(float[N, 3] x, int64[E] i, float[E, 3] u) => (float[N, 3] y)"
INDEX = "column = Unsqueeze(i, one)  size = Shape(u)  index = Expand(column, size)"
ZEROS = "rows = Shape(x)  zeros = ConstantOfShape(rows)"
# Nothing shows that there are as many ids as updates, so one id may still be broadcast to all.
ONE_SCATTER = {"*ScatterReduce": 1, "Shape": 1, "Expand": 1}
LOWEST = np.finfo(np.float32).min


def rows(body, signature=ROWS, **constants):
    return parse(signature, f"{INDEX} {body}", one=[1], **constants)


def samples(dtype=np.float32):
    return [
        {"x": floats(n, 3, dtype=dtype), "i": ids(n, e), "u": floats(e, 3, dtype=dtype, seed=1)}
        for n, e in [(5, 12), (8, 3), (1, 1), (4, 0)]
    ]


@pytest.mark.parametrize("reduction", ["add", "mul", "min", "max"])
@pytest.mark.parametrize("type_name", ["float", "double", "int32", "int64"])
def test_every_reduction_and_type(reduction, type_name):
    body = f'y = ScatterElements<reduction = "{reduction}">(x, index, u)'
    model = rows(body, ROWS.replace("float", type_name))
    result, _ = check(model, *samples({"float": np.float32}.get(type_name, type_name)))
    assert op_counts(result) == ONE_SCATTER


def test_one_id_is_broadcast_to_every_message():
    model = rows(
        'y = ScatterElements<reduction = "add">(x, index, u)', ROWS.replace("int64[E]", "int64[K]")
    )
    feeds = [{"x": floats(4, 3), "i": ids(4, k), "u": floats(5, 3)} for k in (1, 5)]
    assert check(model, *feeds)[1].operators == {"ScatterReduce": 1}


@pytest.mark.parametrize("name", ["?", "None"])
def test_placeholder_names_do_not_make_sizes_equal(name):
    model = rows('y = ScatterElements<reduction = "add">(x, index, u)')
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = name
    model.graph.output[0].type.tensor_type.shape.dim[0].Clear()
    check(model, {"x": floats(4, 3), "i": ids(4, 1), "u": floats(5, 3)})


def test_number_of_rows_is_read_where_the_graph_reads_it():
    """Users of the legacy exporter often give every dynamic axis the same name."""
    signature = "(int64[n] i, float[n, 3] u, float[n, 3] x) => (float[n, 3] y)"
    model = rows(f'{ZEROS} y = ScatterElements<reduction = "add">(zeros, index, u)', signature)
    check(model, *samples())


@pytest.mark.parametrize("lengths", [(6, 6, 6), (1, 6, 6), (6, 1, 6), (6, 6, 1), (1, 1, 1)])
def test_gather_and_weights_may_each_be_broadcast(lengths):
    model = parse(
        "(float[N, 3] x, int64[A] j, float[B, 1] w, int64[C] i) => (float[N, 3] y)",
        f"g = Gather(x, j)  u = Mul(w, g)  {INDEX} {ZEROS}"
        'y = ScatterElements<reduction = "add">(zeros, index, u)',
        one=[1],
    )
    a, b, c = lengths
    result, _ = check(model, {"x": floats(4, 3), "j": ids(4, a), "w": floats(b, 1), "i": ids(4, c)})
    assert not {"Mul", "ScatterElements"} & op_counts(result).keys()


@pytest.mark.parametrize(
    ("shape", "absorbed"),
    [("E, 1, 1", True), ("E, 2, 1", True), ("E, 2, 3", True), ("E, 1, 3", False), ("2, 3", False)],
)
def test_only_weights_that_prefix_the_messages_are_absorbed(shape, absorbed):
    model = parse(
        f"(float[N, 2, 3] x, int64[E] j, float[{shape}] w, int64[E, 1] i) => (float[N, 2, 3] y)",
        'g = Gather(x, j)  u = Mul(g, w)  y = ScatterND<reduction = "max">(x, i, u)',
    )
    w = floats(*(2 if size == "E" else int(size) for size in shape.split(", ")))
    feeds = {"x": floats(4, 2, 3), "j": ids(4, 2), "w": w, "i": ids(4, 2, 1)}
    check(model, feeds)
    result, _ = check(model, feeds, target="unfused")
    assert ("Mul" not in op_counts(result)) == absorbed


@pytest.mark.parametrize(("axis", "shape"), [(1, [1, -1, 1]), (-1, [1, 1, -1])])
def test_another_axis(axis, shape):
    model = parse(
        "(float[A, B, C] x, int64[E] i, int64[E] j, float[E] w) => (float[A, B, C] y)",
        f"g = Gather<axis = {axis}>(x, j)  spread = Reshape(w, shape)  u = Mul(spread, g)"
        "size = Shape(u)  r = Reshape(i, shape)  index = Expand(r, size)"
        f'y = ScatterElements<axis = {axis}, reduction = "add">(x, index, u)',
        shape=shape,
    )
    feeds = {"x": floats(2, 4, 4), "i": ids(4, 9), "j": ids(4, 9, seed=1), "w": floats(9)}
    no_edges = feeds | {name: feeds[name][:0] for name in "ijw"}
    result, _ = check(model, feeds, no_edges)
    (scatter,) = (node for node in result.graph.node if node.domain)
    assert len(scatter.input) == 5
    with pytest.raises(RUNTIME_ERRORS):
        our_session(result).run(None, feeds | {"i": np.full(9, 4)})


def test_index_from_tile_and_from_a_constant():
    tiled = parse(
        ROWS,
        'c = Unsqueeze(i, one)  t = Tile(c, times)y = ScatterElements<reduction = "add">(x, t, u)',
        one=[1],
        times=[1, 3],
    )
    assert check(tiled, *samples())[1].operators == {"ScatterReduce": 1}
    signature = "(float[4, 3] x, float[7, 3] u) => (float[4, 3] y)"
    body = 'y = ScatterElements<reduction = "add">(x, index, u)'
    index = np.repeat(ids(4, 7, 1), 3, axis=1)
    feeds = {"x": floats(4, 3), "u": floats(7, 3)}
    assert check(parse(signature, body, index=index), feeds)[1].operators == {"ScatterReduce": 1}
    index[5, 1] = (index[5, 0] + 1) % 4
    check_left_alone(parse(signature, body, index=index), "quicker")


@pytest.mark.parametrize(
    ("index", "updates"),
    [((7, 1), (7, 5, 3)), ((7, 2), (7, 3)), ((2, 4, 3), (2, 4)), ((1,), (5, 3))],
)
def test_scatter_nd_of_any_depth(index, updates):
    model = parse(
        f"(float[N, M, 3] x, int64{list(index)} i, float{list(updates)} u) => (float[N, M, 3] y)",
        'y = ScatterND<reduction = "add">(x, i, u)',
    )
    feeds = {"x": floats(4, 5, 3), "i": ids(3, *index), "u": floats(*updates)}
    result, report = check(model, feeds)
    assert report.operators == {"ScatterReduce": 1}
    assert any("much slower" in note for note in report.notes)
    # A coordinate past its own axis is an error, even if it would land inside the tensor.
    feeds["i"][...] = 0
    feeds["i"].flat[-1] = 5
    with pytest.raises(RUNTIME_ERRORS):
        our_session(result).run(None, feeds)


@pytest.mark.parametrize(
    ("fill", "reduction", "operator"),
    [
        (0, "add", "SegmentReduce"),
        (1, "mul", "SegmentReduce"),
        (LOWEST, "max", "SegmentReduce"),
        (-LOWEST, "min", "SegmentReduce"),
        ("-inf", "max", "ScatterReduce"),
        (0, "max", "ScatterReduce"),
        (0, "mul", "ScatterReduce"),
        (1, "add", "ScatterReduce"),
    ],
)
def test_base_is_dropped_only_if_it_changes_nothing(fill, reduction, operator):
    scatter = f'y = ScatterElements<reduction = "{reduction}">(base, index, u)'
    model = rows(f"size_x = Shape(x)  base = Expand(fill, size_x) {scatter}", fill=float(fill))
    assert check(model, *samples())[1].operators == {operator: 1}


def test_initializer_that_is_an_input_is_not_a_constant():
    signature = "(float[4, 3] x, int64[E] i, float[E, 3] u) => (float[4, 3] y)"
    body = 'y = ScatterElements<reduction = "add">(x, index, u)'
    model = rows(body, signature, x=np.zeros((4, 3), np.float32))
    feeds = {"i": ids(4, 6), "u": floats(6, 3)}
    _, report = check(model, feeds, feeds | {"x": floats(4, 3)})
    assert report.operators == {"ScatterReduce": 1}


@pytest.mark.parametrize(
    ("first", "fill", "second", "fused"),
    [
        ("none", 0, "add", True),
        ("none", 1, "mul", True),
        ("min", LOWEST, "max", True),
        ("max", -LOWEST, "min", True),
        ("none", LOWEST, "max", True),
        ("none", 1, "add", False),
        ("min", -1, "max", False),
        ("max", LOWEST, "max", False),
    ],
)
def test_include_self_false(first, fill, second, fused):
    model = rows(
        "start = Expand(fill, size)"
        f'reset = ScatterElements<reduction = "{first}">(x, index, start)'
        f'y = ScatterElements<reduction = "{second}">(reset, index, u)',
        fill=float(fill),
    )
    result, _ = check(model, *samples())
    assert (op_counts(result) == ONE_SCATTER) == fused


def test_reset_of_other_rows_is_not_include_self_false():
    model = rows(
        "other = Neg(column)  other_index = Expand(other, size)  start = ConstantOfShape(size)"
        "reset = ScatterElements(x, other_index, start)"
        'y = ScatterElements<reduction = "add">(reset, index, u)'
    )
    result, _ = check(model, {"x": floats(6, 3), "i": np.array([1, 2]), "u": floats(2, 3)})
    assert op_counts(result)["ScatterElements"] == 1


def test_intermediates_that_are_outputs_survive():
    model = parse(
        "(float[N, 3] x, int64[E] i, float[E, 1] w) => (float[N, 3] y, float[E, 3] u, "
        "float[E, 3] g, int64[E, 3] index, float[N, 3] zeros)",
        f"g = Gather(x, i)  u = Mul(g, w)  {INDEX} {ZEROS}"
        'y = ScatterElements<reduction = "add">(zeros, index, u)',
        one=[1],
    )
    _, report = check(model, {"x": floats(4, 3), "i": ids(4, 9), "w": floats(9, 1)})
    assert report.operators == {"SegmentReduce": 1}


@pytest.mark.parametrize(
    ("signature", "reason"),
    [
        ("(float[N, 3] x, int64[E, 1] index, float[E, 1] u) => (float[N, 3] y)", "narrower"),
        ("(float[N, F] x, int64[E, 1] index, float[E, 1] u) => (float[N, F] y)", "narrower"),
        ("(uint8[N] x, int64[E] index, uint8[E] u) => (uint8[N] y)", "no kernel for uint8"),
        ("(float[] x, int64[] index, float[] u) => (float[] y)", "rank of 'y' is unknown"),
    ],
)
def test_unprovable_scatter_is_left_with_a_reason(signature, reason):
    check_left_alone(
        parse(signature, 'y = ScatterElements<reduction = "add">(x, index, u)'), reason
    )


@pytest.mark.parametrize("width", [1, 2])
def test_index_narrower_than_the_updates_is_not_widened(width):
    body = 'index = Expand(i, size)  y = ScatterElements<reduction = "add">(x, index, u)'
    signature = "(float[N, 3] x, int64[E, 1] i, float[E, 3] u) => (float[N, 3] y)"
    check_left_alone(parse(signature, body, size=[1, width]), "narrower")


def test_index_shorter_than_the_updates_stays_an_error():
    body = 'index = Expand(i, size)  y = ScatterElements<reduction = "add">(x, index, u)'
    signature = "(float[N, 3] x, int64[1, 1] i, float[E, 3] u) => (float[N, 3] y)"
    session = our_session(optimize_with_report(parse(signature, body, size=[1, 3]))[0])
    with pytest.raises(RUNTIME_ERRORS):
        session.run(None, {"x": floats(4, 3), "i": np.array([[1]]), "u": floats(2, 3)})


def test_stale_value_info_is_not_believed():
    model = parse(
        "(float[N, 3] x, int64[E, W] i, float[E, W] v) => (float[N, 3] y) "
        "<int64[E, 1] column, float[E, 3] u>",
        "column = Abs(i)  u = Neg(v)  size = Shape(u)  index = Expand(column, size)"
        'y = ScatterElements<reduction = "add">(x, index, u)',
    )
    feeds = {"x": floats(4, 3), "i": abs(ids(3, 7, 3)), "v": floats(7, 3)}
    assert check(model, feeds)[1].operators == {"ScatterAlong": 1}


def test_scatter_of_constants_is_left_for_the_runtime_to_fold():
    model = parse(
        "(float[3] x) => (float[3] y)",
        'degrees = ScatterElements<reduction = "add">(zeros, i, ones)  y = Mul(x, degrees)',
        zeros=[0.0] * 3,
        i=[0, 0, 2, 1],
        ones=[1.0] * 4,
    )
    check_left_alone(model)


def test_equal_scatters_are_computed_once():
    scatter = 'ScatterElements<reduction = "max">(x, index, u)'
    result, _ = check(rows(f"a = {scatter}  b = {scatter}  y = Mul(a, b)"), *samples())
    assert op_counts(result) == ONE_SCATTER | {"Mul": 1}


def test_bare_node_of_ours_absorbs_its_neighbours():
    model = parse(
        "(float[N, 3] x, int64[E] i, int64[E] j, float[E, 1] w) => (float[N, 3] y)",
        f"g = Gather(x, j)  u = Mul(g, w)  {ZEROS}"
        'y = ai.ort_ext.ScatterReduce<reduction = "mean", include_self = 0>(zeros, i, u)',
    )
    feeds = {"x": floats(4, 3), "i": np.array([3, 3, 0]), "j": ids(4, 3), "w": floats(3, 1)}
    result, report = optimize_with_report(model)
    assert report.operators == {"SegmentReduce": 1}
    assert "Mul" not in op_counts(result)
    messages = feeds["x"][feeds["j"]] * feeds["w"]
    expected = np.stack([messages[2], 0 * messages[0], 0 * messages[0], messages[:2].mean(0)])
    assert_close(our_session(result).run(None, feeds), [expected])


@pytest.mark.parametrize("mask", ["kept", "keep"])
def test_masked_edges(mask):
    """A mask shorter than the edges is legal, and leaves the rest out."""
    model = parse(
        "(float[N] x, int64[E] i, bool[E] keep) => (float[N] y)",
        f"kept = Less(i, zero)  found = NonZero({mask})  positions = Squeeze(found, zero)"
        "w = Cast<to = 1>(i)  j = Gather(i, positions)  v = Gather(w, positions)"
        'y = ScatterElements<reduction = "add">(x, j, v)',
        zero=[0],
    )
    masks = [ids(2, 9) > 0, np.zeros(9, bool), np.ones(4, bool)]
    feeds = [{"x": floats(4), "i": ids(4, 9), "keep": keep} for keep in masks]
    result, _ = check(model, *feeds)
    assert ("*RepeatIndices" in op_counts(result)) == (mask == "keep")


@pytest.mark.parametrize("addend", ["x", "row"])
def test_sum_then_add(addend):
    model = rows(
        f'{ZEROS} s = ScatterElements<reduction = "add">(zeros, index, u)  y = Add({addend}, s)',
        row=floats(3),
    )
    result, _ = check(model, *samples())
    assert ("Add" in op_counts(result)) == (addend == "row")


@pytest.mark.parametrize("other", ["flipped", "j"])
def test_sum_of_two_lookups(other):
    model = rows(
        's = ScatterElements<reduction = "max">(x, index, u)'
        f"flipped = BitwiseNot(i)  a = Gather(s, i)  b = Gather(x, {other})  y = Add(a, b)",
        "(float[N, 3] x, int64[E] i, float[E, 3] u, int64[E] j) => (float[E, 3] y)",
    )
    feeds = [each | {"j": np.array([0])} for each in samples()]
    assert ("Add" in op_counts(check(model, *feeds)[0])) == (other == "j")


@pytest.mark.parametrize("shape", [(1, 3, 2), (3, 2), (1, 1, 2), (3, 1)])
def test_dot_product_for_each_head(shape):
    model = rows(
        's = ScatterElements<reduction = "add">(x, index, u)  wide = MatMul(s, lift)'
        "h = Reshape(wide, heads)  p = Mul(a, h)  y = ReduceSum<keepdims = 0>(p, last)",
        lift=floats(3, 6),
        heads=[-1, 3, 2],
        a=floats(*shape),
        last=[2],
    )
    assert "ReduceSum" not in op_counts(check(model, *samples())[0])


@pytest.mark.parametrize(
    ("base", "updates", "axis", "replaced"),
    [
        ("100", "300", 0, False),
        ("100", "600", 0, True),
        ("4, 10", "4, 30", 1, False),
        ("B, 10", "B, 4", 1, False),
        ("B, 1000", "B, 20", 1, False),
        ("B, 100", "B, 600", 1, True),
    ],
)
def test_lone_scatter_stays_where_fixed_sizes_show_no_gain(base, updates, axis, replaced):
    inputs = f"float[{base}] x, int64[{updates.split()[-1]}] i, float[{updates}] u"
    signature = f"({inputs}) => (float[{base}] y)"
    body = f"""size = Shape(u)  index = Expand(i, size)
        y = ScatterElements<axis = {axis}, reduction = "add">(x, index, u)"""
    model = parse(signature, body)
    if replaced:
        assert optimize_with_report(model)[1].operators == {
            ["ScatterReduce", "ScatterAlong"][axis]: 1
        }
    else:
        check_left_alone(model, "the runtime's own is quicker")


@pytest.mark.parametrize("first", [4, -5, 2**31, 2**32, 2**62, -(2**63)])
def test_first_coordinate_out_of_range_is_an_error_even_if_it_overflows(first):
    signature = "(float[N, 4] x, int64[E, 2] i, float[E] u) => (float[N, 4] y)"
    model, _ = optimize_with_report(parse(signature, 'y = ScatterND<reduction = "add">(x, i, u)'))
    with pytest.raises(RUNTIME_ERRORS, match="segment_ids"):
        our_session(model).run(
            None, {"x": floats(4, 4), "i": np.array([[first, 3]]), "u": floats(1)}
        )
