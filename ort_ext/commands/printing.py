"""Prints a report and a comparison."""

from __future__ import annotations

from collections.abc import Iterable

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ort_ext.commands import printable
from ort_ext.commands.comparison import Comparison, Difference
from ort_ext.rewrite.report import Report, describe


def say(message: str) -> None:
    print(printable(message))


def _table(headers: list[str], rows: Iterable[Iterable[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for index, header in enumerate(headers):
        table.add_column(header, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    Console().print(table)
    print()


def print_report(report: Report) -> None:
    if report.replaced:
        _table(["Replaced", "Times"], report.replaced.items())
    else:
        say("Nothing was replaced.")
    if report.operators:
        _table(["Our operators in the model", "Nodes"], sorted(report.operators.items()))
    for label, findings in {
        "Left": report.left,
        "Mended": report.mended,
        "Warning": report.faults,
    }.items():
        for line in describe(findings):
            say(f"{label}: {line}")
    if report.mended:
        say("Mending changes the model's results. --no-mend keeps them as they were.")
    for note in report.notes:
        say(f"Note: {note}")


def _verdict(difference: Difference) -> str:
    if difference.is_more_exact:
        return "yes, and closer to float64"
    return "yes" if difference.is_allowed else "NO"


def print_comparison(comparison: Comparison) -> None:
    if comparison.moved:
        _table(
            ["Output", "Moved by mending"],
            ((d.output, f"{d.distance:.1e}") for d in comparison.moved),
        )
    if comparison.differences:
        rows = (
            (d.output, f"{d.distance:.1e}", f"{d.tolerance:.0e}", _verdict(d))
            for d in comparison.differences
        )
        _table(["Output", "Relative error", "Allowed", "Agrees"], rows)
    else:
        say("Not comparable: the original model gives different outputs from run to run.")
    before, after = comparison.seconds_before, comparison.seconds_after
    times = [f"{before * 1e3:,.3f} ms", f"{after * 1e3:,.3f} ms", f"{before / after:.1f}x"]
    _table(["Time", "Before", "After", "Speed-up"], [["One run", *times]])
