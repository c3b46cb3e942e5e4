"""Finds the shared library, registers it and calls its entry points."""

import ctypes
import functools
import importlib.metadata
import json
from typing import Any

import onnxruntime


@functools.cache
def _distribution() -> importlib.metadata.Distribution:
    try:
        return importlib.metadata.distribution("ort-ext")
    except importlib.metadata.PackageNotFoundError:
        raise ImportError(
            "ort_ext was imported from its source folder, and its library is not built for this "
            "Python. Run `pip install .` in that checkout."
        ) from None


def installed_version() -> str:
    return _distribution().version


def get_library_path() -> str:
    """Return the path of the shared library, which any ONNX Runtime host can load."""
    # Not beside __file__: Python started in a checkout imports the source folder, which has none.
    return str(_distribution().locate_file("ort_ext/libort_ext.so"))


def checked(options: onnxruntime.SessionOptions | None) -> onnxruntime.SessionOptions:
    """Return `options`, or new ones for None."""
    if not isinstance(options, onnxruntime.SessionOptions | None):
        raise TypeError(f"options must be a SessionOptions, not {type(options).__name__}")
    return onnxruntime.SessionOptions() if options is None else options


def register(options: onnxruntime.SessionOptions | None = None) -> onnxruntime.SessionOptions:
    """Load our operators into `options`, or into new ones, and return them. Twice is harmless."""
    options = checked(options)
    options.register_custom_ops_library(get_library_path())
    return options


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(get_library_path())


def call(entry_point: str, *arguments: object) -> dict[str, Any]:
    """Call one of the library's entry points that answer in JSON."""
    function = getattr(_library(), entry_point)
    function.restype = ctypes.c_char_p
    answer: dict[str, Any] = json.loads(function(*arguments))
    if "error" in answer:
        raise RuntimeError(f"ort-ext: {answer['error']}")
    return answer


def describe() -> dict[str, Any]:
    """Return the library's version, instruction sets, CUDA state and each operator's providers."""
    description = call("OrtExtDescribe")
    operators: dict[str, dict[str, list[str]]] = {}
    for backend in description.pop("backends"):
        for name in backend["operators"]:
            operators.setdefault(name, {"providers": []})["providers"].append(backend["provider"])
    return {**description, "operators": dict(sorted(operators.items()))}
