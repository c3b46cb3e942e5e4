"""Which nodes work row by row, and the steps of a program that do the same."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from onnx_ir import DataType

from ort_ext.rewrite.analysis.sizes import Size, product
from ort_ext.rewrite.analysis.terms import Term, UnprovedError
from ort_ext.rewrite.programs.writer import ProgramWriter, row_width, unviewed
from ort_ext.rewrite.rules.reduction import Reduction
from ort_ext.rewrite.targets import Target
from ort_ext.schema import STEPS

Write = Callable[[ProgramWriter], str]


@dataclasses.dataclass(frozen=True)
class RowStep:
    """How a program computes a term.

    Attributes:
        rows: How many rows it works on.
        operands: The inputs that it reads a row at a time. It needs any others whole.
        write: Adds its steps to a program, and gives the name of the result.
        absorbs: The nodes before it whose work it does too.
        group: For a reduction, its ids, its number of segments and its rule for negative ids.
    """

    rows: Size
    operands: Sequence[Term]
    write: Write
    group: tuple[Term, Term, str] | None = None
    absorbs: Sequence[Term] = ()


def row_step(term: Term, target: Target) -> RowStep | None:
    """Raises UnprovedError for a row-wise node that no program can take, to say why."""
    is_mask = term.dtype == DataType.BOOL and term[0].dtype == DataType.FLOAT
    if term.static or not term.shape or not (term.dtype == DataType.FLOAT or is_mask):
        return None
    translate = _TRANSLATIONS.get(term.op, _elementwise if term.op in STEPS else None)
    if translate is None or any(x and x.shape is None for x in term.inputs):
        return None
    if row_width(term) is None:
        raise UnprovedError("the width of its rows is known only at run time")
    return translate(term, target)


def _is_per_row(operand: Term, term: Term) -> bool:
    return operand.rank == term.rank and (operand.dims[0] != 1 or term.dims[0] == 1) and not (
        operand.static and operand.dims[0] == 1
    )


def _spread(writer: ProgramWriter, operand: Term, term: Term) -> str:
    """`operand`, broadcast within the row to the shape of `term`."""
    name = writer.value(operand) if _is_per_row(operand, term) else writer.constant(operand)
    own = (*[1] * term.rank, *operand.dims)[len(operand.dims) + 1 :]
    return _broadcast(writer, name, own, term.dims[1:])


def _plan_broadcast(own: Sequence[Size], wanted: Sequence[Size]) -> tuple[int, int] | None:
    """How often the row is repeated as a whole, and how often each of its elements is."""
    kept = [axis for axis, size in enumerate(own) if size != 1]
    if not kept:
        return 1, 1
    middle = slice(kept[0], kept[-1] + 1)
    copies, times = product(wanted[: middle.start]), product(wanted[middle.stop :])
    fits = own[middle] == wanted[middle] and isinstance(copies, int) and isinstance(times, int)
    return (copies, times) if fits and copies <= 64 else None  # type: ignore[operator, return-value]


def _broadcast(writer: ProgramWriter, name: str, own: Sequence[Size], wanted: Sequence[Size]) -> str:
    copies, times = _plan_broadcast(own, wanted) or (1, 1)
    name = writer.step("repeat", name, times) if times > 1 else name
    return writer.step("concat", *[name] * copies) if copies > 1 else name


def _can_spread(operand: Term, term: Term) -> bool:
    own = (*[1] * term.rank, *operand.dims)[len(operand.dims) + 1 :]
    is_fixed = all(isinstance(size, int) for size in own)
    return is_fixed and _plan_broadcast(own, term.dims[1:]) is not None


def _over(term: Term, operands: Sequence[Term], write: Callable[[ProgramWriter, list[str]], str]) -> RowStep | None:
    """A step on operands that broadcast to `term`."""
    if not all(_can_spread(operand, term) for operand in operands):
        raise UnprovedError("it broadcasts along an axis in the middle of the row")
    if not (per_row := [operand for operand in operands if _is_per_row(operand, term)]):
        return None
    return RowStep(term.dims[0], per_row, lambda w: write(w, [_spread(w, x, term) for x in operands]))


# Programs work these out an element at a time, which only narrow rows repay.
_SCALAR_STEPS = {"Log": 4}


def _elementwise(term: Term, _: Target) -> RowStep | None:
    step, name, operands = STEPS[term.op], term.op, term.inputs
    if term.op in ("Selu", "Swish") and not term.ours:
        return None
    if len(operands) != len(step.operands) or (row_width(term) or 0) > _SCALAR_STEPS.get(name, 1 << 20):
        return None
    for x, gate in (operands, operands[::-1]) if name == "Mul" else ():
        if gate.op == "Sigmoid" and gate[0] is x and x.rank == term.rank:
            return RowStep(term.dims[0], [x], lambda w: w.step("Swish", w.value(x)), absorbs=[gate])  # noqa: B023
    return _over(term, operands, lambda w, names: w.step(name, *names, *map(term.get, step.numbers)))


def _power(term: Term, _: Target) -> RowStep | None:
    if term["Y"].fill != 2 or term["Y"].shape not in ((), (1,)):
        return None
    return _over(term, [term["X"]], lambda w, names: w.step("Mul", *names, *names))


def _clip(term: Term, _: Target) -> RowStep | None:
    bounds = {step: term[name] for step, name in [("Max", "min"), ("Min", "max")] if term[name]}

    def write(writer: ProgramWriter, names: list[str]) -> str:
        result, *limits = names
        for step, limit in zip(bounds, limits, strict=True):
            result = writer.step(step, result, limit)
        return result

    return _over(term, [term["input"], *bounds.values()], write)


def _bias_add(term: Term, _: Target) -> RowStep | None:
    def write(writer: ProgramWriter, names: list[str]) -> str:
        total, *addends = names
        for addend in addends:
            total = writer.step("Add", total, addend)
        return writer.step("Relu", total) if term.get("activation") == "relu" else total

    return _over(term, [x for x in term.inputs if x], write)


def _expand(term: Term, _: Target) -> RowStep | None:
    source = term["input"]
    if source.rank != term.rank or source.dims[0] != term.dims[0]:
        return None
    width = row_width(term) or 1
    return _over(term, [source], lambda w, names: w.step("repeat", names[0], width) if row_width(source) == 1 else names[0])


def _dense(term: Term, target: Target) -> RowStep | None:
    x, matrix, bias = term["A"], term["B"], term[2]
    is_transposed = term.op == "Gemm" and term.get("transB")
    is_plain = term.op == "MatMul" or (not term.get("transA") and term.get("alpha") == 1 == term.get("beta"))
    size = product(matrix.dims)
    if not is_plain or matrix.rank != 2 or not isinstance(size, int) or not size or row_width(x) is None:
        return None
    if x.rank < 2 or product(x.dims[1:-1]) != 1 or (bias and not _can_spread(bias, term)):
        return None
    if size > target.largest_fused_matrix:
        raise UnprovedError("the runtime's own product is quicker for a matrix this large")

    def write(writer: ProgramWriter) -> str:
        step = "transposed_matrix" if is_transposed else "matrix"
        result = writer.step("dense", writer.value(x), writer.input(matrix, step, *matrix.dims))
        return writer.step("Add", result, _spread(writer, bias, term)) if bias else result

    return RowStep(term.dims[0], [x, *[bias] * bool(bias and _is_per_row(bias, term))], write)


def _is_alone(term: Term) -> bool:
    """Whether its node's other outputs, if it has any, are unused."""
    node = term.value.producer()
    return node is not None and term.value.index() == 0 and not any(x.name for x in node.outputs[1:])


def _layer_norm(term: Term, _: Target) -> RowStep | None:
    x, scale, bias = term["X"], term["Scale"], term["B"]
    axis = term.get("axis") % term.rank
    if not _is_alone(term) or axis == 0 or product(term.dims[1:axis]) != 1 or not bias:
        return None
    if not scale.dims == bias.dims == term.dims[axis:]:
        return None
    return RowStep(
        term.dims[0],
        [x],
        lambda w: w.step("layer_norm", w.value(x), w.vector(scale), w.vector(bias), term.get("epsilon")),
    )


def _batch_norm(term: Term, _: Target) -> RowStep | None:
    x, *vectors = term.inputs
    if term.rank != 2 or term.get("training_mode") or not _is_alone(term):
        return None
    if any(vector.dims != term.dims[1:] or vector.dtype != term.dtype for vector in vectors):
        return None
    return RowStep(
        term.dims[0],
        [x],
        lambda w: w.step("batch_norm", w.value(x), *map(w.vector, vectors), term.get("epsilon")),
    )


def _concat(term: Term, _: Target) -> RowStep | None:
    axis = term.axis(term.get("axis"))
    if axis == 0 or product(term.dims[1:axis]) != 1 or None in map(row_width, term.inputs):
        return None
    # A program would stretch a part of one row, where Concat refuses it.
    if any(part.dims[0] != term.dims[0] for part in term.inputs):
        return None
    return RowStep(term.dims[0], term.inputs, lambda w: w.step("concat", *map(w.value, term.inputs)))


def _columns(term: Term, axis: int, start: int) -> RowStep | None:
    """`term` is the slice of its first input from `start` on, along `axis`."""
    source, inner, width = term[0], product(term.dims[axis + 1 :]), row_width(term) or 0
    if axis == 0 or product(term.dims[1:axis]) != 1 or row_width(source) is None:
        return None
    assert isinstance(inner, int)
    bounds = start * inner, start * inner + width
    return RowStep(term.dims[0], [source], lambda w: w.step("slice", w.value(source), *bounds))


def _slice(term: Term, _: Target) -> RowStep | None:
    operands = [term[name] for name in ("starts", "axes", "steps")]
    if not all(x.static and len(x.elements or ()) == 1 for x in operands[:2]):
        return None
    axis, size = term.axis(operands[1].ints[0]), term["data"].dims
    if (operands[2] and operands[2].fill != 1) or not isinstance(size[axis], int):
        return None
    return _columns(term, axis, range(size[axis])[operands[0].ints[0] :].start)  # type: ignore[arg-type]


def _split(term: Term, _: Target) -> RowStep | None:
    axis, index, node = term.axis(term.get("axis")), term.value.index() or 0, term.value.producer()
    whole = term["input"].dims[axis]
    if node is None or not isinstance(whole, int) or (term["split"] and not term["split"].static):
        return None
    start = sum(term["split"].ints[:index]) if term["split"] else index * -(-whole // len(node.outputs))
    return _columns(term, axis, start)


def _sum(term: Term, _: Target) -> RowStep | None:
    source, axes = term["data"], term.reduced_axes()
    size = product(source.dims[axis] for axis in axes)
    if not axes or axes != list(range(axes[0] or 1, source.rank)) or row_width(source) is None:
        return None

    def write(writer: ProgramWriter) -> str:
        total = writer.step("sum", writer.value(source), size)
        return total if term.op == "ReduceSum" else writer.step("Div", total, writer.step("number", size))

    return RowStep(term.dims[0], [source], write)


def _softmax_of(reduction: Reduction) -> Term | None:
    """The scores, if the weights are their softmax over the reduction's own segments."""
    softmax = unviewed(reduction.weights)
    if softmax.op != "SegmentSoftmax" or reduction.kind != "sum" or not softmax["num_segments"]:
        return None
    own = reduction.changed(
        ids=softmax["segment_ids"], count=softmax["num_segments"], negative_ids=softmax.get("negative_ids")
    )
    return softmax["scores"] if own.groups_like(reduction) else None


def _reduce(term: Term, _: Target) -> RowStep | None:
    r = Reduction.of(term)
    if r is None or not r.count or r.ids.rank != 1 or r.negative_ids == "drop" or r.empty != "zero":
        return None
    if r.kind not in ("sum", "mean", "min", "max") or row_width(r.data) is None:
        return None
    if r.weights and (r.weights.rank == 0 or row_width(r.weights) is None):
        return None
    scores, width = _softmax_of(r), row_width(term) or 0

    def write(writer: ProgramWriter) -> str:
        messages = writer.lookup(r.data, r.indices) if r.indices else writer.value(r.data)
        group = writer.group(r.ids, r.count, r.negative_ids)
        if scores:
            return writer.output(term, "segment_softmax_sum", writer.value(scores), messages, group)
        if r.weights:
            weights, times = writer.value(r.weights), width // (row_width(r.weights) or 1)
            messages = writer.step("Mul", messages, writer.step("repeat", weights, times))
        return writer.output(term, f"segment_{r.kind}", messages, group)

    operands = [x for x in (None if r.indices else r.data, scores or r.weights) if x]
    absorbed = [r.weights] if scores else []
    return RowStep(r.ids.dims[0], operands, write, (r.ids, r.count, r.negative_ids), absorbed)


_TRANSLATIONS: dict[str, Callable[[Term, Target], RowStep | None]] = {
    "BatchNormalization": _batch_norm,
    "BiasAdd": _bias_add,
    "Clip": _clip,
    "Concat": _concat,
    "Expand": _expand,
    "Gemm": _dense,
    "LayerNormalization": _layer_norm,
    "MatMul": _dense,
    "Pow": _power,
    "ReduceMean": _sum,
    "ReduceSum": _sum,
    "SegmentReduce": _reduce,
    "Slice": _slice,
    "Split": _split,
}
