"""One call from a model to a running session."""

from __future__ import annotations

import contextlib
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as runtime_errors

from ort_ext.library import checked, register
from ort_ext.options import reading_weights_from, replaced_initializers
from ort_ext.providers import CPU, CUDA, default_providers
from ort_ext.rewrite import files
from ort_ext.rewrite.conversion import to_ir
from ort_ext.rewrite.engine import Optimizer
from ort_ext.rewrite.outline import Outline
from ort_ext.rewrite.passes import Mend
from ort_ext.rewrite.report import Report
from ort_ext.rewrite.targets import TargetName
from ort_ext.rewrite.validation import ModelError

Providers = Sequence[str | tuple[str, dict[str, Any]]]
ProviderOptions = Sequence[dict[Any, Any]]

UNREGISTERED = re.compile(r"(?P<domain>[\w.]+):(?P<operator>\w+)\S* is not a registered")
# The runtime has no exception of its own for these.
_BAD_GRAPH = re.compile(r"(Type|ShapeInference|TypeInference) ?Error|[Ii]nvalid (model|tensor)")
_EXTENSIONS = ("ai.onnx.contrib", "com.microsoft.extensions")


def create_session(
    model: files.ModelSource | None = None,
    options: onnxruntime.SessionOptions | None = None,
    providers: Providers | None = None,
    optimize: bool = True,
    *,
    target: TargetName | None = None,
    mend: Mend = True,
    **keywords: Any,
) -> onnxruntime.InferenceSession:
    """Mends and optimizes `model`, registers the libraries that it needs, and opens it.

    Args:
        model: A ModelProto, which is not modified, or whatever InferenceSession opens.
        options: The libraries are registered into these, and nothing else in them changes.
        providers: By default those set on the options. If there are none, CUDA and then the CPU
            if the runtime offers CUDA, else the CPU.
        optimize: False runs the model as it is, unmended too.
        target: As in `optimize`. By default it follows the providers, and is "standard" with any
            but CPU and CUDA, or with providers set on the options.
        mend: As in `optimize`.
        keywords: InferenceSession's own, such as `sess_options` and `provider_options`.

    Raises:
        ModelError: The model is damaged.

    Warns:
        ExportFaultWarning: The model was exported wrongly.
    """
    if not isinstance(optimize, int):
        raise TypeError("the fourth argument is optimize; pass provider_options by name")
    if model is None:
        model = keywords.pop("path_or_bytes", None)
    if options is None:
        options = keywords.pop("sess_options", None)
    session = Session(model, options, optimize, target, mend, keywords)
    session.load(providers, keywords.pop("provider_options", None)).warn_of_faults()
    if options is not None:
        register(options)  # Only now if the model had no use for it, since it slows a load.
    return session


class Session(onnxruntime.InferenceSession):  # type: ignore[misc]
    """Keeps the source of its model and not the rewritten bytes, and reloads from that source."""

    def __init__(
        self,
        model: files.ModelSource,
        options: onnxruntime.SessionOptions | None,
        optimize: bool,
        target: TargetName | None,
        mend: Mend,
        keywords: dict[str, Any],
    ) -> None:
        self._source = files.lasting(model)
        self._may_replace_weights = options is not None
        self._options = checked(options)
        self._optimizes, self._target, self._mend, self._keywords = optimize, target, mend, keywords

    def set_providers(
        self, providers: Providers | None = None, provider_options: ProviderOptions | None = None
    ) -> None:
        """As InferenceSession's. The model is optimized afresh, for these providers."""
        self._keywords["enable_fallback"] = self._enable_fallback
        self.load(providers, provider_options)

    def load(self, providers: Providers | None, provider_options: ProviderOptions | None) -> Report:
        if isinstance(providers, str):
            raise TypeError(f"providers must be a list, such as [{providers!r}]")
        if providers is None and not self._options.has_providers():
            providers = default_providers()
        self._arguments = {"providers": providers, "provider_options": provider_options}
        optimizer = Optimizer(self._target or _target_for(providers), self._mend)
        try:
            return self._load(optimizer)
        except (ModelError, ImportError, OSError):
            raise
        except Exception as error:  # The runtime's exceptions share no narrower base.
            if not files.is_runtime_format(self._source):
                to_ir(files.load(self._source))  # This names the damage, if there is any.
            damage = runtime_errors.InvalidProtobuf, runtime_errors.InvalidGraph, UnicodeDecodeError
            if isinstance(error, damage) or _BAD_GRAPH.search(str(error)):
                raise ModelError(f"the model is not valid ONNX: {error}") from error
            raise

    def _load(self, optimizer: Optimizer) -> Report:
        source = self._source
        if files.is_runtime_format(source):
            self._start(source, register(self._options))
            return Report()
        skeleton = files.load_skeleton(source)
        is_openable = skeleton is not None and not isinstance(source, onnx.ModelProto)
        skeleton = skeleton or files.load(source).proto
        files.refuse_misspelt_attributes(skeleton)
        report, outline = Report(), Outline(skeleton) if self._optimizes else None
        if has_ours := any(files.our_nodes(skeleton)):
            register(self._options)
        if outline is not None and (has_ours or optimizer.may_apply(outline)):
            if self._may_replace_weights:
                names = (tensor.name for tensor in files.initializers(skeleton))
                optimizer.replaced = replaced_initializers(self._options, names)
            del skeleton
            try:
                rewritten = [optimizer.rewrite_stored(files.load(source), outline)]
            except ModelError as error:
                if not (is_openable and self._opens_anyway()):
                    raise
                return optimizer.unread(error, outline)
            if (report := rewritten[0][1]).has_changes:
                register(self._options)
                self._start_loaded([rewritten.pop()[0]])
                return report
            del rewritten
        if is_openable:
            self._start(source, self._options)
        else:
            self._start_loaded([files.load(source)])
        return report

    def _opens_anyway(self) -> bool:
        """The runtime may forgive the damage, or get a missing weight from the options."""
        try:
            self._start(self._source, self._options)
        except Exception:  # The runtime's exceptions share no narrower base.
            return False
        return True

    def _start_loaded(self, handed_over: list[files.Loaded]) -> None:
        """Takes the model out of the list, to free it before the runtime makes its own copy."""
        loaded = handed_over.pop()
        content = files.serialize(loaded.proto)
        if content is not None and not (loaded.folder and files.weight_files(loaded)):
            del loaded
            self._start(content, self._options)
            return
        if content is not None and loaded.folder and not self._options.has_providers():
            try:
                self._start(content, reading_weights_from(loaded.folder, self._options))
                return
            except Exception as error:  # The runtime's exceptions share no narrower base.
                if not UNREGISTERED.search(str(error)):
                    raise
        # A copy of the options would lack their providers or another library, or the model is too
        # large for the runtime to take from memory.
        with _saved_apart(loaded) as path:
            self._start(path, self._options)

    def _start(self, model: files.ModelSource, options: onnxruntime.SessionOptions) -> None:
        def start() -> None:
            super(Session, self).__init__(model, options, **self._arguments, **self._keywords)
            self._model_bytes = None

        try:
            return start()
        except Exception as error:  # The runtime's exceptions share no narrower base.
            # Registering that library twice breaks the options, and only a load can tell if it is.
            missing = UNREGISTERED.search(str(error))
            if missing is None or missing["domain"] not in _EXTENSIONS:
                raise
        try:
            import onnxruntime_extensions
        except ImportError as error:
            raise ImportError(
                f"This model uses {missing['operator']} from onnxruntime-extensions. "
                'Install it with: pip install "ort-ext[extensions]"'
            ) from error
        options.register_custom_ops_library(onnxruntime_extensions.get_library_path())
        start()


def _target_for(providers: Providers | None) -> TargetName:
    """Our nodes would cut another provider's graph into pieces."""
    names = {entry if isinstance(entry, str) else entry[0] for entry in providers or ()}
    if providers is None or not names <= {CPU, CUDA}:
        return "standard"
    return "cuda" if CUDA in names else "cpu"


@contextlib.contextmanager
def _saved_apart(loaded: files.Loaded) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="ort-ext-") as folder:
        path = Path(folder, "model.onnx")
        if loaded.folder and files.weight_files(loaded):
            files.save(files.copy_weights(loaded, path.with_name("weights")), path)
        else:
            ir.save(to_ir(loaded), path, external_data="weights", size_threshold_bytes=1024)
        yield path
