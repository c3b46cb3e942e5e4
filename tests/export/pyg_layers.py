"""Exports every layer of `torch_geometric.nn`, and compares it with eager torch on other graphs.

`python -m tests.export.pyg_layers` writes the outcome to docs/pyg-layers.md.
"""

import inspect
import multiprocessing
import sys
import warnings
from pathlib import Path

import torch
import torch_geometric
import torch_geometric.nn as pyg
from torch.nn import Linear
from torch.utils import _pytree as pytree

import ort_ext.torch
from tests.export.pyg_lib import stand_in_for_pyg_lib

WIDTH = 8
FAMILIES = {"conv": "Convolutions", "aggr": "Aggregations", "pool": "Pooling", "norm": "Norms"}
RELATIONS = [("a", "to", "b"), ("b", "to", "a"), ("a", "to", "a")]
BASES = {"MessagePassing", "Aggregation"}
# They do not run in eager torch either without these.
NEEDS = {
    **dict.fromkeys(["CuGraphSAGEConv", "CuGraphGATConv", "CuGraphRGCNConv"], "cuGraph"),
    **dict.fromkeys(["PANConv", "PANPooling"], "torch_sparse"),
    "FusedGATConv": "dgNN",
    "SplineConv": "the spline kernels of pyg-lib",
}
REASONS = {
    "ClusterPooling": "It finds its clusters with SciPy.",
    "EdgePooling": "It merges edges in a Python loop over their scores.",
    "LCMAggregation": "It loops over the levels of a tree whose depth follows the data.",
    "WLConv": "It hashes colours in a Python dictionary.",
}

SETTINGS = {
    **dict.fromkeys(
        ["in_channels", "out_channels", "channels", "hidden_channels", "edge_dim"], WIDTH
    ),
    **dict.fromkeys(["K", "k", "num_layers", "processing_steps", "heads", "groups"], 2),
    **dict.fromkeys(["num_relations", "num_types", "num_node_types", "num_edge_types", "dim"], 3),
    **dict.fromkeys(["kernel_size", "num_clusters", "patch_size", "space_dimensions"], 2),
    **dict.fromkeys(["propagate_dimensions", "edge_type_emb_dim", "edge_attr_emb_dim"], 4),
    **dict.fromkeys(["aggrs", "aggr", "aggregators"], ("mean", "max", "std")),
    **dict.fromkeys(["scaler", "scalers"], ("identity", "amplification")),
    "alpha": 0.1,
    "q": 0.3,
    "first_aggr": True,
    "max_num_elements": 40,
    "deg": torch.tensor([1, 4, 3]),
    "metadata": (["a", "b"], RELATIONS),
}


def layer_of(name, kind):
    def dense(widths=1, out=WIDTH):
        return Linear(widths * WIDTH, out)

    own = {
        "EdgeConv": {"nn": dense(2)},
        "DynamicEdgeConv": {"nn": dense(2)},
        "NNConv": {"nn": dense(1, WIDTH**2)},
        "GMMConv": {"dim": WIDTH},
        "HeteroConv": {"convs": {edge: pyg.SAGEConv(WIDTH, WIDTH) for edge in RELATIONS}},
        "PointGNNConv": {"mlp_h": dense(1, 3), "mlp_f": Linear(WIDTH + 3, WIDTH), "mlp_g": dense()},
        "MLPAggregation": {"num_layers": 1},
        "EquilibriumAggregation": {"num_layers": [4, 4]},
        "DeepSetsAggregation": {"local_nn": dense(), "global_nn": dense()},
    }.get(name, {})
    known = SETTINGS | {"nn": dense(), "gate_nn": dense(1, 1), "conv": pyg.GCNConv(WIDTH, WIDTH)}
    wanted = {key: known[key] for key in required(kind.__init__) if key not in own}
    return kind(
        **{
            key: list(x) if type(x) is tuple and key != "metadata" else x
            for key, x in wanted.items()
        },
        **own,
    ).eval()


def required(function):
    parameters = list(inspect.signature(function).parameters.values())
    return [
        x.name
        for x in parameters
        if x.default is x.empty and x.kind == x.POSITIONAL_OR_KEYWORD and x.name != "self"
    ]


def graph(nodes, edges, graphs):
    """Every argument that a layer may ask for, by its name."""
    batch = torch.arange(nodes) * graphs // nodes

    def links():
        source = torch.randint(nodes, (edges,))
        peers = torch.rand(edges, nodes) * (batch[source, None] == batch)
        return torch.stack([source, peers.argmax(1)])

    return {
        **{key: torch.randn(nodes, WIDTH) for key in ("x", "x_0", "msg")},
        **{key: torch.randn(nodes, 3) for key in ("pos", "normal")},
        **{f"{key}edge_index": links() for key in ("", "pos_", "neg_", "hyper")},
        **{key: batch.clone() for key in ("batch", "index")},
        **{key: torch.randint(3, (nodes,)) for key in ("node_type", "type_vec")},
        "cluster": torch.arange(nodes) // 2,
        "edge_type": torch.randint(3, (edges,)),
        "edge_attr": torch.rand(edges, WIDTH),
        "x_dict": {key: torch.randn(nodes, WIDTH) for key in "ab"},
        "edge_index_dict": {edge: links() for edge in RELATIONS},
    }


class Caller(torch.nn.Module):
    def __init__(self, name, kind):
        super().__init__()
        self.name, self.layer = name, layer_of(name, kind) if inspect.isclass(kind) else kind
        function = getattr(self.layer, "forward", self.layer)
        takes_attributes = name in ("GINEConv", "GMMConv", "NNConv", "PDNConv", "HEATConv")
        optional = {"batch", "index", "edge_type", "type_vec", *["edge_attr"] * takes_attributes}
        self.keys = list(
            dict.fromkeys(
                [*required(function), *sorted(optional & {*inspect.signature(function).parameters})]
            )
        )
        if name == "HeteroConv":
            self.keys = ["x_dict", "edge_index_dict"]
        self.eval()

    def inputs(self, *sizes):
        given = graph(*sizes)
        if self.name == "MeshCNNConv":  # Each of its rows has four neighbours.
            given["edge_index"] = torch.stack(
                [torch.randint(sizes[0], (4 * sizes[0],)), torch.arange(4 * sizes[0]) // 4]
            )
        if self.name == "DNAConv":  # It attends to the results of all earlier layers.
            given["x"] = torch.randn(sizes[0], 3, WIDTH)
        return {key: given[key] for key in self.keys}

    def forward(self, given):
        results = self.layer(*given.values()) if self.name == "HeteroConv" else self.layer(**given)
        if (
            self.name == "ASAPooling"
        ):  # torch's product of sparse matrices lists a row in any order.
            results = [results[0], (results[1][0] * 1000 + results[1][1]).sort()[0], *results[3:]]
        tensors = [x for x in pytree.tree_leaves(results) if isinstance(x, torch.Tensor)]
        return [x if x.layout == torch.strided else x.to_dense() for x in tensors]


def layers():
    """Each family's classes, and the functions that pool the rows of `x`."""
    for family in FAMILIES:
        module = getattr(pyg, family)
        for name in module.__all__:
            kind = getattr(module, name)
            is_layer = (
                inspect.isclass(kind) and issubclass(kind, torch.nn.Module) and name not in BASES
            )
            if is_layer or name.startswith("global_") or name.endswith("pool_x"):
                yield family, name


def check(name):
    """Raises unless the layer exports, and is right on other sizes and on a graph with no edges."""
    torch.manual_seed(0)
    with stand_in_for_pyg_lib():
        model = Caller(name, getattr(pyg, name))
        example = model.inputs(13, 41, 3)
        axes = pytree.tree_map(lambda x: {int(x.shape[0] == 2): torch.export.Dim.DYNAMIC}, example)
        program = ort_ext.torch.export(
            model, kwargs={"given": example}, dynamic_shapes=(axes,), verbose=False
        )
        session = ort_ext.create_session(program.model_proto, optimize=False)
        for sizes in [(30, 100, 4), (7, 9, 1), (9, 0, 2)]:
            given = model.inputs(*sizes)
            try:
                with torch.no_grad():
                    expected = model(given)
            except (RuntimeError, IndexError, ValueError):
                assert sizes[1] == 0, "only a graph with no edges may fail in eager torch"
                continue
            feeds = {
                x.name: y.numpy()
                for x, y in zip(session.get_inputs(), pytree.tree_leaves(given), strict=True)
            }
            for actual, wanted in zip(session.run(None, feeds), expected, strict=True):
                torch.testing.assert_close(
                    torch.from_numpy(actual), wanted, rtol=1e-3, atol=1e-4, equal_nan=True
                )


def outcome(name):
    if name in NEEDS:
        return f"It needs {NEEDS[name]}, whose operators have no translation."
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    try:
        check(name)
    except Exception as error:  # Any failure belongs in the table.
        print(name, error, file=sys.stderr)
        return REASONS.get(name, "It fails.")
    return None


def page(outcomes):
    passing = sum(reason is None for reason in outcomes.values())
    lines = [
        "# PyG's layers",
        "",
        f"Of the {len(outcomes)} layers of `torch_geometric.nn` {torch_geometric.__version__},"
        f" {passing} export with `ort_ext.torch.export`.",
        "Each was exported with dynamic sizes and its default options. It then had to equal eager",
        "torch on a larger graph, a smaller one, and one with no edges if torch accepts that.",
        "`python -m tests.export.pyg_layers` runs the check and writes this page.",
        "",
        "| Family | Layers that export |",
        "|---|---|",
    ]
    for family, title in FAMILIES.items():
        names = [name for own, name in layers() if own == family and outcomes[name] is None]
        lines.append(f"| {title} | {', '.join(sorted(names))} |")
    lines += ["", "| Layer that does not export | Why |", "|---|---|"]
    return "\n".join(
        [*lines, *(f"| {name} | {why} |" for name, why in sorted(outcomes.items()) if why), ""]
    )


if __name__ == "__main__":
    names = [name for _, name in layers()]
    with multiprocessing.Pool() as pool:
        found = dict(zip(names, pool.map(outcome, names, 1), strict=True))
    (Path(__file__).parents[2] / "docs/pyg-layers.md").write_text(page(found))
