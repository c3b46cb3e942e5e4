"""Fast, exact segment, embedding and activation operators for ONNX Runtime."""

import importlib
from typing import TYPE_CHECKING, Any

from ort_ext import ops
from ort_ext.library import get_library_path, installed_version, register
from ort_ext.schema import DOMAIN, OPSET

if TYPE_CHECKING:
    from ort_ext import tf as tf
    from ort_ext import torch as torch
    from ort_ext.model import make_model
    from ort_ext.rewrite import optimize, quantize_tables
    from ort_ext.session import create_session

__version__ = installed_version()
__all__ = [
    "DOMAIN",
    "OPSET",
    "create_session",
    "get_library_path",
    "make_model",
    "ops",
    "optimize",
    "quantize_tables",
    "register",
]

# Loaded on first use, so that a server that only calls `register` starts quickly.
_MODULE_OF = {
    "create_session": "session",
    "make_model": "model",
    "optimize": "rewrite",
    "quantize_tables": "rewrite",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> Any:
    if name in ("expansions", "providers", "rewrite", "tf", "torch"):
        return importlib.import_module(f"ort_ext.{name}")
    if name in _MODULE_OF:
        return getattr(importlib.import_module(f"ort_ext.{_MODULE_OF[name]}"), name)
    raise AttributeError(f"module 'ort_ext' has no attribute {name!r}")
