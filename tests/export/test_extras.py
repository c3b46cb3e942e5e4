"""Without a framework, its bridge names the extra to install."""

import importlib
import sys

import pytest


@pytest.mark.parametrize(
    ("bridge", "package", "extra"),
    [
        ("torch", "torch", "torch"),
        ("torch", "onnxscript", "torch"),
        ("tf", "tensorflow", "tensorflow"),
        ("tf", "tf2onnx", "tensorflow"),
    ],
)
def test_a_missing_framework_names_its_extra(monkeypatch, bridge, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"ort_ext.{bridge}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=rf"pip install 'ort-ext\[{extra}\]'"):
        importlib.import_module(f"ort_ext.{bridge}")
