"""An embedding table in any stored form, and the lookups in one."""

from __future__ import annotations

import dataclasses
from typing import Any

from onnx_ir import DataType

from ort_ext.rewrite.analysis.sizes import product
from ort_ext.rewrite.analysis.terms import ABSENT, FLOATS, Term
from ort_ext.rewrite.editor import Editor

POOLINGS = ("sum", "mean", "min", "max")
_NIBBLES = {DataType.UINT4: "uint4", DataType.INT4: "int4"}
_BYTES = (DataType.UINT8, DataType.INT8)


@dataclasses.dataclass(frozen=True)
class Table:
    """It has a `format` if it is quantized, as QuantizedBag names that."""

    stored: Term
    format: str | None = None
    scales: Term = ABSENT
    zero_points: Term | int = ABSENT
    block_size: int = 0

    def bags(
        self, editor: Editor, indices: Term, offsets: Term, weights: Term, **options: Any
    ) -> Term:
        """Without `offsets`, the last axis of `indices` runs along a bag."""
        if self.format is None and offsets:
            return editor.ours("EmbeddingBag", self.stored, indices, offsets, weights, **options)
        if self.format is None:
            return editor.ours("PaddedBag", self.stored, indices, weights, **options)
        table, points = self.stored, self.zero_points
        if table.dtype in _NIBBLES:
            rows, width = table.value.const_value.shape.numpy()  # type: ignore[union-attr]
            table = editor.as_bytes(table, (rows, width // 2))
        if isinstance(points, int):
            points = editor.constant(points, DataType.UINT8)
        elif points.dtype in _NIBBLES:
            size = points.value.const_value.size  # type: ignore[union-attr]
            points = editor.as_bytes(points, ((size + 1) // 2,) * (size > 1))
        options |= {"format": self.format} if self.format != "plain" else {}
        options |= {"block_size": self.block_size} if self.block_size else {}
        weights = weights and editor.reshape(weights, indices.dims)
        return editor.ours(
            "QuantizedBag", table, indices, offsets, weights, self.scales, points, **options
        )

    def takes(self, weights: Term, indices: Term) -> bool:
        """A quantized table takes only one weight for each index."""
        return not (self.format and weights) or product(weights.dims) == product(indices.dims)

    def lookup(self, editor: Editor, indices: Term) -> Term:
        return self.bags(
            editor, editor.op("Unsqueeze", indices, editor.constant([-1])), ABSENT, ABSENT
        )


def _format_of(codes: Term, scales: Term, zero_points: Term) -> str | None:
    if len(codes.shape or ()) != 2 or scales.dtype != DataType.FLOAT or scales.shape is None:
        return None
    if codes.dtype in _BYTES:
        return "plain"
    # Only an initializer can be seen as bytes.
    are_stored = all(x.static and x.value.is_initializer() for x in (codes, zero_points) if x)
    return _NIBBLES.get(codes.dtype) if are_stored and codes.dims[1] % 2 == 0 else None  # type: ignore[operator]


def _dequantized(node: Term, codes: Term) -> Table | None:
    """`node` is a DequantizeLinear of `codes` or, if it has one scale, of some of their rows."""
    scales, points, block_size = node["x_scale"], node["x_zero_point"], node.get("block_size") or 0
    format = _format_of(codes, scales, points)
    if format is None or node.dtype != DataType.FLOAT:
        return None
    if scales.rank < 2 and product(scales.dims) == 1:
        return Table(codes, format, scales, points)
    is_by_row = node.get("axis") % 2 == (block_size > 0) and (
        format == "plain" or block_size % 2 == 0
    )
    return (
        Table(codes, format, scales, points, block_size)
        if is_by_row and codes is node["x"]
        else None
    )


def _block_quantized(node: Term) -> Table | None:
    codes, scales, points, bits = (
        node["data"],
        node["scales"],
        node["zero_points"],
        node.get("bits"),
    )
    format = _format_of(codes, scales, points)
    if format is None or node.get("gather_axis") % 2 or not node.get("quantize_axis") % 2:
        return None
    if format != "plain":
        return Table(codes, format, scales, points, node.get("block_size"))
    if codes.dtype != DataType.UINT8 or bits not in (4, 8):
        return None
    format = "uint4" if bits == 4 else format
    return Table(codes, format, scales, points or 2 ** (bits - 1), node.get("block_size"))


def _is_widened_half(term: Term) -> bool:
    return term.op == "Cast" and (term[0].dtype, term.dtype) == (DataType.FLOAT16, DataType.FLOAT)


def table_of(term: Term) -> Table:
    """Sees through the node that dequantizes or widens a whole table."""
    if _is_widened_half(term) and len(term.shape or ()) == 2:
        return Table(term[0], "plain")
    return (_dequantized(term, term["x"]) if term.op == "DequantizeLinear" else None) or Table(term)


def _is_gather_of_rows(term: Term) -> bool:
    is_known = term.op == "Gather" and term.shape is not None and term["data"].rank > 0
    return is_known and term["data"].axis(term.get("axis")) == 0


def _are_equal(a: Term, b: Term | int) -> bool:
    if a is b or isinstance(b, int):
        return a is b
    first, second = (x.value.const_value if x.static else None for x in (a, b))
    if first is None or second is None or not first.size == 1 == second.size:
        return False
    return first.dtype == second.dtype and first.tobytes() == second.tobytes()


def lookup_of(editor: Editor, term: Term) -> tuple[Table, Term] | None:
    """The table and the indices, of any rank, for which `term` is `table[indices]`."""
    inner = term[0]
    if _is_gather_of_rows(term):
        return (table_of(inner), term["indices"]) if term.dtype in FLOATS else None
    if term.op == "GatherBlockQuantized":
        table = _block_quantized(term)
        return (table, term["indices"]) if table and term["indices"].shape is not None else None
    if term.op == "QuantizedBag" and not (term["offsets"] or term["weights"]):
        if (term["indices"].shape or ())[-1:] != (1,) or term.get("padding_idx") is not None:
            return None
        options = term.get("format"), term["scales"], term["zero_points"], term.get("block_size")
        return Table(inner, *options), editor.op("Squeeze", term["indices"], editor.constant([-1]))
    if _is_widened_half(term) and _is_gather_of_rows(inner) and inner["data"].rank == 2:
        return Table(inner["data"], "plain"), inner["indices"]
    if term.op == "DequantizeLinear" and _is_gather_of_rows(inner):
        table = _dequantized(term, inner["data"])
        return (table, inner["indices"]) if table else None
    # Quantizing rows again, with the table's own scale, gives back their codes.
    if term.op == "DequantizeLinear" and inner.op == "QuantizeLinear":
        found = lookup_of(editor, inner["x"])
        if (
            found
            and found[0].stored.dtype == inner.dtype
            and product(found[0].scales.shape or ()) == 1
        ):
            table = found[0]
            pairs = [
                (x[at], own)
                for x in (term, inner)
                for at, own in [(1, table.scales), (2, table.zero_points)]
            ]
            return (
                found
                if table.format == "plain" and all(_are_equal(*pair) for pair in pairs)
                else None
            )
    return None
