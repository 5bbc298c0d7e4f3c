"""Default intervals that are widened where the customary sandwiches fall short."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.signal import lfilter

import betahat as bh


def margins(fit):
    return (fit.table["conf_high"] - fit.table["estimate"]).to_numpy()


def jackknife(data, clusters):
    """The variances from refitting without each cluster."""
    x, y = np.column_stack([np.ones(len(clusters)), data["x"]]), np.asarray(data["y"])
    kept = [np.ones(len(y), bool), *(clusters != each for each in np.unique(clusters))]
    whole, *rest = (np.linalg.lstsq(x[rows], y[rows])[0] for rows in kept)
    return ((np.array(rest) - whole) ** 2).sum(axis=0)


def dominated():
    rng, g = np.random.default_rng(0), np.repeat(np.arange(30), [200] + [5] * 29)
    x, effect = rng.normal(size=(2, 30))[:, g]
    return pl.DataFrame({"g": g, "x": x, "y": effect + 3 * (g == 0) + rng.normal(size=len(g))})


def crossed():
    rng, (a, b) = np.random.default_rng(1), np.indices((9, 8)).reshape(2, -1)
    x, y = rng.normal(size=(2, 9))[:, a] + rng.normal(size=(2, 8))[:, b] + rng.normal(size=(2, 72))
    return pl.DataFrame({"a": a, "b": b, "x": x, "y": y})


def series(rho=0.8, n=80, seed=2):
    x, y = lfilter([1], [1, -rho], np.random.default_rng(seed).normal(size=(2, n)))
    return pl.DataFrame({"t": np.arange(n), "x": x, "y": y})


def test_a_dominant_cluster_gets_the_jackknife():
    data = dominated()
    fit, plain = (bh.lm("y ~ x", data, cluster="g", cov=cov) for cov in (None, "CR2"))
    safer = stats.t.ppf(0.975, 29) * jackknife(data, data["g"].to_numpy()) ** 0.5
    assert (safer > margins(plain)).any()
    assert_allclose(margins(fit), np.maximum(safer, margins(plain)), rtol=1e-6)
    assert_allclose(fit.vcov, plain.vcov)


def test_few_crossed_clusters_get_the_two_way_jackknife():
    data = crossed()
    fit, plain = (bh.lm("y ~ x", data, cluster=["a", "b"], cov=cov) for cov in (None, "CR1"))
    cells = bh.lm("y ~ x", data, cov="HC1").vcov.diagonal()
    safer = sum(jackknife(data, data[name].to_numpy()) for name in "ab") - cells
    assert_allclose(margins(fit), stats.t.ppf(0.975, 7) * safer**0.5, rtol=1e-6)
    assert_allclose(fit.vcov, plain.vcov)


def test_a_persistent_series_gets_the_jackknife_of_blocks():
    data = series()
    shuffled = data.sample(fraction=1, shuffle=True, seed=0)
    fit, plain = (bh.lm("y ~ x", shuffled, cov="HAC", time="t", lags=lags) for lags in (None, 3))
    safer = stats.t.ppf(0.975, 3) * (0.75 * jackknife(data, np.arange(80) // 20)) ** 0.5
    assert (safer > margins(plain)).any()
    assert_allclose(margins(fit), np.maximum(safer, margins(plain)), rtol=1e-6)
    assert_allclose(fit.vcov, plain.vcov)


def test_an_uncorrelated_series_keeps_the_usual_intervals():
    fit, plain = (bh.lm("y ~ x", series(0, 5000), cov="HAC", lags=lags) for lags in (None, 9))
    assert fit.table.equals(plain.table)


def test_a_long_random_walk_gets_the_jackknife_alone():
    fit = bh.lm("y ~ x", series(1, 5000), cov="HAC")
    assert fit.covariance.df == 3
    assert "jackknife of 4 blocks" in fit.covariance.description


def test_few_overdispersed_counts_get_at_least_the_quasi_intervals():
    rng = np.random.default_rng(0)
    data = {"x": rng.normal(size=40), "y": rng.negative_binomial(1, 0.2, 40)}
    fit, quasi = (bh.glm("y ~ x", data, family=name) for name in ("poisson", "quasipoisson"))
    robust = stats.t.ppf(0.975, 38) * fit.table["std_error"].to_numpy()
    assert (margins(quasi) > robust).any()
    assert_allclose(margins(fit), np.maximum(margins(quasi), robust), rtol=1e-5)


@pytest.mark.parametrize(
    ("data", "options"),
    [(dominated, {"cluster": "g"}), (crossed, {"cluster": ["a", "b"]}), (series, {"cov": "HAC"})],
)
def test_blocks_and_saving_change_nothing(data, options, tmp_path, block_rows):
    fit = bh.lm("y ~ x", data(), **options)
    fit.save(tmp_path / "fit.json")
    block_rows(16)
    for other in (bh.load(tmp_path / "fit.json"), bh.lm("y ~ x", data(), **options)):
        assert_allclose(margins(other), margins(fit))
        assert_allclose(margins(other.predict({"x": 1})), margins(fit.predict({"x": 1})))


def test_a_variance_that_rests_on_one_period_is_undefined():
    fit = bh.lm("y ~ I(b == 3) + x", crossed(), cov="DK", group="a", time="b")
    assert fit.table["std_error"].is_nan().to_list() == [False, True, False]
    assert "a single period" in fit.notes[0]


def test_gls_near_its_least_correlation_keeps_one_degree_of_freedom():
    g, fewest = np.repeat(np.arange(5), [3, 40, 8, 20, 5]), []
    for y in np.random.default_rng(0).normal(size=(20, len(g))):
        data = {"g": g, "t": g < 2, "y": y}
        fit = bh.gls("y ~ t", data, correlation="exchangeable", group="g")
        fewest.append(np.min(fit.coefficients.df))
    assert min(fewest) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"cluster": "firm"},
        *({"cov": cov, "group": "firm", "time": "year"} for cov in ("DK", "HAC")),
    ],
)
@pytest.mark.parametrize(
    ("effects", "indicators"),
    [("firm + year", "C(firm) + C(year)"), ("firm[z] + year", "C(firm) * z + C(year)")],
)
def test_the_jackknife_estimates_absorbed_effects_again(options, effects, indicators, block_rows):
    rng = np.random.default_rng(0)
    firm, year = np.divmod(np.flatnonzero(rng.random(600) < 0.9), 20)
    x, y = rng.normal(size=(2, 30, 20)).cumsum(2).cumsum(2)[:, firm, year]  # so the blocks are 4
    z, w = rng.uniform(1, 2, (2, len(x)))
    firm = np.maximum(firm, 8) if "cluster" in options else firm  # so that one dominates
    data = {"firm": firm, "year": year, "x": x, "y": y, "z": z, "w": w}
    block_rows(128)
    absorbed = bh.lm(f"y ~ x | {effects}", data, weights="w", **options)
    spelled = bh.lm(f"y ~ x + {indicators}", data, weights="w", **options)
    assert "jackknife" in absorbed.covariance.description
    ends = ["conf_low", "conf_high"]
    assert_allclose(absorbed.table[ends].row(0), spelled.table[ends].row(1), rtol=1e-6)
