"""The options that all estimators and searches share, and the rows that they describe."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from betahat.covariance.spec import CovarianceSpec
from betahat.data.opening import Data, as_source
from betahat.design.lagged import Timeline
from betahat.design.prepare import prepare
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
        if isinstance(formula, str) and not lags_in([parse(formula)]):
            errors.check_time_is_used()
        return prepare(
            formula,
            source,
            weights=options.get("weights"),
            weight_type=self.weight_type,
            subset=options.get("subset"),
            timeline=Timeline(time, options.get("group")) if time else None,
            groups=list(dict.fromkeys([*groups, *errors.groups])),
            extra=list(dict.fromkeys([*extra, *errors.extra])),
            **more,
        )
