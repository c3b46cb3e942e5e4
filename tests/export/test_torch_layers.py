"""The layers that torch lacks, and the arguments of export."""

import io
import logging

import numpy as np
import onnx
import pytest

torch = pytest.importorskip("torch")

import ort_ext.torch as ours  # noqa: E402
from tests.export.checks import Exported, our_nodes  # noqa: E402
from tests.export.torch_checks import Function, check_export  # noqa: E402
from tests.support.conformance import CASES  # noqa: E402

pytestmark = pytest.mark.frameworks

IDS = torch.tensor([2, 0, 2, 4, 0])
REDUCTIONS = ["sum", "prod", "min", "max", "mean", "sqrt_n"]
EAGER = {
    "Lisht": ours.lisht,
    "RationalTanh": ours.rational_tanh,
    "Snake": ours.snake,
    "Sparsemax": lambda x, axis=-1: ours.sparsemax(x, axis),
    "SegmentSoftmax": ours.segment_softmax,
    "SegmentReduce": ours.segment_reduce,
    "InTopK": ours.in_top_k,
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def has_eager_form(case):
    if case.op == "SegmentReduce":
        return len(case.inputs) <= 3 and set(case.attributes) <= {"reduction"}
    return case.op in EAGER and "negative_ids" not in case.attributes


def to_torch(array):
    if array.dtype.name == "bfloat16":
        return torch.tensor(array.astype(np.float32)).bfloat16()
    return torch.tensor(array)


@pytest.mark.parametrize(
    "case",
    [case for case in CASES if has_eager_form(case) and not case.is_error],
    ids=lambda c: c.name,
)
def test_eager_conformance(case):
    inputs = [None if array is None else to_torch(array) for array in case.inputs]
    if case.op != "Snake" and len(inputs) == 3 and inputs[2] is not None:
        inputs[2] = inputs[2].item()
    out = EAGER[case.op](*inputs, **case.attributes)
    assert out.dtype == to_torch(case.outputs[0]).dtype
    out = out.double() if out.is_floating_point() else out
    case.check([out.numpy().astype(case.outputs[0].dtype)])


def test_gradients_agree_with_finite_differences():
    x = torch.randn(5, 3, dtype=torch.float64)
    x[0, 0] = 0
    alpha = torch.tensor([0.0, -1.5, 2.0], dtype=torch.float64, requires_grad=True)
    functions = [
        ours.lisht,
        ours.rational_tanh,
        ours.sparsemax,
        lambda x: ours.sparsemax(x, 0),
        lambda x: ours.segment_softmax(x, IDS),
        *(lambda x, kind=kind: ours.segment_reduce(x, IDS, 6, kind) for kind in REDUCTIONS),
    ]
    for function in functions:
        assert torch.autograd.gradcheck(function, x.requires_grad_())
    assert torch.autograd.gradcheck(ours.snake, (x, alpha))
    assert torch.autograd.gradcheck(ours.snake, (x, alpha, (alpha + 1).detach().requires_grad_()))


def test_a_network_of_them_trains():
    model = torch.nn.Sequential(
        torch.nn.Linear(2, 8), ours.Snake(8), ours.LiSHT(), ours.RationalTanh(),
        torch.nn.Linear(8, 2), ours.Sparsemax(),
    )  # fmt: skip
    x = torch.randn(64, 2)
    labels = (x[:, 0] > 0).long()
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(100):
        optimizer.zero_grad()
        (model(x) - torch.eye(2)[labels]).square().mean().backward()
        optimizer.step()
    assert ours.InTopK(1)(model(x), labels).float().mean() > 0.9
    assert (model[1].alpha != 1).all()


def test_each_exports_as_one_node(cpu):
    def forms(snake, x, ids):
        return {
            "lisht": ours.LiSHT()(x),
            "rational_tanh": ours.RationalTanh()(x),
            "rational_tanh of integers": ours.rational_tanh(ids),
            "snake": snake(x),
            "sparsemax": ours.Sparsemax(dim=0)(x),
            "softmax": ours.SegmentSoftmax()(x, ids),
            "in_top_k": ours.InTopK(2)(x, ids),
            "fixed count": ours.segment_reduce(x, ids, 9, "mean"),
            **{kind: ours.SegmentReduce(kind)(x, ids) for kind in REDUCTIONS},
        }

    samples = [(torch.randn(5, 3), IDS), (torch.randn(12, 3), torch.randint(8, (12,)))]
    model = check_export(cpu, Function(forms, ours.Snake(3, 0.5)), samples, [[0], [0]]).model
    assert our_nodes(model).total() == len(model.graph.node) == 14


def test_sizes_as_arguments_and_mixed_types(cpu):
    def forms(x, ids):
        pooled = ours.segment_reduce(x, ids)
        return {
            "count": ours.segment_reduce(x, ids, x.size(0) + 8, "max"),
            "softmax": ours.segment_softmax(x, ids, x.size(0) + 8),
            "k": ours.in_top_k(x, ids, x.size(0) // 5),
            "after a count found in the data": torch.cat([pooled, x]).softmax(0),
            "half": ours.snake(x.half(), x[:1], x[:1].exp()),
        }

    samples = [(torch.randn(5, 3), IDS), (torch.randn(12, 3), torch.randint(8, (12,)))]
    check_export(cpu, Function(forms), samples, [[0], [0]], rtol=1e-3)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ours.lisht(IDS), "floating-point"),
        (lambda: ours.segment_reduce(torch.ones(4), IDS), "prefix"),
        (lambda: ours.segment_reduce(torch.ones(5), IDS.float()), "int32 or int64"),
        (lambda: ours.segment_reduce(torch.ones(5), IDS, reduction="median"), "median"),
        (lambda: ours.in_top_k(torch.ones(5), IDS, 1), "batch, classes"),
    ],
)
def test_bad_arguments(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()


@pytest.fixture
def network():
    def forward(linear, x, ids):
        return {"y": x.index_add(0, ids, ours.lisht(linear(x)))}

    return Function(forward, torch.nn.Linear(3, 3)).requires_grad_(False), (torch.randn(5, 3), IDS)


@pytest.mark.parametrize(
    "options",
    [
        {"verify": True, "external_data": False},
        {"optimize": False, "opset_version": 23},
        {"opset_version": 17, "keep_initializers_as_inputs": True},
    ],
    ids=str,
)
def test_files(cpu, network, tmp_path, options):
    module, inputs = network
    path = tmp_path / "my modèle.onnx"
    ours.export(module, inputs, path, input_names=["x", "ids"], output_names=["y"], **options)
    model = onnx.load(path)
    assert our_nodes(model) == {"Lisht": 1, "ScatterReduce": 1}
    assert ("layers.0.bias" in [entry.name for entry in model.graph.input]) == (
        "keep_initializers_as_inputs" in options
    )
    assert [model.graph.input[1].name, model.graph.output[0].name] == ["ids", "y"]
    Exported(model, cpu).check(inputs, module(*inputs))


def test_an_exported_program_and_the_result_that_export_returns(network):
    module, inputs = network
    buffer = io.BytesIO()
    with pytest.warns(UserWarning, match="dynamo=False is ignored"):
        program = ours.export(torch.export.export(module, inputs), f=buffer, dynamo=False)
    program.optimize()
    for model in (program.model_proto, onnx.load_from_string(buffer.getvalue())):
        assert our_nodes(model) == {"Lisht": 1, "ScatterReduce": 1} and len(model.functions) == 2
    torch.testing.assert_close(program(*inputs)[0], module(*inputs)["y"])


def test_torch_logs_nothing_about_our_translations(network, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("torch.onnx"), "handlers", [caplog.handler])
    ours.export(*network, verbose=False)
    warnings = [text for _, level, text in caplog.record_tuples if level >= logging.WARNING]
    assert [text for text in warnings if "torchvision" not in text] == []


def test_the_callers_translations_come_first(network):
    from onnxscript import opset18

    module, (x, ids) = network
    table = {torch.ops.ort_ext.lisht.default: lambda x: opset18.Neg(x)}
    program = ours.export(module, (x, ids), custom_translation_table=table)
    torch.testing.assert_close(program(x, ids)[0], x.index_add(0, ids, -module.layers[0](x)))


def test_float64_selu(cpu):
    module = Function(lambda x: {"y": torch.selu(x)})
    check_export(cpu, module, [(torch.linspace(-3, 3, 9).double(),)], rtol=1e-14, atol=0)


@pytest.mark.parametrize("after", [lambda y: y, torch.sigmoid], ids=["alone", "mixed"])
def test_opset_17(cpu, after):
    module = Function(lambda x: {"y": after(ours.lisht(x))})
    model = check_export(cpu, module, [(torch.linspace(-3, 3, 9),)], opset_version=17).model
    assert {opset.domain: opset.version for opset in model.opset_import}[""] == 17


def test_segment_reduce_of_narrow_types(cpu):
    def forms(x, ids):
        return {
            f"{reduction} of {dtype}": ours.segment_reduce(x.to(dtype), ids, 4, reduction)
            for dtype in (torch.uint8, torch.int8, torch.int16, torch.bool)
            for reduction in ("sum", "prod", "min", "max", "mean")
        }

    inputs = torch.tensor([100, 120, 110, 3, 0]), torch.tensor([0, 0, 0, 2, 2])
    assert forms(*inputs)["mean of torch.int8"].tolist() == [110, 0, 1, 0]
    check_export(cpu, Function(forms), [inputs])
