"""Recommenders from the stock exporter's file, and quantized bags from our own export."""

import functools
from collections.abc import Iterator

from benchmarks import models, zoo
from benchmarks.harness import Case, Contest, Settings
from benchmarks.peers import installed

GOALS = {
    "dlrm_onehot": 2,
    "dlrm_multihot": 2,
    "dlrm_fixedhot": 3,
    "dcn_v2": 1,
    "deepfm": 1.5,
    "two_tower": 4,
    "model2vec": 1,
    "din": 2,
}
BATCH = 2048


def _recommender(settings: Settings, name: str) -> Contest:
    import torch

    from benchmarks.recommender_models import MODELS
    from benchmarks.workloads import Workload

    torch.manual_seed(0)
    module = MODELS[name]()
    workload = Workload(module, module.sample(3), module.sample(BATCH))
    return zoo.workload_contest(settings, workload, GOALS[name])


def _quantized_bag(settings: Settings, bits: int, rows: int, width: int) -> Contest:
    import torch
    from torch.ao import quantization

    import ort_ext.torch
    from benchmarks import networks
    from benchmarks.recommender_models import jagged
    from benchmarks.workloads import Workload

    torch.manual_seed(0)
    bag = torch.nn.EmbeddingBag(rows, width, mode="sum")
    schemes = {
        8: quantization.float_qparams_weight_only_qconfig,
        4: quantization.float_qparams_weight_only_qconfig_4bit,
    }
    bag.qconfig = schemes[bits]  # type: ignore[assignment]
    module = torch.ao.nn.quantized.EmbeddingBag.from_float(bag)  # type: ignore[no-untyped-call]
    timed = jagged(BATCH, 32, rows)
    model = networks.export_workload(
        Workload(module, jagged(3, 4, rows), timed), ort_ext.torch.export
    )
    feeds = {value.name: x.numpy() for value, x in zip(model.graph.input, timed, strict=True)}
    peers = {"torch (FBGEMM)": lambda: models.eager(module, *timed)}
    return Contest(models.optimized(model, feeds, settings), peers, goal=1, budget=0.1)


def cases(settings: Settings) -> Iterator[Case]:
    if "PyG" not in installed():
        return
    for name in GOALS:
        yield Case("Recommenders", name, functools.partial(_recommender, settings, name))
    for bits in (8, 4):
        for rows, width in [(20_000, 32), (1_000_000, 64), (100_000, 256)]:
            contest = functools.partial(_quantized_bag, settings, bits, rows, width)
            yield Case("Quantized bags", f"{bits} bits, {rows:,} x {width}", contest)
