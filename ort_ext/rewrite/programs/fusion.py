"""Replaces each set of row-wise nodes that gains by it with one RowProgram."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnx_ir import DataType

from ort_ext.expansions.inlining import subgraphs
from ort_ext.rewrite.analysis.terms import Term, UnprovedError
from ort_ext.rewrite.editor import Editor, is_read
from ort_ext.rewrite.programs.partition import Partition
from ort_ext.rewrite.programs.steps import RowStep, row_step
from ort_ext.rewrite.programs.writer import ProgramWriter, as_lookup, row_width, unviewed
from ort_ext.rewrite.report import Finding, label

TITLE = "Row-wise nodes as one program"


class Fusion:
    """Fuses the nodes of the main graph, which `editor` has analyzed."""

    def __init__(self, editor: Editor) -> None:
        self.applied: list[Finding] = []
        self.left: list[Finding] = []
        self._editor, graph = editor, editor.model.graph
        self._nodes = {value: node for node in graph for value in node.outputs}
        terms = [term for value in self._nodes if (term := editor.terms[value]).value is value]
        self._steps = {term: step for term in terms if (step := self._row_step(term))}
        needs = {term: list(self._needed_whole(term)) for term in terms}
        terms, self._stored = self._live(terms, needs), {*map(editor.terms.__getitem__, graph.outputs)}
        self._steps = {term: self._steps[term] for term in terms if term in self._steps}
        programs = [p for p in Partition(terms, self._steps, needs).programs() if self._has_steps_to_merge(p)]
        self._find_stored(terms, needs, programs)
        # All are written before any node goes, while the terms still describe the graph.
        written = [self._write(members) for members in programs if self._pays(members)]
        for old, new in (pair for pairs in written for pair in pairs):
            editor.cursor = self._nodes[old.value]
            editor.replace(old.value, new)
        if written:
            graph.sort()

    def _row_step(self, term: Term) -> RowStep | None:
        try:
            return row_step(term, self._editor.target) if is_read(term.value) else None
        except UnprovedError as error:
            self.left.append(Finding(label(self._nodes[term.value]), f"{TITLE}: {error}"))
            return None

    def _needed_whole(self, term: Term) -> Iterator[Term]:
        """The inputs of its node, and whatever its subgraphs read, but for those read by rows."""
        node, step = self._nodes[term.value], self._steps.get(term)
        inner = [x for graph in subgraphs(node) for x in graph.all_nodes()]
        for value in (value for each in (node, *inner) for value in each.inputs):
            if value in self._nodes:
                source = self._editor.terms[value]
                is_by_rows = step and source in (*step.operands, *step.absorbs)
                # A dense layer may take one value both as its rows and as its matrix.
                if not is_by_rows or (term.op in ("Gemm", "MatMul") and source is term["B"]):
                    yield source

    def _reads(self, term: Term, needs: dict[Term, list[Term]]) -> list[Term]:
        return [*needs[term], *(self._steps[term].operands if term in self._steps else ())]

    def _live(self, terms: list[Term], needs: dict[Term, list[Term]]) -> list[Term]:
        """Leaves out the nodes whose work others absorb."""
        live = {self._editor.terms[value] for value in self._editor.model.graph.outputs}
        for term in reversed(terms):
            live.update(self._reads(term, needs) if term in live else ())
        return [term for term in terms if term in live]

    def _has_steps_to_merge(self, members: Sequence[Term]) -> bool:
        """A lone reduction is better left to SegmentReduce, unless it takes in a softmax."""
        step = self._steps[members[0]]
        return len(members) > 1 or not step.group or bool(step.absorbs)

    def _find_stored(
        self, terms: list[Term], needs: dict[Term, list[Term]], programs: list[list[Term]]
    ) -> None:
        """Finds the values that something outside their own program reads."""
        program_of = {term: id(members) for members in programs for term in members}
        for term in reversed(terms):
            if term in program_of:
                self._stored.update(needs[term])
                for source in map(unviewed, self._steps[term].operands):
                    if program_of.get(source) != program_of[term]:
                        self._stored.update(as_lookup(source) or [source])
            elif term in self._stored:
                self._stored.update(self._reads(term, needs))

    def _pays(self, members: Sequence[Term]) -> bool:
        """Whether enough columns stay in the cache that would each have been stored."""
        steps = [self._steps[term] for term in members]
        operands = {unviewed(x) for step in steps for x in step.operands}
        saved = {x for x in operands if as_lookup(x) or (x in members and x not in self._stored)}
        saved |= {x for step in steps for x in step.absorbs}
        # A Gemm writes its bias first, which is a pass of its own.
        saved |= {term for term in members if term.op == "Gemm" and term["C"]}
        return sum(row_width(x) or 0 for x in saved) >= self._editor.target.fewest_saved_columns

    def _write(self, members: Sequence[Term]) -> list[tuple[Term, Term]]:
        """Adds the node, and gives each term with the one that is to replace it."""
        editor, own = self._editor, set(members)
        editor.cursor = self._nodes[members[-1].value]
        writer = ProgramWriter(editor, lambda t, w: self._steps[t].write(w) if t in own else None)
        for term in members:
            if self._steps[term].group:
                self._steps[term].write(writer)
            elif (name := writer.value(term)) and term in self._stored:
                writer.output(term, "write", name)
        inputs, text = writer.finish()
        results = editor.ours_with_outputs("RowProgram", *inputs, outputs=len(writer.outputs), program=text)
        self.applied.append(Finding(label(editor.cursor), TITLE))
        return [(old, self._shaped_like(new, old)) for old, new in zip(writer.outputs, results, strict=True)]

    def _shaped_like(self, rows: Term, original: Term) -> Term:
        if original.rank != 2:
            rows = self._editor.op("Reshape", rows, self._editor.sizes([-1, *original.dims[1:]]))
        return self._editor.cast(rows, DataType.BOOL) if original.dtype == DataType.BOOL else rows
