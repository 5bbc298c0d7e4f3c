"""The options that all estimators and searches share, and the rows that they describe."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from betahat.covariance.spec import CovarianceSpec
from betahat.data.opening import Data, as_source
from betahat.data.source import Source
from betahat.design.lagged import Timeline
from betahat.design.prepare import expand_on, prepare
from betahat.design.rows import Rows
from betahat.design.weights import PRECISION, WeightType, weight_type_of
from betahat.errors import check_fraction
from betahat.fit.recipe import Recipe
from betahat.formula.lags import lags_in
from betahat.formula.parser import parse
from betahat.formula.terms import Formula

_COVARIANCE_OPTIONS = ("cov", "cluster", "lags", "time", "group")


class Request(NamedTuple):
    """A call of an estimator, with the options that all estimators share already checked."""

    recipe: Recipe
    errors: CovarianceSpec
    level: float
    weight_type: WeightType = PRECISION

    @classmethod
    def of(
        cls,
        estimator: Callable[..., Any],
        arguments: Mapping[str, Any],
        errors: CovarianceSpec | None = None,
    ) -> Request:
        """From the estimator's arguments as they were given, which `update` will give it again."""
        options = {name: arguments[name] for name in arguments if name not in ("formula", "data")}
        weight_type = weight_type_of(
            options.get("weight_type", "precision"), options.get("weights")
        )
        given = {name: options.get(name) for name in _COVARIANCE_OPTIONS}
        errors = errors or CovarianceSpec.of(**given, weight_type=weight_type)
        level = check_fraction("level", options.get("level", 0.95))
        return cls(Recipe(estimator, options), errors, level, weight_type)

    @property
    def subset(self) -> str | None:
        return self.recipe.options.get("subset")

    def recording(self, **options: Any) -> Request:
        """The same request, whose fit `update` will make again with these options."""
        return self._replace(recipe=Recipe(self.recipe.fitter, {**self.recipe.options, **options}))

    def expanded(self, formula: str, source: Source, groups: Sequence[str]) -> Formula:
        """The formula, in which `.` leaves out the weights, the clusters and these `groups`."""
        named = (*groups, *self.errors.clusters, self.recipe.options.get("weights"))
        aside = [name for name in named if isinstance(name, str) and source.find(name)]
        return expand_on(formula, source, aside)

    def rows(
        self,
        formula: str | Formula,
        data: Data,
        groups: Sequence[str] = (),
        extra: Sequence[str] = (),
        **more: Any,
    ) -> Rows:
        """The model's rows. The estimator's own `groups`, `extra` and `more` go to `prepare`."""
        source, errors, options = as_source(data), self.errors, self.recipe.options
        errors.check_source(source)
        time = options.get("time")
        if errors.time and isinstance(formula, str) and not lags_in([parse(formula)]):
            errors.check_time_is_used()
        return prepare(
            formula,
            source,
            weights=options.get("weights"),
            weight_type=self.weight_type,
            subset=self.subset,
            timeline=Timeline(time, options.get("group")) if time else None,
            groups=list(dict.fromkeys([*groups, *errors.groups])),
            extra=list(dict.fromkeys([*extra, *errors.extra])),
            **more,
        )
