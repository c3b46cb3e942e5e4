"""Which nodes work row by row, and the steps of a program that do the same."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

from onnx_ir import DataType

from ort_ext.rewrite.analysis.sizes import Size, origins, product, stretches_to
from ort_ext.rewrite.analysis.terms import Term, UnprovedError
from ort_ext.rewrite.programs.rows import (
    as_lookup,
    leading_axes,
    row_count,
    row_dims,
    row_width,
    unviewed,
)
from ort_ext.rewrite.programs.writer import Group, ProgramWriter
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
        group: Set for a reduction.
        cost: For each column of its result, in passes over a tile.
    """

    rows: Size
    operands: Sequence[Term]
    write: Write
    group: Group | None = None
    absorbs: Sequence[Term] = ()
    cost: float = 1


def row_step(term: Term, target: Target) -> RowStep | None:
    """Raises UnprovedError for a row-wise node that no program can take, to say why."""
    is_mask = term.dtype == DataType.BOOL and term[0].dtype == DataType.FLOAT
    if term.static or not term.shape or not (term.dtype == DataType.FLOAT or is_mask):
        return None
    translate = _TRANSLATIONS.get(term.op, _elementwise if term.op in STEPS else None)
    if translate is None or as_lookup(term) or any(x and x.shape is None for x in term.inputs):
        return None
    if row_width(term) is None and term.op != "Gather":
        raise UnprovedError("its rows are very wide, or of a width that is known only at run time")
    # The result is given its shape from sizes that must be known before the program runs.
    if leading_axes(term) > 1 and any(term in origins(size) for size in term.dims):
        return None
    return translate(term, target)


def _aligned(operand: Term, term: Term) -> tuple[tuple[Size, ...], tuple[Size, ...]]:
    """The sizes of `operand` along the leading axes of `term`, and along those of its rows."""
    dims = (*[1] * term.rank, *operand.dims)[operand.rank :]
    return dims[: leading_axes(term)], dims[leading_axes(term) :]


def _is_per_row(operand: Term, term: Term) -> bool:
    is_shared = product(_aligned(operand, term)[0]) == 1
    return not is_shared or (
        row_count(term) == 1 and operand.rank == term.rank and not operand.static
    )


def _spread(writer: ProgramWriter, operand: Term, term: Term) -> str:
    """`operand`, broadcast within the row to the shape of `term`."""
    name = writer.value(operand) if _is_per_row(operand, term) else writer.constant(operand)
    return _broadcast(writer, name, _aligned(operand, term)[1], row_dims(term))


def _plan_broadcast(own: Sequence[Size], wanted: Sequence[Size]) -> tuple[int, int] | None:
    """How often the row is repeated as a whole, and how often each of its elements is."""
    kept = [axis for axis, size in enumerate(own) if size != 1]
    if not kept:
        return 1, 1
    middle = slice(kept[0], kept[-1] + 1)
    copies, times = product(wanted[: middle.start]), product(wanted[middle.stop :])
    fits = own[middle] == wanted[middle] and isinstance(copies, int) and isinstance(times, int)
    return (copies, times) if fits and copies <= 64 else None  # type: ignore[operator, return-value]


def _broadcast(
    writer: ProgramWriter, name: str, own: Sequence[Size], wanted: Sequence[Size]
) -> str:
    copies, times = _plan_broadcast(own, wanted) or (1, 1)
    name = writer.step("repeat", name, times)
    return writer.step("concat", *[name] * copies) if copies > 1 else name


def _can_spread(operand: Term, term: Term) -> bool:
    leading, own = _aligned(operand, term)
    if not all(isinstance(size, int) for size in own):
        return False
    if _is_per_row(operand, term):
        # Along one leading axis a program broadcasts as ONNX does, but not along several.
        fits = len(leading) == 1 or leading == term.dims[: len(leading)]
        if not fits or row_width(operand) != product(own):
            return False
    return _plan_broadcast(own, row_dims(term)) is not None


def _over(
    term: Term,
    operands: Sequence[Term],
    write: Callable[[ProgramWriter, list[str]], str],
    cost: float = 1,
) -> RowStep | None:
    """A step on operands that broadcast to `term`."""
    if not all(_can_spread(operand, term) for operand in operands):
        raise UnprovedError("it may broadcast along an axis in the middle")
    if not (per_row := [operand for operand in operands if _is_per_row(operand, term)]):
        return None
    return RowStep(
        row_count(term),
        per_row,
        lambda w: write(w, [_spread(w, x, term) for x in operands]),
        cost=cost,
    )


def _on_rows(term: Term, operands: Sequence[Term], write: Write, cost: float = 1) -> RowStep | None:
    """A step on operands that have the same rows as `term`."""
    leading = term.dims[: leading_axes(term)]
    if all(row_width(x) and x.dims[: leading_axes(x)] == leading for x in operands):
        return RowStep(row_count(term), operands, write, cost=cost)
    return None


def _splits_row(term: Term, axis: int) -> bool:
    """Whether `axis` is the first in the row that has more than one element."""
    return axis >= leading_axes(term) and product(term.dims[leading_axes(term) : axis]) == 1


_ARITHMETIC = frozenset(["Abs", "Add", "Max", "Min", "Mul", "Neg", "Relu", "Sub"])
_FUNCTION_COST = 8
# Programs work these out an element at a time, which only narrow rows repay.
_SCALAR_STEPS = {"Log": 4}


def _elementwise(term: Term, _: Target) -> RowStep | None:
    step, name, operands = STEPS[term.op], term.op, term.inputs
    if (name in ("Selu", "Swish") and not term.ours) or len(operands) != len(step.operands):
        return None
    if name in _SCALAR_STEPS and (row_width(term) or 0) > _SCALAR_STEPS[name]:
        raise UnprovedError("the runtime's own is quicker for rows this wide")
    for x, gate in (operands, operands[::-1]) if name == "Mul" else ():
        if gate.op == "Sigmoid" and gate[0] is x:
            swish = _over(term, [x], lambda w, names: w.step("Swish", *names), _FUNCTION_COST)
            return swish and dataclasses.replace(swish, absorbs=[gate])
    cost = 1 if name in _ARITHMETIC else _FUNCTION_COST
    return _over(
        term, operands, lambda w, names: w.step(name, *names, *map(term.get, step.numbers)), cost
    )


def _gelu(term: Term, _: Target) -> RowStep | None:
    def write(w: ProgramWriter, names: list[str]) -> str:
        def times(name: str, number: float) -> str:
            return w.step("Mul", name, w.step("number", number))

        (x,) = names
        if term.get("approximate") == "tanh":
            cube = w.step("Mul", w.step("Mul", x, x), x)
            inner = times(w.step("Add", x, times(cube, 0.044715)), math.sqrt(8 / math.pi))
            return w.step("Mul", x, w.step("Sigmoid", inner))
        half = times(x, 0.5)
        return w.step("Add", half, w.step("Mul", half, w.step("Erf", times(x, math.sqrt(0.5)))))

    return _over(term, term.inputs, write, _FUNCTION_COST)


def _power(term: Term, _: Target) -> RowStep | None:
    exponent = term["Y"].fill
    if exponent is None or exponent not in range(-8, 9) or not exponent or term["Y"].is_weight:
        return None
    if not term["Y"].broadcasts_into(term["X"]):
        return None

    def raised(w: ProgramWriter, x: str, times: int) -> str:
        if times < 2:
            return x if times == 1 else raised(w, w.step("Reciprocal", x), -times)
        square = w.step("Mul", half := raised(w, x, times // 2), half)
        return w.step("Mul", square, x) if times % 2 else square

    return _over(term, [term["X"]], lambda w, names: raised(w, names[0], int(exponent)))


def _prelu(term: Term, _: Target) -> RowStep | None:
    def write(w: ProgramWriter, names: list[str]) -> str:
        return w.step(
            "Where", w.step("Less", names[0], w.step("number", 0)), w.step("Mul", *names), names[0]
        )

    return _over(term, term.inputs, write, cost=3)


def _cast(term: Term, _: Target) -> RowStep | None:
    """A mask that a program has made is 1 and 0 already."""
    is_own_mask = (
        term[0].dtype == DataType.BOOL
        and term[0].op in STEPS
        and term[0][0].dtype == DataType.FLOAT
    )
    return _over(term, term.inputs, lambda _, names: names[0], cost=0) if is_own_mask else None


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
    if term.reshaped_from or source.rank != term.rank or row_count(source) != row_count(term):
        return None
    width = row_width(term) or 1
    return _over(
        term,
        [source],
        lambda w, names: w.step("repeat", names[0], width) if row_width(source) == 1 else names[0],
    )


def _dense(term: Term, target: Target) -> RowStep | None:
    x, matrix, bias = term["A"], term["B"], term[2]
    is_transposed = term.op == "Gemm" and term.get("transB")
    is_plain = term.op == "MatMul" or (
        not term.get("transA") and term.get("alpha") == 1 == term.get("beta")
    )
    size = product(matrix.dims)
    if not is_plain or matrix.rank != 2 or x.rank < 2 or not isinstance(size, int) or not size:
        return None
    if row_width(x) != x.dims[-1] or (bias and not _can_spread(bias, term)):
        return None
    if size > target.largest_fused_matrix:
        raise UnprovedError("the runtime's own product is quicker for a matrix this large")

    def write(writer: ProgramWriter) -> str:
        step = "transposed_matrix" if is_transposed else "matrix"
        result = writer.step("dense", writer.value(x), writer.input(matrix, step, *matrix.dims))
        return writer.step("Add", result, _spread(writer, bias, term)) if bias else result

    step = _on_rows(term, [x], write, cost=1 + (row_width(x) or 0) / 2)
    is_biased_by_row = step and bias and _is_per_row(bias, term)
    return dataclasses.replace(step, operands=[x, bias]) if step and is_biased_by_row else step


def _is_alone(term: Term) -> bool:
    """Whether its node's other outputs, if it has any, are unused."""
    node = term.value.producer()
    return (
        node is not None and term.value.index() == 0 and not any(x.name for x in node.outputs[1:])
    )


def _layer_norm(term: Term, _: Target) -> RowStep | None:
    x, scale, bias = term["X"], term["Scale"], term["B"]
    axis = term.get("axis") % term.rank
    if not (_is_alone(term) and _splits_row(term, axis) and bias):
        return None
    if not scale.dims == bias.dims == term.dims[axis:]:
        return None
    return _on_rows(
        term,
        [x],
        lambda w: w.step(
            "layer_norm", w.value(x), w.vector(scale), w.vector(bias), term.get("epsilon")
        ),
        _FUNCTION_COST,
    )


def _batch_norm(term: Term, _: Target) -> RowStep | None:
    x, *vectors = term.inputs
    if term.rank != 2 or term.get("training_mode") or not _is_alone(term):
        return None
    if any(vector.dims != term.dims[1:] or vector.dtype != term.dtype for vector in vectors):
        return None
    return _on_rows(
        term,
        [x],
        lambda w: w.step("batch_norm", w.value(x), *map(w.vector, vectors), term.get("epsilon")),
    )


def _concat(term: Term, _: Target) -> RowStep | None:
    if not _splits_row(term, term.axis(term.get("axis"))):
        return None
    return _on_rows(term, term.inputs, lambda w: w.step("concat", *map(w.value, term.inputs)))


def _columns(term: Term, axis: int, start: int) -> RowStep | None:
    """`term` is the slice of its first input from `start` on, along `axis`."""
    source, inner = term[0], product(term[0].dims[axis + 1 :])
    if not _splits_row(source, axis) or not isinstance(inner, int):
        return None
    bounds = start * inner, start * inner + (row_width(term) or 0)
    return _on_rows(term, [source], lambda w: w.step("slice", w.value(source), *bounds), cost=0)


def _column(term: Term, _: Target) -> RowStep | None:
    axis, index = term["data"].axis(term.get("axis")), term["indices"]
    size = term["data"].dims[axis]
    if (
        not row_width(term)
        or term.reshaped_from
        or index.shape != ()
        or not isinstance(size, int)
        or not index.static
    ):
        return None
    at = index.fill
    return _columns(term, axis, at % size) if isinstance(at, int) and -size <= at < size else None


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
    start = (
        sum(term["split"].ints[:index]) if term["split"] else index * -(-whole // len(node.outputs))
    )
    return _columns(term, axis, start)


def _sum(term: Term, _: Target) -> RowStep | None:
    source, axes = term["data"], term.reduced_axes()
    size = product(source.dims[axis] for axis in axes)
    if not axes or axes != list(range(max(axes[0], leading_axes(source)), source.rank)):
        return None

    def write(w: ProgramWriter) -> str:
        x = w.value(source)
        if term.op == "ReduceL2":
            return w.step("Sqrt", w.step("sum", w.step("Mul", x, x), size))
        total = w.step("max" if term.op == "ReduceMax" else "sum", x, size)
        return w.step("Div", total, w.step("number", size)) if term.op == "ReduceMean" else total

    return _on_rows(term, [source], write, cost=size if isinstance(size, int) else 1)


def _softmax(term: Term, _: Target) -> RowStep | None:
    size = term.dims[-1]
    if term.rank < 2 or term.axis(term.get("axis")) != term.rank - 1:
        return None

    def write(w: ProgramWriter) -> str:
        x = w.value(term["input"])
        powers = w.step("Exp", w.step("Sub", x, w.step("repeat", w.step("max", x, size), size)))
        return w.step("Div", powers, w.step("repeat", w.step("sum", powers, size), size))

    return _on_rows(term, term.inputs, write, _FUNCTION_COST)


def _scores_of(weights: Term, reduction: Reduction) -> Term | None:
    """The scores, if `weights` is their softmax over the reduction's own segments."""
    softmax = unviewed(weights)
    if softmax.op != "SegmentSoftmax" or not softmax["num_segments"]:
        return None
    if reduction.kind != "sum" or reduction.base:
        return None
    own = reduction.changed(
        ids=softmax["segment_ids"],
        count=softmax["num_segments"],
        negative_ids=softmax.get("negative_ids"),
    )
    return softmax["scores"] if own.groups_like(reduction) else None


def _reduce(term: Term, _: Target) -> RowStep | None:
    found = Reduction.of(term)
    if not (found and (found.count or found.base) and found.ids.rank == 1):
        return None
    name = f"{'scatter' if found.base else 'segment'}_{found.kind}"
    if (
        name not in STEPS
        or not found.include_self
        or found.empty != "zero"
        or found.negative_ids == "drop"
    ):
        return None
    if not all(
        row_width(x) and leading_axes(x) == 1 for x in (term, found.data, found.weights) if x
    ):
        return None
    is_swapped = (
        found.weights.shape == found.data.shape
        and not found.indices
        and _scores_of(found.data, found)
    )
    r = found.changed(data=found.weights, weights=found.data) if is_swapped else found
    scores, width = _scores_of(r.weights, r), row_width(term) or 0
    group = Group(r.ids, r.count or r.base.dims[0], r.negative_ids)

    def write(writer: ProgramWriter) -> str:
        messages = writer.lookup(r.data, r.indices) if r.indices else writer.value(r.data)
        by = [writer.group(group), *([writer.table(r.base)] if r.base else [])]
        if scores:
            return writer.output(term, "segment_softmax_sum", writer.value(scores), messages, *by)
        if r.weights:
            weights, times = writer.value(r.weights), width // (row_width(r.weights) or 1)
            messages = writer.step("Mul", messages, writer.step("repeat", weights, times))
        return writer.output(term, name, messages, *by)

    operands = [x for x in (None if r.indices else r.data, scores or r.weights) if x]
    # The operator demands as many messages as ids, so either length stands for both.
    rows = r.ids.dims[0]
    if operands and (not r.indices or stretches_to(rows, operands[0].dims[0])):
        rows = operands[0].dims[0]
    return RowStep(rows, operands, write, group, [r.weights] if scores else [])


_TRANSLATIONS: dict[str, Callable[[Term, Target], RowStep | None]] = {
    "BatchNormalization": _batch_norm,
    "BiasAdd": _bias_add,
    "Cast": _cast,
    "Clip": _clip,
    "Concat": _concat,
    "Expand": _expand,
    "Gather": _column,
    "Gelu": _gelu,
    "Gemm": _dense,
    "LayerNormalization": _layer_norm,
    "MatMul": _dense,
    "PRelu": _prelu,
    "Pow": _power,
    "ReduceL2": _sum,
    "ReduceMax": _sum,
    "ReduceMean": _sum,
    "ReduceSum": _sum,
    "ScatterReduce": _reduce,
    "SegmentReduce": _reduce,
    "Slice": _slice,
    "Softmax": _softmax,
    "Split": _split,
}
