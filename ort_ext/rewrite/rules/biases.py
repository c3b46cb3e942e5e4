"""A layer's bias, residual and Relu become one pass, in place and on all threads.

Gemm fills its output with the bias on one thread before it multiplies, and the Relu that the
runtime merges into it is another pass. A bias with nothing after it is as quick in the Gemm.
"""

from __future__ import annotations

from onnx_ir import DataType

from ort_ext.rewrite.analysis.sizes import is_below, product
from ort_ext.rewrite.analysis.terms import Term
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.rule import Stage, rule

TITLE = "Bias, residual and Relu of a layer"
# Each limit is where the rule stopped paying in measurements.
_NARROWEST = 16
_FEWEST_ELEMENTS = 32 << 10


def _pays(rows: Term, bias: Term) -> bool:
    if rows.dtype != DataType.FLOAT or len(rows.shape or ()) != 2 or bias.shape != rows.dims[1:]:
        return False
    width, is_small = rows.dims[1], is_below(product(rows.dims), _FEWEST_ELEMENTS)
    return isinstance(width, int) and width >= _NARROWEST and not is_small


def _addends(editor: Editor, layer: Term, reader: Term) -> list[Term]:
    """The inputs of a BiasAdd that gives `layer`, if that can take on the work of `reader`."""
    if layer.op not in ("Add", "BiasAdd", "Gemm") or not editor.is_private([layer], reader):
        return []
    if layer.op == "BiasAdd":
        return list(layer.inputs) if layer.get("activation", "none") == "none" else []
    if layer.op == "Add":
        orders = [list(layer.inputs), list(layer.inputs[::-1])]
        return next((x for x in orders if x[0].op == "MatMul" and _pays(*x)), [])
    if layer.get("beta", 1) != 1 or not _pays(layer, layer[2]):
        return []
    return [editor.op("Gemm", layer[0], layer[1], **layer.attributes), layer[2]]


@rule(TITLE, "Add", Stage.STREAMLINE)
def bias_or_residual(editor: Editor, term: Term) -> Term | None:
    for layer, addend in (term.inputs, term.inputs[::-1]):
        # The runtime makes a Gemm of a MatMul and its bias.
        if layer.op != "MatMul" and _pays(layer, addend):
            return editor.ours("BiasAdd", layer, addend)
        is_residual = (
            addend is not layer and addend.shape is not None and addend.shape == layer.shape
        )
        if is_residual and len(addends := _addends(editor, layer, term)) == 2:
            return editor.ours("BiasAdd", *addends, addend)
    return None


@rule(TITLE, "Relu", Stage.STREAMLINE)
def relu(editor: Editor, term: Term) -> Term | None:
    addends = _addends(editor, term[0], term)
    return editor.ours("BiasAdd", *addends, activation="relu") if addends else None
