"""Shapiro–Wilk on each side of the sizes where its approximations change."""

import numpy as np
import pytest
from scipy.special import ndtri

from betahat.fit.normality import shapiro_wilk


# R: shapiro.test(qnorm(ppoints(n, 0.5)) + sin(1:n)^3 * 5 / n^0.4)
@pytest.mark.parametrize(
    ("n", "w", "p"),
    [
        (4, 0.89910510467168, 0.426627618752),
        (5, 0.96156041609404, 0.818805688208),
        (6, 0.94442351041618, 0.69500310849),
        (11, 0.97946674761978, 0.96312475669),
        (12, 0.98387457785704, 0.994695504997),
        (100, 0.99277707509695, 0.874251962165),
        (5000, 0.9999409148506, 0.999999233669),
    ],
)
def test_statistic_and_p_value_are_those_of_r(n, w, p):
    i = np.arange(1, n + 1)
    values = ndtri((i - 0.5) / n) + np.sin(i) ** 3 * 5 / n**0.4
    assert shapiro_wilk(values) == pytest.approx((w, p), rel=1e-9)
