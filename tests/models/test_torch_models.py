import re

import numpy as np
import onnx
import pytest

torch = pytest.importorskip("torch")

from tests.export.checks import Exported, our_nodes  # noqa: E402

pytestmark = pytest.mark.frameworks


def run_and_train_again(model, capsys):
    """The percentage that the script prints, and the network that its seed gives."""
    model.main()
    percentage = float(re.search(r"([\d.]+)%", capsys.readouterr().out)[1])
    torch.manual_seed(0)
    return percentage, model.train().requires_grad_(False)


def test_graph_network(script, cpu, capsys):
    pytest.importorskip("torch_geometric")
    model = script("graph_network")
    accuracy, network = run_and_train_again(model, capsys)
    assert accuracy > 85
    exported = Exported(onnx.load("graph_network.onnx"), cpu)
    assert b"segment_softmax_sum" in exported.model.graph.SerializeToString()
    inputs = model.make_graph(333)[:2]
    exported.check(inputs, {"logits": network(*inputs)}, atol=1e-3)


def project_onto_simplex(scores):
    """By bisection on the threshold, which neither the kernel nor the body uses."""
    low, high = scores.max(1, keepdims=True) - 1, scores.max(1, keepdims=True)
    for _ in range(50):
        middle = (low + high) / 2
        too_low = np.maximum(scores - middle, 0).sum(1, keepdims=True) > 1
        low, high = np.where(too_low, middle, low), np.where(too_low, high, middle)
    return np.maximum(scores - low, 0)


def test_recommender(script, cpu, capsys):
    model = script("recommender")
    hit_rate, recommender = run_and_train_again(model, capsys)
    assert hit_rate > 90
    exported = Exported(onnx.load("recommender.onnx"), cpu)
    assert our_nodes(exported.model) == dict.fromkeys(
        ["EmbeddingBag", "RowProgram", "Sparsemax", "InTopK"], 1
    )

    seen, offsets, chosen = (tensor.numpy() for tensor in model.make_users(50))
    chosen[::2] = np.arange(25)  # Most of these are misses.
    table, weight, bias = (p.numpy().astype(float) for p in recommender.parameters())
    scores = np.array([table[bag].mean(0) for bag in np.split(seen, offsets[1:])]) @ weight.T + bias
    expected = {
        "shortlist": project_onto_simplex(scores).astype(np.float32),
        "hits": (np.argsort(-scores)[:, : model.K] == chosen[:, None]).any(1),
    }
    exported.check([seen, offsets, chosen], expected, atol=1e-4)
