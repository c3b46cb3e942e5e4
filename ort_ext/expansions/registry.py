"""The table from operator names to expansions.

An expansion takes the operator's inputs in order, None for an omitted one, and every attribute
by keyword. It returns the outputs.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from ort_ext.expansions.expr import FLOAT, Expr, isnan, where

Expansion = Callable[..., Expr | tuple[Expr, ...]]
Formula = Callable[..., Expr]
F = TypeVar("F", bound=Expansion)

EXPANSIONS: dict[str, Expansion] = {}


def expansion(op_type: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        EXPANSIONS[op_type] = function
        return function

    return register


def activation(op_type: str) -> Callable[[Formula], Formula]:
    """Registers a formula that computes in float32 or float64 and rounds once."""

    def register(formula: Formula) -> Formula:
        @expansion(op_type)
        def _(x: Expr, *others: Expr | None, **attributes: Any) -> Expr:
            dtype = x.dtype if x.dtype.is_floating_point() else FLOAT
            x = x.cast(dtype).widen()
            inputs = [other and other.cast(x.dtype) for other in others]
            return formula(x, *inputs, **attributes).cast(dtype)

        return formula

    return register


def slope(op_type: str) -> Callable[[Formula], None]:
    """Registers a gradient operator, given the derivative by which it multiplies `dy`."""

    def register(derivative: Formula) -> None:
        @activation(op_type)
        def _(dy: Expr, x: Expr, *others: Expr | None, **attributes: Any) -> Expr:
            return where(isnan(x), x, dy * derivative(x, *others, **attributes).cast(dy.dtype))

    return register
