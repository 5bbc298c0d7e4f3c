"""Matching on the propensity, from the table to the effect on the treated."""

from functools import partial

import numpy as np
from harness import R, Race, additive, growth, linear_data
from scipy.special import expit

import betahat as bh

FORMULA = additive(10)


def study(rows):
    frame, rng = linear_data(rows, 10), np.random.default_rng(1)
    log_odds = frame.drop("y").to_numpy() @ np.linspace(-0.4, 0.4, 10) - 0.7
    treated = (rng.random(rows) < expit(log_odds)).astype(int)
    return frame.with_columns(y=frame["y"] + 2 * treated, a=treated, g=rng.integers(20, size=rows))


def matched(frame, exact=None):
    options = {"method": "match", "estimand": "ATT", "exact": exact}
    return bh.treatment_effect(FORMULA, frame, treatment="a", **options).table["estimate"]


def matchit(frame, options=""):
    """The estimate alone, where betahat also gives its standard error and the balance."""
    code = (
        f"w <- matchit({FORMULA.replace('y ~', 'a ~')}, d, replace = TRUE{options})$weights; "
        "mean(d$y[d$a == 1]) - weighted.mean(d$y[d$a == 0], w[d$a == 0])"
    )
    return R(code, frame, ("MatchIt",))


def matchit_in_full(frame):
    """The estimate with a robust standard error and the balance, as betahat gives it."""
    code = (
        f"m <- matchit({FORMULA.replace('y ~', 'a ~')}, d, replace = TRUE); summary(m); "
        "fit <- lm(y ~ a, match.data(m, data = d), weights = weights); vcovHC(fit); coef(fit)[2]"
    )
    return R(code, frame, ("MatchIt", "sandwich"))


def race_matching(rows=100_000):
    frame = study(rows)
    name = f"matching, {rows:,} × 10"
    peers = {
        "MatchIt, estimate alone": (matchit(frame), 10),
        "MatchIt, with balance and error": (matchit_in_full(frame), 10),
    }
    yield Race(name, partial(matched, frame), peers, 1e-4)
    within = {"MatchIt, estimate alone": (matchit(frame, ", exact = ~g"), 10)}
    yield Race(f"{name}, within 20 cells", partial(matched, frame, "g"), within, 1e-4)


def race_growth(rows=1_000_000):
    """Ten times the rows may take 12 times as long, as n log n does."""
    yield growth(f"matching, {rows:,} × 10", matched, study, rows, 1 / 1.2)
