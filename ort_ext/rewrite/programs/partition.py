"""Decides which row-wise nodes share a program.

Each node gets a stage: a node that needs a row-wise value whole comes a stage after it. Nodes of one
stage that hand rows to one another can then run as one, and no two such sets wait for each other.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

from ort_ext.rewrite.analysis.terms import Term
from ort_ext.rewrite.programs.steps import RowStep
from ort_ext.rewrite.programs.writer import as_lookup, is_looked_through, unviewed

# Keeps a program well inside the library's limits.
_MOST_NODES = 200


class Partition:
    """`terms` are in order of execution. `needs` gives the values that each needs whole."""

    def __init__(
        self,
        terms: Sequence[Term],
        steps: Mapping[Term, RowStep],
        needs: Mapping[Term, Sequence[Term]],
    ) -> None:
        self._terms, self._steps, self._needs = terms, steps, needs
        self._stages: dict[Term, int] = {}
        self._place_early()
        self._place_late()

    def _sources(self, term: Term) -> Iterator[tuple[Term, bool]]:
        """What `term` reads, each with whether a program can hand it over row by row."""
        step = self._steps.get(term)
        for operand in step.operands if step else ():
            source = unviewed(operand)
            if found := as_lookup(source):
                yield from ((whole, False) for whole in found)
            else:
                other = self._steps.get(source)
                yield source, bool(step and other and not other.group and other.rows == step.rows)
        yield from ((whole, False) for whole in self._needs[term])

    def _gap(self, source: Term, is_by_rows: bool) -> int:
        return source in self._steps and not is_by_rows

    def _place_early(self) -> None:
        for term in self._terms:
            ready = (self._stages.get(x, 0) + self._gap(x, by) for x, by in self._sources(term))
            self._stages[term] = max(ready, default=0)

    def _place_late(self) -> None:
        """A value that only row-wise nodes read is made with the first of them, and not stored."""
        latest: dict[Term, int] = {}
        for term in reversed(self._terms):
            if term in self._steps and not self._steps[term].group and term in latest:
                self._stages[term] = latest[term]
            # A program looks through these, so they hold their sources back only for other readers.
            if term not in latest and term not in self._steps and is_looked_through(term):
                continue
            for source, is_by_rows in self._sources(term):
                limit = self._stages[term] - self._gap(source, is_by_rows)
                latest[source] = min(latest.get(source, limit), limit)

    def programs(self) -> Iterator[list[Term]]:
        """Each set of nodes, in order."""
        neighbours = defaultdict(list)
        for term in self._steps:
            for source, is_by_rows in self._sources(term):
                if is_by_rows and self._stages[source] == self._stages[term]:
                    neighbours[term].append(source)
                    neighbours[source].append(term)
        order = {term: position for position, term in enumerate(self._terms)}
        seen: set[Term] = set()
        for start in (term for term in self._steps if term not in seen):
            connected = [start]
            seen.add(start)
            for term in connected:
                connected += (fresh := [x for x in dict.fromkeys(neighbours[term]) if x not in seen])
                seen.update(fresh)
            yield from self._with_one_group(sorted(connected, key=order.__getitem__))

    def _with_one_group(self, connected: list[Term]) -> Iterator[list[Term]]:
        """A program reduces by one list of ids. Reductions by any other read its stored rows."""
        keys = {term: key for term in connected if (key := _group_key(self._steps[term]))}
        chosen = Counter(keys.values()).most_common(1)
        kept = [term for term in connected if term not in keys or keys[term] == chosen[0][0]]
        yield from (kept[at : at + _MOST_NODES] for at in range(0, len(kept), _MOST_NODES))


def _group_key(step: RowStep) -> Hashable:
    if step.group is None:
        return None
    ids, count, negative_ids = step.group
    return ids, count.elements or count, negative_ids
