import pickle
from contextlib import nullcontext

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import betahat as bh
from betahat.covariance import cr2, satterthwaite, serial, two_way
from betahat.linalg import stacks

KINDS = {
    "HC0": {"cov": "HC0"},
    "HC3": {"cov": "HC3"},
    "CR1": {"cov": "CR1", "cluster": "firm"},
    "two-way": {"cluster": ["firm", "year"]},
    "CR2": {"cov": "CR2", "cluster": "firm"},
    "HAC": {"cov": "HAC", "time": "t"},
}
WIDE = "y ~ x + z + factor(item)"


def panel(n=240, seed=7):
    """Twenty firms, from two dozen rows down to one."""
    rng = np.random.default_rng(seed)
    firm = np.minimum(rng.integers(20, size=n), rng.integers(20, size=n))
    year, x = rng.integers(6, size=n), rng.normal(size=n) + np.sin(firm)
    z = rng.exponential(size=n)
    y = 1 + x - z + np.cos(firm) + (1 + z) * rng.normal(size=n)
    columns = {"y": y, "x": x, "z": z, "firm": firm, "year": year, "w": rng.uniform(0.2, 5, n)}
    return pl.DataFrame(columns | {"item": rng.integers(15, size=n), "t": rng.permutation(n)})


def errors(formula, data, **options):
    return bh.lm(formula, data, **options).table["std_error"].to_numpy()


def slopes_test(fit):
    """F and its denominator's df, for the coefficients of x and z."""
    q, r = np.linalg.qr(fit.coefficients.loadings[1:3].T)
    return fit.covariance.wald(q.T, np.linalg.solve(r.T, fit.coefficients.estimate[1:3]))


# R: sqrt(diag(vcovHC(m, type))) and NeweyWest(m, lag = 4, prewhite = FALSE, adjust = TRUE)
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"cov": "HC0"}, [0.7465006219, 0.1165072228, 0.2746427795]),
        ({"cov": "HC1"}, [0.7744321306, 0.1208665259, 0.2849189762]),
        ({"cov": "HC2"}, [0.8187168475, 0.1243330128, 0.3202168109]),
        ({"cov": "hc3"}, [0.9037463002, 0.1329767778, 0.3763895025]),
        (KINDS["HAC"], [0.7869828223, 0.13220362, 0.2873952989]),
    ],
)
def test_weighted_errors_match_sandwich(options, expected):
    assert_allclose(errors(WIDE, panel(), weights="w", **options)[:3], expected, 1e-9)


# R: sqrt(diag(vcovCL(m, ~ firm + year, type = "HC1", fix = TRUE)))
@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("y ~ x + z", [0.2830898124, 0.0333151449, 0.3764206445]),
        ("y ~ x + z + factor(year)", [np.nan, 0.03439534056, 0.3893305816]),
        ("y ~ x + I(z*1000) + factor(item)", [0.8084542994, 0.07981881218, 0.0004069233622]),
    ],
)
def test_negative_eigenvalues_are_clipped_as_in_sandwich(formula, expected):
    fit = bh.lm(formula, panel(), weights="w", cluster=["firm", "year"])
    assert_allclose(fit.table["std_error"][:3], expected, 1e-8)
    assert fit.covariance.df == 5
    for result in (fit, bh.hypothesis(fit, "x = 0"), bh.anova(fit), bh.slopes(fit, "x")):
        assert any("negative eigenvalues" in note for note in result.notes)


def test_two_way_with_one_row_in_each_cell_is_the_sum_of_its_parts():
    data = panel().with_row_index("id")
    both = errors("y ~ x + z", data, cluster=["firm", "id"])
    assert_allclose(both, errors("y ~ x + z", data, **KINDS["CR1"]), 1e-10)


# R: v <- vcovCR(m, d$firm, "CR2"); coef_test(m, v); Wald_test(m, constrain_zero(2:3), v)
CLUB = {
    ("", None): [0.09890060354, 0.3612033349, 11.95342568, 8.985122117, 51.93135382, 9.779459775],
    ("", "w"): [0.09094850981, 0.3989196402, 10.92234166, 5.325283508, 46.06718503, 6.832568415],
    ("firm", None): [0.10992451, 0.3637150189, 10.48102942, 8.358024839, 30.36646477, 8.908479057],
    ("firm", "w"): [0.119012684, 0.4175772175, 9.669123592, 4.914606734, 22.84988743, 6.15414051],
    ("item", None): [0.1020355456, 0.362038778, 12.05679927, 9.089858227, 47.51336581, 9.896821219],
    ("item", "w"): [0.09353202102, 0.3889513763, 11.35314277, 5.86512317, 48.38468807, 7.366987208],
    ("item firm", "w"): [0.1332611463, 0.4128365611, 9.410988784, 5.3782017, 20.428235, 6.3744272],
}


@pytest.mark.parametrize("route", ["plain", "piled", "tall", "sparse", "loaded"])
@pytest.mark.parametrize(("factors", "weights"), CLUB)
def test_cr2_matches_club_sandwich(factors, weights, route, block_rows, monkeypatch, tmp_path):
    if route == "piled":
        block_rows(50)
        monkeypatch.setattr(stacks, "_PILE_CELLS", 0)
        monkeypatch.setattr(stacks, "STACK_CELLS", 1)
        monkeypatch.setattr(stacks, "_WIDE", 0)
    if route == "tall":
        block_rows(150)
        monkeypatch.setattr(cr2, "_TALL", 0)
    if route == "sparse":
        monkeypatch.setattr(satterthwaite, "_SMALL_WORK", 0)
    formula = "y ~ x + z" + "".join(f" + factor({name})" for name in factors.split())
    fit = bh.lm(formula, panel(), weights=weights, **KINDS["CR2"])
    if route == "loaded":
        fit.save(tmp_path / "fit.json")
        fit = bh.load(tmp_path / "fit.json")
        if fit.rank > 24:  # only a bound is saved for this joint test
            assert_allclose(fit.coefficients.df[1:3], CLUB[factors, weights][2:4], 1e-7)
            return
    found = [*fit.table["std_error"][1:3], *fit.coefficients.df[1:3], *slopes_test(fit)]
    assert_allclose(found, CLUB[factors, weights], 1e-7)


def cr2_by_definition(x, y, w, cluster):
    """The coefficients' errors and df, from n × n matrices."""
    bread = np.linalg.inv(x.T @ (x * w[:, None]))
    maker = np.eye(len(y)) - x @ bread @ (x.T * w)
    parts = []
    for group in np.unique(cluster):
        rows = maker[cluster == group]
        left, _, right = np.linalg.svd(rows, full_matrices=False)
        parts.append(bread @ (x.T * w)[:, cluster == group] @ left @ right)
    p = np.stack(parts, axis=1)
    inner = p @ p.mT
    df = np.einsum("kgg->k", inner) ** 2 / (inner**2).sum(axis=(1, 2))
    return np.linalg.norm(p @ y, axis=1), df


@pytest.mark.parametrize("outlier", [0, 3e4])
@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("size", [2, 124])
def test_cr2_with_small_or_tall_clusters_follows_its_definition(size, weights, outlier, block_rows):
    block_rows(200)
    data = panel(500).with_columns(firm=pl.col("t") // size)
    data = data.with_columns(data["x"].clone().scatter(0, outlier))
    fit = bh.lm("y ~ x + z", data, weights=weights, **KINDS["CR2"])
    x = np.column_stack([np.ones(500), data["x"], data["z"]])
    w = data["w"].to_numpy() if weights else np.ones(500)
    std_error, df = cr2_by_definition(x, data["y"].to_numpy(), w, data["firm"].to_numpy())
    assert_allclose(fit.table["std_error"], std_error, 1e-6)
    assert_allclose(fit.coefficients.df, df, 1e-6)
    many = np.tile(fit.coefficients.loadings, (10, 1))
    assert_allclose(fit.covariance.df_each(many), np.tile(df, 10), 1e-6)


def test_sampling_pairs_of_clusters_barely_moves_the_joint_df(monkeypatch):
    data = panel(4000).with_columns(firm=pl.col("t") // 4)
    exact = slopes_test(bh.lm("y ~ x + z", data, **KINDS["CR2"]))
    monkeypatch.setattr(satterthwaite, "_MOST_CELLS", 30)
    sampled = slopes_test(bh.lm("y ~ x + z", data, **KINDS["CR2"]))
    assert sampled != exact
    assert_allclose(sampled, exact, 2e-3)


def test_cr2_on_single_rows_is_hc2_and_pickles():
    fit = bh.lm(WIDE, panel(), cov="CR2", cluster="t")
    assert_allclose(fit.table["std_error"], errors(WIDE, panel(), cov="HC2"), 1e-10)
    copy = pickle.loads(pickle.dumps(fit.covariance))
    assert_allclose(copy.df_each(fit.coefficients.loadings), fit.coefficients.df)


@pytest.mark.parametrize("kind", KINDS)
def test_blocks_streams_and_sorting_change_nothing(kind, block_rows, streamed, monkeypatch):
    options = KINDS[kind] | {"weights": "w", "subset": "t > 60"}
    expected = bh.lm(WIDE, panel(), **options).table.drop("term")
    block_rows(32)
    monkeypatch.setattr(two_way, "_MOST_UNSETTLED", 0)
    monkeypatch.setattr(serial, "_STEP", 16)
    sources = [panel().sort("firm"), panel().sort("t")]
    for data in sources if kind == "HAC" else [*sources, streamed(panel())]:
        assert_allclose(bh.lm(WIDE, data, **options).table.drop("term"), expected, 1e-8)


@pytest.mark.parametrize("factor", ["", "+ factor(item)"])
@pytest.mark.parametrize("kind", ["HC3", "CR1", "CR2", "HAC"])
def test_collinearity_and_units_cost_no_digits(kind, factor):
    data = panel().with_columns(near=pl.col("x") + 1e-6 * pl.col("z"), huge=pl.col("y") * 1e90)
    expected = errors(f"y ~ x + z {factor}", data, **KINDS[kind])[2]
    found = errors(f"huge ~ I(x * 1e90) + near {factor}", data, **KINDS[kind])[2]
    assert_allclose(found * 1e-96, expected, 1e-7)


def test_a_slope_for_each_level_on_a_large_offset():
    data = panel().with_columns(far=pl.col("x") + 1e6)
    near, far = (errors(f"y ~ factor(item) / {x}", data, cov="HC3") for x in ("x", "far"))
    assert_allclose(far[15:], near[15:], 1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_aliased_columns_and_weightless_rows_are_absent(kind):
    data = panel().with_columns(w=pl.col("w") * (pl.col("t") > 20))
    with pytest.warns(bh.BetahatWarning, match="no estimate"):
        found = errors("y ~ x + z + I(x - z)", data, weights="w", **KINDS[kind])
    expected = errors("y ~ x + z", data.filter(pl.col("w") > 0), weights="w", **KINDS[kind])
    assert_allclose(found, [*expected, np.nan], 1e-9)


@pytest.mark.parametrize("options", [{"cov": "HC2"}, KINDS["HC0"], KINDS["HC3"], KINDS["CR2"]])
def test_leverage_one_spoils_only_what_rests_on_it(options):
    data = panel().with_columns(solo=pl.col("t") == 5)
    fit = bh.lm("y ~ x + solo", data, **options)
    expected = errors("y ~ x", data.filter(~pl.col("solo")), **options)
    assert_allclose(fit.table["std_error"], [*expected, np.nan], 1e-9)
    assert any("`solo`" in note and note.code == "unmeasured_variance" for note in fit.notes)
    predicted = fit.predict({"x": 0, "solo": [False, True]}).table["std_error"]
    assert_allclose(predicted, [expected[0], np.nan], 1e-9)


def test_rows_without_a_cluster_are_dropped():
    data = panel().with_columns(firm=pl.when(pl.col("t") > 9).then("firm"))
    fit = bh.lm("y ~ x", data, cluster="firm")
    assert fit.n == 230
    assert_allclose(fit.table["std_error"], errors("y ~ x", data.drop_nulls(), cluster="firm"))


def test_few_clusters():
    fit = bh.lm("y ~ x + z + w", panel(), cov="CR1", cluster="year", subset="year < 3")
    assert fit.coefficients.df == 2
    assert np.isnan(fit.f_test.statistic)
    assert any("only 3 clusters" in note for note in fit.notes)


@pytest.mark.parametrize("kind", ["CR1", "CR2"])
def test_comparing_the_clusters_themselves_gives_no_errors(kind):
    with pytest.warns(bh.BetahatWarning, match="no standard errors"):
        fit = bh.lm("y ~ factor(year)", panel(), cov=kind, cluster="year")
    assert np.isnan(fit.table["p_value"].to_numpy()).all()


@pytest.mark.parametrize("twin", ["A", "d"])
def test_clusters_that_differ_only_in_case_warn(twin):
    data = panel().with_columns(site=pl.Series(["a", "b", "c", twin] * 60))
    with pytest.warns(bh.BetahatWarning, match="letter case") if twin == "A" else nullcontext():
        assert bh.lm("y ~ x", data, cluster="site").covariance.df == 3


def test_newey_west_without_lags_is_hc1_and_dates_order_rows():
    assert_allclose(errors(WIDE, panel(), cov="HAC", lags=0), errors(WIDE, panel(), cov="HC1"))
    dated = panel().with_columns(pl.col("t").cast(pl.Date).cast(pl.String))
    assert_allclose(errors(WIDE, dated, **KINDS["HAC"]), errors(WIDE, panel().sort("t"), cov="HAC"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cov": "CR2"}, "need `cluster`"),
        ({"cov": "HC3", "cluster": "firm"}, "no account of `cluster`"),
        ({"cov": "CR2", "cluster": ["firm", "year"]}, "one `cluster` column"),
        ({"cluster": ["firm", "firm"]}, "two different"),
        ({"cluster": ["firm", "year", "t"]}, "two different"),
        ({"cluster": "year", "subset": "year == 2"}, "more than one cluster"),
        ({"lags": 2}, 'Add cov="HAC"'),
        ({"cov": "HC1", "time": "t"}, 'Add cov="HAC"'),
        ({"cov": "HAC", "lags": -1}, "whole number"),
        ({"cov": "HAC", "lags": 240}, "below the 240 rows"),
        ({"cov": "HAC", "time": "year"}, "`year` is 0 in both row"),
        ({"cov": "HAC", "time": "word"}, "does not put the rows in order"),
        ({"cov": "robust"}, "must be"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.lm("y ~ x", panel().with_columns(word=pl.lit("May")), **options)


def unequal(rng):
    x = rng.normal(size=200)
    return {"x": x, "y": np.abs(x) * rng.normal(size=200)}


def grouped(rng, count=40):
    firm = np.repeat(np.arange(count), 3 + np.arange(count) % 5)
    x, y = rng.normal(size=(2, count))[:, firm] + 0.5 * rng.normal(size=(2, len(firm)))
    return {"x": x, "y": y, "firm": firm}


def crossed(rng):
    firm, year = np.indices((30, 30)).reshape(2, -1)
    a, b = rng.normal(size=(2, 2, 30))
    x, y = a[:, firm] + b[:, year] + rng.normal(size=(2, 900))
    return {"x": x, "y": y, "firm": firm, "year": year}


def drifting(rng):
    x, y = (np.convolve(rng.normal(size=602), np.ones(3), "valid") for _ in range(2))
    return {"x": x, "y": y}


@pytest.mark.parametrize(
    ("draw", "options"),
    [
        *((unequal, {"cov": f"HC{number}"}) for number in range(4)),
        (lambda rng: grouped(rng, 80), KINDS["CR1"]),
        (lambda rng: grouped(rng, 10), KINDS["CR2"]),
        (crossed, KINDS["two-way"]),
        (drifting, {"cov": "HAC", "lags": 10}),
    ],
)
def test_intervals_cover_where_classical_ones_do_not(draw, options):
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        data = draw(rng)
        fits = bh.lm("y ~ x", data, **options), bh.lm("y ~ x", data)
        covered.append([fit.table["conf_low"][1] < 0 < fit.table["conf_high"][1] for fit in fits])
    robust, classical = np.mean(covered, axis=0)
    assert abs(robust - 0.95) < 0.033  # three of the simulation's standard errors
    assert classical < 0.9
