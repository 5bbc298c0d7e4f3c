"""Shapiro and Wilk's test of normality, by Royston's (1992) approximations.

SciPy has it, and the tests compare the two. But importing `scipy.stats` takes about as long as all
the rest of `betahat check`.
"""

from __future__ import annotations

import math

import numpy as np
from scipy import special

from betahat.arrays import Array

# Polynomials, highest power first. In 1/√n, the corrections to the two outermost weights:
_OUTERMOST = (
    (-2.706056, 4.434685, -2.071190, -0.147981, 0.221157, 0),
    (-3.582633, 5.682633, -1.752461, -0.293762, 0.042981, 0),
)
# The mean and the log standard deviation of the transformed W: in n when it is short, else log n.
_SHORT = (-0.0006714, 0.025054, -0.39978, 0.5440), (-0.0020322, 0.062767, -0.77857, 1.3822)
_LONG = (0.0038915, -0.083751, -0.31082, -1.5861), (0.0030302, -0.082676, -0.4803)
_MOST_SHORT = 11


def shapiro_wilk(values: Array) -> tuple[float, float]:
    """W and its p-value, as R's `shapiro.test`, for 4 to 5,000 values that vary."""
    n, deviations = len(values), np.sort(values) - values.mean()
    weights = _weights(n)
    unexplained = deviations - weights * (weights @ deviations)
    shortfall = float(unexplained @ unexplained / (deviations @ deviations))  # 1 − W
    z = math.log(max(shortfall, 1e-300))
    if n <= _MOST_SHORT:
        z = -math.log(0.459 * n - 2.273 - z)
        mean, log_sd = (np.polyval(each, n) for each in _SHORT)
    else:
        mean, log_sd = (np.polyval(each, math.log(n)) for each in _LONG)
    return 1 - shortfall, float(special.ndtr((mean - z) / math.exp(log_sd)))


def _weights(n: int) -> Array:
    """Blom's normal scores at unit length, with the outermost corrected."""
    scores: Array = special.ndtri((np.arange(n) + 0.625) / (n + 0.25))
    scores /= np.linalg.norm(scores)
    outer = np.array(
        [scores[-1 - k] + np.polyval(_OUTERMOST[k], n**-0.5) for k in range(2 if n > 5 else 1)]
    )
    inner = scores[len(outer) : -len(outer)]
    inner = inner * math.sqrt((1 - 2 * outer @ outer) / (inner @ inner))
    return np.concatenate([-outer, inner, outer[::-1]])
