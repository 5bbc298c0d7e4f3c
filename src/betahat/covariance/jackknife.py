"""The cluster jackknife, CR3, whose variance is never too small on average (Hansen 2022).

Leaving out a cluster with summed scores s and rows Q moves the effects by (I − QᵀQ)⁻¹s, and the
meat is the sum of those moves' products. Default intervals are widened to it where the customary
sandwiches are known to fall short. Q spans any absorbed effects too, since they move as well.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import islice

import numpy as np

from betahat.arrays import Array, Indices
from betahat.covariance.absorbed import WithEffects
from betahat.covariance.concentration import MOST_CELLS, MOST_WORK
from betahat.covariance.meat import Meat
from betahat.covariance.products import ClusterCodes, ScoreProducts, leverage_factors
from betahat.design.batch import Batch
from betahat.linalg.groups import GroupSums, by_group
from betahat.linalg.matrix import CrossProducts

_MOST_LEFT_OUT = 50
# A cluster with less than this share of the rows hardly moves the absorbed effects of the others.
_SLIGHT = 0.02
# Every block of rows adds this many sums for the absorbed effects, which soon outweighs the fit.
_MOST_EFFECT_SUMS = 4e6


def jackknife(meat: Meat, codes: Callable[[Batch], Indices], sizes: Indices) -> Array:
    """The meat, for clusters of these `sizes`.

    Only the largest are left out in turn, as many as the limits allow. The others have little
    leverage, and s stands for their moves.
    """
    basis, width = meat.solution.basis, len(meat.solution.theta)
    most = int(min(_MOST_LEFT_OUT, MOST_CELLS / width**2, MOST_WORK / width**3))
    large = np.flatnonzero(sizes > np.sort(np.append(sizes, [0] * (most + 1)))[-most - 1])
    places = np.full(len(sizes), len(large))
    places[large] = np.arange(len(large))
    effects = _moving_effects(meat, len(large)) if sizes.max() > _SLIGHT * sizes.sum() else None

    def measure(batch: Batch) -> tuple[ScoreProducts, list[CrossProducts], list[GroupSums]]:
        (x, residuals), own = meat.scores(batch), codes(batch)
        products = ScoreProducts(x, residuals, ClusterCodes(own, len(sizes)))
        x, own = effects(batch, x) if effects else x, places[own]
        parts = islice(by_group(x, own, len(large) + 1), len(large))
        crosses = [(part if effects else meat.steady(part)).cross() for part in parts]
        return products, crosses, [GroupSums(x, residuals, own, len(large) + 1)] if effects else []

    products, crosses, with_effects = meat.rows.reduce(measure)
    total, scores = (
        meat.in_basis(products.total(meat.steady)),
        products.sums().take(large).dot(basis),
    )
    if effects:
        pairs = zip(crosses, with_effects[0].matrix().toarray().T, strict=False)
        moves = (_move_with_effects(effects, *pair) for pair in pairs)
    else:
        pairs = zip(crosses, scores.T, strict=True)
        moves = (_inflation(meat.in_basis(cross.toarray())) @ own for cross, own in pairs)
    return np.asarray(total - scores @ scores.T + sum(np.outer(move, move) for move in moves))


def _inflation(cross: Array) -> Array:
    """(I − QᵀQ)⁻¹, or each of a stack. Where that is infinite, as for an own effect, it is zero."""
    leverages, axes = np.linalg.eigh(cross)
    return np.asarray(axes * leverage_factors("HC3", leverages)[..., None, :] @ axes.mT)


def _moving_effects(meat: Meat, clusters: int) -> WithEffects | None:
    """The absorbed effects, if they can be estimated again without each of so many clusters."""
    if not (clusters and (effects := meat.with_effects(None))):
        return None
    dense = effects.levels - effects.indicators + meat.solution.rank
    cells, work = clusters * (dense + effects.indicators) * dense, meat.n + clusters * dense
    return effects if cells <= _MOST_EFFECT_SUMS and work * dense**2 <= MOST_WORK else None


def _move_with_effects(effects: WithEffects, cross: CrossProducts, scores: Array) -> Array:
    """In the fit's basis. The largest effect is eliminated first, each level by itself."""
    dense, q = len(cross.dense), effects.columns_to_a_level
    own, links = cross.sparse[dense:, dense:], cross.mixed[dense:]
    blocks = np.array([[own[a::q, b::q].diagonal() for a in range(q)] for b in range(q)]).T
    sides = np.column_stack([links, scores[dense:]])
    solved = (_inflation(blocks) @ sides.reshape(len(blocks), q, -1)).reshape(sides.shape)
    added = links.T @ solved
    move = _inflation(cross.dense + added[:, :-1]) @ (scores[:dense] + added[:, -1])
    return np.asarray(effects.axes @ np.append(move, solved @ np.append(move, 1)))


def cluster_jackknife(meat: Meat, name: str) -> Array:
    """The same for the clusters of a column."""
    rows = meat.rows
    return jackknife(meat, partial(rows.group_codes, name=name), rows.groups[name].counts)
