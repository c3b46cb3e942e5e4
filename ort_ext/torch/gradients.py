"""Exports a model that differentiates in its own `forward`, as a potential does for its forces.

torch.export records operators before autograd sees them, and so cannot follow a backward pass. Such
a `forward` is first traced below autograd, on the exporter's own tensors, and that trace is then
replayed for the exporter.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.fx.experimental import proxy_tensor
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils import _pytree as pytree

from ort_ext.torch.forms import FORMS
from ort_ext.torch.substitutes import Substituting, unrecorded

T = TypeVar("T")
aten = torch.ops.aten

_REPLAYED_AS = {
    torch.ops.ort_ext.einsum.default: aten.einsum.default,
    # The result of torch's own einsum has other strides, of which there may be no view.
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    # The exporter mistakes this one's three results for one.
    aten._linalg_det.default: lambda matrix: (torch.linalg.det(matrix), None, None),
}


class _Differentiates(BaseException):
    """Not an Exception, so that the exporter does not try again in other ways."""


def with_gradients(model: object, export: Callable[[], T]) -> T:
    """Calls `export`, and again with the backward pass traced if `model` turns out to run one."""
    if not isinstance(model, torch.nn.Module):
        return export()
    with contextlib.suppress(_Differentiates), _stopping_at_a_backward_pass():
        return export()
    with mock.patch.object(model, "forward", _replaying(model)):
        return export()


@contextlib.contextmanager
def _stopping_at_a_backward_pass() -> Iterator[None]:
    run, thread = torch.autograd._engine_run_backward, threading.get_ident()  # type: ignore[attr-defined]

    def stop(*arguments: Any, **keywords: Any) -> Any:
        if threading.get_ident() == thread:
            raise _Differentiates
        return run(*arguments, **keywords)

    with mock.patch("torch.autograd._engine_run_backward", stop):
        yield


def _replaying(model: torch.nn.Module) -> Callable[..., Any]:
    forward = model.forward

    @functools.wraps(forward)
    def replay(*arguments: Any, **keywords: Any) -> Any:
        state = dict(model.named_parameters()) | dict(model.named_buffers())
        leaves, layout = pytree.tree_flatten((state, arguments, keywords))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        layouts = []

        def flat(*given: Tensor) -> list[Any]:
            # Each is a new leaf, so that marking one for a gradient changes nothing outside.
            fresh = iter(given)
            own = [_leaf(next(fresh), x) if isinstance(x, Tensor) else x for x in leaves]
            own_state, own_arguments, own_keywords = pytree.tree_unflatten(own, layout)
            with (
                _reparametrize_module(model, own_state, tie_weights=True),
                torch.enable_grad(),
                Substituting(FORMS),
            ):
                results, shape = pytree.tree_flatten(forward(*own_arguments, **own_keywords))
            layouts.append(shape)
            return results

        with unrecorded():
            traced = proxy_tensor.make_fx(flat, _decompositions(), "symbolic", True)(*tensors)
        traced.graph.eliminate_dead_code()
        for node in traced.graph.nodes:
            node.target = _REPLAYED_AS.get(node.target, node.target)
        return pytree.tree_unflatten(torch.fx.Interpreter(traced).run(*tensors), layouts[0])

    return replay


def _leaf(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(like.requires_grad)


def _padded_slice(
    slope: Tensor, sizes: list[int], dim: int, start: int, end: int, step: int
) -> Any:
    """The optimizer joins such slices again, where a scatter into zeros would hide them."""
    dim %= len(sizes)
    if step != 1 or not all(isinstance(n, int) for n in (sizes[dim], start)):
        return decomposition_table[aten.slice_backward.default](slope, sizes, dim, start, end, step)
    before = range(sizes[dim])[start:].start
    after = sizes[dim] - before - slope.size(dim)
    return aten.constant_pad_nd(slope, [0, 0] * (len(sizes) - dim - 1) + [before, after])


def _padded_selection(slope: Tensor, sizes: list[int], dim: int, index: int) -> Any:
    index = index + sizes[dim] if index < 0 else index
    return _padded_slice(slope.unsqueeze(dim), sizes, dim, index, index + 1, 1)


def _layer_norm(x: Tensor, *arguments: Any) -> Any:
    """ONNX gives the mean and the deviation in float32, whatever the type of `x`."""
    if x.dtype != torch.float64:
        return NotImplemented
    return decomposition_table[aten.native_layer_norm.default](x, *arguments)


def _decompositions() -> dict[Any, Callable[..., Any]]:
    """ONNX has no operators for backward passes."""
    table = {key: form for key, form in decomposition_table.items() if "backward" in str(key)}
    return table | {
        aten.native_layer_norm.default: _layer_norm,
        aten.slice_backward.default: _padded_slice,
        aten.select_backward.default: _padded_selection,
    }
