"""Integers known only at run time, as polynomials, so that equal sizes compare equal."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ort_ext.rewrite.analysis.terms import Term

_serials = itertools.count()


@dataclasses.dataclass(frozen=True)
class Symbol:
    """One unknown integer, and where the graph can read it.

    It is the length of `origin` along `axis`; or, with no axis, the one element of `origin`; or,
    with no origin, what the sizes in `broadcast` give when they are broadcast together.
    Symbols with one serial number are equal, wherever each is read.
    """

    origin: Term | None = dataclasses.field(default=None, compare=False)
    axis: int | None = dataclasses.field(default=None, compare=False)
    broadcast: tuple[Size, ...] = dataclasses.field(default=(), compare=False)
    broadcasts: dict[frozenset[Size], Symbol] = dataclasses.field(
        default_factory=dict, compare=False, repr=False
    )
    serial: int = dataclasses.field(default_factory=_serials.__next__)

    @property
    def is_length(self) -> bool:
        return self.origin is None or self.axis is not None


Monomial = tuple[Symbol, ...]


@dataclasses.dataclass(frozen=True)
class Polynomial:
    """A sum of products of symbols. Arithmetic gives a plain int when the symbols cancel."""

    parts: frozenset[tuple[Monomial, int]]

    def __add__(self, other: Size) -> Size:
        return _total([*self.parts, *parts(other)])

    def __mul__(self, other: Size) -> Size:
        if other == 1:
            return self
        return _total((a + b, m * n) for a, m in self.parts for b, n in parts(other))

    def __sub__(self, other: Size) -> Size:
        return self + other * -1

    def __rsub__(self, other: int) -> Size:
        return self * -1 + other

    __radd__ = __add__
    __rmul__ = __mul__


Size = int | Polynomial


def _total(summands: Iterable[tuple[Monomial, int]]) -> Size:
    sums: Counter[Monomial] = Counter()
    for monomial, factor in summands:
        sums[tuple(sorted(monomial, key=lambda symbol: symbol.serial))] += factor
    kept = frozenset(part for part in sums.items() if part[1])
    return Polynomial(kept) if any(monomial for monomial, _ in kept) else sums[()]


def unknown(symbol: Symbol) -> Polynomial:
    return Polynomial(frozenset([((symbol,), 1)]))


def parts(size: Size) -> list[tuple[Monomial, int]]:
    """The products in `size`, each with its factor, in a stable order."""
    if isinstance(size, int):
        return [((), size)] if size else []
    if len(size.parts) == 1:
        return list(size.parts)
    return sorted(size.parts, key=lambda part: [symbol.serial for symbol in part[0]])


def origins(size: Size) -> list[Term]:
    """The values that must exist for the graph to work out `size`."""
    found = []
    for monomial, _ in parts(size):
        for symbol in monomial:
            found += [symbol.origin] if symbol.origin else []
            found += [origin for operand in symbol.broadcast for origin in origins(operand)]
    return found


def is_small(size: Size) -> bool:
    """Larger ones give way to a new symbol, so that a deep graph takes linear time."""
    if isinstance(size, int):
        return abs(size) <= 2**63
    return len(origins(size)) <= 16 and all(abs(factor) < 2**63 for _, factor in size.parts)


def is_natural(size: Size) -> bool:
    """Whether `size` can never be negative."""
    return all(n > 0 and all(s.is_length for s in monomial) for monomial, n in parts(size))


def is_below(size: Size, limit: int) -> bool:
    """Whether `size` is a fixed number under `limit`."""
    return isinstance(size, int) and size < limit


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def divide(size: Size, divisor: Size) -> Size | None:
    """The quotient, if the divisor is one product and leaves no remainder."""
    if divisor == 1:
        return size
    if len(parts(divisor)) != 1:
        return None
    ((symbols, factor),) = parts(divisor)
    quotient = []
    for monomial, n in parts(size):
        if n % factor or Counter(symbols) - Counter(monomial):
            return None
        quotient.append((tuple((Counter(monomial) - Counter(symbols)).elements()), n // factor))
    return _total(quotient)


def broadcast_operands(size: Size) -> tuple[Size, ...]:
    match parts(size):
        case [((symbol,), 1)] if symbol.broadcast:
            return symbol.broadcast
    return (size,)


def stretches_to(size: Size, other: Size) -> bool:
    """Whether broadcasting `size` with `other` provably gives `other`."""
    return size == 1 or set(broadcast_operands(size)) <= set(broadcast_operands(other))


def broadcast(sizes: Iterable[Size]) -> Size:
    """The size that `sizes` broadcast to. Any symbol among them may turn out to be 1."""
    distinct = [size for size in dict.fromkeys(sizes) if size != 1]
    if len(distinct) < 2:
        return distinct[0] if distinct else 1
    for size in distinct:
        if isinstance(size, int):
            return size
    operands = tuple(dict.fromkeys(part for size in distinct for part in broadcast_operands(size)))
    # The same operands must give the same symbol; the oldest symbol in them keeps the record.
    symbols = [symbol for size in operands for monomial, _ in parts(size) for symbol in monomial]
    known = min(symbols, key=lambda symbol: symbol.serial).broadcasts
    return unknown(known.setdefault(frozenset(operands), Symbol(broadcast=operands)))


def broadcast_shapes(*shapes: Sequence[Size]) -> tuple[Size, ...]:
    rank = max(map(len, shapes))
    padded = [(*[1] * (rank - len(shape)), *shape) for shape in shapes]
    return tuple(map(broadcast, zip(*padded, strict=True)))
