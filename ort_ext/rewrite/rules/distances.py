"""The places of the k least distances between all pairs of points become a search in a tree."""

from __future__ import annotations

from collections.abc import Iterator

from onnx_ir import DataType

from ort_ext import lowering
from ort_ext.rewrite.analysis.layout import permutation
from ort_ext.rewrite.analysis.sizes import broadcast_shapes, product
from ort_ext.rewrite.analysis.terms import Term, UnprovedError
from ort_ext.rewrite.editor import Editor, is_read
from ort_ext.rewrite.patterns import ANY, Pattern, op
from ort_ext.rewrite.rule import NEEDED_ELSEWHERE, rule

# A point beyond this, or one that is not finite, is put there: it then still has k neighbours.
_FAR = {DataType.FLOAT: 1e16, DataType.DOUBLE: 1e150}
_MOST_SUMMANDS = 8

_PART = op.MatMul(...) | op.ReduceSum(...) | op.ReduceSumSquare(...) | op.ReduceL2(...)
_SCALED = _PART | _PART * ANY | op.Neg(_PART)


def _with(part: Pattern) -> Pattern:
    return part + ANY | part - ANY | op.Sub(ANY, part)


_DISTANCES = _SCALED | _with(_SCALED | _with(_SCALED)) | op.Neg(ANY) | op.Sqrt(ANY) | op.Clip(...)


def _unscaled(term: Term) -> tuple[float, Term]:
    """`term` as a number times another term."""
    factor = 1.0
    while True:
        if term.op == "Neg":
            factor, term = -factor, term[0]
        elif term.op == "Mul" and (numbers := [x for x in term.inputs if x.shape == () and x.fill]):
            factor, term = factor * (numbers[0].fill or 1), term[term[0] is numbers[0]]
        else:
            return factor, term


def _summands(term: Term, factor: float, depth: int = 0) -> Iterator[tuple[float, Term]]:
    own, term = _unscaled(term)
    if term.op in ("Add", "Sub") and depth < _MOST_SUMMANDS:
        yield from _summands(term[0], factor * own, depth + 1)
        yield from _summands(term[1], factor * own * (1 if term.op == "Add" else -1), depth + 1)
    else:
        yield factor * own, term


def _swapped(editor: Editor, term: Term) -> Term:
    """With its last two axes exchanged."""
    order = [*range(term.rank - 2), term.rank - 1, term.rank - 2]
    is_swapped = term.op == "Transpose" and permutation(term) == order
    return term[0] if is_swapped else editor.op("Transpose", term, perm=order)


def _squared_along(total: Term) -> tuple[Term, int] | None:
    """What `total` is the sum of the squares of, or the root of that, and along which axis."""
    if (
        total.op not in ("ReduceSum", "ReduceSumSquare", "ReduceL2")
        or len(axes := total.reduced_axes()) != 1
    ):
        return None
    square = total["data"]
    if total.op != "ReduceSum":
        return square, axes[0]
    is_square = (square.op == "Pow" and square[1].fill == 2) or (
        square.op == "Mul" and square[0] is square[1]
    )
    return (square[0], axes[0]) if is_square else None


def _by_differences(editor: Editor, total: Term) -> tuple[Term, Term] | None:
    """The queries and the points in `((a[..., None, :] - b[..., None, :, :]) ** 2).sum(-1)`."""
    gaps, axis = _squared_along(total) or (total, 0)
    if gaps.op != "Sub" or axis != gaps.rank - 1 or gaps.dims[:-1] != total.dims:
        return None
    for a, b in (gaps.inputs, gaps.inputs[::-1]):
        is_outer = a.rank == b.rank > 2 and a.dims[-2] == b.dims[-3] == 1
        if is_outer and a.dims[-1] == b.dims[-1]:
            return editor.reshape(a, [*a.dims[:-2], a.dims[-1]]), editor.reshape(
                b, [*b.dims[:-3], *b.dims[-2:]]
            )
    return None


def _by_products(editor: Editor, parts: list[tuple[float, Term]]) -> tuple[Term, Term] | None:
    """The same in `|b|² - 2 a·b`. What is the same for all of a query's points changes no order."""
    varying = sorted(
        (x for x in parts if x[1].dims[-1:] not in ((), (1,))), key=lambda x: x[1].op != "MatMul"
    )
    if len(varying) != 2 or varying[0][1].op != "MatMul":
        return None
    (factor, inner), (own_factor, norms) = varying
    (left, queries), (right, columns) = map(_unscaled, inner.inputs)
    if own_factor <= 0 or factor * left * right != -2 * own_factor or queries.rank != columns.rank:
        return None
    if columns.rank < 2 or norms.dims not in [
        (*columns.dims[:-2], 1, columns.dims[-1]),
        columns.dims[-1:],
    ]:
        return None
    if not all(x.broadcasts_into(queries) for _, x in parts if x not in (inner, norms)):
        return None
    points = _swapped(editor, columns)
    is_turned = norms.op == "Transpose" and permutation(norms)[:-2] == list(range(norms.rank - 2))
    norms = norms[0] if is_turned else norms
    source = norms.reshaped_from or norms
    wanted = [(points, points.rank - 1), (columns, columns.rank - 2)]
    return (
        (queries, points) if source.op != "ReduceL2" and _squared_along(source) in wanted else None
    )


def _adds_own_norms(parts: list[tuple[float, Term]], queries: Term) -> bool:
    """Only then is the sum a squared distance, which is never negative."""
    factors = {factor for factor, x in parts if x.op != "MatMul"}
    rest = [x.reshaped_from or x for _, x in parts if x.dims[-1:] in ((), (1,))]
    return (
        len(factors) == len(rest) == 1
        and _squared_along(rest[0]) == (queries, queries.rank - 1)
        and rest[0].op != "ReduceL2"
    )


def _queries_and_points(editor: Editor, top: Term) -> tuple[Term, Term] | None:
    factor, scores = _unscaled(top["X"])
    factor = -factor if top.get("largest") else factor
    # A root keeps the order of distances, and so does clipping those that rounding made negative.
    while factor > 0 and (
        scores.op == "Sqrt"
        or (scores.op == "Clip" and scores["min"].fill == 0 and not scores["max"])
    ):
        scores = scores[0]
    if factor > 0 and (found := _by_differences(editor, scores)):
        return found
    parts = list(_summands(scores, factor))
    found = _by_products(editor, parts)
    is_distance = scores is _unscaled(top["X"])[1] or (found and _adds_own_norms(parts, found[0]))
    return found if is_distance else None


@rule("Top-k over pairwise distances", op.TopK(_DISTANCES, ANY))
def nearest_neighbours(editor: Editor, term: Term) -> Term | None:
    scores, node = term["X"], term.value.producer()
    if not node or term.value.index() != 1 or scores.rank < 2 or scores.dtype not in _FAR:
        return None
    if scores.axis(term.get("axis")) != scores.rank - 1 or not (
        found := _queries_and_points(editor, term)
    ):
        return None
    if scores.rank != found[0].rank or scores.dims[-2:] != tuple(x.dims[-2] for x in found):
        return None
    if is_read(node.outputs[0]) or not editor.has_one_reader(scores):
        raise UnprovedError(NEEDED_ELSEWHERE)
    (k,) = term["K"].ints

    def rows_and_batch(cloud: Term) -> list[Term]:
        rows = editor.reshape(cloud, [product(cloud.dims[:-1]), cloud.dims[-1]])
        far = editor.constant(_FAR[scores.dtype], scores.dtype)
        rows = editor.op("Where", editor.op("Less", editor.op("Abs", rows), far), rows, far)
        places = lowering.counting(editor, editor.sizes(rows.dims[:1]))
        return [rows, editor.op("Div", places, editor.sizes(cloud.dims[-2:-1]))]

    leading = broadcast_shapes(*(x.dims[:-2] for x in found))
    queries, points = (editor.expand(x, [*leading, *x.dims[-2:]]) for x in found)
    given = (
        {}
        if queries is points
        else dict(zip(("queries", "query_batch"), rows_and_batch(queries), strict=True))
    )
    _, rows = editor.ours_with_outputs("Neighbours", *rows_and_batch(points), **given, k=k)  # type: ignore[arg-type]
    if product(points.dims[:-2]) != 1:
        rows = editor.op("Mod", rows, editor.sizes(points.dims[-2:-1]))
    return editor.op("Reshape", rows, editor.sizes([*queries.dims[:-1], k]), allowzero=1)
