"""Solving a large, sparse system Sx = b that may be singular. S's diagonal is at most 1."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.linalg import lapack

from betahat.arrays import EPSILON, Array
from betahat.linalg.matrix import Sparse

Operator = Callable[[Array], Array]

# A pivot below this is rounding error.
NULL_PIVOT = 1e-10
_ROUNDING = 20 * EPSILON
_MOST_WORK, _MOST_FILL = 5e10, 1e8


def pivoted_inverse_root(s: Array) -> Array:
    """G, with as many columns as S has rank, such that GGᵀ is a generalised inverse of S."""
    if s.diagonal().max(initial=0) <= NULL_PIVOT:
        return np.zeros((len(s), 0))
    r, order, rank, _ = lapack.dpstrf(s, tol=NULL_PIVOT)
    root = np.zeros((len(s), rank))
    root[order[:rank] - 1] = np.triu(lapack.dtrtri(r[:rank, :rank])[0])
    return root


def banded_inverse(s: Sparse, ridge: float) -> Operator | None:
    """The inverse of S + ridge·I, from a sparse factor; None if that would fill in too far.

    Badly connected levels link only to their neighbours, so they can be ordered into a narrow
    band. The few that link to most others, as years do, go last.
    """
    from scipy.sparse import eye_array, tril
    from scipy.sparse.csgraph import reverse_cuthill_mckee
    from scipy.sparse.linalg import splu

    size = s.shape[0]
    s = (s + ridge * eye_array(size)).tocsr()
    hubs = np.diff(s.indptr) > 10 * size**0.5
    order = np.flatnonzero(~hubs)
    if len(order):
        order = order[reverse_cuthill_mckee(s[order][:, order], symmetric_mode=True)]
    order = np.append(order, np.flatnonzero(hubs))
    s = s[order][:, order]
    lower = tril(s, format="csr")
    starts = np.minimum.reduceat(lower.indices, lower.indptr[:-1])
    heights = (np.bincount(starts, minlength=size).cumsum() - np.arange(size)).astype(float)
    if heights @ heights > _MOST_WORK or heights.sum() > _MOST_FILL:
        return None
    factor = splu(s.tocsc(), "NATURAL", diag_pivot_thresh=0, options={"SymmetricMode": True})
    places = np.argsort(order)
    return lambda b: factor.solve(b[order])[places]


def refinement(
    times: Operator, near_inverse: Operator, b: Array, allowed: Array, steps: int
) -> Array | None:
    """As `conjugate_gradients`, which a near inverse of a singular S would lead astray."""
    x, residual = np.zeros_like(b), b
    for _ in range(steps):
        x += near_inverse(residual)
        residual = b - times(x)
        if (_inner(residual, residual) <= allowed**2 + _ROUNDING**2 * _inner(x, x)).all():
            return x
    return None


def conjugate_gradients(
    times: Operator, near_inverse: Operator, b: Array, allowed: Array, steps: int
) -> Array | None:
    """x for each column of b, with residuals no longer than `allowed`; None if `steps` are too few.

    The columns are solved side by side, so that each step reads S once.
    """
    found, active = np.zeros_like(b), np.arange(b.shape[1])
    x, residual, direction, previous = found.copy(), b.copy(), found.copy(), np.ones(len(active))
    for _ in range(steps + 1):
        going = _inner(residual, residual) > allowed[active] ** 2
        if not going.all():
            found[:, active] = x
            active, previous = active[going], previous[going]
            x, residual, direction = (a.compress(going, 1) for a in (x, residual, direction))
        if not len(active):
            return found
        z = near_inverse(residual)
        size = _inner(residual, z)
        direction, previous = z + direction * (size / previous), size
        image = times(direction)
        if not ((curvature := _inner(direction, image)) > 0).all():
            return None
        x += direction * (size / curvature)
        residual -= image * (size / curvature)
    return None


def _inner(a: Array, b: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->j", a, b))
