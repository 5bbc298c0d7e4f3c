"""Calibration, and the band that holds for a whole line."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import betahat as bh

rng = np.random.default_rng(0)
x, (e, z) = np.linspace(1, 10, 40), rng.normal(size=(2, 40))
DATA = pl.DataFrame({"x": x, "y": 20 - 1.5 * x + e, "z": z, "g": ["a", "b"] * 20})
DATA = DATA.with_columns(hump=e - (x - 5) ** 2, dead=x + 3 * e > 5)


@pytest.mark.parametrize("y", [12, 20, -40])
def test_a_line_has_fiellers_interval(y):
    fit = bh.lm("y ~ x", DATA)
    (a, b), v, t2 = fit.coef.values(), fit.vcov, stats.t.ppf(0.975, 38) ** 2
    quadratic = b * b - t2 * v[1, 1], 2 * (b * (a - y) - t2 * v[0, 1])
    roots = np.sort(np.roots([*quadratic, (a - y) ** 2 - t2 * (v[0, 0] + fit.sigma**2)]))
    found = bh.calibrate(fit, y)
    assert_allclose(found.table.row(0)[2:], [(y - a) / b, *roots], rtol=1e-9)
    assert bool(found.notes) == (y != 12)


@pytest.mark.parametrize("weights", [None, "1 / x"])
def test_the_ends_are_where_the_band_meets_the_response(weights):
    fit = bh.lm("log(y) ~ log(x) * g", DATA, weights=weights)
    found = bh.calibrate(fit, 15, at={"g": "b"}, scale="response")
    band = fit.predict({"x": found.table.row(0)[2:], "g": "b"}, interval="prediction").table
    assert_allclose([band["estimate"][0], band["conf_low"][1], band["conf_high"][2]], np.log(15))
    assert_allclose(
        bh.plot(found).axes[0].lines[1].get_xydata(), [[found.table["estimate"][0], 15]]
    )


def test_a_glm_gives_the_dose_that_half_respond_to():
    fit = bh.glm("dead ~ x", DATA, family="binomial")
    found = bh.calibrate(fit, 0.5)
    assert found.interval == "confidence"
    assert found.table["estimate"][0] == pytest.approx(-fit.coef["Intercept"] / fit.coef["x"])
    with pytest.raises(bh.BetahatError, match="never reaches"):
        bh.calibrate(fit, 50)


def test_a_curve_that_turns_needs_a_stretch():
    fit = bh.lm("hump ~ poly(x, 2)", DATA)
    with pytest.raises(bh.BetahatError, match="Keep to one stretch"):
        bh.calibrate(fit, -9)
    assert bh.calibrate(fit, -9, within=(5, 10)).table["estimate"][0] == pytest.approx(8, abs=0.1)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ z", "flat line in `z`"),
        ("y ~ x + z", "`variable`: `x` or `z`"),
        ("y ~ x + g", "one value of `g`"),
        ("y ~ g", "numeric predictor"),
    ],
)
def test_it_says_what_is_missing(formula, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.calibrate(bh.lm(formula, DATA), 12)


def test_the_band_is_scheffes():
    fit = bh.lm("y ~ x + g", DATA)
    band = fit.predict(interval="band", level=0.9).table
    multiples = (band["conf_high"] - band["estimate"]) / band["std_error"]
    assert_allclose(multiples, np.sqrt(3 * stats.f.ppf(0.9, 3, 37)))


def test_the_title_says_which_absorbed_effect_is_meant():
    fit = bh.lm("y ~ x | g", DATA)
    assert "At g = b\n" in bh.calibrate(fit, 12, at={"g": "b"}).title
    assert "At the mean effect of g\n" in bh.calibrate(fit, 12).title
