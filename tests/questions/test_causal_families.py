"""`adjust` and `treatment_effect` for binary, count and positive outcomes."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import expit

import betahat as bh

METHODS = ("regression", "ipw", "aipw", "stratify", "match")
MEANS = {"binomial": expit, "poisson": np.exp}


def study(family="binomial", n=400, seed=0, confounding=0.6, strength=0.8):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, n))
    a = (rng.random(n) < expit(confounding * x)).astype(int)
    mean = MEANS[family](-0.5 + 0.8 * a + strength * x + 0.2 * z)
    y = rng.binomial(1, mean) if family == "binomial" else rng.poisson(mean)
    columns = {"y": y, "a": a, "x": x, "z": z, "g": np.arange(n) % 25, "t": 1 + rng.random(n)}
    return pl.DataFrame(columns | {"s": np.array(["p", "q", "r"])[np.arange(n) % 3]})


def adjusted(data, formula="y ~ a + x + z", exposure="a", family="binomial", **options):
    return bh.adjust(formula, data, exposure=exposure, family=family, **options)


def effect(data, formula="y ~ x + z", family="binomial", **options):
    return bh.treatment_effect(formula, data, treatment="a", family=family, **options)


def stacked(equations, size):
    """The root of estimating equations (a column for each row), and its plain sandwich."""
    theta = optimize.fsolve(lambda t: equations(t).sum(axis=1), np.full(size, 0.1), xtol=1e-12)
    bread = np.column_stack(
        [(equations(theta + h) - equations(theta - h)).sum(axis=1) for h in 1e-6 * np.eye(size)]
    )
    influences = np.linalg.solve(bread / 2e-6, equations(theta))
    return theta, influences


def check_row(row, means, influences, quantile):
    difference, log_ratio = np.array([[-1, 1], [-1, 1] / means]) @ influences
    assert_allclose(row["estimate"], means[1] - means[0], 1e-6)
    assert_allclose(row["std_error"], np.linalg.norm(difference), 1e-5)
    assert_allclose(row["ratio"], means[1] / means[0], 1e-6)
    margin = quantile * np.linalg.norm(log_ratio)
    assert_allclose(np.log(row["ratio_high"] / row["ratio"]), margin, 1e-5)


@pytest.mark.parametrize("family", MEANS)
def test_adjust_solves_the_stacked_equations(family):
    data, mean = study(family), MEANS[family]
    y, a, x, z = data["y", "a", "x", "z"].to_numpy().T
    columns = [np.array([1 + 0 * x, each + 0 * x, x, z]) for each in (a, 0, 1)]

    def equations(t):
        own, *under = (mean(t[2:] @ each) for each in columns)
        return np.vstack([under - t[:2, None], columns[0] * (y - own)])

    theta, influences = stacked(equations, 6)
    table = adjusted(data, family=family, cov="HC0").table
    check_row(table.row(1, named=True), theta[:2], influences[:2], stats.t.isf(0.025, 396))
    assert_allclose(table["estimate"][0], y[a == 1].mean() - y[a == 0].mean())
    assert_allclose(table["ratio"][2], table["ratio"][1] / table["ratio"][0])


@pytest.mark.parametrize("family", MEANS)
@pytest.mark.parametrize("estimand", ["ATE", "ATT"])
@pytest.mark.parametrize("method", ["regression", "ipw", "aipw"])
def test_treatment_effect_solves_the_stacked_equations(family, estimand, method):
    data = study(family)
    y, a, x, z = data["y", "a", "x", "z"].to_numpy().T
    columns, arms = np.array([1 + 0 * x, x, z]), np.array([1 - a, a])

    def equations(t):
        e, fitted = expit(t[2:5] @ columns), MEANS[family](t[5:].reshape(2, 3) @ columns)
        target, tilt = (a, e) if estimand == "ATT" else (1, 1)
        weights, gaps = arms / [1 - e, e] * tilt, target * (fitted - t[:2, None])
        means = {
            "regression": gaps,
            "ipw": weights * (y - t[:2, None]),
            "aipw": gaps + weights * (y - fitted),
        }
        scores = (columns * each for each in (a - e, *(arms * (y - fitted))))
        return np.vstack([means[method], *scores])

    theta, influences = stacked(equations, 11)
    table = effect(data, family=family, method=method, estimand=estimand, cov="HC0").table
    check_row(table.row(0, named=True), theta[:2], influences[:2], stats.norm.isf(0.025))


@pytest.mark.parametrize("method", ["ipw", "stratify", "match"])
def test_a_family_only_adds_ratios_where_there_is_no_outcome_model(method):
    options = {"method": method, "cluster": "g"}
    result, plain = effect(study(), **options), effect(study(), family=None, **options)
    assert_allclose(result.table.row(0)[1:7], plain.table.row(0)[1:], 1e-9)
    control, treated = result.arm_means.values()
    assert result.table["ratio_low"][0] < treated / control < result.table["ratio_high"][0]


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ a * x + s", {"family": "binomial", "link": "probit"}),
        ("y ~ a + x + offset(log(t))", {"family": "negbin"}),
        ("t ~ a + x + factor(g)", {"family": "gamma", "link": "log"}),
        ("y ~ a + x", {"family": "quasipoisson", "weights": "t"}),
    ],
)
def test_adjusted_effects_average_the_predictions_of_glm(formula, options):
    data = study("binomial" if "probit" in options.values() else "poisson")
    fit, weights = bh.glm(formula, data, **options), data["t"] if "weights" in options else None

    def mean(**changes):
        predicted = fit.predict(data.with_columns(**changes))
        return np.average(predicted.table["estimate"], weights=weights)

    found = adjusted(data, formula, **options).table.row(1, named=True)
    assert_allclose(found["estimate"], mean(a=1) - mean(a=0), 1e-6)
    found = adjusted(data, formula, "x", **options).table.row(1, named=True)
    assert_allclose(found["ratio"], mean(x=pl.col("x") + 1) / mean(), 1e-6)


@pytest.mark.parametrize("terms", ["x + I(x^2)", "poly(x, 2)"])
def test_a_curved_exposure_rises_by_one_as_a_whole(terms):
    fit = bh.glm(f"y ~ {terms} + a", data := study(), family="binomial")
    after = fit.predict(data.with_columns(pl.col("x") + 1)).table["estimate"].mean()
    found = adjusted(data, f"y ~ {terms} + a", "x").table["estimate"]
    assert_allclose(found[1], after - data["y"].mean(), 1e-6)


def test_strata_are_the_subsets_and_blocks_change_nothing(tmp_path):
    result = adjusted(data := study(), strata="s")
    alone = adjusted(data, subset="s == 'q'").table
    columns = ["estimate", "std_error", "ratio", "ratio_low"]
    assert_allclose(result.strata[columns].row(1), alone[columns].row(1), 1e-6)
    data.write_parquet(path := tmp_path / "study.parquet")
    streamed = adjusted(pl.scan_parquet(path), strata="s")
    assert_allclose(streamed.table[columns], result.table[columns], 1e-6)


def test_a_change_in_an_odds_ratio_is_not_confounding():
    data = study(n=5000, confounding=0, strength=3)
    crude, full = (bh.glm(f, data, family="binomial").coef["a"] for f in ("y ~ a", "y ~ a + x"))
    assert full > 1.5 * crude
    assert adjusted(data).covariates["role"].to_list() == ["precision", "none"]
    assert adjusted(study(n=5000)).covariates["role"][0] == "confounder"


def test_modifiers_are_found_on_the_scale_of_the_link():
    rng, data = np.random.default_rng(1), study(n=2000)
    y = rng.binomial(1, expit(data["x"] + data["a"] * data["z"]).to_numpy())
    for cluster in (None, "g"):
        roles = adjusted(data.with_columns(y=y), cluster=cluster).covariates["role"]
        assert ["modifier" in role for role in roles] == [False, True]


def test_sentences_speak_in_risks_and_rates():
    data = study().with_columns(y=pl.col("y").replace_strict({0: "no", 1: "yes"}))
    for result in (adjusted(data), effect(data)):
        assert result.finding.startswith("The risk of y = yes is")
        assert "percentage points higher" in result.finding
        assert "risk ratio" in result.finding
    assert "rate ratio" in effect(study("poisson"), family="poisson").finding


def test_a_level_with_no_events_adds_nothing_to_the_effect():
    data = study().with_columns(y=pl.col("y") * (pl.col("s") != "r"))
    share = (data["s"] != "r").mean()
    result, rest = (adjusted(data, "y ~ a + x + s", subset=s) for s in (None, "s != 'r'"))
    assert_allclose(result.table["estimate"][1], share * rest.table["estimate"][1], 1e-6)
    assert "separation" in [note.code for note in result.notes]
    assert adjusted(data, strata="s").strata["estimate"].is_nan().to_list() == [False, False, True]
    with pytest.warns(bh.BetahatWarning, match="separation"):
        result = effect(data, "y ~ x + s", method="regression")
    rest = effect(data, "y ~ x + s", method="regression", subset="s != 'r'")
    assert_allclose(result.table["estimate"], share * rest.table["estimate"], 1e-6)


@pytest.mark.parametrize("call", [adjusted, effect])
@pytest.mark.parametrize(
    ("y", "message"),
    [
        (pl.col("y") * pl.col("a"), "no events"),
        (pl.col("x") > 0, "perfectly"),
        (pl.col("y") * 2, "from 0 to 1"),
    ],
)
def test_outcomes_that_give_no_effect_are_refused(call, y, message):
    with pytest.raises(bh.BetahatError, match=message):
        call(study().with_columns(y=y))


@pytest.mark.parametrize("terms", ["x | g", "x + (1 | g)"])
def test_absorbed_and_random_terms_are_refused(terms):
    for call in (adjusted, effect):
        with pytest.raises(bh.BetahatError, match="factor"):
            call(study(), f"y ~ {terms}")
    with pytest.raises(bh.BetahatError, match="factor"):
        effect(study(), propensity=f"~ {terms}")


def test_frequency_weights_repeat_the_rows():
    data = study().with_columns(w=1 + pl.col("g") % 3)
    counted = adjusted(data, strata="s", weights="w", weight_type="frequency")
    repeated = adjusted(data[np.repeat(np.arange(400), data["w"])], strata="s")
    assert_allclose(counted.table.drop("term"), repeated.table.drop("term"), 1e-6)
    assert_allclose(counted.strata.drop("term"), repeated.strata.drop("term"), 1e-6)


def test_an_offset_needs_a_model_of_the_outcome():
    data, formula = study("poisson"), "y ~ x + offset(log(t))"
    fits = (bh.glm(formula, data, family="poisson", subset=f"a == {arm}") for arm in (0, 1))
    means = [fit.predict(data).table["estimate"].mean() for fit in fits]
    result = effect(data, formula, "poisson", method="regression")
    assert_allclose(list(result.arm_means.values()), means, 1e-6)
    with pytest.raises(bh.BetahatError, match="offset"):
        effect(data, formula, "poisson", method="ipw")


def test_a_stratum_that_cannot_be_fitted_leaves_the_others_their_errors():
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=(2, 300))
    strata = np.where(np.arange(300) < 3, "a", rng.choice(list("pqr"), 300))
    data = pl.DataFrame({"y": rng.random(300) + 0.5, "x": x, "z": z, "s": strata})
    options = {"exposure": "x", "family": "gamma", "strata": "s"}
    found = adjusted(data, "y ~ poly(x, 2) + z", **options).strata["std_error"]
    without = adjusted(data[3:], "y ~ poly(x, 2) + z", **options).strata["std_error"]
    assert np.isnan(found[0])
    assert_allclose(found[1:], without.to_numpy(), 1e-6, equal_nan=False)
