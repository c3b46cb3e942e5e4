"""Gives each of our nodes a model-local function, which runs where the library is not loaded."""

import contextlib
import dataclasses
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from ort_ext.expansions import activations, bags, manifest, others, programs, searches, segments  # noqa: F401  (they register)
from ort_ext.expansions.expr import LOWEST_OPSET, Body, Expr, NoBodyError, require
from ort_ext.expansions.inlining import callees_first, inline_functions
from ort_ext.expansions.opset import all_nodes, raise_ir_version, raise_opset, standard_opset
from ort_ext.expansions.registry import EXPANSIONS
from ort_ext.schema import DOMAIN, HINTS, OPSET, SCHEMAS, Schema

IR_VERSION_WITH_OVERLOADS = 10
TRIPWIRE = "this model needs ONNX Runtime 1.27 or later, or the ort-ext library"
UNKNOWN = ir.DataType.UNDEFINED
PYTHON_TYPES = {"float": float, "int": int, "choice": str, "text": str}


@dataclasses.dataclass(frozen=True)
class Signature:
    """All that a body depends on. Nodes with equal signatures share a function."""

    op_type: str
    input_types: tuple[ir.DataType | None, ...]  # None is an omitted input.
    attributes: tuple[tuple[str, Any], ...]
    outputs: int

    @property
    def overload(self) -> str:
        types = [None if dtype is None else dtype.name for dtype in self.input_types]
        return hashlib.sha256(repr((types, self.attributes)).encode()).hexdigest()[:12]


def attach_functions(model: ir.Model, *, is_for_any_provider: bool = False) -> list[str]:
    """Makes `model` portable, in place, and returns notes for the user.

    Calling it again changes nothing. A node that cannot have a body is left as it is, with a note.
    With `is_for_any_provider`, no body has a loop, or computes in float64 unless its inputs do.
    """
    detach_functions(model)
    if not _our_nodes(model):
        return []
    _import_domain(model)
    _free_reserved_names(model.graph)
    _resolve_types(model)
    if (opset := standard_opset(model)) is None:
        opset = model.opset_imports[""] = LOWEST_OPSET

    notes = []
    callers: dict[Signature, list[ir.Node]] = {}
    needed: dict[Signature, int] = {}
    for node in _our_nodes(model):
        try:
            signature = _signature(node)
            if signature not in needed:
                needed[signature] = _build(signature, opset)[1]
            callers.setdefault(signature, []).append(node)
        except NoBodyError as error:
            notes.append(_needs_library(node.op_type, str(error)))

    blockers: dict[int, str] = {}
    for target in sorted({version for version in needed.values() if version > opset}, reverse=True):
        if blocker := raise_opset(model, opset, target):
            blockers[target] = blocker
            continue
        raised = model.opset_imports[""]
        notes.append(f"Raised the opset from {opset} to {raised}, to run without the library.")
        opset = raised
        break

    for signature, nodes in callers.items():
        if blocker := blockers.get(needed[signature]):
            reason = (
                f"its standard form needs opset {needed[signature]}, "
                f"and the model's {blocker} cannot safely be raised from {opset}"
            )
            notes.append(_needs_library(signature.op_type, reason))
            continue
        function = _build(signature, opset, is_for_any_provider=is_for_any_provider)[0]
        model.functions[function.identifier()] = function
        raise_ir_version(model, IR_VERSION_WITH_OVERLOADS)
        for node in nodes:
            node.overload = function.overload
    forms: defaultdict[str, list[ir.Function]] = defaultdict(list)
    for (domain, op_type, _), function in model.functions.items():
        forms[op_type] += [function] if _is_known(domain, op_type) else []
    for op_type, functions in forms.items():
        if len(functions) > 1:
            model.functions[DOMAIN, op_type, ""] = _tripwire(op_type, functions, opset)
    if not is_for_any_provider:
        manifest.record(model, [x for x in model.graph if x.overload and x.domain == DOMAIN])
    return list(dict.fromkeys(notes))


def detach_functions(model: ir.Model) -> None:
    """Removes our functions, so that a pass that inlines functions leaves our nodes whole.

    An operator from a later release keeps its function, which is all that can run it.
    """
    for identifier in [key for key in model.functions if _is_known(*key[:2])]:
        del model.functions[identifier]
    for node in _our_nodes(model):
        node.overload = ""
    model.metadata_props.pop(manifest.KEY, None)


def operators_in_body(node: ir.Node, model: ir.Model) -> set[str]:
    """Raises NoBodyError for a node that can have none."""
    function = _build(_signature(node), standard_opset(model) or LOWEST_OPSET)[0]
    return {inner.op_type for inner in function}


def expand_programs(model: ir.Model, holding: str = "") -> int:
    """Replaces each RowProgram whose text is `holding` that by separate nodes, ours among them.

    Returns their number.
    """
    nodes = [node for node in _our_nodes(model) if node.op_type == "RowProgram"]
    nodes = [node for node in nodes if holding in str(node.attributes.get_string("program"))]
    if nodes:
        _resolve_types(model)
    for node in nodes:
        with contextlib.suppress(NoBodyError):
            opset = max(standard_opset(model) or LOWEST_OPSET, LOWEST_OPSET)
            function = _build(_signature(node), opset, has_our_operators=True)[0]
            model.functions[function.identifier()], node.overload = function, function.overload
    count = sum(bool(node.overload) for node in nodes)
    if count:
        inline_functions(model, lambda function: _is_known(function.domain, function.name))
    return count


def _needs_library(op_type: str, reason: str) -> str:
    return f"This model needs the ort-ext library for {op_type}: {reason}."


def _is_known(domain: str, op_type: str) -> bool:
    return domain == DOMAIN and op_type in SCHEMAS


def _our_nodes(model: ir.Model) -> list[ir.Node]:
    """Those that no function of the model stands for."""
    nodes = (node for node in all_nodes(model) if node.domain == DOMAIN)
    return [n for n in nodes if n.op_type in SCHEMAS or n.op_identifier() not in model.functions]


def _import_domain(model: ir.Model) -> None:
    model.opset_imports.setdefault(DOMAIN, OPSET)
    for function in model.functions.values():
        if any(node.domain == DOMAIN for node in function.all_nodes()):
            function.opset_imports.setdefault(DOMAIN, OPSET)


def _free_reserved_names(graph: ir.Graph) -> None:
    """The runtime fails if it inlines a body under names that an earlier inlining has left."""
    values = [*graph.inputs, *graph.initializers.values(), *(x for n in graph for x in n.outputs)]
    names = {value.name for value in values}
    free = (name for serial in itertools.count() if (name := f"inlined_{serial}") not in names)
    for value in values:
        is_public = value.is_graph_input() or value.is_graph_output()
        if (value.name or "").startswith("_inlfunc_") and not is_public:
            # Renaming a stored tensor would change the caller's model.
            if isinstance(value.const_value, ir.serde.TensorProtoTensor):
                value.const_value = ir.tensor(value.const_value.numpy())
            value.name = next(free)


def _is_generic(node: ir.Node) -> bool:
    untyped = any(value is not None and _dtype(value) == UNKNOWN for value in node.inputs)
    return untyped or any(attribute.is_ref() for attribute in node.attributes.values())


def _dtype(value: ir.Value) -> ir.DataType:
    return value.dtype or (UNKNOWN if value.const_value is None else value.const_value.dtype)


def _resolve_types(model: ir.Model) -> None:
    """Finds missing types. A local function may differ from call to call, so it is inlined."""
    generic: set[ir.OperatorIdentifier] = set()
    for function in callees_first(model):
        if any(
            _is_generic(node)
            if _is_known(node.domain, node.op_type)
            else node.op_identifier() in generic
            for node in function.all_nodes()
        ):
            generic.add(function.identifier())
    if generic:
        inline_functions(model, lambda function: function.identifier() in generic)
    if any(_is_generic(node) for node in _our_nodes(model)):
        ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)


def _signature(node: ir.Node) -> Signature:
    require(node.op_type in EXPANSIONS, "it has no form in standard ONNX")
    schema = SCHEMAS[node.op_type]
    types = [None if value is None else _dtype(value) for value in node.inputs]
    formals = schema.inputs_for(len(types))
    require(0 < len(types) <= len(formals), f"it has {len(types)} inputs")
    require(
        len(node.outputs) == len(schema.outputs_for(len(node.outputs))),
        f"it has {len(node.outputs)} outputs",
    )
    if types[0] == UNKNOWN and schema.outputs[0].types == schema.inputs[0].types:
        types[0] = _dtype(node.outputs[0])
    require(types[0] != UNKNOWN, f"the type of {schema.inputs[0].name} is unknown")
    for formal, dtype in itertools.zip_longest(formals, types):
        if dtype is None:
            require(formal.optional, f"{formal.name} is missing")
        else:
            require(dtype in (UNKNOWN, *formal.types), f"{formal.name} is {dtype.name}")

    declared = {attribute.name: attribute for attribute in schema.attributes}
    for name, given in node.attributes.items():
        require(name in declared, f"it has no attribute {name}")
        kind, choices = declared[name].kind, declared[name].choices
        is_allowed = type(given.value) is PYTHON_TYPES[kind] and given.value in (
            choices or [given.value]
        )
        require(is_allowed, f"{name} is {given.value!r}")
    for name, attribute in declared.items():
        require(name in node.attributes or not attribute.required, f"{name} is missing")
    values = sorted((name, _as_stored(given.value)) for name, given in node.attributes.items())
    return Signature(node.op_type, tuple(types), tuple(values), len(node.outputs))


def _as_stored(value: Any) -> Any:
    """A float attribute means its float32 value."""
    return float(np.float32(value)) if isinstance(value, float) else value


def _formals(schema: Schema, count: int) -> list[ir.Value]:
    formals = enumerate(schema.inputs_for(count)[:count])
    return [ir.Value(name=formal.name + f"_{i}" * formal.variadic) for i, formal in formals]


def _build(signature: Signature, opset: int, **abilities: bool) -> tuple[ir.Function, int]:
    """The function for `opset`, and the lowest opset in which it is valid."""
    schema = SCHEMAS[signature.op_type]
    body = Body(opset, **abilities)
    formals = _formals(schema, len(signature.input_types))
    inputs = [
        None if dtype is None else Expr(body, formal, dtype)
        for formal, dtype in zip(formals, signature.input_types, strict=True)
    ]
    inputs += [None] * (len(schema.inputs) - len(inputs))
    defaults = {attribute.name: _as_stored(attribute.default) for attribute in schema.attributes}
    values = defaults | dict(signature.attributes)
    results = EXPANSIONS[signature.op_type](
        *inputs, **{k: x for k, x in values.items() if k not in HINTS}
    )
    outputs = [result.value for result in (results if isinstance(results, tuple) else [results])]
    require(len(outputs) == signature.outputs, f"it has {signature.outputs} outputs")
    graph = ir.Graph(formals, outputs, nodes=body.tape.nodes, opset_imports={"": opset})
    for node in graph.all_nodes():
        node.name = None
    return _function(
        schema, signature.overload, graph, dict(signature.attributes)
    ), body.needed_opset


def _tripwire(op_type: str, forms: list[ir.Function], opset: int) -> ir.Function:
    """A function that no node calls, and that fails to load under the name of the remedy.

    A runtime that ignores overloads takes an operator's last function for all of its nodes, and
    would otherwise give wrong results silently.
    """
    schema, body = SCHEMAS[op_type], Body(opset)
    formals = _formals(schema, max(len(form.inputs) for form in forms))
    impossible = body.constant([-2, -2], ir.DataType.INT64).value
    outputs = [
        body.tape.op("Reshape", [formals[0], impossible], name=f"{TRIPWIRE} ({position})")
        for position in range(max(len(form.outputs) for form in forms))
    ]
    graph = ir.Graph(formals, outputs, nodes=body.tape.nodes, opset_imports={"": opset})
    return _function(schema, "", graph, (attribute.name for attribute in schema.attributes))


def _function(schema: Schema, overload: str, graph: ir.Graph, names: Iterable[str]) -> ir.Function:
    formals = schema.outputs_for(len(graph.outputs))
    for position, (output, formal) in enumerate(zip(graph.outputs, formals, strict=True)):
        output.name = formal.name + f"_{position}" * formal.variadic
    attributes = [ir.Attr(name, ir.AttributeType.UNDEFINED, None) for name in names]
    return ir.Function(DOMAIN, schema.name, overload, graph=graph, attributes=attributes)
