"""What a mean of a transformed response needs of the residuals, at each λ."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array
from betahat.data.saved import Saved, check_field
from betahat.data.summaries import Moments
from betahat.design.batch import Batch
from betahat.design.rows import Rows
from betahat.fit.links import Link
from betahat.fit.smearing import MOST_GROUPS, Smearing, group_shares
from betahat.fit.spread import SpreadCheck
from betahat.fit.support import Extent

# Past this many terms, the spread is compared only across those with the first nonzero columns.
_MOST_COMPARED = 200


class SmearingGroups(NamedTuple):
    """The rows that are smeared together. The fields are those of `Smearing`."""

    membership: Array
    by: str = ""
    contradiction: str = ""

    @classmethod
    def of(cls, rows: Rows, link: Link, theta: Array, numeric: Sequence[str]) -> SmearingGroups:
        """From the residuals of one θ, as for an unpenalised fit."""
        terms = sorted(rows.design.terms, key=lambda term: not theta[term.columns].any())
        terms = terms[:_MOST_COMPARED]
        inputs = {name for term in terms for node in term.variables for name in node.columns()}
        names = [name for name in numeric if name in inputs]

        def measure(batch: Batch) -> list[Moments]:
            columns = (np.asarray(batch.column(name), float) for name in names)
            return [Moments(x[np.isfinite(x)]) for x in columns]

        pairs = zip(names, rows.reduce(measure), strict=True)
        extents = {name: Extent(x.low, x.high, x.mean, x.sd) for name, x in pairs if x.n}
        residuals = SpreadCheck(rows, lambda batch: -batch.matrix.dot(theta), link, terms, extents)
        split, contradiction = residuals.grouping()
        assert split.membership is not None
        return cls(split.membership, split.name, contradiction)

    @classmethod
    def from_saved(cls, saved: Saved, width: int) -> SmearingGroups:
        """A file without groups has one, of all the rows."""
        if "smearing_groups" not in saved:
            return cls(np.append(np.zeros(width + 1), 1)[:, None])
        part = saved.part("smearing_groups")
        membership = part.array("membership", width + 2, None)
        check_field(0 < membership.shape[1] <= MOST_GROUPS, "membership")
        return cls(membership, part.get("by", str), part.get("contradiction", str))

    def means(self, rows: Rows, link: Link, thetas: Array) -> Array:
        """For each θ, a row of the means of the link's `residual_terms`, group after group."""

        def sums(batch: Batch) -> tuple[Array, Array]:
            shares = group_shares(self.membership, batch.matrix) * rows.averaging_weights(batch)
            terms = (link.residual_terms(-row) for row in batch.matrix.dot(thetas.T))
            return np.array([shares @ each.T for each in terms]), shares.sum(axis=1)

        totals, sizes = rows.reduce(sums)
        return np.asarray(totals / np.where(sizes > 0, sizes, 1)[:, None]).reshape(len(thetas), -1)

    def with_means(self, means: Array) -> Smearing:
        """The smearing that one row of `means` gives."""
        return Smearing.without_errors(means.reshape(self.membership.shape[1], -1), *self)
