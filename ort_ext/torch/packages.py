"""The compiled operators of torch_scatter, torch_cluster and pyg-lib, in torch's and in ours.

They are known by name, so that none of those packages need be installed.
"""

import functools
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ort_ext.torch import points
from ort_ext.torch.substitutes import substitutes, untraced

_REDUCTIONS = {"sum": "sum", "mean": "mean", "mul": "prod", "min": "amin", "max": "amax"}


def _owners(bounds: Tensor | None) -> Tensor | None:
    return None if bounds is None else torch.repeat_interleave(bounds[1:] - bounds[:-1])


@substitutes("torch_cluster::knn", "pyg::knn")
def _knn(
    x: Tensor, y: Tensor, x_bounds: Any, y_bounds: Any, k: int, cosine: bool = False, *_: Any
) -> Tensor:
    is_own = x is y and x_bounds is y_bounds
    x, y = (normalize(x), normalize(y)) if cosine else (x, y)
    queries, own = (None, None) if is_own else (y, _owners(y_bounds))
    return torch.stack(points.search(x, queries, k, None, _owners(x_bounds), own))


@substitutes("torch_cluster::radius", "pyg::radius")
def _radius(
    x: Tensor,
    y: Tensor,
    x_bounds: Any,
    y_bounds: Any,
    r: float,
    cap: int = 32,
    _: int = 1,
    skips_own: bool = False,
) -> Tensor | None:
    is_own = x is y and x_bounds is y_bounds
    queries, own = (None, None) if is_own else (y, _owners(y_bounds))
    if skips_own and not is_own:
        return None
    return torch.stack(points.search(x, queries, cap, r, _owners(x_bounds), own, skips_own))


@substitutes("pyg::nearest")
def _nearest(x: Tensor, y: Tensor, x_bounds: Any, y_bounds: Any) -> Tensor:
    return points.search(y, x, 1, None, _owners(y_bounds), _owners(x_bounds))[1]


@substitutes("torch_cluster::fps", "torch_cluster::fps_ptr_list", "pyg::fps")
def _fps(x: Tensor, bounds: Any, ratio: Any = 0.5, *_: Any) -> Tensor:
    """The first point is as good a start as a random one."""
    constant = getattr(ratio, "constant", ratio)
    with untraced():
        number = float(ratio if constant is None else constant)
    return points.fps(x.flatten(1), _owners(torch.as_tensor(bounds)), number)


def _along(index: Tensor, like: Tensor, dim: int) -> Tensor:
    leading = [1] * dim * (index.dim() == 1)
    trailing = [1] * (like.dim() - index.dim() - len(leading))
    return index.view(*leading, *index.shape, *trailing).expand_as(like)


def _scatter(
    kind: str, src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None
) -> Any:
    """A minimum or a maximum also gives the first position that holds it, or the number of them."""
    dim %= src.dim()
    full, shape = _along(index, src, dim), list(src.shape)
    if out is None:
        shape[dim] = cast(int, index.max().item()) + 1 if size is None else size
        start = src.new_full(shape, int(kind == "mul"))
        result = start.scatter_reduce(
            dim, full, src, _REDUCTIONS[kind], include_self=kind in ("sum", "mul")
        )
    elif kind == "mean":
        counts = torch.zeros_like(out).scatter_add(dim, full, torch.ones_like(src))
        result = out.scatter_add(dim, full, src) / counts.clamp(min=1)
    else:
        result = out.scatter_reduce(dim, full, src, _REDUCTIONS[kind])
    places = None
    if kind in ("min", "max"):
        length, wins = src.size(dim), src == result.gather(dim, full)
        wins = wins if out is None else wins & (src != out.gather(dim, full))
        own = _along(torch.arange(length, device=src.device), src, dim).masked_fill(~wins, length)
        places = own.new_full(result.shape, length).scatter_reduce(dim, full, own, "amin")
    result = result if out is None else out.copy_(result)
    return result if places is None else (result, places)


def _segment_coo(
    kind: str, src: Tensor, index: Tensor, out: Tensor | None, size: int | None
) -> Any:
    return _scatter(kind, src, index, index.dim() - 1, out, size)


def _owners_in_every_row(bounds: Tensor, length: int) -> Tensor:
    """Positions outside the bounds get the segment after the last."""
    places = torch.arange(length, device=bounds.device).expand(*bounds.shape[:-1], length)
    ids = torch.searchsorted(bounds, places, right=True) - 1
    return ids.masked_fill(ids < 0, bounds.size(-1) - 1)


def _segment_csr(kind: str, src: Tensor, bounds: Tensor, out: Tensor | None) -> Any:
    dim, count = bounds.dim() - 1, bounds.size(-1) - 1
    results = _scatter(kind, src, _owners_in_every_row(bounds, src.size(dim)), dim, None, count + 1)
    result, *places = (
        x.narrow(dim, 0, count) for x in (results if isinstance(results, tuple) else [results])
    )
    result = result if out is None else out.copy_(result)
    return (result, *places) if places else result


@substitutes("torch_scatter::gather_coo")
def _gather_coo(src: Tensor, index: Tensor, out: Tensor | None) -> Tensor:
    dim, shape = index.dim() - 1, list(src.shape)
    shape[dim] = index.size(-1)
    rows = src.gather(dim, _along(index, src.new_empty(shape), dim))
    return rows if out is None else out.copy_(rows)


@substitutes("torch_scatter::gather_csr")
def _gather_csr(src: Tensor, bounds: Tensor, out: Tensor | None) -> Tensor:
    length = cast(int, bounds.max().item())
    ids = _owners_in_every_row(bounds, length).clamp(max=bounds.size(-1) - 2)
    return _gather_coo(src, ids, out)


for _kind in _REDUCTIONS:
    substitutes(f"torch_scatter::scatter_{_kind}")(functools.partial(_scatter, _kind))
    substitutes(f"torch_scatter::segment_{_kind}_coo")(functools.partial(_segment_coo, _kind))
    substitutes(f"torch_scatter::segment_{_kind}_csr")(functools.partial(_segment_csr, _kind))
