"""The power of a test in another study like the fit's, and the rows that the study needs."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from scipy import special

from betahat.arrays import Array
from betahat.errors import BetahatError, check_count, check_fraction
from betahat.fit.fit import Fit, check_fit
from betahat.inference import wald
from betahat.inference.marginal.axes import as_number, count_levels
from betahat.inference.names import Names
from betahat.notes import Note, option
from betahat.results import Titled, f_quantile
from betahat.wording import amount, counted, listing, percent

MOST_ROWS = 10**12
# Beyond this the power is 1 to rounding, unless the test has next to no degrees of freedom.
_MOST_NONCENTRALITY = 1e8
_FEW_DF = 50


class PowerCurve(NamedTuple):
    """An F test on `df` and `df_denom` degrees of freedom in a study of `n` rows, at other sizes.

    Attributes:
        spent: The degrees of freedom that the model uses up at any size.
    """

    n: int
    noncentrality: float
    df: int
    df_denom: float
    spent: int
    alpha: float

    def __call__(self, n: Any) -> Array:
        """The power with n rows; NaN if they leave no degrees of freedom."""
        growth = np.asarray(n) / self.n
        shift = np.minimum(growth * self.noncentrality, _MOST_NONCENTRALITY)
        df_denom = np.round((self.df_denom + self.spent) * growth - self.spent, 9)
        critical = f_quantile(1 - self.alpha, self.df, df_denom)
        if math.isinf(self.df_denom):
            missed = special.chndtr(self.df * critical, self.df, shift)
        else:
            missed = special.ncfdtr(self.df, df_denom, shift, critical)
        return np.where(df_denom >= 1, 1 - np.nan_to_num(missed), np.nan)

    def rows_for(self, target: float) -> int:
        """The least n that has this power; `MOST_ROWS` if none below that has."""
        sizes = range(MOST_ROWS)
        return bisect_left(sizes, True, self.spent + 1, key=lambda n: bool(self(n) >= target))


@dataclass(frozen=True, eq=False, repr=False)
class Power(Titled):
    """The table `n, power`. `curve(n)` gives the power at any other n."""

    effect: dict[str, float]
    alpha: float
    curve: PowerCurve = field(repr=False)


def power(
    fit: Fit,
    effect: Mapping[str, Any],
    *,
    n: int | Sequence[int] | None = None,
    target: float | Sequence[float] | None = None,
    alpha: float = 0.05,
) -> Power:
    """The chance that a study like the fit's finds an effect, or the rows that it needs to.

    The test is the F test that the coefficients in `effect` are zero. If they are b, and have the
    covariance V in the fit's n₀ rows, its noncentrality with n rows is (n/n₀)·bᵀV⁻¹b.

    Args:
        fit: A fit to a pilot study, or to data like those to come.
        effect: For each coefficient, the least value that matters. A term may have a list.
        n: Numbers of rows, whose power is wanted.
        target: Powers, whose least numbers of rows are wanted. Without `n` it is 0.8.
        alpha: The size of the test.
    """
    check_fit(fit, "power")
    if n is not None and target is not None:
        raise BetahatError("Give " + option("n") + " or " + option("target") + ", not both.")
    values = _by_coefficient(fit, effect)
    curve = _curve(fit, values, check_fraction("alpha", alpha, 0.05))
    if n is None:
        targets = _listed("target", 0.8 if target is None else target)
        sizes = [curve.rows_for(check_fraction("target", each, 0.8)) for each in targets]
    else:
        sizes = [check_count("n", each) for each in _listed("n", n)]
    if max(sizes) >= MOST_ROWS:
        raise BetahatError(f"This takes {MOST_ROWS:.0e} rows or more. Check the effect's units.")
    if np.isnan(powers := curve(sizes)).any():
        raise BetahatError(
            f"With {counted(min(sizes), 'row')} the test has no degrees of freedom. "
            f"Give at least {curve.rows_for(0):,}."
        )
    named = {fit.design.names[place]: value for place, value in values.items()}
    sought = listing((f"{name} = {amount(value)}" for name, value in named.items()), quote="")
    title = f"Power to find {sought}, in a test at the {percent(alpha)} level\n"
    title += f"For data like the {counted(fit.n, 'row')} of {fit.formula}"
    table, notes = pl.DataFrame({"n": sizes, "power": powers}), tuple(_notes(fit, curve, sizes))
    return Power(title + wald.under(fit.covariance), table, notes, named, alpha, curve)


def _listed(name: str, given: Any) -> list[Any]:
    if not (items := np.ravel(np.array(given, object)).tolist()):
        raise BetahatError(option(name) + " is empty. Give at least one value.")
    return list(items)


def _by_coefficient(fit: Fit, effect: Any) -> dict[int, float]:
    if not (isinstance(effect, Mapping) and effect):
        example = f'{{"{fit.design.names[-1]}": 0.5}}'
        raise BetahatError(f"`effect` maps coefficients to values that matter, as {example} does.")
    names, values = Names(fit.design), dict[int, float]()
    for name, given in effect.items():
        places, items = names.select(name), _listed("effect", given)
        if len(items) != len(places):
            columns = listing(fit.design.names[place] for place in places)
            raise BetahatError(f"`{name}` needs one value for each coefficient: {columns}.")
        values |= {j: as_number(name, item) for j, item in zip(places, items, strict=True)}
    if not any(values.values()):
        raise BetahatError("The effect is zero. Give the least value that would matter.")
    return values


def _curve(fit: Fit, values: dict[int, float], alpha: float) -> PowerCurve:
    tested, covariance = wald.subset_of(fit.reported, list(values)), fit.covariance
    if not tested.estimable.all():
        unknown = fit.design.names[list(values)[tested.estimable.argmin()]]
        raise BetahatError(f"The fit has no estimate of `{unknown}`. Choose another coefficient.")
    covariance.check_joint(tested.loadings)
    departure = wald.Departure.of(tested.loadings, np.array(list(values.values())))
    df_denom = wald.wald(covariance, departure)[1]
    gaps, variance = departure.gaps, covariance.matrix(departure.directions)
    noncentrality = float(gaps @ np.linalg.solve(variance, gaps))
    by_rows = df_denom == fit.df_resid or math.isinf(df_denom)
    return PowerCurve(fit.n, noncentrality, len(gaps), df_denom, fit.rank if by_rows else 1, alpha)


def _in_groups(fit: Fit, sizes: list[int]) -> str:
    """A sentence that restates numbers of rows as numbers of the fit's independent groups."""
    unit, *crossed = fit.dependence.units
    if crossed or fit.rows is None or unit not in fit.rows.source.names:
        return ""
    now = len(count_levels(fit.rows.reading([unit]), unit).labels)
    needed = listing((f"{math.ceil(n * now / fit.n):,}" for n in sizes), quote="")
    return f" That is {needed} groups, where the fit has {now:,}."


def _notes(fit: Fit, curve: PowerCurve, sizes: list[int]) -> Iterator[Note]:
    yield from wald.caveats(fit)
    if units := fit.dependence.units:
        text = f"`n` counts rows, in groups of {listing(units)} of the same sizes as now."
        yield Note("whole_groups", text + _in_groups(fit, sizes))
    if fit.link.generalized:
        text = "This is the Wald test's power at the fitted means, so it is rough for an effect "
        yield Note("fitted_variance", text + "far from the estimate.")
    if curve.df_denom < _FEW_DF:
        low, high = curve.df_denom / special.chdtri(curve.df_denom, [0.1, 0.9])
        yield Note(
            "small_pilot",
            f"The variance rests on {amount(curve.df_denom, 3)} degrees of freedom, so the rows "
            f"needed could be {low:.2f} to {high:.2f} times as many (an 80% interval).",
        )
