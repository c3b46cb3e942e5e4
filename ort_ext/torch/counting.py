"""torch's operators that count, repeat and search, in time linear in their results."""

from typing import Any

import onnx_ir as ir
import torch
from onnxscript.function_libs.torch_lib.ops.core import aten_max, aten_remainder, aten_sort
from torch import Tensor

from ort_ext.schema import SCHEMAS
from ort_ext.torch.nodes import dims, dtype_of, ints, op, ours, scalar, translates
from ort_ext.torch.substitutes import substitutes

aten = torch.ops.aten
INT64 = ir.DataType.INT64


@translates(aten.repeat_interleave.Tensor)
def repeated_indices(repeats: ir.Value, output_size: Any = None) -> Any:
    return op.Cast(ours.RepeatIndices(repeats), to=dtype_of(repeats))


@translates(aten.repeat_interleave.self_Tensor, aten.repeat_interleave.self_int)
def repeat_interleave(
    self: ir.Value, repeats: Any, dim: int | None = None, output_size: Any = None
) -> Any:
    x, axis = (op.Reshape(self, [-1]), 0) if dim is None else (self, dim % len(dims(self)))
    counts = op.Expand(scalar(repeats, INT64), op.Shape(x, start=axis, end=axis + 1))
    return op.Gather(x, ours.RepeatIndices(counts), axis=axis)


@translates(aten.max.default)
def largest(self: ir.Value) -> Any:
    """torch refuses no ids at all. With -1 for those, `ids.max() + 1` still counts the segments."""
    if dtype_of(self) not in SCHEMAS["RepeatIndices"].types:
        return aten_max(self)
    return op.Where(
        op.Equal(op.Size(self), 0), scalar(-1, dtype_of(self)), op.ReduceMax(self, keepdims=0)
    )


@translates(aten.remainder.Scalar)
def remainder(self: ir.Value, other: Any) -> Any:
    """The divisor may be a dynamic size."""
    is_promoted = isinstance(other, float) and dtype_of(self).is_integer()
    dtype = ir.DataType.FLOAT if is_promoted else dtype_of(self)
    x = op.Cast(self, to=dtype)
    x.dtype = dtype
    return aten_remainder(x, scalar(other, dtype))


@translates(aten.sort.stable)
def stable_sort(
    self: ir.Value, stable: bool | None = None, dim: int = -1, descending: bool = False
) -> Any:
    """ONNX's TopK keeps equal elements in their order."""
    return aten_sort(self, dim, descending)


@substitutes(torch.take_along_dim, Tensor.take_along_dim)
def _take_along(x: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """torch's own fixes every size at the example's."""
    if dim is None:
        return x.flatten()[indices.flatten()]
    sizes = list(
        torch.broadcast_shapes(  # type: ignore[no-untyped-call]
            *((*t.shape[: dim % x.dim()], 1, *t.shape[dim % x.dim() + 1 :]) for t in (x, indices))
        )
    )
    sizes[dim] = -1
    return x.expand(sizes).gather(dim, indices.expand(sizes))


@translates(aten.bincount.default)
def bincount(self: ir.Value, weights: ir.Value | None = None, minlength: Any = 0) -> Any:
    ids = op.Cast(self, to=INT64)
    count = op.ReduceMax(
        op.Concat(op.Add(ids, 1), op.Reshape(scalar(minlength, INT64), [1]), axis=0)
    )
    if weights is None:
        return ours.SegmentReduce(op.Expand(ints([1]), op.Shape(ids)), ids, count)
    is_single = dtype_of(weights) == ir.DataType.FLOAT
    return ours.SegmentReduce(
        weights if is_single else op.Cast(weights, to=ir.DataType.DOUBLE), ids, count
    )


@translates(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    sorted_sequence: ir.Value,
    self: Any,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: ir.Value | None = None,
) -> Any:
    if not isinstance(self, ir.Value):
        self = scalar(self, own := ir.DataType.DOUBLE if isinstance(self, float) else INT64)
        self.dtype = own
    types = {dtype_of(sorted_sequence), dtype_of(self)}
    common = ir.DataType.DOUBLE if any(x.is_floating_point() for x in types) else INT64
    common = (
        dtype_of(self)
        if len(types) == 1 and dtype_of(self) in SCHEMAS["SearchSorted"].types
        else common
    )
    row = op.Cast(sorted_sequence, to=common)
    row = row if sorter is None else op.GatherElements(row, sorter, axis=-1)
    places = ours.SearchSorted(
        row, op.Cast(self, to=common), side=side or ("right" if right else "left")
    )
    return op.Cast(places, to=ir.DataType.INT32) if out_int32 else places


@translates(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(self: Any, boundaries: ir.Value, out_int32: bool = False, right: bool = False) -> Any:
    return searchsorted(boundaries, self, out_int32, right)


@substitutes(torch._convert_indices_from_coo_to_csr)
def bounds_of(ids: Tensor, size: Any, out_int32: bool = False) -> Tensor:
    """Where each segment starts among sorted ids, and where the last one ends."""
    return torch.searchsorted(ids, torch.arange(size + 1, device=ids.device), out_int32=out_int32)
