"""Rows in time order, and the meats of Newey and West (1987) and Driscoll and Kraay (1998)."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array, Indices
from betahat.covariance.meat import Meat
from betahat.covariance.spec import CovarianceSpec
from betahat.data.levels import spell
from betahat.data.parallel import add, thread_map
from betahat.design.batch import Batch
from betahat.design.lagged import Timeline, place_rows
from betahat.design.rows import Rows
from betahat.design.time import in_steps, is_dated, times
from betahat.errors import BetahatError
from betahat.linalg.matrix import CrossProducts, Matrix
from betahat.notes import option

_STEP = 2**13
# Lags that miss a smaller share of the variance leave a 95% interval covering over 94%.
_HARMLESS = 0.05
# A block is this many times as long as the mean lag of the scores' correlation, within limits.
_BLOCK_LENGTH, _FEWEST_BLOCKS, _MOST_BLOCKS = 8, 4, 30
_VANISHING = 1e-8
_USUAL_GAP = 3


class Periods(NamedTuple):
    """Where the used rows lie in time.

    Attributes:
        order: The rows by series, and then by time.
        length: The number of distinct times.
        steps: In that order, the steps from each row to the next: infinite between two series.
            None if the rows count as one step apart.
        panel: Whether there may be several series.
    """

    order: Indices
    length: int
    steps: Array | None = None
    panel: bool = False


def default_lags(n: int, panel: bool = False) -> int:
    """⌊4(n/100)^(2/9)⌋ (Newey and West 1994), or ⌊n^¼⌋ for a panel of n periods, as `vcovPL`."""
    return min(int((n**0.25 if panel else 4 * (n / 100) ** (2 / 9)) + 1e-9), n - 1)


def periods_of(rows: Rows, n: int, spec: CovarianceSpec) -> Periods:
    """Those of the n rows used. For DK all the series are one, with several rows in a period."""
    if (time := spec.time) is None:
        return Periods(np.arange(n), n)
    positions = rows.gather(Batch.positions)
    if spec.kind == "HAC" and spec.group is None:
        return _single_series(rows, time, positions)
    placed = place_rows(rows.source, Timeline(time, spec.group), positions, spec.group is None)
    distinct, ranks = np.unique(placed.moments, return_inverse=True)
    groups, steps = placed.groups, placed.steps
    if spec.kind == "DK":
        groups, steps = 0 * groups, in_steps(placed.moments, placed.dated)
    counts = steps.counts if steps.regular else ranks
    order = np.lexsort([counts, groups])
    apart = np.where(np.diff(groups[order]), np.inf, np.diff(counts[order]))
    return Periods(order, len(distinct), apart, panel=True)


def _single_series(rows: Rows, time: str, positions: Indices) -> Periods:
    """Times so uneven that lags of a few steps would reach no other row count by their order."""
    moments = rows.gather(lambda batch: times(batch, time))
    order = time_order(rows, time, moments, positions)
    steps = in_steps(moments, is_dated(rows.first(), time, rows.source.kinds[time]))
    apart = np.diff(steps.counts[order])
    gaps = steps.regular and (apart > 1).any() and np.median(apart) <= _USUAL_GAP
    return Periods(order, len(positions), apart if gaps else None)


def time_order(rows: Rows, name: str, moments: Array, positions: Indices) -> Indices:
    """The order of the `moments`, none of which may repeat."""
    order = np.argsort(moments, kind="stable")
    if (repeats := np.flatnonzero(np.diff(moments[order]) == 0)).size:
        pair, kind = order[repeats[0] : repeats[0] + 2], rows.source.kinds[name]
        value = "the same" if kind == "text" else spell(moments[pair[0]].item(), kind)
        first, second = positions[pair] + 1
        raise BetahatError(
            f"`{name}` is {value} in both row {first} and row {second}, and HAC errors need one "
            "row for each time. For several series, use "
            + option("group")
            + " or "
            + option("cluster")
            + " with the column that names them."
        )
    return order


def row_scores(meat: Meat) -> Matrix:
    """Every row's score, in `steady` columns."""

    def part(batch: Batch) -> Matrix:
        x, residuals = meat.scores(batch)
        return meat.steady(x).scaled(residuals)

    scores: Matrix = meat.rows.gather(part)
    return scores


def newey_west(meat: Meat, scores: Matrix, lags: int, periods: Periods) -> Array:
    """Σ (1 − |s − t|/(L + 1))·uₛuₜᵀ over the scores of rows at most L steps apart.

    That is the mean of the products of the scores' sums over every window of L + 1 steps, so the
    cost does not grow with L.
    """
    low, high, widths = _windows(periods, lags)

    def products(some: slice) -> CrossProducts:
        first, last = low[some][0], high[some][-1]
        rows = scores.take(periods.order[first:last])
        sums = _sums_between(rows, low[some] - first, high[some] - first)
        return (sums if widths is None else sums.scaled(np.sqrt(widths[some]))).cross()

    step = max(_STEP, lags)
    parts = [slice(start, start + step) for start in range(0, len(low), step)]
    total = functools.reduce(add, (thread_map if parts[1:] else map)(products, parts))
    return meat.in_basis(total.toarray()) / (lags + 1)


def long_blocks(
    meat: Meat, scores: Matrix, lags: int, periods: Periods, always: bool
) -> Indices | None:
    """Each row's block of time, long enough for the blocks to be nearly independent.

    That is Bester, Conley and Hansen's (2011) remedy. Their length follows from the scores'
    largest autocorrelation ρ: under AR(1), a window of m steps misses about 2ρ/(1 − ρ²)m of the
    variance. None if the `lags` miss little, unless they are wanted `always`.
    """
    steps = np.ones(scores.n - 1) if periods.steps is None else periods.steps
    series, ticks = (np.append(0, np.cumsum(each)) for each in (np.isinf(steps), steps > 0))
    alone, paired = (newey_west(meat, scores, lag, periods).diagonal() for lag in (0, 1))
    varies, count = alone > _VANISHING * alone.max(), ticks[-1] + 1
    rho = (paired[varies] / alone[varies]).max(initial=1) - 1
    evident = rho**2 * count > 1
    rho += (1 + 3 * rho) / count  # Kendall's (1954) correction of its bias
    rho = min(rho, 1 - 1 / count**2)
    reach = 2 * rho / (1 - rho**2)
    if not (always or (evident and reach > _HARMLESS * (lags + 1))):
        return None
    starts = ticks[np.searchsorted(series, np.arange(series[-1] + 1))]
    lengths = np.diff(starts, append=count)
    wanted = min(count / (_BLOCK_LENGTH * reach), _MOST_BLOCKS) // len(starts)
    each = max(int(wanted), -(-_FEWEST_BLOCKS // len(starts)))
    codes = series * each + (ticks - starts[series]) * each // lengths[series]
    blocks = np.empty(scores.n, np.intp)
    blocks[periods.order] = np.unique(codes, return_inverse=True)[1]
    return blocks


def _windows(periods: Periods, lags: int) -> tuple[Indices, Indices, Array | None]:
    """Each window's first row and the one after its last, and how many windows hold just those."""
    if periods.steps is None:
        return *_edges(np.arange(periods.length + lags), lags, periods.length), None
    # No window spans a longer gap than L, so such a gap may as well be L + 1.
    at = np.append(0, np.cumsum(np.minimum(periods.steps, lags + 1)))
    changes = np.union1d(at, at + lags + 1)
    ends = changes[:-1]
    return np.searchsorted(at, ends - lags), np.searchsorted(at, ends, "right"), np.diff(changes)


def _edges(ends: Indices, lags: int, n: int) -> tuple[Indices, Indices]:
    """Windows at either end of the rows hang over it."""
    return np.clip(ends - lags, 0, n), np.clip(ends + 1, 0, n)


def window_sums(rows: Matrix, ends: Indices, lags: int) -> Matrix:
    """For each of the `ends`, the sum of that row and the `lags` before it, where they exist."""
    return _sums_between(rows, *_edges(ends, lags, rows.n))


def _sums_between(rows: Matrix, low: Indices, high: Indices) -> Matrix:
    running = np.zeros((len(rows.dense), rows.n + 1))
    np.cumsum(rows.dense, axis=1, out=running[:, 1:])
    sparse = None
    if rows.sparse is not None:
        starts = np.append(0, np.cumsum(high - low))
        members = np.arange(starts[-1]) + np.repeat(low - starts[:-1], high - low)
        windows = type(rows.sparse)((np.ones(len(members)), members, starts), (len(low), rows.n))
        sparse = windows @ rows.sparse
    return Matrix(running.take(high, axis=1) - running.take(low, axis=1), rows.at, sparse)
