"""Calls into ONNX Runtime, for our operators, the stock ones and the memory floor."""

from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
import onnx
import onnxruntime
from onnx import helper

import ort_ext
from benchmarks.harness import Run, Settings

Array = np.ndarray[Any, Any]


def make_array(
    shape: Sequence[int], dtype: str = "float32", seed: int = 1, scale: float = 1
) -> Array:
    """Normal values. They repeat with a long prime period, which is quicker to make."""
    pattern = (scale * np.random.default_rng(seed).standard_normal(100_003)).astype(dtype)
    return np.resize(pattern, shape).copy()


def aligned(array: Array) -> Array:
    """A copy that starts on a cache line, which NumPy's own arrays need not."""
    buffer = np.empty(array.nbytes + 64, np.uint8)
    copy = buffer[-buffer.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def session_call(
    model: onnx.ModelProto, feeds: Mapping[str, Array], threads: int, register: bool = True
) -> Run:
    options = ort_ext.register() if register else onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    names = [output.name for output in model.graph.output]
    if all(array.dtype.name != "bfloat16" for array in feeds.values()):
        return lambda: session.run(names, feeds)

    # bfloat16 does not pass through run(). Outputs are left to the runtime, as run() leaves them.
    binding = session.io_binding()
    for name, array in feeds.items():
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        binding.bind_input(name, "cpu", 0, code, array.shape, array.ctypes.data)
    for name in names:
        binding.bind_output(name)

    def run_bound(keep_alive: object = feeds) -> Any:
        session.run_with_iobinding(binding)
        return binding

    return run_bound


def nodes_call(
    nodes: Sequence[onnx.NodeProto],
    feeds: Mapping[str, Array],
    settings: Settings,
    constants: Mapping[str, Array] | None = None,
) -> Run:
    """Run the nodes as a model whose outputs are the last node's."""
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim
        )
        for name, array in feeds.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in nodes[-1].output]
    initializers = [onnx.numpy_helper.from_array(a, name) for name, a in (constants or {}).items()]
    graph = helper.make_graph(nodes, "benchmark", inputs, outputs, initializers)
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid(ort_ext.DOMAIN, ort_ext.OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return session_call(model, feeds, settings.threads)


def negation(total_bytes: int, settings: Settings, like: Array | None = None) -> Run:
    """The runtime's own Neg, reading and writing `total_bytes` in all."""
    x = np.ones(max(total_bytes // 8, 1), np.float32)
    feeds = {"x": x} if like is None or like.dtype.name != "bfloat16" else {"x": x, "_": like}
    return nodes_call([helper.make_node("Neg", ["x"], ["y"])], feeds, settings)


def read_and_write_floors(read: int, written: int, settings: Settings) -> list[Run]:
    """Reading is cheaper than writing, so for a reduction Neg alone would flatter us."""
    floors = [negation(read + written, settings)]
    if "torch" in settings.peers and read > 1 << 20:
        import torch

        source = torch.from_numpy(np.ones(read // 4, np.float32))
        target = torch.from_numpy(np.ones(written // 4, np.float32))
        floors.append(lambda: (source.sum(), target.zero_()))
    return floors
