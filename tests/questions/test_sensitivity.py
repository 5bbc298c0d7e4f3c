import json

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import betahat as bh


@pytest.fixture(scope="module")
def data():
    x, z, u, e = np.random.default_rng(0).normal(size=(4, 300))
    d = 0.4 * x + 0.3 * z + u
    return pl.DataFrame({"y": 0.4 * d + 0.3 * x + 0.5 * z + e, "d": d, "x": x, "z": z})


def partial_r2(data, formula, term):
    return 1 - bh.lm(f"{formula} + {term}", data).rss / bh.lm(formula, data).rss


def test_the_bias_is_that_of_a_confounder_of_known_strength(data):
    result = bh.sensitivity(bh.lm("y ~ d + x", data), "d")
    assert result.partial_r2 == pytest.approx(partial_r2(data, "y ~ x", "d"))
    strengths = partial_r2(data, "d ~ x", "z"), partial_r2(data, "y ~ d + x", "z")
    assert result.adjusted(*strengths) == pytest.approx(bh.lm("y ~ d + x + z", data).coef["d"])


@pytest.mark.parametrize("reduce", [1, 0.5])
def test_the_robustness_values_explain_the_effect_away(data, reduce):
    result = bh.sensitivity(bh.lm("I(-y) ~ d + x", data), "d", reduce=reduce)
    goal, value = result.estimate * (1 - reduce), result.robustness_value
    assert result.adjusted(value, value) == pytest.approx(goal)
    value = result.robustness_value_interval
    t = (goal - result.adjusted(value, value)) / result.std_error * (296 / 297) ** 0.5
    assert t == pytest.approx(1.968010728)  # qt(0.975, 296)


def test_a_twin_of_the_benchmark_attains_the_bound():
    # Orthogonal columns make z exactly as strong as x, on both sides.
    raw = np.column_stack([np.ones(100), np.random.default_rng(1).normal(size=(100, 4))])
    _, x, z, u, e = np.linalg.qr(raw)[0].T
    data = {"x": x, "z": z, "d": (d := 0.5 * (x + z) + u), "y": d + 0.4 * (x + z) + e}
    bound = bh.sensitivity(bh.lm("y ~ d + x", data), "d", benchmark="x", strength=1).bounds
    assert bound["r2_term"][0] == pytest.approx(partial_r2(data, "d ~ x", "z"))
    assert bound["r2_response"][0] == pytest.approx(partial_r2(data, "y ~ d + x", "z"))
    full = bh.lm("y ~ d + x + z", data).table
    assert_allclose(bound.select("estimate", "std_error").row(0), full.row(1)[1:3])


def test_a_bound_stops_where_nothing_is_left_to_explain(data):
    result = bh.sensitivity(
        bh.lm("I(y + 3 * x) ~ d + x", data), "d", benchmark="x", strength=[1, 99]
    )
    assert_allclose(result.bounds["r2_response"], [1, np.nan])
    assert result.bounds["std_error"].is_nan().all()
    assert "No confounder can be 99 times" in result.notes[0]
    assert "worst case" in result.notes[1]


def test_robust_and_loaded_fits_keep_the_facts_of_least_squares(data, tmp_path):
    plain = bh.sensitivity(bh.lm("y ~ d + x", data), "d", benchmark="x")
    bh.lm("y ~ d + x", data, cov="HC3").save(tmp_path / "fit.json")
    fit = bh.load(tmp_path / "fit.json")
    robust = bh.sensitivity(fit, "d", benchmark="x")
    assert robust.robustness_value == pytest.approx(plain.robustness_value)
    assert_allclose(robust.bounds["estimate"], plain.bounds["estimate"])
    assert robust.std_error == pytest.approx(fit.table["std_error"][1])
    assert "HC3" in robust.notes[0]


def test_a_printed_summary_is_enough(data):
    fit = bh.lm("y ~ d + x", data)
    errors = dict(fit.table.select("term", "std_error").rows())
    printed = bh.from_summary(coef=fit.coef, std_error=errors, sigma=fit.sigma, n=fit.n)
    assert_allclose(*(bh.sensitivity(each, "d").table.row(0)[1:] for each in (printed, fit)))


def test_mistakes_are_named(penguins):
    fit = bh.lm("body_mass_g ~ species + sex", penguins)
    for term, options, message in [
        ("species", {}, "several coefficients"),
        ("sexes", {}, "Did you mean `sex`"),
        ("sex", {"benchmark": "sex"}, "its own benchmark"),
        ("sex", {"benchmark": "species", "strength": -1}, "positive numbers"),
    ]:
        with pytest.raises(bh.BetahatError, match=message):
            bh.sensitivity(fit, term, **options)
    with pytest.raises(bh.BetahatError, match="least squares only"):
        bh.sensitivity(bh.gls("body_mass_g ~ sex", penguins, variance="sex"), "sex")


def test_the_command_agrees(marketing, command):
    formula, options = "sales ~ TV + radio", ("--sensitivity", "--benchmark", "TV", "--json")
    status, printed, _ = command(
        "adjust", "example:marketing", formula, "--exposure", "radio", *options
    )
    assert status == 0
    expected = bh.sensitivity(bh.lm(formula, marketing), "radio", benchmark="TV")
    assert json.loads(printed) == expected.to_dict()


def test_terms_are_found_however_they_are_spelled(data):
    fit = bh.lm("y ~ d * x + I(z^2)", data)
    result = bh.sensitivity(fit, "x:d", benchmark="I(z ** 2)")
    assert result.term == "d:x"
    assert result.bounds.height == 3
