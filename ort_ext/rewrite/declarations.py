"""The shapes that a rewritten model declares for its inner values.

The runtime reuses memory, and works in place, wherever two declared shapes look alike. So a
declared name must stand for one size only, which the names of a model's inputs need not.
"""

from __future__ import annotations

from collections import Counter

import onnx_ir as ir

from ort_ext.rewrite.analysis.sizes import Size, Symbol, parts
from ort_ext.rewrite.analysis.terms import Term


def is_wrongly_declared(value: ir.Value, term: Term) -> bool:
    """Whether the analysis contradicts the shape that the file gives for `value`."""
    if value.shape is None or term.shape is None:
        return False
    return len(value.shape) != term.rank or any(
        isinstance(given, int) and isinstance(size, int) and given != size
        for given, size in zip(value.shape, term.shape, strict=True)
    )


class Declarations:
    def __init__(self, model: ir.Model) -> None:
        self._outputs = set(model.graph.outputs)
        given = {
            (value, axis): dim.value
            for value in model.graph.inputs
            for axis, dim in enumerate(value.shape or ())
            if not isinstance(dim, int) and dim.value
        }
        counts = Counter(given.values())
        self._unique_names = {place: name for place, name in given.items() if counts[name] == 1}
        self.are_ambiguous = len(self._unique_names) < len(given)
        self._dims: dict[Size, ir.SymbolicDim] = {}

    def declare(self, value: ir.Value, term: Term) -> None:
        """Records what the analysis knows of `value`, unless it is one of the model's outputs."""
        if term.dtype and term.shape is not None and value not in self._outputs:
            value.dtype = term.dtype
            value.shape = ir.Shape(n if isinstance(n, int) else self._dim(n) for n in term.shape)

    def _dim(self, size: Size) -> ir.SymbolicDim:
        if size not in self._dims:
            self._dims[size] = ir.SymbolicDim(self._spell(size))
        return self._dims[size]

    def _spell(self, size: Size) -> str:
        return " + ".join(
            "*".join([str(factor)] * (factor != 1 or not symbols) + list(map(self._name, symbols)))
            for symbols, factor in parts(size)
        )

    def _name(self, symbol: Symbol) -> str:
        if symbol.origin is None:
            return f"broadcast({', '.join(map(self._spell, symbol.broadcast))})"
        value = symbol.origin.value
        if symbol.axis is None:
            return f"value({value.name})"
        return self._unique_names.get((value, symbol.axis)) or f"size({value.name}, {symbol.axis})"
