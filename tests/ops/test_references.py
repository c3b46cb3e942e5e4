"""The references themselves, against the recorded answers."""

import numpy as np
import pytest

from ort_ext.schema import SCHEMAS
from tests.support.conformance import CASES
from tests.support.references import REFERENCES, expect
from tests.support.references.expected import Expected, Refused, is_float, ulp, widen


def test_every_operator_has_a_reference():
    """That of row programs is in tests/programs."""
    assert {*REFERENCES, "RowProgram"} == set(SCHEMAS)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_reference_gives_the_recorded_answer(case):
    if case.is_error:
        with pytest.raises(Refused):
            expect(case.op, *case.inputs, **case.attributes)
        return
    outputs = []
    for expected in expect(case.op, *case.inputs, **case.attributes):
        exact = expected.exact
        with np.errstate(over="ignore"):
            if expected.unit is not None:
                exact = widen(exact) if is_float(expected.dtype) else np.round(exact)
            outputs.append(np.asarray(exact).astype(expected.dtype))
    case.check(outputs)


@pytest.mark.parametrize(
    ("exact", "actual", "error"),
    [
        (1, 1 + 3 * 2**-23, 3),
        (1.5, 1.5, 0),
        (1, np.nan, np.inf),
        (np.nan, 1, np.inf),
        (np.nan, np.nan, 0),
        (1e39, np.inf, 0),
        (1e39, -np.inf, np.inf),
        (np.inf, 3e38, np.inf),
        (1, np.inf, np.inf),
    ],
)
def test_errors_are_counted_in_ulps(exact, actual, error):
    exact = np.float64([exact])
    expected = Expected(exact, np.float32, ulp(exact, np.float32))
    assert expected.errors(np.float32([actual])) == error
