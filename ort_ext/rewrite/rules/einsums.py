"""Brings Einsum, and the reshaped MatMuls that stand for it, into forms that keep their rows."""

from __future__ import annotations

import opt_einsum

from ort_ext.rewrite.analysis.einsums import subscripts
from ort_ext.rewrite.analysis.layout import permutation
from ort_ext.rewrite.analysis.sizes import divide, product
from ort_ext.rewrite.analysis.terms import FLOATS, Term
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.patterns import Pattern, Variable, op
from ort_ext.rewrite.rule import rule

# What a dynamic size is taken to be, in choosing the order of the products.
_LARGE = 4096


def _einsum(editor: Editor, operands: list[tuple[Term, str]], result: str) -> Term:
    equation = f"{','.join(letters for _, letters in operands)}->{result}"
    return editor.op("Einsum", *(term for term, _ in operands), equation=equation)


def _named(term: Term) -> tuple[list[tuple[Term, str]], str]:
    *given, result = subscripts(term)
    return list(zip(term.inputs, given, strict=True)), result


@rule("Einsum of many operands, in pairs", op.Einsum(...))
def in_pairs(editor: Editor, term: Term) -> Term | None:
    if len(term.inputs) < 3 or term.shape is None or term.dtype not in FLOATS:
        return None
    operands, result = _named(term)
    shapes = [tuple(n if isinstance(n, int) else _LARGE for n in x.dims) for x in term.inputs]
    equation = f"{','.join(letters for _, letters in operands)}->{result}"
    for chosen in opt_einsum.contract_path(equation, *shapes, shapes=True)[0]:
        taken = [operands.pop(at) for at in sorted(chosen, reverse=True)]
        while len(taken) > 1:
            pair, taken = taken[:2], taken[2:]
            needed = result + "".join(letters for _, letters in operands + taken)
            own = "".join(dict.fromkeys(x for x in needed if x in pair[0][1] + pair[1][1]))
            taken.append((_einsum(editor, pair, own), own))
        operands += taken
    return operands[0][0]


@rule("Einsum that only multiplies", op.Einsum(...))
def plain_product(editor: Editor, term: Term) -> Term | None:
    if len(term.inputs) != 2 or term.shape is None:
        return None
    operands, result = _named(term)
    if any(not set(own) <= set(result) or len(set(own)) < len(own) for _, own in operands):
        return None

    def aligned(x: Term, letters: str) -> Term:
        order = [letters.index(letter) for letter in result if letter in letters]
        x = editor.op("Transpose", x, perm=order) if order != sorted(order) else x
        lacking = [axis for axis, letter in enumerate(result) if letter not in letters]
        return editor.op("Unsqueeze", x, editor.constant(lacking)) if lacking else x

    return editor.op("Mul", *(aligned(*operand) for operand in operands))


def _moves_rows(term: Term) -> bool:
    return term.op == "Transpose" and term.shape is not None and permutation(term)[0] != 0


@rule("Transpose beside an Einsum", op.Einsum(...) | op.Transpose(op.Einsum(...)))
def absorb_transposes(editor: Editor, term: Term) -> Term | None:
    if term.shape is None:
        return None
    if term.op == "Transpose":
        if not (_moves_rows(term) and editor.is_private([term[0]], term)):
            return None
        operands, result = _named(term[0])
        return _einsum(editor, operands, "".join(result[axis] for axis in permutation(term)))
    operands, result = _named(term)
    moved = [at for at, (x, _) in enumerate(operands) if _moves_rows(x) and not x.static]
    for at in moved:
        x, letters = operands[at]
        order = permutation(x)
        operands[at] = x[0], "".join(letters[order.index(axis)] for axis in range(x.rank))
    return _einsum(editor, operands, result) if moved else None


def _rows_last(weights: Variable, x: Variable, shaped: Variable) -> Pattern:
    return op.Transpose(shaped.of(op.Reshape(op.MatMul(weights, op.Transpose(x)), ...)))


@rule("Product with its rows last", _rows_last)
def rows_first(editor: Editor, term: Term, weights: Term, x: Term, shaped: Term) -> Term | None:
    """This is how torch.tensordot is exported when the weights come first."""
    if not weights.static or term.shape is None or (weights.rank, x.rank) != (2, 2):
        return None
    *leading, rows = shaped.dims
    order = permutation(term)
    if rows != x.dims[0] or order[0] != len(leading) or permutation(shaped[0][1]) != [1, 0]:
        return None
    flat = editor.op("Gemm", x, weights, transB=1)
    within = [0, *(axis + 1 for axis in order[1:])]
    return editor.op("Transpose", editor.reshape(flat, [rows, *leading]), perm=within)


@rule("Dense layer on parts of rows", op.MatMul(...) | op.Gemm(...))
def keep_rows(editor: Editor, term: Term) -> Term | None:
    """Exporters merge all leading axes before a product, and a program would lose the rows."""
    x, source = term["A"], term["A"].reshaped_from
    if not (source and source.shape and x.shape and term.shape) or (x.rank, term["B"].rank) != (
        2,
        2,
    ):
        return None
    rows, depth = source.dims[0], x.dims[1]
    parts = divide(x.dims[0], rows) if not isinstance(rows, int) else None
    if not isinstance(parts, int) or parts < 2 or not isinstance(product(term["B"].dims), int):
        return None
    is_gemm = term.op == "Gemm"
    if is_gemm and (term.get("transA") or not term.get("alpha") == term.get("beta") == 1):
        return None
    if is_gemm and term["C"] and term["C"].rank > 1:
        return None
    grouped = editor.reshape(source, [rows, parts, depth])
    if is_gemm and term.get("transB"):
        result = editor.op("Einsum", grouped, term["B"], equation="rpk,nk->rpn")
    else:
        result = editor.op("MatMul", grouped, term["B"])
    result = editor.op("Add", result, term["C"]) if is_gemm and term["C"] else result
    return editor.reshape(result, term.dims)
