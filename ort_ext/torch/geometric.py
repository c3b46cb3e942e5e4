"""Other forms of those parts of PyG that branch or loop on their data."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ort_ext.torch.counting import bounds_of


def _typed_linear(self: Any, x: Tensor, type_vec: Tensor) -> Any:
    """Each row is multiplied by every type's matrix, and keeps its own product."""
    types, _, width = self.weight.shape
    products = (x @ self.weight.permute(1, 0, 2).flatten(1)).view(-1, width)
    out = products[torch.arange(x.size(0), device=x.device) * types + type_vec]
    return out if self.bias is None else out + self.bias[type_vec]


def _keys_and_values(self: Any, keys: Any, values: Any, edges: Any) -> Any:
    """In HGT, all the nodes of one edge type share a matrix for each head."""
    heads, offsets, total = self.heads, {}, 0
    mixed: tuple[list[Tensor], list[Tensor]] = [], []
    for edge_type in edges:
        offsets[edge_type], total = total, total + keys[edge_type[0]].size(0)
        for rows, layer, results in zip(
            (keys, values), (self.k_rel, self.v_rel), mixed, strict=True
        ):
            own = layer.weight[self.edge_types_map[edge_type] :: len(self.edge_types)]
            matrix = torch.eye(heads, dtype=own.dtype)[:, None, :, None] * own[:, :, None, :]
            results.append(rows[edge_type[0]].flatten(1) @ matrix.reshape(self.out_channels, -1))
    return *(torch.unflatten(torch.cat(x), 1, (heads, -1)) for x in mixed), offsets


def _to_dense_batch(
    x: Tensor,
    batch: Any = None,
    fill_value: Any = 0.0,
    max_num_nodes: Any = None,
    batch_size: Any = None,
) -> tuple[Tensor, Tensor]:
    """A lookup. torch cannot trace PyG's slices by a product of sizes that come from the data."""
    rows = x.size(0)
    if batch is None:
        bounds = torch.arange(2, device=x.device) * rows
        max_num_nodes = rows if max_num_nodes is None else max_num_nodes
    else:
        bounds = bounds_of(batch, batch.max().item() + 1 if batch_size is None else batch_size)
    longest = (
        (bounds[1:] - bounds[:-1]).max().clamp(min=0).item()
        if max_num_nodes is None
        else max_num_nodes
    )
    places = bounds[:-1, None] + torch.arange(longest, device=x.device)
    mask = places < bounds[1:, None]
    padded = torch.cat([x, x.new_zeros((1, *x.shape[1:])) + fill_value]).to(x.dtype)
    return padded[torch.where(mask, places, rows)], mask


def _coalesce(
    edge_index: Any,
    edge_attr: Any = "???",
    num_nodes: Any = None,
    reduce: str = "sum",
    is_sorted: bool = False,
    sort_by_row: bool = True,
) -> Any:
    """PyG takes a short cut where no edge is repeated. Its mark for no attributes is a string."""
    scatter = sys.modules["torch_geometric.utils"].scatter
    major, minor = edge_index[1 - sort_by_row], edge_index[int(sort_by_row)]
    width = minor.max() + 1
    keys, places = torch.unique(major * width + minor, return_inverse=True)
    edges = torch.stack([keys // width, keys % width][:: 1 if sort_by_row else -1])
    merged = pytree.tree_map_only(
        Tensor, lambda x: scatter(x, places, 0, keys.size(0), reduce), edge_attr
    )
    return edges if isinstance(edge_attr, str) else (edges, merged)


_UTILITIES = {"coalesce": _coalesce, "to_dense_batch": _to_dense_batch}
_PATCHES: dict[str, Any] = {
    "backend.use_segment_matmul": False,
    "nn.aggr.Aggregation.assert_sorted_index": lambda *_: None,
    "nn.dense.HeteroLinear.forward": _typed_linear,
    "nn.conv.HGTConv._construct_src_node_feat": _keys_and_values,
}


@contextlib.contextmanager
def traceable_geometric() -> Iterator[None]:
    with contextlib.ExitStack() as patches:
        for name, form in _PATCHES.items() if "torch_geometric" in sys.modules else ():
            patches.enter_context(mock.patch(f"torch_geometric.{name}", form))
        # Each module that imported a function has a name of its own for it.
        utilities = sys.modules.get("torch_geometric.utils")
        for name, form in _UTILITIES.items() if utilities else ():
            original = getattr(utilities, name)
            for module in list(sys.modules.values()):
                if getattr(module, "__dict__", {}).get(name) is original:
                    patches.enter_context(mock.patch.object(module, name, form))
        yield
