"""Times whole models on the CUDA provider, beside the stock runtime, PyTorch and torch.compile.

Needs onnxruntime-gpu, PyG and a CUDA build of torch. Inputs and outputs stay on the device, and
every contestant multiplies matrices in TF32, as the runtime does by default.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import onnx
import onnxruntime
import torch

import ort_ext
from benchmarks import networks, potential_models, zoo_models
from benchmarks.harness import Run, _sample, disagreement, median_seconds
from benchmarks.models import BAGS, EDGES, NODES, graph_feeds
from benchmarks.runtime import Array
from ort_ext.providers import CUDA, cuda_status

DEVICE = "cuda"
SECONDS = 0.2
TOLERANCE = 2e-2
GOAL = 2


def _models() -> Iterator[tuple[str, Any, onnx.ModelProto, Mapping[str, Array]]]:
    graphs = [graph_feeds(NODES * scale, EDGES * scale) for scale in (1, 25)]
    for layer in ("GCN", "GraphSAGE", "GIN", "GAT"):
        network = networks.GraphNetwork(layer, depth=2)
        model = networks.export_graph_network(network, graph_feeds(50, 130))
        for feeds in graphs:
            yield f"{layer}, {feeds['edge_index'].shape[1]:,} edges", network, model, feeds
    shipped = (
        zoo_models.gatv2,
        zoo_models.transformerconv,
        zoo_models.edgeconv,
        potential_models.painn,
    )
    for make in shipped:
        workload = make()
        workload.module.eval()
        model = networks.export_workload(workload)
        arrays = zip(model.graph.input, workload.timed, strict=True)
        yield make.__name__, workload.module, model, {value.name: x.numpy() for value, x in arrays}
    recommender = networks.Recommender()
    model = networks.export_recommender(recommender)
    yield "DLRM-like", recommender, model, recommender.make_feeds(BAGS)


def _on_device(session: onnxruntime.InferenceSession, feeds: Mapping[str, Array]) -> Run:
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_ortvalue_input(name, onnxruntime.OrtValue.ortvalue_from_numpy(array, DEVICE))
    binding.bind_output(session.get_outputs()[0].name, DEVICE)

    def run() -> Any:
        session.run_with_iobinding(binding)
        return binding

    return run


def _in_torch(module: Any, feeds: Mapping[str, Array], is_compiled: bool = False) -> Run:
    torch.compiler.reset()
    module = module.to(DEVICE)
    forward = torch.no_grad()(torch.compile(module) if is_compiled else module)
    tensors = [torch.from_numpy(array).to(DEVICE) for array in feeds.values()]

    def run() -> Any:
        output = forward(*tensors)
        torch.get_device_module(DEVICE).synchronize()
        return output

    return run


def main() -> None:
    if (status := cuda_status()).startswith("not"):
        raise SystemExit(f"CUDA is {status}")
    torch.backends.cuda.matmul.allow_tf32 = True
    titles = "ours, us", "eager, us", "compiled, us", "stock, us"
    print(f"CUDA is {status}.\n{'':<28}", *(f"{title:>12}" for title in titles), "  ratio")
    for name, module, model, feeds in _models():
        runs = [_on_device(ort_ext.create_session(model), feeds)]
        sample = _sample(runs[0]().copy_outputs_to_cpu())
        for is_compiled in (False, True):
            runs.append(_in_torch(module, feeds, is_compiled))
            if problem := disagreement(sample, runs[-1]().cpu(), TOLERANCE):
                raise SystemExit(f"{name}: PyTorch {problem}")
        if not isinstance(module, networks.Recommender):  # Its exported loops take many seconds.
            stock = onnxruntime.InferenceSession(model.SerializeToString(), providers=[CUDA])
            runs.append(_on_device(stock, feeds))
        ours, *peers = (median_seconds(run, SECONDS) * 1e6 for run in runs)
        ratio = min(peers) / ours
        times = "".join(f" {time:>12.0f}" for time in (ours, *peers))
        print(f"{name:<28}{times:<52} {ratio:>7.2f}{' MISSED' * (ratio < GOAL)}", flush=True)


if __name__ == "__main__":
    main()
