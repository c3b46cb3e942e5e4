"""What each node reads: a row at a time, or whole."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from onnx_ir import DataType

from ort_ext.expansions.inlining import subgraphs
from ort_ext.rewrite.analysis.sizes import origins, stretches_to
from ort_ext.rewrite.analysis.terms import ABSENT, Term, UnprovedError
from ort_ext.rewrite.editor import Editor, is_read
from ort_ext.rewrite.programs import contractions, elementwise, moves, reductions  # noqa: F401  (they register)
from ort_ext.rewrite.programs.rows import as_lookup, float_type, leading_axes, row_width, unviewed
from ort_ext.rewrite.programs.step import TRANSLATIONS, RowStep
from ort_ext.rewrite.rules.reduction import Reduction
from ort_ext.rewrite.targets import Target

# Behind any one value. A longer chain is cut, so that the work stays linear.
_MOST_RECOMPUTED = 100


def _translated(term: Term, target: Target) -> RowStep | None:
    if term.op not in TRANSLATIONS or term.static or not term.shape or not float_type(term):
        return None
    if as_lookup(term) or any(x and x.shape is None for x in term.inputs):
        return None
    if row_width(term) is None:
        if term.op in ("Gather", "Transpose"):
            return None
        raise UnprovedError("its rows are very wide, or of a width that is known only at run time")
    # The result is given its shape from sizes that must be known before the program runs.
    if leading_axes(term) > 1 and any(term in origins(size) for size in term.dims):
        return None
    return TRANSLATIONS[term.op](term, target)


def _also_whole(term: Term, step: RowStep) -> list[Term]:
    """The inputs that a step needs whole even if it reads the same value by rows too."""
    if reduction := Reduction.of(term):
        return [reduction.base, reduction.data if reduction.indices else ABSENT]
    if term.op in ("Einsum", "Gemm", "MatMul"):
        return [x for x in term.inputs if len(step.operands) == 1 and term[0] is term[1]]
    return list(term.inputs[1:]) if term.op.endswith("Normalization") else []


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
        self.choose_recomputed(())

    def _row_step(self, term: Term) -> RowStep | None:
        try:
            return _translated(term, self._editor.target) if is_read(term.value) else None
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
                if not (step and is_by_rows) or source in _also_whole(term, step):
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
            if term in whole or not term.reshaped_from or term in readers:
                whole.update(self.needs[term])
        free = (x for x, step in self.steps.items() if x not in whole and not step.group)
        return {term: readers[term] for term in free if readers[term]}

    def _stretch_rows(self, readers: dict[Term, list[Term]]) -> None:
        """A value that all its readers broadcast alike may as well have their number of rows."""
        for term in reversed(readers):
            rows, *others = {self.steps[reader].rows for reader in readers[term]}
            if not others and leading_axes(term) == 1 and stretches_to(self.steps[term].rows, rows):
                self.steps[term] = dataclasses.replace(self.steps[term], rows=rows)

    def choose_recomputed(self, stored: Collection[Term]) -> None:
        """Takes the steps that only move columns, and cheap ones on what is `stored` anyway."""
        target = self._editor.target
        for term in [x for x in self.readers if x in self.steps and x.dtype != DataType.BOOL]:
            step, width = self.steps[term], row_width(term) or 0
            sources = [x for x in self.behind(step.operands) if x not in self.recomputed]
            inner = [x for x in self.behind(step.operands) if x in self.recomputed]
            is_at_hand = all(
                x in stored or x not in self.steps or self.steps[x].group for x in sources
            )
            cost = step.cost * width + sum(
                self.recomputed[x].cost * (row_width(x) or 0) for x in inner
            )
            cost += target.reading_costs * sum(row_width(x) or 0 for x in sources)
            is_cheap = cost <= (target.reading_costs + target.storing_costs) * width
            if len(inner) < _MOST_RECOMPUTED and (step.cost == 0 or (is_at_hand and is_cheap)):
                self.recomputed[term] = self.steps.pop(term)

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
