"""The global maximum of a function over a box, perhaps with a fixed total and one more constraint.

Thousands of points are tried at once, the best in several regions are climbed by SLSQP, and a
pattern search finishes the job where the function has kinks or jumps.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array

# For points (rows): the objective, and a margin that is negative where a point is not allowed.
Surface = Callable[[Array], tuple[Array, Array]]

_POINTS = 3000
_STARTS = 6
_APART = 0.15
_STEP = 1e-6
_MOST_MOVES = 200


class Region(NamedTuple):
    """low ≤ x ≤ high and, if there is a total, Σx = total.

    Attributes:
        centre: Where the function is most likely to be allowed.
        scale: The distance over which it may change its shape, in each variable.
    """

    low: Array
    high: Array
    total: float | None
    centre: Array
    scale: Array

    def project(self, points: Array) -> Array:
        """The nearest points of the region, found by bisection on a common shift."""
        if self.total is None:
            return np.clip(points, self.low, self.high)
        below = ((self.low - points) / self.scale).min(axis=1, keepdims=True)
        above = ((self.high - points) / self.scale).max(axis=1, keepdims=True)
        for _ in range(70):
            middle = (below + above) / 2
            moved = np.clip(points + middle * self.scale, self.low, self.high)
            short = moved.sum(axis=1, keepdims=True) < self.total
            below, above = np.where(short, middle, below), np.where(short, above, middle)
        return moved

    def sample(self, rng: np.random.Generator) -> Array:
        """Points around the centre, throughout the box, and on its faces and corners."""
        noise = rng.uniform(-1, 1, (_POINTS, len(self.low)))
        reach = np.resize([1.0, 1.0, 3.0, 30.0], _POINTS)[:, None] * (self.high - self.low) / 2
        near = self.centre + noise * self.scale * rng.uniform(0, 1.5, (_POINTS, 1))
        return self.project(
            np.vstack([self.centre, near, (self.low + self.high) / 2 + noise * reach])
        )


def maximize(surface: Surface, region: Region, seed: int) -> Array | None:
    """The best allowed point, or None if none was found."""
    points = region.sample(np.random.default_rng(seed))
    values, margins = surface(points)
    if not (defined := np.isfinite(values)).any():
        return None
    points, values, margins = points[defined], values[defined], margins[defined]
    # Allowed points come first, by value; then the others, by how nearly they are allowed.
    order = np.lexsort((-values, -np.minimum(margins, 0)))
    spread = float(np.subtract(*np.percentile(values, [90, 10]))) or 1.0
    starts = _far_apart(points[order], region)
    found = np.array([*starts, *(_climb(surface, region, start, spread) for start in starts)])
    scores = _scores(surface, found)
    if not np.isfinite(scores).any():
        return None
    return _polish(surface, region, found[scores.argmax()], spread)


def _scores(surface: Surface, points: Array) -> Array:
    values, margins = surface(points)
    return np.where((margins >= 0) & np.isfinite(values), values, -np.inf)


def _far_apart(ranked: Array, region: Region) -> list[Array]:
    starts: list[Array] = []
    apart = _APART * np.minimum(region.scale, region.high - region.low)
    while len(ranked) and len(starts) < _STARTS:
        starts.append(ranked[0])
        ranked = ranked[(np.abs(ranked - ranked[0]) > apart).any(axis=1)]
    return starts


def _climb(surface: Surface, region: Region, start: Array, spread: float) -> Array:
    from scipy.optimize import minimize

    size, scale = len(start), np.clip(region.high - region.low, 1e-9 * region.scale, region.scale)
    base, known = surface(start[None])[0][0], {}

    def measured(u: Array) -> tuple[Array, Array]:
        """The scaled objective and the margin, then their gradients, from one call."""
        if (key := u.tobytes()) not in known:
            steps = _STEP * np.vstack([np.zeros(size), np.eye(size), -np.eye(size)])
            points = np.clip(start + (u + steps) * scale, region.low, region.high)
            values, margins = surface(points)
            both = np.nan_to_num([(base - values) / spread, margins - 1e-10], nan=1e9)
            both = np.clip(both, -1e12, 1e12)
            run = (points[1 : size + 1] - points[size + 1 :]).diagonal() / scale
            known[key] = (
                both[:, 0],
                (both[:, 1 : size + 1] - both[:, size + 1 :]) / np.where(run, run, 1),
            )
        return known[key]

    constraints = [
        {"type": "ineq", "fun": lambda u: measured(u)[0][1], "jac": lambda u: measured(u)[1][1]}
    ]
    if region.total is not None:
        share = scale / scale.sum()
        constraints.append({"type": "eq", "fun": share.dot, "jac": lambda u: share})
    best = minimize(
        lambda u: measured(u)[0][0],
        np.zeros(size),
        jac=lambda u: measured(u)[1][0].copy(),
        bounds=np.column_stack([region.low - start, region.high - start]) / scale[:, None],
        constraints=constraints,
        method="SLSQP",
        options={"ftol": 1e-13, "maxiter": 200},
    )
    end = region.project((start + np.nan_to_num(best.x) * scale)[None])[0]
    # SLSQP may end a hair outside the constraint, so step back towards the start until inside.
    line = np.clip(
        end + np.outer([0, *np.logspace(-10, 0, 41)], start - end), region.low, region.high
    )
    return line[_scores(surface, line).argmax()]


def _polish(surface: Surface, region: Region, point: Array, spread: float) -> Array:
    """Move one variable, or with a total trade between two, by steps of every size."""
    size = len(point)
    if region.total is None:
        moves = np.vstack([np.eye(size), -np.eye(size)])
    else:
        moves = (np.eye(size)[:, None] - np.eye(size))[~np.eye(size, dtype=bool)]
    if not len(moves):
        return point
    lengths = (
        4.0 ** -np.arange(16) * np.where(moves != 0, region.scale, np.inf).min(axis=1)[:, None]
    )
    score = _scores(surface, point[None])[0]
    for _ in range(_MOST_MOVES):
        room = np.where(
            moves > 0, region.high - point, np.where(moves < 0, point - region.low, np.inf)
        )
        steps = np.minimum(lengths, room.min(axis=1, keepdims=True))[..., None] * moves[:, None]
        points = np.clip(point + steps.reshape(-1, size), region.low, region.high)
        scores = _scores(surface, points)
        if scores.max() <= score + 1e-11 * spread:
            break
        point, score = points[scores.argmax()], scores.max()
    return _snapped(surface, region, point)


def _snapped(surface: Surface, region: Region, point: Array) -> Array:
    """Put amounts that are within rounding of a bound on it."""
    near = 1e-9 * region.scale
    snapped = np.where(point - region.low < near, region.low, point)
    snapped = np.where(region.high - point < near, region.high, snapped)
    if region.total is not None:
        freest = np.minimum(snapped - region.low, region.high - snapped).argmax()
        snapped[freest] = region.total - np.delete(snapped, freest).sum()
    snapped = np.clip(snapped, region.low, region.high)
    return snapped if np.isfinite(_scores(surface, snapped[None])[0]) else point
