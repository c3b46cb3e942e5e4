"""Optimizes one file into another, which appears whole or not at all."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from ort_ext.commands import CommandError
from ort_ext.commands.comparison import Feeds, OpenSession, compare
from ort_ext.commands.printing import print_comparison, print_report, say
from ort_ext.providers import CPU
from ort_ext.rewrite import files, rewrite_loaded
from ort_ext.session import create_session


def optimize_file(source: Path, target: Path, sample: Path | None) -> None:
    try:
        _optimize_file(source, target, sample)
    except files.ModelError as error:
        raise CommandError(str(error)) from error
    except OSError as error:
        raise CommandError(f"{error.filename or target}: {error.strerror}") from error


def _optimize_file(source: Path, target: Path, sample: Path | None) -> None:
    loaded = files.load(source)
    feeds = None if sample is None else _read_sample(sample, loaded.proto.graph)
    real_target = target.resolve()
    needed = files.weight_files(loaded) | ({sample.resolve()} if sample else set())
    if real_target in needed:
        raise CommandError(f"{target} is one of the input's own files; choose another output")
    if target.exists() and not target.is_file():
        raise CommandError(f"{target} is not a regular file; name the file to write")
    if not real_target.parent.is_dir():
        raise CommandError(f"the folder {target.parent} does not exist")
    if files.weight_files(loaded) and real_target.parent != target.parent.resolve():
        raise CommandError(
            f"{target} is a link into another folder, so its weights would not be found; "
            "choose another output"
        )
    names = (f"{real_target.name}{f'.{n}' if n else ''}.data" for n in itertools.count())
    taken = {*needed, source.resolve()}
    weights = next(path for path in map(real_target.with_name, names) if path not in taken)
    # In place the weights stay where they are: other models may read the same files.
    in_place = real_target == source.resolve() and loaded.folder == real_target.parent

    loaded, report = rewrite_loaded(loaded)
    print_report(report)
    with _staging(real_target) as folder:
        staged = folder.with_suffix(".onnx") if in_place else folder / real_target.name
        staged_weights = folder / weights.name
        files.save(loaded if in_place else files.copy_weights(loaded, staged_weights), staged)
        del loaded
        if feeds is not None:
            comparison = compare(_opener(source), _opener(staged), feeds)
            print_comparison(comparison)
            if not all(difference.is_allowed for difference in comparison.differences):
                raise CommandError(f"the outputs disagree, so {target} was not written")
        _publish(staged, staged_weights, real_target, is_source=real_target == source.resolve())
    say(f"Wrote {target}")


@contextlib.contextmanager
def _staging(target: Path) -> Iterator[Path]:
    """A temporary folder beside `target`. A model of the folder's name goes with it."""
    try:
        staging = tempfile.TemporaryDirectory(prefix=".ort-ext-", dir=target.parent)
    except OSError as error:
        raise CommandError(f"cannot write to {target.parent}: {error.strerror}") from error
    with staging as folder:
        try:
            yield Path(folder)
        finally:
            Path(folder).with_suffix(".onnx").unlink(missing_ok=True)


def _opener(path: Path) -> OpenSession:
    def open_session(options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
        return create_session(path, options, [CPU], optimize=False)

    return open_session


def _publish(staged: Path, weights: Path, target: Path, *, is_source: bool) -> None:
    for path in filter(Path.exists, (weights, staged)):
        with path.open("rb") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, path)
    if weights.exists():
        # An older model of this name must never be seen with the new weights.
        if not is_source:
            target.unlink(missing_ok=True)
        weights.replace(target.with_name(weights.name))
    staged.replace(target)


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
