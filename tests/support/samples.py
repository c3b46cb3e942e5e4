"""A small valid call of every operator, with every optional input given."""

import numpy as np

from tests.support.arrays import normal, numbers
from tests.support.calls import Call
from tests.support.references import ACTIVATIONS, REFERENCES
from tests.support.references.expected import working_type

OPERATORS = sorted(REFERENCES)
ELEMENTWISE = [f"{op}{suffix}" for op in ACTIVATIONS for suffix in ("", "Grad")]


def sample(op, dtype=np.float32, rows=7, seed=0):
    """`dtype` is the type of the data, for the operators that take floats."""
    random = np.random.default_rng(seed)

    def floats(*shape):
        return normal(shape, dtype, random, scale=2)

    def below(limit, size=rows):
        return random.integers(0, limit, size)

    x, dy, count = floats(rows, 3, 5), floats(rows, 3, 5), np.array(rows + 1)
    # On a grid, so that distances are exact. The references take points squared.
    cloud = (np.random.default_rng(seed).integers(-24, 25, (2, min(rows, 700), 3)) / 16).astype(
        working_type(dtype)
    )
    match op:
        case "Snake":
            return Call(op, x, floats(1, 3, 1), floats(3, 1))
        case "SnakeGrad":
            return Call(op, dy, x, floats(1, 3, 1), floats(3, 1))
        case "SegmentReduce":
            return Call(op, x, below(rows), count, below(rows), floats(rows, 3), reduction="mean")
        case "ScatterReduce":
            return Call(op, floats(rows + 1, 3, 5), below(rows), x, below(rows), floats(rows))
        case "EmbeddingBag":
            offsets = np.sort([0, *below(rows, rows // 2)])
            return Call(op, floats(rows + 2, 5), below(rows + 2), offsets, floats(rows))
        case "PaddedBag":
            return Call(op, floats(rows + 2, 5), below(rows + 2, (rows, 3)), floats(rows, 3))
        case "QuantizedBag":
            table, points = numbers((rows + 2, 6), np.uint8, random), np.uint8(below(256, rows + 2))
            weights, scales = (normal(shape, np.float32, random) for shape in [rows, (rows + 2, 2)])
            given = below(rows + 2), np.sort([0, *below(rows, rows // 2)]), weights, scales, points
            return Call(op, table, *given, format="int4", block_size=8)
        case "RepeatIndices":
            return Call(op, below(4))
        case "ScatterAlong":
            return Call(op, x, below(3, (rows, 4, 5)), floats(rows, 4, 5), axis=1)
        case "Neighbours":
            batch = np.sort(below(2, len(cloud[0])))
            return Call(op, cloud[0], batch, cloud.dtype.type(2), cloud[1], batch.copy(), k=2)
        case "FarthestPoints":
            return Call(op, cloud[0], np.sort(below(2, len(cloud[0]))), cloud.dtype.type(0.5))
        case "SearchSorted":
            return Call(op, np.sort(below(9)), below(9, (rows, 3)))
        case "SegmentSoftmax":
            return Call(op, floats(rows, 3), below(rows // 2), count)
        case "SortSegments":
            return Call(op, below(rows), count, below(rows) - 1)
        case "BiasAdd":
            return Call(op, x, floats(5), dy, activation="relu")
        case "PairwiseDot":
            return Call(op, x, floats(rows, 5), dy, pairs="lower")
        case "InTopK":
            return Call(op, floats(rows, 5), below(5), np.array(2))
        case "QuantizedAdd":
            codes = numbers((rows, 5), np.uint8, random), numbers(5, np.int8, random)
            return Call(op, *codes, *np.float32([-1, 3, -20, 6]))
        case "DenseUpdate":
            return Call(op, x, dy, mode="sub")
        case "GroupByWindow":
            return Call(op, below(rows // 2) - 1, window_size=2)
    return Call(op, dy, x) if op.endswith("Grad") else Call(op, x)
