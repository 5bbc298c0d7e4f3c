"""One pass over a fit's residuals, and the tests of variance, order and outliers that it gives."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from betahat.arrays import Array, Indices
from betahat.data.sampling import lots
from betahat.data.summaries import Gathered
from betahat.diagnostics.deletion import Deletion
from betahat.inference.plain import plain_solution
from betahat.linalg.matrix import Matrix, stack
from betahat.model.covariances.sandwich import Errors
from betahat.model.covariances.serial import times
from betahat.model.fit import Fit
from betahat.model.rows import Batch, Rows

SAMPLE_ROWS = 5000  # the most for which Shapiro–Wilk's p-value is calibrated
_EXACT_ROWS = 100
_SPANNED = 1e-9


class Extreme(NamedTuple):
    """The row, counted from 1, where a measure is largest in size. Adding keeps the larger."""

    size: float = -1.0
    row: int = 0
    student_resid: float = math.nan
    dffits: float = math.nan

    def __add__(self, other: Any) -> Extreme:  # type: ignore[override]
        return other if other.size > self.size else self


class Steps(NamedTuple):
    """Σ(eᵢ − eᵢ₋₁)² over a run of residuals, with its ends so that runs join."""

    squares: float
    ends: tuple[float, ...]

    @classmethod
    def of(cls, residuals: Array) -> Steps:
        steps = np.diff(residuals)
        return cls(float(steps @ steps), (*residuals[:1], *residuals[-1:]))

    def __add__(self, other: Any) -> Steps:  # type: ignore[override]
        if not (self.ends and other.ends):
            return self if self.ends else other
        joint = (other.ends[0] - self.ends[1]) ** 2
        return Steps(self.squares + joint + other.squares, (self.ends[0], other.ends[1]))


class Sample(NamedTuple):
    """All the rows or a random few, in order: as they are, whitened, and their places."""

    plain: Matrix
    whitened: Matrix
    positions: Indices


class Survey(NamedTuple):
    """What the checks need of the rows. Here u = e²/mean(e²) − 1, for whitened residuals e.

    Attributes:
        moments: The products of the unweighted [X y] with u and with a column of ones.
        spread: Σu².
        steps: Σ(eᵢ − eᵢ₋₁)²/mean(e²).
        clustered: Σeᵢeᵢ₋₁/mean(e²) over the neighbours that share a cluster.
        outlier, pull: The largest studentised residual, and the largest Cook's distance.
        tested: How many rows have a studentised residual.
    """

    moments: Array
    spread: float
    steps: float
    clustered: float
    outlier: Extreme
    pull: Extreme
    tested: int
    sample: Sample


def survey(fit: Fit, rows: Rows, errors: Errors, seed: int) -> Survey:
    """One pass. The rows are in the order of a HAC fit's `time`, and else the input's."""
    time = errors.time
    deletion, theta = Deletion(fit), fit.solution.theta / -math.sqrt(fit.rss / fit.n)
    share = 1.1 * SAMPLE_ROWS / fit.n  # seven standard deviations more than are needed

    def measure(batch: Batch) -> tuple[Any, ...]:
        whitened, positions = batch.whitened(), batch.positions()
        residuals, measures = whitened.dot(theta), deletion(whitened)
        u = residuals**2 - 1

        def extreme(values: Array) -> Extreme:
            if np.isnan(values).all():
                return Extreme()
            at = np.nanargmax(np.abs(values))
            found = float(measures.student_resid[at]), float(measures.dffits[at])
            return Extreme(float(abs(values[at])), int(positions[at]) + 1, *found)

        together = np.zeros(len(residuals[1:]), bool)
        for name in errors.clusters:
            together |= np.diff(rows.group_codes(batch, name)) == 0
        drawn = np.flatnonzero(lots(positions, seed) < share)
        return (
            batch.matrix.transposed_dot(np.array([u, np.ones(batch.n)])),
            float(u @ u),
            Gathered([(times(batch, time), residuals)]) if time else Steps.of(residuals),
            float(residuals[1:][together] @ residuals[:-1][together]),
            extreme(measures.student_resid),
            extreme(measures.cooks_d),
            int(np.count_nonzero(measures.leverage < 1)),
            Gathered([(batch.matrix.take(drawn), whitened.take(drawn), positions[drawn])]),
        )

    moments, spread, steps, clustered, outlier, pull, tested, drawn = rows.reduce(measure)
    plain, whitened, places = zip(*drawn, strict=True)
    positions = np.concatenate(places)
    chosen = np.sort(np.argsort(lots(positions, seed))[:SAMPLE_ROWS])
    if time:
        moment, residuals = map(np.concatenate, zip(*steps, strict=True))
        order = np.argsort(moment, kind="stable")
        steps, chosen = Steps.of(residuals[order]), order if len(chosen) == fit.n else chosen
    matrices = (stack(list(parts)).take(chosen) for parts in (plain, whitened))
    sample = Sample(next(matrices), next(matrices), positions[chosen])
    return Survey(moments, spread, steps.squares, clustered, outlier, pull, tested, sample)


def breusch_pagan(fit: Fit, found: Survey) -> tuple[float, float, float]:
    """Koenker's n·R² for the squared residuals on X and a constant, and its p-value.

    Last comes the standard deviation of the variances so predicted, as a share of their mean.
    """
    effects, ones = found.moments.T @ plain_solution(fit).basis
    explained, df = effects @ effects, len(effects) - 1
    if (beyond := fit.n - ones @ ones) > _SPANNED * fit.n:
        explained, df = explained + (ones @ effects) ** 2 / beyond, df + 1
    if df < 1 or found.spread < _SPANNED * fit.n:
        return math.nan, math.nan, math.nan
    statistic = float(fit.n * explained / found.spread)
    return statistic, float(special.chdtrc(df, statistic)), math.sqrt(explained / fit.n)


def durbin_watson(fit: Fit, found: Survey) -> tuple[float, float]:
    """d, and its p-value against positive correlation, as `lmtest::dwtest`.

    That is exact below 100 rows, and then normal with d's exact mean and variance given X. Beyond
    the sample's size those are taken at their limits, 2 and 4/n.
    """
    n, df, d = fit.n, fit.df_resid, found.steps / fit.n
    if n > SAMPLE_ROWS:
        return d, float(special.ndtr((d - 2) * math.sqrt(n) / 2))
    q = found.sample.whitened.dot(fit.solution.basis)
    if n < _EXACT_ROWS:
        steps = np.diff(np.linalg.qr(q.T, mode="complete")[0][:, fit.rank :], axis=0)
        return d, _chance_negative(np.linalg.eigvalsh(steps.T @ steps) - d)
    steps = np.diff(q)
    inner = steps @ steps.T
    first = 2 * (n - 1) - np.trace(inner)
    second = (
        2 * (3 * n - 4) - 2 * (np.diff(steps, prepend=0, append=0) ** 2).sum() + (inner**2).sum()
    )
    variance = 2 * (second - first**2 / df) / (df * (df + 2))
    return d, float(special.ndtr((d - first / df) / math.sqrt(max(variance, _SPANNED))))


def _chance_negative(weights: Array) -> float:
    """P(Σλz² < 0) for standard normal z: Imhof's (1961) integral, by trapezoids in log u."""
    step = 0.02
    scaled = np.outer(np.exp(np.arange(-40, 40, step)), weights)
    heights = np.sin(np.arctan(scaled).sum(axis=1) / 2) * np.exp(-np.log1p(scaled**2).sum(1) / 4)
    return float(np.clip(0.5 - heights.sum() * step / math.pi, 0, 1))
