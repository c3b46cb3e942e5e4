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
from google.protobuf.message import EncodeError  # type: ignore[import-untyped, unused-ignore]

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
    register_extensions(options, loaded.proto)
    if loaded is given and isinstance(model, str | os.PathLike):
        del given, loaded
        return onnxruntime.InferenceSession(os.fspath(model), options, providers)
    del given
    if loaded.folder is not None and files.weight_files(loaded):
        options.add_session_config_entry(_WEIGHTS_FOLDER, str(loaded.folder))
    try:
        content = loaded.proto.SerializeToString()
    except (EncodeError, ValueError):
        content = None
    if content is None or len(content) > onnx.checker.MAXIMUM_PROTOBUF:
        del content
        return _session_from_disk(loaded, options, providers)
    del loaded  # The runtime is about to make its own copy of the weights.
    return onnxruntime.InferenceSession(content, options, providers)


def _session_from_disk(
    loaded: files.Loaded, options: onnxruntime.SessionOptions, providers: Providers
) -> onnxruntime.InferenceSession:
    """The runtime takes a model over 2 GiB only with its weights in a file."""
    with tempfile.TemporaryDirectory(prefix="ort-ext-") as folder:
        path = Path(folder, "model.onnx")
        ir.save(files.to_ir(loaded), path, external_data="weights", size_threshold_bytes=1024)
        return onnxruntime.InferenceSession(str(path), options, providers)


def register_extensions(options: onnxruntime.SessionOptions, model: onnx.ModelProto) -> None:
    """Registers onnxruntime-extensions, if `model` has one of its operators."""
    local = {(function.domain, function.name) for function in model.functions}
    needed = {
        node.op_type
        for graph in files.graphs(model)
        for node in graph.node
        if node.domain in _EXTENSIONS_DOMAINS and (node.domain, node.op_type) not in local
    }
    if not needed:
        return
    try:
        import onnxruntime_extensions
    except ImportError as error:
        raise ImportError(
            f"This model uses {', '.join(sorted(needed))} from onnxruntime-extensions. "
            'Install it with: pip install "ort-ext[extensions]"'
        ) from error
    try:
        options.register_custom_ops_library(onnxruntime_extensions.get_library_path())
    except Exception as error:  # The runtime's exceptions share no narrower base.
        if "already" not in str(error):
            raise
