"""Lookups in quantized tables, and the lookups that programs should read."""

from __future__ import annotations

import itertools

from ort_ext.rewrite.analysis.sizes import broadcast_shapes, origins
from ort_ext.rewrite.analysis.terms import ABSENT, Term
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.patterns import ANY, STORED, among_inputs, op
from ort_ext.rewrite.programs.rows import as_lookup, leading_axes
from ort_ext.rewrite.rule import rule
from ort_ext.rewrite.rules.tables import POOLINGS, lookup_of, table_of

TITLE = "Quantized rows read in place"
_DECODED = op.DequantizeLinear(...) | op.Cast(...)


@rule(TITLE, op.EmbeddingBag(_DECODED, ...) | op.PaddedBag(_DECODED, ...))
def bag_of_codes(editor: Editor, term: Term) -> Term | None:
    table, indices, weights = table_of(term["table"]), term["indices"], term["weights"]
    if not (table.format and term.get("reduction") in POOLINGS and table.takes(weights, indices)):
        return None
    offsets = term["offsets"] if term.op == "EmbeddingBag" else ABSENT
    return table.bags(editor, indices, offsets, weights, **term.attributes)


def _read_in_place(editor: Editor, term: Term) -> Term | None:
    """The runtime runs the nodes between a pair of quantizations on their codes, so those stay."""
    readers = term.value.consumers()
    if term.op == "DequantizeLinear":
        readers = [later for node in readers for later in node.successors()]
    if any(x.op_type == "QuantizeLinear" for x in readers) or not (
        found := lookup_of(editor, term)
    ):
        return None
    return found[0].lookup(editor, found[1]) if found[0].format else None


@rule(TITLE, op.Gather(op.DequantizeLinear(...), ANY) | op.GatherBlockQuantized(...))
def slow_lookup_of_codes(editor: Editor, term: Term) -> Term | None:
    """The first form dequantizes the whole table in every run."""
    return _read_in_place(editor, term)


@rule(TITLE, op.Gather(op.Cast(...), ANY) | _DECODED)
def lookup_of_codes(editor: Editor, term: Term) -> Term | None:
    return (
        _read_in_place(editor, term)
        if term.op == "Gather" or editor.has_one_reader(term[0])
        else None
    )


_EMBEDDED = op.Gather(STORED, ANY)


@rule(
    "Features from tables",
    among_inputs("Concat", _EMBEDDED) | op.Reshape(_EMBEDDED, ANY) | op.Flatten(_EMBEDDED),
)
def joined_features(term: Term) -> Term | None:
    """A recommender lays the rows of its lookups side by side."""
    if term.op != "Concat":
        return term if as_lookup(term[0]) and term.rank == 2 < term[0].rank else None
    is_within_rows = term.axis(term.get("axis")) >= leading_axes(term)
    return (
        term
        if is_within_rows and any(as_lookup(x.reshaped_from or x) for x in term.inputs)
        else None
    )


@rule("Lookups written side by side", op.PairwiseDot(...))
def join_lookups(editor: Editor, term: Term) -> Term | None:
    """One program then does them all, and fetches each tile's rows ahead."""
    features: list[Term] = []
    for are_lookups, run in itertools.groupby(
        term.inputs, lambda x: x.rank == 2 and bool(as_lookup(x))
    ):
        own = list(run)
        if are_lookups and len(own) > 2 and len({x.dims for x in own}) == 1:
            samples, width = own[0].dims
            own = [editor.reshape(editor.op("Concat", *own, axis=1), [samples, len(own), width])]
        features += own
    return (
        editor.ours(term.op, *features, **term.attributes)
        if len(features) < len(term.inputs)
        else None
    )


@rule("Broadcast of a lookup", op.Expand(...) | op.Concat(...) | ANY + ANY | ANY - ANY | ANY * ANY)
def broadcast_indices(editor: Editor, term: Term) -> Term | None:
    """A program cannot spread a sample's row over its history, but it can look it up again."""
    if term.shape is None or (count := leading_axes(term)) < 2 or term.rank != count + 1:
        return None
    operands = term.inputs[:1] if term.op == "Expand" else term.inputs
    if any(len(x.shape or ()) != term.rank for x in operands):
        return None
    if term.op == "Concat" and term.axis(term.get("axis")) != count:
        return None
    leading = broadcast_shapes(*(x.dims[:count] for x in (term, *operands)))
    if any(term in origins(size) for size in term.dims):
        return None

    def spread(x: Term) -> Term:
        rows = x.reshaped_from or x
        if x.dims[:count] == leading or not as_lookup(rows) or rows[0].dims[1:] != x.dims[count:]:
            return x
        indices = editor.expand(editor.reshape(rows[1], x.dims[:count]), leading)
        return editor.op("Gather", rows[0], indices)

    changed = list(map(spread, operands))
    if all(new is old for new, old in zip(changed, operands, strict=True)):
        return None
    if term.op == "Expand":
        return editor.expand(changed[0], term.dims)
    return editor.op(term.op, *changed, **term.attributes)
