"""Writes a model and its weights out of sight, and then puts them in place at once."""

from __future__ import annotations

import contextlib
import filecmp
import functools
import itertools
import operator
import os
import signal
import tempfile
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from ort_ext.commands import CommandError
from ort_ext.rewrite import files


class Staging:
    """`model` is the staged file, which loads where it is."""

    def __init__(self, source: Path, loaded: files.Loaded, output: Path, folder: Path) -> None:
        self._output, self._folder = output, folder
        self._inputs = files.weight_files(loaded)
        # In place the weights stay where they are: other models may read the same files.
        self._in_place = output == source.resolve() and loaded.folder == output.parent
        self.model = folder.with_suffix(".onnx") if self._in_place else folder / "model.onnx"
        self._weights = (
            folder / next(x for x in self._weights_files() if not os.path.lexists(x)).name
        )
        # The result is open to no one to whom the input, or the file that it replaces, was closed.
        self._mode = _common_mode([source, output])
        self._weights_mode = _common_mode([source, output, *files.weight_files(loaded)])

    def _weights_files(self) -> Iterator[Path]:
        suffixes = (f".{n}.data" if n else ".data" for n in itertools.count())
        return (self._output.with_name(self._output.name + suffix) for suffix in suffixes)

    def save(self, loaded: files.Loaded) -> None:
        if not self._in_place:
            loaded = files.copy_weights(loaded, self._weights)
        if self._weights.exists():
            self._weights.chmod(self._weights_mode)
            # Another model may use an earlier file, so none is replaced. An equal one serves.
            for earlier in itertools.takewhile(os.path.lexists, self._weights_files()):
                if self._can_use(earlier):
                    self._weights = self._weights.rename(self._folder / earlier.name)
                    files.rename_weights(loaded, earlier.name)
                    break
        self.model.touch(0o600)
        files.save(loaded, self.model)
        self.model.chmod(self._mode)

    def _can_use(self, earlier: Path) -> bool:
        is_plain = earlier.is_file() and not earlier.is_symlink() and earlier not in self._inputs
        return is_plain and filecmp.cmp(earlier, self._weights, shallow=False)

    def publish(self) -> None:
        for path in filter(Path.exists, (self._weights, self.model)):
            with path.open("rb") as file:
                os.fsync(file.fileno())
        weights = self._output.with_name(self._weights.name)
        with contextlib.ExitStack() as undo:
            if self._weights.exists() and not (weights.exists() and self._can_use(weights)):
                weights.touch(exist_ok=False)
                undo.callback(weights.unlink)
                self._weights.replace(weights)
            self.model.replace(self._output)
            undo.pop_all()


def _common_mode(paths: Iterable[Path]) -> int:
    return functools.reduce(operator.and_, (p.stat().st_mode for p in paths if p.exists()), 0o777)


@contextlib.contextmanager
def staging(
    source: Path, loaded: files.Loaded, output: Path, sample: Path | None
) -> Iterator[Staging]:
    """Whatever is not published is removed, also if the process is told to stop."""
    real = output.resolve()
    if real in files.weight_files(loaded) or (sample and real == sample.resolve()):
        raise CommandError(f"{output} is one of the input's own files; choose another output")
    if output.exists() and not output.is_file():
        raise CommandError(f"{output} is not a regular file; name the file to write")
    if not real.parent.is_dir():
        raise CommandError(f"the folder {output.parent} does not exist")
    if files.weight_files(loaded) and real.parent != output.parent.resolve():
        raise CommandError(
            f"{output} is a link into another folder, so its weights would not be found; "
            "choose another output"
        )
    with _unwinding_when_stopped(), contextlib.ExitStack() as cleanup:
        try:
            folder = cleanup.enter_context(
                tempfile.TemporaryDirectory(None, ".ort-ext-", real.parent)
            )
        except OSError as error:
            raise CommandError(f"cannot write to {real.parent}: {error.strerror}") from error
        staged = Staging(source, loaded, real, Path(folder))
        del loaded
        cleanup.callback(staged.model.unlink, missing_ok=True)
        yield staged


@contextlib.contextmanager
def _unwinding_when_stopped() -> Iterator[None]:
    """By default SIGTERM and SIGHUP end Python at once, with no clean-up."""

    def stop(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    with contextlib.ExitStack() as restore:
        is_main = threading.current_thread() is threading.main_thread()
        for number in (signal.SIGTERM, signal.SIGHUP) if is_main else ():
            if signal.getsignal(number) == signal.SIG_DFL:
                restore.callback(signal.signal, number, signal.signal(number, stop))
        yield
