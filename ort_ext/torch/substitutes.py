"""Functions that take the place of untraceable ones while a model is exported."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental import proxy_tensor
from torch.overrides import TorchFunctionMode, _pop_mode, _push_mode

F = TypeVar("F", bound=Callable[..., Any])

_SUBSTITUTES: dict[Any, Callable[..., Any]] = {}


def substitutes(*functions: Any) -> Callable[[F], F]:
    """An operator may be given by name. A substitute gives None for a call that it leaves alone."""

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
        name = getattr(getattr(func, "overloadpacket", func), "_qualified_op_name", None)
        substitute = self._table.get(func) or self._table.get(name)
        result = substitute(*args, **kwargs or {}) if substitute else None
        return func(*args, **kwargs or {}) if result is None else result


def substituting() -> Substituting:
    return Substituting(_SUBSTITUTES)


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Hides all that happens from the exporter's own tracer."""
    modes = [_pop_mode() for _ in range(torch._C._len_torch_function_stack())]  # type: ignore[no-untyped-call]
    try:
        with proxy_tensor.disable_proxy_modes_tracing():
            yield
    finally:
        for mode in reversed(modes):
            _push_mode(mode)  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Also computes for real, on tensors that are real."""
    with unrecorded(), unset_fake_temporarily():
        yield
