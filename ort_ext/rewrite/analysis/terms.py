"""The rules' view of a value."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from ort_ext.expansions.manifest import elements_of
from ort_ext.rewrite.analysis.signatures import Signature
from ort_ext.rewrite.analysis.sizes import Size, stretches_to

FLOATS = frozenset(
    [ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE]
)
INTEGERS = frozenset([ir.DataType.INT32, ir.DataType.INT64])
EXACT = INTEGERS | {ir.DataType.BOOL}

# Vectors up to this length, such as shapes and axes, are tracked element by element.
MAX_ELEMENTS = 16


class UnprovedError(Exception):
    """A fact that a step needs cannot be proved. The message is the reason given to the user."""


class MalformedError(Exception):
    """A node breaks its operator's rules. Only the analysis may meet this, and hides the node."""


def require(condition: bool) -> None:
    if not condition:
        raise MalformedError


@dataclasses.dataclass(eq=False, repr=False)
class Term:
    """A value, the operation that makes it, and what is known of it.

    Values that are provably equal share one term, so rules compare with `is` and never see an
    operation that does nothing. `term["data"]` is the input of that name in the operator's schema,
    or the false `ABSENT`. `term[0]` serves where the names say nothing, as in Add.
    """

    value: ir.Value
    op: str = ""
    inputs: Sequence[Term] = ()
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    ours: bool = False
    depth: int = 0
    signature: Signature | None = None
    dtype: ir.DataType = ir.DataType.UNDEFINED
    shape: tuple[Size, ...] | None = None
    elements: tuple[Size, ...] | None = None
    tensor: ir.TensorProtocol | None = None
    # The runtime computes a static value once, when it loads the model.
    static: bool = False
    # An initializer of floats, which a host may replace by name, or any that one does replace.
    is_weight: bool = False
    computed_fill: float | None = None
    # The earliest term with the same elements in the same order, if that is another one.
    reshaped_from: Term | None = None
    true_count: Size | None = None

    def __bool__(self) -> bool:
        return self is not ABSENT

    def __getitem__(self, key: int | str) -> Term:
        index = key if isinstance(key, int) else self._signature.positions[key]
        return self.inputs[index] if index < len(self.inputs) else ABSENT

    def __repr__(self) -> str:
        return f"<{self.op or 'value'} {self.value.name}>"

    def get(self, attribute: str) -> Any:
        """The attribute as given, or its default, or None if it has none."""
        return self.attributes.get(attribute, self._signature.defaults[attribute])

    @property
    def _signature(self) -> Signature:
        assert self.signature is not None, f"{self} is made by no known operator"
        return self.signature

    @property
    def dims(self) -> tuple[Size, ...]:
        if self.shape is None:
            raise UnprovedError(f"the rank of '{self.value.name}' is unknown")
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.dims)

    def axis(self, axis: int) -> int:
        """`axis`, counted from the front."""
        require(-self.rank <= axis < self.rank)
        return axis % self.rank

    @property
    def sizes(self) -> tuple[Size, ...]:
        if self.elements is None:
            raise UnprovedError(f"the contents of '{self.value.name}' are unknown")
        return self.elements

    @property
    def ints(self) -> list[int]:
        ints = [size for size in self.sizes if isinstance(size, int)]
        if len(ints) < len(self.sizes):
            raise UnprovedError(f"'{self.value.name}' is not a constant")
        return ints

    @property
    def array(self) -> npt.NDArray[Any] | None:
        """The contents of a constant."""
        return None if self.tensor is None else elements_of(self.tensor)

    @functools.cached_property
    def fill(self) -> float | None:
        """The number that every element equals, if there is one."""
        if self.elements and len(set(self.elements)) == 1 and isinstance(self.elements[0], int):
            return self.elements[0]
        if (array := self.array) is None or not array.size:
            return self.computed_fill
        first = array.flat[0]
        if array.size > 1 and not (array.flat[-1] == first and np.all(array == first)):
            return None
        return float(first) if self.dtype in FLOATS else int(first)

    @property
    def resolution(self) -> float:
        """The gap between 1 and the next number of this float type."""
        return float(np.spacing(np.ones((), self.dtype.numpy())))

    def equals(self, other: Term) -> bool:
        """Like `is`, but also true of separate computations of the same few integers."""
        if self.elements is None:
            return self is other
        return (self.shape, self.elements) == (other.shape, other.elements)

    def broadcasts_into(self, other: Term) -> bool:
        """Whether broadcasting this with `other` provably gives the shape of `other`."""
        if self.shape == () or self is other:
            return True
        if self.shape is None or other.shape is None or self.rank > other.rank:
            return False
        return all(map(stretches_to, self.shape[::-1], other.shape[::-1]))

    def reduced_axes(self) -> list[int]:
        """The axes that a Reduce operator removes, at any opset."""
        axes = self["axes"].ints if self["axes"] else self.get("axes")
        if not axes and not self.get("noop_with_empty_axes"):
            axes = range(self[0].rank)
        return sorted(map(self[0].axis, axes or ()))


ABSENT = Term(ir.Value(name=""), static=True)
