"""A penalised fit: its coefficients at each λ, their validation, prediction and saving."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, ClassVar, NamedTuple

import numpy as np
import polars as pl

from betahat.arrays import Array, frozen
from betahat.data.block import Labels
from betahat.data.opening import Data, as_source
from betahat.data.source import as_names
from betahat.data.write import PathLike, check_not_input, written_note
from betahat.display import Section
from betahat.errors import BetahatError, warn
from betahat.formula.design import Design
from betahat.linalg.shift import Shift
from betahat.model.predict import rows_to_predict, tabulate
from betahat.model.response import choose_scale, response_scale
from betahat.model.rows import Batch, Rows
from betahat.model.saved import Saved, require, write_document
from betahat.model.storage import design_from_saved, design_to_saved
from betahat.results import Result, Titled
from betahat.wording import amount, counted

MOST_PENALIZED_COLUMNS = 100_000
MOST_COEFFICIENTS = 2**27
_PRINTED_STEPS = 10
_PRINTED_TERMS = 30


class Validation(NamedTuple):
    """The held-out mean squared error at each λ, and its standard error as glmnet's `cvsd`."""

    description: str
    mse: Array
    std_error: Array


@dataclass(frozen=True, eq=False, repr=False)
class PathPrediction(Titled):
    """A row for each row given: `estimate, extrapolation`. `penalty` is the λ that was used."""

    penalty: float
    scale: str


@dataclass(frozen=True, eq=False, repr=False)
class PenaltyPath(Result):
    """The lasso, the elastic net or ridge regression, at each of a falling sequence of λ.

    Attributes:
        thetas: For each λ, the coefficients of the shifted columns, then −1: see `Solution`.
        scales: The standard deviation of each column of X.
        weights: The weights' column or expression.
        rows: The data; None for a path that was loaded.
        saved_ranges, saved_smearing: For a path without rows, what `predict` needs of them.
    """

    model: ClassVar[str] = "penalized"

    design: Design
    shift: Shift
    l1_ratio: float
    lambdas: Array
    thetas: Array
    scales: Array
    n: int
    weights: str | None
    validation: Validation | None
    caveats: tuple[str, ...]
    rows: Rows | None = None
    saved_ranges: Array | None = None
    saved_smearing: Array | None = None

    @property
    def formula(self) -> str:
        return str(self.design.formula)

    @property
    def method(self) -> str:
        return {1.0: "lasso", 0.0: "ridge"}.get(self.l1_ratio, "elastic net")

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
        """`lambda, nonzero, cv_mse, cv_std_error`. The last two are null without validation."""
        _, mse, std_error = self.validation or (None, None, None)
        nonzero = np.count_nonzero(self.coefs[:, 1:], axis=1)
        return pl.DataFrame(
            {"lambda": self.lambdas, "nonzero": nonzero, "cv_mse": mse, "cv_std_error": std_error},
            schema_overrides={"cv_mse": pl.Float64, "cv_std_error": pl.Float64},
        )

    @cached_property
    def _choices(self) -> dict[str, int]:
        """The places on the path that validation picks."""
        if self.validation is None:
            return {}
        _, mse, std_error = self.validation
        best = int(mse.argmin())
        return {"min": best, "1se": int((mse <= mse[best] + std_error[best]).argmax())}

    @property
    def lambda_min(self) -> float | None:
        """The λ with the least validation error; None without validation."""
        return float(self.lambdas[self._choices["min"]]) if self._choices else None

    @property
    def lambda_1se(self) -> float | None:
        """The largest λ whose error is within one standard error of the least."""
        return float(self.lambdas[self._choices["1se"]]) if self._choices else None

    @cached_property
    def notes(self) -> tuple[str, ...]:  # type: ignore[override]
        notes = list(self.caveats)
        if self.validation and len(self.lambdas) > 1:
            best, (_, mse, std_error) = self._choices["min"], self.validation
            if not self.coefs[self._choices["1se"], 1:].any():
                notes.append(
                    "A model with no predictors validates within one standard error of the best, "
                    "so these columns show little power to predict."
                )
            elif best == 0:
                notes.append("The largest λ validates best. Try larger `lambdas` too.")
            elif (
                best == len(mse) - 1 and self.lambdas[-1] and mse[-2] - mse[-1] > std_error[-1] / 20
            ):
                notes.append("The error is still falling at the smallest λ. Try smaller `lambdas`.")
        return tuple(notes)

    def coef_at(self, at: str | float = "min") -> dict[str, float]:
        """The coefficients by name, at "min", "1se" or any λ."""
        _, theta, inexact = self._solution(at)
        for note in inexact:
            warn(note)
        values = self._coefficients(theta[None])[0]
        return dict(zip(self.terms, values.tolist(), strict=True))

    def _solution(self, at: str | float) -> tuple[float, Array, list[str]]:
        """λ, its θ, and a note if that is not exact."""
        if isinstance(at, str) and at in ("min", "1se"):
            if not self._choices and len(self.lambdas) > 1:
                raise BetahatError(
                    "This path was not validated, so no λ is best. Give one, such as "
                    f"{self.lambdas[-1]:g}, or fit again with `folds`."
                )
            at = float(self.lambdas[self._choices.get(at, 0)])
        if isinstance(at, bool) or not isinstance(at, Real) or not 0 <= float(at) < math.inf:
            raise BetahatError(f'Choose λ with "min", "1se" or a number of 0 or more, not {at!r}.')
        penalty = float(at)
        if (same := np.abs(self.lambdas - penalty) <= 1e-12 * penalty).any():
            return penalty, self.thetas[same.argmax()], []
        if self.rows is not None:
            from betahat.selection.penalized import solve_at

            return penalty, solve_at(self.rows, penalty, self.l1_ratio), []
        if not self.lambdas[-1] < penalty < self.lambdas[0]:
            raise BetahatError(
                f"The saved path runs from λ = {self.lambdas[0]:g} to {self.lambdas[-1]:g}. "
                f"Choose within that, or fit again with {penalty:g} among `lambdas`."
            )
        note = f"λ = {penalty:g} is not on the saved path, so its neighbours were interpolated."
        return penalty, self._interpolated(self.thetas, penalty), [note]

    def _interpolated(self, values: Array, penalty: float) -> Array:
        """A row of `values` for this λ, along a straight line between those of its neighbours."""
        place = float(np.interp(-penalty, -self.lambdas, np.arange(len(self.lambdas))))
        before, share = int(place), place % 1
        return values[before] + share * (values[math.ceil(place)] - values[before])

    @cached_property
    def ranges(self) -> Array:
        """The least and greatest value of each numeric predictor, in the formula's order."""
        if self.rows is None:
            return np.asarray(self.saved_ranges)
        names = _measured(self.design)

        def measure(batch: Batch) -> Array:
            values = np.array([batch.column(name) for name in names], float)
            values = values.reshape(len(names), batch.n)
            ends = [np.fmin.reduce(side, axis=1, initial=np.inf) for side in (values, -values)]
            return np.column_stack(ends)

        least: Array = self.rows.reduce(measure, lambda a, b: np.minimum(a, b))
        return frozen(least * [1, -1])

    def _smearing(self, thetas: Array) -> Array:
        """For each θ, what the response's scale needs of the residuals: see `ResponseScale`."""
        back = response_scale(self.design)
        if back is None or self.rows is None:
            return np.empty((len(thetas), 0))

        def sums(batch: Batch) -> Array:
            terms = (back.residual_terms(-row) for row in batch.matrix.dot(thetas.T))
            return np.array([each.sum(axis=1) for each in terms])

        return self.rows.reduce(sums) / self.n

    def predict(
        self,
        new: Data = None,
        *,
        at: str | float = "min",
        scale: str = "model",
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
                "unknown amount. Leave out `interval`, or use `lm`."
            )
        back, notes = choose_scale(self.design, scale)
        penalty, theta, inexact = self._solution(at)
        rows = self._rows_to_predict(new, as_names(keep), subset)
        if output is not None:
            check_not_input(output, rows.source.files)
        smearing: list[float] = []
        if back and self.saved_smearing is not None:
            smearing = self._interpolated(self.saved_smearing, penalty).tolist()
        elif back:
            smearing = self._smearing(theta[None])[0].tolist()
        limits = self._limits(theta)

        def part(batch: Batch) -> tuple[pl.DataFrame, Counter[str]]:
            mean = rows.response(batch) + batch.matrix.dot(theta)
            beyond = np.zeros(batch.n, bool)
            for name, (low, high) in limits.items():
                if not isinstance(values := batch.column(name), Labels):
                    beyond |= (values < low) | (values > high)
            columns = {"estimate": back.mean(mean, smearing) if back else mean}
            counts = Counter(incomplete=batch.frame.census.incomplete, beyond=int(beyond.sum()))
            return batch.table(columns | {"extrapolation": beyond}), counts

        table, counts = tabulate(rows, part, output)
        name = back.name if back else self.design.response
        return PathPrediction(
            f"Predicted {name}, by {self.method} at λ = {amount(penalty)}",
            table,
            (*inexact, *counts, *notes, *written_note(output)),
            penalty,
            "response" if back else "model",
        )

    def _rows_to_predict(self, new: Data, keep: Sequence[str], subset: str | None) -> Rows:
        if new is not None:
            return rows_to_predict(
                self.design, self.shift, as_source(new), keep=keep, subset=subset
            )
        if self.rows is None or subset is not None:
            cause = "A loaded path has no rows" if subset is None else "`subset` is for new rows"
            raise BetahatError(f"{cause}, so give the rows to predict.")
        return self.rows.reading(keep=keep)

    def _limits(self, theta: Array) -> dict[str, Array]:
        """The ranges of the columns that enter a prediction with this θ."""
        nonzero = (theta != 0).tolist()
        terms = (t for t in self.design.terms if any(nonzero[t.columns.start : t.columns.stop]))
        used = {name for term in terms for node in term.variables for name in node.columns()}
        pairs = zip(_measured(self.design), self.ranges, strict=True)
        return {name: ends for name, ends in pairs if name in used}

    def save(self, path: PathLike) -> None:
        """Write the whole path as JSON, without its rows. `load` reads it back."""
        check_not_input(path, self.rows.source.files if self.rows else ())
        used = np.flatnonzero(self.thetas[:, :-1].any(axis=0))
        smearing = self._smearing(self.thetas) if self.rows else self.saved_smearing
        fields = {"design": design_to_saved(self.design), "l1_ratio": self.l1_ratio, "n": self.n}
        fields |= {"weights": self.weights, "notes": self.caveats, "lambdas": self.lambdas}
        fields |= {"validation": self.validation and self.validation._asdict()}
        fields |= {"shift": self.shift.by, "scales": self.scales, "used": used}
        fields |= {"thetas": self.thetas[:, used], "ranges": self.ranges, "smearing": smearing}
        write_document(path, self.model, fields)

    def sections(self) -> Iterator[Section]:
        mix = f" (l1_ratio {self.l1_ratio:g})" if 0 < self.l1_ratio < 1 else ""
        facts = f"{counted(self.n, 'row')}, {counted(len(self.terms) - 1, 'column')}"
        facts += f", weighted by {self.weights}" if self.weights else ""
        facts += f"; validation: {self.validation.description}" if self.validation else ""
        yield f"{self.method.capitalize()}{mix} for {self.design.response}\n{facts}"
        last = len(self.lambdas) - 1
        steps = {*np.linspace(0, last, _PRINTED_STEPS).round().astype(int), *self._choices.values()}
        places = sorted(steps) if last >= 2 * _PRINTED_STEPS else list(range(last + 1))
        table = self.table[places]
        if self._choices:
            marks = [", ".join(k for k, v in self._choices.items() if v == at) for at in places]
            yield table.with_columns(choice=pl.Series(marks))
        else:
            yield table.select("lambda", "nonzero")
        if len(places) <= last:
            yield f"These are {len(places)} of the {last + 1:,} values of λ."
        yield from self._coefficient_sections()

    def _coefficient_sections(self) -> Iterator[Section]:
        """The coefficients at the chosen λ or, without validation, at a few along the path."""
        shown = {f"at {name}": place for name, place in self._choices.items()}
        if not shown:
            places = np.linspace(0, len(self.lambdas) - 1, 4).round().astype(int)
            shown = {f"at {self.lambdas[place]:g}": place for place in places}
        sizes = np.abs(self.standardized[list(shown.values())]).max(axis=0)
        nonzero = int(np.count_nonzero(sizes))
        largest = np.sort(np.argsort(-sizes, kind="stable")[: min(nonzero, _PRINTED_TERMS)]) + 1
        columns = [0] * self.design.formula.intercept + largest.tolist()
        heading = "Coefficients, in the data's units"
        if nonzero > _PRINTED_TERMS:
            heading += f": the {_PRINTED_TERMS} largest of {nonzero:,}, per standard deviation"
        elif zeros := len(sizes) - nonzero:
            heading += f", leaving out {counted(zeros, 'column')} at zero"
        yield heading
        values = {name: self.coefs[place, columns] for name, place in shown.items()}
        terms = self.terms
        yield pl.DataFrame(
            {"term": pl.Series([terms[j] for j in columns], dtype=pl.String)} | values
        )

    def _values(self) -> dict[str, Any]:
        names = ("formula", "method", "l1_ratio", "n", "lambda_min", "lambda_1se", "terms", "coefs")
        return {name: getattr(self, name) for name in names}


def from_saved(saved: Saved) -> PenaltyPath:
    """The inverse of `PenaltyPath.save`. `docs/shrinkage.md` describes the fields."""
    design = design_from_saved(saved.part("design"), MOST_PENALIZED_COLUMNS + 1)
    width, lambdas = len(design.names), saved.array("lambdas", None)
    require(lambdas.size and lambdas[-1] >= 0 and (np.diff(lambdas) <= 0).all(), "lambdas")
    require(len(lambdas) * width <= MOST_COEFFICIENTS, "lambdas")
    require(0 <= (l1_ratio := saved.number("l1_ratio")) <= 1, "l1_ratio")
    require((n := saved.get("n", int)) > 0, "n")
    used = saved.array("used", None)
    require(np.isin(used, np.arange(width)).all() and (np.diff(used) > 0).all(), "used")
    thetas = np.zeros((len(lambdas), width + 1))
    thetas[:, used.astype(int)], thetas[:, -1] = saved.array("thetas", len(lambdas), len(used)), -1
    validation = None
    if "validation" in saved:
        part = saved.part("validation")
        mse, std_error = (part.array(name, len(lambdas)) for name in ("mse", "std_error"))
        require(min(mse.min(), std_error.min()) >= 0, "validation")
        validation = Validation(part.get("description", str), mse, std_error)
    shift, back = saved.array("shift", width + 1), response_scale(design)
    require(not (shift[0] if design.formula.intercept else shift.any()), "shift")
    terms = len(back.residual_terms(np.zeros(1))) if back else 0
    return PenaltyPath(
        design,
        Shift.of(shift, design.anchor),
        l1_ratio,
        lambdas,
        frozen(thetas),
        saved.array("scales", width),
        n,
        saved.get("weights", str) if "weights" in saved else None,
        validation,
        saved.texts("notes"),
        saved_ranges=saved.array("ranges", len(_measured(design)), 2, finite=False),
        saved_smearing=saved.array("smearing", len(lambdas), terms, finite=False),
    )


def _measured(design: Design) -> list[str]:
    """The predictors that have a range."""
    return [name for name in design.predictors if design.kinds[name] != "text"]
