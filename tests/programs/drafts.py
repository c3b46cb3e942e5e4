"""Writes a row program line by line, and works out each line in NumPy float64 as it goes."""

import math
import random
import re
from dataclasses import dataclass
from functools import partial

import numpy as np
from onnx import helper, numpy_helper

from ort_ext import DOMAIN, make_model, ops
from tests.support.sessions import bare_model, run, value_info


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _softplus(x):
    return np.logaddexp(x, 0)


ELEMENTWISE = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Max": np.maximum,
    "Min": np.minimum,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Equal": np.equal,
    "Where": lambda x, y, z: np.where(x != 0, y, z),
    "Neg": np.negative,
    "Abs": np.abs,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
    "Exp": np.exp,
    "Log": np.log,
    "Sin": np.sin,
    "Cos": np.cos,
    "Atan": np.arctan,
    "Erf": np.vectorize(math.erf, otypes=[float]),
    "Tanh": np.tanh,
    "Sigmoid": _sigmoid,
    "Swish": lambda x: x * _sigmoid(x),
    "LeakyRelu": lambda x, alpha: np.where(x < 0, alpha * x, x),
    "Relu": lambda x: np.maximum(x, 0),
    "Elu": lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x),
    "Selu": lambda x: 1.0507009873554805 * np.where(x < 0, 1.6732632423543772 * np.expm1(x), x),
    "Softplus": _softplus,
    "Mish": lambda x: np.where(x == -np.inf, 0, x * np.tanh(_softplus(x))),
    "Lisht": lambda x: x * np.tanh(x),
}


def _reduce(kind, x, group):
    ids, count = group
    result = np.zeros((count, x.shape[1]))
    x = np.broadcast_to(x, (len(ids), x.shape[1]))
    order = np.argsort(ids, kind="stable")
    used, starts, lengths = np.unique(ids[order], return_index=True, return_counts=True)
    if len(used):
        ufunc = {"min": np.minimum, "max": np.maximum}.get(kind, np.add)
        result[used] = ufunc.reduceat(x[order], starts) / (
            lengths[:, None] if kind == "mean" else 1
        )
    return result


def _reduce_onto(kind, x, group, base):
    combined = {"sum": np.add, "min": np.minimum, "max": np.maximum}[kind](
        base, _reduce(kind, x, group)
    )
    return np.where(np.isin(np.arange(len(base)), group[0])[:, None], combined, base)


def _softmax_sum(scores, x, group):
    powers = np.exp(scores - _reduce("max", scores, group)[group[0]])
    weights = powers / _reduce("sum", powers, group)[group[0]]
    return _reduce("sum", x * weights.repeat(x.shape[1] // scores.shape[1], 1), group)


def _normalized(x, scale, bias, mean, variance, epsilon):
    return (x - mean) / np.sqrt(variance + epsilon) * scale + bias


def _dense(x, matrix):
    groups = x.shape[1] // len(matrix)
    return (x.reshape(-1, len(matrix)) @ matrix).reshape(len(x), groups * matrix.shape[1])


def _take(x, *numbers):
    runs = np.reshape(numbers, (-1, 3))
    return x[:, np.concatenate([first + stride * np.arange(n) for first, n, stride in runs])]


def _einsum(x, y, *subscripts):
    axes = [dict(re.findall(r"([a-z])(\d+)", text)) for text in subscripts]
    x, y = (
        z.reshape(len(z), *map(int, own.values())) for z, own in zip((x, y), axes, strict=False)
    )
    result = np.einsum("...{},...{}->...{}".format(*map("".join, axes)), x, y)
    return result.reshape(len(result), math.prod(result.shape[1:]))


def _concat(*parts):
    rows = np.broadcast_shapes(*((len(part),) for part in parts))
    return np.hstack([np.broadcast_to(part, (*rows, part.shape[1])) for part in parts])


OTHERS = {
    "number": lambda value: np.array([[value]]),
    "group": lambda ids, count: (np.where(ids < 0, ids + count, ids), int(count)),
    "unsigned_group": lambda ids, count: (ids, int(count)),
    "column": lambda ids, place: ids[:, place].astype(int),
    "lookup": lambda table, ids: table[ids],
    "slice": lambda x, begin, end: x[:, begin:end],
    "concat": _concat,
    "repeat": lambda x, times: x.repeat(times, 1),
    "dense": _dense,
    "einsum": _einsum,
    "take": _take,
    "layer_norm": lambda x, scale, bias, epsilon: _normalized(
        x, scale, bias, x.mean(1, keepdims=True), x.var(1, keepdims=True), epsilon
    ),
    "batch_norm": _normalized,
    "sum": lambda x, size: x.reshape(len(x), x.shape[1] // size, size).sum(2),
    "max": lambda x, size: x.reshape(len(x), x.shape[1] // size, size).max(2),
    **{f"scatter_{kind}": partial(_reduce_onto, kind) for kind in ("sum", "min", "max")},
    "write": lambda x: x,
    "segment_softmax_sum": _softmax_sum,
    **{f"segment_{kind}": partial(_reduce, kind) for kind in ("sum", "mean", "min", "max")},
}


@dataclass(eq=False)
class Named:
    name: str
    exact: object

    @property
    def width(self):
        return self.exact.shape[1]


class Draft:
    """`draft.Relu(x)` adds that step. Floats are rounded to `dtype` as they are given."""

    def __init__(self, dtype=np.float32):
        self.dtype, self.lines, self.feeds, self.expected = np.dtype(dtype), [], {}, []
        self.weights, self._rows = set(), 1

    @property
    def text(self):
        return "\n".join(self.lines)

    def _add(self, step, arguments, exact):
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {step}({', '.join(map(str, arguments))})")
        return Named(name, exact)

    def given(self, step, array):
        array = np.asarray(array)
        array = exact = array.astype(self.dtype) if array.dtype.kind == "f" else array
        sizes = array.shape if step.endswith("matrix") else array.shape[-1:]
        if step not in ("ids", "count"):
            exact = array.astype(np.float64).reshape(-1, array.shape[-1])
        if step in ("rows", "ids", "id_rows") and len(exact) != 1:
            self._rows = len(exact)
        exact = exact.T if step == "transposed_matrix" else exact
        named = self._add(step, () if step in ("ids", "count") else sizes, exact)
        self.feeds[named.name] = array
        self.weights |= {named.name} if step in ("vector", "matrix", "transposed_matrix") else set()
        return named

    def __getattr__(self, step):
        @np.errstate(all="ignore")
        def add(*arguments):
            exact = (ELEMENTWISE | OTHERS)[step](*(getattr(x, "exact", x) for x in arguments))
            exact = (
                exact if isinstance(exact, tuple) or step == "column" else exact.astype(np.float64)
            )
            named = self._add(step, [getattr(x, "name", x) for x in arguments], exact)
            if step == "write" or step.startswith(("segment_", "scatter_")):
                self.lines[-1] = self.lines[-1].partition(" = ")[2]
                rows = self._rows if step == "write" else len(exact)
                self.expected.append(np.broadcast_to(exact, (rows, exact.shape[1])))
            return named

        return add

    def graph(self, constants=(), is_checked=False):
        outputs = [f"out{i}" for i in range(len(self.expected))]
        count = next(
            (name for name, x in self.feeds.items() if x.ndim == 0 and x.dtype.kind == "i"), ""
        )
        first, *others = (name for name in self.feeds if name != count)
        node = helper.make_node(
            "RowProgram", [first, count, *others], outputs, domain=DOMAIN, program=self.text
        )
        return helper.make_graph(
            [
                ops.row_program(first, others, outputs, count=count or None, program=self.text)
                if is_checked
                else node
            ],
            "program",
            [value_info(name, x.dtype) for name, x in self.feeds.items() if name not in constants],
            [value_info(name, self.dtype) for name in outputs],
            [numpy_helper.from_array(self.feeds[name], name) for name in constants],
        )

    def portable_model(self):
        return make_model(self.graph(is_checked=True), opset_imports=[helper.make_opsetid("", 21)])

    def run(self, backend, threads=1, constants=()):
        session = backend.session(bare_model(self.graph(constants)), threads)
        feeds = {name: x for name, x in self.feeds.items() if name not in constants}
        first, second = run(session, feeds), run(session, feeds)
        assert [x.tobytes() for x in first] == [x.tobytes() for x in second]
        return first

    def check(self, outputs, expected=None):
        """Errors count against the largest value, since a sum may cancel."""
        tolerance = {"bfloat16": 8e-3, "float16": 1e-3, "float32": 3e-5, "float64": 1e-12}
        for actual, exact in zip(outputs, expected or self.expected, strict=True):
            assert (actual.dtype, actual.shape) == (self.dtype, exact.shape), self.text
            scale = np.abs(exact[np.isfinite(exact)]).max(initial=1)
            bound = tolerance[self.dtype.name] * scale
            np.testing.assert_allclose(actual.astype(float), exact, 0, bound, err_msg=self.text)


WIDTHS = [1, 2, 3, 4, 5, 8, 12, 16, 17, 24, 32, 48, 64, 65, 100, 128]
_SMOOTH = ["Neg", "Abs", "Sin", "Cos", "Atan", "Erf", "Tanh", "Sigmoid", "Swish", "Relu", "Selu"]
_SMOOTH += ["Softplus", "Mish", "Lisht"]


class RandomDraft(Draft):
    """Its values stay near 1, and nothing that is rounded decides a comparison."""

    def __init__(self, seed, dtype=np.float32, rows=None):
        super().__init__(dtype)
        self.draw, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.count = self.draw.choice([0, 1, 2, 7, 24, 95, 97, 200, 700]) if rows is None else rows
        self.nodes = self.draw.choice([1, 3, 20, max(self.count // 8, 1), 2 * self.count + 1])
        self.tables = [self.given("table", self._normal(self.nodes, self._width())) for _ in "ab"]
        self.ids = [self._ids() for _ in "ab"]
        self.values = [self._read() for _ in range(3)]
        for _ in range(self.draw.randint(1, 10)):
            self.values.append(self.draw.choice(self._MOVES)(self, self._recent()))
        group = self.group(self.ids[0], self.given("count", np.array(self.nodes)))
        for position in range(self.draw.randint(1, 3)):
            self._output(self._recent() if position else self.values[-1], group)

    def _normal(self, *shape):
        return self.numbers.standard_normal(shape)

    def _width(self):
        return self.draw.choice(WIDTHS)

    def _recent(self):
        return self.draw.choice(self.values[-1:] * 4 + self.values)

    def _divisor(self, width):
        return self.draw.choice([d for d in range(1, width + 1) if width % d == 0])

    def _ids(self):
        ids = self.numbers.integers(0, self.nodes, self.count)
        form = self.draw.choice(["sorted", "any", "negative", "skewed"])
        ids = {"sorted": np.sort(ids), "negative": ids - ids % 2 * self.nodes}.get(form, ids)
        ids = np.where(np.arange(self.count) % 3, 0, ids) if form == "skewed" else ids
        return self.given("ids", ids.astype(self.draw.choice([np.int32, np.int64])))

    def _read(self, _=None):
        table = self.draw.choice(self.tables)
        form = self.draw.randrange(4)
        if form == 0:
            return self.Sub(*(self.lookup(table, ids) for ids in self.ids))
        if form == 1:
            return self.given("rows", self._normal(self.count, self._width()))
        if form == 2:
            ids = self.given(
                "id_rows", self.numbers.integers(-self.nodes, self.nodes, (self.count, 3))
            )
            return self.lookup(table, self.column(ids, self.draw.randrange(3)))
        return self.lookup(table, self.draw.choice(self.ids))

    def _vector(self, width):
        return self.given("vector", self._normal(width))

    def _partner(self, x):
        """Something that broadcasts with `x`."""
        alike = [y for y in self.values if y.width in (1, x.width)]
        narrow = self._divisor(x.width)
        return self.draw.choice(
            [
                lambda: self.draw.choice(alike or [x]),
                lambda: self._vector(x.width),
                lambda: self.number(0.75),
                lambda: self.given("rows", self._normal(1, x.width)),
                lambda: self.repeat(self._layer(self._recent(), narrow), x.width // narrow),
                lambda: self._layer(self._recent(), x.width),
            ]
        )()

    def _binary(self, x, steps=("Add", "Add", "Sub", "Mul", "Mul", "Max", "Min")):
        operands = self.draw.sample([x, self._partner(x)], 2)
        return getattr(self, self.draw.choice(steps))(*operands)

    def _unary(self, x):
        step = self.draw.choice([*_SMOOTH, "Relu", "Relu", "LeakyRelu", "LeakyRelu", "Elu"])
        return getattr(self, step)(x, *[0.25] * (step in ("LeakyRelu", "Elu")))

    def _positive(self, x):
        step = self.draw.choice(["Sqrt", "Reciprocal", "Log", "Exp", "Div"])
        safe = self.Add(self.Sigmoid(x), self.number(0.5))
        return self.Div(x, safe) if step == "Div" else getattr(self, step)(safe)

    def _choice(self, x):
        step = self.draw.choice(["Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"])
        whole = self.given("rows", self._normal(self.count, self.draw.choice([1, x.width])).round())
        return self.Where(getattr(self, step)(whole, self.number(0)), x, self._partner(x))

    def _layer(self, x, width=None):
        matrix = self._normal(x.width, width or self._width()) / math.sqrt(x.width)
        is_transposed = self.draw.random() < 0.5
        step = "transposed_matrix" if is_transposed else "matrix"
        y = self.dense(x, self.given(step, matrix.T.copy() if is_transposed else matrix))
        return self.Add(y, self._vector(y.width)) if self.draw.random() < 0.6 else y

    def _joined(self, x):
        parts = [x, *(self.draw.choice([self._read, self._recent])() for _ in "ab")]
        return self._layer(self.concat(*self.draw.sample(parts, self.draw.randint(1, 3))))

    def _slice(self, x):
        begin = self.draw.randrange(x.width)
        return self.slice(x, begin, self.draw.randint(begin + 1, x.width))

    def _norm(self, x):
        scale, bias = self._vector(x.width), self._vector(x.width)
        if self.draw.random() < 0.7:
            return self.layer_norm(x, scale, bias, 0.25)
        variance = self.given("vector", self._normal(x.width) ** 2)
        return self.batch_norm(x, scale, bias, self._vector(x.width), variance, 0.25)

    def _sum(self, x):
        x = self._binary(x, ["Mul"]) if self.draw.random() < 0.6 else x
        size = self._divisor(x.width)
        return self.Mul(self.sum(x, size), self.number(2.0 ** -(size.bit_length() // 2)))

    def _max(self, x):
        return self.max(x, self._divisor(x.width))

    def _taken(self, x):
        numbers = []
        for _ in range(self.draw.randint(1, 4)):
            first, stride = self.draw.randrange(x.width), self.draw.choice([0, 1, 1, 3])
            most = (x.width - 1 - first) // stride + 1 if stride else 32
            numbers += [first, min(most, self.draw.choice([1, 3, 16, 32])), stride]
        return self.take(x, *numbers)

    def _in_groups(self, x):
        depth = self._divisor(x.width)
        matrix = self._normal(depth, self.draw.choice([1, 2, 5, 16])) / math.sqrt(depth)
        return self.dense(x, self.given("matrix", matrix)) if x.width < 200 else x

    def _contracted(self, x):
        inner = self.draw.choice([self._divisor(x.width), math.gcd(x.width, 32), x.width])
        sizes = {"a": x.width // inner, "b": self.draw.choice([1, 2, 3]), "c": inner}
        first, second = self.draw.choice(["ac", "ac", "ca"]), self._some("abc")
        result = self._some("".join(sorted({*first, *second})))
        width = math.prod(sizes[letter] for letter in second)
        constant = self.given("vector", self._normal(width) * (np.arange(width) // inner % 3 > 0))
        other = self.draw.choice([constant, self._layer(self._recent(), width)])
        texts = ["".join(f"{k}{sizes[k]}" for k in each) or "1" for each in (first, second, result)]
        y = self.einsum(x, other, *texts)
        y = (
            self.Add(y, self.einsum(self.Neg(x), constant, *texts))
            if self.draw.random() < 0.3
            else y
        )
        return self.Tanh(self.Mul(y, self.number(0.125))) if y.width < 500 else x

    def _some(self, letters):
        chosen = [letter for letter in letters if self.draw.random() < 0.7]
        return self.draw.sample(chosen, len(chosen)) if self.draw.random() < 0.3 else chosen

    def _side_by_side(self, x):
        """Sums of products of slices and repeats, as in PaiNN."""
        wide, narrow = self._layer(x, 64), self._layer(self._recent(), 3)
        halves = [self.slice(wide, 0, 32), self.slice(wide, 32, 64)]
        first = self.Mul(self.concat(*[halves[0]] * 3), self.repeat(narrow, 32))
        second = self.Mul(self.take(wide, *[32, 32, 1] * 3), self._layer(x, 96))
        return self.Add(self._binary(first, ["Mul", "Add"]), self._binary(second, ["Mul"]))

    def _output(self, x, group):
        step = self.draw.choice(["write", "write", "sum", "sum", "mean", "min", "max", "softmax"])
        if step == "write":
            return self.write(x)
        if step == "softmax":
            scores = self._layer(self._recent(), self._divisor(x.width))
            return self.segment_softmax_sum(scores, x, group)
        x = self._layer(x) if self.draw.random() < 0.4 else x
        x = self._binary(x, ["Mul"]) if self.draw.random() < 0.4 else x
        if step != "mean" and self.draw.random() < 0.3:
            base = self.given("table", self._normal(self.nodes, x.width))
            return getattr(self, f"scatter_{step}")(x, group, base)
        return getattr(self, f"segment_{step}")(x, group)

    _MOVES = (_binary, _binary, _unary, _unary, _positive, _choice, _layer, _joined, _slice)
    _MOVES += (
        _norm,
        _sum,
        _max,
        _read,
        _taken,
        _in_groups,
        _contracted,
        _contracted,
        _side_by_side,
    )
