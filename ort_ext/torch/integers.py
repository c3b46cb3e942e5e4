"""Keeps `int(ids.max())` a size that follows the data. Python's own `int` needs a fixed number."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ort_ext.torch.substitutes import substitutes

T = TypeVar("T")


class _StandsForInt(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, int)

    def __call__(cls, x: Any = 0, *base: int) -> Any:
        number = x.item() if isinstance(x, Tensor) else x
        return (
            cast(Any, torch.sym_int)(number)
            if isinstance(number, torch.SymInt | torch.SymFloat)
            else int(number, *base)
        )


class _Int(int, metaclass=_StandsForInt):
    pass


class _NeedsStandIn(BaseException):
    """Carries a module's globals. The exporter would catch an Exception, and try other ways."""


@substitutes(Tensor.__int__)
def _notice(x: Tensor) -> None:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name in ("_notice", "__torch_function__"):
        frame = frame.f_back
    is_torchs = frame is None or frame.f_globals.get("__name__", "").partition(".")[0] == "torch"
    if (
        frame
        and not is_torchs
        and "int" not in frame.f_globals
        and getattr(x, "constant", x) is None
    ):
        raise _NeedsStandIn(frame.f_globals)


def with_symbolic_integers(export: Callable[[], T]) -> T:
    """Starts again whenever another module turns out to need the stand-in."""
    with contextlib.ExitStack() as patches:
        while True:
            try:
                return export()
            except _NeedsStandIn as stop:
                stop.args[0]["int"] = _Int
                patches.callback(stop.args[0].pop, "int")
