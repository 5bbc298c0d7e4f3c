"""The cross-products of dense columns, which is where a large fit spends its time."""

from __future__ import annotations

from functools import cache

import numpy as np

from betahat.arrays import Array

_RUN, _FEWEST_RUNS = 512, 16
_MOST_COLUMNS = 32
_WITH_SMALL_KERNELS = {"SkylakeX", "Cooperlake", "SapphireRapids"}


def gram(columns: Array) -> Array:
    """AAᵀ for the rows of A."""
    k, n = columns.shape
    if n >= _RUN * _FEWEST_RUNS and 1 < k <= _MOST_COLUMNS and _has_small_kernels():
        return _by_runs(columns)
    columns = np.ascontiguousarray(columns)  # or `dot` would copy a slice twice
    # `@` keeps the GIL when its result is small, however long the sums. `np.dot` never does.
    return np.dot(columns, columns.T)


def _by_runs(columns: Array) -> Array:
    """Many short general products, which need no packing: for few columns, that is most of syrk."""
    k, n = columns.shape
    whole, rest = np.split(columns, [n - n % _RUN], axis=1)
    runs = whole.reshape(k, -1, _RUN).transpose(1, 0, 2)
    lower = np.zeros((k, k))
    lower[0, 0] = np.dot(whole[0], whole[0])
    lower[1:] = (runs[:, 1:] @ runs.mT).sum(axis=0)  # given every row, NumPy would call syrk
    lower = np.tril(lower + rest @ rest.T)
    return lower + np.tril(lower, -1).T


@cache
def _has_small_kernels() -> bool:
    """Whether the BLAS is OpenBLAS with AVX-512, which has kernels for small matrices."""
    from threadpoolctl import threadpool_info

    return any(each.get("architecture") in _WITH_SMALL_KERNELS for each in threadpool_info())
