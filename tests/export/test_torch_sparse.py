"""Sparse matrices, structured inputs, searches and counts, and what a failed export says."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pyg = pytest.importorskip("torch_geometric")

import ort_ext.torch  # noqa: E402
from tests.export import pyg_layers  # noqa: E402
from tests.export.checks import Exported, our_nodes  # noqa: E402
from tests.export.torch_checks import Function, check_export  # noqa: E402

pytestmark = pytest.mark.frameworks
IN_EVERY_RUN = ("GPSConv", "HGTConv", "Set2Set", "TopKPooling", "DynamicEdgeConv")


def graph(nodes, edges):
    return torch.randn(nodes, 4), torch.randint(nodes, (2, edges)), torch.rand(edges)


def test_matrices_built_in_forward(cpu):
    def forms(x, edges, weights):
        matrix = torch.sparse_coo_tensor(edges, weights, (x.size(0), x.size(0)))
        rows = matrix.coalesce().to_sparse_csr()
        return {
            "product": torch.sparse.mm(matrix, x),
            "transposed": (2 * matrix.t()) @ x,
            "from the left": x.T @ rows,
            "largest": torch.sparse.mm(rows, x, "amax"),
            "squared": torch.sparse.mm(matrix, matrix).to_dense(),
            "softmax": torch.sparse.softmax(matrix, 1).values(),
            "bounds": rows.crow_indices(),
        }

    exported = check_export(
        cpu,
        Function(forms),
        [graph(5, 9), graph(8, 40), graph(3, 0), (torch.zeros(0, 4), *graph(1, 0)[1:])],
        [[0], [1], [0]],
    )
    assert our_nodes(exported.model)["SegmentReduce"]


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_a_matrix_as_an_input_and_as_a_buffer(cpu, layout):
    def matrix(nodes, edges):
        return (
            torch.sparse_coo_tensor(*graph(nodes, edges)[1:], (nodes, nodes))
            .coalesce()
            .to_sparse(layout=layout)
        )

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = pyg.nn.SAGEConv(4, 4)
            self.register_buffer("mix", matrix(4, 7))

        def forward(self, x, adjacency):
            return (self.mix @ self.layer(x, adjacency).T).T

    model, sizes = Model().eval(), ({0: "nodes"}, {0: "nodes", 1: "nodes"})
    program = ort_ext.torch.export(
        model, (torch.randn(5, 4), matrix(5, 9)), dynamic_shapes=sizes, verbose=False
    )
    parts = (
        ["indices", "values"]
        if layout == torch.sparse_coo
        else ["crow_indices", "col_indices", "values"]
    )
    assert [x.name for x in program.model_proto.graph.input] == [
        "x",
        *(f"adjacency_{x}" for x in parts),
    ]
    for x, adjacency in [(torch.randn(9, 4), matrix(9, 30)), (torch.randn(2, 4), matrix(2, 0))]:
        inputs = [x, *(getattr(adjacency, part)() for part in parts)]
        Exported(program.model_proto, cpu).check(inputs, {"out": model(x, adjacency).detach()})


def test_a_batch_of_graphs_as_an_input(cpu):
    class Model(torch.nn.Module):
        def forward(self, data):
            return pyg.nn.global_add_pool(
                data.x[data.edge_index[0]], data.batch[data.edge_index[1]], data.num_graphs
            )

    def batch(count):
        return pyg.data.Batch.from_data_list(
            [pyg.data.Data(*graph(3 + n, 5 + n)[:2]) for n in range(count)]
        )

    model = ort_ext.torch.export(Model().eval(), (batch(2),), verbose=False).model_proto
    other = batch(5)
    assert {"data_x", "data_edge_index", "data_batch"} <= {x.name for x in model.graph.input}
    Exported(model, cpu).check(
        [other[x.name.removeprefix("data_")] for x in model.graph.input], {"out": Model()(other)}
    )


def test_searches_and_counts(cpu):
    def forms(x, batch):
        centres = ort_ext.torch.fps(x, batch, 0.5)
        return {
            "sampled": centres,
            "graph": ort_ext.torch.knn_graph(x, 3, batch),
            "within reach": ort_ext.torch.radius(x, x[centres], 0.6, batch, batch[centres], 4),
            "nearest": torch.cdist(x, x).topk(2, largest=False).indices,
            "wide": torch.cdist(x.repeat(1, 4), x.repeat(1, 4) + 1),
            "repeated": x.repeat_interleave(batch, 0),
            "weighted": torch.bincount(batch, x[:, 0]),
            "places": torch.searchsorted(batch, batch, right=True),
            "counted": x.new_zeros(int(batch.max()) + 1, 3).index_add(0, batch, x),
        }

    samples = [(torch.rand(n, 3), torch.arange(n) // 7) for n in (10, 30, 2)]
    nodes = our_nodes(check_export(cpu, Function(forms), samples, [[0], [0]]).model)
    assert (nodes["Neighbours"], nodes["FarthestPoints"]) == (3, 1)


def test_eager_search_equals_brute_force():
    x = torch.rand(200, 3, dtype=torch.float64)
    expected = torch.cdist(x, x).topk(6, largest=False).indices[:, 1:]
    np.testing.assert_array_equal(ort_ext.torch.knn_graph(x, 5)[0].view(-1, 5), expected)
    with pytest.raises(ValueError, match="must be sorted"):
        ort_ext.torch.fps(x, torch.arange(200) % 2)
    with pytest.raises(ValueError, match="both batch_x and batch_y"):
        ort_ext.torch.knn(x, x, 1, torch.arange(200))


@pytest.mark.slow
def test_compiled_packages(cpu):
    scatter, cluster = pytest.importorskip("torch_scatter"), pytest.importorskip("torch_cluster")

    def forms(x, batch):
        largest, places = scatter.scatter_max(x, batch, 0)
        bounds = torch.searchsorted(batch, torch.arange(6))
        return {
            "largest": largest,
            "places": places,
            "by bounds": scatter.segment_csr(x, bounds, reduce="mean"),
            "by sorted ids": scatter.segment_coo(x, batch, reduce="min"),
            "softmax": scatter.scatter_softmax(x, batch, 0),
            "graph": cluster.knn_graph(x, 3, batch),
            "sampled": cluster.fps(x, batch, 0.5, random_start=False),
        }

    check_export(
        cpu,
        Function(forms),
        [(torch.rand(n, 3), torch.arange(n) // 7) for n in (10, 30)],
        [[0], [0]],
    )


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in IN_EVERY_RUN))
        for _, name in pyg_layers.layers()
        if name not in pyg_layers.NEEDS | pyg_layers.REASONS
    ],
)
def test_layer_equals_eager(name):
    pyg_layers.check(name)


class Branching(torch.nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Untranslated(torch.nn.Module):
    def forward(self, x):
        return torch.linalg.eigvalsh(x)


@pytest.mark.parametrize(
    ("kind", "words"), [(Branching, "x.sum() > 0"), (Untranslated, "linalg_eig")]
)
def test_a_failure_is_one_short_message(kind, words, capfd):
    with pytest.raises(ort_ext.torch.ExportError) as caught:
        ort_ext.torch.export(kind().eval(), (torch.eye(3),), verbose=False)
    said = str(caught.value) + "".join(capfd.readouterr())
    assert words in said and __file__ in said and len(said.splitlines()) < 10
