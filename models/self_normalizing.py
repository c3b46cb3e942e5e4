"""Trains a SELU network inside an inference session, built with the onnx builders alone."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.helper import make_graph, make_node, make_tensor_value_info
from onnxruntime import OrtValue

import ort_ext
from ort_ext import ops

Array = NDArray[np.float32]

WIDTHS = [8, 32, 32, 32, 1]
BATCH, LEARNING_RATE = 64, 0.02


def build_step() -> onnx.ModelProto:
    """A step of gradient descent on half the mean squared error, from each w to its new_w."""
    last = len(WIDTHS) - 2
    nodes = []
    for i in range(last):
        nodes += [
            make_node("MatMul", [f"h{i}", f"w{i}"], [f"z{i}"]),
            ops.selu(f"z{i}", f"h{i + 1}"),
        ]
    nodes += [
        make_node("MatMul", [f"h{last}", f"w{last}"], ["prediction"]),
        make_node("Sub", ["prediction", "target"], [f"dz{last}"]),
        make_node("Mul", [f"dz{last}", f"dz{last}"], ["squares"]),
        make_node("ReduceMean", ["squares"], ["loss"], keepdims=0),
    ]
    for i in range(last, -1, -1):
        nodes += [
            make_node(
                "Gemm", [f"h{i}", f"dz{i}"], [f"step{i}"], transA=1, alpha=LEARNING_RATE / BATCH
            ),
            ops.dense_update(f"w{i}", f"step{i}", f"new_w{i}", mode="sub"),
        ]
        if i > 0:
            nodes += [
                make_node("Gemm", [f"dz{i}", f"w{i}"], [f"dh{i}"], transB=1),
                ops.selu_grad(f"dh{i}", f"h{i}", f"dz{i - 1}"),
            ]

    def tensor(name: str, *shape: int) -> onnx.ValueInfoProto:
        return make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

    inputs = [tensor("h0", BATCH, WIDTHS[0]), tensor("target", BATCH, WIDTHS[-1])]
    outputs = [tensor("loss")]
    for i, shape in enumerate(itertools.pairwise(WIDTHS)):
        inputs.append(tensor(f"w{i}", *shape))
        outputs.append(tensor(f"new_w{i}", *shape))
    return ort_ext.make_model(make_graph(nodes, "training_step", inputs, outputs))


def train(
    weights: list[Array], batches: Iterable[tuple[Array, Array]]
) -> Iterator[tuple[float, list[Array]]]:
    """Yields each step's loss and new weights, which stay valid until the next step."""
    session = ort_ext.create_session(build_step())
    binding = session.io_binding()
    # The backward pass reads the weights too, so they cannot be updated in place.
    current = [OrtValue.ortvalue_from_numpy(w.copy()) for w in weights]
    spare = [OrtValue.ortvalue_from_numpy(np.empty_like(w)) for w in weights]
    for x, target in batches:
        binding.bind_cpu_input("h0", x)
        binding.bind_cpu_input("target", target)
        binding.bind_output("loss")
        for i, (old, new) in enumerate(zip(current, spare, strict=True)):
            binding.bind_ortvalue_input(f"w{i}", old)
            binding.bind_ortvalue_output(f"new_w{i}", new)
        session.run_with_iobinding(binding)
        current, spare = spare, current
        yield float(binding.get_outputs()[0].numpy()), [w.numpy() for w in current]


def make_weights(rng: np.random.Generator) -> list[Array]:
    """With variance 1 / inputs, SELU keeps every layer near mean 0 and variance 1."""
    shapes = itertools.pairwise(WIDTHS)
    return [rng.normal(0, shape[0] ** -0.5, shape).astype(np.float32) for shape in shapes]


def make_batches(rng: np.random.Generator, steps: int) -> Iterator[tuple[Array, Array]]:
    for _ in range(steps):
        x = rng.standard_normal((BATCH, WIDTHS[0]), np.float32)
        yield x, np.sin(x[:, :1]) + np.abs(x[:, 1:2]) - 1


def main() -> None:
    rng = np.random.default_rng(0)
    for step, (loss, _) in enumerate(train(make_weights(rng), make_batches(rng, 1001))):
        if step % 200 == 0:
            print(f"step {step:4}: loss {loss:.3f}")


if __name__ == "__main__":
    main()
