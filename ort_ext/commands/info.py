"""Print versions, the instruction set in use, and each operator's providers."""

import argparse
import json
import platform
import textwrap

import onnx
import onnxruntime

from ort_ext import library
from ort_ext.commands import CommandError
from ort_ext.providers import cuda_status
from ort_ext.schema import DOMAIN, OPSET


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def run(arguments: argparse.Namespace) -> int:
    try:
        description = library.describe()
    except RuntimeError as error:
        raise CommandError(str(error).removeprefix("ort-ext: ")) from error
    info = {
        "onnxruntime": onnxruntime.__version__,
        "onnx": onnx.__version__,
        "python": platform.python_version(),
        "domain": DOMAIN,
        "opset": OPSET,
        "library": library.get_library_path(),
        "cuda_status": cuda_status(),
        **description,
    }
    if arguments.json:
        print(json.dumps(info, indent=2))
        return 0

    available = ", ".join(info["instruction_sets"])
    rows = {
        "ort-ext": f"{info['version']} ({DOMAIN}, opset {OPSET})",
        "onnxruntime": info["onnxruntime"],
        "onnx": info["onnx"],
        "Python": info["python"],
        "Library": info["library"],
        "Instruction set": f"{info['instruction_set']} (of {available})",
        "CUDA": info["cuda_status"],
    }
    for label, value in rows.items():
        print(f"{label:<17}{value}")

    by_providers: dict[str, list[str]] = {}
    for name, operator in info["operators"].items():
        by_providers.setdefault(" and ".join(operator["providers"]), []).append(name)
    for providers, names in by_providers.items():
        print(f"\nKernels for {providers}:")
        print(textwrap.fill(", ".join(names), 80, initial_indent="  ", subsequent_indent="  "))
    return 0
