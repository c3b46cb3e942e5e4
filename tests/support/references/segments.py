"""The segment operators, plainly: build every message in float64, then reduce."""

import math

import ml_dtypes
import numpy as np

from tests.support.references.expected import (
    Expected,
    Unspecified,
    is_float,
    require,
    rounded_once,
    scalar,
    widen,
    working_type,
)

MAX_SEGMENTS = 2**31 - 1
REDUCTIONS = ["sum", "prod", "min", "max", "mean", "sqrt_n"]
COMBINE = {"prod": np.multiply, "min": np.minimum, "max": np.maximum}
# A sum may be off by this many roundings of the sum of magnitudes, however long it is.
SUM_ROUNDINGS = 16


class TooBig(Exception):
    """The inputs are valid, but their answer needs more memory than a test may use."""


def _numbers(array):
    return widen(array) if is_float(array.dtype) else array


def _wrapped(indices, size):
    indices = indices.astype(np.int64)
    require(np.all((indices >= -size) & (indices < size)))
    return np.where(indices < 0, indices + size, indices)


def _resolve_ids(ids, count, negative_ids):
    """Flat ids, which are negative where a message is dropped, and the number of segments."""
    require(negative_ids in ("error", "drop", "wrap"))
    ids = ids.astype(np.int64).ravel()
    if count is None:
        require(negative_ids != "wrap")
        count = int(ids.max(initial=-1)) + 1
    require(0 <= count <= MAX_SEGMENTS and np.all(ids < count))
    if negative_ids == "wrap":
        return _wrapped(ids, count), count
    require(negative_ids == "drop" or np.all(ids >= 0))
    return ids, count


def _messages(data, ids_shape, indices, weights):
    """One row a message."""
    if indices is None:
        require(data.shape[: len(ids_shape)] == ids_shape)
    else:
        require(data.ndim >= 1 and indices.ndim == 1 and indices.shape == ids_shape)
        data = data[_wrapped(indices, len(data))]
    messages = _numbers(data)
    if weights is not None:
        shape = weights.shape
        while shape and shape[-1] == 1:
            shape = shape[:-1]
        require(data.shape[: len(shape)] == shape)
        if weights.ndim > data.ndim:
            raise Unspecified
        messages = messages * _numbers(weights).reshape(shape + (1,) * (data.ndim - len(shape)))
    return np.reshape(messages, (math.prod(ids_shape), *data.shape[len(ids_shape) :]))


def _fold(combine, messages, ids, count, start):
    """Combines the messages of each segment; an empty one gets `start`."""
    if count * max(1, math.prod(messages.shape[1:])) > 2**27:
        raise TooBig
    order = np.argsort(ids, kind="stable")[np.sum(ids < 0) :]
    present, firsts = np.unique(ids[order], return_index=True)
    out = np.full((count, *messages.shape[1:]), start, messages.dtype)
    out[present] = combine.reduceat(messages[order], firsts, dtype=messages.dtype)
    return out


def _reduce(messages, ids, count, reduction, dtype, empty="zero"):
    require(reduction in REDUCTIONS and (is_float(dtype) or reduction != "sqrt_n"))
    require(empty in ("zero", "extreme"))
    out = _fold(COMBINE.get(reduction, np.add), messages, ids, count, int(reduction == "prod"))
    sizes = np.bincount(ids[ids >= 0], minlength=count).reshape(count, *[1] * (out.ndim - 1))
    if empty == "extreme" and reduction in ("min", "max"):
        limits = ml_dtypes.finfo(dtype) if is_float(dtype) else np.iinfo(dtype)
        start = out.dtype.type(limits.max if reduction == "min" else limits.min)
        out = np.where(sizes > 0, COMBINE[reduction](out, start), start)
    divisor = np.maximum(sizes, 1)
    if not is_float(dtype):
        if reduction == "mean":
            out = (out - np.fmod(out, divisor)) // divisor
        return Expected(out.astype(dtype), dtype)

    if reduction in COMBINE:
        slack = abs(out) * (sizes if reduction == "prod" else 0.5)
    else:
        divisor = {"sum": 1, "mean": divisor, "sqrt_n": np.sqrt(divisor)}[reduction]
        magnitudes = _fold(np.add, abs(messages), ids, count, 0)
        out, slack = out / divisor, magnitudes / divisor * np.minimum(sizes + 1, SUM_ROUNDINGS)
    return rounded_once(out, dtype, slack)


def segment_reduce(
    data,
    segment_ids,
    num_segments=None,
    indices=None,
    weights=None,
    reduction="sum",
    negative_ids="error",
    empty="zero",
):
    count = None if num_segments is None else scalar(num_segments)
    ids, count = _resolve_ids(segment_ids, count, negative_ids)
    messages = _messages(data, segment_ids.shape, indices, weights)
    return _reduce(messages, ids, count, reduction, data.dtype, empty)


def scatter_reduce(
    base,
    segment_ids,
    data,
    indices=None,
    weights=None,
    reduction="sum",
    include_self=1,
    negative_ids="error",
):
    require(base.ndim >= 1 and reduction != "sqrt_n")
    if include_self not in (0, 1):
        raise Unspecified
    ids, count = _resolve_ids(segment_ids, len(base), negative_ids)
    messages = _messages(data, segment_ids.shape, indices, weights)
    require(messages.shape[1:] == base.shape[1:])
    own = np.arange(count) if include_self else np.setdiff1d(np.arange(count), ids)
    messages = np.concatenate([_numbers(base)[own], messages])
    return _reduce(messages, np.concatenate([own, ids]), count, reduction, base.dtype)


def embedding_bag(
    table, indices, offsets, weights=None, reduction="sum", include_last_offset=0, padding_idx=None
):
    require(table.ndim >= 1 and indices.ndim == 1 and offsets.ndim == 1)
    require(len(offsets) > 0 or include_last_offset != 1)
    if include_last_offset not in (0, 1) or (len(offsets) == 0 and len(indices) > 0):
        raise Unspecified
    bounds = offsets.astype(np.int64)
    require(np.all((bounds >= 0) & (bounds <= len(indices))))
    bounds = bounds if include_last_offset else np.append(bounds, len(indices))
    require(bounds[0] == 0 and np.all(np.diff(bounds) >= 0))
    left_over = indices[bounds[-1] :]
    if np.any((left_over >= len(table)) | (left_over < -len(table))):
        raise Unspecified
    bags = len(bounds) - 1
    ids = np.full(len(indices), -1)
    ids[: bounds[-1]] = np.repeat(np.arange(bags), np.diff(bounds))
    if padding_idx is not None:
        ids[_wrapped(indices, len(table)) == _wrapped(np.array(padding_idx), len(table))] = -1
    messages = _messages(table, indices.shape, indices, weights)
    return _reduce(messages, ids, bags, reduction, table.dtype)


def segment_softmax(scores, segment_ids, num_segments=None, negative_ids="error"):
    if segment_ids.ndim != 1:
        raise Unspecified
    count = None if num_segments is None else scalar(num_segments)
    ids, _ = _resolve_ids(segment_ids, count, negative_ids)
    rows, kept = _messages(scores, segment_ids.shape, None, None), ids >= 0
    present, ids = np.unique(ids[kept], return_inverse=True)
    shifted = rows[kept] - _fold(np.maximum, rows[kept], ids, len(present), 0)[ids]
    powers = np.exp(shifted)
    sums = _fold(np.add, powers.astype(np.longdouble), ids, len(present), 0).astype(np.float64)
    exact, slack = np.zeros_like(rows), np.zeros_like(rows)
    exact[kept] = powers / sums[ids]
    # Rounding the shifted score costs in proportion to its size. Underflow may give 0.
    info = np.finfo(working_type(scores.dtype))
    slack[kept] = exact[kept] * (2 * SUM_ROUNDINGS + np.minimum(-shifted, 1000))
    slack[kept] += np.where(np.isneginf(shifted), 0, info.smallest_normal / info.eps)
    return rounded_once(exact, scores.dtype, slack)


def sort_segments(segment_ids, num_segments=None, indices=None, negative_ids="error"):
    require(segment_ids.ndim == 1 and (indices is None or indices.shape == segment_ids.shape))
    count = None if num_segments is None else scalar(num_segments)
    ids, _ = _resolve_ids(segment_ids, count, negative_ids)
    order = np.argsort(ids, kind="stable")[np.sum(ids < 0) :]
    names = order if indices is None else indices[order]
    return [Expected(ids[order], np.dtype(np.int32)), Expected(names, np.dtype(np.int64))]


POOLINGS = ["sum", "mean", "min", "max"]


def padded_bag(table, indices, weights=None, reduction="sum", padding_idx=None):
    require(table.ndim >= 1 and indices.ndim >= 1 and reduction in POOLINGS)
    *axes, length = indices.shape
    require((bags := math.prod(axes)) <= MAX_SEGMENTS)
    if bags > 2**24:
        raise TooBig
    rows = _wrapped(indices, len(table))
    messages = _messages(table[rows], indices.shape, None, weights)
    ids = np.arange(indices.size) // max(length, 1)
    if padding_idx is not None:
        ids[rows.ravel() == _wrapped(np.array(padding_idx), len(table))] = -1
    flat = _reduce(messages, ids, bags, reduction, table.dtype)
    shape = (*axes, *table.shape[1:])
    return Expected(flat.exact.reshape(shape), flat.dtype, flat.unit.reshape(shape))


def _unpacked(octets, is_signed):
    nibbles = np.stack([octets % 16, octets // 16], -1).astype(np.int64)
    nibbles = nibbles.reshape(*octets.shape[:-1], 2 * octets.shape[-1])
    return np.where(nibbles >= 8, nibbles - 16, nibbles) if is_signed else nibbles


def dequantized(table, scales=None, zero_points=None, format="plain", block_size=0):
    require(table.ndim == 2 and format in ("plain", "uint4", "int4", "fused8", "fused4"))
    require(format == "plain" or table.dtype == np.uint8)
    has_nibbles = format.endswith("4")
    require(block_size >= 0 and not (has_nibbles and block_size % 2))
    if max(table.shape) > 2**24:
        raise Unspecified
    if format.startswith("fused") or table.dtype == np.float16:
        require(scales is None and zero_points is None and block_size == 0)
        if format == "plain":
            return widen(table)
        require(table.shape[1] >= (size := 4 if has_nibbles else 8))
        ending = widen(table[:, -size:].copy().view(np.float16 if has_nibbles else np.float32))
        codes = _unpacked(table[:, :-size], False) if has_nibbles else table[:, :-size]
        return codes * ending[:, :1] + ending[:, 1:]
    codes = _unpacked(table, format == "int4") if has_nibbles else table.astype(np.int64)
    rows, width = codes.shape
    size = min(block_size or width, width) or 1
    blocks = max(-(-width // size), 1)

    def by_block(x):
        if x.ndim < 2 and x.size == 1:
            return np.full((rows, blocks), x.item())
        require(x.shape == (rows, blocks) or (blocks == 1 and x.shape == (rows,)))
        return x.reshape(rows, blocks)

    if zero_points is not None and has_nibbles:
        shapes = [(), (-(-rows * blocks // 2),), (rows, -(-blocks // 2))]
        require(zero_points.shape in shapes)
        points = _unpacked(np.atleast_1d(zero_points), format == "int4")
        forms = [
            lambda: points[0],
            lambda: points[: rows * blocks].reshape(rows, blocks),
            lambda: points[:, :blocks],
        ]
        zero_points = forms[zero_points.ndim]()
    zeros, factors = (
        np.full((rows, blocks), default) if x is None else by_block(x)
        for x, default in [(zero_points, 0), (scales, 1)]
    )
    own = np.arange(width) // size
    return (codes - zeros[:, own]) * widen(factors)[:, own]


def quantized_bag(
    table,
    indices,
    offsets=None,
    weights=None,
    scales=None,
    zero_points=None,
    reduction="sum",
    include_last_offset=0,
    padding_idx=None,
    **form,
):
    rows = dequantized(table, scales, zero_points, **form)
    require(reduction in POOLINGS and (weights is None or weights.shape == indices.shape))
    is_tame = np.all(abs(rows) < 1e30) and (weights is None or np.isfinite(weights).all())
    if include_last_offset not in (0, 1) or not is_tame:
        raise Unspecified
    given = rows.astype(np.float32), indices
    if offsets is None:
        expected = padded_bag(*given, weights, reduction, padding_idx)
    else:
        expected = embedding_bag(
            *given, offsets, weights, reduction, include_last_offset, padding_idx
        )
    # A product of a code and its factor may be rounded before the offset cancels it.
    largest = abs(rows).max(initial=0) * (1 if weights is None else abs(weights).max(initial=0))
    cancelled = form.get("format", "").startswith("fused") * 8 * largest * np.finfo(np.float32).eps
    return Expected(expected.exact, expected.dtype, 4 * expected.unit + cancelled)


def repeat_indices(counts):
    require(counts.ndim == 1 and np.all(counts >= 0))
    require((total := sum(counts.tolist())) <= 2**33)
    if total > 2**24:
        raise TooBig
    return Expected(np.repeat(np.arange(len(counts)), counts), np.dtype(np.int64))


def scatter_along(
    base, index, updates, axis=0, span=1, reduction="sum", include_self=1, negative_ids="error"
):
    require(-base.ndim <= axis < base.ndim and 1 <= span <= base.ndim - axis % base.ndim)
    require(include_self in (0, 1) and negative_ids in ("error", "wrap"))
    axis %= base.ndim
    before, after = base.shape[:axis], base.shape[axis + span :]
    require(
        updates.ndim == base.ndim - span + 1
        and updates.shape == (*before, updates.shape[axis], *after)
    )
    require(index.shape in (updates.shape, updates.shape[axis : axis + 1]))
    length = int(np.prod(base.shape[axis : axis + span]))
    require(np.all(index < length) and np.all(index >= (-length if negative_ids == "wrap" else 0)))
    ids = np.zeros(0, int)
    if updates.size:
        full = np.broadcast_to(
            index.reshape(index.shape + (1,) * len(after) * (index.ndim == 1)), updates.shape
        )
        ids = np.take_along_axis(
            np.arange(base.size).reshape(*before, length, *after), full, axis
        ).ravel()
    if reduction == "replace":
        out = base.flatten()
        for place, value in zip(ids, updates.flat, strict=True):
            out[place] = value
        return Expected(out.reshape(base.shape), base.dtype)
    flat = scatter_reduce(base.ravel(), ids, updates.ravel(), None, None, reduction, include_self)
    unit = flat.unit.reshape(base.shape) if np.ndim(flat.unit) else flat.unit
    return Expected(flat.exact.reshape(base.shape), flat.dtype, unit, flat.bound)
