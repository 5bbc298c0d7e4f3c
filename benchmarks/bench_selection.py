"""Searches and validation. The answers compared are residual sums of squares, or mean errors."""

import os
import sys
import tempfile
from functools import partial

import numpy as np
import polars as pl
from harness import R, Race, additive, command, linear_data

import betahat as bh


def signal(rows, columns, active):
    """Normal predictors, of which the first `active` have normal coefficients."""
    frame, rng = linear_data(rows, columns).drop("y"), np.random.default_rng(1)
    y = frame.to_numpy()[:, :active] @ rng.normal(size=active) + rng.normal(size=rows)
    return frame.with_columns(y=y)


def subsets(formula, frame):
    return bh.best_subsets(formula, frame).table["rss"][1:]


def race_subsets(rows=1000, columns=40):
    formula = additive(columns)
    leaps = f"summary(regsubsets({formula}, d, nvmax = {columns}))$rss"
    for name, active in (("dense", columns), ("sparse", 5)):
        frame = signal(rows, columns, active)
        peers = {
            "leaps": (R(leaps, frame, ("leaps",)), 500),
            "lmSubsets": (
                R(
                    f"deviance(lmSubsets({formula}, d), size = 2:{columns + 1})",
                    frame,
                    ("lmSubsets",),
                ),
                2,
            ),
        }
        title = f"best subsets, {rows:,} × {columns}, {name} signal"
        yield Race(title, partial(subsets, formula, frame), peers)


def steps(formula, frame):
    return bh.stepwise(formula, frame).table["rss"]


def race_stepwise(rows=10**4, columns=60):
    frame, formula = signal(rows, columns, columns // 6), additive(columns)
    peers = {"R step": (R(f"step(lm({formula}, d), trace = 0)$anova$`Resid. Dev`", frame), 200)}
    yield Race(f"stepwise, {rows:,} × {columns}", partial(steps, formula, frame), peers)


def validate(formula, frame):
    return bh.cv(bh.lm(formula, frame), folds="fold").mse


def scikit_learn(x, y, folds):
    from sklearn.linear_model import LinearRegression
    from sklearn.model_selection import PredefinedSplit, cross_val_predict

    predicted = cross_val_predict(LinearRegression(), x, y, cv=PredefinedSplit(folds))
    return np.mean((y - predicted) ** 2)


def race_validation(rows=10**5, columns=50):
    frame = linear_data(rows, columns).with_columns(fold=pl.int_range(rows) % 10)
    arrays = (part.to_numpy() for part in (frame.drop("y", "fold"), frame["y"], frame["fold"]))
    peers = {"scikit-learn": (partial(scikit_learn, *arrays), 2)}
    title = f"10-fold validation, {rows:,} × {columns}"
    yield Race(title, partial(validate, additive(columns), frame), peers)


_FIRST_CALL = """
import time, betahat as bh
formula, data = "sales ~ TV * radio", bh.example("marketing")
bh.stepwise(formula, data)
start = time.perf_counter()
bh.best_subsets(formula, data)
print(time.perf_counter() - start)
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["NUMBA_CACHE_DIR"] = folder
        for state in ("compiling", "from the cache"):
            seconds = float(command(sys.executable, "-c", _FIRST_CALL))
            print(f"first call of best_subsets, {state}: {seconds:.2f} s")
