"""The models of a search under a family: each is fitted once, and judged by its likelihood."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from betahat.arrays import Array, Indices, Mask
from betahat.design.rows import Rows
from betahat.errors import BetahatError, CompletelySeparated
from betahat.estimators.glm.auxiliary import FamilyModel, Submodel
from betahat.notes import Advice, Note, option
from betahat.results import f_tail
from betahat.selection.candidates import Candidate, Scope, Terms
from betahat.selection.space import ModelSpace, information_criterion, use_cv_or
from betahat.wording import counted, listing


class LikelihoodSpace(ModelSpace):
    """Separation leaves a model's misfit finite, unless every row is separated."""

    def __init__(self, scope: Scope, rows: Rows, family: FamilyModel) -> None:
        self.scope, self._family, self._submodels = scope, family, family.submodels(rows)
        self.row_counts = self._submodels.row_counts
        self.n = self.row_counts.used
        self._fits: dict[Terms, Submodel] = {}
        self._failures: dict[Terms, BetahatError] = {}
        if (mean := self._submodels.extreme) is not None:
            raise BetahatError(
                f"`{rows.design.response}` is {mean:g} in all {counted(self.n, 'row')} searched, "
                "so no term can explain it. Check the response and " + option("subset") + "."
            )

    def _submodel(self, terms: Terms) -> Submodel | None:
        """None if it cannot be fitted."""
        if terms not in self._fits and terms not in self._failures:
            within = (self._fits.get(terms - {term}) for term in terms)
            start = next((each.theta for each in within if each and not each.separated), None)
            try:
                self._fits[terms] = self._submodels.fit(self.scope.columns(terms), start)
            except BetahatError as error:
                self._failures[terms] = error
        return self._fits.get(terms)

    def fit(self, terms: Terms) -> Candidate:
        if (found := self._submodel(terms)) is None:
            return Candidate(terms, len(self.scope.columns(terms)), math.inf)
        misfit = found.deviance if math.isnan(found.loglik) else -2 * found.loglik
        return Candidate(terms, found.rank, misfit)

    def first(self, terms: Terms) -> Candidate:
        if self._submodel(terms) is None:
            if not isinstance(error := self._failures[terms], CompletelySeparated):
                raise error
            ways = option("direction", "forward") + ", or " if terms != self.scope.kept else ""
            raise BetahatError(
                "The first model separates the outcomes perfectly, so it has no finite estimates "
                "to compare. Use " + ways + Advice("`lasso`.", "`betahat lasso`.")
            )
        return self.fit(terms)

    def estimates(self, terms: Terms) -> tuple[Array, Mask]:
        self.first(terms)
        return self._fits[terms].theta, self._fits[terms].kept

    def value(self, criterion: str, models: Iterable[Terms], misfit: Array, rank: Indices) -> Array:
        return information_criterion(
            criterion, misfit, rank + self._family.extra_parameters, self.n
        )

    def tests(
        self, model: Candidate, terms: Indices, misfit: Array, rank: Indices
    ) -> tuple[Array, Array]:
        """Likelihood-ratio χ² for each move or, where the dispersion is estimated, F."""
        df, own = np.abs(rank - model.rank), self._fits[model.terms]
        if self._family.known_dispersion:
            statistic = np.abs(misfit - model.misfit) * (df > 0)
            return statistic, f_tail(statistic / np.maximum(df, 1), np.maximum(df, 1), math.inf)
        others = [self._fits.get(model.terms ^ {term}, own) for term in terms.tolist()]
        rises = np.array([abs(other.deviance - own.deviance) for other in others])
        spread = np.array([max(own, other, key=lambda m: m.rank).dispersion for other in others])
        with np.errstate(divide="ignore", invalid="ignore"):
            statistic = np.where(df * rises > 0, rises / df / spread, 0)
        return statistic, f_tail(
            statistic, np.maximum(df, 1), self.n - np.maximum(rank, model.rank)
        )

    @property
    def _has_likelihood(self) -> bool:
        self.first(self.scope.kept)
        return not math.isnan(self._fits[self.scope.kept].loglik)

    def check(self, criterion: str) -> None:
        if criterion in ("cp", "adj_r2"):
            raise BetahatError(
                option("criterion", criterion) + " is for least squares. " + use_cv_or("aic")
            )
        if criterion not in ("cv", "p") and not self._has_likelihood:
            cause = self._family.without_likelihood
            raise BetahatError(
                f"{criterion.upper()} needs a likelihood, and {cause} has none. Use "
                + option("criterion", "cv")
                + " or, in a stepwise search, "
                + option("criterion", "p")
                + "."
            )

    def measures(self, models: Sequence[Candidate]) -> dict[str, Array]:
        names = ("aic", "bic") if self._has_likelihood else ()
        deviances = np.array([self._fits[model.terms].deviance for model in models])
        return {"deviance": deviances} | {name: self.values(name, models) for name in names}

    def warnings(self) -> Iterator[Note]:
        for code, separated, fault in (
            ("search_separation", True, "the outcomes are separated perfectly"),
            ("search_not_converged", False, "the fit does not converge"),
        ):
            errors = self._failures.items()
            if failed := [t for t, e in errors if isinstance(e, CompletelySeparated) == separated]:
                smallest: Terms = min(failed, key=len)
                names = listing(self.scope.names(smallest), most=6)
                text = (
                    f"The search passed over {counted(len(failed), 'model')} in which {fault}. "
                    f"The smallest has {names or 'no terms'}."
                )
                remedy = "Check whether a term was derived from the outcome." * separated
                yield Note(code, text, remedy)
