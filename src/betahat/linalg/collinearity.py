"""Variance inflation, from the factor."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from betahat.arrays import Array
from betahat.linalg.solution import Solution


def centred_columns(solution: Solution, constant: Array | None) -> Array:
    """Vectors with the cross-products of X's columns about their means.

    `constant` is the direction of the constant in the orthonormal basis. Without one, the columns
    are measured from zero.
    """
    columns = solution.coordinates[:, :-1]
    return columns if constant is None else columns - np.outer(constant, constant @ columns)


def variance_inflation(solution: Solution, constant: Array | None, terms: Iterable[range]) -> Array:
    """The generalised variance inflation factor of each term (Fox and Monette 1992).

    It is det(S)·det(V), where S holds the centred cross-products of the term's columns and V is
    their block of (XᵀX)⁻¹. Aliased columns are left out.
    """
    centred, basis, kept = centred_columns(solution, constant), solution.basis, solution.kept
    logs = []
    for term in terms:
        columns = [column for column in term if kept[column]]
        logs.append(_log_det(centred[:, columns]) + _log_det(basis[columns].T))
    return np.exp(np.minimum(logs, 700.0))


def _log_det(columns: Array) -> float:
    """log det(AᵀA), without forming the product."""
    with np.errstate(divide="ignore"):
        return float(2 * np.log(np.abs(np.linalg.qr(columns, mode="r").diagonal())).sum())
