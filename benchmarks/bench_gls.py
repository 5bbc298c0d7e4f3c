"""Generalised and two-stage least squares. The answers compared are standard errors."""

from functools import partial

import numpy as np
import polars as pl
from harness import R, Race, additive, growth, linear_data

import betahat as bh

VISITS = 10


def panel(rows, columns=5):
    """AR(1) errors in groups, twice as wide in one arm, about a positive mean."""
    frame, rng = linear_data(rows, columns), np.random.default_rng(1)
    errors = rng.normal(size=(rows // VISITS, VISITS))
    for visit in range(1, VISITS):
        errors[:, visit] += 0.7 * errors[:, visit - 1]
    g, t = np.divmod(np.arange(rows), VISITS)
    y = 30 + frame["y"] + errors.ravel() * (1 + g % 2)
    return frame.with_columns(y=y, g=g, t=t, arm=pl.Series(np.array(["a", "b"])[g % 2]))


def instrumented(rows, columns=20):
    """d shares an unmeasured cause with y, and z1 and z2 move it."""
    frame, rng = linear_data(rows, columns), np.random.default_rng(1)
    z1, z2, hidden, noise = rng.normal(size=(4, rows))
    d = z1 + z2 / 2 + hidden + noise
    g = rng.integers(1000, size=rows)
    return frame.with_columns(y=frame["y"] + d + hidden, d=d, z1=z1, z2=z2, g=g)


def gls_errors(frame, **options):
    return bh.gls(additive(5), frame, **options).table["std_error"]


def iv_errors(frame, **options):
    formula = additive(20).replace("~", "~ d +")
    fit = bh.iv(formula, frame, endogenous="d", instruments=["z1", "z2"], **options)
    return fit.table["std_error"]


def race_gls(rows=10**5):
    frame = panel(rows)
    ar1 = {"correlation": "ar1", "group": "g", "time": "t"}
    exchangeable = {"correlation": "exchangeable", "group": "g"}
    mean = 30 + 3 * frame["x1"]
    growing = frame.with_columns(y=mean * (1 + (frame["y"] - 30) / 50))
    for name, options, arguments in (
        ("AR(1)", ar1, "corAR1(form = ~ t | g)"),
        ("exchangeable", exchangeable, "corCompSymm(form = ~ 1 | g)"),
        (
            "AR(1) and a variance by level",
            ar1 | {"variance": "arm"},
            "corAR1(form = ~ t | g), varIdent(form = ~ 1 | arm)",
        ),
        ("power of the mean", {"variance": "power"}, "weights = varPower()"),
    ):
        data = growing if options.get("variance") == "power" else frame
        peer = R(f"sqrt(diag(vcov(gls({additive(5)}, d, {arguments}))))", data, ("nlme",))
        ours = partial(gls_errors, data, **options)
        yield Race(f"gls, {name}, {rows:,} × 6", ours, {"nlme": (peer, 20)}, 1e-4)
    name = f"gls, AR(1), {10 * rows:,} × 6"
    yield growth(name, partial(gls_errors, **ar1), panel, 10 * rows, 1 / 2)


def race_iv(rows=10**6):
    frame = instrumented(rows)
    for name, options, vcov in (
        ("classical", {}, "'iid'"),
        ("HC1", {"cov": "HC1"}, "'hetero'"),
        ("clustered", {"cluster": "g"}, "~ g"),
    ):
        peer = R(f"se(feols({additive(20)} | d ~ z1 + z2, d, vcov = {vcov}))", frame, ("fixest",))
        ours = partial(iv_errors, frame, **options)
        yield Race(f"iv, {name}, {rows:,} × 21", ours, {"fixest": (peer, 2)})
    yield growth(f"iv, classical, {rows:,} × 21", iv_errors, instrumented, rows, 1 / 2)
