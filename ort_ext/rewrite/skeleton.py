"""Reads a model's structure and skips its weights, which protobuf's own parser would copy."""

from __future__ import annotations

import mmap
from typing import Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

Buffer = bytes | mmap.mmap

# A field shorter than this is quicker to parse than to look into.
_LARGE = 4096
_VARINT, _WITH_LENGTH = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def read_skeleton(content: Buffer) -> onnx.ModelProto | None:
    """The model, whose large tensors have no data. None if `content` is not a model."""
    try:
        light = _without_weights(content, 0, len(content), onnx.ModelProto.DESCRIPTOR)
        return onnx.load_model_from_string(light)
    except (DecodeError, IndexError, KeyError, RecursionError):
        return None


def _read_varint(content: Buffer, at: int) -> tuple[int, int]:
    number = 0
    for count in range(10):
        number |= ((byte := content[at + count]) & 127) << 7 * count
        if byte < 128:
            return number, at + count + 1
    raise DecodeError


def _varint(number: int) -> bytes:
    shifts = range(0, max(number.bit_length(), 1), 7)
    return bytes(number >> shift & 127 | 128 * (shift != shifts[-1]) for shift in shifts)


def _without_weights(content: Buffer, at: int, end: int, descriptor: Any) -> bytes:
    pieces, copied = [], at
    while at < end:
        start = at
        key, at = _read_varint(content, at)
        if key & 7 not in (_VARINT, _WITH_LENGTH):
            at += _FIXED_SIZES[key & 7]
            continue
        length, at = _read_varint(content, at)
        if key & 7 == _VARINT:
            continue
        at += length
        if (
            length < _LARGE
            or at > end
            or (field := descriptor.fields_by_number.get(key >> 3)) is None
        ):
            continue
        if field.message_type is not None:
            inner = _without_weights(content, at - length, at, field.message_type)
            pieces += [content[copied:start], _varint(key), _varint(len(inner)), inner]
            copied = at
        elif descriptor is onnx.TensorProto.DESCRIPTOR and field.name.endswith("_data"):
            pieces.append(content[copied:start])
            copied = at
    if at > end:
        raise DecodeError
    return b"".join([*pieces, content[copied:end]])
