"""The models of a search under a family: each is fitted once, and judged by its likelihood."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from betahat.arrays import Array, Indices, Mask
from betahat.design.rows import Rows
from betahat.errors import BetahatError, CompletelySeparated
from betahat.estimators.glm.model import Model
from betahat.estimators.glm.submodels import Submodels
from betahat.fit.submodels import Submodel
from betahat.notes import Advice, Note, option
from betahat.results import f_tail
from betahat.selection.candidates import Candidate, Scope, information_criterion
from betahat.wording import counted, listing

Terms = frozenset[int]


class Likelihoods:
    """It serves a search as `Reduced` and `Criteria` together do under least squares.

    A candidate's `rss` is −2 log-likelihood or, without one, the deviance. Separation leaves that
    finite. It is infinite for a model that separates every row, or that does not converge.
    """

    def __init__(self, rows: Rows, model: Model, scope: Scope) -> None:
        self._submodels, self._scope, self._family = Submodels(rows, model), scope, model.family
        self.n, self.row_counts = self._submodels.n, self._submodels.response.counts
        # A negative binomial's loss is Poisson's, since θ varies by model.
        self.link, self.loss = model.link, model.unit_deviance
        self._fits: dict[Terms, Submodel] = {}
        self._failures: dict[Terms, BetahatError] = {}
        if self._family.edge(np.array([mean := self._submodels.response.mean])).any():
            raise BetahatError(
                f"`{rows.design.response}` is {mean:g} in all {counted(self.n, 'row')} searched, "
                "so no term can explain it. Check the response and " + option("subset") + "."
            )

    def submodel(self, terms: Terms) -> Submodel | None:
        """None if it cannot be fitted."""
        if terms not in self._fits and terms not in self._failures:
            within = (self._fits.get(terms - {term}) for term in terms)
            start = next((each.theta for each in within if each and not each.separated), None)
            try:
                self._fits[terms] = self._submodels.fit(self._scope.columns(terms), start)
            except BetahatError as error:
                self._failures[terms] = error
        return self._fits.get(terms)

    def fit(self, terms: Terms) -> Candidate:
        if (found := self.submodel(terms)) is None:
            return Candidate(terms, len(self._scope.columns(terms)), math.inf)
        misfit = found.deviance if math.isnan(found.loglik) else -2 * found.loglik
        return Candidate(terms, found.rank, misfit)

    def first(self, terms: Terms) -> Candidate:
        """The model that a search starts from, which must have a fit."""
        if self.submodel(terms) is None:
            if not isinstance(error := self._failures[terms], CompletelySeparated):
                raise error
            ways = option("direction", "forward") + ", or " if terms != self._scope.kept else ""
            raise BetahatError(
                "The first model separates the outcomes perfectly, so it has no finite estimates "
                "to compare. Use " + ways + Advice("`lasso`.", "`betahat lasso`.")
            )
        return self.fit(terms)

    def moves(self, model: Candidate, terms: Sequence[int]) -> tuple[Array, Indices]:
        """The `rss` and the rank after adding or dropping each of some terms."""
        found = [self.fit(model.terms ^ {term}) for term in terms]
        return np.array([each.rss for each in found]), np.array([each.rank for each in found], int)

    drops = additions = moves

    def moved(self, before: Candidate, after: Candidate) -> None:
        """Nothing depends on where the search stands."""

    def tests(
        self, model: Candidate, terms: Indices, rss: Array, rank: Indices
    ) -> tuple[Array, Array]:
        """Likelihood-ratio χ² for each move or, where the dispersion is estimated, F."""
        df, own = np.abs(rank - model.rank), self._fits[model.terms]
        if self._family.known_dispersion:
            statistic = np.abs(rss - model.rss) * (df > 0)
            return statistic, f_tail(statistic / np.maximum(df, 1), np.maximum(df, 1), math.inf)
        others = [self._fits.get(model.terms ^ {term}, own) for term in terms.tolist()]
        rises = np.array([abs(other.deviance - own.deviance) for other in others])
        spread = np.array([max(own, other, key=lambda m: m.rank).dispersion for other in others])
        with np.errstate(divide="ignore", invalid="ignore"):
            statistic = np.where(df * rises > 0, rises / df / spread, 0)
        return statistic, f_tail(
            statistic, np.maximum(df, 1), self.n - np.maximum(rank, model.rank)
        )

    def has_constant(self, models: Iterable[Terms]) -> bool:
        """No criterion here depends on it."""
        return False

    def value(self, name: str, rss: Array, k: Indices, constant: bool | Mask = False) -> Array:
        return information_criterion(name, rss, k + self._family.extra_parameters, self.n)

    def of(self, name: str, models: Sequence[Candidate]) -> Array:
        _, k, rss, _ = zip(*models, strict=True)
        return self.value(name, np.array(rss), np.array(k))

    @property
    def _has_likelihood(self) -> bool:
        self.first(self._scope.kept)
        return not math.isnan(self._fits[self._scope.kept].loglik)

    def check(self, name: str) -> None:
        if name in ("cp", "adj_r2"):
            raise BetahatError(
                option("criterion", name)
                + " is for least squares. Use "
                + option("criterion", "aic")
                + " or "
                + option("criterion", "cv")
                + "."
            )
        if name not in ("cv", "p") and not self._has_likelihood:
            quasi = self._family.quasi
            cause = f"the {self._family.name} family" if quasi else "a count that is not whole"
            raise BetahatError(
                f"{name.upper()} needs a likelihood, and {cause} has none. Use "
                + option("criterion", "cv")
                + " or, in a stepwise search, "
                + option("criterion", "p")
                + "."
            )

    def columns(self, models: Sequence[Candidate], criterion: str) -> dict[str, Array]:
        """The measures of fit for a search's table."""
        names = ["aic", "bic", *["aicc"] * (criterion == "aicc")] * self._has_likelihood
        deviances = np.array([self._fits[model.terms].deviance for model in models])
        return {"deviance": deviances} | {name: self.of(name, models) for name in names}

    def theta(self, terms: Terms) -> tuple[Array, Mask]:
        """A model's θ among all the columns, and which of its own have a finite estimate."""
        self.first(terms)
        return self._fits[terms].theta, self._fits[terms].kept

    def warnings(self) -> Iterator[Note]:
        """On the models that the search had to pass over."""
        for code, separated, fault in (
            ("search_separation", True, "the outcomes are separated perfectly"),
            ("search_not_converged", False, "the fit does not converge"),
        ):
            errors = self._failures.items()
            if failed := [t for t, e in errors if isinstance(e, CompletelySeparated) == separated]:
                smallest: Terms = min(failed, key=len)
                names = listing(self._scope.names(smallest), most=6)
                text = (
                    f"The search passed over {counted(len(failed), 'model')} in which {fault}. "
                    f"The smallest has {names or 'no terms'}."
                )
                remedy = "Check whether a term was derived from the outcome." * separated
                yield Note(code, text, remedy)
