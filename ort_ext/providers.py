"""Which execution providers a session gets, and why CUDA is or is not among them."""

from importlib import metadata

import onnxruntime as ort

from ort_ext.library import describe

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"

_INSTALL_GPU_RUNTIME = (
    'pip uninstall -y onnxruntime onnxruntime-gpu && pip install "onnxruntime-gpu[cuda,cudnn]"'
)
_CLASH = f"onnxruntime is installed over onnxruntime-gpu; to mend it, run: {_INSTALL_GPU_RUNTIME}"


def _gpu_runtime_is_overwritten() -> bool:
    """Both wheels install into one folder, and the last one wins."""
    installed = any(metadata.distributions(name="onnxruntime-gpu"))
    return installed and CUDA not in ort.get_available_providers()


def default_providers() -> list[str]:
    """CUDA and then the CPU if the runtime offers CUDA, else the CPU alone.

    Raises RuntimeError if the CPU wheel of the runtime has overwritten the GPU one.
    """
    if _gpu_runtime_is_overwritten():
        raise RuntimeError(f'{_CLASH}\nTo run on the CPU instead, pass providers=["{CPU}"].')
    return [CUDA, CPU] if CUDA in ort.get_available_providers() else [CPU]


def cuda_status() -> str:
    """One line: that our CUDA kernels are in use, or why not and how to mend it."""
    state = describe()["cuda"]
    if _gpu_runtime_is_overwritten():
        reason = _CLASH
    elif not state["built"]:
        reason = "built without nvcc; put nvcc 13 or later on PATH and reinstall ort-ext"
    elif not state["driver"]:
        reason = "no NVIDIA driver was found"
    elif state["error"]:
        reason = f"the NVIDIA driver says: {state['error']}"
    elif CUDA not in ort.get_available_providers():
        reason = f"this onnxruntime is for the CPU only; to replace it, run: {_INSTALL_GPU_RUNTIME}"
    else:
        oldest = min(state["architectures"])
        names = [gpu["name"] for gpu in state["devices"] if gpu["architecture"] >= oldest]
        if names:
            return f"in use on {', '.join(names)}"
        reason = f"the kernels need compute capability {oldest / 10} or later"
    return f"not in use: {reason}"
