"""How often whole models wait for the GPU, and what they do in a CUDA graph."""

import contextlib
import ctypes
import re

import numpy as np
import pytest

import ort_ext
from tests.rewrite.support import CPU, assert_close, floats, op_counts, parse
from tests.rewrite.test_exports import NAMES, load, make_feeds
from tests.support.calls import Call
from tests.support.samples import sample
from tests.support.sessions import RUNTIME_ERRORS, run, stock_session

LAYER = """
    a{n} = Gather(h{n}, source) b{n} = Gather(h{n}, target) c{n} = Concat<axis=1>(a{n}, b{n})
    d{n} = Gemm(c{n}, w, bias) m{n} = Tanh(d{n})
    h{next} = ScatterElements<reduction="add">(h{n}, index, m{n})
"""
EDGES = np.random.default_rng(0).integers(0, 50, (2, 2000))


def network(is_constant=False):
    ends = "source = Gather(edges, zero) target = Gather(edges, one)" * (not is_constant)
    body = f"{ends} column = Unsqueeze(target, axes) index = Expand(column, wide)"
    body += "".join(LAYER.format(n=n, next=n + 1) for n in range(3))
    given = {"source": EDGES[0], "target": EDGES[1]} if is_constant else {"zero": 0, "one": 1}
    inputs = "float[50, 16] h0" if is_constant else "float[N, 16] h0, int64[2, E] edges"
    weights = {"w": floats(32, 16) / 99, "bias": floats(16) / 9}
    model = parse(
        f"({inputs}) => (float[N, 16] h3)", body, axes=[1], wide=[1, 16], **weights, **given
    )
    return model, {"h0": floats(50, 16)} | ({} if is_constant else {"edges": EDGES.copy()})


class Emulator:
    def __init__(self, backend):
        self.backend, self._library = backend, ctypes.CDLL(backend.library)

    def count(self, model, feeds):
        """The outputs, the launches and the waits of our nodes in one run."""
        session, counts = self.backend.session(model), (ctypes.c_int64 * 2)()
        self._library.OrtExtTakeCounts(counts)
        outputs = run(session, feeds)
        self._library.OrtExtTakeCounts(counts)
        return outputs, *counts

    @contextlib.contextmanager
    def capturing(self):
        self._library.OrtExtSetCapturing(True)
        try:
            yield
        finally:
            self._library.OrtExtSetCapturing(False)


@pytest.fixture
def gpu(backend):
    if "cuda_host" not in (backend.library or ""):
        pytest.skip("needs the emulated GPU")
    return Emulator(backend)


@pytest.mark.parametrize("is_constant", [False, True])
def test_three_layers_wait_once_and_a_constant_graph_never(gpu, is_constant):
    model, feeds = network(is_constant)
    result = ort_ext.optimize(model, target="cuda")
    outputs, _, waits = gpu.count(result, feeds)
    assert_close(outputs, stock_session(model).run(None, feeds))
    assert waits == (not is_constant)
    assert (op_counts(result)["*SortSegments"], op_counts(result)["Concat"]) == (1, 0)


@pytest.mark.parametrize("side", [0, 1])
def test_a_bad_id_is_still_reported(gpu, side):
    model, feeds = network()
    feeds["edges"][side, 7] = 50
    with pytest.raises(RUNTIME_ERRORS, match="is 50, but must be in"):
        gpu.count(ort_ext.optimize(model, target="cuda"), feeds)


@pytest.mark.parametrize("name", [n for n in NAMES if re.search("(gcn|sage|gin|gat).*dynamo", n)])
def test_exported_layers_wait_once_for_each_list(gpu, name):
    model = load(name)
    feeds = make_feeds(name, model, 13, 60)
    lists = sum(x.dtype.kind == "i" for x in feeds.values())
    assert gpu.count(ort_ext.optimize(model, target="cuda"), feeds)[2] <= lists


ZOO = "meshgraphnet tracking edgeconv gatv2 transformerconv pna link_dot hetero_sage"
ZOO += " nnconv gine dmpnn"


@pytest.mark.slow
@pytest.mark.frameworks
@pytest.mark.parametrize(
    "name", [*ZOO.split(), "egnn", "cgcnn", "point_transformer", "schnet", "painn"]
)
def test_shipped_models_wait_once_for_each_list(gpu, name):
    """With -rP, pytest shows the counts."""
    from benchmarks import networks, potential_models, zoo_models

    workload = getattr(zoo_models if hasattr(zoo_models, name) else potential_models, name)()
    workload.module.eval()
    model = networks.export_workload(workload)
    feeds = {x.name: y.numpy() for x, y in zip(model.graph.input, workload.example, strict=True)}
    outputs, launches, waits = gpu.count(ort_ext.optimize(model, target="cuda"), feeds)
    print(f"{name}: {launches} launches, {waits} waits")
    for actual, expected in zip(
        outputs, ort_ext.create_session(model, providers=CPU).run(None, feeds), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-3 * np.abs(expected).max())
    # No node of nnconv reads both ends of its edges, so each end takes a wait.
    assert waits <= sum(x.dtype.kind == "i" for x in feeds.values()) + (name == "nnconv")


CAPTURED = [
    "SegmentReduce",
    "ScatterReduce",
    "SegmentSoftmax",
    "SortSegments",
    "EmbeddingBag",
    "ScatterAlong",
]


@pytest.mark.parametrize("op", CAPTURED)
def test_a_cuda_graph_gives_the_same_bits(gpu, op):
    call = sample(op, rows=300)
    with gpu.capturing():
        captured = call.check(gpu.backend)
    assert [x.tobytes() for x in captured] == [x.tobytes() for x in call.run(gpu.backend)]


@pytest.mark.parametrize("op", sorted(set(CAPTURED) - {"SortSegments"}))
def test_a_bad_id_in_a_cuda_graph_gives_nans(gpu, op):
    call = sample(op)
    call.inputs[1].flat[2] = 2**40
    with gpu.capturing():
        assert np.isnan(call.run(gpu.backend)[0]).all()


def test_programs_run_in_a_cuda_graph(gpu):
    model, feeds = network()
    result, expected = ort_ext.optimize(model), stock_session(model).run(None, feeds)
    with gpu.capturing():
        assert_close(gpu.count(result, feeds)[0], expected)
        feeds["edges"][0, 7] = 50
        assert np.isnan(gpu.count(result, feeds)[0][0]).all()


def test_a_size_that_depends_on_the_data_cannot_be_captured(gpu):
    with gpu.capturing():
        Call("SegmentReduce", floats(3, 2), [0, 1, 1]).check_refused(gpu.backend, "CUDA graph")


def test_a_false_hint_is_an_error(gpu):
    call = Call("SegmentReduce", floats(3, 2), [1, 0, 1], 2, ids_are_sorted=1)
    call.check_refused(gpu.backend, "ids_are_sorted")


def test_no_product_is_made_of_float32_arithmetic():
    """cuBLAS would compute it in TF32."""
    body = """a = Gather(x, i) b = Gather(x, j) p = Mul(a, b) along = ReduceSum<keepdims=0>(p, one)
        q = Mul(along, scale) y = MatMul(q, w)"""
    model = parse(
        "(float[N, 3, 16] x, int64[E] i, int64[E] j, int64[E] k) => (float[] z)",
        body + ' z = ai.ort_ext.SegmentReduce<reduction="max">(y, k)',
        one=[1],
        scale=floats(16),
        w=floats(16, 16),
    )
    for source in (model, ort_ext.optimize(model)):
        counts = op_counts(ort_ext.optimize(source, target="cuda"))
        assert counts["MatMul"] + counts["Gemm"] + counts["Einsum"] == 1
