"""Writes the text of one row program, and lists the node's inputs and outputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from onnx_ir import DataType

from ort_ext.rewrite.analysis.sizes import product
from ort_ext.rewrite.analysis.terms import Term
from ort_ext.rewrite.editor import Editor


def row_width(term: Term) -> int | None:
    """The number of elements in a row, if that is fixed and not 0."""
    width = product(term.shape[1:]) if term.shape else None
    return width if isinstance(width, int) and width > 0 else None


def unviewed(term: Term) -> Term:
    """The value whose rows `term` only gives another shape."""
    while term.reshaped_from and term[0].shape and term.shape and term[0].dims[0] == term.dims[0]:
        term = term[0]
    return term


def as_lookup(term: Term) -> tuple[Term, Term] | None:
    """The table and the ids, if `term` is rows of a table. A program repeats that for free."""
    table, ids = term[0], term[1]
    if term.op not in ("Gather", "GatherElements") or term.static or term.dtype != DataType.FLOAT:
        return None
    if len(ids.shape or ()) != 1 or row_width(table) is None or table.axis(term.get("axis")) != 0:
        return None
    return table, ids


def is_looked_through(term: Term) -> bool:
    return unviewed(term) is not term or as_lookup(term) is not None


class ProgramWriter:
    """`compute` writes the steps of a term that belongs to the program, and gives None for another."""

    def __init__(self, editor: Editor, compute: Callable[[Term, ProgramWriter], str | None]) -> None:
        self.outputs: list[Term] = []
        self._editor, self._compute = editor, compute
        self._inputs: list[tuple[Term, str]] = []
        self._lines: list[str] = []
        self._names: dict[object, str] = {}
        self._counts: Counter[str] = Counter()

    def finish(self) -> tuple[list[Term], str]:
        """The node's inputs, floats first, and its program."""
        inputs = sorted(self._inputs, key=lambda each: each[0].dtype != DataType.FLOAT)
        return [term for term, _ in inputs], "\n".join([*(line for _, line in inputs), *self._lines])

    def _name(self, step: str) -> str:
        self._counts[stem := step.lower().rpartition("_")[2]] += 1
        return f"{stem}{self._counts[stem]}"

    def step(self, step: str, *arguments: object) -> str:
        if (call := f"{step}({', '.join(map(str, arguments))})") not in self._names:
            self._names[call] = self._name(step)
            self._lines.append(f"{self._names[call]} = {call}")
        return self._names[call]

    def input(self, term: Term, step: str, *sizes: object) -> str:
        if (term, step) not in self._names:
            name = self._names[term, step] = self._name(step)
            self._inputs.append((term, f"{name} = {step}({', '.join(map(str, sizes))})"))
        return self._names[term, step]

    def output(self, term: Term, step: str, *arguments: str) -> str:
        self.outputs.append(term)
        self._lines.append(f"{step}({', '.join(arguments)})")
        return ""

    def _as_floats(self, term: Term) -> Term:
        """A program holds a mask as 1 and 0."""
        return self._editor.cast(term, DataType.FLOAT)

    def value(self, term: Term) -> str:
        """`term`, a row at a time."""
        if (term := unviewed(term)) not in self._names:
            found = as_lookup(term)
            name = self.lookup(*found) if found else self._compute(term, self)
            self._names[term] = name or self.input(self._as_floats(term), "rows", row_width(term))
        return self._names[term]

    def lookup(self, table: Term, ids: Term) -> str:
        rows = self.input(unviewed(table), "table", row_width(table))
        return self.step("lookup", rows, self.input(ids, "ids"))

    def vector(self, term: Term) -> str:
        return self.input(self._as_floats(term), "vector", product(term.dims))

    def constant(self, term: Term) -> str:
        """`term`, which is the same for every row."""
        is_number = not term.is_weight and term.fill is not None and product(term.dims) == 1
        return self.step("number", float(term.fill or 0)) if is_number else self.vector(term)

    def group(self, ids: Term, count: Term, negative_ids: str) -> str:
        """All of a program's reductions have the same, however each of them came by its count."""
        if "group" not in self._names:
            step = "group" if negative_ids == "wrap" else "unsigned_group"
            self._names["group"] = self.step(step, self.input(ids, "ids"), self.input(count, "count"))
        return self._names["group"]
