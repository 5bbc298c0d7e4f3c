"""The models of a search under least squares. Each is fitted from the rows' factor."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from betahat.arrays import Array, Indices, Mask
from betahat.errors import BetahatError
from betahat.linalg.reduced import CompressedRows
from betahat.linalg.solution import Solution
from betahat.linalg.steps import ResidualColumns, drop_costs
from betahat.notes import option
from betahat.results import f_tail
from betahat.selection.candidates import Candidate, Scope, Terms
from betahat.selection.space import ModelSpace, badness, information_criterion, use_cv_or
from betahat.wording import counted

_BISECTIONS = 60
_TIED = 1e-8


class LeastSquaresSpace(ModelSpace):
    """The criteria are those of `Fit`. Cp is RSS/σ̂² − n + 2k, with σ̂² from the full model.

    A stepwise search needs no refit to find what a move would gain: the present model's factor
    gives that for the drops, and the other columns' residuals for the additions.
    """

    reduced: CompressedRows

    def __init__(self, scope: Scope, reduced: CompressedRows, log_weights: float = 0.0) -> None:
        self.scope, self.reduced, self.n, self._log_weights = scope, reduced, reduced.n, log_weights
        y, ones = reduced.rows[:, -1], reduced.rows[:, scope.design.anchor].sum(axis=1)
        centred = y - ones * (ones @ y / (ones @ ones)) if scope.design.anchor else y
        self._about_zero, self._about_mean = float(y @ y), float(centred @ centred)
        self._columns = [term.columns for term in scope.design.terms]
        self._solutions: dict[Terms, Solution] = {}
        self._residuals: ResidualColumns | None = None

    @cached_property
    def _variance(self) -> float:
        """The full model's σ̂²; NaN if it leaves no residuals."""
        if self.reduced.factor is None:
            return math.nan
        full = self.reduced.regress(range(len(self.scope.design.names)))
        return full.rss / (self.n - full.rank) if full.rss and full.rank < self.n else math.nan

    def check(self, criterion: str) -> None:
        if self.reduced.regress(range(self.scope.intercept)).perfect:
            raise BetahatError(
                f"`{self.scope.design.response}` never varies in the {counted(self.n, 'row')} "
                "searched, so no term can explain it. Check the response and `subset`."
            )
        if criterion == "cp" and math.isnan(self._variance):
            raise BetahatError(
                "Cp needs the full model's error variance, and the full model leaves no "
                "residuals. " + use_cv_or("bic")
            )

    def fit(self, terms: Terms) -> Candidate:
        solution = self._solutions[terms] = self.reduced.regress(self.scope.columns(terms))
        return Candidate(terms, solution.rank, solution.rss)

    def first(self, terms: Terms) -> Candidate:
        n, columns = self.n, len(self.scope.columns(terms))
        too_wide = self.reduced.factor is None and len(terms) == len(self._columns)
        if too_wide or (model := self.fit(terms)).rank >= n:
            raise BetahatError(
                f"The first model has {columns:,} columns for {counted(n, 'row')}, so it leaves "
                "no residuals to compare. Use " + option("direction", "forward") + ", or `lasso`."
            )
        return model

    def estimates(self, terms: Terms) -> tuple[Array, Mask]:
        solution = self.reduced.regress(columns := self.scope.columns(terms))
        return self.reduced.widened(solution, columns), solution.kept

    def value(self, criterion: str, models: Iterable[Terms], misfit: Array, rank: Indices) -> Array:
        design = self.scope.design
        if design.formula.intercept or not design.anchor:
            return self._value(criterion, misfit, rank, design.formula.intercept)
        anchor = self._columns.index(design.anchor)
        return self._value(criterion, misfit, rank, np.array([anchor in each for each in models]))

    def _value(self, name: str, rss: Array, k: Indices, constant: bool | Mask) -> Array:
        """A criterion, or "r2", for models that span the `constant` or do not."""
        n = self.n
        with np.errstate(divide="ignore", invalid="ignore"):
            if name == "cp":
                return np.asarray(rss / self._variance - n + 2 * k)
            if name in ("r2", "adj_r2"):
                left = rss / np.where(constant, self._about_mean, self._about_zero)
                left = np.where(k == constant, 1, left)
                return np.asarray(1 - left * ((n - constant) / (n - k) if name == "adj_r2" else 1))
            deviance = n * (np.log(2 * math.pi * rss / n) + 1) - self._log_weights
            return information_criterion(name, deviance, k + 1, n)

    def tests(
        self, model: Candidate, terms: Indices, misfit: Array, rank: Indices
    ) -> tuple[Array, Array]:
        df, df_resid = np.abs(rank - model.rank), self.n - np.maximum(rank, model.rank)
        with np.errstate(divide="ignore", invalid="ignore"):
            variance = np.minimum(misfit, model.misfit) / df_resid
            statistic = np.abs(misfit - model.misfit) / df / variance
        statistic = np.where((df == 0) | (misfit == model.misfit), 0, statistic)
        return statistic, f_tail(statistic, np.maximum(df, 1), df_resid)

    def measures(self, models: Sequence[Candidate]) -> dict[str, Array]:
        names = "r2", "adj_r2", "cp", "aic", "bic"
        rss = np.array([model.misfit for model in models], float)
        return {"rss": rss} | {name: self.values(name, models) for name in names}

    def ceilings(self, name: str, least_rank: int, rss: Array) -> Array:
        """From the least RSS at each rank, the RSS at which each would tie with the best of all.

        Every criterion worsens as the RSS grows, so bisection finds it, from above.
        """
        k, constant = least_rank + np.arange(len(rss)), bool(self.scope.design.anchor)
        best = badness(name, self._value(name, rss, k, constant), k).min()
        low, high = np.zeros_like(rss), np.minimum(rss, self._about_zero)
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            worse = badness(name, self._value(name, middle, k, constant), k) > best
            low, high = np.where(worse, low, middle), np.where(worse, middle, high)
        return high * (1 + _TIED)

    def drops(self, model: Candidate, terms: Sequence[int]) -> tuple[Array, Indices]:
        own = sorted(model.terms)
        ends = accumulate((len(self._columns[term]) for term in own), initial=self.scope.intercept)
        spans = dict(zip(own, pairwise(ends), strict=True))
        groups = [range(*spans[term]) for term in terms]
        rises, lost = drop_costs(self._solutions[model.terms], groups)
        rss, rank = model.misfit + rises, model.rank - lost
        # In a perfect fit only a refit can tell a rise from rounding error.
        for move in np.flatnonzero(np.isnan(rises) | (model.misfit == 0)).tolist():
            smaller = self.reduced.regress(self.scope.columns(model.terms - {terms[move]}))
            rank[move], rss[move] = smaller.rank, smaller.rss
        return rss, rank

    def additions(self, model: Candidate, terms: Sequence[int]) -> tuple[Array, Indices]:
        if self._residuals is None:
            self._residuals = ResidualColumns(self.reduced.rows)
            kept = self._solutions[model.terms].kept
            self._residuals.absorb(np.array(self.scope.columns(model.terms))[kept].tolist())
        gains, ranks = self._residuals.gains([self._columns[term] for term in terms])
        return np.maximum(model.misfit - gains, 0), model.rank + ranks

    def moved(self, before: Candidate, after: Candidate) -> None:
        (term,) = before.terms ^ after.terms
        self._solutions = {after.terms: self._solutions[after.terms]}
        if self._residuals and after.rank - before.rank == len(self._columns[term]):
            self._residuals.absorb(self._columns[term])
        else:
            self._residuals = None
