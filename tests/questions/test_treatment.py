import json
import pickle
import re
import warnings

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize
from scipy.special import expit

import betahat as bh
from betahat.estimators.glm import response
from betahat.questions.causal.estimators import Study
from betahat.questions.causal.matching import matching

METHODS = ("regression", "ipw", "aipw", "stratify", "match")


def observed(n=400, seed=0, curved=0.0):
    """The effect is 1 + x. `curved` bends the outcome and the log-odds alike."""
    rng = np.random.default_rng(seed)
    x, z, e = rng.normal(size=(3, n))
    bend = curved * (np.abs(x) - 0.8)
    a = rng.random(n) < expit(-0.3 + 0.6 * x - 0.3 * z + bend)
    y = x + z + a * (1 + x) + 2 * bend + e
    return pl.DataFrame({"y": y, "a": a.astype(int), "x": x, "z": z, "g": np.arange(n) % 40})


def effect(data, method="aipw", formula="y ~ x + z", **options):
    return bh.treatment_effect(formula, data, treatment="a", method=method, **options)


def numbers(result):
    return np.array(result.table.row(0)[1:3])


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
def test_propensities_and_matches_are_those_of_r(marketing):
    data = marketing.with_columns(a=pl.col("newspaper") > 30)
    result = effect(data, "match", "sales ~ TV + radio", estimand="ATT")
    # fitted(glm(a ~ TV + radio, binomial, d))
    assert_allclose(
        result.propensity[:3], [0.7014275250692, 0.2241519757059, 0.3983143376746], 1e-9
    )
    # m <- matchit(a ~ TV + radio, d, replace = TRUE); lm(sales ~ a, d, weights = m$weights)
    assert result.table["estimate"][0] == pytest.approx(1.625301204819)
    assert result.arm_means["FALSE"] == pytest.approx(13.790361445783)
    within = effect(data, None, "sales ~ TV + radio", estimand="ATT", exact="region")
    assert within.table["estimate"][0] == pytest.approx(-0.121686746988)  # and exact = ~region


@pytest.mark.parametrize("cluster", [None, "g"])
@pytest.mark.parametrize("estimand", ["ATE", "ATT"])
@pytest.mark.parametrize("method", METHODS[:3])
def test_errors_are_the_sandwich_of_the_stacked_equations(method, estimand, cluster):
    data = observed()
    y, a = data["y"].to_numpy(), data["a"].to_numpy()
    x = np.array([np.ones(400), data["x"], data["z"]])

    def equations(theta):
        e, m0, m1 = expit(theta[:3] @ x), theta[3:6] @ x, theta[6:9] @ x
        h, tilt = (a, e) if estimand == "ATT" else (1, 1)
        means = [
            w * (y - mean) if method == "ipw" else h * (m - mean) + (method == "aipw") * w * (y - m)
            for w, m, mean in (
                (tilt * (1 - a) / (1 - e), m0, theta[9]),
                (tilt * a / e, m1, theta[10]),
            )
        ]
        return np.vstack([x * (a - e), x * (1 - a) * (y - m0), x * a * (y - m1), *means])

    def total(theta):
        return equations(theta).sum(axis=1)

    theta = optimize.root(total, np.zeros(11), tol=1e-13).x
    jacobian = (
        np.array([total(theta + 1e-6 * d) - total(theta - 1e-6 * d) for d in np.eye(11)]) / 2e-6
    )
    influence = np.diff(np.linalg.solve(jacobian.T, equations(theta))[9:], axis=0)[0]
    if cluster:
        influence = np.bincount(data["g"], influence) * (40 / 39) ** 0.5
    result = effect(data, method, estimand=estimand, cluster=cluster, cov="HC0")
    assert_allclose(numbers(result), [theta[10] - theta[9], np.linalg.norm(influence)], rtol=1e-6)
    assert_allclose(list(result.arm_means.values()), theta[9:], rtol=1e-6)


@pytest.mark.parametrize("on_treated", [False, True])
def test_matching_by_sorting_is_matching_by_search(on_treated):
    rng, n = np.random.default_rng(1), 120
    e, a, cell = rng.integers(8, 56, n) / 64, rng.random(n) < 0.4, rng.integers(3, size=n)
    y = rng.normal(size=n)
    study = Study(y, a, np.log(e / (1 - e)), expit(np.log(e / (1 - e))), on_treated)

    def nearest(allowed):
        gaps = np.where(allowed & (cell == cell[:, None]), np.abs(e - e[:, None]), np.inf)
        ties = gaps == gaps.min(axis=1, keepdims=True)
        return ties / ties.sum(axis=1, keepdims=True)

    matches = nearest(a != a[:, None]) * study.target[:, None]
    effects = ((y - matches @ y) * (2 * a - 1))[study.target]
    own = nearest((a == a[:, None]) & ~np.eye(n, dtype=bool))
    noise = (y - own @ y) ** 2 / (1 + own.max(axis=1))
    uses = matches.sum(axis=0)
    reuse = (uses**2 + 2 * uses * study.target - (matches**2).sum(axis=0)) @ noise
    found = matching(study, cell)
    assert found.means[1] - found.means[0] == pytest.approx(effects.mean())
    assert_allclose(found.weights, study.target + uses)
    assert found.variance == pytest.approx(effects.var() / len(effects) + reuse / len(effects) ** 2)


@pytest.mark.parametrize("estimand", ["ATE", "ATT"])
def test_strata_are_the_propensity_quintiles(estimand):
    data = observed()
    result = effect(data, "stratify", estimand=estimand, strata=5)
    y, a = data["y"].to_numpy(), data["a"].to_numpy() == 1
    strata = np.argsort(result.propensity).reshape(5, -1)
    gaps = [y[rows][a[rows]].mean() - y[rows][~a[rows]].mean() for rows in strata]
    sizes = a[strata].sum(axis=1) if estimand == "ATT" else None
    assert result.table["estimate"][0] == pytest.approx(np.average(gaps, weights=sizes))


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
@pytest.mark.parametrize("estimand", ["ATE", "ATT"])
@pytest.mark.parametrize("method", METHODS)
def test_each_estimator_recovers_the_effect_with_covering_intervals(method, estimand):
    truth = 1 + (observed(400_000).filter(a=1)["x"].mean() if estimand == "ATT" else 0)
    runs = [effect(observed(1000, seed), method, estimand=estimand) for seed in range(200)]
    estimates, errors = np.array([numbers(run) for run in runs]).T
    assert abs(estimates.mean() - truth) < 0.05
    assert errors.mean() == pytest.approx(estimates.std(), rel=0.18)
    assert 0.9 <= np.mean(np.abs(estimates - truth) < 1.96 * errors) < 1


@pytest.mark.parametrize("rare", ["", "+ I(g == 1)", "+ I(g == 0 & a0)"])
def test_starting_from_a_sample_of_the_rows_changes_no_propensity(rare, monkeypatch):
    """The sample has none of the rows with g = 1, and the last term separates some rows."""
    data, formula = observed(40_000).with_columns(a0=pl.col("a") == 0), f"y ~ x + z {rare}"
    monkeypatch.setattr(response, "_FEWEST_ROWS", 2500)
    sampled = effect(data, "ipw", formula, estimand="ATT")
    monkeypatch.setattr(response, "_FEWEST_ROWS", 40_000)
    plain = effect(data, "ipw", formula, estimand="ATT")
    assert_allclose(sampled.propensity, plain.propensity, 1e-9)
    assert_allclose(numbers(sampled), numbers(plain), 1e-6)


def test_a_note_says_when_strata_are_too_coarse():
    data = observed(20_000)
    assert any("within strata" in note for note in effect(data, "stratify", strata=5).notes)
    for fine in (effect(data, "stratify"), effect(data, "stratify", "y ~ I(x > 0)")):
        assert not any("within strata" in note for note in fine.notes)


def test_the_doubly_robust_estimator_survives_either_wrong_model():
    data, right, wrong = observed(40_000, curved=1), "~ x + z + abs(x)", "~ x + z"

    def miss(method, outcome, propensity):
        estimate, error = numbers(effect(data, method, f"y {outcome}", propensity=propensity))
        return abs(estimate - 1) / error

    assert miss("aipw", right, wrong) < 2.5
    assert miss("aipw", wrong, right) < 2.5
    assert miss("regression", wrong, right) > 10
    assert miss("ipw", right, wrong) > 10


@pytest.mark.parametrize("method", METHODS)
def test_rows_keep_the_order_of_the_input_whatever_the_blocks_and_offsets(method, block_rows):
    data = observed()
    plain = effect(data, method)
    block_rows(64)
    odd = data.with_columns(x=pl.col("x") + 1e7, y=pl.col("y") + 1e6, twice=2 * pl.col("z"))
    unused = [odd.head(2).with_columns(z=None), odd.head(3).with_columns(g=-1)]
    odd = pl.concat([*unused, odd.reverse()], how="vertical_relaxed")
    result = effect(odd, method, "y ~ 0 + a * x + z + twice", subset="g >= 0")
    assert_allclose(numbers(result), numbers(plain), rtol=1e-6)
    for name in ("propensity", "weights", "arm"):
        values = getattr(result, name)
        assert np.isnan(values[:5]).all()
        assert_allclose(values[:4:-1], getattr(plain, name), rtol=1e-6, atol=1e-7)
    assert "Dropped 2 of 402 rows" in result.notes[0]


@pytest.mark.parametrize("method", ["regression", "ipw", "stratify", "match"])
@pytest.mark.parametrize("formula", ["y ~ x + z", "y ~ x + factor(g %% 20)"])
def test_the_weights_give_the_estimate_and_the_balance(method, formula):
    data = observed(1000)
    result = effect(data, method, formula)
    frame = data.with_columns(w=result.weights)
    means = (
        frame.group_by("a").agg(pl.col("y", "x").dot("w") / pl.sum("w"), v=pl.var("x")).sort("a")
    )
    assert_allclose(list(result.arm_means.values()), means["y"])
    assert result.balance["smd_after"][0] == pytest.approx(
        means["x"].diff()[1] / means["v"].mean() ** 0.5
    )
    assert abs(result.balance["smd_after"][0]) < 0.1 < result.balance["smd_before"][0]


def test_exact_matching_is_a_comparison_within_cells():
    data = observed().with_columns(h=pl.col("g") % 3, k=pl.col("x") > 0)
    data = data.with_columns(
        h=pl.when((pl.col("g") == 0) & (pl.col("a") == 1)).then(9).otherwise("h")
    )
    with pytest.warns(bh.BetahatWarning, match="no exact match"):
        result = effect(data, None, "y ~ 1", exact=["h", "k"])
    cells = effect(data, "regression", "y ~ factor(h) * k", subset="h < 9")
    assert result.table["estimate"][0] == pytest.approx(cells.table["estimate"][0])
    assert result.table["std_error"][0] == pytest.approx(cells.table["std_error"][0], rel=0.05)
    assert_array_equal(result.weights == 0, data["h"] == 9)


def test_trimming_keeps_the_rows_between_the_bounds():
    data = observed()
    result = effect(data, "regression", trim=0.25)
    inside = np.abs(result.propensity - 0.5) <= 0.25
    assert_allclose(numbers(result), numbers(effect(data.filter(inside), "regression")))
    assert result.n == inside.sum() < 400
    assert_array_equal(result.weights != 0, inside)


def test_naming_the_other_arm_reverses_the_effect():
    data = observed()
    words = data.with_columns(pl.col("a").replace_strict({0: "placebo", 1: "drug"}))
    expected = numbers(effect(data))
    assert_allclose(numbers(effect(words)), expected)
    assert_allclose(numbers(effect(words, treated="placebo")), expected * [-1, 1])
    for treated in (0, "0", False):
        assert_allclose(numbers(effect(data, treated=treated)), expected * [-1, 1])


@pytest.mark.parametrize("method", METHODS)
def test_no_estimate_is_silent_without_overlap(method):
    data, x = observed(), pl.col("x")
    with pytest.raises(bh.BetahatError, match="do not overlap"):
        effect(data.with_columns(a=x > 0), method)
    with pytest.warns(bh.BetahatWarning, match="`x` lies outside its range"):
        effect(data.with_columns(a=x.abs() > 0.7), method, strata=1)
    # One level is never treated, which matters to the effect on all rows alone.
    partly = data.with_columns(a=pl.col("a") * (pl.col("g") > 1), rare=pl.col("g") <= 1)
    if method in ("regression", "aipw"):
        with pytest.raises(bh.BetahatError, match="do not overlap in `rare`"):
            effect(partly, method, "y ~ x + rare")
    else:
        with pytest.warns(bh.BetahatWarning, match="20 of 400 rows had almost no chance"):
            effect(partly, method, "y ~ x + rare")
    assert effect(partly, method, "y ~ x + rare", trim=0.01).n == 380
    on_treated = effect(partly, method, "y ~ x + rare", estimand="ATT")
    if method in ("ipw", "match"):  # in the others, those rows still shape the model or the strata
        without = effect(partly, method, "y ~ x", estimand="ATT", subset="!rare")
        assert_allclose(
            numbers(on_treated), numbers(without), rtol=0.02 if method == "match" else 1e-6
        )


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x", {"treatment": "g"}, "must have two values, and in the rows used it has 40"),
        ("y ~ x", {"subset": "a == 1"}, "must have two values"),
        ("y ~ x", {"treated": "yes"}, "never 'yes'"),
        ("y ~ x", {"propensity": "x + y"}, "cannot depend on the outcome"),
        ("y ~ x", {"propensity": "x + abs(y)"}, "cannot depend on the outcome"),
        ("y ~ x", {"propensity": "z ~ x"}, "is the chance of `a`"),
        ("y ~ x", {"cluster": "g", "subset": "a == 0 | g == 3"}, "'1' lies in one cluster"),
        ("a ~ x", {}, "not an outcome"),
        ("y ~ I(a * x)", {}, "cannot depend on the treatment"),
        ("y ~ x + offset(z)", {}, "no offset"),
        ("y ~ x", {"trim": 0.6}, "below 0.5"),
        ("y ~ x", {"trim": (0.98, 0.99)}, "smaller `trim`"),
        ("y ~ x", {"method": "ipw", "exact": "g"}, "goes with"),
        ("y ~ x", {"method": "stratify", "strata": 200}, "fewer `strata`"),
        ("y ~ x", {"cluster": "g", "subset": "g == 3"}, "one cluster"),
    ],
)
def test_mistakes_are_named(formula, options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.treatment_effect(formula, observed(), **{"treatment": "a"} | options)


def test_the_result_pickles_and_the_command_agrees(command):
    data = observed()
    data.write_parquet("study.parquet")
    result = pickle.loads(pickle.dumps(effect(data, "ipw", "y ~ .", cluster="g", trim=0.2)))
    options = ("--treatment", "a", "--method", "ipw", "--cluster", "g", "--trim", 0.2, "--json")
    status, printed, _ = command("effect", "study.parquet", "y ~ x + z", *options)
    assert status == 0
    assert json.loads(printed) == result.to_dict()
    assert "Effect of a (1 against 0) on y" in repr(result)
    assert re.search(r"with a = 1 \(.*\) minus that with a = 0", repr(result))


def test_matching_on_categories_has_the_error_of_a_comparison_within_cells():
    """Matches are then exact whatever the propensity's coefficients, so it needs no correction."""
    data = observed(2000).with_columns(pl.col("x").round().clip(-1, 1), pl.col("z").sign())
    data = data.with_columns(y=pl.col("y") + 9 * pl.col("x") * pl.col("z") + 5 * pl.col("x") ** 2)
    for estimand in ("ATE", "ATT"):
        exact = effect(data, "match", "y ~ 1", exact=["x", "z"], estimand=estimand)
        assert_allclose(numbers(effect(data, "match", estimand=estimand)), numbers(exact), 0.01)


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
def test_clustered_matching_errors_survive_an_outcome_that_swings_with_the_propensity():
    def run(seed):
        rng, g = np.random.default_rng(seed), np.arange(1000) % 50
        (x, e), a = rng.normal(size=(2, 1000)), (rng.random(50) < 0.5)[g]
        y = 5 * np.sin(3 * x) + rng.normal(size=50)[g] + e
        return numbers(effect({"y": y, "x": x, "a": a, "g": g}, "match", "y ~ x", cluster="g"))

    estimates, errors = np.array([run(seed) for seed in range(100)]).T
    assert errors.mean() == pytest.approx(estimates.std(), rel=0.18)


def test_few_clusters_are_pointed_out():
    assert not any("clusters" in note for note in effect(observed(), cluster="g", cov="HC0").notes)
    few = effect(observed(), cluster="g", subset="g < 12", cov="HC0")
    assert any("only 12 clusters" in note for note in few.notes)


def test_strata_allow_for_a_few_treated_rows_that_vary_more_than_the_controls():
    """Most of them are alone in their strata, where the controls say nothing of their spread."""
    found = []
    for seed in range(100):
        rng = np.random.default_rng(seed)
        (x, z, e), a = rng.normal(size=(3, 300)), np.arange(300) < 15
        with warnings.catch_warnings(action="ignore", category=bh.BetahatWarning):
            found.append(
                numbers(effect({"y": e * (1 + 9 * a), "a": a, "x": x, "z": z}, "stratify"))
            )
    estimates, errors = np.array(found).T
    assert np.mean(errors**2) ** 0.5 == pytest.approx(estimates.std(), rel=0.2)


def relabelled(treated, control):
    data = observed(100)
    return data.with_columns(a=pl.Series([treated if a else control for a in data["a"]]))


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
@pytest.mark.parametrize(
    ("treated", "control"),
    [
        ("treated", "untreated"),
        ("Aspirin", "PLACEBO"),
        ("aspirin", "no_aspirin"),
        ("insured", "uninsured"),
        ("current", "Non-smoker"),
        ("CBT", "usual care"),
        ("birth control", "none"),
        ("drug", "other"),
        ("Aspirin", "ControlGroup"),
        ("aspirin", "control1"),
        ("Coaching", "UsualCare"),
        ("No-till", "ctrl"),
        ("standard dose", "placebo"),
        ("control", "no control"),
        ("KO", "WT"),
        ("10 mg", "0 mg"),
        ("Y", "N"),
        (1, -1),
        (0.5, 0.0),
    ],
)
def test_the_labels_show_which_arm_is_treated(treated, control):
    expected = numbers(effect(observed(100), estimand="ATT"))
    assert_allclose(numbers(effect(relabelled(treated, control), estimand="ATT")), expected)


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
@pytest.mark.parametrize("labels", [("B", "A"), (2, 1), ("M", "F"), ("drug B", "drug A")])
def test_an_effect_on_the_treated_is_not_guessed(labels):
    assert effect(relabelled(*labels)).treated == str(labels[0])
    with pytest.raises(bh.BetahatError, match="do not say which rows are treated"):
        effect(relabelled(*labels), estimand="ATT")


@pytest.mark.parametrize("method", METHODS[:3])
def test_without_covariates_the_error_is_welchs(method):
    data = pl.DataFrame({"y": [1.0, 2, 3, 4, 5, 4, 6, 8, 10, 12], "a": [0] * 5 + [1] * 5})
    row = effect(data, method, "y ~ 1").table.row(0, named=True)
    assert row["std_error"] == pytest.approx((2.5 / 5 + 10 / 5) ** 0.5)
    assert row["conf_high"] == pytest.approx(5 + 2.306004135 * row["std_error"])  # qt(0.975, 8)


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
@pytest.mark.parametrize("method", METHODS)
def test_intervals_cover_with_few_treated_rows(method):
    rng, covered = np.random.default_rng(0), []
    for _ in range(150):
        x, z, e = rng.normal(size=(3, 300))
        a = rng.random(300) < expit(0.7 * x + 0.35 * z - 2.9)
        table = effect({"y": x + z + e, "a": a, "x": x, "z": z}, method).table
        covered.append(table["p_value"][0] > 0.05)
    assert np.mean(covered) > 0.91


def test_strata_leave_no_bias_that_the_interval_misses():
    data = observed(100_000).with_columns(y=pl.col("y") + 4 * pl.col("x"))
    default, coarse = (effect(data, "stratify", strata=count).table for count in (None, 5))
    assert abs(default["estimate"][0] - 1) < 0.05 < abs(coarse["estimate"][0] - 1)
    for table in (default, coarse):
        assert table["conf_low"][0] < 1 < table["conf_high"][0]


def test_a_level_with_one_treated_row_gives_no_error():
    data = observed().with_columns(rare=pl.col("g") == 0)
    data = data.with_columns(a=pl.when("rare").then(pl.int_range(400) == 0).otherwise("a"))
    with pytest.warns(bh.BetahatWarning, match="no standard error"):
        estimate, error = numbers(effect(data, "regression", "y ~ x + rare"))
    assert np.isfinite(estimate) and np.isnan(error)
