"""Print the polynomial coefficients in custom_ops/math/functions.inl, lowest degree first."""

from collections.abc import Callable

import mpmath as mp


def fit(name: str, function: Callable[[mp.mpf], mp.mpf], ends: list[float], *terms: int) -> None:
    """Interpolate at Chebyshev nodes, which is within a bit of the best fit."""
    for count, digits in zip(terms, (9, 17), strict=True):
        coefficients, error = mp.chebyfit(function, ends, count, error=True)
        print(f"{name}, error {mp.nstr(error, 2)}:")
        print("   ", ", ".join(mp.nstr(c, digits, min_fixed=-3) for c in reversed(coefficients)))


def of_square(function: Callable[[mp.mpf], mp.mpf]) -> Callable[[mp.mpf], mp.mpf]:
    return lambda square: function(mp.sqrt(square + mp.mpf(10) ** -30))


if __name__ == "__main__":
    mp.mp.dps = 120
    fit("exp", lambda r: mp.hyp1f1(1, 3, r) / 2, [-0.3467, 0.3467], 5, 10)
    fit("log1p", of_square(lambda u: (2 * mp.atanh(u / 2) - u) / u**3), [0, 4 / 9], 5, 10)
    fit("x - tanh x", of_square(lambda x: (x - mp.tanh(x)) / x**3), [0, 1], 8, 16)
    fit("sin^2", of_square(lambda r: (mp.sin(r) ** 2 - r**2) / r**4), [0, 0.62], 4, 8)
    fit("sin 2r", of_square(lambda r: (mp.sin(2 * r) - 2 * r) / r**3), [0, 0.62], 5, 8)
