"""Tracing each kind of TensorFlow model to one concrete function."""

import inspect
import os
from collections.abc import Sequence
from typing import Any

import tensorflow as tf


def trace(source: Any, input_signature: Sequence[Any] | None, signature_key: str | None) -> Any:
    """The concrete function of a function, a Keras model or a loaded SavedModel."""
    if isinstance(source, tf.types.experimental.ConcreteFunction):
        return source
    if isinstance(source, tf.keras.Model):
        return _trace_keras(source, input_signature)
    if hasattr(source, "signatures"):
        return _trace_saved_model(source, input_signature, signature_key)
    if not callable(source):
        raise TypeError(
            f"expected a tf.function, a Keras model or a SavedModel, not {type(source).__name__}"
        )
    function = source if hasattr(source, "get_concrete_function") else tf.function(source)
    if input_signature is None and function.input_signature is None:
        raise ValueError("input_signature is needed: one tf.TensorSpec for each argument")
    return function.get_concrete_function(*(input_signature or ()))


def load(source: Any) -> Any:
    """Loads a SavedModel given by its folder; anything else is returned as it is."""
    if not isinstance(source, str | os.PathLike):
        return source
    folder = os.fspath(source)
    if not tf.saved_model.contains_saved_model(folder):
        raise FileNotFoundError(
            f"{folder} is not the folder of a SavedModel; "
            "open a .keras or .h5 file with keras.models.load_model first"
        )
    return tf.saved_model.load(folder)


def _trace_keras(model: Any, input_signature: Sequence[Any] | None) -> Any:
    if input_signature is None:
        if not getattr(model, "inputs", None):
            raise ValueError("input_signature is needed, since the model has no keras.Input")
        inputs = getattr(model, "input", model.inputs)
        specs = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype, x.name), inputs)
        input_signature = specs if isinstance(specs, list | tuple) else [specs]

    # Several specs are one list of inputs, unless `call` has a required argument for each.
    parameters = inspect.signature(model.call).parameters.values()
    required = sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)

    def call(*inputs: Any) -> Any:
        arguments = inputs if len(inputs) in (1, required) else [list(inputs)]
        return model(*arguments, training=False)

    return tf.function(call).get_concrete_function(*input_signature)


def _trace_saved_model(model: Any, input_signature: Sequence[Any] | None, key: str | None) -> Any:
    if input_signature is not None and key is None and callable(model):
        return tf.function(lambda *inputs: model(*inputs)).get_concrete_function(*input_signature)
    keys = [name for name in model.signatures if not name.startswith("_")]
    key = key or (keys[0] if len(keys) == 1 else tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY)
    if key not in keys:
        raise ValueError(f"the SavedModel has no signature {key!r}; signature_key may be: {keys}")
    signature = model.signatures[key]
    if input_signature is None:
        return signature

    expected = list(signature.structured_input_signature[1])
    names = expected if len(expected) == 1 else [spec.name for spec in input_signature]
    if set(names) != set(expected) or len(names) != len(input_signature):
        raise ValueError(f"input_signature must name the SavedModel's inputs, {expected}")

    def call(*inputs: Any) -> Any:
        return signature(**dict(zip(names, inputs, strict=True)))

    return tf.function(call).get_concrete_function(*input_signature)
