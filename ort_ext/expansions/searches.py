"""Neighbours, FarthestPoints and SearchSorted, as loops that keep their memory linear."""

import math

from ort_ext.expansions.expr import (
    INT64,
    Expr,
    checked,
    concat,
    full,
    isnan,
    maximum,
    op,
    repeated,
    require,
    where,
)
from ort_ext.expansions.registry import expansion
from ort_ext.expansions.segments import repeat_indices


def _rows(x: Expr) -> Expr:
    return x.shape.slice([0], [1])


def _counting(count: Expr) -> Expr:
    return op("Range", 0, count.reshape([]), 1)


def _clouds(batch: Expr | None, points: Expr) -> Expr:
    if batch is None:
        return full(_rows(points), 0, INT64)
    batch = batch.cast(INT64)
    return checked(batch, batch.slice([1]) < batch.slice([0], [-1]))


def _squared_distances(points: Expr, point: Expr) -> Expr:
    gaps = points - point
    return (gaps * gaps).reduce("Sum", 1, keepdims=False)


@expansion("Neighbours")
def neighbours(
    points: Expr,
    point_batch: Expr | None,
    radius: Expr | None,
    queries: Expr | None,
    query_batch: Expr | None,
    *,
    k: int,
    exclude_self: int,
) -> tuple[Expr, Expr]:
    require(k >= 0, f"k is {k}")
    clouds, rows = _clouds(point_batch, points), _counting(_rows(points))
    own_clouds, queries = (_clouds(query_batch, queries), queries) if queries else (clouds, points)
    count = where(_rows(points) < k, _rows(points), k)
    limit = math.inf if radius is None else (radius * radius).reshape([])

    def search(query: Expr) -> list[Expr]:
        distances = _squared_distances(points, op("Gather", queries, query))
        counts = (distances < limit) & clouds.equals(op("Gather", own_clouds, query))
        counts = counts & ~rows.equals(query) if exclude_self else counts
        nearest = op(
            "TopK",
            where(counts, distances, math.inf),
            count,
            outputs=2,
            result=1,
            dtype=INT64,
            largest=0,
        )
        return [where(op("Gather", counts, nearest), nearest, -1)]

    found = repeated(_rows(queries).reshape([]), search)[0].reshape([-1])
    places = op("Squeeze", op("NonZero", found > -1, dtype=INT64), [0])
    return places / maximum(count, 1), op("Gather", found, places)


@expansion("FarthestPoints")
def farthest_points(
    points: Expr, batch: Expr | None, ratio: Expr | None, *, count: int | None
) -> Expr:
    """A point's gap is -1 if it is not finite, and -2 once it is taken."""
    require((ratio is None) != (count is None), "it needs either a ratio or a count")
    clouds, rows = _clouds(batch, points), _counting(_rows(points))
    before = concat(clouds.slice([0], [1]) - 1, clouds).slice([0], _rows(points))
    starts = op("Compress", rows, ~clouds.equals(before), axis=0)
    sizes = concat(starts, _rows(points)).slice([1]) - starts
    if ratio is None:
        wanted = where(sizes < (count or 0), sizes, count or 0)
    else:
        wanted = op("Ceil", sizes.cast(points.dtype) * ratio.reshape([])).cast(INT64)
    turns = op("Gather", op("Gather", clouds, starts), repeat_indices(wanted))

    def take(turn: Expr, gaps: Expr) -> list[Expr]:
        is_own = clouds.equals(op("Gather", turns, turn))
        row = op("ArgMax", where(is_own, gaps, -3), dtype=INT64, keepdims=0)
        distances = _squared_distances(points, op("Gather", points, row))
        return [
            where(rows.equals(row), -2, where(is_own & (distances < gaps), distances, gaps)),
            row,
        ]

    is_finite = ~isnan((points * 0).reduce("Sum", 1, keepdims=False))
    first = where(is_finite, points.body.constant(math.inf, points.dtype), -1)
    return repeated(turns.shape.reshape([]), take, first)[1].reshape([-1])


@expansion("SearchSorted")
def search_sorted(sorted: Expr, values: Expr, *, side: str) -> Expr:
    """Each turn tries a step of half the last one's length."""
    length = sorted.shape.slice([-1])
    rows = concat([1], sorted.shape.slice([0], [-1])).reduce("Prod", 0)
    columns = where(
        sorted.shape.shape > 1,
        concat([1], values.shape).slice([-1]),
        op("Size", values, dtype=INT64),
    )
    table, own = sorted.reshape(rows, length), values.reshape(rows, columns)
    steps = sorted.body.constant([2**n for n in range(62, -1, -1)], INT64)
    steps = op("Compress", steps, ~(steps > length), axis=0)

    def advance(turn: Expr, places: Expr) -> list[Expr]:
        further = places + op("Gather", steps, turn)
        middle = op("GatherElements", table, where(further > length, length, further) - 1, axis=1)
        is_later = middle < own if side == "left" else (middle < own) | middle.equals(own)
        is_later |= ~own.equals(own)
        return [where(is_later & ~(further > length), further, places)]

    return repeated(steps.shape.reshape([]), advance, full(own.shape, 0, INT64))[0].reshape(
        values.shape
    )
