"""SegmentReduce and ScatterReduce as one record that rules can read, change and emit."""

from __future__ import annotations

import dataclasses
from typing import Any

from ort_ext.rewrite.analysis.terms import ABSENT, Term
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.patterns import op

REDUCTION = op.ScatterReduce(...) | op.SegmentReduce(...)


@dataclasses.dataclass(frozen=True)
class Reduction:
    """With a `base` it is a ScatterReduce, and without one a SegmentReduce."""

    data: Term
    ids: Term
    kind: str
    negative_ids: str
    base: Term = ABSENT
    count: Term = ABSENT
    indices: Term = ABSENT
    weights: Term = ABSENT
    include_self: bool = True
    empty: str = "zero"

    @classmethod
    def of(cls, term: Term) -> Reduction | None:
        if term.op not in ("ScatterReduce", "SegmentReduce"):
            return None
        reduction = cls(
            data=term["data"],
            ids=term["segment_ids"],
            kind=term.get("reduction"),
            negative_ids=term.get("negative_ids"),
            indices=term["indices"],
            weights=term["weights"],
        )
        if term.op == "SegmentReduce":
            return reduction.changed(count=term["num_segments"], empty=term.get("empty"))
        return reduction.changed(base=term["base"], include_self=bool(term.get("include_self")))

    def changed(self, **changes: Any) -> Reduction:
        return dataclasses.replace(self, **changes)

    @property
    def is_plain(self) -> bool:
        """Whether the messages are `data` itself."""
        return not self.indices and not self.weights

    def groups_like(self, other: Reduction) -> bool:
        """Whether both send message e to the same row, out of as many rows."""
        counts = [x.count.elements or x.count for x in (self, other)]
        same_ids = self.ids.equals(other.ids) and self.negative_ids == other.negative_ids
        return same_ids and counts[0] == counts[1]

    def emit(self, editor: Editor, **changes: Any) -> Term:
        r = self.changed(**changes)
        named: dict[str, Any] = {"data": r.data, "segment_ids": r.ids}
        named |= {"indices": r.indices, "weights": r.weights}
        named |= {"reduction": r.kind, "negative_ids": r.negative_ids}
        if r.base:
            named |= {} if r.include_self else {"include_self": 0}
            return editor.ours("ScatterReduce", base=r.base, **named)
        named |= {} if r.empty == "zero" else {"empty": r.empty}
        return editor.ours("SegmentReduce", num_segments=r.count, **named)
