"""The default with `cluster`, variances that rest on one unit, and what a CR2 fit saves."""

import json
import math
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from toy import expectile

import betahat as bh
from betahat.covariance import concentration, unmeasured
from betahat.covariance.sandwich import estimate_covariance
from betahat.covariance.spec import CovarianceSpec
from betahat.design.rows import Rows

CLUSTERED = [
    {"cluster": "g", "cov": "CR1"},
    {"cluster": "g", "cov": "CR2"},
    {"cluster": ["g", "t"]},
]


def trial(clusters, treated, size=6, seed=0):
    rng = np.random.default_rng(seed)
    g, t = np.indices((clusters, size)).reshape(2, -1)
    x, z, e = rng.normal(size=(3, len(g)))
    y = x + rng.normal(size=clusters)[g] + rng.normal(size=size)[t] + e
    return pl.DataFrame({"g": g, "t": t, "a": 1.0 * (g < treated), "x": x, "z": z, "y": y})


def errors(fit):
    return fit.table["std_error"].to_numpy()


@pytest.mark.parametrize("estimator", [bh.lm, expectile])
@pytest.mark.parametrize(
    ("clusters", "treated", "kind"),
    [(8, 4, "CR2"), (50, 2, "CR2"), (900, 20, "CR2"), (100, 50, "CR1"), (400, 200, "CR1")],
)
def test_the_default_follows_the_clusters_that_carry_a_term(clusters, treated, kind, estimator):
    data = trial(clusters, treated)
    fit = estimator("y ~ a", data, cluster="g")
    assert fit.covariance.name == kind
    assert fit.table.equals(fit.update(cov=kind).table)
    assert ("because" in str(fit)) == (kind == "CR2")


def test_two_treated_clusters_are_noticed_when_they_happen_to_agree():
    data = trial(600, 2)
    treated = pl.col("y") - pl.col("y").mean().over("g") + 1e-3 * pl.col("g")
    data = data.with_columns(y=pl.when(pl.col("a") == 1).then(treated).otherwise("y"))
    assert (
        "few clusters are informative about a"
        in bh.lm("y ~ a", data, cluster="g").covariance.description
    )


def test_one_huge_cluster_gives_cr2_in_any_order_and_units():
    data = trial(300, 150).with_columns(g=pl.col("g").clip(None, 200))
    fit = bh.lm("y ~ x", data, cluster="g")
    other = bh.lm("y ~ I(1e9 * x)", data.sample(fraction=1, shuffle=True, seed=1), cluster="g")
    assert fit.covariance.name == other.covariance.name == "CR2"
    assert_allclose(fit.table["p_value"], other.table["p_value"], 1e-8)


def test_many_clusters_take_no_further_pass(monkeypatch):
    passes, reduce = [], Rows.reduce
    monkeypatch.setattr(Rows, "reduce", lambda *given: passes.append(1) or reduce(*given))
    bh.lm("y ~ a + x", trial(500, 250), cluster="g", cov="CR1")
    usual = len(passes)
    bh.lm("y ~ a + x", trial(500, 250), cluster="g")
    assert len(passes) == 2 * usual


def test_past_the_limit_the_terms_are_named(monkeypatch):
    monkeypatch.setattr(concentration, "MOST_CELLS", 0)
    with pytest.warns(bh.BetahatWarning, match="Few clusters are informative about `a`, so"):
        assert bh.lm("y ~ a + x", trial(400, 4), cluster="g").covariance.name == "CR1"


def test_two_way_clusters_point_out_a_term_that_few_carry():
    notes = bh.lm("y ~ a + x", trial(200, 3, size=25), cluster=["g", "t"]).notes
    assert any("Few clusters are informative about `a`, so" in note for note in notes)


def test_instruments_are_tested_under_the_chosen_covariance():
    data = trial(60, 3).with_columns(d=9 * pl.col("a") + pl.col("z"))
    fit = bh.iv("y ~ d", data, endogenous="d", instruments="a", cluster="g")
    named = fit.update(cov="CR2")
    assert fit.table.equals(named.table)
    assert fit.anderson_rubin == named.anderson_rubin
    assert fit.diagnostics["weak_instruments"].df_denom < 3


@pytest.mark.parametrize("clusters", [3, 50])
@pytest.mark.parametrize("options", CLUSTERED)
def test_one_treated_cluster_has_no_error(options, clusters):
    fit = bh.lm("y ~ a + x", trial(clusters, 1), **options)
    assert np.isnan(errors(fit)).tolist() == [False, True, False]
    predicted = fit.predict({"a": [0, 1], "x": 0}).table["conf_low"].to_numpy()
    assert np.isnan(predicted).tolist() == [False, True]


@pytest.mark.parametrize("weights", [None, "1 + t"])
@pytest.mark.parametrize("clusters", [4, 120])
@pytest.mark.parametrize("cov", [None, "CR1", "CR2"])
def test_fixed_effects_for_the_clusters_have_no_errors(cov, clusters, weights):
    formula = "y ~ x + factor(t) + factor(g)"
    fit = bh.lm(formula, trial(clusters, 0), cov=cov, cluster="g", weights=weights)
    own = [name == "Intercept" or "(g)" in name for name in fit.table["term"]]
    assert np.isnan(errors(fit)).tolist() == own
    assert np.isnan(fit.predict().table["std_error"].to_numpy()).all()


def test_a_singular_meat_alone_takes_no_error_away():
    data = trial(7, 3).with_columns(level=pl.col("x").mean().over("g"))
    fit = bh.lm("y ~ poly(level, 5) + factor(t)", data, cluster="g", cov="CR1")
    assert np.isfinite(errors(fit)).all()


@pytest.mark.parametrize("cov", ["HC0", "HC1", "HC2", "HC3", "HAC"])
def test_single_rows_and_rounding_give_no_errors(cov):
    data = {"g": ["a"] + ["b", "c"] * 10, "y": [2.0] + [v for i in range(10) for v in (0.1, i)]}
    fit = bh.lm("y ~ 0 + g", data, cov=cov)
    assert np.isnan(errors(fit)).tolist() == [True, True, False]
    predicted = fit.predict({"g": ["a", "b", "c"]}).table["std_error"]
    assert_allclose(predicted, errors(fit))
    assert np.isnan(errors(fit.update("y ~ g"))).tolist() == [True, True, True]


def test_a_simulation_gives_no_error_for_one_treated_cluster():
    table = bh.simulate("y ~ a", trial(9, 1), coef=[0, 1], group="g", cov="CR1", reps=20).table
    assert table["coverage"].is_nan().to_list() == [False, True]


def test_a_known_dispersion_gives_z_tests_and_the_plain_cluster_factor():
    fit = bh.lm("y ~ x", trial(30, 0), cluster="g", cov="CR1")
    scores, loadings = fit.scores._replace(dispersion=4.0, counts_rank=False), fit.solution.loadings
    classical, _ = estimate_covariance(CovarianceSpec.of(None, None), scores)
    clustered, _ = estimate_covariance(CovarianceSpec.of("CR1", "g"), scores)
    assert classical.df == clustered.df == math.inf
    assert_allclose(classical.std_error(loadings), 2 * np.linalg.norm(loadings, axis=1))
    assert_allclose(clustered.std_error(loadings), errors(fit) * math.sqrt(178 / 179))


def wide(n, columns):
    rng = np.random.default_rng(1)
    data = {f"x{j}": rng.normal(size=n) for j in range(columns)} | {"y": rng.normal(size=n)}
    return data | {"g": np.arange(n) // 5, "w": rng.uniform(0.5, 2, n)}


@pytest.mark.parametrize("columns", [14, 26])
def test_a_saved_cr2_fit_does_not_grow(columns, tmp_path):
    def numbers(n):
        bh.lm("y ~ .", wide(n, columns), cluster="g", cov="CR2").save(tmp_path / "fit.json")
        return (tmp_path / "fit.json").read_text().count(",")

    assert numbers(1500) <= numbers(300) + 2


@pytest.mark.parametrize("weights", [None, "w"])
def test_a_wide_saved_fit_has_its_exact_table_and_says_what_is_a_bound(weights, tmp_path):
    data = wide(400, 26)
    fit = bh.lm("y ~ .", data, cluster="g", cov="CR2", weights=weights)
    fit.save(tmp_path / "fit.json")
    bh.load(tmp_path / "fit.json").save(tmp_path / "again.json")
    loaded = bh.load(tmp_path / "again.json")
    assert str(loaded) == str(fit)
    with pytest.warns(bh.BetahatWarning, match="lower bounds"):
        margins = [each.predict(data).table["conf_high"].to_numpy() for each in (loaded, fit)]
    assert (margins[0] >= margins[1]).all()
    with pytest.warns(bh.BetahatWarning, match="lower bounds"):
        tests = [bh.hypothesis(each, "x0 = 0", "x1 = 0") for each in (loaded, fit)]
    assert tests[0].p_value >= tests[1].p_value


def test_a_released_file_with_clusters_is_saved_again_without_them(tmp_path):
    old = bh.load(Path(__file__).parent / "saved" / "version-1-lm-cr2.json")
    old.save(tmp_path / "fit.json")
    saved = json.loads((tmp_path / "fit.json").read_text())
    assert "clusters" not in saved["covariance"]["variability"]
    assert_allclose(bh.load(tmp_path / "fit.json").coefficients.df, old.coefficients.df, 1e-9)


@pytest.mark.parametrize("extra", ["", " + alone"])
def test_a_factor_of_the_clusters_needs_no_search(monkeypatch, extra):
    rng = np.random.default_rng(0)
    g, (x, y, z) = np.arange(1200) % 120, rng.normal(size=(3, 1200))
    data = {"y": y, "x": x, "g": g, "alone": z * (g == 7), "w": rng.uniform(1, 2, 1200)}

    def errors():
        fit = bh.lm(f"y ~ x + factor(g){extra}", data, weights="w", cluster="g", cov="CR1")
        return fit.table["std_error"].to_numpy()

    searches, search = [], unmeasured._searched
    monkeypatch.setattr(unmeasured, "_searched", lambda *both: searches.append(1) or search(*both))
    quick = errors()
    assert len(searches) == bool(extra)
    monkeypatch.setattr(unmeasured, "_own_effects", lambda meat, _: np.eye(meat.solution.rank, 0))
    assert np.isfinite(quick[1])
    assert_allclose(quick, errors(), rtol=1e-10)
