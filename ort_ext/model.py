"""Turning a graph of our nodes into a model that loads."""

import logging
from collections.abc import Sequence
from typing import Any

import onnx
from onnx_ir.passes.common import ShapeInferencePass

from ort_ext.expansions import attach_functions
from ort_ext.rewrite.conversion import to_ir, to_proto, unsupported_part
from ort_ext.rewrite.files import Loaded, graphs, refuse_misspelt_attributes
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
    versions = {entry.domain: entry.version for entry in opset_imports}
    versions.setdefault("", versions.pop("ai.onnx", DEFAULT_OPSET))
    versions.setdefault(DOMAIN, OPSET)
    proto = onnx.helper.make_model(graph, opset_imports=[], **fields)
    for node in (node for scope in graphs(proto) for node in scope.node):
        if node.domain != "ai.onnx":
            versions.setdefault(node.domain, 1)
    proto.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in versions.items())
    if "ir_version" not in fields:
        lowest = onnx.helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)
        proto.ir_version = max(lowest, 4)  # Before 4, every initializer had to be an input.

    refuse_misspelt_attributes(proto)
    if part := unsupported_part(proto):
        logger.info("This model needs the ort-ext library: it has %s.", part)
        return onnx.shape_inference.infer_shapes(proto)
    model = to_ir(Loaded(proto, None))
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    for note in attach_functions(model):
        logger.info("%s", note)
    return to_proto(model)
