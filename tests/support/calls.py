"""One call of one operator, which knows its right answer."""

import re
from functools import cached_property

import numpy as np
import pytest

from tests.support.references import expect
from tests.support.sessions import RUNTIME_ERRORS

THREAD_COUNTS = (1, 2, 7)


class Call:
    def __init__(self, op, *inputs, **attributes):
        self.op = op
        self.inputs = [None if array is None else np.asarray(array) for array in inputs]
        self.attributes = attributes

    def __repr__(self):
        inputs = [
            None if x is None else f"{x.dtype}{list(x.shape)} {x.ravel()[:12].tolist()}"
            for x in self.inputs
        ]
        return f"{self.op}({inputs}, {self.attributes})"

    @cached_property
    def expected(self):
        return expect(self.op, *self.inputs, **self.attributes)

    def run(self, backend, threads=1):
        return backend.outputs(self.op, *self.inputs, threads=threads, **self.attributes)

    def check_outputs(self, outputs):
        for expected, actual in zip(self.expected, outputs, strict=True):
            try:
                expected.check(actual, self.inputs)
            except AssertionError as error:
                error.add_note(repr(self))
                raise
        return outputs

    def check(self, backend):
        """Asserts that `backend` agrees with the reference, and returns its outputs."""
        return self.check_outputs(self.run(backend))

    def check_on_threads(self, backend):
        """As `check`, and asserts the same bits whatever the size of the thread pool."""
        first, *rest = (self.run(backend, threads) for threads in THREAD_COUNTS)
        self.check_outputs(first)
        for outputs in rest:
            for one, other in zip(first, outputs, strict=True):
                same = one.tobytes() == other.tobytes()
                assert same, f"the bits of {self} depend on the thread count"

    def check_refused(self, backend, *words, threads=1):
        """Asserts an error in which our message names the operator and then each of `words`."""
        with pytest.raises(RUNTIME_ERRORS) as caught:
            self.run(backend, threads)
        _, named, message = str(caught.value).rpartition(f"{self.op}: ")
        assert named, caught.value
        for word in words:
            assert re.search(rf"(?<![\w-]){re.escape(str(word))}(?!\w)", message), (word, message)
