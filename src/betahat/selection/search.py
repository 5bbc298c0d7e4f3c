"""What every search shares: its rows, its choice of a winner, and the fit that comes of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, update_wrapper
from typing import Any, NamedTuple, Protocol

import numpy as np
import polars as pl

from betahat.arrays import Array, Mask
from betahat.data.opening import Data
from betahat.data.source import Source, as_names
from betahat.data.write import PathLike
from betahat.design.folds import Turn, fold_columns
from betahat.design.frame import RowCounts
from betahat.design.prepare import reading_notes
from betahat.design.rows import Rows
from betahat.design.weights import refuse_sampling
from betahat.display import Section
from betahat.errors import BetahatError, check_count, check_fraction, warn
from betahat.estimators.glm.families import family_and_link
from betahat.estimators.glm.glm import glm
from betahat.estimators.glm.model import Model
from betahat.estimators.ols.lm import lm
from betahat.fit.fit import Fit
from betahat.fit.links import generalized_link
from betahat.fit.notes import SEARCHED
from betahat.fit.predict import Prediction
from betahat.fit.recipe import Recipe
from betahat.fit.request import Request
from betahat.formula.design import MOST_COLUMNS
from betahat.formula.syntax import quote_name
from betahat.formula.terms import Formula
from betahat.linalg.reduced import Reduced
from betahat.linalg.shift import Shift
from betahat.notes import Note, option
from betahat.results import Titled
from betahat.selection.candidates import Candidate, Criteria, Scope, badness
from betahat.selection.clustered_folds import clustered_folds, clustered_split
from betahat.selection.likelihoods import Likelihoods
from betahat.selection.losses import Measure, held_out_losses
from betahat.selection.parts import both, training_rows
from betahat.selection.refitting import each_turn, in_each_turn, reduce_rows
from betahat.wording import counted

# What a search needs of its rows: their factor under least squares, and otherwise their fits.
Searched = Reduced | Likelihoods


def criteria_of(
    scope: Scope, searched: Searched, log_weights: float = 0.0
) -> Criteria | Likelihoods:
    return Criteria(scope, searched, log_weights) if isinstance(searched, Reduced) else searched


class Strategy(Protocol):
    """A way to find good models."""

    @property
    def stops_at_best(self) -> bool:
        """Whether its last model is the winner, rather than the one with the best criterion."""

    @property
    def max_size(self) -> int | None:
        """The largest size that may win."""

    def models(self, scope: Scope, reduced: Searched, criterion: str) -> list[Candidate]: ...


class FitOptions(NamedTuple):
    """The options of `lm`, for the chosen model. Only the first three bear on the criterion."""

    weights: str | None
    weight_type: str
    subset: str | None
    cov: str | None
    cluster: str | list[str] | None
    lags: int | None
    group: str | None
    time: str | None
    level: float


class Division(NamedTuple):
    """How a search divides its rows.

    Attributes:
        split: The share of the rows to search on, if the others are for estimation.
        folds: The folds of criterion="cv".
        group: A column whose groups stay whole in both, in place of the clusters.
    """

    split: float | None
    folds: int | str
    group: str | None
    seed: int


class SearchRun(NamedTuple):
    """A search of some rows.

    Attributes:
        validated: Under criterion="cv", each model's `cv_mse` or `cv_deviance`, and `cv_std_error`.
        estimation: The rows on which to estimate the winner.
    """

    models: list[Candidate]
    winner: int
    validated: dict[str, Array]
    criteria: Criteria | Likelihoods
    row_counts: RowCounts
    estimation: Rows


@dataclass(frozen=True, eq=False)
class Search:
    """A whole procedure, which can be repeated on part of its rows.

    Attributes:
        model: The family and the link; None for least squares.
    """

    rows: Rows
    scope: Scope
    strategy: Strategy
    criterion: str
    division: Division
    options: FitOptions
    model: Model | None

    @classmethod
    def of(
        cls,
        formula: str,
        data: Data,
        strategy: Strategy,
        criterion: str,
        keep: str | Sequence[str] | None,
        division: Division,
        options: FitOptions,
        family_link: tuple[str, str | None],
        most_columns: int = MOST_COLUMNS,
    ) -> Search:
        """Check the options, and prepare the rows."""
        request = Request.of(lm, options._asdict())
        errors = request.errors
        if criterion not in ("cv", "adj_r2", "p"):
            remedy = "Use " + option("criterion", "cv") + "."
            refuse_sampling(request.weight_type, option("criterion", criterion), remedy)
        if criterion == "p" and errors.kind != "classical":
            raise BetahatError(
                option("criterion", "p")
                + f" uses classical tests, not {errors.kind} ones. Use "
                + option("criterion", "bic")
                + " or "
                + option("criterion", "cv")
                + "."
            )
        split, folds, group, seed = division
        family, link = family_and_link(*family_link)
        generalized = (family.name, link) != ("gaussian", "identity")
        rows = request.rows(
            formula,
            data,
            fold_columns(folds, group),
            most_columns=most_columns,
            distribution=family.distribution if generalized else None,
        )
        if not rows.design.formula.intercept and rows.design.anchor:
            # The shift rests on a factor's indicators, which a model may lack.
            rows = replace(rows, shift=Shift.none(len(rows.shift.by)))
        split = None if split is None else check_fraction("split", split, 0.5)
        division = Division(split, folds, group, check_count("seed", seed, 0))
        model = Model(family, generalized_link(link, rows.design.response)) if generalized else None
        return cls(rows, Scope.of(rows.design, keep), strategy, criterion, division, options, model)

    @property
    def units(self) -> tuple[str, ...]:
        """The columns whose groups stay whole."""
        return as_names(self.division.group or self.options.cluster)

    @property
    def needs_rows(self) -> bool:
        """Whether it divides the rows or has a family, so that their factor is not enough."""
        return bool(self.model) or self.criterion == "cv" or self.division.split is not None

    def winner(self, models: list[Candidate], criteria: Criteria | Likelihoods) -> int:
        """The best model's place. A tie goes to the smaller."""
        if self.strategy.stops_at_best:
            return len(models) - 1
        return self._least(criteria.of(self.criterion, models), models)

    def _least(self, values: Array, models: list[Candidate]) -> int:
        ranks, most = np.array([model.rank for model in models]), self.strategy.max_size
        too_large = ranks - self.scope.intercept > (np.inf if most is None else most)
        return int(np.lexsort([ranks, badness(self.criterion, values, ranks), too_large])[0])

    def choose(self, reduced: Reduced) -> frozenset[int]:
        """The winning terms, for a search that does not need the rows."""
        models = self.strategy.models(self.scope, reduced, self.criterion)
        return models[self.winner(models, Criteria(self.scope, reduced))].terms

    def searched(self, rows: Rows) -> tuple[Searched, RowCounts]:
        if self.model is None:
            return reduce_rows(rows)
        likelihoods = Likelihoods(rows, self.model, self.scope)
        return likelihoods, likelihoods.row_counts

    def estimate(self, searched: Searched, terms: frozenset[int]) -> tuple[Array, Mask]:
        """A model's θ among all the columns, and which of its own have an estimate."""
        if not isinstance(searched, Reduced):
            return searched.theta(terms)
        solution = searched.regress(columns := self.scope.columns(terms))
        return searched.widened(solution, columns), solution.kept

    def run(self, rows: Rows) -> SearchRun:
        """Search some or all of its rows."""
        estimation, (split, _, _, seed) = rows, self.division
        if split is not None:
            halves = clustered_split(rows, split, self.units, seed)
            rows = training_rows(halves, 0, halves.count - 1, "searched")
            estimation = training_rows(halves, 0, 0, "held_out")
        reduced, row_counts = self.searched(rows)
        if isinstance(reduced, Reduced) and reduced.regress(range(self.scope.intercept)).perfect:
            raise BetahatError(
                f"`{rows.design.response}` never varies in the {counted(reduced.n, 'row')} "
                "searched, so no term can explain it. Check the response and `subset`."
            )
        criteria = criteria_of(self.scope, reduced, row_counts.log_weights)
        criteria.check(self.criterion)
        models = self.strategy.models(self.scope, reduced, self.criterion)
        if self.criterion != "cv":
            return SearchRun(
                models, self.winner(models, criteria), {}, criteria, row_counts, estimation
            )
        validated = self._validate(rows, reduced, [model.rank for model in models])
        winner = self._least(next(iter(validated.values())), models)
        return SearchRun(models, winner, validated, criteria, row_counts, estimation)

    def _validate(self, rows: Rows, whole: Searched, ranks: list[int]) -> dict[str, Array]:
        """The error of each size, with the search made afresh in every fold."""
        units = () if fold_columns(self.division.folds) else self.units
        folds = clustered_folds(rows, self.division.folds, units, 1, self.division.seed, whole.n)

        def thetas(training: Searched) -> Array:
            best: dict[int, Array] = {}
            for model in self.strategy.models(self.scope, training, self.criterion):
                if model.rank not in best:
                    best[model.rank] = self.estimate(training, model.terms)[0]
            found = sorted(best)  # a fold may skip a size, and the next smaller stands in
            nearest = np.maximum(np.searchsorted(found, ranks, side="right") - 1, 0)
            return np.array([best[found[place]] for place in nearest])

        def on_rows(turn: Turn) -> Array:
            return thetas(self.searched(training_rows(folds, *turn, "training"))[0])

        if isinstance(whole, Reduced):
            name, losses = "cv_mse", held_out_losses(folds, in_each_turn(folds, thetas), Measure())
        else:
            measure = Measure(whole.link, loss=whole.loss)
            name, losses = "cv_deviance", held_out_losses(folds, each_turn(folds, on_rows), measure)
        mean = losses.loss.sum((0, 1)) / losses.weight.sum((0, 1))
        return {name: mean, "cv_std_error": folds.std_error(losses.loss, losses.weight)}

    def _fit(self, outcome: SearchRun) -> Fit:
        """The winner, on the search's own rows: a row that lacks a rejected term stays out."""
        rows, full = outcome.estimation, self.rows.design.formula
        terms = tuple(full.terms[term] for term in sorted(outcome.models[outcome.winner].terms))
        formula = full._replace(terms=terms, cautions=())
        missing = outcome.row_counts.missing if self.division.split is None else ()
        read = {node.code for node in (formula.response, *formula.variables) if node}
        codes = (
            quote_name(name) if rows.source.find(name) else name for name in missing
        )  # or lags
        lacking = [code for code in codes if code not in read]
        subset = both(rows.frame_spec.subset, [f"!is.na({code})" for code in lacking])
        note = SEARCHED
        if self.division.split is not None:
            note = Note(
                "searched_apart",
                f"A search chose these terms on {counted(outcome.row_counts.used, 'other row')}, "
                "so the tests and intervals are not biased by the choice.",
            )
        choice = _Choice(glm if self.model else lm, note, subset, self.options.subset)
        options = self.options._replace(subset=subset)._asdict()
        if self.model:
            options |= {"family": self.model.family.name, "link": self.model.link.function}
        return choice.fit(formula, rows.source, **options)

    def result(self, title: str, leading: dict[str, pl.Series], outcome: SearchRun) -> Selection:
        """The result, whose table starts with the `leading` columns."""
        models, criteria, n = outcome.models, outcome.criteria, outcome.row_counts.used
        measures = criteria.columns(models, self.criterion) | outcome.validated
        table = pl.DataFrame(leading | {name: pl.Series(each) for name, each in measures.items()})
        chosen = models[outcome.winner]
        record, warnings = reading_notes(self.rows)
        if self.criterion != "cv" and 2 * chosen.rank > n and chosen.terms != self.scope.kept:
            text = (
                f"The chosen model has {chosen.rank:,} coefficients for {counted(n, 'row')}. With "
                "a fit this close to perfect, the criterion favours terms that fit noise."
            )
            remedy = "Use " + option("criterion", "cv") + " or " + option("max_size") + "."
            warnings.append(Note("overfitted", text, remedy))
        best = self._fit(outcome)
        warnings += criteria.warnings()
        if self.criterion != "cv" and any(note.code == "overdispersion" for note in best.caveats):
            text = "The counts are overdispersed, so the criterion keeps terms that fit only noise."
            other = (
                "negbin" if self.model and self.model.family.name == "poisson" else "quasibinomial"
            )
            remedy = "Use " + option("criterion", "cv") + " or " + option("family", other) + "."
            warnings.append(Note("search_overdispersed", text, remedy))
        for warning in warnings:
            warn(warning)
        row_counts = outcome.row_counts
        if self.division.split is not None:
            row_counts = self.rows.reduce(lambda batch: batch.frame.row_counts)
        notes = (*warnings, *record, *row_counts.notes(), *self.scope.notes, best.caveats[-1])
        title += f", on {counted(n, 'row')}"
        terms = self.scope.names(chosen.terms)
        return Selection(title, table, notes, self.criterion, terms, outcome.winner, best, self)


class _Choice(NamedTuple):
    """What a chosen fit must remember through an `update`.

    Attributes:
        note: What its p-values are worth, on the rows that `subset` picks.
        asked: The user's own `subset`, without the conditions that the search added.
    """

    estimator: Callable[..., Fit]
    note: Note
    subset: str | None
    asked: str | None

    def fit(self, formula: Formula, data: Data, **options: Any) -> Fit:
        fit = self.estimator(formula, data, **options)
        again = update_wrapper(
            partial(self.refit, fit.require_rows("A search").source), self.estimator
        )
        note = self.note if options.get("subset") == self.subset else SEARCHED
        return replace(fit, caveats=(*fit.caveats, note), recipe=Recipe(again, options))

    def refit(self, source: Source, formula: Formula, data: Data, **options: Any) -> Fit:
        if data is source:
            return self.fit(formula, data, **options)
        if options.get("subset") == self.subset:
            options["subset"] = self.asked
        return self.estimator(formula, data, **options)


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
