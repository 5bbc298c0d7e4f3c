import json
import pickle

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import betahat as bh

N = 40
DATA = pl.DataFrame(
    {"t": np.arange(N), "x": np.sin(np.arange(N)) + 2, "g": np.arange(N) % 7 * (np.arange(N) > 5)}
)
X = np.column_stack([np.ones(N), DATA["t"], DATA["x"]])
LAGS = np.abs(np.subtract.outer(np.arange(N), np.arange(N)))
SAME = np.equal.outer(*[DATA["g"].to_numpy()] * 2)
ERRORS = [
    ({}, np.eye(N)),
    ({"variance": "x^2"}, np.diag(X[:, 2] ** 2)),
    ({"rho": -0.6}, (-0.6) ** LAGS),
    ({"rho": 0.7, "variance": "x^2"}, 0.7**LAGS * np.outer(X[:, 2], X[:, 2])),
    ({"rho": 0.4, "group": "g"}, 0.4 * SAME + 0.6 * np.eye(N)),
    ({"V": 3 / (1 + LAGS)}, 3 / (1 + LAGS)),
]


def simulate(**options):
    return bh.simulate("y ~ t + x", DATA, **{"coef": [1, 0.05, 0.5]} | options)


@pytest.mark.parametrize(("errors", "v"), ERRORS)
def test_the_exact_results_are_the_textbook_formulas(errors, v):
    found = bh.omitted_bias("y ~ t + x", DATA, coef=[1, 2, 3], omit="x", sigma=2, **errors)
    kept, v = X[:, :2], 4 * v
    a = np.linalg.pinv(kept)
    maker = np.eye(N) - kept @ a
    assert found.omitted == ("x",)
    assert_allclose(found.alias, a @ X[:, 2:])
    assert_allclose(found.table["bias"], 3 * a @ X[:, 2])
    assert_allclose(found.vcov, a @ v @ a.T)
    assert_allclose(found.gls_vcov, np.linalg.inv(kept.T @ np.linalg.solve(v, kept)))
    assert_allclose(found.expected_s2, (np.trace(maker @ v) + 9 * X[:, 2] @ maker @ X[:, 2]) / 38)
    full = np.linalg.pinv(X)
    assert_allclose(found.table["full_sd"], np.sqrt(np.diag(full @ v @ full.T))[:2])


@pytest.mark.parametrize("errors", [errors for errors, _ in ERRORS])
def test_simulated_values_fall_near_the_exact_ones(errors):
    result = simulate(models=["y ~ t", "y ~ .", "y ~ . + I(x^2)"], ridge=0.5, reps=20_000, **errors)
    table = result.table
    assert ((table["mean"] - table["exact_mean"]).abs() < 4 * table["sd"] / 20_000**0.5).all()
    for name in ("sd", "rmse"):
        assert_allclose(table[name], table[f"exact_{name}"], rtol=0.025)
    known = table.drop_nulls("exact_coverage")
    assert len(known) == 9 and set(known["method"]) == {"GLS" if errors else "OLS"}
    for name in ("coverage", "power"):
        assert_allclose(known[name], known[f"exact_{name}"], atol=0.015)
    for name in ("training_mse", "test_mse"):
        assert_allclose(result.prediction[name], result.prediction[f"exact_{name}"], rtol=0.02)


def test_each_replicate_is_what_the_fitting_functions_give():
    kinds = ["classical", "HC0", "HC1", "HC2", "HC3", "CR1", "HAC"]
    result = simulate(cov=kinds, group="g", variance="x", ridge=0.3, lasso=0.2, reps=3)
    data = DATA.with_columns(y=result.responses(3)[2])
    extras = {"CR1": {"cluster": "g"}, "HAC": {"time": "t"}}
    fits = [bh.lm("y ~ t + x", data, cov=kind, **extras.get(kind, {})) for kind in kinds]
    table = pl.concat(fit.table for fit in [*fits, bh.lm("y ~ t + x", data, weights="1/x")])
    assert_allclose(result.draws[2, :-6], table["estimate"])
    assert_allclose(result.std_errors[2, :-6], table["std_error"])
    ridge = bh.ridge("y ~ t + x", data, lambdas=0.3, folds=None)
    lasso = bh.lasso("y ~ t + x", data, lambdas=0.2, folds=None)
    assert_allclose(result.draws[2, -6:], [*ridge.coefs[0], *lasso.coefs[0]])


def test_too_small_right_and_too_large():
    models = ["y ~ a", "y ~ a + b", "y ~ a + b + c"]
    result = bh.simulate("y ~ a + b", coef={"a": 2, "b": 1}, collinearity=0.6, n=25, models=models)
    slopes = result.table.filter(term="a")
    assert_allclose(slopes["exact_mean"], [2.6, 2, 2])
    assert_allclose(slopes["exact_sd"][:2], [0.2, 0.2 / 0.8])
    assert slopes["coverage"][0] < 0.5
    assert_allclose(slopes["exact_coverage"][1:], 0.95, atol=1e-7)
    assert_allclose(
        result.prediction["exact_test_mse"], [1 + 0.64 + 2 / 25, 1 + 3 / 25, 1 + 4 / 25]
    )
    assert result.table.filter(term="c")["truth"].item() == 0
    critical, shift = stats.t.ppf(0.975, 22), 1 / 0.25
    power = stats.nct.sf(critical, 22, shift) + stats.nct.sf(critical, 22, -shift)
    assert result.table.filter(term="b")["exact_power"][0] == pytest.approx(power, abs=1e-6)


def test_an_orthogonal_column_is_left_out_without_bias():
    found = bh.omitted_bias("y ~ a + b", coef=[1, 2, 3], omit="b")
    assert found.table["bias"].to_list() == [0, 0] and found.expected_s2 > 10


def test_shrinkage_pays_under_collinearity():
    result = bh.simulate(
        "y ~ a + b", coef=[0, 1, 1], collinearity=0.99, ridge=0.1, lasso=0.05, reps=300
    )
    ols, ridge, lasso = result.table.filter(term="a")["rmse"]
    assert ridge < lasso < ols


def test_a_model_that_codes_the_truth_another_way_has_its_own_true_values():
    result = simulate(models="y ~ I(t - 10) + I(2 * x)", reps=2)
    assert_allclose(result.table["truth"], [1.5, 0.05, 0.25])


def test_offsets_and_large_origins():
    data = DATA.with_columns(t=pl.col("t") + 1.7e9)
    found = bh.omitted_bias(
        "y ~ t + x + offset(x)", data, coef=[0, 0, 3], model="y ~ t + offset(x)"
    )
    plain = bh.omitted_bias("y ~ t + x", DATA, coef=[0, 0, 3], omit="x")
    assert_allclose(found.table.row(1)[1:], plain.table.row(1)[1:])


def test_a_fit_as_the_truth_keeps_its_rows_weights_and_estimates(penguins, block_rows):
    block_rows(100)
    options = {"weights": "bill_depth_mm", "subset": "year > 2007"}
    fit = bh.lm("body_mass_g ~ scale(flipper_length_mm) + species + sex", penguins, **options)
    found = bh.omitted_bias(fit)
    assert_allclose(found.table["truth"], fit.table["estimate"])
    assert_allclose(found.gls_vcov, fit.vcov)


def test_the_bias_from_a_fit_is_the_change_in_its_estimates(penguins):
    fit = bh.lm("body_mass_g ~ flipper_length_mm + species + sex", penguins)
    short = bh.lm("body_mass_g ~ flipper_length_mm", penguins, subset="!is.na(sex)")
    found = bh.omitted_bias(fit, omit=["sex", "species"])
    assert_allclose(found.table["expected"], short.table["estimate"])
    assert_allclose(found.table["truth"], fit.table["estimate"][:2])


@pytest.mark.parametrize(("distribution", "skew"), [("t", 0), ("skewed", 2)])
def test_other_errors_have_the_same_variance(distribution, skew):
    result = simulate(distribution=distribution, coef=[0, 0, 0], sigma=3, reps=2)
    errors = result.responses(5000).ravel()
    assert_allclose([errors.mean(), errors.std(), stats.skew(errors)], [0, 3, skew], atol=0.15)
    assert result.table["exact_coverage"].null_count() == 3


def test_results_are_seeded_and_behave_as_results():
    result = simulate(lasso=0.1, reps=20)
    assert result.table.equals(simulate(lasso=0.1, reps=20).table)
    assert not np.array_equal(result.draws, simulate(lasso=0.1, reps=20, seed=1).draws)
    for each in (result, bh.omitted_bias("y ~ t + x", DATA, coef=[1, 2, 3], omit="t", rho=0.5)):
        assert str(pickle.loads(pickle.dumps(each))) == str(each)
        assert json.loads(json.dumps(each.to_dict(), allow_nan=False))["table"][0]["truth"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"coef": None}, "Give the true coefficients"),
        ({"coef": [1, 2]}, "needs 3 numbers"),
        ({"coef": {"t": 1}}, "lacks `x`"),
        ({"coef": {"tt": 1}}, "Did you mean `t`"),
        ({"models": "y ~ x + I(2 * x)"}, "earlier columns determine"),
        ({"models": "y ~ z"}, "no column `z`"),
        ({"subset": "t < 3"}, "only 3 rows"),
        ({"variance": "t"}, "0 in row 1"),
        ({"rho": 1}, "between -1 and 1"),
        ({"sigma": 0}, "above 0"),
        ({"V": np.eye(3)}, "40 × 40"),
        ({"V": np.ones((N, N))}, "positive definite"),
        ({"cov": "CR1"}, "needs `group`"),
        ({"ridge": -1}, "none negative"),
        ({"n": 10}, "make predictors"),
        ({"reps": 10**9}, "Lower `reps`"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(bh.BetahatError, match=message):
        simulate(**options)


def test_mistakes_with_a_fit_are_named(marketing, tmp_path):
    fit = bh.lm("sales ~ TV + radio", marketing)
    with pytest.raises(bh.BetahatError, match="no term `newspaper`"):
        bh.omitted_bias(fit, omit="newspaper")
    with pytest.raises(bh.BetahatError, match="its own rows"):
        bh.simulate(fit, marketing)
    fit.save(tmp_path / "fit.json")
    with pytest.raises(bh.BetahatError, match="needs the data"):
        bh.simulate(bh.load(tmp_path / "fit.json"))


@pytest.mark.parametrize("n", [3, 4, 6])
def test_exact_power_holds_on_few_degrees_of_freedom(n):
    table = bh.simulate("y ~ x", coef=[1, 2], n=n, reps=2).table
    shift, critical = np.array([1, 2]) * n**0.5, stats.t.ppf(0.975, n - 2)
    expected = stats.ncf.sf(critical**2, 1, n - 2, shift**2)
    np.testing.assert_allclose(table["exact_power"], expected, atol=1e-6)
    np.testing.assert_allclose(table["exact_coverage"], 0.95, atol=1e-6)


def test_a_column_that_only_shares_a_terms_name_does_not_stand_for_it():
    x, other = np.random.default_rng(0).uniform(1, 2, (2, N))
    data = {"x": x, "log(x)": other}
    found = bh.omitted_bias("y ~ log(x)", data, coef=[1, 2], model="y ~ `log(x)`")
    assert found.omitted == ("log(x)",)
    assert_allclose(found.table["truth"], [1, 0], atol=1e-12)
