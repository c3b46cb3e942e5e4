"""The `ort-ext` command."""

import argparse
import sys
from collections.abc import Sequence

from ort_ext import __version__
from ort_ext.commands import CommandError, demo, info, optimize, printable


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="ort-ext", description="Fast segment, embedding and activation operators for ONNX."
    )
    parser.add_argument("--version", action="version", version=f"ort-ext {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in {"demo": demo, "info": info, "optimize": optimize}.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)

    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except CommandError as error:
        print("ort-ext:", *map(printable, str(error).splitlines()), file=sys.stderr)
        return 1
