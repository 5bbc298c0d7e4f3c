"""Where a fit's data lie: what `predict` keeps of the rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from betahat.arrays import EPSILON, Array, Mask
from betahat.covariance.meat import LEVERAGE_ONE
from betahat.data.block import Labels, Values
from betahat.data.summaries import Gathered, Moments
from betahat.design.batch import Batch
from betahat.design.rows import Rows
from betahat.design.weights import PRECISION
from betahat.fit.links import Link
from betahat.linalg.lengths import RowLengths
from betahat.linalg.solution import Solution
from betahat.notes import Note

_TOLERANCE = 1e-8

RANGE_UNKNOWN = Note(
    "range_unknown", "A summary does not give the data's range, so extrapolation is not marked."
)


class Extent(NamedTuple):
    """A numeric column over the rows used."""

    low: float
    high: float
    mean: float
    sd: float


class Support(NamedTuple):
    """A summary of the rows used.

    Attributes:
        extents: One for each numeric column that a prediction needs.
        leverage: The largest xᵀ(XᵀWX)⁻¹x of any row, leaving aside rows of leverage 1.
        smearing: The mean over all the rows of each of the link's `residual_terms`.
    """

    extents: dict[str, Extent]
    leverage: float
    smearing: tuple[float, ...]

    def beyond(self, column: Callable[[str], Values], leverage: Array) -> Mask:
        """Whether each row lies outside a column's range, or has more leverage than any had."""
        outside = leverage > self.leverage * (1 + _TOLERANCE)
        for name, extent in self.extents.items():
            if not isinstance(values := column(name), Labels):
                outside |= (values < extent.low) | (values > extent.high)
        return outside


def two_values(extent: Extent, n: int) -> bool:
    """Whether a column of n rows takes just two values.

    Only then does it reach the bound var ≤ (high − mean)(mean − low) of Bhatia and Davis.
    """
    low, high, mean, sd = extent
    if not (low < mean < high and np.isfinite([low, high, sd]).all()):
        return False
    share, variance = (mean - low) / (high - low), (sd / (high - low)) ** 2 * (n - 1) / n
    rounding = 64 * EPSILON * max(abs(low), abs(high)) / (high - low)
    return bool(abs(share * (1 - share) - variance) <= 1e-11 * variance + rounding)


def measure_support(
    rows: Rows, solution: Solution, n: int, link: Link, residuals: Callable[[Batch], Array]
) -> Support:
    """One pass over a fit's rows. Frequency and sampling weights count in its means."""
    design, rows = rows.design, rows.counted()
    weight_type = rows.frame_spec.weight_type
    names = [name for name in design.settable if design.kinds.get(name) != "text"]
    lengths = RowLengths(solution.basis, design.dense_at)

    def measure(batch: Batch) -> tuple[list[Moments], Gathered[float], Array, float]:
        columns = (np.asarray(batch.column(name), float) for name in names)
        leverage = lengths(batch.matrix)
        whitened = batch.whitened()
        own = leverage if whitened is batch.matrix else lengths(whitened) / batch.copies
        # Under instruments it can exceed 1, without the row being fitted exactly.
        largest = leverage.max(where=np.abs(own - 1) > 1 - LEVERAGE_ONE, initial=0)
        w = None if weight_type is PRECISION else rows.averaging_weights(batch)
        terms = link.residual_terms(residuals(batch)) if link.smeared else np.empty((0, batch.n))
        finite = ((x, np.isfinite(x)) for x in columns)
        moments = [Moments(x[ok], w if w is None else w[ok]) for x, ok in finite]
        if w is None:
            return moments, Gathered([largest]), terms.sum(axis=1), batch.n
        return moments, Gathered([largest]), terms @ w, float(w.sum())

    found, largest, terms, total = rows.reduce(measure)
    for each in found if total != n else ():  # as if the weights summed to the rows
        each.n, each.squares = each.n * n / total, each.squares * n / total
    extents = {
        name: Extent(each.low, each.high, each.mean, each.sd)
        for name, each in zip(names, found, strict=True)
        if each.n
    }
    return Support(extents, float(max(largest)), tuple((terms / total).tolist()))
