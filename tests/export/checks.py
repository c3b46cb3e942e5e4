"""What every exported model must satisfy."""

from collections import Counter

import numpy as np
import onnx

from tests.support.sessions import DOMAIN, run, stock_session


def our_nodes(model):
    return Counter(node.op_type for node in model.graph.node if node.domain == DOMAIN)


class Exported:
    """A checked model, with a session on our kernels and one in the stock runtime."""

    def __init__(self, model, cpu):
        onnx.checker.check_model(model, full_check=True)
        self.model = model
        self.sessions = {"library": cpu.session(model), "stock": stock_session(model)}

    def check(self, inputs, expected, rtol=1e-4, atol=1e-5):
        """`expected` maps a label to the value of each output, in order."""
        for runtime, session in self.sessions.items():
            names = [entry.name for entry in session.get_inputs()]
            outputs = run(session, dict(zip(names, map(np.asarray, inputs), strict=True)))
            for actual, (label, wanted) in zip(outputs, expected.items(), strict=True):
                wanted, message = np.asarray(wanted), f"{label}, in the {runtime} runtime"
                assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape), message
                tolerances = (0, 0) if wanted.dtype.kind in "iub" else (rtol, atol)
                np.testing.assert_allclose(
                    actual.astype(float), wanted.astype(float), *tolerances, err_msg=message
                )
