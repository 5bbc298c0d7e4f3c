"""How the errors in two factors' predicted effects go together.

If a school's effect is guessed too high, its classes' are guessed too low. So their sum is known
better than their separate errors suggest.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array, Indices
from betahat.data.saved import Saved, check_field
from betahat.design.batch import Batch
from betahat.estimators.mixed.blocks import in_bases
from betahat.estimators.mixed.effects import RandomEffects
from betahat.estimators.mixed.search import MixedOptimum


class JointErrors(NamedTuple):
    """The conditional covariances of two factors' effects, for the groups that share rows.

    Attributes:
        first, second: The factors' places in the formula.
        pairs: The pairs of groups, as sorted flat indices.
        blocks: A matrix for each pair (last axis), with a row for each of the first's columns.
    """

    first: int
    second: int
    pairs: Indices
    blocks: Array

    def covariance(self, effects: Sequence[RandomEffects], batch: Batch) -> Array:
        """That of what the two factors add to each row; zero if its groups never met."""
        left, a = effects[self.first].known_columns(batch)
        right, b = effects[self.second].known_columns(batch)
        flat = a.astype(np.int64) * len(effects[self.second].factor.groups) + b
        at = np.searchsorted(self.pairs, flat).clip(max=len(self.pairs) - 1)
        found = np.einsum("an,abn,bn->n", left, self.blocks[..., at], right)
        return np.where(self.pairs[at] == flat, found, 0)

    @classmethod
    def from_saved(cls, saved: Saved, effects: Sequence[RandomEffects]) -> JointErrors:
        first, second = saved.get("first", int), saved.get("second", int)
        check_field(first != second and {first, second} <= set(range(len(effects))), "joint")
        pairs = saved.array("pairs", None).astype(np.int64)
        check_field(len(pairs) and (np.diff(pairs) > 0).all(), "pairs")
        shape = len(effects[first].modes), len(effects[second].modes), len(pairs)
        return cls(first, second, pairs, saved.array("blocks", *shape))


def joint_errors(
    optimum: MixedOptimum, places: Sequence[int], sigma: float
) -> Iterator[JointErrors]:
    """For each pair of factors. `places` has each factor's place in the optimum's order."""
    sums = optimum.deviance.sums
    for (i, j), blocks in optimum.evaluation.eliminated.joint().items():
        a, b, overlap = sums.factors[i], sums.factors[j], sums.overlaps[i, j]
        pairs = overlap.first * b.groups + overlap.second
        blocks = sigma**2 * in_bases(a.basis.T, blocks, b.basis.T)
        yield JointErrors(places.index(i), places.index(j), pairs, blocks)
