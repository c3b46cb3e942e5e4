"""Takes apart the nodes that the runtime fused before saving. It fuses them again on load."""

from __future__ import annotations

from ort_ext.rewrite.analysis.terms import Term
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.patterns import op
from ort_ext.rewrite.rule import rule

TITLE = "Fused node as standard ones"
_PLAIN_ACTIVATIONS = ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")
_WITH_ALPHA = ("Elu", "LeakyRelu")


@rule(TITLE, op.FusedGemm(...))
def gemm(editor: Editor, term: Term) -> Term | None:
    activation, alpha = term.get("activation"), term.attributes.get("activation_alpha")
    if activation not in _PLAIN_ACTIVATIONS + _WITH_ALPHA:
        return None
    own = {name: x for name, x in term.attributes.items() if not name.startswith("activation")}
    options = {"alpha": alpha} if activation in _WITH_ALPHA and alpha is not None else {}
    return editor.op(activation, editor.op("Gemm", *term.inputs, **own), **options)


@rule(TITLE, op.FusedMatMul(..., transBatchA=0, transBatchB=0))
def matmul(editor: Editor, term: Term) -> Term:
    def operand(name: str) -> Term:
        x = term[name]
        if not term.get(f"trans{name}") or x.rank < 2:
            return x
        return editor.op("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])

    product = editor.op("MatMul", operand("A"), operand("B"))
    return editor.op("Mul", product, editor.constant(term.get("alpha"), term.dtype))


@rule(TITLE, op.QuickGelu(...))
def quick_gelu(editor: Editor, term: Term) -> Term:
    scaled = editor.op("Mul", term["X"], editor.constant(term.get("alpha"), term.dtype))
    return editor.op("Mul", term["X"], editor.op("Sigmoid", scaled))
