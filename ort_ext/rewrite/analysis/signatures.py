"""What an operator's schema says of its nodes: the names of inputs, and attributes' defaults."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from ort_ext.schema import DOMAIN, OPSET, SCHEMAS

# The rules and the analysis were written for the operators of these standard opsets. An older
# model is raised first, and a newer one is left alone.
# Before 14, Reshape cannot be given a size of 0.
OPSETS = range(14, 29)
RUNTIME_DOMAIN = "com.microsoft"


@dataclasses.dataclass(frozen=True)
class Signature:
    """One version of an operator.

    `defaults` has each attribute of any version, with None where there is no default, so that a
    rule reads every opset alike.
    """

    schema: OpSchema
    positions: Mapping[str, int]
    defaults: Mapping[str, Any]
    kinds: Mapping[str, int]
    required_inputs: tuple[int, ...]
    required_attributes: frozenset[str]
    input_counts: range
    output_counts: range

    def admits(self, node: ir.Node) -> bool:
        """Whether `node` has the inputs, outputs and attributes that the schema asks for."""
        inputs, attributes = node.inputs, node.attributes.data
        return (
            len(inputs) in self.input_counts
            and len(node.outputs) in self.output_counts
            and None not in map(inputs.__getitem__, self.required_inputs)
            and self.required_attributes <= attributes.keys()
            and all(self.kinds.get(name) == given.type for name, given in attributes.items())
        )


# The runtime's own operators that rules read: their inputs, how many are needed, and attributes.
_TRANSPOSES = {"alpha": 1.0, "transA": 0, "transB": 0}
_ACTIVATION = {"activation": "", **{f"activation_{x}": 0.0 for x in ("alpha", "beta", "gamma")}}
RUNTIME_OPERATORS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "FusedGemm": ("A B C", 2, _TRANSPOSES | _ACTIVATION | {"beta": 1.0}),
    "FusedMatMul": ("A B", 2, _TRANSPOSES | {"transBatchA": 0, "transBatchB": 0}),
    "GatherBlockQuantized": (
        "data indices scales zero_points",
        3,
        {"bits": 4, "block_size": 128, "gather_axis": 0, "quantize_axis": 1},
    ),
    "QuickGelu": ("X", 1, {"alpha": 1.702}),
}


def _runtime_schema(op_type: str) -> OpSchema:
    names, needed, defaults = RUNTIME_OPERATORS[op_type]
    options = OpSchema.FormalParameterOption
    inputs = [
        OpSchema.FormalParameter(
            name, "tensor(float)", param_option=options.Single if at < needed else options.Optional
        )
        for at, name in enumerate(names.split())
    ]
    attributes = [
        OpSchema.Attribute(x, onnx.helper.make_attribute(x, defaults[x])) for x in defaults
    ]
    outputs = [OpSchema.FormalParameter("output", "tensor(float)")]
    return OpSchema(
        op_type, RUNTIME_DOMAIN, 1, inputs=inputs, outputs=outputs, attributes=attributes
    )


def _versions(op_type: str, opset: int, domain: str) -> Iterator[OpSchema]:
    """From the one in force at `opset` back to the first."""
    if domain == RUNTIME_DOMAIN and op_type in RUNTIME_OPERATORS:
        yield _runtime_schema(op_type)
    while onnx.defs.has(op_type, opset, domain):
        yield (schema := onnx.defs.get_schema(op_type, opset, domain))
        opset = schema.since_version - 1


def _default(attribute: OpSchema.Attribute) -> Any:
    stored = attribute.default_value
    value = onnx.helper.get_attribute_value(stored) if stored.type else None
    return value.decode() if isinstance(value, bytes) else value


@functools.cache
def find_signature(op_type: str, opset: int, domain: str = "") -> Signature | None:
    if (schema := next(_versions(op_type, opset, domain), None)) is None:
        return None
    history = [*reversed([*_versions(op_type, OPSETS[-1], domain)]), schema]
    is_single = [formal.option == OpSchema.FormalParameterOption.Single for formal in schema.inputs]
    return Signature(
        schema,
        positions={x.name: at for version in history for at, x in enumerate(version.inputs)},
        defaults={name: _default(a) for v in history for name, a in v.attributes.items()},
        kinds={name: int(a.type) for name, a in schema.attributes.items()},  # type: ignore[call-overload]
        required_inputs=tuple(at for at, single in enumerate(is_single) if single),
        required_attributes=frozenset(name for name, a in schema.attributes.items() if a.required),
        input_counts=range(schema.min_input, schema.max_input + 1),
        output_counts=range(schema.min_output, schema.max_output + 1),
    )


def newest_signature(op_type: str) -> Signature:
    """Of the standard operator with this name or, if there is none, of ours or the runtime's."""
    signature = find_signature(op_type, OPSETS[-1])
    if signature is None and op_type in SCHEMAS:
        signature = find_signature(op_type, OPSET, DOMAIN)
    signature = signature or find_signature(op_type, 1, RUNTIME_DOMAIN)
    if signature is None:
        raise AttributeError(f"there is no operator {op_type}")
    return signature
