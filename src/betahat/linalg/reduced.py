"""A few rows that stand for many, and the regression on any of their columns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array
from betahat.linalg.factor import Factor, factorize, refactor, rounding_error
from betahat.linalg.matrix import Blocks, Matrix
from betahat.linalg.shift import Shift
from betahat.linalg.solution import Solution

# A residual this small a part of its column is rounding error in any model.
NEGLIGIBLE = 1e-10


class CompressedRows(NamedTuple):
    """Rows with the same cross-products as the n rows of a shifted [X y].

    Attributes:
        rows: A triangular factor or, if there are more columns than rows, the rows themselves.
        factor: The full model's factor, unless `rows` are the rows themselves.
    """

    rows: Array
    shift: Shift
    n: int
    factor: Factor | None = None

    @classmethod
    def of(cls, factor: Factor, shift: Shift, n: int, blocks: Blocks) -> CompressedRows:
        """From the full model's factor, and from another pass if that may have lost something.

        Beside a column with a huge offset, a sizeable residual can count as rounding error. The
        factor drops it, but a model without that column needs it.
        """
        rows, dependent = factor.r, ~factor.independent
        if dependent.any() and shift.by.any():
            noise = rounding_error(factor, shift, factor.inverse[:, dependent])
            if (noise > NEGLIGIBLE * np.linalg.norm(rows[:, dependent], axis=0)).any():
                rows = factorize(blocks(Matrix.cross).toarray(), blocks, _unmoved(shift))[0].r
        return cls(rows, shift, n, factor)

    def regress(self, columns: Sequence[int]) -> Solution:
        """The regression of y on these columns, in this order. They must include any anchor."""
        places = [*columns, self.rows.shape[1] - 1]
        if self.factor is not None and places == list(range(len(self.rows))):
            return Solution.of(self.factor, self.shift)
        shift = self.shift.take(places)
        return Solution.of(refactor(self.rows[:, places], shift), shift)

    def literal(self) -> CompressedRows:
        """The same rows, with every value taken as exact, however large its offset was."""
        return CompressedRows(self.rows, _unmoved(self.shift), self.n)

    def widened(self, solution: Solution, columns: Sequence[int]) -> Array:
        """The θ of a regression on some columns, with zeros for the others."""
        theta = np.zeros(self.rows.shape[1])
        theta[[*columns, -1]] = solution.theta
        return theta


def stacked(*parts: Array) -> Array:
    """Rows that stand for all of these: the R of Householder's QR, which decides no rank."""
    return np.asarray(np.linalg.qr(np.vstack(parts), mode="r"))


def _unmoved(shift: Shift) -> Shift:
    return shift._replace(by=np.zeros_like(shift.by))
