"""The answers recorded from TensorFlow and PyTorch in tests/data/conformance.jsonl."""

import json
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import numpy as np

DATA = Path(__file__).parents[1] / "data"


@dataclass(frozen=True)
class Case:
    name: str
    op: str
    attributes: dict
    inputs: list  # None stands for an omitted input
    outputs: list | None  # None when the operator must refuse the inputs
    rtol: float
    atol: float

    @property
    def is_error(self):
        return self.outputs is None

    def check(self, outputs):
        """Asserts that `outputs` have the recorded types, shapes and values."""
        for actual, expected in zip(outputs, self.outputs, strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            if expected.dtype.kind in "iub":
                # Python integers, since float64 would hide a difference in a large int64.
                difference = abs(actual.astype(object) - expected.astype(object))
                assert np.all(difference <= self.atol), f"{actual} is not {expected}"
            else:
                np.testing.assert_allclose(
                    actual.astype(np.float64), expected.astype(np.float64), self.rtol, self.atol
                )


def _tensor(record):
    return record and np.array(record["values"], record["dtype"]).reshape(record["shape"])


def _case(record):
    return Case(
        name=record["name"],
        op=record["op"],
        attributes=record["attrs"],
        inputs=[_tensor(tensor) for tensor in record["inputs"]],
        outputs=None if record.get("error") else [_tensor(t) for t in record["outputs"]],
        rtol=record.get("rtol", 0),
        atol=record.get("atol", 0),
    )


CASES = [_case(json.loads(line)) for line in (DATA / "conformance.jsonl").read_text().splitlines()]
