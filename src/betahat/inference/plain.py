"""A fit's own columns, with no weights, whitening or instruments."""

from __future__ import annotations

from betahat.linalg.solution import Solution, solve
from betahat.model.fit import Fit


def plain_solution(fit: Fit) -> Solution:
    """Ordinary least squares on the fit's rows. Any other kind of fit takes a pass for it."""
    if fit.model == "lm" and fit.weights is None:
        return fit.solution
    rows = fit.require_rows("This")
    cross = rows.reduce(lambda batch: batch.matrix.cross()).toarray()
    return solve(
        cross, fit.n, lambda measure: rows.reduce(lambda b: measure(b.matrix)), fit.solution.shift
    )
