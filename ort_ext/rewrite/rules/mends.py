"""Exporters' known faults, put right. Each rule's title says what the file did.

A rule here needs proof of what the source meant: the node's metadata, or the exporter's exact
expansion. Where the file was right, it changes no result.
"""

from __future__ import annotations

import math
import re
from typing import Any

import onnx_ir as ir
from onnx_ir import DataType

from ort_ext import lowering
from ort_ext.rewrite.analysis.arithmetic import ELEMENTWISE
from ort_ext.rewrite.analysis.terms import ABSENT, FLOATS, Term, UnprovedError
from ort_ext.rewrite.editor import Editor
from ort_ext.rewrite.patterns import Pattern, Variable, masked, op
from ort_ext.rewrite.rule import Rule, rule
from ort_ext.rewrite.rules.bags import match_legacy_loop
from ort_ext.rewrite.rules.repeats import Repeats, repeats_of
from ort_ext.rewrite.rules.scatters import least_of_all, lower_coordinates, lower_slices

_TORCH_CALL = re.compile(r"call_function\[target=torch\.ops\.(?P<name>[\w.]+)\](?P<arguments>.*)")
_REPEATED_INDEX = (
    "An index repeats, and the file does not show whether its updates add up or overwrite. "
    'Optimize it with mend="all" to add them, or with mend=False to overwrite'
)


def _metadata(node: ir.Node | None) -> str:
    return node.metadata_props.get("pkg.torch.onnx.fx_node", "") if node else ""


def torch_call(term: Term) -> re.Match[str] | None:
    """The call that PyTorch's default exporter recorded on the node, if it did."""
    return _TORCH_CALL.search(_metadata(term.value.producer()))


def _node_name(term: Term) -> str:
    node = term.value.producer()
    return (node and node.name) or ""


def _reduced(editor: Editor, scatter: Term, base: Term, **options: Any) -> Term:
    """`scatter` into `base` as a ScatterReduce: by rows if that is provable, else by elements."""
    options["negative_ids"] = "wrap"
    is_by_axis = scatter.op == "ScatterElements"
    if not scatter.dtype or scatter.dtype in (
        DataType.STRING,
        DataType.COMPLEX64,
        DataType.COMPLEX128,
    ):
        raise UnprovedError("the type of its values is unknown")
    try:
        return (lower_slices if is_by_axis else lower_coordinates)(editor, scatter, base, **options)
    except UnprovedError:
        numbers, index = lowering.positions(editor, base), scatter["indices"]
        at = (
            editor.op("GatherElements", numbers, index, axis=scatter.get("axis"))
            if is_by_axis
            else editor.op("GatherND", numbers, index)
        )
        updates = scatter["updates"]
        return lowering.scatter_positions(editor, base, at, updates, scatter.dtype, **options)


def _overwrite(*operands: Any) -> Pattern:
    by_axis: Pattern = op.ScatterElements(*operands, reduction="none")
    return by_axis | op.ScatterND(*operands, reduction="none")


def _reset_by(scatter: Term) -> Term:
    """The scatter before this one that writes zeros to the same places, if there is one."""
    reset = scatter["data"]
    is_same = reset.op == "ScatterElements" and reset["indices"].equals(scatter["indices"])
    if not is_same or reset.get("axis") != scatter.get("axis") or reset.get("reduction") != "none":
        return ABSENT
    return reset if reset["updates"].fill == 0 else ABSENT


def _is_written_for_a_mean(reset: Term, scatter: Term) -> bool:
    """The exporter spells out that neither reduces, and shapes the zeros like the updates."""
    nodes = (term.value.producer() for term in (reset, scatter))
    is_spelt_out = all(node and "reduction" in node.attributes for node in nodes)
    zeros, updates = reset["updates"], scatter["updates"]
    is_shaped_so = zeros.static or (zeros.op == "ConstantOfShape" and zeros.shape == updates.shape)
    return is_spelt_out and is_shaped_so and not torch_call(reset)


@rule(
    "scatter_reduce(mean) kept the last value of each segment, and not their mean",
    op.ScatterElements(..., reduction="none"),
)
def mean_that_overwrites(editor: Editor, term: Term) -> Term | None:
    reset, call = _reset_by(term), torch_call(term)
    is_mean: object
    if call is None:
        # Without metadata only include_self=False shows, by the zeros that it writes first.
        is_mean = (
            reset and _is_written_for_a_mean(reset, term) and repeats_of(term) is Repeats.DIFFER
        )
        include_self = False
    else:
        is_mean = call["name"].startswith("aten.scatter_reduce") and re.search(
            r"(, |reduce: )mean\b", call["arguments"]
        )
        include_self = not re.search(r"include_self: False|mean, False", call["arguments"])
        # Both of its scatters bear the call. The first is the one that the second reads.
        readers = (node for node in term.value.consumers() if node.op_type == term.op)
        if any(_metadata(node) == call.string for node in readers):
            return None
    if not is_mean:
        return None
    base = reset["data"] if reset and not include_self else term["data"]
    return _reduced(editor, term, base, reduction="mean", include_self=int(include_self))


def _extreme(base: Variable, index: Variable, messages: Variable, first: Variable) -> Pattern:
    def twice(kind: str) -> Pattern:
        bound = least_of_all(kind, messages)
        once = first.of(op.ScatterElements(base, index, bound, reduction=kind))
        return op.ScatterElements(once, index, messages, reduction=kind)

    return twice("max") | twice("min")


@rule("PyG's max or min counted a 0 in every segment, as does the shift of its softmax", _extreme)
def extreme_that_counts_the_base(
    editor: Editor, term: Term, base: Term, first: Term
) -> Term | None:
    if base.fill != 0 or first.get("axis") != term.get("axis"):
        return None
    return _reduced(editor, term, base, reduction=term.get("reduction"), include_self=0)


@rule("EmbeddingBag gave -inf for the max of an empty bag, and not 0", op.Loop(...))
def maximum_of_empty_bag(editor: Editor, term: Term) -> Term | None:
    found = match_legacy_loop(editor, term)
    return found[0].emit(editor, "max") if found and found[1] == "max" else None


# Sums that overwrite. The legacy exporter writes x + scatter(zeros), and tf2onnx the scatter alone.
def _sum(x: Variable, scatter: Variable) -> Pattern:
    return x + scatter.of(_overwrite(0, ...)) | scatter.of(
        op.ScatterND(op.ConstantOfShape(...), ..., reduction="none")
    )


def _doubt_of_legacy_sum(editor: Editor, term: Term, x: Term, scatter: Term) -> bool | None:
    zeros = scatter["data"]
    if term[0] is not x or torch_call(scatter) or _is_from_tf2onnx(editor, zeros):
        return None
    if zeros.op == "ConstantOfShape" and zeros[0].op == "Shape" and zeros[0][0] is x:
        is_like_x = not zeros[0].get("start") and zeros[0].get("end") is None
    else:
        # Where the exporter knew the sizes, it wrote them out. We may not know those of x.
        sizes = zip(x.shape or (), zeros.shape or (), strict=False)
        is_like_x = zeros.shape == x.shape is not None or (
            zeros.static
            and (x.shape is None or x.rank == zeros.rank)
            and all(own == size or not isinstance(own, int) for own, size in sizes)
        )
    readers = scatter.value.consumers()
    if not is_like_x or scatter.value.is_graph_output() or any(n.op_type != "Add" for n in readers):
        return None
    repeats = repeats_of(scatter)
    return None if repeats is Repeats.NONE else repeats is Repeats.AGREE and x.fill != 0


def _is_from_tf2onnx(editor: Editor, zeros: Term) -> bool:
    return editor.model.producer_name == "tf2onnx" or _is_made_up(zeros)


def _is_made_up(term: Term) -> bool:
    """Whether tf2onnx added the node. One that stands for a TensorFlow op keeps that op's name."""
    return re.fullmatch(rf"(.*/)?{term.op}__\d+", _node_name(term)) is not None


def _doubt_of_scatter_nd(editor: Editor, scatter: Term) -> bool | None:
    zeros = scatter["data"]
    if zeros.fill != 0 or not _is_from_tf2onnx(editor, zeros) or _is_made_up(scatter):
        return None
    repeats = repeats_of(scatter)
    if repeats is Repeats.NONE or "TensorScatterUpdate" in _node_name(scatter):
        return None
    # The twin that overwrites has zeros_like for its base, which reads a Shape.
    if _is_made_up(zeros) or zeros[0].op != "Shape":
        return False
    return None if _node_name(zeros) else repeats is Repeats.AGREE


def _sum_rule(title: str, *, is_doubtful: bool, checks: bool = False) -> Rule:
    """A sum is doubtful if overwriting is a sensible reading too."""

    def rewrite(editor: Editor, term: Term, x: Term, scatter: Term) -> Term | None:
        doubt = (
            _doubt_of_legacy_sum(editor, term, x, scatter)
            if x
            else _doubt_of_scatter_nd(editor, term)
        )
        if doubt is not is_doubtful:
            return None
        zeros = scatter["data"]
        is_into_zeros = x.fill == 0 and x.shape == zeros.shape is not None
        if checks:
            scatter = _refusing_repeats(editor, scatter)
        total = _reduced(editor, scatter, x if is_into_zeros else zeros, reduction="sum")
        return total if is_into_zeros or not x else editor.op("Add", x, total)

    return Rule(title, _sum, rewrite)


def _refusing_repeats(editor: Editor, scatter: Term) -> Term:
    """The same scatter, whose updates are ready only once no index is seen to repeat."""
    base, index, updates = scatter.inputs

    def filled(like: Term, number: int) -> Term:
        return editor.op("Expand", editor.constant(number), editor.op("Shape", like))

    tally = editor.op(scatter.op, filled(base, 0), index, filled(updates, 1), **scatter.attributes)
    counts = editor.flatten(_reduced(editor, tally, tally["data"], reduction="sum"))
    is_repeated = editor.op("Greater", counts, editor.constant(1))
    repeats = editor.op("ReduceSum", editor.cast(is_repeated, DataType.INT64))
    # Reshape checks its sizes on every provider, and the runtime's error names the node.
    one = editor.constant([1])
    passed = editor.op("Reshape", one, editor.op("Add", repeats, one))
    if node := passed.value.producer():
        node.name = f"{_REPEATED_INDEX} ({node.name})"
    unit = editor.cast(editor.op("ReduceSum", passed, keepdims=0), scatter.dtype)
    return editor.op(scatter.op, base, index, editor.op("Mul", updates, unit), **scatter.attributes)


sum_that_overwrites = _sum_rule(
    "A scatter that should add kept only the last update of a repeated index", is_doubtful=False
)
refuse_doubtful_sum = _sum_rule(
    "A scatter may be meant to add or to overwrite, so a run with a repeated index now fails",
    is_doubtful=True,
    checks=True,
)
assume_doubtful_sum = _sum_rule(
    "A scatter that may be meant to add kept only the last update of a repeated index",
    is_doubtful=True,
)

# These give NaN or an infinity for some finite inputs, which is what tf.where is often there for.
_PARTIAL = frozenset(
    ["Acos", "Acosh", "Asin", "Atanh", "Div", "Exp", "Log", "Pow", "Reciprocal", "Sqrt"]
)


def _may_not_be_finite(term: Term, depth: int = 4) -> bool:
    if term.fill is not None:
        return not math.isfinite(term.fill)
    is_harmless = term.op in ("Div", "Pow") and term[1].fill in range(1, 1 << 24)
    if term.op in _PARTIAL and not is_harmless:
        return True
    return (
        term.op in ELEMENTWISE
        and depth > 0
        and any(_may_not_be_finite(operand, depth - 1) for operand in term.inputs)
    )


@rule(
    "tf.where multiplied by its mask, so a NaN or an infinity that was not chosen came through",
    lambda condition, if_true, if_false: masked(condition, if_true, if_false),
)
def choice_by_masks(
    editor: Editor, term: Term, condition: Term, if_true: Term, if_false: Term
) -> Term | None:
    # tf2onnx names the nodes that it adds after the op, whose own name goes to the sum.
    added = re.compile(re.escape(_node_name(term)) + r"__\d+")
    is_select = any(added.fullmatch(_node_name(step)) for step in term.inputs)
    is_always_nan = any(math.isnan(branch.fill or 0) for branch in (if_true, if_false))
    if term.dtype not in FLOATS or condition.dtype != DataType.BOOL:
        return None
    if is_always_nan or (is_select and any(map(_may_not_be_finite, (if_true, if_false)))):
        return editor.op("Where", condition, if_true, if_false)
    return None
