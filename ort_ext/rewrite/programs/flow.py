"""What each node reads: a row at a time, or whole."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ort_ext.expansions.inlining import subgraphs
from ort_ext.rewrite.analysis.sizes import stretches_to
from ort_ext.rewrite.analysis.terms import ABSENT, Term, UnprovedError
from ort_ext.rewrite.editor import Editor, is_read
from ort_ext.rewrite.programs.rows import as_lookup, leading_axes, row_width, unviewed
from ort_ext.rewrite.programs.steps import RowStep, row_step
from ort_ext.rewrite.rules.reduction import Reduction


def _also_whole(term: Term) -> list[Term]:
    """The inputs that a step needs whole even if it reads the same value by rows too."""
    if reduction := Reduction.of(term):
        return [reduction.base, reduction.data if reduction.indices else ABSENT]
    takes_weights = term.op in ("BatchNormalization", "LayerNormalization", "MatMul")
    return list(term.inputs[1:]) if takes_weights else [term["B"]] if term.op == "Gemm" else []


class Flow:
    """The live nodes of the main graph, which `editor` has analyzed.

    Attributes:
        terms: In order of execution.
        steps: For those that a program can compute and hand on.
        recomputed: For those that are cheaper to compute for each reader than to store.
        needs: The values that each needs whole.
        readers: For the steps that nothing needs whole, those that read their rows.
        refusals: Why no program can take a row-wise node.
    """

    def __init__(self, editor: Editor) -> None:
        self._editor, graph = editor, editor.model.graph
        self.nodes = {value: node for node in graph for value in node.outputs}
        self.outputs = {editor.terms[value] for value in graph.outputs}
        self.refusals: dict[Term, str] = {}
        self.recomputed: dict[Term, RowStep] = {}
        terms = [term for value in self.nodes if (term := editor.terms[value]).value is value]
        self.steps = {term: step for term in terms if (step := self._row_step(term))}
        self.needs = {term: list(self._needed_whole(term)) for term in terms}
        self.terms = self._live(terms)
        self.steps = {term: self.steps[term] for term in self.terms if term in self.steps}
        self.readers = readers = self._readers_by_rows()
        self._stretch_rows(readers)
        self._choose_recomputed(readers)

    def _row_step(self, term: Term) -> RowStep | None:
        try:
            return row_step(term, self._editor.target) if is_read(term.value) else None
        except UnprovedError as error:
            self.refusals[term] = str(error)
            return None

    def _needed_whole(self, term: Term) -> Iterator[Term]:
        """The inputs of its node, and whatever its subgraphs read, but for those read by rows."""
        node, step = self.nodes[term.value], self.steps.get(term)
        inner = [x for graph in subgraphs(node) for x in graph.all_nodes()]
        for value in (value for each in (node, *inner) for value in each.inputs):
            if value in self.nodes:
                source = self._editor.terms[value]
                is_by_rows = step and source in (*step.operands, *step.absorbs)
                if not is_by_rows or source in _also_whole(term):
                    yield source

    def reads(self, term: Term) -> list[Term]:
        step = self.steps.get(term) or self.recomputed.get(term)
        return [*self.needs[term], *(step.operands if step else ())]

    def _live(self, terms: list[Term]) -> list[Term]:
        """Leaves out the nodes whose work others absorb."""
        live = set(self.outputs)
        for term in reversed(terms):
            live.update(self.reads(term) if term in live else ())
        return [term for term in terms if term in live]

    def _readers_by_rows(self) -> dict[Term, list[Term]]:
        whole, readers = set(self.outputs), defaultdict(list)
        for term in reversed(self.terms):
            if term in self.steps:
                for source in map(unviewed, self.steps[term].operands):
                    readers[source].append(term)
            if term in whole or unviewed(term) is term:
                whole.update(self.needs[term])
        free = (x for x, step in self.steps.items() if x not in whole and not step.group)
        return {term: readers[term] for term in free if readers[term]}

    def _stretch_rows(self, readers: dict[Term, list[Term]]) -> None:
        """A value that all its readers broadcast alike may as well have their number of rows."""
        for term in reversed(readers):
            rows, *others = {self.steps[reader].rows for reader in readers[term]}
            if not others and leading_axes(term) == 1 and stretches_to(self.steps[term].rows, rows):
                self.steps[term] = dataclasses.replace(self.steps[term], rows=rows)

    def _choose_recomputed(self, readers: dict[Term, list[Term]]) -> None:
        target, costs = self._editor.target, dict[Term, float]()
        for term in readers:
            step, width = self.steps[term], row_width(term) or 0
            sources = set(map(unviewed, step.operands))
            if any(source in self.steps and not self.steps[source].group for source in sources):
                continue
            reading = (costs.get(x, target.reading_costs * (row_width(x) or 0)) for x in sources)
            cost = step.cost * width + sum(reading)
            if cost <= (target.reading_costs + target.storing_costs) * width:
                costs[term], self.recomputed[term] = cost, self.steps.pop(term)

    def behind(self, operands: Iterable[Term]) -> list[Term]:
        """What a program reads to get `operands`, with the recomputed values on the way."""
        found = dict.fromkeys(map(unviewed, operands))
        pending = list(found)
        while pending:
            if step := self.recomputed.get(pending.pop()):
                fresh = [x for x in map(unviewed, step.operands) if x not in found]
                found.update(dict.fromkeys(fresh))
                pending += fresh
        return list(found)

    def whole_for(self, source: Term) -> Iterable[Term] | None:
        """What a program needs whole to make `source` for itself; None if it does not."""
        return self.needs[source] if source in self.recomputed else as_lookup(source)
