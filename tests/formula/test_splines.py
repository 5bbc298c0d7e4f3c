"""Spline bases against SciPy's B-splines."""

import numpy as np
import pytest
from scipy.interpolate import BSpline

from betahat.formula import bases


def cases():
    rng = np.random.default_rng(0)
    for inner in (0, 1, 2, 3, 7, 40):
        for origin, unit in ((0, 1), (1.7e12, 1e5), (0, 1e-12)):
            knots = origin + unit * np.sort(rng.uniform(size=inner + 2))
            if inner > 3:
                knots[3] = knots[2]
            span = knots[-1] - knots[0]
            yield tuple(knots), np.append(knots, knots[0] + span * rng.uniform(-0.01, 1.01, 200))


def reference(knots, degree):
    padded = np.pad(knots, degree, mode="edge")
    return BSpline(padded, np.eye(len(padded) - degree - 1), degree)


@pytest.mark.parametrize("degree", [1, 2, 3, 5])
def test_b_splines(degree):
    for knots, x in cases():
        expected = reference(knots, degree)(x).T[1:]
        np.testing.assert_allclose(bases.b_spline(x, knots, degree), expected, 1e-11, 1e-12)


def test_natural_splines():
    for knots, x in cases():
        splines, ends = reference(knots, 3), np.array([knots[0], knots[-1]])
        free = np.linalg.qr(splines(ends, 2)[:, 1:].T, mode="complete")[0][:, 2:]
        inside = np.clip(x, *ends)
        expected = (splines(inside) + splines(inside, 1) * (x - inside)[:, None])[:, 1:] @ free
        np.testing.assert_allclose(bases.natural_spline(x, knots), expected.T, 1e-11, 1e-12)
