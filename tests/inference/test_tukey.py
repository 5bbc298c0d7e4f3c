import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from betahat.inference.tukey import range_p_value, range_quantile


@pytest.mark.parametrize("df", [1, 2.5, 30, 1e6])
def test_two_means_give_the_t_test_far_into_the_tail(df):
    q = np.array([0, 0.5, 3, 10, 40])
    assert_allclose(range_p_value(q, 2, df), 2 * special.stdtr(df, -q / 2**0.5), rtol=1e-9)


@pytest.mark.parametrize(("k", "df"), [(3, 2), (10, 30), (200, 7.5)])
def test_agrees_with_adaptive_quadrature(k, df):
    q = np.array([1.0, 4, 7])
    assert_allclose(range_p_value(q, k, df), stats.studentized_range.sf(q, k, df), atol=1e-9)


@pytest.mark.parametrize("k", [2, 3, 40, 400])
@pytest.mark.parametrize("level", [0.05, 0.5, 0.95, 0.9999])
def test_quantiles_invert_the_tail(k, level):
    df = np.array([1000, 1, 6.3, 1000, np.inf])
    assert_allclose(range_p_value(range_quantile(level, k, df), k, df), 1 - level, rtol=1e-9)


def test_what_is_unknown_stays_unknown():
    p = range_p_value(np.array([np.nan, np.inf, 2.0]), 3, np.array([5, 5, 0]))
    assert_allclose(p, [np.nan, 0, np.nan])
    assert np.isnan(range_quantile(0.95, 3, 0))
