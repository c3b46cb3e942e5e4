"""Mend a model, replace its slow subgraphs with our operators, and say what was done."""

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
    parser.add_argument(
        "--target",
        choices=["cpu", "cuda", "standard"],
        default="cpu",
        help="where the model will run (default: cpu); standard only mends, for other providers",
    )
    mending = parser.add_mutually_exclusive_group()
    mending.add_argument(
        "--no-mend",
        dest="mend",
        action="store_false",
        help="keep the file's meaning even where its exporter got it wrong",
    )
    mending.add_argument(
        "--mend",
        choices=["all"],
        default=True,
        help="also sum in the scatters that may be meant either to add or to overwrite",
    )


def run(arguments: argparse.Namespace) -> int:
    # Imported here, so that the other commands and --help start without the optimizer.
    from ort_ext.commands.conversion import optimize_file

    optimize_file(
        arguments.model, arguments.output, arguments.inputs, arguments.target, arguments.mend
    )
    return 0
