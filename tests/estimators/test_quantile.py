"""Quantile regression, against quantreg and against a general linear programme."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog

import betahat as bh
from betahat.cli import main
from betahat.estimators.quantile import preprocessing

MARKETING, FORMULA = bh.example("marketing"), "sales ~ TV + radio"


def numbers(fit):
    return fit.table[:, 1:3].to_numpy().T


# R: summary(rq(sales ~ TV + radio, tau, d, weights = ...), se = "nid")
@pytest.mark.parametrize(
    ("options", "estimates", "errors"),
    [
        ({}, [3.19812115, 0.041935359, 0.17062125], [0.311725066, 0.00150385717, 0.00788177511]),
        (
            {"quantile": 0.8},
            [4.09839815, 0.0430502898, 0.171594198],
            [0.271404528, 0.00153719261, 0.0079092014],
        ),
        (
            {"weights": "1 / sqrt(TV + 10)"},
            [3.52198516, 0.0428070086, 0.145828306],
            [0.395137028, 0.00199549945, 0.0105623604],
        ),
    ],
)
def test_estimates_and_errors_match_quantreg(options, estimates, errors):
    fit = bh.rq(FORMULA, MARKETING, **options)
    assert_allclose(numbers(fit), [estimates, errors], rtol=1e-6)
    customary = fit.update(cov="nid")
    assert customary.covariance.df == 197
    assert (fit.table["conf_high"] >= customary.table["conf_high"]).all()


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
@pytest.mark.parametrize("seed", range(24))
def test_the_loss_is_least_and_ties_do_not_depend_on_order(seed):
    rng = np.random.default_rng(seed)
    n, k, tau = rng.choice([14, 50, 300]), rng.integers(1, 10), rng.choice([0.1, 0.5, 0.75])
    x = rng.integers(3, size=(n, k)) if seed % 2 else rng.normal(size=(n, k))
    y = rng.integers(4, size=n) if seed % 3 else rng.standard_cauchy(n)
    data, columns = pl.DataFrame(x).with_columns(y=y), np.vstack([np.ones(n), x.T])
    fit = bh.rq("y ~ .", data, quantile=tau)
    dual = linprog(-y, A_eq=columns, b_eq=np.zeros(k + 1), bounds=(tau - 1, tau))
    assert fit.loss == pytest.approx(-dual.fun)
    assert_allclose(numbers(fit.update(data=data.reverse())), numbers(fit), atol=1e-7)


def test_many_sorted_rows_get_an_exact_vertex(tmp_path):
    rng, n, tau = np.random.default_rng(0), 120_000, 0.8
    x, rare = rng.lognormal(size=n), np.arange(n) < 7
    data = pl.DataFrame({"x": x, "rare": rare * 1.0, "y": x * rng.standard_t(2, n)}).sort("y")
    fit = bh.rq("y ~ x + rare", data, quantile=tau)
    columns, residuals = np.array([np.ones(n), data["x"], data["rare"]]), fit.residuals
    # At a minimum, the rows on the fit balance the others with weights from τ − 1 to τ.
    on = np.abs(residuals) < 1e-10
    balance = np.linalg.solve(columns[:, on], -columns[:, ~on] @ (tau - (residuals[~on] < 0)))
    assert ((tau - 1 <= balance) & (balance <= tau)).all()
    data.reverse().write_parquet(path := tmp_path / "rows.parquet")
    assert_allclose(numbers(fit.update(data=pl.scan_parquet(path))), numbers(fit), rtol=1e-7)


def test_tied_counts_get_intervals_that_reach_the_next_value():
    data = {"y": np.repeat([1, 2, 3, 4], [200, 301, 299, 200])}
    (row,) = bh.rq("y ~ 1", data).table.rows(named=True)
    assert row["estimate"] == 2 and row["conf_high"] > 3


def test_sentences_and_predictions_are_of_the_quantile():
    fit = bh.rq("log(sales) ~ TV + radio", MARKETING, quantile=0.9)
    said = " ".join(str(bh.explain(fit)).split())
    assert "90th percentile of" in said and "geometric" not in said
    logged, plain = (fit.predict(scale=each) for each in ("model", "response"))
    assert_allclose(plain.table["estimate"], logged.table["estimate"].exp())
    assert "intervals for the 90th percentile" in str(plain)
    assert fit.update("1 / sales ~ .").link.centre == "10th percentile"


def test_several_quantiles_are_the_single_fits_together():
    result = bh.rq("sales ~ TV", MARKETING, quantile=[0.75, 0.25])
    single = bh.rq("sales ~ TV", MARKETING, quantile=0.75)
    assert result.table[2:].drop("quantile").equals(single.table)
    assert result.fits[0.75].update().coef == single.coef
    assert bh.plot(result).axes[0].lines[0].get_ydata()[1] == single.coef["TV"]
    assert len(bh.plot(result, "lines").axes[0].lines) == 3


def test_bad_requests_name_their_remedy(capsys):
    with pytest.raises(bh.BetahatError, match=r"between 0 and 1, such as 0\.9, not 90"):
        bh.rq(FORMULA, MARKETING, quantile=90)
    with pytest.warns(bh.BetahatWarning, match=r"most extreme few.*quantile=0\.96"):
        bh.rq(FORMULA, MARKETING, quantile=0.999)
    assert main(["quantile", "example:marketing", FORMULA, "-q", "half"]) == 2
    assert "--quantile must lie between" in capsys.readouterr().err


@pytest.mark.parametrize("response", ["log(sales)", "sqrt(sales)", "asinh(sales)", "I(-1/sales)"])
def test_a_saved_fit_of_a_transformed_response_opens(response, tmp_path):
    fit = bh.rq(f"{response} ~ TV", MARKETING, quantile=0.75)
    fit.save(tmp_path / "fit.json")
    before, after = (
        each.predict({"TV": 100}, scale="response")
        for each in (fit, bh.load(tmp_path / "fit.json"))
    )
    assert after.table.equals(before.table)


@pytest.mark.parametrize("tau", [0.01, 0.99])
def test_a_long_tail_with_rare_levels_gets_an_exact_vertex(tau):
    rng, n = np.random.default_rng(0), 100_000
    x, g = rng.normal(size=n), np.minimum(rng.geometric(0.6, n), 8) - 1
    fit = bh.rq(
        "y ~ x + factor(g)", {"x": x, "g": g, "y": x + rng.standard_cauchy(n)}, quantile=tau
    )
    columns, on = np.vstack([x, np.eye(8)[:, g]]), np.abs(fit.residuals) < 1e-8
    pull = columns[:, ~on] @ (tau - (fit.residuals[~on] < 0))
    balance = np.linalg.solve(columns[:, on], -pull)
    assert ((tau - 1 - 1e-9 <= balance) & (balance <= tau + 1e-9)).all()


def test_the_residual_plot_shows_a_missing_curve_in_the_shares_below_the_fit():
    x, e = np.random.default_rng(0).normal(size=(2, 2000))

    def shares(formula):
        fit = bh.rq(formula, {"x": x, "y": 3 * x + x**2 + e}, quantile=0.8)
        return np.array(bh.plot(fit, "residuals").axes[1].lines[0].get_ydata(), float)

    assert_allclose(shares("y ~ x + I(x^2)"), np.full(10, 0.8), atol=0.08)
    assert shares("y ~ x")[[0, -1]].max() < 0.5


def test_calibration_names_the_quantile():
    found = bh.calibrate(bh.rq("sales ~ TV", MARKETING, quantile=0.9), 15)
    assert found.title.startswith("The value of TV that gives the 90th percentile of sales")


def test_several_quantiles_predict_together_and_say_how_to_choose_one():
    several, new = bh.rq("log(sales) ~ TV", MARKETING, quantile=[0.1, 0.9]), {"TV": [50, 200]}
    table = several.predict(new, scale="response").table
    assert table.select("row", "quantile").rows() == [(1, 0.1), (1, 0.9), (2, 0.1), (2, 0.9)]
    assert table[1::2, 2:].equals(several.fits[0.9].predict(new, scale="response").table)
    with pytest.raises(bh.BetahatError, match=r"result.fits\[0.1\]"):
        bh.explain(several)


@pytest.mark.parametrize("tau", [0.001, 0.999])
@pytest.mark.filterwarnings("ignore:Only about 20")
def test_a_far_quantile_of_rare_levels_solves_only_small_problems(tau, monkeypatch):
    rng, n = np.random.default_rng(0), 20_000
    level, y = np.minimum(rng.geometric(0.25, n), 20), rng.standard_t(1, n)
    heights, solve = [], preprocessing.minimize_check_loss
    monkeypatch.setattr(
        preprocessing,
        "minimize_check_loss",
        lambda rows, *a: heights.append(rows.shape[1]) or solve(rows, *a),
    )
    fit = bh.rq("y ~ factor(level)", {"y": y, "level": level}, quantile=tau)
    parts = (y[level == each] for each in range(1, 21))
    errors = np.concatenate([p - np.quantile(p, tau, method="inverted_cdf") for p in parts])
    assert_allclose(fit.loss, errors @ (tau - (errors < 0)), rtol=1e-10)
    assert max(heights) < n / 4
