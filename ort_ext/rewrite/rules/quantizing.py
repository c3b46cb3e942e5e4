"""Stores embedding tables in fewer bits. That changes results, so it is done only on request."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from ort_ext.rewrite.analysis.terms import ABSENT, Term, UnprovedError
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.patterns import op
from ort_ext.rewrite.rule import Rule
from ort_ext.rewrite.rules.reduction import Reduction
from ort_ext.rewrite.rules.tables import POOLINGS, Table

TITLE = "Table quantized"
# In a narrower row, the scale would take as much room as the codes save.
_NARROWEST, _FEWEST_ELEMENTS = 8, 4096
_ELEMENTS_AT_ONCE = 1 << 20
_READER = op.Gather(...) | op.EmbeddingBag(...) | op.PaddedBag(...) | op.SegmentReduce(...)

Array = npt.NDArray[Any]


def _encoded(rows: Array, bits: int) -> Array:
    """Each row spreads its codes evenly from its least element to its largest."""
    limit = np.finfo(np.float32 if bits == 8 else np.float16).max / 2
    if not np.all(np.abs(rows) <= limit):
        raise UnprovedError(f"it has a value that is not finite, or too large for {bits} bits")
    if bits == 16:
        return rows.astype(np.float16)
    highest, stored = 2**bits - 1, np.float32 if bits == 8 else np.float16
    offsets = rows.min(1, keepdims=True).astype(stored)
    factors = ((rows.max(1, keepdims=True) - offsets) / highest).astype(stored)
    steps = (rows - offsets) / np.where(factors == 0, 1, factors)
    codes = steps.round().clip(0, highest).astype(np.uint8)
    codes = codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
    return np.hstack([codes, factors.view(np.uint8), offsets.view(np.uint8)])


def _reads_rows(reader: Term, table: Term) -> bool:
    if reader[0] is not table or table in reader.inputs[1:]:
        return False
    if reader.op == "Gather":
        return reader.get("axis") in (0, -2)
    if reader.op == "SegmentReduce":
        return bool(reader["indices"])
    if reader.op not in ("EmbeddingBag", "PaddedBag") or reader.get("reduction") not in POOLINGS:
        return False
    return Table(table, "plain").takes(reader["weights"], reader["indices"])


def quantizing_rule(terms: list[Term], bits: int) -> Rule:
    """`terms` are all that the model computes."""
    readers = (term for term in terms if term.op not in ("Shape", "Size"))
    needed_whole = {
        x.value for term in readers for x in term.inputs if x.is_weight and not _reads_rows(term, x)
    }
    tables: dict[Term, Table] = {}

    def quantized(editor: Editor, table: Term) -> Table | None:
        array = table.array if table.is_weight and table.dtype == ir.DataType.FLOAT else None
        if (
            array is None
            or array.ndim != 2
            or array.shape[1] < _NARROWEST
            or array.size < _FEWEST_ELEMENTS
        ):
            return None
        if table.value in needed_whole or table.value.is_graph_output():
            raise UnprovedError("it is also used as something other than a table")
        own = 8 if bits == 4 and array.shape[1] % 2 else bits
        pieces = np.array_split(array, min(array.size // _ELEMENTS_AT_ONCE + 1, len(array)))
        codes = ir.tensor(np.concatenate([_encoded(piece, own) for piece in pieces]))
        stored = editor.initializer(codes, table, "quantized")
        return tables.setdefault(table, Table(stored, "plain" if own == 16 else f"fused{own}"))

    def rewrite(editor: Editor, term: Term) -> Term | None:
        if not _reads_rows(term, term[0]) or not (
            table := tables.get(term[0]) or quantized(editor, term[0])
        ):
            return None
        indices = term["indices"]
        if reduction := Reduction.of(term):
            return reduction.emit(editor, data=table.lookup(editor, indices), indices=ABSENT)
        if term.op == "Gather":
            return table.lookup(editor, indices)
        offsets = term["offsets"] if term.op == "EmbeddingBag" else ABSENT
        return table.bags(editor, indices, offsets, term["weights"], **term.attributes)

    return Rule(TITLE, _READER, rewrite)
