"""A fitted model."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import polars as pl

from betahat.arrays import Array, frozen
from betahat.display import Section
from betahat.errors import BetahatError, suggestion
from betahat.formula.design import Design
from betahat.formula.syntax import Node
from betahat.formula.terms import updated
from betahat.linalg.solution import Solution
from betahat.model.batch import Batch
from betahat.model.combination import Combinations
from betahat.model.covariances.covariance import Covariance
from betahat.model.rows import Rows
from betahat.results import Result, Test, f_test

if TYPE_CHECKING:
    from betahat.data.opening import Data
    from betahat.data.write import PathLike
    from betahat.model.predict import Prediction
    from betahat.model.support import Support


class Recipe(NamedTuple):
    """The function that made a fit and its options, so that it can be made again."""

    fitter: Callable[..., Fit]
    options: Mapping[str, Any]


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Result):
    """The estimates of a linear model. Everything else is a function of one.

    Attributes:
        design: How the data's columns become those of X.
        solution: The factor and the coefficients.
        covariance: The covariance that every test and interval uses.
        n: The number of rows used.
        constant: The constant's direction in the orthonormal basis; None if X does not span it.
        method: How it was fitted, in words.
        weights: The weights' column or expression.
        log_weights: The log-determinant of the errors' inverse scale: Σ log wᵢ under weights.
        level: The confidence level of `table`.
        caveats: The notes that were made while fitting.
        rows: The data; None for a fit that was loaded.
        recipe: How to fit it again.
        saved_support: For a fit without rows, what `predict` needs to know of them.
        subset: The condition that chose its rows.
    """

    model: ClassVar[str] = "lm"

    design: Design
    solution: Solution
    covariance: Covariance
    n: int
    constant: Array | None
    method: str = "least squares"
    weights: Node | None = None
    log_weights: float = 0.0
    level: float = 0.95
    caveats: tuple[str, ...] = ()
    rows: Rows | None = None
    recipe: Recipe | None = None
    saved_support: Support | None = None
    subset: str | None = None

    @property
    def formula(self) -> str:
        """The formula, with every term written out."""
        return str(self.design.formula)

    @property
    def options(self) -> Mapping[str, Any]:
        """The options that it was fitted with; none for a fit that was loaded."""
        return self.recipe.options if self.recipe else {}

    @property
    def coefficients(self) -> Combinations:
        """The coefficients as linear functions. An aliased one counts as not estimable."""
        solution = self.solution
        loadings, kept = solution.loadings, solution.kept
        return Combinations(np.where(kept, solution.beta, np.nan), loadings, kept, self.covariance)

    def combine(self, rows: Array) -> Combinations:
        """The linear functions that shifted rows of [X y] stand for: see `Solution`."""
        return Combinations.of(rows, self.solution, self.covariance)

    def constrain(self, k: Array, m: Array | float = 0.0) -> Combinations:
        """The linear functions Kβ − m."""
        rows = np.column_stack([k, np.broadcast_to(m, len(k))])
        return self.combine(self.solution.shift.rows(rows))

    @cached_property
    def table(self) -> pl.DataFrame:  # type: ignore[override]
        """The coefficients, with their tests and confidence intervals."""
        return self.coefficients.table(self.design.names, self.level)

    @property
    def coef(self) -> dict[str, float]:
        """The coefficients by name, with NaN for an aliased one."""
        values = np.where(self.solution.kept, self.solution.beta, np.nan)
        return dict(zip(self.design.names, values.tolist(), strict=True))

    @cached_property
    def vcov(self) -> Array:
        """The coefficients' covariance, for display: xᵀVx can lose every digit to cancellation."""
        return frozen(self.coefficients.vcov)

    @property
    def aliased(self) -> tuple[str, ...]:
        """The columns that depend on earlier ones, and so have no estimate."""
        return tuple(self.design.names[place] for place in np.flatnonzero(~self.solution.kept))

    @property
    def rank(self) -> int:
        """The number of coefficients estimated."""
        return self.solution.rank

    @property
    def df_resid(self) -> int:
        """n − k, for k coefficients estimated."""
        return self.n - self.rank

    @property
    def df_model(self) -> int:
        """The coefficients estimated besides a constant."""
        return self.rank - (self.constant is not None)

    @property
    def rss(self) -> float:
        """The residual sum of squares, weighted if the fit is."""
        return self.solution.rss

    @property
    def sigma(self) -> float:
        """The residual standard deviation, √(RSS/(n − k))."""
        return math.sqrt(self.rss / self.df_resid) if self.df_resid else math.nan

    @cached_property
    def explained(self) -> Array:
        """The fitted values about their mean (or zero, without a constant), in the basis."""
        effects, constant = self.solution.coordinates[:, -1], self.constant
        if constant is None:
            return effects
        return effects - constant * (constant @ effects) if self.df_model else 0 * effects

    @property
    def constant_response(self) -> bool:
        """Whether the response varies by no more than rounding error."""
        return self.solution.perfect and self.solution.is_noise(self.explained @ self.explained)

    @property
    def r2(self) -> float:
        """The share of the response's variation, less any offset's, that the terms explain."""
        explained = float(self.explained @ self.explained)
        return math.nan if self.constant_response else explained / (explained + self.rss)

    @property
    def adj_r2(self) -> float:
        """1 − (1 − R²)(n − 1)/(n − k), with n in place of n − 1 if there is no constant."""
        if not self.df_resid:
            return math.nan
        return 1 - (1 - self.r2) * (self.df_model + self.df_resid) / self.df_resid

    @property
    def loglik(self) -> float:
        """The normal log-likelihood at its maximum."""
        if not self.rss:
            return math.inf
        return (self.log_weights - self.n * (math.log(2 * math.pi * self.rss / self.n) + 1)) / 2

    @property
    def parameters(self) -> int:
        """What the information criteria count: the coefficients and σ."""
        return self.rank + 1

    @property
    def aic(self) -> float:
        """Akaike's criterion, as R's `AIC()`."""
        return -2 * self.loglik + 2 * self.parameters

    @property
    def bic(self) -> float:
        """Schwarz's criterion, as R's `BIC()`."""
        return -2 * self.loglik + math.log(self.n) * self.parameters

    @cached_property
    def f_test(self) -> Test:
        """The test that every coefficient but the constant is zero, under the fit's covariance."""
        statistic, df_denom = math.nan, self.covariance.df
        if self.df_model and self.df_resid and not self.constant_response:
            directions = _beside(self.constant, self.rank)
            statistic, df_denom = self.covariance.wald(directions, directions @ self.explained)
        return f_test("Overall test", statistic, self.df_model, df_denom)

    @cached_property
    def residuals(self) -> Array:
        """y − ŷ for every row of the input, with NaN for a row that was not used."""
        theta = -self.solution.theta
        return self.require_rows("`residuals`").per_row(lambda batch: batch.matrix.dot(theta))

    @cached_property
    def fitted(self) -> Array:
        """ŷ for every row of the input, with NaN for a row that was not used."""
        rows, theta = self.require_rows("`fitted`"), self.solution.theta
        return rows.per_row(lambda batch: rows.response(batch) + batch.matrix.dot(theta))

    @cached_property
    def support(self) -> Support:
        """Where the data lie: ranges, means and the largest leverage."""
        from betahat.model.support import measure_support

        return self.saved_support or measure_support(self)

    @cached_property
    def notes(self) -> tuple[str, ...]:  # type: ignore[override]
        """Sentences on anything that needs a look. A clean fit has none."""
        from betahat.model.notes import puzzles

        return (*self.caveats, *puzzles(self))

    def require_rows(self, purpose: str) -> Rows:
        """The fit's rows, or an error that says that `purpose` needs them."""
        if self.rows is None:
            raise BetahatError(
                f"{purpose} needs the data, and this fit has only its estimates. "
                "Fit the model to the data again."
            )
        return self.rows

    @property
    def error_inputs(self) -> tuple[Node, ...]:
        """What `error_variance` reads from a row."""
        return (self.weights,) if self.weights else ()

    def error_variance(self, batch: Batch, mean: Array) -> Array | float:
        """The variance of one new observation at each row of a batch: σ²/w."""
        if self.weights is None:
            return self.sigma**2
        weights = batch.frame.values[self.weights.code]
        if (weights < 0).any():
            row = batch.positions()[weights.argmin()] + 1
            raise BetahatError(f"The weight `{self.weights.label}` is negative in row {row}.")
        with np.errstate(divide="ignore"):
            return np.asarray(self.sigma**2 / weights)

    def details(self) -> Iterator[str]:
        """What a kind of fit adds to the summary, line by line."""
        return iter(())

    def predict(
        self,
        new: Data = None,
        *,
        interval: str | None = None,
        level: float = 0.95,
        scale: str = "model",
        keep: str | Sequence[str] | None = None,
        subset: str | None = None,
        output: PathLike | None = None,
    ) -> Prediction:
        """Predict the response, for `new` rows or the fit's own.

        Args:
            new: A file, a table, or a dict such as `{"TV": [100, 150], "radio": 20}`.
            interval: "confidence" for the mean, or "prediction" for one new observation.
            level: The interval's confidence level.
            scale: For a transformed response, "model" or "response".
            keep: Columns of the data to carry along, such as an ID.
            subset: A condition on the new rows. The others get NaN.
            output: A CSV, TSV, Parquet or Arrow file to stream the rows to.
        """
        from betahat.model.predict import predict

        return predict(self, new, interval, level, scale, keep, subset, output)

    def update(self, formula: str | None = None, **options: Any) -> Fit:
        """Fit again with changes. In `formula`, `.` is the same side as it stands: ". ~ . + age".

        Any option of the function that made the fit may be given, and `data`.
        """
        if self.recipe is None:
            raise BetahatError("This fit has only its estimates. Fit the model to the data again.")
        data = options.pop("data") if "data" in options else self.require_rows("`update`").source
        known = inspect.signature(self.recipe.fitter).parameters
        if unknown := [name for name in options if name not in known]:
            hint = suggestion(unknown[0], self.recipe.options)
            raise BetahatError(f"This kind of fit has no option `{unknown[0]}`. {hint}")
        old = self.design.formula
        new = old._replace(cautions=()) if formula is None else updated(old, formula)
        return self.recipe.fitter(new, data, **_changed(self.recipe.options, options))

    def save(self, path: PathLike) -> None:
        """Write the fit as JSON, without its rows. `load` reads it back."""
        from betahat.model.storage import save

        save(self, path)

    def to_saved(self) -> dict[str, Any]:
        """The fields that `save` writes."""
        from betahat.model.storage import fit_to_saved

        return fit_to_saved(self)

    def sections(self) -> Iterator[Section]:
        from betahat.model.summary import summary

        return summary(self)

    def _values(self) -> dict[str, Any]:
        names = ("formula", "method", "n", "df_resid", "sigma", "rss", "r2", "adj_r2", "loglik")
        values = {name: getattr(self, name) for name in (*names, "aic", "bic", "f_test", "aliased")}
        return values | {"cov": self.covariance.name, "level": self.level}


def check_fit(fit: object, function: str) -> None:
    """Refuse anything but a `Fit`."""
    if not isinstance(fit, Fit):
        raise BetahatError(
            f"`{function}` takes a fit, such as `lm` gives, not a {type(fit).__name__}."
        )


def _beside(unit: Array | None, size: int) -> Array:
    """Orthonormal rows that span everything at right angles to `unit`, by one reflection."""
    if unit is None:
        return np.eye(size)
    normal = unit.copy()
    normal[0] += math.copysign(1, unit[0])
    return np.eye(size)[1:] - np.outer(normal[1:] / abs(normal[0]), normal)


def _changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """The options for a refit. Asking for another covariance sets the old one's options aside."""
    cov = str(new.get("cov")).upper()
    stale = {"cov"} if "cluster" in new and not (new["cluster"] and old.get("cluster")) else set()
    if "cov" in new and not cov.startswith("CR"):
        stale.add("cluster")
    if str(old.get("cov")).upper() == "HAC" and cov != "HAC" and {"cov", "cluster"} & set(new):
        stale |= {"lags"} if old.get("correlation") else {"lags", "time"}
    return {name: value for name, value in old.items() if name not in stale} | dict(new)
