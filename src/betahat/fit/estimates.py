"""What every fit has, and the capabilities that it may offer besides."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import polars as pl

from betahat.arrays import Array, frozen
from betahat.covariance.covariance import Covariance
from betahat.covariance.scores import Scores
from betahat.covariance.spec import Dependence
from betahat.design.batch import Batch
from betahat.design.rows import Rows
from betahat.design.weights import PRECISION, WeightType
from betahat.display import Section
from betahat.errors import BetahatError
from betahat.fit import capabilities
from betahat.fit.absorbed import Absorbed
from betahat.fit.aliasing import arbitrary
from betahat.fit.capabilities import (
    Deviance,
    Discounts,
    GroupEffects,
    KnownGroups,
    LeastSquares,
    Refit,
    Residuals,
    Unavailable,
    require,
)
from betahat.fit.combination import Combinations
from betahat.fit.diagnosis import Diagnosis
from betahat.fit.distribution import NO_DISTRIBUTION, Distribution
from betahat.fit.likelihood import Likelihood
from betahat.fit.links import Link
from betahat.fit.multilevel import NOT_MULTILEVEL, Multilevel
from betahat.fit.scales import response_link
from betahat.fit.smearing import Smearing, normal_smearing
from betahat.fit.spread import SmearingInputs
from betahat.fit.support import Support, measure_support
from betahat.formula.design import Design
from betahat.formula.syntax import Node
from betahat.linalg.matrix import Matrix
from betahat.linalg.solution import Solution
from betahat.notes import Note, option
from betahat.results import Result, Test, f_test


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Estimates(Result):
    """A model's coefficients and their covariance.

    A subclass offers a capability, such as `scores` or `likelihood`, by overriding it. Until it
    does, whatever needs that capability refuses it. Any fit to data has `factor`, `unrounded` and
    `ranges`.

    Attributes:
        design: How the data's columns become those of X.
        solution: The coefficients, and the triangular factor of their information.
        covariance: The covariance, with its degrees of freedom, that every test and interval uses.
        n: The number of rows used.
        constant: The constant's direction in the orthonormal basis; None if X does not span it.
        method: How it was fitted, in words.
        weights: The weights' column or expression, unless they are frequencies.
        frequencies: Those. The `rows` are repeated by them, so the fit is otherwise unweighted.
        mean_weight: The mean of the `weights`.
        weight_type: What the weights stand for.
        log_weights: The log-determinant of the errors' inverse scale: Σ log wᵢ under weights.
        dependence: Which rows are independent of one another.
        endogenous: The terms whose effects are estimated through instruments.
        absorbed: The fixed effects after the formula's bar, if it has any.
        level: The confidence level of `table`.
        caveats: The notes that were made while fitting.
        rows: The data; None for a fit that was loaded.
        saved_support, saved_smearing: For a fit without rows, what `predict` needs of them.
        subset: The condition that chose its rows.
    """

    takes_sampling_weights: ClassVar[bool] = True

    design: Design
    solution: Solution
    covariance: Covariance
    n: int
    constant: Array | None
    method: str
    weights: Node | None = None
    frequencies: Node | None = None
    mean_weight: float = 1.0
    weight_type: WeightType = PRECISION
    log_weights: float = 0.0
    dependence: Dependence = Dependence()  # noqa: RUF009
    endogenous: tuple[str, ...] = ()
    absorbed: Absorbed | None = None
    level: float = 0.95
    caveats: tuple[Note, ...] = ()
    rows: Rows | None = None
    saved_support: Support | None = None
    saved_smearing: Smearing | None = None
    subset: str | None = None

    @property
    def factor(self) -> Solution | Unavailable:
        """The `solution`, whose factor gives the covariance of any two coefficients."""
        return self.solution

    @property
    def unrounded(self) -> Solution | Unavailable:
        """The `solution` to every digit, in columns whose coding is known."""
        return self.solution

    @property
    def ranges(self) -> Support | Unavailable:
        """The `support`, where it says how far the predictors reach."""
        return self.support

    @property
    def scores(self) -> Scores | Unavailable:
        """The estimating functions, for robust errors and influence."""
        return capabilities.NO_SCORES

    @property
    def likelihood(self) -> Likelihood | Unavailable:
        """The likelihood, for information criteria and likelihood-ratio tests."""
        return capabilities.NO_LIKELIHOOD

    @property
    def deviance_tests(self) -> Deviance | Unavailable:
        """Likelihood-ratio tests and profile intervals, where Wald's are only approximate."""
        return capabilities.NO_DEVIANCE

    @property
    def distribution(self) -> Distribution | Unavailable:
        """The family of the response, where it is modelled through a link."""
        return NO_DISTRIBUTION

    @property
    def refit(self) -> Refit | Unavailable:
        """The fit under other row weights, for resampling and validation."""
        return capabilities.NO_REFIT

    @property
    def least_squares(self) -> LeastSquares | Unavailable:
        """The sums of squares, for the exact shortcuts."""
        return capabilities.NO_LEAST_SQUARES

    @property
    def multilevel(self) -> Multilevel | Unavailable:
        """The variation between groups and within them."""
        return NOT_MULTILEVEL

    @property
    def discounts(self) -> Discounts | Unavailable:
        """The rows that count for little, because they lie far from the fit."""
        return capabilities.NO_DISCOUNTS

    @property
    def group_effects(self) -> GroupEffects | Unavailable:
        """Each group's own effects."""
        if not self.absorbed:
            return capabilities.NO_GROUP_EFFECTS
        return GroupEffects("Absorbed fixed effects", partial(self.absorbed.table, self.solution))

    @property
    def formula(self) -> str:
        """The formula, with every term written out."""
        return str(self.design.formula)

    @property
    def coefficients(self) -> Combinations:
        """The coefficients as linear functions. An aliased one counts as not estimable."""
        solution = self.solution
        loadings, kept = solution.loadings, solution.kept
        return Combinations(np.where(kept, solution.beta, np.nan), loadings, kept, self.covariance)

    @property
    def reported(self) -> Combinations:
        """The coefficients, without those that depend on which level of a factor was dropped."""
        found = self.coefficients
        if not self.unrounded or (found.estimable.all() and not self.absorbed):
            return found
        shown = found.estimable & ~arbitrary(self.design, self.solution)
        shown[: self.listed.start] = False
        return found._replace(estimate=np.where(shown, found.estimate, np.nan), estimable=shown)

    @property
    def listed(self) -> slice:
        """The columns of X that tables list: not the intercept, if it is the effects' mean."""
        return slice(int(self.absorbed is not None), None)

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
        return self.reported.table(self.design.names, self.level)[self.listed]

    @property
    def coef(self) -> dict[str, float]:
        """The coefficients by name, with NaN for an aliased one."""
        values = np.where(self.solution.kept, self.solution.beta, np.nan)
        return dict(zip(self.design.names[self.listed], values[self.listed].tolist(), strict=True))

    @cached_property
    def vcov(self) -> Array:
        """The coefficients' covariance, for display: xᵀVx can lose every digit to cancellation."""
        return frozen(self.coefficients.vcov[self.listed, self.listed])

    @property
    def aliased(self) -> tuple[str, ...]:
        """The columns that depend on earlier ones, and so have no estimate."""
        return tuple(self.design.names[place] for place in np.flatnonzero(~self.solution.kept))

    @property
    def infinite(self) -> tuple[str, ...]:
        """The columns whose estimates are not finite, as under separation."""
        return ()

    def limits_at(self, rows: Matrix) -> Array:
        """η for shifted rows that are not estimable: NaN, unless it is sure to be ±∞."""
        return np.full(rows.n, np.nan)

    @property
    def rank(self) -> int:
        """The number of coefficients estimated."""
        return self.solution.rank

    @property
    def absorbed_rank(self) -> int:
        """The number of absorbed effects estimated, besides their mean."""
        return self.absorbed.parameters if self.absorbed else 0

    @property
    def df_resid(self) -> int:
        """n − k, for k coefficients and absorbed effects estimated."""
        return self.n - self.rank - self.absorbed_rank

    @property
    def df_model(self) -> int:
        """The coefficients estimated besides a constant."""
        return self.rank - (self.constant is not None)

    @cached_property
    def explained(self) -> Array:
        """The fitted values about their mean (or zero, without a constant), in the basis."""
        effects, constant = self.solution.coordinates[:, -1], self.constant
        if constant is None:
            return effects
        return effects - constant * (constant @ effects) if self.df_model else 0 * effects

    @property
    def perfect(self) -> bool:
        """Whether the residuals are known to be no more than rounding error."""
        return bool(self.factor and self.factor.perfect)

    @property
    def constant_response(self) -> bool:
        """Whether the response varies by no more than rounding error."""
        return self.perfect and self.solution.is_noise(self.explained @ self.explained)

    @property
    def loglik(self) -> float:
        """The log-likelihood at its maximum; NaN, as are `aic` and `bic`, if there is none."""
        return self.likelihood.loglik if self.likelihood else math.nan

    @property
    def aic(self) -> float:
        """Akaike's criterion, as R's `AIC()`."""
        return self.likelihood.aic if self.likelihood else math.nan

    @property
    def bic(self) -> float:
        """Schwarz's criterion, as R's `BIC()`."""
        return self.likelihood.bic if self.likelihood else math.nan

    @cached_property
    def f_test(self) -> Test:
        """The test that every coefficient but the constant is zero, under the fit's covariance."""
        statistic, df_denom = math.nan, self.covariance.df
        if self.df_model and df_denom and not self.constant_response:
            directions = _beside(self.constant, self.rank)
            statistic, df_denom = self.covariance.wald(directions, directions @ self.explained)
        return f_test("Overall test", statistic, self.df_model, df_denom)

    @cached_property
    def link(self) -> Link:
        """The way from the linear predictor to the response's own scale."""
        return response_link(self.design)

    @property
    def panel_unit(self) -> str | None:
        """The column that names a panel's units: `group`, or the largest absorbed effect's."""
        largest = self.absorbed.largest.effect.columns[0] if self.absorbed else None
        return self.dependence.group or largest

    @property
    def effect_inputs(self) -> tuple[str, ...]:
        """The columns that `added_effects` reads. New rows may lack them."""
        return self.absorbed.inputs if self.absorbed else ()

    def added_effects(self, batch: Batch) -> Array | float:
        """What the fit adds to each row's Xβ, such as the effect of the row's group."""
        return self.absorbed.on(batch, self.solution.theta) if self.absorbed else 0.0

    @property
    def effect_variables(self) -> tuple[Node, ...]:
        """The variables beyond the fixed terms' that `added_effects` needs for a known group."""
        return ()

    def known_groups(self, batch: Batch) -> KnownGroups | None:
        """The error in `added_effects`, if they are predictions of random effects."""
        return None

    def smeared_errors(self, batch: Batch) -> Array:
        """The errors over which a mean of a transformed response is taken."""
        return self._errors(batch)

    def held_effects(self, batch: Batch) -> Array:
        """The `added_effects` that stay with a row in an average: those that are not smeared."""
        return np.zeros(batch.n) + self.added_effects(batch)

    def averaging_weights(self, batch: Batch) -> Array:
        """What each row counts for in an average over the fit's rows."""
        return self.require_rows("An average").averaging_weights(batch)

    def linear_predictor(self, rows: Rows, batch: Batch) -> Array:
        """η for a batch of the fit's own rows or of new ones, with any offset."""
        return np.asarray(rows.response(batch) - self._errors(batch))

    def _errors(self, batch: Batch) -> Array:
        """The formula's left side less η."""
        return -batch.matrix.dot(self.solution.theta) - self.added_effects(batch)

    def fitted_values(self, rows: Rows, batch: Batch) -> Array:
        """ŷ for a batch, on the scale of the formula's left side."""
        return self.link.fitted(self.linear_predictor(rows, batch))

    def weighted_residuals(self, batch: Batch, whitened: Matrix) -> Residuals:
        """The residuals of a batch of the fit's own rows, which is also given `whitened`."""
        residuals = whitened.dot(-self.solution.theta)
        return Residuals(residuals, residuals)

    @cached_property
    def residuals(self) -> Array:
        """y − ŷ for every row of the input, with NaN for a row that was not used."""
        rows = self.require_rows("`residuals`")
        if self.link.generalized:
            return rows.per_row(lambda b: rows.response(b) - self.fitted_values(rows, b))
        return rows.per_row(self._errors)  # which keep digits that y − ŷ would lose

    @cached_property
    def fitted(self) -> Array:
        """ŷ for every row of the input, with NaN for a row that was not used."""
        rows = self.require_rows("`fitted`")
        return rows.per_row(partial(self.fitted_values, rows))

    @cached_property
    def support(self) -> Support:
        """Where the data lie: ranges, means and the largest leverage."""
        return self.saved_support or measure_support(
            self.require_rows("This"), self.solution, self.n, self.link, self.smeared_errors
        )

    @cached_property
    def smearing(self) -> Smearing | None:
        """What a mean of a transformed response needs of the residuals, if they are known."""
        link, solution, (extents, _, means) = self.link, self.solution, self.support
        if not means or np.isnan(means).any():
            return None
        if self.rows is None:
            return self.saved_smearing or normal_smearing(link, means, solution, self.n)
        found = SmearingInputs(
            self.rows,
            self.smeared_errors,
            link,
            self.design.terms,
            extents,
            solution,
            self.covariance,
            self.n,
        )
        return found.smearing()

    def require_rows(self, purpose: str) -> Rows:
        """The fit's rows, or an error that says that `purpose` needs them."""
        return require(self.rows or capabilities.NO_ROWS, purpose)

    @property
    def error_inputs(self) -> tuple[Node, ...]:
        """What `error_variance` reads from a row."""
        return ()

    @property
    def equal_variances(self) -> bool:
        """Whether the model gives every new row the same, known error variance."""
        return False

    @property
    def has_error_variance(self) -> bool:
        """Whether `error_variance` is known for a new row that has the `error_inputs`."""
        return self.equal_variances or bool(self.error_inputs)

    def error_variance(self, batch: Batch, mean: Array) -> Array | float:
        """The variance of one new observation at each row of a batch."""
        raise BetahatError(
            "A prediction interval needs a model of the errors' spread, and this kind of fit has "
            "none. For the mean, use " + option("interval", "confidence") + "."
        )

    @property
    def ratio_name(self) -> str | None:
        """What an exponentiated coefficient is, such as an "odds ratio", if it has a name."""
        return None

    @property
    def abbreviation(self) -> str:
        """The method, as a table of several fits names it."""
        return self.method

    @property
    def statistics(self) -> Mapping[str, Any]:
        """The figures that say how well it fits, under the names of their attributes."""
        return {"loglik": self.loglik, "aic": self.aic, "bic": self.bic}

    def details(self) -> Iterator[Section]:
        """The paragraphs that follow the coefficients in the summary."""
        return self._overall()

    def _overall(self) -> Iterator[str]:
        if self.f_test.statistic >= 0:
            yield f"Overall {self.f_test.summary}"

    def own_checks(self) -> Iterator[Diagnosis]:
        """The checks of assumptions that are particular to this kind of fit."""
        return iter(())

    def own_warnings(self) -> Iterator[Note]:
        """What this kind of fit warns of when it is made."""
        return iter(())

    def own_notes(self) -> Iterator[Note]:
        """What this kind of fit notes when it is made."""
        return iter(())


def _beside(unit: Array | None, size: int) -> Array:
    """Orthonormal rows that span everything at right angles to `unit`, by one reflection."""
    if unit is None:
        return np.eye(size)
    normal = unit.copy()
    normal[0] += math.copysign(1, unit[0])
    return np.eye(size)[1:] - np.outer(normal[1:] / abs(normal[0]), normal)
