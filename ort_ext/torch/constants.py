"""Keeps the numbers in a model's formulas as they were written."""

import contextlib
import math
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import onnx_ir as ir
from torch.onnx._internal.exporter import _building


@contextlib.contextmanager
def exact_constants() -> Iterator[None]:
    """Undoes two habits of torch's exporter.

    Its optimizer takes 1e-8 for 0, and so drops the guard from `sqrt(x + 1e-8)`. It also stores a
    Python number in float32 before it casts that, even to float64.
    """
    exact = types.SimpleNamespace(**vars(math) | {"isclose": lambda a, b, **_: a == b})
    usual_type = _building._determine_input_dtype

    def type_of(parameter: Any, given: Any, known: Any) -> ir.DataType:
        is_cast = (parameter.name, parameter.type_constraint.name) == ("input", "T1")
        is_free = isinstance(given, float) and parameter.type_constraint not in known
        return ir.DataType.DOUBLE if is_cast and is_free else usual_type(parameter, given, known)

    with (
        mock.patch("onnxscript.rewriter._matcher.math", exact),
        mock.patch.object(_building, "_determine_input_dtype", type_of),
    ):
        yield
