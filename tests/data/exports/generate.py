"""Regenerates the files named pyg_*, bag_* and segment_*: `python generate.py`."""

import warnings
from pathlib import Path

import onnx
import onnx_ir as ir
import tensorflow as tf
import tf2onnx
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch_geometric import nn

WIDTH = 8


def linear(inputs=WIDTH, outputs=WIDTH):
    return torch.nn.Linear(inputs, outputs)


def pna():
    aggregators = ["mean", "min", "max", "std"]
    return nn.PNAConv(WIDTH, WIDTH, aggregators, ["identity"], torch.tensor([1, 4, 3, 2]))


LAYERS = {
    "agnn": lambda: nn.AGNNConv(add_self_loops=False),
    "appnp": lambda: nn.APPNP(K=2, alpha=0.1),
    "arma": lambda: nn.ARMAConv(WIDTH, WIDTH, num_stacks=2),
    "edge": lambda: nn.EdgeConv(linear(2 * WIDTH)),
    "film": lambda: nn.FiLMConv(WIDTH, WIDTH),
    "gatv2": lambda: nn.GATv2Conv(WIDTH, 4, heads=2, add_self_loops=False),
    "gen": lambda: nn.GENConv(WIDTH, WIDTH, norm=None),
    "graph": lambda: nn.GraphConv(WIDTH, WIDTH),
    "le": lambda: nn.LEConv(WIDTH, WIDTH),
    "pna": pna,
    "resgated": lambda: nn.ResGatedGraphConv(WIDTH, WIDTH),
    "tag": lambda: nn.TAGConv(WIDTH, WIDTH, K=2),
    "transformer": lambda: nn.TransformerConv(WIDTH, 4, heads=2),
}
BAGS = {
    "sum_last": {"mode": "sum", "include_last_offset": True},
    "mean_last": {"mode": "mean", "include_last_offset": True},
    "max_last": {"mode": "max", "include_last_offset": True},
    "max_last_padding": {"mode": "max", "include_last_offset": True, "padding_idx": 3},
    "sum_padding_weighted": {"mode": "sum", "padding_idx": 3},
}
SEGMENTS = {
    "mean": tf.math.segment_mean,
    "max": tf.math.segment_max,
    "unsorted_sum": lambda x, ids: tf.math.unsorted_segment_sum(x, ids, 2),
}
NOT_FOR_LEGACY = {"pyg_edge", "pyg_pna", "bag_max_last_padding", "bag_sum_padding_weighted"}


class Wrapper(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, a, b, c=None):
        return self.layer(a, b) if c is None else self.layer(a, b, c)


def strip(path):
    """The exporters record stack traces, which hold local paths."""
    onnx.save(ir.to_proto(ClearMetadataAndDocStringPass()(ir.load(path)).model), path)


def export(name, layer, example, axes):
    dims = {label: torch.export.Dim(label) for label in "NEB"}
    sizes = tuple({axis: dims[label] for axis, label in each.items()} for each in axes.values())
    exporters = {"dynamo": {"dynamic_shapes": sizes, "external_data": False, "verbose": False}}
    if name not in NOT_FOR_LEGACY:
        exporters["legacy"] = {"dynamo": False, "dynamic_axes": axes}
    for exporter, options in exporters.items():
        path = Path(__file__).with_name(f"{name}_{exporter}.onnx")
        torch.onnx.export(Wrapper(layer).eval(), example, path, input_names=list(axes), **options)
        strip(path)


def main():
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    for name, layer in LAYERS.items():
        example = (torch.randn(11, WIDTH), torch.randint(11, (2, 37)))
        export(f"pyg_{name}", layer(), example, {"x": {0: "N"}, "ei": {1: "E"}})
    for name, options in BAGS.items():
        example = (torch.randint(10, (9,)), torch.tensor([0, 2, 5, 9]))
        axes = {"ids": {0: "E"}, "off": {0: "B"}}
        if "weighted" in name:
            example, axes = (*example, torch.randn(9)), axes | {"w": {0: "E"}}
        export(f"bag_{name}", torch.nn.EmbeddingBag(10, 4, **options), example, axes)
    signature = [tf.TensorSpec([None, 3], name="x"), tf.TensorSpec([None], tf.int32, name="ids")]
    for name, function in SEGMENTS.items():
        path = Path(__file__).with_name(f"segment_{name}_tf.onnx")
        traced = tf.function(lambda x, ids, function=function: function(x, ids))
        tf2onnx.convert.from_function(traced, signature, opset=18, output_path=str(path))
        strip(path)


if __name__ == "__main__":
    main()
