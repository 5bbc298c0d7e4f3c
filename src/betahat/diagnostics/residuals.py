"""The one pass over a fit's residuals, and the tests of variance and order that it gives."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from betahat.arrays import Array, Indices
from betahat.data.sampling import row_uniforms
from betahat.data.source import as_names
from betahat.data.summaries import Gathered
from betahat.design.batch import Batch
from betahat.design.rows import Rows
from betahat.design.time import times
from betahat.diagnostics.curvature import Powers
from betahat.diagnostics.deletion import Deletion, InfluenceMeasures
from betahat.fit.capabilities import require
from betahat.fit.fit import Fit
from betahat.inference.plain import plain_solution
from betahat.linalg.matrix import CrossProducts, Matrix, stack

SAMPLE_ROWS = 5000  # the most for which Shapiro–Wilk's p-value is calibrated
_EXACT_ROWS = 100
_SPANNED = 1e-9


class Extreme(NamedTuple):
    """The row, counted from 1, where a measure is largest in size. Adding keeps the larger."""

    size: float = -1.0
    row: int = 0
    student_resid: float = math.nan
    dffits: float = math.nan

    @classmethod
    def of(cls, values: Array, measures: InfluenceMeasures, positions: Indices) -> Extreme:
        sizes = np.fmax(np.abs(values), -1)  # NaN ranks below any number
        if not len(sizes) or sizes[at := sizes.argmax()] < 0:
            return cls()
        student_resid, dffits = float(measures.student_resid[at]), float(measures.dffits[at])
        return cls(float(sizes[at]), int(positions[at]) + 1, student_resid, dffits)

    def __add__(self, other: Any) -> Extreme:  # type: ignore[override]
        return other if other.size > self.size else self


class NeighbourSums(NamedTuple):
    """Sums over the neighbouring pairs in a run of residuals. Adding joins two runs.

    Attributes:
        squares: Σ(eᵢ − eᵢ₋₁)².
        clustered: Σeᵢeᵢ₋₁ over the pairs that share a cluster.
        ends: The first and last columns of the `run`.
    """

    squares: float
    clustered: float
    ends: Array

    @classmethod
    def of(cls, run: Array) -> NeighbourSums:
        """The first row of `run` has the residuals, and each of the others their clusters."""
        steps, together = np.diff(run[0]), (np.diff(run[1:]) == 0).any(axis=0)
        clustered = np.dot(run[0, 1:][together], run[0, :-1][together])
        return cls(float(steps @ steps), float(clustered), np.hstack([run[:, :1], run[:, -1:]]))

    def __add__(self, other: Any) -> NeighbourSums:  # type: ignore[override]
        if not (self.ends.size and other.ends.size):
            return self if self.ends.size else other
        ends = np.hstack([self.ends, other.ends])
        squares, clustered, _ = NeighbourSums.of(ends[:, 1:3])
        squares += self.squares + other.squares
        return NeighbourSums(squares, clustered + self.clustered + other.clustered, ends[:, [0, 3]])


class SampledRows(NamedTuple):
    """All the rows or a random few, with their response.

    Attributes:
        places, positions: Where they come in the order of any `time`, and in the input.
    """

    plain: Matrix
    whitened: Matrix
    response: Array
    places: Indices
    positions: Indices

    @classmethod
    def joined(cls, parts: Iterable[SampledRows]) -> SampledRows:
        plain, whitened, *values = map(list, zip(*parts, strict=True))
        return cls(stack(plain), stack(whitened), *map(np.concatenate, values))

    def take(self, rows: Indices) -> SampledRows:
        blocks = self.plain.take(rows), self.whitened.take(rows)
        return SampledRows(*blocks, self.response[rows], self.places[rows], self.positions[rows])


class ResidualSums(NamedTuple):
    """Sums over the rows. Here e is a whitened residual over its root mean square; u = e² − 1.

    Attributes:
        moments: The products of the unweighted [X y] with u and with a column of ones.
        cross: Its own cross-products; None if the fit has them already.
        powers: For RESET, [X y P]ᵀP on whitened rows; None where whitening P takes a pass.
        spread: Σu².
        outlier, pull: The largest studentised residual, and the largest Cook's distance.
        tested: How many rows have a studentised residual.
    """

    moments: Array
    cross: CrossProducts | None
    powers: Array | None
    spread: float
    outlier: Extreme
    pull: Extreme
    tested: int

    def __add__(self, other: Any) -> ResidualSums:  # type: ignore[override]
        parts: list[Any] = [None if a is None else a + b for a, b in zip(self, other, strict=True)]
        return ResidualSums(*parts)


class ResidualSummary(NamedTuple):
    """What the checks need of the rows."""

    sums: ResidualSums
    neighbours: NeighbourSums
    sample: SampledRows


def _places_in_time(fit: Fit, rows: Rows, time: str) -> Indices:
    """For each used row of the input, its place once they are sorted by group and then by time."""
    dependence = fit.dependence
    groups = as_names(dependence.group or dependence.series) or dependence.clusters[:1]

    def keys(batch: Batch) -> Array:
        codes = [rows.group_codes(batch, name) for name in groups]
        return np.array([batch.positions(), times(batch, time), *codes], float)

    table = rows.gather(keys)
    positions = table[0].astype(np.intp)
    places = np.zeros(positions.max() + 1, np.intp)
    places[positions[np.lexsort(table)]] = np.arange(fit.n)
    return places


def summarize_residuals(fit: Fit, rows: Rows, powers: Powers, seed: int) -> ResidualSummary:
    """One pass over the rows in the input's order, or two in that of the fit's `time`."""
    time, clusters = fit.dependence.time, fit.dependence.clusters
    in_time = _places_in_time(fit, rows, time) if time else None
    squares, deletion = require(fit.least_squares, "`check`"), Deletion(fit)
    unit = math.sqrt(squares.rss / fit.n)
    share = 1.1 * SAMPLE_ROWS / fit.n  # seven standard deviations more than are needed

    def products(batch: Batch, u: Array) -> tuple[Array, Array | None]:
        """The `moments` and the `powers` of `ResidualSums`."""
        plain = [u, np.ones(batch.n)]
        if squares.whitened or squares.demeaned:
            return batch.matrix.transposed_dot(np.array(plain)), None
        added = powers.columns(batch.matrix)
        # One product with the unweighted rows serves both, and reads the block only once.
        weighted = added * batch.weights if squares.weighted else added
        both = batch.matrix.transposed_dot(np.array([*plain, *weighted]))
        return both[:, :2], np.vstack([both[:, 2:], np.dot(weighted, added.T)])

    def measure(batch: Batch) -> tuple[ResidualSums, Any, Gathered[SampledRows]]:
        whitened, positions = batch.whitened(), batch.positions()
        known = fit.weighted_residuals(batch, whitened)
        residuals, measures = known.pearson / unit, deletion(batch, whitened, known)
        u, origins = residuals**2 - 1, batch.origins()
        moments, with_powers = products(batch, u)
        sums = ResidualSums(
            moments=moments,
            cross=None if squares.ordinary else batch.matrix.cross(),
            powers=with_powers,
            spread=float(np.dot(u, u)),
            outlier=Extreme.of(measures.student_resid, measures, origins),
            pull=Extreme.of(measures.cooks_d, measures, origins),
            tested=int(np.count_nonzero(measures.leverage < 1)),
        )
        run = np.array([residuals, *(rows.group_codes(batch, name) for name in clusters)])
        places = positions if in_time is None else in_time[positions]
        every = SampledRows(batch.matrix, whitened, rows.response(batch), places, positions)
        drawn = Gathered([every.take(np.flatnonzero(row_uniforms(places, seed) < share))])
        return sums, Gathered([(places, run)]) if time else NeighbourSums.of(run), drawn

    sums, neighbours, drawn = rows.reduce(measure)
    if time:
        places, run = (np.concatenate(part, axis=-1) for part in zip(*neighbours, strict=True))
        neighbours = NeighbourSums.of(run[:, np.argsort(places)])
    pool = SampledRows.joined(drawn)
    chosen = np.argsort(row_uniforms(pool.places, seed))[:SAMPLE_ROWS]
    return ResidualSummary(sums, neighbours, pool.take(chosen[np.argsort(pool.places[chosen])]))


def sampled(fit: Fit, seed: int, columns: Callable[[Batch], Matrix]) -> Matrix:
    """Some columns on about `SAMPLE_ROWS` of the fit's rows, drawn at random."""

    def drawn(batch: Batch) -> Matrix:
        chosen = row_uniforms(batch.positions(), seed) < SAMPLE_ROWS / fit.n
        return columns(batch).take(np.flatnonzero(chosen))

    sample: Matrix = fit.require_rows("`check`").gather(drawn)
    return sample


def breusch_pagan(fit: Fit, sums: ResidualSums) -> tuple[float, float, float]:
    """Koenker's n·R² for the squared residuals on X and a constant, and its p-value.

    Last comes the standard deviation of the variances so predicted, as a share of their mean.
    """
    effects, ones = sums.moments.T @ plain_solution(fit, sums.cross).basis
    explained, df = effects @ effects, len(effects) - 1
    if (beyond := fit.n - ones @ ones) > _SPANNED * fit.n:
        explained, df = explained + (ones @ effects) ** 2 / beyond, df + 1
    if df < 1 or sums.spread < _SPANNED * fit.n:
        return math.nan, math.nan, math.nan
    statistic = float(fit.n * explained / sums.spread)
    return statistic, float(special.chdtrc(df, statistic)), math.sqrt(explained / fit.n)


def durbin_watson(fit: Fit, found: ResidualSummary) -> tuple[float, float]:
    """d, and its p-value against positive correlation, as `lmtest::dwtest`.

    That is exact below 100 rows, and then normal with d's exact mean and variance given X. Beyond
    the sample's size those are taken at their limits, 2 and 4/n.
    """
    n, df, d = fit.n, fit.df_resid, found.neighbours.squares / fit.n
    if n > SAMPLE_ROWS:
        return d, float(special.ndtr((d - 2) * math.sqrt(n) / 2))
    q = found.sample.whitened.dot(fit.solution.basis)
    if n < _EXACT_ROWS:
        steps = np.diff(np.linalg.qr(q.T, mode="complete")[0][:, fit.rank :], axis=0)
        return d, _chance_negative(np.linalg.eigvalsh(steps.T @ steps) - d)
    steps = np.diff(q)
    inner = steps @ steps.T
    # The traces of MA and (MA)², for the residual projection M and d = eᵀAe/eᵀe.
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
