"""Reads and writes models without bringing external weights into memory."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import mmap
import os
from codecs import BOM_UTF8
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, EncodeError  # type: ignore[import-untyped, unused-ignore]

from ort_ext.expansions.inlining import WITH_SUBGRAPHS
from ort_ext.rewrite.skeleton import read_skeleton
from ort_ext.rewrite.validation import ModelError, refuse_unknown_attributes, stored_bytes
from ort_ext.schema import DOMAIN

ModelSource = onnx.ModelProto | bytes | str | os.PathLike[str]

_CACHE_LINE, _PAGE, _CHUNK = 64, 4096, 1 << 24


@dataclasses.dataclass(frozen=True)
class Loaded:
    """A model as stored, and the folder that holds its external weights if it came from a file."""

    proto: onnx.ModelProto
    folder: Path | None


def lasting(source: ModelSource) -> ModelSource:
    """The same model, whatever later becomes of the caller's object or the working folder."""
    if isinstance(source, onnx.ModelProto):
        return serialize(source) or source
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"expected a ModelProto, bytes or a path, not {type(source).__name__}")
    return str(Path(source).absolute())


def is_runtime_format(source: ModelSource) -> bool:
    """Whether `source` is in ONNX Runtime's own format, .ort."""
    if isinstance(source, str | os.PathLike):
        with open(source, "rb") as file:
            source = file.read(8)
    return isinstance(source, bytes) and source[4:8] == b"ORTM"


def load(source: ModelSource) -> Loaded:
    """Raises OSError for a file that cannot be read, and ModelError for one that is no model."""
    if isinstance(source, onnx.ModelProto):
        return Loaded(_whole(source, "the given model"), None)
    if not isinstance(source, str | os.PathLike):
        return Loaded(_parse(lasting(source), "the given data"), None)  # type: ignore[arg-type]
    path = Path(source)
    if path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
        raise ModelError(f"{path} is not an ONNX model: it is larger than the format's 2 GiB")
    proto = _parse(path.read_bytes(), str(path))
    return Loaded(proto, _locate_weights(proto, path))


def load_skeleton(source: ModelSource) -> onnx.ModelProto | None:
    """The model's nodes, read quickly. None unless `source` is a model in the binary format."""
    if isinstance(source, onnx.ModelProto):
        return source
    if isinstance(source, bytes):
        skeleton = read_skeleton(source)
    elif os.path.getsize(source):
        with (
            open(source, "rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as view,
        ):
            skeleton = read_skeleton(view)
    else:
        return None
    return skeleton if skeleton and _is_whole(skeleton) else None


def _is_whole(proto: onnx.ModelProto) -> bool:
    # The opset imports are stored after the graph, so a file cut short lacks them.
    return bool(proto.ir_version and proto.HasField("graph") and proto.opset_import)


def _whole(proto: onnx.ModelProto, name: str) -> onnx.ModelProto:
    if not _is_whole(proto):
        raise ModelError(f"{name} is not an ONNX model, or is cut short")
    return proto


def _parse(content: bytes, name: str) -> onnx.ModelProto:
    if content.startswith(b"version https://git-lfs"):
        raise ModelError(f"{name} is a Git LFS pointer, not the model: run `git lfs pull`")
    if is_runtime_format(content):
        raise ModelError(
            f"{name} is in the runtime's .ort format; optimize the .onnx file it came from"
        )
    with contextlib.suppress(DecodeError):
        if _is_whole(proto := onnx.load_model_from_string(content)):
            return proto
    kind = onnx.serialization.registry.get_format_from_file_extension(Path(name).suffix)
    if kind in (None, "protobuf"):
        return _whole(onnx.ModelProto(), name)
    try:
        return _whole(onnx.load_model_from_string(content.removeprefix(BOM_UTF8), kind), name)
    except Exception as error:  # Each text format's parser has exceptions of its own.
        raise ModelError(f"{name} is not an ONNX model in the {kind} format: {error}") from None


def our_nodes(proto: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    if any(entry.domain == DOMAIN for entry in proto.opset_import):
        yield from (node for graph in graphs(proto) for node in graph.node if node.domain == DOMAIN)


def refuse_misspelt_attributes(proto: onnx.ModelProto) -> None:
    for node in our_nodes(proto):
        refuse_unknown_attributes(node.op_type, (attribute.name for attribute in node.attribute))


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
        size = stored_bytes(tensor)
        extent = (
            entries["location"],
            int(entries.get("offset", 0)),
            int(entries.get("length", size)),
        )
    except (KeyError, TypeError, ValueError):
        extent = "", -1, -1
    is_named = isinstance(extent[0], str) and "\0" not in extent[0]
    if not is_named or extent[1] < 0 or extent[2] < 0 or extent[2] != size:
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
            # Reading every attribute of every node would take longer than the runtime's load.
            if node.domain or node.op_type in WITH_SUBGRAPHS:
                for attribute in node.attribute:
                    pending += [attribute.g] if attribute.HasField("g") else attribute.graphs


def initializers(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for graph in graphs(proto):
        yield from graph.initializer if isinstance(graph, onnx.GraphProto) else ()


def external_tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for graph in graphs(proto):
        tensors = [attribute.t for node in graph.node for attribute in node.attribute]
        if isinstance(graph, onnx.GraphProto):
            tensors += graph.initializer
            tensors += [part for s in graph.sparse_initializer for part in (s.values, s.indices)]
        yield from filter(onnx.external_data_helper.uses_external_data, tensors)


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


def rename_weights(loaded: Loaded, name: str) -> None:
    """For a model that keeps all its external weights in one file."""
    for tensor in external_tensors(loaded.proto):
        _point_at(tensor, name, *_extent(tensor)[1:])


def save(loaded: Loaded, path: Path) -> None:
    if (content := serialize(loaded.proto)) is None:
        raise ModelError("the result is over 2 GiB: save the model with external weights first")
    path.write_bytes(content)
