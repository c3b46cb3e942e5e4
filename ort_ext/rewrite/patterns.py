"""Patterns that read like the formulas they match: `x * op.Tanh(x)`.

A number matches a value filled with it, `a | b` matches either, and commutative operators match
in both orders. A variable matches the same term everywhere.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ort_ext.rewrite.analysis.sizes import Size
from ort_ext.rewrite.analysis.terms import Term, UnprovedError
from ort_ext.rewrite.editor import Editor

_COMMUTATIVE = frozenset(["Add", "And", "Equal", "Max", "Min", "Mul", "Or"])


@dataclasses.dataclass(frozen=True)
class Match:
    """The terms bound to variables, the operations matched, and the numbers among their inputs."""

    editor: Editor
    bound: dict[Pattern, Term] = dataclasses.field(default_factory=dict)
    steps: tuple[Term, ...] = ()
    numbers: tuple[Term, ...] = ()

    def __getitem__(self, variable: Pattern) -> Term:
        return self.bound[variable]

    def __contains__(self, variable: Pattern) -> bool:
        return variable in self.bound

    def is_private(self, root: Term) -> bool:
        """Whether replacing `root` saves all the matched work."""
        return self.editor.is_private(self.steps, root)

    def number(self, variable: Pattern) -> float:
        return self.bound[variable].fill or 0

    def with_step(self, term: Term) -> Match:
        return Match(self.editor, self.bound, (*self.steps, term), self.numbers)

    def bind(self, variable: Pattern, term: Term) -> Match:
        return Match(self.editor, {**self.bound, variable: term}, self.steps, self.numbers)


Matcher = Callable[[Term, Match], Iterator[Match]]


class Pattern:
    """Gives each way in which a term extends a match."""

    def __init__(self, matcher: Matcher) -> None:
        self.extend = matcher

    def matches(self, editor: Editor, term: Term) -> Iterator[Match]:
        return self.extend(term, Match(editor))

    def match(self, editor: Editor, term: Term) -> Match | None:
        return next(self.matches(editor, term), None)

    def where(self, condition: Callable[[Term, Match], object]) -> Pattern:
        """This pattern, where `condition` is provably true of what it matched."""

        def matcher(term: Term, match: Match) -> Iterator[Match]:
            for candidate in self.extend(term, match):
                try:
                    holds = condition(term, candidate)
                except UnprovedError:
                    continue
                if holds:
                    yield candidate

        return Pattern(matcher)

    def __or__(self, other: Operand) -> Pattern:
        choices = (self, as_pattern(other))
        return Pattern(lambda t, m: (found for p in choices for found in p.extend(t, m)))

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

ANY = Pattern(lambda term, match: iter([match] if term else []))


def _match_number(term: Term, match: Match) -> Iterator[Match]:
    if term.fill is not None:
        yield Match(match.editor, match.bound, match.steps, (*match.numbers, term))


ANY_NUMBER = Pattern(_match_number)


def as_pattern(operand: Operand) -> Pattern:
    if isinstance(operand, Pattern):
        return operand
    return ANY_NUMBER.where(lambda term, _: term.fill == operand)


def variable(inner: Pattern = ANY) -> Pattern:
    """Names what `inner` matches."""

    def matcher(term: Term, match: Match) -> Iterator[Match]:
        if named not in match:
            yield from (found.bind(named, term) for found in inner.extend(term, match))
        elif match[named].equals(term):
            yield match

    named = Pattern(matcher)
    return named


def number() -> Pattern:
    """Names a number, which may be spelt differently in each place."""

    def matcher(term: Term, match: Match) -> Iterator[Match]:
        if named not in match or match[named].fill == term.fill:
            yield from _match_number(term, match.bind(named, term))

    named = Pattern(matcher)
    return named


def match_all(patterns: Sequence[Pattern], terms: Sequence[Term], match: Match) -> Iterator[Match]:
    if not patterns:
        yield match
        return
    for found in patterns[0].extend(terms[0], match):
        yield from match_all(patterns[1:], terms[1:], found)


def _operation(op_type: str, operands: Sequence[Operand], attributes: dict[str, Any]) -> Pattern:
    patterns = list(map(as_pattern, operands))

    def matcher(term: Term, match: Match) -> Iterator[Match]:
        if term.op != op_type or any(term.get(k, v) != v for k, v in attributes.items()):
            return
        inputs = [given for given in term.inputs if given]
        if len(inputs) == len(patterns) and all(term.inputs[: len(inputs)]):
            match = match.with_step(term)
            yield from match_all(patterns, inputs, match)
            if op_type in _COMMUTATIVE:
                yield from match_all(patterns, inputs[::-1], match)

    return Pattern(matcher)


class _Operations:
    """`op.Gather(x, i, axis=0)`. Name an attribute only to demand its default value."""

    def __getattr__(self, op_type: str) -> Callable[..., Pattern]:
        return lambda *operands, **attributes: _operation(op_type, operands, attributes)


op = _Operations()


def integers(*sizes: Size) -> Pattern:
    """A scalar or a vector that provably holds `sizes`."""
    return ANY.where(lambda term, _: term.elements == sizes)


def reduction(op_type: str, operand: Pattern, *, axis: int, keepdims: int) -> Pattern:
    """A Reduce operator over one axis, at any opset."""
    reduce = getattr(op, op_type)
    either: Pattern = reduce(operand) | reduce(operand, ANY)
    return either.where(
        lambda t, _: t.reduced_axes() == [t[0].axis(axis)] and t.get("keepdims", 1) == keepdims
    )


def select(condition: Pattern, if_true: Operand, if_false: Operand) -> Pattern:
    """Where, or the sum of products with masks that tf2onnx writes for it."""
    masked = op.Cast(condition) * if_true + op.Cast(op.Not(condition)) * if_false
    return op.Where(condition, if_true, if_false) | masked


def choice(condition: Pattern, if_true: Operand, if_false: Operand) -> Pattern:
    """An If node."""
    patterns = [condition, as_pattern(if_true), as_pattern(if_false)]

    def matcher(term: Term, match: Match) -> Iterator[Match]:
        if term.op == "If":
            results = [match.editor.branch(term, name) for name in ("then_branch", "else_branch")]
            yield from match_all(patterns, [term[0], *results], match)

    return Pattern(matcher)
