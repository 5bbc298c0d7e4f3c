"""Ridge regression's closed form, (ZᵀZ + λI)⁻¹Zᵀy, for many λ from one decomposition."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.linalg import lapack

from betahat.arrays import Array

# Up to this condition number, cross-products give about seven digits at worst. No default path
# passes it if there is an intercept, whatever the columns.
_MOST_CONDITION = 1e9
_LEAST_SINGULAR = 1e-12
# Beyond this size an eigendecomposition is slower than a band, and too long for Ctrl-C to wait.
_MOST_AT_ONCE = 400
_WIDEST_BAND = 64

# Called often during long work. It may raise to stop it.
Pause = Callable[[], None]


class IllConditionedError(ArithmeticError):
    """Cross-products have lost digits that the smallest λ needs."""


def shifted_solutions(matrix: Array, b: Array, penalties: Array, pause: Pause) -> Array:
    """(M + λI)⁻¹b, a row for each λ, for cross-products M. It overwrites M.

    A small residual would not show that a solution is accurate, so the condition number is checked.
    """
    if not len(b):
        return np.empty((len(penalties), 0))
    least = matrix.trace() / _MOST_CONDITION  # the trace bounds the largest eigenvalue
    if len(b) > _MOST_AT_ONCE:
        return _by_band(matrix, b, penalties, least, pause)
    pause()
    values, vectors = np.linalg.eigh(matrix)
    if values[0] + penalties.min() <= least:
        raise IllConditionedError
    return np.asarray(b @ vectors / np.add.outer(penalties, values) @ vectors.T)


def _by_band(matrix: Array, b: Array, penalties: Array, least: float, pause: Pause) -> Array:
    """With M = QBQᵀ for a narrow band B, each λ takes one banded Cholesky factorisation."""
    band, reflections = _to_band(matrix, pause)

    def factor(shift: float) -> Array:
        pause()
        shifted = band.copy(order="F")
        shifted[0] += shift
        root, failed = lapack.dpbtrf(shifted, lower=True, overwrite_ab=True)
        if failed:
            raise IllConditionedError
        return np.asarray(root)

    factor(penalties.min() - least)  # fails if M + λI has an eigenvalue below `least`
    b = b.copy()
    for v, t in reflections:
        b[-len(v) :] -= b[-len(v) :] @ v @ t @ v.T
    solutions = np.array([lapack.dpbtrs(factor(each), b, lower=True)[0] for each in penalties])
    for v, t in reversed(reflections):
        solutions[:, -len(v) :] -= solutions[:, -len(v) :] @ v @ t.T @ v.T
    return solutions


def _to_band(matrix: Array, pause: Pause) -> tuple[Array, list[tuple[Array, Array]]]:
    """The diagonals of B = QᵀMQ, and Q as a product of reflections I − VTVᵀ of the last rows."""
    size = len(matrix)
    width = min(size // 32 + 1, _WIDEST_BAND)
    reflections = []
    for top in range(width, size - 1, width):
        pause()
        panel, rest = matrix[top:, top - width : top], matrix[top:, top:]
        count = min(panel.shape)
        packed, t, _ = lapack.dgeqrt(count, panel)
        panel[:] = np.triu(packed)
        v = np.tril(packed[:, :count], -1) + np.eye(len(panel), count)
        w = rest @ (v @ t)
        w -= v @ (t.T @ (v.T @ w)) / 2
        rest -= np.hstack([v, w]) @ np.hstack([w, v]).T
        reflections.append((v, t))
    band = np.zeros((width + 1, size))
    for k, diagonal in enumerate(band):
        diagonal[: size - k] = matrix.diagonal(-k)
    return band, reflections


def singular_solutions(columns: Array, y: Array, penalties: Array) -> Array:
    """Ridge's β for each λ from the SVD of Zᵀ, the `columns`, which squares no condition number.

    At λ = 0 with dependent columns, it is the shortest of the least-squares solutions.
    """
    v, values, u = np.linalg.svd(columns, full_matrices=False)
    kept = values > _LEAST_SINGULAR * values[0]
    v, values, effects = v[:, kept], values[kept], u[kept] @ y
    return np.asarray((effects * values / np.add.outer(penalties, values**2)) @ v.T)
