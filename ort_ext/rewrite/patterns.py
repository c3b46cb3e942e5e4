"""Patterns that read like the formulas they match: `lambda x: x * op.Tanh(x)`.

A number matches a value filled with it, `a | b` matches either, and commutative operators match
in both orders. A variable matches the same term everywhere.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from types import EllipsisType
from typing import Any

from ort_ext.rewrite.analysis.signatures import newest_signature
from ort_ext.rewrite.analysis.sizes import Size
from ort_ext.rewrite.analysis.terms import ABSENT, Term, UnprovedError
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.outline import Sketch

_COMMUTATIVE = frozenset(["Add", "And", "Equal", "Max", "Min", "Mul", "Or"])

Sketches = Mapping[str, Sketch]


@dataclasses.dataclass(frozen=True)
class Match:
    """The terms bound to variables, the operations matched, and the numbers among their inputs."""

    editor: Editor
    bound: Mapping[str, Term] = dataclasses.field(default_factory=dict)
    steps: tuple[Term, ...] = ()
    numbers: tuple[Term, ...] = ()

    def __getitem__(self, variable: str) -> Term:
        """`ABSENT` for a variable of an alternative that was not taken."""
        return self.bound.get(variable, ABSENT)

    def is_private(self, root: Term) -> bool:
        """Whether replacing `root` saves all the matched work."""
        return self.editor.is_private(self.steps, root)

    def with_step(self, term: Term) -> Match:
        return Match(self.editor, self.bound, (*self.steps, term), self.numbers)

    def with_number(self, term: Term) -> Match:
        return Match(self.editor, self.bound, self.steps, (*self.numbers, term))

    def bind(self, variable: str, term: Term) -> Match:
        return Match(self.editor, {**self.bound, variable: term}, self.steps, self.numbers)


class Pattern:
    """Matches any value. Its subclasses ask for more."""

    # The operators that can make a matching term, or None for any.
    roots: frozenset[str] | None = None
    # A match contains all the operators of one of these sets.
    needs: frozenset[frozenset[str]] = frozenset([frozenset()])

    def extend(self, term: Term, match: Match) -> Iterator[Match]:
        """Gives each way in which `term` extends a match."""
        if term:
            yield match

    def resemblances(self, sketch: Sketch, bound: Sketches) -> Iterator[Sketches]:
        """Like `extend`, but without the analysis: whatever a sketch cannot show is granted."""
        yield bound

    def matches(self, editor: Editor, term: Term) -> Iterator[Match]:
        return self.extend(term, Match(editor))

    def match(self, editor: Editor, term: Term) -> Match | None:
        return next(self.matches(editor, term), None)

    def where(self, condition: Callable[[Term, Match], object]) -> Pattern:
        """This pattern, where `condition` is provably true of what it matched."""
        return _Conditional(self, condition)

    def __or__(self, other: Operand) -> Pattern:
        return _Either(self, as_pattern(other))

    def __add__(self, other: Operand) -> Pattern:
        return op.Add(self, other)

    def __sub__(self, other: Operand) -> Pattern:
        return op.Sub(self, other)

    def __rsub__(self, other: float) -> Pattern:
        return op.Sub(other, self)

    def __mul__(self, other: Operand) -> Pattern:
        return op.Mul(self, other)

    def __truediv__(self, other: Operand) -> Pattern:
        return op.Div(self, other)

    def __gt__(self, other: Operand) -> Pattern:
        return op.Greater(self, other) | op.Less(other, self)

    def __lt__(self, other: Operand) -> Pattern:
        return as_pattern(other) > self

    def __ge__(self, other: Operand) -> Pattern:
        return op.GreaterOrEqual(self, other) | op.LessOrEqual(other, self)

    def __le__(self, other: Operand) -> Pattern:
        return as_pattern(other) >= self


Operand = Pattern | float
ANY = Pattern()


def _simplest(needs: Set[frozenset[str]]) -> frozenset[frozenset[str]]:
    return frozenset(each for each in needs if not any(other < each for other in needs))


class _Wrapper(Pattern):
    def __init__(self, inner: Pattern) -> None:
        self._inner, self.roots, self.needs = inner, inner.roots, inner.needs

    def resemblances(self, sketch: Sketch, bound: Sketches) -> Iterator[Sketches]:
        return self._inner.resemblances(sketch, bound)


class _Conditional(_Wrapper):
    def __init__(self, inner: Pattern, condition: Callable[[Term, Match], object]) -> None:
        super().__init__(inner)
        self._condition = condition

    def extend(self, term: Term, match: Match) -> Iterator[Match]:
        for candidate in self._inner.extend(term, match):
            try:
                holds = self._condition(term, candidate)
            except UnprovedError:
                continue
            if holds:
                yield candidate


class Variable(_Wrapper):
    """Names what it matches."""

    def __init__(self, name: str, inner: Pattern = ANY) -> None:
        super().__init__(inner)
        self.name = name

    def of(self, inner: Pattern) -> Variable:
        """The same variable, where it must also match `inner`."""
        return Variable(self.name, inner)

    def extend(self, term: Term, match: Match) -> Iterator[Match]:
        if self.name not in match.bound:
            yield from (found.bind(self.name, term) for found in self._inner.extend(term, match))
        elif match[self.name].equals(term):
            yield match

    def resemblances(self, sketch: Sketch, bound: Sketches) -> Iterator[Sketches]:
        if self.name not in bound:
            yield from super().resemblances(sketch, {**bound, self.name: sketch})
        elif bound[self.name].may_equal(sketch):
            yield bound


class _Number(Pattern):
    def __init__(self, name: str | None = None) -> None:
        self._name = name

    def extend(self, term: Term, match: Match) -> Iterator[Match]:
        if term.fill is None:
            return
        if self._name is None:
            yield match.with_number(term)
        elif self._name not in match.bound or match[self._name].fill == term.fill:
            yield match.bind(self._name, term).with_number(term)

    def resemblances(self, sketch: Sketch, bound: Sketches) -> Iterator[Sketches]:
        if sketch.may_be_uniform:
            yield bound


ANY_NUMBER = _Number()


def number(variable: Variable) -> Pattern:
    """Names a number, which may be spelt differently in each place."""
    return _Number(variable.name)


def as_pattern(operand: Operand) -> Pattern:
    if isinstance(operand, Pattern):
        return operand
    return ANY_NUMBER.where(lambda term, _: term.fill == operand)


class _Either(Pattern):
    def __init__(self, first: Pattern, second: Pattern) -> None:
        self._choices = first, second
        self.roots = first.roots and second.roots and first.roots | second.roots
        self.needs = _simplest(first.needs | second.needs)

    def extend(self, term: Term, match: Match) -> Iterator[Match]:
        for choice in self._choices:
            if choice.roots is None or term.op in choice.roots:
                yield from choice.extend(term, match)

    def resemblances(self, sketch: Sketch, bound: Sketches) -> Iterator[Sketches]:
        for choice in self._choices:
            yield from choice.resemblances(sketch, bound)


def match_all(patterns: Sequence[Pattern], terms: Sequence[Term], match: Match) -> Iterator[Match]:
    if not patterns:
        yield match
        return
    for found in patterns[0].extend(terms[0], match):
        yield from match_all(patterns[1:], terms[1:], found)


def _resemble_all(
    patterns: Sequence[Pattern], sketches: Sequence[Sketch], bound: Sketches
) -> Iterator[Sketches]:
    # Before opset 13, many of the inputs were attributes.
    if not patterns or not sketches:
        yield bound
        return
    for found in patterns[0].resemblances(sketches[0], bound):
        yield from _resemble_all(patterns[1:], sketches[1:], found)


class _Operation(Pattern):
    def __init__(
        self, op_type: str, operands: Sequence[Operand | EllipsisType], attributes: dict[str, Any]
    ) -> None:
        self._defaults = newest_signature(op_type).defaults
        if unknown := attributes.keys() - self._defaults.keys():
            raise TypeError(f"{op_type} has no attribute {unknown.pop()}")
        self._op, self._attributes = op_type, attributes
        self._operands = [as_pattern(x) for x in operands if not isinstance(x, EllipsisType)]
        self._is_open = len(self._operands) < len(operands)
        self.roots = frozenset([op_type])
        self.needs = frozenset([self.roots])
        for operand in self._operands:
            self.needs = _simplest({own | other for own in self.needs for other in operand.needs})

    def extend(self, term: Term, match: Match) -> Iterator[Match]:
        if term.op != self._op or any(term.get(k) != v for k, v in self._attributes.items()):
            return
        count = len(self._operands)
        inputs = term.inputs[:count]
        if len(inputs) == count and (self._is_open or not any(term.inputs[count:])):
            match = match.with_step(term)
            yield from match_all(self._operands, inputs, match)
            if self._op in _COMMUTATIVE and count > 1:
                yield from match_all(self._operands, inputs[::-1], match)

    def resemblances(self, sketch: Sketch, bound: Sketches) -> Iterator[Sketches]:
        for layer in sketch.layers():
            if layer.may_be_anything:
                yield bound
            elif layer.op == self._op and all(
                layer.get(name, self._defaults[name]) == wanted
                for name, wanted in self._attributes.items()
            ):
                inputs = layer.inputs
                yield from _resemble_all(self._operands, inputs, bound)
                if self._op in _COMMUTATIVE:
                    yield from _resemble_all(self._operands, inputs[::-1], bound)


class _Operations:
    """`op.Gather(x, i, axis=0)`. A last operand of `...` stands for any further inputs."""

    def __getattr__(self, op_type: str) -> Callable[..., Pattern]:
        return lambda *operands, **attributes: _Operation(op_type, operands, attributes)


op = _Operations()


class Custom(_Wrapper):
    """A pattern with its own way to extend a match. What it matches also matches `like`."""

    def __init__(
        self, extend: Callable[[Term, Match], Iterator[Match]], like: Pattern = ANY
    ) -> None:
        super().__init__(like)
        self._extend = extend

    def extend(self, term: Term, match: Match) -> Iterator[Match]:
        return self._extend(term, match)


class _Stored(Pattern):
    def extend(self, term: Term, match: Match) -> Iterator[Match]:
        if term and term.static:
            yield match

    def resemblances(self, sketch: Sketch, bound: Sketches) -> Iterator[Sketches]:
        if any(layer.may_be_anything or layer.op == "Constant" for layer in sketch.layers()):
            yield bound


STORED = _Stored()


class _AmongInputs(Pattern):
    def __init__(self, op_type: str, wanted: Pattern) -> None:
        self._wanted, self.roots = wanted, frozenset([op_type])
        self.needs = frozenset(self.roots | needed for needed in wanted.needs)

    def extend(self, term: Term, match: Match) -> Iterator[Match]:
        for operand in term.inputs if term.op in (self.roots or ()) else ():
            yield from self._wanted.extend(operand.reshaped_from or operand, match.with_step(term))

    def resemblances(self, sketch: Sketch, bound: Sketches) -> Iterator[Sketches]:
        for operand in sketch.inputs:
            yield from self._wanted.resemblances(operand, bound)


def among_inputs(op_type: str, wanted: Pattern) -> Pattern:
    """An operator with any number of inputs, one of which is `wanted` in some shape."""
    return _AmongInputs(op_type, wanted)


Formula = Callable[..., Pattern]


def pattern_of(formula: Formula) -> Pattern:
    """The formula, with a variable for each of its parameters."""
    return formula(*map(Variable, inspect.signature(formula).parameters))


def integers(*sizes: Size) -> Pattern:
    """A scalar or a vector that provably holds `sizes`."""
    return ANY.where(lambda term, _: term.elements == sizes)


def exactly(wanted: Term) -> Pattern:
    return ANY.where(lambda term, _: term.equals(wanted))


def of_rank(rank: int) -> Pattern:
    return ANY.where(lambda term, _: term.rank == rank)


def reduction(op_type: str, operand: Pattern, *, axis: int, keepdims: int) -> Pattern:
    """A Reduce operator over one axis, at any opset."""
    reduce: Pattern = getattr(op, op_type)(operand, ..., keepdims=keepdims)
    return reduce.where(lambda term, _: term.reduced_axes() == [term["data"].axis(axis)])


def masked(condition: Pattern, if_true: Operand, if_false: Operand) -> Pattern:
    """The sum of products with masks that tf2onnx writes for a choice."""
    return op.Cast(condition) * if_true + op.Cast(op.Not(condition)) * if_false


def select(condition: Pattern, if_true: Operand, if_false: Operand) -> Pattern:
    return op.Where(condition, if_true, if_false) | masked(condition, if_true, if_false)


def choice(condition: Pattern, if_true: Operand, if_false: Operand) -> Pattern:
    """An If node."""
    patterns = [condition, as_pattern(if_true), as_pattern(if_false)]

    def extend(term: Term, match: Match) -> Iterator[Match]:
        if term.op == "If":
            results = [match.editor.branch(term, name) for name in ("then_branch", "else_branch")]
            yield from match_all(patterns, [term["cond"], *results], match)

    return Custom(extend)
