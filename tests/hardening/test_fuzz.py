"""Wrong ranks, types and attributes, and extreme sizes and ids: a right answer or a clear error."""

import itertools
import random
import time
from collections import Counter

import numpy as np
import pytest

from ort_ext.library import describe
from ort_ext.schema import SCHEMAS
from tests.hardening.mutations import random_call
from tests.ops.segment_calls import SEGMENT_OPERATORS, random_layout, segment_call
from tests.support.arrays import ID_PATTERNS
from tests.support.backends import Backend
from tests.support.memory import MEGABYTE, run_capped
from tests.support.references import expect
from tests.support.references.expected import Refused, Unspecified, is_float, working_type
from tests.support.references.segments import TooBig
from tests.support.samples import ELEMENTWISE, OPERATORS
from tests.support.sessions import RUNTIME_ERRORS, element_type

KINDS = {float: "float", int: "int", str: "choice"}
LONG_RUN_SECONDS = 20 * 60


def fits_its_schema(call):
    schema, own_type = SCHEMAS[call.op], element_type(call.inputs[0].dtype)

    def fits(formal, array):
        if array is None:
            return formal.optional
        return element_type(array.dtype) in ([own_type] if formal.has_own_type else formal.types)

    inputs_fit = all(map(fits, schema.inputs_for(len(call.inputs)), call.inputs))
    kinds = {attribute.name: attribute.kind for attribute in schema.attributes}
    attributes_fit = all(kinds[name] == KINDS[type(x)] for name, x in call.attributes.items())
    return own_type in schema.types and inputs_fit and attributes_fit


def has_no_limit(call):
    """An infinite dy, angle or scale may meet a zero, and the contract leaves that open."""
    if call.op.startswith("Snake"):
        factors = call.inputs[call.op == "Snake" :]
        if call.op == "SnakeGrad":  # the angle counts as rounded, so it may overflow
            x, alpha = (array.astype(working_type(array.dtype)) for array in call.inputs[1:3])
            with np.errstate(all="ignore"):
                factors = [*factors, x * alpha]
    else:
        factors = call.inputs[:1] if call.op.endswith("Grad") else []
    return any(x is not None and is_float(x.dtype) and np.isinf(x).any() for x in factors)


def verdict(call):
    """What the contract asks of this call."""
    if not fits_its_schema(call):
        return "refused"
    try:
        expect(call.op, *call.inputs, **call.attributes)
    except Refused:
        return "refused"
    except Unspecified:
        return "either"
    except TooBig:
        return "too big"
    return "either" if has_no_limit(call) else "answered"


def check_outcome(backend, call):
    wanted = verdict(call)
    if wanted == "too big" and backend.library:
        return wanted  # under a sanitizer, an allocation that fails ends the process
    # The reference stops at what is unspecified, so such a call may ask for any amount too.
    capped = wanted in ("too big", "either") and not backend.library
    try:
        outputs = run_capped(backend, call, 64 * MEGABYTE) if capped else call.run(backend)
    except RUNTIME_ERRORS as error:
        assert wanted != "answered", f"{call} is valid, but gave: {error}"
        assert call.op in str(error), f"the error for {call} does not name it: {error}"
    else:
        assert wanted != "refused", f"{call} must be refused"
        if wanted == "answered":
            call.check_outputs(outputs)
    return wanted


@pytest.mark.parametrize("op", OPERATORS)
def test_random_calls(cpu, op):
    seeds = range(30 if op in ELEMENTWISE else 300)
    assert "answered" in [check_outcome(cpu, random_call(op, seed)) for seed in seeds]


def check_random_layout(backend, seed):
    """Most mutated calls are small or invalid. These reach the strategies for large inputs."""
    op = SEGMENT_OPERATORS[seed % len(SEGMENT_OPERATORS)]
    pattern = ID_PATTERNS[seed % len(ID_PATTERNS)]
    segment_call(op, pattern, random_layout(seed), seed).check_on_threads(backend)


@pytest.mark.parametrize("seed", range(36))
def test_random_layouts(cpu, seed):
    check_random_layout(cpu, seed)


@pytest.mark.slow
def test_random_calls_for_twenty_minutes():
    backends = [Backend(name) for name in describe()["instruction_sets"]]
    outcomes, end = Counter(), time.monotonic() + LONG_RUN_SECONDS
    for seed in itertools.count(1000):
        backend = random.Random(seed).choice(backends)
        for op in [ELEMENTWISE[seed % len(ELEMENTWISE)], *set(OPERATORS) - set(ELEMENTWISE)]:
            outcomes[check_outcome(backend, random_call(op, seed))] += 1
        check_random_layout(backend, seed)
        outcomes["layouts"] += 1
        if time.monotonic() > end:
            break
    print(dict(outcomes))
    assert outcomes["answered"] and outcomes["refused"]
