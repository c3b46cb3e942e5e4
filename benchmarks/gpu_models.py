"""Times whole models on the CUDA provider, beside the stock runtime and eager PyTorch.

Needs onnxruntime-gpu, PyG and a CUDA build of torch. Inputs and outputs stay on the device, and
every contestant multiplies matrices in TF32, as the runtime does by default.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import onnx
import onnxruntime
import torch

import ort_ext
from benchmarks import networks
from benchmarks.harness import Run, _sample, disagreement, median_seconds
from benchmarks.models import BAGS, EDGES, NODES, graph_feeds
from benchmarks.runtime import Array
from ort_ext.providers import CUDA, cuda_status

DEVICE = "cuda"
SECONDS = 0.2
TOLERANCE = 2e-2


def _models() -> Iterator[tuple[str, Any, onnx.ModelProto, Mapping[str, Array]]]:
    graphs = [graph_feeds(NODES * scale, EDGES * scale) for scale in (1, 25)]
    for layer in ("GCN", "GraphSAGE", "GIN", "GAT"):
        network = networks.GraphNetwork(layer, depth=2)
        model = networks.export_graph_network(network, graph_feeds(50, 130))
        for feeds in graphs:
            yield f"{layer}, {feeds['edge_index'].shape[1]:,} edges", network, model, feeds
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


def _eager(module: Any, feeds: Mapping[str, Array]) -> Run:
    forward = torch.no_grad()(module.to(DEVICE))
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
    print(f"CUDA is {status}.\n{'':<28}{'ours, us':>10}{'eager, us':>12}{'stock, us':>12}")
    for name, module, model, feeds in _models():
        runs = [_on_device(ort_ext.create_session(model), feeds), _eager(module, feeds)]
        sample = _sample(runs[0]().copy_outputs_to_cpu())
        if problem := disagreement(sample, runs[1]().cpu(), TOLERANCE):
            raise SystemExit(f"{name}: PyTorch {problem}")
        if not isinstance(module, networks.Recommender):  # Its exported loops take many seconds.
            stock = onnxruntime.InferenceSession(model.SerializeToString(), providers=[CUDA])
            runs.append(_on_device(stock, feeds))
        times = (f"{median_seconds(run, SECONDS) * 1e6:>11.0f}" for run in runs)
        print(f"{name:<26}", *times, flush=True)


if __name__ == "__main__":
    main()
