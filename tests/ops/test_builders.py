"""The builders in ort_ext.ops, and the presets with TensorFlow's names."""

import re

import numpy as np
import pytest

from ort_ext import ops
from ort_ext.schema import DOMAIN, SCHEMAS
from tests.support.conformance import CASES
from tests.support.samples import OPERATORS, sample
from tests.support.sessions import RUNTIME_ERRORS, bare_model, feeds_of, node_graph, run

PRESETS = [
    *(f"segment_{name}" for name in ("sum", "prod", "min", "max", "mean")),
    *(f"unsorted_segment_{name}" for name in ("sum", "prod", "min", "max", "mean", "sqrt_n")),
    *(f"sparse_segment_{name}" for name in ("sum", "mean", "sqrt_n")),
]


def snake_case(name):
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


def run_in_place_of_its_node(backend, node, call):
    graph = node_graph(call.op, call.inputs, {})
    graph.node[0].CopyFrom(node)
    return run(backend.session(bare_model(graph)), feeds_of(call.inputs))


@pytest.mark.parametrize("op", OPERATORS)
def test_builder_wires_inputs_outputs_and_attributes(cpu, op):
    call, schema = sample(op), SCHEMAS[op]
    given = list(feeds_of(call.inputs))
    names = list(zip(schema.inputs, [given] if schema.inputs[0].variadic else given, strict=True))
    keywords = {"k": "k_input"}  # InTopK has an attribute of the same name
    node = getattr(ops, snake_case(op))(
        *(name for formal, name in names if not formal.optional),
        *(f"out{i}" for i in range(len(schema.outputs))),
        **{
            keywords.get(formal.name, formal.name): name
            for formal, name in names
            if formal.optional
        },
        **call.attributes,
        name="a name",
    )
    assert (node.domain, node.op_type, node.name) == (DOMAIN, op, "a name")
    call.check_outputs(run_in_place_of_its_node(cpu, node, call))


def test_omitted_inputs_keep_the_later_ones_in_place():
    assert ops.segment_reduce("x", "ids", "y", weights="w").input == ["x", "ids", "", "", "w"]
    assert ops.segment_reduce("x", "ids", "y").input == ["x", "ids"]


@pytest.mark.parametrize("count", [0, 5, np.array([0, 1])], ids=repr)
def test_a_value_is_not_taken_for_a_tensors_name(count):
    with pytest.raises(ValueError, match=r"num_segments is .*, but must be a tensor's name"):
        ops.segment_reduce("x", "ids", "y", num_segments=count)


@pytest.mark.parametrize("features", ["x", [], ["x", ""]])
def test_a_variadic_input_takes_a_list_of_names(features):
    with pytest.raises(ValueError, match="PairwiseDot: features is"):
        ops.pairwise_dot(features, "y")


def test_a_whole_number_serves_as_a_float_attribute(cpu):
    call = sample("Elu")
    call.attributes = {"alpha": 2}
    call.check_outputs(run_in_place_of_its_node(cpu, ops.elu("in0", "out0", alpha=2), call))


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_gives_the_answers_of_its_tensorflow_namesake(cpu, preset):
    cases = [
        case
        for case in CASES
        if snake_case(case.name.split("/")[0].removesuffix("WithNumSegments")) == preset
    ]
    assert cases
    builder = getattr(ops, preset)
    for case in cases:
        if preset.startswith("sparse"):
            count = None if case.inputs[2] is None else "in2"
            node = builder("in0", "in3", "in1", "out0", num_segments=count)
        else:
            node = builder(*feeds_of(case.inputs), "out0")
        if case.is_error:
            with pytest.raises(RUNTIME_ERRORS, match="SegmentReduce: "):
                run_in_place_of_its_node(cpu, node, case)
        else:
            case.check(run_in_place_of_its_node(cpu, node, case))
