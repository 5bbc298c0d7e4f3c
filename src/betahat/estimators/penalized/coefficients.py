"""A penalised fit's coefficients at each λ, and the λ that validation picks."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from numbers import Real

import numpy as np
import polars as pl

from betahat.arrays import Array, frozen
from betahat.design.rows import Rows
from betahat.errors import BetahatError, warn
from betahat.estimators.penalized.objective import Objective
from betahat.estimators.penalized.solving import ErrorCurve
from betahat.fit.capabilities import Unavailable
from betahat.fit.distribution import NO_DISTRIBUTION, Distribution
from betahat.formula.design import Design
from betahat.formula.syntax import Node
from betahat.linalg.shift import Shift
from betahat.notes import Note, option
from betahat.results import Result


@dataclass(frozen=True, eq=False, repr=False)
class PathCoefficients(Result):
    """The lasso, the elastic net or ridge regression, at each of a falling sequence of λ.

    Attributes:
        thetas: For each λ, the coefficients of the shifted columns, then −1: see `Solution`.
        scales: The standard deviation of each column of X.
        weights: The weights' column or expression.
        precisions: The same, unless they are frequencies or sampling weights.
        rows: The data; None for a path that was loaded.
    """

    design: Design
    shift: Shift
    objective: Objective
    l1_ratio: float
    lambdas: Array
    thetas: Array
    scales: Array
    n: int
    weights: str | None
    precisions: Node | None
    validation: ErrorCurve | None
    caveats: tuple[Note, ...]
    rows: Rows | None = None

    @property
    def formula(self) -> str:
        return str(self.design.formula)

    @property
    def method(self) -> str:
        return {1.0: "lasso", 0.0: "ridge"}.get(self.l1_ratio, "elastic net")

    @property
    def family(self) -> str:
        return self.objective.model.family.name if self.objective.model else "gaussian"

    @property
    def distribution(self) -> Distribution | Unavailable:
        """The family of the response, where it is modelled through a link."""
        return self.objective.model.distribution() if self.objective.model else NO_DISTRIBUTION

    @property
    def unpenalized(self) -> tuple[str, ...]:
        """The terms that have no penalty."""
        return self.objective.unpenalized

    @property
    def terms(self) -> tuple[str, ...]:
        """The columns of `coefs`. The first is the intercept, which is zero if there is none."""
        return ("Intercept", *self.design.names[self.design.formula.intercept :])

    @cached_property
    def coefs(self) -> Array:
        """Coefficients in the data's units: a row for each λ, a column for each of `terms`."""
        return frozen(self._coefficients(self.thetas))

    @property
    def standardized(self) -> Array:
        """What is penalised: `coefs` without the intercept, per standard deviation."""
        return self.coefs[:, 1:] * self.scales[self.design.formula.intercept :]

    def _coefficients(self, thetas: Array) -> Array:
        if not self.design.formula.intercept:
            return np.insert(thetas[:, :-1], 0, 0, axis=1)
        coefficients = thetas[:, :-1] + 0.0  # adding zero drops the sign of -0.0
        coefficients[:, 0] -= thetas @ self.shift.by
        return coefficients

    @cached_property
    def table(self) -> pl.DataFrame:  # type: ignore[override]
        """`lambda, nonzero`, then `cv_mse` or for a family `cv_deviance`, and `cv_std_error`.

        The last two are null without validation.
        """
        _, loss, std_error = self.validation or (None, None, None)
        errors = {f"cv_{self.objective.loss}": loss, "cv_std_error": std_error}
        return pl.DataFrame(
            {"lambda": self.lambdas, "nonzero": np.count_nonzero(self.coefs[:, 1:], axis=1)}
            | errors,
            schema_overrides=dict.fromkeys(errors, pl.Float64),
        )

    @cached_property
    def choices(self) -> dict[str, int]:
        """The places on the path that validation picks, under "min" and "1se"."""
        if self.validation is None:
            return {}
        _, loss, std_error = self.validation
        best = int(loss.argmin())
        return {"min": best, "1se": int((loss <= loss[best] + std_error[best]).argmax())}

    @property
    def lambda_min(self) -> float | None:
        """The λ with the least validation error; None without validation."""
        return float(self.lambdas[self.choices["min"]]) if self.choices else None

    @property
    def lambda_1se(self) -> float | None:
        """The largest λ whose error is within one standard error of the least."""
        return float(self.lambdas[self.choices["1se"]]) if self.choices else None

    @cached_property
    def notes(self) -> tuple[Note, ...]:  # type: ignore[override]
        notes = list(self.caveats)
        if self.validation and len(self.lambdas) > 1:
            best, (_, loss, std_error) = self.choices["min"], self.validation
            if not (self.unpenalized or self.coefs[self.choices["1se"], 1:].any()):
                text = (
                    "A model with no predictors validates within one standard error of the best, "
                    "so these columns show little power to predict."
                )
                notes.append(Note("little_signal", text))
            elif best == 0 and not (self.unpenalized and self.l1_ratio):
                remedy = "Try larger " + option("lambdas") + " too."
                notes.append(Note("path_too_short", "The largest λ validates best.", remedy))
            elif (
                best == len(loss) - 1
                and self.lambdas[-1]
                and loss[-2] - loss[-1] > std_error[-1] / 20
            ):
                text = "The error is still falling at the smallest λ."
                notes.append(Note("path_too_short", text, "Try smaller " + option("lambdas") + "."))
        return tuple(notes)

    def coef_at(self, at: str | float = "min") -> dict[str, float]:
        """The coefficients by name, at "min", "1se" or any λ."""
        theta, inexact = self.solution(self.penalty(at))
        for note in inexact:
            warn(note)
        values = self._coefficients(theta[None])[0]
        return dict(zip(self.terms, values.tolist(), strict=True))

    def penalty(self, at: str | float) -> float:
        """The λ that "min", "1se" or a number stands for."""
        if isinstance(at, str) and at in ("min", "1se"):
            if not self.choices and len(self.lambdas) > 1:
                raise BetahatError(
                    "This path was not validated, so no λ is best. Give one, such as "
                    f"{self.lambdas[-1]:g}, or fit again with `folds`."
                )
            at = float(self.lambdas[self.choices.get(at, 0)])
        if isinstance(at, bool) or not isinstance(at, Real) or not 0 <= float(at) < math.inf:
            raise BetahatError(f'Choose λ with "min", "1se" or a number of 0 or more, not {at!r}.')
        return float(at)

    def solution(self, penalty: float) -> tuple[Array, tuple[Note, ...]]:
        """θ at any λ, and a note if that is not exact."""
        if (same := np.abs(self.lambdas - penalty) <= 1e-12 * penalty).any():
            return self.thetas[same.argmax()], ()
        if self.rows is not None:
            paths = self.objective.paths(self.rows, None)
            thetas, _ = paths.solve(np.array([penalty]), self.l1_ratio)
            return thetas[0], ()
        if not self.lambdas[-1] < penalty < self.lambdas[0]:
            raise BetahatError(
                f"The saved path runs from λ = {self.lambdas[0]:g} to {self.lambdas[-1]:g}. "
                f"Choose within that, or fit again with {penalty:g} among `lambdas`."
            )
        note = f"λ = {penalty:g} is not on the saved path, so its neighbours were interpolated."
        return self.interpolated(self.thetas, penalty), (Note("interpolated", note),)

    def interpolated(self, values: Array, penalty: float) -> Array:
        """A row of `values` for this λ, along a straight line between those of its neighbours."""
        place = float(np.interp(-penalty, -self.lambdas, np.arange(len(self.lambdas))))
        before, share = int(place), place % 1
        return values[before] + share * (values[math.ceil(place)] - values[before])
