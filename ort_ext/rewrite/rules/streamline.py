"""Faster standard operators for what is left around the segment operators."""

from __future__ import annotations

from ort_ext.rewrite.analysis.sizes import origins
from ort_ext.rewrite.analysis.terms import Term
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.rule import Stage, rule


@rule("Size read from where it arose", "Shape Size", Stage.STREAMLINE)
def read_sizes_at_origin(editor: Editor, term: Term) -> Term | None:
    """Otherwise a value that is no longer needed would be computed just to be measured."""
    measured = term[0]
    if term.elements is None or not measured.op:
        return None
    if any(measured in origins(size) for size in term.elements):
        return None
    return editor.reshape(editor.sizes(term.elements), term.dims)
