"""The two stages, as small problems on the factor R of the joint columns J.

A combination c of J's columns has the *coordinates* Rc. Lengths and angles are the same there as
among the rows, so only a sandwich needs the rows again.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array, Mask
from betahat.covariance.covariance import Covariance
from betahat.covariance.degrees import DegreesOfFreedom
from betahat.covariance.meat import LEVERAGE_ONE
from betahat.covariance.products import LEVERAGE_POWERS
from betahat.covariance.sandwich import estimate_covariance
from betahat.covariance.scores import ScoreFunction, Scores, degrees_of
from betahat.covariance.spec import CovarianceSpec
from betahat.design.batch import Batch
from betahat.design.demeaning import absorbed_leverage
from betahat.errors import BetahatError
from betahat.estimators.iv.columns import JointColumns
from betahat.formula.design import Design
from betahat.linalg.factor import Factor
from betahat.linalg.lengths import RowLengths
from betahat.linalg.matrix import Matrix
from betahat.linalg.solution import Solution
from betahat.notes import Note
from betahat.wording import counted, listing

# A column of X̂ that keeps less than this share of the length it had in X is rounding error.
_UNIDENTIFIED = 1e-9


class Stages(NamedTuple):
    """Both stages of the fit, held as the factor of all its variables and instruments.

    Attributes:
        kept: Whether each column of X is estimated rather than aliased.
        unmeasured: Whether some estimate rests on a single row or cluster.
    """

    joint: JointColumns
    factor: Factor
    n: int
    errors: CovarianceSpec
    kept: Mask
    unmeasured: bool = False

    def under(self, covariance: Covariance) -> Stages:
        """The same, with every test to use the kind of covariance that the estimates have."""
        kind = (
            covariance.name if self.errors.adaptive and covariance.df_varies else self.errors.kind
        )
        errors = self.errors._replace(kind=kind, adaptive=False)
        return self._replace(errors=errors, unmeasured=covariance.undefined is not None)

    def axes(self, start: int, stop: int) -> Array:
        """The coordinates of what some columns of J add to the earlier ones, as unit columns."""
        kept = start + np.flatnonzero(self.factor.independent[start:stop])
        return np.eye(len(self.factor.r))[:, kept]

    @property
    def excluded(self) -> Array:
        """The `axes` of the excluded instruments."""
        return self.axes(self.joint.exogenous, self.joint.instruments)

    @property
    def z_rank(self) -> int:
        return int(self.factor.independent[: self.joint.instruments].sum())

    @property
    def x(self) -> Array:
        """The coordinates of X."""
        return self.factor.r[:, self.joint.of_x[:-1]]

    @property
    def endogenous(self) -> dict[str, Array]:
        """The coordinates of each endogenous column that is estimated, by name."""
        places, joint = self.joint.of_x[:-1][self.kept], self.joint
        return {joint.names[j]: self.factor.r[:, j] for j in places[places >= joint.instruments]}

    @property
    def idle(self) -> list[str]:
        """The excluded instruments that follow from earlier columns."""
        excluded = range(self.joint.exogenous, self.joint.instruments)
        return [self.joint.names[place] for place in excluded if not self.factor.r[place, place]]

    def degrees(self, rank: int) -> DegreesOfFreedom:
        """Those of a regression on `rank` columns, beside any absorbed effects."""
        return degrees_of(self.joint.rows, self.n, rank, self.errors.clusters)

    def covariance(
        self, design: Design, solution: Solution, scores: ScoreFunction
    ) -> tuple[Covariance, list[Note]]:
        """That of a regression on the columns of `design`, and notes on it."""
        rows = self.joint.rows.untransformed().seen_as(design, solution.shift)
        rows = replace(rows, transforms=self.joint.rows.transforms)  # `scores` still start from X
        return estimate_covariance(self.errors, Scores(rows, solution, self.n, scores))


def triangulate(columns: Array, kept: Mask, response: Array) -> tuple[Array, Array]:
    """Orthonormal axes for the `kept` columns, and the factor of all of them with the response."""
    axes, triangle = np.linalg.qr(columns[:, kept])
    axes = axes * np.where(triangle.diagonal() < 0, -1, 1)
    r = np.zeros((len(kept) + 1, len(kept) + 1))
    r[np.flatnonzero(kept)] = axes.T @ np.column_stack([columns, response])
    r[-1, -1] = np.linalg.norm(response - axes @ (response @ axes))
    return axes, np.triu(r)


def second_stage(stages: Stages, ordinary: Factor) -> tuple[Solution, Array]:
    """The regression of y on X̂, and the coordinates of y − Xβ̂. `ordinary` factors [X y]."""
    _check_count(stages)
    x, y, shift = stages.x, stages.factor.r[:, -1], stages.joint.rows.shift
    z = slice(stages.joint.instruments)  # these coordinates hold the projections on Z
    _, r = triangulate(x[z], stages.kept, y[z])
    if (r.diagonal() <= _UNIDENTIFIED * ordinary.r.diagonal())[:-1][stages.kept].any():
        names = list(stages.endogenous)
        raise BetahatError(
            "The model is not identified: given the other terms, the instruments do not predict "
            f"{listing(names)} {'separately' if len(names) > 1 else 'at all'}. Use others."
        )
    r[-1, -1] = 0
    residual = y - x @ Solution.of(Factor.of(r), shift).theta[:-1]
    residual *= ordinary.independent[-1]
    r[-1, -1] = np.linalg.norm(residual)
    return Solution.of(Factor.of(r), shift), residual


def _check_count(stages: Stages) -> None:
    if not (names := list(stages.endogenous)):
        raise BetahatError(
            "Every endogenous column follows exactly from the other terms, so there is no effect "
            "of its own to estimate. Remove the terms that repeat it."
        )
    # An exogenous column that is aliased in X still counts in Z's rank, but is no instrument.
    short = int(stages.kept.sum()) - stages.z_rank if stages.excluded.size else len(names)
    if short > 0:
        idle = stages.idle
        cause = f", as {listing(idle)} adds nothing to the other columns" if idle else ""
        raise BetahatError(
            f"There are too few instruments: {counted(len(names), 'endogenous column')} "
            f"({listing(names)}) and only {len(names) - short} available as instruments{cause}. "
            "Give at least one for each."
        )


def second_covariance(stages: Stages, solution: Solution) -> tuple[Covariance, list[Note]]:
    """The covariance of the estimates, from the scores x̂ᵢ(yᵢ − xᵢᵀβ̂)."""
    joint, design = stages.joint, stages.joint.rows.design
    endogenous = np.flatnonzero(joint.of_x[:-1] >= joint.instruments)
    beyond = slice(joint.instruments, None)
    first_residuals = stages.factor.inverse[:, beyond] @ stages.x[beyond][:, endogenous]
    dense = np.arange(len(joint.of_x))[design.dense_at]
    if spelled_out := not np.isin(endogenous, dense).all():  # their projections are not codes
        design, dense = design.relaid(design.names, slice(None)), np.arange(len(joint.of_x))
    power = LEVERAGE_POWERS.get(stages.errors.kind)
    lengths = RowLengths(solution.basis, design.dense_at) if power else None

    def scores(batch: Batch) -> tuple[Matrix, Array]:
        x = batch.whitened()
        residuals = x.dot(-solution.theta)
        unexplained = joint.dot(batch, x, first_residuals)
        x = Matrix(x.toarray()) if spelled_out else x._replace(dense=x.dense.copy())
        x.dense[np.searchsorted(dense, endogenous)] -= unexplained
        if lengths and power:
            # The sandwich divides by the leverage in X̂. AER's is ∂ŷᵢ/∂yᵢ = xᵢᵀ(X̂ᵀX̂)⁻¹x̂ᵢ.
            projected, basis = lengths(x) + absorbed_leverage(joint.rows, batch, x), solution.basis
            own = projected + (unexplained * x.dot(basis @ basis[endogenous].T)).sum(axis=0)
            projected, own = projected / batch.copies, own / batch.copies
            with np.errstate(all="ignore"):
                factors = ((1 - projected) / (1 - own)) ** power
            residuals *= np.where((projected < LEVERAGE_ONE) & np.isfinite(factors), factors, 1)
        return x, residuals

    return stages.covariance(design, solution, scores)
