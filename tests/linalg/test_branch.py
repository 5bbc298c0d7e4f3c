import itertools
import os
import subprocess
import sys

import numba
import numpy as np
import polars as pl
import pytest

import betahat as bh
from betahat.data.parallel import thread_map
from betahat.linalg import branch, compiled, descent, subsets
from betahat.linalg.kernel_cache import cached_njit
from betahat.linalg.subsets import best_of_each_size


def search(x, y, width=1, nbest=1, **options):
    r = np.linalg.qr(np.column_stack([x / np.linalg.norm(x, axis=0), y]), mode="r")
    terms = x.shape[1] // width
    limits = {"max_size": x.shape[1], "nbest": nbest, "least": 1e-10, "floor": 0.0}
    return best_of_each_size(r, [width] * terms, [()] * terms, **limits, **options)


@pytest.fixture
def short_rounds(monkeypatch):
    """Make even a small search pass work between lanes."""
    monkeypatch.setattr(subsets, "_FIRST_BUDGET", 300)
    monkeypatch.setattr(subsets, "_LAST_BUDGET", 3000)


@pytest.mark.parametrize("seed", range(24))
def test_no_bound_cuts_off_one_of_the_best(seed, short_rounds):
    rng = np.random.default_rng(seed)
    width, nbest = 1 + seed % 2, 1 + seed % 3
    x = rng.normal(size=(30, 10 * width))
    x += x @ rng.normal(size=(10 * width,) * 2) * [0, 0.2, 5][seed // 8]
    y = x @ rng.normal(size=10 * width) * rng.choice([0, 0.3, 3]) + rng.normal(size=30)
    expected = []
    for size in range(11):
        every = []
        for terms in itertools.combinations(range(10), size):
            columns = [width * term + k for term in terms for k in range(width)]
            every.append((np.linalg.qr(np.c_[x[:, columns], y], mode="r")[-1, -1] ** 2, terms))
        expected += sorted(every)[:nbest]
    found, _ = search(x, y, width, nbest)
    assert [subset.terms for subset in found] == [terms for _, terms in expected]
    np.testing.assert_allclose([subset.rss for subset in found], [rss for rss, _ in expected])


def test_ties_go_to_earlier_terms_on_any_number_of_threads(monkeypatch, short_rounds):
    x = np.linalg.qr(np.random.default_rng(0).normal(size=(20, 10)))[0]
    results = []
    for threads in ("1", "3"):
        monkeypatch.setenv("BETAHAT_THREADS", threads)
        results.append(search(x[:, :9], x.sum(axis=1), mapper=thread_map))
    assert results[0] == results[1]
    assert [subset.terms for subset in results[0][0]] == [tuple(range(k)) for k in range(10)]


@pytest.mark.parametrize(("signals", "most_nodes"), [(40, 10_000), (5, 2_000)])
def test_forty_columns_take_few_nodes(signals, most_nodes):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 40))
    y = x[:, :signals] @ rng.normal(size=signals) + rng.normal(size=1000)
    assert search(x, y)[1].nodes < most_nodes


def test_sizes_that_no_subset_has_do_not_hold_up_the_search():
    rng = np.random.default_rng(0)
    assert search(rng.normal(size=(500, 40)), rng.normal(size=500), width=2)[1].nodes < 20_000


def test_a_hard_search_comes_up_for_air():
    x = np.random.default_rng(0).normal(size=(500, 60))
    rounds = []

    def interrupt(nodes):
        rounds.append(nodes)
        if len(rounds) == 8:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        search(x[:, 1:], x.sum(axis=1), mapper=thread_map, advance=interrupt)
    assert max(rounds) < 200_000


def test_a_kernel_runs_where_nothing_can_be_cached(tmp_path):
    (tmp_path / "__pycache__").touch()  # a file in a folder's place stops even the superuser
    (tmp_path / "kernels.py").write_text(
        "import sys\n"
        "from betahat.linalg.compiled import compiled\n"
        "@compiled\ndef inner(x): return x + 1\n"
        "@compiled(fastmath=True)\ndef outer(x): return 2 * inner(x)\n"
        "print('numba' in sys.modules, outer(1))\n"
    )
    nowhere = str(tmp_path / "__pycache__" / "home")
    places = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), nowhere)
    command = [sys.executable, tmp_path / "kernels.py"]
    done = subprocess.run(command, env=os.environ | places, capture_output=True, text=True)
    assert done.stdout == "False 4\n", done.stderr


@pytest.mark.parametrize("damaged", ["*.nbi", "*.nbc"])
def test_a_damaged_cache_is_rebuilt(damaged, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def double(x):
        return 2 * x

    def hits():
        kernel = cached_njit(double, {})
        assert kernel(2) == 4
        return len(kernel.stats.cache_hits)

    assert hits() == 0
    (file,) = tmp_path.rglob(damaged)
    file.write_bytes(file.read_bytes()[:20])
    assert [hits(), hits()] == [0, 1]
    file.unlink()
    file.mkdir()  # now it can be neither read nor replaced
    assert hits() == 0


def test_small_jobs_do_not_load_the_compiler():
    program = (
        "import sys, betahat as bh\n"
        "for choose in (bh.best_subsets, bh.lasso):\n"
        "    choose('sales ~ TV + radio + newspaper', bh.example('marketing'))\n"
        "print('numba' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "False\n", done.stderr


def test_kernels_give_the_same_bits_compiled_or_not(monkeypatch):
    rng = np.random.default_rng(0)
    data = pl.DataFrame(rng.normal(size=(40, 6)), schema=list("abcdey"))
    data = data.with_columns(y=pl.col("y") + pl.col("a"), twin=2 * pl.col("b"))
    data = data.with_columns(g=pl.Series(rng.choice(list("pqr"), 40)))

    def answers():
        paths = (each("y ~ .", data, n_lambdas=8, folds=2) for each in (bh.lasso, bh.elastic_net))
        return [bh.best_subsets("y ~ . + a:c", data, nbest=2).table, *(p.table for p in paths)]

    monkeypatch.setattr(compiled, "_MOST_INTERPRETED_SECONDS", -1)
    by_machine_code = answers()
    monkeypatch.setattr(compiled, "_MOST_INTERPRETED_SECONDS", np.inf)
    for kernel in (branch.explore, descent.whole_path):
        monkeypatch.setattr(kernel, "_dispatcher", None)
    for interpreted, expected in zip(answers(), by_machine_code, strict=True):
        assert interpreted.equals(expected)
    assert branch.explore._dispatcher is descent.whole_path._dispatcher is None
