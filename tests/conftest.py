"""Options, markers and the fixtures that choose where kernels run."""

import os
from functools import cache

import onnxruntime
import pytest
from hypothesis import HealthCheck, settings

from ort_ext.library import describe
from ort_ext.providers import cuda_status
from tests.support.backends import CUDA, GPUS, Backend

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")

MARKERS = [
    "frameworks: needs torch, PyG, TensorFlow or onnxruntime-extensions",
    "large: big inputs, too slow for an emulated build",
    "slow: takes minutes or many gigabytes, and runs only when -m names it",
]
shared_backend, shared_cuda_status = cache(Backend), cache(cuda_status)


def pytest_addoption(parser):
    parser.addoption(
        "--library",
        type=os.path.abspath,
        help="test this build of the library, once, in place of the installed one",
    )


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    if "cuda" in os.path.basename(library := config.getoption("--library") or ""):
        GPUS.append(Backend(library=library))
    elif CUDA in onnxruntime.get_available_providers() and not cuda_status().startswith("not"):
        GPUS.append(Backend(provider=CUDA))


def pytest_collection_modifyitems(config, items):
    if "slow" not in config.option.markexpr:
        for item in items:
            if item.get_closest_marker("slow"):
                item.add_marker(pytest.mark.skip(reason="runs with -m slow"))


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc):
    """Varies the back end fastest, so that a test's last reference can serve them all."""
    if "backend" in metafunc.fixturenames:
        other_build = metafunc.config.getoption("--library")
        names = ["library"] if other_build else [*describe()["instruction_sets"], "cuda"]
        metafunc.parametrize("backend", names, indirect=True)


@pytest.fixture
def backend(request):
    """Each instruction set of this machine and the GPU, or else the build given by --library."""
    if request.param == "library":
        return request.getfixturevalue("cpu")
    if request.param != "cuda":
        return shared_backend(instruction_set=request.param)
    if shared_cuda_status().startswith("not"):
        pytest.skip(f"CUDA is {shared_cuda_status()}")
    return shared_backend(provider=CUDA)


@pytest.fixture(scope="session")
def cpu(request):
    """The default CPU kernels, for tests that no instruction set can change."""
    return Backend(library=request.config.getoption("--library"))
