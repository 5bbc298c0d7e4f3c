"""The best subset of terms of each size, by an exact search."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from betahat.arrays import Array
from betahat.data.opening import Data
from betahat.data.parallel import thread_map
from betahat.errors import BetahatError, check_choice, check_count
from betahat.linalg.factor import rounding_error
from betahat.linalg.reduced import NEGLIGIBLE, CompressedRows
from betahat.linalg.solution import Solution
from betahat.linalg.subsets import MOST_TERMS, best_of_each_size
from betahat.notes import Note, command, option
from betahat.progress import progress
from betahat.selection.candidates import Candidate, Scope, Terms
from betahat.selection.least_squares import LeastSquaresSpace
from betahat.selection.search import Search, Selection
from betahat.selection.space import CRITERIA, ModelSpace

# A node costs the cube of its columns, and cannot be interrupted.
_MOST_FREE_COLUMNS = 1_200
_MOST_NBEST = 1_000
_MOST_FITTED = 4_096
_MOST_NOISE = 1e-6
_TIED_DIGITS = 10


def best_subsets(
    formula: str,
    data: Data,
    *,
    family: str = "gaussian",
    link: str | None = None,
    criterion: str = "bic",
    keep: str | Sequence[str] | None = None,
    max_size: int | None = None,
    nbest: int = 1,
    split: float | None = None,
    folds: int | str = 10,
    group: str | None = None,
    seed: int = 0,
    weights: str | None = None,
    weight_type: str = "precision",
    subset: str | None = None,
    cov: str | None = None,
    cluster: str | list[str] | None = None,
    lags: int | None = None,
    time: str | None = None,
    level: float = 0.95,
) -> Selection:
    """Find the terms with the least RSS at each size, and choose among the sizes.

    The choice is exact. The search moves whole terms, keeps main effects under their interactions,
    and uses the rows that are complete for the full formula. A model's size is its number of
    coefficients besides the intercept, not counting aliased ones.

    `weights`, `weight_type`, `subset` and `time` are as in `lm`, and with `time` so is `group`. So
    are `cov`, `cluster`, `lags` and `level`, which apply to the chosen fit alone.

    Args:
        formula: The largest model, such as "y ~ ." or "y ~ (a + b + c)^2".
        data: A file, a table, or a dict of columns.
        family: As in `glm`. The search then fits each model by maximum likelihood, and "cp" and
            "adj_r2" do not apply. The formula may allow up to 4,096 models.
        link: As in `glm`.
        criterion: "aic", "aicc", "bic", "cp", "adj_r2", or "cv", which searches within each fold.
        keep: Terms that every model has.
        max_size: The largest size to consider.
        nbest: How many models of each size to list.
        split: Search on this share of the rows, and fit the winner to the others, so that its
            tests and intervals hold.
        folds: For "cv": a count, "loo", or a column.
        group: A column whose groups stay whole in folds and in a split; by default the cluster.
        seed: The seed of the folds and the split.
    """
    criterion = check_choice("criterion", criterion, CRITERIA)
    if (nbest := check_count("nbest", nbest)) > _MOST_NBEST:
        raise BetahatError(
            f"`nbest` is {nbest:,}, and the limit is {_MOST_NBEST:,}. Ask for fewer."
        )
    strategy = Exhaustive(None if max_size is None else check_count("max_size", max_size, 0), nbest)
    search = Search.of(strategy, locals())
    scope = search.scope
    _check_limits(scope)
    outcome = search.run(search.rows)
    sizes = [model.rank - scope.intercept for model in outcome.models]
    terms = [list(scope.names(model.terms)) for model in outcome.models]
    leading = {"size": pl.Series(sizes), "terms": pl.Series(terms, dtype=pl.List(pl.String))}
    title = f"Best subsets for {scope.design.response} by {CRITERIA[criterion]}"
    result = search.result(title, leading, outcome)
    if all(exact := [model.exact for model in outcome.models]):
        return result
    note = Note(
        "sizes_not_proved",
        f"Many subsets fit about equally well. The chosen one is the best of all by "
        f"{CRITERIA[criterion]}, but where `exact` is false a size shows only the best one found.",
    )
    table = result.table.with_columns(exact=pl.Series(exact))
    return replace(result, table=table, notes=(*result.notes, note))


def _check_limits(scope: Scope) -> None:
    free = [scope.design.terms[term] for term in scope.free]
    if len(free) > MOST_TERMS:
        raise BetahatError(
            f"An exact search takes at most {MOST_TERMS} terms, and this has {len(free):,}. "
            "Use " + command("stepwise") + " or `lasso`, or force some terms in with `keep`."
        )
    if (columns := sum(len(term.columns) for term in free)) > _MOST_FREE_COLUMNS:
        widest = max(free, key=lambda term: len(term.columns))
        raise BetahatError(
            f"An exact search takes at most {_MOST_FREE_COLUMNS:,} columns, and this has "
            f"{columns:,}. Put `{widest.name}` in `keep`, or use " + command("stepwise") + "."
        )


def _every_model(scope: Scope, max_size: int | None) -> list[Terms]:
    """Each comes after the models nested in it. Every term is assumed to add a coefficient."""
    models = [scope.kept]
    for term in scope.free:
        within = (terms for terms in models if scope.needs[term] <= terms)
        models += [terms | {term} for terms in within if max_size is None or len(terms) < max_size]
        if len(models) > _MOST_FITTED:
            raise BetahatError(
                f"Under a family every subset is fitted, and there are over {_MOST_FITTED:,}. "
                "Use "
                + command("stepwise")
                + ", or fewer subsets by "
                + option("max_size")
                + " or "
                + option("keep")
                + "."
            )
    return models


class Exhaustive(NamedTuple):
    """The exact search, as a `Strategy`."""

    max_size: int | None
    nbest: int

    @property
    def stops_at_best(self) -> bool:
        return False

    def models(self, space: ModelSpace, criterion: str) -> list[Candidate]:
        scope, reduced = space.scope, space.reduced
        if reduced is None:
            scope.check_size(space.first(scope.kept).rank, space.n, self.max_size)
            return self._best_of_each_rank(space, _every_model(scope, self.max_size))
        columns = [*scope.columns(scope.kept), *scope.columns(scope.free)[scope.intercept :]]
        full = reduced.regress(columns)
        models = self._search(scope, reduced, columns, full, criterion)
        if full.kept.all() or not _loses_residuals(reduced, columns, full):
            return models
        # Whether a column is aliased then depends on the model, so search both ways.
        literal = reduced.literal()
        models += self._search(scope, literal, columns, literal.regress(columns), None)
        return self._best_of_each_rank(space, {model.terms for model in models})

    def _best_of_each_rank(self, space: ModelSpace, models: Collection[Terms]) -> list[Candidate]:
        """By fitting each of the models."""

        def order(model: Candidate) -> tuple[float, int, list[int]]:
            return float(f"{model.misfit:.{_TIED_DIGITS}g}"), len(model.terms), sorted(model.terms)

        by_rank: defaultdict[int, list[Candidate]] = defaultdict(list)
        with progress("Fitting subsets", len(models)) as advance:
            for model in map(space.fit, models):
                if model.misfit < np.inf:
                    by_rank[model.rank].append(model)
                advance(1)
        ranks = sorted(k for k in by_rank if k <= space.scope.most_rank(space.n, self.max_size))
        return [model for k in ranks for model in sorted(by_rank[k], key=order)[: self.nbest]]

    def _search(
        self,
        scope: Scope,
        reduced: CompressedRows,
        columns: list[int],
        full: Solution,
        criterion: str | None,
    ) -> list[Candidate]:
        """Branch and bound on the `full` regression, whose `columns` have the kept terms first.

        With a `criterion`, a long search gives up proving the sizes that cannot win by it.
        """
        free, fixed = scope.free, scope.columns(scope.kept)
        base = int(full.kept[: len(fixed)].sum())
        scope.check_size(base, reduced.n, self.max_size)
        r, least = _free_factor(full, len(fixed))
        if full.perfect:
            r[-1, -1] = np.linalg.norm(reduced.rows @ reduced.widened(full, columns))
        places = {term: place for place, term in enumerate(free)}
        ceilings = None
        anchored = set(scope.design.anchor) <= set(fixed)  # or adjusted R² has two baselines
        if criterion and criterion != "cv" and anchored:
            ceilings = partial(LeastSquaresSpace(scope, reduced).ceilings, criterion, base)
        with progress("Searching subsets", None, "branches") as advance:
            found, _ = best_of_each_size(
                r,
                [len(scope.design.terms[term].columns) for term in free],
                [[places[other] for other in scope.needs[term] - scope.kept] for term in free],
                max_size=scope.most_rank(reduced.n, self.max_size) - base,
                nbest=self.nbest,
                least=least,
                floor=_perfect_rss(full) if full.perfect else 0.0,
                ceilings=ceilings,
                mapper=thread_map,
                advance=advance,
            )
        return [
            Candidate(scope.kept.union(free[place] for place in terms), base + size, rss, exact)
            for terms, size, rss, exact in found
        ]


def _loses_residuals(reduced: CompressedRows, columns: list[int], full: Solution) -> bool:
    """Whether a column that the full model calls aliased has a residual that others may need."""
    x, aliased = reduced.rows[:, columns], ~full.kept
    residuals = np.linalg.norm(x @ full.factor.inverse[:-1, :-1][:, aliased], axis=0)
    return bool((residuals > NEGLIGIBLE * np.linalg.norm(x[:, aliased], axis=0)).any())


def _free_factor(full: Solution, fixed: int) -> tuple[Array, float]:
    """The scaled factor of the columns after the `fixed` ones, and the `least` real residual."""
    lengths = np.linalg.norm(full.factor.r, axis=0)
    r, least = full.factor.r[fixed:, fixed:].copy(), NEGLIGIBLE
    if (aliased := np.flatnonzero(~full.kept[fixed:]) + fixed).size:
        noises = rounding_error(full.factor, full.shift, full.factor.inverse[:, aliased])
        for column, noise in zip(aliased, noises, strict=True):
            if np.linalg.norm(r[:, column - fixed]) <= noise:  # it follows from the fixed ones
                r[:, column - fixed] = 0
            else:
                least = max(least, min(float(noise / lengths[column]), _MOST_NOISE))
    r[:, :-1] /= np.where(lengths, lengths, 1)[fixed:-1]
    return r, least


def _perfect_rss(full: Solution) -> float:
    """The RSS that is rounding error in any submodel, so the predictors' offsets do not count."""
    by = np.append(np.zeros(len(full.beta)), full.shift.by[-1])
    return float(
        rounding_error(full.factor, full.shift._replace(by=by), full.theta[:, None])[0] ** 2
    )
