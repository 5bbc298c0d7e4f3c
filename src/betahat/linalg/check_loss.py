"""The exact minimum of the check loss Σρ(yᵢ − xᵢᵀβ), where ρ(r) = r·(τ − [r < 0]).

Here `rows` is [X y] with the rows last, and the columns of X are roughly orthonormal. An interior
point comes close, and the simplex method finishes at a vertex.
"""

from __future__ import annotations

import numpy as np

from betahat.arrays import Array, Indices
from betahat.errors import BetahatError

# A residual this small beside the terms that it is made from is zero.
TIE = 1e-12
_FLAT = 1e-12
_RIDGE = 1e-13
_GAP, _MOST_STEPS, _TO_BOUNDARY = 1e-7, 60, 0.9995
# The simplex method alone is quicker on a problem of no more columns and rows than these.
_FEW_COLUMNS, _FEW_ROWS = 6, 3000


def check_loss(residuals: Array, tau: float) -> float:
    return float(tau * residuals.sum() - np.minimum(residuals, 0).sum())


def lengths(x: Array) -> Array:
    """The length of each row."""
    return np.asarray(np.sqrt(np.einsum("ij,ij->j", x, x)))


def typical_size(rows: Array) -> float:
    """The median of |y| over the length of x, where neither is zero: a size for β."""
    some = rows[:, :: rows.shape[1] // 1000 + 1]
    y, sizes = np.abs(some[-1]), lengths(some[:-1])
    both = (y > 0) & (sizes > 0)
    return float(np.median(y[both] / sizes[both])) if both.any() else 0.0


def solve_ridged(cross: Array, right: Array) -> Array:
    """Solve normal equations, or a stack of them, hardly moving where they are singular."""
    k = cross.shape[-1]
    ridge = _RIDGE * np.trace(cross, axis1=-2, axis2=-1) / k + 1e-200
    ridged = cross + np.multiply.outer(ridge, np.eye(k))
    return np.asarray(np.linalg.solve(ridged, right[..., None])[..., 0])


def minimize_check_loss(rows: Array, tau: float, start: Array | None = None) -> Array:
    """The coefficients. If several vertices are best, the rows' order does not decide which."""
    x, y = rows[:-1], rows[-1]
    beta = np.zeros(len(x)) if start is None else start
    if not len(x):
        return beta
    if len(x) > _FEW_COLUMNS or len(y) > _FEW_ROWS:
        beta = interior_point(rows, tau, beta)
    return _Simplex(rows, tau, beta).run()


def interior_point(rows: Array, tau: float, beta: Array) -> Array:
    """Nearly the minimum, by Mehrotra's predictor and corrector (Portnoy and Koenker 1997).

    The dual maximises yᵀa over 0 ≤ a ≤ 1 with Xᵀa = (1 − τ)Xᵀ1. With b = 1 − a, the residuals are
    `above` − `below`, and the steps drive a·below and b·above to zero.
    """
    x, residuals = rows[:-1], rows[-1] - beta @ rows[:-1]
    if not (typical := float(np.median(np.abs(residuals)) or np.abs(residuals).mean())):
        return beta
    n = len(residuals)
    point = np.array([np.full(n, 1 - tau), np.full(n, tau), -residuals, residuals])
    point[2:] = np.maximum(point[2:], 0) + typical
    for _ in range(_MOST_STEPS):
        gap = np.vdot(point[:2], point[2:])
        if gap < _GAP * typical * n:
            break
        weights = 1 / (point[2:] / point[:2]).sum(axis=0)
        scaled = x * np.sqrt(weights)
        cross = np.dot(scaled, scaled.T)
        _, move = _newton_step(x, cross, weights, point, np.zeros((2, n)))
        ahead = point + _step_lengths(point, move) * move
        target = (np.vdot(ahead[:2], ahead[2:]) / gap) ** 3 * gap / (2 * n)
        step, move = _newton_step(x, cross, weights, point, target - move[:2] * move[2:])
        shares = _step_lengths(point, move)
        point += shares * move
        beta = beta + shares[-1] * step
    return beta


def _newton_step(
    x: Array, cross: Array, weights: Array, point: Array, products: Array
) -> tuple[Array, Array]:
    """The changes in β and in the point that would make a·below and b·above these `products`."""
    wanted = products / point[:2] - point[2:]
    pull = wanted[0] - wanted[1]
    step = solve_ridged(cross, np.dot(x, weights * pull))
    move = np.empty_like(point)
    move[0] = weights * (pull - step @ x)
    move[1] = -move[0]
    move[2:] = wanted - point[2:] / point[:2] * move[:2]
    return step, move


def _step_lengths(point: Array, move: Array) -> Array:
    """How much of the move keeps the point positive: one share for a and b, one for the rest."""
    steepest = -(move / point).reshape(2, -1).min(axis=1)
    return np.repeat(_TO_BOUNDARY / np.maximum(steepest, _TO_BOUNDARY), 2)[:, None]


class _Simplex:
    """Barrodale and Roberts's (1973) method, in which one pivot may pass many vertices.

    A vertex fits k rows exactly. At first the k coefficients stand in for them, held where they
    start. Two infinitesimal changes settle ties. One, to y, gives every other zero residual a sign,
    so that pivots cannot cycle. The other, to the loss, picks one of several equal minima: much
    as the lowest, if the first column is a constant.

    Attributes:
        held: The vertex's rows, with −1 for a coefficient that is still held.
        edges: Its column j changes the fit of held row j by 1, and that of the others by 0.
        flat: The slope that is only rounding error, along an edge of length 1.
        nudges: The infinitesimal part of each residual.
    """

    def __init__(self, rows: Array, tau: float, beta: Array) -> None:
        x, y, self.typical = rows[:-1], rows[-1], typical_size(rows)
        k, rng = len(x), np.random.default_rng(0)
        self.x, self.y, self.tau, self.beta = x, y, tau, beta
        self.tilt = np.append(1, 1e-3 * rng.uniform(0.5, 1, k - 1))
        self.held, self.edges = np.full(k, -1), np.eye(k)
        self.lengths, self.nudges = lengths(x), rng.uniform(-1, 1, len(y))
        self.residuals, self.flat = y - beta @ x, _FLAT * float(self.lengths.sum())

    def run(self) -> Array:
        k = len(self.x)
        for place in range(k):
            slope = -float(self._gradient() @ self.edges[:, place])
            first = 1 if slope <= 0 else -1
            _ = self._pivot(place, first, -abs(slope)) or self._pivot(place, -first, abs(slope))
        for count in range(1, 1000 * k + len(self.y)):
            if count % max(k, 32) == 0:
                self._refresh()
            if not ((edge := self._best_edge()) and self._pivot(*edge)):
                return self._exact()
        raise BetahatError(
            "The quantile regression did not converge, because columns are nearly collinear. "
            "Centre the predictors, or drop a term."
        )

    def _gradient(self) -> Array:
        """Σψᵢxᵢ over the rows that are not held, where ψ is τ above the fit and τ − 1 below."""
        noise = TIE * (np.abs(self.y) + self.lengths * (np.linalg.norm(self.beta) + self.typical))
        tied = np.abs(self.residuals) <= noise
        self.residuals[tied] = 0
        self.sides = np.sign(np.where(tied, self.nudges, self.residuals))
        signs = self.tau - (self.sides < 0)
        rows = self.held[self.held >= 0]
        signs[rows] = self.sides[rows] = 0
        return np.asarray(np.dot(self.x, signs))

    def _best_edge(self) -> tuple[int, int, float] | None:
        """The row to release, the way to go, and the loss's slope that way. None at the minimum."""
        pull, sizes = self._gradient() @ self.edges, lengths(self.edges)
        slopes = np.where(self.held >= 0, [1 - self.tau - pull, self.tau + pull], np.inf)
        flat = np.abs(slopes) <= self.flat * sizes
        tilts = np.outer([1, -1], self.tilt @ self.edges)
        rates = np.where(flat, 1e-100 * tilts, slopes) / sizes
        way, place = divmod(int(rates.argmin()), len(pull))
        return (place, 1 - 2 * way, slopes[way, place]) if rates[way, place] < 0 else None

    def _pivot(self, place: int, way: int, slope: float) -> bool:
        """Go along an edge to the row at which the loss stops falling. False if it meets none."""
        edge = way * self.edges[:, place]
        size, moves = float(np.linalg.norm(edge)), edge @ self.x
        met = np.flatnonzero(moves * self.sides > 100 * TIE * size * self.lengths)
        if not len(met):
            return False
        row = self._turning_row(met, moves[met], -slope - self.flat * size)
        distance = self.residuals[row] / moves[row]
        self.beta = self.beta + distance * edge
        self.residuals -= distance * moves
        self.nudges -= self.nudges[row] / moves[row] * moves
        through = self.x[:, row] @ self.edges
        column = self.edges[:, place] / through[place]
        self.edges -= np.outer(column, through)
        self.edges[:, place], self.held[place] = column, row
        return True

    def _turning_row(self, met: Indices, moves: Array, fall: float) -> int:
        """Each row that is passed adds the size of its move to the slope."""
        distances, count = self.residuals[met] / moves, 32
        while True:
            reach = np.partition(distances, count)[count] if count < len(met) else np.inf
            near = np.flatnonzero(distances <= reach)
            near = near[np.lexsort((self.nudges[met[near]] / moves[near], distances[near]))]
            turn = int(np.searchsorted(np.abs(moves[near]).cumsum(), fall))
            if turn < len(near) or len(near) == len(met):
                return int(met[near[min(turn, len(near) - 1)]])
            count *= 16

    def _refresh(self) -> None:
        """Invert afresh, so that the updates' rounding errors do not build up."""
        self.edges = np.linalg.inv(
            np.where(self.held >= 0, self.x[:, self.held], np.eye(len(self.x))).T
        )

    def _exact(self) -> Array:
        beta = self.beta
        for _ in range(2):
            misses = self.y[self.held] - beta @ self.x[:, self.held]
            beta = beta + self.edges @ np.where(self.held >= 0, misses, 0)
        return beta
