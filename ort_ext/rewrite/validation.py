"""Finds damage in a model before any rule reads it."""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterable

import onnx
import onnx_ir as ir
from google.protobuf.message import Message  # type: ignore[import-untyped, unused-ignore]

from ort_ext.expansions.inlining import subgraphs
from ort_ext.schema import SCHEMAS


class ModelError(ValueError):
    """The model, or one of its files, is damaged or is not ONNX."""


def refuse_unknown_attributes(op_type: str, names: Iterable[str]) -> None:
    """For a node of our domain. The library cannot see such a name, and would use the default."""
    if op_type not in SCHEMAS:
        return
    known = [attribute.name for attribute in SCHEMAS[op_type].attributes]
    # ONNX keeps names that start with two underscores for tools.
    for name in (name for name in map(str, names) if name not in known and name[:2] != "__"):
        close = difflib.get_close_matches(name, known, 1)
        advice = f"did you mean {close[0]!r}?" if close else f"it has {', '.join(known) or 'none'}."
        raise ModelError(f"{op_type} has no attribute {name!r}; {advice}")


def stored_bytes(tensor: onnx.TensorProto) -> int:
    """Raises ValueError or TypeError for a tensor whose type has no fixed size."""
    return (math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth + 7) // 8


def check_contents(message: Message) -> None:
    """Checks all text and tensors in `message`, which protobuf hands over unchecked."""
    pending = [message]
    while pending:
        if isinstance(message := pending.pop(), onnx.TensorProto):
            _check_tensor(message)
            continue
        if isinstance(message, onnx.AttributeProto) and not (message.type or message.ref_attr_name):
            raise ModelError(f"the model is damaged: the attribute {message.name!r} has no type")
        for field, content in message.ListFields():
            if field.type == field.TYPE_MESSAGE:
                pending += [content] if isinstance(content, Message) else content
            elif field.type == field.TYPE_STRING and not isinstance(content, str):
                _check_texts([content] if isinstance(content, bytes) else content)


def _check_texts(texts: Iterable[str | bytes]) -> None:
    for text in texts:
        if isinstance(text, bytes):
            raise ModelError(f"the model is damaged: {text[:80]!r} is not UTF-8 text")


def _check_tensor(tensor: onnx.TensorProto) -> None:
    entries = [*tensor.external_data, *tensor.metadata_props]
    _check_texts([tensor.name, tensor.doc_string, *(x for e in entries for x in (e.key, e.value))])
    try:
        if min(tensor.dims, default=0) < 0:
            is_whole = False
        elif tensor.data_location == onnx.TensorProto.EXTERNAL:
            is_whole = stored_bytes(tensor) >= 0
        elif tensor.data_type == onnx.TensorProto.STRING:
            is_whole = len(tensor.string_data) == math.prod(tensor.dims)
        elif tensor.HasField("raw_data"):
            is_whole = len(tensor.raw_data) == stored_bytes(tensor)
        else:
            is_whole = onnx.numpy_helper.to_array(tensor).shape == tuple(tensor.dims)
    except (KeyError, TypeError, ValueError):
        is_whole = False
    if not is_whole:
        raise ModelError(
            f"the model is damaged: the data of {tensor.name!r} does not fit its shape"
        )


def check_and_sort(graph: ir.Graph) -> None:
    """Checks that something makes each value that is read, and puts the nodes in that order."""
    if _first_unmade(graph, set()) is None:
        return
    try:
        graph.sort()
    except ValueError as error:
        raise ModelError(f"the graph is not valid ONNX: {error}") from None
    if (value := _first_unmade(graph, set())) is not None:
        raise ModelError(f"the graph is not valid ONNX: nothing makes {value.name!r}")


def _first_unmade(graph: ir.Graph, made: set[ir.Value | None]) -> ir.Value | None:
    made.update([None], graph.inputs, graph.initializers.values())
    for node in graph:
        if not made.issuperset(node.inputs):
            return next(value for value in node.inputs if value not in made)
        for subgraph in subgraphs(node):
            if (value := _first_unmade(subgraph, made)) is not None:
                return value
        made.update(node.outputs)
    return next((value for value in graph.outputs if value not in made), None)
