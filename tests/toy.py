"""Expectile regression (Newey and Powell 1987): an estimator with estimates and scores alone.

It lives outside the package, and shows all that a new kind of model has to do.
"""

from dataclasses import dataclass

import numpy as np

from betahat.covariance.scores import Scores, least_squares_scores
from betahat.data.changes import in_one_call
from betahat.design.batch import Weighting
from betahat.design.least_squares import least_squares
from betahat.estimators.assembly import assemble
from betahat.fit.fit import Fit
from betahat.fit.request import Request


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ExpectileFit(Fit):
    @property
    def scores(self):
        # The rows carry the last weights, so their whitened residuals are the estimating function.
        return Scores(self.rows, self.solution, self.n, least_squares_scores(self.solution))


def asymmetric(theta, tau):
    """Weights of τ for the rows above the fit, and 1 − τ for those below."""
    return Weighting(lambda batch: np.where(batch.matrix.dot(theta) < 0, tau, 1 - tau))


@in_one_call
def expectile(formula, data, *, tau=0.5, subset=None, cov=None, cluster=None, level=0.95):
    cov = cov or (None if cluster else "HC1")
    request = Request.of(expectile, locals())
    rows = request.rows(formula, data)
    solution, counts = least_squares(rows)
    while True:
        weighted, before = rows.transformed(asymmetric(solution.theta, tau)), solution
        solution, _ = least_squares(weighted)
        if np.array_equal(solution.theta, before.theta):
            method = f"expectile regression (τ = {tau})"
            return assemble(ExpectileFit, request, weighted, solution, counts, method=method)
