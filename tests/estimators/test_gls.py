import json
import pickle

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.stats import ttest_ind

import betahat as bh
from betahat.data import table
from betahat.estimators.gls import class_sums
from betahat.estimators.gls.autoregressive import Autoregressive
from betahat.estimators.gls.exchangeable import Exchangeable
from betahat.estimators.gls.products import WhitenedProducts
from betahat.linalg.matrix import Matrix

AR = {"correlation": "ar1", "group": "g", "time": "t"}
EXCHANGEABLE = {"correlation": "exchangeable", "group": "g"}


def panel(groups=40, visits=6, rho=0.6, seed=0, kept=0.8):
    """AR(1) errors in groups, with visits missed and the rows shuffled."""
    rng = np.random.default_rng(seed)
    errors = rng.normal(size=(groups, visits))
    for visit in range(1, visits):
        errors[:, visit] = rho * errors[:, visit - 1] + (1 - rho**2) ** 0.5 * errors[:, visit]
    n = groups * visits
    g, t, x = np.arange(n) // visits, np.arange(n) % visits, rng.normal(size=n)
    frame = pl.DataFrame(
        {
            "g": g,
            "t": t,
            "x": x,
            "y": 10 + 2 * x + errors.ravel(),
            "clock": t + rng.uniform(0, 0.9, n),
            "w": rng.uniform(0.5, 2, n),
            "arm": np.array(["a", "b", "c"])[g % 3],
            "phase": np.array(["early", "late"])[t % 2],
            "site": [f"s{site:02}" for site in rng.integers(15, size=n)],
        }
    )
    return frame[rng.permutation(n)[: int(kept * n)]]


def implied(fit, frame):
    """The V that a fit's structure stands for, written out in full."""
    structure, g, t = fit.structure, frame["g"].to_numpy(), frame["t"].to_numpy()
    lags = np.abs(t[:, None] - t)
    powers = lags if structure.correlation == "ar1" else np.sign(lags)
    v = (structure.rho or 0.0) ** powers * (g[:, None] == g)
    scales = np.ones(len(frame))
    if structure.ratios:
        scales = np.array([structure.ratios[label] for label in frame[structure.variance]])
    if fit.weights:
        scales = scales / frame["w"].sqrt().to_numpy()
    return v * np.outer(scales, scales)


# nlme::gls(formula, d, ...) with the arguments noted: x's estimate and error, logLik, AIC, BIC.
NLME = [
    # corAR1(form = ~ t | g)
    (
        "y ~ x",
        0.6,
        {"correlation": "ar1", "group": "g", "time": "t"},
        [2.0755009, 0.049733291, -242.6714, 493.3428, 506.3309],
    ),
    # corAR1(-0.1, form = ~ t | g)
    (
        "y ~ x",
        -0.5,
        {"correlation": "ar1", "group": "g", "time": "t"},
        [2.0827139, 0.064788859, -260.35444, 528.70888, 541.69698],
    ),
    # corCAR1(form = ~ clock | g), method = "ML"
    (
        "y ~ x",
        0.6,
        {"correlation": "ar1", "group": "g", "time": "clock", "method": "ML"},
        [2.026542, 0.050260467, -245.35469, 498.70938, 511.73936],
    ),
    # corAR1(form = ~ t | g), varFixed(~ I(1/w))
    (
        "y ~ x + site",
        0.6,
        {"correlation": "ar1", "group": "g", "time": "t", "weights": "w"},
        [2.0729237, 0.053811174, -257.31711, 550.63423, 607.70294],
    ),
    # corAR1(form = ~ t | g), varIdent(form = ~ 1 | phase)
    (
        "y ~ 0 + x + arm",
        0.6,
        {"correlation": "ar1", "group": "g", "time": "t", "variance": "phase"},
        [2.0740089, 0.049429453, -240.95173, 495.90346, 518.55855],
    ),
    # corCompSymm(form = ~ 1 | g), method = "ML"
    (
        "y ~ x + site",
        0.6,
        {"correlation": "exchangeable", "group": "g", "method": "ML"},
        [2.096184, 0.064636865, -256.74865, 549.49731, 608.13222],
    ),
    # corCompSymm(form = ~ 1 | g)
    (
        "y ~ x",
        -0.5,
        {"correlation": "exchangeable", "group": "g"},
        [2.0865458, 0.070429745, -268.00192, 544.00384, 556.99193],
    ),
    # corCompSymm(form = ~ 1 | g), varIdent(form = ~ 1 | arm)
    (
        "y ~ x * arm",
        0.6,
        {"correlation": "exchangeable", "group": "g", "variance": "arm"},
        [2.0861355, 0.087526673, -264.78321, 549.56642, 581.82388],
    ),
    # corCompSymm(form = ~ 1 | g), varIdent(form = ~ 1 | phase)
    (
        "y ~ x + site",
        0.6,
        {"correlation": "exchangeable", "group": "g", "variance": "phase"},
        [2.095501, 0.064882931, -265.05588, 568.11175, 628.35095],
    ),
    # weights = varIdent(form = ~ 1 | site)
    (
        "y ~ x",
        0.6,
        {"variance": "site"},
        [2.0969898, 0.079967397, -291.25779, 616.51558, 671.71499],
    ),
    # weights = varPower()
    (
        "I(y^2) ~ x",
        0.6,
        {"variance": "power"},
        [36.611677, 1.5666091, -869.73892, 1747.4778, 1760.4659],
    ),
    # corAR1(form = ~ t | g), varPower(), method = "ML"
    (
        "I(y^2) ~ x",
        0.6,
        {"correlation": "ar1", "group": "g", "time": "t", "variance": "power", "method": "ML"},
        [36.701741, 1.2942794, -851.5331, 1713.0662, 1729.3537],
    ),
]


@pytest.mark.parametrize(("formula", "rho", "options", "expected"), NLME)
@pytest.mark.filterwarnings("ignore:The fitted means change sign")
def test_agrees_with_nlme(formula, rho, options, expected):
    fit = bh.gls(formula, panel(rho=rho), **options)
    error = fit.table["std_error"][fit.design.names.index("x")]
    assert_allclose([fit.coef["x"], error, fit.loglik, fit.aic, fit.bic], expected, rtol=5e-6)


STRUCTURES = [
    AR,
    AR | {"variance": "phase", "weights": "w"},
    EXCHANGEABLE | {"variance": "arm"},
    EXCHANGEABLE | {"variance": "phase"},
    {"variance": "arm"},
]


@pytest.mark.parametrize("options", STRUCTURES)
@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x + site"])
def test_a_structure_is_its_matrix(formula, options):
    frame = panel()
    fit = bh.gls(formula, frame, **options)
    v = implied(fit, frame)
    x = fit.rows.gather(lambda batch: batch.matrix).toarray().T
    x, y = fit.solution.shift.unshifted(x)[:, :-1], frame["y"].to_numpy()
    bread = np.linalg.inv(x.T @ np.linalg.solve(v, x))
    beta = bread @ x.T @ np.linalg.solve(v, y)
    for each in (fit, bh.gls(formula, frame, V=v)):
        assert_allclose(each.table["estimate"], beta, rtol=1e-9)
        assert_allclose(each.vcov, fit.sigma**2 * bread, rtol=1e-8, atol=1e-12)
        assert_allclose(each.loglik, fit.loglik, rtol=1e-12)
        assert_allclose(each.residuals, y - x @ beta, atol=1e-10)
        assert_allclose(each.predict().table["estimate"], x @ beta, rtol=1e-10)
        assert not each.predict().table["extrapolation"].any()


@pytest.mark.parametrize("options", STRUCTURES)
def test_sufficient_statistics_give_what_the_rows_do(options, monkeypatch):
    frame = panel(300)
    fit = bh.gls("y ~ x + arm", frame, **options)
    monkeypatch.setattr(class_sums, "worthwhile", lambda *_: False)
    assert_allclose(bh.gls("y ~ x + arm", frame, **options).vcov, fit.vcov, rtol=1e-6)


@pytest.mark.parametrize("options", STRUCTURES[:4])
def test_the_search_never_whitens_the_rows(options, monkeypatch):
    calls = []
    for kind in (Autoregressive, Exchangeable):
        whiten = kind.whiten
        monkeypatch.setattr(kind, "whiten", lambda *a, f=whiten: calls.append(1) or f(*a))
    bh.gls("y ~ x", panel(2000), **options)
    assert len(calls) == 1


@pytest.mark.parametrize("options", [AR, EXCHANGEABLE | {"variance": "arm"}])
def test_order_blocks_units_and_aliasing_do_not_matter(options, block_rows, monkeypatch):
    frame = panel()
    fit = bh.gls("y ~ x + poly(t, 3)", frame, method="ML", **options)
    block_rows(16)
    monkeypatch.setattr(table, "_MOST_COPIED", 0)
    other = frame.reverse().with_columns(t=pl.col("t") + 2000, y=pl.col("y") * 1e-9, z=pl.col("x"))
    with pytest.warns(bh.BetahatWarning, match="`z` has no estimate"):
        again = bh.gls("y ~ x + z + poly(t, 3, raw=TRUE)", other, method="ML", **options)
    assert_allclose(again.structure.rho, fit.structure.rho, rtol=1e-6)
    assert_allclose(again.residuals[::-1] * 1e9, fit.residuals, atol=1e-5)
    assert again.predict(keep="g").table["g"].equals(other["g"])


@pytest.mark.parametrize("variance", [None, "phase", "power"])
@pytest.mark.parametrize(
    "options", [AR, AR | {"time": "clock"}, EXCHANGEABLE | {"weights": "w"}, {"V": np.eye(192) + 1}]
)
def test_a_correlation_works_by_blocks(options, variance, block_rows):
    """Every group is scattered over the blocks, and one block has no row that is used."""
    frame = panel().with_columns(x=pl.when(~pl.int_range(pl.len()).is_between(38, 82)).then("x"))
    options = options | {"variance": variance, "cov": "HC3"}
    whole = bh.gls("y ~ x + site", frame, **options)
    block_rows(40)
    fit = bh.gls("y ~ x + site", frame, **options)
    assert list(fit.rows.map(lambda batch: batch.n)) == [38, 0, 37, 40, 32]
    assert_allclose(fit.table[:, 1:3], whole.table[:, 1:3], rtol=1e-5, atol=1e-7)
    assert_allclose(fit.loglik, whole.loglik)
    assert_allclose(*(bh.check(each).table["statistic"] for each in (fit, whole)), rtol=1e-4)


@pytest.mark.parametrize("options", [AR, EXCHANGEABLE])
def test_no_matrix_holds_every_row(options, block_rows, monkeypatch):
    heights, cross = [], Matrix.cross
    monkeypatch.setattr(Matrix, "cross", lambda matrix: heights.append(matrix.n) or cross(matrix))
    block_rows(400)
    fit = bh.gls("y ~ x", panel(300).sort("g"), **options)
    assert max(heights) == 400 and fit.rows.transforms[0].shared.n <= 300


def test_a_power_takes_few_passes(monkeypatch):
    passes, by_row = [], WhitenedProducts.by_row
    monkeypatch.setattr(
        WhitenedProducts, "by_row", lambda *given: passes.append(1) or by_row(*given)
    )
    rng = np.random.default_rng(1)
    x, noise = rng.uniform(5, 10, 5000), rng.normal(size=5000)
    bh.gls("y ~ x", {"x": x, "y": (1 + 2 * x) * (1 + 0.2 * noise)}, variance="power", df="residual")
    assert 0 < len(passes) <= 6


def test_a_power_settles_where_newtons_steps_alone_would_swing():
    rng = np.random.default_rng(3)
    x, noise = np.exp(rng.uniform(0, 8, 400)), rng.normal(size=400)
    fit = bh.gls("y ~ x", {"x": x, "y": x * (1 + 0.05 * noise)}, variance="power")
    assert_allclose(fit.structure.power, 1, atol=0.05)


def steep(seed, power):
    """Means that span several powers of ten, and standard deviations that are a power of them."""
    rng = np.random.default_rng(seed)
    x = rng.lognormal(0, 1.5, 300)
    return {"x": x, "y": x + 0.05 * rng.normal(size=300) * x.max() * (x / x.max()) ** power}


@pytest.mark.parametrize("seed", range(5))
def test_a_power_keeps_its_digits_when_the_variances_differ_vastly(seed):
    data = steep(seed, 2)
    fit = bh.gls("y ~ x", data, variance="power", method="ML")
    logs = np.log(fit.fitted) - np.log(fit.fitted).mean()
    squares = (fit.residuals / fit.fitted**fit.structure.power) ** 2
    assert_allclose(np.average(logs, weights=squares), 0, atol=1e-6)  # the power's score


@pytest.mark.parametrize("seed", range(5))
def test_a_power_steps_back_from_where_the_correlation_cannot_be_fitted(seed):
    fit = bh.gls("y ~ x", steep(seed, 1), variance="power", correlation="ar1")
    assert_allclose(fit.structure.power, 1, atol=0.1)


def test_a_power_that_overflows_blames_the_units_of_the_response():
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 1.2, 500)
    y = 1e15 * (x + 1e-3 * x**15 * rng.normal(size=500))
    with pytest.raises(bh.BetahatError, match="Rescale the response"):
        bh.gls("y ~ x", {"x": x, "y": y}, variance="power")


@pytest.mark.parametrize("cov", ["CR1", "CR2"])
def test_check_knows_that_the_groups_are_the_clusters(cov):
    implied, named = (bh.gls("y ~ x", panel(), cov=cov, cluster=c, **AR) for c in (None, "g"))
    assert bh.check(implied).to_dict() == bh.check(named).to_dict()
    assert implied.update(group="arm", time=None).dependence.clusters == ("arm",)


def test_variances_by_level_stream_and_a_correlation_refuses_to(streamed, block_rows):
    frame, options = panel(), {"variance": "arm", "weights": "w", "cluster": "g"}
    expected = bh.gls("y ~ x + site", frame, **options)
    block_rows(16)
    fit = bh.gls("y ~ x + site", streamed(frame), **options)
    assert not fit.rows.source.in_memory
    assert_allclose(fit.vcov, expected.vcov, rtol=1e-6)
    assert_allclose(fit.loglik, expected.loglik)
    assert_allclose(fit.residuals, expected.residuals, atol=1e-7)
    with pytest.raises(bh.BetahatError, match="needs all the rows in memory"):
        bh.gls("y ~ x", streamed(frame), **AR)


def test_a_dot_leaves_out_the_group_and_the_weights():
    frame = panel().select("y", "x", "g", "w", "arm")
    fit = bh.gls("y ~ .", frame, variance="arm", weights="w", **EXCHANGEABLE)
    assert fit.formula == "y ~ x + arm"


def test_the_unit_of_time_does_not_matter():
    frame = panel()
    fit = bh.gls("y ~ x", frame, **AR)
    for unit in (2, 3, 0.25, 86_400_000):
        other = bh.gls("y ~ x", frame.with_columns(pl.col("t") * unit), **AR)
        assert_allclose(other.structure.rho, fit.structure.rho, rtol=1e-6)
        assert_allclose(other.loglik, fit.loglik, rtol=1e-12)
    spelled = frame.with_columns(t=pl.format("2024-03-1{}", "t"))
    assert_allclose(bh.gls("y ~ x", spelled, **AR).structure.rho, fit.structure.rho)
    in_order = panel(kept=1).sort("t")
    untimed = bh.gls("y ~ x", in_order, correlation="ar1", group="g")
    assert_allclose(untimed.loglik, bh.gls("y ~ x", in_order, **AR).loglik, rtol=1e-12)


def test_a_correlation_that_the_times_keep_from_being_negative_is_noted():
    fit = bh.gls("y ~ x", panel(rho=-0.5, kept=1), **AR | {"time": "clock"})
    assert fit.notes[0].code == "correlation_at_zero"


def test_dropped_rows_leave_v_and_the_residuals():
    frame = panel()
    v = implied(bh.gls("y ~ x", frame, **AR), frame)
    gappy = frame.with_columns(x=pl.when(pl.col("t") != 2).then("x"))
    used = ((frame["t"] != 2) & (frame["g"] > 3)).to_numpy()
    fit = bh.gls("y ~ x", gappy, V=v, subset="g > 3")
    alone = bh.gls("y ~ x", frame.filter(used), V=v[np.ix_(used, used)])
    assert_allclose(fit.residuals[used], alone.residuals, atol=1e-12)
    assert np.isnan(fit.residuals[~used]).all()


@pytest.mark.parametrize("options", [AR, EXCHANGEABLE])
@pytest.mark.parametrize("cov", ["CR1", "CR2", "HC3"])
def test_a_sandwich_is_that_of_the_whitened_rows(cov, options):
    frame = panel()
    fit = bh.gls("y ~ x + site", frame, cov=cov, **options)
    rows = fit.solution.shift.unshifted(fit.rows.first().whitened().toarray().T)
    whitened = pl.DataFrame(rows, [*(f"c{j}" for j in range(fit.rank)), "y"])
    formula = "y ~ 0 + " + " + ".join(whitened.columns[:-1])
    cluster = "g" if cov != "HC3" else None
    plain = bh.lm(formula, whitened.with_columns(frame["g"]), cov=cov, cluster=cluster)
    assert_allclose(fit.table[:, 1:], plain.table[:, 1:], rtol=1e-7)


def test_a_prediction_interval_uses_the_new_rows_variance():
    def variance(fit, new):
        row = fit.predict(new, interval="prediction").table
        mean = fit.predict(new).table
        ratio = (row["conf_high"] - row["estimate"]) / (mean["conf_high"] - mean["estimate"])
        return (ratio**2 - 1) * row["std_error"] ** 2, row["estimate"]

    frame, new = panel(), {"x": [0, 1], "arm": ["c", "b"], "w": [1, 4]}
    fit = bh.gls("y ~ x", frame, variance="arm", weights="w", **AR)
    ratios = np.array([fit.structure.ratios["c"], fit.structure.ratios["b"] / 2])
    assert_allclose(variance(fit, new)[0], (fit.sigma * ratios) ** 2)
    assert 0.85 < bh.score(fit, panel(seed=1)).table["coverage"][0] <= 1
    with pytest.raises(bh.BetahatError, match="needs `arm`"):
        variance(fit, {"x": 0, "w": 1})
    with pytest.raises(bh.BetahatError, match="never saw"):
        variance(fit, new | {"arm": "d"})
    with pytest.warns(bh.BetahatWarning, match="change sign"):
        fit = bh.gls("I(y^2) ~ x", frame, variance="power")
    found, mean = variance(fit, new)
    assert_allclose(found, (fit.sigma * mean**fit.structure.power) ** 2)
    fit = bh.gls("y ~ x", frame, V=9 * np.eye(len(frame)))
    assert_allclose(variance(fit, new)[0], bh.lm("y ~ x", frame).sigma ** 2)
    with pytest.raises(bh.BetahatError, match="differ by row"):
        variance(bh.gls("y ~ x", frame, V=np.diag(frame["w"])), new)


@pytest.mark.parametrize("options", [*STRUCTURES, {"variance": "power"}, {"V": np.eye(192)}])
def test_saving_pickling_and_updating(options, tmp_path):
    frame = panel()
    fit = bh.gls("y ~ x", frame, subset="g > 1", **options)
    fit.save(tmp_path / "fit.json")
    for copy in (bh.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(fit)), fit.update()):
        assert (repr(copy), copy.to_dict()) == (repr(fit), json.loads(json.dumps(fit.to_dict())))
        expected = fit.predict(frame, interval="prediction").table
        assert copy.predict(frame, interval="prediction").table.equals(expected)


def test_changing_the_covariance_keeps_the_structure():
    series = panel(1, 80)
    fit = bh.gls("y ~ x", series, correlation="ar1", time="t", cov="HAC", lags=2)
    assert fit.update(cov="classical").structure.rho == fit.structure.rho


def test_recovery_and_coverage():
    fits = [bh.gls("y ~ x + arm", panel(60, seed=seed), **AR) for seed in range(200)]
    assert abs(np.mean([fit.structure.rho for fit in fits]) - 0.6) < 0.015
    tables, truth = np.array([fit.table[:, -2:] for fit in fits]), [10, 2, 0, 0]
    assert 0.92 < ((tables[..., 0] < truth) & (truth < tables[..., 1])).mean() < 0.975
    # The working structure is wrong, and the sandwich still covers.
    rows = [
        bh.gls(
            "y ~ t",
            panel(60, 12, 0.8, seed).with_columns(y=pl.col("y") - 2 * pl.col("x")),
            cov="CR1",
            **EXCHANGEABLE,
        ).table.row(1)
        for seed in range(200)
    ]
    assert 0.91 < np.mean([low < 0 < high for *_, low, high in rows]) < 0.99


def test_recovers_a_power_and_ratios():
    rng = np.random.default_rng(1)
    x, arm, noise = rng.uniform(0, 10, 5000), rng.integers(2, size=5000), rng.normal(size=5000)
    fit = bh.gls("y ~ x", {"x": x, "y": (1 + 2 * x) * (1 + 0.2 * noise)}, variance="power")
    assert_allclose([fit.structure.power, fit.sigma, *fit.coef.values()], [1, 0.2, 1, 2], rtol=0.06)
    fit = bh.gls("y ~ x", {"x": x, "y": x + 1e3**arm * noise, "arm": arm}, variance="arm")
    assert_allclose(list(fit.structure.ratios.values()), [1, 1e3], rtol=0.05)


def lopsided():
    v = np.eye(192)
    v[0, 1] = 0.5
    return v


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x", {"V": np.ones((192, 192))}, "not positive definite.*row 2"),
        ("y ~ x", {"V": lopsided()}, "not symmetric: row 1, column 2"),
        ("y ~ x", {"V": np.eye(5)}, "5 × 5.*192 rows"),
        ("y ~ x", {"V": np.ones(192)}, "square"),
        ("y ~ x", {"V": np.eye(192) * np.nan}, "no finite value"),
        ("y ~ x", {"V": np.eye(192) + 1, "cluster": "g"}, "correlated across"),
        ("y ~ x", AR | {"V": np.eye(192)}, "already holds"),
        ("y ~ x", AR | {"group": "arm"}, r"`t` is \d in both row \d+ and row \d+ where `arm` is"),
        ("y ~ x", AR | {"group": None}, "Name the series"),
        ("y ~ x", AR | {"group": "clock"}, "single row"),
        ("y ~ x", AR | {"time": "site"}, "does not put the rows in order"),
        ("y ~ x", AR | {"cluster": "site"}, "correlated across"),
        ("y ~ x", AR | {"subset": "x > 99"}, "No rows"),
        ("y ~ x", {"correlation": "exchangeable"}, "Name them in `group`"),
        ("y ~ x", {"correlation": "ar2"}, "must be"),
        ("y ~ x", {"group": "g"}, "needs correlation"),
        ("y ~ x", {"time": "t"}, "goes with"),
        ("y ~ x", {"variance": "clock"}, "single row"),
        ("y ~ 1", {"variance": "power"}, "same in every row"),
        ("I(2 * x) ~ x", AR, "fits perfectly"),
        ("I(g^2) ~ x", AR, "did not converge.*runs to 1"),
        ("I(g^2) ~ x", EXCHANGEABLE, "did not converge.*runs to 1"),
        ("y ~ x + factor(g)", EXCHANGEABLE, "its own mean"),
        ("y ~ x + factor(g)", EXCHANGEABLE | {"method": "ML"}, "its own mean"),
        (
            "I(x + sin(9 * y) * (arm != 'a')) ~ x",
            {"variance": "arm"},
            "did not converge.*`arm` is a",
        ),
    ],
)
def test_errors_name_their_cause(formula, options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.gls(formula, panel(), **options)


def test_the_command(command):
    frame = panel()
    frame.write_csv("panel.csv")
    fit = bh.gls("y ~ x", frame, **AR)
    options = [f"--{name}={value}" for name, value in AR.items()]
    status, out, _ = command("gls", "panel.csv", "y ~ x", *options, "--save", "fit.json")
    assert (status, out) == (0, f"{fit}\n")
    assert command("predict", "fit.json", "--at", "x=1", "--interval", "prediction")[0] == 0
    np.savetxt("v.csv", implied(fit, frame), delimiter=",")
    _, out, _ = command("gls", "panel.csv", "y ~ x", "--matrix", "v.csv", "--json")
    assert_allclose(json.loads(out)["loglik"], fit.loglik)
    status, _, error = command("gls", "panel.csv", "y ~ x", "--matrix", "panel.csv")
    assert status == 2 and "not a matrix" in error


def test_a_note_gives_the_correlation_at_the_usual_gap():
    hours, seconds = (
        bh.gls("y ~ x", panel().with_columns(t=pl.col("clock") * unit), **AR) for unit in (1, 3600)
    )
    assert [note.code for note in seconds.notes] == ["usual_gap"]
    assert_allclose(seconds.structure.rho**3600, hours.structure.rho, rtol=1e-6)


@pytest.mark.parametrize("every", ["1mo", "1q", "1y"])
def test_dates_count_in_calendar_steps(every):
    frame = panel(rho=-0.5)
    dated = frame.with_columns(
        t=pl.date(2001, 1, 31).dt.offset_by(pl.format(f"{{}}{every[1:]}", "t"))
    )
    fit, expected = (bh.gls("y ~ x", each, **AR) for each in (dated, frame))
    assert fit.structure.rho == expected.structure.rho < 0
    assert f"for times {fit.structure.step} apart" in repr(fit)


def test_balanced_groups_have_the_degrees_of_freedom_of_their_strata(tmp_path):
    frame = panel(6, kept=1)
    fit = bh.gls("y ~ arm + t", frame, **EXCHANGEABLE)
    fit.save(tmp_path / "fit.json")
    for each in (fit, bh.load(tmp_path / "fit.json")):
        assert_allclose(each.coefficients.df[1:], [3, 3, 29], rtol=1e-4)
        assert_allclose(bh.hypothesis(each, "arm[b] = 0, arm[c] = 0").df_denom, 3, rtol=1e-4)
    means = bh.lm("y ~ arm", frame.group_by("g", "arm").agg(pl.mean("y")))
    assert_allclose(bh.anova(fit).table["p_value"][0], means.f_test.p_value, rtol=1e-4)
    assert_allclose(*(bh.contrasts(f, "arm").table["conf_low"] for f in (fit, means)), rtol=1e-4)
    new = {"arm": "b", "t": 2.5}
    assert_allclose(*(f.predict(new).table["conf_low"] for f in (fit, means)), rtol=1e-4)
    assert fit.update(df="residual").coefficients.df == 32


def test_two_variances_give_welchs_test():
    frame = panel(4).filter(pl.col("arm") != "c")
    a, b = (frame.filter(arm=arm)["y"] for arm in "ab")
    row = bh.gls("y ~ arm", frame, variance="arm").table.row(1, named=True)
    assert_allclose(row["p_value"], ttest_ind(a, b, equal_var=False).pvalue, rtol=1e-5)


@pytest.mark.parametrize("ratio", [1e5, 1e9])
@pytest.mark.parametrize("method", ["REML", "ML"])
def test_standard_deviations_may_be_far_apart(ratio, method):
    rng = np.random.default_rng(0)
    (x, noise), arm = rng.normal(size=(2, 400)), np.arange(400) % 2
    data = {"x": x, "y": 1 + x + ratio**arm * noise, "arm": arm}
    fit = bh.gls("y ~ x", data, variance="arm", method=method)
    assert_allclose(
        fit.structure.scales[1], ratio * noise[1::2].std() / noise[::2].std(), rtol=0.02
    )


@pytest.mark.parametrize("seed", [5, 7, 43, 79])
def test_a_power_prefers_means_of_one_sign(seed):
    """From the ordinary means, which cross zero, these settle elsewhere or not at all."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 10, 40)
    data = {"x": x, "y": (0.1 + x) ** 1.5 * rng.gamma(4, 0.25, 40)}
    fit = bh.gls("y ~ x", data, variance="power", method="ML")
    assert bh.lm("y ~ x", data).fitted.min() < 0 < fit.fitted.min()
    logs = np.log(fit.fitted) - np.log(fit.fitted).mean()
    squares = (fit.residuals / fit.fitted**fit.structure.power) ** 2
    assert_allclose(np.average(logs, weights=squares), 0, atol=1e-6)  # the power's score


def uneven(seed):
    """Uneven groups with almost no correlation, and a term that varies only between them."""
    rng, sizes = np.random.default_rng(seed), [3, 5, 8, 12, 20, 30]
    g = np.repeat(np.arange(len(sizes)), sizes)
    x, z = rng.normal(size=len(g)), rng.normal(size=len(sizes))[g]
    y = x + rng.normal(size=len(g)) + 0.1 * rng.normal(size=len(sizes))[g]
    return pl.DataFrame({"g": g, "x": x, "z": z, "y": y, "half": np.arange(len(g)) % 2})


def test_a_local_maximum_stands_where_the_likelihood_has_no_bound():
    # nlme::gls(y ~ x + z, d, corCompSymm(form = ~ 1 | g), method = "ML")
    fit = bh.gls("y ~ x + z", uneven(1), method="ML", **EXCHANGEABLE)
    assert_allclose([fit.structure.rho, fit.loglik], [-0.01264833, -104.25037], atol=1e-6)


@pytest.mark.parametrize("method", ["REML", "ML"])
@pytest.mark.parametrize("variance", [None, "half"])
def test_uneven_groups_whose_correlation_falls_to_its_limit_have_none(method, variance, tmp_path):
    options = {"method": method, "variance": variance}
    fit = bh.gls("y ~ x + z", uneven(0), **options, **EXCHANGEABLE)
    plain = bh.gls("y ~ x + z", uneven(0), **options)
    assert fit.structure.rho == 0 and fit.notes[0].code == "correlation_at_zero"
    assert_allclose(fit.vcov, plain.vcov)
    assert_allclose(fit.table["estimate"], plain.table["estimate"])
    assert (fit.coefficients.df < plain.coefficients.df).all()
    assert_allclose(fit.aic, plain.aic + 2)
    fit.save(tmp_path / "fit.json")
    assert repr(bh.load(tmp_path / "fit.json")) == repr(fit)


def test_a_correlation_taken_as_zero_still_costs_degrees_of_freedom(block_rows):
    frame = uneven(0).with_columns(w=1 + pl.int_range(pl.len()) % 3 / 20)
    block_rows(20)
    fit = bh.gls("y ~ x + z", frame, weights="w", **EXCHANGEABLE)
    assert fit.structure.rho == 0
    # Satterthwaite's 2v²/Var(v), from the expected information of the two variance components.
    x = frame.select(pl.lit(1), "x", "z").to_numpy() * np.sqrt(frame["w"].to_numpy())[:, None]
    groups, reach = frame["g"].to_numpy(), np.linalg.pinv(x)
    parts = np.array([np.eye(len(x)), groups[:, None] == groups])
    projected = (parts[0] - x @ reach) @ parts
    information = np.einsum("aij,bji->ab", projected, projected)
    slopes = np.einsum("ki,aij,kj->ak", reach, parts, reach)
    df = slopes[0] ** 2 / (slopes * np.linalg.solve(information, slopes)).sum(axis=0)
    assert_allclose(fit.coefficients.df, np.maximum(df, 1))
    assert df.min() < len(np.unique(groups))


@pytest.mark.parametrize("kept", [1, 0.8])
def test_groups_whose_means_are_all_equal_are_refused(kept):
    frame = panel(kept=kept).with_columns(pl.col("y") - pl.mean("y").over("g"))
    with pytest.raises(bh.BetahatError, match=r"did not converge.*least"):
        bh.gls("y ~ 1", frame, **EXCHANGEABLE)


@pytest.mark.parametrize("options", [EXCHANGEABLE, {"variance": "power"}])
def test_counted_rows_are_whitened_as_their_copies(options, block_rows):
    frame = panel().with_columns(n=pl.int_range(pl.len()) % 4)
    origins = np.repeat(np.arange(len(frame)), frame["n"])
    copies = bh.gls("y ~ x", frame[origins], **options)
    block_rows(50)
    fit = bh.gls("y ~ x", frame, weights="n", weight_type="frequency", **options)
    assert_allclose(fit.predict({"x": 1}).table, copies.predict({"x": 1}).table, rtol=1e-5)
    assert_allclose(fit.support.leverage, copies.support.leverage, rtol=1e-5)
    once = fit.rows.per_row(lambda batch: batch.whitened().dot(fit.solution.theta))
    every = copies.rows.per_row(lambda batch: batch.whitened().dot(copies.solution.theta))
    assert_allclose(once[origins], every, atol=1e-5)
