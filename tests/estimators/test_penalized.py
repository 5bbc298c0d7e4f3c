import json
import pickle
import threading

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import betahat as bh
from betahat.estimators.penalized import solving, training
from betahat.linalg import elastic, ridge, screening, standardized

FORMULA = "sales ~ TV * radio + newspaper + region"
LAMBDAS = [1, 0.1, 0.01]


@pytest.fixture(scope="module")
def ads(marketing):
    return marketing.with_columns(fold=np.arange(200) % 5)


@pytest.fixture(params=["products", "rows"])
def route(request, monkeypatch):
    """Run a test on the cross-products and again on the rows."""
    if request.param == "rows":
        monkeypatch.setattr(solving, "training", training._from_rows)


def table(x, y, **others):
    return {f"x{j}": column for j, column in enumerate(x.T)} | {"y": y} | others


def sample(n, p, correlation=0.5, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, p)) * (1 - correlation) ** 0.5
    x += rng.normal(size=(n, 1)) * correlation**0.5
    return x, 3 + x[:, :3].sum(axis=1) + rng.normal(size=n)


def breach(path, x, y, weights=None):
    """The worst breach of the stated objective's optimality conditions, in units of sd(y)."""
    shares = np.ones(len(y)) / len(y) if weights is None else weights / weights.sum()
    sd = np.sqrt(shares @ (x - shares @ x) ** 2)
    residuals = (y - path.coefs[:, :1] - path.coefs[:, 1:] @ x.T) * shares
    beta, penalty = path.coefs[:, 1:] * sd, path.lambdas[:, None]
    pull = residuals @ x / sd - penalty * (1 - path.l1_ratio) * beta
    l1 = penalty * path.l1_ratio
    slopes = np.where(beta != 0, np.abs(pull - l1 * np.sign(beta)), np.abs(pull) - l1)
    intercept = np.abs(residuals.sum(axis=1)).max() * path.design.formula.intercept
    return max(slopes.max(), intercept) / y.std()


def test_weights_an_offset_and_a_factor_agree_with_glmnet(ads, route):
    # cv.glmnet(x, sales, weights = 1/TV, offset = TV/100, lambda = c(1, .1, .01),
    #   foldid = fold + 1, thresh = 1e-24), x <- model.matrix(~ TV*radio + newspaper + region)[, -1]
    formula = f"{FORMULA} + offset(TV/100)"
    path = bh.lasso(formula, ads, weights="1/TV", lambdas=LAMBDAS, folds="fold")
    coefs = [
        5.374620772,
        0.0134337258,
        0.04112715071,
        0.005354502186,
        0,
        0.6572148881,
        8.067794656e-4,
    ]
    assert_allclose(path.coefs[1], coefs, rtol=1e-8)
    assert_allclose(path.table["cv_mse"], [3.057303345, 1.539314205, 1.539816382], rtol=1e-8)
    assert_allclose(
        path.table["cv_std_error"], [0.2996080613, 0.3124093959, 0.3536162866], rtol=1e-8
    )
    assert (path.lambda_min, path.lambda_1se, path.table["nonzero"][1]) == (0.1, 0.1, 5)


def test_the_default_path_is_that_of_glmnet(ads):
    path = bh.lasso(FORMULA, ads, folds=None)
    # glmnet(x, sales)$lambda[c(1, 2, 40)]
    assert_allclose(path.lambdas[[0, 1, 39]], [4.7306161921192, 4.3103612877359, 0.125649318737])
    assert path.table["nonzero"][0] == 0 < path.table["nonzero"][1]
    assert path.lambda_min is None and path.table["cv_mse"].null_count() == 100


def test_without_an_intercept_columns_are_scaled_but_not_centred(ads, route):
    path = bh.lasso("sales ~ 0 + TV + radio + newspaper", ads, lambdas=0.5, folds=None)
    # glmnet(x[, 1:3], sales, intercept = FALSE, lambda = .5, thresh = 1e-24)
    assert_allclose(path.coefs[0], [0, 0.04881068518, 0.1810183831, 0.03951577984], rtol=1e-8)


@pytest.mark.parametrize("shape", [(60, 12), (25, 400)])
@pytest.mark.parametrize("l1_ratio", [1, 0.5, 0.01, 0])
def test_awkward_paths_meet_the_optimality_conditions(shape, l1_ratio):
    for seed, (correlation, intercept) in enumerate([(0, 1), (0.9, 0), (0.999999, 1)]):
        x, y = sample(*shape, correlation, seed)
        x[:, 4], x[:, 5], x[:, 6] = x[:, 0], x[:, 1] - x[:, 2], np.arange(len(y)) % 2
        y, w = y * 1000.0 ** (1 - seed), np.random.default_rng(seed).uniform(0.1, 3, len(y))
        options = {"l1_ratio": l1_ratio, "weights": "w", "folds": None, "n_lambdas": 20}
        path = bh.elastic_net(f"y ~ {intercept} + .", table(x, y, w=w), **options)
        assert breach(path, x, y, w) < 1e-9


@pytest.mark.parametrize("l1_ratio", [1, 0.3, 0])
def test_no_penalty_is_least_squares(ads, route, l1_ratio):
    path = bh.elastic_net(FORMULA, ads, l1_ratio=l1_ratio, lambdas=[0, 1], folds=None)
    assert path.coef_at(0) == pytest.approx(bh.lm(FORMULA, ads).coef, rel=1e-8)


def test_a_tiny_penalty_from_a_cold_start_keeps_fewer_columns_than_rows():
    x, y = sample(30, 600)
    path = bh.lasso("y ~ .", table(x, y), lambdas=1e-6, folds=None)
    assert path.table["nonzero"][0] == 29 and breach(path, x, y) < 1e-11


def test_many_tied_columns_under_a_vanishing_ridge_term():
    x, y = sample(20, 600, 0.99)
    x, y = (x > 0.3) * 1.0, y * 1e-9
    path = bh.elastic_net("y ~ .", table(x, y), folds=None, n_lambdas=10)
    assert breach(path, x, y) < 1e-9


def test_the_lasso_gives_a_repeated_column_nothing(ads):
    path = bh.lasso("sales ~ TV + radio + I(TV + 0)", ads, folds=None)
    assert not path.coefs[:, 3].any()


def test_the_intercept_is_not_penalised_and_units_do_not_matter(ads, route):
    options = {"lambdas": [100, 0.1], "folds": "fold"}
    plain = bh.lasso("sales ~ TV + radio", ads, **options)
    moved = bh.lasso("I(sales + 500) ~ I(TV + 1e9) + I(radio * 1e-12)", ads, **options)
    assert_allclose(moved.coefs[0], [ads["sales"].mean() + 500, 0, 0])
    assert_allclose(moved.coefs[:, 1:], plain.coefs[:, 1:] * [1, 1e12], rtol=1e-7)
    assert_allclose(moved.table["cv_mse"], plain.table["cv_mse"], rtol=1e-7)


@pytest.mark.parametrize("p", [4, 70])
def test_ridge_is_the_closed_form_whatever_the_number_of_rows(p):
    x, y = sample(30, p)
    z = (x - x.mean(axis=0)) / x.std(axis=0)
    expected = np.linalg.solve(z.T @ z / 30 + 2 * np.eye(p), z.T @ y / 30)
    for copies in (1, 3):
        data = table(np.tile(x, (copies, 1)), np.tile(y, copies))
        assert_allclose(bh.ridge("y ~ .", data, lambdas=2, folds=None).standardized[0], expected)


@pytest.mark.parametrize("fitter", [bh.lasso, bh.ridge])
@pytest.mark.parametrize("intercept", [0, 1])
def test_validation_equals_refitting_with_each_training_sets_own_scales(fitter, intercept, route):
    x, y = sample(40, 5)
    x[0, 1], x[:, 2], fold = 1e4, np.arange(40) == 3, np.arange(40) % 4
    data, formula = pl.DataFrame(table(x, y, fold=fold)), f"y ~ {intercept} + . - fold"
    errors = np.empty((40, 3))
    with pytest.warns(bh.BetahatWarning, match="No variation in `x2`"):
        for k in range(4):
            part = fitter(formula, data, subset=f"fold != {k}", lambdas=LAMBDAS, folds=None)
            held = fold == k
            errors[held] = y[held, None] - part.coefs[:, 0] - x[held] @ part.coefs[:, 1:].T
    path = fitter(formula, data, lambdas=LAMBDAS, folds="fold")
    assert_allclose(path.table["cv_mse"], (errors**2).mean(axis=0), rtol=1e-7)


def test_blocks_threads_and_streams_change_nothing(penguins, block_rows, streamed, monkeypatch):
    formula = "body_mass_g ~ species * sex + ns(bill_length_mm, df=3) + factor(flipper_length_mm)"
    options = {"n_lambdas": 8, "folds": 4, "weights": "bill_depth_mm", "subset": "year > 2007"}
    whole = bh.lasso(formula, penguins, **options)
    block_rows(50)
    monkeypatch.setenv("BETAHAT_THREADS", "1")
    for data in (penguins, streamed(penguins)):
        path = bh.lasso(formula, data, **options)
        assert_allclose(path.table["cv_mse"], whole.table["cv_mse"], rtol=1e-8)
        assert_allclose(path.predict().table["estimate"], whole.predict().table["estimate"])
    monkeypatch.setattr(solving, "training", training._from_rows)
    assert_allclose(bh.lasso(formula, penguins, **options).coefs, whole.coefs, atol=1e-5)
    assert "Dropped" in whole.notes[-1]


def test_kinds_of_folds(ads):
    def errors(**options):
        return bh.ridge("sales ~ TV", ads.head(30), lambdas=LAMBDAS, **options).table["cv_mse"]

    assert_allclose(errors(folds="loo"), errors(folds="market"))
    assert_allclose(errors(folds="loo", group="region"), errors(folds="region"))
    assert errors(seed=1).equals(errors(seed=1)) and not errors(seed=1).equals(errors(seed=2))


def test_a_wide_path_reads_few_of_its_columns_at_each_penalty(monkeypatch):
    x, y = sample(40, 12_000)
    counts, tighten = [], screening._tighten

    def counting(*given):
        counts.append(len(read := tighten(*given)))
        return read

    monkeypatch.setattr(screening, "_tighten", counting)
    path = bh.lasso("y ~ .", table(x, y), folds=None)
    assert breach(path, x, y) < 1e-9 and 0 < sum(counts) < 0.3 * 100 * 12_000
    assert "30 largest" in str(path)


@pytest.mark.parametrize("size", [0, 1e-60, 1, 1e60])
def test_screening_misses_no_column_and_understates_no_pull(size):
    rng = np.random.default_rng(0)
    xy = (rng.standard_cauchy((201, 300)) + 5) * 10.0 ** rng.integers(-80, 80, (201, 1))
    center, factor = xy[:-1, :200].mean(axis=1), 1 / xy[:-1].std(axis=1)
    screen = screening.Screen(screening.SharedColumns(xy), center, factor)
    z, residual = (xy[:-1] - center[:, None]) * factor[:, None], size * rng.standard_cauchy(300)
    for step in 10.0 ** rng.uniform(-5, 0, 60):
        residual = residual * rng.uniform(-1, 2) + step * size * z[rng.integers(200)]
        pulls, chosen = np.abs(z @ residual), rng.random(200) < 0.2
        found, bounds = screen.above(residual, threshold := np.quantile(pulls, 0.9), chosen)
        assert set(np.flatnonzero((pulls > threshold) & ~chosen)) <= set(found)
        assert (bounds >= pulls[found]).all() and len(found) < 40


def test_default_paths_end_near_least_squares_in_any_units(ads):
    formula = "I(sales * 1e6) ~ TV + radio"
    for fitter in (bh.ridge, bh.elastic_net):
        path = fitter(formula, ads, folds=None)
        assert_allclose(path.coefs[-1], bh.lm(formula, ads).table["estimate"], rtol=1e-3)


def test_constants_are_noted(ads, route):
    with pytest.warns(bh.BetahatWarning, match="No variation in `c`"):
        path = bh.ridge("sales ~ c + TV", ads.with_columns(c=0.1), lambdas=[1, 0])
    assert not path.coefs[:, 1].any()
    with pytest.warns(bh.BetahatWarning, match="`c` is constant"):
        path = bh.elastic_net("c ~ TV", ads.with_columns(c=0.1), n_lambdas=3)
    assert_array_equal(path.coefs, [[0.1, 0]] * 3)


def test_notes_say_when_the_choice_is_doubtful(ads):
    assert bh.lasso(FORMULA, ads).notes == ()
    assert "smaller `lambdas`" in bh.lasso(FORMULA, ads, lambdas=[3, 2]).notes[0]
    assert "no predictors" in bh.lasso("TV ~ radio + newspaper", ads).notes[0]
    with pytest.warns(bh.BetahatWarning, match="`market` has a level for every row"):
        bh.lasso("sales ~ .", ads, lambdas=1, folds=None)


def test_a_path_that_does_not_converge_is_an_error(ads, monkeypatch):
    monkeypatch.setattr(elastic.descent, "whole_path", lambda *given: False)
    monkeypatch.setattr(elastic.descent, "active_set", lambda *given: 0)
    with pytest.raises(bh.BetahatError, match="optimality conditions"):
        bh.lasso(FORMULA, ads, lambdas=0.1, folds=None)


def nearly_dependent(n, p, noise):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, 3)) @ rng.normal(size=(3, p)) + noise * rng.normal(size=(n, p))
    return x, x[:, 0] + rng.normal(size=n)


@pytest.mark.filterwarnings("ignore:At the smallest")
@pytest.mark.parametrize(
    ("n", "p", "noise", "penalty"), [(30, 80, 1e-6, 0), (30, 80, 1e-8, 1e-9), (80, 30, 1e-7, 1e-6)]
)
def test_ridge_on_nearly_dependent_columns(n, p, noise, penalty):
    x, y = nearly_dependent(n, p, noise)
    z = np.vstack([(x - x.mean(0)) / x.std(0), np.eye(p) * (n * penalty) ** 0.5])
    exact = np.linalg.lstsq(z, np.append(y - y.mean(), np.zeros(p)), rcond=1e-12)[0]
    path = bh.ridge("y ~ .", table(x, y), lambdas=penalty, folds=None)
    assert_allclose(path.standardized[0], exact, atol=1e-5 * np.abs(exact).max())


@pytest.mark.filterwarnings("ignore:At the smallest")
@pytest.mark.parametrize("noise", [1e-5, 1e-6, 1e-8])
@pytest.mark.parametrize("intercept", [0, 1])
def test_ridge_keeps_the_digits_that_cross_products_lose(noise, intercept, route, block_rows):
    x, y = nearly_dependent(120, 10, noise)
    others = {"w": 1 + np.arange(120) % 3, "fold": np.arange(120) % 4, "g": np.arange(120) // 8}
    data, formula = table(x + 5, y, **others), f"y ~ {intercept} + factor(g) + . - fold - g"
    fit = bh.lm(formula, data, weights="w")
    block_rows(50)
    path = bh.ridge(formula, data, weights="w", lambdas=[1, 0], folds="fold")
    alone = bh.ridge(formula, data, weights="w", lambdas=1, folds="fold")
    assert_allclose(path.coefs[0], alone.coefs[0], rtol=1e-8)
    assert_allclose(
        path.table["cv_mse"], [alone.table["cv_mse"][0], bh.cv(fit, folds="fold").mse], rtol=1e-5
    )
    for coef in (path.coef_at(0), alone.coef_at(0)):
        assert {name: coef[name] for name in fit.coef} == pytest.approx(fit.coef, rel=1e-5)


def test_ridge_without_a_penalty_shares_a_repeated_columns_effect(ads):
    path = bh.ridge("sales ~ TV + I(TV + 1e9)", ads, lambdas=0, folds=None)
    assert_allclose(path.coefs[0, 1:], bh.lm("sales ~ TV", ads).coef["TV"] / 2, rtol=1e-7)


@pytest.mark.parametrize("size", [1, 2, 3, 33, 64, 101, 130])
def test_banded_solutions_are_those_of_a_direct_solve_and_can_be_stopped(size, monkeypatch):
    monkeypatch.setattr(ridge, "_MOST_AT_ONCE", 0)
    z, pauses = sample(2 * size, size)[0], []
    matrix, b, penalties = z.T @ z, z[0], np.array([10, 0.1, 0])
    expected = [np.linalg.solve(matrix + each * np.eye(size), b) for each in penalties]
    found = ridge.shifted_solutions(matrix, b, penalties, lambda: pauses.append(1))
    assert_allclose(found, expected, atol=1e-12)
    assert len(pauses) > min(size, 16)


def test_score_names_an_option_that_a_path_lacks(ads):
    with pytest.raises(bh.BetahatError, match="no option `s`"):
        bh.score(bh.lasso(FORMULA, ads, lambdas=1), ads, s="min")


def test_an_interrupt_stops_the_other_threads():
    with pytest.raises(KeyboardInterrupt), solving.shared_progress(10) as advance:
        worker = threading.Thread(target=advance, args=[1])
        worker.start()
        worker.join()
        raise KeyboardInterrupt
    problem = standardized.CrossProblem(np.eye(2), np.ones(2), 2.0)
    with pytest.raises(KeyboardInterrupt):
        elastic.elastic_path(problem, np.array([0.5]), 1.0, advance)
    with pytest.raises(KeyboardInterrupt):
        problem.ridge(np.array([0.5]), lambda: advance(0))


def test_predictions_follow_the_chosen_penalty(ads):
    path = bh.lasso("sales ~ TV + radio + newspaper + offset(TV)", ads, lambdas=[9, 1, 0.1])
    new = {"TV": [100, 900, None], "radio": 20, "newspaper": [1e4, 20, 20], "id": list("abc")}
    for at in ("min", "1se", 9, 0.37):
        coef = list(path.coef_at(at).values())
        found = path.predict(new, at=at, keep="id").table
        assert found["estimate"][0] == pytest.approx(np.dot(coef, [1, 100, 20, 1e4]) + 100)
        assert np.isnan(found["estimate"][2]) and found["id"].to_list() == new["id"]
    alone = bh.lasso(path.formula, ads, lambdas=0.37, folds=None)
    assert path.coef_at(0.37) == pytest.approx(alone.coef_at())
    assert path.predict(new, at=9).table["extrapolation"].to_list() == [False, True, False]


def test_the_response_scale_smears_the_residuals_at_that_penalty(ads):
    path = bh.ridge("log(sales) ~ TV + radio", ads, lambdas=LAMBDAS)
    logs = path.predict(at=1).table["estimate"].to_numpy()
    smearing = np.mean(ads["sales"].to_numpy() / np.exp(logs))
    assert_allclose(path.predict(at=1, scale="response").table["estimate"], np.exp(logs) * smearing)


@pytest.mark.parametrize("formula", ["log(sales) ~ poly(TV, 2) + region", "sales ~ 0 + region"])
def test_a_saved_path_is_the_same_path(ads, tmp_path, formula):
    path = bh.elastic_net(formula, ads, n_lambdas=12)
    path.save(tmp_path / "first.json")
    bh.load(tmp_path / "first.json").save(tmp_path / "second.json")
    for copy in (bh.load(tmp_path / "second.json"), pickle.loads(pickle.dumps(path))):
        assert json.dumps(copy.to_dict()) == json.dumps(path.to_dict()) and str(copy) == str(path)
        found, expected = (p.predict(ads, at="1se", scale="response").table for p in (copy, path))
        assert_allclose(found, expected)


def test_a_loaded_path_interpolates_and_says_so(ads, tmp_path):
    path = bh.lasso("sales ~ TV + radio", ads, lambdas=[0.3, 0.1])
    path.save(tmp_path / "path.json")
    loaded = bh.load(tmp_path / "path.json")
    with pytest.warns(bh.BetahatWarning, match="interpolated"):
        assert loaded.coef_at(0.15) == pytest.approx(path.coef_at(0.15))  # no column enters between
    with pytest.raises(bh.BetahatError, match="runs from"):
        loaded.predict(ads, at=5)
    with pytest.raises(bh.BetahatError, match="no rows"):
        loaded.predict()


@pytest.mark.parametrize(
    "damage",
    [
        {"used": [0, 1, 9]},
        {"lambdas": [0.1, 0.3]},
        {"thetas": [[1]]},
        {"l1_ratio": 2},
        {"ranges": []},
    ],
)
def test_a_damaged_file_is_refused(ads, tmp_path, damage):
    file = tmp_path / "path.json"
    bh.lasso("sales ~ TV + radio", ads, lambdas=[0.3, 0.1]).save(file)
    file.write_text(json.dumps(json.loads(file.read_text()) | damage))
    with pytest.raises(bh.BetahatError, match=f"damaged.*{next(iter(damage))}"):
        bh.load(file)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lambdas": [1, -1]}, "cannot be negative"),
        ({"lambdas": []}, "finite numbers"),
        ({"lambdas": "big"}, "finite numbers"),
        ({"l1_ratio": 1.5}, "l1_ratio"),
        ({"folds": 201}, "fewer folds"),
        ({"folds": "nowhere"}, "no column"),
        ({"n_lambdas": 10**9}, "fewer values"),
        ({"subset": "TV < 0", "folds": None}, "No rows"),
        ({"formula": "sales ~ 1"}, "nothing to penalise"),
        ({"formula": "sales ~ I(TV * 1e200)"}, "too large"),
    ],
)
def test_mistakes_are_named(ads, options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.elastic_net(**{"formula": FORMULA, "data": ads} | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "not validated"),
        ({"at": "best"}, "Choose λ"),
        ({"at": -1}, "Choose λ"),
        ({"at": 1, "interval": "prediction"}, "no intervals"),
        ({"at": 1, "new": {"TV": 1}}, "lack `radio`"),
    ],
)
def test_mistakes_in_predicting_are_named(ads, options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.ridge(FORMULA, ads, lambdas=LAMBDAS, folds=None).predict(**options)


def test_the_commands_fit_save_and_predict(command, marketing):
    arguments = ["example:marketing", FORMULA, "--lambdas", "1,0.1,0.01"]
    status, out, _ = command("lasso", *arguments, "--l1-ratio", 0.5, "--save", "p.json", "--json")
    path = bh.elastic_net(FORMULA, marketing, lambdas=LAMBDAS)
    assert status == 0
    assert_allclose(json.loads(out)["coefs"], path.coefs)
    out = command("predict", "p.json", "example:marketing", "--lambda", "1se", "--json")[1]
    estimates = [row["estimate"] for row in json.loads(out)["table"]]
    assert_allclose(estimates, path.predict(at="1se").table["estimate"])
    assert "at 0.01" in command("ridge", *arguments, "--folds", "none")[1]
    status, _, error = command("ridge", *arguments[:-1], "-1")
    assert status == 2 and "negative" in error


@pytest.mark.parametrize("l1_ratio", [1, 0.3])
def test_a_narrow_path_in_one_call_is_the_path_step_by_step(l1_ratio, monkeypatch):
    data = table(*sample(60, 25))
    walked = bh.elastic_net("y ~ .", data, l1_ratio=l1_ratio)
    monkeypatch.setattr(elastic, "_MOST_AT_ONCE", 0)
    stepped = bh.elastic_net("y ~ .", data, l1_ratio=l1_ratio)
    assert_allclose(walked.coefs, stepped.coefs, atol=1e-7)
    assert_allclose(walked.table["cv_mse"], stepped.table["cv_mse"], rtol=1e-7)


@pytest.mark.parametrize(("n", "p"), [(200, 4), (8, 12)])
@pytest.mark.parametrize("offset", [1e6, 1e8])
def test_far_off_columns_keep_their_digits_without_an_intercept(offset, n, p):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, p)) + offset
    y, scales = x[:, 0] - x[:, 1] + rng.normal(size=n), x.std(axis=0)
    data = pl.DataFrame(x).with_columns(y=y)
    padded = np.vstack([x / scales, (0.01 * n) ** 0.5 * np.eye(p)])
    expected = np.linalg.lstsq(padded, np.append(y, np.zeros(p)), rcond=0)[0] / scales
    path = bh.ridge("y ~ 0 + .", data, lambdas=0.01, folds=2)
    np.testing.assert_allclose(path.scales, scales, rtol=1e-12)
    np.testing.assert_allclose(path.coefs[0, 1:], expected, atol=1e-14 * offset)
    with pytest.raises(bh.BetahatError, match="standard deviations from zero"):
        bh.lasso("y ~ 0 + .", data, folds=2)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("l1_ratio", [1, 0.5])
@pytest.mark.parametrize("shape", [(60, 4), (20, 30)])
def test_one_far_off_column_takes_the_place_of_the_intercept(shape, l1_ratio, family):
    x, y = sample(*shape)
    options = {"l1_ratio": l1_ratio, "family": family, "lambdas": LAMBDAS, "folds": 3}
    expected = bh.elastic_net("y ~ .", table(x, y**2), **options)
    stamp = 1e9 + np.arange(len(y)) % 3
    path = bh.elastic_net("y ~ 0 + .", table(x, y**2, stamp=stamp), **options)
    assert_allclose(path.coefs[:, 1:-1], expected.coefs[:, 1:], atol=1e-6)
    assert_allclose(path.coefs[:, -1] * 1e9, expected.coefs[:, 0], atol=1e-6)
    assert_allclose(path.validation.loss, expected.validation.loss, rtol=1e-4)
