"""What a rewrite did, and what it left."""

from __future__ import annotations

import dataclasses
import warnings
from collections import Counter


class ExportFaultWarning(UserWarning):
    """The model was probably exported wrongly. Optimizing it keeps the fault."""


@dataclasses.dataclass(frozen=True)
class Finding:
    """Something to say about one node."""

    node: str
    message: str


@dataclasses.dataclass
class Report:
    """The outcome of `rewrite`.

    Attributes:
        replaced: How often each rule applied, by its title.
        operators: How many nodes of each of our operators the model now has.
        left: Nodes that look like a slow pattern but were left alone, each with the reason.
        faults: Marks of an exporter's known faults. The rewritten model has the same fault.
        notes: Remarks on the model as a whole.
    """

    replaced: Counter[str] = dataclasses.field(default_factory=Counter)
    operators: Counter[str] = dataclasses.field(default_factory=Counter)
    left: list[Finding] = dataclasses.field(default_factory=list)
    faults: list[Finding] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    def warn_of_faults(self) -> None:
        """Warns once of each kind of fault, at the line that called our caller."""
        for message, nodes in by_message(self.faults).items():
            warnings.warn(f"{name_some(nodes)}: {message}", ExportFaultWarning, stacklevel=3)


def by_message(findings: list[Finding]) -> dict[str, list[str]]:
    nodes: dict[str, list[str]] = {}
    for finding in findings:
        nodes.setdefault(finding.message, []).append(finding.node)
    return nodes


def name_some(nodes: list[str]) -> str:
    return nodes[0] + (f" and {len(nodes) - 1} more" if len(nodes) > 1 else "")
