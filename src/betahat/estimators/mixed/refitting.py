"""A mixed model solved again: for other weights, or for another response."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array, Indices
from betahat.design.batch import Batch
from betahat.design.rows import Rows
from betahat.estimators.mixed.columns import GroupingFactor
from betahat.estimators.mixed.deviance import MixedDeviance
from betahat.estimators.mixed.search import maximize
from betahat.estimators.mixed.sums import MixedSums, Overlap, mixed_sums
from betahat.linalg.solution import Solution

Response = Callable[[Batch], Array]


class Refitter(NamedTuple):
    """A fit's rows, its factors in the order of the search, and its Ψ."""

    rows: Rows
    factors: list[GroupingFactor]
    psi: Array
    reml: bool

    def reweighted(self, multiples: Callable[[Batch], Array]) -> Solution:
        """With a Ψ of its own. Any row may be left out, and a group counted twice becomes two."""

        def weighted(batch: Batch) -> Batch:
            weights = batch.weights * multiples(batch)
            return batch._replace(frame=batch.frame._replace(weights=weights))

        def count(batch: Batch) -> list[Array]:
            """For each factor, its groups' rows: with their repeats, and without."""
            times = multiples(batch)
            codes = ((each.groups.codes(batch), len(each.groups)) for each in self.factors)
            return [
                np.array([np.bincount(at, w, size) for w in (times, times > 0)], float)
                for at, size in codes
            ]

        counts = self.rows.reduce(count)
        copies = [(total // np.maximum(distinct, 1)).astype(np.intp) for total, distinct in counts]
        sums = mixed_sums(self._seen(weighted), self.factors)
        sums = sums._replace(counts=sums.counts._replace(used=int(counts[0][0].sum())))
        return self._search(_with_copies(sums, copies))[0]

    def afresh(self, response: Response) -> tuple[Solution, float]:
        """The solution and σ for another response, with a Ψ of its own."""
        return self._search(self._sums_of(response))

    def regress(self, response: Response) -> Solution:
        """Another response on X, at the same Ψ."""
        sums = self._sums_of(response)
        if sums.ordinary.perfect:
            return sums.ordinary
        found = MixedDeviance.of(sums, self.factors, reml=self.reml).at(self.psi)
        if found is None:
            raise np.linalg.LinAlgError("The cross-products have no factor.")
        return sums.solution(found.r)

    def _seen(self, through: Callable[[Batch], Batch]) -> Rows:
        return self.rows.seen_as(self.rows.design, self.rows.shift, through)

    def _sums_of(self, response: Response) -> MixedSums:
        rows = self._seen(lambda b: b.with_matrix(b.matrix.with_response(response(b))))
        return mixed_sums(rows, self.factors)

    def _search(self, sums: MixedSums) -> tuple[Solution, float]:
        deviance = MixedDeviance.of(sums, self.factors, reml=self.reml)
        with deviance.elimination.threads():
            solution = sums.solution(maximize(deviance, thorough=False).evaluation.r)
        return solution, deviance.likelihood.sigma(solution)


def _with_copies(sums: MixedSums, copies: list[Indices]) -> MixedSums:
    """Each group's sums, shared out among its copies. A group with none is dropped."""

    def shared_out(blocks: Array, times: Indices) -> Array:
        return np.repeat(blocks / np.maximum(times, 1), times, axis=-1)

    factors = [
        each._replace(own=shared_out(each.own, times), mixed=shared_out(each.mixed, times))
        for each, times in zip(sums.factors, copies, strict=True)
    ]
    starts, overlaps = [times.cumsum() - times for times in copies], {}
    for (i, j), (first, second, blocks) in sums.overlaps.items():
        times = np.minimum(copies[i][first], copies[j][second])
        copy = np.arange(times.sum()) - np.repeat(times.cumsum() - times, times)
        overlaps[i, j] = Overlap(
            np.repeat(starts[i][first], times) + copy,
            np.repeat(starts[j][second], times) + copy,
            shared_out(blocks, times),
        )
    return sums._replace(factors=factors, overlaps=overlaps)
