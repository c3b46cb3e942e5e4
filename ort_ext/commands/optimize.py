"""Replace a model's slow subgraphs with our operators, and say what was replaced and left."""

from __future__ import annotations

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="IN.onnx", help="the model to optimize")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="OUT.onnx", help="the file to write"
    )
    parser.add_argument(
        "--inputs",
        type=Path,
        metavar="SAMPLE.npz",
        help="an array for each input: compare outputs and times, and write only if they agree",
    )


def run(arguments: argparse.Namespace) -> int:
    # Imported here, so that the other commands and --help start without the optimizer.
    from ort_ext.commands.conversion import optimize_file

    optimize_file(arguments.model, arguments.output, arguments.inputs)
    return 0
