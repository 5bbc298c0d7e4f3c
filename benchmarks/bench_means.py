"""Marginal means, contrasts and what-if, from the data to the table. Estimates are compared."""

from functools import partial

import numpy as np
import polars as pl
from harness import R, Race, additive, linear_data

import betahat as bh


def factor_data(rows, sizes):
    """Factors g1, g2, ... with so many levels each, beside two numbers."""
    rng = np.random.default_rng(1)
    factors = {f"g{j + 1}": rng.integers(100, 100 + size, rows) for j, size in enumerate(sizes)}
    return linear_data(rows, 2).hstack(pl.DataFrame(factors).select(pl.all().cast(str) + "a"))


def marginal_means(formula, frame):
    return bh.means(bh.lm(formula, frame), "g1").table["estimate"]


def tukey(formula, frame):
    return bh.contrasts(bh.lm(formula, frame), "g1").table["conf_low"]


def what_if(formula, frame):
    return bh.what_if(bh.lm(formula, frame), {"x1": 1}).table.select("estimate", "std_error").row(0)


def race_means(rows=10**4, factors=8):
    frame = factor_data(rows, [4] * factors)
    formula = "y ~ x1 + x2 + " + " + ".join(f"g{j + 1}" for j in range(factors))
    code = f"summary(emmeans(lm({formula}, d), ~ g1, rg.limit = 1e6))$emmean"
    peers = {"emmeans": (R(code, frame, ("emmeans",)), 2)}
    yield Race(f"means over {factors} factors", partial(marginal_means, formula, frame), peers)


def race_contrasts(rows=10**4, levels=50):
    frame, formula = factor_data(rows, [levels, 3]), "y ~ g1 + g2 + x1"
    code = f"summary(pairs(emmeans(lm({formula}, d), ~ g1)), infer = TRUE)$lower.CL"
    peers = {"emmeans": (R(code, frame, ("emmeans",)), 2)}
    # R's qtukey is good to four digits.
    yield Race(f"Tukey's pairs of {levels} levels", partial(tukey, formula, frame), peers, 1e-4)


def race_what_if(rows=10**6, columns=20):
    frame, formula = linear_data(rows, columns), f"{additive(columns)} + x1:x2"
    code = f"""
        fit <- lm({formula}, d)
        g <- colMeans(model.matrix(terms(fit), transform(d, x1 = x1 + 1)) - model.matrix(fit))
        c(g %*% coef(fit), sqrt(g %*% vcov(fit) %*% g))"""
    peers = {"R lm + model.matrix": (R(code, frame), 2)}
    yield Race(f"what-if, {rows:,} × {columns}", partial(what_if, formula, frame), peers)
