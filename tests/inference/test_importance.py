"""Shares of R², standardised estimates and effect sizes, against refitting."""

from functools import cache
from itertools import permutations

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import betahat as bh
from betahat.inference import importance

rng = np.random.default_rng(0)
a, b, c, e = rng.normal(size=(4, 60))
DATA = pl.DataFrame({"a": a + 5, "b": 100 * (a + b), "c": c, "g": rng.choice(list("pqr"), 60)})
DATA = DATA.with_columns(y=a + b + a * c + e, w=rng.uniform(1, 3, 60), twin=2 * a + c)


def by_refitting(terms, **options):
    @cache
    def r2(some):
        return bh.lm(f"y ~ {' + '.join(sorted(some))}", DATA, **options).r2 if some else 0

    parts = {term: set(term.split(":")) for term in terms}
    orders = [
        order
        for order in permutations(terms)
        if not any(
            parts[later] < parts[term] for j, term in enumerate(order) for later in order[j:]
        )
    ]
    starts = [[frozenset(order[: order.index(term)]) for order in orders] for term in terms]
    return [
        np.mean([r2(s | {t}) - r2(s) for s in own]) for t, own in zip(terms, starts, strict=True)
    ]


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("terms", ["a + b + g", "a + c + g + a:c + a:g", "a + twin + c + b"])
def test_shares_are_the_average_gains(terms, weights, monkeypatch):
    fit = bh.lm(f"y ~ {terms}", DATA, weights=weights)
    exact = bh.importance(fit).table["share"]
    assert_allclose(exact, by_refitting(terms.split(" + "), weights=weights))
    if weights and "twin" not in terms:
        monkeypatch.setattr(importance, "MOST_EXACT_TERMS", 0)
        sampled = bh.importance(fit).table
        assert ((sampled["share"] - exact).abs() < 4 * sampled["std_error"]).all()
        assert sampled["share"].sum() == pytest.approx(fit.r2)


def test_importance_refuses_what_has_no_r2():
    with pytest.raises(bh.BetahatError, match=r"least-squares.*standardised"):
        bh.importance(bh.glm("I(y > 0) ~ a", DATA, family="binomial"))
    with pytest.raises(bh.BetahatError, match="Nothing is explained"):
        bh.importance(bh.lm("y ~ 1", DATA))


@pytest.mark.parametrize("terms", ["{a} + {b} + g", "{a} * {b} * g", "{log} * g + {b}"])
def test_standardised_estimates_are_those_of_scaled_variables(terms):
    names = {"a": "a", "b": "b", "log": "log(a)"}
    fit = bh.lm("y ~ " + terms.format(**names), DATA, cov="HC3")
    scaled = terms.format(**{key: f"scale({name})" for key, name in names.items()})
    found = bh.intervals(fit, terms=list(fit.coef), standardize=True).table
    assert_allclose(found[:, 1:], bh.lm(f"scale(y) ~ {scaled}", DATA, cov="HC3").table[:, 1:], 1e-7)


@pytest.mark.parametrize("truth", ["I(!(b > 0))", "lag(I(b > 0))", "is.na(lag(b, 9))"])
def test_truth_values_are_not_standardised_however_they_are_written(truth):
    fit = bh.lm(f"y ~ lag(a) + {truth}", DATA.with_row_index("t"), time="t")
    sd = DATA["y"].filter(~np.isnan(fit.fitted)).std()
    found = bh.intervals(fit, standardize=True).table["estimate"][-1]
    assert found == pytest.approx(fit.table["estimate"][-1] / sd)


def test_a_glm_standardises_only_its_predictors():
    fit, scaled = (bh.glm(f"I(y > 0) ~ {x}", DATA, family="binomial") for x in ("b", "scale(b)"))
    assert_allclose(bh.intervals(fit, standardize=True).table[:, 1:], scaled.table[1:, 1:], 1e-6)


def test_partial_eta_squared_is_the_share_of_what_the_others_leave():
    full, reduced = bh.lm("y ~ a + g", DATA), bh.lm("y ~ a", DATA)
    sizes = bh.anova(full).table["partial_eta2"]
    assert sizes[1] == pytest.approx(1 - full.rss / reduced.rss) and sizes[2] is None
    assert bh.anova(full.update(cov="HC3")).table["partial_eta2"].equals(sizes)
    assert bh.anova(full, "overall").table["partial_eta2"][0] == pytest.approx(full.r2)
