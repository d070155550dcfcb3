"""Print the coefficients that backends/cpu/approximations.py uses, lowest degree first.

Each is a near-minimax fit of relative error: linearised least squares, reweighted by Lawson's rule.
"""

import math

import numpy as np


def fit(x, y, numerator, denominator=0):
    """P(x) / Q(x) of the given degrees, with Q(0) = 1."""
    weights, q = np.ones_like(x), np.ones_like(x)
    scale = np.abs(x).max()
    powers = (x / scale)[:, None] ** np.arange(max(numerator, denominator) + 1)
    best = np.inf, None, None
    for _ in range(400):
        system = np.hstack([powers[:, : numerator + 1], -y[:, None] * powers[:, 1 : denominator + 1]])
        rows = np.sqrt(weights) / np.abs(y * q)
        solution = np.linalg.lstsq(system * rows[:, None], y * rows, rcond=None)[0]
        top, bottom = solution[: numerator + 1], np.r_[1, solution[numerator + 1 :]]
        q = powers[:, : denominator + 1] @ bottom
        error = np.abs(powers[:, : numerator + 1] @ top / q / y - 1)
        if error.max() < best[0]:
            best = error.max(), *(c / scale ** np.arange(len(c)) for c in (top, bottom))
        weights = weights * error + 1e-30
        weights /= weights.sum()
    return best


def show(name, error, *polynomials):
    print(f"{name}: relative error {error:.1e}")
    for coefficients in polynomials:
        print("   ", ", ".join(f"{np.float32(c):.9g}" for c in coefficients))


def points(low, high):
    return low + (high - low) * (1 - np.cos(np.pi * (np.arange(4000) + 0.5) / 4000)) / 2


r = points(-math.log(2) / 2, math.log(2) / 2)
show("(exp(r) - 1) / r", *fit(r, np.expm1(r) / r, 5)[:2])
x = points(1e-4, 3.92)
show("erf(x) / x in x^2", *fit(x * x, np.vectorize(math.erf)(x) / x, 5, 5))
x = points(1e-4, 9.01)
show("tanh(x) / x in x^2", *fit(x * x, np.tanh(x) / x, 4, 4))
s = points(1e-2, 3 - 2 * math.sqrt(2))
show("(2 atanh(s) - 2 s) / s^3 in s^2", *fit(s * s, (2 * np.arctanh(s) - 2 * s) / s**3, 2)[:2])
x = points(1e-2, 1)
show("(atan(x) - x) / x^3 in x^2", *fit(x * x, (np.arctan(x) - x) / x**3, 8)[:2])
x = points(1e-2, 0.5)
show("(asin(x) - x) / x^3 in x^2", *fit(x * x, (np.arcsin(x) - x) / x**3, 4)[:2])
