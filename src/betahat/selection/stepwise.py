"""A search that adds or drops one term at a time, as R's `step` does."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from betahat.arrays import Array, Indices, Mask
from betahat.data.opening import Data
from betahat.errors import BetahatError, check_choice, check_count, check_fraction
from betahat.formula.design import MOST_COLUMNS
from betahat.formula.lookup import find_terms
from betahat.notes import option
from betahat.progress import progress
from betahat.selection.candidates import Candidate, Scope, Terms
from betahat.selection.search import Search, Selection
from betahat.selection.space import CRITERIA, ModelSpace, badness, use_cv_or

DIRECTIONS = {"both": "Stepwise", "forward": "Forward", "backward": "Backward"}
_MOST_WIDE_COLUMNS = 100_000
# Values that agree to this relative precision are tied.
_TIED = 1e-11


def stepwise(
    formula: str,
    data: Data,
    *,
    family: str = "gaussian",
    link: str | None = None,
    direction: str = "both",
    criterion: str = "aic",
    keep: str | Sequence[str] | None = None,
    start: str | Sequence[str] | None = None,
    path: bool = False,
    max_size: int | None = None,
    enter: float = 0.05,
    remove: float = 0.10,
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
    """Add or drop the term that helps most, until none helps.

    The search moves whole terms, keeps main effects under their interactions, and uses the rows
    that are complete for the full formula. A forward search may have more columns than rows.

    `weights`, `weight_type`, `subset` and `time` are as in `lm`, and with `time` so is `group`. So
    are `cov`, `cluster`, `lags` and `level`, which apply to the chosen fit alone.

    Args:
        formula: The largest model, such as "y ~ ." or "y ~ (a + b + c)^2".
        data: A file, a table, or a dict of columns.
        family: As in `glm`. The search then fits each model by maximum likelihood, and "cp" and
            "adj_r2" do not apply.
        link: As in `glm`.
        direction: "forward" starts from `keep`; "backward" and "both" from the full model.
        criterion: "aic", "aicc", "bic", "cp", "adj_r2"; "p" for F or χ² tests; or "cv", which walks
            the whole path within each fold.
        keep: Terms that every model has.
        start: The terms to start from instead. "1" is the intercept alone.
        path: Walk on through every size, and then pick the best. "both" then walks backward.
        max_size: The most coefficients, besides the intercept, that the chosen model may have.
        enter: For "p", a term enters below this.
        remove: For "p", a term leaves above this.
        split: Search on this share of the rows, and fit the winner to the others, so that its
            tests and intervals hold.
        folds: For "cv": a count, "loo", or a column.
        group: A column whose groups stay whole in folds and in a split; by default the cluster.
        seed: The seed of the folds and the split.
    """
    direction = check_choice("direction", direction, DIRECTIONS)
    criterion = check_choice("criterion", criterion, [*CRITERIA, "p"])
    enter, remove = check_fraction("enter", enter, 0.05), check_fraction("remove", remove, 0.1)
    if path := bool(path) or criterion == "cv":
        direction = "backward" if direction == "both" else direction
    if criterion == "p" and path:
        raise BetahatError("p-values cannot pick the best of a path. " + use_cv_or("bic"))
    if criterion == "p" and direction == "both" and enter > remove:
        raise BetahatError(
            "With "
            + option("enter", enter)
            + " above "
            + option("remove", remove)
            + " a term could enter and leave for ever. Make the second at least the first."
        )
    max_size = None if max_size is None else check_count("max_size", max_size, 0)
    strategy = StepwiseSearch(direction, path, max_size, enter, remove)
    from_small = direction == "forward" or start is not None
    search = Search.of(strategy, locals(), _MOST_WIDE_COLUMNS if from_small else MOST_COLUMNS)
    scope = search.scope
    if from_small:
        first = scope.completed(find_terms(scope.design, start, "start"))
        search = replace(search, strategy=strategy._replace(start=first))
    outcome = search.run(search.rows)
    title = (
        f"{DIRECTIONS[direction]} {'path' if path else 'search'} for {scope.design.response} by "
        + CRITERIA.get(criterion, "p-values")
    )
    leading = _steps(scope, outcome.models)
    if criterion == "p":
        leading |= _tests(outcome.models, outcome.space)
    return search.result(title, leading, outcome)


def _steps(scope: Scope, models: list[Candidate]) -> dict[str, pl.Series]:
    pairs = [(before.terms, after.terms) for before, after in pairwise(models)]
    return {
        "step": pl.Series(range(len(models))),
        "action": pl.Series(["start", *("add" if old < new else "drop" for old, new in pairs)]),
        "term": pl.Series([None, *(scope.names(a ^ b)[0] for a, b in pairs)], dtype=pl.String),
        "size": pl.Series([model.rank - scope.intercept for model in models]),
    }


def _tests(models: list[Candidate], space: ModelSpace) -> dict[str, pl.Series]:
    tests = [
        space.tests(
            old, np.array([*old.terms ^ new.terms]), np.array([new.misfit]), np.array([new.rank])
        )
        for old, new in pairwise(models)
    ]
    return {
        name: pl.Series([None, *(test[place].item() for test in tests)], dtype=pl.Float64)
        for place, name in enumerate(("statistic", "p_value"))
    }


class StepwiseSearch(NamedTuple):
    """The stepwise search, as a `Strategy`.

    Attributes:
        start: The first model's terms; None for them all.
    """

    direction: str
    path: bool
    max_size: int | None
    enter: float
    remove: float
    start: Terms | None = None

    @property
    def stops_at_best(self) -> bool:
        return not self.path

    def models(self, space: ModelSpace, criterion: str) -> list[Candidate]:
        walk = _Walk(self, space, criterion)
        models = [walk.model]
        with progress("Stepping", None, "steps") as advance:
            while walk.step():
                models.append(walk.model)
                advance(1)
        return models


class _Moves(NamedTuple):
    """The terms that could be added or dropped, and the model that each would give."""

    terms: Indices
    misfit: Array
    rank: Indices

    def joined(self, other: _Moves) -> _Moves:
        return _Moves(*(np.append(*pair) for pair in zip(self, other, strict=True)))


_NO_MOVES = _Moves(np.empty(0, np.intp), np.empty(0), np.empty(0, np.intp))


class _Walk:
    """A search under way. The move that promises most is checked by a refit before it is taken."""

    def __init__(self, steps: StepwiseSearch, space: ModelSpace, criterion: str) -> None:
        self._steps, self._space, scope = steps, space, space.scope
        # Validation chooses only among a path's sizes, so AIC orders the steps.
        self._criterion = "aic" if criterion == "cv" else criterion
        self._most_rank = scope.most_rank(space.n, steps.max_size)
        scope.check_size(space.fit(scope.kept).rank, space.n, steps.max_size)
        start = frozenset(range(len(scope.needs))) if steps.start is None else steps.start
        self.model, self._seen = self._space.first(start), {start}

    def step(self) -> bool:
        """Take the best move, if there is one to take."""
        moves = self._drops().joined(self._additions())
        checked: dict[int, Candidate] = {}
        while (move := self._best(moves)) is not None and move not in checked:
            model = checked[move] = self._space.fit(self.model.terms ^ {int(moves.terms[move])})
            moves.misfit[move], moves.rank[move] = model.misfit, model.rank
        if move is None or checked[move].terms in self._seen:  # F tests can go round in a circle
            return False
        self._space.moved(self.model, checked[move])
        self.model = checked[move]
        self._seen.add(self.model.terms)
        return True

    def _drops(self) -> _Moves:
        model, scope = self.model, self._space.scope
        if self._steps.direction == "forward":
            return _NO_MOVES
        terms = sorted(model.terms - scope.kept.union(*(scope.needs[t] for t in model.terms)))
        return _Moves(np.array(terms, np.intp), *self._space.drops(model, terms))

    def _additions(self) -> _Moves:
        model, needs = self.model, self._space.scope.needs
        if self._steps.direction == "backward" or model.rank >= self._most_rank or not model.misfit:
            return _NO_MOVES
        terms = [
            t for t, needed in enumerate(needs) if t not in model.terms and needed <= model.terms
        ]
        return _Moves(np.array(terms), *self._space.additions(model, terms)) if terms else _NO_MOVES

    def _best(self, moves: _Moves) -> int | None:
        """The place of the move to take; None if the walk is over."""
        model, steps = self.model, self._steps
        dropping = np.array([term in model.terms for term in moves.terms.tolist()], bool)
        if (idle := np.flatnonzero(dropping & (moves.rank == model.rank))).size:
            return int(idle[-1])  # as in R, a term that adds nothing goes first
        adding = (model.rank < moves.rank) & (moves.rank <= self._most_rank)
        allowed = adding | (dropping & (moves.rank > 0))  # a model needs a column
        allowed &= moves.misfit < np.inf  # or it cannot be fitted
        if not allowed.any():
            return None
        forced = steps.path or model.rank > self._most_rank
        if self._criterion == "p":
            return self._best_by_tests(moves, allowed & dropping, allowed & adding, forced)
        models = (model.terms ^ {term} for term in moves.terms.tolist())
        values = self._badness(models, moves.misfit, moves.rank)
        move = _first_least(values, allowed)
        now = self._badness([model.terms], np.array([model.misfit]), np.array([model.rank]))[0]
        perfect = dropping[move] and not moves.misfit[move]
        return move if forced or perfect or not _at_most(now, values[move]) else None

    def _best_by_tests(
        self, moves: _Moves, dropping: Mask, adding: Mask, forced: bool
    ) -> int | None:
        """The weakest term that may leave, or else the strongest that may enter."""
        statistic, p = self._space.tests(self.model, *moves)
        if (leaving := dropping & (forced | (p > self._steps.remove))).any():
            return _first_least(-p, leaving)
        if (entering := adding & ((p < self._steps.enter) | (self.model.rank == 0))).any():
            least = p <= p[entering].min() * (1 + _TIED)  # small p-values underflow together
            return _first_least(-statistic, entering & least)
        return None

    def _badness(self, models: Iterable[Terms], misfit: Array, rank: Indices) -> Array:
        values = self._space.value(self._criterion, models, misfit, rank)
        return badness(self._criterion, values, rank)


def _at_most(values: Any, limit: float) -> Any:
    return values <= (limit + _TIED * abs(limit) if np.isfinite(limit) else limit)


def _first_least(values: Array, allowed: Mask) -> int:
    """The allowed move of least value. Of tied moves, a drop and then the earliest term wins."""
    return int(np.argmax(allowed & _at_most(values, values[allowed].min())))
