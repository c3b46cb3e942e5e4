"""Lets libraries ask whether a size that depends on the data is 0 or 1.

torch takes every dynamic size for 2 or more, and traces the general case. It refuses to do so for a
size that comes from the data, such as the number of edges that a mask keeps. Within torch and the
graph libraries, the general case serves for small sizes too. A model's own branch is never guessed.
"""

import contextlib
import inspect
import itertools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import sympy
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.fx.passes.runtime_assert import insert_deferred_runtime_asserts

_LIBRARIES = ("ort_ext", "torch", "torch_cluster", "torch_geometric", "torch_scatter")
_MACHINERY = ("torch.fx.experimental.", __name__, "unittest.mock")
_SAMPLES, _MOST_SYMBOLS = (2, 3, 100_003), 4


def _is_asked_by_a_library() -> bool:
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module != "torch" and not module.startswith(_MACHINERY):
            return bool(module.partition(".")[0] in _LIBRARIES)
        frame = frame.f_back
    return False


def _in_general(environment: ShapeEnv, condition: Any) -> Any:
    """The condition's value, if that is the same for all the sample sizes."""
    symbols = list(condition.free_symbols)
    are_sizes = all(x.is_integer and environment.var_to_range[x].upper > 1 for x in symbols)
    if (
        not isinstance(condition, sympy.logic.boolalg.Boolean)
        or not are_sizes
        or len(symbols) > _MOST_SYMBOLS
    ):
        return None
    trials = itertools.product(_SAMPLES, repeat=len(symbols))
    answers = {condition.subs(dict(zip(symbols, sizes, strict=True))) for sizes in trials}
    return answers.pop() if len(answers) == 1 else None


@contextlib.contextmanager
def assuming_general_sizes() -> Iterator[None]:
    evaluate = ShapeEnv._evaluate_expr

    def evaluate_or_assume(environment: ShapeEnv, *arguments: Any, **keywords: Any) -> Any:
        try:
            return evaluate(environment, *arguments, **keywords)
        except GuardOnDataDependentSymNode as error:
            answer = _in_general(environment, error.cond) if _is_asked_by_a_library() else None
            if answer is None:
                raise
            return answer

    def insert_no_assertions(
        module: Any, environment: ShapeEnv, *arguments: Any, **keywords: Any
    ) -> None:
        """ONNX has none, and torch fails to write some of those that it derives."""
        with mock.patch.object(environment, "deferred_runtime_asserts", {}):
            insert_deferred_runtime_asserts(module, environment, *arguments, **keywords)

    with (
        mock.patch.object(ShapeEnv, "_evaluate_expr", evaluate_or_assume),
        mock.patch("torch._export.utils.insert_deferred_runtime_asserts", insert_no_assertions),
    ):
        yield
