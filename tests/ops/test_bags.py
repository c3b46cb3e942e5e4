"""PaddedBag, QuantizedBag and RepeatIndices: the kernels and the bodies against the reference."""

import itertools

import numpy as np
import pytest

from tests.expansions.stock import run_body
from tests.support.arrays import normal
from tests.support.calls import Call
from tests.support.references.segments import POOLINGS
from tests.support.sessions import FLOATS

ROWS = 37
WIDTHS = [2, 6, 16, 30, 32, 100, 128, 300, 1100]
# The type of the table, its format, its block size, and the rank of its scales and zero points.
FORMS = [
    (np.float16, "plain", 0, None),
    (np.uint8, "fused8", 0, None),
    (np.uint8, "fused4", 0, None),
    (np.int8, "plain", 0, None),
    (np.uint8, "plain", 0, 0),
    (np.int8, "plain", 0, 1),
    (np.uint8, "plain", 24, 2),
    (np.uint8, "int4", 0, 0),
    (np.uint8, "int4", 16, 1),
    (np.uint8, "uint4", 64, 2),
]


def stored(form, width, random):
    """A table, its scales and its zero points."""
    dtype, format, block_size, rank = form

    def codes(*shape):
        return random.integers(0, 256, shape).astype(dtype)

    table = codes(ROWS, width // 2 if format.endswith("4") else width)
    if dtype == np.float16:
        return normal((ROWS, width), dtype, random), None, None
    if format.startswith("fused"):
        ending = normal((ROWS, 2), np.float32 if format == "fused8" else np.float16, random)
        ending[0] = 1e-6, 0
        return np.hstack([table, ending.view(np.uint8)]), None, None
    if rank is None:
        return table, None, None
    blocks = -(-width // (block_size or width))
    shape = (ROWS, blocks) if block_size else (ROWS,)[:rank]
    packed = [(), (-(-ROWS * blocks // 2),), (ROWS, -(-blocks // 2))][rank]
    return (
        table,
        normal(shape, np.float32, random),
        codes(*(packed if format.endswith("4") else shape)),
    )


def quantized_calls(form, entries=60):
    random = np.random.default_rng(0)
    for turn, width in enumerate([*WIDTHS, *WIDTHS[:7]]):
        table, scales, zero_points = stored(form, width, random)
        indices = random.integers(-ROWS, ROWS, entries)
        offsets = np.sort([0, 0, *random.integers(0, entries // 3, 9)]) if turn % 3 else None
        indices = indices.reshape(3, 4, -1) if offsets is None else indices
        weights = normal(indices.shape, np.float32, random) if turn % 5 < 2 else None
        options = {
            "reduction": [*POOLINGS, "sum"][turn % 5 - turn // 5],
            "format": form[1],
            "block_size": form[2],
        }
        options |= {"padding_idx": 3} if turn % 4 == 3 else {}
        options |= {"include_last_offset": 1} if turn % 6 == 5 else {}
        yield Call("QuantizedBag", table, indices, offsets, weights, scales, zero_points, **options)


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_quantized_bags(backend, form):
    for call in quantized_calls(form):
        call.check(backend)


@pytest.mark.large
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_long_quantized_bags_on_any_threads(backend, form):
    for call in itertools.islice(quantized_calls(form, 12_000), 3, 6):
        call.check_on_threads(backend)


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_quantized_bodies(form):
    for call in quantized_calls(form):
        call.check_outputs(run_body(call.op, *call.inputs, **call.attributes))


def test_a_lookup_has_the_bits_of_dequantize_linear(backend):
    table, scales, zero_points = stored(FORMS[5], 40, np.random.default_rng(0))
    rows = backend("QuantizedBag", table, np.arange(ROWS)[:, None], None, None, scales, zero_points)
    codes = table.astype(np.float32) - zero_points[:, None]
    np.testing.assert_array_equal(rows, codes * scales[:, None])


def padded_calls(dtype):
    random = np.random.default_rng(0)
    shapes = [(5,), (4, 7), (2, 3, 40), (0, 3), (3, 0), (2, 700)]
    for turn, (shape, reduction) in enumerate(itertools.product(shapes, POOLINGS)):
        table = normal((ROWS, *[(), (3,), (2, 33)][turn % 3]), dtype, random)
        table[5] = np.nan if turn % 7 == 3 else table[5]
        weights = [None, normal(shape, dtype, random), normal(shape[:1], dtype, random)][
            turn // 2 % 3
        ]
        yield Call(
            "PaddedBag", table, random.integers(-ROWS, ROWS, shape), weights, reduction=reduction
        )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_padded_bags(backend, dtype):
    for call in padded_calls(dtype):
        call.check(backend)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_padded_bodies(dtype):
    for call in padded_calls(dtype):
        call.check_outputs(run_body(call.op, *call.inputs, **call.attributes))


@pytest.mark.parametrize(
    "counts", [[], [0], [0, 0, 3, 0], [1, 40, 0, 2, 17, 16], [3] * 500], ids=len
)
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_repeat_indices(backend, counts, dtype):
    call = Call("RepeatIndices", np.array(counts, dtype))
    call.check(backend)
    call.check_outputs(run_body(call.op, *call.inputs))
