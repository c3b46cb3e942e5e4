"""The operators' schemas, read from the library and registered with onnx on import."""

import atexit
import ctypes
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx

# On import it indexes every schema by bare name, and would refuse a second Relu if ours came first.
import onnx.reference
from onnx.defs import OpSchema
from onnx.shape_inference import InferenceContext

from ort_ext import library

# Attributes that the optimizer sets for the CUDA kernels, and that change no result.
HINTS = ("ids_are_checked", "ids_are_sorted")


@dataclass(frozen=True)
class Parameter:
    """An input or an output. An output's types line up with its schema's."""

    name: str
    types: tuple[int, ...]
    optional: bool = False
    scalar: bool = False
    variadic: bool = False
    """Whether it is a last input or output that may be given any number of times."""
    has_own_type: bool = False
    """Whether it always has the type of input 0."""


@dataclass(frozen=True)
class Attribute:
    name: str
    kind: Literal["float", "int", "choice", "text"]
    default: float | int | str | None
    required: bool
    choices: tuple[str, ...]


@dataclass(frozen=True)
class Schema:
    name: str
    doc: str
    types: tuple[int, ...]
    """The ONNX element types that input 0 may have."""
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    attributes: tuple[Attribute, ...]

    def inputs_for(self, given: int) -> tuple[Parameter, ...]:
        """The inputs of a node that names `given` of them: a variadic one is repeated."""
        last = self.inputs[-1]
        return self.inputs + (last,) * (given - len(self.inputs)) * last.variadic

    @property
    def fewest_inputs(self) -> int:
        """ONNX wants a place for each input before a variadic one, even if it is left empty."""
        return len(self.inputs) - 1 if self.inputs[-1].variadic else 0

    def outputs_for(self, given: int) -> tuple[Parameter, ...]:
        return self.outputs * given if self.outputs[-1].variadic else self.outputs

    def output_types(self, own_type: int, given: int = 1) -> list[int]:
        return [output.types[self.types.index(own_type)] for output in self.outputs_for(given)]


def _parse(entry: dict[str, Any]) -> Schema:
    own = tuple(entry["types"])

    def parameter(fields: dict[str, Any], shares_type: bool) -> Parameter:
        types = own if shares_type else tuple(fields["types"])
        return Parameter(**{**fields, "types": types, "has_own_type": shares_type})

    return Schema(
        entry["name"],
        entry["doc"],
        own,
        tuple(parameter(fields, not fields["types"]) for fields in entry["inputs"]),
        tuple(parameter(fields, tuple(fields["types"]) == own) for fields in entry["outputs"]),
        tuple(Attribute(**{**a, "choices": tuple(a["choices"])}) for a in entry["attributes"]),
    )


@dataclass(frozen=True)
class Step:
    """A step of row programs. An element-wise one has the name of its ONNX operator."""

    name: str
    operands: str
    """A letter for each."""
    numbers: Sequence[str]
    is_elementwise: bool


@dataclass(frozen=True)
class Statement:
    """A line of a row program."""

    step: str
    operands: Sequence[int]
    """Earlier statements."""
    numbers: tuple[float, ...]
    width: int
    is_input: bool
    is_output: bool


def parse_program(program: str) -> list[Statement]:
    """Reads a row program as the kernel does. Raises ValueError with the kernel's message."""
    text = program.encode(errors="replace")
    try:
        entries = library.call("OrtExtParseProgram", text, ctypes.c_size_t(len(text)))["statements"]
    except RuntimeError as error:
        raise ValueError(str(error).removeprefix("ort-ext: ")) from None
    return [
        Statement(
            **entry | {"numbers": tuple(np.array(entry["numbers"], np.int64).view(float).tolist())}
        )
        for entry in entries
    ]


# Shape rules take sizes as integers: -1 if unknown, and lower for a named dimension.
_UNKNOWN = -1

# A number, None if it is unknown, or any other value as the name of a dimension.
Dimension = Any


@dataclass(frozen=True)
class StaticInput:
    """What is known of an input before any run."""

    shape: Sequence[Dimension] | None
    count: Dimension = None
    """The value of a scalar."""


def infer_shapes(
    schema: Schema, inputs: Sequence[StaticInput | None], attributes: Mapping[str, Any]
) -> list[list[Dimension] | None]:
    """Applies the library's own shape rule. None is an omitted input, or an unknown rank."""
    names: dict[Dimension, int] = {}

    def encode(size: Dimension) -> int:
        if size is None or isinstance(size, int):
            return _UNKNOWN if size is None else max(size, _UNKNOWN)
        return names.setdefault(size, _UNKNOWN - 1 - len(names))

    count = len(schema.inputs_for(len(inputs)))
    numbers, text = [count], b""
    for given in [*inputs, *[None] * count][:count]:
        numbers += [given is not None, encode(given and given.count)]
        shape = None if given is None else given.shape
        numbers += [_UNKNOWN] if shape is None else [len(shape), *map(encode, shape)]
    for attribute in schema.attributes:
        value = attributes.get(attribute.name)
        if attribute.kind == "choice":
            value = attribute.choices.index(value) if value in attribute.choices else None
        if attribute.kind == "text":
            text = value.encode(errors="replace") if isinstance(value, str) else b""
            value = len(text)
        if attribute.kind != "float":
            numbers += [True, value] if isinstance(value, int) else [False, 0]
    array = (ctypes.c_int64 * len(numbers))(*numbers)
    try:
        shapes = library.call("OrtExtInferShapes", schema.name.encode(), array, text)["shapes"]
    except RuntimeError:  # The kernel will name the fault in the program.
        return []
    sizes = {code: name for name, code in names.items()} | {_UNKNOWN: None}
    return [shape and [sizes.get(size, size) for size in shape] for shape in shapes]


def _static_input(node: InferenceContext, index: int, parameter: Parameter) -> StaticInput | None:
    if not node.has_input(index):
        return None
    count = None
    constant = node.get_input_data(index) if parameter.scalar else None
    if constant is not None and constant.data_location != onnx.TensorProto.EXTERNAL:
        values = onnx.numpy_helper.to_array(constant)
        if values.size == 1 and values.dtype.kind == "i":
            count = int(values.item())
    tensor = _tensor_type(node, index)
    dims = [
        d.dim_value if d.HasField("dim_value") else d.dim_param or None for d in tensor.shape.dim
    ]
    return StaticInput(dims if tensor.HasField("shape") else None, count)


def _tensor_type(node: InferenceContext, index: int) -> onnx.TypeProto.Tensor:
    return (node.get_input_type(index) or onnx.TypeProto()).tensor_type


def _infer(schema: Schema, node: InferenceContext) -> None:
    own_type = _tensor_type(node, 0).elem_type if node.has_input(0) else None
    if own_type is None or own_type not in schema.types:
        return
    parameters = enumerate(schema.inputs_for(node.get_num_inputs()))
    attributes = {
        attribute.name: given.s.decode(errors="replace") if given.s else given.i
        for attribute in schema.attributes
        if (given := node.get_attribute(attribute.name)) is not None
    }
    shapes = infer_shapes(schema, [_static_input(node, *each) for each in parameters], attributes)
    count = node.get_num_outputs()
    for index, element_type in enumerate(schema.output_types(own_type, count)[:count]):
        shape = shapes[index] if index < len(shapes) else None
        node.set_output_type(index, onnx.helper.make_tensor_type_proto(element_type, shape))


def _onnx_attribute(attribute: Attribute) -> OpSchema.Attribute:
    kinds = OpSchema.AttrType
    kind = {"float": kinds.FLOAT, "int": kinds.INT}.get(attribute.kind, kinds.STRING)
    if attribute.default is None:
        return OpSchema.Attribute(attribute.name, kind, required=attribute.required)
    default = float(attribute.default) if attribute.kind == "float" else attribute.default
    return OpSchema.Attribute(attribute.name, onnx.helper.make_attribute(attribute.name, default))


def _register(schema: Schema) -> None:
    constraints: dict[str, list[str]] = {}

    def formal(parameter: Parameter) -> OpSchema.FormalParameter:
        variable = "T" if parameter.has_own_type else f"T_{parameter.name}"
        names = (onnx.TensorProto.DataType.Name(t).lower() for t in dict.fromkeys(parameter.types))
        constraints[variable] = [f"tensor({name})" for name in names]
        options = OpSchema.FormalParameterOption
        single = options.Optional if parameter.optional else options.Single
        return OpSchema.FormalParameter(
            parameter.name,
            variable,
            param_option=options.Variadic if parameter.variadic else single,
            is_homogeneous=parameter.has_own_type or not parameter.variadic,
            min_arity=int(not parameter.optional),
        )

    registered = OpSchema(
        schema.name,
        DOMAIN,
        OPSET,
        schema.doc,
        inputs=[formal(parameter) for parameter in schema.inputs],
        outputs=[formal(parameter) for parameter in schema.outputs],
        type_constraints=[(variable, types, "") for variable, types in constraints.items()],
        attributes=[_onnx_attribute(attribute) for attribute in schema.attributes],
    )
    registered.set_type_and_shape_inference_function(functools.partial(_infer, schema))
    onnx.defs.register_schema(registered)
    # Some versions of onnx would free the function above after Python has gone, and crash.
    atexit.register(onnx.defs.deregister_schema, schema.name, OPSET, DOMAIN)


_exported = library.call("OrtExtSchemas")
DOMAIN: str = _exported["domain"]
OPSET: int = _exported["opset"]
SCHEMAS: dict[str, Schema] = {entry["name"]: _parse(entry) for entry in _exported["schemas"]}
STEPS: dict[str, Step] = {entry["name"]: Step(**entry) for entry in _exported["steps"]}

for _schema in SCHEMAS.values():
    _register(_schema)
