"""The verdict on each assumption of a generalised linear model, and the call that mends it."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import special

from betahat.arrays import Array
from betahat.design.batch import Batch
from betahat.diagnostics.added_columns import score_tests
from betahat.diagnostics.assumptions import influential
from betahat.diagnostics.calls import ADD_CURVES, any_of, reformulating, updating
from betahat.diagnostics.curvature import square_and_cube
from betahat.diagnostics.deletion import Deletion
from betahat.diagnostics.fitted_cells import FittedCells
from betahat.diagnostics.missing_terms import AddedTerm, squares_and_products
from betahat.diagnostics.residuals import Extreme
from betahat.errors import BetahatError, without_warnings
from betahat.fit.capabilities import require
from betahat.fit.diagnosis import HANDLED, MINOR, PROBLEM, UNTESTED, Check, Diagnosis
from betahat.fit.fit import Fit
from betahat.notes import Advice
from betahat.wording import amount, counted

_GROUPS, _MOST_SQUARED = 10, 30
# Below these a departure is slight: shares of the deviance and of the rows, and variance ratios.
_DEVIANCE_SHARE, _ZEROS_SHARE, _OVERDISPERSED, _VARIANCE_SPREAD = 0.002, 0.01, 1.1, 0.2
# Events for each coefficient (Peduzzi et al. 1996; Vittinghoff and McCulloch 2007).
_ENOUGH_EVENTS, _FEW_EVENTS = 10, 5

_SHAPE = Check("shape", "Is each predictor's shape right?", "Largest score statistic")
_LINK = Check("link", "Does the link suit the data?", "Score statistic")
_CALIBRATION = Check("calibration", "Do events occur as often as predicted?", "Score statistic")
_DISPERSION = Check("overdispersion", "Do counts vary as the model allows?", "Dispersion")
_VARIANCE = Check("variance", "Does the spread follow the mean as assumed?", "Score z")
_ZEROS = Check("excess_zeros", "Are zeros as common as predicted?", "Observed over expected")
_EVENTS = Check("events", "Are there enough events?", "Events for each coefficient")
_SEPARATION = Check("separation", "Is every estimate finite?", "Infinite estimates")


class GeneralizedChecks:
    """The checks of a fit that offers a `distribution`.

    They take five passes over the rows, and a refit under each other link only if the link fails.
    """

    def __init__(self, fit: Fit) -> None:
        self.fit, self._rows = fit, fit.require_rows("`check`")
        self._distribution = require(fit.distribution, "`check`")
        self._deviance = require(fit.deviance_tests, "`check`")
        if not (fit.df_resid and self._deviance.value > 1e-12 * self._deviance.dispersion):
            raise BetahatError(
                "The fit is perfect, so there are no residuals to check. "
                "Use more rows or fewer terms."
            )
        self._cells = FittedCells.of(fit, "`check`")
        self._binary = self._distribution.chance and self._cells.binary
        self._deletion = Deletion(fit)
        self._pull, self._spread, self._zeros, self._zero_scores = self._rows.reduce(self._measure)
        self._ratio = self._spread[0, 1] / fit.df_resid
        # The dispersion that the fit's standard errors allow for.
        robust = not (fit.covariance.classical or self._binary)
        self._allowed = max(self._deviance.dispersion, self._ratio * robust)

    def _measure(self, batch: Batch) -> tuple[Extreme, Array, Array, Array]:
        whitened, eta = batch.whitened(), self.fit.linear_predictor(self._rows, batch)
        residuals = self.fit.weighted_residuals(batch, whitened)
        measures = self._deletion(batch, whitened, residuals)
        pull = Extreme.of(measures.cooks_d, measures, batch.origins())
        # Each product of a power of the standardised η and a power of the squared residual.
        z, squares = self._standardized(eta), residuals.pearson**2
        spread = np.vander(z, 3, increasing=True).T @ np.vander(squares, 3, increasing=True)
        cumulative, mean = self._distribution.cumulative, self.fit.link.mean(eta)
        if not (cumulative and self._distribution.counts):
            return pull, spread, np.zeros(3), np.zeros(1)
        chance, weights = cumulative(np.zeros(batch.n), mean, np.ones(batch.n)), batch.weights
        zeros = np.array([self._rows.response(batch) == 0, chance, chance * (1 - chance)]) @ weights
        # The covariance of a zero's indicator with the score, which estimating β takes away.
        shared = (
            chance * mean * np.sqrt(weights / np.fmax(self._distribution.variance(mean), 1e-300))
        )
        return pull, spread, zeros, whitened.transposed_dot(shared)

    def _standardized(self, eta: Array) -> Array:
        return np.where(np.isfinite(eta), self._cells.scale.standardized(eta), 0)

    def _score_tests(self, terms: Sequence[AddedTerm]) -> list[tuple[float, float]]:
        """Those of η² and η³, of the groups of fitted values, and of each of the terms."""
        groups = self._cells.groups(_GROUPS if self._distribution.chance else 1)

        def additions(batch: Batch) -> list[Array]:
            eta = self.fit.linear_predictor(self._rows, batch)
            z, group = self._standardized(eta), groups[self._cells.scale.cells(eta)]
            indicators = group == np.arange(_GROUPS)[:, None]
            return [square_and_cube(z), indicators, *(t.columns(batch.matrix) for t in terms)]

        return score_tests(self.fit, additions, self._allowed)

    def __iter__(self) -> Iterator[Diagnosis]:
        yield from self._beside_effects() if self.fit.absorbed else self._of_the_model()
        yield from self._separation()
        yield self._influence()

    def _beside_effects(self) -> Iterator[Diagnosis]:
        text = "Absorbed effects overfit their own rows, so this test would mislead."
        yield Diagnosis(_SHAPE).ruled(UNTESTED, text, "Add a curve, and test it with `anova`.")
        if (self._distribution.chance or self._distribution.counts) and not self._binary:
            yield self._overdispersion()

    def _of_the_model(self) -> Iterator[Diagnosis]:
        distribution = self._distribution
        terms = list(squares_and_products(self.fit, self._rows.first().matrix, _MOST_SQUARED))
        of_powers, of_groups, *of_terms = self._score_tests(terms)
        shape = self._shape(terms, of_terms)
        link = self._link(*of_powers, shape.remedy or ADD_CURVES)
        yield from (shape, link)
        if distribution.chance:
            yield self._calibration(*of_groups, link.remedy or shape.remedy or ADD_CURVES)
        if (distribution.chance or distribution.counts) and not self._binary:
            yield self._overdispersion()
        if not (distribution.fixed_spread or self._binary):
            yield self._variance()
        if distribution.counts and distribution.cumulative:
            yield self._excess_zeros()
        if math.isinf(self._deviance.df) or distribution.chance:
            yield self._events()

    def _influence(self) -> Diagnosis:
        """Cook's distance under the allowed dispersion: a sandwich would hide the row itself."""
        size = self._pull.size * self._deviance.dispersion / self._allowed
        return influential(self.fit, self._pull._replace(size=size))

    def _judged(self, found: Diagnosis, text: str, remedy: str = "") -> Diagnosis:
        """A score test's verdict, by the share of the deviance that its columns would explain."""
        if not (found.clear and found.statistic):
            return found
        if (share := found.statistic * self._allowed / self._deviance.value) < _DEVIANCE_SHARE:
            slight = f"The departure is slight: {amount(100 * share, 1)}% of the deviance."
            return found.ruled(MINOR, slight)
        return found.ruled(PROBLEM, text, remedy)

    def _shape(self, terms: Sequence[AddedTerm], tests: Sequence[tuple[float, float]]) -> Diagnosis:
        """The best square or product of numeric terms, with Bonferroni's p-value."""
        statistics, p_values = np.reshape(tests, (-1, 2)).T
        if not (tried := np.isfinite(statistics).sum()):
            text = "No square or product of numeric terms is left to try."
            return Diagnosis(_SHAPE).ruled(UNTESTED, text)
        term = terms[best := int(np.nanargmax(statistics))]
        found = Diagnosis(_SHAPE, float(statistics[best]), min(float(tried * p_values[best]), 1.0))
        call = reformulating(self.fit, f". ~ . {term.change}")
        added = Advice(call, f"adding {term.change.removeprefix('+ ')} to the formula")
        a, b = (f"`{node.label}`" for node in term.factors)
        what = f"a curve in {a}" if a == b else f"an interaction of {a} and {b}"
        return self._judged(found, f"The model misses {what}.", "Try " + added + ".")

    def _link(self, statistic: float, p_value: float, otherwise: str) -> Diagnosis:
        """Pregibon's (1980) test, with the square and the cube of the linear predictor."""
        if math.isnan(statistic):
            text = "There are too few distinct fitted values to show a curve."
            return Diagnosis(_LINK).ruled(UNTESTED, text)
        text = f"The mean is not a straight line on the scale of the {self.fit.link.function} link."
        found = self._judged(Diagnosis(_LINK, statistic, p_value), text)
        if found.verdict != PROBLEM:
            return found
        remedies = [updating("link", link) for link in self._better_link(statistic)]
        return found._replace(remedy=any_of("Try", remedies) or otherwise)

    def _better_link(self, statistic: float) -> list[str]:
        """The link with the least deviance, if it removes most of what the test found."""
        falls = {}
        for link in set(self._distribution.links) - {self.fit.link.function}:
            try:
                with without_warnings():
                    other = self.fit.update(link=link)
            except BetahatError:
                continue
            if math.isnan(fall := 2 * (other.loglik - self.fit.loglik)):
                deviance = require(other.deviance_tests, "`check`").value
                fall = (self._deviance.value - deviance) / self._deviance.dispersion
            falls[link] = fall * self._deviance.dispersion / self._allowed
        best = sorted(falls, key=falls.__getitem__)[-1:]
        return [link for link in best if falls[link] > statistic / 2]

    def _calibration(self, statistic: float, p_value: float, remedy: str) -> Diagnosis:
        """Hosmer and Lemeshow's comparison as a score test, whose χ² distribution is known."""
        if math.isnan(statistic):
            text = "There are too few events or distinct fitted values to compare groups of rows."
            return Diagnosis(_CALIBRATION).ruled(UNTESTED, text)
        text = "In some ranges of the predicted chance, events are more or less common than that."
        return self._judged(Diagnosis(_CALIBRATION, statistic, p_value), text, remedy)

    @property
    def _wider_family(self) -> Advice:
        return updating("family", "negbin" if self._distribution.counts else "quasibinomial")

    def _overdispersion(self) -> Diagnosis:
        fit, ratio = self.fit, float(self._ratio)
        if not self._distribution.fixed_spread:
            text = f"The {self._distribution.family} family estimates the spread from the data."
            return Diagnosis(_DISPERSION, ratio, text=text)
        found = Diagnosis(
            _DISPERSION, ratio, float(special.chdtrc(fit.df_resid, self._spread[0, 1]))
        )
        if not found.clear:
            return found
        fact = f"The counts vary {amount(ratio, 3)} times as much as the model allows"
        if ratio < _OVERDISPERSED:
            return found.ruled(MINOR, f"{fact}, which is slight.")
        if not fit.covariance.classical:
            text = f"{fact}. The standard errors ({fit.covariance.name}) allow for that."
            return found.ruled(HANDLED, text, "To model it, use " + self._wider_family + ".")
        remedy = any_of("Use", [self._wider_family, updating("cov", "HC3")])
        return found.ruled(PROBLEM, f"{fact}, so the standard errors are too small.", remedy)

    def _variance(self) -> Diagnosis:
        """The trend of the squared Pearson residuals in η, over its robust standard error."""
        sums = self._spread / self._spread[0, 0]
        mean = sums[0, 1]
        trend = sums[1, 1] - mean * sums[1, 0]
        noise = sums[2, 2] - 2 * mean * sums[2, 1] + mean**2 * sums[2, 0]
        if not (sums[2, 0] > 1e-6 and noise > 0):
            return Diagnosis(_VARIANCE).ruled(UNTESTED, "The fitted values do not vary.")
        z = float(trend * math.sqrt(self.fit.n / noise))
        found = Diagnosis(_VARIANCE, z, float(2 * special.ndtr(-abs(z))))
        if not found.clear:
            return found
        fact = f"The spread does not follow the mean as the {self._distribution.family} family says"
        if not self.fit.covariance.classical:
            return found.ruled(
                HANDLED, f"{fact}. {self.fit.covariance.name} errors allow for that."
            )
        if abs(trend) < _VARIANCE_SPREAD * mean:
            return found.ruled(MINOR, f"{fact}, but the difference is slight.")
        remedy = "Use " + updating("cov", "HC3") + "."
        return found.ruled(PROBLEM, f"{fact}, so the standard errors are wrong.", remedy)

    def _excess_zeros(self) -> Diagnosis:
        fit, (observed, expected, variance) = self.fit, self._zeros.tolist()
        variance -= float(np.square(self._zero_scores @ fit.solution.basis).sum())
        if observed <= expected:
            return Diagnosis(_ZEROS, observed / expected if expected else None)
        # The excess is referred to a Poisson count of the same variance, which suits few zeros.
        variance = max(variance, 1e-300)
        p_value = float(special.gammainc(variance + observed - expected, variance))
        found = Diagnosis(_ZEROS, observed / (expected or math.nan), p_value)
        if not found.clear:
            return found
        fact = f"There are {observed:,.0f} zeros where the model expects {expected:,.0f}"
        if observed - expected < _ZEROS_SHARE * self._cells.weight.sum():
            return found.ruled(MINOR, f"{fact}, which is a slight excess.")
        response = fit.design.formula.response
        any_at_all = f"I({response.code if response else ''} > 0)"
        formula = json.dumps(f"{any_at_all} ~ .", ensure_ascii=False)
        apart = Advice(
            f'fit.update({formula}, family="binomial", link=None)',
            f"{any_at_all} as the response with --family binomial",
        )
        remedy = "To model the zeros separately, use " + apart + "."
        if self._distribution.fixed_spread:
            remedy = "Try " + self._wider_family + ". " + remedy
        if not fit.covariance.classical:
            text = f"{fact}. The means and their {fit.covariance.name} errors do not rely on that."
            return found.ruled(HANDLED, text, remedy)
        remedy += " For errors that hold anyway, use " + updating("cov", "HC3") + "."
        return found.ruled(PROBLEM, f"{fact}.", remedy)

    @property
    def _penalized(self) -> str:
        if self._distribution.fixed_spread and not self.fit.absorbed:
            return "Use " + updating("method", "firth") + ", or fewer terms."
        return "Use fewer terms, or merge rare levels."

    def _events(self) -> Diagnosis:
        fit, events, noun = self.fit, float(self._cells.observed.sum()), "event"
        if self._distribution.chance and (others := self._cells.weight.sum() - events) < events:
            events, noun = float(others), "non-event"
        slopes = max(int(self._deviance.free.sum()) - (fit.constant is not None), 1)
        found = Diagnosis(_EVENTS, events / slopes)
        if events >= _ENOUGH_EVENTS * slopes:
            return found
        fact = f"The data have {counted(round(events), noun)} for {counted(slopes, 'coefficient')}"
        if fit.likelihood and not fit.likelihood.maximised:
            return found.ruled(HANDLED, f"{fact}. Firth's penalty removes most of the bias.")
        if events >= _FEW_EVENTS * slopes:
            return found.ruled(MINOR, f"{fact}, so the estimates may be a little too large.")
        text = f"{fact}, so the estimates tend to be too large and their intervals are rough."
        return found.ruled(PROBLEM, text, self._penalized)

    def _separation(self) -> Iterator[Diagnosis]:
        for note in self.fit.caveats:
            if note.code == "separation":
                yield Diagnosis(_SEPARATION).ruled(PROBLEM, note.text, self._penalized)
