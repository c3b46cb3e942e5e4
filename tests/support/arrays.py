"""Seeded random inputs."""

import numpy as np

from tests.support.references.expected import is_float

ID_PATTERNS = [
    "sorted",
    "uniform",
    "power_law",
    "sorted_power_law",
    "one_segment",
    "mostly_empty",
    "descending",
    "one_out_of_order",
    "two_sorted_runs",
]


def normal(shape, dtype=np.float32, seed=0, scale=1):
    """`seed` is a number, or a generator to draw from."""
    return np.asarray(np.random.default_rng(seed).normal(0, scale, shape)).astype(dtype)


def numbers(shape, dtype, seed=0):
    """Floats near 0, or integers from the whole range of their type."""
    if is_float(dtype):
        return normal(shape, dtype, seed)
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max, shape, dtype, True)


def segment_ids(pattern, size, segments, seed=0):
    random = np.random.default_rng(seed)
    ids = random.integers(0, segments, size)
    if pattern.endswith("power_law"):
        ids = random.permutation(segments)[(random.zipf(1.4, size) - 1) % segments]
    elif pattern == "one_segment":
        ids[:] = segments // 2
    elif pattern == "mostly_empty":
        ids = random.choice(random.integers(0, segments, 1 + segments // 100), size)
    elif pattern == "descending":
        ids = np.sort(ids)[::-1].copy()
    elif pattern == "two_sorted_runs":
        ids = np.concatenate([np.sort(half) for half in np.array_split(ids, 2)])
    if pattern in ("sorted", "sorted_power_law", "one_out_of_order"):
        ids.sort()
    if pattern == "one_out_of_order" and size:
        ids[random.integers(size)] = random.integers(segments)
    return ids
