"""A model computed in float64, to tell which of two results is nearer the truth."""

from __future__ import annotations

import itertools
import re
import tempfile
from collections.abc import Collection
from pathlib import Path

import onnx_ir as ir
import onnxruntime
from onnx_ir.passes.common import ShapeInferencePass

from ort_ext.commands.comparison import OpenSession, quiet_options
from ort_ext.providers import CPU
from ort_ext.rewrite import files
from ort_ext.rewrite.conversion import to_ir, to_proto, unsupported_part
from ort_ext.rewrite.normalize import UnreadableError, normalized
from ort_ext.session import create_session

_NARROW = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def widened(loaded: files.Loaded) -> OpenSession | None:
    """An operator with no float64 kernel stays as it is. None if the result does not load."""
    if unsupported_part(loaded.proto):
        return None
    try:
        model = normalized(to_ir(loaded))[0]
    except UnreadableError:
        return None
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    operators = {node.op_type for node in model.graph.all_nodes()}
    # These round on purpose, or have their type in an attribute.
    kept = {op for op in operators if re.search("Constant|Like|Random|Quantize|Sequence", op)}
    while True:
        opener = _opener(files.Loaded(to_proto(_in_float64(model.clone(), kept)), loaded.folder))
        try:
            opener(quiet_options(threads=1))
        except Exception as error:  # The runtime's exceptions share no narrower base.
            named = operators.intersection(re.findall(r"\w+", str(error))) - kept
            if not named:
                return None
            kept |= named
        else:
            return opener


def _opener(loaded: files.Loaded) -> OpenSession:
    def open_session(options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
        # The runtime would otherwise merge nodes into kernels that lack float64.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        with tempfile.TemporaryDirectory(prefix="ort-ext-") as folder:
            files.save(files.copy_weights(loaded, Path(folder, "weights")), Path(folder, "model"))
            return create_session(Path(folder, "model"), options, [CPU], optimize=False)

    return open_session


def _in_float64(model: ir.Model, kept: Collection[str]) -> ir.Model:
    """Casts around each node. Values still cross in and out of subgraphs in their own types."""
    serials = itertools.count()
    original = {
        value: value.dtype
        for node in model.graph.all_nodes()
        for value in (*node.inputs, *node.outputs)
        if value is not None and isinstance(value.type, ir.TensorType) and value.dtype in _NARROW
    }
    wide: dict[ir.Value, ir.Value] = {}

    def cast(value: ir.Value, dtype: ir.DataType | None) -> ir.Node:
        node = ir.node("Cast", [value], {"to": int(dtype or 0)})
        node.outputs[0].name = f"{value.name}/cast_{next(serials)}"
        return node

    for node in list(model.graph.all_nodes()):
        has_graphs = any(a.type == ir.AttributeType.GRAPH for a in node.attributes.values())
        if node.op_type in kept or node.op_type == "Cast" or has_graphs:
            continue
        widened_inputs = [(at, x) for at, x in enumerate(node.inputs) if x in original]
        for position, value in widened_inputs:
            if value not in wide:
                node.prepend(added := cast(value, ir.DataType.DOUBLE))
            node.replace_input_with(position, wide.get(value) or added.outputs[0])
        for value in (x for x in node.outputs if x in original and widened_inputs):
            # The node's result keeps its name and type, as a cast of the wide one.
            node.append(back := cast(value, original[value]))
            (narrow,) = back.outputs
            narrow.name, value.name = value.name, narrow.name
            narrow.type, narrow.shape, value.type, value.shape = value.type, value.shape, None, None
            for reader, position in value.uses():
                if reader is not back:
                    reader.replace_input_with(position, narrow)
            if value.is_graph_output() and (graph := node.graph) is not None:
                graph.outputs[:] = [narrow if x is value else x for x in graph.outputs]
            original[narrow], wide[narrow] = original.pop(value), value
    return model
