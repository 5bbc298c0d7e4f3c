"""Bootstrap standard errors and intervals for a fit's coefficients."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from betahat.arrays import Array, frozen
from betahat.data.parallel import single_threaded_blas
from betahat.errors import BetahatError, check_choice, check_count, check_fraction
from betahat.fit.fit import Fit, check_fit
from betahat.inference.resampling.intervals import bootstrap_table
from betahat.inference.resampling.plan import OTHER_METHODS, SCHEMES, Plan
from betahat.notes import Note, option
from betahat.results import Titled
from betahat.wording import counted, listing, percent

INTERVALS = {
    "percentile": "percentile",
    "expanded": "expanded percentile",
    "bca": "BCa",
    "studentized": "studentized",
}
_MOST_DRAWS = 10**8
_FEW_IN_TAIL = 10
_MANY_COEFFICIENTS = 0.1


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Titled):
    """A fit's estimates, with standard errors, p-values and intervals from resampling.

    Attributes:
        draws: The coefficients of each replicate (rows), with NaN where it cannot estimate one.
        failed: For each coefficient that some replicates cannot estimate, how many.
        cluster: The column whose groups were resampled whole, if any.
    """

    method: str
    interval: str
    reps: int
    level: float
    seed: int
    cluster: str | None
    failed: dict[str, int]
    draws: Array = field(repr=False)


def bootstrap(
    fit: Fit,
    *,
    reps: int = 2000,
    method: str = "pairs",
    interval: str | None = None,
    level: float | None = None,
    seed: int = 0,
) -> Bootstrap:
    """Resample the data and refit, by cluster if the fit has clusters or groups.

    The standard error is the replicates' standard deviation, as in `sandwich::vcovBS`. A p-value
    is one minus the highest level at which the interval leaves out zero, and at least about 2/reps.

    Args:
        fit: A fit that has its rows.
        reps: The number of replicates.
        method: "pairs" draws rows. "residual" keeps X and draws residuals, which assumes equal
            variances. "wild" keeps X and flips the residuals' signs. For a mixed model,
            "parametric" draws the response from the fit; its default interval is studentized.
        interval: "percentile", "expanded" (Hesterberg 2015), "bca" (Efron 1987) or "studentized"
            (the bootstrap t). The default is "percentile", but where few rows or clusters carry a
            coefficient it is "studentized" for least squares and "expanded" for other fits, and is
            never narrower than the t interval of CR2 or HC3.
        level: The confidence level; by default the fit's.
        seed: The seed of the random numbers.
    """
    check_fit(fit, "bootstrap")
    method = check_choice("method", method, (*SCHEMES, "parametric"))
    interval = interval and check_choice("interval", interval, INTERVALS)
    reps, seed = check_count("reps", reps, 2), check_count("seed", seed, 0)
    level = check_fraction("level", fit.level if level is None else level)
    names = fit.design.names
    if reps * len(names) > _MOST_DRAWS:
        raise BetahatError(f"`reps` can be at most {_MOST_DRAWS // len(names):,} for this model.")
    # Once woken, the threads of BLAS would spin and take cores from the replicates.
    with single_threaded_blas():
        plan = Plan.of(fit, method, interval, level)
        studentize = plan.interval == "studentized" and not plan.restricted
        replicates = plan.scheme.replicate(reps, seed, studentize)
        table = bootstrap_table(fit, plan, replicates, seed, level)[fit.listed]
    estimate = fit.reported.estimate
    draws = frozen(np.where(np.isfinite(estimate), estimate + replicates.moves, np.nan))
    lost = np.isnan(draws).sum(axis=0) * np.isfinite(estimate)
    failed = {name: times for name, times in zip(names, lost.tolist(), strict=True) if times}
    over = f"the {plan.size:,} groups of {plan.cluster}" if plan.cluster else counted(fit.n, "row")
    title = (
        f"{fit.formula}\n{method.capitalize()} bootstrap over {over}: {reps:,} replicates, "
        f"{percent(level)} {INTERVALS[plan.interval]} intervals"
        + (", with the null imposed" if plan.restricted else "")
    )
    draws = draws[:, fit.listed]
    notes = (*fit.caveats, *_notes(fit, plan, method, failed, reps, level))
    return Bootstrap(
        title, table, notes, method, plan.interval, reps, level, seed, plan.cluster, failed, draws
    )


def _notes(
    fit: Fit, plan: Plan, method: str, failed: dict[str, int], reps: int, level: float
) -> Iterator[Note]:
    if failed:
        counts = listing((f"`{name}` in {n:,}" for name, n in failed.items()), quote="", most=6)
        other = ", or use " + option("method", "wild") if fit.least_squares else ""
        yield Note(
            "failed_replicates",
            f"Of {reps:,} replicates, some could not estimate a coefficient: {counts}. Those "
            "results rest on the other replicates.",
            "Merge rare levels" + other + ".",
        )
    if undefined := listing(compress(fit.design.names, plan.undefined), most=6):
        yield Note(
            "single_unit",
            f"There is no interval for {undefined}: the estimate rests on a single row or cluster, "
            "whose variation resampling cannot show.",
        )
    if plan.few and plan.interval in ("percentile", "bca"):
        yield Note(
            "few_units",
            "The estimates rest on few rows or clusters, so these intervals tend to be too narrow.",
            "Leave out " + option("interval") + " for ones that allow for that.",
        )
    if method == "residual" and not (fit.covariance.classical or plan.cluster):
        yield Note(
            "assumes_equal_variances",
            "The residual bootstrap assumes equal variances, which the fit's covariance does not.",
            "Use " + OTHER_METHODS + " to allow unequal ones.",
        )
    if method != "pairs" and fit.rank > _MANY_COEFFICIENTS * fit.n:
        remedy = option("interval", "studentized") + " allows for that in the intervals."
        yield Note(
            "small_residuals",
            f"With {fit.rank:,} coefficients for {fit.n:,} rows, residuals understate errors: "
            f"the standard errors are about {1 - (fit.df_resid / fit.n) ** 0.5:.0%} too small.",
            "" if plan.interval == "studentized" else remedy,
        )
    if fit.least_squares and fit.least_squares.whitened:
        text = "The fitted correlation and variances are held fixed in every replicate."
        yield Note("structure_fixed", text)
    if (reps + 1) * (1 - level) / 2 < _FEW_IN_TAIL:
        yield Note(
            "few_replicates",
            f"Few replicates lie beyond the ends of a {percent(level)} interval, so those ends "
            "are imprecise.",
            f"Use at least {round(2 * _FEW_IN_TAIL / (1 - level)):,} replicates.",
        )
