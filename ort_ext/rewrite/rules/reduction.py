"""SegmentReduce and ScatterReduce as one record that rules can read, change and emit."""

from __future__ import annotations

import dataclasses

from ort_ext.rewrite.analysis.terms import ABSENT, Term
from ort_ext.rewrite.editor import Editor

REDUCTIONS = "ScatterReduce SegmentReduce"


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
        if term.op not in REDUCTIONS.split():
            return None
        has_base = term.op == "ScatterReduce"
        return cls(
            data=term[2] if has_base else term[0],
            ids=term[1],
            kind=term.get("reduction", "sum"),
            negative_ids=term.get("negative_ids", "error"),
            base=term[0] if has_base else ABSENT,
            count=ABSENT if has_base else term[2],
            indices=term[3],
            weights=term[4],
            include_self=bool(term.get("include_self", 1)),
            empty=term.get("empty", "zero"),
        )

    @property
    def is_plain(self) -> bool:
        """Whether the messages are `data` itself."""
        return not self.indices and not self.weights

    def groups_like(self, other: Reduction) -> bool:
        """Whether both send message e to the same row, out of as many rows."""
        counts = [x.count.elements or x.count for x in (self, other)]
        same_ids = self.ids.equals(other.ids) and self.negative_ids == other.negative_ids
        return same_ids and counts[0] == counts[1]

    def emit(self, editor: Editor, **changes: object) -> Term:
        r = dataclasses.replace(self, **changes)  # type: ignore[arg-type]
        options: dict[str, str | int] = {"reduction": r.kind, "negative_ids": r.negative_ids}
        if r.base:
            options |= {} if r.include_self else {"include_self": 0}
            inputs = [r.base, r.ids, r.data, r.indices, r.weights]
            return editor.ours("ScatterReduce", *inputs, **options)
        options |= {} if r.empty == "zero" else {"empty": r.empty}
        return editor.ours("SegmentReduce", r.data, r.ids, r.count, r.indices, r.weights, **options)
