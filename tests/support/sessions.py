"""Building one-node models and running any model on NumPy arrays, bfloat16 included."""

import ml_dtypes
import numpy as np
import onnxruntime as ort
from onnx import helper, inliner
from onnxruntime.capi import onnxruntime_pybind11_state as runtime_state
from packaging.version import Version

from ort_ext.commands.comparison import run_on_numbers

run = run_on_numbers

DOMAIN = "ai.ort_ext"
HALVES = [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)]
FLOATS = [*HALVES, np.dtype(np.float32), np.dtype(np.float64)]
INDEX_TYPES = [np.dtype(np.int32), np.dtype(np.int64)]
INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]

# The runtime's exceptions share no base class but Exception.
RUNTIME_ERRORS = (
    RuntimeError,
    runtime_state.Fail,
    runtime_state.InvalidArgument,
    runtime_state.InvalidGraph,
    runtime_state.NotImplemented,
    runtime_state.RuntimeException,
)


def element_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def value_info(name, dtype, shape=None):
    return helper.make_tensor_value_info(name, element_type(dtype), shape)


def output_types(op, first_input):
    """The types of `op`'s outputs, given that of its first input."""
    if op == "RationalTanh" and first_input in INTEGERS:
        return [np.float32]
    return {
        "SortSegments": [np.int32, np.int64],
        "QuantizedBag": [np.float32],
        "RepeatIndices": [np.int64],
        "Neighbours": [np.int64] * 2,
        "FarthestPoints": [np.int64],
        "SearchSorted": [np.int64],
        "InTopK": [np.bool_],
        "QuantizedAdd": [np.int32, np.float32, np.float32],
        "GroupByWindow": [np.int64] * 3,
    }.get(op, [first_input])


def feeds_of(inputs):
    """Names a list of arrays as `node_graph` does."""
    return {f"in{i}": array for i, array in enumerate(inputs) if array is not None}


def node_graph(op, inputs, attributes, shapes=True):
    """A graph of one node of ours, typed for `inputs`, where None is an omitted input.

    With `shapes` false the inputs have unknown rank, so the graph takes arrays of any shape.
    """
    declared = [
        value_info(name, array.dtype, array.shape if shapes else None)
        for name, array in feeds_of(inputs).items()
    ]
    outputs = [
        value_info(f"out{i}", dtype) for i, dtype in enumerate(output_types(op, inputs[0].dtype))
    ]
    names = ["" if array is None else f"in{i}" for i, array in enumerate(inputs)]
    node = helper.make_node(op, names, [out.name for out in outputs], domain=DOMAIN, **attributes)
    return helper.make_graph([node], "graph", declared, outputs)


def bare_model(graph, opset=21):
    """A model with no fallback functions, so that nothing but our kernels can run our nodes."""
    imports = [helper.make_opsetid("", opset), helper.make_opsetid(DOMAIN, 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


def session_options(threads=1):
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.log_severity_level = 4  # errors arrive as exceptions
    return options


def stock_session(model):
    """A session without our library, on one thread since stock scatters race on more."""
    if Version(ort.__version__) < Version("1.27"):  # cannot tell a function's overloads apart
        model = inliner.inline_local_functions(model)
    return ort.InferenceSession(
        model.SerializeToString(), session_options(), providers=["CPUExecutionProvider"]
    )
