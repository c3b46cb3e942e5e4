"""The headline: graph networks as people ship them, from the stock exporter's file."""

import functools
from collections.abc import Iterator
from typing import Any

from benchmarks import models
from benchmarks.harness import Case, Contest, Settings
from benchmarks.peers import installed

# The ratio to the fastest peer that each should reach. Dense layers keep some of them under 2.
GOALS = {
    "meshgraphnet": 1.3,
    "tracking": 2.5,
    "edgeconv": 3,
    "gatv2": 3,
    "transformerconv": 2.5,
    "pna": 4,
    "link_dot": 1.3,
    "hetero_sage": 1.5,
    "nnconv": 1,
    "gine": 1.15,
    "dmpnn": 1.3,
}
POINT_GOALS = {"dgcnn": 3, "pillars": 2, "pillar_canvas": 1}
# The stock exporter fails on these, so ours makes their file, and only torch is a peer.
OWN_EXPORT_GOALS = {"rgcn": 3, "hgt": 2, "gps": 1.3, "gcn_csr": 2, "gcn_coo": 2}
OTHER_FAMILIES = ("egnn", "cgcnn", "point_transformer")


def _contest(settings: Settings, name: str, goal: float, **size: int) -> Contest:
    import torch

    from benchmarks import point_models, zoo_models

    torch.manual_seed(0)
    workload = getattr(point_models if name in POINT_GOALS else zoo_models, name)(**size)
    return workload_contest(settings, workload, goal, name in OWN_EXPORT_GOALS)


def workload_contest(
    settings: Settings, workload: Any, goal: float, needs_our_export: bool = False
) -> Contest:
    import torch

    import ort_ext.torch
    from benchmarks import networks

    module, tensors = workload.module.eval(), workload.timed
    model = networks.export_workload(
        workload, ort_ext.torch.export if needs_our_export else torch.onnx.export
    )
    feeds = {value.name: x.numpy() for value, x in zip(model.graph.input, tensors, strict=True)}

    def compiled() -> Any:
        torch.compiler.reset()
        frozen = torch.compile(module, dynamic=True, options={"freezing": True})
        return models.eager(frozen, *tensors)

    peers = {"torch": lambda: models.eager(module, *tensors), "torch.compile": compiled}
    if needs_our_export:
        return Contest(
            models.optimized(model, feeds, settings), peers, goal=goal, budget=models.SECONDS
        )
    return models.contest(model, feeds, settings, peers, goal)


def cases(settings: Settings) -> Iterator[Case]:
    if "PyG" not in installed():
        return
    contest = functools.partial(functools.partial, _contest, settings)
    for name, goal in (GOALS | POINT_GOALS | OWN_EXPORT_GOALS).items():
        yield Case("Shipped graph networks", name, contest(name, goal))
    for name in () if settings.quick else OTHER_FAMILIES:
        yield Case("Other families", name, contest(name, 2))
    for name in () if settings.quick else ("gine", "dmpnn"):
        yield Case("One molecule", f"{name}, one molecule", contest(name, 2.5, count=1))
