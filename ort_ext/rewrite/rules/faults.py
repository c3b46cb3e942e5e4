"""The marks of exporters' faults that cannot be mended. Each rule's title is its warning."""

from __future__ import annotations

from ort_ext.rewrite.analysis.terms import Term
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.patterns import op
from ort_ext.rewrite.rule import rule
from ort_ext.rewrite.rules.mends import torch_call
from ort_ext.rewrite.rules.scatters import axis_of, reducing

_TORCH = "Export again with ort_ext.torch.export."


@rule(
    "This scatter always gives the same number of rows. If it pools a batch of graphs, the "
    f"example's number of graphs was frozen into the model. {_TORCH}",
    reducing("ScatterElements") | op.ScatterReduce(...),
)
def frozen_number_of_rows(editor: Editor, term: Term) -> Term | None:
    base, index = term.inputs[:2]
    # Only the legacy exporter spells out the zero of the base.
    is_legacy = base.op == "ConstantOfShape" and base.get("value") is not None
    if not is_legacy or editor.model.producer_name != "pytorch" or torch_call(base):
        return None
    axis = 0 if term.ours else axis_of(term)
    given = [editor.terms[value].shape or () for value in editor.model.graph.inputs]
    rows = base.dims[axis]
    is_frozen = isinstance(rows, int) and not any(shape[:1] == (rows,) for shape in given)
    return (
        term if is_frozen and not all(isinstance(n, int) for n in index.dims[axis:][:1]) else None
    )


@rule(
    "This is named like a scatter_reduce, but it keeps the last value of each segment. If it was "
    f"a mean, the file no longer shows that. {_TORCH}",
    op.ScatterElements(..., reduction="none"),
)
def named_like_a_mean(term: Term) -> Term | None:
    is_named = (term.value.name or "").startswith("scatter_reduce")
    return term if is_named and not torch_call(term) else None
