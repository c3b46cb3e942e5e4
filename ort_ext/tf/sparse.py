"""TensorFlow's sparse and ragged ops, and some gradients, in time linear in their entries."""

from collections.abc import Sequence
from typing import Any

from onnx_ir import DataType

from ort_ext.expansions.expr import INT64, Expr, concat, full, maximum, minimum, op, require, where
from ort_ext.schema import SCHEMAS
from ort_ext.tf.formulas import Given, formula


def _reduce(data: Expr, ids: Expr, count: Expr, *more: Expr, reduction: str = "sum") -> Expr:
    """`more` are the indices and the weights."""
    wide = data if data.dtype in SCHEMAS["SegmentReduce"].types else data.cast(INT64)
    return op("SegmentReduce", wide, ids, count, *more, is_ours=True, reduction=reduction).cast(
        data.dtype
    )


def _at(x: Expr, place: int, axis: int = 0) -> Expr:
    return op("Gather", x, x.body.constant(place, INT64), axis=axis)


def _column(indices: Expr, place: int) -> Expr:
    return _at(op("Transpose", indices), place).cast(INT64)


def _counting(count: Expr) -> Expr:
    return op("Range", 0, count.reshape([]), 1)


def _lengths(ids: Expr, count: Expr) -> Expr:
    return _reduce(full(ids.shape, 1, INT64), ids, count)


def _rank_of(shape: Given, indices: Given) -> int:
    rank = max((shape.dims or [-1])[0], (indices.dims or [-1])[-1])
    require(rank >= 0, "the rank of the sparse tensor is unknown")
    return rank


def _merged(indices: Expr, shape: Expr, axes: Sequence[int]) -> tuple[Expr, Expr]:
    """Each entry's place among those along `axes`, and the number of places."""
    ids, count = full(indices.shape.slice([0], [1]), 0, INT64), shape.body.constant(1, INT64)
    for axis in axes:
        size, own = _at(shape, axis), _column(indices, axis)
        ids, count = (own, size) if axis == axes[0] else (ids * size + own, count * size)
    return ids, count


def _split(ids: Expr, sizes: Sequence[Expr]) -> Expr:
    """The coordinates that `_merged` took."""
    columns = []
    for size in sizes[:0:-1]:
        columns.append(op("Mod", ids, maximum(size, 1)))
        ids = ids / maximum(size, 1)
    return op("Concat", *(op("Unsqueeze", x, [1]) for x in [ids, *columns[::-1]]), axis=1)


@formula("SparseTensorDenseMatMul")
def sparse_product(
    indices: Given,
    values: Given,
    shape: Given,
    dense: Given,
    adjoint_a: int = 0,
    adjoint_b: int = 0,
) -> Expr:
    rows, columns = _column(indices, adjoint_a), _column(indices, 1 - adjoint_a)
    table = op("Transpose", dense) if adjoint_b else dense
    return _reduce(table, rows, _at(shape, adjoint_a), columns, values)


@formula("SparseReduceSum", reduction="sum", is_sparse=False)
@formula("SparseReduceMax", reduction="max", is_sparse=False)
@formula("SparseReduceSumSparse", reduction="sum", is_sparse=True)
@formula("SparseReduceMaxSparse", reduction="max", is_sparse=True)
def sparse_reduce(
    indices: Given,
    values: Given,
    shape: Given,
    axes: Given,
    reduction: str,
    is_sparse: bool,
    keep_dims: int = 0,
) -> Expr | tuple[Expr, ...]:
    require(axes.content is not None, "its axes must be a constant")
    rank = _rank_of(shape, indices)
    reduced = {axis % rank for axis in (axes.content if axes.dims else [axes.content])}
    kept = [axis for axis in range(rank) if axis not in reduced]
    ids, count = _merged(indices, shape, kept)
    one = shape.body.constant(1, INT64)
    sizes = [
        one if axis in reduced else _at(shape, axis)
        for axis in (range(rank) if keep_dims else kept)
    ]
    result_shape = concat(shape.slice([0], [0]), *(size.reshape([1]) for size in sizes))
    if not is_sparse:
        return _reduce(values, ids, count, reduction=reduction).reshape(result_shape)
    used, _, places = _unique(ids)
    coordinates = _split(used, sizes) if sizes else full(concat(used.shape, [0]), 0, INT64)
    return coordinates, _reduce(values, places, used.shape, reduction=reduction), result_shape


def _unique(ids: Expr) -> list[Expr]:
    """The ids in order, where each first occurs, and the place of each given one among them."""
    outputs = op("Unique", ids, outputs=3).value.producer().outputs  # type: ignore[union-attr]
    return [Expr(ids.body, x, INT64 if at else ids.dtype) for at, x in enumerate(outputs)]


@formula("SparseSoftmax")
def sparse_softmax(indices: Given, values: Given, shape: Given) -> Expr:
    ids, count = _merged(indices, shape, range(_rank_of(shape, indices) - 1))
    return op("SegmentSoftmax", values, ids, count, is_ours=True)


@formula("Bincount", "DenseBincount")
def bincount(values: Given, size: Given, weights: Given, binary_output: int = 0) -> Expr:
    """Values from `size` on are counted in a spare bin."""
    require(values.dims is not None, "the rank of its values is unknown")
    bins = size.cast(INT64).reshape([1])
    ids, is_weighted = minimum(values.cast(INT64), bins), weights.dims != [0]
    each = weights if is_weighted and not binary_output else full(values.shape, 1, weights.dtype)
    reduction = "max" if binary_output else "sum"
    if len(values.dims or ()) < 2:
        return _reduce(each.reshape([-1]), ids.reshape([-1]), bins + 1, reduction=reduction).slice(
            [0], bins
        )
    rows = values.shape.slice([0], [1])
    ids = where(ids < 0, ids, ids + op("Unsqueeze", _counting(rows), [1]) * (bins + 1))
    counts = _reduce(each, ids, rows * (bins + 1), reduction=reduction).reshape(rows, bins + 1)
    return op("Slice", counts, [0], bins, [1])


def _filled(rows: Expr, count: Expr, values: Expr, default: Expr) -> tuple[Expr, ...]:
    """With an entry for each empty row: the rows, the values, which rows were empty, each old
    entry's new place, and each new entry's old one."""
    is_empty = _lengths(rows, count).equals(0)
    added = op("Squeeze", op("NonZero", is_empty, dtype=INT64), [0])
    sorted_rows = op("SortSegments", concat(rows, added), count, is_ours=True, outputs=2)
    order = Expr(rows.body, sorted_rows.value.producer().outputs[1], INT64)  # type: ignore[union-attr]
    sorted_rows.dtype = DataType.INT32
    old = minimum(order, rows.shape)
    places = op("ScatterElements", order, order, _counting(order.shape)).slice([0], rows.shape)
    values = op("GatherElements", concat(values, default.reshape([1])), old)
    return sorted_rows.cast(INT64), values, is_empty, places, old


@formula("RaggedFillEmptyRows")
def ragged_fill_empty_rows(
    rows: Given, values: Given, count: Given, default: Given
) -> tuple[Expr, ...]:
    return _filled(rows, count, values, default)[:4]


@formula("SparseFillEmptyRows")
def sparse_fill_empty_rows(
    indices: Given, values: Given, shape: Given, default: Given
) -> tuple[Expr, ...]:
    rows, *results, old = _filled(_column(indices, 0), _at(shape, 0), values, default)
    others = (
        op("GatherElements", concat(_column(indices, axis), [0]), old)
        for axis in range(1, _rank_of(shape, indices))
    )
    return op("Concat", *(op("Unsqueeze", x, [1]) for x in (rows, *others)), axis=1), *results


@formula("SparseReshape")
def sparse_reshape(indices: Given, shape: Given, wanted: Given) -> tuple[Expr, Expr]:
    require(wanted.dims is not None and wanted.dims[0] > 0, "the new rank is unknown")
    ids, count = _merged(indices, shape, range(_rank_of(shape, indices)))
    others = abs(wanted).reduce("Prod", 0)
    sizes = where(wanted < 0, count / maximum(others, 1), wanted)
    return _split(ids, [_at(sizes, axis) for axis in range((wanted.dims or [0])[0])]), sizes


@formula("RaggedTensorToTensor")
def ragged_to_tensor(
    shape: Given, values: Given, default: Given, *partitions: Given, row_partition_types: list[str]
) -> Expr:
    """Each level turns the places of rows into those of their entries, with one more for none."""
    require(values.dims is not None, "the rank of its values is unknown")
    levels, count = [], None
    for kind, given in zip(row_partition_types, partitions, strict=True):
        vector = given.cast(INT64)
        if kind == "VALUE_ROWIDS":
            require(count is not None, "its first partition has no number of rows")
            levels.append(op("CumSum", concat([0], _lengths(vector, count or vector)), [0]))
        elif kind == "ROW_SPLITS":
            levels.append(vector)
        count = vector.reshape([1]) if kind == "FIRST_DIM_SIZE" else levels[-1].slice([-1])
    rank = len(levels) + len(values.dims or ())
    wanted = op("Expand", shape.cast(INT64), [rank])

    def size(axis: int, own: Expr) -> Expr:
        given = wanted.slice([axis], [axis + 1])
        return where(given < 0, own, given)

    rows = levels[0].shape - 1
    places = minimum(_counting(size(0, rows)), rows)
    for axis, splits in enumerate(levels, 1):
        total, lengths = (
            splits.slice([-1]),
            concat(splits.slice([1]) - splits.slice([0], [-1]), [0]),
        )
        steps = _counting(size(axis, lengths.reduce("Max", 0)))
        starts, own = (op("Unsqueeze", op("Gather", x, places), [-1]) for x in (splits, lengths))
        places = where(steps < own, starts + steps, total)
    padded = concat(
        values.slice([0], total), op("Expand", default, concat([1], values.shape.slice([1])))
    )
    if rank > len(levels) + 1:
        return op("Gather", padded, places)
    return op("GatherElements", padded, places.reshape([-1])).reshape(places.shape)


def _sparse_segment_gradient(slope: Expr, rows: Expr, ids: Expr, count: Expr, power: float) -> Expr:
    if not power:
        return _reduce(slope, rows, count, ids)
    lengths = _lengths(ids, slope.shape.slice([0], [1])).cast(slope.widen().dtype)
    shares = (1 / (lengths if power == 1 else op("Sqrt", lengths))).cast(slope.dtype)
    return _reduce(slope, rows, count, ids, op("GatherElements", shares, ids))


def _gradient_by_row(slope: Expr, rows: Expr, ids: Expr, _: Expr, power: float) -> Any:
    used, _, places = _unique(rows.cast(INT64))
    return _sparse_segment_gradient(slope, places, ids, used.shape, power), used.cast(rows.dtype)


for _kind, _power in {"Sum": 0, "Mean": 1, "SqrtN": 0.5}.items():
    formula(f"SparseSegment{_kind}Grad", power=_power)(_sparse_segment_gradient)
    formula(f"SparseSegment{_kind}GradV2", power=_power)(_gradient_by_row)


@formula("BroadcastGradientArgs")
def broadcast_axes(first: Given, second: Given) -> tuple[Expr, ...]:
    """The axes along which each of two shapes is stretched to the other."""
    rank = maximum(first.shape, second.shape)
    a, b = (concat(full(rank - x.shape, 1, INT64), x.cast(INT64)) for x in (first, second))
    stretched = (
        x.equals(1) & ~y.equals(1) | (_counting(rank) < rank - own.shape)
        for x, y, own in [(a, b, first), (b, a, second)]
    )
    return tuple(
        op("Squeeze", op("NonZero", x, dtype=INT64), [0]).cast(first.dtype) for x in stretched
    )
