"""Exact quantile regressions of many rows, by Portnoy and Koenker's (1997) preprocessing.

Given a rough fit, only the rows in a band about it can change sides. Those above the band are
summed into one row, and those below into another. If the solution of that small problem leaves
every summed row on its side, it solves the whole. A sample gives the first rough fit, and the
rows need never be in memory together. Newton's method then narrows the band again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array, Mask
from betahat.data.parallel import thread_map
from betahat.data.sampling import row_uniforms
from betahat.data.summaries import Gathered
from betahat.design.batch import Batch
from betahat.design.rows import Rows
from betahat.estimators.limits import check_size
from betahat.linalg.check_loss import (
    TIE,
    check_loss,
    interior_point,
    lengths,
    minimize_check_loss,
    solve_ridged,
    typical_size,
)
from betahat.linalg.lengths import RowLengths
from betahat.linalg.matrix import Blocks, Matrix
from betahat.linalg.solution import Solution

_ROWS_A_COLUMN, _LEAST_ROWS = 40, 500
# The band's half-width, in standard errors of the sample's fit.
_REACH = 4.5
# Rows of more leverage than this, such as a rare level's, are never summed.
_HIGH_LEVERAGE = 0.01
_MOST_TAIL = 0.2
_MOST_NEWTON_STEPS, _MOST_HALVINGS = 20, 8


class _OrthonormalColumns(NamedTuple):
    """The change from a block's columns to orthonormal ones with y beside them."""

    basis: Array
    leverage: Callable[[Matrix], Array]

    def __call__(self, block: Matrix) -> Array:
        return np.vstack([block.dot(self.basis), block.dense[-1]])

    def theta(self, beta: Array) -> Array:
        return np.append((self.basis @ beta)[:-1], -1)


class _Band(NamedTuple):
    """The rows that are kept apart in the regression for τ.

    Attributes:
        centre: The rough fit.
        scores: For a sample of the rows, the size of its residual over the root of the leverage.
        share: The share of the rows with the least scores that the band holds.
        typical: A size for β, to judge rounding errors by.
        tail: 1 if all the rows above the centre are held too, or −1 if all those below are.
        failed: Earlier solutions. A row that one of them moved across is held too.
    """

    tau: float
    centre: Array
    scores: Array
    share: float
    typical: float
    tail: int = 0
    failed: tuple[Array, ...] = ()

    @property
    def width(self) -> float:
        place = int(self.share * len(self.scores))
        return np.partition(self.scores, place)[place] if place < len(self.scores) else math.inf


def solve_quantiles(rows: Rows, plain: Solution, n: int, taus: Sequence[float]) -> list[Array]:
    """θ for each quantile of the whitened rows, whose least-squares solution is `plain`."""
    columns = _OrthonormalColumns(plain.basis, RowLengths(plain.basis, rows.design.dense_at))
    k = plain.rank
    size = _sample_size(n, k)
    check_size("rq", k, n if size == n else 4 * size)
    with rows.between_passes():
        if size == n:
            every = rows.gather(lambda batch: columns(batch.whitened()))
            return [columns.theta(_solve(every, tau)) for tau in taus]

        def draw(batch: Batch) -> Array:
            """Rows of high leverage, such as a rare level's, are likelier, and count for less."""
            block = batch.whitened()
            chances = np.minimum(size * (columns.leverage(block) / k + 1 / n) / 2, 1)
            drawn = np.flatnonzero(row_uniforms(batch.positions(), 0) < chances)
            return columns(block.take(drawn)) * (size / n / chances[drawn])

        sample = _informative(rows.gather(draw))
        bands = list[_Band]()
        for tau in taus:
            bands.append(_sampled_band(sample, size, tau, bands[-1].centre if bands else None))
        return [
            columns.theta(beta) for beta in _solve_in_bands(rows.blocks, columns, bands, _solve)
        ]


def _sampled_band(sample: Array, size: int, tau: float, start: Array | None) -> _Band:
    """The band about the sample's fit, or else the whole tail that the quantile lies in.

    A sample has too few rows far out in a tail to place a fit there, least of all in a long one.
    """
    k, tail, inner = len(sample) - 1, 0, tau
    share = 2 * _REACH * math.sqrt(tau * (1 - tau) * k / size) + _direct_size(k) / size / 2
    if min(tau, 1 - tau) < min(share, _MOST_TAIL):
        tail = 1 if tau > 0.5 else -1
        inner, share = tau - tail * min(share, _MOST_TAIL), share / 8
    centre = _rough_fit(sample, inner, start)
    return _Band(tau, centre, _scores(sample, centre), share, typical_size(sample), tail)


def _sample_size(n: int, k: int) -> int:
    """How many rows give the rough fit: all of them, if a band would save little."""
    size = int(math.sqrt(k) * n ** (2 / 3)) + _direct_size(k)
    return size if k and 8 * size < n else n


def _direct_size(k: int) -> int:
    return _LEAST_ROWS + _ROWS_A_COLUMN * k


def _informative(rows: Array) -> Array:
    """Without the rows in which X is zero, such as those that a refit leaves out."""
    bearing = rows[:-1].any(axis=0)
    return rows if bearing.all() else rows.compress(bearing, axis=1)


def _scores(rows: Array, beta: Array) -> Array:
    return np.asarray(np.abs(rows[-1] - beta @ rows[:-1]) / (lengths(rows[:-1]) + 1e-300))


def _solve(rows: Array, tau: float, start: Array | None = None) -> Array:
    """The exact solution for rows in memory.

    A short tail is held whole. Summed, its rows would drag a rare level's fit after them.
    """
    rows = _informative(rows)
    k, n = len(rows) - 1, rows.shape[1]
    if not k or n <= 4 * _direct_size(k):
        return minimize_check_loss(rows, tau, start)
    share, side = _direct_size(k) / n, 1 if tau > 0.5 else -1
    # Without a start, the rough fit comes from a sample, which cannot place one far out in a tail.
    inner = min(max(tau, share), 1 - share) if start is None else tau
    centre, block = _rough_fit(rows, inner, start), Matrix(rows)
    short = np.count_nonzero(side * (rows[-1] - centre @ rows[:-1]) > 0) < 2 * _direct_size(k)
    tail = side if short else 0
    band = _Band(tau, centre, _scores(rows, centre), share, typical_size(rows), tail)
    columns = _OrthonormalColumns(np.eye(k + 1, k), lambda part: lengths(part.dense[:-1]) ** 2)
    return _solve_in_bands(lambda measure: measure(block), columns, [band], minimize_check_loss)[0]


def _rough_fit(rows: Array, tau: float, beta: Array | None) -> Array:
    """A close fit, by Newton's method with the Hessian of the rows that lie nearest to it."""
    x, (k, n) = rows[:-1], rows[:-1].shape
    if beta is None:
        beta = interior_point(rows[:, :: n // _direct_size(k) + 1].copy(), tau, np.zeros(k))
    residuals, sizes = rows[-1] - beta @ x, lengths(x) + 1e-300
    loss, count = check_loss(residuals, tau), min(max(2 * _direct_size(k), n // 32), n // 2)
    # A rare level may have no row near the fit, and would then seem to have no curvature.
    heavy = sizes > np.partition(sizes, -count // 2)[-count // 2]
    for _ in range(_MOST_NEWTON_STEPS):
        scores, below = np.abs(residuals) / sizes, residuals < 0
        reach = np.partition(scores, count)[count] + 1e-300
        near = np.flatnonzero((scores <= reach) | heavy)
        fading = reach / np.maximum(scores[near], reach)
        scaled = x.take(near, axis=1) * (fading / np.sqrt(sizes[near]))
        step = 2 * reach * solve_ridged(scaled @ scaled.T, np.dot(x, tau - below))
        moves = step @ x
        for share in 0.5 ** np.arange(_MOST_HALVINGS):
            if (lower := check_loss(moved := residuals - share * moves, tau)) < loss:
                break
        else:
            break
        beta, residuals, loss = beta + share * step, moved, lower
        if np.count_nonzero(below != (residuals < 0)) < _direct_size(k) / 16:
            break
    return beta


def _solve_in_bands(
    blocks: Blocks,
    columns: _OrthonormalColumns,
    bands: list[_Band],
    solve: Callable[[Array, float, Array], Array],
) -> list[Array]:
    """The exact solution in each band: a pass to gather them all, and another to verify."""
    widths = [band.width for band in bands]
    centres = np.column_stack([columns.theta(band.centre) for band in bands])

    def held(place: int, block: Matrix, gaps: Array, sizes: Array) -> Mask:
        inside = ~(np.abs(gaps) > widths[place] * (sizes + 1e-300)) | (sizes > _HIGH_LEVERAGE**0.5)
        if bands[place].tail:
            inside |= bands[place].tail * gaps < 0
        for theta in bands[place].failed:
            inside |= gaps * block.dot(theta) <= 0
        return np.asarray(inside)

    def gather(block: Matrix) -> tuple[list[Gathered[Array]], Array]:
        gaps, sizes = block.dot(centres), np.sqrt(columns.leverage(block))
        inside = np.array([held(place, block, each, sizes) for place, each in enumerate(gaps)])
        sides = np.vstack([~inside & (gaps < 0), ~inside & (gaps > 0)]).astype(float)
        kept = [Gathered([columns(block.take(np.flatnonzero(each)))]) for each in inside]
        return kept, block.transposed_dot(sides)

    kept, sums = blocks(gather)
    summed = columns(Matrix(sums))

    def solve_band(place: int) -> Array:
        rows = np.hstack([*kept[place], summed[:, place :: len(bands)]])
        return solve(rows, bands[place].tau, bands[place].centre)

    betas = list((thread_map if len(bands) > 1 else map)(solve_band, range(len(bands))))
    thetas = np.column_stack([columns.theta(beta) for beta in betas])

    def strays(block: Matrix) -> Array:
        """How many summed rows each solution moves across."""
        counts = np.zeros(len(bands))
        for place, (gaps, now) in enumerate(
            zip(block.dot(centres), block.dot(thetas), strict=True)
        ):
            crossed = np.flatnonzero(gaps * now < 0)
            part = block.take(crossed)
            sizes = np.sqrt(columns.leverage(part))
            noise = TIE * (
                np.abs(part.dense[-1])
                + sizes * (np.linalg.norm(betas[place]) + bands[place].typical)
            )
            outside = ~held(place, part, gaps[crossed], sizes)
            counts[place] = np.count_nonzero(outside & (np.abs(now[crossed]) > noise))
        return counts

    again = {}
    for place, count in enumerate(blocks(strays)):
        band, few = bands[place], count < sum(part.shape[1] for part in kept[place]) / 4
        if count and few:
            failed = (*band.failed, thetas[:, place])
            again[place] = band._replace(share=1.5 * band.share, failed=failed)
        elif count:
            again[place] = band._replace(share=3 * band.share)
    if again:
        kept.clear()
        mended = _solve_in_bands(blocks, columns, list(again.values()), solve)
        for place, beta in zip(again, mended, strict=True):
            betas[place] = beta
    return betas
