"""TensorFlow functions through `ort_ext.tf.convert`, beside TensorFlow and a stock tf2onnx file."""

import functools
import logging
from collections.abc import Iterator
from typing import Any

from benchmarks import models
from benchmarks.harness import Case, Contest, Run, Settings
from benchmarks.peers import installed
from benchmarks.runtime import session_call

ROWS = 2048


def _contest(settings: Settings, served: Any) -> Contest:
    import tensorflow as tf
    import tf2onnx

    import ort_ext.tf

    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
    function = tf.function(served.function, input_signature=served.signature)
    model, arrays = ort_ext.tf.convert(function), served.make(ROWS, 0)

    def feeds(converted: Any) -> models.Feeds:
        return {value.name: x for value, x in zip(converted.graph.input, arrays, strict=True)}

    def stock() -> Run:
        converted = tf2onnx.convert.from_function(function, served.signature, opset=18)[0]
        return session_call(converted, feeds(converted), settings.threads, register=False)

    traced = functools.partial(function.get_concrete_function(), *map(tf.constant, arrays))
    peers = {"TensorFlow": lambda: traced, "stock": stock}
    return Contest(models.optimized(model, feeds(model), settings), peers, budget=0.05)


def cases(settings: Settings) -> Iterator[Case]:
    if "TensorFlow" in installed():
        from benchmarks.tf_models import MODELS

        for name, served in MODELS.items():
            yield Case("TensorFlow functions", name, functools.partial(_contest, settings, served))
