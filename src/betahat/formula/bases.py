"""Polynomial and spline bases, as R's `poly`, `bs` and `ns`. Each has a row for each column."""

from __future__ import annotations

from collections.abc import Sequence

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


def b_spline(x: Array, knots: Sequence[float], degree: int) -> Array:
    """The B-splines but the first. Beyond the boundary knots the end pieces carry on."""
    return np.ascontiguousarray(_splines(knots, degree)(x).T[1:])


def natural_spline(x: Array, knots: Sequence[float]) -> Array:
    """Cubic splines without curvature at the boundary knots, and straight beyond them."""
    splines, ends = _splines(knots, 3), np.array([knots[0], knots[-1]])
    # The last columns of Q span the combinations that have no second derivative at the ends.
    free = np.linalg.qr(splines(ends, 2)[:, 1:].T, mode="complete")[0][:, 2:]
    inside = np.clip(x, *ends)
    columns: Array = free.T @ splines(inside)[:, 1:].T
    if (beyond := x - inside).any():
        slopes = free.T @ splines(ends, 1)[:, 1:].T
        columns += slopes[:, (beyond > 0).astype(int)] * beyond
    return columns


def _splines(knots: Sequence[float], degree: int):  # type: ignore[no-untyped-def]
    from scipy.interpolate import BSpline

    padded = np.pad(knots, degree, mode="edge")
    return BSpline(padded, np.eye(len(padded) - degree - 1), degree)
