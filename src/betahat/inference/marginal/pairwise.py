"""Which means are compared, in families that each get their own allowance for multiplicity."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from betahat.arrays import Indices
from betahat.errors import BetahatError
from betahat.fit.fit import Fit
from betahat.fit.means import MeanScale
from betahat.inference.marginal.grid import MOST_CELLS
from betahat.inference.marginal.quantities import Quantities
from betahat.inference.multiplicity import adjusted
from betahat.notes import option

_DEPENDENT = 1e-9

# What the heading says of each adjustment.
ADJUSTMENTS = {
    "tukey": "intervals and p-values allow for all the pairs (Tukey)",
    "dunnett": "intervals and p-values allow for all the comparisons (Dunnett)",
    "sidak": "intervals and p-values allow for all the comparisons (Šidák)",
    "bonferroni": "intervals and p-values allow for all the comparisons (Bonferroni)",
    "holm": "p-values allow for all the comparisons by Holm's method, intervals by Bonferroni's",
    "scheffe": "intervals and p-values allow for every possible contrast (Scheffé)",
    "none": "",
}


class LevelPairs(NamedTuple):
    """The `first` of some `terms` minus the `second`, repeated in each of some `groups`."""

    terms: Sequence[str]
    groups: int
    first: Indices
    second: Indices

    @classmethod
    def of(cls, terms: Sequence[str], groups: int, versus: int | None) -> LevelPairs:
        """Each term against each later one, or else against the one at `versus`."""
        count = len(terms)
        if count < 2:
            raise BetahatError(f"There is only {terms[0]} to compare. Give two values or more.")
        if versus is not None:
            others = np.delete(np.arange(count), versus)
            return cls(terms, groups, others, np.full(count - 1, versus))
        if (total := groups * count * (count - 1) // 2) > MOST_CELLS:
            raise BetahatError(
                f"{count:,} levels make {total:,} comparisons, and the limit is {MOST_CELLS:,}. "
                "Compare each with one level by "
                + option("versus")
                + ", or choose some with "
                + option("at")
                + "."
            )
        return cls(terms, groups, *np.triu_indices(count, 1))

    @property
    def size(self) -> int:
        """The number of comparisons in each group."""
        return len(self.first)

    @property
    def places(self) -> tuple[Indices, Indices]:
        """The two cells of every comparison, in a grid whose terms vary fastest."""
        starts = len(self.terms) * np.arange(self.groups)[:, None]
        return (starts + self.first).ravel(), (starts + self.second).ravel()

    @property
    def labels(self) -> list[str]:
        terms = [f"({term})" if set(term) & set("-,=") else term for term in self.terms]
        return [f"{terms[a]} - {terms[b]}" for a, b in zip(self.first, self.second, strict=True)]


def family_table(
    fit: Fit,
    scale: MeanScale,
    pairs: LevelPairs,
    quantities: Quantities,
    adjust: str,
    level: float,
    *,
    ratios: bool = False,
) -> pl.DataFrame:
    """The estimate table of the differences, or log `ratios`. Any that are NaN do not count."""
    by = Quantities.log_ratio if ratios else Quantities.__sub__
    if adjust == "dunnett" and pairs.size > 1:
        each = by(*map(quantities.take, pairs.places))
        return contrast_table(fit, scale, each, pairs.labels, adjust, level, ratios=ratios)
    compared = quantities.compared(fit, scale, pairs.places, by)
    found, table = compared.found, compared.symmetric(pairs.labels * pairs.groups, level)
    if adjust == "none" or pairs.size == 1:
        return compared.widened(table, level, transformed=ratios)
    known = ~np.isnan(found.estimate).reshape(pairs.groups, -1)
    first, second = (side.reshape(known.shape) for side in pairs.places)
    if adjust == "scheffe":
        families = zip(first, second, known, strict=True)
        rank = np.array([_rank(fit, quantities, a[use], b[use]) for a, b, use in families])
    else:
        cells = np.union1d(first[known], second[known])
        means = np.bincount(cells // len(pairs.terms), minlength=pairs.groups)
        rank = np.minimum(means - 1, known.sum(axis=1))
    table = adjusted(table, found.df, adjust, level, rank, pairs.groups)
    return compared.widened(table, level, transformed=ratios)


def contrast_table(
    fit: Fit,
    scale: MeanScale,
    contrasts: Quantities,
    labels: Sequence[str],
    adjust: str,
    level: float,
    *,
    ratios: bool = False,
) -> pl.DataFrame:
    """The estimate table of any contrasts, in families that each have these `labels`."""
    compared, groups = contrasts.estimates(fit, scale), len(contrasts.values) // len(labels)
    table = compared.symmetric([*labels] * groups, level)
    if adjust != "none" and len(labels) > 1:
        known = ~np.isnan(compared.found.estimate)[:, None]
        families = np.split(fit.combine(contrasts.gradients).loadings * known, groups)
        rank = np.array([np.linalg.matrix_rank(each, rtol=_DEPENDENT) for each in families])
        covariances = list(map(fit.covariance.matrix, families)) if adjust == "dunnett" else []
        table = adjusted(table, compared.found.df, adjust, level, rank, groups, covariances)
    return compared.widened(table, level, transformed=ratios)


def _rank(fit: Fit, quantities: Quantities, first: Indices, second: Indices) -> int:
    """How many of the differences are independent: fewer than the cells suggest, if effects add."""
    if len(first) < 2:
        return 1
    # One pair for each cell on either side spans them all.
    few = np.union1d(*(np.unique(side, return_index=True)[1] for side in (first, second)))
    differences = quantities.gradients[first[few]] - quantities.gradients[second[few]]
    loadings = fit.combine(differences).loadings
    return max(int(np.linalg.matrix_rank(loadings, rtol=_DEPENDENT)), 1)
