"""The joint covariance of estimates from several models."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

from betahat.covariance.degrees import DegreesOfFreedom
from betahat.covariance.influences import RowInfluences
from betahat.covariance.stacked import CORRECTED

# Symmetric, so that nothing is added for skewness.
FIRST, SECOND = np.array([-2.0, -1, 0, 1, 2]), 3 + np.array([-9.0, -4, -1, 0, 1, 4, 9])


def means(*which):
    """The covariance of the means of the first sample (0) or the second (1)."""
    inside = np.repeat([0, 1], [len(FIRST), len(SECOND)]) == np.array(which)[:, None]
    sizes, y = inside.sum(axis=1), np.concatenate([FIRST, SECOND])
    a = inside / sizes[:, None]
    sums = RowInfluences.of(CORRECTED, a, (y - (a @ y)[:, None]) * inside, a, sizes)
    degrees = [DegreesOfFreedom(size, 1) for size in sizes]
    return sums.covariance(CORRECTED, degrees, DegreesOfFreedom(len(y), 2))


def test_a_difference_of_independent_means_has_welchs_test():
    welch, covariance = stats.ttest_ind(SECOND, FIRST, equal_var=False), means(0, 1)
    assert_allclose(covariance.df_each(np.eye(2)), [4, 6])
    found = covariance.wald(np.array([[-1.0, 1]]), np.array([3.0]))
    assert_allclose(found, [welch.statistic**2, welch.df])


def test_a_repeated_estimate_adds_nothing_to_a_test():
    covariance, gaps = means(1, 1), np.array([3.0, 3.0])
    assert covariance.std_error(np.array([[-1.0, 1]])) == 0
    assert np.isnan(covariance.wald(np.eye(2), gaps)[0])
    alone = stats.ttest_1samp(SECOND, 0)
    assert_allclose(covariance.wald_of_free(np.eye(2), gaps), [alone.statistic**2, 1, alone.df])
