"""How strong an unmeasured confounder must be to change a conclusion (Cinelli and Hazlett 2020)."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from betahat.arrays import Array
from betahat.data.source import as_names
from betahat.display import Section
from betahat.errors import BetahatError, check_fraction
from betahat.fit.capabilities import require
from betahat.fit.fit import Fit, check_fit
from betahat.inference.names import Names
from betahat.notes import Note, command
from betahat.results import Titled, estimate_table, t_quantile
from betahat.wording import amount, listing, number, percent


@dataclass(frozen=True, eq=False, repr=False)
class Sensitivity(Titled):
    """A coefficient's sensitivity to a confounder that was left out.

    A confounder's strength is two partial R²: with the term, and with the response.

    Attributes:
        classical_std_error: The standard error under equal variances, which scales any bias.
        partial_r2: The share of the response's remaining variation that the term explains.
        robustness_value: The strength, on both sides, that would remove `reduce` of the estimate.
        robustness_value_interval: The strength at which the interval would reach that value.
        bounds: The estimate under confounders that are multiples of the benchmarks, if any.
    """

    term: str
    estimate: float
    std_error: float
    classical_std_error: float
    df: float
    level: float
    reduce: float
    partial_r2: float
    robustness_value: float
    robustness_value_interval: float
    bounds: pl.DataFrame | None

    def adjusted(self, r2_term: Any, r2_response: Any) -> Any:
        """The estimate once a confounder of this strength, at its most harmful, is allowed for."""
        return _adjusted(self.estimate, self.classical_std_error, self.df, r2_term, r2_response)

    def sections(self) -> Iterator[Section]:
        yield from super().sections()
        goal = "zero" if self.reduce == 1 else number(self.estimate * (1 - self.reduce))
        level, enough = percent(self.level), self.robustness_value_interval
        interval = f"The {level} interval already includes {goal}." if enough == 0 else ""
        if enough > 0:
            interval = f"At {_share(enough)}, the {level} interval would include {goal}."
        yield (
            f"To bring the estimate to {goal}, an unmeasured confounder would have to explain "
            f"{_share(self.robustness_value)} of the remaining variation in both `{self.term}` and "
            f"the response. {interval}"
        )
        if self.bounds is not None:
            yield "With a confounder whose strength is a multiple of a measured covariate's"
            yield self.bounds


def _share(value: float) -> str:
    return f"{number(100 * value, 3)}%"


def _adjusted(estimate: float, classical: float, df: float, r2_term: Any, r2_response: Any) -> Any:
    bias = classical * np.sqrt(df * np.multiply(r2_response, r2_term) / np.subtract(1, r2_term))
    return estimate - math.copysign(1, estimate) * bias


class _Coefficient(NamedTuple):
    place: int
    estimate: float
    std_error: float
    classical: float
    df: float


def sensitivity(
    fit: Fit,
    term: str,
    *,
    benchmark: str | Sequence[str] | None = None,
    strength: float | Sequence[float] = (1, 2, 3),
    reduce: float = 1.0,
    level: float | None = None,
) -> Sensitivity:
    """How strong an unmeasured confounder must be to explain a coefficient away.

    With f = |t|/√df for the classical t, the partial R² is f²/(1 + f²) and the robustness value is
    (√(f⁴ + 4f²) − f²)/2. Both are facts of least squares, and hold under any covariance.

    Args:
        fit: A least-squares fit.
        term: A coefficient, or a term with one column.
        benchmark: Covariates to compare the confounder with.
        strength: How many times as strong as each benchmark the confounder is.
        reduce: The share of the estimate to explain away.
        level: The confidence level; by default the fit's.
    """
    check_fit(fit, "sensitivity")
    if require(fit.least_squares, "`sensitivity`").whitened:
        raise BetahatError(
            "`sensitivity` holds for ordinary or weighted least squares only, and this fit models "
            "its errors' variance or correlation. Give it a fit from " + command("lm") + "."
        )
    level = check_fraction("level", fit.level if level is None else level)
    reduce = 1.0 if reduce == 1 else check_fraction("reduce", reduce, 0.5)
    own = _coefficient(fit, term)
    name, df = fit.design.names[own.place], fit.df_resid
    f = abs(own.estimate) / own.classical / math.sqrt(df)
    critical = (
        t_quantile(level, min(own.df, df - 1)) / math.sqrt(df - 1) * own.std_error / own.classical
    )
    values = {
        "partial_r2": f**2 / (1 + f**2),
        "robustness_value": _robustness(reduce * f, 0),
        "robustness_value_interval": _robustness(reduce * f, float(critical)),
    }
    columns = {"term": name, "estimate": own.estimate, "std_error": own.std_error} | values
    notes = []
    if not fit.covariance.classical:
        notes.append(
            Note(
                "robust_sensitivity",
                "Results on the interval assume that a confounder would change the fit's standard "
                f"error ({fit.covariance.name}) in the same ratio as the classical one.",
            )
        )
    bounds = [_bounds(fit, own, each, strength, level, notes) for each in as_names(benchmark)]
    return Sensitivity(
        f"Sensitivity of {name} to unmeasured confounding",
        pl.DataFrame([columns]),
        (*fit.caveats, *notes),
        name,
        own.estimate,
        own.std_error,
        own.classical,
        df,
        level,
        reduce,
        **values,
        bounds=pl.concat(bounds) if bounds else None,
    )


def _robustness(f: float, critical: float) -> float:
    if math.isnan(critical):
        return math.nan
    if f * critical > 1:  # so strong a confounder would also narrow the interval
        return (f**2 - critical**2) / (1 + f**2)
    excess = max(f - critical, 0)
    return 2 * excess / (excess + math.sqrt(excess**2 + 4))


def _places(fit: Fit, name: str) -> list[int]:
    """The estimated columns of a coefficient or a term."""
    if not isinstance(name, str):
        raise BetahatError(f"`term` takes one name, not a {type(name).__name__}.")
    kept = fit.reported.estimable
    if not (places := [place for place in Names(fit.design).select(name) if kept[place]]):
        raise BetahatError(f"`{name}` has no estimate, because it follows from other columns.")
    return places


def _coefficient(fit: Fit, term: str) -> _Coefficient:
    place, *others = _places(fit, term)
    if others:
        names = listing((fit.design.names[k] for k in (place, *others)), last="or")
        raise BetahatError(f"`{term}` has several coefficients. Choose {names}.")
    if not fit.covariance.classical:
        require(fit.unrounded, "`sensitivity` under robust standard errors")
    if fit.df_resid < 2 or fit.perfect:
        raise BetahatError(
            "The fit leaves no variation for a confounder to explain. Use fewer terms."
        )
    every = fit.coefficients
    classical = std_error = float(every.std_error[place])
    if not fit.covariance.classical:
        sigma = require(fit.least_squares, "`sensitivity`").sigma
        classical = sigma * float(np.linalg.norm(every.loadings[place]))
    df = float(np.broadcast_to(every.df, len(every.estimate))[place])
    return _Coefficient(place, float(every.estimate[place]), std_error, classical, df)


def _bounds(
    fit: Fit,
    own: _Coefficient,
    benchmark: str,
    strength: float | Sequence[float],
    level: float,
    notes: list[Note],
) -> pl.DataFrame:
    """Cinelli and Hazlett's bounds, for a confounder orthogonal to the covariates."""
    require(fit.unrounded, "A benchmark")
    if own.place in (places := _places(fit, benchmark)):
        raise BetahatError(f"`{benchmark}` cannot be its own benchmark. Choose another covariate.")
    times = _multiples(strength)
    loadings = fit.coefficients.loadings
    span = np.linalg.qr(loadings[places].T)[0]
    with_term = np.sum((loadings[own.place] @ span) ** 2) / np.sum(loadings[own.place] ** 2)
    odds_response = np.sum((fit.solution.coordinates[:, -1] @ span) ** 2) / fit.solution.rss
    r2_term = times * with_term / (1 - with_term)
    with np.errstate(divide="ignore", invalid="ignore"):
        collider = r2_term * with_term / (1 - times * with_term)
        r2_response = (np.sqrt(times) + np.sqrt(collider)) ** 2 / (1 - collider) * odds_response
    if (impossible := r2_term >= 1).any():
        notes.append(
            Note(
                "impossible_confounder",
                f"No confounder can be {amount(times[impossible].min())} times as strong as "
                f"`{benchmark}`: it would explain more than all of "
                f"`{fit.design.names[own.place]}`.",
            )
        )
    r2_term, r2_response = np.where(impossible, np.nan, [r2_term, np.minimum(r2_response, 1)])
    if (capped := r2_response == 1).any():
        notes.append(
            Note(
                "worst_confounder",
                f"At strength {amount(times[capped].min())}, a confounder like `{benchmark}` "
                "would explain all that remains of the response. That is the worst case, and has "
                "no interval.",
            )
        )
    df = fit.df_resid
    estimate = _adjusted(own.estimate, own.classical, df, r2_term, r2_response)
    std_error = own.std_error * np.sqrt((1 - r2_response) / (1 - r2_term) * df / (df - 1))
    std_error[capped] = np.nan
    table = estimate_table([benchmark] * len(times), estimate, std_error, own.df, level)
    strengths = pl.DataFrame({"strength": times, "r2_term": r2_term, "r2_response": r2_response})
    return strengths.insert_column(0, table["term"].alias("benchmark")).hstack(
        table.drop("term", "statistic", "p_value")
    )


def _multiples(strength: float | Sequence[float]) -> Array:
    times = np.ravel(strength)
    if times.dtype.kind not in "if" or not (times.size and ((times > 0) & (times < np.inf)).all()):
        raise BetahatError(
            f"`strength` takes positive numbers, such as (1, 2, 3), not {strength!r}."
        )
    return times.astype(float)
