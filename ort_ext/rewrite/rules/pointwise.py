"""A 1 x 1 Conv over rows that were transposed for it is a dense layer on those rows.

Each rule moves the Transpose one node on, until it meets the one that undoes it.
"""

from __future__ import annotations

from onnx_ir import DataType

from ort_ext.rewrite.analysis.arithmetic import is_pointwise
from ort_ext.rewrite.analysis.layout import permutation
from ort_ext.rewrite.analysis.sizes import product
from ort_ext.rewrite.analysis.terms import Term
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.patterns import Pattern, Variable, op
from ort_ext.rewrite.rule import rule

TITLE = "1 x 1 Conv as a dense layer"


def has_channels_last(moved: Term) -> bool:
    return moved.dtype == DataType.FLOAT and permutation(moved)[:2] == [0, moved.rank - 1]


@rule(TITLE, lambda moved: op.Conv(moved.of(op.Transpose(...)), ...))
def pointwise_conv(editor: Editor, term: Term, moved: Term) -> Term | None:
    weights, bias = term["W"], term["B"]
    if not (is_pointwise(term) and term.get("group") == 1 and has_channels_last(moved)):
        return None
    matrix = editor.op("Transpose", editor.reshape(weights, weights.dims[:2]))
    rows = editor.op("MatMul", moved["data"], matrix)
    rows = editor.op("Add", rows, bias) if bias else rows
    return editor.op("Transpose", rows, perm=permutation(moved))


def _after_a_conv(moved: Variable) -> Pattern:
    given = moved.of(op.Transpose(...))
    activation = op.Relu(given) | op.LeakyRelu(given) | op.Sigmoid(given) | op.Tanh(given)
    return op.BatchNormalization(given, ...) | activation


@rule(TITLE, _after_a_conv)
def step_before_transpose(editor: Editor, term: Term, moved: Term) -> Term | None:
    rows, node = moved["data"], term.value.producer()
    if not (node and len(node.outputs) == 1 and has_channels_last(moved)):
        return None
    if not editor.is_private([moved], term):
        return None
    # BatchNormalization finds the channels on axis 1.
    flat = editor.reshape(rows, [product(rows.dims[:-1]), rows.dims[-1]])
    result = editor.reshape(
        editor.op(term.op, flat, *term.inputs[1:], **term.attributes), rows.dims
    )
    return editor.op("Transpose", result, perm=permutation(moved))
