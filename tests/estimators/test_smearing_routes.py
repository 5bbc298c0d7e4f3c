"""Every route to a mean of a logged response smears by group, or refuses."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import betahat as bh
from betahat.sklearn import FormulaRegressor

FORMULA = "log(y) ~ x + a"


def logged(spread):
    rng, a = np.random.default_rng(0), np.arange(1500) % 2
    x, e = rng.normal(size=(2, 1500))
    y = np.exp(x / 2 + spread(x, a) * e)
    return pl.DataFrame({"x": x, "a": np.where(a, "p", "q"), "y": y, "fold": np.arange(1500) % 3})


BY_GROUP = logged(lambda x, a: 0.3 + a)


def means(model, data, **options):
    return model.predict(data, scale="response", **options).table["estimate"].to_numpy()


def test_a_path_and_a_regressor_predict_as_the_fit_does(tmp_path):
    expected = means(bh.lm(FORMULA, BY_GROUP), BY_GROUP)
    path = bh.ridge(FORMULA, BY_GROUP, lambdas=[1, 1e-9])
    path.save(tmp_path / "path.json")
    for each in (path, bh.load(tmp_path / "path.json")):
        assert_allclose(means(each, BY_GROUP, at=1e-9), expected, rtol=1e-6)
    regressor = FormulaRegressor(FORMULA).fit(BY_GROUP.select("x", "a"), BY_GROUP["y"])
    assert_allclose(regressor.predict(BY_GROUP.select("x", "a")), expected)


def test_a_path_smears_with_sampling_weights_as_the_fit_does():
    data = BY_GROUP.with_columns(w=np.random.default_rng(1).uniform(0, 1e-4, 1500))
    options = {"weights": "w", "weight_type": "sampling"}
    path = bh.ridge(FORMULA, data, lambdas=0, folds=None, **options)
    assert_allclose(means(path, data), means(bh.lm(FORMULA, data, **options), data))


def test_a_path_refuses_a_spread_that_follows_a_number():
    data = logged(lambda x, a: np.exp(x / 3))
    with pytest.raises(bh.BetahatError, match="spread differs"):
        means(bh.lasso(FORMULA, data), data)


def test_validation_judges_the_means_that_are_predicted():
    def errors(train, test):
        return means(bh.lm(FORMULA, train), test) - test["y"].to_numpy()

    fit = bh.lm(FORMULA, BY_GROUP)
    scored = bh.score(fit, BY_GROUP, scale="response")
    assert_allclose(scored.mae, np.abs(errors(BY_GROUP, BY_GROUP)).mean())
    held = [errors(BY_GROUP.remove(fold=k), BY_GROUP.filter(fold=k)) for k in range(3)]
    assert_allclose(bh.cv(fit, folds="fold", scale="response").mae, np.abs(held).mean())


def test_asinh_is_undone_by_the_mean_over_the_residuals(tmp_path):
    x, e = np.random.default_rng(2).normal(size=(2, 200))
    fit, new = bh.lm("asinh(y / 10) ~ x", {"x": x, "y": 10 * np.sinh(x + e)}), {"x": [-2, 0, 3]}
    eta = fit.predict(new).table["estimate"].to_numpy()
    expected = 10 * np.sinh(eta[:, None] + fit.residuals).mean(axis=1)
    assert_allclose(means(fit, new), expected)
    fit.save(tmp_path / "fit.json")
    assert_allclose(means(bh.load(tmp_path / "fit.json"), new), expected)
    step = np.diff(means(fit, {"x": [1 - 1e-5, 1 + 1e-5]})) / 2e-5
    slope = bh.slopes(fit, "x", at={"x": 1}, scale="response")
    assert_allclose(slope.table["estimate"], step, rtol=1e-6)
