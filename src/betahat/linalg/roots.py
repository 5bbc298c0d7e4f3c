"""Square roots of cross-products or covariances that may be singular, and their inverses."""

from __future__ import annotations

import numpy as np

from betahat.arrays import Array


def square_root(cross: Array) -> Array:
    """L with LLᵀ = `cross`, or with that for each of a stack."""
    variances, axes = np.linalg.eigh(cross)
    return axes * np.sqrt(np.maximum(variances, 0))[..., None, :]


def scaled_square_root(cross: Array) -> Array:
    """The same by way of the correlations, for rows whose units differ.

    A row whose own square is not finite is left as zeros, so that it spoils no other.
    """
    lengths = np.sqrt(cross.diagonal())
    used = np.isfinite(lengths) & (lengths > 0)
    root, units = np.zeros((len(cross), max(used.sum(), 1))), lengths[used, None]
    root[used, : len(units)] = units * square_root(cross[used][:, used] / units / units.T)
    return root


def square_roots(cross: Array) -> Array:
    """For each of a stack of cross-products, rows that have them."""
    lengths = np.sqrt(cross.diagonal(axis1=1, axis2=2))[:, None]
    divisors = np.where(lengths > 0, lengths, 1)
    return square_root(cross / divisors / divisors.mT).mT * lengths


def inverse_root(cross: Array, least: float, squares: Array | None = None) -> Array:
    """B with BᵀAB = I for the cross-products A = ZᵀZ, so that ZB is an orthonormal basis for Z.

    Each column of Z is first scaled by its `squares`, which are A's diagonal by default. B leaves
    out the directions whose squared length is then no more than `least`.
    """
    squares = cross.diagonal() if squares is None else squares
    lengths = np.sqrt(np.where(squares > 0, squares, np.inf))[:, None]
    values, axes = np.linalg.eigh(cross / lengths / lengths.T)
    kept = values > least
    return np.asarray(axes[:, kept] / np.sqrt(values[kept]) / lengths)
