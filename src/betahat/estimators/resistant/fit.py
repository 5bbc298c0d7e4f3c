"""A fit that discounts outlying rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from betahat.arrays import Array
from betahat.covariance.scores import Scores
from betahat.data.saved import Saved, check_field
from betahat.design.batch import Batch
from betahat.display import Section
from betahat.errors import BetahatError
from betahat.fit import capabilities
from betahat.fit.capabilities import Discounts, Refit, Unavailable
from betahat.fit.diagnosis import HANDLED, Check, Diagnosis
from betahat.fit.fit import Fit
from betahat.fit.storage import fit_fields
from betahat.linalg.resistant import Bisquare, Huber, ResistantEstimate, resistant_fit
from betahat.linalg.solution import Solution, solve_block
from betahat.notes import Note
from betahat.wording import counted, listing, number

METHODS = {"MM": "resistant regression (MM)", "huber": "resistant regression (Huber)"}
_OUTLIERS = Check("outliers", "Is every row near its fitted value?", "Rows discounted")
# Normal errors lie this many standard deviations out in one row of 16,000.
_FAR = 4.0
_REFIT_EFFORT = 0.2


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ResistantFit(Fit):
    """A fit by an MM-estimator or by Huber's M-estimator.

    Attributes:
        estimator: "MM" or "huber".
        sigma: The errors' standard deviation, as estimated in spite of outliers.
    """

    saved_as: ClassVar[str] = "rlm"
    takes_sampling_weights: ClassVar[bool] = False

    estimator: str
    sigma: float
    noise: float = 0.0
    own_scores: Scores | Unavailable = capabilities.NO_ROWS

    @property
    def abbreviation(self) -> str:
        return "MM" if self.estimator == "MM" else "Huber"

    @property
    def _resistant(self) -> ResistantEstimate:
        psi = Bisquare() if self.estimator == "MM" else Huber()
        return ResistantEstimate(self.solution.theta, self.sigma, self.noise, psi, True)

    @property
    def discounts(self) -> Discounts:
        return Discounts(lambda: self.std_residuals, lambda: self.row_weights)

    @cached_property
    def std_residuals(self) -> Array:
        """Each residual over `sigma`, times the root of any weight; NaN for an unused row."""
        found = self._resistant
        return (
            self.require_rows("`row_weights`")
            .once()
            .per_row(lambda batch: found.standardized(batch.whitened()))
        )

    @cached_property
    def row_weights(self) -> Array:
        """What each row of the input counts for, from 0 to 1; NaN for one that was not used."""
        return self._resistant.psi.weights(self.std_residuals)

    @property
    def scores(self) -> Scores | Unavailable:
        return self.own_scores

    @property
    def least_squares(self) -> Unavailable:
        return capabilities.NO_LEAST_SQUARES.because("a resistant fit is not one")

    @property
    def refit(self) -> Refit | Unavailable:
        return capabilities.NO_ROWS if self.rows is None else Refit(self._reweighted, self._loss)

    def _reweighted(self, multiples: Callable[[Batch], Array]) -> Solution:
        rows = self.require_rows("A refit")

        def repeated(batch: Batch) -> Any:
            counts = multiples(batch)
            if (counts % 1).any():
                raise BetahatError("A resistant fit can count a row only a whole number of times.")
            return batch.whitened().take(np.repeat(np.arange(batch.n), counts.astype(np.intp)))

        block = rows.gather(repeated)
        plain = solve_block(block, rows.shift)
        found = resistant_fit(block, plain, self.estimator, _REFIT_EFFORT)
        return plain.at(found.theta, plain.rss)

    def _loss(self, y: Array, prediction: Array) -> Array:
        """Huber's loss, which is the squared error until that grows large."""
        sizes, bend = np.abs(y - prediction), Huber().c * self.sigma
        return np.where(sizes <= bend, sizes**2, bend * (2 * sizes - bend))

    def smeared_errors(self, batch: Batch) -> Array:
        """Outliers are drawn in, or they would come back through the mean of a logged response."""
        reach = _FAR * self.sigma / np.sqrt(batch.weights / batch.copies)
        return np.asarray(np.clip(super().smeared_errors(batch), -reach, reach))

    @property
    def statistics(self) -> Mapping[str, Any]:
        return {"sigma": self.sigma}

    def details(self) -> Iterator[Section]:
        spread = f"Resistant residual standard deviation {number(self.sigma)}"
        yield "\n".join([f"{spread} on {self.df_resid:,} df", *self._overall()])

    def _discounted(self) -> Diagnosis:
        sizes = np.nan_to_num(np.abs(self.std_residuals))
        far = np.flatnonzero(sizes > _FAR)
        found = Diagnosis(_OUTLIERS, len(far))
        if not len(far) or self.solution.perfect:
            return found
        worst = far[np.argsort(-sizes[far], kind="stable")[:6]] + 1
        named = listing(map(str, np.sort(worst)), quote="")
        text = f"Row {named} lies" if len(far) == 1 else f"Rows {named} lie"
        if len(far) > len(worst):
            text = f"{counted(len(far), 'row')}, above all {named}, lie"
        counts = "counts" if len(far) == 1 else "count"
        return found.ruled(HANDLED, f"{text} far from the fit, and {counts} for little in it.")

    def own_checks(self) -> Iterator[Diagnosis]:
        self.require_rows("`check`")
        yield self._discounted()

    def own_notes(self) -> Iterator[Note]:
        if (found := self._discounted()).text:
            yield Note("discounted_rows", found.text)

    def to_saved(self) -> dict[str, Any]:
        return super().to_saved() | {"estimator": self.estimator, "sigma": self.sigma}


def from_saved(saved: Saved) -> ResistantFit:
    fields = fit_fields(saved)
    check_field((estimator := saved.get("estimator", str)) in METHODS, "estimator")
    check_field((sigma := saved.number("sigma")) >= 0, "sigma")
    return ResistantFit(**fields, estimator=estimator, sigma=sigma)
