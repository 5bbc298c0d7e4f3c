import json
import pickle

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import betahat as bh

pytestmark = pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
TV, RADIO = pl.col("TV"), pl.col("radio")


def numbers(result):
    return result.table.select("estimate", "std_error", "conf_low", "conf_high").to_numpy()


def moved(fit, before, after, **options):
    start, end = (fit.predict(rows, **options).table["estimate"] for rows in (before, after))
    return end - start


@pytest.mark.parametrize("cov", ["classical", "HC3"])
def test_an_additive_change_is_a_multiple_of_the_coefficient(marketing, cov):
    fit = bh.lm("sales ~ TV + radio", marketing, cov=cov)
    assert_allclose(numbers(bh.what_if(fit, {"TV": 20}))[0], 20 * numbers(fit)[1])


def test_an_interaction_is_averaged_over_the_rows(marketing):
    fit = bh.lm("sales ~ TV * radio", marketing)
    d = np.array([0, 20, 0, 20 * marketing["radio"].mean()])
    expected = d @ list(fit.coef.values()), np.sqrt(d @ fit.vcov @ d)
    assert_allclose(numbers(bh.what_if(fit, {"TV": 20}))[0, :2], expected)


@pytest.mark.parametrize("scale", ["model", "response"])
@pytest.mark.parametrize("response", ["log(sales)", "sqrt(sales)", "I(sales / 10)"])
def test_the_change_goes_through_every_term(marketing, block_rows, response, scale):
    block_rows(64)
    fit = bh.lm(f"{response} ~ ns(TV, df=3) * region + TV:radio + offset(TV / 900)", marketing)
    found = bh.what_if(fit, {"radio": -1}, times={"TV": 1.1}, to={"region": "West"}, scale=scale)
    after = marketing.with_columns(TV * 1.1, RADIO - 1, region=pl.lit("West"))
    assert_allclose(found.table["estimate"], moved(fit, marketing, after, scale=scale).mean())
    assert found.beyond == (fit.predict(after).table["extrapolation"].sum(),)
    assert f"for {found.beyond[0]} of the 200 rows" in found.notes[0]


def test_the_error_on_the_responses_scale_is_the_delta_methods(marketing):
    fit = bh.lm("log(sales) ~ TV + radio", marketing)
    before = np.column_stack([np.ones(200), marketing["TV"], marketing["radio"]])
    after, beta = np.add(before, [0, 20, 0]), np.array(list(fit.coef.values()))
    gradient = np.exp(after @ beta) @ after - np.exp(before @ beta) @ before
    factors = np.exp(fit.residuals)
    change = (np.exp(after @ beta) - np.exp(before @ beta)).mean()
    # The smearing factor falls as the mean fitted value rises, and has an error of its own.
    gradient = factors.mean() * (gradient / 200 - change * before.mean(axis=0))
    variance = gradient @ fit.vcov @ gradient + change**2 * factors.var() / fit.df_resid
    found = bh.what_if(fit, {"TV": 20}, scale="response")
    assert_allclose(found.table["std_error"], np.sqrt(variance))


def test_groups_need_not_be_in_the_model_and_rows_may_be_streamed(penguins, streamed):
    fit = bh.lm(
        "body_mass_g ~ flipper_length_mm * species", streamed(penguins), subset="year > 2007"
    )
    found = bh.what_if(fit, {"flipper_length_mm": 5}, by=["island", "sex"])
    used = penguins.filter(pl.col("year") > 2007).drop_nulls()
    change = moved(fit, used, used.with_columns(pl.col("flipper_length_mm") + 5))
    expected = (
        used.with_columns(change).group_by("sex", "island").agg(pl.mean("estimate"), pl.len())
    )
    expected = expected.sort("sex", "island")
    assert_allclose(found.table["estimate"], expected["estimate"])
    assert list(found.rows) == expected["len"].to_list()
    assert found.labels[0] == "island = Biscoe, sex = female"


def test_at_sets_what_it_names_and_leaves_the_rest_as_observed(marketing):
    fit = bh.lm("sales ~ sqrt(TV) * radio", marketing)
    found = bh.what_if(fit, {"TV": 20}, at={"radio": [10, 30]})
    starts = [marketing.with_columns(radio=value) for value in (10, 30)]
    expected = [moved(fit, rows, rows.with_columns(TV + 20)).mean() for rows in starts]
    assert_allclose(found.table["estimate"], expected)
    assert found.table["radio"].to_list() == [10, 30]


def test_a_level_of_a_wide_factor_can_be_switched(marketing):
    data = marketing.with_columns(shop=pl.int_range(200) % 20)
    fit = bh.lm("sales ~ factor(shop) * TV", data)
    found = bh.what_if(fit, start={"shop": 3}, to={"shop": "7"})
    expected = bh.contrasts(fit, "shop", at={"shop": [7, 3]})
    assert_allclose(numbers(found), numbers(expected))


def test_what_the_data_cannot_estimate_is_nan(marketing):
    fit = bh.lm("sales ~ TV + twice", marketing.with_columns(twice=2 * TV))
    alone = bh.what_if(fit, {"TV": 1})
    assert np.isnan(numbers(alone)).all()
    assert "No estimate" in alone.notes[0]
    assert_allclose(bh.what_if(fit, {"TV": 1, "twice": 2}).table["estimate"], fit.coef["TV"])


def test_a_loaded_fit_answers_only_what_does_not_depend_on_its_rows(marketing, tmp_path):
    fit = bh.lm("sales ~ TV * radio + newspaper", marketing)
    fit.save(tmp_path / "fit.json")
    loaded = bh.load(tmp_path / "fit.json")
    for change, at in (({"newspaper": 5}, None), ({"TV": 20}, {"radio": 30})):
        expected = numbers(bh.what_if(fit, change, at=at))
        assert_allclose(numbers(bh.what_if(loaded, change, at=at)), expected)
    with pytest.raises(bh.BetahatError, match=r"depends on `radio`.*with `at`"):
        bh.what_if(loaded, {"TV": 20})


def test_other_estimators_keep_their_own_errors_and_assumptions(marketing):
    gls = bh.gls("sales ~ TV + radio", marketing, correlation="ar1")
    iv = bh.iv("sales ~ TV + newspaper", marketing, endogenous=["newspaper"], instruments=["radio"])
    assert_allclose(numbers(bh.what_if(gls, {"TV": 1}))[0], numbers(gls)[1])
    found = bh.what_if(iv, {"newspaper": 1})
    assert_allclose(numbers(found)[0], numbers(iv)[2])
    assert "instruments" in found.notes[-1]
    assert "randomised" in bh.what_if(iv, {"TV": 1}).notes[-1]


def test_the_result_is_plain_data(marketing):
    found = bh.what_if(bh.lm("sales ~ TV", marketing), {"TV": -2})
    assert json.loads(json.dumps(found.to_dict()))["change"] == "TV - 2"
    assert repr(pickle.loads(pickle.dumps(found))) == repr(found)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Say what changes"),
        ({"change": {"newspaper": 1}}, "`newspaper` is not a predictor"),
        ({"change": {"region": 1}}, "Switch its level"),
        ({"change": {"TV": float("nan")}}, "finite number"),
        ({"change": {"TV": -50}}, r"`log\(TV\)` is undefined"),
        ({"change": {"TV": 1}, "to": {"TV": 5}}, "Give just one"),
        ({"change": {"TV": 1}, "start": {"TV": 5}, "at": {"TV": 5}}, "both `at` and `start`"),
        ({"to": {"region": "Wset"}}, "Did you mean `West`"),
        ({"to": {"TV": [1, 2]}}, "one value"),
        ({"change": {"TV": 1}, "by": "town"}, "no column `town`"),
    ],
)
def test_mistakes_say_what_to_do(marketing, options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.what_if(bh.lm("sales ~ log(TV) + region", marketing), **options)


def test_a_date_cannot_be_multiplied():
    days = np.datetime64("2020-01-01") + np.arange(5)
    fit = bh.lm("y ~ day", pl.DataFrame({"day": days, "y": [1, 3, 2, 5, 4]}))
    with pytest.raises(bh.BetahatError, match="is a date"):
        bh.what_if(fit, times={"day": 1.1})
