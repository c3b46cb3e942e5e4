"""Every activation and gradient, in every float type, from 1k to 16M elements."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper

import ort_ext
from benchmarks import peers
from benchmarks.activation_peers import BACKWARD, FORWARD, IN_TORCH
from benchmarks.harness import Case, Contest, Run, Settings
from benchmarks.runtime import Array, make_array, negation, nodes_call, session_call
from ort_ext.schema import SCHEMAS

# torch.compile decides from the first size that it sees whether to use threads.
SIZES = (1 << 20, 16 << 20, 100_096, 1_024)
TYPES = ("float32", "float16", "bfloat16", "float64")
CHANNELS = 64


def _stock(node: onnx.NodeProto, feeds: dict[str, Array], settings: Settings) -> Run:
    """The standard operator of that name, or else our own expansion in standard operators."""
    if onnx.defs.has(node.op_type):
        return nodes_call(
            [helper.make_node(node.op_type, node.input, node.output)], feeds, settings
        )
    if node.op_type == "Lisht":
        nodes = [
            helper.make_node("Tanh", ["x"], ["t"]),
            helper.make_node("Mul", ["x", "t"], ["out"]),
        ]
        return nodes_call(nodes, feeds, settings)
    code = helper.np_dtype_to_tensor_dtype(feeds[node.input[0]].dtype)
    inputs = [helper.make_tensor_value_info(n, code, array.shape) for n, array in feeds.items()]
    output = helper.make_tensor_value_info(node.output[0], code, feeds[node.input[0]].shape)
    model = ort_ext.make_model(helper.make_graph([node], "stock", inputs, [output]))
    return session_call(model, feeds, settings.threads, register=False)


def _contest(settings: Settings, op: str, size: int, dtype: str) -> Contest:
    activation = op.removesuffix("Grad")
    names = [parameter.name for parameter in SCHEMAS[op].inputs if not parameter.optional]
    shape = (1, CHANNELS, size // CHANNELS) if activation == "Snake" else (size,)
    feeds = {name: make_array(shape, dtype, seed, scale=2) for seed, name in enumerate(names)}
    if "alpha" in feeds:
        feeds["alpha"] = np.linspace(0.5, 2, CHANNELS).astype(dtype).reshape(1, CHANNELS, 1)
    if "y" in feeds:
        feeds["y"] = np.maximum(feeds["y"], -0.9).astype(dtype)
    arrays = list(feeds.values())
    node = helper.make_node(op, names, ["out"], domain=ort_ext.DOMAIN)

    formula = (FORWARD if op == activation else BACKWARD)[activation]
    contestants: dict[str, Callable[[], Run]] = {
        "stock": lambda: _stock(node, feeds, settings),
        "torch.compile": lambda: peers.compiled_call(formula, *arrays),
        "TensorFlow": lambda: peers.tensorflow_call(_on_tensorflow(formula), *arrays, traced=True),
        "JAX": lambda: peers.jax_call(lambda jax, *inputs: formula(jax.numpy, *inputs), *arrays),
        "torch": lambda: peers.torch_call(formula, *arrays),
    }
    if op in IN_TORCH:
        out = np.zeros_like(arrays[0])
        contestants["torch"] = lambda: peers.torch_call(
            lambda torch, *tensors: IN_TORCH[op](torch.ops.aten, *tensors), *arrays, out
        )
    moved = sum(array.nbytes for array in arrays) + arrays[0].nbytes
    return Contest(
        nodes_call([node], feeds, settings),
        contestants,
        [negation(moved, settings, like=arrays[0])],
        tolerance={"float16": 2e-2, "bfloat16": 0.2}.get(dtype, 1e-4),
    )


def _on_tensorflow(formula: Callable[..., Any]) -> Callable[..., Any]:
    return lambda tf, *inputs: formula(peers.tensorflow_as_numpy(tf), *inputs)


def cases(settings: Settings) -> Iterator[Case]:
    operators = [name + suffix for name in FORWARD for suffix in ("", "Grad")]
    grid = itertools.product(TYPES, operators, SIZES)
    if settings.quick:
        grid = itertools.product(["float32"], ["Lisht", "Selu", "Snake"], [1 << 20])
    for dtype, op, size in grid:
        set_up = functools.partial(_contest, settings, op, size, dtype)
        yield Case(f"Activations, {dtype}", f"{op} {size} {dtype}", set_up)
