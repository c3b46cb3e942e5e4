"""Builders that return a `NodeProto`, as `onnx.helper.make_node` does.

Required inputs and then outputs are positional; optional inputs and attributes are keywords.
"""

from ort_ext.ops.builders import *  # noqa: F403
from ort_ext.ops.presets import *  # noqa: F403
