"""A generalised linear model as a step in a search or another estimator, on rows that it has.

Such a step needs no covariance, notes or table, and may have no formula to give `glm`.
`family_model` is the only way in, and nothing that it gives shows how the model is fitted.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Array, Indices, Mask
from betahat.data.source import in_blocks
from betahat.design.batch import Batch
from betahat.design.rows import Rows
from betahat.estimators.glm.families import family_and_link
from betahat.estimators.glm.model import GLMSpec, Observations, observations
from betahat.estimators.glm.newton import GLMProblem
from betahat.estimators.glm.response import sample_size, scan_response
from betahat.estimators.glm.separation import at_limits
from betahat.estimators.glm.solve import Maximum, solve
from betahat.estimators.glm.submodels import Submodel, Submodels
from betahat.fit.links import generalized_link
from betahat.linalg.matrix import Matrix
from betahat.linalg.shift import Shift

__all__ = ["FamilyFit", "FamilyModel", "Predictions", "Submodel", "family_model"]


class Predictions(NamedTuple):
    """For each row η, μ, ∂μ/∂η and V(μ). A `separated` row has μ at its limit, and no slope."""

    eta: Array
    mean: Array
    slope: Array
    variance: Array
    separated: Mask

    @property
    def scale(self) -> Array:
        """The root of the working weight."""
        return np.asarray(self.slope / np.sqrt(self.variance))

    def pearson(self, y: Array) -> Array:
        return np.asarray((y - self.mean) / np.sqrt(self.variance))


class FamilyFit:
    """The estimates of `glm`. Rows are given as [X y], of which y is ignored, and an offset."""

    def __init__(self, maximum: Maximum) -> None:
        self._maximum, self.solution = maximum, maximum.solution

    def eta(self, matrix: Matrix, offset: Any = 0.0) -> Array:
        """The linear predictor, without the infinite part that a separated row has."""
        return np.asarray(matrix.dot(np.append(self._maximum.point.theta[:-1], 0)) + offset)

    def limits(self, matrix: Matrix) -> Array:
        """That part: ±∞ in a separated row, and 0 in any other."""
        return at_limits(0.0, self._maximum.separations, matrix)

    def predict(self, matrix: Matrix, offset: Any) -> Predictions:
        family, link = self._maximum.model
        eta, limits = self.eta(matrix, offset), self.limits(matrix)
        with np.errstate(all="ignore"):
            moments = link.moments(eta)
            mean, slope = moments.value, moments.slope
            variance = np.maximum(family.variance(moments), np.full(len(eta), 1e-300))
            if (separated := limits != 0).any():
                mean, slope = np.where(separated, link.mean(limits), mean), slope * ~separated
        return Predictions(eta, mean, slope, variance, separated)


class FamilyModel:
    """A family and a link, ready to be fitted.

    Attributes:
        distribution: The family, as `prepare` takes it.
        mean_name: What the mean is called, such as "risk".
        edge: −1 and 1 for the least and the greatest possible response, and otherwise 0.
        options: Those that ask `glm` for the same model.
        loss: As `Refit.loss`. A negative binomial's is Poisson's, since θ varies by model.
        extra_parameters: What the information criteria count besides the coefficients.
        without_likelihood: What has no likelihood, where a `loglik` is NaN.
    """

    def __init__(self, model: GLMSpec) -> None:
        self._model, (family, self.link) = model, model
        self.distribution, self.mean_name = family.distribution, model.mean_name
        self.edge, self.loss = family.edge, model.unit_deviance
        self.options = {"family": family.name, "link": self.link.function}
        self.known_dispersion = family.known_dispersion
        self.extra_parameters = family.extra_parameters
        self.without_likelihood = family.without_likelihood

    def __str__(self) -> str:
        return f"{self._model.family.name}, {self.link.function} link"

    def check(self, rows: Rows) -> None:
        """Refuse a response that the family does not allow. It takes a pass."""
        scan_response(rows, self._model.family)

    def submodels(self, rows: Rows) -> Submodels:
        """For many fits to some of the rows' columns. It takes a pass."""
        return Submodels(rows, self._model)

    def fit_rows(
        self, rows: Rows, places: Indices, chosen: Callable[[Batch], Indices | slice]
    ) -> FamilyFit:
        """The fit to the columns of [X y] at `places`, on the `chosen` rows of each batch."""

        def of(batch: Batch) -> Observations:
            found = observations(rows.design.formula, batch)
            return found._replace(matrix=batch.matrix.columns(places)).take(chosen(batch))

        def passes(measure: Callable[[Observations], Any]) -> Any:
            return rows.reduce(lambda batch: measure(of(batch)))

        return FamilyFit(solve(GLMProblem(self._model, passes, rows.shift.take(places))))

    def fit_matrix(self, matrix: Matrix, shift: Shift, y: Array, offset: Any = 0.0) -> FamilyFit:
        """The fit to rows in memory, with `y` in place of the matrix's last column."""
        rows, n = Observations(matrix, y, offset, 1.0), matrix.n

        def passes(measure: Callable[[Observations], Any]) -> Any:
            return in_blocks(lambda at: measure(rows.take(at)), n, len(matrix.dense))

        stride = n // sample_size(matrix.width)
        sample = rows.take(np.arange(0, n, stride)) if stride > 3 else None
        shift = shift._replace(by=np.append(shift.by[:-1], 0))
        return FamilyFit(solve(GLMProblem(self._model, passes, shift), sample=sample))


def family_model(family: str | None, link: str | None) -> FamilyModel | None:
    """The model that these options name, or None if that is least squares."""
    found, link = family_and_link("gaussian" if family is None else family, link)
    if (found.name, link) == ("gaussian", "identity"):
        return None
    return FamilyModel(GLMSpec(found, generalized_link(link, "the response")))
