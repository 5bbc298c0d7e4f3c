"""Comparing rows of like propensity: in strata, or each with its nearest, by one sort.

Rows with the same cell and propensity form a *point*. A point's matches in an arm are that arm's
rows at the point itself, or else at the nearest occupied point on either side, or on both.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array, Indices, Mask
from betahat.errors import BetahatError
from betahat.linalg.matrix import Matrix
from betahat.linalg.shift import Shift
from betahat.questions.causal.estimators import TIED, Estimate, Study
from betahat.questions.causal.nuisance import regression


class _Points(NamedTuple):
    """Each row's point, and each point's propensity and cell, in sorted order."""

    of_row: Indices
    propensity: Array
    cell: Indices

    @classmethod
    def of(cls, propensity: Array, cells: Indices | None) -> _Points:
        order = np.argsort(propensity)
        if cells is None:
            cells = np.zeros(len(order), np.intp)
        else:
            order = order[np.argsort(cells[order], kind="stable")]
        values, cells = propensity[order], cells[order]
        first = np.append(True, (np.diff(values) > TIED) | (np.diff(cells) != 0))
        of_row = np.empty(len(order), np.intp)
        of_row[order] = first.cumsum() - 1
        return cls(of_row, values[first], cells[first])

    def total(self, values: Array | Mask) -> Array:
        return np.bincount(self.of_row, values, len(self.cell)).astype(float, copy=False)

    def runs(self, arm: Mask) -> Indices:
        """Each row's run: adjacent points of one cell, holding about √m of an arm's m rows."""
        sizes = self.total(arm).astype(np.intp)
        in_cell = np.bincount(self.cell, sizes).astype(np.intp)
        counts = np.maximum(in_cell // math.isqrt(sizes.sum()), 1)
        rank = np.maximum(sizes.cumsum() - (in_cell.cumsum() - in_cell)[self.cell] - 1, 0)
        run = rank * counts[self.cell] // np.maximum(in_cell, 1)[self.cell]
        return np.asarray((counts.cumsum() - counts)[self.cell] + run)[self.of_row]

    def nearest(self, points: Indices, occupied: Indices, left: Indices, right: Indices) -> _Match:
        """Choose between two candidates for each of `points`, given as places in `occupied`."""
        places = np.array([left, right])
        candidates = occupied.take(places, mode="clip")
        allowed = (places >= 0) & (places < len(occupied))
        allowed &= self.cell[candidates] == self.cell[points]
        gaps = np.abs(self.propensity[candidates] - self.propensity[points])
        gaps[~allowed] = np.inf
        chosen = allowed & (gaps <= gaps.min(axis=0) + TIED)
        chosen[1] &= left != right
        return _Match(candidates, chosen)


class _Match(NamedTuple):
    """The points to the left and right (two rows) of some points, and which are their matches."""

    candidates: Indices
    chosen: Mask

    def gather(self, totals: Array) -> Array:
        return (totals[self.candidates] * self.chosen).sum(axis=0)

    def scatter(self, values: Array, count: int) -> Array:
        shares = (values * self.chosen).ravel()
        return np.asarray(np.bincount(self.candidates.ravel(), shares, count), float)


def stratification(study: Study, count: int) -> Estimate:
    """Differences of means within quantiles of the propensity, averaged over the target."""
    edges = np.quantile(study.propensity, np.arange(1, count) / count)
    strata = np.searchsorted(edges + TIED, study.propensity)
    cells = 2 * strata + study.treated
    sizes = np.bincount(cells, minlength=2 * count).reshape(count, 2)
    wanted = np.bincount(strata, study.target, count)
    if (empty := np.argwhere((sizes == 0) & (wanted > 0)[:, None])).size:
        raise BetahatError(
            f"Propensity stratum {empty[0, 0] + 1} of {count} has no "
            f"{('control', 'treated')[empty[0, 1]]} rows, so the arms do not overlap there. "
            "Use `trim` to leave such rows out, or fewer `strata`."
        )
    divisors = np.maximum(sizes, 1)
    averages = np.bincount(cells, study.outcome, 2 * count).reshape(count, 2) / divisors
    means = wanted @ averages / study.size
    weights, own_size = (wanted[:, None] / divisors).take(cells), sizes.take(cells)
    gaps = (averages @ [-1, 1] - (means[1] - means[0]))[strata] * study.target
    residuals = study.outcome - averages.take(cells)
    influence = (gaps + study.signed(weights * residuals)) / study.size
    # A row alone in its cell has no residual, and borrows the pooled variance.
    pooled = residuals @ residuals / max(len(cells) - int(np.count_nonzero(sizes)), 1)
    noise = np.where(own_size > 1, residuals**2 * own_size / np.maximum(own_size - 1, 1), pooled)
    variance = (gaps @ gaps + weights**2 @ noise) / study.size**2
    derivative = _linearised(study, weights, _Points.of(study.propensity, None))[1]
    return Estimate(tuple(means), weights, influence, derivative, variance)


def matching(study: Study, cells: Indices | None) -> Estimate:
    """Give each target row the mean outcome of its matches in the other arm.

    The variance is that of Abadie and Imbens (2006). With τᵢ a target row's difference from its
    matches, Kᵢ = Σ 1/Mⱼ and K′ᵢ = Σ 1/Mⱼ² over the rows j that row i is one of Mⱼ matches for, and
    hᵢ marking the target, it is [Σ hᵢ(τᵢ − τ)² + Σ (Kᵢ² + 2hᵢKᵢ − K′ᵢ)σᵢ²]/(Σ hᵢ)².
    Every cell with a target row must have a row of the other arm.
    """
    points, y = _Points.of(study.propensity, cells), study.outcome
    weights, reuse = study.target.astype(float), 0.0
    outcomes = np.array([y, y])
    for outcome, arm in zip(outcomes, study.arms, strict=True):
        if not (seekers := np.flatnonzero(study.target & ~arm)).size:
            continue
        sizes, sums = points.total(arm), points.total(y * arm)
        occupied, at = np.flatnonzero(sizes), points.of_row[seekers]
        left = (sizes > 0).cumsum()[at] - 1
        match = points.nearest(at, occupied, left, left + (sizes[at] == 0))
        counts = match.gather(sizes)
        outcome[seekers] = match.gather(sums) / counts
        rows = np.flatnonzero(arm)
        uses, squares = (match.scatter(counts**-p, len(sizes))[points.of_row[rows]] for p in (1, 2))
        noise = _noise(points, sizes, sums, rows, y[rows])
        reuse += float((uses**2 + 2 * uses * study.target[rows] - squares) @ noise)
        weights[rows] += uses
    control, treated = outcomes.compress(study.target, axis=1)
    means = float(control.mean()), float(treated.mean())
    variance = np.var(treated - control) / study.size + reuse / study.size**2
    return Estimate(means, weights, *_linearised(study, weights, points), float(variance))


def _noise(points: _Points, sizes: Array, sums: Array, rows: Indices, y: Array) -> Array:
    """σᵢ² = J/(J + 1)·(yᵢ − ȳ)², from each row's J nearest neighbours in its own arm."""
    occupied, at = np.flatnonzero(sizes), points.of_row[rows]
    place = (sizes > 0).cumsum()[at] - 1
    match, shared = points.nearest(at, occupied, place - 1, place + 1), sizes[at] > 1
    counts = np.where(shared, sizes[at] - 1, match.gather(sizes))
    totals = np.where(shared, sums[at] - y, match.gather(sums))
    noise = counts / (counts + 1) * (y - totals / np.maximum(counts, 1)) ** 2
    if (alone := counts == 0).any():  # the only one of its arm in its cell
        noise[alone] = np.var(y) if alone.all() else noise[~alone].mean()
    return noise


def _linearised(study: Study, weights: Array, points: _Points) -> tuple[Array, Array]:
    """The influences and derivatives of an estimator that compares rows of like propensity.

    Such an estimator is not smooth. But in large samples it moves with the propensity model as
    weighting would, were the outcome taken about its mean given the arm and the propensity. That
    implies the correction of Abadie and Imbens (2016), who estimate it in another way.
    """
    control, treated = (_mean_given_propensity(study, arm, points) for arm in study.arms)
    gaps, shares = treated - control, study.target / study.size
    residuals = study.outcome - np.where(study.treated, treated, control)
    noise = study.signed(weights * residuals) / study.size
    return shares * (gaps - shares @ gaps) + noise, noise * study.weight_slopes()


def _mean_given_propensity(study: Study, arm: Mask, points: _Points) -> Array:
    """An arm's mean outcome at every row's propensity: a smooth curve, and a level for each run.

    The curve follows a steep trend where rows are sparse. The levels take up any other shape, such
    as the jumps that categorical covariates make, which would otherwise pass for noise.
    """
    rows, columns = np.flatnonzero(arm), np.empty((5, len(arm)))
    columns[0], columns[-1] = 1, study.outcome
    for place, values in ((1, study.log_odds), (2, study.propensity)):
        own = values[rows]
        varies = np.ptp(own) > 1e6 * TIED
        columns[place] = (np.clip(values, own.min(), own.max()) - own.mean()) * varies
    columns[3] = columns[2] ** 2
    curve = regression(Matrix(columns), Shift.of(np.zeros(5), range(1)), rows)
    runs = points.runs(arm)
    levels = np.bincount(runs, curve.residuals) / np.maximum(np.bincount(runs, arm), 1)
    return np.asarray(curve.predictor + levels[runs])
