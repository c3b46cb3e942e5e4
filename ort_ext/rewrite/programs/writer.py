"""Writes the text of one row program, and lists the node's inputs and outputs."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import cast

import numpy as np
import numpy.typing as npt
from onnx_ir import DataType

from ort_ext.rewrite.analysis.sizes import Size, product
from ort_ext.rewrite.analysis.terms import ABSENT, Term
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.programs.columns import Blocks, Columns, storage_order
from ort_ext.rewrite.programs.rows import (
    as_lookup,
    id_columns,
    leading_axes,
    row_count,
    row_shape,
    row_width,
    unviewed,
)
from ort_ext.rewrite.rules.views import in_every_block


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


@dataclasses.dataclass(frozen=True)
class Stored:
    """A matrix that holds a value's rows. Its column i is element order[i] of a row."""

    rows: Term
    order: Columns


class ProgramWriter:
    """Writes one program.

    Args:
        compute: Writes the steps of a term of the program's own, and gives None for another.
        stored: Where earlier programs have left their results.
    """

    def __init__(
        self,
        editor: Editor,
        dtype: DataType,
        compute: Callable[[Term, ProgramWriter], Columns | None],
        stored: Mapping[Term, Stored],
    ) -> None:
        self.outputs: list[tuple[Term, Columns]] = []
        self.blocks = Blocks(self.step)
        self._editor, self._dtype, self._compute, self._stored = editor, dtype, compute, stored
        self._inputs: dict[str, tuple[Term, str, tuple[object, ...]]] = {}
        self._lines: list[str] = []
        self._names: dict[object, str] = {}
        self._columns: dict[Term, Columns] = {}
        self._counts: Counter[str] = Counter()
        self._group: Group | None = None
        self._lookups: list[tuple[Term, Term]] = []
        self._row_counts: set[Size] = set()

    def finish(self) -> tuple[list[Term], str]:
        """The node's inputs, floats first, and its program."""
        inputs = sorted(self._inputs.items(), key=lambda each: each[1][0].dtype != self._dtype)
        lines = [f"{name} = {_call(step, *sizes)}" for name, (_, step, sizes) in inputs]
        first, *others = (term for _, (term, step, _) in inputs if step != "count")
        count = next((term for _, (term, step, _) in inputs if step == "count"), ABSENT)
        return [first, count, *others], "\n".join(lines + self._lines)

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

    def output(self, term: Term, order: Columns, step: str, *arguments: str) -> Columns:
        self.outputs.append((term, order))
        self._lines.append(_call(step, *arguments))
        return order

    def write(self, term: Term) -> None:
        order = storage_order(columns := self.columns(term))
        self.output(term, order, "write", self.blocks.joined(columns.ravel()[order]))

    def made(self, name: str, shape: Sequence[int]) -> Columns:
        """The columns of a line that holds a row of this shape, in order."""
        return self.blocks.of(name, math.prod(shape)).reshape(shape)

    def mapped(self, formula: Callable[..., str], *operands: Columns) -> Columns:
        """Applies `formula`, which takes the writer and names, to each element of the operands."""
        shape = operands[0].shape
        if all(np.all(x == x.flat[0]) for x in operands):
            name = formula(self, *map(self.blocks.operand, operands))
            return np.broadcast_to(self.made(name, ()), shape)
        # A dense layer gives way, since the kernel reorders its matrix in place of its results.
        order = storage_order(*sorted(operands, key=lambda x: "dense" in self.blocks.first_line(x)))
        name = formula(self, *(self.blocks.operand(x.ravel()[order]) for x in operands))
        return self.blocks.arranged(name, order, shape)

    def columns(self, term: Term) -> Columns:
        """`term`, a row at a time."""
        if (source := unviewed(term)) not in self._columns:
            found = as_lookup(source)
            columns = self._looked_up(source, *found) if found else self._compute(source, self)
            self._columns[source] = self._read(source) if columns is None else columns
        return self._columns[source].reshape(row_shape(term))

    def take_for_a_number(self, term: Term) -> None:
        number = self.number(term.computed_fill or 0).reshape(())
        self._columns.setdefault(unviewed(term), np.broadcast_to(number, row_shape(term)))

    def _where_stored(self, term: Term) -> Stored:
        stored = self._stored.get(term) or Stored(term, np.arange(row_width(term) or 0))
        return Stored(self._editor.cast(stored.rows, self._dtype), stored.order)

    def _read(self, term: Term) -> Columns:
        stored = self._where_stored(term)
        self._row_counts.add(row_count(term))
        name = self.input(stored.rows, "rows", stored.order.size)
        return self.blocks.arranged(name, stored.order, row_shape(term))

    def _looked_up(self, term: Term, table: Term, ids: Term) -> Columns:
        if leading_axes(table) == 1 and (found := id_columns(ids, leading_axes(term))):
            (name, order), (matrix, width, places) = self.table(table), found
            given = self.input(matrix, "id_rows", width)
            lines = (self.step("lookup", name, self.step("column", given, at)) for at in places)
            return np.stack([self.blocks.arranged(x, order, row_shape(table)) for x in lines])
        # The ids are the same for each sample of a batch, whose rows lie one after another.
        return self.lookup(
            table, in_every_block(self._editor, ids, table.dims[: leading_axes(table)])
        )

    def lookup(self, table: Term, ids: Term) -> Columns:
        self._lookups.append((table, ids))
        self._row_counts.add(ids.dims[0])
        name, order = self.table(table)
        name = self.step("lookup", name, self.input(ids, "ids"))
        return self.blocks.arranged(name, order, row_shape(table))

    def table(self, term: Term) -> tuple[str, Columns]:
        """Its name, and the element of a row that each of its columns holds."""
        stored = self._where_stored(unviewed(term))
        return self.input(stored.rows, "table", stored.order.size), stored.order

    def vector(self, term: Term) -> str:
        return self.input(self._editor.cast(term, self._dtype), "vector", product(term.dims))

    def number(self, value: float) -> Columns:
        return self.made(self.step("number", float(value)), [1])

    def is_zero(self, columns: Columns) -> npt.NDArray[np.bool_]:
        name = self._names.get(_call("number", 0.0))
        return np.asarray(columns == (self.made(name, ()) if name else -1))

    def constant(self, term: Term) -> Columns:
        """`term`, which is the same for every row."""
        shape = cast(tuple[int, ...], term.dims)
        if not term.is_weight and math.prod(shape) == 1 and term.fill is not None:
            return self.number(term.fill).reshape(shape)
        return self.made(self.vector(term), shape)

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
            if step in ("rows", "ids", "id_rows"):
                yield name, term, step

    def read_in_sorted_order(self) -> None:
        """Takes the rows in the order of a SortSegments that other programs share, if that is safe.

        The program must write no rows, since those would come out in that order.
        """
        editor, group = self._editor, self._group
        assert group is not None
        inputs = list(self._row_inputs())
        # An input that may have one row for all cannot be reordered.
        if self._row_counts - {group.ids.dims[0]} or any(x == "id_rows" for _, _, x in inputs):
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
