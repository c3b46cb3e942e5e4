"""Optimizes one file into another, which appears whole or not at all."""

from __future__ import annotations

import warnings
import zipfile
import zlib
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as runtime_errors

from ort_ext.commands import CommandError
from ort_ext.commands.comparison import Feeds, OpenSession, compare, quiet_options
from ort_ext.commands.printing import print_comparison, print_report, say
from ort_ext.commands.staging import Staging, staging
from ort_ext.commands.widening import widened
from ort_ext.providers import CPU
from ort_ext.rewrite import ExportFaultWarning, files
from ort_ext.rewrite.engine import Optimizer
from ort_ext.rewrite.passes import Mend
from ort_ext.rewrite.targets import TargetName
from ort_ext.rewrite.validation import ModelError
from ort_ext.session import UNREGISTERED, create_session


def optimize_file(
    source: Path, output: Path, sample: Path | None, target: TargetName = "cpu", mend: Mend = True
) -> None:
    try:
        _optimize_file(source, output, sample, target, mend)
    except ModelError as error:
        raise CommandError(str(error)) from error
    except OSError as error:
        raise CommandError(f"{error.filename or output}: {error.strerror}") from error


def _optimize_file(
    source: Path, output: Path, sample: Path | None, target: TargetName, mend: Mend
) -> None:
    written_as = onnx.serialization.registry.get_format_from_file_extension(output.suffix)
    if output.suffix == ".ort" or written_as not in (None, "protobuf"):
        raise CommandError(f"{output} names another format, but only binary .onnx is written")
    loaded = files.load(source)
    feeds = None if sample is None else _read_sample(sample, loaded.proto.graph)
    with staging(source, loaded, output, sample) as staged:
        loaded, report = Optimizer(target, mend).rewrite_stored(loaded)
        print_report(report)
        staged.save(loaded)
        del loaded
        _prove_it_loads(source, staged, target)
        if feeds is not None:
            comparison = compare(
                _opener(source),
                _opener(staged.model),
                feeds,
                mended=_opener(source, target="standard", mend=mend) if report.mended else None,
                exact=lambda: widened(_mended(source, mend)),
            )
            print_comparison(comparison)
            if not all(difference.is_allowed for difference in comparison.differences):
                raise CommandError(f"the outputs disagree, so {output} was not written")
        staged.publish()
    say(f"Wrote {output}")


def _mended(source: Path, mend: Mend) -> files.Loaded:
    return Optimizer("standard", mend).rewrite_stored(files.load(source))[0]


def _opener(path: Path, target: TargetName | None = None, mend: Mend = True) -> OpenSession:
    """Opens the file as it is or, given a target, rewritten for that."""

    def open_session(options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
        with warnings.catch_warnings(action="ignore", category=ExportFaultWarning):
            return create_session(path, options, [CPU], bool(target), target=target, mend=mend)

    return open_session


def _failure_to_load(path: Path) -> Exception | None:
    options = quiet_options(threads=1)
    options.add_session_config_entry("session.disable_prepacking", "1")
    try:
        _opener(path)(options)
    except Exception as error:  # The runtime's exceptions share no narrower base.
        return error
    return None


def _prove_it_loads(source: Path, staged: Staging, target: TargetName) -> None:
    if (error := _failure_to_load(staged.model)) is None:
        return
    if (earlier := _failure_to_load(source)) is None:
        raise CommandError(f"the result does not load, so nothing was written: {error}")
    # Only a host that has another library, or another provider's kernels, could load such a model.
    needs_library = isinstance(earlier, ImportError) or UNREGISTERED.search(str(earlier))
    needs_provider = target != "cpu" and isinstance(earlier, runtime_errors.NotImplemented)
    if not (needs_library or needs_provider):
        raise CommandError(f"{source} does not load, so nothing was written: {earlier}")
    say(f"Note: Neither the model nor the result could be loaded here, as a check: {earlier}")


def _read_sample(path: Path, graph: onnx.GraphProto) -> Feeds:
    try:
        with np.load(path) as archive:
            arrays = dict(archive)
    except (EOFError, TypeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise CommandError(
            f"{path} is not an .npz file of arrays: write it with numpy.savez"
        ) from error
    types = {value.name: value.type.tensor_type.elem_type for value in graph.input}
    required = types.keys() - {tensor.name for tensor in graph.initializer}
    if not required <= arrays.keys() <= types.keys():
        raise CommandError(f"{path} holds {sorted(arrays)}, but the model takes {sorted(required)}")
    for name, array in arrays.items():
        if types[name] == onnx.TensorProto.STRING or not types[name]:
            continue
        dtype = onnx.helper.tensor_dtype_to_np_dtype(types[name])
        # NumPy saves bfloat16 as raw bytes.
        if array.dtype.kind == "V" and array.itemsize == dtype.itemsize:
            arrays[name] = array.view(dtype)
        elif np.can_cast(array.dtype, np.float64 if dtype.kind == "V" else dtype, "same_kind"):
            arrays[name] = array.astype(dtype, copy=False)
        else:
            raise CommandError(f"{name} in {path} is {array.dtype}, but the model takes {dtype}")
    return arrays
