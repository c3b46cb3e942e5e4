"""Seeded calls of the segment operators. The seed decides whatever a test leaves open."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tests.support.arrays import normal, numbers, segment_ids
from tests.support.calls import Call
from tests.support.references.expected import is_float
from tests.support.references.segments import REDUCTIONS
from tests.support.sessions import FLOATS, INDEX_TYPES

SEGMENT_TYPES = [*FLOATS, *INDEX_TYPES]
SEGMENT_OPERATORS = ["SegmentReduce", "ScatterReduce", "EmbeddingBag", "SegmentSoftmax"]


@dataclass(frozen=True)
class Layout:
    messages: int
    segments: int
    row: tuple

    def __str__(self):
        return f"{'x'.join(map(str, (self.messages, *self.row)))}-into-{self.segments}"


def random_layout(seed):
    """Of any proportions, with up to four million elements."""
    random = np.random.default_rng(seed)
    width = int(1200 ** random.random() ** 1.5)
    messages, segments = (int(size) for size in (4e6 / max(width, 8)) ** random.random(2) ** 0.5)
    heads = random.choice([size for size in range(1, 9) if width % size == 0])
    return Layout(messages, segments, (int(heads), int(width // heads)))


def reductions_of(op, dtype):
    rooted = is_float(dtype) and op != "ScatterReduce"
    return [name for name in REDUCTIONS if rooted or name != "sqrt_n"]


class Draws:
    def __init__(self, seed, given):
        self.random = np.random.default_rng(seed)
        self.given = given

    def pick(self, name, options):
        drawn = options[self.random.integers(len(options))]
        return self.given.get(name, drawn)

    def index(self, values):
        return np.asarray(values).astype(self.pick("index_type", INDEX_TYPES))

    def negated(self, size):
        """A negative value stops a kernel's loop, which then resumes; so none, a few or many."""
        return self.random.random(size) < self.pick("negatives", [0, 0.003, 0.3])

    def values(self, shape, dtype, reduction, longest):
        """Values whose reduction over `longest` of them stays informative."""
        if reduction == "prod" and is_float(dtype):
            spread = normal(shape, np.float64, self.random, 0.5 / np.sqrt(longest))
            return np.asarray(np.exp(spread) * self.random.choice([-1, 1], shape)).astype(dtype)
        values = numbers(shape, dtype, self.random)
        if reduction == "prod":
            return np.asarray(values | 1, dtype)  # even factors would soon wrap to 0
        if reduction == "mean" and not is_float(dtype):
            return np.asarray(values >> (4 * dtype.itemsize + longest.bit_length() // 2 + 1), dtype)
        return values


@lru_cache(1)
def segment_call(op, pattern, layout, seed, **given):
    draw = Draws(seed, given)
    size, count, row = layout.messages, layout.segments, layout.row
    dtype = np.dtype(draw.pick("dtype", FLOATS if op == "SegmentSoftmax" else SEGMENT_TYPES))
    ids = segment_ids(pattern, size, count, draw.random)
    longest = int(np.bincount(ids).max(initial=0)) + 1
    negative_ids = draw.pick("negative_ids", ["error", "error", "drop", "wrap"])
    counted = negative_ids == "wrap" or draw.pick("counted", [True, False])
    num_segments = draw.index(count).reshape(draw.pick("scalar", [(), (1,)])) if counted else None
    negated = draw.negated(size) & (negative_ids != "error")
    signed_ids = draw.index(ids - count * negated)
    if op == "SegmentSoftmax":
        scores = normal((size, *row), dtype, draw.random, draw.pick("spread", [1, 20]))
        return Call(op, scores, signed_ids, num_segments, negative_ids=negative_ids)

    reduction = draw.pick("reduction", reductions_of(op, dtype))
    gathers = op == "EmbeddingBag" or draw.pick("gathers", [False, True])
    rows = size // 3 + 2 if gathers else size
    data = draw.values((rows, *row), dtype, reduction, longest)
    signed_rows = draw.random.integers(0, rows, size) - rows * draw.negated(size)
    indices = draw.index(signed_rows) if gathers else None
    weights, rank = None, draw.pick("weights_rank", [None, None, 1, *range(2 + len(row))])
    if rank is not None:
        ones = (1,) * (1 + len(row) - rank) * draw.pick("trailing_ones", [0, 1])
        weights = draw.values((size, *row)[:rank] + ones, dtype, reduction, longest)

    attributes = {"reduction": reduction}
    if op == "EmbeddingBag":
        attributes["include_last_offset"] = draw.pick("include_last_offset", [0, 1])
        if draw.pick("pads", [False, True]):
            attributes["padding_idx"] = int(draw.random.integers(-rows, rows))
            indices[draw.random.random(size) < 0.3] = attributes["padding_idx"]
        starts = np.searchsorted(np.sort(ids), range(count + attributes["include_last_offset"]))
        return Call(op, data, indices, draw.index(starts), weights, **attributes)
    attributes["negative_ids"] = negative_ids
    if op == "ScatterReduce":
        attributes["include_self"] = draw.pick("include_self", [0, 1])
        base = draw.values((count, *row), dtype, reduction, longest)
        return Call(op, base, signed_ids, data, indices, weights, **attributes)
    attributes["empty"] = draw.pick("empty", ["zero", "extreme"])
    return Call(op, data, signed_ids, num_segments, indices, weights, **attributes)
