"""2,000 bootstrap fits. The standard errors agree to within the resampling's own noise."""

from functools import partial

import numpy as np
from harness import R, Race, additive, linear_data

import betahat as bh

REPS = 2000
# Each side's standard errors vary by 1/√(2·REPS), or 1.6%.
NOISE = 0.1


def errors(formula, frame, method, cluster):
    fit = bh.lm(formula, frame, cluster=cluster)
    return bh.bootstrap(fit, reps=REPS, method=method).table["std_error"]


def race_bootstrap(rows=10_000):
    formula = additive(10)
    frame = linear_data(rows, 10).with_columns(g=np.arange(rows) % (rows // 20))
    for method, kind, cluster in (
        ("pairs", "xy", None),
        ("pairs", "xy", "g"),
        ("wild", "wild", None),
        ("residual", "residual", None),
    ):
        options = f"R = {REPS}, type = '{kind}'" + (", cluster = d$g" if cluster else "")
        peer = R(f"sqrt(diag(vcovBS(lm({formula}, d), {options})))", frame, ("sandwich",))
        yield Race(
            f"{method} bootstrap{' by cluster' if cluster else ''}, {REPS:,} fits of {rows:,} × 10",
            partial(errors, formula, frame, method, cluster),
            {"sandwich::vcovBS": (peer, 20)},
            NOISE,
        )
