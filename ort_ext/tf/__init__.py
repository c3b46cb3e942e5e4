"""Conversion from TensorFlow, through tf2onnx."""

from importlib.util import find_spec

for _package in ("tensorflow", "tf2onnx"):
    if not find_spec(_package):
        raise ModuleNotFoundError(
            f"ort_ext.tf needs {_package}: pip install 'ort-ext[tensorflow]'", name=_package
        )

from ort_ext.tf.converter import ConversionError, convert  # noqa: E402

__all__ = ["ConversionError", "convert"]
