"""LSTM and GRU over sizes that come from the data, for which torch cannot trace its own loop."""

from collections.abc import Sequence
from typing import Any

import torch
from onnxscript.function_libs.torch_lib.ops.core import aten_gru, aten_lstm
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from ort_ext.torch.nodes import translates
from ort_ext.torch.substitutes import substitutes


@torch.library.custom_op("ort_ext::recurrent", mutates_args=())
def _recurrent(
    x: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    both_ways: bool,
    batch_first: bool,
) -> list[Tensor]:
    options: Any = weights, has_biases, layers, 0.0, False, both_ways, batch_first
    return list(
        torch.lstm(x, list(states), *options)
        if len(states) == 2
        else torch.gru(x, states[0], *options)
    )


@_recurrent.register_fake
def _(x: Tensor, states: Sequence[Tensor], *options: Any) -> list[Tensor]:
    directions = 1 + options[3]
    return [
        x.new_empty(*x.shape[:2], directions * states[0].size(2)),
        *map(torch.empty_like, states),
    ]


@translates(torch.ops.ort_ext.recurrent.default)
def _(
    x: Any,
    states: Sequence[Any],
    weights: Sequence[Any],
    has_biases: bool,
    layers: int,
    both_ways: bool,
    batch_first: bool,
) -> Any:
    options = weights, has_biases, layers, 0.0, False, both_ways, batch_first
    return list(
        aten_lstm(x, states, *options) if len(states) == 2 else aten_gru(x, states[0], *options)
    )


@substitutes(torch.lstm, torch.gru)
def _layer(x: Tensor, state: Any, weights: Any, has_biases: Any, layers: Any, *options: Any) -> Any:
    states = [state] if isinstance(state, Tensor) else list(state)
    is_plain = x.dim() == 3 and len({own.size(-1) for own in states}) == 1
    if not is_plain or not has_free_unbacked_symbols(x):
        return None
    return tuple(_recurrent(x, states, weights, has_biases, layers, *options[2:]))
