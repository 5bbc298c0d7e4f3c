"""Box and Cox's (1964) choice of a power for the response."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.polynomial import Chebyshev
from scipy import special

from betahat.arrays import Array
from betahat.data.summaries import Moments
from betahat.design.batch import Batch
from betahat.design.rows import Rows
from betahat.design.weights import refuse_sampling
from betahat.diagnostics.added_columns import whitened_like
from betahat.display import Section
from betahat.errors import BetahatError, check_fraction
from betahat.fit.capabilities import require
from betahat.fit.fit import Fit, check_fit
from betahat.formula.parser import parse
from betahat.formula.syntax import Node
from betahat.notes import Advice, Note, option
from betahat.results import ESTIMATE_COLUMNS, Titled
from betahat.wording import amount, counted, p_clause, percent

# The powers that a reader knows, simplest first.
_FAMILIAR = (1, 0, 0.5, -1, 2, -0.5, -2, 3)
_NEAR_ENOUGH = 0.03
_GRID, _DEGREE, _CURVE = 25, 19, 201


@dataclass(frozen=True, eq=False, repr=False)
class BoxCox(Titled):
    """The likeliest power λ of the response, with its profile interval. λ = 0 stands for a log.

    The table's statistic is the signed root of the likelihood-ratio test that λ is 0.

    Attributes:
        power: A round value that the data allow.
        formula: The model with that power, for `update`.
        p_unchanged: The p-value for λ = 1, which leaves the response as it is.
        profile: The table `power, loglik`, with the log-likelihood measured from its maximum.
    """

    power: float
    formula: str
    p_unchanged: float
    level: float
    profile: pl.DataFrame = field(repr=False)
    response: str = field(repr=False)

    def sections(self) -> Iterator[Section]:
        yield from super().sections()
        yield (
            f"Against a log (power 0): {p_clause(self.table['p_value'][0])}\n"
            f"Against no change (power 1): {p_clause(self.p_unchanged)}"
        )
        yield "The response can stay as it is." if self.power == 1 else f"Suggested: {self.formula}"


def boxcox(fit: Fit, *, level: float | None = None) -> BoxCox:
    """Find the power of the response under which the errors are nearest to normal and even.

    It maximises the profile likelihood of (y^λ − 1)/λ, as `car::powerTransform`.

    Args:
        fit: A least-squares fit of a positive response.
        level: The confidence level; by default the fit's.
    """
    check_fit(fit, "boxcox")
    level = check_fraction("level", fit.level if level is None else level)
    profile = _Profile.of(fit)
    drop = special.chdtri(1, 1 - level)
    reach = float(np.clip(12 / profile.span, 3, 30))
    grid = np.linspace(-reach, reach, _GRID)
    *coarse, at_zero, at_one = profile.rss(np.append(grid, [0, 1]))
    # The stretch that holds the interval, and a little more to draw.
    near = np.flatnonzero(coarse <= min(coarse) * math.exp(3 * drop / fit.n))
    ends = grid[max(near[0] - 1, 0)], grid[min(near[-1] + 1, _GRID - 1)]
    rss = Chebyshev.interpolate(profile.rss, _DEGREE, ends)
    best = min([*_roots(rss.deriv()), *ends], key=rss)
    least = max(float(profile.rss(np.array([best]))[0]), 1e-300)
    low, high = _interval(rss - rss(best) - least * math.expm1(drop / fit.n), best)
    ratios = [max(fit.n * math.log(max(each, least) / least), 0) for each in (at_zero, at_one)]
    bend, inside = float(rss.deriv(2)(best)), best not in ends
    values = (
        best if inside else math.nan,
        math.sqrt(2 * least / (fit.n * bend)) if inside and bend > 0 else math.nan,
        math.copysign(math.sqrt(ratios[0]), best),
        special.chdtrc(1, ratios[0]),
        low,
        high,
    )
    table = pl.DataFrame(
        {"term": "power"} | dict(zip(ESTIMATE_COLUMNS, map(float, values), strict=True))
    )
    power = rounded_power(best, low, high) if inside or low <= 1 <= high else 1.0
    response = powered(profile.response, power, anchored=fit.constant is not None)
    margin = (high - low) / 2 or 1e-3
    shown = np.linspace(max(low - margin, ends[0]), min(high + margin, ends[1]), _CURVE)
    loglik = -fit.n / 2 * np.log(np.maximum(rss(shown), least) / least)
    return BoxCox(
        f"Box–Cox power for {fit.design.response}, with its {percent(level)} profile interval",
        table,
        tuple(_notes(fit, power, response, reach if not inside else None)),
        power,
        str(fit.design.formula._replace(response=parse(response))),
        float(special.chdtrc(1, ratios[1])),
        level,
        pl.DataFrame({"power": shown, "loglik": loglik}),
        fit.design.response,
    )


def _interval(excess: Any, best: float) -> tuple[float, float]:
    """The nearest roots to either side of the best power. An end that has none is open."""
    roots, (first, last) = _roots(excess), excess.domain
    low = max((x for x in roots if x <= best), default=-math.inf if excess(first) < 0 else best)
    high = min((x for x in roots if x >= best), default=math.inf if excess(last) < 0 else best)
    return low, high


def _roots(series: Any) -> list[float]:
    """The real roots within a Chebyshev series' domain."""
    roots, (low, high) = series.trim(1e-15 * np.abs(series.coef).max()).roots(), series.domain
    return [float(x.real) for x in roots if not x.imag and low < x.real < high]


def scaled_powers(logs: Array, powers: Array) -> Array:
    """(y^λ − 1)/λ for each power (rows), from log y. Its limit at λ = 0 is log y."""
    exponents: Array = powers[:, None] * logs
    np.expm1(exponents, out=exponents)
    exponents /= np.where(powers == 0, 1, powers)[:, None]
    exponents[powers == 0] = logs
    return exponents


class _Profile(NamedTuple):
    """The residual sum of squares of each power of y over its geometric mean.

    On that scale the Jacobian is 1, so the log-likelihood is −n/2 times the log of the sum.

    Attributes:
        centre, span: The mean and the range of log y.
    """

    fit: Fit
    rows: Rows
    response: Node
    centre: float
    span: float

    @classmethod
    def of(cls, fit: Fit) -> _Profile:
        require(fit.least_squares, "`boxcox`")
        refuse_sampling(fit.weight_type, "`boxcox`", "Choose the power without the weights.")
        rows, name = fit.require_rows("`boxcox`"), fit.design.response
        if fit.design.formula.offsets:
            raise BetahatError(
                "An offset is on the response's scale, which a power would change. Make it a term."
            )
        if fit.df_resid < 2 or fit.constant_response:
            why = (
                f"`{name}` never varies" if fit.constant_response else "too few rows are left over"
            )
            raise BetahatError(f"No power can be chosen: {why}. Use more rows or fewer terms.")

        def measure(batch: Batch) -> tuple[Moments, Moments, float]:
            y = rows.response(batch)
            return Moments(y), Moments(batch.origins()[y <= 0] + 1.0), np.log(y[y > 0]).sum()

        values, faults, sum_of_logs = rows.reduce(measure)
        response = rows.frame_spec.numeric[0]
        if faults.n:
            added = amount(1 + math.ceil(-values.low))
            remedy = f"Add a constant, as in I({response.bare().code} + {added}); for counts, use "
            remedy += Advice('`glm` with family="poisson"', "--family poisson") + "."
            if not fit.link.linear:
                remedy = f"It is transformed already: give a fit of `{fit.link.name}` itself."
            raise BetahatError(
                f"A power needs a positive response, and `{name}` is zero or negative in "
                f"{counted(int(faults.n), 'row')} (the first is row {faults.low:.0f}). " + remedy
            )
        return cls(fit, rows, response, sum_of_logs / fit.n, math.log(values.high / values.low))

    def rss(self, powers: Array) -> Array:
        """Each power's RSS, from one pass for the coefficients and one for the residuals."""
        rows, basis = self.rows, self.fit.solution.basis
        # Without a constant to absorb it, the −1 in y^λ − 1 depends on the unit.
        origin = scaled_powers(np.array([-self.centre]), powers) * (self.fit.constant is None)

        def transformed(batch: Batch) -> Array:
            return scaled_powers(np.log(rows.response(batch)) - self.centre, powers) - origin

        responses = whitened_like(rows, transformed)
        moments = rows.reduce(lambda batch: batch.whitened().transposed_dot(responses(batch)))
        thetas = basis @ (basis.T @ moments)

        def squares(batch: Batch) -> Array:
            residuals = responses(batch) - batch.whitened().dot(thetas)
            return np.asarray(np.vecdot(residuals, residuals))

        return rows.reduce(squares)


def rounded_power(best: float, low: float, high: float) -> float:
    """The simplest power within an interval, or all but equal to the best."""
    low, high = min(low, best - _NEAR_ENOUGH), max(high, best + _NEAR_ENOUGH)
    rounder = (round(best * steps) / steps for steps in (1, 2, 4, 10, 20))
    return float(next(power for power in (*_FAMILIAR, *rounder) if low <= power <= high))


def powered(response: Node, power: float, *, anchored: bool = True) -> str:
    """The response to a power, written so that it rises with the response.

    Unless the model is `anchored` by a constant, that takes Box and Cox's own form.
    """
    bare = response.bare()
    if power in (0, 1):
        return f"log({bare.code})" if power == 0 else response.code
    base = bare.code if bare.form in ("name", "call") else f"({bare.code})"
    if not anchored:
        return f"I(({base}^{power:g} - 1) / {power:g})"
    raised = {0.5: f"sqrt({bare.code})", 1: base}.get(abs(power), f"{base}^{abs(power):g}")
    return raised if power == 0.5 else f"I({'-1 / ' * (power < 0)}{raised})"


def _notes(fit: Fit, power: float, response: str, passed: float | None) -> Iterator[Note]:
    if passed:
        yield Note(
            "no_best_power",
            f"The likelihood has no peak between the powers {amount(-passed, 2)} and "
            f"{amount(passed, 2)}, so no power is likely to help.",
        )
    elif power != 1:
        call = Advice("fit.update(result.formula)", f"{response} as the response")
        yield Note(
            "use_power",
            "After a power, the coefficients are on its scale.",
            "Refit with " + call + "; " + option("scale", "response") + " then undoes the power.",
        )
    if not fit.covariance.classical:
        yield Note(
            "assumes_independence",
            "The interval takes the errors to be independent and of equal variance after the "
            f"power, whereas the fit's {fit.covariance.name} errors do not.",
        )
