"""Neighbour search and sampling. In eager mode too they run on our own kernels."""

import functools
from typing import Any

import onnx_ir as ir
import onnxruntime
import torch
from onnx import TensorProto, helper
from torch import Tensor

import ort_ext
from ort_ext.torch.nodes import dtype_of, ours, scalar, translates

ALL = 2**31 - 1


@functools.lru_cache(64)
def _session(op_type: str, types: tuple[int, ...], threads: int, **attributes: int) -> Any:
    inputs = [
        helper.make_tensor_value_info(f"in{at}", code, None)
        for at, code in enumerate(types)
        if code
    ]
    names = [f"in{at}" if code else "" for at, code in enumerate(types)]
    results = [output.name for output in ort_ext.schema.SCHEMAS[op_type].outputs]
    node = helper.make_node(op_type, names, results, domain=ort_ext.DOMAIN, **attributes)  # type: ignore[arg-type]
    outputs = [helper.make_tensor_value_info(name, TensorProto.INT64, None) for name in results]
    imports = [helper.make_opsetid("", 18), helper.make_opsetid(ort_ext.DOMAIN, ort_ext.OPSET)]
    model = helper.make_model(
        helper.make_graph([node], op_type, inputs, outputs), opset_imports=imports, ir_version=10
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    # Idle threads would otherwise compete with torch's.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(
        model.SerializeToString(), ort_ext.register(options), ["CPUExecutionProvider"]
    )


def _run(
    op_type: str, points: Tensor, *others: Tensor | float | None, **attributes: int
) -> list[Tensor]:
    given = (points.new_tensor(x) if isinstance(x, float | int) else x for x in (points, *others))
    arrays = [None if x is None else x.numpy(force=True) for x in given]
    types = tuple(0 if x is None else helper.np_dtype_to_tensor_dtype(x.dtype) for x in arrays)
    session = _session(op_type, types, torch.get_num_threads(), **attributes)
    try:
        results = session.run(None, {f"in{at}": x for at, x in enumerate(arrays) if x is not None})
    except Exception as error:  # The runtime's exceptions share no narrower base.
        raise ValueError(str(error).rpartition(f"{op_type}: ")[2]) from None
    return [torch.from_numpy(x).to(points.device) for x in results]


def _find_neighbours(
    points: Tensor,
    point_batch: Tensor | None,
    radius: float | None,
    queries: Tensor | None,
    query_batch: Tensor | None,
    k: int,
    exclude_self: bool,
) -> tuple[Tensor, Tensor]:
    given = points, point_batch, radius, queries, query_batch
    query_ids, point_ids = _run("Neighbours", *given, k=k, exclude_self=int(exclude_self))
    return query_ids, point_ids


def _sample(points: Tensor, batch: Tensor | None, ratio: float | None, count: int | None) -> Tensor:
    return _run(
        "FarthestPoints", points, batch, ratio, **{} if count is None else {"count": count}
    )[0]


# An eager call goes round these, since their dispatch takes longer than a small search.
_neighbours = torch.library.custom_op("ort_ext::neighbours", _find_neighbours, mutates_args=())
_farthest_points = torch.library.custom_op("ort_ext::farthest_points", _sample, mutates_args=())


def _is_eager(x: Tensor) -> bool:
    return (
        type(x) is Tensor
        and not torch.compiler.is_compiling()
        and not torch._C._are_functorch_transforms_active()
    )


@_neighbours.register_fake
def _(points: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    pairs = torch.library.get_ctx().new_dynamic_size()
    return points.new_empty(pairs, dtype=torch.int64), points.new_empty(pairs, dtype=torch.int64)


@_farthest_points.register_fake
def _(points: Tensor, *_: Any) -> Tensor:
    return points.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _number(value: float | None, like: ir.Value) -> ir.Value | None:
    return None if value is None else scalar(value, dtype_of(like))


@translates(torch.ops.ort_ext.neighbours.default)
def _(
    points: ir.Value, batch: Any, radius: Any, queries: Any, own: Any, k: int, exclude_self: bool
) -> Any:
    return ours.Neighbours(
        points, batch, _number(radius, points), queries, own, k=k, exclude_self=int(exclude_self)
    )


@translates(torch.ops.ort_ext.farthest_points.default)
def _(points: ir.Value, batch: Any, ratio: Any, count: int | None) -> Any:
    return ours.FarthestPoints(points, batch, _number(ratio, points), count=count)


def _as_points(x: Tensor) -> Tensor:
    x = x.detach().unsqueeze(1) if x.dim() == 1 else x.detach()
    return x if x.dtype == torch.float64 else x.float()


def search(
    x: Tensor,
    y: Tensor | None,
    k: int | None,
    r: float | None,
    batch_x: Tensor | None,
    batch_y: Tensor | None,
    exclude_self: bool = False,
) -> tuple[Tensor, Tensor]:
    """Each pair's row of `y`, and its row of `x`. Without `y`, the points are their own queries."""
    if y is not None and (batch_x is None) != (batch_y is None):
        raise ValueError("give both batch_x and batch_y, or neither")
    x = _as_points(x)
    queries = None if y is None else _as_points(y).to(x.dtype)
    pairs: tuple[Tensor, Tensor] = (_find_neighbours if _is_eager(x) else _neighbours)(
        x, batch_x, r, queries, batch_y, ALL if k is None else k, exclude_self
    )
    return pairs


def knn(
    x: Tensor, y: Tensor, k: int, batch_x: Tensor | None = None, batch_y: Tensor | None = None
) -> Tensor:
    """The `k` nearest rows of `x` to each row of `y`, as columns [row of y, row of x]."""
    return torch.stack(search(x, y, k, None, batch_x, batch_y))


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int | None = 32,
) -> Tensor:
    """As `knn`, for the rows that are nearer than `r`. With None for a cap, it gives them all."""
    return torch.stack(search(x, y, max_num_neighbors, r, batch_x, batch_y))


def knn_graph(x: Tensor, k: int, batch: Tensor | None = None, loop: bool = False) -> Tensor:
    """An edge to each point from each of its `k` nearest, as columns [source, target]."""
    return torch.stack(search(x, None, k, None, batch, None, not loop)[::-1])


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int | None = 32,
) -> Tensor:
    """As `knn_graph`, for the points that are nearer than `r`."""
    return torch.stack(search(x, None, max_num_neighbors, r, batch, None, not loop)[::-1])


def fps(
    x: Tensor, batch: Tensor | None = None, ratio: float = 0.5, *, count: int | None = None
) -> Tensor:
    """The rows that farthest-point sampling takes: `count` of each cloud, or else `ratio` of it."""
    rows: Tensor = (_sample if _is_eager(x) else _farthest_points)(
        _as_points(x), batch, ratio if count is None else None, count
    )
    return rows
