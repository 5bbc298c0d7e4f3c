"""An exposure's effect in several models of the same rows, and the estimates' joint covariance.

Every model takes some of the columns and some of the rows of one matrix. Row i moves an estimate
by (mᵢᵀc)·eᵢ, for that model's residual eᵢ and c = (XᵀX)⁻¹k, so one pass gives the covariance of
estimates from different models: the sandwich of their stacked equations.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Array, Indices
from betahat.covariance.degrees import DegreesOfFreedom
from betahat.covariance.influences import ClusterInfluences, RowInfluences
from betahat.covariance.meat import scaled_square_root
from betahat.covariance.products import ScoreProducts, cluster_codes
from betahat.covariance.stacked import Stacked
from betahat.design.batch import Batch, variable_values
from betahat.design.rows import Rows
from betahat.fit.combination import is_estimable
from betahat.formula.design import Design
from betahat.formula.syntax import Node
from betahat.linalg.factor import refactor
from betahat.linalg.groups import GroupSums
from betahat.linalg.lengths import RowLengths
from betahat.linalg.matrix import Matrix
from betahat.linalg.solution import Solution
from betahat.questions.causal.joint_estimates import JointEstimates

_ESTIMATES_AT_ONCE = 20


class ColumnRegression(NamedTuple):
    """The regression on some of a matrix's columns, which lie at `places` among its `width`."""

    solution: Solution
    places: Indices
    width: int

    @classmethod
    def of(cls, whole: Solution, columns: Sequence[int] | None = None) -> ColumnRegression:
        """From the factor alone. The `columns` of X are in their order, and by default all."""
        width = len(whole.theta)
        if columns is None or len(columns) == width - 1:
            return cls(whole, np.arange(width), width)
        places = np.array([*columns, width - 1])
        shift = whole.shift.take(places)
        return cls(Solution.of(refactor(whole.factor.r[:, places], shift), shift), places, width)

    def widened(self, coefficients: Array) -> Array:
        """Coefficients of its own columns, as those of all."""
        every = np.zeros((self.width, *coefficients.shape[1:]))
        every[self.places] = coefficients
        return every

    def effect(self, contrasts: Array) -> SubmodelEffect:
        """The `contrasts`, which are shifted rows of the whole matrix."""
        own = contrasts[:, self.places]
        return self.along(own, own @ self.solution.theta)

    def along(self, gradients: Array, estimate: Array) -> SubmodelEffect:
        """Functions of its coefficients, from their `gradients` and values."""
        basis = self.solution.basis
        estimate = np.where(is_estimable(gradients, self.solution), estimate, np.nan)
        return SubmodelEffect(estimate, self, self.widened(basis @ (gradients @ basis).T))


class SubmodelEffect(NamedTuple):
    """The exposure's contrasts in one model, with zeros in `reach` for absent columns.

    Attributes:
        estimate: The contrasts; NaN for one that the model cannot estimate.
        reach: c, a column for each contrast.
        nonlinear: For a generalised linear model, gives a batch's roots of the working weights,
            its Pearson residuals, and each row's influence through being one of those averaged.
    """

    estimate: Array
    model: ColumnRegression
    reach: Array
    nonlinear: Callable[[Batch], tuple[Array, Array, Array]] | None = None


class StackedEffects:
    """The effects of several models. With `strata`, the kth is fitted to that column's level k."""

    def __init__(self, effects: Sequence[SubmodelEffect], strata: str | None = None) -> None:
        self.estimates, self._strata = np.array([effect.estimate for effect in effects]), strata
        self._models = [effect.model for effect in effects]
        self._nonlinear = [effect.nonlinear for effect in effects if effect.nonlinear]
        thetas = (-model.widened(model.solution.theta) for model in self._models)
        self._columns = np.column_stack([*thetas, *(effect.reach for effect in effects)])

    def _parts(self, batch: Batch, whitened: Matrix) -> tuple[Array, Array, Any, Any]:
        """Each estimate's derivative in each row's response, and what `nonlinear` gives."""
        products, count = whitened.dot(self._columns), len(self._models)
        a = products[count:].reshape(*self.estimates.shape, whitened.n)
        if not self._nonlinear:
            return a, products[:count], 1.0, 0.0
        parts = zip(*(each(batch) for each in self._nonlinear), strict=True)
        scales, residuals, spread = map(np.array, parts)
        return a * scales[:, None], residuals, scales, spread

    def influences(self, batch: Batch, whitened: Matrix) -> Array:
        """Each row's influence on each estimate, for models of all the rows."""
        a, residuals, _, spread = self._parts(batch, whitened)
        a *= residuals[:, None]
        if self._nonlinear:
            a += spread
        return a.reshape(self.estimates.size, whitened.n)

    def jointly(
        self,
        rows: Rows,
        kind: str,
        cluster: str | None,
        sizes: Sequence[int],
        whole: DegreesOfFreedom,
    ) -> JointEstimates:
        """The effects with their covariance, from one pass.

        The models have their `sizes` of rows, and at most the `whole` study's degrees of freedom.
        """
        models, width = self._models, self.estimates.shape[1]
        bases = () if cluster else (model.widened(model.solution.basis) for model in models)
        lengths = [RowLengths(basis, rows.design.dense_at) for basis in bases]

        def each(values: Array) -> Array:
            return values if width == 1 else np.repeat(values, width, axis=0)

        def measure(batch: Batch) -> Any:
            x, inside = batch.whitened(), np.ones((len(models), batch.n), bool)
            a, residuals, scales, spread = self._parts(batch, x)
            if self._strata:
                inside = rows.group_codes(batch, self._strata) == np.arange(len(models))[:, None]
                a *= inside[:, None]
                residuals *= inside
            a = a.reshape(self.estimates.size, batch.n)
            if self._nonlinear:
                spread = (spread * inside[:, None]).reshape(a.shape)
            if clusters := cluster_codes(rows, batch, cluster):
                constant = each(inside * np.sqrt(batch.weights) * scales)
                return ClusterInfluences(a, each(residuals), constant, clusters, spread=spread)
            leverage = np.zeros(inside.shape)
            for own, member, length in zip(leverage, inside, lengths, strict=True):
                places = np.flatnonzero(member) if self._strata else slice(None)
                own[places] = length(x.take(places))
            counts = each(np.count_nonzero(inside, axis=1))
            leverage *= scales**2
            return RowInfluences.of(kind, a, each(residuals), each(leverage), counts, spread)

        degrees = [
            whole._replace(n=n, rank=model.solution.rank)
            for n, model in zip(sizes, models, strict=True)
            for _ in range(width)
        ]
        covariance = rows.reduce(measure).covariance(kind, degrees, whole)
        return JointEstimates(self.estimates, covariance)


def exposure_columns(design: Design, exposure: Sequence[Node]) -> list[int]:
    """The places of the exposure's main effects."""
    return [
        k for term in design.terms if set(term.variables) <= set(exposure) for k in term.columns
    ]


def exposure_contrasts(rows: Rows, exposure: Sequence[Node], strata: str | None = None) -> Array:
    """The exposure's coefficients as rows, each averaged over its interactions.

    The first axis is the level of `strata` whose rows are averaged over: without them, just one.
    """
    design, count = rows.design, len(rows.groups[strata]) if strata else 1
    places = exposure_columns(design, exposure)
    contrasts = np.zeros((count, len(places), len(design.names) + 1))
    contrasts[:, np.arange(len(places)), places] = 1
    own = [term for term in design.terms if set(term.variables) <= set(exposure)]
    mixed = [t for t in design.terms if t not in own and set(t.variables) & set(exposure)]
    if not mixed:
        return contrasts
    settings = [(t.variables[0], j + t.skips[0]) for t in own for j in range(len(t.columns))]

    def measure(batch: Batch) -> list[GroupSums]:
        weights = batch.weights
        codes = rows.group_codes(batch, strata) if strata else np.zeros(batch.n, np.intp)
        matrices = (_with_exposure(design, batch, exposure, each) for each in (None, *settings))
        return [GroupSums(matrix, weights, codes, count) for matrix in matrices]

    sums = np.stack([each.matrix().toarray().T for each in rows.reduce(measure)], axis=1)
    columns = np.concatenate([term.columns for term in mixed])
    contrasts[..., columns] = (sums[:, 1:] - sums[:, :1])[..., columns] / sums[:, :1, -1:]
    return contrasts


def _with_exposure(
    design: Design, batch: Batch, exposure: Sequence[Node], setting: tuple[Node, int] | None
) -> Matrix:
    """[X 1] with the exposure's columns at zero, but for the one that `setting` makes one."""
    values = dict(variable_values(design, batch.frame, batch.block))
    for variable in exposure:
        place = setting[1] if setting and setting[0] == variable else None
        values[variable.code] = columns = np.zeros_like(values[variable.code])
        if variable.code in design.levels:
            columns += place or 0
        elif place is not None:
            np.atleast_2d(columns)[place] = 1
    return design.matrix(values, np.ones(batch.n))


def covariate_steps(
    rows: Rows,
    effects: Sequence[SubmodelEffect],
    main: Stacked,
    cluster: str | None,
    degrees: DegreesOfFreedom,
    kind: str,
) -> list[JointEstimates]:
    """For each covariate: the effect crude, adjusted for it, for all but it, and for all.

    The `effects` are the crude, the adjusted, and then two for each covariate. Their covariance has
    no correction for leverage, and borrows its degrees of freedom from the `main` two.
    """
    width = len(effects[0].estimate)
    step = 2 * max(_ESTIMATES_AT_ONCE // (2 * width), 1)
    starts = range(2, len(effects), step)
    stacks = [StackedEffects([*effects[:2], *effects[at : at + step]]) for at in starts]

    def measure(batch: Batch) -> list[ScoreProducts]:
        x, clusters = batch.whitened(), cluster_codes(rows, batch, cluster)
        return [ScoreProducts(stack.influences(batch, x), clusters=clusters) for stack in stacks]

    steps, df = [], np.tile(main.own_df, 2)
    for stack, products in zip(stacks, rows.reduce(measure) if stacks else (), strict=True):
        root = scaled_square_root(products.matrix(kind, degrees))
        for at in range(2, len(stack.estimates), 2):
            models = np.array([0, at, at + 1, 1])
            places = (models[:, None] * width + np.arange(width)).ravel()
            covariance = replace(main, root=root[places], own_df=df)
            steps.append(JointEstimates(stack.estimates[models], covariance))
    return steps
