"""Fresh exports with static sizes, half types and batches, against eager torch."""

import numpy as np
import pytest

from ort_ext.rewrite import optimize_with_report
from tests.rewrite.support import assert_close, floats, ids, op_counts, our_session

torch = pytest.importorskip("torch")
pyg = pytest.importorskip("torch_geometric.nn")
pytestmark = pytest.mark.frameworks

EDGES = np.random.default_rng(0).integers(11, size=(2, 37))
X, HALF_X, WEIGHTS = floats(11, 8), floats(11, 8, dtype=np.float16), np.abs(floats(37))
BAGS = (EDGES[0], np.array([0, 3, 3, 20]))
F = torch.nn.functional


class Formula(torch.nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula

    def forward(self, *inputs):
        return self.formula(*inputs)


def bag(**options):
    return torch.nn.EmbeddingBag(11, 4, **options)


def mean_by_index_add(x, edges, weights):
    sums = torch.zeros_like(x).index_add(0, edges[1], x[edges[0]] * weights[:, None])
    counts = x.new_zeros(x.shape[0]).index_add(0, edges[1], torch.ones_like(weights))
    return sums / counts.clamp(min=1)[:, None]


CASES = {
    "weighted GCN": (lambda: pyg.GCNConv(8, 8), (X, EDGES, WEIGHTS), {"SegmentReduce": 2}),
    "batched GraphSAGE": (
        lambda: pyg.SAGEConv(8, 8),
        (floats(3, 11, 8), EDGES),
        {"SegmentReduce": 2, "RowProgram": 1},
    ),
    "float16 GAT": (
        lambda: pyg.GATConv(8, 4, heads=2, add_self_loops=False).half(),
        (HALF_X, EDGES),
        {"SegmentSoftmax": 1, "SegmentReduce": 1},
    ),
    "mean by index_add": (lambda: mean_by_index_add, (X, EDGES, WEIGHTS), {"SegmentReduce": 1}),
    "index_put in two axes": (
        lambda: lambda x, e, w: x.index_put((e[0], e[1] % 8), w, accumulate=True),
        (X, EDGES, WEIGHTS),
        {"ScatterReduce": 1},
    ),
    "float16 bag": (lambda: bag(mode="mean").half(), BAGS, {"EmbeddingBag": 1}),
    "2-D bag": (lambda: bag(mode="max"), (EDGES,), {"EmbeddingBag": 1}),
    "float16 shrinks": (
        lambda: lambda x: F.softshrink(F.hardshrink(x, 0.3), 0.1),
        (HALF_X,),
        {"HardShrink": 1, "SoftShrink": 1},
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_default_exporter(case, dynamic):
    build, arrays, operators = CASES[case]
    torch.manual_seed(0)
    module, tensors = Formula(build()).eval(), tuple(map(torch.from_numpy, arrays))
    auto = torch.export.Dim.AUTO
    sizes = tuple({i: auto for i, n in enumerate(array.shape) if n in (11, 37)} for array in arrays)
    shapes = (sizes,) if dynamic else None
    model = torch.onnx.export(module, tensors, dynamic_shapes=shapes, verbose=False).model_proto
    result, report = optimize_with_report(model)
    del report.operators["RepeatIndices"]  # It stands in for a NonZero.
    assert (report.operators, report.faults) == (operators, [])
    assert "Loop" not in op_counts(result)
    feeds = {value.name: array for value, array in zip(model.graph.input, arrays, strict=True)}
    assert_close(our_session(result).run(None, feeds), [module(*tensors).detach().numpy()])


class Dlrm(torch.nn.Module):
    """DLRM's interaction: cat and the lower triangle, or stack and the upper."""

    FEATURES, WIDTH = 27, 16

    def __init__(self, stacks):
        super().__init__()
        self.stacks = stacks
        self.bottom = torch.nn.Linear(13, self.WIDTH)
        self.table = torch.nn.Embedding(11, self.WIDTH)
        count = self.FEATURES
        pairs = (
            torch.triu_indices(count, count, 1) if stacks else torch.tril_indices(count, count, -1)
        )
        self.rows, self.columns = pairs.tolist()

    def forward(self, dense, sparse):
        x = self.bottom(dense)
        parts = [x, *(self.table(sparse[i]) for i in range(self.FEATURES - 1))]
        features = (
            torch.stack(parts, 1)
            if self.stacks
            else torch.cat(parts, 1).view(x.shape[0], -1, self.WIDTH)
        )
        products = torch.bmm(features, features.transpose(1, 2))
        return torch.cat([x, products[:, torch.tensor(self.rows), torch.tensor(self.columns)]], 1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("stacks", [False, True])
def test_dlrm_interaction(stacks, dynamo, tmp_path):
    def make_feeds(batch):
        return {"dense": floats(batch, 13), "sparse": np.abs(ids(10, 26, batch))}

    module, path, feeds = Dlrm(stacks).eval(), tmp_path / "dlrm.onnx", make_feeds(9)
    example = tuple(map(torch.from_numpy, make_feeds(5).values()))
    axes = {"dense": {0: "batch"}, "sparse": {1: "batch"}}
    sizes = {"dynamic_shapes" if dynamo else "dynamic_axes": axes}
    torch.onnx.export(
        module, example, path, input_names=list(feeds), dynamo=dynamo, verbose=False, **sizes
    )
    result, report = optimize_with_report(path)
    assert report.operators == {"RowProgram": 2, "PairwiseDot": 1}
    assert (op_counts(result)["Concat"], op_counts(result)["Transpose"]) == (1, 0)
    expected = module(*map(torch.from_numpy, feeds.values())).detach().numpy()
    assert_close(our_session(result).run(None, feeds), [expected])
