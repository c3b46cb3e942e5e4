"""Functions that take the place of untraceable ones while a model is exported."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

F = TypeVar("F", bound=Callable[..., Any])

_SUBSTITUTES: dict[Any, Callable[..., Any]] = {}


def substitutes(*functions: Any) -> Callable[[F], F]:
    """A substitute gives None for a call that it does not cover."""

    def register(substitute: F) -> F:
        _SUBSTITUTES.update(dict.fromkeys(functions, substitute))
        return substitute

    return register


class Substituting(TorchFunctionMode):
    def __init__(self, table: Mapping[Any, Callable[..., Any]]) -> None:
        self._table = table

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = self._table[func](*args, **kwargs or {}) if func in self._table else None
        return func(*args, **kwargs or {}) if result is None else result


@contextlib.contextmanager
def with_substitutes(model: object) -> Iterator[None]:
    if not isinstance(model, torch.nn.Module):
        yield
        return
    forward = model.forward

    @functools.wraps(forward)
    def call(*arguments: Any, **keywords: Any) -> Any:
        with Substituting(_SUBSTITUTES):
            return forward(*arguments, **keywords)

    with mock.patch.object(model, "forward", call):
        yield
