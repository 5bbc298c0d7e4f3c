"""What a fit may offer beyond its estimates. Functions ask for these, never for a kind of fit.

`Scores` and `Likelihood` are capabilities too, and have their own modules.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

import polars as pl

from betahat.arrays import Array, Mask
from betahat.design.batch import Batch
from betahat.design.demeaning import Demeaning, effect_values, effects_on
from betahat.errors import BetahatError
from betahat.linalg.solution import Solution
from betahat.notes import command

C = TypeVar("C")
Multiples = Callable[[Batch], Array]


@dataclass(frozen=True)
class Unavailable:
    """Stands in for a capability that a fit lacks. It is false, so `if fit.likelihood:` works.

    Attributes:
        need: What the capability is, to follow "`rank` needs".
        reason: Why this fit lacks it, to follow "and".
        alternative: A sentence on what to use instead.
    """

    need: str
    reason: str
    alternative: str

    def __bool__(self) -> Literal[False]:
        return False

    def because(self, reason: str, alternative: str | None = None) -> Unavailable:
        """The same lack, for an estimator's own reason."""
        return Unavailable(self.need, reason, alternative or self.alternative)


def require(capability: C | Unavailable, purpose: str) -> C:
    """The capability, or the error that says why `purpose` cannot be done with this fit."""
    if isinstance(capability, Unavailable):
        why = f"{purpose} needs {capability.need}, and {capability.reason}. "
        raise BetahatError(why + capability.alternative)
    return capability


class LeastSquares(NamedTuple):
    """The estimates minimise a sum of squares, so exact shortcuts apply. NaN is unknown.

    Attributes:
        explained: The sum of squares of the fitted values about their mean, or about zero.
        weighted: Whether the squares are weighted.
        whitened: Whether they are of rows that were decorrelated or rescaled by the model.
        demeaned: Whether absorbed effects were taken from them. `explained` is then what the terms
            add to those, and `r2` counts both.
    """

    rss: float
    explained: float
    sigma: float
    r2: float
    adj_r2: float
    weighted: bool
    whitened: bool
    demeaned: bool = False

    @property
    def ordinary(self) -> bool:
        """Whether it is least squares on the rows just as they are."""
        return not (self.weighted or self.whitened or self.demeaned)


class Refit(NamedTuple):
    """The same fit, in the same columns, under other row weights.

    Attributes:
        solve: The solution once each row's weight is multiplied by what the given function says
            for its batch: 0 leaves a row out, and 2 counts it twice. Rows that `Dependence` ties
            together must get the same multiple.
        loss: Each row's loss, from its response and its prediction, both on the model's scale.
        absorb: For a fit with absorbed effects, as `solve` but with the effects' estimates too.
        whole: A column whose levels must be resampled whole, even if the rows are independent.
    """

    solve: Callable[[Multiples], Solution]
    loss: Callable[[Array, Array], Array]
    absorb: Callable[[Multiples], tuple[Solution, Demeaning]] | None = None
    whole: str | None = None

    @classmethod
    def with_effects(
        cls,
        absorb: Callable[[Multiples], tuple[Solution, Demeaning]],
        loss: Callable[[Array, Array], Array],
    ) -> Refit:
        return cls(lambda multiples: absorb(multiples)[0], loss, absorb)

    def estimates(self, multiples: Multiples) -> tuple[Solution, Callable[[Batch], Array] | None]:
        """As `solve`, beside what any absorbed effects then add to each row's Xβ."""
        if self.absorb is None:
            return self.solve(multiples), None
        solution, found = self.absorb(multiples)
        values = effect_values(found.coefficients, solution.theta)
        return solution, lambda batch: effects_on(found.effects, values, batch)[0]


class GroupEffects(NamedTuple):
    """The groups' own effects, whether random or absorbed.

    Attributes:
        title: What they are, in words.
        table: Makes the table `group, level, term, estimate`, with `std_error` if that is known.
    """

    title: str
    table: Callable[[], pl.DataFrame]


class KnownGroups(NamedTuple):
    """What knowing their groups does to the error of some rows' predictions.

    Attributes:
        loadings: A row for each, to take from its own: a group's effect offsets an error in β̂.
        between: The variance of the effects before the groups were seen.
        remaining: Their variance since.
        of_variances: What the error in the estimated variances adds to that.
        new: In how many of the factors the row's group is new.
    """

    loadings: Array
    between: Array
    remaining: Array
    of_variances: Array
    new: Array


class Deviance(NamedTuple):
    """Tests by the rise in deviance under a hypothesis. A quasi-likelihood has them too.

    Attributes:
        dispersion: What a rise is divided by.
        df: The dispersion's degrees of freedom; infinite if it is known.
        family: The family and the link. Two deviances compare only if these are the same.
        free: Whether each coefficient is a parameter, even an infinite one, and not aliased.
        rise: Refits under the constraints Kβ = m, given as rows [K m], and gives the rise.
    """

    value: float
    dispersion: float
    df: float
    family: str
    free: Mask
    rise: Callable[[Array], float] | Unavailable


class Residuals(NamedTuple):
    """A batch's weighted residuals. Under least squares the two kinds are the same."""

    deviance: Array
    pearson: Array


class Discounts(NamedTuple):
    """How a resistant fit treats each row of the input, with NaN for a row that was not used.

    Attributes:
        residuals: The residuals, in resistant standard deviations.
        weights: What each row counts for, from 0 to 1.
    """

    residuals: Callable[[], Array]
    weights: Callable[[], Array]


NO_ROWS = Unavailable(
    "the data", "this fit has only its estimates", "Fit the model to the data again."
)
NO_SCORES = Unavailable(
    "each row's part in the estimates",
    "this kind of fit does not give that",
    "Use the fit's own standard errors.",
)
NO_LIKELIHOOD = Unavailable(
    "a likelihood",
    "this kind of fit has none",
    "Test its terms with " + command("hypothesis") + " or `anova`.",
)
NO_DEVIANCE = Unavailable(
    "a generalised linear model", "this fit is not one", "Use the fit's own tests and intervals."
)
NO_SURVEY_LIKELIHOOD = NO_LIKELIHOOD.because(
    "sampling weights have none",
    "Test terms with " + command("hypothesis") + " or `anova`, or compare by `cv`.",
)
NO_REFIT = Unavailable(
    "to fit the model again to other rows",
    "this kind of fit does not allow that",
    "Use the fit's own standard errors, or `score` it on new rows.",
)
NO_LEAST_SQUARES = Unavailable(
    "a least-squares fit",
    "this fit does not minimise a sum of squares",
    "Fit the model with " + command("lm") + ".",
)
NO_DISCOUNTS = Unavailable(
    "a resistant fit",
    "this one counts every row in full",
    "Fit the model with " + command("rlm") + ".",
)
NO_GROUP_EFFECTS = Unavailable(
    "random or absorbed effects",
    "this fit has none",
    "A factor among its terms has coefficients in its table, and means from `means`.",
)
