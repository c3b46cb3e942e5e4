"""Sets up a function of arrays in each peer framework, which is imported only when used."""

import functools
import importlib.util
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from benchmarks.harness import Run
from benchmarks.runtime import Array

_MODULES = {
    "stock": "onnxruntime",
    "torch": "torch",
    "torch.compile": "torch",
    "TensorFlow": "tensorflow",
    "JAX": "jax",
    "OpenVINO": "openvino",
    "PyG": "torch_geometric",
    "SciPy": "scipy",
    "torch_cluster": "torch_cluster",
}


def installed() -> list[str]:
    return [name for name, module in _MODULES.items() if importlib.util.find_spec(module)]


def limit_threads(threads: int) -> None:
    """Call before any framework loads. JAX counts the cores that the process may use."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"):
        os.environ[variable] = str(threads)
    os.environ.update(TF_NUM_INTEROP_THREADS="1", TF_CPP_MIN_LOG_LEVEL="3", JAX_ENABLE_X64="1")


def to_torch(array: Array) -> Any:
    import torch

    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


def torch_call(function: Callable[..., Any], *arrays: Array) -> Run:
    """`function` takes the torch module, then the tensors."""
    import torch

    return functools.partial(function, torch, *map(to_torch, arrays))


def compiled_call(function: Callable[..., Any], *arrays: Array) -> Run:
    import torch

    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10_000
    return torch_call(torch.compile(function, dynamic=True, fullgraph=True), *arrays)


def tensorflow_call(function: Callable[..., Any], *arrays: Array, traced: bool = False) -> Run:
    """One op is fastest called eagerly; several are fastest `traced`."""
    import tensorflow as tf

    call = functools.partial(function, tf, *map(tf.constant, arrays))
    if not traced:
        return call
    tensors = call.args[1:]
    concrete = tf.function(functools.partial(function, tf), autograph=False)
    return functools.partial(concrete.get_concrete_function(*tensors), *tensors)


def jax_call(function: Callable[..., Any], *arrays: Array) -> Run:
    import jax

    jitted = jax.jit(functools.partial(function, jax))
    on_device = [jax.device_put(array) for array in arrays]
    return lambda: jitted(*on_device).block_until_ready()


def tensorflow_as_numpy(tf: Any) -> SimpleNamespace:
    """TensorFlow's functions under NumPy's names."""

    def where(condition: Any, yes: Any, no: Any) -> Any:
        return tf.where(condition, yes, tf.cast(no, yes.dtype))

    return SimpleNamespace(**vars(tf.math), where=where, clip=tf.clip_by_value)
