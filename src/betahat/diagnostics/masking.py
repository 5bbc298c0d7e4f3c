"""Outliers that mask one another, found by comparing least squares with a resistant fit.

Leaving out one row at a time misses them: the others still hold the fit there, and inflate σ. They
often fail no other check either, so the search is always made.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from betahat.arrays import Indices, Mask
from betahat.linalg.matrix import Matrix
from betahat.linalg.resistant import resistant_fit
from betahat.linalg.shift import Shift
from betahat.linalg.solution import Solution, solve_block

_MOST_COLUMNS, _ROWS_A_COLUMN = 60, 4
_EFFORT = 0.2
_SUSPECT = 3.0
# Bonferroni's bound over all sets of rows is very cautious, so it is read at a lenient level.
_ALPHA = 0.1
# For many rows it is too cautious even so, but a move this many times larger is not chance.
_BEYOND_DOUBT = 2.5
_LEAST_CHANGE = 0.2


class Masked(NamedTuple):
    """Rows that together move a coefficient.

    Attributes:
        rows: Their places among the rows that were examined.
        column: The coefficient that moves most, in standard errors.
        resistant: Its value in the resistant fit.
    """

    rows: Indices
    column: int
    resistant: float


def masked_outliers(block: Matrix, shift: Shift) -> Masked | None:
    """The rows that an MM fit discounts, if they are too far out for chance and they matter."""
    if block.width > _MOST_COLUMNS or block.n < _ROWS_A_COLUMN * block.width:
        return None
    plain = solve_block(block, shift)
    found = resistant_fit(block, plain, "MM", _EFFORT)
    suspect = np.abs(found.standardized(block)) > _SUSPECT
    if not found.scale or suspect.sum() < 2:
        return None
    beta = plain.shift.coefficients(found.theta)[:-1]
    std_errors = np.linalg.norm(plain.loadings, axis=1) * math.sqrt(
        plain.rss / (block.n - plain.rank)
    )
    change = np.abs(beta - plain.beta)
    large = change > _LEAST_CHANGE * np.maximum(np.abs(beta), np.abs(plain.beta))
    # Skew alone moves the constant, so only the other coefficients count.
    large &= plain.kept & (shift.anchor[:-1] == 0)
    moves = np.divide(change, std_errors, np.zeros(len(beta)), where=large)
    others = solve_block(block.take(np.flatnonzero(~suspect)), shift)
    far_out = _chance(plain, others, suspect) < _ALPHA
    if moves.max() < _least_move(plain.rank) * (1 if far_out else _BEYOND_DOUBT):
        return None
    return Masked(np.flatnonzero(suspect), column := int(moves.argmax()), float(beta[column]))


def _least_move(k: int) -> float:
    """The least move that counts among k coefficients, in standard errors.

    Under long but harmless tails, the two fits differ by about 0.6 of a standard error.
    """
    return float(-0.6 * special.ndtri(0.005 / k))


def _chance(every: Solution, others: Solution, suspect: Mask) -> float:
    """A bound on the chance that some set of so many rows lies this far out under normal errors."""
    n, extra = len(suspect), int(suspect.sum())
    p = special.betainc((n - extra - every.rank) / 2, extra / 2, min(others.rss / every.rss, 1))
    sets = -math.log(n + 1) - special.betaln(extra + 1, n - extra + 1)
    return math.exp(min(math.log(p) + sets, 0)) if p else 0.0
