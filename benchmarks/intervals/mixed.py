"""Mixed models"""

import numpy as np

import betahat as bh
from intervals import Setting, row
from intervals.correlated import groups

INTERCEPTS, SLOPES = "y ~ x + (1 | g)", "y ~ x + (x | g)"
UNEVEN = [3, 30, 8, 5, 20, 12]
FEW = groups([3, 40, 8, 20, 5], 2, 0.5)


def lines(rng):
    g, x = np.divmod(np.arange(40), 5)
    start, trend = rng.normal(size=(2, 8))[:, g]
    data = {"g": g, "x": x, "y": start + 0.5 * trend * x + rng.normal(size=40)}
    return data | {"mean": start + 2 * trend}  # each group's own, where x is 4


def similar(rng):
    g = np.arange(32) // 4
    mean = 0.5 * rng.normal(size=8)[g]
    return {"g": g, "y": mean + rng.normal(size=32), "mean": mean}


def crossed(rng):
    a, b = np.divmod(rng.choice(120, 90, replace=False), 10)
    y = rng.normal(size=12)[a] + 0.7 * rng.normal(size=10)[b] + rng.normal(size=90)
    return {"a": a, "b": b, "x": b % 2, "y": y}


def slope(formula, **options):
    return lambda d: row(bh.lmm(formula, d, **options), 1)


def setting(call, data, draw, ours, truth=0.0, in_r="the same in lmerTest"):
    return Setting(call, data, draw, truth, ours, in_r=in_r, reps=300)


SETTINGS = [
    setting("`lmm`", "4 groups of 10", groups([10] * 4, 2), slope(INTERCEPTS)),
    setting("`lmm`", "6 groups of 3 to 30", groups(UNEVEN, 3), slope(INTERCEPTS)),
    setting("`lmm`", "the same, weakly correlated", groups(UNEVEN, 3, 0.3), slope(INTERCEPTS)),
    setting("`lmm`", "5 groups of 3 to 40, weakly correlated", FEW, slope(INTERCEPTS)),
    setting(
        "`lmm`, Kenward–Roger",
        "5 groups of 3 to 40, weakly correlated",
        FEW,
        slope(INTERCEPTS, df="kenward-roger"),
    ),
    setting(
        "`lmm`, Kenward–Roger",
        "6 groups of 3 to 30",
        groups(UNEVEN, 3),
        slope(INTERCEPTS, df="kenward-roger"),
    ),
    setting("`lmm`", "random slopes in 8 groups of 5", lines, slope(SLOPES)),
    setting("`lmm`", "12 × 10 crossed groups", crossed, slope("y ~ x + (1 | a) + (1 | b)")),
    setting(
        "`predict` after `lmm`",
        "a known group's mean, of 8 groups of 5",
        lines,
        lambda d: row(bh.lmm(SLOPES, d).predict({"x": 4, "g": 0})),
        lambda d: d["mean"][0],
        "none in lme4",
    ),
    setting(
        "`predict` after `lmm`",
        "a known group's mean, of 8 similar groups of 4",
        similar,
        lambda d: row(bh.lmm("y ~ 1 + (1 | g)", d).predict({"g": 0})),
        lambda d: d["mean"][0],
        "none in lme4",
    ),
    setting(
        "`lmm`, profile",
        "the standard deviation of 6 groups of 3 to 30",
        groups(UNEVEN, 3),
        lambda d: bh.lmm(INTERCEPTS, d, profile=True).components.row(0, named=True),
        1.0,
        "lme4 profiles the ML likelihood",
    ),
]
