import json
import pickle

import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import betahat as bh
from betahat.design.rows import Rows
from betahat.estimators.mixed import coupled

SLOPES = "y ~ x + arm + (x | g)"
NESTED = "y ~ x + arm + (x | g) + (1 | site)"
CROSSED = "y ~ x + arm + (x | g) + (x || rater)"


def study(seed=0, n=240, groups=30):
    """Groups of unequal size, nested in sites and crossed with raters."""
    rng = np.random.default_rng(seed)
    g, rater = rng.integers(groups, size=n), rng.integers(8, size=n)
    (x, noise), (a, b, c, d, e) = rng.normal(size=(2, n)), rng.normal(size=(5, groups))
    y = 9 + a[g] + c[g % 6] + d[rater] + (1 + 0.6 * b[g] + 0.5 * e[rater]) * x + noise
    columns = {"y": y, "x": x + 1, "g": g, "site": g % 6, "plot": g // 6, "rater": rater}
    arm = np.array(["a", "b", "c"])[g // 6 % 3]
    return pl.DataFrame(columns | {"arm": arm, "w": rng.uniform(0.5, 2, n)})


# lmerTest::lmer(formula, d, ...): logLik; x's error and df; arm's F and df in anova().
LMERTEST = [
    (SLOPES, {}, [-445.976854, 0.144842, 25.3057, 0.442313, 26.8854]),
    (
        SLOPES,
        {"method": "ML", "weights": "w"},
        [-452.9700753, 0.143239, 24.8714, 0.477575, 29.7049],
    ),
    ("y ~ x + arm + (1 | site/plot)", {}, [-445.6676131, 0.0914407, 218.7, 1.23064, 21.9338]),
    (NESTED, {}, [-437.8052106, 0.143488, 24.627, 1.59734, 22.1244]),
    (CROSSED, {}, [-410.3413611, 0.169513, 17.4423, 0.304328, 26.7909]),
    (CROSSED, {"df": "kenward-roger"}, [-410.3413611, 0.170379, 15.9899, 0.282188, 27.0095]),
]


@pytest.mark.parametrize(("formula", "options", "expected"), LMERTEST)
def test_agrees_with_lmertest(formula, options, expected):
    fit = bh.lmm(formula, study(), **options)
    arm = bh.anova(fit, type=3).table.row(1, named=True)
    assert_allclose(fit.loglik, expected[0], rtol=1e-8)
    found = [fit.table["std_error"][1], fit.coefficients.df[1], arm["statistic"], arm["df_denom"]]
    assert_allclose(found, expected[1:], rtol=1e-3)


def test_profile_intervals_agree_with_lme4():
    # confint(profile(lmer(y ~ x + arm + (x | g), d, REML = FALSE), delta = 0.05))
    expected = [[1.29651, 2.38957], [0.33897, 0.88873], [-0.66121, 0.25126], [1.12295, 1.38018]]
    table = bh.lmm(SLOPES, study(), method="ML", profile=True).components
    assert_allclose(table.select("conf_low", "conf_high"), expected, atol=1e-4)


@pytest.mark.parametrize("formula", [SLOPES, CROSSED])
def test_the_fit_is_gls_under_its_own_covariance(formula):
    frame = study()
    fit = bh.lmm(formula, frame, weights="w")
    z, y = np.column_stack([np.ones(len(frame)), frame["x"]]), frame["y"].to_numpy()
    between = sum(
        z @ covariance @ z.T * np.equal.outer(*[frame[name].to_numpy()] * 2)
        for name, covariance in fit.random.items()
    )
    v = between + np.diag(fit.sigma**2 / frame["w"].to_numpy())
    known = bh.gls("y ~ x + arm", frame, V=v)
    assert_allclose(fit.table[:, 1:3], known.table[:, 1:3], rtol=1e-8)
    assert_allclose([fit.loglik, known.sigma], [known.loglik, 1], rtol=1e-9)
    assert_allclose(fit.fitted, known.fitted + between @ np.linalg.solve(v, y - known.fitted))


def test_predictions_for_known_and_new_groups():
    frame = study()
    fit = bh.lmm("y ~ 1 + (1 | g)", frame)
    between, within, size = fit.random["g"][0, 0], fit.sigma**2, len(frame.filter(g=3))
    kept, (mean, of_mean) = within / (within + size * between), fit.table.row(0)[1:3]
    effect = (1 - kept) * (frame.filter(g=3)["y"].mean() - mean)
    row = bh.group_effects(fit).table.filter(level="3").row(0)
    assert_allclose(row[3:], [effect, (kept * between) ** 0.5])
    table = fit.predict({"g": [3, 99, None]}, interval="prediction").table
    assert_allclose(table["estimate"], [mean + effect, mean, mean])
    # Prasad and Rao's g₃: the ratio of the variances errs, and so does the share that is kept.
    sizes = frame["g"].value_counts()["count"].to_numpy()
    each = sizes / (1 + sizes * between / within)
    of_ratio = 2 / (each @ each - each.sum() ** 2 / len(frame))
    g3 = of_ratio * (size * kept**2) ** 2 * (between + within / size)
    variances = np.array([kept * between + 2 * g3 + (kept * of_mean) ** 2, of_mean**2, of_mean**2])
    assert_allclose(table["std_error"] ** 2, variances)
    t = (fit.table["conf_high"][0] - mean) / of_mean
    t = [stats.t.ppf(0.975, fit.df_resid), t, t]
    widths = t * np.sqrt(variances + within + np.array([0, between, between]))
    assert_allclose(table["conf_high"] - table["estimate"], widths)
    assert_allclose([fit.icc, fit.conditional_r2], between / (between + within))


@pytest.mark.parametrize("formula", [NESTED, CROSSED, CROSSED + " + (1 | site)"])
def test_a_known_groups_error_is_that_of_hendersons_equations(formula):
    frame = study()
    fit = bh.lmm(formula, frame)
    z = np.column_stack([np.ones(len(frame)), frame["x"]])
    x = np.column_stack([z, frame["arm"] == "b", frame["arm"] == "c"])
    between = sum(
        z[:, : len(c)] @ c @ z.T[: len(c)] * np.equal.outer(*[frame[name].to_numpy()] * 2)
        for name, c in fit.random.items()
    )
    inverse = np.linalg.inv(between + fit.sigma**2 * np.eye(len(frame)))
    left = x - between @ inverse @ x
    errors = between - between @ inverse @ between
    errors += left @ np.linalg.solve(x.T @ inverse @ x, left.T)
    added = fit.rows.gather(lambda batch: fit.known_groups(batch).of_variances)
    assert_allclose(
        fit.predict(frame).table["std_error"] ** 2 - added, errors.diagonal(), rtol=1e-8
    )


def test_a_factors_levels_stay_correlated_after_a_double_bar():
    frame = study().with_columns(side=pl.col("rater") % 2)
    fit, same = (
        bh.lmm(f"y ~ x + {term}", frame)
        for term in ("(x + factor(side) || g)", "(0 + x | g) + (0 + factor(side) | g)")
    )
    assert_allclose(fit.loglik, same.loglik)
    assert ["levels_correlated" in [n.code for n in f.notes] for f in (fit, same)] == [True, False]


def test_means_after_a_log_are_of_the_population_or_of_the_known_group():
    rng = np.random.default_rng(0)
    g = np.arange(30_000) // 50
    y = np.exp(0.8 * rng.normal(size=600)[g] + 0.5 * rng.normal(size=len(g)))
    fit = bh.lmm("log(y) ~ 1 + (1 | g)", {"y": y, "g": g})
    known = fit.predict({"g": np.arange(600)}, scale="response").table["estimate"]
    new = fit.predict({"g": -1}, scale="response").table["estimate"][0]
    assert_allclose([known.mean(), new], y.mean(), rtol=0.04)


@pytest.mark.parametrize("formula", ["y ~ x + (1 | g)", SLOPES])
def test_prediction_intervals_are_scored(formula):
    assert 0.9 < bh.score(bh.lmm(formula, study()), study()).coverage < 1


def test_a_slope_need_not_be_a_fixed_term():
    frame = study()
    fit = bh.lmm("y ~ arm + (x | g)", frame)
    assert_allclose(fit.predict(frame).table["estimate"], fit.fitted)
    known, new = (bh.score(fit, rows) for rows in (frame, frame.drop("g")))
    assert known.mse == pytest.approx(np.mean(fit.residuals**2)) and known.mse < new.mse / 2
    assert min(known.coverage, new.coverage) > 0.9
    assert fit.predict({"arm": "a"}).table["estimate"][0] == pytest.approx(fit.coef["Intercept"])
    with pytest.raises(bh.BetahatError, match="lack `x`"):
        fit.predict({"arm": "a", "g": 1})


@pytest.mark.parametrize("df", ["satterthwaite", "kenward-roger"])
def test_a_balanced_split_plot_gives_the_classical_tests(df):
    rng = np.random.default_rng(1)
    block, whole, sub = np.indices((5, 3, 4)).reshape(3, -1)
    y = 3 * rng.normal(size=5)[block] + 2 * rng.normal(size=(5, 3))[block, whole]
    data = {"b": block, "v": whole, "s": sub, "y": y + rng.normal(size=60)}
    fit = bh.lmm("y ~ factor(v) * factor(s) + (1 | b/v)", data, df=df)
    fixed = bh.lm("y ~ factor(v) * factor(s) + factor(b) * factor(v)", data)
    v, s, _, vs, vb, error = bh.anova(fixed, type=1).table["mean_sq"]
    for kind in (1, 2, 3):
        table = bh.anova(fit, type=kind).table.head(3)
        assert_allclose(table["statistic"], [v / vb, s / error, vs / error], rtol=1e-4)
        assert_allclose(table["df_denom"], [8, 36, 36], rtol=1e-3)


@pytest.mark.parametrize("formula", [SLOPES, NESTED])
@pytest.mark.parametrize(("unit", "origin"), [(1e-8, 0), (1e7, 1e13)])
def test_units_and_origins_do_not_matter(formula, unit, origin):
    frame = study()
    fit = bh.lmm(formula, frame, method="ML")
    other = bh.lmm(formula, frame.with_columns(x=pl.col("x") * unit + origin), method="ML")
    assert_allclose(other.loglik, fit.loglik, rtol=1e-9)
    assert_allclose(other.table["p_value"][1:], fit.table["p_value"][1:], rtol=1e-3)
    assert_allclose(other.fitted, fit.fitted, rtol=1e-5)


@pytest.mark.parametrize("ratio", [1e2, 1e4])
def test_groups_may_differ_far_more_than_rows(ratio):
    rng = np.random.default_rng(0)
    y = ratio * rng.normal(size=(20, 1)) + rng.normal(size=(20, 4))
    fit = bh.lmm("y ~ 1 + (1 | g)", {"y": y.ravel(), "g": np.arange(80) // 4})
    within = y.var(axis=1, ddof=1).mean()
    expected = [within, y.mean(axis=1).var(ddof=1) - within / 4, 19]
    assert_allclose(
        [fit.sigma**2, fit.random["g"][0, 0], *fit.coefficients.df], expected, rtol=5e-3
    )


@pytest.mark.parametrize("formula", [CROSSED, "y ~ x + factor(rater) * arm + (1 | site/plot)"])
def test_order_blocks_streams_and_dask_do_not_matter(formula, block_rows, streamed):
    frame = study().with_columns(x=pl.when(~pl.int_range(pl.len()).is_between(38, 82)).then("x"))
    fit = bh.lmm(formula, frame, weights="w")
    block_rows(40)
    for data in (frame.sort("g"), streamed(frame), dd.from_pandas(frame.to_pandas(), 3)):
        other = bh.lmm(formula, data, weights="w")
        assert_allclose(other.loglik, fit.loglik, rtol=1e-10)
        assert_allclose(other.table[:, 1:], fit.table[:, 1:], rtol=1e-3, atol=1e-5)


def test_one_pass_sums_the_rows(monkeypatch):
    passes, reduce = [], Rows.reduce
    monkeypatch.setattr(Rows, "reduce", lambda *given: passes.append(1) or reduce(*given))
    bh.lmm(CROSSED, study())
    assert len(passes) == 1


def test_large_and_small_crossed_systems_agree(monkeypatch):
    fit = bh.lmm(CROSSED, study())
    monkeypatch.setattr(coupled, "_MOST_BATCHED", 0)
    monkeypatch.setattr("betahat.estimators.mixed.search._COSTLY", 0)
    assert_allclose(bh.lmm(CROSSED, study()).table[:, 1:3], fit.table[:, 1:3], rtol=1e-4)
    monkeypatch.setattr(coupled, "MOST_COUPLED", 10)
    with pytest.raises(bh.BetahatError, match=r"16 random effects cross.*limit is 10"):
        bh.lmm(CROSSED, study())


def test_a_boundary_is_a_fit_with_a_note():
    frame = study().with_columns(pl.col("y") - pl.mean("y").over("g"))
    fit, plain = bh.lmm("y ~ 1 + (1 | g)", frame), bh.lm("y ~ 1", frame)
    assert_allclose(fit.table["conf_low"], plain.table["conf_low"])
    (note,) = fit.notes
    assert note.code == "boundary" and "(1 | g)" in note.remedy and fit.random["g"][0, 0] < 1e-30
    careful = fit.update(df="kenward-roger")
    assert careful.table["conf_low"][0] < fit.table["conf_low"][0]
    assert "kenward-roger" in note.remedy and "kenward-roger" not in careful.notes[0].remedy
    g, x = np.divmod(np.arange(60), 4)
    data = {"g": g, "x": x, "y": np.sin(g) * (1 + x) + np.take([1, -1, -1, 1], x) * np.cos(g)}
    fit = bh.lmm("y ~ x + (x | g)", data)
    assert fit.components["estimate"][2] == pytest.approx(1)
    assert "`x`" in fit.notes[0].remedy


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x", "no random term"),
        ("y ~ x + (1 | w)", "only one row"),
        ("y ~ x + (1 | one)", "single level"),
        ("y ~ x + (site | g)", "`site` is constant within each group of `g`"),
        ("y ~ x + (arm | g)", r"`arm\[b\]` is constant within"),
        ("y ~ x + (0 + arm | g)", "cannot identify"),
        ("y ~ x + (1 | g) + (1 | site:plot)", "cannot identify"),
        ("y ~ x + (1 | g) + (x | g)", "cannot identify"),
        ("y ~ factor(site) + (1 | site)", "already give each group"),
        ("y ~ x + (one | g)", "never varies"),
        ("y ~ x + (factor(rater) | g)", "240 random effects for 240 rows"),
        ("I(g^2) ~ x + (1 | g)", "no variation within groups"),
        ("y ~ x + (0 | g)", "Nothing is left"),
        ("y ~ x + (1 | log(g))", "must be a column"),
        ("y ~ x:(1 | g)", "stands alone"),
        ("y ~ x + (1 | gg)", "no column `gg`"),
    ],
)
def test_errors_name_their_cause(formula, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.lmm(formula, study().with_columns(one=1))


def test_formulas_keep_their_random_terms():
    fit = bh.lmm("y ~ . + (x || g)", study().select("y", "x", "g"))
    assert fit.formula == "y ~ x + (x || g)" and fit.random["g"][0, 1] == 0
    assert fit.update(". ~ . - (x || g) + (1 | g)").formula == "y ~ x + (1 | g)"
    with pytest.raises(bh.BetahatError, match="only `lmm` fits"):
        bh.lm(fit.formula, study())


@pytest.mark.parametrize("options", [{"profile": True}, {"df": "kenward-roger", "weights": "w"}])
def test_saving_and_pickling(options, tmp_path):
    frame = study()
    fit = bh.lmm("y ~ arm + (1 | site/plot) + (0 + x | rater)", frame, **options)
    fit.save(tmp_path / "fit.json")
    for copy in (bh.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(fit))):
        assert (repr(copy), copy.to_dict()) == (repr(fit), json.loads(json.dumps(fit.to_dict())))
        assert bh.group_effects(copy).table.equals(bh.group_effects(fit).table)
        found, expected = (f.predict(frame, interval="prediction").table for f in (copy, fit))
        assert_allclose(found[:, :4], expected[:, :4], rtol=1e-10)


def test_comparisons_are_by_maximum_likelihood():
    fits = [bh.lmm(formula, study()) for formula in (SLOPES, NESTED)]
    a, b = (fit.update(method="ML") for fit in fits)
    test = bh.compare(*fits)
    assert (test.statistic, test.df) == (pytest.approx(2 * (b.loglik - a.loglik)), 1)
    of_arm = bh.compare(fits[0].update(". ~ . - arm"), fits[0])
    assert [t.notes[-1].code for t in (test, of_arm)] == ["variance_on_boundary", "refitted_by_ml"]
    assert_allclose(sorted(bh.rank(*fits, folds=None).table["aic"]), sorted([a.aic, b.aic]))


@pytest.mark.parametrize("formula", ["y ~ x + (x | site)", "y ~ x + (x | g) + (1 | site)"])
def test_a_refit_is_a_fit_to_the_groups_drawn(formula):
    frame = study()
    fit = bh.lmm(formula, frame, weights="w")
    assert fit.dependence.units == ("site",) and "site" in bh.cv(fit, folds=3).title
    solution = fit.refit.solve(lambda batch: np.take([0.0, 2, 1, 1, 1, 1], batch.column("site")))
    twin = frame.filter(site=1).with_columns(pl.col("g", "site") + 100)
    drawn = bh.lmm(formula, pl.concat([frame.filter(pl.col("site") > 0), twin]), weights="w")
    assert_allclose(solution.beta, drawn.table["estimate"], rtol=1e-5)


def test_crossed_groups_are_validated_on_new_groups_of_both_kinds():
    frame = study().with_columns(half=pl.col("rater") % 2)
    fit = bh.lmm(CROSSED, frame)
    assert "2 folds of g crossed with 2 of rater" in bh.cv(fit, folds=2).title
    errors = [
        bh.score(bh.lmm(CROSSED, frame.filter(half=1 - half)), held.drop("g", "rater")).mse
        * len(held)
        for (half,), held in frame.group_by("half")
    ]
    assert_allclose(bh.cv(fit, folds="half").mse, sum(errors) / len(frame), rtol=1e-5)
    with pytest.raises(bh.BetahatError, match=r"crossed.*parametric"):
        bh.bootstrap(fit)


def test_few_groups_can_be_resampled():
    fit = bh.lmm("y ~ x + (1 | site)", study())
    table = bh.bootstrap(fit, reps=40).table
    assert_allclose(table["std_error"][0], fit.table["std_error"][0], rtol=0.4)
    assert (table["conf_low"] <= fit.table["conf_low"]).all()


def test_fewer_groups_than_folds_are_each_a_fold():
    frame = study()
    fit = bh.lmm("y ~ x + (1 | site)", frame)
    expected = bh.cv(fit, folds="loo").mse
    assert bh.cv(fit).mse == pytest.approx(expected)
    assert expected == pytest.approx(bh.rank(fit, bh.lm("y ~ x", frame)).table["cv_mse"][0])
    with pytest.raises(bh.BetahatError, match="cannot fill 10 folds"):
        bh.cv(fit, group="site")


def test_effects_that_fit_every_row_get_a_note():
    a, b = np.array([0, 0, 1, 1, 2, 2, 3]), np.array([0, 1, 1, 2, 2, 3, 3])
    y = np.take([0, 5, 1, 6], a) + np.take([3, -2, 4, 0], b)
    fit = bh.lmm("y ~ 1 + (1 | a) + (1 | b)", {"y": y, "a": a, "b": b})
    assert fit.sigma < y.std() / 100 and [note.code for note in fit.notes] == ["no_errors"]


def test_a_likelihood_without_limit_is_followed_past_a_lower_maximum(monkeypatch):
    # lmer(y ~ x + f + (x | g) + (x | c)) ends with σ below 0.001 too. There is a maximum at 2.5.
    data = {
        "y": [19.382, 15.017, 7.418, 0.032, 16.298, 13.904, -1.921, 13.569, 11.621, -2.443],
        "x": [5.620, 3.422, 3.397, 4.084, 4.012, 4.847, 1.159, 3.164, 4.479, 3.511],
        "f": list("baacabaaac"),
        "g": [0, 0, 1, 1, 2, 2, 2, 2, 3, 3],
        "c": [2, 2, 1, 0, 2, 1, 0, 1, 1, 0],
    }
    monkeypatch.setattr("betahat.estimators.mixed.search.MOST_STEPS", 40)  # it never arrives
    fit = bh.lmm("y ~ x + f + (x | g) + (x | c)", data)
    assert fit.sigma < 0.05 and fit.notes[0].code == "no_errors"


def test_combinations_are_held_out_by_their_finest_column():
    assert bh.lmm("y ~ x + (1 | arm:rater)", study()).dependence.units == ("rater",)


def test_the_parametric_bootstrap_has_the_models_spread():
    fit = bh.lmm("y ~ x + (1 | g)", study(), weights="w")
    table = bh.bootstrap(fit, method="parametric", reps=600).table
    assert_allclose(table["std_error"], fit.table["std_error"], rtol=0.1)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (0, None),
        (0.5 * pl.col("x") ** 2, "reset"),
        (20 * (pl.int_range(pl.len()) == 7), "outliers"),
        (pl.col("x").exp() * (pl.col("w") * 999).sin(), "breusch_pagan"),
    ],
)
def test_checks_find_what_is_wrong(change, problem):
    frame = study(n=600).with_columns(pl.col("y") + change)
    problems = bh.check(bh.lmm(CROSSED, frame)).problems
    assert problem in problems if problem else not problems


def test_sentences_plots_and_the_report(tmp_path):
    fit = bh.lmm("y ~ x + (x | g)", study())
    assert f"account for {fit.icc:.0%} of the variation" in " ".join(bh.explain(fit).sentences)
    first = bh.plot(fit, "groups").axes[0].lines[-1].get_ydata()
    assert_allclose(sorted(first), sorted(fit.fitted[study()["g"] == 0]))
    slopes = bh.plot(fit, "group_effects").axes[1].lines[0].get_xdata()
    assert_allclose(slopes[::-1], bh.group_effects(fit).table.filter(term="x")["estimate"].sort())
    page = bh.report(fit, tmp_path / "report.html")
    assert "Variance components" in page.html and not page.notes


def test_the_commands(command):
    study().write_csv("study.csv")
    fit = bh.lmm(SLOPES, "study.csv")
    assert command("mixed", "study.csv", SLOPES, "--save", "fit.json")[:2] == (0, f"{fit}\n")
    assert command("anova", "study.csv", SLOPES)[1] == f"{bh.anova(fit)}\n"
    for name, value in (("df", "kenward-roger"), ("method", "ML")):
        expected = bh.anova(fit.update(**{name: value}))
        assert command("anova", "study.csv", SLOPES, f"--{name}", value)[1] == f"{expected}\n"
    assert "for a mixed model" in command("fit", "study.csv", "y ~ x", "--df", "kenward-roger")[2]
    assert command("mixed", "study.csv", SLOPES, "--effects")[1] == f"{bh.group_effects(fit)}\n"
    _, out, _ = command("predict", "fit.json", "--at", "x=1", "arm=a", "g=3", "--json")
    expected = fit.predict({"x": 1, "arm": "a", "g": 3}).table["estimate"][0]
    assert json.loads(out)["table"][0]["estimate"] == pytest.approx(expected)
    assert "takes no --cov" in command("fit", "study.csv", SLOPES, "--cov", "HC3")[2]
