"""The verdict on each assumption of least squares, and what to do about it.

With enough rows every test rejects. So a finding is a problem only if it is both clear and large
enough to matter, and if the fit's covariance does not already allow for it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from scipy import special

from betahat.covariance.spec import SERIAL, CovarianceSpec
from betahat.diagnostics.boxcox import powered
from betahat.diagnostics.calls import (
    any_of,
    fitting_by,
    leaving_out,
    reformulating,
    resisting,
    updating,
)
from betahat.diagnostics.curvature import CURVED_SHARE, Powers, Reset
from betahat.diagnostics.deletion import LARGE_COOKS_D
from betahat.diagnostics.masking import Masked
from betahat.diagnostics.remedies import RemedyTrials
from betahat.diagnostics.residuals import Extreme, breusch_pagan, durbin_watson, summarize_residuals
from betahat.errors import BetahatError
from betahat.fit.capabilities import require
from betahat.fit.diagnosis import (
    ALPHA,
    HANDLED,
    MINOR,
    NORMALITY,
    PROBLEM,
    SHAPE,
    UNTESTED,
    VARIANCE,
    Check,
    Diagnosis,
)
from betahat.fit.fit import Fit
from betahat.fit.normality import shapiro_wilk
from betahat.notes import Advice, Note, option
from betahat.wording import amount, counted, listing, p_clause

_VARIANCE_SPREAD = 0.2
_FAR_FROM_NORMAL = 0.95
_AUTOCORRELATION = 0.1
_OUTLIER_DFFITS = 0.5
_SKEW = 0.25
_MANY_DF = 50
_LEAST_DF = 3

_ORDER = Check("durbin_watson", "Are neighbouring rows independent?", "Durbin–Watson statistic")
_OUTLIERS = Check("outliers", "Is every row near its fitted value?", "Largest studentised residual")
_INFLUENCE = Check(
    "influence", "Do the estimates hold without any one row?", "Largest Cook's distance"
)

_PLOT = Advice('`plot(fit, "residuals")`', "the fit's --plot FILE.png --plot-kind residuals")
_MOST_NAMED = 8


def least_squares_checks(fit: Fit, seed: int) -> tuple[list[Diagnosis], list[Note]]:
    """The checks of a fit that offers `least_squares`, with notes on how they were made."""
    evidence = _Evidence(fit, seed)
    judged = [judge(evidence) for judge in (_shape, _variance, _order, _normality, _outliers)]
    return [*judged, influential(fit, evidence.summary.sums.pull)], list(evidence.notes())


class _Evidence:
    """What the checks of a least-squares fit's residuals share."""

    def __init__(self, fit: Fit, seed: int) -> None:
        rows = fit.require_rows("`check`")
        if fit.df_resid < _LEAST_DF:
            raise BetahatError(
                f"With {counted(fit.n, 'row')} and {counted(fit.rank, 'coefficient')}, there are "
                "too few residual degrees of freedom to check. Use more rows or fewer terms."
            )
        if fit.perfect:
            raise BetahatError(
                "The fit is perfect, so there are no residuals to check. "
                f"See whether `{fit.design.response}` was computed from the predictors."
            )
        self.fit, self.squares = fit, require(fit.least_squares, "`check`")
        powers = Powers.of(fit, rows)
        self.summary = summarize_residuals(fit, rows, powers, seed)
        self.reset = Reset(fit, rows, powers, self.summary.sums.powers)
        self.breusch_pagan = breusch_pagan(fit, self.summary.sums)
        self.trials = RemedyTrials(fit, rows, self.summary.sample)

    def notes(self) -> Iterator[Note]:
        fit, sampled = self.fit, self.summary.sample.plain.n
        if sampled < fit.n:
            text = f"Normality was tested on {sampled:,} of the {fit.n:,} rows, drawn at random."
            yield Note("sampled", text)
        if self.squares.weighted or self.squares.whitened:
            text = "The residuals were checked after allowing for the errors' stated structure."
            yield Note("whitened", text)


def _power(fit: Fit, power: float) -> Advice:
    response = fit.require_rows("`check`").frame_spec.numeric[0]
    return reformulating(fit, f"{powered(response, power)} ~ .")


def _binomial(fit: Fit) -> str:
    return "For a yes-or-no response, use " + fitting_by(fit, "glm", family="binomial") + "."


def _shape(evidence: _Evidence) -> Diagnosis:
    fit, reset, trials = evidence.fit, evidence.reset, evidence.trials
    test = reset.test(CovarianceSpec.like(fit.covariance.name, fit.dependence))
    if math.isnan(test.statistic):
        why = "too few rows or clusters" if reset.added else "too few distinct fitted values"
        return Diagnosis(SHAPE).ruled(UNTESTED, f"There are {why} to show a curve.")
    found = Diagnosis(SHAPE, test.statistic, test.p_value)
    if not found.clear:
        return found
    if reset.share < CURVED_SHARE:
        share = f"{amount(100 * reset.share, 1)}%"
        return found.ruled(MINOR, f"A curve would explain only {share} of the residual variance.")
    if evidence.breusch_pagan[1] < ALPHA and fit.covariance.classical:
        kind = "HC1" if evidence.squares.demeaned else "HC3"
        robust = reset.test(CovarianceSpec.of(kind, None)).p_value
        if robust > 5 * ALPHA:
            text = f"Unequal variance may be the cause: with {kind} errors, {p_clause(robust)}."
            return found.ruled(MINOR, text)
    text, remedies = "The model misses a curve or an interaction.", []
    if trials.binary:
        return found.ruled(PROBLEM, text, _binomial(fit))
    if missing := trials.missing_terms(CURVED_SHARE):
        terms, explained = missing
        text += f" Further terms would explain {explained:.0%} of the residual variance."
        remedies.append(reformulating(fit, f". ~ . {terms}"))
    if trials.powered and trials.power_straightens(reset.share):
        remedies.insert(0, _power(fit, trials.powered.power))
    if not remedies and trials.masked and (resistant := resisting(fit)):
        text += " Outliers may be the cause."
        remedies.append(resistant)
    return found.ruled(PROBLEM, text, any_of("Try", remedies) or "See the shape in " + _PLOT + ".")


def _variance(evidence: _Evidence) -> Diagnosis:
    fit, trials = evidence.fit, evidence.trials
    statistic, p_value, spread = evidence.breusch_pagan
    if math.isnan(statistic):
        text = "The predictors or the residuals' sizes do not vary."
        return Diagnosis(VARIANCE).ruled(UNTESTED, text)
    found = Diagnosis(VARIANCE, statistic, p_value)
    if not found.clear:
        return found
    if not fit.covariance.classical:
        return found.ruled(
            HANDLED,
            f"The variance is unequal. {fit.covariance.name} errors allow for that, though "
            "prediction intervals do not.",
        )
    if spread < _VARIANCE_SPREAD:
        return found.ruled(MINOR, f"The variance differs by only about {spread:.0%}.")
    group = fit.panel_unit
    remedies = [updating("cluster", group) if group else updating("cov", "HC3")]
    if trials.powered and trials.evens_variance(trials.powered.residuals):
        remedies.append(_power(fit, trials.powered.power))
    elif not evidence.squares.demeaned and trials.evens_variance(trials.by_power_of_mean):
        remedies.append(fitting_by(fit, "gls", variance="power"))
    text = "The variance is unequal, so the standard errors are wrong."
    return found.ruled(PROBLEM, text, any_of("Use", remedies))


def _order(evidence: _Evidence) -> Diagnosis:
    fit, dependence, kind = evidence.fit, evidence.fit.dependence, evidence.fit.covariance.name
    if evidence.squares.demeaned:
        text = "Absorbed effects correlate a group's residuals, so this test does not apply."
        return Diagnosis(_ORDER).ruled(UNTESTED, text)
    statistic, p_value = durbin_watson(fit, evidence.summary)
    found, correlation = Diagnosis(_ORDER, statistic, p_value), 1 - statistic / 2
    if not found.clear:
        return found
    fact = f"Neighbouring rows' residuals correlate by {amount(correlation, 2)}"
    if kind in SERIAL:
        return found.ruled(HANDLED, f"{fact}, which {kind} errors allow for.")
    if evidence.summary.neighbours.clustered / fit.n > correlation / 2:
        return found.ruled(HANDLED, f"{fact}, which {kind} allows for within clusters.")
    if correlation < _AUTOCORRELATION:
        return found.ruled(MINOR, f"{fact}, which is slight.")
    if dependence.time or dependence.serial:
        remedy = (
            updating("cluster", dependence.group) if dependence.group else updating("cov", "HAC")
        )
        return found.ruled(
            PROBLEM, f"{fact}, so the standard errors are wrong.", "Use " + remedy + "."
        )
    if evidence.trials.sorted_by_response:
        return found.ruled(MINOR, f"{fact}, as they must when sorted by the response.")
    return found.ruled(
        MINOR,
        f"{fact}. That matters only if the rows are in order of time or of groups.",
        "If by time, use " + option("cov", "HAC") + "; if by groups, " + option("cluster") + ".",
    )


def _normality(evidence: _Evidence) -> Diagnosis:
    fit, trials, solution = evidence.fit, evidence.trials, evidence.fit.solution
    residuals = evidence.summary.sample.whitened.dot(solution.theta)
    residuals /= -math.sqrt(solution.rss / fit.n)
    if np.ptp(residuals) < 1e-9:
        return Diagnosis(NORMALITY).ruled(UNTESTED, "The residuals do not vary.")
    w, p_value = shapiro_wilk(residuals)
    found, few = Diagnosis(NORMALITY, w, p_value), fit.df_resid < _MANY_DF
    if not found.clear:
        return found
    if w > _FAR_FROM_NORMAL and not few:
        return found.ruled(MINOR, "The residuals are close enough to normal for this many rows.")
    if trials.binary:
        text = "The response is 0 or 1, so the residuals cannot be normal."
        return found.ruled(PROBLEM, text, _binomial(fit))
    text = (
        "The residuals are not normal, and with so few rows the intervals rely on that."
        if few
        else "The residuals are far from normal. With this many rows that harms prediction "
        "intervals more than tests."
    )
    if (tried := trials.powered) and 1 - shapiro_wilk(tried.residuals)[0] < (1 - w) / 2:
        return found.ruled(PROBLEM, text, "Try " + _power(fit, tried.power) + ".")
    # Skew that a few outliers do not account for shows between the inner quantiles too.
    low, middle, high = np.quantile(residuals, [0.1, 0.5, 0.9])
    skewed = abs(high + low - 2 * middle) > _SKEW * (high - low)
    if resistant := resisting(fit, skewed=skewed):
        return found.ruled(
            PROBLEM, text, "For a fit that does not assume it, use " + resistant + "."
        )
    if few and fit.refit and not fit.dependence.inseparable:
        call = Advice("bootstrap(fit)", "`betahat bootstrap`")
        return found.ruled(PROBLEM, text, "Compare them with those of " + call + ".")
    return found.ruled(PROBLEM, text, "See their shape in " + _PLOT + ".")


def _outliers(evidence: _Evidence) -> Diagnosis:
    fit, worst, tested = evidence.fit, evidence.summary.sums.outlier, evidence.summary.sums.tested
    p_value = min(2 * tested * float(special.stdtr(fit.df_resid - 1, -worst.size)), 1.0)
    found = Diagnosis(_OUTLIERS, worst.student_resid, p_value)
    alone = found.clear and abs(worst.dffits) >= _OUTLIER_DFFITS
    if not alone and (masked := evidence.trials.masked):
        resistant = resisting(fit)
        remedy = "Check them for mistakes, and use " + resistant + "." if resistant else ""
        return found.ruled(PROBLEM, _hidden(evidence, masked), remedy)
    if not found.clear:
        return found
    side = "above" if worst.student_resid > 0 else "below"
    fact = f"Row {worst.row} lies far {side} its fitted value"
    if not alone:
        return found.ruled(MINOR, f"{fact}, but hardly moves the fit.")
    remedy = "Check it for a mistake, and use " + (resisting(fit) or leaving_out(fit, worst.row))
    return found.ruled(PROBLEM, f"{fact}.", remedy + ".")


def _hidden(evidence: _Evidence, masked: Masked) -> str:
    fit, sample = evidence.fit, evidence.summary.sample
    which = f"About {len(masked.rows) / sample.plain.n:.1%} of the rows"
    if sample.plain.n == fit.n and not (fit.dependence.time or fit.frequencies):
        rows = np.unique(sample.places[masked.rows]) + 1
        which = "Rows " + listing(map(str, rows), quote="", most=_MOST_NAMED)
    before = fit.solution.beta[masked.column]
    return (
        f"{which} are outliers that mask one another, so that no single one stands out. A "
        f"resistant fit takes `{fit.design.names[masked.column]}` from {amount(before, 3)} to "
        f"about {amount(masked.resistant, 2)}."
    )


def influential(fit: Fit, pull: Extreme) -> Diagnosis:
    """The verdict on the largest Cook's distance."""
    found = Diagnosis(_INFLUENCE, pull.size)
    if pull.size <= LARGE_COOKS_D:
        return found
    remedy = "See whether your conclusions hold without it: " + leaving_out(fit, pull.row) + "."
    return found.ruled(PROBLEM, f"Row {pull.row} alone moves the estimates a long way.", remedy)
