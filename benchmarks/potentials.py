"""Interatomic potentials from our own export, with and without forces."""

import functools
import importlib.util
from collections.abc import Iterator
from typing import Any

from benchmarks import models
from benchmarks.harness import Case, Contest, Settings
from benchmarks.peers import installed
from benchmarks.runtime import session_call

# Names that end in _f include forces.
GOALS = {"schnet": 1.5, "schnet_f": 1.5, "painn": 2.5, "painn_f": 2, "mace": 2, "mace_f": 3}


def _traced(module: Any, example: Any) -> Any:
    """torch.compile and the stock exporter take a backward pass only as a trace."""
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    aten = torch.ops.aten
    backward = [aten.silu_backward, aten.slice_backward, aten.select_backward]
    forms = torch._decomp.get_decompositions(backward)
    traced = make_fx(module, forms, "symbolic", _allow_non_fake_inputs=True)(*example)
    traced.graph.eliminate_dead_code()
    traced.recompile()
    return traced.eval()


@functools.lru_cache(1)
def _exported(name: str) -> tuple[Any, Any]:
    import torch

    import ort_ext.torch
    from benchmarks import networks, potential_models

    torch.manual_seed(0)
    workload = getattr(potential_models, name)()
    workload.module.eval()
    return workload, networks.export_workload(workload, ort_ext.torch.export)


def _contest(settings: Settings, name: str, goal: float, atoms: int = 0) -> Contest:
    import torch

    from benchmarks import networks, potential_models

    workload, model = _exported(name)
    module, is_mace = workload.module, name.startswith("mace")
    tensors = potential_models.atoms(atoms, 15) if atoms else workload.timed
    feeds = {value.name: x.numpy() for value, x in zip(model.graph.input, tensors, strict=True)}
    # Dynamo cannot follow e3nn's own code, and a trace of it holds for one size only.
    example = tensors if is_mace else workload.example
    traced = functools.cache(lambda: _traced(module, example))

    def stock() -> Any:
        source = traced() if name.endswith("_f") else module
        exported = networks.export_workload(type(workload)(source, example, tensors))
        return session_call(exported, feeds, settings.threads, register=False)

    def compiled() -> Any:
        torch.compiler.reset()
        source = traced() if name.endswith("_f") or is_mace else module
        frozen = torch.compile(source, dynamic=not is_mace, options={"freezing": True})
        return models.eager(frozen, *tensors)

    peers = {
        "stock": stock,
        "torch": lambda: models.eager(module, *tensors),
        "torch.compile": compiled,
    }
    return Contest(
        models.optimized(model, feeds, settings), peers, goal=goal, budget=models.SECONDS
    )


def cases(settings: Settings) -> Iterator[Case]:
    contest = functools.partial(functools.partial, _contest, settings)
    has_mace = not settings.quick and importlib.util.find_spec("mace")
    for name, goal in GOALS.items() if "PyG" in installed() else ():
        if has_mace or not name.startswith("mace"):
            yield Case("Potentials", name, contest(name, goal))
            yield Case("Potentials, 20 atoms", f"{name}, 20 atoms", contest(name, 2, atoms=20))
