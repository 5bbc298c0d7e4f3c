"""A penalised fit, and its predictions."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, cast

import numpy as np

from betahat.arrays import Array, frozen
from betahat.data.opening import Data
from betahat.data.saved import write_document
from betahat.data.write import PathLike, check_not_input
from betahat.design.batch import Batch
from betahat.display import Section
from betahat.errors import BetahatError
from betahat.estimators.glm.model import observations
from betahat.estimators.penalized.coefficients import PathCoefficients
from betahat.estimators.penalized.smearing import SmearingGroups
from betahat.estimators.penalized.summary import summary
from betahat.fit.capabilities import Unavailable
from betahat.fit.equation import Equation
from betahat.fit.links import Link
from betahat.fit.predict import predict
from betahat.fit.scales import response_link
from betahat.fit.smearing import Smearing
from betahat.fit.storage import design_to_saved
from betahat.fit.support import Extent, Support
from betahat.formula.design import Design
from betahat.notes import command, option
from betahat.results import Titled
from betahat.wording import amount

MOST_PENALIZED_COLUMNS = 100_000
MOST_COEFFICIENTS = 2**27


@dataclass(frozen=True, eq=False, repr=False)
class PathPrediction(Titled):
    """A row for each row given: `estimate, extrapolation`. `penalty` is the λ that was used."""

    penalty: float
    scale: str


@dataclass(frozen=True, eq=False, repr=False)
class PenaltyPath(PathCoefficients):
    """The lasso, the elastic net or ridge regression, with the means to predict and be saved.

    Attributes:
        saved_ranges, saved_smearing, saved_groups: What `predict` needs of rows that are gone.
    """

    inference: ClassVar[Unavailable] = Unavailable(
        "estimates with standard errors",
        "those of a penalised fit are biased by design, by an unknown amount",
        "Use its own `predict` and `table`, or fit the model without a penalty.",
    )

    saved_ranges: Array | None = None
    saved_smearing: Array | None = None
    saved_groups: SmearingGroups | None = None

    @cached_property
    def ranges(self) -> Array:
        """The least and greatest value of each numeric predictor, in the formula's order."""
        if self.rows is None:
            return np.asarray(self.saved_ranges)
        names = ranged_predictors(self.design)

        def measure(batch: Batch) -> Array:
            values = np.array([batch.column(name) for name in names], float)
            values = values.reshape(len(names), batch.n)
            ends = [np.fmin.reduce(side, axis=1, initial=np.inf) for side in (values, -values)]
            return np.column_stack(ends)

        least: Array = self.rows.reduce(measure, lambda a, b: np.minimum(a, b))
        return frozen(least * [1, -1])

    @cached_property
    def link(self) -> Link:
        """The way from the linear predictor to the response's own scale."""
        return self.objective.model.link if self.objective.model else response_link(self.design)

    @cached_property
    def smearing_groups(self) -> SmearingGroups:
        """Chosen once for the whole path, at the best λ or else the least."""
        if self.saved_groups or self.rows is None:
            return cast(SmearingGroups, self.saved_groups)
        theta = self.thetas[self.choices.get("min", -1)]
        return SmearingGroups.of(self.rows, self.link, theta, ranged_predictors(self.design))

    def smearing(self, thetas: Array) -> Array:
        """See `SmearingGroups.means`."""
        if not self.link.smeared or self.rows is None:
            return np.empty((len(thetas), 0))
        return self.smearing_groups.means(self.rows, self.link, thetas)

    def predict(
        self,
        new: Data = None,
        *,
        at: str | float = "min",
        scale: str | None = None,
        keep: str | Sequence[str] | None = None,
        subset: str | None = None,
        output: PathLike | None = None,
        interval: str | None = None,
        level: float = 0.95,
    ) -> PathPrediction:
        """Predict the response, for `new` rows or the path's own.

        Args:
            at: "min", "1se" or a λ. One that is not on the path is solved for, or interpolated
                if the path was loaded.
            interval: A penalised fit has no intervals, and refuses a request for one.
            level: Unused, for the same reason.

        The other arguments are those of `Fit.predict`. `extrapolation` marks a row with a value
        outside the data's range, in a column that has a part in the prediction.
        """
        if interval is not None:
            raise BetahatError(
                "A penalised fit has no intervals: its estimates are biased by design, by an "
                "unknown amount. Leave out "
                + option("interval")
                + ", or use "
                + command("lm")
                + "."
            )
        penalty = self.penalty(at)
        found = predict(self.prediction_equation(penalty), new, scale, keep, subset, output)
        title = f"{found.title}, by {self.method} at λ = {amount(penalty)}"
        return PathPrediction(title, found.table, found.notes, penalty, found.scale)

    def prediction_equation(self, at: str | float = "min") -> Equation:
        """What `predict` and `score` work from, at "min", "1se" or any λ."""
        theta, inexact = self.solution(penalty := self.penalty(at))
        unobserved, origin = self.design.formula._replace(response=None), self.shift.by[-1]
        return Equation(
            design=self.design,
            shift=self.shift,
            link=self.link,
            distribution=self.distribution,
            rows=self.rows,
            linear_predictor=lambda _, batch: observations(unobserved, batch).eta(theta) + origin,
            find_smearing=partial(self._smearing_at, penalty, theta),
            find_support=partial(self._support, theta),
            precisions=self.precisions,
            inference=self.inference,
            notes=inexact,
        )

    def _support(self, theta: Array) -> Support:
        """The ranges of the columns that have a part in the prediction. Leverage is not checked."""
        used = {
            name
            for term in self.design.terms
            if theta[term.columns.start : term.columns.stop].any()
            for node in term.variables
            for name in node.columns()
        }
        pairs = zip(ranged_predictors(self.design), self.ranges.tolist(), strict=True)
        extents = {
            name: Extent(low, high, math.nan, math.nan)
            for name, (low, high) in pairs
            if name in used
        }
        return Support(extents, math.inf, ())

    def _smearing_at(self, penalty: float, theta: Array) -> Smearing:
        if self.saved_smearing is None:
            return self.smearing_groups.with_means(self.smearing(theta[None])[0])
        if not self.saved_smearing.size:
            raise BetahatError(
                f"A mean of `{self.link.name}` needs the residuals. Fit the path again."
            )
        return self.smearing_groups.with_means(self.interpolated(self.saved_smearing, penalty))

    def save(self, path: PathLike) -> None:
        """Write the whole path as JSON, without its rows. `load` reads it back."""
        check_not_input(path, self.rows.source.files if self.rows else ())
        used = np.flatnonzero(self.thetas[:, :-1].any(axis=0))
        curve = "description", self.objective.loss, "std_error"
        fields = {
            "design": design_to_saved(self.design),
            "family": self.family,
            "link": self.objective.model and self.link.function,
            "unpenalized": self.unpenalized,
            "l1_ratio": self.l1_ratio,
            "n": self.n,
            "weights": self.weights,
            "precisions": self.precisions and self.precisions.code,
            "notes": self.caveats,
            "lambdas": self.lambdas,
            "validation": self.validation and dict(zip(curve, self.validation, strict=True)),
            "shift": self.shift.by,
            "scales": self.scales,
            "used": used,
            "thetas": self.thetas[:, used],
            "ranges": self.ranges,
            "smearing": self.smearing(self.thetas) if self.rows else self.saved_smearing,
            "smearing_groups": self.smearing_groups._asdict() if self.link.smeared else None,
        }
        write_document(path, "penalized", fields)

    def sections(self) -> Iterator[Section]:
        return summary(self)

    def _values(self) -> dict[str, Any]:
        names = ("formula", "method", "family", "l1_ratio", "unpenalized", "n")
        found = ("lambda_min", "lambda_1se", "terms", "coefs")
        return {name: getattr(self, name) for name in (*names, *found)}


def ranged_predictors(design: Design) -> list[str]:
    """The predictors that have a range."""
    return [name for name in design.predictors if design.kinds[name] != "text"]
