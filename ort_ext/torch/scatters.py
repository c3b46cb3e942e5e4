"""torch's scatters as ScatterReduce. The rewriter then absorbs zero bases, gathers and weights.

ScatterReduce works along axis 0, so an index that picks whole rows has its axis moved there. One
that picks single elements becomes positions in the flattened tensor.
"""

import functools
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnxscript.function_libs.torch_lib.ops.core import aten_index_put

from ort_ext.schema import SCHEMAS
from ort_ext.torch.nodes import (
    arange,
    dims,
    dtype_of,
    ints,
    inverse,
    op,
    ours,
    scalar,
    to_front,
    translates,
    transpose,
)

aten = torch.ops.aten
INT64 = ir.DataType.INT64
REDUCTIONS = {"add": "sum", "multiply": "prod", "amin": "min", "amax": "max"}


def scatter_rows(
    base: ir.Value,
    ids: ir.Value,
    data: ir.Value,
    dtype: ir.DataType,
    reduce: str,
    include_self: bool = True,
    negative_ids: str = "error",
) -> Any:
    reduction = REDUCTIONS.get(reduce, reduce)
    scatter = functools.partial(
        ours.ScatterReduce, include_self=int(include_self), negative_ids=negative_ids
    )
    if reduction == "mean" and not dtype.is_floating_point():
        # torch rounds an integer mean down, and ScatterReduce toward zero.
        total = scatter_rows(base, ids, data, dtype, "sum", include_self, negative_ids)
        total = op.Cast(total, to=INT64)
        count = scatter(op.Expand(1, op.Shape(base)), ids, op.Expand(1, op.Shape(data)))
        return op.Cast(op.Div(op.Sub(total, op.Mod(total, count)), count), to=dtype)
    if dtype in SCHEMAS["ScatterReduce"].types:
        return scatter(base, ids, data, reduction=reduction)
    wide = scatter(op.Cast(base, to=INT64), ids, op.Cast(data, to=INT64), reduction=reduction)
    return op.Cast(wide, to=dtype)


def row_ids(index: ir.Value, axis: int) -> ir.Value | None:
    """The vector that `index` repeats along its other axes, where the graph shows that it does."""
    wanted = [size if at == axis else 1 for at, size in enumerate(dims(index))]
    source = index
    while source.shape is None or [1] * (len(wanted) - len(source.shape)) + dims(source) != wanted:
        node = source.producer()
        if not node or node.op_type not in ("Expand", "Tile", "Identity") or not node.inputs[0]:
            return None
        source = node.inputs[0]
    return source if len(source.shape) == 1 else op.Reshape(source, [-1])


def leading_corner(x: ir.Value, shape: ir.Value, rank: int) -> Any:
    return op.Slice(x, ints([0] * rank), shape)


def element_ids(x: ir.Value, dim: int, index: ir.Value) -> Any:
    """The positions in the flattened `x` of the elements that `index` names along axis `dim`."""
    rank = len(dims(x))
    others, stride = scalar(0, INT64), scalar(1, INT64)
    for axis in reversed(range(rank)):
        size = op.Shape(x, start=axis, end=axis + 1)
        steps = op.Mul(arange(size), stride)
        stride = op.Mul(stride, size)
        if axis == dim:
            # Unlike a product, a lookup refuses an index that would spill over or overflow.
            along = op.GatherElements(steps, op.Reshape(index, [-1]))
        else:
            others = op.Add(
                others, op.Unsqueeze(steps, ints([a for a in range(rank) if a != axis]))
            )
    shape = op.Shape(index)
    return op.Add(op.Reshape(along, shape, allowzero=1), leading_corner(others, shape, rank))


@translates(aten.scatter_reduce.two)
def scatter_reduce(
    self: ir.Value, dim: int, index: ir.Value, src: ir.Value, reduce: str, include_self: bool = True
) -> Any:
    dtype, rank = dtype_of(self), len(dims(self))
    if 0 in dims(index):
        return op.Identity(self)
    if min(rank, len(dims(index)), len(dims(src))) == 0:  # torch reads a scalar as shape [1].
        base, ids, data = (op.Reshape(x, [-1]) for x in (self, index, src))
        data = leading_corner(data, op.Shape(ids), 1)
        out = scatter_rows(base, ids, data, dtype, reduce, include_self)
        return op.Reshape(out, op.Shape(self))

    order = to_front([dim % rank], rank)
    if dims(src) != dims(index):
        src = leading_corner(src, op.Shape(index), rank)
    covers_rows = all(dims(index)[axis] == dims(self)[axis] for axis in order[1:])
    if covers_rows and (ids := row_ids(index, order[0])) is not None:
        base, data = transpose(self, order), transpose(src, order)
        return transpose(scatter_rows(base, ids, data, dtype, reduce, include_self), inverse(order))
    ids = element_ids(self, order[0], index)
    out = scatter_rows(op.Reshape(self, [-1]), ids, src, dtype, reduce, include_self)
    return op.Reshape(out, op.Shape(self), allowzero=1)


@translates(aten.scatter_add.default, aten.scatter.reduce)
def scatter_add(
    self: ir.Value, dim: int, index: ir.Value, src: ir.Value, reduce: str = "sum"
) -> Any:
    return scatter_reduce(self, dim, index, src, reduce)


@translates(aten.scatter.value_reduce)
def scatter_value(self: ir.Value, dim: int, index: ir.Value, value: float, reduce: str) -> Any:
    src = op.Expand(scalar(value, dtype_of(self)), op.Shape(index))
    src.shape = index.shape
    return scatter_reduce(self, dim, index, src, reduce)


@translates(aten.index_reduce.default)
def index_reduce(
    self: ir.Value,
    dim: int,
    index: ir.Value,
    source: ir.Value,
    reduce: str,
    include_self: bool = True,
) -> Any:
    dtype, rank = dtype_of(self), len(dims(self))
    ids = index if dims(index) else op.Reshape(index, [1])
    if rank == 0 or not dims(source):
        base, data = op.Reshape(self, [-1]), op.Reshape(source, [-1])
        out = scatter_rows(base, ids, data, dtype, reduce, include_self)
        return op.Reshape(out, op.Shape(self))
    order = to_front([dim % rank], rank)
    base, data = transpose(self, order), transpose(source, order)
    return transpose(scatter_rows(base, ids, data, dtype, reduce, include_self), inverse(order))


@translates(aten.index_add.default)
def index_add(self: ir.Value, dim: int, index: ir.Value, source: ir.Value, alpha: Any = 1) -> Any:
    if isinstance(alpha, ir.Value) or alpha != 1:
        shape = source.shape
        source = op.Mul(source, scalar(alpha, dtype_of(self)))
        source.shape = shape
    return index_reduce(self, dim, index, source, "sum")


def index_tensors(indices: Sequence[ir.Value | None]) -> dict[int, ir.Value]:
    """The integer index of each indexed axis. A mask indexes as many axes as it has."""
    by_axis, axis = {}, 0
    for index in indices:
        if index is None:
            axis += 1
        elif index.dtype in (ir.DataType.BOOL, ir.DataType.UINT8):
            positions = op.NonZero(index)
            for row in range(len(dims(index))):
                by_axis[axis] = op.Gather(positions, row)
                by_axis[axis].shape = ir.Shape([None])
                axis += 1
        else:
            by_axis[axis] = index
            axis += 1
    return by_axis


@translates(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(
    self: ir.Value, indices: Sequence[ir.Value | None], values: ir.Value, accumulate: bool = False
) -> Any:
    if not accumulate:
        return aten_index_put(self, indices, values)
    by_axis = index_tensors(indices)
    axes = list(by_axis)
    order = to_front(axes, len(dims(self)))
    moved = transpose(self, order)
    row_shape = op.Shape(moved, start=len(axes))
    if len(axes) == 1:
        base, ids = moved, by_axis[axes[0]]
    else:
        ids = scalar(0, INT64)
        for axis, index in by_axis.items():
            size = op.Squeeze(op.Shape(self, start=axis, end=axis + 1))
            # Gather wraps negative indices, and refuses those that would spill into a neighbour.
            ids = op.Add(op.Mul(ids, size), op.Gather(arange(size), index))
        rows = op.ReduceProd(op.Shape(moved, end=len(axes)))
        base = op.Reshape(moved, op.Concat(rows, row_shape, axis=0), allowzero=1)

    # In `values`, the index's axes stand where the indexed ones did if those are adjacent.
    ids_rank = max(len(dims(index)) for index in by_axis.values())
    first = axes[0] if axes[-1] - axes[0] + 1 == len(axes) else 0
    rank = ids_rank + len(order) - len(axes)
    missing = rank - len(dims(values))
    data = op.Unsqueeze(values, ints(range(missing))) if missing else values
    data = transpose(data, to_front(range(first, first + ids_rank), rank))
    if axes != [0] or ids is not indices[0] or dims(values) != dims(ids) + dims(self)[1:]:
        data = op.Expand(data, op.Concat(op.Shape(ids), row_shape, axis=0))
    out = scatter_rows(base, ids, data, dtype_of(self), "sum", negative_ids="wrap")
    if len(axes) > 1:
        out = op.Reshape(out, op.Shape(moved), allowzero=1)
    return transpose(out, inverse(order))
