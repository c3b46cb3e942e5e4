"""Mends an existing model, and replaces its slow subgraphs with our operators."""

from __future__ import annotations

import copy
import warnings

import onnx
import onnx_ir as ir

from ort_ext.rewrite import files
from ort_ext.rewrite.engine import Optimizer
from ort_ext.rewrite.files import ModelSource
from ort_ext.rewrite.passes import Mend
from ort_ext.rewrite.report import ExportFaultWarning, Finding, Report, describe
from ort_ext.rewrite.targets import TargetName
from ort_ext.rewrite.validation import ModelError

__all__ = [
    "ExportFaultWarning",
    "Finding",
    "ModelError",
    "Report",
    "optimize",
    "optimize_with_report",
    "quantize_tables",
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
    return _rewritten(model, Optimizer(target, mend))


def quantize_tables(
    model: ModelSource, bits: int = 8, *, target: TargetName = "cpu", mend: Mend = True
) -> onnx.ModelProto:
    """Like `optimize`, and also stores each float32 embedding table in 4, 8 or 16 `bits`.

    The model may be optimized already. A warning names the tables that had to stay as they are.
    """
    if bits not in (4, 8, 16):
        raise ValueError(f"bits is {bits!r}, but must be 4, 8 or 16")
    if target == "standard":
        raise ValueError('quantized tables need our operators, so target must be "cpu" or "cuda"')
    result, report = _rewritten(model, Optimizer(target, mend, bits))
    report.warn_of_faults()
    if report.unquantized:
        lines = ["Some tables were not quantized.", *describe(report.unquantized)]
        warnings.warn("\n".join(lines), stacklevel=2)
    return result


def _rewritten(model: ModelSource, optimizer: Optimizer) -> tuple[onnx.ModelProto, Report]:
    result, report = optimizer.rewrite_stored(files.load(model))
    proto = copy.deepcopy(result.proto) if result.proto is model else result.proto
    if result.folder is not None:
        files.read_weights(result)
    return proto, report


def rewrite(model: ir.Model, *, target: TargetName = "cpu", mend: Mend = True) -> Report:
    """Like `optimize_with_report`, in place."""
    return Optimizer(target, mend).rewrite(model)
