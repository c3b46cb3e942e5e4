"""torch's quantized embeddings as QuantizedBag, which reads their rows as torch stores them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.ao.nn import quantized

from ort_ext.torch.nodes import ours, translates
from ort_ext.torch.substitutes import substitutes

_SUMS = {
    8: torch.ops.quantized.embedding_bag_byte_rowwise_offsets,
    4: torch.ops.quantized.embedding_bag_4bit_rowwise_offsets,
}


@torch.library.custom_op("ort_ext::quantized_bag", mutates_args=())
def _quantized_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    bits: int,
    last: bool,
) -> Tensor:
    """torch's own operators cannot be traced."""
    sums: Tensor = _SUMS[bits](
        table, indices, offsets, per_sample_weights=weights, include_last_offset=last
    )
    return sums


@_quantized_bag.register_fake
def _(
    table: Tensor, indices: Tensor, offsets: Tensor | None, _: Any, bits: int, last: bool
) -> Tensor:
    bags = indices.size(0) if offsets is None else offsets.size(0) - int(last)
    return torch.empty(bags, (table.size(1) - bits) * 8 // bits, device=table.device)


@translates(torch.ops.ort_ext.quantized_bag.default)
def _(table: ir.Value, indices: ir.Value, offsets: Any, weights: Any, bits: int, last: bool) -> Any:
    return ours.QuantizedBag(
        table, indices, offsets, weights, format=f"fused{bits}", include_last_offset=int(last)
    )


def _bag(
    bits: int,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor | None = None,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    pruned_weights: bool = False,
    per_sample_weights: Tensor | None = None,
    compressed_indices_mapping: Tensor | None = None,
    include_last_offset: bool = False,
) -> Any:
    """torch's kernels sum, whatever the mode."""
    mapping, weights = compressed_indices_mapping, per_sample_weights
    if pruned_weights and mapping is not None and mapping.numel() != 1:
        kept = (mapping[indices] >= 0).float()
        indices, weights = (
            mapping[indices].clamp(min=0),
            kept if weights is None else weights * kept,
        )
    return _quantized_bag(
        weight, indices, offsets, weights, bits, include_last_offset and offsets is not None
    )


for _bits, _operator in _SUMS.items():
    substitutes(_operator, _operator.default)(functools.partial(_bag, _bits))


class _Unpacked(nn.Module):
    """Stands in for a module whose table is an opaque object, which cannot be traced."""

    weight: Tensor

    def __init__(self, layer: quantized.Embedding) -> None:
        super().__init__()
        table = layer.weight()  # type: ignore[no-untyped-call]
        is_wide = table.dtype == torch.quint8
        factors = table.q_per_channel_scales().float()
        ending = torch.stack([factors, -factors * table.q_per_channel_zero_points().float()], 1)
        ending = ending if is_wide else ending.half()
        codes = table.int_repr().reshape(len(factors), -1)
        self.register_buffer("weight", torch.cat([codes, ending.view(torch.uint8)], 1))
        self.bag: Callable[..., Any] = functools.partial(_bag, 8 if is_wide else 4)
        self.is_bag = isinstance(layer, quantized.EmbeddingBag)
        self.options = {
            x: getattr(layer, x, False) for x in ("pruned_weights", "include_last_offset")
        }

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        compressed_indices_mapping: Tensor | None = None,
    ) -> Any:
        if not self.is_bag:
            rows = self.bag(self.weight, indices.reshape(-1, 1))
            return rows.view(*indices.shape, rows.size(1))
        given = {
            "per_sample_weights": per_sample_weights,
            "compressed_indices_mapping": compressed_indices_mapping,
        }
        return self.bag(self.weight, indices, offsets, **given, **self.options)


@contextlib.contextmanager
def traceable_tables(model: Any) -> Iterator[Any]:
    """Gives `model`, or its stand-in, with no quantized module inside for the time being."""
    with contextlib.ExitStack() as patches:
        for parent in list(model.modules()) if isinstance(model, nn.Module) else ():
            children = parent._modules
            own = {
                k: _Unpacked(x) for k, x in children.items() if isinstance(x, quantized.Embedding)
            }
            if own:
                patches.enter_context(mock.patch.dict(children, own))
        yield _Unpacked(model) if isinstance(model, quantized.Embedding) else model
