from itertools import combinations

import numpy as np
import polars as pl
import pytest
from scipy import special
from sklearn.metrics import log_loss, roc_auc_score

import betahat as bh
from betahat.selection import concordance

TERMS = ("a", "b", "c", "g")


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    a, b, c = rng.normal(size=(3, 200))
    g = rng.integers(0, 3, 200)
    eta = 0.8 * a + 0.6 * (g == 1)
    columns = {"a": a, "b": b, "c": c, "g": np.array(list("pqr"))[g], "fold": np.arange(200) % 4}
    responses = {
        "binomial": np.where(rng.random(200) < special.expit(eta), "yes", "no"),
        "poisson": rng.poisson(np.exp(eta)),
        "negbin": rng.poisson(rng.gamma(2, np.exp(eta))),
        "gamma": rng.gamma(4, 1e6 / (3 + eta)),
    }
    return pl.DataFrame(columns | responses)


def held_out(formula, data, **options):
    means = np.empty(data.height)
    for fold in range(4):
        held = (data["fold"] == fold).to_numpy()
        fit = bh.glm(formula, data.filter(~held), **options)
        means[held] = fit.predict(data.filter(held)).table["estimate"]
    return means


@pytest.mark.parametrize("terms", ["a + g", "g + offset(b / 9)", "g"])
def test_validation_agrees_with_scikit_learns_measures(terms, data, block_rows):
    formula, y = f"binomial ~ {terms}", (data["binomial"] == "yes").to_numpy()
    means = held_out(formula, data, family="binomial")
    block_rows(64)
    fit = bh.glm(formula, data, family="binomial")
    own = fit.fitted
    for result, p in ((bh.cv(fit, folds="fold"), means), (bh.score(fit, data), own)):
        expected = 2 * log_loss(y, p), roc_auc_score(y, p.round(12)), np.mean((y - p) ** 2)
        assert (result.deviance, result.auc, result.mse) == pytest.approx(expected)


def test_a_large_response_costs_the_inverse_link_no_digits(data):
    ratio = data["gamma"].to_numpy() / held_out("gamma ~ a", data, family="gamma")
    found = bh.cv(bh.glm("gamma ~ a", data, family="gamma"), folds="fold")
    assert found.deviance == pytest.approx(2 * np.mean(ratio - 1 - np.log(ratio)), rel=1e-8)
    assert np.isnan(found.auc)


def test_a_level_with_no_events_is_predicted_to_have_none(data):
    none = data.with_columns(poisson=pl.col("poisson") * (pl.col("g") != "r"))
    with pytest.warns(bh.BetahatWarning, match="no events"):
        fit = bh.glm("poisson ~ a + g", none, family="poisson", cov="classical")
    rest = bh.glm("poisson ~ a + g", none, family="poisson", subset="g != 'r'")
    whole, part = (bh.cv(each, folds="fold") for each in (fit, rest))
    assert whole.deviance * whole.n == pytest.approx(part.deviance * part.n)


def test_many_scores_are_counted_in_bounded_memory_in_any_order(monkeypatch):
    monkeypatch.setattr(concordance, "_MOST_DISTINCT", 300)
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, 3000)
    scores = y + rng.normal(size=3000)
    found = set()
    for order in (np.arange(3000), scores.argsort()):
        first, *rest = (concordance.Concordance(scores[p], y[p], 1.0) for p in np.split(order, 30))
        found.add(sum(rest, first).auc())
    (auc,) = found
    assert auc == pytest.approx(roc_auc_score(y, scores), abs=1e-3)


def test_rank_uses_the_deviance_only_within_a_family(data):
    fits = [bh.glm(f"negbin ~ {terms}", data, family="poisson") for terms in ("b", "a + g")]
    table = bh.cv(fits, folds="fold").table
    assert table["cv_deviance"].to_list() == [bh.cv(f, folds="fold").deviance for f in fits[::-1]]
    mixed = bh.cv([fits[1], bh.glm("negbin ~ a + g", data, family="negbin")], folds="fold")
    assert "cv_deviance" not in mixed.table.columns and mixed.table["cv_mse"].is_sorted()


@pytest.mark.parametrize("family", ["binomial", "poisson", "negbin", "gamma"])
def test_searches_agree_with_fitting_every_subset(family, data):
    subsets = [terms for size in range(5) for terms in combinations(TERMS, size)]
    fits = {t: bh.glm(f"{family} ~ {' + '.join(t) or 1}", data, family=family) for t in subsets}
    formula = f"{family} ~ a + b + c + g"
    exact = bh.best_subsets(formula, data, family=family)
    assert exact.terms == min(fits, key=lambda terms: fits[terms].bic)
    for terms, bic, deviance in exact.table["terms", "bic", "deviance"].rows():
        assert (bic, deviance) == pytest.approx((fits[*terms].bic, fits[*terms].deviance))
    for direction in ("forward", "both"):
        found = bh.stepwise(formula, data, family=family, direction=direction)
        assert found.terms == min(fits, key=lambda terms: fits[terms].aic)
        assert found.table["aic"][-1] == pytest.approx(found.best.aic)


@pytest.mark.parametrize("family", ["poisson", "quasipoisson"])
def test_steps_by_p_values_use_compares_test(family, data):
    found = bh.stepwise("poisson ~ a + g", data, family=family, criterion="p", direction="forward")
    pair = (bh.glm(f"poisson ~ {terms}", data, family=family) for terms in ("a", "a + g"))
    expected = bh.compare(*pair).table[-1]["statistic", "p_value"].row(0)
    assert found.table["statistic", "p_value"].row(2) == pytest.approx(expected, rel=1e-5)


def test_a_search_is_validated_and_split_under_a_family(data):
    options = {"family": "binomial", "keep": "a", "direction": "forward"}
    found = bh.stepwise("binomial ~ a + b", data, criterion="cv", folds="fold", **options)
    each = [bh.glm(f"binomial ~ {terms}", data, family="binomial") for terms in ("a", "a + b")]
    expected = [bh.cv(fit, folds="fold").deviance for fit in each]
    assert found.table["cv_deviance"].to_list() == pytest.approx(expected)
    fixed = bh.stepwise("binomial ~ a + b", data, max_size=1, **options)
    assert bh.cv(fixed, folds="fold").deviance == pytest.approx(expected[0])
    half = bh.stepwise("binomial ~ a + b", data, split=0.5, **options).best
    assert (half.n, half.update(". ~ . + c").family) == (100, "binomial")


def test_separation_within_a_search(data):
    with pytest.warns(bh.BetahatWarning, match="passed over .* The smallest has `b`"):
        found = bh.stepwise("I(b > 0) ~ a + b", data, family="binomial", direction="forward")
    assert "b" not in found.terms
    with pytest.raises(bh.BetahatError, match="first model separates"):
        bh.stepwise("I(b > 0) ~ a + b", data, family="binomial")
    none = data.with_columns(y=(pl.col("binomial") == "yes") & (pl.col("g") != "r"))
    with pytest.warns(bh.BetahatWarning, match="no events"):
        found = bh.stepwise("y ~ a + c + g", none, family="binomial")
    assert "g" in found.terms and found.table["aic"][-1] == pytest.approx(found.best.aic)


def test_what_has_no_meaning_under_a_family_is_refused(data):
    with pytest.raises(bh.BetahatError, match="AIC needs a likelihood"):
        bh.stepwise("poisson ~ a", data, family="quasipoisson")
    with pytest.raises(bh.BetahatError, match="is for least squares"):
        bh.best_subsets("poisson ~ a", data, family="poisson", criterion="cp")
    many = " + ".join(f"I(a > {k / 9})" for k in range(13))
    with pytest.raises(bh.BetahatError, match="over 4,096"):
        bh.best_subsets(f"poisson ~ {many}", data, family="poisson")
    with pytest.raises(bh.BetahatError, match="Leave out"):
        bh.cv(bh.glm("poisson ~ a", data, family="poisson"), scale="model")


@pytest.mark.filterwarnings("ignore:The counts are overdispersed")  # by chance, in one sample
def test_every_model_of_huge_counts_converges():
    rng = np.random.default_rng(1)
    for x, z in rng.normal(size=(8, 2, 500)):
        data = {"x": x, "z": z, "y": rng.poisson(1e9 * np.exp(x))}
        assert bh.best_subsets("y ~ x + z", data, family="poisson", nbest=2).table.height == 4


def test_score_adds_the_absorbed_effects_of_known_levels(data):
    absorbed, dummies = (
        bh.score(bh.glm(formula, data[:150], family="poisson"), data[150:])
        for formula in ("poisson ~ a | g", "poisson ~ a + g")
    )
    assert (absorbed.mse, absorbed.deviance) == pytest.approx((dummies.mse, dummies.deviance))


def test_a_search_that_validates_its_sizes_can_itself_be_validated():
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=(2, 90))
    data = {"x": x, "z": z, "y": rng.poisson(np.exp(x))}
    found = bh.stepwise("y ~ x + z", data, family="poisson", criterion="cv", folds=3)
    assert bh.cv(found, folds=3).n == 90


def test_a_split_leaves_alone_the_columns_that_are_named_as_its_parts():
    x, z, y = np.random.default_rng(0).normal(size=(3, 60))
    plain = bh.stepwise("y ~ x + z", {"x": x, "z": z, "y": y + x + z}, split=0.5)
    named = bh.stepwise("y ~ .", {"Searched": x, "held out": z, "y": y + x + z}, split=0.5)
    assert list(named.best.coef.values()) == pytest.approx(list(plain.best.coef.values()))


@pytest.mark.parametrize(
    ("response", "options"),
    [
        ("negbin", {"family": "negbin"}),
        ("I(gamma / 1e12)", {"link": "log"}),
        ("I(gamma / 1e12)", {"link": "inverse"}),
    ],
)
def test_absorbed_effects_are_validated_as_indicators_are(response, options, data):
    absorbed, listed = (
        bh.cv(bh.glm(f"{response} ~ a {mark} g", data, **options), folds="fold") for mark in "|+"
    )
    assert absorbed.mse == pytest.approx(listed.mse, rel=1e-6, abs=0)


def test_a_held_out_row_does_not_bound_a_refit_with_absorbed_effects(data):
    rng = np.random.default_rng(1)
    counts = data.with_columns(y=rng.poisson(20 + 4 * data["a"].to_numpy()))
    counts[0, "a"], counts[0, "y"] = -8.0, 3  # the other rows give it a negative mean
    options = {"family": "poisson", "link": "identity"}
    means = held_out("y ~ a + g", counts, **options)
    assert means[0] < 0
    found = bh.cv(bh.glm("y ~ a | g", counts, **options), folds="fold")
    assert found.mse == pytest.approx(np.mean((counts["y"].to_numpy() - means) ** 2))


@pytest.mark.parametrize(
    ("family", "link", "y", "edge"),
    [
        ("binomial", "log", [0, 0, 0, 1, 0, 0, 1, 1], {"x": [9], "y": [1]}),
        ("poisson", "identity", [1, 2, 3, 2, 4, 6, 9, 5], {"x": [-9], "y": [0]}),
        ("negbin", "identity", [1, 0, 7, 0, 1, 20, 9, 0], {"x": [-9], "y": [0]}),
    ],
)
def test_a_mean_past_the_responses_edge_counts_as_on_it(family, link, y, edge):
    fit = bh.glm("y ~ x", {"x": [0] * 4 + [1] * 4, "y": y}, family=family, link=link)
    assert bh.score(fit, edge).deviance == 0


def test_an_impossible_mean_gives_an_infinite_deviance(data):
    rng = np.random.default_rng(1)
    costs = data.with_columns(y=rng.gamma(50, 20 + 4 * data["a"].to_numpy()))
    costs[0, "a"], costs[0, "y"] = -8.0, 30.0
    fit = bh.glm("y ~ a", costs, family="gamma", link="identity")
    assert bh.cv(fit, folds="fold").deviance == np.inf
    assert np.inf in [bh.holdout(fit, seed=seed).deviance for seed in range(6)]


def test_counts_with_different_weights_are_not_ranked_by_their_likelihoods(data):
    plain = bh.glm("poisson ~ a", data, family="poisson")
    halved = plain.update(weights="0.5 + 0 * a")
    assert halved.loglik == pytest.approx(plain.loglik / 2)
    with pytest.raises(bh.BetahatError, match="counts with different weights"):
        bh.rank(plain, halved)
    assert bh.rank(halved, halved.update(". ~ 1"), folds=None).order == (0, 1)
