"""What every builder does."""

import numbers
from collections.abc import Sequence
from typing import Any

import onnx

from ort_ext.schema import DOMAIN, SCHEMAS, Attribute


def _checked(op: str, attribute: Attribute, value: object) -> float | int | str:
    """Give the value the attribute's ONNX type, so that alpha=1 is a float."""
    if attribute.kind == "float" and isinstance(value, numbers.Real):
        return float(value)
    if attribute.kind == "int" and isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, str) and value in attribute.choices:
        return value
    kinds = {"float": "a number", "int": "an integer"}
    allowed = kinds.get(attribute.kind) or "one of " + ", ".join(attribute.choices)
    raise ValueError(f"{op}: {attribute.name} is {value!r}, but must be {allowed}")


def make_node(
    op: str,
    inputs: Sequence[Any],
    outputs: Sequence[str],
    name: str | None,
    /,
    **attributes: object,
) -> onnx.NodeProto:
    """Build a node of our domain. An input or an attribute of None is left out.

    An input is a tensor's name or, if it is variadic, a list of them.
    """
    schema = SCHEMAS[op]
    if schema.inputs[-1].variadic:
        *inputs, repeated = inputs
        if isinstance(repeated, str) or not repeated:
            formal = schema.inputs[-1].name
            raise ValueError(f"{op}: {formal} is {repeated!r}, but must be a list of names")
        inputs += repeated
    parameters = schema.inputs_for(len(inputs)) + schema.outputs
    for parameter, value in zip(parameters, [*inputs, *outputs], strict=True):
        name_or_blank = "" if value is None else value
        if not isinstance(name_or_blank, str) or not (name_or_blank or parameter.optional):
            raise ValueError(f"{op}: {parameter.name} is {value!r}, but must be a tensor's name")
    names = [value or "" for value in inputs]
    while not names[-1]:
        names.pop()
    node = onnx.helper.make_node(op, names, outputs, name=name, domain=DOMAIN)
    node.attribute.extend(
        onnx.helper.make_attribute(attribute.name, _checked(op, attribute, given))
        for attribute in schema.attributes
        if (given := attributes.get(attribute.name)) is not None or attribute.required
    )
    return node
