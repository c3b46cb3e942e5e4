"""Neighbour search and sampling in three dimensions, beside SciPy's tree and torch_cluster."""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.harness import Case, Contest, Settings
from benchmarks.peers import installed

SIZES, NEIGHBOURS = (100, 1000, 10_000, 100_000, 1_000_000), 16
# Beyond this, torch_cluster's sampling takes minutes.
MOST_SAMPLED = 10_000


def _contest(settings: Settings, kind: str, count: int) -> Contest:
    import torch
    from scipy.spatial import cKDTree

    import ort_ext.torch

    x = torch.rand(count, 3, generator=torch.Generator().manual_seed(0))
    array, workers = x.numpy(), settings.threads
    reach = (NEIGHBOURS / count / (4 / 3 * np.pi)) ** (1 / 3)

    def size(run: Callable[[], Any]) -> Callable[[], Any]:
        """The peers list the same pairs in other orders, so only their number is compared."""
        return lambda: np.array([run()])

    def through(package: Any, **more: Any) -> Callable[[], Any]:
        return {
            "knn": size(lambda: package.knn(x, x, NEIGHBOURS, **more).size(1)),
            "radius": size(
                lambda: package.radius(x, x, reach, max_num_neighbors=128, **more).size(1)
            ),
            "fps": size(lambda: package.fps(x, ratio=0.25).size(0)),
        }[kind]

    trees = {
        "knn": lambda: cKDTree(array).query(array, NEIGHBOURS, workers=workers)[1].size,
        "radius": lambda: 2 * len(cKDTree(array).query_pairs(reach, output_type="ndarray")) + count,
    }
    peers = {"SciPy": lambda: size(trees[kind])} if kind in trees else {}
    peers["torch_cluster"] = lambda: through(
        importlib.import_module("torch_cluster"), num_workers=workers
    )
    return Contest(through(ort_ext.torch), peers)


def cases(settings: Settings) -> Iterator[Case]:
    for kind in ("knn", "radius", "fps") if "PyG" in installed() else ():
        for count in SIZES[2:3] if settings.quick else SIZES:
            if kind != "fps" or count <= MOST_SAMPLED:
                yield Case(
                    "Neighbour search",
                    f"{kind}, {count:,} points",
                    functools.partial(_contest, settings, kind, count),
                )
