"""Row-wise nodes become programs, and give what they gave before."""

import random

import numpy as np
import onnx
import onnxruntime
import pytest

import ort_ext
from ort_ext.rewrite import optimize_with_report
from tests.programs.drafts import ELEMENTWISE
from tests.rewrite.support import CPU, assert_close, check, floats, ids, op_counts, parse
from tests.support.memory import MEGABYTE, memory_cap
from tests.support.sessions import RUNTIME_ERRORS, session_options, stock_session

INPUTS = "float[N, 16] x, float[E, 16] e, int64[2, E] edges"
ENDS = "i = Gather(edges, zero)  j = Gather(edges, one)"


def scatter(name, messages, by="i", kind="add"):
    return f"""
        {name}_size = Shape({messages})  {name}_column = Unsqueeze({by}, second)
        {name}_index = Expand({name}_column, {name}_size)
        {name}_nodes = Shape<end = 1>(x)  {name}_width = Shape<start = 1>({messages})
        {name}_shape = Concat<axis = 0>({name}_nodes, {name}_width)
        {name}_zeros = ConstantOfShape({name}_shape)
        {name} = ScatterElements<reduction = "{kind}">({name}_zeros, {name}_index, {messages})
    """


def weight(*shape, seed=0):
    return floats(*shape, seed=seed) / np.float32(3 * shape[0] ** 0.5)


def network(body, outputs="float[A, B] y", inputs=INPUTS, **more):
    constants = {"zero": 0, "one": 1, "second": [1], "w": weight(16, 16), "w2": weight(32, 16)}
    return parse(f"({inputs}) => ({outputs})", ENDS + body, **constants, b=floats(16), **more)


def samples(sizes=((13, 300), (200, 7), (1, 1), (5, 0))):
    return [
        {"x": floats(n, 16) / 3, "e": floats(m, 16, seed=1) / 3, "edges": ids(n, 2, m)}
        for n, m in sizes
    ]


def programs(model):
    nodes = (node for node in model.graph.node if node.op_type == "RowProgram")
    return [node.attribute[0].s.decode() for node in nodes]


def edge_layer(x, y):
    return f"""
        {y}_a = Gather({x}, i)  {y}_b = Gather({x}, j)  {y}_c = Concat<axis = 1>({y}_a, {y}_b)
        {y}_d = Gemm({y}_c, w2, b)  {y}_e = Tanh({y}_d)  {y}_f = Gemm({y}_e, w, b)
    """ + scatter(y, f"{y}_f")


def test_edge_network_is_one_node_that_stores_no_edge():
    result, report = check(network(edge_layer("x", "y")), *samples())
    assert report.operators == {"RowProgram": 1} and not report.left
    assert "write" not in programs(result)[0]


@pytest.mark.large
def test_two_million_edges_take_little_memory():
    model, options = network(edge_layer("x", "h") + edge_layer("h", "y")), session_options()
    options.enable_cpu_mem_arena = False
    session = ort_ext.create_session(model, options, CPU)
    feeds = {"x": floats(20_000, 16), "e": floats(1, 16), "edges": ids(20_000, 2, 2_000_000)}
    # One value on the edges would take 122 MiB.
    with memory_cap(110 * MEGABYTE):
        assert np.isfinite(session.run(None, feeds)[0]).all()


def test_layers_share_one_sort():
    model = network(edge_layer("x", "h") + edge_layer("h", "y"))
    assert check(model, *samples())[1].operators == {"RowProgram": 2, "SortSegments": 1}


def test_bad_source_is_still_refused_after_the_sort():
    session = ort_ext.create_session(network(edge_layer("x", "h") + edge_layer("h", "y")))
    for end in (0, 1):
        feeds = samples()[0]
        feeds["edges"][end, 5] = 13
        with pytest.raises(RUNTIME_ERRORS, match=r"\] is 13, but must be in"):
            session.run(None, feeds)


def test_constant_graph_is_sorted_once_even_for_one_reduction():
    body = "m = Gather(x, j)" + scatter("y", "m")
    edges = ids(50, 2, 2000)
    model = parse(
        "(float[50, 64] x) => (float[50, 64] y)", body, second=[1], i=edges[0], j=edges[1]
    )
    _, report = check(model, {"x": floats(50, 64)}, {"x": floats(50, 64, seed=1)})
    assert report.operators == {"SortSegments": 1, "SegmentReduce": 1}


def test_cheap_value_is_recomputed_and_a_dear_one_stored():
    body = "a = Gather(x, j)  cheap = Add(a, e)  dear = Gemm(cheap, w, b)  m = Tanh(dear)"
    body += scatter("h", "m") + "g = Gather(h, j)  s = Mul(g, cheap)  t = Add(s, dear)"
    result, _ = check(network(body + scatter("y", "t")), *samples([(13, 300), (200, 7)]))
    first, second = programs(result)
    assert first.count("write") == 1 and "dense" in first and "dense" not in second


def test_report_says_what_stopped_a_fusion():
    body = edge_layer("x", "h") + "wide = MatMul(h, big)  r = Relu(wide)  y = MatMul(r, huge)"
    result, report = check(network(body, big=weight(16, 512), huge=weight(512, 512)), *samples())
    assert op_counts(result)["MatMul"] == 1
    (finding,) = report.left
    assert finding.message.endswith("the runtime's own product is quicker for a matrix this large")


@pytest.mark.parametrize("batch", ["B", "1", "3"])
def test_leading_batch_axis(batch):
    body = """
        a = Gather<axis = 1>(x, i)  c = Gather<axis = 1>(x, j)  both = Concat<axis = -1>(a, c)
        d = MatMul(both, w2)  f = Add(d, b)  m = LayerNormalization(f, b, b)
        size = Shape(m)  index = Expand(column, size)  nodes = Shape(x)
        zeros = ConstantOfShape(nodes)
        h = ScatterElements<axis = 1, reduction = "add">(zeros, index, m)
        p = MatMul(h, w)  q = Gelu(p)  y = Add(q, x)
    """
    inputs, axes = f"float[{batch}, N, 16] x, int64[2, E] edges", {"axes": [0, 2]}
    model = network("column = Unsqueeze(i, axes)" + body, "float[B, N, 16] y", inputs, **axes)
    sizes = [(int(batch.replace("B", "2")), n, m) for n, m in [(13, 300), (40, 1)]]
    result, _ = check(model, *({"x": floats(b, n, 16), "edges": ids(n, 2, m)} for b, n, m in sizes))
    assert not {"MatMul", "LayerNormalization", "Gelu"} & op_counts(result).keys()


def test_sum_into_a_base_stores_no_edge():
    body = edge_layer("x", "y").replace("(y_zeros, y_index", "(x, y_index")
    result, report = check(network(body), *samples())
    assert report.operators == {"RowProgram": 1} and "scatter_sum" in programs(result)[0]


def test_pointwise_convolutions_are_dense_layers():
    body = (
        edge_layer("x", "h")
        + """
        batch = Unsqueeze(h, first)  t = Transpose<perm = [0, 2, 1]>(batch)  c = Conv(t, k, b)
        n = BatchNormalization(c, b, b, b, variance)  r = Relu(n)  d = Conv(r, k)
        y = Transpose<perm = [0, 2, 1]>(d)
    """
    )
    more = {"first": [0], "k": weight(16, 16, 1), "variance": floats(16) ** 2 + 1}
    result, _ = check(network(body, "float[1, N, 16] y", **more), *samples())
    assert not {"Conv", "BatchNormalization", "MatMul"} & op_counts(result).keys()


@pytest.mark.parametrize("name", ["Acos", "Asin", "Atan", "Cos", "Erf", "Gelu", "LeakyRelu", "Tan"])
def test_float64_that_the_runtime_lacks(name):
    x = np.linspace(-0.99, 0.99, 12).reshape(2, 3, 2)
    expected = {
        "Gelu": lambda x: x * (1 + ELEMENTWISE["Erf"](x / 2**0.5)) / 2,
        "LeakyRelu": lambda x: np.where(x < 0, np.float32(0.01) * x, x),
        "Erf": ELEMENTWISE["Erf"],
    }.get(name) or getattr(np, name.lower().replace("a", "arc", name[0] == "A"))
    result = ort_ext.optimize(parse("(double[A, B, C] x) => (double[A, B, C] y)", f"y = {name}(x)"))
    for session in (ort_ext.create_session(result), stock_session(result)):
        assert_close(session.run(None, {"x": x}), [expected(x)])


def test_replaced_weight_reaches_the_program():
    model, feeds = network(edge_layer("x", "y")), samples()[0]
    other = weight(32, 16, seed=5)
    value, options = (
        onnxruntime.OrtValue.ortvalue_from_numpy(other),
        session_options(),
    )
    options.add_initializer("w2", value)
    session = ort_ext.create_session(ort_ext.optimize(model), options, CPU, optimize=False)
    (stored,) = (tensor for tensor in model.graph.initializer if tensor.name == "w2")
    stored.CopyFrom(onnx.numpy_helper.from_array(other, "w2"))
    assert_close(session.run(None, feeds), stock_session(model).run(None, feeds))


def test_dense_layers_leave_a_stored_program_for_cuda():
    model = network(edge_layer("x", "y"))
    result, _ = check(ort_ext.optimize(model), *samples(), reference=model, target="cuda")
    assert programs(result) and not any("dense" in text for text in programs(result))


def test_standard_target_takes_our_operators_out():
    model, feeds = network(edge_layer("x", "y")), samples()[0]
    plain, _ = optimize_with_report(ort_ext.optimize(model), target="standard")
    assert not plain.functions and not any(op.startswith("*") for op in op_counts(plain))
    assert_close(stock_session(plain).run(None, feeds), stock_session(model).run(None, feeds))


EQUATIONS = ["zia,zib,ab->zib", "zia,zja,ab->zbj", "...ia,...ib,cb->...ci", "zia,zjb,ab->zja"]


class RandomNetwork:
    """Values of 16 columns that go back and forth between nodes and edges, read many times."""

    def __init__(self, seed):
        self.draw, self.lines = random.Random(seed), []
        self.values = {"nodes": ["x"], "edges": ["e"]}
        self._scatter("first")
        for step in range(self.draw.randint(3, 25)):
            self.draw.choice([self._scatter, self._gather, *[self._within_rows] * 4])(f"v{step}")
        made = [name for names in self.values.values() for name in names[1:]]
        self.outputs = {self.values["nodes"][-1], *self.draw.sample(made, min(len(made), 2))}

    def _pick(self, kind):
        return self.draw.choice(self.values[kind][-2:] * 3 + self.values[kind])

    def _scatter(self, y):
        by, kind = self.draw.choice("iij"), self.draw.choice(["add", "add", "max"])
        self.lines += [scatter(f"{y}_sum", self._pick("edges"), by, kind), f"{y} = Tanh({y}_sum)"]
        self.values["nodes"] += [f"{y}_sum"] * (self.draw.random() < 0.3) + [y]

    def _gather(self, y):
        self.lines.append(f"{y} = Gather({self._pick('nodes')}, {self.draw.choice('ij')})")
        self.values["edges"].append(y)

    def _within_rows(self, y):
        kind = self.draw.choice(["nodes", "edges", "edges"])
        a, c = self._pick(kind), self._pick(kind)
        unary = self.draw.choice(["Relu", "Sigmoid", "Gelu", "Erf", "Sin", "Softplus", "Atan"])
        forms = [
            f"Y = {unary}({a})",
            f"Y = {self.draw.choice(['Add', 'Sub', 'Max'])}({a}, {c})",
            f"Y_g = Sigmoid({a})  Y = Mul({c}, Y_g)",
            f"Y = Gemm<transB = 1>({a}, w, b)",
            f"Y = Gemm({a}, w, {c})",
            f"Y_c = Concat<axis = 1>({a}, {c})  Y_m = MatMul(Y_c, w2)  Y = Add(b, Y_m)",
            f"Y = LayerNormalization<epsilon = 0.5>({a}, b, b)",
            f"Y_l, Y_r = Split<axis = 1, num_outputs = 2>({a})  Y = Concat<axis = 1>(Y_r, Y_l)",
            f"Y_s = ReduceMean({a}, second)  Y = Sub({c}, Y_s)",
            f"Y_s = ReduceL2({a}, second)  Y_t = Tanh(Y_s)  Y = Mul(Y_t, {c})",
            f"Y_k = Gather<axis = 1>({a}, one)  Y_u = Unsqueeze(Y_k, second)  Y = Add({c}, Y_u)",
            f"Y_m = Greater({a}, {c})  Y = Where(Y_m, {a}, {c})",
            f"Y = Clip({a}, low)",
            f"Y = Softmax({a})",
            f"Y = LogSoftmax({a})",
            f"""Y_h = Reshape({a}, heads)  Y_t = Transpose<perm = [0, 2, 1]>(Y_h)
                Y = Reshape(Y_t, flat)""",
            f"""Y_h = Reshape({a}, heads)  Y_k = Reshape({c}, heads)
                Y_e = Einsum<equation = "{self.draw.choice(EQUATIONS)}">(Y_h, Y_k, square)
                Y_r = Reshape(Y_e, flat)  Y = Tanh(Y_r)""",
            f"""Y_h = Reshape({a}, heads)  Y_k = Reshape({c}, heads)  Y_m = ReduceSum(Y_k, second)
                Y_t = Transpose<perm = [0, 2, 1]>(Y_m)  Y_s = MatMul(Y_h, Y_t)  Y_u = Tanh(Y_s)
                Y_p = MatMul(Y_u, Y_m)  Y = Reshape(Y_p, flat)""",
            f"""Y_r = Reshape({a}, eights)  Y_m = Gemm<transB = 1>(Y_r, square)
                Y = Reshape(Y_m, flat)""",
            f"""Y_l, Y_r = Split<axis = 1, num_outputs = 2>({a})  Y_p = Pad(Y_l, before)
                Y_q = Pad(Y_r, after)  Y_s = Add(Y_p, Y_q)  Y = Add(Y_s, Y_p)""",
            f"Y = Gather<axis = 1>({a}, shuffled)",
            f"Y = PRelu({a}, b)",
            f"Y_t = Tanh({a})  Y = Pow(Y_t, three)",
            f"Y_s = ReduceMax({a}, second)  Y = Sub({c}, Y_s)",
            f"Y_m = Less({a}, {c})  Y_f = Cast<to=1>(Y_m) Y_d = Sub({a}, {c}) Y = Mul(Y_f, Y_d)",
            f"""Y_h = Reshape({a}, heads)  Y_k = Reshape({c}, heads)  Y_s = ReduceSum(Y_h, third)
                Y_t = Tanh(Y_s)  Y_p = Mul(Y_k, Y_t)  Y = Reshape(Y_p, flat)""",
        ]
        self.lines.append(self.draw.choice(forms).replace("Y", y))
        self.values[kind].append(y)

    def model(self):
        outputs = ", ".join(f"float[?, 16] {name}" for name in sorted(self.outputs))
        more = {"heads": [-1, 2, 8], "flat": [-1, 16], "third": [2], "low": -0.5, "three": 3.0}
        more |= {"square": weight(8, 8) / 4, "eights": [-1, 8], "shuffled": np.arange(16) * 5 % 16}
        more |= {"before": [0, 8, 0, 0], "after": [0, 0, 0, 8]}
        return network("\n".join(["", *self.lines]), outputs, **more)


@pytest.mark.parametrize("seed", range(120))
def test_random_networks(seed):
    check(RandomNetwork(seed).model(), *samples([(13, 120), (60, 7), (1, 1)]))
