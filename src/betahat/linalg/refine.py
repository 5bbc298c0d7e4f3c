"""Iterative refinement of least-squares coefficients, with residuals in extra precision.

Each number is split into a high part on a coarse grid and the remainder. Products of high parts,
and their sums, are then exact in ordinary arithmetic, so BLAS does the work and only the small
remainders are rounded (Ozaki, Ogita, Oishi and Rump 2012). The high parts keep 25 − log₂√n bits, so
the gain is about seven digits on a small table and four on a million rows.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Array
from betahat.linalg.matrix import Blocks, Matrix, with_entries

_HIGH_BITS = 25
_MOST_STEPS = 4
_SETTLED = 1e-10


class Refined(NamedTuple):
    """The coefficients as an unrounded sum `theta + correction`, and their RSS."""

    theta: Array
    correction: Array
    rss: float


def refine(r: Array, basis: Array, theta: Array, blocks: Blocks) -> Refined:
    """Improve θ = (β, −1) by the corrected semi-normal equations (Björck 1987).

    Args:
        r: The factor of M = [X y].
        basis: B, such that MB is an orthonormal basis for X.
        theta: The first estimate.
        blocks: A pass over M.
    """
    lengths = np.linalg.norm(r, axis=0)
    grid = _grid(lengths, _HIGH_BITS)
    correction = np.zeros_like(theta)
    for _ in range(_MOST_STEPS):
        theta = theta + correction
        # Every product of a high part of x and of θ falls on one grid, fine enough for their sum.
        coarse = _round(theta, _grid(lengths @ np.abs(theta), 2 * _HIGH_BITS + 1) / grid)
        measure = partial(_gradient, grid, coarse, theta, _grid(r[-1, -1], _HIGH_BITS))
        exact, rest, squares = blocks(measure)
        step = (exact + rest) @ basis
        correction = -(basis @ step)
        if (np.abs(correction) <= _SETTLED * np.abs(theta)).all():
            break
    return Refined(theta, correction, max(float(squares - step @ step), 0.0))


def _grid(bound: Any, bits: int) -> Any:
    """The power of two in whose multiples numbers up to `bound` need only `bits` bits."""
    return np.ldexp(1.0, np.frexp(bound)[1] - bits)


def _round(values: Array, grid: Any) -> Array:
    """The nearest multiples of `grid`: adding a large number drops the lower bits."""
    large = grid * (1.5 * 2.0**52)
    rounded: Array = values + large
    rounded -= large
    return rounded


def _split(block: Matrix, grid: Array) -> tuple[Matrix, Matrix]:
    dense = _round(block.dense, grid[block.at, None])
    high, low = Matrix(dense, block.at), Matrix(block.dense - dense, block.at)
    if (sparse := block.sparse) is None:
        return high, low
    entries = _round(sparse.data, grid[sparse.indices])
    return (
        high._replace(sparse=with_entries(sparse, entries)),
        low._replace(sparse=with_entries(sparse, sparse.data - entries)),
    )


def _gradient(
    grid: Array, coarse: Array, theta: Array, residual_grid: float, block: Matrix
) -> tuple[Array, Array, float]:
    """MᵀMθ as an exact part and the rest, and ‖Mθ‖²."""
    high, low = _split(block, grid)
    exact, rest = high.dot(np.column_stack([coarse, theta - coarse]))
    rest += low.dot(theta)
    residual = exact + rest
    rounded = _round(residual, residual_grid)
    products, remainder = high.transposed_dot(np.array([rounded, (exact - rounded) + rest])).T
    return products, remainder + low.transposed_dot(residual), float(np.dot(residual, residual))
