"""The whole analysis gives the in-memory answer on streamed files and on Dask partitions."""

import re

import dask
import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest

import betahat as bh
from betahat.data import cluster, stored

FORMULA = "y ~ g + x * z + w"
INSTRUMENTED = {"endogenous": ["x"], "instruments": ["u", "v"]}


@pytest.fixture(scope="module")
def data():
    """The level `a` is only in the last part, clusters span the parts, and `z` has gaps."""
    rng, n = np.random.default_rng(0), 900
    u, v, z, noise = rng.normal(size=(4, n))
    x = u + v + noise / 2 + rng.normal(size=n)
    g = np.where(np.arange(n) > 850, "a", rng.choice(["b", "c"], n))
    frame = pl.DataFrame(
        {"y": 20 + x - z + x * z / 4 + (g == "c") + noise, "x": x, "z": z, "u": u, "v": v, "g": g}
        | {"w": rng.uniform(1, 2, n), "site": rng.integers(30, size=n), "id": np.arange(n)}
        | {"arm": rng.integers(2, size=n)}
    )
    return frame.with_columns(frame["z"].clone().scatter(range(0, n, 40), None))


@pytest.fixture(params=["csv", "parquet", "dask"])
def source(request, data, streamed):
    if request.param != "dask":
        yield streamed(data, 3, request.param)
        return
    frame = data.to_pandas()
    parts = [dask.delayed(frame[a:b]) for a, b in [(0, 0), (0, 350), (350, 900)]]
    with dask.config.set(scheduler="synchronous"):
        yield dd.from_delayed(parts, meta=frame[:0])


@pytest.fixture
def passes(monkeypatch):
    """It grows by one in each pass over all the rows."""
    made = []
    for owner, name in [(stored.Stored, "_blocks"), (cluster.Cluster, "_leaves")]:
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, method=method: made.append(1) or method(*a))
    return made


def assert_alike(found, expected):
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        found, expected = list(found.values()), list(expected.values())
    if isinstance(expected, list):
        for a, b in zip(found, expected, strict=True):
            assert_alike(a, b)
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-9, abs=1e-12)
    else:
        assert found == expected


def lm(data, **options):
    return bh.lm(FORMULA, data, **options)


ANALYSES = {
    "HC3": lambda d: lm(d, cov="HC3", weights="w"),
    "CR1": lambda d: lm(d, cluster=["site", "g"]),
    "CR2": lambda d: lm(d, cluster="site", cov="CR2"),
    "anova": lambda d: bh.anova(lm(d), type=3),
    "hypothesis": lambda d: bh.hypothesis(lm(d, cluster="site"), "x = 1", "z = -1"),
    "compare": lambda d: bh.compare(bh.lm("y ~ x", d), lm(d), common_rows=True),
    "vif": lambda d: bh.vif(lm(d)),
    "check": lambda d: bh.check(lm(d)),
    "means": lambda d: bh.means(lm(d), "g", weights="proportional"),
    "cv": lambda d: bh.cv(lm(d), folds=5),
    "cv by cluster": lambda d: bh.cv(lm(d, cluster="site"), folds=5),
    "holdout": lambda d: bh.holdout(lm(d)),
    "score": lambda d: bh.score(lm(d), d),
    "best_subsets": lambda d: bh.best_subsets(FORMULA, d),
    "stepwise": lambda d: bh.stepwise(FORMULA, d),
    "validated search": lambda d: bh.cv(bh.stepwise(FORMULA, d), folds=3),
    "lasso": lambda d: bh.lasso(FORMULA, d, lambdas=[0.5, 0.01], folds=4),
    "iv": lambda d: bh.iv("y ~ x + z + g", d, cluster="site", **INSTRUMENTED),
    "what_if": lambda d: bh.what_if(lm(d), {"x": 2}, by="g"),
    "explain": lambda d: bh.explain(lm(d)),
    "adjust": lambda d: bh.adjust("y ~ x + z + g", d, exposure="x"),
    "explore": lambda d: bh.explore(d, response="y"),
}


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
@pytest.mark.parametrize("name", ANALYSES)
def test_the_answer_is_the_in_memory_one(name, source, data, passes, monkeypatch):
    monkeypatch.setattr(stored, "load", lambda *_: pytest.fail("The files were loaded whole."))
    found = ANALYSES[name](source).to_dict()
    assert passes
    assert_alike(found, ANALYSES[name](data).to_dict())


def test_leaving_one_out_sums_the_rows_that_it_cannot_list(source, data):
    found, expected = (bh.cv(lm(each), folds="loo") for each in (source, data))
    assert_alike([found.mse, found.std_error], [expected.mse, expected.std_error])


@pytest.mark.parametrize("source", ["parquet", "dask"], indirect=True)
def test_a_report_has_the_same_words_and_numbers(source, data, tmp_path):
    found, expected = (bh.report(lm(each), tmp_path / "report.html") for each in (source, data))
    assert found.notes == expected.notes == ()
    assert text_of(found.html) == text_of(expected.html)


def text_of(page):
    """Without the drawings, and without the names of the files."""
    text = " ".join(re.sub(r"(?s)<svg.*?</svg>|<.*?>", " ", page).split())
    return re.sub(r"Data part-0.*?(?=Estimation)", "", text)


def test_influence_goes_to_a_file(source, data, tmp_path):
    path = tmp_path / "rows.parquet"
    assert len(bh.influence(lm(source), keep="id", output=path).table) == 10
    expected = bh.influence(lm(data), keep="id").table
    np.testing.assert_allclose(bh.read(path).to_numpy(), expected.to_numpy(), rtol=1e-9)


@pytest.mark.parametrize(
    "refused",
    [
        lambda fit, d: bh.bootstrap(fit),
        lambda fit, d: lm(d, cov="HAC", time="id"),
        lambda fit, d: bh.gls(FORMULA, d, correlation="exchangeable", group="site"),
        lambda fit, d: bh.treatment_effect("y ~ x + g", d, treatment="arm"),
    ],
    ids=["bootstrap", "HAC", "gls", "treatment_effect"],
)
def test_what_cannot_stream_says_so_before_any_pass(refused, source, passes):
    fit = lm(source)
    passes.clear()
    with pytest.raises(bh.BetahatError, match="needs all the rows in memory"):
        refused(fit, source)
    assert not passes


@pytest.mark.parametrize(
    ("work", "most"),
    [
        (lambda fit, d: (bh.anova(fit), bh.vif(fit), bh.hypothesis(fit, "x = 1"), str(fit)), 0),
        (lambda fit, d: bh.iv("y ~ x + z", d, **INSTRUMENTED), 1),
        (lambda fit, d: bh.influence(fit), 1),
        (lambda fit, d: bh.lm("y ~ x + z", d, cov="HC3"), 2),
        (lambda fit, d: bh.check(fit), 1),
        (lambda fit, d: bh.what_if(fit, {"x": 1}), 2),
        (lambda fit, d: bh.best_subsets("y ~ x + z", d), 2),
        (lambda fit, d: bh.stepwise("y ~ x + z", d), 2),
        (lambda fit, d: bh.lasso("y ~ x + z", d), 2),
        (lambda fit, d: bh.lm("y ~ x + z", d, cluster="site"), 3),
        (lambda fit, d: bh.cv(fit), 3),
        (lambda fit, d: bh.explore(d), 3),
    ],
)
def test_the_passes_are_no_more_than_the_manual_says(work, most, data, streamed, passes):
    folder = streamed(data)
    fit = bh.lm("y ~ x + z", folder)
    passes.clear()
    work(fit, folder)
    assert len(passes) <= most


def test_a_long_lazy_frame_is_not_gathered(data, streamed):
    with pytest.raises(bh.BetahatError, match="needs all the rows in memory"):
        bh.treatment_effect("y ~ x", data.lazy(), treatment="arm")
