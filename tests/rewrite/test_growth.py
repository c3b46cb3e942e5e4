"""The work grows with the model, and no faster. It is counted in analyzed nodes, and not timed."""

import io
import sys

import pytest

from ort_ext.rewrite import engine, optimize_with_report
from ort_ext.rewrite.analysis.analyzer import Analyzer
from tests.rewrite.support import check_left_alone, parse
from tests.rewrite.test_layers import network, stacked
from tests.rewrite.test_structure import VECTOR, function


def calls(count):
    body = "".join(f"v{n + 1} = local.Lisht(v{n}) " for n in range(count))
    functions = function("Lisht", "(x) => (y)", "t = Tanh(x)  y = Mul(x, t)")
    return parse(f"(float[N] v0) => (float[N] v{count})", body, functions=functions)


def nested_loops(depth):
    body = "o0 = Softplus(x)"
    for d in range(1, depth + 1):
        body = f"""o{d} = Loop(n, go, x) <body = b{d} (int64 k{d}, bool c{d}, float[] s{d})
            => (bool e{d}, float[] r{d}) {{
            {body}  r{d} = Concat<axis = 0>(s{d}, o{d - 1})  e{d} = Identity(c{d}) }}>"""
    return parse(f"(float[N] x, int64 n, bool go) => (float[?] o{depth})", body)


def squarings(count):
    """Of sizes, of constants and of the weights of edges."""
    body = """a0 = Shape(x)  b0 = Add(axis, axis)
        d = ReduceSum<keepdims = 0>(x, axis)  c0 = Gather(d, j)"""
    body += "".join(f"{v}{n + 1} = Mul({v}{n}, {v}{n}) " for n in range(count) for v in "abc")
    body += f"w = Unsqueeze(c{count}, axis)  t = Tile(a{count}, b{count})"
    return network(body + stacked(2, weights="w"))


@pytest.mark.parametrize(
    ("build", "size", "most"),
    [
        (calls, 50, 2.2),
        (squarings, 40, 2.2),
        (lambda n: network(stacked(n)), 20, 2.2),
        (nested_loops, 10, 8),
    ],
)
def test_twice_the_model(monkeypatch, build, size, most):
    """Each node is seen once for every loop around it, and protobuf limits those to about 30."""
    counts, add = [], Analyzer.add
    monkeypatch.setattr(Analyzer, "add", lambda *arguments: (counts.append(1), add(*arguments)))
    assert optimize_with_report(build(size))[1].operators
    small = len(counts)
    assert optimize_with_report(build(2 * size))[1].operators
    assert len(counts) - small <= most * small


def test_functions_that_would_inline_to_billions_of_nodes_are_left():
    functions = function("F0", "(x) => (y)", "y = Softplus(x)") + "".join(
        function(f"F{n + 1}", "(x) => (y)", f"h = local.F{n}(x)  y = local.F{n}(h)")
        for n in range(40)
    )
    model = parse(VECTOR, "y = local.F40(x)", functions=functions)
    check_left_alone(model)
    assert "2,000,000 nodes" in optimize_with_report(model)[1].notes[0]


def test_function_that_calls_itself_is_left():
    model = parse(VECTOR, "y = local.F(x)", functions=function("F", "(x) => (y)", "y = local.F(x)"))
    check_left_alone(model)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(monkeypatch, is_terminal):
    monkeypatch.setattr(engine, "_FEWEST_NODES_FOR_A_BAR", 0)
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    monkeypatch.setattr(screen, "isatty", lambda: is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    optimize_with_report(calls(3))
    assert ("Recognizing" in screen.getvalue()) == is_terminal
