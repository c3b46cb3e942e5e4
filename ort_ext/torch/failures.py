"""One short message for an export that failed, in place of torch's pages."""

import contextlib
import io
import logging
import re
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

_OURS = str(Path(__file__).parents[1])
_INTERNAL = (str(Path(torch.__file__).parent) + "/", _OURS + "/", "<")
_INSTALLED = tuple(sysconfig.get_paths()[name] for name in ("stdlib", "purelib"))
_FRAME = re.compile(r'File "(.*)", line (\d+), in .*\n(.*)')
_LONGEST_CAUSE = 400


class ExportError(torch.onnx.OnnxExporterError):
    """A model could not be exported. `original` is torch's own error, in full."""

    original: BaseException


class UnsupportedError(NotImplementedError):
    """Its message gives both the cause and what to try."""


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _where(trace: str) -> str:
    """The innermost line of the user's own files or, without one, of any package but torch."""
    frames = [x for x in _FRAME.findall(trace) if not x[0].startswith(_INTERNAL)]
    own = [x for x in frames if not x[0].startswith(_INSTALLED)]
    shown = dict.fromkeys([*own[-1:], *frames[-1:]])
    return "".join(
        f'\n  File "{file}", line {line}\n    {code.strip()}' for file, line, code in shown
    )


def _failed_node(causes: list[BaseException]) -> Any:
    frames = (frame for x in causes for frame, _ in traceback.walk_tb(x.__traceback__))
    nodes = (
        frame.f_locals.get("node")
        for frame in frames
        if "torch.onnx" in frame.f_globals.get("__name__", "")
    )
    return next((x for x in nodes if isinstance(x, torch.fx.Node)), None)


def _explained(error: BaseException) -> str:
    causes = list(_causes(error))
    root, node = causes[-1], _failed_node(causes)
    said = re.sub(r"\x1b\[\d+m", "", str(root)).strip().partition("\n\n")[0][:_LONGEST_CAUSE]
    trace = "".join(traceback.format_tb(root.__traceback__))
    if node is not None:
        trace = node.meta.get("stack_trace") or ""
        is_missing = type(root).__name__ == "DispatchError"
        cause = (
            f"{node.target} has no translation to ONNX."
            if is_missing
            else f"{node.target} could not be translated: {said}"
        )
        advice = "Write it with other operators, or give one in custom_translation_table."
    elif isinstance(root, GuardOnDataDependentSymNode):
        cause = "The code branches or loops on the values in a tensor, which a trace cannot follow."
        advice = "Use torch.where or torch.cond, or take the number from the shape of an input."
    elif "Constraints violated" in said or "dynamic_shapes" in said:
        cause, advice = said, "Correct dynamic_shapes, or give that axis torch.export.Dim.AUTO."
    elif isinstance(root, UnsupportedError):
        cause, advice = f"{said[0].upper()}{said[1:]}.", ""
    else:
        cause = f"{type(root).__name__}: {said}"
        advice = (
            "Check that the model runs on these inputs, and write that line with other operators."
        )
    return f"The model could not be exported. {cause}{_where(trace)}\n{advice}".rstrip()


@contextlib.contextmanager
def reported_briefly() -> Iterator[None]:
    """torch prints partial graphs and logs errors on its way, even if a later attempt succeeds."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    except torch.onnx.OnnxExporterError as error:
        failure = ExportError(_explained(error))
        failure.original = error
        raise failure from None
    finally:
        logging.disable(level)
