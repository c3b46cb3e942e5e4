"""Tells the CUDA kernels which of them need not wait to report a bad id, and which need not sort.

A wrong hint cannot make a kernel unsafe, since each still checks its ids on the device.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from ort_ext.expansions.opset import all_nodes
from ort_ext.rewrite.analysis.sizes import Size, divide, product
from ort_ext.rewrite.analysis.terms import Term
from ort_ext.rewrite.rules.views import is_sorted_constant
from ort_ext.schema import DOMAIN, HINTS, SCHEMAS, parse_program

CHECKED, SORTED = HINTS
Hints = dict[str | None, frozenset[str]]
# Some ids, the number that they must stay below, and whether they may count from the end.
Bound = tuple[Term, Term | Size | None, bool]


def remove_hints(model: ir.Model) -> Hints:
    """They hold only for the graph as it stands. Gives those that there were."""
    found = {}
    for node in all_nodes(model):
        if node.domain == DOMAIN and (
            own := frozenset(x for x in HINTS if node.attributes.pop(x, None))
        ):
            found[node.outputs[0].name] = own
    return found


def add_hints(terms: Iterable[Term], graph: ir.Graph) -> Hints:
    """As few nodes of the main `graph` as possible check all the ids, since all of them run."""
    takers = {
        node: term
        for term in terms
        if term.ours and (node := term.value.producer()) and node.graph is graph
        if any(x.name == CHECKED for x in SCHEMAS[term.op].attributes)
    }
    bounds = {node: list(_bounds(term)) for node, term in takers.items()}
    checks = {node: set(filter(None, map(_to_check, own))) for node, own in bounds.items()}
    # These wait in any case, to learn a size.
    waiting = {node for node, term in takers.items() if _sizes_its_output(term)}
    needed = {bound for own in checks.values() for bound in own}
    # A check that refuses negative ids also serves those who accept them.
    needed -= {(ids, limit, True) for ids, limit, wraps in needed if not wraps}
    unchecked = needed.difference(*(checks[node] for node in waiting))
    while unchecked:
        # A later node has more work under way when it waits, and a sort checks the least.
        waiting.add(best := max(reversed(checks), key=lambda node: len(checks[node] & unchecked)))
        unchecked -= checks[best]
    found: Hints = {}
    for node, term in takers.items():
        is_checked = node not in waiting and bool(bounds[node])
        own = [CHECKED] * is_checked + [SORTED] * _is_sorted(term, bounds[node])
        for name in own:
            node.attributes[name] = ir.AttrInt64(name, 1)
        found |= {node.outputs[0].name: frozenset(own)} if own else {}
    return found


def _sizes_its_output(term: Term) -> bool:
    is_counted = term.op in ("RowProgram", "ScatterReduce") or term["num_segments"]
    return not is_counted or (term.op == "SortSegments" and term.get("negative_ids") == "drop")


def _number(count: Term) -> Term | Size | None:
    return count.elements[0] if count.elements else count or None


def _rows(table: Term, width: Size | None = None) -> Term | Size | None:
    if not table.shape:
        return table
    rows = table.dims[0] if width is None else divide(product(table.dims), width)
    return table if rows is None else rows


def _bounds(term: Term) -> Iterator[Bound]:
    """That of the segment ids comes first."""
    if term.op == "RowProgram":
        yield from _bounds_in_program(term)
        return
    count = _rows(term["base"]) if term.op == "ScatterReduce" else _number(term["num_segments"])
    yield term["segment_ids"], count, term.get("negative_ids") != "error"
    if term.op in ("SegmentReduce", "ScatterReduce") and term["indices"]:
        yield term["indices"], _rows(term["data"]), True


def _bounds_in_program(term: Term) -> Iterator[Bound]:
    lines = parse_program(term.get("program"))
    listed = (x for at, x in enumerate(term.inputs) if at != 1)
    given = {
        at: term["count"] if x.step == "count" else next(listed)
        for at, x in enumerate(lines)
        if x.is_input
    }
    for line in lines:
        if line.step.endswith("group"):
            yield given[line.operands[0]], _number(term["count"]), line.step == "group"
    for line in lines:
        if line.step == "lookup":
            table, ids = line.operands
            # A column is not the whole of its tensor, so no other node's check stands in for it.
            yield given.get(ids, term), _rows(given[table], line.width), True


def _is_order(term: Term) -> bool:
    return term.op == "SortSegments" and term.value.index() == 1


def _to_check(bound: Bound) -> Bound | None:
    """Equal for the same ids in any order and shape, and None if they are known to be good."""
    ids, limit, wraps = bound
    while True:
        ids = ids.reshaped_from or ids
        if _is_order(ids) and not ids["indices"]:
            return None if ids["segment_ids"].shape == (limit,) else (ids, limit, wraps)
        if ids.op == "SortSegments" and ids.get("negative_ids") != "drop":
            # The sort wraps the ids that it may, and hands on those that are bad.
            is_own = not _is_order(ids) and _number(ids["num_segments"]) == limit
            if not is_own and not _is_order(ids):
                break
            wraps = ids.get("negative_ids") == "wrap" if is_own else wraps
            ids = ids["segment_ids" if is_own else "indices"]
        elif ids.op == "GatherElements" and _is_order(order := ids[1]) and _permutes(order, ids[0]):
            ids = ids[0]
        else:
            break
    if _counts_up(ids) and ids.shape == (limit,):
        return None
    is_constant = (array := ids.array) is not None and isinstance(limit, int)
    if is_constant and (not array.size or -limit * wraps <= array.min() <= array.max() < limit):  # type: ignore[union-attr, operator]
        return None
    # Tables that share their ids have one length in a valid run, although that is seldom provable.
    return ids, limit if isinstance(limit, int) else None, wraps


def _permutes(order: Term, vector: Term) -> bool:
    is_whole = not order["indices"] and order.get("negative_ids") != "drop"
    return is_whole and vector.shape == order["segment_ids"].shape


def _counts_up(term: Term) -> bool:
    return term.op == "Range" and (term[0].fill, term[2].fill) == (0, 1)


def _is_sorted(term: Term, bounds: list[Bound]) -> bool:
    if not bounds or term.op == "SortSegments" or (term.op == "RowProgram" and not term["count"]):
        return False
    ids = bounds[0][0]
    counted = ids[0] if ids.op == "Div" and (ids[1].fill or 0) > 0 else ids
    is_made_sorted = ids.op == "RepeatIndices" or (ids.op == "SortSegments" and not _is_order(ids))
    return is_sorted_constant(ids) or _counts_up(counted) or is_made_sorted
