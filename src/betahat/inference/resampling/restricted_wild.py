"""The wild bootstrap with the null imposed (Cameron, Gelbach and Miller 2008), and its interval.

To test that a coefficient lies δ below its estimate, the replicates are drawn from the fit that
has that value. Each replicate's t statistic is then (a + bδ)/√(c + 2dδ + eδ²), so five numbers
give it for every δ, and the test is inverted without drawing again (Roodman and others 2019).
"""

from __future__ import annotations

import math

import numpy as np
from numpy.random import Generator

from betahat.arrays import Array
from betahat.inference.resampling.schemes import Wild

# An interval that still goes on at this many standard errors has no end.
_FARTHEST = 1e6
_STEP, _BISECTIONS = 1.25, 30


def restricted_test(
    wild: Wild, place: int, estimate: float, reps: int, seed: int, level: float
) -> tuple[float, float, float]:
    """The p-value of zero for one coefficient, and the ends of the values not rejected."""
    units, basis, bread = wild.units, wild.basis, wild.bread[:, place]
    along = units.matrix.dot(bread)
    along /= along @ along  # what the residuals gain when the coefficient falls by 1
    totals = map(units.scores, (units.residuals, along))
    scores, gains = (rows.dot(basis) * scales for rows, scales in totals)
    loadings = units.loadings[place]
    std_error = float(np.linalg.norm(loadings @ scores))
    refitted = gains * (loadings @ loadings)  # a step's effect on each unit's influence

    def measure(rng: Generator, size: int) -> Array:
        signs = wild.multipliers(rng, size)
        steps = [signs @ each.T for each in (scores, gains)]
        fixed, moving = (
            signs * (loadings @ each) - step @ refitted
            for each, step in zip((scores, gains), steps, strict=True)
        )
        squares = (np.vecdot(fixed, fixed), np.vecdot(fixed, moving), np.vecdot(moving, moving))
        return np.array([*(step @ loadings for step in steps), *squares])

    a, b, c, d, e = np.hstack(list(wild.in_batches(measure, reps, seed)))

    def p_value(gap: float) -> float:
        # A replicate whose signs are all alike repeats the data's own t, and counts as extreme.
        own = (gap / std_error) ** 2 * (1 - 1e-9)
        extreme = (a + b * gap) ** 2 >= own * (c + 2 * d * gap + e * gap**2)
        return (int(np.count_nonzero(extreme)) + 1) / (reps + 1)

    alpha = round(1 - level, 12)

    def reach(sign: int) -> float:
        inside, outside = 0.0, std_error
        while p_value(sign * outside) > alpha:
            if outside > _FARTHEST * std_error:
                return math.inf
            inside, outside = outside, outside * _STEP
        for _ in range(_BISECTIONS):
            middle = (inside + outside) / 2
            accepted = p_value(sign * middle) > alpha
            inside, outside = (middle, outside) if accepted else (inside, middle)
        return inside

    return p_value(estimate), estimate - reach(1), estimate + reach(-1)
