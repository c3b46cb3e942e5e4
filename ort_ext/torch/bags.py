"""torch's reductions over runs of rows, as EmbeddingBag."""

import math
import operator
from typing import Any

import onnx_ir as ir
import torch

from ort_ext.torch.nodes import arange, dims, dtype_of, ints, op, ours, scalar, translates

aten = torch.ops.aten
INT64 = ir.DataType.INT64
MODES = ("sum", "mean", "max")
PUBLIC_BAGS = (aten.embedding_bag.default, aten.embedding_bag.padding_idx)
PRIVATE_BAGS = (aten._embedding_bag.default, aten._embedding_bag_forward_only.default)


@translates(*PUBLIC_BAGS)
def embedding_bag(
    weight: ir.Value,
    indices: ir.Value,
    offsets: ir.Value,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: ir.Value | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    # torch's last bag runs on past the last offset, to the end of the indices. Only its quick sums
    # stop there, and their mean still divides by the longer count.
    is_quick = MODES[mode] != "max" and padding_idx is None and weight.dtype != ir.DataType.DOUBLE
    stops, starts = include_last_offset and is_quick, offsets
    if include_last_offset:
        starts = op.Slice(offsets, [0], [-1])
    divides_apart = stops and MODES[mode] == "mean"
    out = ours.EmbeddingBag(
        weight,
        indices,
        offsets if stops else starts,
        per_sample_weights,
        reduction="sum" if divides_apart else MODES[mode],
        include_last_offset=int(stops),
        padding_idx=padding_idx,
    )
    if divides_apart:
        bounds = op.Concat(op.Cast(starts, to=INT64), op.Shape(indices), axis=0)
        counts = op.Max(op.Sub(op.Slice(bounds, [1], [2**62]), op.Slice(bounds, [0], [-1])), 1)
        wide = ir.DataType.FLOAT
        means = op.Div(op.Cast(out, to=wide), op.Cast(op.Unsqueeze(counts, [1]), to=wide))
        out = op.Cast(means, to=dtype_of(weight))
    # Stand-ins for what torch saves for the backward pass; `check_bags` sees that none is read.
    return out, *(ints([]) for _ in range(3))


@translates(*PRIVATE_BAGS)
def private_embedding_bag(*arguments: Any) -> Any:
    """Here a negative padding_idx means that there is none."""
    has_padding = len(arguments) == 9 and arguments[8] >= 0
    return embedding_bag(*arguments[: 9 if has_padding else 8])


def check_bags(program: torch.export.ExportedProgram) -> None:
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            if node.target in PUBLIC_BAGS + PRIVATE_BAGS and any(
                user.target is operator.getitem and user.args[1] != 0 and user.users
                for user in node.users
            ):
                raise NotImplementedError(
                    "only the first result of torch.embedding_bag can be exported; "
                    "call torch.nn.functional.embedding_bag"
                )


@translates(aten.segment_reduce.default)
def segment_reduce(
    data: ir.Value,
    reduce: str,
    lengths: ir.Value | None = None,
    indices: ir.Value | None = None,
    offsets: ir.Value | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Any:
    given = offsets or lengths
    if given is None or indices is not None:
        raise NotImplementedError("torch.segment_reduce exports with lengths or offsets only")
    last = len(dims(given)) - 1  # The axes before this one are batch axes.
    reduction, dtype = {"amin": "min", "amax": "max"}.get(reduce, reduce), dtype_of(data)
    before = [0] * last + [1] + [0] * (last + 1)
    if offsets is None:
        bounds = op.Pad(op.CumSum(op.Cast(lengths, to=INT64), last), before)
    else:
        bounds = op.Cast(offsets, to=INT64)
    sizes = op.Sub(op.Slice(bounds, [1], [2**62], [last]), op.Slice(bounds, [0], [-1], [last]))

    # The batches are laid end to end. Rows outside the offsets form a first and a last bag in each.
    batch_shape, row_shape = op.Shape(data, end=last), op.Shape(data, start=last + 1)
    batches = op.ReduceProd(op.Concat(ints([1]), batch_shape, axis=0))
    length = op.Shape(data, start=last, end=last + 1)
    firsts = op.Reshape(arange(batches), op.Concat(batch_shape, ints([1]), axis=0), allowzero=1)
    starts = op.Add(op.Pad(bounds, before), op.Mul(firsts, length))
    rows = op.Mul(batches, length)
    out = ours.EmbeddingBag(
        op.Reshape(data, op.Concat(rows, row_shape, axis=0), allowzero=1) if last else data,
        arange(rows),
        op.Reshape(starts, [-1]),
        reduction="sum" if reduction == "mean" else reduction,
    )
    out = op.Reshape(out, op.Concat(op.Shape(starts), row_shape, axis=0), allowzero=1)
    out = op.Slice(out, [1], [-1], [last])

    if trailing := range(last + 1, len(dims(data))):
        sizes = op.Unsqueeze(sizes, ints(trailing))
    if reduction in ("min", "max"):
        empty = scalar(math.inf if reduction == "min" else -math.inf, dtype)
        out = op.Where(op.Equal(sizes, 0), empty, out)
    if initial is not None:
        combine = {"min": op.Min, "max": op.Max, "prod": op.Mul}.get(reduction, op.Add)
        out = combine(out, scalar(initial, dtype))
        sizes = op.Max(sizes, 1)
    return op.Div(out, op.Cast(sizes, to=dtype)) if reduction == "mean" else out
