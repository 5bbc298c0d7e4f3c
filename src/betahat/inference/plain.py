"""A fit's own columns, with no weights, whitening or instruments."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from betahat.fit.fit import Fit
from betahat.linalg.matrix import CrossProducts, Matrix
from betahat.linalg.solution import Solution, solve

T = TypeVar("T")


def plain_solution(fit: Fit, cross: CrossProducts | None = None) -> Solution:
    """Ordinary least squares on the fit's rows.

    Any other kind of fit takes a pass for it, unless the rows' `cross`-products are given.
    """
    if fit.least_squares and fit.least_squares.ordinary:
        return fit.solution
    rows = fit.require_rows("This")

    def blocks(measure: Callable[[Matrix], T]) -> T:
        return rows.reduce(lambda batch: measure(batch.matrix))

    return solve((cross or blocks(Matrix.cross)).toarray(), fit.n, blocks, fit.solution.shift)
