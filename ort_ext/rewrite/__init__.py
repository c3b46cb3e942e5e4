"""Mends an existing model, and replaces its slow subgraphs with our operators."""

from __future__ import annotations

import copy

import onnx
import onnx_ir as ir

from ort_ext.rewrite import files
from ort_ext.rewrite.engine import Optimizer
from ort_ext.rewrite.files import ModelSource
from ort_ext.rewrite.passes import Mend
from ort_ext.rewrite.report import ExportFaultWarning, Finding, Report
from ort_ext.rewrite.targets import TargetName
from ort_ext.rewrite.validation import ModelError

__all__ = [
    "ExportFaultWarning",
    "Finding",
    "ModelError",
    "Report",
    "optimize",
    "optimize_with_report",
    "rewrite",
]


def optimize(
    model: ModelSource, *, target: TargetName = "cpu", mend: Mend = True
) -> onnx.ModelProto:
    """Returns a new model that uses our operators where they are faster.

    Args:
        model: A ModelProto, which is not modified, or its bytes, or a path. The external weights
            of a file are read into the result, as `onnx.load` reads them.
        target: "cpu" or "cuda". "standard" only mends, in operators that any provider knows.
        mend: Whether an exporter's known faults are put right. With "all", so are the scatters
            that may be meant either to add or to overwrite.

    Raises:
        ModelError: The model is damaged.

    Warns:
        ExportFaultWarning: The model was exported wrongly.
    """
    result, report = optimize_with_report(model, target=target, mend=mend)
    report.warn_of_faults()
    return result


def optimize_with_report(
    model: ModelSource, *, target: TargetName = "cpu", mend: Mend = True
) -> tuple[onnx.ModelProto, Report]:
    """Like `optimize`, and also says what was mended, replaced and left."""
    result, report = Optimizer(target, mend).rewrite_stored(files.load(model))
    proto = copy.deepcopy(result.proto) if result.proto is model else result.proto
    if result.folder is not None:
        files.read_weights(result)
    return proto, report


def rewrite(model: ir.Model, *, target: TargetName = "cpu", mend: Mend = True) -> Report:
    """Like `optimize_with_report`, in place."""
    return Optimizer(target, mend).rewrite(model)
