"""What every search shares: its rows, its choice of a winner, and the fit that comes of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import polars as pl

from betahat.arrays import Array
from betahat.data.changes import in_one_call
from betahat.data.opening import Data
from betahat.data.source import as_names
from betahat.data.write import PathLike
from betahat.design.folds import Folds, Turn, fold_columns
from betahat.design.frame import RowCounts
from betahat.design.prepare import reading_notes
from betahat.design.rows import Rows
from betahat.design.weights import refuse_sampling
from betahat.display import Section
from betahat.errors import BetahatError, check_count, check_fraction, warn
from betahat.estimators.glm.auxiliary import FamilyModel, family_model
from betahat.estimators.glm.glm import glm
from betahat.estimators.ols.lm import lm
from betahat.fit.fit import Fit
from betahat.fit.notes import SEARCHED
from betahat.fit.predict import Prediction
from betahat.fit.request import Request
from betahat.formula.design import MOST_COLUMNS
from betahat.linalg.shift import Shift
from betahat.notes import Note, option
from betahat.results import Titled
from betahat.selection.candidates import Candidate, Scope
from betahat.selection.chosen import ChosenEstimator, same_rows
from betahat.selection.clustered_folds import clustered_folds, clustered_split
from betahat.selection.least_squares import LeastSquaresSpace
from betahat.selection.likelihoods import LikelihoodSpace
from betahat.selection.losses import ErrorMeasure, FoldFits, held_out_losses
from betahat.selection.parts import training_rows
from betahat.selection.refitting import each_factor, each_turn, reduce_rows
from betahat.selection.space import ModelSpace, badness, use_cv_or
from betahat.wording import counted

T = TypeVar("T")

# The options that go to the estimator. Only the first three bear on the criterion.
_FIT_OPTIONS = ("weights", "weight_type", "subset", "cov", "cluster", "lags", "time", "level")


class Strategy(Protocol):
    """A way to find good models."""

    @property
    def stops_at_best(self) -> bool:
        """Whether its last model is the winner, rather than the one with the best criterion."""

    @property
    def max_size(self) -> int | None:
        """The largest size that may win."""

    def models(self, space: ModelSpace, criterion: str) -> list[Candidate]: ...


class SearchRun(NamedTuple):
    """A search of some rows.

    Attributes:
        validated: Under criterion="cv", each model's `cv_mse` or `cv_deviance`, and `cv_std_error`.
        estimation: The rows on which to estimate the winner.
    """

    models: list[Candidate]
    winner: int
    validated: dict[str, Array]
    space: ModelSpace
    row_counts: RowCounts
    estimation: Rows


@dataclass(frozen=True, eq=False, kw_only=True)
class Search:
    """A whole procedure, which can be repeated on part of its rows.

    Attributes:
        split: The share of the rows to search on, if the others are for estimation.
        folds: The folds of criterion="cv".
        units: The columns whose groups stay whole in both.
        family: How each model is fitted; None if the rows' factor gives them all.
        estimator, options: What fits the chosen model.
    """

    rows: Rows
    scope: Scope
    strategy: Strategy
    criterion: str
    split: float | None
    folds: int | str
    units: tuple[str, ...]
    seed: int
    family: FamilyModel | None
    estimator: Callable[..., Fit]
    options: Mapping[str, Any]

    @classmethod
    def of(
        cls, strategy: Strategy, arguments: Mapping[str, Any], most_columns: int = MOST_COLUMNS
    ) -> Search:
        """Check the `arguments` that both searches take, and prepare the rows."""
        criterion, split, folds, group = (
            arguments[n] for n in ("criterion", "split", "folds", "group")
        )
        options = {name: arguments[name] for name in _FIT_OPTIONS}
        options["group"] = group if options["time"] else None
        family = family_model(arguments["family"], arguments["link"])
        estimator, options = (glm, {**options, **family.options}) if family else (lm, options)
        request = Request.of(estimator, options)
        if criterion not in ("cv", "adj_r2", "p"):
            remedy = "Use " + option("criterion", "cv") + "."
            refuse_sampling(request.weight_type, option("criterion", criterion), remedy)
        if criterion == "p" and (kind := request.errors.kind) != "classical":
            reason = f" uses classical tests, not {kind} ones. "
            raise BetahatError(option("criterion", "p") + reason + use_cv_or("bic"))
        rows = request.rows(
            arguments["formula"],
            arguments["data"],
            fold_columns(folds, group),
            most_columns=most_columns,
            distribution=family and family.distribution,
        )
        if not rows.design.formula.intercept and rows.design.anchor:
            # The shift rests on a factor's indicators, which a model may lack.
            rows = replace(rows, shift=Shift.none(len(rows.shift.by)))
        return cls(
            rows=rows,
            scope=Scope.of(rows.design, arguments["keep"]),
            strategy=strategy,
            criterion=criterion,
            split=None if split is None else check_fraction("split", split, 0.5),
            folds=folds,
            units=as_names(group or options["cluster"]),
            seed=check_count("seed", arguments["seed"], 0),
            family=family,
            estimator=estimator,
            options=options,
        )

    def space(self, rows: Rows) -> tuple[ModelSpace, RowCounts]:
        """Its models on some or all of its rows."""
        if self.family:
            space = LikelihoodSpace(self.scope, rows, self.family)
            return space, space.row_counts
        reduced, row_counts = reduce_rows(rows)
        return LeastSquaresSpace(self.scope, reduced, row_counts.log_weights), row_counts

    def each_space(self, folds: Folds, function: Callable[[ModelSpace], T]) -> dict[Turn, T]:
        """A function of its models on each turn's training rows."""
        if self.family:
            return each_turn(
                folds, lambda turn: function(self.space(training_rows(folds, *turn, "training"))[0])
            )
        return each_factor(folds, lambda reduced: function(LeastSquaresSpace(self.scope, reduced)))

    def winner(self, models: list[Candidate], space: ModelSpace) -> int:
        """The best model's place. A tie goes to the smaller."""
        if self.strategy.stops_at_best:
            return len(models) - 1
        return self._least(space.values(self.criterion, models), models)

    def _least(self, values: Array, models: list[Candidate]) -> int:
        ranks, most = np.array([model.rank for model in models]), self.strategy.max_size
        too_large = ranks - self.scope.intercept > (np.inf if most is None else most)
        return int(np.lexsort([ranks, badness(self.criterion, values, ranks), too_large])[0])

    @in_one_call
    def run(self, rows: Rows) -> SearchRun:
        """Search some or all of its rows."""
        estimation = rows
        if self.split is not None:
            halves = clustered_split(rows, self.split, self.units, self.seed)
            rows = training_rows(halves, 0, halves.count - 1, "searched")
            estimation = training_rows(halves, 0, 0, "held_out")
        space, row_counts = self.space(rows)
        space.check(self.criterion)
        models = self.strategy.models(space, self.criterion)
        if self.criterion == "cv":
            validated = self._validate(rows, space.n, [model.rank for model in models])
            winner = self._least(next(iter(validated.values())), models)
        else:
            validated, winner = {}, self.winner(models, space)
        return SearchRun(models, winner, validated, space, row_counts, estimation)

    def _validate(self, rows: Rows, n: int, ranks: list[int]) -> dict[str, Array]:
        """The error of each size, with the search made afresh in every fold."""
        units = () if fold_columns(self.folds) else self.units
        folds = clustered_folds(rows, self.folds, units, seed=self.seed, n=n)

        def thetas(training: ModelSpace) -> Array:
            best: dict[int, Array] = {}
            for model in self.strategy.models(training, self.criterion):
                if model.rank not in best:
                    best[model.rank] = training.estimates(model.terms)[0]
            found = sorted(best)  # a fold may skip a size, and the next smaller stands in
            nearest = np.maximum(np.searchsorted(found, ranks, side="right") - 1, 0)
            return np.array([best[found[place]] for place in nearest])

        name, measure = "cv_mse", ErrorMeasure()
        if self.family:
            name, measure = "cv_deviance", ErrorMeasure(self.family.link, loss=self.family.loss)
        losses = held_out_losses(FoldFits(folds, self.each_space(folds, thetas)), measure)
        mean = losses.loss.sum((0, 1)) / losses.weight.sum((0, 1))
        return {name: mean, "cv_std_error": folds.std_error(losses.loss, losses.weight)}

    def _fit(self, outcome: SearchRun) -> Fit:
        """The winner, on the search's own rows: a row that lacks a rejected term stays out."""
        rows, full = outcome.estimation, self.rows.design.formula
        terms = tuple(full.terms[term] for term in sorted(outcome.models[outcome.winner].terms))
        formula = full._replace(terms=terms, cautions=())
        if self.split is None:
            note, subset = SEARCHED, same_rows(rows, formula, outcome.row_counts.missing)
        else:
            text = (
                f"A search chose these terms on {counted(outcome.space.n, 'other row')}, so the "
                "tests and intervals are not biased by the choice."
            )
            note, subset = Note("searched_apart", text), same_rows(rows, formula, ())
        chosen = ChosenEstimator(self.estimator, note, subset, self.options["subset"])
        return chosen.fit(formula, rows.source, **{**self.options, "subset": subset})

    def _warnings(self, outcome: SearchRun, best: Fit) -> Iterator[Note]:
        chosen, n = outcome.models[outcome.winner], outcome.space.n
        use_cv = "Use " + option("criterion", "cv") + " or "
        if self.criterion != "cv" and 2 * chosen.rank > n and chosen.terms != self.scope.kept:
            text = (
                f"The chosen model has {chosen.rank:,} coefficients for {counted(n, 'row')}. With "
                "a fit this close to perfect, the criterion favours terms that fit noise."
            )
            yield Note("overfitted", text, use_cv + option("max_size") + ".")
        yield from outcome.space.warnings()
        if self.criterion != "cv" and any(note.code == "overdispersion" for note in best.caveats):
            text = "The counts are overdispersed, so the criterion keeps terms that fit only noise."
            other = "negbin" if best.distribution and best.distribution.counts else "quasibinomial"
            yield Note("search_overdispersed", text, use_cv + option("family", other) + ".")

    def result(self, title: str, leading: dict[str, pl.Series], outcome: SearchRun) -> Selection:
        """The result, whose table starts with the `leading` columns."""
        models, winner, validated, space, row_counts, _ = outcome
        measures = space.measures(models) | validated
        if self.criterion == "aicc":
            measures["aicc"] = space.values("aicc", models)
        best = self._fit(outcome)
        record, warnings = reading_notes(self.rows)
        warnings += self._warnings(outcome, best)
        for warning in warnings:
            warn(warning)
        if self.split is not None:
            row_counts = self.rows.reduce(lambda batch: batch.frame.row_counts)
        notes = (*warnings, *record, *row_counts.notes(), *self.scope.notes, best.caveats[-1])
        title += f", on {counted(space.n, 'row')}"
        table, terms = pl.DataFrame({**leading, **measures}), self.scope.names(models[winner].terms)
        return Selection(title, table, notes, self.criterion, terms, winner, best, self)


@dataclass(frozen=True, eq=False, repr=False)
class Selection(Titled):
    """The models that a search found, and the one that it chose.

    Attributes:
        terms: The chosen terms.
        chosen: Their row in `table`.
        best: Their fit, on the search's rows or, after a `split`, on the others.
        search: The procedure, which `cv` and `holdout` repeat.
    """

    criterion: str
    terms: tuple[str, ...]
    chosen: int
    best: Fit
    search: Search = field(repr=False)

    def predict(self, new: Data = None, **options: Any) -> Prediction:
        """The chosen model's predictions: see `Fit.predict`."""
        return self.best.predict(new, **options)

    def save(self, path: PathLike) -> None:
        """Save the chosen model: see `Fit.save`."""
        self.best.save(path)

    def sections(self) -> Iterator[Section]:
        yield self.title
        marks = ["*" if row == self.chosen else "" for row in range(self.table.height)]
        hidden = {"terms", "r2", "cp"} - {self.criterion}
        shown = [self.table[name] for name in self.table.columns if name not in hidden]
        if "terms" in self.table.columns:  # last, where it can wrap
            shown.append(self.table["terms"].list.join(", ").replace("", "(none)"))
        yield pl.DataFrame([pl.Series(" ", marks), *shown])
        yield f"* Chosen: {self.best.formula}"
