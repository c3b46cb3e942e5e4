"""Turning a graph of our nodes into a model that loads."""

import logging
from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from ort_ext.expansions import attach_functions
from ort_ext.schema import DOMAIN, OPSET

DEFAULT_OPSET = 21

logger = logging.getLogger(__name__)


def make_model(
    graph: onnx.GraphProto,
    *,
    opset_imports: Sequence[onnx.OperatorSetIdProto] = (),
    **fields: Any,
) -> onnx.ModelProto:
    """`onnx.helper.make_model`, with inferred shapes and a standard body for each node of ours.

    The standard opset is 21 unless `opset_imports` says otherwise. Any other domain that the graph
    uses is imported at version 1. The IR version is the lowest that serves.
    """
    model = ir.from_proto(onnx.helper.make_model(graph, opset_imports=opset_imports, **fields))
    model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx", DEFAULT_OPSET))
    model.opset_imports.setdefault(DOMAIN, OPSET)
    for node in model.graph.all_nodes():
        model.opset_imports.setdefault(node.domain, 1)
    if "ir_version" not in fields:
        imports = [onnx.helper.make_opsetid(*entry) for entry in model.opset_imports.items()]
        lowest = onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True)
        model.ir_version = max(lowest, 4)  # Before 4, every initializer had to be an input.
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    for note in attach_functions(model):
        logger.info("%s", note)
    return ir.to_proto(model)
