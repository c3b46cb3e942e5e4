"""What a reference returns, and how it refuses."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np


class Refused(Exception):
    """The contract makes these inputs an error."""


class Unspecified(Exception):
    """The contract does not say what these inputs give."""


def require(condition):
    if not condition:
        raise Refused


def scalar(array):
    require(array.shape in ((), (1,)))
    return array.item()


def is_float(dtype):
    return np.dtype(dtype).kind not in "iub"


def working_type(dtype):
    """The type in which a float type computes."""
    return np.float64 if dtype == np.float64 else np.float32


def widen(array, to=np.float64):
    return array.astype(np.float64).astype(to, copy=False)


def ulp(magnitude, dtype):
    """The distance between neighbouring values of `dtype` at `magnitude`."""
    info = ml_dtypes.finfo(dtype)
    magnitude = np.fmax(abs(magnitude), float(info.smallest_normal))
    return np.ldexp(np.ones_like(magnitude), np.frexp(magnitude)[1] - 1 - info.nmant)


@dataclass
class Expected:
    """An output of type `dtype` that lies within `bound` times `unit` of `exact`."""

    exact: np.ndarray
    dtype: np.dtype
    unit: np.ndarray | float | None = None  # None asks for equality
    bound: float = 1

    @np.errstate(all="ignore")
    def errors(self, actual):
        """The error of each element in units; infinite for a wrong or missing NaN."""
        assert (actual.dtype, actual.shape) == (self.dtype, self.exact.shape)
        if self.unit is None:
            both_nan = (actual != actual) & (self.exact != self.exact)
            return np.where((actual == self.exact) | both_nan, 0, np.inf)
        actual = widen(actual, self.exact.dtype)
        errors = np.asarray(abs(actual - self.exact) / self.unit, np.float64)
        unusual = ~np.isfinite(errors)
        if unusual.any():
            rounded = widen(widen(self.exact[unusual]).astype(self.dtype))
            found = actual[unusual]
            same = (found == rounded) | (np.isnan(found) & np.isnan(rounded))
            errors[unusual] = np.where(same, 0, np.inf)
        return errors

    def check(self, actual, inputs=()):
        """Asserts the bound. Those `inputs` that match the output's shape go into the message."""
        errors = self.errors(actual)
        if errors.max(initial=0) <= self.bound:
            return
        at = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
        given = [str(x[at]) for x in inputs if x is not None and x.shape == actual.shape]
        raise AssertionError(
            f"{np.sum(errors > self.bound)} of {errors.size} are off. At {at}, inputs {given} give "
            f"{actual[at]!s}, not {self.exact[at]!s}: {errors[at]:.3g} units, {self.bound} allowed"
        )


def rounded_once(exact, dtype, slack):
    """Allows `slack` times the precision of the working type, then one rounding to `dtype`."""
    unit = slack * np.finfo(working_type(dtype)).eps + ulp(exact, dtype) / 2
    return Expected(exact, dtype, unit)
