"""The triangular factor R of a matrix M, with RᵀR = MᵀM, and the rank of M.

The fast route is one Cholesky factorisation of the cross-products, which loses about ε·aⱼ² in
column j, where the amplification aⱼ is the length of column j of the scaled R⁻¹. The careful route
replaces each column whose aⱼ is large with its residual on the earlier columns, measures those
residuals in another pass, and factors again, until every aⱼ is small. That is CholeskyQR2
(Yamamoto et al. 2015), applied only to the columns that need it, so categorical terms stay sparse.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, solve_triangular

from betahat.arrays import EPSILON, Array, Mask
from betahat.linalg.matrix import Blocks, Matrix
from betahat.linalg.shift import Shift

# The fast route keeps about twelve digits up to this amplification.
FAST_AMPLIFICATION = 100.0
# Cross-products cannot tell a scaled pivot below this from zero.
_LEAST_PIVOT = 1e-6
_RANK_TOLERANCE = 100 * EPSILON
_MOST_PASSES = 30
_MOST_CELLS = 2**21


class Factor(NamedTuple):
    """Upper-triangular R with RᵀR = MᵀM.

    A column that depends on earlier ones keeps its column of R, and its row of R is zero.

    Attributes:
        r: The factor.
        inverse: The inverse of `r` with ones in place of its zero pivots.
    """

    r: Array
    inverse: Array

    @classmethod
    def of(cls, r: Array) -> Factor:
        pivots = r.diagonal()
        return cls(r, lapack.dtrtri(r if pivots.all() else r + np.diag(pivots == 0))[0])

    @property
    def independent(self) -> Mask:
        """Whether each column adds something to the earlier ones."""
        return np.asarray(self.r.diagonal() != 0)

    @property
    def amplification(self) -> Array:
        """For each independent column, how much it magnifies rounding error; 0 for the others."""
        lengths = np.einsum("ij,ij->j", self.r, self.r)
        return np.asarray(np.sqrt(lengths @ self.inverse**2) * self.independent)


def factorize(
    cross: Array, blocks: Blocks, shift: Shift, limit: float | Array = FAST_AMPLIFICATION
) -> tuple[Factor, bool]:
    """The factor of M, and whether it took the careful route.

    Args:
        cross: MᵀM.
        blocks: A pass over M, for the careful route.
        shift: How M was shifted. Rounding error is relative to the original values.
        limit: The amplification above which a column is measured again.
    """
    lengths = np.sqrt(cross.diagonal())
    sizes = _original_sizes(cross, lengths, shift)
    r, failed = lapack.dpotrf(cross)
    if not failed:
        inverse = lapack.dtrtri(r)[0]
        # Rounding can hide a dependence only where the offsets dwarf the variation.
        if (lengths**2 @ inverse**2 <= limit**2).all() and (
            (sizes / lengths).max() < _LEAST_PIVOT / _RANK_TOLERANCE
        ):
            return Factor(r, inverse), False
    return Factor.of(_careful_factor(cross, blocks, shift, sizes, limit)), True


def _original_sizes(cross: Array, lengths: Array, shift: Shift) -> Array:
    """The length of each column before it was shifted, to within a small factor."""
    return np.asarray(lengths + np.abs(shift.by) * (shift.anchor @ cross @ shift.anchor) ** 0.5)


def rounding_error(factor: Factor, shift: Shift, combinations: Array) -> Array:
    """The length below which each column of M·`combinations` is only rounding error."""
    cross = factor.r.T @ factor.r
    return _noise(_original_sizes(cross, np.sqrt(cross.diagonal()), shift), shift, combinations)


def _noise(sizes: Array, shift: Shift, combinations: Array) -> Array:
    """100·ε·(‖xⱼ‖ + Σ|cₖ|‖xₖ‖): the rank rule, which does not depend on units."""
    return np.asarray(_RANK_TOLERANCE * (sizes @ np.abs(shift.coefficients(combinations))))


def _careful_factor(
    cross: Array, blocks: Blocks, shift: Shift, sizes: Array, limit: float | Array
) -> Array:
    """R from the factor of Z = MU, where the unit triangular U makes Z well conditioned."""
    u = np.eye(len(cross))
    cross = cross.copy()
    replaced, aliased = np.zeros((2, len(cross)), bool)
    for _ in range(_MOST_PASSES):
        lengths = np.sqrt(cross.diagonal())
        aliased |= lengths == 0
        lengths[lengths == 0] = 1
        noise = _noise(sizes, shift, u) / lengths
        least = np.where(aliased, np.inf, np.maximum(noise, _LEAST_PIVOT))
        scaled = Factor.of(skipping_cholesky(cross / lengths / lengths[:, None], least))
        aliased |= ~scaled.independent & (noise >= _LEAST_PIVOT)
        doubtful = ~aliased & (~scaled.independent | (scaled.amplification > limit))
        if not doubtful.any():
            r = solve_triangular(u, (scaled.r * lengths).T, trans="T", unit_diagonal=True)
            return np.asarray(r.T)
        to_residual = scaled.inverse[:, doubtful] / lengths[:, None]
        u[:, doubtful] = u @ (to_residual / to_residual[doubtful].diagonal())
        replaced |= doubtful
        with_columns, with_themselves = blocks(partial(_products, u[:, replaced]))
        cross[:, replaced], cross[replaced] = with_columns, with_columns.T
        cross[np.ix_(replaced, replaced)] = with_themselves
    raise np.linalg.LinAlgError("The factorisation did not settle.")


def _products(u: Array, block: Matrix) -> tuple[Array, Array]:
    """MᵀZ and ZᵀZ for Z = MU, a few rows at a time because Z is dense."""
    with_columns, with_themselves = np.zeros(u.shape), np.zeros((u.shape[1],) * 2)
    step = max(_MOST_CELLS // u.shape[1], 1)
    for start in range(0, block.n, step):
        rows = block if step >= block.n else block.take(slice(start, start + step))
        z = rows.dot(u)
        with_columns += rows.transposed_dot(z)
        with_themselves += np.dot(z, z.T)
    return with_columns, with_themselves


def skipping_cholesky(cross: Array, least: Array) -> Array:
    """Cholesky's factor, with a row of zeros for each column whose pivot is not above `least`."""
    r, failed = lapack.dpotrf(cross)
    if not failed and (r.diagonal() > least).all():
        return np.asarray(r)
    r = np.zeros_like(cross)
    if half := len(cross) // 2:
        r[:half, :half] = skipping_cholesky(cross[:half, :half], least[:half])
        if (kept := np.flatnonzero(r.diagonal())).size:
            r[kept, half:] = solve_triangular(r[np.ix_(kept, kept)], cross[kept, half:], trans="T")
        remainder = cross[half:, half:] - r[:half, half:].T @ r[:half, half:]
        r[half:, half:] = skipping_cholesky(remainder, least[half:])
    return np.asarray(r)


def refactor(rows: Array, shift: Shift) -> Factor:
    """The factor of a few `rows` that stand for many, with the rank decided afresh.

    Stacked factors stand for all their rows together, which merges them (Demmel et al. 2012), and
    some columns of a factor stand for those columns of its matrix, which gives a smaller model.
    """
    block = Matrix(np.ascontiguousarray(rows.T))
    return factorize(rows.T @ rows, lambda measure: measure(block), shift)[0]
