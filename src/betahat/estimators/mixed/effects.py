"""A grouping factor's estimates: the covariance of its effects, and each group's own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from scipy.linalg import lapack

from betahat.arrays import Array, Indices, frozen
from betahat.data.levels import UNSEEN, levels_from_saved, levels_to_saved
from betahat.data.saved import Saved, check_field
from betahat.design.batch import Batch
from betahat.estimators.mixed.blocks import in_bases, square_root
from betahat.estimators.mixed.columns import GroupingFactor, GroupLevels
from betahat.estimators.mixed.search import MixedOptimum
from betahat.fit.capabilities import KnownGroups
from betahat.fit.multilevel import GroupVariation
from betahat.fit.storage import design_from_saved, design_to_saved

_ESTIMATES = ("covariance", "modes", "information", "errors", "loadings", "mean_variance")


@dataclass(frozen=True, eq=False)
class RandomEffects:
    """One factor's estimates, for its shifted columns. The groups are along the last axis.

    Attributes:
        covariance: That of a group's effects.
        modes: Each group's predicted effects, which are their conditional means.
        information: Each group's ZᵀV⁻¹Z/σ².
        errors: Independent errors in the estimate of `covariance`, a matrix for each.
        loadings: How far the modes fall as the coefficients rise, in the fit's orthonormal basis.
        mean_variance: The variance that the effects give the response, averaged over the rows.
    """

    factor: GroupingFactor
    covariance: Array
    modes: Array
    information: Array
    errors: Array
    loadings: Array
    mean_variance: float

    @cached_property
    def original(self) -> Array:
        """The covariance for the columns as the formula has them."""
        return frozen(self.factor.to_original @ self.covariance @ self.factor.to_original.T)

    @cached_property
    def conditional(self) -> Array:
        """Each group's conditional covariance, taking the coefficients and variances as known."""
        explained = in_bases(self.covariance, self.information, self.covariance)
        return np.asarray(self.covariance[..., None] - explained)

    def variance(self, batch: Batch) -> Array:
        """The variance of the effects at each row, for a new group."""
        z = self.factor.columns(batch)
        return np.asarray(np.einsum("an,an->n", z, self.covariance @ z))

    def known_columns(self, batch: Batch) -> tuple[Array, Indices]:
        """The columns, with zeros for rows whose group the fit never saw; and the groups."""
        codes = self.factor.groups.codes(batch)
        if not (seen := codes != UNSEEN).any():
            return np.zeros((len(self.modes), batch.n)), 0 * codes
        return self.factor.columns(batch) * seen, codes * seen

    def added(self, batch: Batch) -> Array:
        """What each row's group adds to its mean."""
        z, codes = self.known_columns(batch)
        return np.asarray(np.einsum("an,an->n", z, self.modes[:, codes]))

    def known(self, batch: Batch) -> KnownGroups:
        """An error in the variances shrinks a group by the wrong amount. That adds twice the
        term g₃ of Prasad and Rao (1990), once for itself and once for the bias of `conditional`.
        """
        z, codes = self.known_columns(batch)
        information, spread = self.information[..., codes], self.covariance @ z
        left = z - np.einsum("abn,bn->an", information, spread)
        moves = (error @ left for error in self.errors)
        g3 = sum((np.einsum("an,abn,bn->n", m, information, m) for m in moves), np.zeros(batch.n))
        return KnownGroups(
            np.einsum("an,akn->nk", z, self.loadings[..., codes]),
            np.einsum("an,an->n", z, spread),
            np.einsum("an,an->n", left, spread),
            2 * g3,
            1.0 * (self.factor.groups.codes(batch) == UNSEEN),
        )

    def drawn(self, rng: np.random.Generator) -> RandomEffects:
        """The same, with new effects for every group from their distribution."""
        draws = square_root(self.covariance) @ rng.normal(size=self.modes.shape)
        return replace(self, modes=draws)

    def variation(self) -> GroupVariation:
        groups, sds = self.factor.groups, np.sqrt(self.original.diagonal()).tolist()
        slopes = {
            name: sd for name, sd in zip(self.factor.names, sds, strict=True) if name != "Intercept"
        }
        return GroupVariation(
            groups.name, groups.labels, groups.codes, self.mean_variance**0.5, slopes
        )

    def table(self) -> pl.DataFrame:
        """As lme4's `ranef`, with a row for each group and term."""
        factor, change = self.factor, self.factor.to_original
        variances = np.einsum("aag->ga", in_bases(change.T, self.conditional, change.T))
        groups, terms = np.divmod(np.arange(variances.size), len(factor.names))
        columns = {
            "level": pl.Series(factor.groups.labels, dtype=pl.String).gather(groups),
            "term": pl.Series(factor.names).gather(terms),
            "estimate": (change @ self.modes).T.ravel(),
            "std_error": np.sqrt(np.maximum(variances, 0)).ravel(),
        }
        return pl.DataFrame(columns).select(pl.lit(factor.groups.name).alias("group"), pl.all())

    def to_saved(self) -> dict[str, Any]:
        groups = self.factor.groups
        return {
            "columns": groups.columns,
            "levels": [levels_to_saved(levels) for levels in groups.levels],
            "combinations": groups.combinations,
            "terms": [design_to_saved(term) for term in self.factor.terms],
            "shift": self.factor.shift,
        } | {name: getattr(self, name) for name in _ESTIMATES}

    @classmethod
    def from_saved(cls, saved: Saved, rank: int) -> RandomEffects:
        columns = saved.texts("columns")
        levels = tuple(levels_from_saved(part, least=1) for part in saved.parts("levels"))
        check_field(len(levels) == len(columns) > 0, "levels")
        combinations = None
        if len(columns) > 1:
            combinations = np.array(saved.get("combinations", list), np.int64)
            np.unravel_index(combinations, tuple(map(len, levels)))  # refuses one out of range
            check_field(
                combinations.ndim == 1 and (np.diff(combinations) > 0).all(), "combinations"
            )
        groups = GroupLevels(columns, levels, combinations)
        terms = tuple(design_from_saved(part, observed=False) for part in saved.parts("terms"))
        q, count = sum(len(term.names) for term in terms), len(groups)
        check_field(q and count, "terms")
        covariance = saved.array("covariance", q, q)
        check_field(
            (covariance.diagonal() >= 0).all() and saved.number("mean_variance") >= 0, "covariance"
        )
        return cls(
            GroupingFactor(groups, terms, saved.array("shift", q)),
            covariance,
            saved.array("modes", q, count),
            saved.array("information", q, q, count),
            saved.array("errors", None, q, q),
            saved.array("loadings", q, rank, count),
            saved.number("mean_variance"),
        )


def random_effects(
    factors: list[GroupingFactor], optimum: MixedOptimum, sigma: float
) -> Iterator[RandomEffects]:
    """b̂ = ΨZᵀV⁻¹(y − Xβ̂), with conditional covariance σ²(Ψ − ΨZᵀV⁻¹ZΨ)."""
    deviance, here = optimum.deviance, optimum.evaluation
    # This makes X's columns the fit's orthonormal basis, and y the residuals in its own units.
    change = lapack.dtrtri(here.r)[0]
    change[:, -1] *= here.r[-1, -1] * deviance.sums.ordinary.factor.r[-1, -1]
    for place, factor in enumerate(factors):
        basis, span = deviance.sums.factors[place].basis, deviance.factors[place]
        half = here.psi[span, span] @ basis.T
        solved = np.tensordot(half.T, change.T @ here.eliminated.mixed[place], 1)
        undo = np.linalg.inv(basis) / sigma
        information = in_bases(undo, here.eliminated.own[place], undo)
        errors = sigma**2 * basis @ deviance.errors(here, place) @ basis.T
        covariance = sigma**2 * basis @ half
        mean = sigma**2 * float(here.psi[span, span].trace())  # Z's columns have mean square 1
        yield RandomEffects(
            factor, covariance, solved[:, -1], information, errors, solved[:, :-1], mean
        )
