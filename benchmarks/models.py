"""Whole models from the default PyTorch exporter, run through `create_session`.

With ORT_EXT_BENCH_PRETRAINED=1 it also downloads Kokoro (330 MB) and MiniLM (90 MB).
"""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
import onnxruntime

import ort_ext
from benchmarks.harness import Case, Contest, Run, Settings
from benchmarks.peers import installed
from benchmarks.runtime import Array, make_array, session_call
from ort_ext.commands import demo

NODES, EDGES, BAGS, SAMPLES = 20_000, 200_000, 20_000, 2048
SECONDS = 0.5  # A run takes milliseconds, and the threads take a while to settle after an export.
Feeds = Mapping[str, Array]


def optimized(model: onnx.ModelProto, feeds: Feeds, settings: Settings) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = settings.threads
    session = ort_ext.create_session(model, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, feeds)


def _openvino(model: onnx.ModelProto, feeds: Feeds, settings: Settings) -> Run:
    import openvino

    core = openvino.Core()
    # Left alone, it computes in bfloat16 where the CPU has that.
    config = {"INFERENCE_NUM_THREADS": settings.threads, "INFERENCE_PRECISION_HINT": "f32"}
    compiled = core.compile_model(core.read_model(model.SerializeToString()), "CPU", config)
    request = compiled.create_infer_request()
    return lambda: request.infer(feeds, share_inputs=True, share_outputs=True)[0]


def contest(
    model: onnx.ModelProto,
    feeds: Feeds,
    settings: Settings,
    peers: Mapping[str, Callable[[], Run]],
    goal: float = 2,
) -> Contest:
    runtimes = {
        "stock": lambda: session_call(model, feeds, settings.threads, register=False),
        "OpenVINO": lambda: _openvino(model, feeds, settings),
    }
    return Contest(
        optimized(model, feeds, settings), {**runtimes, **peers}, goal=goal, budget=SECONDS
    )


def eager(module: Callable[..., Any], *tensors: Any) -> Run:
    import torch

    return functools.partial(torch.no_grad()(module), *tensors)


def _compiled(module: Any, *tensors: Any) -> Run:
    import torch

    torch.compiler.reset()
    return eager(torch.compile(module), *tensors)


def graph_feeds(nodes: int, edges: int, pooled: bool = False) -> dict[str, Array]:
    """A random graph. No edge repeats, since a CSR matrix would merge the repeats."""
    pairs = np.random.default_rng(0).choice(nodes * nodes, edges, replace=False)
    feeds = {"x": make_array((nodes, 64)), "edge_index": np.stack(np.divmod(pairs, nodes))}
    return feeds | ({"batch": np.arange(nodes) * 32 // nodes} if pooled else {})


def _graph_network(settings: Settings, layer: str, depth: int, pooled: bool = False) -> Contest:
    import torch

    from benchmarks import networks

    module = networks.GraphNetwork(layer, depth)
    model = networks.export_graph_network(module, graph_feeds(50, 130, pooled))
    feeds = graph_feeds(NODES, EDGES, pooled)
    x, edges, *batch = map(torch.from_numpy, feeds.values())
    peers = {"PyG (eager)": lambda: eager(module, x, edges, *batch)}
    if depth > 1:
        peers["PyG (CSR)"] = lambda: eager(module, x, networks.to_csr(layer, edges, NODES))
        peers["torch.compile"] = lambda: _compiled(module, x, edges)
    return contest(model, feeds, settings, peers)


def _recommender(settings: Settings) -> Contest:
    import torch

    from benchmarks import networks

    module = networks.Recommender()
    model = networks.export_recommender(module)
    feeds = module.make_feeds(BAGS)
    tensors = list(map(torch.from_numpy, feeds.values()))
    peers = {
        "torch": lambda: eager(module, *tensors),
        "torch.compile": lambda: _compiled(module, *tensors),
    }
    # The stock runtime takes seconds for each of the exported loops, and OpenVINO cannot run them.
    if not settings.quick:
        peers["stock"] = lambda: session_call(model, feeds, settings.threads, register=False)
    return Contest(optimized(model, feeds, settings), peers, goal=1, budget=SECONDS)


def _interaction(settings: Settings, width: int) -> Contest:
    import torch

    from benchmarks import networks

    module = networks.Interaction()
    feeds = {f"x{i}": make_array((SAMPLES, width), seed=i) for i in range(module.FEATURES)}
    peers = {"torch": lambda: eager(module, *map(torch.from_numpy, feeds.values()))}
    return contest(networks.export_interaction(module, feeds), feeds, settings, peers)


def _demo(settings: Settings) -> Contest:
    return contest(demo.build_model(), demo.build_inputs(NODES, EDGES), settings, {})


def _pretrained(settings: Settings, repository: str, feeds: Feeds, goal: float) -> Contest:
    from huggingface_hub import hf_hub_download

    model = onnx.load(hf_hub_download(repository, "onnx/model.onnx"))
    ours = optimized(model, feeds, settings)
    stock = session_call(model, feeds, settings.threads, register=False)
    expected = stock()[0]
    error = np.linalg.norm(ours()[0] - expected) / np.linalg.norm(expected)
    print(f"{repository}: relative L2 distance from stock {error:.1e}")
    if not error <= 1e-4:
        raise AssertionError(f"{repository} is changed by optimizing")
    return Contest(ours, {"stock": lambda: stock}, goal=goal, tolerance=1e-3, budget=SECONDS)


def _pretrained_cases(settings: Settings) -> Iterator[Case]:
    random = np.random.default_rng(0)
    speech = {
        "input_ids": random.integers(1, 150, (1, 24)),
        "style": make_array((1, 256), scale=0.1),
        "speed": np.ones(1, np.float32),
    }
    tokens = random.integers(1000, 20_000, (8, 128))
    text = {"input_ids": tokens, "attention_mask": tokens * 0 + 1, "token_type_ids": tokens * 0}
    # MiniLM has nothing to replace, so its goal is to be level, within the timer's noise.
    for name, repository, feeds, goal in [
        ("Kokoro-82M", "onnx-community/Kokoro-82M-v1.0-ONNX", speech, 1),
        ("all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2", text, 0.97),
    ]:
        set_up = functools.partial(_pretrained, settings, repository, feeds, goal)
        yield Case("Pretrained models", name, set_up)


def cases(settings: Settings) -> Iterator[Case]:
    yield Case("Graph networks", "demo GraphSAGE", functools.partial(_demo, settings))
    if "PyG" in installed():
        network = functools.partial(functools.partial, _graph_network, settings)
        for layer in ("GCN", "GraphSAGE", "GIN", "GAT"):
            yield Case("Graph networks", f"two-layer {layer}", network(layer, 2))
        if not settings.quick:
            yield Case("One graph layer", "one-layer GCN", network("GCN", 1))
            yield Case("One graph layer", "one-layer GraphSAGE", network("GraphSAGE", 1))
            yield Case("One graph layer", "one-layer GIN with pooling", network("GIN", 1, True))
        name = f"DLRM-like, {BAGS} bags a table"
        yield Case("Recommender", name, functools.partial(_recommender, settings))
        for width in () if settings.quick else (16, 128):
            name = f"products of 27 features, {SAMPLES} x {width}"
            yield Case("Feature products", name, functools.partial(_interaction, settings, width))
    if os.environ.get("ORT_EXT_BENCH_PRETRAINED") == "1":
        yield from _pretrained_cases(settings)
