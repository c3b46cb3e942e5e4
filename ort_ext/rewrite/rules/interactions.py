"""The products of a sample's features with one another, as in DLRM, become PairwiseDot."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from ort_ext.rewrite.analysis.layout import permutation
from ort_ext.rewrite.analysis.sizes import Size, divide, is_below, product
from ort_ext.rewrite.analysis.terms import FLOATS, Term
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.patterns import ANY, Match, Pattern, op, variable
from ort_ext.rewrite.rule import rule

_MAX_FEATURES = 64
_OWN_TRANSPOSE = re.compile(r"(\w)(?!\1)(\w)(?!\1|\2)(\w),\1(?!\1|\2|\3)(\w)\3->\1\2\4")


def _transposed(operand: Pattern, *order: int) -> Pattern:
    transpose: Pattern = op.Transpose(operand)
    return transpose.where(lambda term, _: tuple(permutation(term)) == order)


def _has_few_features(term: Term) -> bool:
    if term.rank != 3 or term.dtype not in FLOATS:
        return False
    _, features, width = term.dims
    is_known = isinstance(features, int) and isinstance(width, int)
    return is_known and features in range(2, _MAX_FEATURES + 1) and width != 0


stack = variable(ANY.where(lambda term, _: _has_few_features(term)))
MATRIX_PRODUCT = op.MatMul(stack, _transposed(stack, 0, 2, 1)) | op.Einsum(stack, stack).where(
    lambda term, _: _OWN_TRANSPOSE.fullmatch(term.get("equation").replace(" ", ""))
)


def _rows_in(term: Term, width: Size) -> int:
    """How many features a sample of `term` holds, or 0 if that is no known whole number."""
    count = divide(product(term.dims[1:]), width)
    return count if isinstance(count, int) else 0


def _unstacked(editor: Editor, term: Term, width: Size, readers: list[Term]) -> Iterator[Term]:
    """The parts that were joined into `term`, unless something besides `readers` needs them so."""
    samples, source = term.dims[0], term.reshaped_from or term
    joins_samples = source.op == "Concat" and source.shape and source.dims[0] == samples
    if joins_samples and source.axis(source.get("axis")) == 1:
        readers = [*readers, *_views(term)]
        has_whole_rows = all(_rows_in(part, width) for part in source.inputs)
        if has_whole_rows and editor.is_private(readers, readers[0]):
            for part in source.inputs:
                yield from _unstacked(editor, part, width, readers)
            return
    is_one_row = source.shape == (samples, width)
    yield source if is_one_row else editor.reshape(term, [samples, _rows_in(term, width), width])


def _views(term: Term) -> list[Term]:
    """`term`, and each step back to what it was reshaped from."""
    return [term, *_views(term[0])] if term.reshaped_from else [term]


def _features(editor: Editor, products: Term) -> list[Term] | None:
    """The inputs of a PairwiseDot that gives `products`, the whole matrix."""
    if products.op == "PairwiseDot":
        return list(products.inputs) if products.get("pairs", "all") == "all" else None
    if (match := MATRIX_PRODUCT.match(editor, products)) is None:
        return None
    return list(_unstacked(editor, match[stack], match[stack].dims[2], list(match.steps)))


@rule("Products of features", "Einsum MatMul")
def whole_matrix(editor: Editor, term: Term) -> Term | None:
    """With many narrow features the runtime's own product is quicker, as measured."""
    if (features := _features(editor, term)) is None:
        return None
    samples, count, width = term[0].dims
    is_tiny = len(features) == 1 and is_below(samples, 8)
    if is_tiny or is_below(width - 4 * (count - 8), 0):
        return None
    return editor.ours("PairwiseDot", *features)


def _integers(term: Term) -> npt.NDArray[Any] | None:
    """The contents of a constant, which the legacy exporter leaves as `row * size + column`."""
    if term.elements is not None and term.static:
        return np.reshape(term.ints, [-1] * term.rank)
    if term.op not in ("Add", "Mul"):
        return term.array
    left, right = map(_integers, term.inputs)
    if left is None or right is None:
        return None
    return np.asarray(left + right if term.op == "Add" else left * right)


def _flattened(operand: Pattern, axis: int) -> Pattern:
    """The operand, with its two axes from `axis` on as one."""

    def merges(term: Term, _: Match) -> bool:
        dims = term[0].dims
        return term.dims == (*dims[:axis], product(dims[axis : axis + 2]), *dims[axis + 2 :])

    either: Pattern = op.Flatten(operand) | op.Reshape(operand, ANY)
    return either.where(merges)


products = variable(ANY.where(lambda term, _: term.rank == 3))
positions, coordinates = variable(), variable()
_samples_last = _transposed(products, 1, 2, 0)
_by_coordinates = op.GatherND(_samples_last, coordinates, batch_dims=0)
_by_positions = op.Gather(_flattened(_samples_last, 0), positions, axis=0)
_along_rows = op.Gather(_flattened(products, 1), positions).where(
    lambda term, _: term.get("axis") in (1, -1)
)
SELECTION = _transposed(_by_coordinates | _by_positions, 1, 0) | _along_rows


@rule("Triangle of the products of features", "Gather Transpose")
def triangle(editor: Editor, term: Term) -> Term | None:
    match = SELECTION.match(editor, term)
    if match is None or not editor.is_private([*match.steps, match[products]], term):
        return None
    if (features := _features(editor, match[products])) is None:
        return None
    size = match[products].dims[1]
    picked = _integers(match.bound.get(positions) or match[coordinates])
    if picked is None or not isinstance(size, int):
        return None
    for diagonal in (0, 1):
        lower, upper = np.tril_indices(size, diagonal - 1), np.triu_indices(size, 1 - diagonal)
        for pairs, (rows, columns) in [("lower", lower), ("upper", upper)]:
            wanted = rows * size + columns if positions in match else np.stack([rows, columns], 1)
            if np.array_equal(picked, wanted):
                return editor.ours("PairwiseDot", *features, pairs=pairs, diagonal=diagonal)
    return None
