"""One call from a model to a running session."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime

from ort_ext.library import register
from ort_ext.providers import default_providers
from ort_ext.rewrite import files, rewrite_loaded

Providers = Sequence[str | tuple[str, dict[str, Any]]]

_EXTENSIONS_DOMAINS = frozenset(["ai.onnx.contrib", "com.microsoft.extensions"])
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
    providers = default_providers() if providers is None else providers
    given = loaded = files.load(model)
    if optimize:
        loaded, report = rewrite_loaded(given)
        report.warn_of_faults()
    options = register(options)
    extensions = _extension_operators(loaded.proto)

    def start(source: str | bytes) -> onnxruntime.InferenceSession:
        try:
            return onnxruntime.InferenceSession(source, options, providers)
        except Exception as error:  # The runtime's exceptions share no narrower base.
            # Registering that library twice breaks the options, and only a load can tell.
            if not extensions or "is not a registered" not in str(error):
                raise
        options.register_custom_ops_library(_extensions_library(extensions))
        return onnxruntime.InferenceSession(source, options, providers)

    if loaded is given and isinstance(model, str | os.PathLike):
        del given, loaded  # The runtime is about to make its own copy of the weights.
        return start(os.fspath(model))
    del given
    if loaded.folder is not None and files.weight_files(loaded):
        options.add_session_config_entry(_WEIGHTS_FOLDER, str(loaded.folder))
    if (content := files.serialize(loaded.proto)) is not None:
        del loaded
        return start(content)
    # The runtime takes a model over 2 GiB only with its weights in a file.
    with tempfile.TemporaryDirectory(prefix="ort-ext-") as folder:
        path = Path(folder, "model.onnx")
        ir.save(files.to_ir(loaded), path, external_data="weights", size_threshold_bytes=1024)
        del loaded
        return start(str(path))


def _extension_operators(model: onnx.ModelProto) -> set[str]:
    nodes = (node for graph in files.graphs(model) for node in graph.node)
    return {node.op_type for node in nodes if node.domain in _EXTENSIONS_DOMAINS}


def _extensions_library(operators: set[str]) -> str:
    try:
        import onnxruntime_extensions
    except ImportError as error:
        raise ImportError(
            f"This model uses {', '.join(sorted(operators))} from onnxruntime-extensions. "
            'Install it with: pip install "ort-ext[extensions]"'
        ) from error
    return str(onnxruntime_extensions.get_library_path())
