"""The choice of providers, and what `ort-ext info` says about CUDA."""

import os
import subprocess
import sys

import onnxruntime
import pytest

import ort_ext
from ort_ext import providers
from ort_ext.library import describe
from ort_ext.providers import CPU, CUDA, cuda_status, default_providers
from tests.support.samples import sample
from tests.support.sessions import bare_model, feeds_of, node_graph, run

WORKING = {
    "built": True,
    "architectures": [75, 90],
    "driver": 13000,
    "devices": [{"name": "H100", "architecture": 90}],
    "fits_device": True,
    "error": None,
}


@pytest.fixture
def offer(monkeypatch):
    """Makes the runtime the CPU wheel, with these providers."""

    def set_providers(*offered):
        monkeypatch.setattr(onnxruntime, "package_name", "onnxruntime")
        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: list(offered))

    return set_providers


@pytest.fixture
def overwritten_gpu_wheel(offer, tmp_path, monkeypatch):
    record = tmp_path / "onnxruntime_gpu-1.32.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: onnxruntime-gpu\nVersion: 1.32.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    offer(CPU)


@pytest.fixture
def no_gpu_wheel(monkeypatch):
    monkeypatch.setattr(providers, "_GPU_WHEEL", "a-wheel-that-is-not-installed")


@pytest.mark.usefixtures("no_gpu_wheel")
def test_cuda_comes_first_when_it_is_offered(offer):
    offer("TensorrtExecutionProvider", CUDA, CPU)
    assert default_providers() == [CUDA, CPU]
    offer("AzureExecutionProvider", CPU)
    assert default_providers() == [CPU]


@pytest.mark.usefixtures("overwritten_gpu_wheel")
def test_the_clash_of_wheels_never_means_a_silent_run_on_the_cpu():
    call = sample("Lisht")
    model = bare_model(node_graph(call.op, call.inputs, {}))
    with pytest.raises(RuntimeError, match=r"installed over onnxruntime-gpu.*pip uninstall"):
        ort_ext.create_session(model)
    assert "installed over onnxruntime-gpu" in cuda_status()
    call.check_outputs(run(ort_ext.create_session(model, providers=[CPU]), feeds_of(call.inputs)))


@pytest.mark.usefixtures("no_gpu_wheel")
@pytest.mark.parametrize(
    ("state", "offered", "starts", "expected"),
    [
        ({"built": False}, [CUDA], True, "not in use: built without nvcc"),
        ({"driver": 0, "error": "too old"}, [CUDA], True, "not in use: no driver"),
        ({"error": "no device"}, [CUDA], True, "not in use: the NVIDIA driver says: no device"),
        ({"fits_device": False}, [CUDA], True, "not in use: H100 has compute capability 9.0"),
        ({}, [], True, "not in use: this onnxruntime does not offer"),
        ({}, [CUDA], False, "not in use: onnxruntime cannot start"),
        ({}, [CUDA], True, "in use on H100"),
    ],
)
def test_status_names_the_first_obstacle(monkeypatch, offer, state, offered, starts, expected):
    offer(*offered, CPU)
    monkeypatch.setattr(providers, "describe", lambda: {"cuda": WORKING | state})
    monkeypatch.setattr(providers, "_cuda_provider_starts", lambda: starts)
    assert cuda_status().startswith(expected)


@pytest.mark.skipif(CUDA in onnxruntime.get_available_providers(), reason="needs the CPU wheel")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_fall_back_to_the_cpu_is_noticed():
    assert not providers._cuda_provider_starts()


def test_every_operator_has_a_cuda_kernel():
    description = describe()
    if not description["cuda"]["built"]:
        pytest.skip("built without nvcc")
    assert set(description["cuda"]) == set(WORKING)
    for name, operator in description["operators"].items():
        assert operator["providers"] == [CPU, CUDA], name


@pytest.mark.parametrize("fault", ["", "driver", "card"])
def test_library_offers_no_kernel_that_this_machine_cannot_run(request, fault):
    """The runtime then gives the node to the CPU. The emulated build has no CPU kernels."""
    library = request.config.getoption("--library") or ""
    if "cuda_host" not in library:
        pytest.skip("needs the emulated GPU")
    code = f"""if True:
        from tests.support.backends import Backend
        from tests.support.samples import sample
        sample("Lisht").check(Backend(library={library!r}))"""
    environment = os.environ | {"ORT_EXT_EMULATED_FAULT": fault}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert (result.returncode != 0, b"NOT_IMPLEMENTED" in result.stderr) == (bool(fault),) * 2
