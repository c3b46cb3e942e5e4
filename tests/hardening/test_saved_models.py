"""Models saved at opset 1 keep their meaning.

Each file holds one node, with its inputs and expected outputs as initializers. They are never
rewritten: `python -m tests.hardening.test_saved_models` only adds those of new operators.
"""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.support.conformance import DATA
from tests.support.references.expected import is_float
from tests.support.samples import OPERATORS, sample
from tests.support.sessions import bare_model, feeds_of, node_graph, run

FOLDER = DATA / "opset1"


@pytest.mark.parametrize("op", OPERATORS)
def test_saved_model_gives_its_saved_outputs(backend, op):
    model = onnx.load(FOLDER / f"{op}.onnx")
    saved = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    for output, actual in zip(model.graph.output, run(backend.session(model), {}), strict=True):
        expected = saved[f"expected_{output.name}"]
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if is_float(expected.dtype):
            np.testing.assert_allclose(actual, expected, rtol=2e-6, atol=2e-6)
        else:
            codes = int(op == "QuantizedAdd")
            np.testing.assert_allclose(actual, expected, rtol=0, atol=codes)


def model_to_save(op):
    """The outputs come from the reference, not from a kernel."""
    call = sample(op, rows=4)
    graph, tensors = node_graph(op, call.inputs, call.attributes), feeds_of(call.inputs)
    del graph.input[:]
    for output, expected in zip(graph.output, call.expected, strict=True):
        exact = np.round(expected.exact) if expected.dtype == np.int32 else expected.exact
        tensors[f"expected_{output.name}"] = exact.astype(expected.dtype)
    graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in tensors.items())
    return bare_model(graph)


if __name__ == "__main__":
    for name in OPERATORS:
        if not (FOLDER / f"{name}.onnx").exists():
            onnx.save(model_to_save(name), FOLDER / f"{name}.onnx")
