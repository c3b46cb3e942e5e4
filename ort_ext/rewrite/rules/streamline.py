"""Faster standard operators for what is left around the segment operators."""

from __future__ import annotations

from onnx_ir import DataType

from ort_ext.rewrite.analysis.layout import permutation
from ort_ext.rewrite.analysis.sizes import origins
from ort_ext.rewrite.analysis.terms import EXACT, FLOATS, Term
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.patterns import ANY, op, variable
from ort_ext.rewrite.rule import Stage, rule
from ort_ext.rewrite.rules.views import gathered_rows


@rule("Size read from where it arose", "Shape Size", Stage.STREAMLINE)
def read_sizes_at_origin(editor: Editor, term: Term) -> Term | None:
    """Otherwise a value that is no longer needed would be computed just to be measured."""
    measured = term[0]
    if term.elements is None or not measured.op:
        return None
    if any(measured in origins(size) for size in term.elements):
        return None
    return editor.reshape(editor.sizes(term.elements), term.dims)


mask = variable(ANY.where(lambda term, _: term.rank == 1 and term.dtype == DataType.BOOL))


def _take(editor: Editor, table: Term, positions: Term, axis: int) -> Term | None:
    """A quicker way than Gather to take `positions` along `axis`, if there is one."""
    match = op.NonZero(mask).match(editor, positions.reshaped_from or positions)
    if match and positions.rank == 1 and match[mask].dims[0] == table.dims[axis]:
        if table.op == "Transpose":
            order = permutation(table)
            kept = editor.op("Compress", table[0], match[mask], axis=order[axis])
            return editor.op("Transpose", kept, perm=order)
        return editor.op("Compress", table, match[mask], axis=axis)
    # Gather copies each element with a call of its own.
    if table.rank == 1 == positions.rank and table.elements is None:
        return editor.op("GatherElements", table, positions)
    return None


@rule("Slow form of indexing", "Gather GatherND", Stage.STREAMLINE)
def quicker_indexing(editor: Editor, term: Term) -> Term | None:
    if term.shape is None or term.dtype not in FLOATS | EXACT:
        return None
    if term.op == "Gather":
        return _take(editor, term[0], term[1], term[0].axis(term.get("axis", 0)))
    found = gathered_rows(editor, term)
    return found and (_take(editor, *found, axis=0) or editor.op("Gather", *found))


@rule("Add after Gemm", "Add", Stage.STREAMLINE)
def add_within_gemm(editor: Editor, term: Term) -> Term | None:
    """Saves a pass, and lets the runtime fuse the activation that follows."""
    for product, addend in (term.inputs, term.inputs[::-1]):
        is_bare = product.op == "Gemm" and not product[2] and product is not addend
        same_shape = product.shape is not None and product.shape == addend.shape
        if is_bare and same_shape and not product.static and editor.is_private([product], term):
            attributes = product.attributes | {"beta": 1.0}
            return editor.op("Gemm", product[0], product[1], addend, **attributes)
    return None
