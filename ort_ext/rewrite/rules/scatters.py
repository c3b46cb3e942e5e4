"""Standard scatters that reduce whole rows become ScatterReduce, and the others ScatterAlong."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

from onnx_ir import DataType

from ort_ext import lowering
from ort_ext.rewrite.analysis.layout import TO_THE_END, permutation
from ort_ext.rewrite.analysis.sizes import is_below, product
from ort_ext.rewrite.analysis.terms import ABSENT, FLOATS, INTEGERS, Term, UnprovedError
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.patterns import ANY, Pattern, exactly, op
from ort_ext.rewrite.rule import TOO_SMALL, rule
from ort_ext.rewrite.rules.reduction import Reduction
from ort_ext.rewrite.rules.views import in_every_block, merge_axes, vector_along

KINDS = {"add": "sum", "mul": "prod", "min": "min", "max": "max"}
OVERWRITE = op.ScatterElements(..., reduction="none") | op.ScatterND(..., reduction="none")


def reducing(op_type: str) -> Pattern:
    each: list[Pattern] = [getattr(op, op_type)(..., reduction=kind) for kind in KINDS]
    return functools.reduce(Pattern.__or__, each)


def axis_of(scatter: Term) -> int:
    """The axis that a ScatterElements indexes."""
    return scatter["indices"].axis(scatter.get("axis"))


def _kind(scatter: Term) -> str:
    if scatter.dtype not in FLOATS | INTEGERS:
        raise UnprovedError(f"ScatterReduce has no kernel for {scatter.dtype.name.lower()}")
    return KINDS[scatter.get("reduction")]


def slice_ids(editor: Editor, scatter: Term) -> Term:
    """The ids of a ScatterElements whose index varies only along its axis."""
    index, axis = scatter["indices"], axis_of(scatter)
    if (ids := vector_along(editor, index, axis)) is None:
        raise UnprovedError("the index may vary along a row")
    # torch lets the updates be larger than the index, and exports that although ONNX does not. So
    # the index decides, and our kernel refuses updates that do not fit, as the stock one does.
    lengths = [term.dims[axis] for term in (index, scatter["updates"]) if term.shape is not None]
    return ids if ids.dims[0] in lengths else editor.expand(ids, lengths[:1])


def _unproved_axes(scatter: Term, base: Term) -> list[int]:
    """The other axes, where only a run can tell whether the index covers the base."""
    sizes = enumerate(zip(scatter["indices"].dims, base.dims, strict=True))
    unequal = {at: pair for at, pair in sizes if at != axis_of(scatter) and pair[0] != pair[1]}
    if any(a == 1 or (isinstance(a, int) and isinstance(b, int)) for a, b in unequal.values()):
        raise UnprovedError("the updates may be narrower than the rows that they go into")
    return list(unequal)


def _is_lone(editor: Editor, scatter: Term) -> bool:
    """Otherwise ScatterReduce also saves making the messages, or may merge with another scatter."""
    index = scatter["indices"]
    spread = index["input"] if index.op == "Expand" else index
    is_own = all(map(editor.has_one_reader, {index, spread, spread.reshaped_from or spread}))
    return is_own and scatter["updates"].op not in ("Gather", "GatherND", "GatherElements", "Mul")


def _lower_whole(editor: Editor, scatter: Term, base: Term, options: dict[str, Any]) -> Term:
    index, updates, axis = scatter["indices"], scatter["updates"], axis_of(scatter)
    if vector_along(editor, index, axis) is not None:
        index = slice_ids(editor, scatter)
        if product(base.dims[:axis]) == 1 or not _is_lone(editor, scatter):
            ids = in_every_block(editor, index, base.dims[: axis + 1])
            rows, messages = (merge_axes(editor, x, axis + 1) for x in (base, updates))
            return lowering.scatter_rows(editor, rows, ids, messages, scatter.dtype, **options)
    return lowering.scatter_along(editor, base, index, updates, scatter.dtype, axis=axis, **options)


def lower_slices(editor: Editor, scatter: Term, base: Term, **options: Any) -> Term:
    """A ScatterElements, into `base`, as our operator with these `options`."""
    dims, unproved = base.dims, _unproved_axes(scatter, base)
    # What the index does not cover is cut off, and joined on again afterwards.
    corner, margins = base, []
    for other in unproved:
        covered, along = editor.sizes([scatter["indices"].dims[other]]), editor.constant([other])
        margins.append(editor.op("Slice", corner, covered, editor.constant([TO_THE_END]), along))
        corner = editor.op("Slice", corner, editor.constant([0]), covered, along)
    covered_dims = [
        scatter["indices"].dims[at] if at in unproved else n for at, n in enumerate(dims)
    ]
    corner = editor.reshape(corner, covered_dims)
    result = editor.reshape(_lower_whole(editor, scatter, corner, options), covered_dims)
    for other, margin in zip(unproved[::-1], margins[::-1], strict=True):
        result = editor.op("Concat", result, margin, axis=other)
    return editor.reshape(result, dims)


def lower_coordinates(editor: Editor, scatter: Term, base: Term, **options: Any) -> Term:
    """A ScatterND, into `base`, as ScatterReduce with these `options`."""
    index, updates = scatter["indices"], scatter["updates"]
    *leading, depth = index.dims
    if not isinstance(depth, int) or depth == 0:
        raise UnprovedError("the number of indexed axes is known only at run time")
    if len(leading) != 1:
        updates = editor.reshape(updates, [product(leading), *base.dims[depth:]])
    if depth == 1:
        ids = editor.flatten(index)
        return lowering.scatter_rows(editor, base, ids, updates, scatter.dtype, **options)
    rows = editor.reshape(base, [product(base.dims[:depth]), *base.dims[depth:]])
    coordinates = [editor.op("Gather", index, editor.constant(i), axis=-1) for i in range(depth)]
    sizes = [editor.sizes([size]) for size in base.dims[1:depth]]
    ids = editor.flatten(lowering.merged_coordinates(editor, coordinates, sizes))
    rows = lowering.scatter_rows(editor, rows, ids, updates, scatter.dtype, **options)
    return editor.reshape(rows, base.dims)


def _is_too_small(editor: Editor, scatter: Term) -> bool:
    """Whether fixed sizes show that the runtime's own is quicker."""
    (base, index, _), axis, target = scatter.inputs, axis_of(scatter), editor.target
    if not _is_lone(editor, scatter):
        return False
    moved = product(index.dims)
    if axis == 0 and vector_along(editor, index, 0) is not None:
        return index.rank == 1 and is_below(moved, target.fewest_of_a_vector)
    # ScatterAlong first numbers the places of all blocks.
    in_block, block = (product(term.dims[axis:]) for term in (index, base))
    return (
        is_below(moved, target.fewest_along_a_later_axis)
        or is_below(in_block, target.fewest_in_a_slice)
        or is_below(target.sparsest_along_a_later_axis * in_block - block, 0)
    )


@rule("ScatterElements with a reduction", reducing("ScatterElements"))
def scatter_elements(editor: Editor, term: Term) -> Term:
    kind = _kind(term)
    is_too_small = term.rank > 0 and _is_too_small(editor, term)
    result = lower_slices(editor, term, term["data"], reduction=kind, negative_ids="wrap")
    if is_too_small:
        raise UnprovedError(TOO_SMALL)
    return result


@rule("ScatterND with a reduction", reducing("ScatterND"))
def scatter_nd(editor: Editor, term: Term) -> Term:
    return lower_coordinates(editor, term, term["data"], reduction=_kind(term), negative_ids="wrap")


_BY_FIRST_AXIS = op.ScatterND(...) | op.ScatterReduce(op.Transpose(ANY), ...)


@rule("Scatter between two transposes", op.Transpose(_BY_FIRST_AXIS))
def between_transposes(editor: Editor, term: Term) -> Term | None:
    """That is how torch writes `x[:, ids] = y` and `index_add` along a later axis."""
    scatter, order = term["data"], permutation(term)
    if not editor.has_one_reader(scatter) or term.dtype not in FLOATS | INTEGERS or order[0] == 0:
        return None
    if scatter.ours:
        turned, ids, updates, *more = scatter.inputs
        options = {key: scatter.get(key) for key in ("reduction", "include_self", "negative_ids")}
        if any(more) or ids.rank != 1 or options["negative_ids"] == "drop":
            return None
    else:
        turned, index, updates = scatter.inputs
        if scatter.get("reduction") != "none" or index.dims[1:] != (1,):
            return None
        ids, options = editor.flatten(index), {"reduction": "replace", "negative_ids": "wrap"}
    if turned.fill is not None:
        base = editor.expand(editor.constant(turned.fill, term.dtype), term.dims)
    elif turned.op == "Transpose" and [permutation(turned)[at] for at in order] == sorted(order):
        base = turned["data"]
    else:
        return None
    updates = editor.op("Transpose", updates, perm=order)
    return editor.ours("ScatterAlong", base, ids, updates, axis=order.index(0), **options)


@rule("Reshape of a scatter's result", op.Reshape(op.ScatterAlong(...), ANY))
def absorb_reshape(editor: Editor, term: Term) -> Term | None:
    """The runtime copies a model's output to reshape it. A constant base is reshaped for free."""
    scatter = term["data"]
    (base, index, updates), axis = scatter.inputs, scatter.axis(scatter.get("axis"))
    if not (
        term.value.is_graph_output()
        and base.static
        and index.rank == 1
        and editor.has_one_reader(scatter)
    ):
        return None
    outer, along = product(base.dims[:axis]), base.dims[axis : axis + scatter.get("span")]
    for first, end in itertools.combinations(range(term.rank + 1), 2):
        if (product(term.dims[:first]), product(term.dims[first:end])) == (outer, product(along)):
            updates = editor.reshape(updates, [*term.dims[:first], *index.dims, *term.dims[end:]])
            options = scatter.attributes | {"axis": first, "span": end - first}
            return editor.ours(
                "ScatterAlong", editor.reshape(base, term.dims), index, updates, **options
            )
    return None


def is_identity(number: float | None, kind: str, dtype: DataType) -> bool:
    """Whether reducing `number` with any finite value gives that value."""
    if number is None or kind not in KINDS.values():
        return False
    if kind in ("sum", "prod"):
        return number == (kind == "prod")
    exact = float if dtype in FLOATS else int
    return number <= exact(dtype.min) if kind == "max" else number >= exact(dtype.max)


def _overwritten(editor: Editor, term: Term, outer: Reduction) -> tuple[Term, float | None] | None:
    """The base and the number, if `term` writes a number to just the rows that `outer` reaches."""
    if inner := Reduction.of(term):
        # Taking the minimum with the lowest value overwrites, and so does its mirror image.
        opposite = {"min": "max", "max": "min"}.get(inner.kind, "")
        wins = inner.is_plain and is_identity(inner.data.fill, opposite, term.dtype)
        if wins and inner.base and inner.groups_like(outer):
            return inner.base, inner.data.fill
    elif OVERWRITE.match(editor, term):
        base, index, updates = term.inputs
        if updates.fill is None or outer.negative_ids == "drop":
            return None
        if term.op == "ScatterND":
            ids = editor.flatten(index) if index.dims[1:] == (1,) else None
        else:
            is_by_rows = axis_of(term) == 0 and index.dims[1:] == base.dims[1:]
            ids = slice_ids(editor, term) if is_by_rows else None
        if ids is not None and ids.equals(outer.ids):
            return base, updates.fill
    return None


@rule("Two scatters for include_self=False", op.ScatterReduce(...))
def exclude_self(editor: Editor, term: Term) -> Term | None:
    """Resetting the rows that are about to get messages is the same as not counting them."""
    outer = Reduction.of(term)
    if outer is None or (found := _overwritten(editor, outer.base, outer)) is None:
        return None
    base, number = found
    if not is_identity(number, outer.kind, term.dtype):
        return None
    return outer.emit(editor, base=base, include_self=False)


def least_of_all(kind: str, messages: Pattern) -> Pattern:
    """The message that a max or min is least likely to pick, everywhere: PyG's legacy identity."""
    weakest: Pattern = (op.ReduceMin if kind == "max" else op.ReduceMax)(messages, ...)
    of_all = weakest.where(lambda t, _: len(t.reduced_axes()) == t["data"].rank)
    return op.Expand(of_all | of_all + 0, ...)


@rule("Scatter of a bound that cannot win", op.ScatterReduce(op.ScatterReduce(...), ...))
def drop_bound(editor: Editor, term: Term) -> Term | None:
    """The least of all messages never beats the messages of a row."""
    outer, inner = Reduction.of(term), Reduction.of(term["base"])
    if not (outer and inner and inner.kind == outer.kind and outer.kind in ("min", "max")):
        return None
    if not (inner.is_plain and outer.is_plain and inner.include_self and inner.groups_like(outer)):
        return None
    is_bound = least_of_all(outer.kind, exactly(outer.data)).match(editor, inner.data)
    return outer.emit(editor, base=inner.base) if is_bound else None


@rule("Constant base of a scatter", op.ScatterReduce(...))
def drop_base(editor: Editor, term: Term) -> Term | None:
    """A base that equals what SegmentReduce gives an empty segment need not exist."""
    scatter = Reduction.of(term)
    if scatter is None or (fill := scatter.base.fill) is None or scatter.base.shape is None:
        return None
    if scatter.base.is_weight:
        return None
    if scatter.include_self and not is_identity(fill, scatter.kind, term.dtype):
        return None
    if fill == (scatter.kind == "prod"):
        empty = "zero"
    elif is_identity(fill, scatter.kind, term.dtype) and math.isfinite(fill):
        empty = "extreme"
    else:
        return None
    count = editor.sizes(scatter.base.dims[:1])
    return scatter.emit(editor, base=ABSENT, count=count, empty=empty)
