"""Which execution providers a session gets, and why CUDA is or is not among them."""

import contextlib
import functools
import sys
from importlib import metadata

import onnxruntime
from onnx import TensorProto, helper

from ort_ext.library import describe

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"

_GPU_WHEEL = "onnxruntime-gpu"
_REINSTALL = f'pip uninstall -y onnxruntime {_GPU_WHEEL} && pip install "{_GPU_WHEEL}[cuda,cudnn]"'
_CLASH = f"onnxruntime is installed over {_GPU_WHEEL}; to mend it, run: {_REINSTALL}"


@functools.cache
def _load_nvidia_libraries() -> None:
    """The runtime does not look by itself for those that pip installed."""
    with contextlib.redirect_stdout(sys.stderr):
        onnxruntime.preload_dlls()


def _runtime_offers_cuda() -> bool:
    if onnxruntime.package_name == _GPU_WHEEL:
        _load_nvidia_libraries()
    return CUDA in onnxruntime.get_available_providers()


@functools.cache
def _is_installed(wheel: str, path: tuple[str, ...]) -> bool:
    """Looking takes as long as loading a small model."""
    return any(metadata.distributions(name=wheel, path=list(path)))


def _gpu_wheel_is_overwritten() -> bool:
    """Both wheels install into one folder, and the last one wins."""
    installed = _is_installed(_GPU_WHEEL, tuple(sys.path))
    return installed and onnxruntime.package_name != _GPU_WHEEL and not _runtime_offers_cuda()


def _cuda_provider_starts() -> bool:
    """The runtime offers it even if its libraries are missing, and then falls back to the CPU."""
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "probe", [x], [y])
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 18)])
    with contextlib.redirect_stdout(sys.stderr):
        session = onnxruntime.InferenceSession(model.SerializeToString(), providers=[CUDA, CPU])
    return CUDA in session.get_providers()


def default_providers() -> list[str]:
    """Return CUDA and then the CPU if the runtime offers CUDA, else the CPU alone.

    Raises:
        RuntimeError: The runtime's CPU wheel has overwritten its GPU wheel.
    """
    if _gpu_wheel_is_overwritten():
        raise RuntimeError(f'{_CLASH}\nTo run on the CPU instead, pass providers=["{CPU}"].')
    return [CUDA, CPU] if _runtime_offers_cuda() else [CPU]


def cuda_status() -> str:
    """Return one line: that our CUDA kernels are in use, or why not and how to mend it."""
    state = describe()["cuda"]
    if _gpu_wheel_is_overwritten():
        reason = _CLASH
    elif not state["built"]:
        reason = "built without nvcc; put nvcc 13 or later on PATH and reinstall ort-ext"
    elif not state["driver"]:
        reason = "no driver was found; a GPU needs NVIDIA's driver 580 or later"
    elif state["error"]:
        reason = f"the NVIDIA driver says: {state['error']}"
    elif not state["fits_device"]:
        gpu, built = state["devices"][0], (str(code / 10) for code in state["architectures"])
        reason = (
            f"{gpu['name']} has compute capability {gpu['architecture'] / 10}, "
            f"but the kernels are built for {', '.join(built)}"
        )
    elif not _runtime_offers_cuda():
        reason = f"this onnxruntime does not offer {CUDA}; to replace it, run: {_REINSTALL}"
    elif not _cuda_provider_starts():
        reason = f"onnxruntime cannot start {CUDA}; to get its libraries, run: {_REINSTALL}"
    else:
        return f"in use on {state['devices'][0]['name']}"
    return f"not in use: {reason}"
