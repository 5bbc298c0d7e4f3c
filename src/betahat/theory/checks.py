"""Checks of the numbers and matrices that the theory takes as arguments."""

from __future__ import annotations

from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.errors import BetahatError


def numbers(name: str, values: Any) -> Array:
    """`values` as a new array of finite numbers."""
    try:
        array = np.array(values, float)
    except (TypeError, ValueError):
        raise BetahatError(f"`{name}` must be made of numbers, in rows of one length.") from None
    if not np.isfinite(array).all():
        raise BetahatError(f"`{name}` has a missing or infinite value. Give finite numbers.")
    return array


def between(name: str, value: Any, low: float, high: float = np.inf) -> float:
    """`value` as one number strictly between two others."""
    array = numbers(name, value)
    if array.ndim or not low < array < high:
        limits = f"above {low:g}" if np.isinf(high) else f"between {low:.3g} and {high:g}"
        raise BetahatError(f"`{name}` must be one number {limits}, not {value!r}.")
    return float(array)


def square(name: str, values: Any, size: int) -> Array:
    """`values` as a `size` × `size` matrix."""
    matrix = np.atleast_2d(numbers(name, values))
    if matrix.shape != (size, size):
        found = " × ".join(map(str, matrix.shape))
        raise BetahatError(f"`{name}` must be {size} × {size}, and is {found}.")
    return matrix


def covariance_matrix(name: str, values: Any, size: int) -> Array:
    """`values` as a symmetric matrix. A list of variances stands for a diagonal one."""
    given = numbers(name, values)
    matrix = square(name, np.diag(given) if given.ndim == 1 else given, size)
    if (matrix.diagonal() < 0).any():
        raise BetahatError(f"`{name}` has a negative variance on its diagonal. Correct it.")
    sd = np.sqrt(matrix.diagonal())
    if (np.abs(matrix - matrix.T) > 1e-9 * np.outer(sd, sd)).any():
        raise BetahatError(f"`{name}` must be symmetric, as a covariance matrix is.")
    return (matrix + matrix.T) / 2
