"""The sums by group that a mixed model needs of its rows. After this pass nothing grows with n."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag, lapack

from betahat.arrays import Array, Indices
from betahat.design.batch import Batch
from betahat.design.frame import RowCounts
from betahat.design.least_squares import least_squares_beside
from betahat.design.rows import Rows
from betahat.errors import BetahatError
from betahat.estimators.mixed.blocks import in_bases
from betahat.estimators.mixed.columns import GroupingFactor
from betahat.linalg.factor import Factor, skipping_cholesky
from betahat.linalg.groups import GroupSums
from betahat.linalg.matrix import Matrix
from betahat.linalg.pairs import PairSums
from betahat.linalg.solution import Solution

MOST_SUMS = 2**27
_LEAST_PIVOT = 1e-7


class FactorSums(NamedTuple):
    """One factor's sums, with the groups along the last axis.

    Attributes:
        own: ZᵀZ, q × q for each group.
        mixed: ZᵀM, q × (k + 1) for each group.
        basis: The matrix that made Z's columns from the shifted ones.
        spans: Each term's columns.
    """

    own: Array
    mixed: Array
    basis: Array
    spans: tuple[slice, ...]

    @property
    def width(self) -> int:
        return len(self.own)

    @property
    def groups(self) -> int:
        return int(self.own.shape[-1])


class Overlap(NamedTuple):
    """Z₁ᵀZ₂ for each pair of two factors' groups that share rows, in the order of the `first`."""

    first: Indices
    second: Indices
    sums: Array


class MixedSums(NamedTuple):
    """Weighted cross-products of M = [X y] and Z, in columns that are free of units.

    M's columns are orthonormal, so MᵀM = I. Each term of Z has columns that are uncorrelated and
    of mean square 1.

    Attributes:
        overlaps: By the places of two factors, the earlier first.
        ordinary: The least-squares solution, whose factor made M's columns.
        weight, totals: The sum of the weights, and the weighted sums of the shifted [X y].
    """

    factors: list[FactorSums]
    overlaps: dict[tuple[int, int], Overlap]
    ordinary: Solution
    counts: RowCounts
    weight: float
    totals: Array

    def solution(self, r: Array) -> Solution:
        """Generalised least squares, from the factor of MᵀV⁻¹M."""
        ordinary = self.ordinary
        whole, kept = np.zeros_like(ordinary.factor.r), ordinary.factor.independent
        whole[kept] = r @ ordinary.factor.r[kept]
        return Solution.of(Factor.of(whole), ordinary.shift)


def _measure(factors: Sequence[GroupingFactor], batch: Batch) -> tuple[Any, ...]:
    weights, whitened = batch.frame.weights, batch.whitened()
    codes = [factor.groups.codes(batch).astype(np.int64, copy=False) for factor in factors]
    z = [factor.columns(batch) for factor in factors]
    if weights is not None:
        z = [each * np.sqrt(weights) for each in z]
    by_factor = [
        [
            [GroupSums(matrix, column, at, len(factor.groups)) for column in columns]
            for matrix in (Matrix(columns), whitened)
        ]
        for factor, at, columns in zip(factors, codes, z, strict=True)
    ]
    overlaps = []
    for i, j in combinations(range(len(factors)), 2):
        # A layer for each product of two columns, under one that marks the pairs that occur.
        layers = np.array([np.ones(batch.n), *(a * b for a in z[i] for b in z[j])])
        height, width = len(factors[i].groups), len(factors[j].groups)
        at = codes[i] + height * np.arange(len(layers))[:, None], np.tile(codes[j], len(layers))
        overlaps.append(
            PairSums(layers.ravel(), at[0].ravel(), at[1], (height * len(layers), width))
        )
    return by_factor, overlaps, batch.weights.sum(), batch.matrix.transposed_dot(batch.weights)


def mixed_sums(rows: Rows, factors: Sequence[GroupingFactor]) -> MixedSums:
    """One pass over the rows, unless X is so ill conditioned that least squares needs more."""
    effects = sum(len(factor.groups) * len(factor.names) for factor in factors)
    if effects * (width := len(rows.design.names) + 1) > MOST_SUMS:
        raise BetahatError(
            f"The model has {effects:,} random effects and {width - 1:,} coefficients, and the "
            f"limit on their product is {MOST_SUMS:,}. Make a factor with many levels random too."
        )
    ordinary, counts, measured = least_squares_beside(rows, partial(_measure, factors))
    by_factor, paired, weight, totals = measured
    change = ordinary.factor.inverse[:, ordinary.factor.independent]
    found = []
    for factor, (own, mixed) in zip(factors, by_factor, strict=True):
        own = np.array([each.matrix().dense for each in own])
        basis = _basis(factor, own.sum(axis=-1) / weight)
        mixed = np.tensordot(basis.T, [each.matrix().dot(change) for each in mixed], 1)
        found.append(FactorSums(in_bases(basis, own, basis), mixed, basis, factor.spans))
    overlaps = {}
    for (i, j), each in zip(combinations(range(len(found)), 2), paired, strict=True):
        overlaps[i, j] = _overlap(each.matrix(), found[i], found[j])
    return MixedSums(found, overlaps, ordinary, counts, float(weight), totals)


def _overlap(layers: Any, a: FactorSums, b: FactorSums) -> Overlap:
    """From the layers that `_measure` summed, in the factors' bases."""
    first, second = (each.astype(np.int64) for each in layers[: a.groups].nonzero())
    sums = [layers[first + a.groups * (1 + each), second] for each in range(a.width * b.width)]
    return Overlap(first, second, in_bases(a.basis, np.array(sums), b.basis))


def _basis(factor: GroupingFactor, mean_squares: Array) -> Array:
    parts = []
    for term, span in zip(factor.terms, factor.spans, strict=True):
        block = mean_squares[span, span]
        r = skipping_cholesky(block, _LEAST_PIVOT * np.sqrt(block.diagonal()))
        if not r.diagonal().all():
            name = term.names[r.diagonal().argmin()]
            raise BetahatError(
                f"In `{factor.written(term.formula)}`, `{name}` never varies or follows from "
                "the terms before it, so it can have no coefficient of its own. Remove it."
            )
        parts.append(lapack.dtrtri(r)[0])
    return np.asarray(block_diag(*parts))
