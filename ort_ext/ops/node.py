"""What every builder does."""

import numbers
from collections.abc import Sequence
from typing import Any

import onnx

from ort_ext.schema import DOMAIN, SCHEMAS, Attribute, Parameter, parse_program


def _checked(op: str, attribute: Attribute, value: object) -> float | int | str:
    """Give the value the attribute's ONNX type, so that alpha=1 is a float."""
    if attribute.kind == "float" and isinstance(value, numbers.Real):
        return float(value)
    if attribute.kind == "int" and isinstance(value, numbers.Integral):
        return int(value)
    if attribute.kind == "text" and isinstance(value, str):
        parse_program(value)
        return value
    if isinstance(value, str) and value in attribute.choices:
        return value
    kinds = {"float": "a number", "int": "an integer", "text": "a string"}
    allowed = kinds.get(attribute.kind) or "one of " + ", ".join(attribute.choices)
    raise ValueError(f"{op}: {attribute.name} is {value!r}, but must be {allowed}")


def _flat(op: str, formals: Sequence[Parameter], given: Sequence[Any]) -> Sequence[Any]:
    """`given`, with the list for a variadic last parameter spread out."""
    *single, repeated = given
    if not formals[-1].variadic:
        return given
    if isinstance(repeated, str) or not (repeated or formals[-1].optional):
        raise ValueError(f"{op}: {formals[-1].name} is {repeated!r}, but must be a list of names")
    return [*single, *(repeated or ())]


def make_node(
    op: str,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    name: str | None,
    /,
    **attributes: object,
) -> onnx.NodeProto:
    """Build a node of our domain. An input or an attribute of None is left out.

    An input or an output is a tensor's name or, if it is variadic, a list of them.
    """
    schema = SCHEMAS[op]
    inputs, outputs = _flat(op, schema.inputs, inputs), _flat(op, schema.outputs, outputs)
    parameters = schema.inputs_for(len(inputs))[: len(inputs)] + schema.outputs_for(len(outputs))
    for parameter, value in zip(parameters, [*inputs, *outputs], strict=True):
        name_or_blank = "" if value is None else value
        if not isinstance(name_or_blank, str) or not (name_or_blank or parameter.optional):
            raise ValueError(f"{op}: {parameter.name} is {value!r}, but must be a tensor's name")
    names = [value or "" for value in inputs]
    while not names[-1] and len(names) > schema.fewest_inputs:
        names.pop()
    node = onnx.helper.make_node(op, names, outputs, name=name, domain=DOMAIN)
    node.attribute.extend(
        onnx.helper.make_attribute(attribute.name, _checked(op, attribute, given))
        for attribute in schema.attributes
        if (given := attributes.get(attribute.name)) is not None or attribute.required
    )
    return node
