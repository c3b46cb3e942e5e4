"""Random calls of any operator: its sample, changed in ways that its schema suggests."""

import random

import numpy as np

from ort_ext.schema import HINTS, SCHEMAS
from tests.support.references.expected import is_float
from tests.support.samples import sample
from tests.support.sessions import FLOATS, INTEGERS, element_type

ALL_TYPES = [*FLOATS, *INTEGERS, np.dtype(bool)]
EXTREME_INTEGERS = [0, 1, 2, 23, 1000, 2**31 - 2, 2**31 - 1, 2**31, 2**32, 2**62, 2**63 - 1]
EXTREME_FLOATS = [0.0, 0.25, 1.0, 7.0, 1e-20, 1e20, np.inf, np.nan]


def _extreme_integer(draw):
    value = draw.choice(EXTREME_INTEGERS)
    return draw.choice([value, value, ~value])


def _position(draw, call):
    return draw.choice([i for i, array in enumerate(call.inputs) if array is not None])


def _refill(array, shape):
    return np.resize(array, shape) if np.prod(shape) else np.zeros(shape, array.dtype)


def _other_shape(draw, shape):
    shape, size = list(shape), draw.choice([0, 1, 1, 2, 3, 5, 17])
    at = draw.randrange(len(shape) + 1)
    match draw.randrange(5):
        case 0:
            shape.insert(at, size)
        case 1:
            del shape[at : at + 1]
        case 2:
            shape[at : at + 1] = [size]
        case 3:
            shape = shape[:at]
        case 4:  # holds nothing, but a loop over its other axis would never end
            shape = draw.sample([0, draw.choice([2**31, 2**40])], 2)
    return shape


def reshape_one(draw, call):
    at = _position(draw, call)
    if max(call.inputs[at].shape, default=0) < 2**31:
        call.inputs[at] = _refill(call.inputs[at], _other_shape(draw, call.inputs[at].shape))


def reshape_alike(draw, call):
    """Changes every input of one shape together, which often leaves the call valid."""
    old = call.inputs[_position(draw, call)].shape
    if max(old, default=0) < 2**31:
        new = _other_shape(draw, old)
        call.inputs = [x if x is None or x.shape != old else _refill(x, new) for x in call.inputs]


def _cast(array, dtype):
    return array.astype(np.float64 if is_float(array.dtype) else array.dtype).astype(dtype)


def retype_one(draw, call):
    at = _position(draw, call)
    allowed = SCHEMAS[call.op].inputs_for(len(call.inputs))[at].types
    types = [t for t in ALL_TYPES if element_type(t) in allowed and draw.random() < 0.7]
    call.inputs[at] = _cast(call.inputs[at], draw.choice(types or ALL_TYPES))


def retype_alike(draw, call):
    old, new = call.inputs[0].dtype, draw.choice(ALL_TYPES)
    call.inputs = [x if x is None or x.dtype != old else _cast(x, new) for x in call.inputs]


def omit_an_input(draw, call):
    at = _position(draw, call)
    if at > 0:
        call.inputs[at] = None


def plant_an_extreme_value(draw, call):
    at = _position(draw, call)
    array = call.inputs[at] = call.inputs[at].copy()
    if array.size:
        value = draw.choice([0, np.inf, -np.inf, np.nan])
        value = value if is_float(array.dtype) else _extreme_integer(draw)
        array.reshape(-1)[draw.randrange(array.size)] = np.array(value).astype(array.dtype)


def set_an_attribute(draw, call):
    for attribute in SCHEMAS[call.op].attributes:
        if attribute.name in HINTS or draw.random() < 0.5:
            continue
        kind = attribute.kind if draw.random() < 0.95 else draw.choice(["float", "int", "choice"])
        if kind == "float":
            value = draw.choice(EXTREME_FLOATS) * draw.choice([1, 1, -1])
        elif kind == "int":
            value = draw.choice([draw.randint(-3, 3), draw.randint(0, 1), _extreme_integer(draw)])
        else:
            value = draw.choice([*attribute.choices * 6, "", "Sum", "%s%n {} é"])
        call.attributes[attribute.name] = value


def drop_the_attributes(_, call):
    call.attributes.clear()


MUTATIONS = {
    reshape_one: 3,
    reshape_alike: 4,
    retype_one: 2,
    retype_alike: 1,
    omit_an_input: 2,
    plant_an_extreme_value: 5,
    set_an_attribute: 5,
    drop_the_attributes: 0.3,
}


@np.errstate(all="ignore")
def random_call(op, seed):
    draw = random.Random(f"{op} {seed}")
    rows = draw.choices([2, 7, 40, 600, 9000], [10, 20, 10, 2, 0.3])[0]
    call = sample(op, draw.choice(FLOATS), rows, seed)
    for mutate in draw.choices(list(MUTATIONS), list(MUTATIONS.values()), k=draw.randint(1, 4)):
        mutate(draw, call)
    return call
