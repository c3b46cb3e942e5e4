"""What a caller's SessionOptions hold, found out without changing them."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi import _pybind_state as runtime

from ort_ext.library import register

_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
# Tells the library that its mark on these options came with a copy, without its operators.
_IS_COPY = "ort_ext.is_copy"


@functools.cache
def _empty_model() -> bytes:
    text = '<ir_version: 7, opset_import: ["": 13]> empty (bool x) => (bool y) { y = Not(x) }'
    return bytes(onnx.parser.parse_model(text).SerializeToString())


def _copy(options: onnxruntime.SessionOptions) -> onnxruntime.SessionOptions:
    """Has all settings and initializers, but no providers or libraries.

    Options cannot be copied directly, but a session hands out a copy of its own. This one is never
    initialized, so it starts no provider and writes no model.
    """
    session = runtime.InferenceSession(options, _empty_model(), False, False)
    if options.enable_profiling:
        os.remove(session.end_profiling())
    return session.session_options


def reading_weights_from(
    folder: Path, options: onnxruntime.SessionOptions
) -> onnxruntime.SessionOptions:
    """A copy of `options`, with our library, for a model in memory with weights in `folder`."""
    own = _copy(options)
    own.add_session_config_entry(_IS_COPY, "1")
    own.add_session_config_entry(_WEIGHTS_FOLDER, str(folder))
    return register(own)


def replaced_initializers(options: onnxruntime.SessionOptions, names: Iterable[str]) -> set[str]:
    """Those of `names` that the options replace. They show only by refusing a second value."""
    scrap, value = _copy(options), onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(1))
    replaced = set()
    for name in set(names):
        try:
            scrap.add_initializer(name, value)
            scrap.add_external_initializers([name], [value])
        except Exception:  # The runtime's exceptions share no narrower base.
            replaced.add(name)
    return replaced
