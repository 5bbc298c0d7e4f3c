import json
import pickle
from dataclasses import fields
from functools import partial

import numpy as np
import polars as pl
import pytest
from toy import expectile

import betahat as bh
from betahat.design import folds as folding
from betahat.design.folds import all_but_each, fold_products, make_folds, make_split
from betahat.design.rows import Rows
from betahat.estimators.ols.fit import LeastSquaresFit
from betahat.fit import request
from betahat.fit.capabilities import NO_LEAST_SQUARES
from betahat.selection import validation


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    n = 90
    x, z, e = rng.normal(size=(3, n))
    columns = {
        "x": x,
        "z": z,
        "twice": 2 * x,
        "w": rng.uniform(0.5, 2, n),
        "year": 1950.0 + np.arange(n),
    }
    columns |= {"g": np.resize(list("abc"), n), "wide": [f"k{i // 6:02}" for i in range(n)]}
    columns |= {"y": np.exp(1 + x / 3 + e / 4), "fold": np.arange(n) % 4}
    holes = pl.when(pl.int_range(n) % 11 > 0).then("z")
    return pl.DataFrame(columns).with_columns(holes=holes, row=pl.int_range(n))


def refitted(formula, data, column, scale="model", **options):
    """The mean squared error from a refit without each value of a column."""
    squares = weight = 0
    for value in data[column].unique():
        test = data.filter(pl.col(column) == value)
        fit = bh.lm(formula, data.filter(pl.col(column) != value), **options)
        errors = test["y"].to_numpy() - fit.predict(test, scale=scale).table["estimate"].to_numpy()
        w = test["w"].to_numpy() if "weights" in options else np.ones(len(test))
        squares, weight = squares + np.nansum(w * errors**2), weight + w[~np.isnan(errors)].sum()
    return squares / weight


@pytest.mark.filterwarnings("ignore:`twice`")
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x * g + holes", {}),
        ("y ~ x + twice + offset(z)", {"weights": "w"}),
        ("y ~ 0 + g + x", {}),
        ("y ~ wide + x + twice", {"weights": "w"}),
        ("y ~ year + I(year^2) + I(year^3) + I(year^4)", {}),
        ("log(y) ~ x", {"scale": "response"}),
        ("sqrt(y) ~ x + offset(z/9)", {"scale": "response"}),
    ],
)
def test_validation_equals_refitting(formula, options, data, block_rows):
    scale = options.get("scale", "model")
    expected = [refitted(formula, data, column, **options) for column in ("fold", "row")]
    block_rows(32)
    fit = bh.lm(formula, data, weights=options.get("weights"))
    found = [bh.cv(fit, folds=folds, scale=scale).mse for folds in ("fold", "loo")]
    np.testing.assert_allclose(found, expected, rtol=1e-7)


def test_knots_stay_as_fitted(data):
    fit = bh.lm("y ~ ns(x, df=4)", data)
    *x, y = fit.rows.gather(lambda batch: batch.matrix).toarray()
    x, errors = np.transpose(x), []
    for held in np.arange(4)[:, None] == data["fold"].to_numpy():
        errors.append(y[held] - x[held] @ np.linalg.lstsq(x[~held], y[~held], rcond=None)[0])
    result, sizes = bh.cv(fit, folds="fold"), [len(each) for each in errors]
    by_fold = np.array([np.mean(each**2) for each in errors])
    np.testing.assert_allclose(result.table["mse"], by_fold)
    assert result.mae == pytest.approx(np.abs(np.concatenate(errors)).mean())
    spread = np.average((by_fold - result.mse) ** 2, weights=sizes)
    assert result.std_error == pytest.approx(np.sqrt(spread / 3))


def test_a_row_of_leverage_one_is_refitted(data):
    data = data.with_columns(rare=pl.col("row") == 5, far=pl.col("z") + 1e7 * (pl.col("row") == 9))
    fit = bh.lm("y ~ x + rare + far", data)
    with pytest.warns(bh.BetahatWarning, match="cannot estimate `rare`"):
        closed, by_rows = (bh.cv(fit, folds=folds) for folds in ("loo", "row"))
    np.testing.assert_allclose(closed.table["mse"], by_rows.table["mse"], rtol=1e-6)
    assert closed.std_error == pytest.approx(by_rows.std_error)
    without = bh.lm("y ~ x + far", data.filter(~pl.col("rare")))
    assert closed.table["mse"][5] == pytest.approx(bh.score(without, data[5]).mse)


def test_many_rows_share_their_smearing(data, monkeypatch):
    fit = bh.lm("log(y) ~ x", data)
    exact = bh.cv(fit, folds="loo", scale="response").mse
    monkeypatch.setattr(validation, "_MOST_SMEARED", 0)
    assert bh.cv(fit, folds="loo", scale="response").mse == pytest.approx(exact, rel=0.01)


def test_folds_are_balanced_and_ignore_blocks_and_threads(data, block_rows, monkeypatch):
    monkeypatch.setattr(folding, "_RUN", 16)
    dealt = []
    for size, threads in ((1000, "1"), (7, "3")):
        block_rows(size)
        monkeypatch.setenv("BETAHAT_THREADS", threads)
        folds = make_folds(bh.lm("y ~ holes", data).rows, 7, repeats=2, seed=4)
        dealt.append(folds.rows.gather(folds.of))
    np.testing.assert_array_equal(*dealt)
    assert (dealt[0][0] != dealt[0][1]).any()
    products, sizes, census = fold_products(folds)
    assert np.ptp(sizes) == 1
    assert sizes.sum() == 2 * census.used == 2 * 81
    rows = folds.rows.gather(lambda batch: batch.matrix).dense[:, dealt[0][1] != 3]
    np.testing.assert_allclose(list(all_but_each(products[1]))[3].toarray(), rows @ rows.T)


def test_a_stream_is_dealt_as_a_table_is(streamed, penguins):
    table, stream = (bh.lm("body_mass_g ~ sex", d) for d in (penguins, streamed(penguins)))
    assert not stream.rows.source.in_memory
    for options in ({"repeats": 2}, {"folds": "loo"}, {"folds": 3, "group": "island"}):
        assert bh.cv(stream, **options).mse == pytest.approx(bh.cv(table, **options).mse)


def test_clusters_stay_whole(data):
    fit = bh.lm("y ~ x", data, cluster="wide")
    assert set(bh.cv(fit, folds=5).table["n"]) == {18}
    assert bh.cv(fit, folds="loo").mse == pytest.approx(refitted("y ~ x", data, "wide"))
    assert bh.holdout(fit).n == 30


def test_gls_holds_out_whole_groups(data):
    fit = bh.gls("y ~ x", data, correlation="exchangeable", group="wide")
    within = data["wide"].to_numpy()[:, None] == data["wide"].to_numpy()
    v = np.where(np.eye(90, dtype=bool), 1, within * fit.structure.rho)
    errors = [
        bh.score(bh.gls("y ~ x", data.filter(~held), V=v[~held][:, ~held]), data.filter(held)).mse
        for held in within[::6]
    ]
    np.testing.assert_allclose(bh.cv(fit, folds="loo").table["mse"], errors)
    with pytest.raises(bh.BetahatError, match="divide groups"):
        bh.cv(fit, folds="fold")
    with pytest.raises(bh.BetahatError, match="no fold is independent"):
        bh.cv(bh.gls("y ~ x", data, correlation="ar1"))


def test_holdout_is_a_refit_and_a_score(data):
    fit = bh.lm("y ~ x + g", data)
    split = make_split(fit.rows, 2 / 3, seed=5)
    held = split.rows.gather(split.of)[0] == 1
    expected = bh.score(fit.update(data=data.filter(~held)), data.filter(held))
    result = bh.holdout(fit, seed=5)
    assert (result.n, result.mse, result.mae) == pytest.approx((30, expected.mse, expected.mae))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 91}, '90 rows cannot fill 91 folds.*"loo"'),
        ({"folds": 1}, "at least 2"),
        ({"folds": "flod"}, "Did you mean `fold`"),
        ({"folds": "holes"}, "missing in row 1"),
        ({"group": "g"}, "3 groups"),
        ({"folds": "loo", "repeats": 2}, "nothing to repeat"),
    ],
)
def test_mistakes(options, message, data):
    with pytest.raises(bh.BetahatError, match=message):
        bh.cv(bh.lm("y ~ x", data), **options)


def test_score_agrees_with_predict(data, tmp_path):
    fit, new = bh.lm("y ~ x + holes", data[:60], weights="w"), data[60:].drop_nulls()
    table = fit.predict(new, interval="prediction", level=0.6).table
    errors = (table["estimate"] - new["y"]).to_numpy()
    fit.save(tmp_path / "fit.json")
    result = bh.score(bh.load(tmp_path / "fit.json"), data[60:], level=0.6)
    assert result.rmse == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert result.bias == pytest.approx(errors.mean())
    assert result.r2 == pytest.approx(1 - np.mean(errors**2) / new["y"].var(ddof=0))
    inside = (table["conf_low"] <= new["y"]) & (new["y"] <= table["conf_high"])
    assert result.coverage == pytest.approx(inside.mean())
    assert np.isnan(bh.score(fit, new.drop("w")).coverage)
    with pytest.raises(bh.BetahatError, match="lack `y`"):
        bh.score(fit, new.drop("y"))


def test_score_takes_any_model(data):
    class Constant:
        def predict(self, new):
            return np.full(len(new), 3.0)

    assert bh.score(Constant(), data, response="y").mae == pytest.approx(
        (data["y"] - 3).abs().mean()
    )
    path = bh.lasso("y ~ x + holes", data)
    errors = (path.predict(data, at="1se").table["estimate"] - data["y"]).drop_nans()
    assert bh.score(path, data, at="1se").mse == pytest.approx((errors**2).mean())


def test_ranking_uses_the_same_folds(data):
    fits = [bh.lm(formula, data) for formula in ("y ~ z", "y ~ x", "y ~ x * g")]
    ranking = bh.rank(*fits, by="bic", seed=2)
    assert ranking.best is fits[1]
    assert ranking.table["bic"].to_list() == sorted(fit.bic for fit in fits)
    assert ranking.table["cv_mse"].to_list() == [bh.cv(fits[k], seed=2).mse for k in ranking.order]
    assert bh.cv(fits).table["cv_mse"].is_sorted()
    assert bh.rank({"a": fits[0], "b": fits[1]}, folds=None).table["model"].to_list() == ["b", "a"]
    for result in (
        ranking,
        bh.cv(fits[0], repeats=2),
        bh.holdout(fits[0]),
        bh.score(fits[0], data),
    ):
        json.dumps(result.to_dict(), allow_nan=False)
        assert repr(pickle.loads(pickle.dumps(result))) == repr(result)


def test_ranking_refuses_what_does_not_compare(data):
    plain, logged = bh.lm("y ~ x", data), bh.lm("log(y) ~ x", data)
    for other in (bh.lm("y ~ holes", data), bh.lm("y ~ x", data.reverse())):
        with pytest.raises(bh.BetahatError, match="different rows"):
            bh.rank(plain, other)
    with pytest.raises(bh.BetahatError, match="different scales"):
        bh.rank(plain, logged)
    assert "aic" not in bh.cv([plain, logged], scale="response").table.columns


def test_gls_fits_with_other_columns_are_ranked_by_ml(data):
    fits = [bh.gls(formula, data, variance="g") for formula in ("y ~ x", "y ~ x + z")]
    assert bh.rank(fits).table["aic"].to_list() == sorted(f.update(method="ML").aic for f in fits)


def test_ranking_builds_complete_rows_only_to_validate(data, block_rows, monkeypatch):
    block_rows(32)
    fits = [bh.lm(formula, data) for formula in ("y ~ z", "y ~ x")]
    padded = bh.lm(
        "y ~ x + z", pl.concat([data.head(5).with_columns(y=None), data], how="vertical_relaxed")
    )
    assert bh.rank(*fits, padded, folds=None).table.height == 3
    passes, reduce = [], Rows.reduce
    monkeypatch.setattr(Rows, "reduce", lambda *given: passes.append(1) or reduce(*given))
    bh.rank(fits, folds=None)
    assert not passes
    bh.rank(fits)
    assert len(passes) == 4  # for each fit, the folds' products and then their errors


def test_a_search_refuses_a_stream_at_once_if_its_covariance_will(streamed, data, monkeypatch):
    monkeypatch.delattr(request, "prepare")
    with pytest.raises(bh.BetahatError, match="needs all the rows in memory"):
        bh.stepwise("y ~ x + z", streamed(data), cov="HAC")


class OnlyRefits(LeastSquaresFit):
    """Least squares with its shortcuts withheld, and with a loss of its own."""

    least_squares = NO_LEAST_SQUARES

    @property
    def refit(self):
        return super().refit._replace(loss=lambda y, prediction: np.abs(y - prediction))


@pytest.mark.parametrize(
    ("formula", "options", "folds"),
    [
        ("y ~ x * g + holes", {"weights": "w"}, {"folds": 3, "repeats": 2}),
        ("y ~ x + offset(z)", {"subset": "row < 30"}, {"folds": "loo"}),
        ("y ~ x", {}, {"folds": "fold"}),
        ("y ~ x", {"cluster": ["wide", "fold"]}, {"folds": 3}),
    ],
)
def test_refitting_agrees_with_the_shortcuts(formula, options, folds, data, block_rows):
    block_rows(32)
    fit = bh.lm(formula, data, **options)
    general = OnlyRefits(**{field.name: getattr(fit, field.name) for field in fields(fit)})
    for validate in (partial(bh.cv, **folds), bh.holdout):
        exact, refit = validate(fit), validate(general)
        np.testing.assert_allclose(refit.table[:, -4:], exact.table[:, -4:], rtol=1e-9)
        assert (refit.std_error, refit.loss) == pytest.approx((exact.std_error, exact.mae))
        assert exact.loss == exact.mse


@pytest.fixture(scope="module")
def panel():
    """Twelve firms in seven years, with gaps. The year's shock is all that `x` can pick up."""
    rng = np.random.default_rng(2)
    firm, year = np.divmod(rng.permutation(84)[:70], 7)
    x, z, e = rng.normal(size=7)[year], *rng.normal(size=(2, 70))
    columns = {"firm": firm, "year": year, "region": firm // 3, "x": x, "z": z}
    return pl.DataFrame(columns | {"y": rng.normal(size=7)[year] + e})


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
def test_no_training_row_shares_either_cluster(panel):
    fit = bh.lm("y ~ x + z", panel, cluster=["firm", "year"])
    errors = []
    for row in panel.iter_slices(1):
        apart = (panel["firm"] != row["firm"][0]) & (panel["year"] != row["year"][0])
        errors.append(bh.score(bh.lm("y ~ x + z", panel.filter(apart)), row).mse)
    result = bh.cv(fit, folds="loo")
    assert (result.n, result.table.height) == (70, 70)
    assert result.mse == pytest.approx(np.mean(errors))
    assert bh.cv(fit, repeats=2).n == 70

    split = validation.split(fit, 2 / 3, None, 0)
    fitted, held = (panel.filter(split.rows.gather(split.of)[0] == fold) for fold in (0, 3))
    assert not any(set(fitted[name]) & set(held[name]) for name in ("firm", "year"))
    assert bh.holdout(fit).mse == pytest.approx(bh.score(bh.lm("y ~ x + z", fitted), held).mse)

    found = bh.stepwise("y ~ x + z", panel, keep=["x", "z"], cluster=["firm", "year"])
    assert bh.cv(found, folds="loo").mse == pytest.approx(result.mse)
    apart = bh.stepwise("y ~ x + z", panel, split=2 / 3, cluster=["firm", "year"])
    assert apart.best.n == held.height


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
def test_nested_clusters_keep_the_larger_whole(panel):
    nested, outer = (bh.lm("y ~ z", panel, cluster=each) for each in (["firm", "region"], "region"))
    assert bh.cv(nested, folds=4).mse == bh.cv(outer, folds=4).mse


def test_a_fit_with_scores_alone_is_scored_and_not_validated(data):
    fit = expectile("y ~ x", data, tau=0.8)
    result = bh.score(fit, data)
    assert result.mse == pytest.approx(np.mean(fit.residuals**2))
    assert np.isnan(result.coverage)
    for function, need in ((bh.cv, "again"), (bh.holdout, "again"), (bh.rank, "a likelihood")):
        with pytest.raises(bh.BetahatError, match=need):
            function(fit)


def test_the_same_rows_rank_whatever_condition_chose_them(data):
    fits = bh.lm("y ~ holes", data), bh.lm("y ~ x", data, subset="!is.na(holes)")
    assert bh.rank(*fits).table["aic"].to_list() == sorted(fit.aic for fit in fits)


def test_few_clusters_are_a_fold_each_even_with_others_nested_in_them():
    x, y = np.random.default_rng(0).normal(size=(2, 80))
    table = {"x": x, "y": y, "firm": np.arange(80) // 4, "industry": np.arange(80) // 16}
    fit = bh.lm("y ~ x", table, cluster=["firm", "industry"])
    assert bh.cv(fit).mse == pytest.approx(bh.cv(fit, folds="industry").mse)


@pytest.mark.parametrize("unit", [1, 1e-4])
def test_each_refit_smears_with_its_sampling_weights(unit):
    rng = np.random.default_rng(0)
    x, e = rng.normal(size=(2, 90))
    y, w, fold = np.exp(x + e / 2), unit * (0.2 + e**2), np.arange(90) % 3
    table = pl.DataFrame({"x": x, "y": y, "w": w, "fold": fold})
    fit = bh.lm("log(y) ~ x", table, weights="w", weight_type="sampling")
    means = np.empty(90)
    for held in (fold == each for each in range(3)):
        beta = np.polyfit(x[~held], np.log(y[~held]), 1, w=np.sqrt(w[~held]))
        medians = np.exp(np.polyval(beta, x))
        means[held] = medians[held] * np.average((y / medians)[~held], weights=w[~held])
    expected = np.average((y - means) ** 2, weights=w)
    assert bh.cv(fit, folds="fold", scale="response").mse == pytest.approx(expected)


@pytest.mark.parametrize("terms", ["z + x + g", "z + x + two", "0 + z + g + x"])
def test_a_search_is_validated_with_its_winners_smearing_groups(terms):
    rng = np.random.default_rng(0)
    (x, z, e), wide = rng.normal(size=(3, 600)), rng.random(600) < 0.5
    y = np.exp(x / 2 + wide + e * np.where(wide, 1.2, 0.2))
    table = {"x": x, "z": z, "y": y, "g": np.where(wide, "a", "b"), "two": 3 + 2 * wide}
    found = bh.best_subsets(f"log(y) ~ {terms}", table)
    assert "z" not in found.terms
    assert found.best.smearing.by
    of_search, of_fit = (bh.cv(each, folds=3, scale="response") for each in (found, found.best))
    assert of_search.mse == pytest.approx(of_fit.mse)
