"""Cross-products by runs, which only some processors choose."""

import numpy as np
import pytest

from betahat.linalg import gram


@pytest.mark.parametrize("k", [2, 7, 32])
@pytest.mark.parametrize("rows", [slice(8192), slice(5, 9000)])
def test_runs_give_the_exact_products_of_whole_numbers(k, rows, monkeypatch):
    monkeypatch.setattr(gram, "_has_small_kernels", lambda: True)
    whole = np.random.default_rng(k).integers(-999, 999, (k, 9100))
    found = gram.gram(whole.astype(float)[:, rows])
    np.testing.assert_array_equal(found, whole[:, rows] @ whole[:, rows].T)
