"""Unchanged PyG models, and the cases that torch's own exporters get wrong."""

import pytest

torch = pytest.importorskip("torch")
pyg = pytest.importorskip("torch_geometric")

import ort_ext.torch  # noqa: E402
from tests.export.checks import Exported, our_nodes  # noqa: E402
from tests.export.torch_checks import ANY, Function, check_export  # noqa: E402

pytestmark = pytest.mark.frameworks

LAYERS = {
    "gcn": lambda: pyg.nn.GCNConv(4, 6),
    "sage_mean": lambda: pyg.nn.SAGEConv(4, 6),
    "sage_max": lambda: pyg.nn.SAGEConv(4, 6, aggr="max"),
    "gat": lambda: pyg.nn.GATConv(4, 3, heads=2),
    "gat_without_loops": lambda: pyg.nn.GATConv(4, 3, heads=2, add_self_loops=False),
    "gatv2": lambda: pyg.nn.GATv2Conv(4, 3, heads=2),
    "gin": lambda: pyg.nn.GINConv(torch.nn.Linear(4, 6)),
    "edge": lambda: pyg.nn.EdgeConv(torch.nn.Linear(8, 6)),
    "pna": lambda: pyg.nn.PNAConv(
        4,
        6,
        aggregators=["mean", "min", "max", "std"],
        scalers=["identity", "amplification", "attenuation"],
        deg=torch.tensor([1, 4, 3, 2]),
    ),
}


def graphs():
    """The example, a larger graph, one with isolated nodes, one with no edges, and a lone loop."""
    torch.manual_seed(0)
    sizes = [(6, 15), (30, 100), (20, 5), (4, 0), (1, 1)]
    return [(torch.randn(nodes, 4), torch.randint(nodes, (2, edges))) for nodes, edges in sizes]


@pytest.mark.parametrize("name", LAYERS)
def test_layers(cpu, name):
    samples = graphs()
    module = Function(lambda layer, x, edges: {name: layer(x, edges)}, LAYERS[name]())
    model = check_export(cpu, module, samples, [[0], [1]]).model
    assert our_nodes(model)
    assert not any(node.op_type.startswith("ScatterE") for node in model.graph.node)
    if name.startswith("gat"):
        assert not any(node.op_type == "Exp" for node in model.graph.node)


@pytest.mark.parametrize("name", ["gin", "gat"])
def test_pooling_over_any_number_of_graphs(cpu, name):
    def network(layer, x, edges, batch):
        h = layer(x, edges)
        pools = pyg.nn.global_add_pool, pyg.nn.global_mean_pool, pyg.nn.global_max_pool
        return {pool.__name__: pool(h, batch) for pool in pools}

    samples = [(x, edges, torch.arange(len(x)) // 3) for x, edges in graphs()]
    module = Function(network, LAYERS[name]())
    check_export(cpu, module, samples, [[0], [1], [0]])


@pytest.mark.parametrize(
    "dimension", [lambda _: ANY, str, torch.export.Dim], ids=["any", "text", "Dim"]
)
def test_a_bare_gat_layer_with_each_spelling_of_dynamic_sizes(cpu, dimension):
    (example, *others), layer = graphs(), LAYERS["gat"]().eval()
    shapes = {"x": {0: dimension("nodes")}, "edge_index": {1: dimension("edges")}}
    program = ort_ext.torch.export(layer, example, dynamic_shapes=shapes, verbose=False)
    assert "edge_update" not in vars(layer)
    exported = Exported(program.model_proto, cpu)
    for inputs in others:
        exported.check(inputs, {"gat": layer(*inputs).detach()})


def test_what_the_stock_exporters_get_wrong(cpu):
    def forms(x, ids):
        zero = x.new_zeros(1)
        bags = torch.nn.functional.embedding_bag(ids, x[:, None], ids, mode="max")
        return {
            "mean": zero.scatter_reduce(0, ids, x, "mean", include_self=False),
            "index_add": zero.index_add(0, ids, x),
            "index_put": zero.index_put([ids], x, accumulate=True),
            "max": pyg.utils.scatter(-x, ids, dim_size=1, reduce="max"),
            "min": pyg.utils.scatter(x, ids, dim_size=1, reduce="min"),
            "softmax": pyg.utils.softmax(x.clamp(max=-200), ids, num_nodes=1),
            "empty bag": bags[0],
        }

    inputs = torch.tensor([1.0, 3.0]), torch.tensor([0, 0])
    right = [[2.0], [4.0], [4.0], [-1.0], [1.0], [0.5, 0.5], [0.0]]
    exported = check_export(cpu, Function(forms), [inputs])
    exported.check(inputs, dict(zip(forms(*inputs), map(torch.tensor, right), strict=True)), 0, 0)
