"""BiasAdd, PairwiseDot, InTopK, QuantizedAdd, DenseUpdate and GroupByWindow, plainly."""

from collections import defaultdict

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
from tests.support.references.segments import SUM_ROUNDINGS, TooBig


def bias_add(x, bias, residual=None, activation="none"):
    require(activation in ("none", "relu") and (residual is None or residual.shape == x.shape))
    pairs = zip(bias.shape[::-1], x.shape[::-1], strict=False)
    require(bias.ndim <= x.ndim and all(own in (1, wanted) for own, wanted in pairs))
    terms = [term.astype(working_type(x.dtype)) for term in (x, bias, residual) if term is not None]
    total = sum(terms[1:], start=terms[0])
    y = np.maximum(total, 0) if activation == "relu" else total
    return Expected(np.asarray(y).astype(x.dtype), x.dtype)


def pairwise_dot(*features, pairs="all", diagonal=0):
    require(pairs in ("all", "lower", "upper") and diagonal in (0, 1))
    require(all(x is not None and x.ndim in (2, 3) for x in features))
    require(len({(x.shape[0], x.shape[-1]) for x in features}) == 1)
    parts = [x[:, None] if x.ndim == 2 else x for x in features]
    count = sum(part.shape[1] for part in parts)
    require(count <= 64)
    if len(parts[0]) > 2**27:
        raise TooBig
    stack = widen(np.concatenate(parts, axis=1))
    exact, sizes = (np.einsum("bid,bjd->bij", x, x) for x in (stack, abs(stack)))
    if pairs != "all":
        kept = np.tri(count, k=diagonal - 1, dtype=bool)
        exact, sizes = (x[:, kept if pairs == "lower" else kept.T] for x in (exact, sizes))
    return rounded_once(exact, features[0].dtype, sizes * min(stack.shape[2], SUM_ROUNDINGS))


def in_top_k(predictions, targets, k_input=None, k=None):
    require((k_input is None) != (k is None))
    require(predictions.ndim == 2 and targets.shape == predictions.shape[:1])
    k = scalar(k_input) if k is None else k
    hits = [
        0 <= target < len(row) and np.isfinite(row).all() and np.sum(row > row[target]) < k
        for row, target in zip(widen(predictions), targets.tolist(), strict=True)
    ]
    return Expected(np.array(hits, bool), np.dtype(bool))


def _decode(codes, low, high):
    require(np.isfinite([low, high]).all() and low < high)
    step = (high - low) / np.float32(255)
    if not np.finfo(np.float32).smallest_normal <= step < np.inf:
        raise Unspecified
    steps = float(low / step)
    lowest = np.float32(np.trunc(steps + np.copysign(0.5, steps))) * step
    return float(lowest) + (widen(codes) - np.iinfo(codes.dtype).min) * float(step)


def quantized_add(x, y, min_x, max_x, min_y, max_y, headroom_bits=14):
    min_x, max_x, min_y, max_y = (np.float32(scalar(end)) for end in (min_x, max_x, min_y, max_y))
    pairs = zip(x.shape[::-1], y.shape[::-1], strict=False)
    require(2 <= headroom_bits <= 23 and all(a == b or 1 in (a, b) for a, b in pairs))
    total = _decode(x, min_x, max_x) + _decode(y, min_y, max_y)
    limit = np.float32(2**headroom_bits) * max(abs(min(min_x, min_y)), abs(max(max_x, max_y)))
    if np.isinf(limit):
        raise Unspecified
    codes = np.asarray(total * (2**32 - 1) / (2 * float(limit)))
    ends = [Expected(np.array(end), limit.dtype) for end in (-limit, limit)]
    return [Expected(codes, np.dtype(np.int32), unit=1), *ends]


def dense_update(params, update, mode=None):
    require(mode in ("assign", "add", "sub") and params.shape == update.shape)
    dtype = params.dtype
    if is_float(dtype):
        params, update = (array.astype(working_type(dtype)) for array in (params, update))
    out = {"assign": update, "add": params + update, "sub": params - update}[mode]
    return Expected(np.asarray(out).astype(dtype), dtype)


def group_by_window(keys, window_size=0):
    require(keys.ndim == 1 and window_size > 0)
    waiting, windows = defaultdict(list), []
    for position, key in enumerate(keys.tolist()):
        waiting[key].append(position)
        if len(waiting[key]) == window_size:
            windows.append((key, waiting.pop(key)))
    windows += sorted(waiting.items())
    order = [position for _, members in windows for position in members]
    offsets = np.cumsum([0, *(len(members) for _, members in windows)])
    outputs = order, offsets, [key for key, _ in windows]
    return [Expected(np.array(values, np.int64), np.dtype(np.int64)) for values in outputs]
