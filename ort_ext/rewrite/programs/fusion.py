"""Replaces each set of row-wise nodes that gains by it with one RowProgram."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ort_ext.rewrite.analysis.sizes import is_below
from ort_ext.rewrite.analysis.terms import Term, UnprovedError
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.programs.columns import Columns
from ort_ext.rewrite.programs.flow import Flow
from ort_ext.rewrite.programs.partition import Partition
from ort_ext.rewrite.programs.rows import as_lookup, float_type, row_width, unviewed
from ort_ext.rewrite.programs.writer import Group, ProgramWriter, Stored
from ort_ext.rewrite.report import Finding, label

TITLE = "Row-wise nodes as one program"


class Fusion:
    """Fuses the nodes of the main graph, which `editor` has analyzed."""

    def __init__(self, editor: Editor) -> None:
        self.applied: list[Finding] = []
        self.left: list[Finding] = []
        self._editor, self._flow = editor, Flow(editor)
        self._steps = self._flow.steps
        self._results: dict[Term, Stored] = {}
        for term, reason in self._flow.refusals.items():
            self._leave(term, reason)
        programs = list(Partition(self._flow).programs())
        self._find_stored(programs)
        self._flow.choose_recomputed(self._stored)
        programs = list(Partition(self._flow).programs())
        self._find_stored(programs)
        programs = [p for p in map(self._without_idle_reductions, programs) if self._pays(p)]
        self._find_stored(programs)
        self._sorters = Counter(g.key for p in programs if (g := self._sortable_group(p)))
        # All are written before any node goes, while the terms still describe the graph.
        written = [pair for members in programs for pair in self._write(members)]
        for old, new in written:
            editor.cursor = self._flow.nodes[old.value]
            editor.replace(old.value, new)
        if written:
            editor.model.graph.sort()

    def _leave(self, term: Term, reason: object) -> None:
        self.left.append(Finding(label(self._flow.nodes[term.value]), f"{TITLE}: {reason}"))

    def _operands(self, members: Sequence[Term]) -> list[Term]:
        return self._flow.behind(x for term in members for x in self._steps[term].operands)

    def _find_stored(self, programs: list[list[Term]]) -> None:
        """Finds the values that something outside their own program reads."""
        flow, self._stored = self._flow, set(self._flow.outputs)
        for members in programs:
            self._stored.update(whole for term in members for whole in flow.needs[term])
            for source in set(self._operands(members)) - set(members):
                wholes = flow.whole_for(source)
                self._stored.update([source] if wholes is None else wholes)
        fused = {term for members in programs for term in members}
        for term in reversed(flow.terms):
            if term in self._stored and term not in fused:
                # A node that stays as it is still reads those that a program would absorb.
                absorbed = self._steps[term].absorbs if term in self._steps else ()
                self._stored.update(flow.reads(term), absorbed)

    def _without_idle_reductions(self, members: list[Term]) -> list[Term]:
        """It may be quicker to take the rows in order, and to reduce what is stored afterwards."""
        reductions = [term for term in members if self._steps[term].group]
        if any(self._steps[term].absorbs for term in reductions):
            return members
        target, flow = self._editor.target, self._flow
        reduced = {unviewed(x) for term in reductions for x in self._steps[term].operands}
        outside = (x for x in self._operands(members) if flow.whole_for(x) is None)
        reordered = {x for x in (*outside, *members) if x in self._stored or x not in members}
        extra = sum(row_width(x) or 0 for x in reduced - self._stored)
        moved = sum(row_width(x) or 0 for x in reordered.difference(reductions))
        is_idle = (
            extra * (target.reading_costs + target.storing_costs) <= moved * target.reordering_costs
        )
        return [term for term in members if term not in reductions] if is_idle else members

    def _pays(self, members: Sequence[Term]) -> bool:
        """Whether enough columns stay in the cache that would each have been stored."""
        operands = self._operands(members)
        inside = {*members, *operands}
        saved = {x for x in operands if as_lookup(x) or (x in members and x not in self._stored)}
        # One that others recompute too would be stored only once for all.
        recomputed = (x for x in operands if x in self._flow.recomputed)
        saved |= {x for x in recomputed if inside.issuperset(self._flow.readers[x])}
        saved |= {x for term in members for x in self._steps[term].absorbs}
        # A Gemm writes its bias first, which is a pass of its own, and an Einsum makes copies.
        saved |= {x for x in members if x.op == "Einsum" or (x.op == "Gemm" and x["C"])}
        return sum(row_width(x) or 0 for x in saved) >= self._editor.target.fewest_saved_columns

    def _sortable_group(self, members: Sequence[Term]) -> Group | None:
        groups = [self._steps[term].group for term in members if term in self._stored]
        if not groups or not all(groups) or groups[0] is None:
            return None
        ids, fewest = groups[0].ids, self._editor.target.fewest_sorted_edges
        return None if ids.op == "SortSegments" or is_below(ids.dims[0], fewest) else groups[0]

    def _write(self, members: Sequence[Term]) -> list[tuple[Term, Term]]:
        """Adds the node. Gives each term that it stores, with the one that is to replace it."""
        editor, own = self._editor, {term: self._steps[term] for term in members}
        editor.cursor = self._flow.nodes[members[-1].value]

        def compute(term: Term, writer: ProgramWriter) -> Columns | None:
            step = own.get(term) or self._flow.recomputed.get(term)
            return step.write(writer) if step else None

        dtype = float_type(members[0]) or members[0].dtype
        writer = ProgramWriter(editor, dtype, compute, self._results)
        try:
            for term in members:
                own[term].write(writer) if own[term].group else writer.columns(term)
                if term in self._stored and not own[term].group:
                    writer.write(term)
            if (group := self._sortable_group(members)) and self._sorters[group.key] > 1:
                writer.read_in_sorted_order()
            inputs, text = writer.finish()
            count = len(writer.outputs)
            results = editor.ours_with_outputs("RowProgram", *inputs, outputs=count, program=text)
        except UnprovedError:
            self._leave(members[-1], "it would pass the limits of a program")
            return []
        self.applied.append(Finding(label(editor.cursor), TITLE))
        for (term, order), rows in zip(writer.outputs, results, strict=True):
            self._results[term] = Stored(rows, order)
        return [(term, self._as_before(term)) for term, _ in writer.outputs]

    def _as_before(self, term: Term) -> Term:
        """In the order, shape and type of `term`. Other programs do without these nodes."""
        editor, dims, stored = self._editor, term.dims, self._results[term]
        rows = stored.rows
        if np.any(np.diff(stored.order) != 1):
            rows = editor.op("Gather", rows, editor.constant(np.argsort(stored.order)), axis=1)
        if not all(isinstance(size, int) for size in dims[1:]):
            rows = editor.reshape(rows, dims)
        elif dims[1:] != (row_width(term),):
            rows = editor.op("Reshape", rows, editor.sizes([-1, *dims[1:]]))
        return editor.cast(rows, term.dtype)
