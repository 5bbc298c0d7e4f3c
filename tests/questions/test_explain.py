import json
import pickle
import re

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import betahat as bh

pytestmark = pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(1), 300
    x, noise = rng.uniform(1, 10, n), rng.normal(size=n)
    return pl.DataFrame(
        {
            "x": x,
            "y": 30 - (x - 6) ** 2 / 2 + noise,
            "noise": noise,
            "z": rng.normal(size=n),
            "income": rng.lognormal(10, 1, n),
            "g": rng.choice(list("abc"), n),
            "shop": [f"s{k}" for k in rng.integers(0, 30, n)],
            "won": x + 3 * noise > 5,
        }
    )


def told(fit, focus=None):
    return " ".join(bh.explain(fit, focus=focus).sentences)


def stated(fit, focus):
    return bh.explain(fit, focus=focus).table.select("estimate", "std_error").to_numpy()


def test_the_clients_questions(marketing):
    found = bh.explain(bh.lm("sales ~ TV + radio + newspaper", marketing))
    assert found.topics == ("overall", "overall", "TV", "radio", "newspaper", "Intercept")
    overall, share, tv, _, newspaper, intercept = found.sentences
    assert overall.startswith("Taken together, the 3 predictors are associated")
    assert "91.4% of the variation" in share
    assert tv == (
        "With `radio` and `newspaper` held fixed, each 1-unit increase in `TV` is associated with "
        "an increase of 0.0432 in average `sales` (95% interval 0.0406 to 0.0459; p < 1e-16)."
    )
    assert "anything from a decrease of 0.013 to an increase of 0.018" in newspaper
    assert "outside the data (`TV` runs from 5.9 to 275)" in intercept
    assert "Changing a predictor" in found.notes[-1]


def test_a_negative_effect_is_told_as_a_decrease_with_its_ends_in_order(marketing):
    text = told(
        bh.lm("loss ~ TV + radio + newspaper", marketing.with_columns(loss=-pl.col("sales")))
    )
    assert "a decrease of 0.0432 in average `loss` (95% interval 0.0406 to 0.0459" in text


def test_logs_become_percentages(marketing):
    fit = bh.lm("log(sales) ~ log(TV) + radio", marketing)
    assert f"increase of {100 * (1.1 ** fit.coef['log(TV)'] - 1):.2f}% in typical" in told(
        fit, "TV"
    )
    assert f"increase of {100 * np.expm1(fit.coef['radio']):.2f}% in" in told(fit, "radio")
    assert told(fit, "TV") == told(bh.lm("log10(sales) ~ log2(TV) + radio", marketing), "TV")


@pytest.mark.parametrize(
    "formula", ["y ~ scale(x)", "I(y / 1000) ~ I(3 * x + 1)", "scale(y) ~ poly(x, 1)", "I(-y) ~ x"]
)
def test_changes_of_units_are_undone(data, formula):
    assert told(bh.lm(formula, data), "x") == told(bh.lm("y ~ x", data), "x")


def test_the_step_suits_the_predictor(data):
    fit = bh.lm("y ~ income + share", data.with_columns(share=pl.col("x") / 10))
    assert bh.explain(fit).table["term"].to_list() == ["income + 10,000", "share + 0.1"]
    assert_allclose(stated(fit, "income")[0, 0], 1e4 * fit.coef["income"])


def test_levels_are_compared_with_the_reference_after_a_joint_test(penguins):
    fit = bh.lm("body_mass_g ~ factor(species, ref='Gentoo') + sex", penguins)
    text = told(fit, "species")
    assert f"F = {bh.anova(fit).table['statistic'][0]:.2f} on 2 and 329 df" in text
    assert "lower where `species` is Adelie than where it is Gentoo" in text
    assert_allclose(stated(fit, "species"), fit.table[1:3].select("estimate", "std_error"))


def test_the_coding_of_a_model_does_not_change_what_is_said(data):
    for one, other in (
        ("y ~ x * g", "y ~ 0 + g + g:x"),
        ("y ~ poly(x, 2) + g", "y ~ x + I(x^2) + g"),
    ):
        assert told(bh.lm(one, data), ["x", "g"]) == told(bh.lm(other, data), ["x", "g"])


def test_an_interaction_gives_the_slope_in_each_group(penguins):
    fit = bh.lm("body_mass_g ~ flipper_length_mm * species", penguins, cov="HC1")
    slopes = bh.slopes(fit, "flipper_length_mm", by="species").table
    assert_allclose(stated(fit, "flipper_length_mm"), slopes.select("estimate", "std_error"))
    p_value = float(re.search(r"on `species` \(p = (\S+)\)", told(fit, "flipper_length_mm"))[1])
    assert p_value == pytest.approx(bh.anova(fit).table["p_value"][2], rel=0.05)


def test_a_curve_is_told_between_percentiles_with_its_peak(data, block_rows):
    block_rows(70)
    fit = bh.lm("y ~ bs(x, df=4)", data)
    table = bh.explain(fit).table
    ends = np.array([re.findall(r"[\d.]+", term) for term in table["term"]], float)
    assert_allclose(np.unique(ends), np.quantile(data["x"], [0.1, 0.5, 0.9]), atol=0.05)
    predicted = fit.predict({"x": np.unique(ends)}).table["estimate"]
    assert_allclose(table["estimate"], np.diff(predicted))
    assert float(re.search(r"highest where `x` is about ([\d.]+)", told(fit))[1]) == pytest.approx(
        6, abs=0.15
    )
    assert "fitted curve is" not in told(bh.lm("z ~ poly(x, 2)", data))


def test_a_condition_and_a_true_or_false_response(data):
    fit = bh.lm("won ~ I(x > 5)", data)
    size = f"{100 * fit.coef['I(x > 5)']:.1f} percentage points"
    assert f"chance of `won` is {size} higher where `x > 5` holds" in told(fit)


def test_missingness_is_a_condition(data):
    fit = bh.lm("y ~ is.na(z)", data.with_columns(z=pl.when(pl.col("x") > 3).then("z")))
    assert "lower where `is.na(z)` holds" in told(fit)
    assert_allclose(stated(fit, "z")[0, 0], fit.coef["is.na(z)"])


def test_the_extremes_of_many_levels_get_no_interval(data):
    found = bh.explain(bh.lm("y ~ shop + x", data), focus="shop")
    assert len(found.sentences) == 2
    assert "30 levels" in found.sentences[0]
    assert "interval" not in found.sentences[1]


def test_an_intercept_within_the_data_is_read_out(data):
    assert "The intercept is the average `y` where `g` is a" in told(bh.lm("y ~ g + z", data))
    apart = data.with_columns(u=pl.col("z") + 1 + pl.col("noise") / 50)
    assert "no row is near that combination" in told(bh.lm("y ~ z + u", apart))


def test_what_cannot_be_estimated_gets_no_number(data, penguins):
    text = told(bh.lm("y ~ x + twice", data.with_columns(twice=2 * pl.col("x"))), "x")
    assert text.startswith("The data cannot estimate")
    cells = told(bh.lm("body_mass_g ~ species * island", penguins), "species")
    assert "cannot estimate Chinstrap - Adelie (island = Biscoe)" in cells
    assert "Where `island` is Dream, average" in cells


@pytest.mark.parametrize(
    "formula",
    [
        "noise ~ z * g + income",
        "log1p(y) ~ log(income) * z + ns(x, df=3) * g",
        "sqrt(y) ~ I(z / x) + offset(z) + I(g == 'a')",
        "y ~ 0 + x + z:shop",
        "y ~ x * z * g * won",
        "y ~ 1",
    ],
)
def test_no_sentence_claims_a_cause_or_an_absence(data, formula, tmp_path):
    fit = bh.lm(formula, data, weights="x")
    fit.save(tmp_path / "fit.json")
    for each in (fit, bh.load(tmp_path / "fit.json")):
        found = bh.explain(each)
        assert found.sentences
        for text in found.sentences:
            assert text.endswith(".")
            assert not re.search(r"cause|no effect|not associated|signific|nan|  ", text, re.I)
        assert json.loads(json.dumps(found.to_dict()))["sentences"] == list(found.sentences)
        assert pickle.loads(pickle.dumps(found)).sentences == found.sentences


def test_instruments_and_printouts(marketing):
    iv = bh.iv("sales ~ TV + newspaper", marketing, endogenous=["newspaper"], instruments=["radio"])
    assert "when the instruments bring it about" in told(iv, "newspaper")
    assert "variation" not in told(iv)
    fit = bh.lm("sales ~ TV + radio", marketing)
    errors = dict(fit.table.select("term", "std_error").rows())
    printed = bh.from_summary(coef=fit.coef, std_error=errors, sigma=fit.sigma, n=fit.n)
    assert_allclose(stated(printed, None), stated(fit, None))


def test_an_unknown_focus_is_an_error(data):
    with pytest.raises(bh.BetahatError, match="Did you mean `income`"):
        bh.explain(bh.lm("y ~ income", data), focus="incme")


def test_the_intercept_names_a_factor_by_its_column(penguins):
    said = bh.explain(bh.lm("body_mass_g ~ factor(species)", penguins))
    assert "where `species` is Adelie" in said.sentences[-1]


@pytest.mark.parametrize("unit", [1, 1e-40, 1e12])
def test_a_saturated_fit_states_no_rounding_error(unit):
    data = {"y": unit * np.array([1.0, 1, 2, 3]), "g": list("aabb"), "h": list("cdcd")}
    with pytest.warns(bh.BetahatWarning):
        said = bh.explain(bh.lm("y ~ g * h", data))
    np.testing.assert_allclose(said.table["estimate"], unit * np.array([1, 2, 0, 1]), atol=0)
    assert "no difference between where `h` is d and where it is c" in " ".join(said.sentences)
    assert said.sentences[-1].startswith("The intercept is the average")


def test_equal_means_differ_by_zero():
    fit = bh.lm("y ~ g", {"y": [0.1, 0.3, 0.3, 0.1, 0.7, 0.9], "g": list("aabbcc")})
    assert "best estimate zero;" in bh.explain(fit, focus="g").sentences[1]


def test_a_notebook_shows_names_as_code():
    fit = bh.lm("y ~ `<b>`", {"y": [1, 3, 2, 5], "<b>": [1, 2, 3, 4]})
    assert "<code>&lt;b&gt;</code>" in bh.explain(fit)._repr_html_()
    assert "y ~ `&lt;b&gt;`" in fit._repr_html_()


@pytest.mark.parametrize("terms", ["school + person", "person + school", "sex + person"])
def test_what_is_constant_within_a_factor_is_no_finding(terms):
    rng, person = np.random.default_rng(0), np.arange(60) // 5
    data = {"person": [f"p{k}" for k in person], "school": person % 5 + 8.0}
    data |= {"sex": np.where(person < 6, "f", "m"), "y": person + rng.normal(size=60)}
    with pytest.warns(bh.BetahatWarning):
        fit = bh.lm(f"y ~ {terms}", data)
    found = bh.explain(fit)
    hidden = [
        s for s, t in zip(found.sentences, found.topics, strict=True) if t in ("school", "sex")
    ]
    assert len(hidden) == 1
    assert "cannot estimate" in hidden[0]
    assert ("Intercept" in found.topics) == np.isfinite(fit.table["estimate"][0])


def test_a_loaded_fit_remembers_its_subset(tmp_path):
    bh.lm("sales ~ TV", bh.example("marketing"), subset="TV > 50").save(tmp_path / "fit.json")
    assert bh.explain(bh.load(tmp_path / "fit.json")).title.endswith("where TV > 50")


def test_a_peak_is_of_the_response_that_the_sentences_speak_of(data):
    plain, negated = (bh.lm(f"{y} ~ x + I(x^2)", data) for y in ("y", "I(-y)"))
    said = bh.explain(negated, focus="x").sentences
    assert said == bh.explain(plain, focus="x").sentences and "highest" in said[-1]


def test_a_printout_describes_each_level_of_a_factor(data):
    fit = bh.lm("y ~ g", data)
    errors = dict(fit.table["term", "std_error"].rows())
    printed = bh.from_summary(coef=fit.coef, std_error=errors, n=fit.n)
    found, own = (bh.explain(each).table["estimate", "conf_low"] for each in (printed, fit))
    assert_allclose(found.to_numpy(), own.to_numpy())


def test_a_backtick_in_a_level_stays_and_marks_no_name(data, tmp_path):
    fit = bh.lm("y ~ g * x", data.with_columns(pl.col("g").replace("b", "O`Brien")))
    said = bh.explain(fit, focus="g", labels={"x": "dose"})
    assert "`x`" not in " ".join(said.sentences)
    bh.export(said, tmp_path / "said.md")
    assert r"g is O\`Brien rather than" in (tmp_path / "said.md").read_text()


def test_the_plot_names_the_scale_of_its_differences(data):
    fits = bh.glm("won ~ x", data, family="binomial"), bh.lm("log(income) ~ x", data)
    labels = [bh.plot(bh.explain(fit)).axes[0].get_xlabel() for fit in fits]
    assert labels == ["Difference on the logit scale", "Difference in log(income)"]
