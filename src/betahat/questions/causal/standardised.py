"""An exposure's effect in a generalised linear model: a difference of means over the rows.

Each row is predicted under each setting of the exposure, and the predictions are averaged
(standardisation). Unlike an odds ratio, such a difference does not move when the model gains a
covariate that is unrelated to the exposure (Greenland, Robins and Pearl 1999).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Array, Indices
from betahat.design.batch import Batch, Transform, variable_values
from betahat.design.binomial import trials
from betahat.design.rows import Rows
from betahat.errors import BetahatError
from betahat.estimators.glm.auxiliary import FamilyModel, Predictions
from betahat.formula.evaluate import evaluate
from betahat.formula.syntax import Node
from betahat.linalg.matrix import Matrix
from betahat.notes import Note, command, option
from betahat.questions.causal.submodels import ColumnRegression, SubmodelEffect
from betahat.wording import amount, counted

_LINK_SCALE = Note(
    "modifier_scale",
    "Effects and confounders are judged by differences in the mean, since an odds ratio changes "
    "on adjustment even without confounding. Modifiers are tested on the scale of the link.",
)
_GROUPED = Note(
    "grouped_trials",
    "The errors take each row as one unit, however many trials it has, so few rows give wide "
    "intervals.",
    "For independent trials, give events and other outcomes a row each, with "
    + option("weight_type", "frequency")
    + ".",
)


class Settings(NamedTuple):
    """The values of an exposure that are compared, with the reference first.

    Attributes:
        values: A factor's codes, or a number's only two values. If there are none, each row's own
            value is compared with that plus 1.
        column: The column that rises by 1, where several of the model's are made from it.
    """

    rows: Rows
    variables: Sequence[Node]
    values: Sequence[float]
    column: str | None = None

    @classmethod
    def of(cls, rows: Rows, variables: Sequence[Node], width: int) -> Settings:
        first, levels = variables[0], rows.design.levels
        if first.code in levels and not variables[1:]:
            return cls(rows, variables, range(len(levels[first.code])))
        if width == 1:
            values = rows.reduce(
                lambda batch: np.unique(batch.frame.values[first.code])[:3],
                lambda some, more: np.union1d(some, more)[:3],
            )
            return cls(rows, variables, values.tolist() if len(values) == 2 else ())
        column, *others = set(first.columns())
        if others or any(variable.code in levels for variable in variables):
            raise BetahatError(
                f"Under a family, `{column}` must be one factor, or numbers made from one column. "
                "Keep one form of it in the formula."
            )
        return cls(rows, variables, (), column)

    @property
    def when(self) -> str:
        """The settings that are compared, in words."""
        first, design = self.variables[0], self.rows.design
        if not self.values:
            return f"as {self.column or first.label} rises by 1"
        labels: Sequence[str] = [amount(value) for value in self.values]
        if first.code in design.levels:
            labels = design.levels[first.code].labels
        elif design.kinds.get(first.code) == "boolean" or first.is_call("I"):
            labels = ("FALSE", "TRUE") if self.values == [0, 1] else labels
        other = "each level" if labels[2:] else labels[1]
        return f"with {first.label} at {other} rather than {labels[0]}"

    def matrices(self, batch: Batch) -> list[Matrix]:
        """The batch's columns under each setting."""
        design, code, used = self.rows.design, self.variables[0].code, batch.frame.used
        own = dict(variable_values(design, batch.frame, batch.block))
        changes: list[dict[str, Any]] = [{code: np.full(batch.n, each)} for each in self.values]
        if self.column:
            columns: dict[str, Any] = dict(batch.block.columns)
            columns[self.column] = columns[self.column] + 1.0
            block = batch.block._replace(columns=columns)
            kept = slice(None) if used is None else used
            raised = {
                each.code: np.asarray(evaluate(each, block, design.learned))[..., kept]
                for each in self.variables
            }
            changes = [{}, raised]
        changes = changes or [{}, {code: own[code] + 1.0}]
        return [
            design.matrix(own | each, np.zeros(batch.n), self.rows.shift.by) for each in changes
        ]


class Standardised:
    """A model of some of the `columns`, and its mean over the rows under each of the `settings`.

    With a `stratum` (a column and a level's place) it is fitted to, and averaged over, that alone.
    """

    def __init__(
        self,
        model: FamilyModel,
        settings: Settings,
        columns: Sequence[int],
        stratum: tuple[str, int] | None = None,
    ) -> None:
        rows, self.settings, self._stratum = settings.rows, settings, stratum
        self._places = np.array([*columns, len(rows.design.names)])
        self._fit = model.fit_rows(rows, self._places, self._inside)
        self.weight, totals, gradients, crossed, self.separated = rows.reduce(self._sums)
        # An exposure that takes part in a separation has an effect at the edge of what is possible.
        self.means = totals / self.weight * (np.nan if crossed else 1)
        self._gradients = gradients / self.weight

    def _inside(self, batch: Batch) -> Indices | slice:
        if self._stratum is None:
            return slice(None)
        name, level = self._stratum
        return np.flatnonzero(self.settings.rows.group_codes(batch, name) == level)

    def _offset(self, batch: Batch) -> Array:
        offsets = self.settings.rows.design.formula.offsets
        return np.broadcast_to(batch.frame.offset(offsets), batch.n).astype(float)

    def _predict(self, batch: Batch, matrix: Matrix) -> Predictions:
        return self._fit.predict(matrix.columns(self._places), self._offset(batch))

    def _sums(self, batch: Batch) -> tuple[Any, ...]:
        inside, totals, gradients, crossed = self._inside(batch), [], [], 0
        weights, offset = batch.weights[inside], self._offset(batch)[inside]
        separated = self._fit.limits(batch.matrix.columns(self._places))[inside] != 0
        for matrix in self.settings.matrices(batch):
            found = self._fit.predict(own := matrix.columns(self._places).take(inside), offset)
            totals.append(weights @ found.mean)
            # An impossible mean leaves its setting no estimate, and so needs no gradient.
            slopes = np.where(np.isfinite(found.slope), found.slope, 0)
            gradients.append(own.transposed_dot(weights * slopes))
            crossed += int(np.count_nonzero(found.separated != separated))
        return weights.sum(), np.array(totals), np.array(gradients), crossed, separated.sum()

    def effect(self, ratios: bool = False) -> SubmodelEffect:
        """Each setting's mean less the reference's, or the logs of their `ratios`."""
        means = np.where(np.isfinite(self.means), self.means, np.nan)
        mix = np.eye(len(means))[1:] - np.eye(len(means))[0]
        with np.errstate(all="ignore"):
            estimate = np.log(means[1:] / means[0]) if ratios else means[1:] - means[0]
            mix = np.nan_to_num(mix / means, posinf=0, neginf=0) if ratios else mix
        gradients = mix @ self._gradients * (self._places < self._places[-1])
        estimate[~np.isfinite(estimate)] = np.nan
        model = ColumnRegression(self._fit.solution, self._places, self._places[-1] + 1)

        def parts(batch: Batch) -> tuple[Array, Array, Array]:
            own = self._predict(batch, batch.matrix)
            under = [self._predict(batch, matrix).mean for matrix in self.settings.matrices(batch)]
            gaps = np.array(under) - means[:, None]
            spread = mix @ np.nan_to_num(gaps, posinf=0, neginf=0) * batch.weights / self.weight
            # Rows outside a stratum can have impossible means, and are given no part in it.
            with np.errstate(invalid="ignore"):
                scale, residuals = own.scale, own.pearson(self.settings.rows.response(batch))
            kept = np.isfinite(residuals) & np.isfinite(scale)
            residuals = np.sqrt(batch.weights) * np.where(kept, residuals, 0)
            return np.where(kept, scale, 0), residuals, spread

        return model.along(gradients, estimate)._replace(nonlinear=parts)

    def working(self, batch: Batch) -> tuple[Array, Array]:
        """The rows' scales and scaled working responses, from a batch in any of the columns."""
        rows = self.settings.rows
        values = variable_values(rows.design, batch.frame, batch.block)
        found = self._predict(batch, rows.design.matrix(values, np.zeros(batch.n), rows.shift.by))
        linear = found.scale * (found.eta - self._offset(batch))
        return found.scale, linear + found.pearson(rows.response(batch))


def standardise(
    model: FamilyModel, settings: Settings, subsets: list[tuple[int, ...]]
) -> tuple[list[Standardised], list[Note]]:
    """A fit to each subset of the columns, and the notes on the second, which has them all."""
    fits = {columns: Standardised(model, settings, columns) for columns in dict.fromkeys(subsets)}
    whole, notes = fits[subsets[1]], [_LINK_SCALE]
    if np.isnan(whole.means).any():
        raise BetahatError(
            f"`{settings.variables[0].label}` helps to predict some outcomes perfectly "
            "(separation), as when one of its levels has no events, so its effect has no interval. "
            "Merge rare levels, use fewer terms, or fit "
            + command("glm")
            + " with "
            + option("method", "firth")
            + "."
        )
    if whole.separated:
        text = (
            f"The covariates predict the outcome of {counted(int(whole.separated), 'row')} "
            "perfectly (separation). The exposure counts as having no effect in those rows."
        )
        notes.append(Note("separation", text))
    if trials(settings.rows.design.formula.response):
        notes.append(_GROUPED)
    return [fits[columns] for columns in subsets], notes


def stratum_effects(
    model: FamilyModel, settings: Settings, strata: str
) -> list[list[SubmodelEffect]]:
    """The differences in each stratum, and the log ratios. They are NaN where no model fits."""
    rows, fits = settings.rows, {}
    levels, failure = range(len(rows.groups[strata])), None
    for level in levels:
        try:
            fits[level] = Standardised(
                model, settings, range(len(rows.design.names)), (strata, level)
            )
        except BetahatError as error:
            failure = error
    if not fits:
        raise BetahatError(f"No level of `{strata}` can be fitted by itself. " + str(failure))

    def effects(ratios: bool) -> list[SubmodelEffect]:
        found = {level: fit.effect(ratios) for level, fit in fits.items()}
        some = next(iter(found.values()))
        blank = some._replace(estimate=some.estimate * np.nan, reach=0 * some.reach)
        return [found.get(level, blank) for level in levels]

    return [effects(False), effects(True)]


@dataclass(frozen=True)
class ScoringStep(Transform):
    """Working weights and responses, so that least squares takes one step of Fisher scoring."""

    model: Standardised

    def __call__(self, batch: Batch, matrix: Matrix) -> Matrix:
        scale, response = self.model.working(batch)
        matrix = matrix.scaled(scale)
        matrix.dense[-1] = np.sqrt(batch.weights) * response
        return matrix
