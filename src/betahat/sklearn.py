"""scikit-learn estimators over formulas. They need the `sklearn` extra."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from betahat.arrays import Array
from betahat.errors import BetahatError, CompletelySeparated, warn
from betahat.estimators.glm.glm import glm
from betahat.estimators.ols.lm import lm
from betahat.fit.codes import code_notes
from betahat.fit.fit import Fit
from betahat.formula.parser import parse
from betahat.formula.terms import sides
from betahat.notes import Note

_RESPONSE, _WEIGHTS = ".y", ".weight"


class _FormulaEstimator(BaseEstimator):  # type: ignore[misc]
    formula: str

    def _fitted(
        self, estimator: Callable[..., Fit], X: Any, y: Any, weight: Any, **options: Any
    ) -> Fit:
        """The fit, without its rows."""
        response = sides(parse(self.formula))[0]
        if len(names := response.columns() if response else [_RESPONSE]) != 1:
            raise BetahatError("The left of the formula must use one name, which stands for `y`.")
        columns = self._columns(X, reset=True) | {names[0]: y}
        if weight is not None:
            columns[_WEIGHTS], options["weights"] = np.asarray(weight), _WEIGHTS
        formula = self.formula if response else f"{_RESPONSE} {self.formula}"
        fit = estimator(formula, columns, **options)
        caveats = (*fit.caveats, *code_notes(fit))
        return replace(
            fit, rows=None, saved_support=fit.support, saved_smearing=fit.smearing, caveats=caveats
        )

    def _predicted(self, X: Any, scale: str) -> Array:
        check_is_fitted(self)
        table = self.fit_.predict(self._columns(X, reset=False), scale=scale).table
        return np.asarray(table["estimate"].to_numpy(writable=True))

    def _columns(self, X: Any, reset: bool) -> dict[str, Any]:
        if hasattr(X, "columns"):
            validate_data(self, X, reset=reset, skip_check_array=True)
            return {str(name): X[name] for name in X.columns}
        finite = "allow-nan" if self.__sklearn_tags__().input_tags.allow_nan else True
        array = validate_data(self, X, reset=reset, ensure_all_finite=finite, dtype=np.float64)
        names = getattr(self, "feature_names_in_", [f"x{j}" for j in range(array.shape[1])])
        return dict(zip(names, array.T, strict=True))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


class FormulaRegressor(RegressorMixin, _FormulaEstimator):  # type: ignore[misc]
    """Least squares on a formula, for `Pipeline`, `GridSearchCV` and the like.

    The columns of a DataFrame keep their names, and those of an array are x0, x1 and so on.

    Args:
        formula: The terms, as "~ TV * radio". A left side, as in "log(sales) ~ TV", transforms
            the target, whatever it is called; predictions are then means on the target's scale.
        cov: The covariance of `fit_`, as in `lm`.

    Attributes:
        fit_: The `Fit`, for tests, intervals and predictions. Like a loaded fit, it has no rows.
    """

    def __init__(self, formula: str = "~ .", cov: str | None = None) -> None:
        self.formula, self.cov = formula, cov

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> FormulaRegressor:
        """Fit to the columns `X` and the target `y`. Weights are inverse variances."""
        self.fit_ = self._fitted(lm, X, column_or_1d(y, warn=True), sample_weight, cov=self.cov)
        return self

    def predict(self, X: Any) -> Array:
        """The mean of the target for each row, or NaN for a row with a missing value."""
        return self._predicted(X, "response")


class FormulaClassifier(ClassifierMixin, _FormulaEstimator):  # type: ignore[misc]
    """Logistic regression on a formula, without a penalty, for a target of any two labels.

    Args:
        formula: The terms, as "~ age * sex". A left side may only name the target.
        link: "logit", "probit" or "cloglog".
        method: "ML" or "firth", as in `glm`. By default it is "ML", unless separation makes some
            estimates infinite. Then it is "firth", with a warning, so every row can be predicted.
        cov: The covariance of `fit_`, as in `glm`.

    Attributes:
        classes_: The two labels, sorted. The second is the event.
        fit_: The `Fit`, for tests, intervals and predictions. Like a loaded fit, it has no rows.
    """

    def __init__(
        self,
        formula: str = "~ .",
        link: str = "logit",
        method: str | None = None,
        cov: str | None = None,
    ) -> None:
        self.formula, self.link, self.method, self.cov = formula, link, method, cov

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> FormulaClassifier:
        """Fit to the columns `X` and the labels `y`. A weight counts its row that many times."""
        if (response := sides(parse(self.formula))[0]) and response.form != "name":
            raise BetahatError("The left of a classifier's formula can only be a name for `y`.")
        check_classification_targets(y := column_or_1d(y, warn=True))
        self.classes_, events = np.unique(y, return_inverse=True)
        if (count := len(self.classes_)) != 2:
            raise BetahatError(
                "Only binary classification is supported. The target has "
                + (
                    "one class only."
                    if count < 2
                    else f"{count} classes: use `OneVsRestClassifier`."
                )
            )
        if np.shape(sample_weight) == y.shape and not np.bincount(events, sample_weight).all():
            raise BetahatError("Every weight in a class is zero. Give both classes some weight.")
        self.fit_ = self._fitted(self._finite_fit, X, events, sample_weight)
        return self

    def _finite_fit(self, formula: str, columns: Any, **options: Any) -> Fit:
        options |= {"family": "binomial", "link": self.link, "cov": self.cov}
        if self.method:
            return glm(formula, columns, method=self.method, **options)
        with contextlib.suppress(CompletelySeparated):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                fit = glm(formula, columns, **options)
            if not fit.infinite_rank:
                for each in caught:
                    warnings.warn(each.message, stacklevel=4)
                return fit
        warn(
            Note("separation", "The predictors separate the classes, so Firth's penalty was used.")
        )
        return glm(formula, columns, method="firth", **options)

    def predict_proba(self, X: Any) -> Array:
        """The probabilities of the two `classes_`, or NaN for a row with a missing value."""
        eta = self._predicted(X, "model")
        mean = self.fit_.link.moments(eta)
        return np.column_stack([mean.complement, mean.value])

    def decision_function(self, X: Any) -> Array:
        """The linear predictor, from the point at which the two classes are equally likely."""
        return np.asarray(self._predicted(X, "model") - self.fit_.link(np.array([0.5])))

    def predict(self, X: Any) -> Any:
        """The likelier label for each row."""
        if (unknown := np.isnan(margins := self.decision_function(X))).any():
            raise BetahatError(
                f"Row {unknown.argmax() + 1} has a missing value or cannot be predicted, so it has "
                "no label. Fill it in, or use `predict_proba`, which gives NaN."
            )
        return self.classes_[(margins > 0).astype(np.intp)]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = tags.input_tags.allow_nan = False
        return tags
