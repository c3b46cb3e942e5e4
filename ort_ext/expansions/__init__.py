"""Each operator written in standard ONNX, so that a model also runs without the library."""

from ort_ext.expansions.attach import attach_functions, detach_functions

__all__ = ["attach_functions", "detach_functions"]
