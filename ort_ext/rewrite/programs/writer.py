"""Writes the text of one row program, and lists the node's inputs and outputs."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator

from onnx_ir import DataType

from ort_ext import lowering
from ort_ext.rewrite.analysis.sizes import Size, product
from ort_ext.rewrite.analysis.terms import ABSENT, Term
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.programs.rows import as_lookup, leading_axes, row_count, row_width, unviewed


@dataclasses.dataclass(frozen=True)
class Group:
    """What a reduction groups its rows by."""

    ids: Term
    count: Term | Size
    negative_ids: str

    @property
    def key(self) -> object:
        """Equal for groups that are the same, however each came by its count."""
        return self.ids, self.size, self.negative_ids

    @property
    def size(self) -> Term | Size:
        return (
            self.count.elements[0]
            if isinstance(self.count, Term) and self.count.elements
            else self.count
        )

    def count_term(self, editor: Editor) -> Term:
        return self.count if isinstance(self.count, Term) else editor.sizes([self.count])


class ProgramWriter:
    """`compute` writes the steps of a term of the program's own, and gives None for another."""

    def __init__(
        self, editor: Editor, compute: Callable[[Term, ProgramWriter], str | None]
    ) -> None:
        self.outputs: list[Term] = []
        self._editor, self._compute = editor, compute
        self._inputs: dict[str, tuple[Term, str, tuple[object, ...]]] = {}
        self._lines: list[str] = []
        self._names: dict[object, str] = {}
        self._counts: Counter[str] = Counter()
        self._group: Group | None = None
        self._lookups: list[tuple[Term, Term]] = []

    def finish(self) -> tuple[list[Term], str]:
        """The node's inputs, floats first, and its program."""
        inputs = sorted(self._inputs.items(), key=lambda each: each[1][0].dtype != DataType.FLOAT)
        lines = [f"{name} = {_call(step, *sizes)}" for name, (_, step, sizes) in inputs]
        return [term for _, (term, _, _) in inputs], "\n".join(lines + self._lines)

    def _name(self, step: str) -> str:
        self._counts[stem := step.lower().rpartition("_")[2]] += 1
        return f"{stem}{self._counts[stem]}"

    def step(self, step: str, *arguments: object) -> str:
        if step == "repeat" and arguments[1] == 1:
            return str(arguments[0])
        if (call := _call(step, *arguments)) not in self._names:
            self._names[call] = self._name(step)
            self._lines.append(f"{self._names[call]} = {call}")
        return self._names[call]

    def input(self, term: Term, step: str, *sizes: object) -> str:
        if (key := (term, step, sizes)) not in self._names:
            self._names[key] = self._name(step)
            self._inputs[self._names[key]] = key
        return self._names[key]

    def output(self, term: Term, step: str, *arguments: str) -> str:
        self.outputs.append(term)
        self._lines.append(_call(step, *arguments))
        return ""

    def _as_floats(self, term: Term) -> Term:
        """A program holds a mask as 1 and 0."""
        return self._editor.cast(term, DataType.FLOAT)

    def value(self, term: Term) -> str:
        """`term`, a row at a time."""
        if (term := unviewed(term)) not in self._names:
            found = as_lookup(term)
            name = self._batched_lookup(*found) if found else self._compute(term, self)
            self._names[term] = name or self.input(self._as_floats(term), "rows", row_width(term))
        return self._names[term]

    def _batched_lookup(self, table: Term, ids: Term) -> str:
        """The ids are the same for each sample of a batch, whose rows lie one after another."""
        *batch, size = table.dims[: leading_axes(table)]
        if (samples := product(batch)) != 1:
            sizes = (self._editor.sizes([each]) for each in (samples, size))
            ids = lowering.in_every_block(self._editor, ids, *sizes)
        return self.lookup(table, ids)

    def lookup(self, table: Term, ids: Term) -> str:
        self._lookups.append((table, ids))
        return self.step("lookup", self.table(table), self.input(ids, "ids"))

    def table(self, term: Term) -> str:
        return self.input(unviewed(term), "table", row_width(term))

    def vector(self, term: Term) -> str:
        return self.input(self._as_floats(term), "vector", product(term.dims))

    def constant(self, term: Term) -> str:
        """`term`, which is the same for every row."""
        is_number = not term.is_weight and term.fill is not None and product(term.dims) == 1
        return self.step("number", float(term.fill or 0)) if is_number else self.vector(term)

    def group(self, group: Group) -> str:
        """All of a program's reductions have the same."""
        if self._group is None:
            self._group = group
            step = "group" if group.negative_ids == "wrap" else "unsigned_group"
            ids, count = (
                self.input(group.ids, "ids"),
                self.input(group.count_term(self._editor), "count"),
            )
            self._names["group"] = self.step(step, ids, count)
        return self._names["group"]

    def _row_inputs(self) -> Iterator[tuple[str, Term, str]]:
        for name, (term, step, _) in self._inputs.items():
            if step in ("rows", "ids"):
                yield name, term, step

    def read_in_sorted_order(self) -> None:
        """Takes the rows in the order of a SortSegments that other programs share, if that is safe.

        The program must write no rows, since those would come out in that order.
        """
        editor, group = self._editor, self._group
        assert group is not None
        inputs = list(self._row_inputs())
        # An input that may have one row for all cannot be reordered.
        if any(row_count(term) != group.ids.dims[0] for _, term, _ in inputs):
            return
        # The sort wraps a negative id by the number of segments, and a lookup by its table's rows.
        tables = (table for table, ids in self._lookups if ids is group.ids)
        if any(row_count(table) != group.size for table in tables):
            return
        others = [(name, term, step) for name, term, step in inputs if term is not group.ids]
        carried = others[0][1] if [step for _, _, step in others] == ["ids"] else ABSENT
        ids, order = editor.ours_with_outputs(
            "SortSegments",
            group.ids,
            group.count_term(editor),
            carried,
            negative_ids=group.negative_ids,
        )
        self._inputs[self.input(group.ids, "ids")] = ids, "ids", ()
        for name, term, step in others:
            if step == "ids":
                moved = order if carried else editor.op("GatherElements", term, order)
                self._inputs[name] = moved, "ids", ()
            else:
                table = self.input(term, "table", *self._inputs.pop(name)[2])
                self._lines.insert(0, f"{name} = lookup({table}, {self.input(order, 'ids')})")


def _call(step: str, *arguments: object) -> str:
    return f"{step}({', '.join(map(str, arguments))})"
