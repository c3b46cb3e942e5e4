"""The derivatives of activations, as PyTorch's backward passes spell them out."""

from __future__ import annotations

import math

from ort_ext.rewrite.analysis.terms import Term
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.patterns import Pattern, Variable, number, op
from ort_ext.rewrite.rule import rule


def _softplus_gradient(dy: Variable, x: Variable, threshold: Variable) -> Pattern:
    return op.Where(x > number(threshold), dy, dy * op.Exp(x) / (op.Exp(x) + 1))


@rule("Gradient of softplus", _softplus_gradient)
def softplus_gradient(editor: Editor, dy: Term, x: Term, threshold: Term) -> Term | None:
    """Above t, the slope differs from 1 by less than e^-t."""
    is_rounding = math.exp(-max(threshold.fill or 0, 0)) <= x.resolution / 2
    if not is_rounding or dy.shape is None or dy.shape != x.shape:
        return None
    return editor.ours("SoftplusGrad", dy, x)
