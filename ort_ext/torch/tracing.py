"""Calls torch's exporter on a model whose untraceable parts have been stood in for."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.backends import opt_einsum

from ort_ext.torch import forms, packages, recurrent  # noqa: F401  (they register substitutes)
from ort_ext.torch.constants import exact_constants
from ort_ext.torch.failures import UnsupportedError, reported_briefly
from ort_ext.torch.geometric import traceable_geometric
from ort_ext.torch.gradients import with_gradients
from ort_ext.torch.guards import assuming_general_sizes
from ort_ext.torch.inputs import FlatInputs, needs_flattening
from ort_ext.torch.integers import with_symbolic_integers
from ort_ext.torch.quantized import traceable_tables
from ort_ext.torch.sparse import SparseAsDense
from ort_ext.torch.substitutes import substituting


def export_with_torch(model: Any, args: Any, **options: Any) -> torch.onnx.ONNXProgram | None:
    args = args if isinstance(args, tuple) else (args,)
    with contextlib.ExitStack() as changes:
        model = changes.enter_context(traceable_tables(model))
        if isinstance(model, torch.nn.Module):
            flat = None
            if needs_flattening((args, options.get("kwargs"))):
                flat = FlatInputs(
                    model.forward, args, options.pop("kwargs", None), options.get("dynamic_shapes")
                )
                args = tuple(leaf.tensor for leaf in flat.leaves)
                options["dynamic_shapes"] = (tuple(leaf.axes for leaf in flat.leaves),)
                options["input_names"] = options.get("input_names") or [x.name for x in flat.leaves]
            changes.enter_context(_sparse_weights_hidden(model))
            changes.enter_context(
                mock.patch.object(model, "forward", _traceable(model.forward, flat))
            )
        # In ordering an einsum's products, torch would fix every size at the example's.
        changes.enter_context(opt_einsum.flags(enabled=False))
        for change in (
            traceable_geometric,
            assuming_general_sizes,
            exact_constants,
            reported_briefly,
        ):
            changes.enter_context(change())
        export = functools.partial(torch.onnx.export, model, args, **options)
        return with_symbolic_integers(lambda: with_gradients(model, export))


def _traceable(forward: Any, flat: FlatInputs | None) -> Any:
    def call(*arguments: Any, **keywords: Any) -> Any:
        sparse = SparseAsDense()
        if flat is not None:
            arguments, keywords = flat.arguments(arguments, sparse.stand_in)
        with substituting(), sparse:
            results = forward(*arguments, **keywords)
        if any(map(sparse.is_sparse, torch.utils._pytree.tree_leaves(results))):
            raise UnsupportedError("an output is sparse; return its indices and its values")
        return results

    def call_flat(*tensors: torch.Tensor) -> Any:
        return call(*tensors)

    return functools.wraps(forward)(call) if flat is None else call_flat


@contextlib.contextmanager
def _sparse_weights_hidden(model: torch.nn.Module) -> Iterator[None]:
    """Makes plain attributes of sparse buffers and parameters, which torch then leaves alone."""
    with contextlib.ExitStack() as patches:
        for module in model.modules():
            for own in (module._buffers, module._parameters):
                if sparse := {
                    k: x for k, x in own.items() if x is not None and x.layout != torch.strided
                }:
                    dense = {key: x for key, x in own.items() if key not in sparse}
                    patches.enter_context(mock.patch.dict(own, dense, clear=True))
                    module.__dict__.update({key: x.detach() for key, x in sparse.items()})
                    for key in sparse:
                        patches.callback(module.__dict__.pop, key, None)
        yield
