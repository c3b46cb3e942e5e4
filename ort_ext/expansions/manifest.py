"""A list of a model's own nodes in its metadata, where a tool that inlines them leaves it."""

from __future__ import annotations

import dataclasses
import json
import zlib
from typing import Any

import numpy as np
import onnx_ir as ir

KEY = "ai.ort_ext.nodes"
_SAMPLED, _MOST_SPELT_OUT = 256, 16


@dataclasses.dataclass(frozen=True)
class Port:
    """An input or an output of a listed node.

    A tool may fold a constant into one of another name. So a short one of integers is listed with
    its `content`, and any other with a `digest` by which it can be found. A tool may also merge
    Shape nodes, so a size is listed with what it `measures`: a name, and that node's attributes.
    """

    name: str
    dtype: int = 0
    shape: list[int] | None = None
    content: list[int] | None = None
    digest: int | None = None
    measures: tuple[str, dict[str, int]] | None = None


@dataclasses.dataclass(frozen=True)
class Entry:
    op_type: str
    attributes: dict[str, Any]
    inputs: list[Port]
    outputs: list[Port]


def constant_of(value: ir.Value) -> ir.TensorProtocol | None:
    node, tensor = value.producer(), None if value.is_graph_input() else value.const_value
    if node is not None and node.op_type == "Constant" and "value" in node.attributes:
        tensor = node.attributes["value"].as_tensor()
    return None if isinstance(tensor, ir.ExternalTensor) and not tensor.base_dir else tensor


def elements_of(tensor: ir.TensorProtocol) -> np.typing.NDArray[Any]:
    """Maps an external tensor. Its own numpy() would keep a file open for each."""
    if isinstance(tensor, ir.ExternalTensor) and tensor.size:
        return np.memmap(
            tensor.path, tensor.dtype.numpy(), "r", tensor.offset or 0, tensor.shape.numpy()
        )
    return tensor.numpy()


def digest_of(array: np.typing.NDArray[Any]) -> int:
    """Of a sample, since a table may be very large."""
    return zlib.crc32(array.flat[:: max(array.size // _SAMPLED, 1) | 1].tobytes())


def _attributes(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def _port(value: ir.Value | None) -> Port:
    if value is None:
        return Port("")
    if (tensor := constant_of(value)) is None:
        port, node = Port(value.name or "", int(value.dtype or 0)), value.producer()
        if node is None or node.op_type != "Shape" or node.inputs[0] is None:
            return port
        return dataclasses.replace(port, measures=(node.inputs[0].name or "", _attributes(node)))
    port, array = (
        Port(value.name or "", int(tensor.dtype), list(tensor.shape.numpy())),
        elements_of(tensor),
    )
    if array.dtype.kind == "i" and array.size <= _MOST_SPELT_OUT:
        return dataclasses.replace(port, content=array.ravel().tolist())
    return dataclasses.replace(port, digest=digest_of(array))


def record(model: ir.Model, nodes: list[ir.Node]) -> None:
    def without_defaults(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        return {name: value for name, value in fields if value is not None}

    entries = [
        Entry(
            node.op_type,
            _attributes(node),
            list(map(_port, node.inputs)),
            list(map(_port, node.outputs)),
        )
        for node in nodes
    ]
    listed = [dataclasses.asdict(entry, dict_factory=without_defaults) for entry in entries]
    if listed:
        model.metadata_props[KEY] = json.dumps(listed, separators=(",", ":"))


def read(model: ir.Model) -> list[Entry]:
    """A damaged list counts as none, since the model means the same without it."""
    try:
        return [
            Entry(
                **entry
                | {side: [Port(**port) for port in entry[side]] for side in ("inputs", "outputs")}
            )
            for entry in json.loads(model.metadata_props.get(KEY, "[]"))
        ]
    except (ValueError, TypeError, KeyError, RecursionError):
        return []
