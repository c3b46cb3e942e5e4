"""The table of rules."""

from __future__ import annotations

import dataclasses
import enum
from collections import defaultdict
from collections.abc import Callable

from ort_ext.rewrite.analysis.terms import Term
from ort_ext.rewrite.editor import Editor

# Returns a term equal to the given one, or None where the pattern is not there. Raises
# UnprovedError, with the reason for the report, where it is there but must be left.
Rewrite = Callable[[Editor, Term], Term | None]

TOO_SMALL = "at these sizes the runtime's own is quicker"


class Stage(enum.IntEnum):
    """Rules of a later stage would hide the patterns of an earlier one."""

    RECOGNIZE = 0
    # Only for models with a segment operator or PairwiseDot, so that others keep their rounding.
    STREAMLINE = 1


@dataclasses.dataclass(frozen=True)
class Rule:
    title: str
    stage: Stage
    rewrite: Rewrite


RULES: defaultdict[str, list[Rule]] = defaultdict(list)


def rule(title: str, ops: str, stage: Stage = Stage.RECOGNIZE) -> Callable[[Rewrite], Rewrite]:
    """Registers a rule for terms made by one of `ops`. The report shows `title`."""

    def register(rewrite: Rewrite) -> Rewrite:
        for op in ops.split():
            RULES[op].append(Rule(title, stage, rewrite))
        return rewrite

    return register
