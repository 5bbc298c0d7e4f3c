"""Diagnostics of a fit that is already made."""

from harness import R, Race, additive, linear_data

import betahat as bh

ROWS, COLUMNS = 800_000, 24

_INFLUENCE = """
all <- list(hatvalues(m), rstandard(m), rstudent(m), cooks.distance(m), dffits(m))
sapply(all, function(column) column[1])
"""
_CHECKS = """
c(resettest(m)$statistic, bptest(m)$statistic, dwtest(m)$statistic, max(cooks.distance(m)))
"""


def race_diagnostics():
    frame, formula = linear_data(ROWS, COLUMNS), additive(COLUMNS)
    fit, setup = bh.lm(formula, frame), f"m <- lm({formula}, d)"
    yield Race(
        f"influence, {ROWS:,} × {COLUMNS}",
        lambda: bh.influence(fit).table.row(0),
        {"R's five functions": (R(_INFLUENCE, frame, setup=setup), 10)},
    )
    yield Race(
        f"check, {ROWS:,} × {COLUMNS}",
        lambda: bh.check(fit).table["statistic"][[0, 1, 2, 5]],
        {"lmtest": (R(_CHECKS, frame, ("lmtest",), setup), 2)},
    )
