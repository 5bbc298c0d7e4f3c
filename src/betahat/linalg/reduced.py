"""A few rows that stand for many, and the regression on any of their columns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array
from betahat.linalg.factor import Factor, refactor
from betahat.linalg.shift import Shift
from betahat.linalg.solution import Solution


class Reduced(NamedTuple):
    """Rows with the same cross-products as the n rows of a shifted [X y].

    Attributes:
        rows: The triangular factor or, if there are more columns than rows, the rows themselves.
        factor: The factor, if `rows` is that.
    """

    rows: Array
    shift: Shift
    n: int
    factor: Factor | None = None

    def regress(self, columns: Sequence[int]) -> Solution:
        """The regression of y on these columns, in this order. They must include any anchor."""
        places = [*columns, self.rows.shape[1] - 1]
        if self.factor is not None and places == list(range(len(self.rows))):
            return Solution.of(self.factor, self.shift)
        shift = Shift(self.shift.by[places], self.shift.anchor[places])
        return Solution.of(refactor(self.rows[:, places], shift), shift)

    def widened(self, solution: Solution, columns: Sequence[int]) -> Array:
        """The θ of a regression on some columns, with zeros for the others."""
        theta = np.zeros(self.rows.shape[1])
        theta[[*columns, -1]] = solution.theta
        return theta
