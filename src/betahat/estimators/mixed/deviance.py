"""A mixed model's deviance and its exact derivatives in the entries of Ψ."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from betahat.arrays import Array
from betahat.estimators.mixed.columns import GroupingFactor
from betahat.estimators.mixed.elimination import Eliminated, Elimination
from betahat.estimators.mixed.sums import MixedSums
from betahat.estimators.profiled import ProfiledLikelihood, error_axes

_NO_ERRORS = 1e4  # a variance between groups over that within them


class Evaluation(NamedTuple):
    """The model at one Ψ. Derivatives are in its free entries.

    Attributes:
        r: The factor of MᵀV⁻¹M.
        of_cross, of_log_det: The derivatives of those cross-products, and of log|V|.
    """

    psi: Array
    deviance: float
    gradient: Array
    r: Array
    of_cross: Array
    of_log_det: Array
    eliminated: Eliminated


class MixedDeviance:
    """The deviance as a function of Ψ, which has a diagonal block for each term of each factor.

    Attributes:
        factors, terms: The places in Ψ of each factor's columns, and of each term's.
        entries: The rows and columns of its free entries, which are on or below the diagonal.
        units: For each free entry, the symmetric matrix that has ones in its places.
    """

    def __init__(
        self, sums: MixedSums, names: Sequence[str], likelihood: ProfiledLikelihood
    ) -> None:
        self.sums, self.likelihood, self.elimination = sums, likelihood, Elimination(sums, names)
        self.factors: list[slice] = []
        self.terms: list[slice] = []
        self.width = 0
        for factor in sums.factors:
            self.terms += [slice(self.width + s.start, self.width + s.stop) for s in factor.spans]
            self.factors.append(slice(self.width, self.width + factor.width))
            self.width += factor.width
        free = block_diag(*(np.tri(term.stop - term.start) for term in self.terms))
        self.entries = rows, columns = np.nonzero(free)
        self.units = np.zeros((len(rows), self.width, self.width))
        places = np.arange(len(rows))
        self.units[places, rows, columns] = self.units[places, columns, rows] = 1
        # For each factor, its entries' places and their unit matrices.
        self._by_factor = []
        for span in self.factors:
            own = np.flatnonzero((span.start <= rows) & (rows < span.stop))
            self._by_factor.append((own, self.units[own, span, span]))

    @classmethod
    def of(cls, sums: MixedSums, factors: Sequence[GroupingFactor], *, reml: bool) -> MixedDeviance:
        likelihood = ProfiledLikelihood.of(sums.ordinary, sums.counts.used, reml=reml)
        # The sums have already left out the aliased columns.
        likelihood = likelihood._replace(kept=np.arange(len(likelihood.kept)))
        return cls(sums, [factor.groups.name for factor in factors], likelihood)

    @property
    def effects(self) -> int:
        return sum(factor.groups * factor.width for factor in self.sums.factors)

    @property
    def saturated(self) -> bool:
        """Whether the coefficients and effects are so many that they may fit every row."""
        return self.effects + self.sums.ordinary.rank > self.likelihood.n

    @property
    def unit(self) -> float:
        """The variance of an error of average weight, over σ²."""
        return self.likelihood.n / self.sums.weight

    def ratio(self, psi: Array) -> float:
        """The largest variance between groups, over that within them."""
        return float(psi.max()) / self.unit

    def fits_every_row(self, psi: Array) -> bool:
        """Whether the effects are enough to fit every row, and at this Ψ leave almost no error."""
        return self.saturated and self.ratio(psi) > _NO_ERRORS

    def at(self, psi: Array) -> Evaluation | None:
        """None where Ψ is so large that rounding swamps what varies within the groups.

        An entry's unit matrix E changes V by ZEZᵀ, and so log|V| by Σ tr(E·ZᵀV⁻¹Z) over the
        groups, and the cross-products by −Σ (ZᵀV⁻¹M)ᵀE(ZᵀV⁻¹M).
        """
        try:
            with np.errstate(all="ignore"):
                found = self.elimination.at([psi[span, span] for span in self.factors])
        except np.linalg.LinAlgError:
            return None
        if (r := self.likelihood.factor(found.cross)) is None or not math.isfinite(found.log_det):
            return None
        of_cross, of_log_det = np.empty((len(self.units), *r.shape)), np.empty(len(self.units))
        for (places, units), mixed, own in zip(
            self._by_factor, found.mixed, found.own, strict=True
        ):
            flat = mixed.reshape(-1, mixed.shape[-1])
            products = np.dot(flat, flat.T).reshape(2 * mixed.shape[:2])
            of_cross[places] = -np.einsum("eab,aibj->eij", units, products)
            of_log_det[places] = np.einsum("eab,ab->e", units, own.sum(axis=-1))
        gradient = self.likelihood.gradient(self.likelihood.in_basis(r, of_cross), of_log_det)
        deviance = self.likelihood.deviance(r, found.log_det)
        return Evaluation(psi, deviance, gradient, r, of_cross, of_log_det, found)

    def information(self, point: Evaluation) -> Array:
        """The deviance's expected Hessian under ML, leaving out what ties different groups."""
        information = -np.outer(point.of_log_det, point.of_log_det) / self.likelihood.n
        for (places, units), own in zip(self._by_factor, point.eliminated.own, strict=True):
            flat = own.reshape(-1, own.shape[-1])
            products = np.dot(flat, flat.T).reshape(4 * (len(own),))
            information[np.ix_(places, places)] += np.einsum(
                "eab,fcd,bcda->ef", units, units, products, optimize=len(own) > 3
            )
        return information

    def errors(self, point: Evaluation, factor: int) -> Array:
        """Independent errors in the estimate of one factor's Ψ, by the expected information."""
        places, units = self._by_factor[factor]
        information = self.information(point)[np.ix_(places, places)] / 2
        sizes = np.sqrt(np.abs(information.diagonal()))
        root = error_axes(information / sizes / sizes[:, None]) / sizes
        return np.asarray(np.tensordot(root, units, 1), float)

    def scale(self, point: Evaluation) -> Array:
        """The natural scale of Ψ: about Ψ plus the variance of one group's own estimate."""
        means = block_diag(*(own.mean(axis=-1) for own in point.eliminated.own))
        return np.asarray(block_diag(*(np.linalg.inv(means[term, term]) for term in self.terms)))
