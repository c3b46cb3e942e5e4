"""Any scatter as our ScatterReduce, which takes whole rows along axis 0, or as ScatterAlong.

The optimizer and the PyTorch exporter both lower through these, each with its own builder. A size
is passed as an int64 vector of one element.
"""

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

from onnx_ir import DataType

from ort_ext.schema import SCHEMAS

V = TypeVar("V")


class Builder(Protocol[V]):
    def op(self, op_type: str, *inputs: V, **attributes: Any) -> V: ...
    def ours(self, op_type: str, *inputs: V, **attributes: Any) -> V: ...
    def constant(self, content: Any, dtype: DataType = DataType.INT64) -> V: ...


def _scatter(
    op_type: str, b: Builder[V], base: V, ids: V, data: V, dtype: DataType, **options: Any
) -> V:
    """That operator with `options` as its attributes, for any type, and as torch rounds."""

    def widened(value: V) -> V:
        return b.op("Cast", value, to=int(DataType.INT64))

    def ones_like(value: V) -> V:
        return b.op("Expand", b.constant(1), b.op("Shape", value))

    if options["reduction"] == "mean" and not dtype.is_floating_point():
        # torch rounds an integer mean down, and ScatterReduce toward zero.
        options["reduction"] = "sum"
        total = widened(_scatter(op_type, b, base, ids, data, dtype, **options))
        count = b.ours(op_type, ones_like(base), ids, ones_like(data), **options)
        wide = b.op("Div", b.op("Sub", total, b.op("Mod", total, count)), count)
    elif dtype in SCHEMAS[op_type].types:
        return b.ours(op_type, base, ids, data, **options)
    else:
        wide = b.ours(op_type, widened(base), ids, widened(data), **options)
    return b.op("Cast", wide, to=int(dtype))


def scatter_rows(b: Builder[V], base: V, ids: V, data: V, dtype: DataType, **options: Any) -> V:
    return _scatter("ScatterReduce", b, base, ids, data, dtype, **options)


def scatter_along(b: Builder[V], base: V, index: V, data: V, dtype: DataType, **options: Any) -> V:
    return _scatter("ScatterAlong", b, base, index, data, dtype, **options)


def counting(b: Builder[V], size: V) -> V:
    """0, 1, ... up to `size`."""
    return b.op("Range", b.constant(0), b.op("Squeeze", size), b.constant(1))


def merged_index(b: Builder[V], outer: V, inner: V, size: V) -> V:
    """Element `[outer, inner]` as one index, where `inner` runs along an axis of `size`."""
    # Gathering from a range wraps negative indices and refuses those out of bounds.
    return b.op("Add", b.op("Mul", outer, size), b.op("Gather", counting(b, size), inner))


def in_every_block(b: Builder[V], ids: V, blocks: V, size: V) -> V:
    """The ids along an axis of `size`, repeated for each of the `blocks` before it, once merged.

    Merging the leading axes is free, where moving the axis to the front would copy the base.
    """
    column = b.op("Unsqueeze", counting(b, blocks), b.constant([1]))
    return b.op("Reshape", merged_index(b, column, ids, size), b.constant([-1]))


def merged_coordinates(b: Builder[V], coordinates: Sequence[V], later_sizes: Sequence[V]) -> V:
    """Coordinates along the leading axes as one index, for a scatter that wraps negative ids."""
    # Unless it overflows, a first coordinate that is out of range or negative makes the index so.
    # The bounds fit int32, beyond which Clip compares wrongly in ONNX Runtime 1.24.
    first = b.op("Cast", coordinates[0], to=int(DataType.INT64))
    merged = b.op("Clip", first, b.constant(-(2**31)), b.constant(2**31 - 1))
    for coordinate, size in zip(coordinates[1:], later_sizes, strict=True):
        merged = merged_index(b, merged, coordinate, size)
    return merged


def positions(b: Builder[V], base: V) -> V:
    """Each element's position in the flattened `base`. Gathering from it flattens any index."""
    numbers = b.op("Range", b.constant(0), b.op("Size", base), b.constant(1))
    return b.op("Reshape", numbers, b.op("Shape", base), allowzero=1)


def scatter_positions(b: Builder[V], base: V, at: V, data: V, dtype: DataType, **options: Any) -> V:
    """Scatters single elements to positions `at` of the flattened `base`."""
    flat = b.op("Reshape", base, b.constant([-1]))
    result = scatter_rows(b, flat, at, data, dtype, **options)
    return b.op("Reshape", result, b.op("Shape", base), allowzero=1)
