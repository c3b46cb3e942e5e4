"""A builder for each operator. Written by tools/generate.py from the schemas."""

from collections.abc import Sequence
from typing import Literal

from onnx import NodeProto

from ort_ext.ops.node import make_node

__all__ = [
    "bias_add",
    "dense_update",
    "elu",
    "elu_grad",
    "embedding_bag",
    "farthest_points",
    "group_by_window",
    "hard_shrink",
    "hard_shrink_grad",
    "hard_sigmoid",
    "hard_sigmoid_grad",
    "in_top_k",
    "lisht",
    "lisht_grad",
    "mish",
    "mish_grad",
    "neighbours",
    "padded_bag",
    "pairwise_dot",
    "quantized_add",
    "quantized_bag",
    "rational_tanh",
    "rational_tanh_grad",
    "rectified_tanh",
    "rectified_tanh_grad",
    "relu",
    "relu6",
    "relu6_grad",
    "relu_grad",
    "repeat_indices",
    "row_program",
    "scatter_along",
    "scatter_reduce",
    "search_sorted",
    "segment_reduce",
    "segment_softmax",
    "selu",
    "selu_grad",
    "snake",
    "snake_grad",
    "soft_shrink",
    "soft_shrink_grad",
    "softplus",
    "softplus_grad",
    "sort_segments",
    "sparsemax",
    "sparsemax_grad",
    "tanh_shrink",
    "tanh_shrink_grad",
]


def segment_reduce(
    data: str,
    segment_ids: str,
    out: str,
    *,
    num_segments: str | None = None,
    indices: str | None = None,
    weights: str | None = None,
    reduction: Literal["sum", "prod", "min", "max", "mean", "sqrt_n"] = "sum",
    negative_ids: Literal["error", "drop", "wrap"] = "error",
    empty: Literal["zero", "extreme"] = "zero",
    name: str | None = None,
) -> NodeProto:
    """Reduces message e, which is data[e] or data[indices[e]] times weights[e], into row
    segment_ids[e] of the output. The ids may come in any order."""
    return make_node(
        "SegmentReduce",
        [data, segment_ids, num_segments, indices, weights],
        [out],
        name,
        reduction=reduction,
        negative_ids=negative_ids,
        empty=empty,
    )


def scatter_reduce(
    base: str,
    segment_ids: str,
    data: str,
    out: str,
    *,
    indices: str | None = None,
    weights: str | None = None,
    reduction: Literal["sum", "prod", "min", "max", "mean"] = "sum",
    include_self: int = 1,
    negative_ids: Literal["error", "drop", "wrap"] = "error",
    name: str | None = None,
) -> NodeProto:
    """SegmentReduce into a copy of base. A row that gets no message keeps its value; with
    include_self it also takes part in its own reduction."""
    return make_node(
        "ScatterReduce",
        [base, segment_ids, data, indices, weights],
        [out],
        name,
        reduction=reduction,
        include_self=include_self,
        negative_ids=negative_ids,
    )


def embedding_bag(
    table: str,
    indices: str,
    offsets: str,
    out: str,
    *,
    weights: str | None = None,
    reduction: Literal["sum", "prod", "min", "max", "mean", "sqrt_n"] = "sum",
    include_last_offset: int = 0,
    padding_idx: int | None = None,
    name: str | None = None,
) -> NodeProto:
    """Reduces the rows of table that each bag names. Bag b starts at indices[offsets[b]];
    entries equal to padding_idx are skipped."""
    return make_node(
        "EmbeddingBag",
        [table, indices, offsets, weights],
        [out],
        name,
        reduction=reduction,
        include_last_offset=include_last_offset,
        padding_idx=padding_idx,
    )


def padded_bag(
    table: str,
    indices: str,
    out: str,
    *,
    weights: str | None = None,
    reduction: Literal["sum", "mean", "min", "max"] = "sum",
    name: str | None = None,
) -> NodeProto:
    """Reduces the rows of table that the last axis of indices names. A weight of 0 masks padding
    in a sum."""
    return make_node("PaddedBag", [table, indices, weights], [out], name, reduction=reduction)


def quantized_bag(
    table: str,
    indices: str,
    out: str,
    *,
    offsets: str | None = None,
    weights: str | None = None,
    scales: str | None = None,
    zero_points: str | None = None,
    reduction: Literal["sum", "mean", "min", "max"] = "sum",
    include_last_offset: int = 0,
    padding_idx: int | None = None,
    format: Literal["plain", "uint4", "int4", "fused8", "fused4"] = "plain",
    block_size: int = 0,
    name: str | None = None,
) -> NodeProto:
    """EmbeddingBag, or PaddedBag if there are no offsets, on a table of 4-bit, 8-bit or float16
    rows. The output is float32."""
    return make_node(
        "QuantizedBag",
        [table, indices, offsets, weights, scales, zero_points],
        [out],
        name,
        reduction=reduction,
        include_last_offset=include_last_offset,
        padding_idx=padding_idx,
        format=format,
        block_size=block_size,
    )


def segment_softmax(
    scores: str,
    segment_ids: str,
    out: str,
    *,
    num_segments: str | None = None,
    negative_ids: Literal["error", "drop", "wrap"] = "error",
    name: str | None = None,
) -> NodeProto:
    """Softmax over the rows of each segment, column by column. -inf masks a score, and a dropped
    row gives 0."""
    return make_node(
        "SegmentSoftmax",
        [scores, segment_ids, num_segments],
        [out],
        name,
        negative_ids=negative_ids,
    )


def sort_segments(
    segment_ids: str,
    sorted_ids: str,
    order: str,
    *,
    num_segments: str | None = None,
    indices: str | None = None,
    negative_ids: Literal["error", "drop", "wrap"] = "error",
    name: str | None = None,
) -> NodeProto:
    """Sorts messages stably by segment, once for several reductions. The order names each by its
    position, or by its element of indices."""
    return make_node(
        "SortSegments",
        [segment_ids, num_segments, indices],
        [sorted_ids, order],
        name,
        negative_ids=negative_ids,
    )


def neighbours(
    points: str,
    query_ids: str,
    point_ids: str,
    *,
    point_batch: str | None = None,
    radius: str | None = None,
    queries: str | None = None,
    query_batch: str | None = None,
    k: int,
    exclude_self: int = 0,
    name: str | None = None,
) -> NodeProto:
    """For each query, the k nearest points of its cloud that lie within the radius, nearest
    first. Without queries, the points are the queries."""
    return make_node(
        "Neighbours",
        [points, point_batch, radius, queries, query_batch],
        [query_ids, point_ids],
        name,
        k=k,
        exclude_self=exclude_self,
    )


def farthest_points(
    points: str,
    point_ids: str,
    *,
    batch: str | None = None,
    ratio: str | None = None,
    count: int | None = None,
    name: str | None = None,
) -> NodeProto:
    """Samples each cloud: its first point, and then always the one that is farthest from those
    taken."""
    return make_node("FarthestPoints", [points, batch, ratio], [point_ids], name, count=count)


def lisht(x: str, y: str, *, name: str | None = None) -> NodeProto:
    """y = x tanh(x)."""
    return make_node("Lisht", [x], [y], name)


def lisht_grad(dy: str, x: str, dx: str, *, name: str | None = None) -> NodeProto:
    """dx = dy times the slope of Lisht, given its input x."""
    return make_node("LishtGrad", [dy, x], [dx], name)


def selu(x: str, y: str, *, name: str | None = None) -> NodeProto:
    """y = 1.0507 x, or 1.7581 (exp(x) - 1) for x < 0."""
    return make_node("Selu", [x], [y], name)


def selu_grad(dy: str, y: str, dx: str, *, name: str | None = None) -> NodeProto:
    """dx = dy times the slope of Selu, given its output y."""
    return make_node("SeluGrad", [dy, y], [dx], name)


def elu(x: str, y: str, *, alpha: float = 1.0, name: str | None = None) -> NodeProto:
    """y = x, or alpha (exp(x) - 1) for x < 0."""
    return make_node("Elu", [x], [y], name, alpha=alpha)


def elu_grad(dy: str, y: str, dx: str, *, alpha: float = 1.0, name: str | None = None) -> NodeProto:
    """dx = dy times the slope of Elu, given its output y."""
    return make_node("EluGrad", [dy, y], [dx], name, alpha=alpha)


def relu(x: str, y: str, *, name: str | None = None) -> NodeProto:
    """y = max(x, 0)."""
    return make_node("Relu", [x], [y], name)


def relu_grad(dy: str, x: str, dx: str, *, name: str | None = None) -> NodeProto:
    """dx = dy times the slope of Relu, given its input x."""
    return make_node("ReluGrad", [dy, x], [dx], name)


def relu6(x: str, y: str, *, name: str | None = None) -> NodeProto:
    """y = x clamped to [0, 6]."""
    return make_node("Relu6", [x], [y], name)


def relu6_grad(dy: str, x: str, dx: str, *, name: str | None = None) -> NodeProto:
    """dx = dy times the slope of Relu6, given its input x."""
    return make_node("Relu6Grad", [dy, x], [dx], name)


def hard_sigmoid(
    x: str,
    y: str,
    *,
    alpha: float = 0.2,
    beta: float = 0.5,
    name: str | None = None,
) -> NodeProto:
    """y = alpha x + beta clamped to [0, 1]."""
    return make_node("HardSigmoid", [x], [y], name, alpha=alpha, beta=beta)


def hard_sigmoid_grad(
    dy: str,
    x: str,
    dx: str,
    *,
    alpha: float = 0.2,
    beta: float = 0.5,
    name: str | None = None,
) -> NodeProto:
    """dx = dy times the slope of HardSigmoid, given its input x."""
    return make_node("HardSigmoidGrad", [dy, x], [dx], name, alpha=alpha, beta=beta)


def rational_tanh(x: str, y: str, *, name: str | None = None) -> NodeProto:
    """y = 1.7159 sign(u) (1 - 1 / (1 + abs(u) + u^2 + 1.41645 u^4)) with u = 2x/3."""
    return make_node("RationalTanh", [x], [y], name)


def rational_tanh_grad(dy: str, x: str, dx: str, *, name: str | None = None) -> NodeProto:
    """dx = dy times the slope of RationalTanh, given its input x."""
    return make_node("RationalTanhGrad", [dy, x], [dx], name)


def rectified_tanh(x: str, y: str, *, name: str | None = None) -> NodeProto:
    """y = max(0, tanh(x))."""
    return make_node("RectifiedTanh", [x], [y], name)


def rectified_tanh_grad(dy: str, x: str, dx: str, *, name: str | None = None) -> NodeProto:
    """dx = dy times the slope of RectifiedTanh, given its input x."""
    return make_node("RectifiedTanhGrad", [dy, x], [dx], name)


def softplus(x: str, y: str, *, name: str | None = None) -> NodeProto:
    """y = ln(1 + exp(x))."""
    return make_node("Softplus", [x], [y], name)


def softplus_grad(dy: str, x: str, dx: str, *, name: str | None = None) -> NodeProto:
    """dx = dy times the slope of Softplus, given its input x."""
    return make_node("SoftplusGrad", [dy, x], [dx], name)


def mish(x: str, y: str, *, name: str | None = None) -> NodeProto:
    """y = x tanh(ln(1 + exp(x)))."""
    return make_node("Mish", [x], [y], name)


def mish_grad(dy: str, x: str, dx: str, *, name: str | None = None) -> NodeProto:
    """dx = dy times the slope of Mish, given its input x."""
    return make_node("MishGrad", [dy, x], [dx], name)


def tanh_shrink(x: str, y: str, *, name: str | None = None) -> NodeProto:
    """y = x - tanh(x)."""
    return make_node("TanhShrink", [x], [y], name)


def tanh_shrink_grad(dy: str, x: str, dx: str, *, name: str | None = None) -> NodeProto:
    """dx = dy times the slope of TanhShrink, given its input x."""
    return make_node("TanhShrinkGrad", [dy, x], [dx], name)


def soft_shrink(
    x: str,
    y: str,
    *,
    lower: float = -0.5,
    upper: float = 0.5,
    name: str | None = None,
) -> NodeProto:
    """y = x - lower below lower, x - upper above upper, and 0 between them."""
    return make_node("SoftShrink", [x], [y], name, lower=lower, upper=upper)


def soft_shrink_grad(
    dy: str,
    x: str,
    dx: str,
    *,
    lower: float = -0.5,
    upper: float = 0.5,
    name: str | None = None,
) -> NodeProto:
    """dx = dy times the slope of SoftShrink, given its input x."""
    return make_node("SoftShrinkGrad", [dy, x], [dx], name, lower=lower, upper=upper)


def hard_shrink(
    x: str,
    y: str,
    *,
    lower: float = -0.5,
    upper: float = 0.5,
    name: str | None = None,
) -> NodeProto:
    """y = x outside [lower, upper], and 0 inside."""
    return make_node("HardShrink", [x], [y], name, lower=lower, upper=upper)


def hard_shrink_grad(
    dy: str,
    x: str,
    dx: str,
    *,
    lower: float = -0.5,
    upper: float = 0.5,
    name: str | None = None,
) -> NodeProto:
    """dx = dy times the slope of HardShrink, given its input x."""
    return make_node("HardShrinkGrad", [dy, x], [dx], name, lower=lower, upper=upper)


def snake(
    x: str,
    alpha: str,
    y: str,
    *,
    scale: str | None = None,
    name: str | None = None,
) -> NodeProto:
    """y = x + scale sin(alpha x)^2; scale defaults to 1 / alpha, and both broadcast to x."""
    return make_node("Snake", [x, alpha, scale], [y], name)


def snake_grad(
    dy: str,
    x: str,
    alpha: str,
    dx: str,
    *,
    scale: str | None = None,
    name: str | None = None,
) -> NodeProto:
    """dx = dy times the slope of Snake, given its input x."""
    return make_node("SnakeGrad", [dy, x, alpha, scale], [dx], name)


def sparsemax(x: str, y: str, *, axis: int = -1, name: str | None = None) -> NodeProto:
    """Projects each row along axis onto the probability simplex. -inf masks a score."""
    return make_node("Sparsemax", [x], [y], name, axis=axis)


def sparsemax_grad(
    dy: str,
    y: str,
    dx: str,
    *,
    axis: int = -1,
    name: str | None = None,
) -> NodeProto:
    """Where y > 0, dx is dy minus its mean over those places of the row; else 0."""
    return make_node("SparsemaxGrad", [dy, y], [dx], name, axis=axis)


def scatter_along(
    base: str,
    index: str,
    updates: str,
    out: str,
    *,
    axis: int = 0,
    span: int = 1,
    reduction: Literal["sum", "prod", "min", "max", "mean", "replace"] = "sum",
    include_self: int = 1,
    negative_ids: Literal["error", "wrap"] = "error",
    name: str | None = None,
) -> NodeProto:
    """ScatterReduce along any axis, or along `span` axes as if they were one. The index is a
    vector, or has the shape of the updates."""
    return make_node(
        "ScatterAlong",
        [base, index, updates],
        [out],
        name,
        axis=axis,
        span=span,
        reduction=reduction,
        include_self=include_self,
        negative_ids=negative_ids,
    )


def repeat_indices(counts: str, indices: str, *, name: str | None = None) -> NodeProto:
    """Lists each index i of the vector counts[i] times, in order. That turns the lengths of
    ragged rows into segment ids."""
    return make_node("RepeatIndices", [counts], [indices], name)


def search_sorted(
    sorted: str,
    values: str,
    places: str,
    *,
    side: Literal["left", "right"] = "left",
    name: str | None = None,
) -> NodeProto:
    """For each value, how many elements of the sorted row are less than it or, on the right
    side, not greater. One row serves all values, or each row of values has its own."""
    return make_node("SearchSorted", [sorted, values], [places], name, side=side)


def row_program(
    first: str,
    others: Sequence[str],
    outputs: Sequence[str],
    *,
    count: str | None = None,
    program: str,
    name: str | None = None,
) -> NodeProto:
    """Runs a short program over rows, such as a graph's edges, and stores only its outputs. The
    program names the outputs and the inputs but count, in order."""
    return make_node("RowProgram", [first, count, others], [outputs], name, program=program)


def bias_add(
    x: str,
    bias: str,
    y: str,
    *,
    residual: str | None = None,
    activation: Literal["none", "relu"] = "none",
    name: str | None = None,
) -> NodeProto:
    """y = activation(x + bias + residual), in one pass. The bias broadcasts to x, and the
    residual has the shape of x."""
    return make_node("BiasAdd", [x, bias, residual], [y], name, activation=activation)


def pairwise_dot(
    features: Sequence[str],
    products: str,
    *,
    pairs: Literal["all", "lower", "upper"] = "all",
    diagonal: int = 0,
    name: str | None = None,
) -> NodeProto:
    """The dot products of each sample's features with one another, as in DLRM: the whole matrix,
    or a triangle of it row by row. Each input holds one feature or several."""
    return make_node("PairwiseDot", [features], [products], name, pairs=pairs, diagonal=diagonal)


def in_top_k(
    predictions: str,
    targets: str,
    hits: str,
    *,
    k_input: str | None = None,
    k: int | None = None,
    name: str | None = None,
) -> NodeProto:
    """Whether fewer than k scores of each row exceed its target's. Give k as the input or as the
    attribute. A target out of range, or a score that is not finite, gives false."""
    return make_node("InTopK", [predictions, targets, k_input], [hits], name, k=k)


def quantized_add(
    x: str,
    y: str,
    min_x: str,
    max_x: str,
    min_y: str,
    max_y: str,
    z: str,
    min_z: str,
    max_z: str,
    *,
    headroom_bits: int = 14,
    name: str | None = None,
) -> NodeProto:
    """Adds two 8-bit tensors, each with its own type and range, into int32 codes over [min_z,
    max_z], with NumPy broadcasting."""
    return make_node(
        "QuantizedAdd",
        [x, y, min_x, max_x, min_y, max_y],
        [z, min_z, max_z],
        name,
        headroom_bits=headroom_bits,
    )


def dense_update(
    params: str,
    update: str,
    out: str,
    *,
    mode: Literal["assign", "add", "sub"],
    name: str | None = None,
) -> NodeProto:
    """Assigns update to params, adds it or subtracts it. Bind out to the buffer of params to
    update state in place, if no other node reads params."""
    return make_node("DenseUpdate", [params, update], [out], name, mode=mode)


def group_by_window(
    keys: str,
    order: str,
    offsets: str,
    window_keys: str,
    *,
    window_size: int,
    name: str | None = None,
) -> NodeProto:
    """Groups positions by key into windows of window_size. Full windows come in the order that
    they fill, then the partial ones by ascending key."""
    return make_node(
        "GroupByWindow",
        [keys],
        [order, offsets, window_keys],
        name,
        window_size=window_size,
    )
