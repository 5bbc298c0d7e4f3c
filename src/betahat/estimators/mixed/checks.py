"""The checks of a mixed model's assumptions, within its groups and between them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import special

from betahat.arrays import Array
from betahat.data.sampling import RowSample, row_uniforms
from betahat.design.batch import Batch
from betahat.estimators.mixed.effects import RandomEffects
from betahat.estimators.mixed.refitting import Refitter, Response
from betahat.fit.diagnosis import (
    MINOR,
    NORMALITY,
    PROBLEM,
    SHAPE,
    UNTESTED,
    VARIANCE,
    Check,
    Diagnosis,
)
from betahat.fit.estimates import Estimates
from betahat.fit.normality import shapiro_wilk
from betahat.notes import Advice, command
from betahat.results import f_tail

_OUTLIERS = Check(
    "outliers", "Is every row near its fitted value?", "Largest standardised residual"
)
_EFFECTS = Check("group_effects", "Are the groups' effects close to normal?", "Shapiro–Wilk W")
_GROUPS = Check("groups", "Are there enough groups?", "Fewest groups")

_PLOT = Advice('`plot(fit, "residuals")`', "`betahat mixed` with --plot FILE --plot-kind residuals")
_MOST_TESTED, _LEAST_TESTED = 5000, 8
_FEW_GROUPS = 5
# The least departures that matter: a curve, in σ; and the correlation of e² with the mean.
_NOTABLE_CURVE, _NOTABLE_SPREAD = 0.1, 0.1


def mixed_checks(
    fit: Estimates,
    refitter: Refitter,
    effects: Sequence[RandomEffects],
    standardized: Response,
    sigma: float,
) -> Iterator[Diagnosis]:
    """From the residuals about each group's own mean, and from the groups' predicted effects."""
    rows, theta = refitter.rows, fit.solution.theta
    slopes = np.append(theta[:-1], 0) / sigma

    def square(batch: Batch) -> Array:
        return batch.matrix.dot(slopes) ** 2

    def measure(batch: Batch) -> tuple[float, Array, RowSample, RowSample]:
        errors = -batch.matrix.dot(theta) - fit.added_effects(batch)
        scaled, positions = standardized(batch), batch.positions()
        columns = np.array([np.ones(batch.n), batch.matrix.dot(slopes), scaled**2])
        return (
            float(batch.weights * square(batch) @ errors),
            np.dot(columns, columns.T),
            RowSample(row_uniforms(positions, 0), scaled, _MOST_TESTED),
            RowSample(-np.abs(scaled), np.array([scaled, positions + 1]), 1),
        )

    score, products, sample, largest = rows.reduce(measure)
    yield _shape(fit, score / sigma, refitter, square)
    yield _spread(products)
    yield _normality(NORMALITY, [("The errors", sample.values)])
    yield _outlier(fit.n, *largest.values[:, 0])
    yield _normality(_EFFECTS, [pair for each in effects for pair in _standardized_effects(each)])
    yield _enough_groups(effects)


def _shape(fit: Estimates, score: float, refitter: Refitter, square: Response) -> Diagnosis:
    """The score test for adding the square of the population's fitted value."""
    left = refitter.regress(square) if fit.df_model else None
    if left is None or left.perfect:
        return Diagnosis(
            SHAPE, verdict=UNTESTED, text="Too few fitted values differ to show a curve."
        )
    statistic = score**2 / left.rss
    found = Diagnosis(SHAPE, statistic, float(f_tail(statistic, 1, fit.df_resid)))
    if not found.clear:
        return found
    if statistic < _NOTABLE_CURVE**2 * fit.n:
        return found.ruled(
            MINOR, "The residuals curve, but only slightly compared with their spread."
        )
    remedy = "Look at " + _PLOT + ", and try a spline or an interaction."
    return found.ruled(PROBLEM, "The residuals curve with the fitted value.", remedy)


def _spread(products: Array) -> Diagnosis:
    """Koenker's form: n times the squared correlation of e² with the population's fitted value."""
    n = products[0, 0]
    centred = products[1:, 1:] - np.outer(products[0, 1:], products[0, 1:]) / n
    if (centred.diagonal() <= 1e-10 * products.diagonal()[1:]).any():
        return Diagnosis(VARIANCE, verdict=UNTESTED, text="The fitted value never varies.")
    r2 = float(centred[0, 1] ** 2 / centred.diagonal().prod())
    found = Diagnosis(VARIANCE, n * r2, float(special.chdtrc(1, n * r2)))
    if not found.clear:
        return found
    text = f"The errors' spread {'grows' if centred[0, 1] > 0 else 'falls'} with the fitted value"
    if r2 < _NOTABLE_SPREAD**2:
        return found.ruled(MINOR, f"{text}, but by little.")
    remedy = (
        "Give weights, or compare with " + command("lm") + " and errors clustered by the groups."
    )
    return found.ruled(PROBLEM, f"{text}, so the intervals may mislead.", remedy)


def _normality(check: Check, samples: Sequence[tuple[str, Array]]) -> Diagnosis:
    """The least normal of some named samples, with Bonferroni's p-value."""
    tests = [
        (*shapiro_wilk(x), name) for name, x in samples if len(x) >= _LEAST_TESTED and np.ptp(x)
    ]
    if not tests:
        return Diagnosis(check, verdict=UNTESTED, text="There are too few, or they do not vary.")
    w, p_value, name = min(tests, key=lambda each: each[1])
    found = Diagnosis(check, w, min(p_value * len(tests), 1.0))
    text = (
        f"{name} are not normal. That matters for prediction intervals and for the variances' "
        "intervals, and little for the coefficients'."
    )
    return found.ruled(MINOR, text) if found.clear else found


def _standardized_effects(effects: RandomEffects) -> Iterator[tuple[str, Array]]:
    """Each term's predictions over their own spread, which is less in a smaller group."""
    step = -(-effects.modes.shape[1] // _MOST_TESTED)
    for j, name in enumerate(effects.factor.names):
        modes, variances = effects.modes[j], effects.covariance[j, j] - effects.conditional[j, j]
        informed = variances > 1e-8 * effects.covariance[j, j]
        words = f"The effects of `{effects.factor.groups.name}` on `{name}`"
        yield words, (modes[informed] / np.sqrt(variances[informed]))[::step]


def _outlier(n: int, residual: float, row: float) -> Diagnosis:
    found = Diagnosis(_OUTLIERS, abs(residual), min(2 * n * float(special.ndtr(-abs(residual))), 1))
    text = f"Row {int(row):,} lies further from its group's fitted value than chance allows."
    return found.ruled(PROBLEM, text, "Check its values.") if found.clear else found


def _enough_groups(effects: Sequence[RandomEffects]) -> Diagnosis:
    groups = min((each.factor.groups for each in effects), key=len)
    found = Diagnosis(_GROUPS, len(groups))
    if len(groups) >= _FEW_GROUPS:
        return found
    text = f"`{groups.name}` has only {len(groups)} groups, so their variance is poorly estimated."
    return found.ruled(MINOR, text, "If only these groups matter, make it a fixed factor.")
