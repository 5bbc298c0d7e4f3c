"""The two routes for narrow cross-products, of which a processor takes only one."""

import numpy as np
import pytest

from betahat.linalg import gram


@pytest.mark.parametrize("k", [2, 7, 8, 11, 22, 32])
@pytest.mark.parametrize("by_runs", [False, True])
@pytest.mark.parametrize("rows", [slice(8192), slice(5, 9000)])
def test_the_products_of_whole_numbers_are_exact(k, by_runs, rows, monkeypatch):
    monkeypatch.setattr(gram, "_has_small_kernels", lambda: by_runs)
    whole = np.random.default_rng(k).integers(-999, 999, (k, 9100))
    found = gram.gram(whole.astype(float)[:, rows])
    np.testing.assert_array_equal(found, whole[:, rows] @ whole[:, rows].T)
