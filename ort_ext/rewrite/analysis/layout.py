"""Inference for operators that measure, move or repeat elements."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from onnx_ir import DataType, ExternalTensor

from ort_ext.rewrite.analysis.inference import infers, set_shape
from ort_ext.rewrite.analysis.sizes import (
    Size,
    broadcast_shapes,
    divide,
    is_natural,
    is_small,
    product,
)
from ort_ext.rewrite.analysis.terms import EXACT, FLOATS, INTEGERS, Term, UnprovedError, require

TO_THE_END = 2**63 - 1
# tf2onnx writes this, for tensors whose sizes are int32 too.
_TO_THE_END_IN_INT32 = 2**31 - 1
_HIGHEST_RANK = 64


def _requested(shape: Term) -> list[Size | None]:
    """The entries of a shape vector, with None for those that are unknown."""
    if shape.elements is not None:
        return list(shape.elements)
    require(shape.rank == 1)
    (rank,) = shape.dims
    if not isinstance(rank, int) or rank > _HIGHEST_RANK:
        raise UnprovedError("the rank is known only at run time")
    return [None] * rank


def _rearrange(t: Term, dims: Iterable[Size | None]) -> Term | None:
    """`t` has the elements of its first input, in the same order."""
    source = t[0]
    set_shape(t, dims)
    t.elements = source.elements if t.rank < 2 else None
    t.computed_fill = source.fill
    t.reshaped_from = source.reshaped_from or source
    return next((same for same in (t.reshaped_from, source) if same.shape == t.shape), None)


@infers("Identity")
def _identity(t: Term) -> Term:
    return t[0]


@infers("Shape")
def _shape(t: Term) -> None:
    t.dtype = DataType.INT64
    set_shape(t, [None])
    t.elements = t[0].dims[t.get("start") : t.get("end")]
    t.shape = (len(t.elements),)


@infers("Size")
def _size(t: Term) -> None:
    t.dtype, t.shape = DataType.INT64, ()
    t.elements = (total,) if is_small(total := product(t[0].dims)) else None


@infers("Reshape")
def _reshape(t: Term) -> Term | None:
    old, dims = t[0].shape, _requested(t[1])
    for axis, size in enumerate(dims):
        if size is None or size == -1:
            continue
        copies = not t.get("allowzero") and (old is None or axis < len(old))
        copied = old[axis] if old and copies else None
        if size == 0 and copies:
            dims[axis] = copied
        elif not isinstance(size, int) and (not is_natural(size) or (copies and size != copied)):
            # At run time it might be -1, or a 0 that copies another size.
            dims[axis] = None
    if -1 in dims:
        others = [size for size in dims if size is not None and size != -1]
        known = old is not None and len(others) == len(dims) - 1
        dims[dims.index(-1)] = divide(product(t[0].dims), product(others)) if known else None
    return _rearrange(t, dims)


@infers("Flatten")
def _flatten(t: Term) -> Term | None:
    axis, dims = t.get("axis"), t[0].dims
    return _rearrange(t, [product(dims[:axis]), product(dims[axis:])])


@infers("Squeeze")
def _squeeze(t: Term) -> Term | None:
    dims = t[0].dims
    if t[1] and t[1].ints:
        axes = set(map(t[0].axis, t[1].ints))
    elif not t[1] and all(isinstance(size, int) for size in dims):
        axes = {axis for axis, size in enumerate(dims) if size == 1}
    else:
        return None
    return _rearrange(t, [size for axis, size in enumerate(dims) if axis not in axes])


@infers("Unsqueeze")
def _unsqueeze(t: Term) -> Term | None:
    dims, axes = list(t["data"].dims), t["axes"].ints
    rank = len(dims) + len(axes)
    require(all(-rank <= axis < rank for axis in axes))
    for axis in sorted(axis % rank for axis in axes):
        dims.insert(axis, 1)
    return _rearrange(t, dims)


def permutation(transpose: Term) -> list[int]:
    return list(transpose.get("perm") or reversed(range(transpose[0].rank)))


@infers("Transpose")
def _transpose(t: Term) -> Term | None:
    order, source = permutation(t), t[0]
    require(sorted(order) == list(range(source.rank)))
    if source.op == "Transpose":
        combined = [permutation(source)[axis] for axis in order]
        if combined == sorted(combined):
            return source[0]
    t.shape = tuple(source.dims[axis] for axis in order)
    moved = [axis for axis in order if source.dims[axis] != 1]
    if moved == sorted(moved):
        return _rearrange(t, t.shape)
    t.computed_fill = source.fill
    return None


@infers("Expand")
def _expand(t: Term) -> Term | None:
    source = t[0]
    t.computed_fill = source.fill
    if t[1].elements is not None:
        set_shape(t, broadcast_shapes(source.dims, t[1].elements))
    else:
        rank = max(source.rank, len(_requested(t[1])))
        dims = [*[1] * (rank - source.rank), *source.dims]
        set_shape(t, [size if isinstance(size, int) and size != 1 else None for size in dims])
    repeats_nothing = t.shape == (*[1] * (t.rank - source.rank), *source.dims)
    return _rearrange(t, t.dims) if repeats_nothing else None


@infers("Tile")
def _tile(t: Term) -> Term | None:
    t.computed_fill = t[0].fill
    require(len(counts := _requested(t["repeats"])) == t[0].rank)
    repeats = zip(t[0].dims, counts, strict=True)
    set_shape(t, [None if count is None else size * count for size, count in repeats])
    return t[0] if t.shape == t[0].shape else None


@infers("ConstantOfShape")
def _constant_of_shape(t: Term) -> None:
    value = t.get("value")
    t.dtype = DataType.FLOAT if value is None else value.dtype
    if value is None:
        t.computed_fill = 0.0
    elif t.dtype in FLOATS | EXACT and not isinstance(value, ExternalTensor):
        t.computed_fill = Term(t.value, dtype=t.dtype, tensor=value).fill
    set_shape(t, _requested(t[0]))


@infers("Range")
def _range(t: Term) -> None:
    set_shape(t, [None])
    require(all(len(operand.sizes) == 1 for operand in t.inputs))
    (start,), (limit,), (step,) = (operand.sizes for operand in t.inputs)
    count = divide(limit - start, step)
    if count is not None and is_natural(count):
        t.shape = (count,)


@infers("Concat")
def _concat(t: Term) -> Term | None:
    if len(t.inputs) == 1:
        return t[0]
    require(all(part and part.rank == t[0].rank for part in t.inputs))
    axis = t[0].axis(t.get("axis"))
    columns = list(zip(*(part.dims for part in t.inputs), strict=True))
    dims: list[Size | None] = [sizes[0] if len(set(sizes)) == 1 else None for sizes in columns]
    # The runtime lets an input that adds nothing have any other sizes. One that adds decides.
    dims = next(([*part.dims] for part in t.inputs if is_natural(part.dims[axis] - 1)), dims)
    dims[axis] = sum(columns[axis], start=0)
    set_shape(t, dims)
    if t.dtype in INTEGERS:
        t.elements = tuple(size for part in t.inputs for size in part.sizes)
    return None


def sizes_held_equal(t: Term) -> Iterator[tuple[Size, Size]]:
    """Pairs of sizes that must be equal for `t` to have a result."""
    if any(operand.shape is None for operand in t.inputs):
        return
    if t.op == "ScatterElements":
        yield from zip(t["indices"].dims, t["updates"].dims, strict=True)
    elif t.op == "Concat":
        axis = t.axis(t.get("axis"))
        for part in (x for x in t.inputs if is_natural(x.dims[axis] - 1)):
            yield from (
                pair for at, pair in enumerate(zip(t.dims, part.dims, strict=True)) if at != axis
            )


def _sliced(size: Size, start: Size, end: Size, step: Size) -> Size | None:
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
        return len(range(size)[start:end:step]) if isinstance(step, int) and step > 0 else None
    end = size if end in (TO_THE_END, _TO_THE_END_IN_INT32) else end
    in_order = all(map(is_natural, (start, end - start, size - end)))
    return end - start if step == 1 and in_order else None


@infers("Slice")
def _slice(t: Term) -> Term | None:
    source = t[0]
    t.computed_fill = source.computed_fill
    set_shape(t, [None] * source.rank)
    starts, ends = _requested(t["starts"]), _requested(t["ends"])
    axes = list(map(source.axis, t["axes"].ints if t["axes"] else range(len(starts))))
    steps = t["steps"].ints if t["steps"] else [1] * len(starts)
    require(len(starts) == len(ends) == len(axes) == len(steps))
    dims: list[Size | None] = list(source.dims)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        known = start is not None and end is not None
        dims[axis] = _sliced(source.dims[axis], start or 0, end or 0, step) if known else None
    set_shape(t, dims)
    if t.shape == source.shape:
        return source
    if source.elements is not None and steps[0] > 0:
        t.elements = source.elements[t["starts"].ints[0] : t["ends"].ints[0] : steps[0]]
    return None


@infers("Gather")
def _gather(t: Term) -> Term | None:
    source, indices = t.inputs
    axis = source.axis(t.get("axis"))
    t.shape = (*source.dims[:axis], *indices.dims, *source.dims[axis + 1 :])
    if source.elements is not None and t.rank < 2:
        require(all(-len(source.elements) <= at < len(source.elements) for at in indices.ints))
        t.elements = tuple(source.elements[index] for index in indices.ints)
    takes_all = source.rank > 1 and source.dims[axis] == 1 and indices.shape == ()
    return _rearrange(t, t.dims) if takes_all and indices.fill in (0, -1) else None


@infers("GatherBlockQuantized")
def _gather_block_quantized(t: Term) -> None:
    codes, t.dtype = t["data"], t["scales"].dtype
    dims, axis = list(codes.dims), codes.axis(t.get("gather_axis"))
    require(t.get("bits") > 0)
    dims[-1] *= 8 // t.get("bits") if codes.dtype == DataType.UINT8 else 1
    t.shape = (*dims[:axis], *t["indices"].dims, *dims[axis + 1 :])


@infers("GatherElements")
def _gather_elements(t: Term) -> None:
    t.shape = t["indices"].shape
    t["data"].axis(t.get("axis"))
    require(t.rank == t["data"].rank)


@infers("GatherND")
def _gather_nd(t: Term) -> None:
    require(t["indices"].rank > 0)
    *leading, depth = t["indices"].dims
    if isinstance(depth, int):
        require(t.get("batch_dims") + depth <= t["data"].rank)
        t.shape = (*leading, *t["data"].dims[t.get("batch_dims") + depth :])


@infers("Compress")
def _compress(t: Term) -> None:
    source, mask = t.inputs
    dims: list[Size | None] = [product(source.dims)] if t.get("axis") is None else [*source.dims]
    axis = 0 if t.get("axis") is None else source.axis(t.get("axis"))
    # All that one mask selects has one length, which is recorded where the mask can be seen.
    is_whole = mask.dims == (dims[axis],)
    dims[axis] = mask.true_count if is_whole else None
    set_shape(t, dims)
    if is_whole and mask.op and t.depth == mask.depth:
        mask.true_count = t.dims[axis]


@infers("ScatterElements")
def _scatter_elements(t: Term) -> None:
    t.shape = t["data"].shape
    require(len({len(x.shape) for x in t.inputs if x.shape is not None}) < 2)
    t.axis(t.get("axis"))


@infers("ScatterND")
def _scatter_nd(t: Term) -> None:
    t.shape = t["data"].shape
    require(t["indices"].rank > 0)
    depth = t["indices"].dims[-1]
    require(not isinstance(depth, int) or depth <= t.rank)
