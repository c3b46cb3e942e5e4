"""A C++ program, with no Python in it, loads the library and runs a model."""

import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper

import ort_ext
from ort_ext import ops
from tests.support.sessions import bare_model, value_info


def build_host(folder):
    # The Python wheel holds the runtime's C library too, but not under the name that loaders seek.
    (runtime,) = Path(ort.__file__).parent.glob("capi/libonnxruntime.so.*")
    link = folder / "libonnxruntime.so.1"
    link.symlink_to(runtime)
    source, build = Path(__file__).parent, folder / "build"
    subprocess.run(["cmake", "-S", source, "-B", build, f"-DRUNTIME_LIBRARY={link}"], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    return build / "host"


def test_a_cpp_host_runs_a_model(tmp_path):
    x, y = (value_info(name, np.float32, ["N"]) for name in "xy")
    graph = helper.make_graph([ops.lisht("x", "y")], "graph", [x], [y])
    onnx.save(bare_model(graph), tmp_path / "model.onnx")
    numbers = np.array([-2, 0, 0.5, 3])
    arguments = ort_ext.get_library_path(), tmp_path / "model.onnx", *map(str, numbers)
    printed = subprocess.check_output([build_host(tmp_path), *arguments], text=True)
    np.testing.assert_allclose(np.float64(printed.split()), numbers * np.tanh(numbers), rtol=1e-6)
