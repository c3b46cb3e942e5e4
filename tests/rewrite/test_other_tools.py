"""Models that pass through quantizers, converters and inliners, before or after the optimizer."""

import functools
import warnings

import numpy as np
import onnx
import onnx.inliner
import onnx.reference
import onnxruntime as ort
import pytest

import ort_ext
from ort_ext.expansions import manifest
from ort_ext.rewrite import optimize_with_report
from tests.rewrite.support import CPU, EXPORTS, assert_close, floats, ids, our_session
from tests.support.sessions import session_options, stock_session

pytestmark = pytest.mark.frameworks
torch = pytest.importorskip("torch")
quantization = pytest.importorskip("onnxruntime.quantization")


class Recommender(torch.nn.Module):
    """It has every kind of lookup, and then products of features, a Snake and dense layers."""

    def __init__(self):
        super().__init__()
        self.bags = torch.nn.ModuleList(
            torch.nn.EmbeddingBag(300, 16, mode=x) for x in ["sum"] * 3 + ["mean"]
        )
        self.history, self.top = torch.nn.Embedding(300, 16), torch.nn.Linear(10, 24)
        self.alpha, self.head = torch.nn.Parameter(torch.rand(1, 6, 1) + 1), torch.nn.Linear(24, 8)

    def forward(self, indices, offsets, history):
        pooled = [bag(indices[at], offsets) for at, bag in enumerate(self.bags)]
        features = torch.stack([*pooled, self.history(history).sum(1)], 1).tanh()
        rows, columns = torch.tril_indices(5, 5, -1)
        x = self.top(torch.bmm(features, features.transpose(1, 2))[:, rows, columns]).view(-1, 6, 4)
        x = x + (self.alpha + 1e-9).reciprocal() * torch.sin(self.alpha * x).pow(2)
        return self.head(x.flatten(1).relu())


def recommender_feeds(batch):
    lists = {"indices": ids(150, 4, 3 * batch) + 150, "history": ids(150, batch, 5) + 150}
    return {
        "indices": lists["indices"],
        "offsets": np.arange(batch) * 3,
        "history": lists["history"],
    }


@functools.cache
def source(name):
    """A model from the stock exporter, and inputs for it."""
    if name != "recommender":
        model = onnx.load(EXPORTS / f"{name}.onnx")
        x, edges = model.graph.input
        return model, {
            x.name: floats(30, x.type.tensor_type.shape.dim[1].dim_value) / 3,
            edges.name: ids(15, 2, 90) + 15,
        }
    torch.manual_seed(0)
    example, (batch, entries) = recommender_feeds(3), torch.export.dims("batch", "entries")
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            Recommender().eval(),
            tuple(map(torch.from_numpy, example.values())),
            dynamic_shapes=({1: entries}, {0: batch}, {0: batch}),
            verbose=False,
        )
    return program.model_proto, recommender_feeds(20)


def through_files(tool, model, folder):
    onnx.save(model, folder / "before.onnx")
    tool(folder / "before.onnx", folder / "after.onnx")
    return onnx.load(folder / "after.onnx")


def saved_by_the_runtime(level):
    def save(before, after):
        options = session_options()
        options.graph_optimization_level, options.optimized_model_filepath = level, str(after)
        ort.InferenceSession(before, options, CPU)

    return functools.partial(through_files, save)


LEVELS = ort.GraphOptimizationLevel
INLINERS = {
    "onnx": lambda model, _: onnx.inliner.inline_local_functions(model),
    "runtime": saved_by_the_runtime(LEVELS.ORT_ENABLE_BASIC),
    "quant_pre_process": functools.partial(
        through_files, functools.partial(quantization.quant_pre_process, skip_symbolic_shape=True)
    ),
}
NAMES = ["recommender", "torch_gcn_dynamo", "pyg_gatv2_dynamo"]


@pytest.mark.parametrize("tool", INLINERS)
@pytest.mark.parametrize("name", NAMES)
def test_our_operators_come_back_after_inlining(name, tool, tmp_path):
    model, feeds = source(name)
    optimized, first = optimize_with_report(model)
    inlined = INLINERS[tool](optimized, tmp_path)
    assert not any(node.domain for node in inlined.graph.node)
    result, second = optimize_with_report(inlined)
    assert second.operators == first.operators
    onnx.checker.check_model(result)
    for session in (our_session(result), stock_session(result)):
        assert_close(session.run(None, feeds), stock_session(model).run(None, feeds))


def test_a_body_that_was_changed_is_not_replaced():
    model, feeds = source("pyg_gatv2_dynamo")
    inlined = onnx.inliner.inline_local_functions(ort_ext.optimize(model))
    next(node for node in inlined.graph.node if node.op_type == "Exp").op_type = "Cosh"
    assert_close(
        ort_ext.create_session(inlined).run(None, feeds), stock_session(inlined).run(None, feeds)
    )


@pytest.mark.parametrize(
    "text", ["", "7", "[{}]", '[{"op_type":1,"attributes":2,"inputs":[],"outputs":[{"name":[]}]}]']
)
def test_a_damaged_list_of_nodes_is_ignored(text):
    model, feeds = source("torch_gcn_dynamo")
    inlined = onnx.inliner.inline_local_functions(ort_ext.optimize(model))
    next(entry for entry in inlined.metadata_props if entry.key == manifest.KEY).value = text
    assert_close(
        ort_ext.create_session(inlined).run(None, feeds), stock_session(model).run(None, feeds)
    )


@pytest.mark.parametrize("level", [LEVELS.ORT_ENABLE_BASIC, LEVELS.ORT_ENABLE_ALL], ids=str)
def test_a_file_that_the_runtime_saved_is_rewritten(level, tmp_path):
    model, feeds = source("recommender")
    result, report = optimize_with_report(saved_by_the_runtime(level)(model, tmp_path))
    assert [report.operators[x] for x in ("EmbeddingBag", "PaddedBag", "PairwiseDot")] == [4, 1, 1]
    assert_close(our_session(result).run(None, feeds), stock_session(model).run(None, feeds))


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self._samples = iter([recommender_feeds(20)])

    def get_next(self):
        return next(self._samples, None)


def in_four_bits(before, after):
    from onnxruntime.quantization import matmul_nbits_quantizer as nbits

    config = nbits.DefaultWeightOnlyQuantConfig(
        16, op_types_to_quantize=("Gather",), quant_axes=(("Gather", 1),)
    )
    quantizer = nbits.MatMulNBitsQuantizer(onnx.load(before), algo_config=config)
    quantizer.process()
    quantizer.model.save_model_to_file(str(after))


QUANTIZERS = {
    "dynamic": quantization.quantize_dynamic,
    "pairs": lambda *paths: quantization.quantize_static(
        *paths, Calibration(), op_types_to_quantize=["Gather"]
    ),
    "blocks": in_four_bits,
}


@pytest.mark.parametrize("tool", QUANTIZERS)
def test_quantizing_and_then_optimizing(tool, tmp_path):
    model, feeds = source("recommender")
    model = onnx.ModelProto.FromString(model.SerializeToString())
    del model.graph.value_info[:]  # The quantizer trips over those of weights that it transposes.
    quantized = through_files(QUANTIZERS[tool], model, tmp_path)
    result, report = optimize_with_report(quantized)
    assert [report.operators[x] for x in ("QuantizedBag", "PairwiseDot", "Snake")] == [5, 1, 1]
    sizes = [sum(len(x.raw_data) for x in each.graph.initializer) for each in (result, quantized)]
    assert sizes[0] < 1.02 * sizes[1]
    (expected,) = stock_session(quantized).run(None, feeds)
    for session in (our_session(result), stock_session(result)):
        # A rounding may move a dynamically quantized value by a whole step.
        np.testing.assert_allclose(
            session.run(None, feeds)[0], expected, atol=2e-2 if tool == "dynamic" else 1e-4
        )


@pytest.mark.parametrize("name", NAMES)
def test_bodies_are_repaired_after_conversion_to_float16(name):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model, feeds = source(name)
    result = ort_ext.optimize(convert_float_to_float16(ort_ext.optimize(model), keep_io_types=True))
    (expected,) = stock_session(model).run(None, feeds)
    for session in (our_session(result), stock_session(result)):
        np.testing.assert_allclose(
            session.run(None, feeds)[0], expected, atol=2e-2 * abs(expected).max()
        )


@pytest.mark.parametrize("name", NAMES)
def test_bodies_are_repaired_after_a_change_of_opset(name):
    model, feeds = source(name)
    optimized, first = optimize_with_report(model)
    result, second = optimize_with_report(onnx.version_converter.convert_version(optimized, 22))
    assert second.operators == first.operators
    onnx.checker.check_model(result)
    assert_close(stock_session(result).run(None, feeds), stock_session(model).run(None, feeds))


@pytest.mark.parametrize("name", [*NAMES, "pyg_pna_dynamo"])
def test_the_reference_evaluator_is_right_or_fails(name):
    model, feeds = source(name)
    optimized, expected = ort_ext.optimize(model), stock_session(model).run(None, feeds)
    inlined = onnx.inliner.inline_local_functions(optimized)
    assert_close(onnx.reference.ReferenceEvaluator(inlined).run(None, feeds), expected)
    try:
        actual = onnx.reference.ReferenceEvaluator(optimized).run(None, feeds)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        assert len({x.name for x in optimized.functions}) < len(optimized.functions)
    else:
        assert_close(actual, expected)
