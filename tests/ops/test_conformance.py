"""Every answer recorded from TensorFlow and PyTorch."""

import pytest

from tests.support.conformance import CASES
from tests.support.sessions import RUNTIME_ERRORS


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_recorded_answer(backend, case):
    if case.is_error:
        with pytest.raises(RUNTIME_ERRORS, match=f"{case.op}: "):
            backend.outputs(case.op, *case.inputs, **case.attributes)
    else:
        case.check(backend.outputs(case.op, *case.inputs, **case.attributes))
