"""Matching on the nearest propensity, with replacement and ties averaged, by one sort.

Rows with the same cell and propensity form a *point*. A point's matches in an arm are that arm's
rows at the point itself, or else at the nearest occupied point on either side, or on both.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from betahat.arrays import Array, Indices, Mask
from betahat.questions.estimators import TIED, Estimate, Study, along_propensity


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
    return Estimate(means, weights, *along_propensity(study, weights, cells), float(variance))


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
