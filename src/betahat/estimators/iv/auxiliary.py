"""The auxiliary regressions that test an instrumental-variables model, under its own covariance.

Vectors here are coordinates: see `stages`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from scipy import linalg

from betahat.arrays import Array
from betahat.covariance.covariance import Covariance
from betahat.covariance.products import ScoreProducts, cluster_codes
from betahat.design.batch import Batch
from betahat.estimators.iv.stages import Stages, triangulate
from betahat.linalg.coded import by_row, coded
from betahat.linalg.factor import Factor
from betahat.linalg.matrix import Matrix
from betahat.linalg.roots import square_root
from betahat.linalg.shift import Shift
from betahat.linalg.solution import Solution


class Wald(NamedTuple):
    """Some effects of an auxiliary regression, to be tested against zero."""

    covariance: Covariance
    directions: Array
    effects: Array

    def test(self) -> tuple[float, float]:
        """The F statistic and its denominator's degrees of freedom."""
        return self.covariance.wald(self.directions, self.effects)


class Auxiliary(NamedTuple):
    """A regression, some of whose effects are to be tested.

    Attributes:
        tested: Orthonormal axes for what the tested columns add to the others.
        effects: The response along each of them.
        rank: The number of coefficients.
        whole: The test by way of the covariance of every coefficient.
    """

    tested: Array
    effects: Array
    residual: Array
    rank: int
    whole: Callable[[], Wald]


def on_instruments(stages: Stages, response: Array) -> Auxiliary:
    """The regression of a `response` on Z, to test the excluded instruments."""
    tested, residual = stages.excluded, response.copy()
    residual[: stages.joint.instruments] = 0
    whole = partial(_whole_on_instruments, stages, response)
    return Auxiliary(tested, response @ tested, residual, stages.z_rank, whole)


def on_controls(stages: Stages) -> Auxiliary:
    """The regression of y on X and the first stages' residuals, to test the latter."""
    y = stages.factor.r[:, -1]
    controls = stages.axes(stages.joint.instruments, len(y) - 1)
    kept = np.append(stages.kept, np.ones(controls.shape[1], bool))
    axes, factor = triangulate(np.column_stack([stages.x, controls]), kept, y)
    tested, residual = axes[:, -controls.shape[1] :], y - axes @ (y @ axes)
    whole = partial(_whole_on_controls, stages, controls, factor, residual)
    return Auxiliary(tested, y @ tested, residual, axes.shape[1], whole)


def walds(stages: Stages, regressions: Sequence[Auxiliary]) -> list[Wald]:
    """The regressions' tests.

    Under HC0, HC1 and one-way CR1, an effect's variance comes from its own axis's scores alone
    (Frisch, Waugh and Lovell), so one pass over a few columns serves all the tests. Leverages and
    clipped eigenvalues depend on every column, and the other sandwiches take a pass for each.
    """
    kind, clusters, n = stages.errors.kind, stages.errors.clusters, stages.n
    separable = kind in ("HC0", "HC1", "CR1") and len(clusters) < 2
    saturated = not all(stages.degrees(each.rank).residual for each in regressions)
    if not separable or stages.unmeasured or saturated:
        return [each.whole() for each in regressions]
    products, found = _score_products(stages, regressions), []
    meat, edges = products.total(), accumulate((len(r.effects) for r in regressions), initial=0)
    for each, (a, b) in zip(regressions, pairwise(edges), strict=True):
        degrees = stages.degrees(each.rank)
        root = square_root(meat[a:b, a:b] * degrees.factor(kind, products.clusters))
        # The last axis shows the test how large a variance would be that is not rounding error.
        root, df = linalg.block_diag(root, n**-0.5), degrees.of_tests(products.clusters)
        covariance = Covariance(kind, kind, df, float(np.linalg.norm(each.residual)), root)
        found.append(Wald(covariance, np.eye(b - a, len(root)), each.effects))
    return found


def _score_products(stages: Stages, regressions: Sequence[Auxiliary]) -> ScoreProducts:
    """Those of all the regressions' tested axes, each with its residual scaled to length 1."""
    joint, cluster = stages.joint, next(iter(stages.errors.clusters), None)
    widths = [len(each.effects) for each in regressions]
    residuals = [each.residual / (np.linalg.norm(each.residual) or 1) for each in regressions]
    coordinates = np.column_stack([*residuals, *(each.tested for each in regressions)])
    combinations = stages.factor.inverse @ coordinates

    def measure(batch: Batch) -> ScoreProducts:
        values = joint.dot(batch, batch.whitened(), combinations)
        residuals, axes = np.split(values, [len(widths)])
        scores = axes * np.repeat(residuals, widths, axis=0)
        if not cluster:  # each copy of a row has its own score, to be squared
            scores /= np.sqrt(batch.copies)
        return ScoreProducts(scores, clusters=cluster_codes(joint.rows, batch, cluster))

    return joint.rows.reduce(measure)


def _whole_on_instruments(stages: Stages, response: Array) -> Wald:
    joint, (r, inverse) = stages.joint, stages.factor
    places = joint.of_z[:-1]
    moved = joint.shift.by[places] - joint.z_shift.by[:-1]
    z = r[:, places] + np.outer(r @ joint.shift.anchor, moved)
    axes, factor = triangulate(z, stages.factor.independent[places], response)
    residual = inverse[:, joint.instruments :] @ response[joint.instruments :]

    def scores(batch: Batch) -> tuple[Matrix, Array]:
        return joint.whitened_instruments(batch), joint.dot(batch, batch.whitened(), residual)

    solution = Solution.of(Factor.of(factor), joint.z_shift)
    covariance, _ = stages.covariance(joint.z, solution, scores)
    return Wald(covariance, stages.excluded.T @ axes, response @ stages.excluded)


def _whole_on_controls(stages: Stages, controls: Array, factor: Array, residual: Array) -> Wald:
    """Given the `factor` of [X, controls, y]."""
    joint, x = stages.joint, stages.joint.rows.design
    count, width = controls.shape[1], len(x.names)
    combinations = stages.factor.inverse @ np.column_stack([controls, residual])
    dense_at = x.dense_at
    if not isinstance(dense_at, slice):
        dense_at = np.append(dense_at, width + 1 + np.arange(count))

    def scores(batch: Batch) -> tuple[Matrix, Array]:
        rows = batch.whitened()
        added = joint.dot(batch, rows, combinations)
        if (sparse := rows.sparse) is not None:
            sparse = coded(*by_row(sparse), len(factor))
        return Matrix(np.vstack([rows.dense[:-1], added]), dense_at, sparse), added[-1]

    shift = Shift(*(np.pad(part[:-1], (0, count + 1)) for part in joint.rows.shift))
    design = x.relaid((*x.names, *[""] * count), dense_at)
    solution = Solution.of(Factor.of(factor), shift)
    covariance, _ = stages.covariance(design, solution, scores)
    return Wald(covariance, np.eye(solution.rank)[-count:], solution.coordinates[-count:, -1])
