import json
import pickle

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from toy import expectile

import betahat as bh
from betahat.design.rows import Rows
from betahat.diagnostics import residuals

FORMULA = "sales ~ TV + radio + region"


def findings(fit, **options):
    return {row["check"]: row for row in bh.check(fit, **options).table.to_dicts()}


def verdicts(fit):
    return {name: row["verdict"] for name, row in findings(fit).items()}


def numbers(fit):
    return bh.check(fit).table.select("statistic", "p_value").to_numpy()


def sound(n=300, seed=0):
    x, z, e = np.random.default_rng(seed).normal(size=(3, n))
    columns = {"x": x, "z": z, "e": e, "y": 2 * x + z + e, "g": np.arange(n) % 20}
    return pl.DataFrame(columns).with_row_index("t")


# R: resettest(m), bptest(m), dwtest(m), shapiro.test(resid(m)), outlierTest(m)
@pytest.mark.parametrize(
    ("n", "statistics", "p_values"),
    [
        (
            40,
            [3.913139164, 9.313332523, 1.483520134, 0.9778154373, -2.738309418],
            [0.0298520005, 0.05372743347, 0.03989828319, 0.6088909821, 0.3902854246],
        ),
        (
            200,
            [20.60563939, 9.803317401, 1.97542068, 0.9922407563, -3.469387429],
            [7.746884949e-09, 0.04387435697, 0.429211485, 0.3681851329, 0.1285364969],
        ),
    ],
)
def test_checks_match_r(marketing, n, statistics, p_values):
    assert_allclose(numbers(bh.lm(FORMULA, marketing.head(n)))[:5].T, [statistics, p_values], 1e-6)


def test_reset_uses_the_fits_covariance(marketing):
    # R: waldtest(m, update(m, ~ . + I(f^2) + I(f^3)), vcov = vcovHC)
    assert_allclose(numbers(bh.lm(FORMULA, marketing, cov="HC3"))[0, 0], 27.44741548, 1e-8)


@pytest.mark.parametrize("options", [{}, {"weights": "exp(x)"}, {"cov": "CR2", "cluster": "g"}])
def test_blocks_streams_and_units_change_nothing(options, block_rows, streamed, monkeypatch):
    monkeypatch.setattr(residuals, "SAMPLE_ROWS", 200)
    data, options = sound(400), options | {"subset": "t < 100 | t > 170"}
    expected = numbers(bh.lm("y ~ x + z + factor(g)", data, **options))
    block_rows(32)
    for source in (data, streamed(data)):
        fit = bh.lm("I(y * 1e60 + 1e66) ~ x + I(z + 1e6) + factor(g)", source, **options)
        assert_allclose(numbers(fit), expected, 1e-6)


def test_a_large_fit_is_sampled_for_normality_and_says_so():
    fit = bh.lm("y ~ x + z", sound(40_000))
    assert "5,000 of the 40,000 rows" in bh.check(fit).notes[0]
    first, again, other = (findings(fit, seed=seed)["shapiro_wilk"] for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("n", [30, 300])
def test_sound_models_rarely_raise_an_alarm(n):
    alarms = [bool(bh.check(bh.lm("y ~ x + z", sound(n, seed))).problems) for seed in range(150)]
    assert np.mean(alarms) < 0.09


def test_slight_departures_in_many_rows_are_minor():
    x, e = pl.col("x"), pl.col("e")
    data = sound(100_000).with_columns(y=x + 0.02 * x**2 + (e + 0.03 * e.shift(1)) * (1 + 0.03 * x))
    found = verdicts(bh.lm("y ~ x", data))
    assert {found[name] for name in ("reset", "breusch_pagan", "durbin_watson")} == {"minor"}
    assert "problem" not in found.values()


@pytest.mark.parametrize("term", ["x:z", "I(x^2)"])
def test_advice_on_curvature_names_the_term_that_mends_it(term):
    data = sound().with_columns(y=pl.col("y") + pl.col("x") * pl.col("z" if ":" in term else "x"))
    fit = bh.lm("y ~ x + z", data)
    assert f'fit.update(". ~ . + {term}")' in findings(fit)["reset"]["advice"]
    assert not bh.check(fit.update(f". ~ . + {term}")).problems


def test_unequal_variance_and_its_remedies():
    data = sound().with_columns(y=pl.col("x") + pl.col("e") * (pl.col("z") / 2).exp())
    fit = bh.lm("y ~ x + z", data)
    assert verdicts(fit)["breusch_pagan"] == "problem"
    assert verdicts(fit.update(cov="HC3"))["breusch_pagan"] == "handled"
    assert verdicts(fit.update(weights="exp(-z)"))["breusch_pagan"] == "ok"


def test_serial_correlation_and_its_remedies():
    e = sound()["e"].ewm_mean(alpha=0.3, adjust=False)
    data = sound().with_columns(y=pl.col("x") + e)
    plain = findings(bh.lm("y ~ x", data))["durbin_watson"]
    robust = findings(bh.lm("y ~ x", data.sort("z"), cov="HAC", time="t"))["durbin_watson"]
    assert (plain["verdict"], robust["verdict"]) == ("minor", "handled")
    assert robust["statistic"] == pytest.approx(plain["statistic"])
    assert verdicts(bh.gls("y ~ x", data, correlation="ar1", time="t"))["durbin_watson"] == "ok"


def test_an_outlier_is_named_by_its_row_in_the_input():
    data = sound()
    data = data.with_columns(
        data["y"].clone().scatter([3, 99], [None, 400.0]), x=data["x"].clone().scatter(99, 6)
    )
    found = findings(bh.lm("y ~ x + z", data))
    assert found["outliers"]["advice"].startswith("Row 100 lies far above")
    assert found["influence"]["advice"].startswith("Row 100 alone")


def test_collinearity_spares_powers():
    data = sound().with_columns(near=pl.col("z") + 0.1 * pl.col("t").sin(), far=pl.col("x") + 50)
    assert "`z` and `near`" in findings(bh.lm("y ~ x + z + near", data))["collinearity"]["advice"]
    assert verdicts(bh.lm("y ~ far + I(far^2) + z", data))["collinearity"] == "ok"


@pytest.mark.parametrize("formula", ["y ~ 1", "y ~ factor(g)", "y ~ 0 + factor(g)", "y ~ I(x > 0)"])
def test_group_means_have_no_curve_to_test(formula):
    assert verdicts(bh.lm(formula, sound()))["reset"] == "untested"


def test_variance_is_tested_against_a_constant_even_without_an_intercept():
    fit = bh.lm("y ~ 0 + x + z", sound())
    auxiliary = bh.lm("u ~ x + z", sound().with_columns(u=fit.residuals**2))
    assert findings(fit)["breusch_pagan"]["statistic"] == pytest.approx(300 * auxiliary.r2)


def test_influence_matches_r(marketing):
    # R: hatvalues, rstandard, rstudent, cooks.distance, dffits and dfbetas, at row 3
    result = bh.influence(bh.lm("sales ~ TV + radio", marketing, weights="1/TV"))
    expected = [0.009114789419, -0.03133872204, -0.03125915886, 3.011373355e-06, -0.002998050433]
    assert_allclose(result.table.row(2), expected, 1e-8)
    assert_allclose(result.dfbetas[2], [0.0003808674953, -0.002745811377, 0.0004244285784], 1e-8)


def test_influence_is_what_leaving_the_row_out_does(block_rows):
    block_rows(32)
    fit = bh.lm("y ~ I(x + 100) + factor(g) + offset(z)", sound(), subset="t > 40")
    without, result = fit.update(subset="t > 40 & t != 77"), bh.influence(fit, dfbetas=True)
    change = fit.table["estimate"] - without.table["estimate"]
    expected = change / fit.table["std_error"] * fit.sigma / without.sigma
    assert_allclose(result.dfbetas[77], expected, 1e-7, 1e-10)
    assert_allclose(result.table[:, 5:], result.dfbetas)
    assert np.isnan(result.table[:41].to_numpy()).all()
    order = np.argsort(-result.table["cooks_d"].to_numpy())[:10] + 1
    assert result.largest["row"].to_list() == order.tolist()


def test_leverage_one_and_aliased_columns():
    with pytest.warns(bh.BetahatWarning):
        fit = bh.lm("y ~ x + I(2 * x) + I(t == 4)", sound())
    result = bh.influence(fit)
    assert_allclose(result.table.row(4), [1, *[np.nan] * 4])
    assert np.isnan(result.dfbetas[0]).tolist() == [False, False, True, False]
    assert "Leverage is 1 in row 5" in result.notes[0]
    assert np.isnan(bh.vif(fit).table["vif"][1])
    assert np.isfinite(numbers(fit)[:5]).all()


def test_influence_streams_to_a_file(streamed, tmp_path):
    result = bh.influence(bh.lm("y ~ x", streamed(sound())), keep="t", output=tmp_path / "out.csv")
    expected = bh.influence(bh.lm("y ~ x", sound()), keep="t")
    assert_allclose(pl.read_csv(tmp_path / "out.csv"), expected.table, 1e-9)
    assert_allclose(result.largest, expected.largest, 1e-9)


@pytest.mark.parametrize("region", ["region", 'C(region, ref="North")', "0 + region"])
def test_generalised_vif_ignores_the_coding(marketing, region, tmp_path):
    bh.lm(f"sales ~ TV + radio + {region}", marketing).save(tmp_path / "fit.json")
    table = bh.vif(bh.load(tmp_path / "fit.json")).table
    assert_allclose(table["vif"], [1.0536809, 1.049034115, 1.011193885], 1e-8)  # R: car::vif
    assert table["df"].to_list() == [1, 1, marketing["region"].n_unique() - 1]


def test_condition_number_is_that_of_the_correlations(marketing):
    correlations = np.corrcoef(marketing.select("TV", "radio", "newspaper").to_numpy().T)
    result = bh.vif(bh.lm("sales ~ TV + radio + newspaper", marketing))
    assert result.condition_number == pytest.approx(np.linalg.cond(correlations) ** 0.5)


@pytest.mark.parametrize("function", ["check", "influence", "vif"])
def test_results_are_plain_data_and_pickle(marketing, function):
    result = getattr(bh, function)(bh.lm(FORMULA, marketing))
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["table"]
    assert repr(pickle.loads(pickle.dumps(result))) == repr(result)


def test_refusals(tmp_path):
    data = sound()
    bh.lm("y ~ x", data).save(tmp_path / "fit.json")
    with pytest.warns(bh.BetahatWarning):
        perfect = bh.lm("I(2 * x) ~ x", data)
    instrumented = bh.iv("e ~ y", data, endogenous=["y"], instruments=["x"])
    for function, fit, message in [
        (bh.check, bh.load(tmp_path / "fit.json"), "needs the data"),
        (bh.check, perfect, "perfect"),
        (bh.check, bh.lm("y ~ x", data.head(4)), "too few residual"),
        (bh.check, data, "takes a fit"),
        (bh.influence, instrumented, "least-squares fit"),
        (bh.influence, bh.gls("y ~ x", data, correlation="ar1", time="t"), "correlated"),
        (bh.vif, bh.lm("y ~ 1", data), "no terms"),
    ]:
        with pytest.raises(bh.BetahatError, match=message):
            function(fit)
    assert "perfect" in bh.influence(perfect).notes[0]


def test_commands(command):
    model = "example:marketing", FORMULA
    assert "TV:radio" in command("check", *model)[1]
    assert json.loads(command("check", *model, "--vif", "--json")[1])["condition_number"] > 1
    assert "M143" in command("influence", *model, "--keep", "market")[1]
    assert command("influence", *model, "--dfbetas", "-o", "out.csv")[0] == 0
    assert pl.read_csv("out.csv")["dfbetas[TV]"].len() == 200


def test_clusters_handle_only_the_correlation_within_them():
    effects = np.random.default_rng(1).normal(size=20).repeat(15)
    panel = sound().with_columns(y=pl.col("y") + effects, firm=pl.col("t") // 15)
    panel = panel.with_columns(year=pl.col("t") % 15)
    found = [
        verdicts(bh.lm("y ~ x + z", panel, cluster=cluster))["durbin_watson"]
        for cluster in ("firm", "year", ["year", "firm"])
    ]
    assert found == ["handled", "minor", "handled"]


@pytest.mark.parametrize("weights", [None, "exp(x)"])
def test_the_checks_share_one_pass(weights, monkeypatch):
    fit, passes, reduce = (
        bh.lm("y ~ x + z", sound(40_000).sort("x"), weights=weights),
        [],
        Rows.reduce,
    )
    monkeypatch.setattr(Rows, "reduce", lambda *given: passes.append(1) or reduce(*given))
    bh.check(fit)
    assert len(passes) == 1


def advice(fit):
    return " ".join(bh.check(fit).table["advice"])


@pytest.mark.parametrize(("n", "group"), [(300, None), (300, "g"), (6000, "g")])
def test_a_fits_time_orders_the_checks(n, group, block_rows):
    e = sound(n)["e"].to_numpy().copy()
    for i in range(2, n):
        e[i] += 0.3 * e[i - 1] + 0.6 * e[i - 2]
    data = sound(n).with_columns(y=e, g=pl.col("t") // 50)
    data = data.with_columns(pl.col("t") % 50) if group else data
    block_rows(128)
    ordered, shuffled = (
        numbers(bh.gls("y ~ x", rows, correlation="ar1", time="t", group=group))
        for rows in (data, data.sample(fraction=1, shuffle=True, seed=1))
    )
    assert_allclose(shuffled, ordered, 1e-4, 1e-9)


def test_a_panels_series_order_the_checks_under_driscoll_kraay_errors():
    data = sound(300).with_columns(g=pl.col("t") // 50, t=pl.col("t") % 50, y="e")
    ordered, shuffled = (
        numbers(bh.lm("y ~ x", rows, cov="DK", time="t", group="g"))
        for rows in (data, data.sample(fraction=1, shuffle=True, seed=1))
    )
    assert_allclose(shuffled, ordered, 1e-8, 1e-9)


def test_correlation_left_in_a_stated_order_is_a_problem_that_the_advice_handles():
    e = sound(600)["e"].rolling_sum(2, min_samples=1).rolling_sum(2, min_samples=1)
    fit = bh.gls("y ~ x", sound(600).with_columns(y=e), correlation="ar1", time="t")
    found = findings(fit)["durbin_watson"]
    assert found["verdict"] == "problem"
    assert 'fit.update(cov="HAC")' in found["advice"]
    assert verdicts(fit.update(cov="HAC"))["durbin_watson"] == "handled"


def test_a_log_is_advised_only_where_it_helps():
    x, z, e = pl.col("x"), pl.col("z"), pl.col("e")

    def fit(y):
        return bh.lm("y ~ x + z", sound(600).with_columns(y=y))

    grows = fit((x / 2 + e / 2).exp())
    assert 'fit.update("log(y) ~ .")' in advice(grows)
    assert not bh.check(grows.update("log(y) ~ .")).problems
    for other in (
        100 + x - (e / 1.5).exp(),  # skewed to the left
        (x + e > 1).cast(float),
        (x + e > 1) + 1.0,
        x + e.exp(),  # sometimes negative
        100 + 5 * x + e * (z / 2).exp(),  # a spread that has nothing to do with the mean
        20 + 3 * x + e**3 / 9,  # long tails on both sides
    ):
        assert bh.check(fit(other)).problems
        assert "log" not in advice(fit(other))
    assert "power" not in advice(fit(100 + 5 * x + e * (z / 2).exp()))
    assert 'family="binomial"' in advice(fit((x + e > 1).cast(float)))


def test_a_power_of_the_mean_is_advised_where_it_fits():
    mean = 10 + 9 * pl.col("x").tanh()
    data = sound(600).with_columns(m=mean, y=mean + pl.col("e") * mean / 2)
    assert 'variance="power"' in advice(bh.lm("y ~ m", data))


def test_a_cubic_is_named_where_no_square_helps():
    data = sound().with_columns(x=np.linspace(-2, 2, 300))
    fit = bh.lm("y ~ x", data.with_columns(y=pl.col("x") ** 3 + pl.col("e")))
    assert "I(x^2) + I(x^3)" in advice(fit)


def test_overlap_with_fixed_effects_is_named_and_not_shrunk():
    fit = bh.lm("y ~ size + factor(g)", sound().with_columns(size=pl.col("g") + pl.col("x") / 2))
    for said in (advice(fit), bh.vif(fit).notes[0]):
        assert "within the levels of `factor(g)`" in said
        assert "ridge" not in said


def test_findings_keep_code_out_of_their_text():
    data = sound().with_columns(y=pl.col("x") + pl.col("e") * (pl.col("z") / 2).exp())
    found = bh.check(bh.lm("y ~ x + z", data)).findings[1]
    assert "HC3" not in found.text
    assert (found.remedy, found.remedy.typed) == ('Use fit.update(cov="HC3").', "Use --cov HC3.")


@pytest.mark.parametrize("formula", ["y ~ x + z", "y ~ 0 + x + z"])
def test_scores_alone_give_reset_as_a_robust_score_test(formula):
    data = sound().with_columns(y=pl.col("y") + pl.col("x") ** 2)
    toy = expectile(formula, data, tau=0.8)
    data = data.with_columns(f=toy.fitted, w=np.where(toy.residuals > 0, 0.8, 0.2))
    added = [bh.lm(f"I(f^{k}){formula[1:]}", data, weights="w").residuals for k in (2, 3)]
    scores = added * (data["w"].to_numpy() * toy.residuals)
    total, found = scores.sum(axis=1), findings(toy)["reset"]
    assert_allclose(found["statistic"], total @ np.linalg.solve(scores @ scores.T, total))
    assert found["verdict"] == "problem"


def test_other_kinds_of_fit_get_their_own_checks_or_a_refusal():
    instrumented = bh.iv("e ~ y", sound(), endogenous=["y"], instruments=["x"])
    assert list(verdicts(instrumented)) == ["weak_instruments", "sargan", "collinearity"]
    toy = expectile("y ~ x + z", sound(), tau=0.8)
    assert verdicts(toy) == {"reset": "ok", "collinearity": "ok"}
    with pytest.raises(bh.BetahatError, match="needs a least-squares fit"):
        bh.influence(toy)
    last = sound().with_columns(w=np.where(toy.residuals > 0, 0.8, 0.2))
    r2 = bh.lm("x ~ z", last, weights="w").r2
    assert_allclose(bh.vif(toy).table["vif"], 1 / (1 - r2))
