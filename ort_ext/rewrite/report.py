"""What a rewrite did, and what it left."""

from __future__ import annotations

import dataclasses
import warnings
from collections import Counter

import onnx_ir as ir


class ExportFaultWarning(UserWarning):
    """The model was exported wrongly. The message says whether it was mended."""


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
        faults: Marks of an exporter's known faults that the rewritten model still has.
        notes: Remarks on the model as a whole.
        mended: The exporter's faults that the rewritten model no longer has.
        unquantized: The tables that `quantize_tables` had to leave, each with the reason.
    """

    replaced: Counter[str] = dataclasses.field(default_factory=Counter)
    operators: Counter[str] = dataclasses.field(default_factory=Counter)
    left: list[Finding] = dataclasses.field(default_factory=list)
    faults: list[Finding] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    mended: list[Finding] = dataclasses.field(default_factory=list)
    unquantized: list[Finding] = dataclasses.field(default_factory=list)

    @property
    def has_changes(self) -> bool:
        return bool(self.replaced or self.mended)

    def warn_of_faults(self, stacklevel: int = 3) -> None:
        """Warns once of all that was mended, and once of each kind of fault that is left."""
        messages = describe(self.faults)
        if self.mended:
            heading = (
                "This model was exported wrongly and is now mended; mend=False keeps it as is."
            )
            messages.insert(0, "\n".join([heading, *describe(self.mended)]))
        for message in messages:
            warnings.warn(message, ExportFaultWarning, stacklevel=stacklevel)


def label(node: ir.Node) -> str:
    return f"{node.op_type} '{node.name or node.outputs[0].name}'"


def describe(findings: list[Finding]) -> list[str]:
    """A line for each message, which names the first node that it is about."""
    nodes: dict[str, list[str]] = {}
    for finding in findings:
        nodes.setdefault(finding.message, []).append(finding.node)
    return [
        f"{first}{f' and {len(rest)} more' if rest else ''}: {message}"
        for message, (first, *rest) in nodes.items()
    ]
