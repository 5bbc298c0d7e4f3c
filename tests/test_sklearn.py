import numpy as np
import pytest
from sklearn.base import clone
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import betahat as bh
from betahat.sklearn import FormulaRegressor


def test_in_a_pipeline_it_is_linear_regression(marketing):
    x, y, weights = marketing["TV", "radio"].to_numpy(), marketing["sales"], marketing["newspaper"]
    pipeline = make_pipeline(StandardScaler(), FormulaRegressor())
    pipeline.fit(x, y, formularegressor__sample_weight=weights)
    np.testing.assert_allclose(
        pipeline.predict(x), LinearRegression().fit(x, y, weights).predict(x)
    )


@pytest.mark.parametrize("form", ["pandas", "polars"])
def test_a_grid_search_finds_the_simulated_formula(form, marketing):
    data = marketing.to_pandas() if form == "pandas" else marketing
    formulas = ["~ TV + radio", "log(y) ~ TV + radio", "~ sqrt(TV) + radio + TV:radio + region"]
    search = GridSearchCV(FormulaRegressor(), {"formula": formulas}, error_score="raise")
    search.fit(data[["TV", "radio", "region"]], data["sales"])
    expected = bh.lm(f"sales {formulas[2]}", marketing)
    assert search.best_estimator_.fit_.coef == pytest.approx(expected.coef)
    assert clone(search.best_estimator_).formula == formulas[2]
