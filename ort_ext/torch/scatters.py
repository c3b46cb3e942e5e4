"""torch's scatters as ScatterReduce. The rewriter then absorbs zero bases, gathers and weights.

torch's many forms are brought to the few of ort_ext.lowering here, by the shapes that it traced.
"""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnxscript.function_libs.torch_lib.ops.core import aten_index_put, aten_select_scatter

from ort_ext import lowering
from ort_ext.torch.nodes import (
    RECORDER,
    dims,
    dtype_of,
    ints,
    inverse,
    op,
    scalar,
    to_front,
    translates,
    transpose,
)

aten = torch.ops.aten
INT64 = ir.DataType.INT64
REDUCTIONS = {"add": "sum", "multiply": "prod", "amin": "min", "amax": "max"}


def _options(reduce: str, include_self: bool, negative_ids: str = "error") -> dict[str, Any]:
    reduction = REDUCTIONS.get(reduce, reduce)
    return {"reduction": reduction, "include_self": int(include_self), "negative_ids": negative_ids}


def scatter_slices(
    base: ir.Value, axis: int, ids: ir.Value, data: ir.Value, options: dict[str, Any]
) -> Any:
    """Scatters whole slices along `axis`."""
    if axis == 0:
        return lowering.scatter_rows(RECORDER, base, ids, data, dtype_of(base), **options)
    return lowering.scatter_along(RECORDER, base, ids, data, dtype_of(base), axis=axis, **options)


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


@translates(aten.scatter_reduce.two)
def scatter_reduce(
    self: ir.Value, dim: int, index: ir.Value, src: ir.Value, reduce: str, include_self: bool = True
) -> Any:
    rank, options = len(dims(self)), _options(reduce, include_self)
    if 0 in dims(index):
        return op.Identity(self)
    if min(rank, len(dims(index)), len(dims(src))) == 0:  # torch reads a scalar as shape [1].
        ids, data = (op.Reshape(x, [-1]) for x in (index, src))
        data = leading_corner(data, op.Shape(ids), 1)
        return lowering.scatter_positions(RECORDER, self, ids, data, dtype_of(self), **options)

    axis = dim % rank
    if dims(src) != dims(index):
        src = leading_corner(src, op.Shape(index), rank)
    covers_rows = all(dims(index)[at] == dims(self)[at] for at in range(rank) if at != axis)
    if covers_rows and (ids := row_ids(index, axis)) is not None:
        return scatter_slices(self, axis, ids, src, options)
    if covers_rows:
        return lowering.scatter_along(
            RECORDER, self, index, src, dtype_of(self), axis=axis, **options
        )
    at = op.GatherElements(lowering.positions(RECORDER, self), index, axis=axis)
    return lowering.scatter_positions(RECORDER, self, at, src, dtype_of(self), **options)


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
    rank, options = len(dims(self)), _options(reduce, include_self)
    ids = index if dims(index) else op.Reshape(index, [1])
    if rank == 0 or not dims(source):
        data = op.Reshape(source, [-1])
        return lowering.scatter_positions(RECORDER, self, ids, data, dtype_of(self), **options)
    return scatter_slices(self, dim % rank, ids, source, options)


@translates(aten.select_scatter.default)
def select_scatter(self: ir.Value, src: ir.Value, dim: int, index: Any) -> Any:
    """`x[i] = y` as a concatenation, where torch scatters it one element at a time."""
    if not isinstance(index, int):
        return aten_select_scatter(self, src, dim, index)
    axes = ints([dim])
    before = op.Slice(self, ints([0]), ints([index]), axes)
    after = op.Slice(self, ints([index + 1 or 2**63 - 1]), ints([2**63 - 1]), axes)
    return op.Concat(before, op.Unsqueeze(op.Cast(src, to=dtype_of(self)), axes), after, axis=dim)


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
        sizes = [op.Squeeze(op.Shape(self, start=axis, end=axis + 1)) for axis in axes[1:]]
        ids = lowering.merged_coordinates(RECORDER, list(by_axis.values()), sizes)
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
    options = _options("sum", True, "wrap")
    out = lowering.scatter_rows(RECORDER, base, ids, data, dtype_of(self), **options)
    if len(axes) > 1:
        out = op.Reshape(out, op.Shape(moved), allowzero=1)
    return transpose(out, inverse(order))
