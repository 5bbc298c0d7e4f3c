"""The likelihood of a linear model whose errors have covariance σ²V, for `gls` and `lmm`.

With β and σ profiled out, and m = n under ML or n − k under REML (Pinheiro and Bates 2000),

    −2 log L = m·log RSS + log|V| + log|XᵀV⁻¹X| + constant,

where ML omits the last determinant. All but log|V| is read off the factor R of MᵀV⁻¹M, for
M = [X y]. The estimators supply those cross-products, and this module does the rest.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy.linalg import lapack

from betahat.arrays import Array, Indices
from betahat.covariance.estimated import Satterthwaite
from betahat.errors import BetahatError
from betahat.estimators.linear import LinearFit
from betahat.fit.likelihood import Likelihood, normal_loglik
from betahat.linalg.roots import inverse_root
from betahat.linalg.solution import Solution
from betahat.notes import command

METHODS = ("REML", "ML")
# A direction whose scaled information is below this is not estimated, and costs no df.
_FLAT = 1e-7


class ProfiledLikelihood(NamedTuple):
    """The likelihood of n rows, in the `kept` columns of M: those of X not aliased, and y."""

    n: int
    kept: Indices
    reml: bool

    @classmethod
    def of(cls, ordinary: Solution, n: int, *, reml: bool) -> ProfiledLikelihood:
        """Given the rows' `ordinary` least-squares solution."""
        if ordinary.perfect or n - ordinary.rank < 2:
            raise BetahatError(
                "The errors' structure cannot be estimated from this model's residuals: it "
                "fits perfectly, or has nearly as many coefficients as rows. Use fewer terms, or "
                + command("lm")
                + "."
            )
        return cls(n, np.flatnonzero(ordinary.factor.independent), reml)

    @property
    def observations(self) -> int:
        """m, the number of observations in the likelihood."""
        return self.n - self.reml * (len(self.kept) - 1)

    def _kept(self, cross: Array) -> Array:
        whole = len(self.kept) == cross.shape[-1]
        return cross if whole else cross[..., self.kept[:, None], self.kept]

    def factor(self, cross: Array) -> Array | None:
        """R; None where V is too extreme for the cross-products to have one."""
        r, failed = lapack.dpotrf(self._kept(cross))
        return None if failed or not np.isfinite(r[-1, -1]) else np.asarray(r)

    def deviance(self, r: Array | None, log_det: float) -> float:
        """−2 log L less a constant, given log|V|."""
        if r is None:
            return math.inf
        logs = np.log(r.diagonal())
        return float(2 * (self.observations * logs[-1] + self.reml * logs[:-1].sum()) + log_det)

    def in_basis(self, r: Array, changes: Array) -> Array:
        """R⁻ᵀDR⁻¹ for each change D in the cross-products."""
        inverse = lapack.dtrtri(r)[0]
        return np.asarray(inverse.T @ self._kept(changes) @ inverse)

    def gradient(self, changes: Array, of_log_det: Array) -> Array:
        """The deviance's derivatives, from the cross-products' (`in_basis`) and those of log|V|."""
        diagonals = changes.diagonal(axis1=-2, axis2=-1)
        of_x = diagonals[..., :-1].sum(axis=-1)
        return np.asarray(self.observations * diagonals[..., -1] + self.reml * of_x + of_log_det)

    def sigma(self, solution: Solution) -> float:
        """σ̂ = √(RSS/m)."""
        return math.sqrt(solution.rss / self.observations)


def error_axes(information: Array) -> Array:
    """Rows A with AᵀA the inverse of the information, in the directions where it has any."""
    return inverse_root(information, _FLAT, np.maximum(np.abs(information.diagonal()), _FLAT)).T


def conditioning(ordinary: Solution, dense_at: Indices | slice) -> Array:
    """The matrix that takes M to dense columns whose cross-products lose no digits.

    The dense columns of X give way to an orthonormal basis for them, and y to its residuals. The
    change is triangular, so under any V the fit's orthonormal basis is the same as before.
    """
    dense = np.arange(len(ordinary.theta))[dense_at]
    kept = np.flatnonzero(ordinary.kept[dense[:-1]])
    change = np.zeros((len(ordinary.theta), len(dense)))
    if kept.size:
        r = np.asarray(np.linalg.qr(ordinary.factor.r[:, dense[kept]], mode="r"))
        change[np.ix_(dense[kept], kept)] = lapack.dtrtri(r)[0] * np.sign(r.diagonal())
    change[:, -1] = -ordinary.theta
    return change


class Curvature(NamedTuple):
    """How the likelihood and the coefficients' covariance move with V's parameters at the maximum.

    Attributes:
        changes: The cross-products' derivatives, `in_basis`.
        hessian: The deviance's second derivatives.
        shortfall: As in `Satterthwaite`.
    """

    likelihood: ProfiledLikelihood
    changes: Array
    hessian: Array
    shortfall: Array | None = None

    def satterthwaite(self, solution: Solution, sigma: float) -> Satterthwaite:
        """The model's own covariance, with Satterthwaite's degrees of freedom.

        σ̂ follows the other parameters through the RSS, and has an error of its own besides.
        """
        identity = np.eye(solution.rank)
        moves = self.changes[:, -1:, -1:] * identity - self.changes[:, :-1, :-1]
        of_v = np.tensordot(error_axes(self.hessian), moves, 1)
        of_sigma = identity[None] / math.sqrt(self.likelihood.observations)
        return Satterthwaite(
            "classical",
            "from the model, with Satterthwaite df",
            self.likelihood.n - solution.rank,
            sigma,
            sensitivities=np.concatenate([of_v, of_sigma]),
            solution=solution,
            shortfall=self.shortfall,
        )


def shortfall(slopes: Array, bends: Array) -> Array:
    """2ΣWᵢⱼ(Qᵢⱼ − PᵢPⱼ), which Kenward and Roger (1997) add to the covariance, in the basis.

    `slopes` and `bends` hold P and Q for parameters whose errors are independent, of variance 2.
    """
    return np.asarray(4 * (bends - slopes @ slopes).sum(axis=0))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ProfiledFit(LinearFit):
    """A fit at this likelihood's maximum. Its `solution` is that of generalised least squares.

    Attributes:
        reml: Whether `loglik` is the restricted likelihood, which compares only fits with one X.
    """

    takes_sampling_weights: ClassVar[bool] = False

    reml: bool

    @property
    def _observations(self) -> int:
        """The number of observations in the likelihood."""
        return self.df_resid if self.reml else self.n

    @property
    def sigma(self) -> float:
        """The errors' standard deviation: √(RSS/(n − k)) under REML and √(RSS/n) under ML."""
        return math.sqrt(self.rss / self._observations) if self.df_resid else math.nan

    def _likelihood(self, parts: Iterable[str] = (), **options: Any) -> Likelihood:
        """The normal likelihood or, under REML, the restricted one with nlme's constant.

        Restricted likelihoods compare only if their fits have the same columns and `parts`. Other
        fits are first made again by ML, with these `options`.
        """
        likelihood = self.normal_likelihood()
        if not self.reml:
            return likelihood
        solution, loglik = self.solution, likelihood.loglik
        if self.rss and self.df_resid:
            log_pivots = float(np.log(solution.factor.r.diagonal()[:-1][solution.kept]).sum())
            loglik = normal_loglik(self.rss, self.df_resid, self.log_weights) - log_pivots
        return likelihood._replace(
            loglik=loglik,
            restricted_to=frozenset([*self.design.names, *parts]),
            by_ml=partial(self.update, method="ML", **options),
        )

    def to_saved(self) -> dict[str, Any]:
        return super().to_saved() | {"reml": self.reml}
