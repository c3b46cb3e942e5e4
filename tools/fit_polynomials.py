"""Print the polynomial coefficients in custom_ops/math, lowest degree first."""

from collections.abc import Callable

import mpmath as mp

Function = Callable[[mp.mpf], mp.mpf]
NODES = 60


def fit(
    name: str, function: Function, ends: list[float], weight: float | Function, *terms: int
) -> None:
    """Least squares at Chebyshev nodes, which is within a bit of the best fit.

    An error at x reaches the formula's result times weight(x), or abs(x) ** weight. `terms`
    counts the coefficients for the half types, float32 and float64.
    """
    low, high = ends
    nodes = [low + (high - low) * mp.sinpi((i + 0.5) / NODES / 2) ** 2 for i in range(NODES)]
    reach = weight if callable(weight) else lambda x: abs(x) ** weight
    targets = mp.matrix([function(x) * reach(x) for x in nodes])
    for count, digits in zip(terms, (7, 9, 17), strict=True):
        powers = mp.matrix([[x**k * reach(x) for k in range(count)] for x in nodes])
        coefficients, _ = mp.qr_solve(powers, targets)
        print(f"{name}, error {mp.nstr(mp.norm(powers * coefficients - targets, mp.inf), 2)}:")
        print("   ", ", ".join(mp.nstr(c, digits, min_fixed=-3) for c in coefficients))


def of_square(function: Function) -> Function:
    return lambda square: function(mp.sqrt(square))


def erf_weight(a: mp.mpf) -> mp.mpf:
    return mp.erfc(a) * a / mp.erf(a)


if __name__ == "__main__":
    mp.mp.dps = 120
    coth = of_square(lambda r: (r * mp.coth(r / 2) - 2) / r**2)
    wide_coth = of_square(lambda r: (6 * r * mp.coth(r / 2) - 12 - r**2) / r**4)
    sin_squared = of_square(lambda r: (mp.sin(r) ** 2 - r**2) / r**4)
    fit("exp", lambda r: mp.hyp1f1(1, 3, r) / 2, [-0.3467, 0.3467], 1, 3, 5, 10)
    fit("r coth(r/2)", coth, [0, 0.1202], 1, 1, 2, 5)
    fit("log1p", of_square(lambda u: (2 * mp.atanh(u / 2) - u) / u**3), [0, 4 / 9], 1, 2, 4, 10)
    fit("6r coth(r/2) up to 2.06", wide_coth, [0, 4.25], 1, 2, 4, 10)
    fit("sin^2 up to pi/2", sin_squared, [0, 2.4675], 1.5, 3, 5, 9)
    fit("sin^2 up to pi/4", sin_squared, [0, 0.62], 1, 2, 4, 7)
    fit("erf", lambda a: -mp.log(mp.erfc(a)) / a, [0, 4], erf_weight, 8, 8, 8)
    fit("sin 2r", of_square(lambda r: (mp.sin(2 * r) - 2 * r) / r**3), [0, 0.62], 1, 3, 4, 8)
