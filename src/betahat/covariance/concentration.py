"""Whether so few clusters carry a coefficient that CR1's intervals would be too narrow.

Satterthwaite's degrees of freedom decide that, and they cost as much as CR2. The clusters' summed
scores, which CR1 has already, show when there is no need to look.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from betahat.arrays import Array, Mask
from betahat.covariance.meat import Meat
from betahat.data.parallel import thread_map
from betahat.linalg.gram import gram
from betahat.linalg.lengths import unit_columns
from betahat.linalg.matrix import Matrix
from betahat.linalg.roots import inverse_root

# With this many degrees of freedom, CR1's 95% interval covers about 94%.
ENOUGH_DF = 40
MOST_CELLS, MOST_WORK = 2e7, 3e10

_DOUBTFUL_COUNT = 25
_DOUBTFUL_SHARE = 0.3
_NEGLIGIBLE = 1e-12
_SLICE = 2**12


class Concentration(NamedTuple):
    """How far the clusters' scores are concentrated in a few of them.

    Attributes:
        counts: (Σu²)²/Σu⁴ for each column of X, over the clusters' influences u on its
            coefficient. For normal scores that is about a third of its degrees of freedom.
        excess: The largest share that a cluster has of any combination of the scores, less the
            mean share. It shows a few treated clusters even if they happen to agree closely.
    """

    counts: Array
    excess: float

    @classmethod
    def of(cls, meat: Meat, sums: Matrix) -> Concentration:
        """From a row of summed scores for each cluster."""
        solution = meat.solution
        dense = np.arange(sums.width)[sums.at][:-1]
        influence = solution.basis @ unit_columns(solution.loadings[dense].T)
        whiten = inverse_root(gram(sums.dense[:-1]), _NEGLIGIBLE).T

        def measure(part: Matrix) -> tuple[Array, float]:
            squares, shares = part.dot(influence) ** 2, whiten @ part.dense[:-1]
            powers = np.array([squares.sum(axis=1), np.vecdot(squares, squares)])
            return powers, np.einsum("ij,ij->j", shares, shares).max()

        each = thread_map if sums.n > _SLICE else map
        powers, largest = zip(*each(measure, sums.slices(_SLICE)), strict=True)
        moments = np.zeros((2, sums.width))
        moments[:, dense] = sum(powers)
        if sums.sparse is not None:  # a level of a wide factor is judged by its own scores
            squares = (sums.sparse.data / (np.abs(sums.sparse.data).max(initial=0) or 1)) ** 2
            moments += [np.bincount(sums.sparse.indices, squares**p, sums.width) for p in (1, 2)]
        second, fourth = moments[:, :-1]
        counts = np.divide(second**2, fourth, out=np.full(len(second), np.inf), where=fourth > 0)
        return cls(counts, max(largest) - len(whiten) / sums.n)

    def doubtful(self, measured: Mask) -> bool:
        """Whether any of the `measured` coefficients may have too few degrees of freedom."""
        return bool((self.counts[measured] < _DOUBTFUL_COUNT).any()) or (
            self.excess > _DOUBTFUL_SHARE
        )

    def fewer_than(self, df: float) -> Mask:
        """The coefficients that seem to have fewer degrees of freedom than that."""
        return 3 * self.counts < df


def cr2_is_affordable(meat: Meat, name: str, coefficients: int) -> bool:
    """Whether CR2, with the df of that many coefficients, is within the default's limits."""
    clusters = len(meat.rows.groups[name])
    design, rank, size = meat.rows.design, meat.solution.rank, meat.n / clusters
    levels = [0]
    if effects := meat.with_effects(name):
        if not effects.affordable:
            return False
        rank, levels = rank + effects.levels, [effects.indicators]
    if not isinstance(design.dense_at, slice):
        levels += [len(t.columns) for t in design.terms if t.columns[0] not in design.dense_at]
    # Only the widest factor stays sparse, and weights double the columns.
    widest, sides = min(max(levels), rank), 1 + (meat.rows.frame_spec.weights is not None)
    width = sides * (rank - widest + min(widest, size))
    height = min(size, width)
    work = (
        meat.n * (rank - widest if effects else sum(levels) - max(levels)) ** 2
        + clusters * height**2 * width
    )
    work += coefficients * clusters * (sides * rank) ** 2
    return clusters * height * (width + height) <= MOST_CELLS and work <= MOST_WORK
