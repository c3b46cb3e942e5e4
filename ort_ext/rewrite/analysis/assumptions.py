"""What holds for a model through all passes, although its nodes may no longer show it."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

import onnx_ir as ir

from ort_ext.rewrite.analysis.sizes import Size, parts

Axis = tuple[ir.Value, int]


@dataclasses.dataclass
class Assumptions:
    """Two axes of the inputs are equal only if the model cannot run otherwise. A name is no proof.

    Attributes:
        replaced: The names of initializers whose stored contents will not be the ones used.
        equal_axes: For an axis of an input, another that it equals.
    """

    replaced: Collection[str] = ()
    equal_axes: dict[Axis, Axis] = dataclasses.field(default_factory=dict)

    def representative(self, axis: Axis) -> Axis:
        """The same for all axes that are known to be equal."""
        while axis in self.equal_axes:
            axis = self.equal_axes[axis]
        return axis

    def learn_equal(self, first: Size, second: Size) -> None:
        """Notes that every run demands these to be equal, if both are axes of inputs."""
        axes = [self.representative(axis) for size in (first, second) if (axis := _axis_of(size))]
        if len(set(axes)) == 2:
            self.equal_axes[axes[1]] = axes[0]


def _axis_of(size: Size) -> Axis | None:
    match parts(size):
        case [((symbol,), 1)] if symbol.origin and symbol.origin.depth == 0:
            return None if symbol.axis is None else (symbol.origin.value, symbol.axis)
    return None
