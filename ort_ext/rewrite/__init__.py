"""Replaces the slow subgraphs of an existing model with our operators."""

from __future__ import annotations

import copy
import dataclasses

import onnx
import onnx_ir as ir

from ort_ext.rewrite import files
from ort_ext.rewrite.engine import rewrite
from ort_ext.rewrite.files import Loaded, ModelError, ModelSource
from ort_ext.rewrite.report import ExportFaultWarning, Finding, Report

__all__ = [
    "ExportFaultWarning",
    "Finding",
    "ModelError",
    "Report",
    "optimize",
    "optimize_with_report",
    "rewrite",
]


def optimize(model: ModelSource) -> onnx.ModelProto:
    """Returns a new model that means the same and uses our operators where they are faster.

    Args:
        model: A ModelProto, which is not modified, or its bytes, or a path. The external weights
            of a file are read into the result, as `onnx.load` reads them.

    Warns:
        ExportFaultWarning: The model bears the mark of an exporter's known fault.
    """
    result, report = optimize_with_report(model)
    report.warn_of_faults()
    return result


def optimize_with_report(model: ModelSource) -> tuple[onnx.ModelProto, Report]:
    """Like `optimize`, and also says what was replaced and what was left."""
    result, report = rewrite_loaded(files.load(model))
    proto = copy.deepcopy(result.proto) if result.proto is model else result.proto
    if result.folder is not None:
        files.read_weights(result)
    return proto, report


def rewrite_loaded(loaded: Loaded) -> tuple[Loaded, Report]:
    """Gives back `loaded` itself if there is nothing to change. External weights stay on disk."""
    if part := files.unsupported_part(loaded.proto):
        return loaded, Report(notes=[f"Nothing was rewritten: the model has {part}."])
    model = files.to_ir(loaded)
    report = rewrite(model)
    if not report.replaced and not report.operators:
        return loaded, report
    return dataclasses.replace(loaded, proto=ir.serde.serialize_model(model)), report
