"""Inputs that torch's exporter does not take, as lists of tensors with readable names."""

import copy
import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from ort_ext.torch.failures import UnsupportedError
from ort_ext.torch.sparse import COO, CSC, CSR, Matrix, parts_of

# Takes the traced tensors in turn, all of them, and what turns a Matrix into a tensor.
Rebuild = Callable[[Iterator[Tensor], Sequence[Tensor], Callable[[Matrix], Tensor]], Any]


@dataclasses.dataclass(frozen=True)
class Leaf:
    name: str
    tensor: Tensor
    axes: dict[int, Any]


def _is_graph(value: object) -> bool:
    data = sys.modules.get("torch_geometric.data")
    return data is not None and isinstance(value, data.Data | data.HeteroData)


def needs_flattening(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(isinstance(key, tuple) or needs_flattening(x) for key, x in value.items())
    if isinstance(value, list | tuple):
        return any(map(needs_flattening, value))
    return _is_graph(value) or (isinstance(value, Tensor) and value.layout != torch.strided)


def _dynamic_axes(sizes: Any) -> dict[int, Any]:
    pairs = sizes.items() if isinstance(sizes, Mapping) else enumerate(sizes or ())
    return {
        axis: size
        for axis, size in pairs
        if size not in (None, Dim.STATIC) and not isinstance(size, int)
    }


def _joined(*parts: object) -> str:
    words = (word for part in parts for word in (part if isinstance(part, tuple) else [part]))
    return "_".join(str(word) for word in words if word is not None)


class FlatInputs:
    """A call's arguments as `leaves`, and the way back."""

    def __init__(
        self, forward: Callable[..., Any], args: Any, kwargs: Any, dynamic_shapes: Any
    ) -> None:
        self.leaves: list[Leaf] = []
        self._bound = inspect.signature(forward).bind(*args, **kwargs or {})
        arguments = self._bound.arguments
        if not isinstance(dynamic_shapes, Mapping):
            dynamic_shapes = dict(zip(arguments, dynamic_shapes or (), strict=False))
        self._rebuilds = {
            name: self._add(name, x, dynamic_shapes.get(name)) for name, x in arguments.items()
        }

    def arguments(
        self, tensors: Sequence[Tensor], stand_in: Callable[[Matrix], Tensor]
    ) -> tuple[Any, Any]:
        turns, bound = iter(tensors), copy.copy(self._bound)
        bound.arguments = {name: x(turns, tensors, stand_in) for name, x in self._rebuilds.items()}
        return bound.args, bound.kwargs

    def _add(self, name: str, value: Any, sizes: Any) -> Rebuild:
        if _is_graph(value):
            return self._add_graph(name, value, sizes)
        if isinstance(value, Tensor) and value.layout != torch.strided:
            return self._add_sparse(name, value, _dynamic_axes(sizes))
        if isinstance(value, Tensor):
            # Two inputs that are one object would be traced as one.
            self.leaves.append(Leaf(name, value.detach().clone(), _dynamic_axes(sizes)))
            return lambda turns, *_: next(turns)
        if isinstance(value, Mapping):
            own = {
                k: self._add(_joined(name, k), x, (sizes or {}).get(k)) for k, x in value.items()
            }
            return lambda *given: {key: x(*given) for key, x in own.items()}
        if isinstance(value, list | tuple):
            each = [
                self._add(_joined(name, at), x, sizes and sizes[at]) for at, x in enumerate(value)
            ]
            return lambda *given: getattr(value, "_make", type(value))(x(*given) for x in each)
        return lambda *_: value

    def _add_graph(self, name: str, graph: Any, sizes: Any) -> Rebuild:
        """By default, the axis along which PyG batches an attribute is dynamic."""
        rebuilds: list[dict[str, Rebuild]] = []
        for store in graph.stores:
            rebuilds.append({})
            given = sizes if store._key is None else (sizes or {}).get(store._key)
            for key, x in store.items():
                if isinstance(x, Tensor) and x.dim():
                    axis = graph.__cat_dim__(key, x, store)
                    axes = (
                        [0]
                        if axis is None
                        else axis
                        if isinstance(axis, tuple)
                        else [axis % x.dim()]
                    )
                    own = (given or {}).get(key, dict.fromkeys(axes, Dim.AUTO))
                    rebuilds[-1][key] = self._add(_joined(name, store._key, key), x, own)

        def rebuild(*given: Any) -> Any:
            result = copy.copy(graph)
            for store, own in zip(result.stores, rebuilds, strict=True):
                store.update({key: x(*given) for key, x in own.items()})
                # These numbers would be frozen, and PyG can work them out from the tensors.
                store.__dict__.pop("_num_graphs", None)
                if own.keys() & {"x", "pos", "batch"}:
                    store.pop("num_nodes", None)
            return result

        return rebuild

    def _add_sparse(self, name: str, matrix: Tensor, axes: dict[int, Any]) -> Rebuild:
        layout, parts = matrix.layout, parts_of(matrix)
        compressed = {CSR: 0, CSC: 1}.get(layout)
        for at, (part, tensor) in enumerate(parts.items()):
            is_fixed = at == 0 and layout != COO and compressed not in axes
            self._add(_joined(name, part), tensor, {} if is_fixed else {tensor.dim() - 1: Dim.AUTO})

        def size(axis: int, own: list[Tensor], tensors: Sequence[Tensor]) -> Any:
            if axis not in axes or axis == compressed:
                return own[0].size(0) - 1 if axis in axes else matrix.size(axis)
            for leaf, tensor in zip(self.leaves, tensors, strict=True):
                for other, spec in leaf.axes.items():
                    is_alike = spec == axes[axis] and leaf.tensor.size(other) == matrix.size(axis)
                    if is_alike and not any(tensor is x for x in own):
                        return tensor.size(other)
            if compressed in axes and axes[compressed] == axes[axis]:
                return own[0].size(0) - 1
            raise UnsupportedError(
                f"axis {axis} of the sparse input {name} is dynamic, but its tensors do not show "
                "its size; give a dense input an axis of the same name"
            )

        def rebuild(turns: Iterator[Tensor], tensors: Sequence[Tensor], stand_in: Any) -> Any:
            own = [next(turns) for _ in parts]
            shape = [size(axis, own, tensors) for axis in range(matrix.dim())]
            return stand_in(Matrix.of(layout, own, shape, layout != COO))

        return rebuild
