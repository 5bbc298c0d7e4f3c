"""The check of shape for a fit that has scores but no sum of squares, such as a quantile's."""

from __future__ import annotations

import math

from betahat.covariance.scores import Scores
from betahat.covariance.spec import SERIAL
from betahat.diagnostics.added_columns import score_tests
from betahat.diagnostics.calls import ADD_CURVES, reformulating
from betahat.diagnostics.curvature import CURVED_SHARE, Powers
from betahat.diagnostics.missing_terms import best_change, candidates
from betahat.diagnostics.residuals import sampled
from betahat.fit.capabilities import NO_ROWS, NO_SCORES, Unavailable
from betahat.fit.diagnosis import MINOR, PROBLEM, SHAPE, UNTESTED, Diagnosis
from betahat.fit.fit import Fit

_SHAPE = SHAPE._replace(statistic="RESET score statistic")


def exogenous_scores(fit: Fit) -> Scores | Unavailable:
    """The scores, if under a sound model no function of the columns predicts their residuals."""
    if fit.endogenous:
        return NO_SCORES.because("some of its columns are correlated with the errors")
    return fit.scores if fit.rows else NO_ROWS


def scored_shape(fit: Fit, seed: int) -> Diagnosis:
    """RESET as a robust score test, with the one term that would do most to mend the model."""
    if any(note.code == "tied_response" for note in fit.caveats):
        text = "The response moves in steps, which this test would mistake for a curve."
        return Diagnosis(_SHAPE).ruled(UNTESTED, text)
    if fit.covariance.name in SERIAL:
        text = "The errors are correlated in time, which this test would mistake for a curve."
        return Diagnosis(_SHAPE).ruled(UNTESTED, text)
    powers = Powers.of(fit, fit.require_rows("`check`"))
    ((statistic, p_value),) = score_tests(fit, lambda batch: [powers.columns(batch.matrix)])
    if math.isnan(statistic):
        text = "There are too few distinct fitted values to show a curve."
        return Diagnosis(_SHAPE).ruled(UNTESTED, text)
    if not (found := Diagnosis(_SHAPE, statistic, p_value)).clear:
        return found
    if statistic < CURVED_SHARE * fit.n:
        return found.ruled(MINOR, "The residuals curve, but only slightly.")
    return found.ruled(PROBLEM, "The model misses a curve or an interaction.", _remedy(fit, seed))


def _remedy(fit: Fit, seed: int) -> str:
    sample = sampled(fit, seed, lambda batch: batch.matrix)
    if not (terms := list(candidates(fit, sample, few=True))):
        return ADD_CURVES
    tests = score_tests(fit, lambda batch: [term.columns(batch.matrix) for term in terms])
    change = best_change(terms, [statistic for statistic, _ in tests], sample)
    return "Try " + reformulating(fit, change) + "."
