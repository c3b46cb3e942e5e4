"""One call from a model to a running session."""

from __future__ import annotations

import functools
import os
import re
import tempfile
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import onnxruntime

from ort_ext.library import register
from ort_ext.providers import default_providers
from ort_ext.rewrite import files, rewrite_loaded

Providers = Sequence[str | tuple[str, dict[str, Any]]]

_MISSING_EXTENSION = re.compile(
    r"(ai\.onnx\.contrib|com\.microsoft\.extensions):(?P<operator>\w+)\S* is not a registered"
)
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


def create_session(
    model: files.ModelSource,
    options: onnxruntime.SessionOptions | None = None,
    providers: Providers | None = None,
    optimize: bool = True,
) -> onnxruntime.InferenceSession:
    """Optimizes `model`, registers the libraries that it needs, and returns a plain session.

    Args:
        model: A ModelProto, which is not modified, or its bytes, or a path.
        options: The libraries are registered into these.
        providers: By default CUDA and then the CPU if the runtime offers CUDA, else the CPU.
        optimize: False runs the model as it is.

    Warns:
        ExportFaultWarning: The model bears the mark of an exporter's known fault.
    """
    if isinstance(providers, str):
        raise TypeError(f"providers must be a list, such as [{providers!r}]")
    are_callers_options = options is not None
    options = register(options)
    start = functools.partial(
        _start, options=options, providers=default_providers() if providers is None else providers
    )
    path = os.fspath(model) if isinstance(model, str | os.PathLike) else None
    if path is not None and not optimize:
        return start(path)
    loaded = files.load(model)
    if optimize:
        loaded, report = rewrite_loaded(loaded)
        report.warn_of_faults()
        if path is not None and not report.replaced:
            del loaded  # The runtime is about to make its own copy of the weights.
            return start(path)
    folder = loaded.folder if files.weight_files(loaded) else None
    if (content := files.serialize(loaded.proto)) is not None:
        del loaded
        if folder is None:
            return start(content)
        options.add_session_config_entry(_WEIGHTS_FOLDER, str(folder))
        try:
            return start(content)
        finally:
            # Left there, it would give this model's weights to the caller's next model.
            if are_callers_options:
                options.add_session_config_entry(_WEIGHTS_FOLDER, "")
    # The runtime takes a model over 2 GiB only with its weights in a file.
    with tempfile.TemporaryDirectory(prefix="ort-ext-") as temporary:
        path = os.path.join(temporary, "model.onnx")
        ir.save(files.to_ir(loaded), path, external_data="weights", size_threshold_bytes=1024)
        del loaded
        return start(path)


def _start(
    model: str | bytes, options: onnxruntime.SessionOptions, providers: Providers
) -> onnxruntime.InferenceSession:
    try:
        return onnxruntime.InferenceSession(model, options, providers)
    except Exception as error:  # The runtime's exceptions share no narrower base.
        # Registering that library twice breaks the options, and only a load can tell if it is.
        if (missing := _MISSING_EXTENSION.search(str(error))) is None:
            raise
    try:
        import onnxruntime_extensions
    except ImportError as error:
        raise ImportError(
            f"This model uses {missing['operator']} from onnxruntime-extensions. "
            'Install it with: pip install "ort-ext[extensions]"'
        ) from error
    options.register_custom_ops_library(onnxruntime_extensions.get_library_path())
    return onnxruntime.InferenceSession(model, options, providers)
