"""Between a stored model and onnx_ir's form of it, which lacks a few of ONNX's features."""

from __future__ import annotations

import copy
from collections.abc import Iterator

import onnx
import onnx_ir as ir

from ort_ext.rewrite import files
from ort_ext.rewrite.validation import ModelError, check_and_sort, check_contents

# While a model is rewritten, a type that onnx_ir cannot hold waits in its value's metadata.
_SET_ASIDE = "ort_ext.type"


def unsupported_part(proto: onnx.ModelProto) -> str | None:
    """Names a part of the model that onnx_ir would lose, if it has one."""
    if proto.training_info:
        return "training information"
    for graph in files.graphs(proto):
        attributes = (attribute for node in graph.node for attribute in node.attribute)
        if any(a.HasField("sparse_tensor") or a.sparse_tensors for a in attributes) or (
            isinstance(graph, onnx.GraphProto) and graph.sparse_initializer
        ):
            return "sparse tensors"
    return None


def _declarations(proto: onnx.ModelProto) -> Iterator[onnx.ValueInfoProto]:
    for graph in files.graphs(proto):
        yield from graph.value_info
        if isinstance(graph, onnx.GraphProto):
            yield from (*graph.input, *graph.output)


def _is_foreign(kind: onnx.TypeProto) -> bool:
    while (which := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, which).elem_type
    return which in ("map_type", "opaque_type")


def to_ir(loaded: files.Loaded) -> ir.Model:
    """Raises ModelError for a model that is damaged."""
    proto = loaded.proto
    check_contents(proto)
    if any(_is_foreign(value.type) for value in _declarations(proto)):
        proto = copy.deepcopy(proto)
        for value in _declarations(proto):
            if _is_foreign(value.type):
                value.metadata_props.add(key=_SET_ASIDE, value=value.type.SerializeToString().hex())
                value.ClearField("type")
    try:
        model = ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, ValueError) as error:
        while error.__cause__ is not None:
            error = error.__cause__  # type: ignore[assignment]
        raise ModelError(f"the graph is not valid ONNX: {error}") from None
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        check_and_sort(graph)
        if loaded.folder is not None:
            ir.external_data.set_base_dir(graph, loaded.folder)
    return model


def to_proto(model: ir.Model) -> onnx.ModelProto:
    try:
        proto = ir.serde.serialize_model(model)
    except ir.serde.SerdeError as error:
        raise ModelError(f"the graph is not valid ONNX: {error.__cause__}") from None
    for value in _declarations(proto):
        for position, entry in enumerate(value.metadata_props):
            if entry.key == _SET_ASIDE:
                value.type.ParseFromString(bytes.fromhex(entry.value))
                del value.metadata_props[position]
                break
    return proto
