"""A layer's bias, residual and Relu become one pass, in place and on all threads.

Gemm fills its output with the bias on one thread before it multiplies, and the Relu that the
runtime merges into it is another pass.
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
_FUSED_WITH_GEMM = frozenset(
    ["Clip", "HardSigmoid", "LeakyRelu", "Sigmoid", "Softsign", "Tanh", "ThresholdedRelu"]
)


def _pays(rows: Term, bias: Term, total: Term) -> bool:
    if rows.dtype != DataType.FLOAT or len(rows.shape or ()) != 2 or bias.shape != rows.dims[1:]:
        return False
    readers = {node.op_type for node in total.value.consumers()}
    if rows.op in ("Gemm", "MatMul") and readers & _FUSED_WITH_GEMM:
        return False
    width, is_small = rows.dims[1], is_below(product(rows.dims), _FEWEST_ELEMENTS)
    return isinstance(width, int) and width >= _NARROWEST and not is_small


def _can_take_on(editor: Editor, term: Term, reader: Term) -> bool:
    """Whether `term` is a BiasAdd that can also do the work of `reader`."""
    is_plain = term.op == "BiasAdd" and term.get("activation", "none") == "none"
    return is_plain and editor.is_private([term], reader)


@rule(TITLE, "Gemm", Stage.STREAMLINE)
def bias_of_gemm(editor: Editor, term: Term) -> Term | None:
    if term.get("beta", 1) != 1 or not _pays(term, term[2], term):
        return None
    return editor.ours("BiasAdd", editor.op("Gemm", term[0], term[1], **term.attributes), term[2])


@rule(TITLE, "Add", Stage.STREAMLINE)
def bias_or_residual(editor: Editor, term: Term) -> Term | None:
    for layer, addend in (term.inputs, term.inputs[::-1]):
        if _pays(layer, addend, term):
            return editor.ours("BiasAdd", layer, addend)
        fits = addend is not layer and addend.shape is not None and addend.shape == layer.shape
        if fits and not layer[2] and _can_take_on(editor, layer, term):
            return editor.ours("BiasAdd", layer[0], layer[1], addend)
    return None


@rule(TITLE, "Relu", Stage.STREAMLINE)
def relu(editor: Editor, term: Term) -> Term | None:
    if not _can_take_on(editor, term[0], term):
        return None
    return editor.ours("BiasAdd", *term[0].inputs, activation="relu")
