import itertools
import json
import pickle

import numpy as np
import polars as pl
import pytest

import betahat as bh
from betahat.questions.optimizing.maximum import SearchRegion

CHANNELS = ["TV", "radio", "newspaper"]


@pytest.mark.parametrize(
    "terms",
    [
        "TV + radio + newspaper",
        "TV * radio + newspaper",
        "log(TV) + sqrt(radio) + poly(newspaper, 3)",
        "sin(TV/5) + radio + I(newspaper > 30) + I(radio > 41.3)",
    ],
)
def test_no_split_within_the_data_is_better(terms, marketing):
    fit = bh.lm(f"sales ~ {terms}", marketing)
    best = bh.optimize(fit, over=CHANNELS, total=120)
    tv, radio = (axis.ravel() for axis in np.mgrid[0.1:120:0.3, 0:60:0.15])
    grid = fit.predict({"TV": tv, "radio": radio, "newspaper": 120 - tv - radio}).table
    assert best.value >= grid.filter(~pl.col("extrapolation"))["estimate"].max()
    assert sum(best.allocation.values()) == pytest.approx(120, abs=1e-10)
    assert fit.predict(best.allocation).table.drop("conf_low").equals(best.table.drop("conf_low"))
    assert not best.table["extrapolation"][0]


def test_the_unguarded_split_of_an_interaction_has_a_closed_form(marketing):
    fit = bh.lm("sales ~ TV * radio", marketing)
    _, tv, radio, both = fit.coef.values()
    best = bh.optimize(fit, over=["TV", "radio"], total=400, extrapolate=True)
    assert best.allocation["TV"] == pytest.approx(200 + (tv - radio) / (2 * both), rel=1e-6)
    assert "times the largest seen" in best.notes[0]


def test_the_guard_says_what_binds_and_what_it_declined(marketing):
    best = bh.optimize(bh.lm("sales ~ TV + radio", marketing), over=["TV", "radio"], total=150)
    assert best.allocation["radio"] == marketing["radio"].max()
    assert "the largest in the data" in best.notes[0]
    assert "`TV` 0 and `radio` 150" in best.notes[1]
    assert json.loads(json.dumps(best.to_dict()))["allocation"] == best.allocation
    assert str(pickle.loads(pickle.dumps(best))) == str(best)


def test_a_price_for_profit_on_the_response_scale(tmp_path):
    rng = np.random.default_rng(0)
    price = rng.uniform(60, 160, 300)
    data = {"price": price, "units": np.exp(6 - price / 50 + rng.normal(0, 0.1, 300))}
    bh.lm("log(units) ~ price", data).save(tmp_path / "fit.json")
    fit = bh.load(tmp_path / "fit.json")
    best = bh.optimize(fit, over="price", objective="(price - 50) * units")
    assert best.allocation["price"] == pytest.approx(50 - 1 / fit.coef["price"], rel=1e-5)
    mean = fit.predict(best.allocation, scale="response").table["estimate"][0]
    assert best.value == pytest.approx((best.allocation["price"] - 50) * mean)


def test_minimising_with_bounds_and_other_predictors_held(marketing):
    fit = bh.lm("sales ~ TV * region + radio + newspaper", marketing)
    best = bh.optimize(
        fit, over="TV", minimize=True, bounds={"TV": (60, None)}, at={"region": "West", "radio": 25}
    )
    assert best.allocation == {"TV": 60}
    assert best.held == pytest.approx(
        {"region": "West", "radio": 25, "newspaper": marketing["newspaper"].mean()}
    )


def test_a_concave_optimum_in_many_variables_meets_its_conditions():
    rng = np.random.default_rng(1)
    x = {f"x{j}": rng.uniform(1, 50, 500) for j in range(12)}
    y = sum(np.sqrt(column) * (1 + j / 9) for j, column in enumerate(x.values())) + rng.normal(
        size=500
    )
    fit = bh.lm("y ~ " + " + ".join(f"sqrt({name})" for name in x), x | {"y": y})
    best = bh.optimize(fit, over=list(x), total=280)
    squares = np.array(list(fit.coef.values()))[1:] ** 2
    np.testing.assert_allclose(
        list(best.allocation.values()), 280 * squares / squares.sum(), rtol=1e-4
    )


def test_an_indefinite_surface_is_best_at_the_right_corner():
    rng = np.random.default_rng(2)
    for _ in range(5):
        data = dict(zip("abcdey", rng.uniform(0, 10, (6, 60)), strict=True))
        fit = bh.lm("y ~ (a + b + c + d + e)^2", data)
        corners = dict(
            zip("abcde", np.transpose([*itertools.product([0, 10], repeat=5)]), strict=True)
        )
        best = bh.optimize(
            fit, over=list("abcde"), bounds=dict.fromkeys("abcde", (0, 10)), extrapolate=True
        )
        assert best.value == pytest.approx(fit.predict(corners).table["estimate"].max())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"total": 1000}, "at most .*extrapolate=True"),
        ({"total": 50, "bounds": {"TV": (60, 70)}}, "at least 60, not 50"),
        ({"bounds": {"TV": (9, 2)}}, "no value for `TV`"),
        ({"extrapolate": True}, "without limit"),
        ({"over": ["TV", "raido"]}, "Did you mean `radio`"),
        ({"over": "region"}, "not an amount"),
        ({"seed": -1}, "`seed` must be"),
        ({"objective": "profit - TV"}, "neither the response"),
        ({"over": "TV", "at": {"radio": 500}}, "outside the data"),
    ],
)
def test_impossible_requests_say_what_to_do(options, message, marketing):
    fit = bh.lm("sales ~ TV + radio + region", marketing)
    with pytest.raises(bh.BetahatError, match=message):
        bh.optimize(fit, **{"over": ["TV", "radio"]} | options)


def test_a_log_that_runs_away_at_zero_has_no_optimum(marketing):
    fit = bh.lm("sales ~ log(TV) + radio", marketing)
    options = {"over": ["TV", "radio"], "total": 80, "minimize": True}
    with pytest.raises(bh.BetahatError, match="keeps improving as `TV` nears 0"):
        bh.optimize(fit, **options, extrapolate=True)
    assert any("keep improving" in note for note in bh.optimize(fit, **options).notes)
    bounded = bh.optimize(fit, **options, extrapolate=True, bounds={"TV": np.array([1e-7, 80])})
    assert bounded.allocation["TV"] == 1e-7


@pytest.mark.parametrize("extrapolate", [False, True])
def test_shares_can_move_only_within_their_total(extrapolate, marketing):
    shares = marketing.with_columns(pl.col(CHANNELS) / pl.sum_horizontal(CHANNELS))
    with pytest.warns(bh.BetahatWarning):
        fit = bh.lm("sales ~ TV + radio + newspaper", shares)
    best = bh.optimize(fit, over=CHANNELS, total=1, extrapolate=extrapolate)
    assert best.value >= np.max(fit.fitted) - 1e-9
    with pytest.raises(bh.BetahatError, match="give it as `total`"):
        bh.optimize(fit, over=CHANNELS, extrapolate=extrapolate)


def test_a_limit_that_is_reached_through_the_total_is_named(marketing):
    fit = bh.lm("sales ~ TV + radio", marketing)
    for total in marketing["TV"].min() + np.array([20.1, 25.3, 30.7]):
        best = bh.optimize(fit, over=["TV", "radio"], total=total)
        if best.allocation["TV"] == pytest.approx(marketing["TV"].min()):
            assert "the smallest in the data" in best.notes[0]
        else:
            assert "as unusual as any" in best.notes[0]


def test_a_variable_may_be_named_like_a_column_of_the_surface(marketing):
    fit = bh.lm("sales ~ objective", marketing.rename({"TV": "objective"}))
    surface = bh.optimize(fit, over="objective").surface
    assert surface.columns == ["objective", "objective_", "extrapolation"]


def test_a_large_budget_is_written_out(marketing):
    fit = bh.lm("sales ~ TV + radio", marketing.with_columns(pl.col("TV", "radio") * 1e9))
    best = bh.optimize(fit, over=["TV", "radio"], total=1e11)
    assert best.sentence.startswith("With 100,000,000,000 to split")


def test_a_projection_meets_the_total_by_one_common_shift():
    rng = np.random.default_rng(3)
    for size in range(1, 10):
        scale, low = 10.0 ** rng.uniform(-2, 2, size), rng.normal(size=size)
        high = low + scale * rng.integers(0, 3, size)  # some variables have no room
        points = low + scale * rng.normal(0, 3, (50, size))
        for share in (0, 0.3, 1):
            total = (low + share * (high - low)).sum()
            found = SearchRegion(low, high, total, low, scale).project(points)
            np.testing.assert_allclose(found.sum(axis=1), total, rtol=0, atol=1e-11)
            assert ((low <= found) & (found <= high)).all()
            # Nearest: no variable that could rise was shifted less than one that could fall.
            shifts = (found - points) / scale
            least = shifts.min(axis=1, where=found < high - 1e-9, initial=np.inf)
            most = shifts.max(axis=1, where=found > low + 1e-9, initial=-np.inf)
            assert (most <= least + 1e-9).all()


@pytest.mark.parametrize("minimize", [False, True])
def test_the_interval_allows_for_the_choice_only_as_far_as_it_must(minimize):
    rng = np.random.default_rng(0)
    data = dict(zip("abc", rng.uniform(0, 10, (3, 60)), strict=True), y=rng.normal(size=60))
    worse, better = ("conf_high", "conf_low") if minimize else ("conf_low", "conf_high")

    def stretch(fit, over):
        best = bh.optimize(fit, over=over, minimize=minimize)
        ours, usual = (r.table.row(0, named=True) for r in (best, fit.predict(best.allocation)))
        assert best.interval == pytest.approx((ours["conf_low"], ours["conf_high"]))
        assert ours[better] == usual[better]
        return (ours[worse] - ours["estimate"]) / (usual[worse] - usual["estimate"])

    assert stretch(bh.lm("y ~ (a + b + c)^2", data), list("abc")) > 1.4
    assert 1 < stretch(bh.lm("I(y + 5 * a) ~ a", data), "a") < 1.1


@pytest.mark.parametrize(("at", "days"), [({"day": "2020-01-11"}, 10), (None, 49.5)])
def test_a_date_can_be_held(at, days):
    rng, k = np.random.default_rng(0), np.arange(100)
    x = rng.random(100)
    data = {"x": x, "k": k, "y": 4 * x * (1 - x) + k / 50 + rng.normal(size=100) / 10}
    data["day"] = np.datetime64("2020-01-01") + k
    dated = bh.optimize(bh.lm("y ~ x + I(x^2) + day", data), over="x", at=at)
    counted = bh.optimize(bh.lm("y ~ x + I(x^2) + k", data), over="x", at={"k": days})
    assert (dated.value, *dated.interval) == pytest.approx((counted.value, *counted.interval))


@pytest.mark.parametrize("minimize", [False, True])
@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_a_mean_that_overflows_or_rounds_to_its_limit_has_no_best_value(family, minimize):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 400)
    counts = rng.poisson(np.exp((2 - x if minimize else x - 8) / 2))
    data = {"x": x, "y": counts if family == "poisson" else counts > 0}
    fit = bh.glm("y ~ x", data, family=family)
    assert "unbounded" in {
        note.code for note in bh.optimize(fit, over="x", minimize=minimize).notes
    }
    with pytest.raises(bh.BetahatError, match="improves without limit in `x`"):
        bh.optimize(fit, over="x", minimize=minimize, extrapolate=True)


def test_the_direction_does_not_depend_on_whether_smearing_holds():
    rng = np.random.default_rng(0)
    x, noise = rng.uniform(1, 10, 500), rng.normal(size=500)
    responses = 1 / (2 - x / 10 + noise / 50), np.exp(x / 8 + noise / 3)
    fits = [bh.lm("I(1 / y) ~ x", {"x": x, "y": y}) for y in responses]
    even, uneven = (bh.optimize(fit, over="x") for fit in fits)
    assert (even.objective, uneven.objective) == ("y", "I(1/y)")
    assert even.allocation["x"] == uneven.allocation["x"] == pytest.approx(x.max())
    assert uneven.sentence.startswith("The lowest expected I(1/y)")


def test_a_quantile_is_not_called_an_expected_value(marketing):
    fit = bh.rq("sales ~ TV", marketing, quantile=0.9)
    assert bh.optimize(fit, over="TV").sentence.startswith("The highest 90th percentile of sales")
    assert "expected" not in bh.optimize(fit, over="TV", objective="20*sales - TV").sentence


def test_absorbed_effects_are_at_their_mean_with_no_advice_about_rows(marketing):
    notes = bh.optimize(bh.lm("sales ~ TV | region", marketing), over="TV").notes
    assert [note.remedy for note in notes if note.code == "average_effects"] == [""]
