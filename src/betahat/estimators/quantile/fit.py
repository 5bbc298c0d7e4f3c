"""A quantile regression, and a set of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import polars as pl

from betahat.arrays import Array
from betahat.covariance.scores import Scores
from betahat.data.opening import Data
from betahat.data.saved import Saved, check_field
from betahat.design.batch import Batch, Weighting
from betahat.design.least_squares import least_squares
from betahat.design.rows import Rows
from betahat.display import Section
from betahat.estimators.quantile.preprocessing import solve_quantiles
from betahat.fit import capabilities
from betahat.fit.capabilities import Refit, Unavailable
from betahat.fit.diagnosis import PROBLEM, Check, Diagnosis
from betahat.fit.fit import Fit
from betahat.fit.links import Link
from betahat.fit.scales import choose_scale
from betahat.fit.storage import fit_fields
from betahat.linalg.solution import Solution
from betahat.notes import Note, option
from betahat.results import Titled
from betahat.wording import amount, number, percent, quantile_name

_TAIL = Check("tail_rows", "Do enough rows lie beyond the quantile?", "Rows for each coefficient")
_LEAST_BEYOND = 2.5


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class QuantileFit(Fit):
    """A fit of one quantile of the response.

    Attributes:
        quantile: τ, which is 0.5 for the median.
        loss: The minimised sum Σwᵢρ(yᵢ − xᵢᵀβ), where ρ(r) = r·(τ − [r < 0]).
    """

    saved_as: ClassVar[str] = "rq"

    quantile: float
    loss: float
    own_scores: Scores | Unavailable = capabilities.NO_ROWS

    @property
    def abbreviation(self) -> str:
        return quantile_name(self.quantile).capitalize()

    @cached_property
    def link(self) -> Link:
        """A quantile of a transformed response is the transformed quantile: nothing is smeared."""
        return replace(super().link, smeared=False, quantile=self.quantile)

    @property
    def scores(self) -> Scores | Unavailable:
        return self.own_scores

    @property
    def least_squares(self) -> Unavailable:
        return capabilities.NO_LEAST_SQUARES.because("a quantile regression is not one")

    @property
    def refit(self) -> Refit | Unavailable:
        return capabilities.NO_ROWS if self.rows is None else Refit(self._reweighted, self._loss)

    def _reweighted(self, multiples: Callable[[Batch], Array]) -> Solution:
        rows = loss_rows(self.require_rows("A refit"))
        rows = rows.transformed(Weighting(lambda batch: multiples(batch) ** 2))
        plain, _ = least_squares(rows)
        return plain.at(solve_quantiles(rows, plain, self.n, [self.quantile])[0], plain.rss)

    def _loss(self, y: Array, prediction: Array) -> Array:
        return np.asarray((y - prediction) * (self.quantile - (y < prediction)))

    @property
    def statistics(self) -> Mapping[str, Any]:
        return {"quantile": self.quantile, "loss": self.loss}

    def details(self) -> Iterator[Section]:
        yield "\n".join([f"Minimised check loss {number(self.loss)}", *self._overall()])

    def _tail(self) -> Diagnosis:
        beyond = self.n * min(self.quantile, 1 - self.quantile)
        found = Diagnosis(_TAIL, beyond / max(self.rank, 1))
        if beyond >= _LEAST_BEYOND * self.rank or self.quantile == 0.5:
            return found
        nearer = round(min(_LEAST_BEYOND * self.rank / self.n + 0.005, 0.5), 2)
        nearer = nearer if self.quantile < 0.5 else round(1 - nearer, 2)
        return found.ruled(
            PROBLEM,
            f"Only about {amount(beyond, 2)} of the {self.n:,} rows can lie beyond the "
            f"{quantile_name(self.quantile)}, so the estimates rest on the most extreme few and "
            "the intervals may not hold.",
            "Use more rows, fewer terms, or " + option("quantile", nearer) + ".",
        )

    def own_checks(self) -> Iterator[Diagnosis]:
        yield self._tail()

    def own_warnings(self) -> Iterator[Note]:
        if (found := self._tail()).verdict == PROBLEM:
            yield Note("extreme_quantile", found.text, found.remedy)

    def to_saved(self) -> dict[str, Any]:
        return super().to_saved() | dict(self.statistics)


@dataclass(frozen=True, eq=False, repr=False)
class QuantileFits(Titled):
    """Regressions of several quantiles. The table has a row for each quantile and term.

    Attributes:
        fits: The fit for each quantile, which every function of a fit takes.
    """

    fits: Mapping[float, QuantileFit] = field(repr=False)

    @property
    def inference(self) -> Unavailable:
        """Why a function of one fit refuses these."""
        remedy = f"Choose one, as in result.fits[{next(iter(self.fits))}]."
        return Unavailable("one fit", "this has one for each quantile", remedy)

    def predict(self, new: Data = None, *, level: float = 0.95, scale: str | None = None) -> Titled:
        """Each quantile for each row, as `Fit.predict`, with the `row` counted from 1."""
        found = {tau: fit.predict(new, level=level, scale=scale) for tau, fit in self.fits.items()}
        tables = (
            each.table.select(row=pl.int_range(1, pl.len() + 1), quantile=tau).hstack(each.table)
            for tau, each in found.items()
        )
        first = next(iter(self.fits.values()))
        name = choose_scale(first.design, first.link, scale)[0].name
        title = f"Predicted quantiles of {name}, each with its {percent(level)} confidence interval"
        notes = dict.fromkeys(note for each in found.values() for note in each.notes)
        return Titled(title, pl.concat(tables).sort("row", maintain_order=True), tuple(notes))

    @property
    def input_files(self) -> Sequence[str]:
        return next(iter(self.fits.values())).input_files


def loss_rows(rows: Rows) -> Rows:
    """The rows times their weights, in place of the square roots that least squares takes."""
    weighted = rows.frame_spec.weights is not None
    return rows.transformed(Weighting(lambda batch: batch.weights)) if weighted else rows


def from_saved(saved: Saved) -> QuantileFit:
    fields, quantile = fit_fields(saved), saved.number("quantile")
    check_field(0 < quantile < 1, "quantile")
    return QuantileFit(**fields, quantile=quantile, loss=saved.number("loss"))
