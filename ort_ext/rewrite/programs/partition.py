"""Decides which row-wise nodes share a program.

Each node gets a stage: a node that needs a row-wise value whole comes a stage after it. Nodes of
one stage and one number of rows can then run as one, and no two such sets wait for each other.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from ort_ext.rewrite.analysis.terms import Term
from ort_ext.rewrite.programs.flow import Flow
from ort_ext.rewrite.programs.rows import float_type, unviewed

# Keeps a program well inside the library's limits.
_MOST_NODES = 400


class Partition:
    def __init__(self, flow: Flow) -> None:
        self._flow, self._steps = flow, flow.steps
        self._sources = {term: list(self._find_sources(term)) for term in flow.terms}
        self._order = {term: position for position, term in enumerate(flow.terms)}
        self._stages: dict[Term, int] = {}
        self._place_early()
        self._place_late()

    def _find_sources(self, term: Term) -> Iterator[tuple[Term, bool]]:
        """What `term` reads, each with whether a program can hand it over row by row."""
        step = self._steps.get(term)
        for source in self._flow.behind(step.operands) if step else ():
            if (wholes := self._flow.whole_for(source)) is not None:
                yield from ((whole, False) for whole in wholes)
            else:
                other = self._steps.get(source)
                is_alike = (
                    other
                    and other.rows == (step and step.rows)
                    and float_type(source) == float_type(term)
                )
                yield source, bool(other and is_alike and not other.group)
        yield from (
            (x, False) for x in (self._flow.needs[term] if step else self._flow.reads(term))
        )

    def _gap(self, source: Term, is_by_rows: bool) -> int:
        return source in self._steps and not is_by_rows

    def _place_early(self) -> None:
        for term, sources in self._sources.items():
            ready = (self._stages.get(x, 0) + self._gap(x, by_rows) for x, by_rows in sources)
            self._stages[term] = max(ready, default=0)

    def _place_late(self) -> None:
        """A value that only row-wise nodes read is made with the first of them, and not stored."""
        latest: dict[Term, int] = {}
        for term in reversed(self._sources):
            if term in self._steps and not self._steps[term].group and term in latest:
                self._stages[term] = latest[term]
            # A program looks through these, so they hold their sources back only for others.
            is_seen_through = term.reshaped_from or self._flow.whole_for(term) is not None
            if is_seen_through and term not in latest and term not in self._flow.outputs:
                continue
            for source, is_by_rows in self._sources[term]:
                limit = self._stages[term] - self._gap(source, is_by_rows)
                latest[source] = min(latest.get(source, limit), limit)

    def _connected(self) -> Iterator[list[Term]]:
        """The sets of nodes that hand rows to one another."""
        neighbours = defaultdict(list)
        for term in self._steps:
            for source, is_by_rows in self._sources[term]:
                if is_by_rows and self._stages[source] == self._stages[term]:
                    neighbours[term].append(source)
                    neighbours[source].append(term)
        seen: set[Term] = set()
        for start in (term for term in self._steps if term not in seen):
            connected = [start]
            seen.add(start)
            for term in connected:
                fresh = [x for x in dict.fromkeys(neighbours[term]) if x not in seen]
                connected += fresh
                seen.update(fresh)
            yield connected

    def programs(self) -> Iterator[list[Term]]:
        """Each set of nodes, in an order in which they can run.

        Sets that begin with the same rows read those only once."""
        merged: defaultdict[object, list[Term]] = defaultdict(list)
        for connected in self._connected():
            first, groups = connected[0], self._groups(connected)
            step = self._steps[first]
            start = tuple(map(unviewed, step.operands)) or first
            merged[self._stages[first], step.rows, float_type(first), start, frozenset(groups)] += (
                connected
            )
        for members in sorted(merged.values(), key=lambda each: self._stages[each[0]]):
            # A program reduces by one list of ids. Reductions by any other read its stored rows.
            chosen = [key for key, _ in self._groups(members).most_common(1)]
            kept = [
                x for x in members if not (group := self._steps[x].group) or group.key in chosen
            ]
            kept.sort(key=self._order.__getitem__)
            yield from (kept[at : at + _MOST_NODES] for at in range(0, len(kept), _MOST_NODES))

    def _groups(self, members: list[Term]) -> Counter[object]:
        return Counter(group.key for term in members if (group := self._steps[term].group))
