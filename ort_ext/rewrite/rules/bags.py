"""The loops that both PyTorch exporters write for EmbeddingBag.

Each has a vector of bounds, and reduces rows `bounds[i]` to `bounds[i + 1]` in iteration i.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx_ir import DataType

from ort_ext.rewrite.analysis.layout import TO_THE_END
from ort_ext.rewrite.analysis.sizes import Size, is_natural
from ort_ext.rewrite.analysis.terms import ABSENT, FLOATS, Term, UnprovedError
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.patterns import (
    ANY,
    Custom,
    Match,
    Pattern,
    Variable,
    choice,
    exactly,
    integers,
    match_all,
    number,
    of_rank,
    op,
    reduction,
)
from ort_ext.rewrite.rule import rule
from ort_ext.rewrite.rules.absorb import weighted_rows
from ort_ext.rewrite.rules.tables import Table, lookup_of
from ort_ext.rewrite.rules.views import gathered_rows, unstretched

TITLE = "Loop over bags"
_KINDS = {"ReduceSum": "sum", "ReduceMean": "mean", "ReduceMax": "max"}


def _vector(name: str) -> Pattern:
    return Variable(name, of_rank(1))


@dataclasses.dataclass(frozen=True)
class Bags:
    table: Table
    indices: Term
    weights: Term
    bounds: Term

    @property
    def offsets(self) -> Term | None:
        """The starts alone, if the bounds are those followed by the number of indices."""
        is_appended = self.bounds.op == "Concat" and len(self.bounds.inputs) == 2
        return (
            self.bounds[0] if is_appended and self.bounds[1].elements == self.indices.dims else None
        )

    @property
    def ends_with_indices(self) -> bool:
        array = self.bounds.array
        return (
            bool(self.offsets)
            if array is None or not array.size
            else (int(array[-1]),) == self.indices.dims
        )

    def emit(self, editor: Editor, kind: str, **attributes: Any) -> Term:
        attributes |= {} if self.offsets else {"include_last_offset": 1}
        inputs = self.indices, self.offsets or self.bounds, self.weights
        return self.table.bags(editor, *inputs, reduction=kind, **attributes)


def _cut(editor: Editor, vector: Term, start: int, end: int = TO_THE_END) -> Term:
    return editor.op("Slice", vector, editor.constant([start]), editor.constant([end]))


def _as_column(editor: Editor, vector: Term, like: Term) -> Term:
    return editor.reshape(vector, [*vector.dims, *[1] * (like.rank - 1)])


def _made_outside(loop: Term, match: Match) -> bool:
    named = ("bounds", "ends", "rows", "table", "indices", "weights")
    return all(match[name].depth <= loop.depth for name in named)


def _any_reduction(operand: Pattern, keepdims: int) -> Pattern:
    total, mean, peak = (reduction(name, operand, axis=0, keepdims=keepdims) for name in _KINDS)
    return total | mean | peak


def _is_shifted_by_one(editor: Editor, later: Term, vector: Term) -> bool:
    if later.array is not None and vector.array is not None:
        return np.array_equal(later.array, vector.array[1:])
    cut = exactly(vector), integers(1), integers(TO_THE_END), integers(0)
    return (op.Slice(*cut) | op.Slice(*cut, integers(1))).match(editor, later) is not None


def match_legacy_loop(editor: Editor, loop: Term) -> tuple[Bags, str] | None:
    """The bags and their reduction, if `loop` is the legacy exporter's."""
    body = loop.get("body")
    if len(body.inputs) != 2 or len(body.outputs) != 2 or loop.dtype not in FLOATS:
        return None
    counter, goes_on, result = (editor.terms[value] for value in (body.inputs[0], *body.outputs))
    i = ANY.where(lambda term, _: term is counter)
    start, end = (op.Unsqueeze(op.Gather(_vector(v), i), integers(0)) for v in ("bounds", "ends"))
    picked = op.Gather(
        Variable("table"), op.Slice(_vector("indices"), start, end, integers(0)), axis=0
    )
    column = op.Unsqueeze(op.Slice(_vector("weights"), start, end, integers(0)), integers(1))
    weighted = (picked * column).where(lambda _, match: match["table"].rank == 2)
    match = _any_reduction(picked | weighted, keepdims=0).match(editor, result)
    if match is None or not _made_outside(loop, match):
        return None
    runs_to_the_end = (
        loop["cond"].fill == 1 == goes_on.fill and loop["M"].elements == match["ends"].dims
    )
    if runs_to_the_end and _is_shifted_by_one(editor, match["ends"], match["bounds"]):
        bags = Bags(Table(match["table"]), match["indices"], match["weights"], match["bounds"])
        return bags, _KINDS[result.op]
    return None


@rule(TITLE, op.Loop(...))
def legacy_loop(editor: Editor, term: Term) -> Term | None:
    """Like bad offsets, weights of another length than the indices become an error, as in torch."""
    if (found := match_legacy_loop(editor, term)) is None:
        return None
    bags, kind = found
    result = bags.emit(editor, kind)
    if kind != "max":
        return result
    is_empty = editor.op("Equal", _cut(editor, bags.bounds, 0, -1), _cut(editor, bags.bounds, 1))
    lowest = editor.constant(-math.inf, term.dtype)
    return editor.op("Where", _as_column(editor, is_empty, result), lowest, result)


@dataclasses.dataclass(frozen=True)
class _While:
    """`for index in range(start, stop): state = update`, which begins with `initial`."""

    index: Size
    start: Term
    stop: Term
    initial: Term
    state: Term
    update: Term


def _as_while(editor: Editor, loop: Term) -> _While | None:
    """The default exporter's loop, whose output `loop` is the state's last value."""
    if loop.op != "Loop" or loop["M"] or len(loop.inputs) != 4:
        return None
    body, kept = loop.get("body"), loop.value.index()
    if kept not in (0, 1):
        return None
    carried = [editor.terms[value] for value in body.inputs[2:]]
    goes_on, *updates = (editor.terms[value] for value in body.outputs)
    start, counter, stop = loop[3 - kept], carried[1 - kept], goes_on[1]
    if goes_on.op != "Less" or None in (start.elements, counter.elements, stop.elements):
        return None
    (index,) = counter.sizes
    if not goes_on[0].elements == updates[1 - kept].elements == (index + 1,):
        return None
    # With static sizes the exporter has already worked out the first test.
    always_starts = loop["cond"].fill == 1 and is_natural(stop.sizes[0] - start.sizes[0] - 1)
    if always_starts or (exactly(start) < exactly(stop)).match(editor, loop["cond"]):
        return _While(index, start, stop, loop[2 + kept], carried[kept], updates[kept])
    return None


def _unpadded_positions(i: Size) -> Pattern:
    """The inner loop that lists the positions in bag i whose index is not the padding."""

    def extend(term: Term, match: Match) -> Iterator[Match]:
        loop = _as_while(match.editor, term)
        if loop is None or loop.initial.shape != (0,):
            return
        j = integers(loop.index)
        index = op.Gather(Variable("indices"), j.where(lambda t, _: t.rank == 0))
        table_length = ANY.where(lambda t, m: t.sizes == m["table"].dims[:1])
        wrapped = choice(index < 0, index + table_length, index)
        append = op.Concat(exactly(loop.state), j)
        update = choice(
            op.Not(op.Equal(wrapped, number(Variable("padding")))), append, exactly(loop.state)
        )
        first, last = (op.Gather(_vector("bounds"), integers(i + k)) for k in (0, 1))
        yield from match_all([first, last, update], [loop.start, loop.stop, loop.update], match)

    return Custom(extend)


def _bag_formulas(i: Size, count: Size) -> Iterator[tuple[str, Pattern]]:
    """Each reduction with what iteration i appends for it, without and with a padding index."""
    bounds, rows = _vector("bounds"), Variable("rows")
    start, end = (op.Slice(bounds, integers(i + k), integers(i + k + 1)) for k in (0, 1))
    total = ANY.where(
        lambda term, match: term.sizes in (match[x].dims[:1] for x in ("rows", "indices"))
    )
    is_last = op.Equal(integers(i), integers(count - 1))
    bag = op.Slice(rows, start, end)
    added = reduction("ReduceSum", bag, axis=0, keepdims=1)
    remaining = total - start
    last_mean = choice(remaining > 0, added / op.Cast(remaining), added)
    last_bag = op.Slice(rows, start, total)
    formulas = {
        "sum": added,
        "mean": choice(is_last, last_mean, reduction("ReduceMean", bag, axis=0, keepdims=1)),
        "max": reduction("ReduceMax", choice(is_last, last_bag, bag), axis=0, keepdims=1),
    }
    positions = Variable("positions", _unpadded_positions(i))
    for op_type, kind in _KINDS.items():
        yield kind, choice(op.Equal(start, end), 0, formulas[kind])
        unpadded = reduction(op_type, op.Gather(rows, positions, axis=0), axis=0, keepdims=1)
        yield kind, choice(op.Equal(op.Size(positions), 0), 0, unpadded)


def _split(editor: Editor, messages: Term) -> tuple[Table, Term, Term] | None:
    gathered, factors = weighted_rows(editor, messages) or (messages, ABSENT)
    plain = gathered_rows(editor, gathered)
    found = (Table(plain[0]), plain[1]) if plain else lookup_of(editor, gathered)
    if found is None or found[1].rank != 1 or not found[0].takes(factors, found[1]):
        return None
    # As in torch, weights and indices of different lengths are an error.
    return found[0], unstretched(found[1]), unstretched(factors)


def _with_last_bag_to_the_end(editor: Editor, bags: Bags, kind: str) -> Term:
    """The exporter's mean and max run on past the last offset, to the end of the indices."""
    starts, last = _cut(editor, bags.bounds, 0, -1), _cut(editor, bags.bounds, -1)
    total = editor.cast(editor.sizes(bags.indices.dims), bags.bounds.dtype)
    if kind == "max":
        is_empty = editor.op("Equal", _cut(editor, bags.bounds, -2, -1), last)
        limits = editor.op("Concat", starts, editor.op("Where", is_empty, last, total), axis=0)
        return dataclasses.replace(bags, bounds=limits).emit(editor, kind)
    sums = bags.emit(editor, "sum")
    later = editor.op("Concat", _cut(editor, starts, 1), total, axis=0)
    lengths = editor.op("Max", editor.op("Sub", later, starts), editor.constant(1, total.dtype))
    return editor.op("Div", sums, _as_column(editor, editor.cast(lengths, sums.dtype), sums))


def _rows_of(editor: Editor, bag: Term) -> Term:
    """What a bag is cut or gathered from, if it is one."""
    while bag.op in (*_KINDS, "If"):
        bag = editor.branch(bag, "else_branch") if bag.op == "If" else bag[0]
    return bag[0]


_JOINED = op.ConcatFromSequence(op.Loop(...), axis=0, new_axis=0)


@rule(TITLE, _JOINED | op.Cast(_JOINED))
def default_loop(editor: Editor, term: Term) -> Term | None:
    """A table of another type than float32 is cast to it before the loop, and back after."""
    joined = term[0] if term.op == "Cast" else term
    loop = _as_while(editor, joined[0])
    if loop is None or loop.start.fill != 0:
        return None
    appends = op.SequenceInsert(exactly(loop.state), choice(ANY, 0, ANY))
    if loop.initial.op != "SequenceEmpty" or not appends.match(editor, loop.update):
        return None
    bag, (count,) = loop.update[1], loop.stop.sizes
    source = _rows_of(editor, bag)
    if source.depth > term.depth or source.dtype not in FLOATS:
        return None
    is_cast = term.op == "Cast" == source.op and source[0].dtype == term.dtype in FLOATS
    if term.op == "Cast" and not (is_cast and source.dtype == DataType.FLOAT):
        return None
    if (
        term is joined
        and source.op == "Cast"
        and any(x.op_type == "Cast" for x in term.value.consumers())
    ):
        return None
    parts = _split(editor, source[0] if is_cast else source)
    if parts is None or editor.branch(bag, "then_branch").shape != (1, *source.dims[1:]):
        return None
    known = Match(editor, {"rows": source, "table": parts[0].stored, "indices": parts[1]})
    for kind, formula in _bag_formulas(loop.index, count):
        match = next(formula.extend(bag, known), None)
        if match is None or not _made_outside(term, match) or match["bounds"].dims != (count + 1,):
            continue
        bags = Bags(*parts, match["bounds"])
        if match["padding"]:
            index = int(match["padding"].fill or 0)
            if index < 0 or not is_natural(bags.table.stored.dims[0] - index - 1):
                raise UnprovedError("the padding index may lie outside the table")
            return bags.emit(editor, kind, padding_idx=index)
        if kind == "sum" or bags.ends_with_indices:
            return bags.emit(editor, kind)
        return _with_last_bag_to_the_end(editor, bags, kind)
    return None
