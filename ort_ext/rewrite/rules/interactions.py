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
from ort_ext.rewrite.patterns import ANY, Match, Pattern, Variable, op, pattern_of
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


def _matrix_product(stack: Variable) -> Pattern:
    features = stack.of(ANY.where(lambda term, _: _has_few_features(term)))
    by_equation: Pattern = op.Einsum(features, features).where(
        lambda term, _: _OWN_TRANSPOSE.fullmatch(term.get("equation").replace(" ", ""))
    )
    return by_equation | op.MatMul(features, _transposed(features, 0, 2, 1))


_MATRIX_PRODUCT = pattern_of(_matrix_product)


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
    is_one_row = term.dims[0] == samples and source.shape == (samples, width)
    yield source if is_one_row else editor.reshape(term, [samples, _rows_in(term, width), width])


def _views(term: Term) -> list[Term]:
    """`term`, and each step back to what it was reshaped from."""
    views = [term]
    while views[-1].reshaped_from:
        views.append(views[-1][0])
    return views


def _features(editor: Editor, products: Term) -> list[Term] | None:
    """The inputs of a PairwiseDot that gives `products`, the whole matrix."""
    if products.op == "PairwiseDot":
        return list(products.inputs) if products.get("pairs") == "all" else None
    if (match := _MATRIX_PRODUCT.match(editor, products)) is None:
        return None
    return list(_unstacked(editor, match["stack"], match["stack"].dims[2], list(match.steps)))


@rule("Products of features", _matrix_product)
def whole_matrix(editor: Editor, term: Term, stack: Term) -> Term | None:
    """With many narrow features the runtime's own product is quicker."""
    features, target = _features(editor, term) or [], editor.target
    samples, count, width = stack.dims
    is_tiny = len(features) == 1 and is_below(samples, target.fewest_samples)
    if is_tiny or is_below(width - target.width_per_feature * (count - target.free_features), 0):
        return None
    return editor.ours("PairwiseDot", *features)


def _integers(term: Term, depth: int = 2) -> npt.NDArray[Any] | None:
    """The contents of a constant, which the legacy exporter leaves as `row * size + column`."""
    if term.elements is not None and term.static:
        return np.reshape(term.ints, [-1] * term.rank)
    if term.op not in ("Add", "Mul") or depth == 0 or term.shape is None:
        return term.array
    left, right = (_integers(operand, depth - 1) for operand in term.inputs)
    if (
        left is None
        or right is None
        or not (left.shape == right.shape or 1 in (left.size, right.size))
    ):
        return None
    return np.asarray(left + right if term.op == "Add" else left * right)


def _flattened(operand: Pattern, axis: int) -> Pattern:
    """The operand, with its two axes from `axis` on as one."""

    def merges(term: Term, _: Match) -> bool:
        dims = term[0].dims
        return term.dims == (*dims[:axis], product(dims[axis : axis + 2]), *dims[axis + 2 :])

    either: Pattern = op.Flatten(operand) | op.Reshape(operand, ANY)
    return either.where(merges)


def _selection(products: Variable, positions: Variable, coordinates: Variable) -> Pattern:
    matrix = products.of((op.PairwiseDot(...) | _MATRIX_PRODUCT).where(lambda t, _: t.rank == 3))
    samples_last = _transposed(matrix, 1, 2, 0)
    by_coordinates = op.GatherND(samples_last, coordinates, batch_dims=0)
    by_positions = op.Gather(_flattened(samples_last, 0), positions, axis=0)
    along_rows = op.Gather(_flattened(matrix, 1), positions).where(
        lambda term, _: term.get("axis") in (1, -1)
    )
    return _transposed(by_coordinates | by_positions, 1, 0) | along_rows


@rule("Triangle of the products of features", _selection)
def triangle(
    editor: Editor, term: Term, match: Match, products: Term, positions: Term, coordinates: Term
) -> Term | None:
    selecting = [step for step in match.steps if step not in products.inputs]
    if not editor.is_private(selecting, term) or not (features := _features(editor, products)):
        return None
    size, picked = products.dims[1], _integers(positions or coordinates)
    if picked is None or not isinstance(size, int):
        return None
    for diagonal in (0, 1):
        lower, upper = np.tril_indices(size, diagonal - 1), np.triu_indices(size, 1 - diagonal)
        for pairs, (rows, columns) in [("lower", lower), ("upper", upper)]:
            wanted = rows * size + columns if positions else np.stack([rows, columns], 1)
            if np.array_equal(picked, wanted):
                return editor.ours("PairwiseDot", *features, pairs=pairs, diagonal=diagonal)
    return None
