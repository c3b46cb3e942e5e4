"""Reads and writes models without bringing external weights into memory."""

from __future__ import annotations

import copy
import dataclasses
import math
import os
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, EncodeError  # type: ignore[import-untyped, unused-ignore]

ModelSource = onnx.ModelProto | bytes | str | os.PathLike[str]

_CACHE_LINE, _PAGE, _CHUNK = 64, 4096, 1 << 24


class ModelError(ValueError):
    """The model, or one of its files, is damaged or is not ONNX."""


@dataclasses.dataclass(frozen=True)
class Loaded:
    """A model as stored, and the folder that holds its external weights if it came from a file."""

    proto: onnx.ModelProto
    folder: Path | None


def load(source: ModelSource) -> Loaded:
    """Raises OSError for a file that cannot be read, and ModelError for one that is no model."""
    if isinstance(source, onnx.ModelProto):
        return Loaded(source, None)
    if isinstance(source, bytes | bytearray | memoryview):
        return Loaded(_parse(bytes(source), "the given data"), None)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"expected a ModelProto, bytes or a path, not {type(source).__name__}")
    path = Path(source)
    if path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
        raise ModelError(f"{path} is not an ONNX model: it is larger than the format's 2 GiB")
    proto = _parse(path.read_bytes(), str(path))
    return Loaded(proto, _locate_weights(proto, path))


def _parse(content: bytes, name: str) -> onnx.ModelProto:
    if content.startswith(b"version https://git-lfs"):
        raise ModelError(f"{name} is a Git LFS pointer, not the model: run `git lfs pull`")
    try:
        proto = onnx.load_model_from_string(content)
    except DecodeError:
        proto = onnx.ModelProto()
    # The opset imports are stored after the graph, so a file cut short lacks them.
    if not (proto.ir_version and proto.HasField("graph") and proto.opset_import):
        raise ModelError(f"{name} is not an ONNX model, or is cut short")
    return proto


def _locate_weights(proto: onnx.ModelProto, path: Path) -> Path:
    """Checks the files of weights, and points each tensor at its file's real name.

    Like the runtime, it reads only within the model's folder or, if the model is a link (as in
    the Hugging Face cache), within its target's.
    """
    tensors = list(external_tensors(proto))
    real = {name: (path.parent / name).resolve() for name in {_extent(t)[0] for t in tensors}}
    for folder in (path.parent.resolve(), path.resolve().parent):
        if all(file.is_relative_to(folder) for file in real.values()):
            break
    else:
        raise ModelError(f"{path} keeps weights outside its own folder")
    for tensor in tensors:
        name, offset, length = _extent(tensor)
        if not real[name].is_file() or real[name].stat().st_size < offset + length:
            problem = "cut short" if real[name].is_file() else "missing"
            raise ModelError(f"{path} keeps its weights in {name}, which is {problem}")
        _point_at(tensor, str(real[name].relative_to(folder)), offset, length)
    return folder


def _extent(tensor: onnx.TensorProto) -> tuple[str, int, int]:
    """The file, offset and length of an external tensor."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    try:
        size = (math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth + 7) // 8
        extent = (
            entries["location"],
            int(entries.get("offset", 0)),
            int(entries.get("length", size)),
        )
    except (KeyError, TypeError, ValueError):
        extent = "", -1, -1
    if extent[1] < 0 or extent[2] < 0 or extent[2] != size:
        raise ModelError(f"the record of where '{tensor.name}' is stored is damaged")
    return extent


def _point_at(tensor: onnx.TensorProto, name: str, offset: int, length: int) -> None:
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.ClearField("external_data")
    for key, value in {"location": name, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))


def graphs(proto: onnx.ModelProto) -> Iterator[onnx.GraphProto | onnx.FunctionProto]:
    """The main graph, the functions, and every graph inside them."""
    pending: list[onnx.GraphProto | onnx.FunctionProto] = [proto.graph, *proto.functions]
    while pending:
        yield (graph := pending.pop())
        for node in graph.node:
            for attribute in node.attribute:
                pending += [attribute.g] if attribute.HasField("g") else attribute.graphs


def external_tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for graph in graphs(proto):
        tensors = [attribute.t for node in graph.node for attribute in node.attribute]
        if isinstance(graph, onnx.GraphProto):
            tensors += graph.initializer
            tensors += [part for s in graph.sparse_initializer for part in (s.values, s.indices)]
        yield from filter(onnx.external_data_helper.uses_external_data, tensors)


def unsupported_part(proto: onnx.ModelProto) -> str | None:
    """Names a part of the model that onnx_ir would lose, if it has one."""
    if proto.training_info:
        return "training information"
    for graph in graphs(proto):
        attributes = (attribute for node in graph.node for attribute in node.attribute)
        if any(a.HasField("sparse_tensor") or a.sparse_tensors for a in attributes) or (
            isinstance(graph, onnx.GraphProto) and graph.sparse_initializer
        ):
            return "sparse tensors"
    return None


def to_ir(loaded: Loaded) -> ir.Model:
    try:
        model = ir.serde.deserialize_model(loaded.proto)
        model.graph.sort()
    except (ir.serde.SerdeError, ValueError) as error:
        while error.__cause__ is not None:
            error = error.__cause__  # type: ignore[assignment]
        raise ModelError(f"the graph is not valid ONNX: {error}") from None
    if loaded.folder is not None:
        ir.external_data.set_base_dir(model.graph, loaded.folder)
    return model


def weight_files(loaded: Loaded) -> set[Path]:
    return {Path(loaded.folder or "", _extent(t)[0]) for t in external_tensors(loaded.proto)}


def _chunks(tensor: onnx.TensorProto, folder: Path | None, size: int) -> Iterator[bytes]:
    name, offset, length = _extent(tensor)
    with Path(folder or "", name).open("rb") as file:
        file.seek(offset)
        for start in range(0, length, size):
            yield file.read(min(size, length - start))


def read_weights(loaded: Loaded) -> None:
    """Brings the external tensors into the proto, one at a time."""
    for tensor in external_tensors(loaded.proto):
        tensor.raw_data = b"".join(_chunks(tensor, loaded.folder, _extent(tensor)[2] or 1))
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")


def serialize(proto: onnx.ModelProto) -> bytes | None:
    """The model's bytes, unless there are more than the format allows."""
    try:
        content: bytes = proto.SerializeToString()
    except (EncodeError, ValueError):
        return None
    return content if len(content) <= onnx.checker.MAXIMUM_PROTOBUF else None


def copy_weights(loaded: Loaded, path: Path) -> Loaded:
    """Streams the external weights, if there are any, into one file, for a model beside it."""
    if not weight_files(loaded):
        return loaded
    proto = copy.deepcopy(loaded.proto)
    with path.open("wb") as file:
        for tensor in external_tensors(proto):
            length = _extent(tensor)[2]
            # The runtime can map a tensor into memory, with no copy, if it starts a page.
            file.write(bytes(-file.tell() % (_PAGE if length >= _PAGE else _CACHE_LINE)))
            offset = file.tell()
            file.writelines(_chunks(tensor, loaded.folder, _CHUNK))
            _point_at(tensor, path.name, offset, length)
    return Loaded(proto, path.parent)


def save(loaded: Loaded, path: Path) -> None:
    if (content := serialize(loaded.proto)) is None:
        raise ModelError("the result is over 2 GiB: save the model with external weights first")
    path.write_bytes(content)
