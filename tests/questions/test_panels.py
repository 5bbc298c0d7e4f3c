"""What the functions of a fit make of absorbed effects and of differences in differences."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import betahat as bh


def panel(firms=42, years=10):
    rng = np.random.default_rng(1)
    g, t = np.indices((firms, years)).reshape(2, -1)
    x, z, e = rng.normal(size=(3, len(g)))
    treated, post = g % 2, 1 * (t >= 5)
    y = rng.normal(size=firms)[g] + t / 10 + x + 2 * treated * post + e
    columns = {"firm": g, "year": 1980 + t, "x": x + z, "z": z, "y": y, "treated": treated}
    columns |= {"post": post, "law": 1 * (t >= np.array([2, 5, 8])[g % 3])}
    return pl.DataFrame(columns | {"kind": np.array(list("abc"))[rng.integers(3, size=len(g))]})


DATA = panel()
SHORT = bh.lm("y ~ x + kind | firm + year", DATA)
LONG = bh.lm("y ~ x + kind + factor(firm) + factor(year)", DATA)


@pytest.mark.parametrize(
    "function",
    [
        bh.influence,
        lambda fit: bh.means(fit, "kind"),
        lambda fit: bh.what_if(fit, {"x": 1}),
        lambda fit: bh.cv(fit, folds=4),
        lambda fit: bh.cv(fit, folds="loo"),
        lambda fit: bh.cv(fit.update("log(y + 9) ~ ."), folds=4, scale="response"),
        lambda fit: bh.score(fit, DATA),
        lambda fit: bh.boxcox(fit.update("I(y + 9) ~ .")),
        lambda fit: bh.compare(fit.update(". ~ . - kind"), fit),
        lambda fit: bh.compare(bh.lm("y ~ x", DATA), fit),
    ],
)
def test_the_answers_are_those_with_indicators(function):
    found, wanted = (function(fit).table.select(pl.selectors.float()) for fit in (SHORT, LONG))
    assert_allclose(found, wanted, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("method", ["pairs", "wild", "residual"])
def test_the_bootstrap_allows_for_what_the_effects_took(method):
    fit = bh.lm("y ~ x | firm", panel(300, 2), cov="HC1")
    found = bh.bootstrap(fit, method=method, reps=1000)
    assert found.draws.shape == (1000, 1)
    assert_allclose(found.table["std_error"], fit.table["std_error"], rtol=0.15)


@pytest.mark.parametrize("cov", ["CR1", "CR2"])
@pytest.mark.parametrize("cluster", ["firm", "pair"])
@pytest.mark.parametrize("effects", ["firm", "year + firm[z]", "firm^post + kind"])
def test_the_clustered_level_has_the_error_of_the_mean_effect(effects, cluster, cov, tmp_path):
    data = DATA.with_columns(pair=pl.col("firm") // 2, y=pl.col("y") + 1e7 * pl.col("treated"))[7:]
    fit = bh.lm(f"y ~ x | {effects}", data, cluster=cluster, cov=cov)
    rest = data.with_columns(pl.col("y") - fit.coef["x"] * (pl.col("x") - pl.mean("x")))
    wanted = bh.lm("y ~ 1", rest, cluster=cluster, cov="CR2").table["estimate", "std_error"]
    fit.save(tmp_path / "fit.json")
    for each in (fit, bh.load(tmp_path / "fit.json")):
        found = each.predict({"x": data["x"].mean()}, interval="confidence").table
        assert_allclose(found["estimate", "std_error"], wanted, 1e-6)
        assert found["conf_low"].is_finite().all() and each.table["std_error"][0] < 1


def test_clustered_means_of_instrumented_and_generalized_fits_have_intervals():
    options = {"endogenous": "x", "instruments": "z", "cluster": "firm"}
    found = bh.means(bh.iv("y ~ x + kind | firm", DATA, **options), "kind").table
    wanted = bh.means(SHORT.update(". ~ . | firm", cluster="firm"), "kind").table
    assert_allclose(found["std_error"], wanted["std_error"], 0.05)
    logit = bh.glm("I(y > 1) ~ x | firm", DATA, family="binomial", cluster="firm")
    change = bh.what_if(logit, {"x": 0.1}).table.row(0, named=True)
    assert change["statistic"] == pytest.approx(logit.table["statistic"][0], rel=0.2)


def test_a_level_has_no_driscoll_kraay_error_and_the_note_says_why():
    found = bh.means(SHORT.update(cov="DK", group="firm", time="year"), "kind")
    assert found.table["std_error"].is_nan().all()
    assert "unmeasured_level" in [note.code for note in found.notes]


def test_what_cannot_absorb_effects_says_so():
    for call in (
        lambda: bh.stepwise("y ~ x + z | firm", DATA),
        lambda: bh.adjust("y ~ x + z | firm", DATA, exposure="x"),
        lambda: bh.treatment_effect("y ~ x | firm", DATA, treatment="post"),
        lambda: bh.merge(SHORT, SHORT),
        lambda: bh.compare(SHORT.update(". ~ . | firm"), SHORT.update(cov="HC1")),
    ):
        with pytest.raises(bh.BetahatError, match="absorb"):
            call()


def test_tables_say_which_effects_each_fit_absorbs():
    instrumented = bh.iv("y ~ x | firm", DATA, endogenous="x", instruments="z")
    table = bh.side_by_side(bh.lm("y ~ x", DATA), SHORT, instrumented)
    lines = [" ".join(line.split()) for line in table.to_text().splitlines()]
    assert {"firm fixed effects no yes yes", "year fixed effects no yes no"} <= set(lines)
    assert table.statistics["within_r2"][1] == SHORT.within_r2
    t = instrumented.first_stage["x"].table["statistic"][0]
    assert table.statistics["first_stage_f"][2] == pytest.approx(t**2)


@pytest.mark.parametrize(
    "formula", ["y ~ treated * post", "y ~ treated:I(year >= 1985) | firm + year"]
)
def test_explain_states_the_difference_in_differences(formula):
    means = (
        DATA.group_by("treated", "post").agg(pl.mean("y")).sort("treated", "post")["y"].to_numpy()
    )
    told = bh.explain(bh.lm(formula, DATA, cluster="firm"))
    assert told.table["estimate"][-1] == pytest.approx(means @ [1, -1, -1, 1])
    assert any("difference in differences" in each for each in told.sentences)


def test_a_difference_in_differences_through_a_link_is_not_told_in_the_responses_units():
    # Only the treated rows' mean moves: from 20% to 40%, so the odds go from 1/4 to 2/3.
    cells = {"treated": [0, 0, 1, 1], "post": [0, 1, 0, 1], "k": [80, 80, 80, 160], "n": [400] * 4}

    def told(formula, **options):
        said = bh.explain(bh.glm(f"{formula} ~ treated * post", cells, **options)).sentences
        return next(each for each in said if "difference in differences" in each)

    assert "average `k` is 100% higher" in told("k", family="poisson")
    logit = told("cbind(k, n - k)", family="binomial")
    assert "the logit of the mean" in logit and f"{np.log(8 / 3):.2f} higher" in logit
    risk = told("cbind(k, n - k)", family="binomial", link="identity")
    assert "the chance of `k` is 20.0 percentage points higher" in risk


@pytest.mark.parametrize(
    ("name", "effects", "stated"),
    [
        ("smoker", "", False),
        ("smoker", "| kind", False),
        ("afterLaw", "", True),
        ("d", "| firm + year", True),
    ],
)
@pytest.mark.filterwarnings("ignore:.*explain all of their variation")
def test_only_a_product_with_time_is_a_difference_in_differences(name, effects, stated):
    told = bh.explain(bh.lm(f"y ~ treated * {name} {effects}", DATA.rename({"post": name})))
    assert ("difference in differences" in " ".join(told.sentences)) == stated


@pytest.mark.filterwarnings("ignore:.*explain all of their variation")
@pytest.mark.parametrize("mark", "*:")
def test_an_event_study_drops_the_year_that_was_asked_for(mark):
    fit = bh.lm(f"y ~ treated {mark} C(year, ref=1984) | firm + year", DATA, cluster="firm")
    means = (
        DATA.group_by("treated", "year").agg(pl.mean("y")).sort("treated", "year")["y"].to_numpy()
    )
    gaps = means[10:] - means[:10] - (means[14] - means[4])
    assert_allclose(fit.table["estimate"][-9:], np.delete(gaps, 4))
    (axes,) = bh.plot(fit).axes
    drawn = next(line for line in axes.lines if len(line.get_xdata()) == 9)
    assert_allclose(drawn.get_ydata(), np.delete(gaps, 4))
    assert bh.explain(fit).table["estimate"][-1] == pytest.approx(gaps[5:].mean())


def verdict(fit, name):
    return next((each for each in bh.check(fit).findings if each.check.name == name), None)


def test_check_gives_the_negative_weights_of_a_staggered_treatment():
    weights = bh.lm("law ~ factor(firm) + factor(year)", DATA).residuals[DATA["law"] == 1]
    for effects in ("firm + year", "year + firm"):
        found = verdict(bh.lm(f"y ~ law | {effects}", DATA), "staggered")
        assert found.verdict == "problem"
        assert found.statistic == pytest.approx(weights[weights < 0].sum() / weights.sum())
    gappy = DATA.filter(pl.int_range(pl.len()) % 7 > 0)
    assert verdict(bh.lm("y ~ treated:post | firm + year", gappy), "staggered") is None


def test_check_notices_correlation_that_the_effects_leave():
    drifting = DATA.with_columns(pl.col("y", "z").cum_sum().over("firm"))
    fit = bh.lm("y ~ z | firm + year", drifting)
    assert verdict(fit, "clustering").verdict == "problem"
    assert verdict(fit.update(cluster="firm"), "clustering").verdict == "handled"
    assert verdict(SHORT, "clustering").verdict == "ok"
    assert verdict(SHORT, "durbin_watson").verdict == "untested"
