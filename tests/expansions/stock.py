"""Running one node's body, in a runtime that has not loaded the library."""

from onnx import helper

from ort_ext import make_model
from tests.support.sessions import feeds_of, node_graph, run, stock_session


def portable_model(op, inputs, attributes, opset=21, shapes=False):
    graph = node_graph(op, inputs, attributes, shapes)
    return make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


def run_body(op, *inputs, **attributes):
    return run(stock_session(portable_model(op, inputs, attributes)), feeds_of(inputs))
