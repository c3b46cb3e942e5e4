"""`torch.onnx.export` with our operators."""

import io
import logging
import os
import warnings
from collections.abc import Callable
from typing import Any

import onnx
import onnxruntime
import torch
from onnxscript.version_converter import convert_version
from torch.onnx.verification import verify_onnx_program

from ort_ext.expansions import attach_functions, detach_functions
from ort_ext.rewrite import rewrite
from ort_ext.rewrite.targets import TargetName
from ort_ext.session import create_session
from ort_ext.torch import bags, counting, layers, scatters  # noqa: F401  (they register translations)
from ort_ext.torch.constants import exact_constants
from ort_ext.torch.nodes import TRANSLATIONS
from ort_ext.torch.tracing import export_with_torch

logger = logging.getLogger(__name__)

_OLDEST_TRACED_OPSET = 18


class Program(torch.onnx.ONNXProgram):
    """An ONNXProgram that keeps our operators when optimized, and runs our kernels when called."""

    target: TargetName = "cpu"

    def initialize_inference_session(self, initializer: Callable[..., Any] | None = None) -> None:
        super().initialize_inference_session(initializer or _create_session)

    def optimize(self) -> None:
        # torch's optimizer inlines local functions, which would replace our nodes by their bodies.
        detach_functions(self.model)
        with exact_constants():
            super().optimize()
        rewrite(self.model, target=self.target, mend=False)


def export(
    model: torch.nn.Module | torch.export.ExportedProgram,
    args: tuple[Any, ...] = (),
    f: str | os.PathLike[str] | io.BytesIO | None = None,
    *,
    custom_translation_table: dict[Any, Callable[..., Any]] | None = None,
    dynamo: bool = True,
    opset_version: int | None = None,
    optimize: bool = True,
    target: TargetName = "cpu",
    verify: bool = False,
    export_params: bool = True,
    keep_initializers_as_inputs: bool = False,
    external_data: bool = True,
    **options: Any,
) -> torch.onnx.ONNXProgram:
    """Exports as `torch.onnx.export` does, with its arguments, to a portable model.

    Scatters, embedding bags and the functions of this package become our operators; then, unless
    `optimize` is false, the model goes through our optimizer, for `target`.
    """
    if not dynamo:
        warnings.warn(
            "dynamo=False is ignored: the TorchScript exporter gets scatters wrong", stacklevel=2
        )
    stock = export_with_torch(
        model,
        args,
        custom_translation_table=TRANSLATIONS | (custom_translation_table or {}),
        opset_version=opset_version and max(opset_version, _OLDEST_TRACED_OPSET),
        optimize=optimize,
        **options,
    )
    assert stock is not None and stock.exported_program is not None
    bags.check_bags(stock.exported_program)
    if opset_version and opset_version < _OLDEST_TRACED_OPSET:
        # torch would lower the opset too, but fails on a graph that has only our nodes.
        stock.model.opset_imports.setdefault("", _OLDEST_TRACED_OPSET)
        convert_version(stock.model, opset_version, fallback=True)
    program = Program(stock.model, stock.exported_program)
    program.target = target
    if optimize:
        logger.info("%s", rewrite(program.model, target=target, mend=False))
    else:
        for note in attach_functions(program.model):
            logger.info("%s", note)

    if verify:
        _verify(program)
    if isinstance(f, io.BytesIO):
        onnx.save(program.model_proto, f)
    elif f is not None:
        program.save(
            f,
            include_initializers=export_params,
            keep_initializers_as_inputs=keep_initializers_as_inputs,
            external_data=external_data,
        )
    return program


def _create_session(model: str | bytes) -> onnxruntime.InferenceSession:
    return create_session(
        onnx.load_from_string(model) if isinstance(model, bytes) else model, optimize=False
    )


def _verify(program: Program) -> None:
    """As torch's own check, which runs before our nodes can be loaded."""
    for result in verify_onnx_program(program):
        if result.max_abs_diff >= 5e-3:
            warnings.warn(
                f"output {result.name!r} differs from torch's by {result.max_abs_diff:.3g}",
                stacklevel=3,
            )
    program.release()
