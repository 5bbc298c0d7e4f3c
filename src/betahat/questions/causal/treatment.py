"""The average effect of a treatment with two values, allowing for measured confounders."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from betahat.arrays import Array, Indices
from betahat.covariance.clustered import few_clusters
from betahat.data.changes import in_one_call
from betahat.data.opening import Data, as_source
from betahat.data.source import as_names
from betahat.design.prepare import reading_notes
from betahat.display import Section
from betahat.errors import BetahatError, check_choice, check_count, check_fraction, warn
from betahat.estimators.glm.auxiliary import family_model
from betahat.inference.marginal.quantities import with_ratios
from betahat.notes import Note, option
from betahat.questions.causal import balance, estimators
from betahat.questions.causal.arm_models import arm_fits, require_events
from betahat.questions.causal.arms import Arms, read_arms
from betahat.questions.causal.effect_error import (
    IndependentUnits,
    among,
    large_sample_error,
    remaining_bias,
    small_sample_error,
)
from betahat.questions.causal.estimators import Estimate, Study
from betahat.questions.causal.matching import matching, stratification
from betahat.questions.causal.nuisance import Nuisance, logistic
from betahat.questions.causal.ratios import outcome_name, sentence
from betahat.results import Titled, estimate_table
from betahat.wording import amount, counted, listing, number, percent

METHODS = {
    "regression": "regression in each arm",
    "ipw": "inverse-propensity weighting",
    "aipw": "doubly robust weighting (AIPW)",
    "stratify": "stratification on the propensity",
    "match": "matching on the propensity",
}
_ASSUMPTION = Note(
    "no_unmeasured_confounding",
    "This is a causal effect only if the covariates include every common cause of the treatment "
    "and the outcome, and nothing that the treatment affects.",
)
_NO_ERROR = Note(
    "undefined_error",
    "There is no standard error: the estimate rests on a row or cluster that its arm's model fits "
    "exactly, such as the only treated row of a level.",
    "Merge rare levels, or use fewer covariates.",
)


@dataclass(frozen=True, eq=False, repr=False)
class TreatmentEffect(Titled):
    """An average treatment effect.

    Attributes:
        n: The number of rows that it rests on.
        arm_means: The target's mean outcome under each treatment, by label: control, then treated.
        balance: Each covariate's mean by arm, and its standardised difference before and after.
        propensity: Each input row's chance of treatment; NaN for a row that was not used.
        weights: Each input row's weight within its arm: 0 if trimmed or unmatched, NaN if not used.
        arm: For each input row, 1 if treated and 0 if not; NaN if not used.
        finding: The effect in words.
    """

    method: str
    estimand: str
    treatment: str
    treated: str
    control: str
    n: int
    level: float
    arm_means: dict[str, float]
    balance: pl.DataFrame
    propensity: Array = field(repr=False)
    weights: Array = field(repr=False)
    arm: Array = field(repr=False)
    finding: str

    def sections(self) -> Iterator[Section]:
        yield from super().sections()
        yield self.finding
        if self.balance.height:
            yield "Balance (smd: the difference between the arms, in standard deviations)"
            yield self.balance


@in_one_call
def treatment_effect(
    formula: str,
    data: Data,
    *,
    treatment: str,
    method: str | None = None,
    estimand: str = "ATE",
    family: str | None = None,
    link: str | None = None,
    treated: Any = None,
    propensity: str | None = None,
    exact: str | Sequence[str] | None = None,
    strata: int | None = None,
    trim: float | Sequence[float] | None = None,
    cov: str | None = None,
    cluster: str | None = None,
    subset: str | None = None,
    level: float = 0.95,
) -> TreatmentEffect:
    """Estimate how much a treatment changes the mean outcome.

    Standard errors allow for the fitted propensity and outcome models, by stacked estimating
    equations. For matching and strata, those of a linear approximation rescale the variance that
    a known propensity would give. The effect is the treated mean minus the control mean.

    Args:
        formula: "outcome ~ covariates". Every model has an intercept.
        data: A file, a table, or a dict of columns. A row with a missing value is dropped.
        treatment: A column with two values.
        method: "aipw" (the default), "regression", "ipw", "stratify" or "match" (the default
            with `exact`).
        estimand: "ATE" averages the effect over all rows, and "ATT" over the treated.
        family: As in `glm`, for the outcome's models. The effect is still a difference of
            means, such as a risk difference, and the table also has their ratio.
        link: The family's link, if not its default.
        treated: The value that counts as treated; by default the one that the labels show, as in
            0 and 1, or "drug" and "placebo". Failing that, the ATE takes the second level.
        propensity: The logistic model's own covariates, such as "~ age + I(age^2)".
        exact: Columns on which matches must agree.
        strata: For "stratify", how many; by default about √n.
        trim: Keep rows whose propensity is within `trim` to 1 − `trim`, or within (low, high).
        cov: By default the errors are corrected for small arms, uneven weights and few clusters.
            "HC0" gives the plain large-sample sandwich.
        cluster: A column within whose groups the rows may be correlated.
        subset: A condition on the rows.
        level: The confidence level.
    """
    exact, clusters = as_names(exact), as_names(cluster)
    method = check_choice("method", method or ("match" if exact else "aipw"), METHODS)
    estimand = check_choice("estimand", estimand, ("ATE", "ATT"))
    level = check_fraction("level", level)
    strata, bounds = None if strata is None else check_count("strata", strata), _bounds(trim)
    cov, on_treated = cov and check_choice("cov", cov, ("HC0",)), estimand == "ATT"
    if exact and method != "match":
        raise BetahatError(option("exact") + " goes with " + option("method", "match") + ".")
    if len(clusters) > 1:
        raise BetahatError(option("cluster") + " takes one column here. Choose the coarser.")
    source, glm = as_source(data), family_model(family, link)
    arms = read_arms(
        formula,
        source,
        treatment,
        treated,
        on_treated,
        propensity,
        exact,
        clusters,
        subset,
        glm,
    )
    (rows, matrix), modelled = arms.whole, method in ("aipw", "regression")
    for offset in () if modelled else rows.design.formula.offsets:
        raise offset.span.error(
            "This method has no model of the outcome to hold an offset. Use "
            + option("method", "aipw")
            + ", or make the outcome a rate, as in I(events / years)."
        )
    try:
        model, chances = logistic(
            arms.for_propensity.matrix, arms.for_propensity.rows.shift, arms.treated
        )
    except BetahatError as failure:
        raise BetahatError(
            f"The covariates predict `{treatment}` perfectly, so the arms do not overlap and no "
            "rows are comparable. Leave out any covariate that restates the treatment."
        ) from failure
    everyone = Study(arms.outcome, arms.treated, model.fitted, chances, on_treated)
    kept, warnings, notes = _comparable(arms, everyone, bounds)
    study, units = everyone.take(kept), IndependentUnits(matrix.n, kept, arms.clusters)
    if glm:
        require_events(glm, study, arms.labels)
    fits = arm_fits(arms, kept, study, glm, warnings) if modelled else []

    def estimated(study: Study, fits: list[Nuisance | None]) -> tuple[Estimate, float, float]:
        """The estimate, its standard error and their degrees of freedom."""
        if method == "match":
            estimate = matching(study, None if arms.cells is None else arms.cells[kept])
        elif method == "stratify":
            estimate = stratification(study, strata and min(strata, len(study.outcome)))
        elif method == "ipw":
            estimate = estimators.weighting(study)
        else:
            estimate = estimators.outcome_regression(study, fits, method == "aipw")
        if cov:
            return estimate, *large_sample_error(estimate, model, units)
        return estimate, *small_sample_error(study, estimate, model, units, method)

    estimate, std_error, df = estimated(study, fits)
    means = rows.shift.by[-1] + np.array(estimate.means)
    effect = estimate_table([estimand], np.diff(estimate.means), np.array([std_error]), df, level)
    control, other = (
        f"with {treatment} = {label} ({number(mean)})"
        for label, mean in zip(arms.labels, means, strict=True)
    )
    finding = f"The estimate is the mean outcome {other} minus that {control}."
    if glm:
        # To first order the log ratio errs as the difference does, with each arm in its own mean.
        log_ratio, error, own_df = np.full(1, np.nan), math.nan, df
        if means.min() > 0:
            relative = study._replace(outcome=study.outcome / means[study.treated.astype(np.intp)])
            scaled = [fit and fit.over(mean) for fit, mean in zip(fits, means, strict=False)]
            log_ratio, (_, error, own_df) = np.diff(np.log(means)), estimated(relative, scaled)
        logs = estimate_table([estimand], log_ratio, np.array([error]), own_df, level)
        effect = with_ratios(effect, logs)
        when = f"with {treatment} at {arms.labels[1]} rather than {arms.labels[0]}"
        finding = sentence(glm.mean_name, outcome_name(rows.design), when, means[0], effect, level)
    weights = among(matrix.n, kept, estimate.weights)
    table = balance.balance_table(
        rows.design.names, matrix, rows.shift.by, arms.treated, weights, not study.on_treated
    )
    dense_names = np.array([*rows.design.names, ""])[matrix.at][1:-1].tolist()
    warnings += filter(None, [balance.poor_overlap(study, matrix.dense[1:-1, kept], dense_names)])
    notes += few_clusters(df) if cov else ()
    warnings += [_NO_ERROR] if math.isnan(std_error) else []
    for warning in warnings:
        warn(warning)
    notes += [*balance.imbalance(table), *balance.effective_sizes(study, estimate.weights)]
    if method == "stratify":
        notes += balance.coarseness(remaining_bias(study, estimate.coefficients), std_error)
    return TreatmentEffect(
        _title(arms, study, treatment, method, exact, _errors(cov, clusters, df), level),
        effect,
        (*warnings, *notes, _ASSUMPTION),
        method=method,
        estimand=estimand,
        treatment=treatment,
        treated=arms.labels[1],
        control=arms.labels[0],
        n=len(study.outcome),
        level=level,
        arm_means=dict(zip(arms.labels, means.tolist(), strict=True)),
        balance=table,
        propensity=arms.in_input_order(everyone.propensity),
        weights=arms.in_input_order(weights),
        arm=arms.in_input_order(arms.treated),
        finding=finding,
    )


def _bounds(trim: float | Sequence[float] | None) -> tuple[float, float]:
    given: Any = 0 if trim is None else trim
    try:
        low, high = map(float, given if np.ndim(given) else (given, 1 - given))
    except (TypeError, ValueError):
        low = high = math.nan
    if not 0 <= low < high <= 1:
        raise BetahatError(
            option("trim")
            + " must be a propensity below 0.5, such as 0.05, or a pair (low, high), "
            f"not {trim!r}."
        )
    return low, high


def _comparable(
    arms: Arms, study: Study, bounds: tuple[float, float]
) -> tuple[Indices | slice, list[Note], list[Note]]:
    """The rows left after trimming and exact matching; then the warnings and notes so far."""
    notes, warnings = reading_notes(arms.whole.rows)
    notes += arms.row_counts.notes()
    treated, on_treated = study.treated, study.on_treated
    keep = (bounds[0] <= study.propensity) & (study.propensity <= bounds[1])
    if trimmed := int(np.count_nonzero(~keep)):
        text = (
            f"Trimmed {counted(trimmed, 'row')} ({np.count_nonzero(treated & ~keep):,} treated) "
            f"with a propensity outside {amount(bounds[0])} to {amount(bounds[1])}. "
            "The effect is that among the rest."
        )
        notes.append(Note("trimmed", text))
    remedy = "Use a smaller " + option("trim") + "." if trimmed else "Give more rows."
    if arms.cells is not None:
        present = [np.bincount(arms.cells, keep & arm) > 0 for arm in (~treated, treated)]
        unmatched = keep & ~(present[0] & present[1])[arms.cells]
        keep &= ~unmatched
        if lost := int(np.count_nonzero(unmatched & treated if on_treated else unmatched)):
            remedy = "Match exactly on fewer or coarser columns."
            text = (
                f"Left out {counted(lost, 'treated row' if on_treated else 'row')} with no exact "
                "match in the other arm. The effect is that among the rest."
            )
            warnings.append(Note("unmatched", text, remedy))
    for label, arm in zip(arms.labels, (~treated, treated), strict=True):
        if (count := int(np.count_nonzero(keep & arm))) < 2:
            raise BetahatError(
                f"The arm {label!r} has {counted(count, 'row')} to compare, and needs two. "
                + remedy
            )
        if arms.clusters is not None and not np.ptp(arms.clusters[keep & arm]):
            raise BetahatError(
                f"The arm {label!r} lies in one cluster, so the treatment's effect cannot be told "
                "from that cluster's own. Each arm needs several clusters."
            )
    return slice(None) if keep.all() else np.flatnonzero(keep), warnings, notes


def _errors(cov: str | None, clusters: tuple[str, ...], df: float) -> str:
    errors = f"clustered by {clusters[0]}" if clusters else "robust"
    if cov or math.isnan(df):
        return errors
    return f"{errors}, corrected for small samples ({amount(df, 3)} df)"


def _title(
    arms: Arms,
    study: Study,
    treatment: str,
    method: str,
    exact: tuple[str, ...],
    errors: str,
    level: float,
) -> str:
    control, treated = (int(np.count_nonzero(arm)) for arm in study.arms)
    how, target = METHODS[method], "the treated" if study.on_treated else "all rows"
    if exact:
        within = listing(exact, quote="")
        how = (
            f"{how} within {within}"
            if arms.for_propensity.rows.design.terms
            else f"matching on {within}"
        )
    return (
        f"Effect of {treatment} ({arms.labels[1]} against {arms.labels[0]}) on "
        f"{arms.whole.rows.design.response}, averaged over {target}\n"
        f"By {how}, on {treated:,} treated and {counted(control, 'control row')}\n"
        f"Standard errors: {errors}; {percent(level)} interval"
    )
