"""Polynomial and spline bases, as R's `poly`, `bs` and `ns`. Each has a row for each column."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array


def raw_polynomial(x: Array, degree: int) -> Array:
    return np.array([x**power for power in range(1, degree + 1)])


def orthogonal_polynomial(x: Array, learned: Sequence[float]) -> Array:
    """pⱼ by the recurrence bⱼ₊₁pⱼ₊₁ = (u − aⱼ)pⱼ − bⱼpⱼ₋₁, with u = (x − centre)/spread.

    `learned` holds the centre, the spread, p₀, then a₀, b₁, a₁, b₂ and so on.
    """
    centre, spread, constant, *recurrence = learned
    u = (x - centre) / spread
    columns, last_b = [np.zeros_like(u), np.full_like(u, constant)], 0.0
    for a, b in zip(recurrence[::2], recurrence[1::2], strict=True):
        columns.append(((u - a) * columns[-1] - last_b * columns[-2]) / b)
        last_b = b
    return np.array(columns[2:])


def b_spline(x: Array, knots: tuple[float, ...], degree: int) -> Array:
    """The B-splines but the first. Beyond the boundary knots the end pieces carry on."""
    return _b_splines(knots, degree)(x)


def natural_spline(x: Array, knots: tuple[float, ...]) -> Array:
    """Cubic splines without curvature at the boundary knots, and straight beyond them."""
    return _natural_splines(knots)(x)


class _Piecewise(NamedTuple):
    """Functions that are polynomials in u = (x − origin)/unit between the `breaks`.

    This is SciPy's `PPoly`, and the tests compare its values with `BSpline`'s. Neither is quicker,
    and importing `scipy.interpolate` would add about a third to a command that has a spline.

    Attributes:
        coefficients: By power, function and piece.
    """

    breaks: Array
    origins: Array
    units: Array
    coefficients: Array

    def __call__(self, x: Array) -> Array:
        piece = np.zeros(len(x), np.min_scalar_type(len(self.breaks)))
        for edge in self.breaks:  # faster than a binary search, whose branches cannot be guessed
            piece += x >= edge
        piece = piece.astype(np.intp)
        u = (x - self.origins.take(piece)) / self.units.take(piece)
        values: Array = self.coefficients[-1].take(piece, axis=1)
        for power in self.coefficients[-2::-1]:
            values *= u
            values += power.take(piece, axis=1)
        return values


@lru_cache(maxsize=32)
def _b_splines(knots: tuple[float, ...], degree: int) -> _Piecewise:
    """By de Boor's (1978) recurrence Bᵢ ← ωᵢBᵢ + (1 − ωᵢ₊₁)Bᵢ₊₁, with ωᵢ = (x − tᵢ)/(tᵢ₊ₖ − tᵢ)."""
    t = np.array(knots[:1] * degree + knots + knots[-1:] * degree)
    origins, units = np.array(knots[:-1]), np.diff(knots)
    splines = np.zeros((degree + 1, len(t) - 1, len(units)))
    splines[0] = np.eye(len(t) - 1, len(units), -degree)
    for k in range(1, degree + 1):
        spans = (t[k:] - t[:-k])[:, None]
        spans[spans == 0] = np.inf
        rising = splines * ((origins - t[:-k, None]) / spans)
        rising[1:] += splines[:-1] * (units / spans)
        splines = rising[:, :-1] + (splines - rising)[:, 1:]
    return _Piecewise(origins[1:], origins, units, np.ascontiguousarray(splines[:, 1:]))


@lru_cache(maxsize=32)
def _natural_splines(knots: tuple[float, ...]) -> _Piecewise:
    _, _, units, splines = _b_splines(knots, 3)
    # At an end only three B-splines bend, in proportions set by the two nearest knots.
    curvatures = np.zeros((2, splines.shape[1] + 1))
    for row, (end, near, *further) in zip(curvatures, (knots, knots[::-1]), strict=True):
        ratio = (near - end) / (further[0] - end) if further else 1
        row[:3] = 1, -1 - ratio, ratio
    # The last columns of Q span the combinations that have no curvature at either end.
    constraints = np.column_stack([curvatures[0, 1:], curvatures[1, -2::-1]])
    inside = np.linalg.qr(constraints, mode="complete")[0][:, 2:].T @ splines
    before, after = np.zeros((2, *inside.shape[:2], 1))
    before[:2] = inside[:2, :, :1]
    after[:2, :, 0] = np.array([[1, 1, 1, 1], [0, 1, 2, 3]]) @ inside[:, :, -1]
    return _Piecewise(
        np.array(knots),
        np.array([knots[0], *knots]),
        np.array([units[0], *units, units[-1]]),
        np.concatenate([before, inside, after], axis=2),
    )
