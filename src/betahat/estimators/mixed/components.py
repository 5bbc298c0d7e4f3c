"""The variance components, as a table: standard deviations, correlations and their intervals."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np
import polars as pl

from betahat.arrays import Array
from betahat.estimators.mixed.columns import GroupingFactor
from betahat.estimators.mixed.effects import RandomEffects
from betahat.estimators.mixed.search import MixedOptimum
from betahat.estimators.mixed.uncertainty import profile_interval
from betahat.formula.terms import Formula
from betahat.notes import Note, option

_ZERO = 1e-8  # an interval's end, as a share of the other


class Component(NamedTuple):
    """The correlation of two of a factor's columns or, if they are one, its variance."""

    factor: GroupingFactor
    places: tuple[int, int]

    @property
    def is_correlation(self) -> bool:
        return self.places[0] != self.places[1]

    @property
    def term(self) -> str:
        return ", ".join(self.factor.names[place] for place in dict.fromkeys(self.places))

    def value(self, covariance: Array) -> float:
        """The variance, or the correlation, which is NaN if either variance is zero."""
        i, j = self.places
        if not self.is_correlation:
            return max(float(covariance[i, i]), 0.0)
        sizes = covariance[i, i] * covariance[j, j]
        return float(np.clip(covariance[i, j] / sizes**0.5, -1, 1)) if sizes > 0 else math.nan


def components(factor: GroupingFactor) -> Iterator[Component]:
    """What is estimated of a factor: its standard deviations, and then its correlations."""
    yield from (Component(factor, (place, place)) for place in range(len(factor.names)))
    for span in factor.spans:
        yield from (
            Component(factor, pair) for pair in combinations(range(span.start, span.stop), 2)
        )


def component_table(
    effects: Sequence[RandomEffects], sigma: float, ends: Array | None
) -> pl.DataFrame:
    """`group, term, parameter, estimate`, with the intervals' `ends` if there are any."""
    rows = [
        (each.factor.groups.name, part.term, "correlation", part.value(each.original))
        if part.is_correlation
        else (each.factor.groups.name, part.term, "sd", part.value(each.original) ** 0.5)
        for each in effects
        for part in components(each.factor)
    ]
    schema = ["group", "term", "parameter", "estimate"]
    table = pl.DataFrame([*rows, ("Residual", "", "sd", sigma)], schema, orient="row")
    return table if ends is None else table.with_columns(conf_low=ends[:, 0], conf_high=ends[:, 1])


def profile_intervals(
    effects: Sequence[RandomEffects],
    places: Sequence[int],
    optimum: MixedOptimum,
    sigma: float,
    level: float,
) -> Array:
    """The ends for each row of the table. `places` has each factor's in the optimum's order."""
    deviance, ends = optimum.deviance, []

    def quantity(part: Component, place: int, psi: Array, ratio: float) -> float:
        change = part.factor.to_original @ deviance.sums.factors[place].basis
        span = deviance.factors[place]
        return part.value(ratio * sigma**2 * change @ psi[span, span] @ change.T)

    for each, place in zip(effects, places, strict=True):
        reaches_zero: set[int] = set()
        for part in components(each.factor):
            if part.is_correlation and reaches_zero.intersection(part.places):
                ends.append((-1.0, 1.0))  # any correlation fits a variance of zero
                continue
            low, high = profile_interval(optimum, partial(quantity, part, place), level)
            if not part.is_correlation and low < _ZERO * high:
                low = 0.0
                reaches_zero.add(part.places[0])
            ends.append((low, high) if part.is_correlation else (low**0.5, high**0.5))
    ratios = profile_interval(optimum, lambda _, ratio: ratio, level)
    return np.vstack([ends, sigma * np.sqrt(ratios)])


def boundary_notes(
    factors: Sequence[GroupingFactor], optimum: MixedOptimum, *, taken_as_known: bool
) -> Iterator[Note]:
    """A note for each term whose covariance is singular, which names what to drop; and for σ.

    A variance of zero is `taken_as_known` by Satterthwaite's degrees of freedom.
    """
    if optimum.deviance.fits_every_row(optimum.evaluation.psi):
        yield Note(
            "no_errors",
            "The random effects are enough to fit every row, and the errors' variance is estimated "
            "at about zero. The standard errors and the likelihood are not to be trusted.",
            "Let fewer terms vary.",
        )
    terms = [(factor, term) for factor in factors for term in factor.terms]
    for (factor, term), rank in zip(terms, optimum.ranks, strict=True):
        if rank == len(term.names):
            continue
        group, written = factor.groups.name, factor.written(term.formula)
        if not rank:
            of = "" if not term.terms else f" in {', '.join(f'`{name}`' for name in term.names)}"
            text = f"The variance between the groups of `{group}`{of} is estimated at zero."
            remedy = f"The estimates are the same as without `{written}`."
            if taken_as_known:
                remedy += " So are the intervals, which with few groups may be too narrow: "
                remedy += option("df", "kenward-roger") + " allows for the error in that zero."
        else:
            how = "with a correlation of ±1" if len(term.names) == 2 else "as perfectly correlated"
            text = f"The effects that vary with `{group}` are estimated {how}."
            fewer = Formula(
                None, term.formula.terms[:-1], term.formula.intercept or len(term.terms) < 2
            )
            remedy = (
                f"The fit is valid, but the data may not support `{term.terms[-1].name}` in "
                f"`{written}`. Compare it with `{factor.written(fewer)}`."
            )
        yield Note("boundary", text, remedy)
