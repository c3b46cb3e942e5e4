"""torch's scatters and bags, exported, against eager torch on other sizes than the example."""

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402

import ort_ext.torch  # noqa: E402
from tests.export.checks import our_nodes  # noqa: E402
from tests.export.torch_checks import Function, check_export  # noqa: E402
from tests.support.sessions import RUNTIME_ERRORS, run  # noqa: E402

pytestmark = pytest.mark.frameworks

REDUCTIONS = ["sum", "prod", "mean", "amin", "amax"]
FORMS = [(reduce, include_self) for reduce in REDUCTIONS for include_self in (True, False)]
SIZES = [(5, 9), (11, 4), (1, 1), (3, 0)]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def row_samples():
    return [(torch.randn(n, 3), torch.randint(n, (e,)), torch.randn(e, 3)) for n, e in SIZES]


def no_stock_scatters(model):
    return not {node.op_type for node in model.graph.node} & {
        "ScatterElements",
        "ScatterND",
        "Loop",
    }


def test_scatters_by_rows(cpu):
    def forms(base, ids, src):
        index = ids[:, None].expand_as(src)
        out = {
            "scatter_add": base.scatter_add(0, index, src.exp()),
            "in place": base.clone().scatter_add_(0, ids.view(-1, 1).repeat(1, 3), src.sin()),
            "columns": base.T.scatter_add(-1, ids.expand(3, -1), src.T.tanh()),
            "index_add": base.index_add(0, ids.int(), src, alpha=-2.5),
            "index_add columns": base.T.index_add(1, ids, src.T.cos()),
        }
        for reduce, own in FORMS:
            out[f"{reduce} {own}"] = base.scatter_reduce(0, index, src, reduce, include_self=own)
            if reduce != "sum":
                out[f"index {reduce} {own}"] = base.index_reduce(
                    0, ids, -src, reduce, include_self=own
                )
        return out

    samples = row_samples()
    samples[1][2][0, 0] = torch.nan
    model = check_export(cpu, Function(forms), samples, [[0]] * 3).model
    assert our_nodes(model).total() == 23 and no_stock_scatters(model)
    assert "Size" not in {node.op_type for node in model.graph.node}  # none went element-wise


def test_scatters_by_elements(cpu):
    def forms(base, index, src):
        cube = torch.stack([base, -base, base * 2]).repeat(1, 1, 2)
        out = {
            "narrow index": base.scatter_add(0, index[:, :2], src),
            "narrow rows": base.scatter_add(0, index[:, :1].expand(-1, 2), src),
            "one id": base.scatter_add(0, index.new_zeros(1, 1).expand_as(src), src),
            "axis 1": src.scatter_add(1, index % 3, src),
            "axis 1, fewer rows": src.repeat(2, 1).scatter_add(1, (index % 3).int(), src),
            "middle axis": cube.scatter_add(1, index.expand(2, -1, -1), src.expand(2, -1, -1)),
            "integer mean": cube[0, :, :3].long().scatter_reduce(0, index, src.long(), "mean"),
            "rank 3": base.view(-1, 3, 1).scatter_add(0, index[..., None], src[..., None]),
            "scalar": base.sum().scatter_add(0, index.sum() * 0, src.sum()),
            "multiply": base.scatter(0, index, src, reduce="multiply"),
            "value": base.scatter(0, index, 1.5, reduce="add"),
        }
        for reduce, own in FORMS:
            out[f"{reduce} {own}"] = base.scatter_reduce(0, index, src, reduce, include_self=own)
        return out

    samples = [(base, torch.randint(len(base), src.shape), src) for base, _, src in row_samples()]
    graph = check_export(cpu, Function(forms), samples, [[0]] * 3).model.graph
    assert {node.input[0] for node in graph.node if node.op_type == "Transpose"} <= {
        graph.input[1].name
    }


def test_an_example_index_that_happens_to_be_expanded_is_not_trusted(cpu):
    base, ids, src = row_samples()[0]
    module = Function(lambda base, index, src: {"sum": base.scatter_add(0, index, src)})
    samples = [(base, ids[:, None].expand_as(src), src), (base, torch.randint(5, (9, 3)), src)]
    check_export(cpu, module, samples)


def test_other_types(cpu):
    def forms(base, ids, src):
        out = {}
        for dtype in (torch.float16, torch.float64, torch.int64, torch.int32, torch.int8):
            typed_base, typed_src = (base * 3).long().to(dtype), (src * 3).long().to(dtype)
            for reduce, own in [("mean", True), ("mean", False), ("amax", False)]:
                out[f"{dtype} {reduce} {own}"] = typed_base.scatter_reduce(
                    0, ids[:, None].expand_as(src), typed_src, reduce, include_self=own
                )
        return out | {"bool": (base > 1).index_add(0, ids, src > 0)}

    check_export(cpu, Function(forms), row_samples(), [[0]] * 3, rtol=1e-3)


def test_index_put(cpu):
    def forms(base, ids, src):
        def put(target, indices, values):
            return torch.ops.aten.index_put(target, indices, values, True)

        columns, cube = ids % 3, base[:, :, None].repeat(1, 1, 4)
        return {
            "rows": put(base, [ids], src),
            "negative": put(base, [-1 - ids], src),
            "scalar value": put(base, [ids], base[0, 0]),
            "row value": put(base, [ids], base[:1]),
            "two indices": put(base, [ids, columns - 3], src[:, 0]),
            "broadcast indices": put(base, [ids[:, None], torch.tensor([0, 2, 2])], src),
            "rank-2 index": put(base, [torch.stack([ids, ids])], src),
            "inner axis": put(cube, [None, columns], src[:, :1]),
            "apart": put(cube, [ids, None, columns], src),
            "mask": put(base, [base > 0], base[0, 0]),
            "row mask": put(base, [base[:, 0] > 0], base[0]),
            "assigning": base.index_put([torch.tensor([0])], base[-1] * 2),
        }

    exported = check_export(cpu, Function(forms), row_samples(), [[0]] * 3)
    scatters = [node for node in exported.model.graph.node if node.op_type == "ScatterND"]
    assert all(entry.s == b"none" for node in scatters for entry in node.attribute)


@pytest.mark.parametrize(
    "scatter",
    [
        lambda x, i: x.index_put([i * 0, i], x[0, 0], accumulate=True),
        lambda x, i: x.scatter_add(0, i, x),
        lambda x, i: x.scatter_add(1, i, x),
    ],
    ids=["index_put", "axis 0", "axis 1"],
)
def test_an_index_past_its_axis_does_not_reach_another_element(cpu, scatter):
    x, index = torch.ones(4, 4), torch.tensor([[0, 3], [1, 2]])
    module = Function(lambda x, i: {"sum": scatter(x, i)})
    session = check_export(cpu, module, [(x, index)]).sessions["library"]
    names = [entry.name for entry in session.get_inputs()]
    for bad in (4, -(2**63)):  # The second is what a NaN casts to.
        index[0, 0] = bad
        with pytest.raises(RUNTIME_ERRORS, match=r"(?i)out of (data bounds|range)"):
            run(session, dict(zip(names, [x.numpy(), index.numpy()], strict=True)))


def test_embedding_bags(cpu):
    def forms(table, indices, offsets, weights, grid):
        ends = torch.cat([offsets, offsets.new_full((1,), indices.size(0))])
        out = {
            "weights": F.embedding_bag(
                indices, table, offsets, mode="sum", per_sample_weights=weights
            ),
            "2-D weights": F.embedding_bag(grid, table, mode="sum", per_sample_weights=grid * 0.5),
            "int32": F.embedding_bag(indices.int(), table, offsets.int()),
        }
        for mode in ("sum", "mean", "max"):
            out[mode] = F.embedding_bag(indices, table, offsets, mode=mode)
            out[f"{mode} 2-D"] = F.embedding_bag(grid, table, mode=mode, padding_idx=0)
            out[f"{mode} padding"] = F.embedding_bag(
                indices, table, offsets, mode=mode, padding_idx=-1
            )
            out[f"{mode} last"] = F.embedding_bag(
                indices, table, ends, mode=mode, include_last_offset=True
            )
        return out

    def sample(count, offsets):
        indices, grid = torch.randint(4, (count,)), torch.randint(4, (len(offsets), count + 1))
        return torch.randn(4, 3), indices, torch.tensor(offsets), torch.randn(count), grid

    samples = [sample(7, [0, 2, 5]), sample(12, [0, 0, 1, 2, 9, 12]), sample(0, [0, 0])]
    model = check_export(cpu, Function(forms), samples, [[], [0], [0], [0], [0, 1]]).model
    # With a last offset, the mean and the sum share one node.
    assert our_nodes(model) == {"EmbeddingBag": 14} and no_stock_scatters(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_last_offset_short_of_the_indices_means_what_it_does_in_torch(cpu, dtype):
    def forms(table, indices, offsets):
        return {
            f"{mode} {padding}": F.embedding_bag(
                indices, table, offsets, mode=mode, include_last_offset=True, padding_idx=padding
            )
            for mode in ("sum", "mean", "max")
            for padding in (None, 1)
        }

    table, indices = torch.randn(6, 2, dtype=dtype), torch.arange(5)
    samples = [(table, indices, torch.tensor(o)) for o in ([0, 1, 3], [0, 2, 2], [0, 2, 5])]
    check_export(cpu, Function(forms), samples)


def test_reading_embedding_bags_internal_results_fails_clearly():
    module = Function(lambda *inputs: torch.embedding_bag(*inputs)[2])
    inputs = torch.randn(4, 3), torch.tensor([0, 1, 2]), torch.tensor([0, 2])
    with pytest.raises(NotImplementedError, match="only the first result"):
        ort_ext.torch.export(module, inputs, verbose=False)


def test_segment_reduce(cpu):
    def forms(data, lengths):
        offsets = F.pad(lengths.cumsum(0), (1, 0))
        batched = torch.stack([data, -data]), torch.stack([lengths, lengths.flip(0)])
        out = {
            "inner offsets": torch.segment_reduce(data, "sum", offsets=offsets[1:-1]),
            "vector": torch.segment_reduce(data[:, 0], "max", lengths=lengths.int()),
            "batched": torch.segment_reduce(batched[0], "mean", lengths=batched[1], axis=1),
        }
        for reduce in ("sum", "prod", "mean", "min", "max"):
            out[reduce] = torch.segment_reduce(data, reduce, lengths=lengths)
            out[f"{reduce} initial"] = torch.segment_reduce(
                data, reduce, offsets=offsets, initial=0.5
            )
        return out

    samples = [
        (torch.randn(sum(lengths), 3), torch.tensor(lengths))
        for lengths in ([2, 3, 1, 4], [1, 0, 5, 0, 2], [0, 0, 0])
    ]
    check_export(cpu, Function(forms), samples, [[0], [0]])
