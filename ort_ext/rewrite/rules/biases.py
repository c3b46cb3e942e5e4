"""A layer's bias, residual and Relu become one pass, in place and on all threads.

Gemm fills its output with the bias on one thread before it multiplies, and the Relu that the
runtime merges into it is another pass.
"""

from __future__ import annotations

from onnx_ir import DataType

from ort_ext.rewrite.analysis.sizes import is_below, product
from ort_ext.rewrite.analysis.terms import Term
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.patterns import op
from ort_ext.rewrite.rule import rule

TITLE = "Bias, residual and Relu of a layer"
_FUSED_WITH_GEMM = frozenset(
    ["Clip", "HardSigmoid", "LeakyRelu", "Sigmoid", "Softsign", "Tanh", "ThresholdedRelu"]
)
_PLAIN = op.BiasAdd(..., activation="none")


def _pays(editor: Editor, rows: Term, bias: Term, total: Term) -> bool:
    if rows.dtype != DataType.FLOAT or len(rows.shape or ()) != 2 or bias.shape != rows.dims[1:]:
        return False
    readers = {node.op_type for node in total.value.consumers()}
    if rows.op in ("Gemm", "MatMul") and readers & _FUSED_WITH_GEMM:
        return False
    width, target = rows.dims[1], editor.target
    is_small = is_below(product(rows.dims), target.fewest_biased_elements)
    return isinstance(width, int) and width >= target.narrowest_bias and not is_small


@rule(TITLE, lambda a, b, bias: op.Gemm(a, b, bias, beta=1))
def bias_of_gemm(editor: Editor, term: Term, a: Term, b: Term, bias: Term) -> Term | None:
    if not _pays(editor, term, bias, term):
        return None
    return editor.ours("BiasAdd", editor.op("Gemm", a, b, **term.attributes), bias)


@rule(TITLE, lambda layer, addend: layer + addend)
def bias_or_residual(editor: Editor, term: Term, layer: Term, addend: Term) -> Term | None:
    if _pays(editor, layer, addend, term):
        return editor.ours("BiasAdd", layer, addend)
    fits = addend is not layer and addend.shape is not None and addend.shape == layer.shape
    is_open = fits and _PLAIN.match(editor, layer) and not layer["residual"]
    if is_open and editor.is_private([layer], term):
        return editor.ours("BiasAdd", layer["x"], layer["bias"], residual=addend)
    return None


@rule(TITLE, lambda layer: op.Relu(layer.of(_PLAIN)))
def relu(editor: Editor, term: Term, layer: Term) -> Term | None:
    if not editor.is_private([layer], term):
        return None
    return editor.ours("BiasAdd", *layer.inputs, activation="relu")
