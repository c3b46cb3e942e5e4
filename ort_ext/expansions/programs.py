"""A row program in standard ONNX: each step becomes the nodes that it stands for."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx_ir import DataType

from ort_ext.expansions.expr import BOOL, INT64, Expr, NoBodyError, concat, exp, op, require, where
from ort_ext.expansions.registry import EXPANSIONS, expansion
from ort_ext.expansions.segments import Segments, reduce_segments
from ort_ext.schema import STEPS, Statement, parse_program

_COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal")


class _Group:
    """Reduces by segment: with our own operators where they run, and else in standard ONNX."""

    def __init__(self, ids: Expr, count: Expr, negative_ids: str) -> None:
        self._ids, self._count, self._negative_ids = ids, count, negative_ids
        self._segments = None if ids.body.has_our_operators else Segments(ids, count, negative_ids)

    def reduce(self, x: Expr, reduction: str) -> Expr:
        if self._segments:
            return reduce_segments(self._segments, x, x.dtype, reduction, "zero")
        return self._ours("SegmentReduce", x, reduction=reduction)

    def reduce_onto(self, base: Expr, x: Expr, reduction: str) -> Expr:
        options: dict[str, Any] = {"reduction": reduction, "negative_ids": self._negative_ids}
        if not self._segments:
            return op("ScatterReduce", base, self._ids, x, is_ours=True, **options)
        result = EXPANSIONS["ScatterReduce"](
            base, self._ids, x, None, None, include_self=1, **options
        )
        assert isinstance(result, Expr)
        return result

    def softmax(self, scores: Expr) -> Expr:
        if not (segments := self._segments):
            return self._ours("SegmentSoftmax", scores)
        peaks = segments.scatter(segments.filled(scores, -math.inf), scores, "max")
        powers = exp(scores - segments.gather(peaks))
        return powers / segments.gather(segments.scatter(segments.filled(scores, 0), powers, "sum"))

    def _ours(self, op_type: str, x: Expr, **attributes: Any) -> Expr:
        return op(
            op_type,
            x,
            self._ids,
            self._count,
            is_ours=True,
            negative_ids=self._negative_ids,
            **attributes,
        )


def _repeat(x: Expr, width: int, times: int) -> Expr:
    column = op("Unsqueeze", x, [2])
    return op("Expand", column, [1, 1, times]).reshape([-1, width * times])


def _taken_columns(numbers: tuple[float, ...]) -> list[int]:
    runs = np.array(numbers, np.int64).reshape(-1, 3).tolist()
    return [first + at * stride for first, count, stride in runs for at in range(count)]


def _dense(x: Expr, matrix: Expr, columns: int, groups: int, width: int) -> Expr:
    if groups == 1:
        return op("MatMul", x, matrix)
    return op("MatMul", x.reshape([-1, width // groups]), matrix).reshape([-1, groups * columns])


def _einsum(operands: list[Expr], numbers: tuple[float, ...]) -> Expr:
    """As one batched MatMul or, with nothing to sum, a Mul: the runtime's Einsum is far slower."""
    sizes, *strides = np.array(numbers, np.int64).reshape(-1, 4).T.tolist()

    def having(*sides: bool) -> list[int]:
        axes = enumerate(zip(*strides, strict=True))
        return [axis for axis, each in axes if tuple(map(bool, each)) == sides and sizes[axis] > 1]

    def arranged(x: Expr, axes: list[int], *groups: list[int]) -> Expr:
        order = [axes.index(axis) + 1 for group in groups for axis in group]
        if order != sorted(order):
            x = op("Transpose", x.reshape([-1, *(sizes[axis] for axis in axes)]), perm=[0, *order])
        return x.reshape([-1, *(math.prod(sizes[axis] for axis in group) for group in groups)])

    def operand(side: int, rows: list[int], columns: list[int]) -> Expr:
        alone = having(side == 0, side == 1, False)
        axes = sorted(shared + rows + columns + alone, key=lambda axis: -strides[side][axis])
        if not alone:
            return arranged(operands[side], axes, shared, rows, columns)
        return arranged(operands[side], axes, shared, rows, columns, alone).reduce("Sum", 4, False)

    shared, summed = having(True, True, True), having(True, True, False)
    left, right = having(True, False, True), having(False, True, True)
    x, y = operand(0, left, summed), operand(1, summed, right)
    found = shared + left + right
    return arranged(op("MatMul", x, y) if summed else x * y, found, sorted(found))


def _erf_by_quadrature(x: Expr) -> Expr:
    """It is 2x / sqrt(pi) times the mean of exp(-(xt)^2) for t in [0, 1], and 1 from 6 on."""
    points, weights = np.polynomial.legendre.leggauss(32)
    x = where(x > 6, 6, where(x < -6, -6, x))
    squares = op("Unsqueeze", x * x, [2]) * x.body.constant(-(((points + 1) / 2) ** 2), x.dtype)
    return x * op("MatMul", exp(squares), x.body.constant(weights / math.sqrt(math.pi), x.dtype))


def _cos_by_sin(x: Expr) -> Expr:
    half = op("Sin", x * 0.5)
    return 1 - 2 * half * half


def _atan_by_correction(x: Expr) -> Expr:
    """Adds to the angle in float32 the small one that is left, whose tangent is itself."""
    x = where(x > 1e30, 1e30, where(x < -1e30, -1e30, x))
    rough = op("Atan", x.cast(DataType.FLOAT)).cast(x.dtype)
    sin, cos = op("Sin", rough), _cos_by_sin(rough)
    return rough + (x * cos - sin) / (cos + x * sin)


_IN_FLOAT64 = {"Atan": _atan_by_correction, "Cos": _cos_by_sin, "Erf": _erf_by_quadrature}


def _elementwise(step: str, operands: list[Expr], numbers: tuple[float, ...]) -> Expr:
    attributes = dict(zip(STEPS[step].numbers, numbers, strict=True))
    x, *others = operands
    if step in _COMPARISONS:
        return op(step, *operands, dtype=BOOL).cast(x.dtype)
    if step == "Where":
        return where(x.equals(0), others[1], others[0])
    if step == "Swish":
        return x * op("Sigmoid", x)
    # The runtime lacks these in float64, or computes them less exactly.
    if step == "LeakyRelu":
        return where(x < 0, x * attributes["alpha"], x)
    if step in _IN_FLOAT64 and x.dtype == DataType.DOUBLE:
        return _IN_FLOAT64[step](x)
    if step in EXPANSIONS and step != "Relu":
        result = EXPANSIONS[step](x, **attributes)
        assert isinstance(result, Expr)
        return result
    return op(step, *operands)


def _layer_norm(x: Expr, scale: Expr, bias: Expr, epsilon: float) -> Expr:
    if x.body.opset >= 17:
        return op("LayerNormalization", x, scale.reshape([-1]), bias.reshape([-1]), epsilon=epsilon)
    deviation = x - x.reduce("Mean", 1)
    return (
        deviation / op("Sqrt", (deviation * deviation).reduce("Mean", 1) + epsilon) * scale + bias
    )


def _evaluate(statement: Statement, operands: list[Any], widths: list[int], first: Expr) -> Any:
    """Every value is a matrix, with one row if it is the same for all."""
    step, numbers, width = statement.step, statement.numbers, statement.width
    if STEPS[step].is_elementwise:
        return _elementwise(step, operands, numbers)
    x: Any = operands[0] if operands else None
    if step.startswith("segment_") and step != "segment_softmax_sum":
        return operands[1].reduce(x, step.removeprefix("segment_"))
    if step.startswith("scatter_"):
        return operands[1].reduce_onto(operands[2], x, step.removeprefix("scatter_"))
    forms: dict[str, Callable[[], Any]] = {
        "number": lambda: first.body.constant(numbers[0], first.dtype).reshape([1, 1]),
        "group": lambda: _Group(x, operands[1], "wrap"),
        "unsigned_group": lambda: _Group(x, operands[1], "error"),
        "column": lambda: op("Gather", x, first.body.constant(int(numbers[0]), INT64), axis=1),
        "lookup": lambda: op("Gather", *operands),
        "slice": lambda: op("Slice", x, [int(numbers[0])], [int(numbers[1])], [1]),
        "concat": lambda: op("Concat", *operands, axis=1),
        "repeat": lambda: _repeat(x, widths[0], int(numbers[0])),
        "take": lambda: op("Gather", x, _taken_columns(numbers), axis=1),
        "einsum": lambda: _einsum(operands, numbers).reshape([-1, width]),
        "dense": lambda: _dense(x, operands[1], widths[1], width // widths[1], widths[0]),
        "layer_norm": lambda: _layer_norm(x, operands[1], operands[2], numbers[0]),
        "batch_norm": lambda: (
            (x - operands[3]) * (operands[1] / op("Sqrt", operands[4] + numbers[0])) + operands[2]
        ),
        "sum": lambda: x.reshape([-1, width, int(numbers[0])]).reduce("Sum", 2, keepdims=False),
        "max": lambda: x.reshape([-1, width, int(numbers[0])]).reduce("Max", 2, keepdims=False),
        "write": lambda: x,
        "segment_softmax_sum": lambda: operands[2].reduce(
            operands[1] * _repeat(operands[2].softmax(x), widths[0], width // widths[0]), "sum"
        ),
    }
    return forms[step]()


def _read(statement: Statement, given: Expr) -> Expr:
    if statement.step in ("ids", "count"):
        return given
    if statement.step == "id_rows":
        return given.reshape([-1, statement.width])
    if statement.step == "transposed_matrix":
        return op("Transpose", given.widen())
    if statement.step == "vector":
        return given.widen().reshape([1, statement.width])
    return given.widen().reshape([-1, statement.width])


@expansion("RowProgram")
def row_program(
    first: Expr, count: Expr | None, *others: Expr | None, program: str
) -> tuple[Expr, ...]:
    try:
        statements = parse_program(program)
    except ValueError as error:
        raise NoBodyError(str(error)) from None
    inputs = [given for given in (first, *others) if given]
    counts = [at for at, s in enumerate(statements) if s.step == "count"]
    places = [at for at, s in enumerate(statements) if s.is_input and at not in counts]
    require(
        (len(inputs), bool(count)) == (len(places), bool(counts)), "its program has other inputs"
    )
    values: dict[int, Any] = dict(zip(places, inputs, strict=True)) | dict.fromkeys(counts, count)
    values = {at: _read(statements[at], given) for at, given in values.items()}

    # An input may have one row for all, so only a value that reads every input has every row.
    sources = {at: {at} for at in values if statements[at].step in ("rows", "ids", "id_rows")}
    everything = set(sources)
    row_count = None

    def with_every_row(at: int) -> Any:
        nonlocal row_count
        if not isinstance(values[at], Expr) or statements[at].step == "table":
            return values[at]
        if sources.get(at) == everything:
            return values[at]
        for source in sorted(everything) if row_count is None else ():
            own = values[source].shape.slice([0], [1])
            row_count = own if row_count is None else where(own.equals(1), row_count, own)
        assert row_count is not None
        return op("Expand", values[at], concat(row_count, [1]))

    outputs: list[Expr] = []
    for at, statement in enumerate(statements):
        if statement.is_input:
            continue
        sources[at] = set().union(*(sources.get(operand, ()) for operand in statement.operands))
        kinds = [sources.get(operand) for operand in statement.operands]
        is_uneven = statement.step == "concat" and any(kind != kinds[0] for kind in kinds)
        read = with_every_row if statement.is_output or is_uneven else values.__getitem__
        widths = [statements[operand].width for operand in statement.operands]
        values[at] = _evaluate(
            statement, list(map(read, statement.operands)), widths, first.widen()
        )
        sources[at] = everything if is_uneven else sources[at]
        if statement.is_output:
            result = values[at].cast(first.dtype)
            outputs.append(op("Identity", result) if result in outputs else result)
    return tuple(outputs)
