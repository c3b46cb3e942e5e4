"""Neighbours, FarthestPoints and SearchSorted, by brute force."""

import math

import numpy as np

from tests.support.references.expected import Expected, Unspecified, require, scalar


def _ids(values):
    return Expected(np.array(values, np.int64), np.dtype(np.int64))


def _clouds(points, batch):
    require(points.ndim == 2 and 1 <= points.shape[1] <= 2**16)
    batch = np.zeros(len(points), int) if batch is None else batch
    require(batch.shape == points.shape[:1] and np.all(batch[1:] >= batch[:-1]))
    return batch


def _distances(points, point):
    return ((points.astype(float) - point) ** 2).sum(1)


def neighbours(
    points, point_batch=None, radius=None, queries=None, query_batch=None, k=-1, exclude_self=0
):
    require(k >= 0 and exclude_self in (0, 1))
    require(query_batch is None if queries is None else not exclude_self)
    clouds = _clouds(points, point_batch)
    queries, own = (points, clouds) if queries is None else (queries, _clouds(queries, query_batch))
    reach = np.inf if radius is None else scalar(radius)
    require(queries.shape[1] == points.shape[1] and reach >= 0)
    pairs = []
    for query, point in enumerate(queries):
        distances = _distances(points, point)
        counts = (distances < reach**2) & (clouds == own[query])
        counts &= np.arange(len(points)) != (query if exclude_self else -1)
        pairs += [(query, row) for row in sorted(np.flatnonzero(counts), key=distances.item)[:k]]
    return [_ids([pair[side] for pair in pairs]) for side in (0, 1)]


def farthest_points(points, batch=None, ratio=None, count=None):
    clouds, samples = _clouds(points, batch), []
    require((ratio is None) != (count is None))
    require(count >= 0 if ratio is None else 0 <= scalar(ratio) <= 1)
    for cloud in np.unique(clouds):
        rows = np.flatnonzero(clouds == cloud)
        wanted = count if ratio is None else math.ceil(points.dtype.type(len(rows)) * ratio.flat[0])
        gaps = np.where(np.isfinite(points[rows]).all(1), np.inf, -1)
        for _ in range(min(wanted, len(rows))):
            samples.append(rows[at := gaps.argmax()])
            gaps = np.fmin(gaps, _distances(points[rows], points[rows[at]]))
            gaps[at] = -2
    return _ids(samples)


def search_sorted(sorted, values, side="left"):
    require(side in ("left", "right") and sorted.ndim > 0)
    require(
        sorted.ndim == 1 or (values.ndim == sorted.ndim and values.shape[:-1] == sorted.shape[:-1])
    )
    if values.size == 0:
        return _ids(np.zeros(values.shape))
    if not np.all(sorted[..., 1:] >= sorted[..., :-1]) or np.isnan(sorted).any():
        raise Unspecified
    rows, own = (
        (sorted, values[..., None])
        if sorted.ndim == 1
        else (sorted[..., None, :], values[..., None])
    )
    return _ids(((rows <= own if side == "right" else rows < own) | np.isnan(own)).sum(-1))
