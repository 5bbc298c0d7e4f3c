import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import special

import betahat as bh
from betahat.estimators.glm import submodels


def simulated(n, p, seed=0):
    rng = np.random.default_rng(seed)
    x = (rng.normal(size=(p, n)) + rng.normal(size=n) / 2) * rng.uniform(0.5, 2, (p, 1)) + 3
    eta, exposure = (x[0] - x[1]) / 3, rng.uniform(1, 3, n)
    responses = {
        "binomial": rng.binomial(1, special.expit(2 * eta)),
        "poisson": rng.poisson(exposure * np.exp(eta)),
        "gamma": rng.gamma(3, np.exp(eta)),
        "gaussian": eta + rng.normal(size=n),
    }
    others = {"t": np.log(exposure), "w": rng.uniform(1, 4, n), "fold": np.arange(n) % 3}
    names = [f"x{j}" for j in range(p)]
    return pl.DataFrame(responses | others | dict(zip(names, x, strict=True))), names


# The derivative of each row's log-likelihood in η.
SCORES = {
    ("gaussian", None): lambda y, eta: y - eta,
    ("binomial", None): lambda y, eta: y - special.expit(eta),
    ("binomial", "cloglog"): lambda y, eta: np.exp(eta) * (y / -np.expm1(-np.exp(eta)) - 1),
    ("poisson", None): lambda y, eta: y - np.exp(eta),
    ("gamma", "log"): lambda y, eta: y * np.exp(-eta) - 1,
    ("gamma", None): lambda y, eta: 1 / eta - y,
}


@pytest.mark.parametrize("shape", [(150, 6), (30, 45)])
@pytest.mark.parametrize("l1_ratio", [1, 0.4, 0])
@pytest.mark.parametrize("family, link", SCORES)
def test_every_solution_meets_the_optimality_conditions(family, link, l1_ratio, shape):
    data, names = simulated(*shape)
    offset = (family, link) != ("gamma", None)
    formula = f"{family} ~ {' + '.join(names)}" + " + offset(t)" * offset
    options = {"family": family, "link": link, "unpenalized": "x2", "weights": "w"}
    path = bh.elastic_net(formula, data, l1_ratio=l1_ratio, n_lambdas=8, folds=None, **options)
    x, shares = data[names].to_numpy(), (data["w"] / data["w"].sum()).to_numpy()
    z = (x - shares @ x) / np.sqrt(shares @ (x - shares @ x) ** 2)
    for penalty, coefs, beta in zip(path.lambdas, path.coefs, path.standardized, strict=True):
        eta = coefs[0] + x @ coefs[1:] + offset * data["t"].to_numpy()
        scores = shares * SCORES[family, link](data[family].to_numpy(), eta)
        each = penalty * (np.arange(len(names)) != 2)
        pulls = scores @ z - each * (1 - l1_ratio) * beta
        assert abs(scores.sum()) < 1e-7
        assert_allclose(pulls[beta != 0], (each * l1_ratio * np.sign(beta))[beta != 0], atol=1e-7)
        assert (np.abs(pulls) <= each * l1_ratio + 1e-7).all()
    if l1_ratio:
        assert path.table["nonzero"][0] == 1
        assert np.count_nonzero(list(path.coef_at(path.lambdas[0] * 0.999).values())) == 3


@pytest.mark.parametrize("shape", [(120, 4), (36, 40)])
def test_validation_is_the_held_out_deviance_of_each_training_sets_path(shape):
    data, names = simulated(*shape)
    formula = f"poisson ~ {' + '.join(names)} + offset(t)"
    options = {"family": "poisson", "lambdas": [0.5, 0.1], "unpenalized": ["x3"]}
    total = np.zeros(2)
    for fold in range(3):
        own = bh.lasso(formula, data, subset=f"fold != {fold}", folds=None, **options)
        held = data.filter(pl.col("fold") == fold)
        y = held["poisson"].to_numpy()
        for place, penalty in enumerate(own.lambdas):
            mean = own.predict(held, at=penalty).table["estimate"].to_numpy()
            total[place] += 2 * special.kl_div(y, mean).sum()
            assert bh.score(own, held, at=penalty).deviance == pytest.approx(
                2 * special.kl_div(y, mean).mean()
            )
    path = bh.lasso(formula, data, folds="fold", **options)
    assert_allclose(path.table["cv_deviance"], total / data.height, rtol=1e-5)


def test_labels_counts_and_blocks_give_one_path(block_rows, monkeypatch, tmp_path):
    rng = np.random.default_rng(1)
    groups = pl.DataFrame({"x": rng.normal(size=60), "g": np.tile(list("abcdefghijklmnopqrst"), 3)})
    groups = groups.with_columns(
        k=rng.binomial(4, special.expit(groups["x"])), f=np.arange(60) // 20
    )
    singles = pl.concat(
        groups.with_columns(y=pl.when(pl.col("k") > j).then(pl.lit("yes")).otherwise(pl.lit("no")))
        for j in range(4)
    )
    options = {"family": "binomial", "n_lambdas": 6, "folds": "f"}
    counted = bh.lasso("cbind(k, 4 - k) ~ x + g", groups, **options)
    block_rows(100)
    monkeypatch.setattr(submodels, "_MOST_HELD_CELLS", 0)
    labelled = bh.lasso("y ~ x + g", singles, **options)
    assert_allclose(labelled.coefs, counted.coefs, atol=1e-6)
    assert "y = yes (binomial, logit link)" in str(labelled)
    labelled.save(tmp_path / "path.json")
    loaded = bh.load(tmp_path / "path.json")
    assert loaded.table.equals(labelled.table) and str(loaded) == str(labelled)
    eta = labelled.predict(groups, scale="model").table["estimate"].to_numpy()
    assert_allclose(loaded.predict(groups).table["estimate"], special.expit(eta))


@pytest.mark.parametrize("fitter", [bh.lasso, bh.ridge])
@pytest.mark.parametrize("intercept", ["", "0 + "])
def test_no_penalty_gives_glm(fitter, intercept):
    data, _ = simulated(100, 3)
    formula = f"binomial ~ {intercept}x0 + x1 + x2"
    path = fitter(formula, data, family="binomial", link="probit", lambdas=0, folds=None)
    expected = bh.glm(formula, data, family="binomial", link="probit").coef
    assert path.coef_at(0) == pytest.approx({"Intercept": 0} | expected, rel=1e-6)


def test_a_penalty_keeps_separated_estimates_finite_and_its_absence_is_refused():
    data, _ = simulated(80, 3)
    formula = "I(x0 > 3) ~ x0 + x1"
    path = bh.lasso(formula, data, family="binomial", n_lambdas=12, folds="fold")
    assert np.isfinite(path.coefs).all() and (np.diff(path.coefs[:, 1]) > 0).all()
    for options in ({"unpenalized": "x0"}, {"lambdas": [0.1, 0]}):
        with pytest.raises(bh.BetahatError, match="separation"):
            bh.lasso(formula, data, family="binomial", **options)


@pytest.mark.parametrize(
    "formula, options, message",
    [
        ("poisson ~ x0", {"family": "negbin"}, "cannot estimate the negative binomial"),
        ("binomial ~ x0", {"family": "binomial", "link": "log"}, "to the edge"),
        ("poisson ~ x0", {"family": "binomial"}, "must lie from 0 to 1"),
        ("I(0 * x1) ~ x0", {"family": "poisson"}, "is 0 in every row"),
        ("gaussian ~ x0", {"unpenalized": "x0"}, "nothing to penalise"),
        ("gaussian ~ x0 + x1", {"unpenalized": "x2"}, "not a term"),
    ],
)
def test_mistakes(formula, options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.lasso(formula, simulated(40, 3)[0], **options)


def test_score_counts_a_proportions_trials(tmp_path):
    rng = np.random.default_rng(0)
    x, size = rng.normal(size=60), rng.integers(1, 30, 60)
    events = rng.binomial(size, special.expit(x))
    data = {"x": x, "y": events / size, "no. tried": size, "events": events, "rest": size - events}
    options = {"family": "binomial", "lambdas": 0.0, "folds": None}
    path = bh.lasso("y ~ x", data, weights="no. tried", **options)
    path.save(tmp_path / "path.json")
    expected = bh.score(bh.glm("cbind(events, rest) ~ x", data, family="binomial"), data)
    for model in (path, bh.load(tmp_path / "path.json")):
        found = bh.score(model, data)
        assert_allclose([found.deviance, found.auc], [expected.deviance, expected.auc], rtol=1e-9)

    # Sampling weights are not trials, so each row counts once.
    survey = {"weights": "no. tried", "weight_type": "sampling"}
    found = bh.score(bh.lasso("y ~ x", data, **survey, **options), data)
    once = bh.score(path, {"x": x, "y": data["y"]})
    assert found.deviance == pytest.approx(once.deviance)
    assert once.deviance != pytest.approx(expected.deviance, rel=0.01)


def test_score_says_when_a_loaded_path_was_interpolated(tmp_path):
    data, _ = simulated(50, 3)
    bh.lasso("gaussian ~ x0 + x1", data, lambdas=[0.1, 0.01]).save(tmp_path / "path.json")
    (note,) = bh.score(bh.load(tmp_path / "path.json"), data, at=0.05).notes
    assert note.code == "interpolated"


def test_a_wide_path_without_an_intercept_meets_the_optimality_conditions():
    data, names = simulated(30, 45)
    path = bh.lasso(f"poisson ~ 0 + {' + '.join(names)}", data, family="poisson", folds=None)
    x, y = data.select(names).to_numpy(), data["poisson"].to_numpy()
    pulls = (y - np.exp(path.coefs[:, 1:] @ x.T)) @ (x / x.std(axis=0)) / 30
    shares, signs = pulls / path.lambdas[:, None], np.sign(path.coefs[:, 1:])
    assert_allclose(shares[signs != 0], signs[signs != 0], atol=1e-5)
    assert np.abs(shares).max() < 1 + 1e-5


@pytest.mark.filterwarnings("error")
def test_a_huge_column_of_a_wide_table_is_named():
    data, names = simulated(30, 45)
    data = data.select("binomial", *names).with_columns(pl.col("x3") * 1e200)
    with pytest.raises(bh.BetahatError, match="`x3` are too large"):
        bh.lasso("binomial ~ .", data, family="binomial")


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_step_that_overflows_is_taken_back_quietly():
    rng = np.random.default_rng(299)
    x, w, y = (
        np.exp(3 * rng.normal(size=(3, 30))),
        np.exp(3 * rng.normal(size=30)),
        rng.poisson(8, 30),
    )
    table = dict(zip("abc", x, strict=True), w=w, y=y)
    path = bh.lasso(
        "y ~ 0 + a + b + c", table, family="poisson", weights="w", folds=None, n_lambdas=8
    )
    penalty = float(path.lambdas[-1])
    beta = np.array([path.coef_at(penalty)[name] for name in "abc"])
    scales = np.cov(x, aweights=w, bias=True).diagonal() ** 0.5
    slopes = x @ (w * (y - np.exp(beta @ x))) / w.sum() / scales
    assert slopes == pytest.approx(penalty * np.sign(beta), rel=1e-4)
