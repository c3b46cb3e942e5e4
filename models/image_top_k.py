"""From the bytes of a PNG or JPEG file to top-k hits, in one session.

The classifier names an image's mean colour; put your own network in its place.

Needs: pip install 'ort-ext[extensions]'
Usage: python image_top_k.py IMAGE LABEL...
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.helper import make_graph, make_node, make_tensor_value_info

import ort_ext
from ort_ext import ops

COLOURS = {
    "red": (1, 0, 0),
    "green": (0, 1, 0),
    "blue": (0, 0, 1),
    "yellow": (1, 1, 0),
    "cyan": (0, 1, 1),
    "magenta": (1, 0, 1),
    "black": (0, 0, 0),
    "white": (1, 1, 1),
}
K, CONFIDENT = 2, 0.55


def build_model() -> onnx.ModelProto:
    """A label is a hit if it is among the K best, or if its score is at least CONFIDENT."""
    # DecodeImage gives [height, width, 3] bytes, in the order blue, green, red.
    directions = 2 * np.array(list(COLOURS.values()), np.float32)[:, ::-1] - 1
    constants = {
        "pixel_axes": np.array([0, 1]),
        "grey": np.array(127.5, np.float32),
        "directions": directions.T / np.float32(127.5),
        "confident": np.array(CONFIDENT, np.float32),
        "classes": np.array([len(COLOURS)]),
    }
    nodes = [
        make_node("DecodeImage", ["image"], ["bgr"], domain="com.microsoft.extensions"),
        make_node("Cast", ["bgr"], ["pixels"], to=TensorProto.FLOAT),
        make_node("Sub", ["pixels", "grey"], ["centred"]),
        make_node("ReduceMean", ["centred", "pixel_axes"], ["colour"], keepdims=0),
        make_node("MatMul", ["colour", "directions"], ["logits"]),
        ops.hard_sigmoid("logits", "scores", alpha=1 / 6),
        # InTopK takes one row of scores for each label.
        make_node("Shape", ["labels"], ["count"]),
        make_node("Concat", ["count", "classes"], ["shape"], axis=0),
        make_node("Expand", ["scores", "shape"], ["rows"]),
        ops.in_top_k("rows", "labels", "among_best", k=K),
        make_node("Gather", ["scores", "labels"], ["own_scores"]),
        make_node("LessOrEqual", ["confident", "own_scores"], ["is_confident"]),
        make_node("Or", ["among_best", "is_confident"], ["hits"]),
    ]
    inputs = [
        make_tensor_value_info("image", TensorProto.UINT8, ["bytes"]),
        make_tensor_value_info("labels", TensorProto.INT64, ["labels"]),
    ]
    outputs = [
        make_tensor_value_info("scores", TensorProto.FLOAT, [len(COLOURS)]),
        make_tensor_value_info("hits", TensorProto.BOOL, ["labels"]),
    ]
    initializers = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    return ort_ext.make_model(make_graph(nodes, "image_top_k", inputs, outputs, initializers))


def main() -> None:
    parser = argparse.ArgumentParser(description="Says whether each label suits the image.")
    parser.add_argument("image", type=Path)
    parser.add_argument("labels", nargs="+", choices=list(COLOURS))
    arguments = parser.parse_args()

    session = ort_ext.create_session(build_model())  # It registers onnxruntime-extensions too.
    labels = np.array([list(COLOURS).index(label) for label in arguments.labels])
    _, hits = session.run(None, {"image": np.fromfile(arguments.image, np.uint8), "labels": labels})
    for label, hit in zip(arguments.labels, hits, strict=True):
        print(f"{label}: {'hit' if hit else 'miss'}")


if __name__ == "__main__":
    main()
