"""Regressions that discount outlying rows: Huber's M-estimator, and Yohai's (1987) MM-estimator.

Here `x` has the rows last, and its columns are roughly orthonormal.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from betahat.arrays import Array, Indices
from betahat.linalg.check_loss import lengths, minimize_check_loss, solve_ridged
from betahat.linalg.gram import gram
from betahat.linalg.matrix import Matrix
from betahat.linalg.solution import Solution

_NORMAL_MAD = 0.6745
# A scale this small beside the response's typical size is rounding error.
_EXACT = 1e-11
_FAR = 100
_UNSEEN = 1e-11
_MOST_AMPLIFIED = 200
_MOST_STEPS = 500
_SUBSETS, _SEARCH_WORK, _FINALISTS = 500, 2e9, 6
_SEARCH_ROWS, _ROWS_A_COLUMN = 400, 10


class Huber(NamedTuple):
    """ψ(u) = u, cut off at ±c. The default is 95% efficient for normal errors."""

    c: float = 1.345

    def weights(self, u: Array) -> Array:
        """ψ(u)/u."""
        return np.asarray(self.c / np.maximum(np.abs(u), self.c))

    def slopes(self, u: Array) -> Array:
        """ψ′(u)."""
        return (np.abs(u) <= self.c).astype(float)


class Bisquare(NamedTuple):
    """Tukey's ψ(u) = u(1 − (u/c)²)², and 0 beyond ±c. The default is 95% efficient."""

    c: float = 4.685

    def closeness(self, u: Array) -> Array:
        """1 − (u/c)², or 0 beyond ±c."""
        rest = np.square(u)
        rest *= -1 / self.c**2
        rest += 1
        return np.maximum(rest, 0, out=rest)

    def weights(self, u: Array) -> Array:
        return np.square(self.closeness(u))

    def slopes(self, u: Array) -> Array:
        rest = self.closeness(u)
        return rest * (5 * rest - 4)

    def loss(self, u: Array) -> Array:
        """Σρ(u) over the last axis, where ρ rises from 0 to 1."""
        rest = self.closeness(u)
        return np.asarray(u.shape[-1] - np.vecdot(rest * rest, rest))


# With this, the S-estimator withstands outliers in half of the rows.
_HALF = Bisquare(1.548)


class ResistantEstimate(NamedTuple):
    """A resistant fit.

    Attributes:
        theta: As in `Solution`.
        scale: The errors' resistant standard deviation; 0 if most rows are fitted exactly.
        noise: The size below which a residual is rounding error.
    """

    theta: Array
    scale: float
    noise: float
    psi: Huber | Bisquare
    converged: bool

    def standardized(self, block: Matrix) -> Array:
        """The residuals over the scale."""
        return np.asarray(block.dot(-self.theta) / (self.scale or self.noise))


class _Regressors(NamedTuple):
    """The columns `x`, which may be `basis` times those of a `sparse` block of factors' columns."""

    x: Array
    sparse: Matrix | None
    basis: Array

    @classmethod
    def of(cls, block: Matrix, basis: Array, x: Array) -> _Regressors:
        """The block's cross-products square its condition number, so that must be modest."""
        if block.sparse is None:
            return cls(x, None, basis)
        sizes = np.sqrt(block.cross().toarray().diagonal())
        return cls(x, block if (sizes @ np.abs(basis)).max() < _MOST_AMPLIFIED else None, basis)

    def take(self, rows: Indices) -> _Regressors:
        sparse = None if self.sparse is None else self.sparse.take(rows)
        return _Regressors(self.x.take(rows, axis=1), sparse, self.basis)

    def dot(self, beta: Array) -> Array:
        return beta @ self.x if self.sparse is None else self.sparse.dot(self.basis @ beta)

    def sums(self, weights: Array) -> Array:
        """Σwᵢxᵢ."""
        if self.sparse is None:
            return np.asarray(np.dot(self.x, weights))
        return np.asarray(self.sparse.transposed_dot(weights) @ self.basis)

    def cross(self, weights: Array) -> Array:
        """Σwᵢxᵢxᵢᵀ, for weights of either sign."""
        if weights.min() < 0:
            if self.sparse is None:
                return np.asarray(np.dot(self.x * weights, self.x.T))
            return self.cross(np.maximum(weights, 0)) - self.cross(np.maximum(-weights, 0))
        if self.sparse is None:
            return gram(self.x * np.sqrt(weights))
        return self.basis.T @ self.sparse.scaled(np.sqrt(weights)).cross().toarray() @ self.basis


def resistant_fit(
    block: Matrix, plain: Solution, method: str, effort: float = 1.0
) -> ResistantEstimate:
    """The "MM" or "huber" fit to rows whose least-squares solution is `plain`.

    `effort` is the share of the usual number of subsets that the search for MM's start tries.
    """
    basis, y = plain.basis, block.dense[-1]
    x, effects = block.dot(basis), plain.coordinates[:, -1]
    noise = _EXACT * float(np.median(np.abs(y)) or np.abs(y).mean() or 1)
    psi = Huber() if method == "huber" else Bisquare()
    if not plain.rank or plain.perfect or block.n == plain.rank:
        scale = float(np.median(np.abs(block.dot(plain.theta)))) / _NORMAL_MAD
        return ResistantEstimate(plain.theta, 0.0 if plain.perfect else scale, noise, psi, True)
    if isinstance(psi, Huber):
        beta, scale, converged = _huber(_Regressors.of(block, basis, x), y, effects, psi, noise)
    else:
        # An order that the rows' values fix, so that the search draws the same rows in any table.
        mix = np.random.default_rng(0).normal(size=len(x))
        order = np.argsort(mix @ x + (y - effects @ x) / plain.rss**0.5)
        if (steadier := _steady_basis(block, plain)) is not None:
            basis, x = steadier, block.dot(steadier)
        columns = _Regressors.of(block, basis, x)
        beta, scale = _s_estimate(columns, y, order, noise, effort)
        converged = True
        if scale > noise:
            beta, _, converged = _descend(columns, y, beta, scale, psi)
    theta = np.append((basis @ beta)[:-1], -1)
    return ResistantEstimate(theta, scale if scale > noise else 0.0, noise, psi, converged)


def _huber(
    x: _Regressors, y: Array, beta: Array, psi: Huber, noise: float
) -> tuple[Array, float, bool]:
    """Reweighted least squares, with the scale from each step's median absolute residual."""
    residuals = y - x.dot(beta)
    for _ in range(_MOST_STEPS):
        if (scale := float(np.median(np.abs(residuals))) / _NORMAL_MAD) <= noise:
            return beta, 0.0, True
        weights = psi.weights(residuals / scale)
        step = solve_ridged(x.cross(weights), x.sums(weights * residuals))
        beta = beta + step
        residuals = y - x.dot(beta)
        if np.linalg.norm(step) <= 1e-8 * scale + noise / 100:
            return beta, scale, True
    return beta, scale, False


def _steady_basis(block: Matrix, plain: Solution) -> Array | None:
    """If some rows have wild values, a basis that is orthonormal once those rows are drawn in.

    In the usual one such a row is all of a column, and the other rows' part is lost to rounding.
    """
    sizes = np.abs(block.dense[:-1])
    some = sizes[:, :: block.n // 1000 + 1]
    sizes /= np.array([np.median(each[each > 0]) if each.any() else np.inf for each in some])[
        :, None
    ]
    far = sizes.max(axis=0, initial=0) / _FAR
    if far.max() <= 1:
        return None
    kept = np.flatnonzero(plain.kept)
    drawn_in = block.toarray()[kept] / np.maximum(far, 1)
    basis = np.zeros_like(plain.basis)
    basis[kept] = np.linalg.inv(np.linalg.qr(drawn_in.T, mode="r"))
    return basis


def _m_scale(residuals: Array, k: int, start: Array | float, steps: int = 100) -> Array:
    """For each set of residuals, the s at which Σρ(r/s) = (n − k)/2, by Newton's method."""
    scale, n = np.array(start, float), residuals.shape[-1]
    for _ in range(steps):
        rest = _HALF.closeness(residuals / scale[..., None])
        squares = rest * rest
        cubes = np.vecdot(squares, rest)
        step = ((n + k) / 2 - cubes) / (6 * (squares.sum(axis=-1) - cubes) + 1e-300)
        scale = scale * np.exp(np.clip(step, -0.7, 0.7))
        if np.abs(step).max() < 1e-6:
            break
    return scale


def _rough_scale(residuals: Array, k: int, noise: float) -> Array:
    """A median of the residuals' sizes. It is `noise` if the M-scale is zero."""
    middle = (residuals.shape[-1] + k - 1) // 2
    return np.asarray(
        np.maximum(np.partition(np.abs(residuals), middle)[..., middle] / _NORMAL_MAD, noise)
    )


def _s_estimate(
    x: _Regressors, y: Array, order: Indices, noise: float, effort: float
) -> tuple[Array, float]:
    """The fit with the least M-scale, after Salibian-Barrera and Yohai (2006).

    Many starts are tried on a few rows, the best of them on more, and the very best on all.
    """
    (k, n), rng = x.x.shape, np.random.default_rng(0)
    size = _SEARCH_ROWS + _ROWS_A_COLUMN * k
    drawn = order[rng.choice(n, min(n, 8 * size), replace=False)]
    some_x, some_y = x.take(drawn), y[drawn]
    starts = _starts(some_x.x[:, :size].copy(), some_y[:size], noise, effort, rng)
    found = [_least_scale(some_x, some_y, beta, noise, 1e-3) for beta in starts]
    return _least_scale(x, y, min(found, key=lambda each: each[1])[0], noise, 1e-7)


def _starts(x: Array, y: Array, noise: float, effort: float, rng: np.random.Generator) -> Array:
    """The most promising of the median regression and the exact fits to random sets of k rows.

    What such a set leaves open, such as a level that it lacks, stays as in the median regression.
    """
    k, n = x.shape
    median = minimize_check_loss(np.vstack([x, y]), 0.5)
    count = int(effort * min(_SUBSETS, _SEARCH_WORK / (n * k * k)))
    sets = np.argpartition(rng.random((count, n)), k)[:, :k]
    chosen, gaps = x.T[sets], (y - median @ x)[sets]
    exact = solve_ridged(chosen.mT @ chosen, np.vecdot(chosen.mT, gaps[:, None]))
    betas = np.vstack([median, median + exact])
    for kept in (count // 5 + _FINALISTS, count // 20 + _FINALISTS, _FINALISTS):
        residuals = y - betas @ x
        scales = _m_scale(residuals, k, _rough_scale(residuals, k, noise), 2)
        best = np.argsort(scales, kind="stable")[:kept]
        betas, residuals = betas[best], residuals[best]
        weights = _HALF.weights(residuals / scales[best, None])
        betas += solve_ridged((x * weights[:, None]) @ x.T, (weights * residuals) @ x.T)
    return betas


def _least_scale(
    columns: _Regressors, y: Array, beta: Array, noise: float, tolerance: float
) -> tuple[Array, float]:
    """The local minimum of the M-scale that lies downhill from β."""
    x, residuals = columns.x, y - columns.dot(beta)
    scale = float(_rough_scale(residuals, len(x), noise))
    # Coefficients that no row with any weight bears on could never move.
    counted = (np.abs(residuals) < _HALF.c * scale).astype(float)
    sizes, axes = np.linalg.eigh(columns.cross(counted))
    if (unseen := axes[:, sizes < _UNSEEN * sizes[-1]]).size:
        part = unseen.T @ x
        bearing = lengths(part) > 1e-4 * lengths(x)
        if bearing.any():
            beta = beta + unseen @ minimize_check_loss(
                np.vstack([part, residuals])[:, bearing], 0.5
            )
    return _descend(columns, y, beta, scale, _HALF, noise, tolerance)[:2]


def _descend(
    x: _Regressors,
    y: Array,
    beta: Array,
    scale: float,
    psi: Bisquare,
    least_scale: float | None = None,
    tolerance: float = 1e-7,
) -> tuple[Array, float, bool]:
    """Go downhill in Σρ(r/s). Given a `least_scale`, s follows the residuals until it is that low.

    Reweighted least squares always descends, but slowly. Newton's method takes over once its
    steps are short, and so stay in the same valley.
    """
    k, n = x.x.shape
    residuals = y - x.dot(beta)
    for _ in range(_MOST_STEPS):
        if least_scale is not None:
            if np.count_nonzero(np.abs(residuals) <= least_scale) >= (n + k) / 2:
                return beta, 0.0, True
            scale = float(_m_scale(residuals, k, scale))
        u = residuals / scale
        weights = psi.weights(u)
        gradient = x.sums(weights * u)
        step = solve_ridged(x.cross(psi.slopes(u)), gradient)
        moves = x.dot(step)
        short = step @ gradient >= 0 and (weights * moves * moves).max() < 0.5
        if not (short and psi.loss(u - moves) <= psi.loss(u) + 1e-13 * n):
            step = solve_ridged(x.cross(weights), gradient)
            moves = x.dot(step)
        beta, residuals = beta + scale * step, residuals - scale * moves
        if np.dot(weights * moves, moves) < tolerance**2 * n:
            return beta, scale, True
    return beta, scale, False
