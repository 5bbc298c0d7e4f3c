"""The cross-products of dense columns, which is where a large fit spends its time."""

from __future__ import annotations

from functools import cache

import numpy as np

from betahat.arrays import Array

_RUN, _FEWEST_RUNS = 512, 16
_MOST_COLUMNS, _TILE = 32, 4
_WITH_SMALL_KERNELS = {"SkylakeX", "Cooperlake", "SapphireRapids"}


def gram(columns: Array) -> Array:
    """AAᵀ for the rows of A."""
    k, n = columns.shape
    narrow = n >= _RUN * _FEWEST_RUNS and 1 < k <= _MOST_COLUMNS
    if narrow and _has_small_kernels():
        return _by_runs(columns)
    columns = np.ascontiguousarray(columns)  # or `dot` would copy a slice twice
    # `@` keeps the GIL when its result is small, however long the sums. `np.dot` never does.
    return _by_tiles(columns) if narrow else np.dot(columns, columns.T)


def _by_tiles(columns: Array) -> Array:
    """syrk is slow on columns that do not fill its tiles, so those take a product each."""
    k = len(columns)
    tiled = k - k % _TILE if k >= 2 * _TILE else 0
    cross = np.empty((k, k))
    cross[:tiled, :tiled] = np.dot(columns[:tiled], columns[:tiled].T)
    for j in range(tiled, k):
        cross[j, : j + 1] = cross[: j + 1, j] = np.dot(columns[: j + 1], columns[j])
    return cross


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
