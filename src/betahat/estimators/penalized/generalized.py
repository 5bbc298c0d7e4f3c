"""A penalised generalised linear model: its null model, and the paths of its training sets."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from betahat.arrays import Array, Indices
from betahat.data.parallel import single_threaded_blas, thread_map
from betahat.design.folds import Folds
from betahat.design.rows import Rows
from betahat.errors import BetahatError, CompletelySeparated
from betahat.estimators.glm.model import GLMSpec
from betahat.estimators.glm.submodels import Submodels
from betahat.estimators.penalized.derivatives import table_of
from betahat.estimators.penalized.proximal import ProximalPath, Query, TrainingSet
from betahat.estimators.penalized.solving import ErrorCurve, shared_progress
from betahat.estimators.penalized.training import FoldMoments
from betahat.linalg.elastic import ConvergenceError
from betahat.linalg.standardized import Scaling
from betahat.notes import option
from betahat.wording import amount

# A path's last step is this short, and what it leaves is shorter still. A fold's coefficients are
# not reported, and serve only its validation error.
_TOLERANCE, _FOLD_TOLERANCE = 1e-8, 1e-5


class GeneralizedPaths:
    """The paths of all the rows and of each training set. It is used as `LeastSquaresPaths` is."""

    def __init__(self, rows: Rows, folds: Folds | None, free: Indices, model: GLMSpec) -> None:
        self._folds, self._submodels = folds, Submodels(rows, model)
        self.row_counts = self._submodels.response.counts
        self._table = table_of(rows, folds, model, self.row_counts.used)
        self._moments = FoldMoments.of(rows, folds, free)
        self.scaling, weight = self._moments.without(-1)
        scaling = _uncentred(self.scaling)
        self._null = self._null_theta(rows, scaling.free)
        (first,) = self._table.answer([Query(np.append(self._null[:-1], 0), -1, full=True)])
        if first.quadratic is None or np.isinf(first.deviance):
            raise BetahatError(
                f"With no intercept and no coefficients, the {model.link.function} link gives "
                "impossible means. Keep the intercept."
            )
        quadratic = first.quadratic(scaling)
        quadratic.expand(self._null[:-1] * scaling.scales, first.slope)
        self.curvature = quadratic.total / weight
        # Just above it, so that rounding lets no column enter at the first λ.
        self.lambda_max = quadratic.problem.lambda_max() * self.curvature * (1 + 1e-10)

    def _null_theta(self, rows: Rows, free: Indices) -> Array:
        """The fit of the columns that have no penalty, which must be finite."""
        if not free.size:
            return np.zeros(len(rows.shift.by))
        response, family = self._submodels.response, self._submodels.model.family
        if family.edge(np.array([response.mean])).any():
            raise BetahatError(
                f"`{rows.design.response}` is {response.mean:g} in every row used, so there is "
                "nothing to predict. Check the response and " + option("subset") + "."
            )
        remedy = "Leave them out of " + option("unpenalized") + ", or merge rare levels."
        return self._finite(free.tolist(), "The terms without a penalty", remedy)

    def _finite(self, columns: Sequence[int], subject: str, remedy: str) -> Array:
        try:
            found = self._submodels.fit(columns)
        except CompletelySeparated:
            found = None
        if found is None or found.separated:
            raise BetahatError(
                f"{subject} predict some outcomes perfectly (separation), so their coefficients "
                "are infinite. " + remedy
            )
        return found.theta

    def _training_set(self, fold: int) -> TrainingSet:
        scaling, weight = self._moments.without(fold)
        return TrainingSet(fold, _uncentred(scaling), weight)

    def solve(self, penalties: Array, l1_ratio: float) -> tuple[Array, ErrorCurve | None]:
        """θ at each λ and, with folds, its validation."""
        if not penalties[-1]:
            every = range(len(self._null) - 1)
            self._finite(every, "At λ = 0, the terms", "Use " + option("lambdas") + " above 0.")
        table, folds = self._table, range(-1, self._folds.count if self._folds else 0)
        groups = [folds[k : k + table.together] for k in range(0, len(folds), table.together)]
        with shared_progress(len(penalties) * len(folds)) as advance, single_threaded_blas():

            def run(group: range) -> list[Array]:
                thetas = self._side_by_side(group, penalties, l1_ratio, advance)
                whole = [thetas.pop(-1)] if -1 in thetas else []
                for each in thetas.values():
                    each[:, -1] = 0
                return [*whole, *(table.held_out(thetas) if thetas else ())]

            found = (map if table.threaded else thread_map)(run, groups)
            thetas, *deviances = (each for group in found for each in group)
        return thetas, ErrorCurve.of(self._folds, deviances, self._moments.weights)

    @np.errstate(over="ignore", invalid="ignore")  # a step that overflows is taken back
    def _side_by_side(
        self, folds: range, penalties: Array, l1_ratio: float, advance: Callable[[float], None]
    ) -> dict[int, Array]:
        """The θs of the paths without each of these folds, whose queries share the passes."""
        paths = {
            fold: ProximalPath(
                self._training_set(fold),
                l1_ratio,
                _TOLERANCE if fold < 0 else _FOLD_TOLERANCE,
                advance,
            ).thetas(self._null, penalties)
            for fold in folds
        }
        queries, thetas = [next(path) for path in paths.values()], {}
        while queries:
            asked, queries = queries, []
            for query, answer in zip(asked, self._table.answer(asked), strict=True):
                try:
                    queries.append(paths[query.fold].send(answer))
                except StopIteration as end:
                    thetas[query.fold] = end.value
                except ConvergenceError as error:
                    raise self._not_converged(error.args[0]) from None
        return {fold: thetas[fold] for fold in folds}

    def _not_converged(self, penalty: float) -> BetahatError:
        family, link = self._submodels.model
        safe = "logit" if "logit" in family.links else "log"
        other = "" if link.function == safe else ", or " + option("link", safe)
        return BetahatError(
            f"The fit did not converge at λ = {amount(penalty)}. Use larger "
            + option("lambdas")
            + other
            + "."
        )


def _uncentred(scaling: Scaling) -> Scaling:
    """The working weights move the columns' means, so the intercept is one more free column."""
    factor, free = scaling.factor.copy(), scaling.free
    if scaling.intercept:
        factor[0], free = 1, np.insert(free, 0, 0)
    diagonal = np.maximum(scaling.diagonal, factor > 0)
    return Scaling(np.zeros(len(scaling.center)), factor, False, diagonal, 1.0, free)
