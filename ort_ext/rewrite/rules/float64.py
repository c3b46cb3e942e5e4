"""Supplies the element-wise operators for which the runtime has no float64 kernel."""

from __future__ import annotations

import math

from onnx_ir import DataType

from ort_ext.rewrite.analysis.terms import Term
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.patterns import op
from ort_ext.rewrite.rule import rule

TITLE = "Operator that the runtime lacks in float64"


@rule(
    TITLE,
    op.Acos(...) | op.Asin(...) | op.Gelu(...) | op.LeakyRelu(...) | op.PRelu(...) | op.Tan(...),
)
def by_other_operators(editor: Editor, term: Term) -> Term | None:
    if term.dtype != DataType.DOUBLE:
        return None

    def do(op_type: str, *operands: Term | float) -> Term:
        return editor.op(
            op_type,
            *(x if isinstance(x, Term) else editor.constant(x, term.dtype) for x in operands),
        )

    x = term[0]
    if term.op == "Acos":
        return do("Mul", do("Atan", do("Sqrt", do("Div", do("Sub", 1, x), do("Add", 1, x)))), 2)
    if term.op == "Asin":
        return do("Atan", do("Div", x, do("Sqrt", do("Mul", do("Sub", 1, x), do("Add", 1, x)))))
    if term.op == "Tan":
        return do("Div", do("Sin", x), do("Sin", do("Add", x, math.pi / 2)))
    if term.op != "Gelu":
        return do("Where", do("Less", x, 0), do("Mul", x, term[1] or term.get("alpha")), x)
    if term.get("approximate") == "tanh":
        inner = do("Add", x, do("Mul", do("Mul", do("Mul", x, x), x), 0.044715))
        return do("Mul", x, do("Sigmoid", do("Mul", inner, math.sqrt(8 / math.pi))))
    return do("Mul", do("Mul", x, 0.5), do("Add", do("Erf", do("Mul", x, math.sqrt(0.5))), 1))


@rule(TITLE, op.Atan(...) | op.Cos(...) | op.Erf(...))
def by_a_program(editor: Editor, term: Term) -> Term | None:
    if term.dtype != DataType.DOUBLE:
        return None
    program = f"x = rows(1)\ny = {term.op}(x)\nwrite(y)"
    result = editor.ours("RowProgram", editor.flatten(term[0]), program=program)
    return editor.op("Reshape", result, editor.op("Shape", term[0]), allowzero=1)
