import json
import pickle

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import betahat as bh
from betahat.inference.resampling import pairs, schemes
from betahat.inference.resampling.units import draw_counts, pieces

METHODS = ("pairs", "residual", "wild")
INTERVALS = ("percentile", "bca", "studentized")


@pytest.fixture(scope="module")
def fit(marketing):
    return bh.lm("sales ~ TV + radio", marketing)


def panel(groups=40, size=5, seed=0):
    rng = np.random.default_rng(seed)
    g = rng.permutation(np.arange(groups).repeat(size))
    x, e = rng.normal(size=(2, len(g))) + rng.normal(size=(2, groups))[:, g]
    return pl.DataFrame({"y": 1 + x + e, "x": x, "g": g, "w": rng.uniform(0.5, 2, len(g))})


def first_counts(reps, units):
    """The counts of the first batch under the default seed."""
    return draw_counts(np.random.default_rng([0, 0]), reps, units).astype(float)


@pytest.mark.parametrize(
    ("method", "expected"),
    [  # sqrt(diag(vcovBS(lm(sales ~ TV + radio, d), R = 20000, type = ...)))
        ("pairs", [0.26084, 0.0016233, 0.0079317]),
        ("residual", [0.25694, 0.0013135, 0.0067995]),
        ("wild", [0.25450, 0.0016340, 0.0079084]),
    ],
)
def test_standard_errors_are_those_of_r(fit, method, expected):
    result = bh.bootstrap(fit, reps=20_000, method=method)
    assert_allclose(result.table["std_error"], expected, rtol=0.025)
    assert_array_equal(result.table["estimate"], fit.table["estimate"])
    assert result.notes == ()


@pytest.mark.parametrize("cluster", [None, "g"])
@pytest.mark.parametrize("route", ["table", "pieces", "solver"])
def test_pairs_are_weighted_refits_and_studentize_by_their_own_errors(monkeypatch, cluster, route):
    data, reps = panel(), 99
    monkeypatch.setattr(pieces, "__defaults__", (64,))
    if route == "pieces":
        monkeypatch.setattr(pairs, "MOST_CELLS", 1)
    elif route == "solver":
        monkeypatch.setattr(pairs, "_MOST_MULTIPLIED", 0)
    fit = bh.lm("y ~ x", data, weights="w", cluster=cluster)
    result = bh.bootstrap(fit, reps=reps, interval="studentized", level=0.8)
    unit = data["g"].to_numpy() if cluster else np.arange(200)
    rows = (
        np.column_stack([np.ones(200), data["x"], data["y"]]) * data.select("w").to_numpy() ** 0.5
    )
    x, y = rows[:, :2], rows[:, 2]

    def refit(counts):
        inverse = np.linalg.inv(x.T * counts[unit] @ x)
        beta = inverse @ (x.T * counts[unit] @ y)
        influence = np.array([np.bincount(unit, each * (y - x @ beta)) for each in inverse @ x.T])
        return beta, np.sqrt(influence**2 @ counts)

    beta, std_error = refit(np.ones(unit.max() + 1))
    draws, errors = np.array([refit(c) for c in first_counts(reps, unit.max() + 1)]).swapaxes(0, 1)
    assert_allclose(result.draws, draws, rtol=1e-9)
    pivots = np.sort((draws - beta) / errors, axis=0)
    assert_allclose(result.table["conf_low"], beta - pivots[89] * std_error, rtol=1e-8)
    assert_allclose(result.table["conf_high"], beta - pivots[9] * std_error, rtol=1e-8)


def test_counts_are_multinomial_across_segments(monkeypatch):
    monkeypatch.setattr("betahat.inference.resampling.units._SEGMENT", 4)
    counts = first_counts(20_000, 10)
    assert (counts.sum(axis=1) == 10).all()
    assert_allclose(counts.mean(axis=0), 1, atol=0.03)
    assert_allclose(np.cov(counts.T), np.eye(10) - 0.1, atol=0.04)


@pytest.mark.parametrize("method", METHODS)
def test_clusters_are_resampled_whole(method):
    data = panel(groups=150)
    clustered = bh.lm("y ~ x", data, cluster="g")
    errors = bh.bootstrap(clustered, method=method).table["std_error"]
    assert_allclose(errors, clustered.table["std_error"], rtol=0.15)
    assert errors[0] > 1.4 * bh.lm("y ~ x", data).table["std_error"][0]


def test_gls_resamples_its_groups():
    fit = bh.gls("y ~ x", panel(groups=150), correlation="exchangeable", group="g", cov="CR1")
    result = bh.bootstrap(fit)
    assert result.cluster == "g"
    assert_allclose(result.table["std_error"], fit.table["std_error"], rtol=0.07)


def test_few_clusters_take_six_weights():
    result = bh.bootstrap(bh.lm("y ~ x", panel(groups=4), cov="CR1", cluster="g"), method="wild")
    assert len(np.unique(result.draws[:, 1].round(10))) > 2**4
    assert result.interval == "studentized" and "with the null imposed" in result.title


def test_the_restricted_test_is_that_of_refitting_under_the_null():
    data, reps = panel(groups=7), 99
    fit = bh.lm("y ~ x", data, cluster="g")
    table = bh.bootstrap(fit, method="wild", interval="studentized", reps=reps, level=0.8).table
    signs = np.random.default_rng([0, 0]).choice(schemes._WEBB, (reps, 7))

    def p_value(null):
        def t(y):
            refit = bh.lm("y ~ x", data.with_columns(y=y), cluster="g", cov="CR1").table
            return abs(refit["estimate"][1] - null) / refit["std_error"][1]

        restricted = bh.lm(f"y ~ 1 + offset({null} * x)", data)
        drawn = (restricted.fitted + restricted.residuals * v[data["g"]] for v in signs)
        own = t(data["y"]) * (1 - 1e-9)
        return (sum(t(y) >= own for y in drawn) + 1) / (reps + 1)

    high = table["conf_high"][1]
    assert table["p_value"][1] == p_value(0)
    assert p_value(high - 1e-5) > 0.2 >= p_value(high + 1e-5)


def test_with_few_clusters_the_default_contains_the_interval_of_cr2():
    fit = bh.lm("y ~ x", panel(groups=6), cluster="g", cov="CR2")
    table = bh.bootstrap(fit, method="wild").table
    assert (table["conf_low"] <= fit.table["conf_low"]).all()
    assert (table["conf_high"] >= fit.table["conf_high"]).all()


def test_refitting_draws_what_the_shortcut_draws():
    fit = bh.lm("y ~ x", panel(), weights="w", cluster="g", subset="w < 1.9")
    codes = fit.rows.gather(lambda batch: fit.rows.group_codes(batch, "g"))
    moves = schemes.Refitting(fit, codes, 40)(np.random.default_rng([0, 0]), 20, False).moves
    assert_allclose(moves + fit.table["estimate"].to_numpy(), bh.bootstrap(fit, reps=20).draws)


def test_bca_is_that_of_scipy_for_a_skewed_mean():
    y = np.random.default_rng(1).lognormal(size=40)
    table = bh.bootstrap(bh.lm("y ~ 1", {"y": y}), reps=40_000, interval="bca").table
    expected = stats.bootstrap((y,), np.mean, n_resamples=40_000, random_state=0)
    assert_allclose(table.row(0)[-2:], expected.confidence_interval, rtol=0.01)


@pytest.mark.parametrize("interval", INTERVALS)
def test_the_interval_ends_at_zero_at_the_level_of_the_p_value(interval):
    fit = bh.lm("y ~ 1", {"y": np.random.default_rng(1).lognormal(size=40) - 1.1})
    table = bh.bootstrap(fit, interval=interval).table
    ends = bh.bootstrap(fit, interval=interval, level=1 - table["p_value"][0]).table.row(0)[-2:]
    assert np.abs(ends).min() < 0.02 * table["std_error"][0]


@pytest.mark.parametrize(("method", "interval"), list(zip(METHODS, INTERVALS[::-1], strict=True)))
def test_intervals_cover(method, interval):
    rng, covered = np.random.default_rng(2), 0
    for seed in range(150):
        x, e = rng.normal(size=(2, 80))
        fit = bh.lm("y ~ x", {"x": x, "y": x + e * (1 if method == "residual" else 1 + abs(x))})
        result = bh.bootstrap(fit, reps=127, method=method, interval=interval, seed=seed)
        covered += result.table["conf_low"][1] < 1 < result.table["conf_high"][1]
    assert 0.88 <= covered / 150 <= 0.99


@pytest.mark.parametrize("levels", [3, 20, 50])
def test_replicates_without_a_rare_level_are_counted(levels):
    rng = np.random.default_rng(3)
    g = np.append(np.arange(599) % (levels - 1), levels - 1)
    data = {"g": g, "x": rng.normal(size=600), "y": rng.normal(size=600)}
    reps = 128 if levels < 40 else 30
    result = bh.bootstrap(bh.lm("y ~ x + factor(g)", data), reps=reps)
    absent = first_counts(reps, 600)[:, -1] == 0
    assert_array_equal(np.isnan(result.draws[:, -1]), absent)
    assert result.failed == {f"factor(g)[{levels - 1}]": absent.sum()}
    assert "could not estimate" in result.notes[0]
    assert np.isnan(result.table["std_error"].to_numpy()).nonzero()[0].tolist() == [levels]


@pytest.mark.parametrize("method", METHODS)
def test_offsets_aliasing_and_missing_rows_change_nothing(method):
    data = panel()
    plain = bh.bootstrap(bh.lm("y ~ x", data), method=method, interval="bca", reps=400).table
    odd = data.with_columns(x=pl.col("x") + 1e7, y=pl.col("y") + pl.col("w"), z=0.0)
    odd = pl.concat([odd.head(3).with_columns(x=None), odd], how="vertical_relaxed")
    with pytest.warns(bh.BetahatWarning):
        fit = bh.lm("y ~ z + x + offset(w)", odd)
    result = bh.bootstrap(fit, method=method, interval="bca", reps=400)
    assert_allclose(result.table.row(2)[1:], plain.row(1)[1:], rtol=1e-6)
    assert np.isnan(result.table.row(1)[1:]).all()
    assert result.failed == {}


def test_dropping_a_far_outlier_is_not_a_failure():
    data = panel()
    data = data.with_columns(data["x"].clone().scatter(0, 1e8))
    result = bh.bootstrap(bh.lm("y ~ x", data), reps=128)
    assert result.failed == {}
    assert result.draws[first_counts(128, 200)[:, 0] == 0, 1].mean() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("method", METHODS)
def test_draws_depend_on_the_seed_and_not_on_threads(fit, monkeypatch, method):
    draws = []
    for threads, seed in ((1, 0), (3, 0), (3, 1)):
        monkeypatch.setenv("BETAHAT_THREADS", str(threads))
        draws.append(bh.bootstrap(fit, reps=500, method=method, seed=seed).draws)
    assert_array_equal(draws[0], draws[1])
    assert not np.isin(draws[2], draws[0]).any()


def test_what_cannot_be_resampled_is_refused(fit, tmp_path, streamed):
    data = panel().with_row_index("t")
    fit.save(tmp_path / "fit.json")
    for other, options, message in [
        (bh.load(tmp_path / "fit.json"), {}, "needs the data"),
        (bh.lm("y ~ x", streamed(data)), {}, "in memory"),
        (bh.lm("y ~ x", data, cov="HAC", time="t"), {}, "correlated across"),
        (bh.gls("y ~ x", data, correlation="ar1"), {}, "correlated across"),
        (
            bh.lm("y ~ x", data.with_columns(h=data["t"] % 31), cluster=["g", "h"]),
            {},
            "one of them",
        ),
        (bh.gls("y ~ x", data, V=np.eye(200)), {}, "correlated across"),
        (
            bh.iv(
                "y ~ x",
                data.with_columns(z=data["x"] + data["w"]),
                endogenous=["x"],
                instruments=["z"],
            ),
            {},
            "first stage",
        ),
        (bh.lm("y ~ x", data[1:], cluster="g"), {"method": "residual"}, "4 to 5 rows"),
        (fit, {"reps": 1}, "at least 2"),
        (fit, {"reps": 10**9}, "at most"),
        (fit, {"method": "block"}, "must be"),
    ]:
        with pytest.raises(bh.BetahatError, match=message):
            bh.bootstrap(other, **options)


def test_the_result_pickles_and_the_command_agrees(fit, command):
    result = pickle.loads(pickle.dumps(bh.bootstrap(fit, method="wild", seed=4)))
    arguments = ("example:marketing", fit.formula, "--method", "wild", "--seed", 4, "--json")
    status, printed, _ = command("bootstrap", *arguments)
    assert status == 0
    assert json.loads(printed) == result.to_dict()
