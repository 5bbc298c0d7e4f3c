"""Fits to some of a model's columns, as searches and penalised fits need them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Array, Mask
from betahat.data.parallel import add
from betahat.design.rows import Rows
from betahat.estimators.glm.families import Family
from betahat.estimators.glm.model import GLMSpec, Observations, observations, passes_over
from betahat.estimators.glm.newton import GLMProblem
from betahat.estimators.glm.response import saturated_loglik, scan_response
from betahat.estimators.glm.solve import solve

# Rows that fill no more than this are made once, and not again in every pass.
_MOST_HELD_CELLS, _MOST_HELD_FROM_FILE = 2**23, 2**25


def worth_holding(rows: Rows, n: int) -> bool:
    """Whether n of these rows may be kept in memory, for work that takes very many passes."""
    most = _MOST_HELD_CELLS if rows.source.in_memory else _MOST_HELD_FROM_FILE
    return n * (rows.design.dense_width + 2 * len(rows.design.levels) + 4) <= most


class Submodel(NamedTuple):
    """A maximum of the likelihood or, under separation, its limit.

    Attributes:
        theta: The finite coefficients among all the shifted columns, and then −1.
        kept: Whether each of its own columns has one.
        rank: The number of its coefficients, with any that are infinite.
        loglik: NaN if the family has none.
    """

    theta: Array
    kept: Mask
    rank: int
    deviance: float
    loglik: float
    dispersion: float
    separated: bool


class Submodels:
    """The submodels of some rows. Making it checks the response, in a pass.

    Attributes:
        extreme: If every row has the least possible response, or the greatest, that value.
    """

    def __init__(self, rows: Rows, model: GLMSpec) -> None:
        self.rows, self.model, self.response = rows, model, scan_response(rows, model.family)
        self.row_counts, mean = self.response.counts, self.response.mean
        self.n = self.row_counts.used
        self.extreme = mean if model.family.edge(np.array([mean])).any() else None
        self._saturated: dict[Family, float] = {}
        self._held: list[Observations] | None = None

    def _pass(self, measure: Callable[[Observations], Any]) -> Any:
        if not worth_holding(self.rows, self.n):
            return passes_over(self.rows)(measure)
        if self._held is None:
            formula = self.rows.design.formula
            self._held = list(self.rows.map(lambda batch: observations(formula, batch)))
        return reduce(add, map(measure, self._held))

    def fit(self, columns: Sequence[int], start: Array | None = None) -> Submodel:
        """The fit to these columns, in order. `start` is the θ of a model that lies within it.

        It raises `CompletelySeparated` if no estimate is finite, and otherwise `BetahatError` if
        the fit does not converge.
        """
        whole, n = self.rows.shift, self.n
        places = np.array([*columns, len(whole.by) - 1])

        def passes(measure: Callable[[Observations], Any]) -> Any:
            return self._pass(
                lambda rows: measure(rows._replace(matrix=rows.matrix.columns(places)))
            )

        problem = GLMProblem(self.model, passes, whole.take(places))
        found = solve(problem, None if start is None else start[places])
        family, point, solution = found.model.family, found.point, found.solution
        theta = np.zeros(len(whole.by))
        theta[places] = solution.theta
        rank = found.separations[0].before.rank if found.separations else solution.rank
        if family not in self._saturated:
            measure = partial(saturated_loglik, self.rows, family)
            self._saturated[family] = self.rows.without_x().reduce(measure)
        loglik = family.loglik(point.deviance, self._saturated[family], n, self.response.weight)
        estimated = point.pearson / (n - rank) if n > rank else math.nan
        dispersion = 1.0 if family.known_dispersion else estimated
        separated = bool(found.separations)
        return Submodel(theta, solution.kept, rank, point.deviance, loglik, dispersion, separated)
