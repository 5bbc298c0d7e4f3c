"""Simulated fits. The answers compared are the estimates' means and spreads, and the coverage."""

from functools import partial

import numpy as np
from harness import Race, additive, linear_data

import betahat as bh

COEF = np.array([1, 2, -1, 0.5, 0, 0.25])


def ours(frame, reps):
    table = bh.simulate(additive(5), frame, coef=COEF, reps=reps).table
    return table.select("mean", "sd", "coverage").to_numpy().T


def statsmodels(x, reps):
    from statsmodels.api import OLS

    rng, estimates, covered = np.random.default_rng(0), [], []
    for _ in range(reps):
        fit = OLS(x @ COEF + rng.standard_normal(len(x)), x).fit()
        low, high = fit.conf_int().T
        estimates.append(fit.params)
        covered.append((low <= COEF) & (high >= COEF))
    return [np.mean(estimates, axis=0), np.std(estimates, axis=0, ddof=1), np.mean(covered, axis=0)]


def race_simulation(reps=10_000):
    frame = linear_data(100, 5, seed=1).drop("y")
    x = np.column_stack([np.ones(100), frame.to_numpy()])
    peers = {"statsmodels loop": (partial(statsmodels, x, reps), 50)}
    yield Race(f"{reps:,} simulated fits of 100 × 5", partial(ours, frame, reps), peers)
