"""TensorFlow ops that are stated as formulas.

A node passes through tf2onnx as it is, with what TensorFlow knows of its inputs, and is expanded
afterwards. A formula takes those inputs as `Given`, and then the attributes that it names.
"""

import dataclasses
import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from tf2onnx.graph import Graph, Node

from ort_ext.expansions.expr import Body, Expr, NoBodyError
from ort_ext.expansions.inlining import inline_functions
from ort_ext.schema import DOMAIN, OPSET
from ort_ext.tf.handlers import handles

_PREFIX, _LONGEST_CONSTANT = "TensorFlow", 64

Formula = Callable[..., Expr | Sequence[Expr]]
_FORMULAS: dict[str, Formula] = {}


@dataclasses.dataclass
class Given(Expr):
    """An input. `dims` has -1 for an unknown size, and `content` is that of a short constant."""

    body: Body
    value: ir.Value
    dtype: ir.DataType
    dims: list[int] | None
    content: Any


def formula(*names: str, **fixed: Any) -> Callable[[Formula], Formula]:
    """`fixed` are further keywords for the formula."""

    def register(function: Formula) -> Formula:
        def mark(graph: Graph, node: Node) -> None:
            inputs = []
            for name, source in zip(node.input, node.inputs, strict=True):
                array = (
                    source.get_tensor_value(as_list=False) if source and source.is_const() else None
                )
                is_short = (
                    array is not None
                    and array.dtype.kind == "i"
                    and array.size <= _LONGEST_CONSTANT
                )
                inputs.append(
                    [
                        graph.get_dtype(name),
                        graph.get_shape(name),
                        np.asarray(array).tolist() if is_short else None,
                    ]
                )
            wanted = inspect.signature(function).parameters
            attributes = {x: node.get_attr_value(x) for x in node.attr if x in wanted}
            call = json.dumps([inputs, attributes | fixed], default=bytes.decode)
            node.type = _PREFIX + node.type
            node.set_attr("call", call)

        handles(names)(mark)
        _FORMULAS.update({_PREFIX + name: function for name in names})
        return function

    return register


def expand_formulas(model: ir.Model) -> None:
    """Raises NoBodyError for a node that its formula does not cover."""
    opset = model.opset_imports[""]
    for serial, node in enumerate([x for x in model.graph.all_nodes() if x.op_type in _FORMULAS]):
        body, (inputs, attributes) = Body(opset), json.loads(node.attributes["call"].as_string())
        given = [Given(body, ir.Value(), ir.DataType(code), *known) for code, *known in inputs]
        try:
            results = _FORMULAS[node.op_type](*given, **attributes)
            if body.needed_opset > opset:
                raise NoBodyError(f"it needs opset {body.needed_opset} or later")
        except NoBodyError as error:
            raise NoBodyError(
                f"{node.op_type.removeprefix(_PREFIX)} (node {node.name}): {error}"
            ) from None
        outputs = [x.value for x in ([results] if isinstance(results, Expr) else results)]
        imports = {"": opset, DOMAIN: OPSET}
        graph = ir.Graph(
            [x.value for x in given], outputs, nodes=body.tape.nodes, opset_imports=imports
        )
        node.overload = str(serial)
        model.functions[node.op_identifier()] = ir.Function(
            *node.op_identifier(), graph=graph, attributes=[]
        )
    inline_functions(model, lambda function: function.name in _FORMULAS)
    RemoveUnusedNodesPass()(model)
