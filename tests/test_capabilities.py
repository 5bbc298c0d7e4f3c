"""Every kind of fit against every function of a fit.

A cell gives a checked value or a refusal, and `docs/capabilities.md` says which. To add a kind of
model, add it to `KINDS`. `python tests/test_capabilities.py` then rewrites the manual's table.
"""

import math
import re
import tempfile
from dataclasses import dataclass, fields
from functools import cache, partial
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal
from toy import expectile

import betahat as bh
from betahat.fit.links import generalized_link

PAGE = Path(__file__).parents[1] / "docs" / "capabilities.md"
MARK = "<!-- The table below is written by tests/test_capabilities.py -->"
FULL, REDUCED, POINT = "y ~ x + g", "y ~ g", {"x": 1.0, "g": "b"}
N = 300


def simulated():
    rng = np.random.default_rng(0)
    z, u, e = rng.normal(size=(3, N))
    site, g = np.arange(N) // 3, rng.integers(3, size=N)
    x = z + u / 2
    y = 1 + x + g / 2 + e + rng.normal(size=N // 3)[site] / 2
    columns = {"y": y, "x": x, "z": z, "site": site, "w": rng.uniform(0.5, 2, N)}
    columns |= {"event": rng.random(N) < 1 / (1 + np.exp(-x - g / 2))}
    columns |= {"count": rng.poisson(np.exp(x / 3 + g / 4))}
    columns |= {"many": rng.poisson(np.exp(3 + x / 8 + g / 8 + rng.normal(size=N)[site] / 7))}
    return pl.DataFrame(columns | {"g": np.array(list("abc"))[g]})


DATA = simulated()
NEW = DATA.drop("site")


def reloaded(fit):
    with tempfile.TemporaryDirectory() as folder:
        fit.save(Path(folder) / "fit.json")
        return bh.load(Path(folder) / "fit.json")


def instrumented(formula):
    if "x" in formula:
        return bh.iv(formula, DATA, endogenous="x", instruments="z")
    return bh.lm(formula, DATA)


def printed(formula, *, whole):
    fit = bh.lm(formula, DATA)
    errors = {"vcov": fit.vcov} if whole else {"std_error": dict(fit.table[:, [0, 2]].rows())}
    return bh.from_summary(coef=fit.coef, sigma=fit.sigma, n=fit.n, r2=fit.r2, **errors)


def generalized(response, family, formula):
    return bh.glm(response + formula[1:], DATA, family=family)


# Each takes a formula in y, x and g.
KINDS = {
    "lm": partial(bh.lm, data=DATA),
    "weighted": partial(bh.lm, data=DATA, weights="w"),
    "clustered": partial(bh.lm, data=DATA, cluster="site"),
    "absorbed": lambda formula: bh.lm(f"{formula} | site", DATA),
    "gls": partial(bh.gls, data=DATA, correlation="exchangeable", group="site"),
    "iv": instrumented,
    "logistic": partial(generalized, "event", "binomial"),
    "quasi-Poisson": partial(generalized, "count", "quasipoisson"),
    "absorbed Poisson": lambda formula: generalized("many", "poisson", f"{formula} | site"),
    "lmm": lambda formula: bh.lmm(f"{formula} + (1 | site)", DATA),
    "rlm": partial(bh.rlm, data=DATA),
    "rq": partial(bh.rq, data=DATA, quantile=0.6),
    "penalised": partial(bh.lasso, data=DATA),
    "printed": partial(printed, whole=False),
    "printed, with `vcov`": partial(printed, whole=True),
    "loaded": lambda formula: reloaded(bh.lm(formula, DATA)),
    "merged": lambda formula: bh.merge(bh.lm(formula, DATA[:150]), bh.lm(formula, DATA[150:])),
    "estimates and scores only": partial(expectile, data=DATA, tau=0.7),
}
CHECKS = {}


def checks(name):
    return partial(CHECKS.__setitem__, name)


@cache
def fitted(kind, formula=FULL):
    return KINDS[kind](formula)


def coef(fit):
    return fit.coef if isinstance(fit, bh.Fit) else fit.coef_at()


def row(result, term="x"):
    return result.table.row(by_predicate=pl.col("term") == term, named=True)


def first(result):
    return result.table.row(0, named=True)


def mean_effect(fit):
    """What takes the place of the intercept, if effects are absorbed."""
    if not fit.absorbed:
        return 0
    information = np.bincount(DATA["site"], None if fit.least_squares else fit.fitted)
    return np.average(bh.group_effects(fit).table["estimate"], weights=information)


def at_point(fit):
    """The linear predictor at POINT."""
    intercept = coef(fit)["Intercept"] if "Intercept" in coef(fit) else mean_effect(fit)
    return intercept + coef(fit)["x"] + coef(fit)["g[b]"]


def assert_like_slope(found, fit, times=1):
    own = row(fit)
    assert_allclose(found["estimate"], times * own["estimate"], rtol=1e-7)
    assert_allclose(found["std_error"], times * own["std_error"], rtol=1e-6)


def assert_tests_slope(statistic, fit):
    """A Wald test is t² exactly, and a likelihood-ratio test is near it."""
    exact = not (fit.deviance_tests or (fit.likelihood and fit.likelihood.structure))
    assert_allclose(statistic, row(fit)["statistic"] ** 2, rtol=1e-6 if exact else 0.5)


def assert_near_error_in_sample(mse, fit):
    errors = DATA[fit.design.response].cast(float) - fit.predict(NEW).table["estimate"]
    assert 0.7 < mse / (errors**2).mean() < 1.6


@checks("`predict`")
def _(fit, kind):
    assert_allclose(first(fit.predict(POINT, scale="model"))["estimate"], at_point(fit))


@checks("`predict`, for one new observation")
def _(fit, kind):
    new = POINT | {"w": 1.0}
    one, mean = (first(fit.predict(new, interval=each)) for each in ("prediction", "confidence"))
    assert one["conf_low"] < mean["conf_low"] < mean["conf_high"] < one["conf_high"]


@checks("`save`")
def _(fit, kind):
    assert str(reloaded(fit)) == str(fit)


@checks("`merge`")
def _(fit, kind):
    twice = bh.merge(fit, fit)
    assert twice.n == 2 * N and twice.coef == pytest.approx(fit.coef)


@checks("`add_rows`")
def _(fit, kind):
    assert bh.add_rows(fit, DATA).coef == pytest.approx(fit.coef)


@checks("`hypothesis`")
def _(fit, kind):
    test = bh.hypothesis(fit, "x = 0")
    assert_allclose(test.statistic, row(fit)["statistic"] ** 2)
    assert_allclose(test.p_value, row(fit)["p_value"], rtol=1e-5)


@checks("`estimate`")
def _(fit, kind):
    assert_like_slope(first(bh.estimate(fit, "2 * x")), fit, 2)


@checks("`intervals`")
def _(fit, kind):
    assert row(bh.intervals(fit)) == pytest.approx(row(fit))


@checks("`confidence_region`")
def _(fit, kind):
    region = bh.confidence_region(fit, ["x", "g"])
    assert region.contains(fit.coef) and row(region)["conf_low"] < row(fit)["conf_low"]


@checks("`anova`")
def _(fit, kind):
    table = bh.anova(fit)
    assert row(table, "g")["df"] == 2
    assert_tests_slope(row(table)["statistic"], fit)


@checks("`anova`, with sums of squares")
def _(fit, kind):
    regression, residuals, total = bh.anova(fit, "overall").table["sum_sq"]
    assert_allclose([regression / total, residuals], [fit.within_r2, fit.rss])


@checks("`compare`")
def _(fit, kind):
    reduced = fitted(kind, REDUCED)
    if kind == "iv":  # x must stay in, to be instrumented
        test = bh.compare(fitted(kind, "y ~ x"), fit)
        assert_allclose(test.statistic, bh.hypothesis(fit, "g = 0").statistic)
    else:
        assert_tests_slope(bh.compare(reduced, fit).statistic, fit)


@checks("`compare_groups`")
def _(fit, kind):
    difference = row(bh.compare_groups(fit, fit, terms="x"))
    assert difference["estimate"] == 0
    assert_allclose(difference["std_error"], math.sqrt(2) * row(fit)["std_error"])


@checks("`bootstrap`")
def _(fit, kind):
    assert_allclose(row(bh.bootstrap(fit, reps=100))["std_error"], row(fit)["std_error"], rtol=0.3)


@checks("`group_effects`")
def _(fit, kind):
    effects = bh.group_effects(fit).table["estimate"].to_numpy()
    own, mean = (fit.predict(each, scale="model").table["estimate"] for each in (DATA, NEW))
    beside = own - mean
    assert_allclose(beside, effects[DATA["site"]] - mean_effect(fit), atol=1e-9)


@checks("`means`")
def _(fit, kind):
    table = bh.means(fit, "g", at={"x": 1.0}, scale="model").table
    assert_allclose(table["estimate"][1], at_point(fit))


@checks("`contrasts`")
def _(fit, kind):
    found = first(bh.contrasts(fit, "g", at={"x": 1.0}, adjust="none", scale="model"))
    assert_allclose([-found["estimate"], found["std_error"]], list(row(fit, "g[b]").values())[1:3])


@checks("`slopes`")
def _(fit, kind):
    assert_like_slope(first(bh.slopes(fit, "x", at={"x": 1.0}, scale="model")), fit)


@checks("`contrasts`, with your own weights")
def _(fit, kind):
    found = first(bh.contrasts(fit, "g", at={"x": 1.0}, custom={"b": [-2, 2, 0]}, scale="model"))
    assert_allclose(found["estimate"], 2 * coef(fit)["g[b]"])


@checks("`contrasts`, by Dunnett's test")
def _(fit, kind):
    none, dunnett, sidak = (
        first(bh.contrasts(fit, "g", at={"x": 1.0}, versus="b", adjust=adjust))["conf_high"]
        for adjust in ("none", "dunnett", "sidak")
    )
    assert none < dunnett < sidak


@checks("`intervals`, standardised")
def _(fit, kind):
    found = row(bh.intervals(fit, standardize=True))
    assert_like_slope(found, fit, DATA["x"].std() / (1 if fit.distribution else DATA["y"].std()))


@checks("`importance`")
def _(fit, kind):
    shares = bh.importance(fit).table["share"]
    assert shares[0] > shares[1] and shares.sum() == pytest.approx(
        getattr(fit, "within_r2", None) or fit.r2
    )


@checks("`power`")
def _(fit, kind):
    found = bh.power(fit, {"x": 0.1}, target=0.8)
    assert_allclose(first(found)["n"], fit.n * (28 * row(fit)["std_error"]) ** 2, rtol=0.05)


@checks("`lack_of_fit`")
def _(fit, kind):
    repeats = DATA.with_columns(pl.col("x").round())
    test = bh.lack_of_fit(fit.update(data=repeats) if getattr(fit, "recipe", None) else fit)
    assert test.table["df"][2] == fit.df_resid and test.p_value > 0.001


@checks("`calibrate`")
def _(fit, kind):
    found = bh.calibrate(fit, at_point(fit), at={"g": "b"}, interval="confidence", scale="model")
    assert first(found)["conf_low"] < first(found)["estimate"] == pytest.approx(1)


@checks("`what_if`")
def _(fit, kind):
    assert_like_slope(first(bh.what_if(fit, {"x": 2}, scale="model")), fit, 2)


@checks("`optimize`")
def _(fit, kind):
    best = bh.optimize(fit, over="x", bounds={"x": (0, 1)}, at={"g": "b"}, scale="model")
    assert_allclose([best.allocation["x"], first(best)["estimate"]], [1, at_point(fit)], rtol=1e-6)


@checks("`explain`")
def _(fit, kind):
    (sentence,) = bh.explain(fit, focus="x").sentences
    assert re.search(r"with an increase of|higher", sentence)


@checks("`sensitivity`")
def _(fit, kind):
    found = bh.sensitivity(fit, "x")
    t = row(fit)["statistic"]
    assert not fit.covariance.classical or found.partial_r2 == pytest.approx(
        t**2 / (t**2 + fit.df_resid)
    )


@checks("`check`")
def _(fit, kind):
    verdicts = bh.check(fit).table["verdict"]
    assert len(verdicts) and "problem" not in verdicts


@checks("`influence`")
def _(fit, kind):
    assert_allclose(bh.influence(fit).table["leverage"].sum(), fit.rank + fit.absorbed_rank)


@checks("`boxcox`")
def _(fit, kind):
    if isinstance(fit, bh.Fit) and fit.least_squares and fit.rows:
        fit = fit.update("exp(y) ~ .")
    assert abs(first(bh.boxcox(fit))["estimate"]) < 0.1


@checks("`vif`")
def _(fit, kind):
    assert 1 <= row(bh.vif(fit))["vif"] < 1.1  # x and g were drawn independently


@checks("`cv`")
def _(fit, kind):
    assert_near_error_in_sample(bh.cv(fit, folds=3).mse, fit)


@checks("`holdout`")
def _(fit, kind):
    assert_near_error_in_sample(bh.holdout(fit).mse, fit)


@checks("`score`")
def _(fit, kind):
    assert_near_error_in_sample(bh.score(fit, NEW).mse, fit)


@checks("`rank`")
def _(fit, kind):
    assert bh.rank(fitted(kind, REDUCED), fit, folds=None).order == (1, 0)


@checks("`projection`")
def _(fit, kind):
    assert_allclose(np.trace(bh.projection(fit).hat), fit.rank)


@checks("`simulate`")
def _(fit, kind):
    assert_allclose(bh.simulate(fit, reps=200).table["truth"][1], fit.coef["x"])


@checks("`side_by_side`")
def _(fit, kind):
    assert_allclose(row(bh.side_by_side(fit))["estimate"], coef(fit)["x"])


@checks("`plot`")
def _(fit, kind):
    assert any(axes.lines for axes in bh.plot(fit).axes)


@checks("`report`")
def _(fit, kind):
    with tempfile.TemporaryDirectory() as folder:
        bh.report(fit, Path(folder) / "report.html")
        page = (Path(folder) / "report.html").read_text()
    assert "<img" in page and "g[b]" in page


def refusal(function, kind):
    """The error that the function refuses this kind of fit with, or None if its answer is right."""
    try:
        CHECKS[function](fitted(kind), kind)
    except bh.BetahatError as error:
        return error
    return None


def documented():
    lines = PAGE.read_text().partition(MARK)[2].strip().splitlines()
    (_, *kinds), _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {(name, k): bool(c) for name, *cells in rows for k, c in zip(kinds, cells, strict=True)}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("function", CHECKS)
def test_a_function_is_right_or_says_why_not(function, kind):
    error = refusal(function, kind)
    assert (error is None) == documented()[function, kind], error
    if error:
        reason, _, alternative = str(error).partition(". ")
        assert len(reason) > 20 and len(alternative) > 10


@pytest.mark.parametrize(
    ("options", "std_errors"),
    [
        ({"cov": "HC0"}, [0.2406943290959, 0.0016919111599, 0.0086412622888]),
        ({}, [0.2425201023830, 0.0017047450568, 0.0087068100976]),
        ({"cov": "HC3"}, [0.2481613138305, 0.0017317895384, 0.0088600097995]),
        ({"cov": "CR1", "cluster": "region"}, [0.1227456036189, 0.0019260738477, 0.0087037409246]),
    ],
)
def test_scores_alone_give_robust_errors(options, std_errors, marketing):
    # R: f <- lm(sales ~ TV + radio, weights = w), with w <- ifelse(resid(f) > 0, 0.8, 0.2) until
    # it settles; then vcovHC(f, type) and vcovCL(f, cluster = ~region, type = "HC1").
    table = expectile("sales ~ TV + radio", marketing, tau=0.8, **options).table
    assert_allclose(table["estimate"], [3.696076792525, 0.042829414792, 0.170343119247], rtol=1e-9)
    assert_allclose(table["std_error"], std_errors, rtol=1e-9)


def test_densities_of_one_response_compare_whatever_the_kind_of_fit(marketing):
    linear = bh.lm("sales ~ TV", marketing)
    gamma = bh.glm("sales ~ TV", marketing, family="gamma", link="log")
    # R: AIC(lm(sales ~ TV), glm(sales ~ TV, Gamma("log")))
    ranked = bh.rank(linear, gamma, folds=None)
    assert_allclose(ranked.table["aic"], [992.59940764, 1007.54805218], rtol=1e-9)
    table = bh.side_by_side(linear, gamma, statistics=["aic"])
    assert "not_comparable" not in {note.code for note in table.notes}


def test_coefficients_of_different_links_do_not_compare():
    logit = fitted("logistic")
    with pytest.raises(bh.BetahatError, match="do not compare"):
        bh.compare_groups(logit, logit.update(link="probit"))


@pytest.mark.parametrize(
    "other", [{"family": "gaussian"}, {"family": "quasibinomial", "link": "probit"}]
)
def test_links_are_told_apart_without_a_likelihood(other):
    shares = DATA.with_columns(pl.col("event").cast(float))
    logit = bh.glm("event ~ x", shares, family="quasibinomial")
    with pytest.raises(bh.BetahatError, match="do not compare"):
        bh.compare_groups(logit, logit.update(**other))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LinkOnly(bh.Fit):
    """Estimates on the log scale, with no distribution and no likelihood."""

    link = generalized_link("log", "count")


def test_the_link_alone_decides_the_scale():
    whole = fitted("quasi-Poisson")
    bare = LinkOnly(**{each.name: getattr(whole, each.name) for each in fields(bh.Fit)})
    assert_frame_equal(*(bh.intervals(fit, standardize=True).table for fit in (bare, whole)))
    ours, theirs = (bh.explain(fit).sentences for fit in (bare, whole))
    assert ours[-1] == theirs[-1] and "intercept stands for" in ours[-1]
    assert re.search(r"from [\d.]+ to [\d.]+", theirs[1])[0] in ours[1]
    with pytest.raises(bh.BetahatError, match="not nested"):
        bh.compare(bh.lm("count ~ g", DATA), bare)


def test_every_function_of_a_fit_is_in_the_table():
    import inspect

    functions = {name: getattr(bh, name) for name in bh.__all__}
    of_a_fit = {
        name
        for name, function in functions.items()
        if inspect.isfunction(function)
        and next(iter(inspect.signature(function).parameters), "").startswith(("fit", "reduced"))
    }
    assert {f"`{name}`" for name in of_a_fit} <= set(CHECKS)


if __name__ == "__main__":
    lines = [f"| | {' | '.join(KINDS)} |", "|---" + "|:-:" * len(KINDS) + "|"]
    for name in CHECKS:
        marks = (" " if refusal(name, kind) else " ✓ " for kind in KINDS)
        lines.append(f"| {name} |{'|'.join(marks)}|")
    PAGE.write_text("\n".join([PAGE.read_text().partition(MARK)[0] + MARK, "", *lines]) + "\n")
