import pytest

from tests.support.backends import CPU


@pytest.fixture
def backend(backend):
    if backend.provider != CPU:
        pytest.skip("RowProgram has no CUDA kernel")
    return backend
