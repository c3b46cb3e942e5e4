"""Sparse matrices, which torch cannot trace, as their dense index and value tensors.

During an export a sparse matrix is a dense stand-in of its size that is never computed. Each
function that is called on one, or on a real sparse tensor of the model, works on the entries.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from ort_ext.torch.counting import bounds_of
from ort_ext.torch.failures import UnsupportedError
from ort_ext.torch.functional import segment_reduce, segment_softmax
from ort_ext.torch.substitutes import untraced

COO, CSR, CSC = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc


def _owners(bounds: Tensor, values: Tensor) -> Tensor:
    return torch.repeat_interleave(bounds[1:] - bounds[:-1], output_size=values.size(0)).long()


@dataclasses.dataclass
class Matrix:
    """`is_ordered` says that the entries are distinct, and in the order of the layout."""

    rows: Tensor
    columns: Tensor
    values: Tensor
    shape: tuple[Any, Any]
    layout: torch.layout
    is_ordered: bool = True

    @classmethod
    def of(
        cls, layout: torch.layout, parts: Sequence[Tensor], shape: Any, is_ordered: bool
    ) -> "Matrix":
        if len(shape) != 2 or parts[-1].dim() != 1 or layout not in (COO, CSR, CSC):
            raise UnsupportedError("a sparse tensor must be a matrix of numbers in COO, CSR or CSC")
        first, second = (
            parts[0] if layout == COO else (_owners(parts[0], parts[2]), parts[1].long())
        )
        places = (second, first) if layout == CSC else (first, second)
        return cls(*places, parts[-1], (shape[0], shape[1]), layout, is_ordered)

    def with_values(self, values: Tensor) -> "Matrix":
        return dataclasses.replace(self, values=values)

    def transposed(self) -> "Matrix":
        layout = {CSR: CSC, CSC: CSR}.get(self.layout, COO)
        return Matrix(self.columns, self.rows, self.values, self.shape[::-1], layout, layout != COO)

    def ordered(self) -> "Matrix":
        """Entries at one place are added up."""
        if self.is_ordered:
            return self
        if self.layout == CSC:
            return dataclasses.replace(self.transposed(), is_ordered=False).ordered().transposed()
        width = self.shape[1] + 1  # Never 0, by which ONNX does not divide even nothing.
        # The lookup refuses a column out of range, which would otherwise move to another row.
        columns = torch.arange(self.shape[1], device=self.columns.device)[self.columns]
        used, places = torch.unique(self.rows * width + columns, return_inverse=True)
        values = segment_reduce(self.values, places, used.size(0))
        return Matrix(used // width, used % width, values, self.shape, self.layout)

    def in_layout(self, layout: torch.layout) -> "Matrix":
        is_ordered = self.is_ordered and (layout == CSC) == (self.layout == CSC)
        return dataclasses.replace(self, layout=layout, is_ordered=is_ordered)

    def bounds(self) -> Tensor:
        own = self.ordered()
        ids, count = (own.columns, own.shape[1]) if self.layout == CSC else (own.rows, own.shape[0])
        return bounds_of(ids, count)

    def times(self, dense: Tensor, reduce: str = "sum") -> Tensor:
        own = self if reduce == "sum" else self.ordered()
        messages = dense.index_select(0, own.columns) * own.values.view(
            -1, *[1] * (dense.dim() - 1)
        )
        return segment_reduce(messages, own.rows, own.shape[0], reduce.removeprefix("a"))

    def dense(self) -> Tensor:
        return self.values.new_zeros(self.shape).index_put(
            (self.rows, self.columns), self.values, True
        )


def parts_of(tensor: Tensor) -> dict[str, Tensor]:
    """A real sparse tensor's own tensors, by their names in torch."""
    if tensor.layout == COO:
        return {"indices": tensor._indices(), "values": tensor._values()}
    names = (
        ("ccol_indices", "row_indices") if tensor.layout == CSC else ("crow_indices", "col_indices")
    )
    return {name: getattr(tensor, name)().detach() for name in (*names, "values")}


def _product(a: Any, b: Any, reduce: str = "sum") -> Any:
    if isinstance(a, Matrix) and isinstance(b, Matrix):
        b = b.in_layout(CSR).ordered()
        bounds = b.bounds()
        counts = (bounds[1:] - bounds[:-1])[a.columns]
        left = torch.repeat_interleave(counts)
        right = (
            torch.arange(left.size(0), device=left.device)
            + (bounds[a.columns] - counts.cumsum(0) + counts)[left]
        )
        return Matrix(
            a.rows[left],
            b.columns[right],
            a.values[left] * b.values[right],
            (a.shape[0], b.shape[1]),
            a.layout,
            False,
        )
    if isinstance(a, Matrix):
        return a.times(b, reduce) if b.dim() < 3 else a.times(b.movedim(-2, 0)).movedim(0, -2)
    return b.transposed().times(a.movedim(-1, 0)).movedim(0, -1)


def _scaled(operator: Callable[..., Any], a: Any, b: Any) -> Matrix:
    a, b = (a, b) if isinstance(a, Matrix) or operator is torch.div else (b, a)
    if not isinstance(a, Matrix) or isinstance(b, Matrix):
        raise UnsupportedError("a sparse matrix can be scaled only by a number or a dense tensor")
    is_dense = isinstance(b, Tensor) and b.dim() > 0
    return a.with_values(
        operator(a.values, b.expand(a.shape)[a.rows, a.columns] if is_dense else b)
    )


def _sum(a: Any, b: Any, alpha: Any = 1) -> Any:
    if not (isinstance(a, Matrix) and isinstance(b, Matrix)):
        return torch.add(*(x.dense() if isinstance(x, Matrix) else x for x in (a, b)), alpha=alpha)
    pairs = (a.rows, b.rows), (a.columns, b.columns), (a.values, b.values * alpha)
    rows, columns, values = map(torch.cat, pairs)
    return Matrix(rows, columns, values, a.shape, a.layout, False)


def _total(m: Matrix, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    axes = {axis % 2 for axis in ([dim] if isinstance(dim, int) else dim or (0, 1))}
    values = m.values if dtype is None else m.values.to(dtype)
    if len(axes) == 2:
        return values.sum()
    (axis,) = axes
    totals = segment_reduce(values, m.rows if axis else m.columns, m.shape[not axis])
    return totals.unsqueeze(axis) if keepdim else totals


def _softmax(m: Matrix, dim: int, dtype: Any = None) -> Matrix:
    m = m.ordered()
    return m.with_values(
        segment_softmax(m.values, m.rows if dim % 2 else m.columns, m.shape[1 - dim % 2])
    )


def _selected(m: Matrix, dim: int, index: Tensor) -> Matrix:
    if dim % 2 == 0:
        return _selected(m.transposed(), 1, index).transposed()
    places, ones = (
        torch.arange(index.size(0), device=index.device),
        m.values.new_ones(index.size(0)),
    )
    chosen: Matrix = _product(
        m, Matrix(index, places, ones, (m.shape[1], index.size(0)), COO, False)
    )
    return chosen


def _cast(name: str) -> Callable[..., Matrix]:
    return lambda m, *given, **named: m.with_values(getattr(m.values, name)(*given, **named))


def _indices(m: Matrix) -> Tensor:
    return torch.stack([m.rows, m.columns])


def _addmm(c: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return _sum(_product(a, b) * alpha, c, beta)


# By the last part of torch's name. Whatever asks only for sizes or types needs no entry.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["mm", "_sparse_mm", "spmm", "matmul", "mv", "__matmul__"], _product),
    "__rmatmul__": lambda b, a: _product(a, b),
    **dict.fromkeys(["addmm", "_sparse_addmm"], _addmm),
    **dict.fromkeys(["t", "T", "mT"], Matrix.transposed),
    "transpose": lambda m, first, second: m.transposed() if (first - second) % 2 else m,
    **dict.fromkeys(["mul", "__mul__", "__rmul__"], lambda a, b: _scaled(torch.mul, a, b)),
    **dict.fromkeys(["div", "__truediv__"], lambda a, b: _scaled(torch.div, a, b)),
    **dict.fromkeys(["add", "__add__", "__radd__"], _sum),
    **dict.fromkeys(["sum", "_sparse_sum"], _total),
    **dict.fromkeys(["softmax", "_sparse_softmax"], _softmax),
    **{x: _cast(x) for x in ("to", "float", "double", "half", "detach", "clone", "cpu", "neg")},
    "index_select": _selected,
    "layout": lambda m: m.layout,
    "is_sparse": lambda m: m.layout == COO,
    "is_sparse_csr": lambda m: m.layout != COO,
    "sparse_dim": lambda _: 2,
    "dense_dim": lambda _: 0,
    "is_coalesced": lambda m: m.is_ordered,
    "_coalesced_": lambda m, flag: dataclasses.replace(m, is_ordered=flag),
    "coalesce": Matrix.ordered,
    "to_dense": Matrix.dense,
    "to_sparse": lambda m, layout=COO: m.in_layout(layout),
    "to_sparse_coo": lambda m: m.in_layout(COO),
    "to_sparse_csr": lambda m: m.in_layout(CSR),
    "to_sparse_csc": lambda m: m.in_layout(CSC),
    "_nnz": lambda m: (m if m.layout == COO else m.ordered()).values.size(0),
    "_indices": _indices,
    "_values": lambda m: m.values,
    "indices": lambda m: _indices(m.ordered()),
    "values": lambda m: m.ordered().values,
    "col_indices": lambda m: m.ordered().columns,
    "row_indices": lambda m: m.ordered().rows,
    **dict.fromkeys(["crow_indices", "ccol_indices"], Matrix.bounds),
}
_DESCRIPTIONS = frozenset(
    [
        "device",
        "dim",
        "dtype",
        "is_cuda",
        "is_floating_point",
        "ndim",
        "requires_grad",
        "shape",
        "size",
        "is_nested",
    ]
)


def _built(layout: torch.layout, count: int, *arguments: Any, **named: Any) -> Matrix:
    given = [*arguments, *(x for name, x in named.items() if name.endswith(("indices", "values")))]
    parts = [torch.as_tensor(x) for x in given[:count]]
    parts[-1] = parts[-1].to(named.get("dtype") or parts[-1].dtype)
    shape = arguments[count] if len(arguments) > count else named.get("size")
    if shape is None:
        raise UnsupportedError("give the size of the sparse matrix")
    return Matrix.of(layout, parts, shape, layout != COO or bool(named.get("is_coalesced")))


def _from_dense(dense: Tensor, layout: torch.layout = COO) -> Matrix:
    places = dense.nonzero().T
    return Matrix.of(COO, [places, dense[places[0], places[1]]], dense.shape, True).in_layout(
        layout
    )


_MAKERS: dict[str, Callable[..., Any]] = {
    "sparse_coo_tensor": lambda *given, **named: _built(COO, 2, *given, **named),
    "sparse_csr_tensor": lambda *given, **named: _built(CSR, 3, *given, **named),
    "sparse_csc_tensor": lambda *given, **named: _built(CSC, 3, *given, **named),
    "to_sparse": _from_dense,
    "to_sparse_coo": lambda x: _from_dense(x, COO),
    "to_sparse_csr": lambda x: _from_dense(x, CSR),
    "to_sparse_csc": lambda x: _from_dense(x, CSC),
}


class SparseAsDense(TorchFunctionMode):
    def __init__(self) -> None:
        self._matrices = WeakIdKeyDictionary()

    def stand_in(self, matrix: Matrix) -> Tensor:
        tensor = matrix.values.new_zeros(()).expand(matrix.shape)
        self._matrices[tensor] = matrix
        return tensor

    def is_sparse(self, x: Any) -> bool:
        if not isinstance(x, Tensor):
            return False
        with torch._C.DisableTorchFunction():
            return x in self._matrices or x.layout != torch.strided

    def _matrix(self, x: Any) -> Any:
        if self.is_sparse(x) and x not in self._matrices:
            with untraced():
                real = x.coalesce() if x.layout == COO else x
                self._matrices[x] = Matrix.of(
                    x.layout, list(parts_of(real).values()), x.shape, True
                )
        return self._matrices[x] if self.is_sparse(x) else x

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if not any(map(self.is_sparse, pytree.tree_leaves((args, kwargs)))):
            result = _MAKERS.get(name, func)(*args, **kwargs)
        elif (name := func.__self__.__name__ if name == "__get__" else name) in _DESCRIPTIONS:
            result = func(*args, **kwargs)
        elif name in _FUNCTIONS:
            given = {key: self._matrix(x) for key, x in kwargs.items()}
            result = _FUNCTIONS[name](*map(self._matrix, args), **given)
        else:
            raise UnsupportedError(
                f"{resolve_name(func) or name} of a sparse matrix; apply it to the matrix's values"
            )
        return self.stand_in(result) if isinstance(result, Matrix) else result
