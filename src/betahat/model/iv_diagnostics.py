"""What the data can say of a set of instruments."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
from scipy import linalg, special

from betahat.arrays import Array
from betahat.model.stages import Stages
from betahat.results import Test, f_test

Intervals = tuple[tuple[float, float], ...]


def diagnose(stages: Stages, regressors: Array, residual: Array) -> dict[str, Test]:
    """The three tests of AER's `ivreg`, and with several endogenous columns a first stage for each.

    Args:
        stages: The factored model.
        regressors: The coordinates of the columns of X that are estimated.
        residual: The coordinates of y − Xβ̂.
    """
    each = first_stages(stages)
    tests = {"weak_instruments": min(each.values(), key=lambda test: test.statistic)}
    if len(each) > 1:
        tests |= {f"weak_instruments[{name}]": test for name, test in each.items()}
    surplus = stages.axes(0, stages.rows.layout.instruments).shape[1] - regressors.shape[1]
    return tests | {
        "wu_hausman": _wu_hausman(stages, regressors),
        "sargan": _sargan(stages, residual, surplus),
    }


def endogenous_columns(stages: Stages) -> dict[str, Array]:
    """The coordinates of each endogenous column that is estimated, by name."""
    layout = stages.rows.layout
    return {layout.names[place]: stages.factor.r[:, place] for place in stages.endogenous}


def first_stages(stages: Stages) -> dict[str, Test]:
    """For each endogenous column, the F test that the excluded instruments do not predict it."""
    tests, count = {}, stages.excluded.shape[1]
    for name, column in endogenous_columns(stages).items():
        regression = stages.regress(column)
        statistic, df = stages.test_last(regression, count)
        statistic = statistic if regression.rss else math.inf
        tests[name] = f_test(f"Strength of the instruments for {name}", statistic, count, df)
    return tests


def cragg_donald(stages: Stages) -> float:
    """The least classical first-stage F of any combination of the endogenous columns."""
    layout = stages.rows.layout
    beyond = np.column_stack(list(endogenous_columns(stages).values()))[layout.exogenous :]
    explained = np.linalg.qr(beyond)[0][: layout.instruments - layout.exogenous]
    r2 = np.linalg.svd(explained, compute_uv=False)[-1] ** 2
    df = stages.n - stages.axes(0, layout.instruments).shape[1]
    return float(r2 / max(1 - r2, 1e-300) * df / stages.excluded.shape[1])


def _wu_hausman(stages: Stages, regressors: Array) -> Test:
    """The F test that the first stages' residuals add nothing to the regression of y on X."""
    residuals = stages.axes(stages.rows.layout.instruments, len(stages.factor.r) - 1)
    axes = np.linalg.qr(np.column_stack([regressors, residuals]))[0]
    count = residuals.shape[1]
    statistic, df = stages.test_last(stages.regress(stages.factor.r[:, -1], axes), count)
    statistic = statistic if stages.factor.independent[-1] else math.nan
    return f_test("Wu–Hausman test that least squares is consistent", statistic, count, df)


def _sargan(stages: Stages, residual: Array, surplus: int) -> Test:
    """n times the share of the residuals' sum of squares that lies along Z."""
    title = "Sargan test that the instruments agree"
    if not surplus:
        note = "With no more instruments than endogenous columns, their validity cannot be tested."
        return Test(title, math.nan, 0, math.inf, math.nan, (note,))
    along, rss = residual[: stages.rows.layout.instruments], float(residual @ residual)
    statistic = stages.n * float(along @ along) / rss if rss else math.nan
    notes = ("This test assumes independent errors of equal variance, whatever `cov` is.",)
    p_value = float(special.chdtrc(surplus, statistic))
    robust = stages.errors.kind != "classical"
    return Test(title, statistic, surplus, math.inf, p_value, notes if robust else ())


def anderson_rubin(stages: Stages, estimate: float, level: float) -> Intervals | None:
    """The values b for which the instruments do not predict y − bx (Anderson and Rubin 1949).

    The instruments' effects g are linear in b, and their covariance Ω is quadratic. So the
    test's statistic gᵀΩ⁻¹g meets its critical value c where det(cΩ − ggᵀ) = 0, which is a quadratic
    eigenvalue problem. The result is None if Ω is singular, as with too few clusters.
    """
    (x,) = endogenous_columns(stages).values()
    u = stages.factor.r[:, -1] - estimate * x
    start, count = stages.rows.layout.exogenous, stages.excluded.shape[1]
    x, u = x.copy(), u.copy()
    x[:start] = u[:start] = 0
    if not (size := np.linalg.norm(u)):
        return ((estimate, estimate),)
    unit = size / np.linalg.norm(x)  # t = (b − estimate)/unit, and y − bx is along u − tx
    regressions = [stages.regress(v / size) for v in (u, u - unit * x, u + unit * x)]
    covariances = [stages.covariance(regression)[0] for regression in regressions]
    directions = np.eye(regressions[0].rank)[-count:]
    middle, above, below = (covariance.matrix(directions) for covariance in covariances)
    g, slope = regressions[0].effects[-count:], (stages.excluded.T @ x) * unit / size
    statistic, df = covariances[0].wald(directions, slope)
    if not math.isfinite(statistic):
        return None
    # Going through the covariance's own test carries over any small-sample factor in it.
    critical = (
        special.fdtri(count, df, level) * (slope @ np.linalg.solve(middle, slope)) / statistic
    )
    terms = [
        critical * middle - np.outer(g, g),
        critical * (above - below) / 2 + np.outer(g, slope) + np.outer(slope, g),
        critical * ((above + below) / 2 - middle) - np.outer(slope, slope),
    ]

    def accepted(t: float) -> bool:
        return bool(np.linalg.eigvalsh(terms[0] + t * terms[1] + t * t * terms[2])[0] >= 0)

    pieces = _where(accepted, _singular_points(*terms))
    return tuple((float(estimate + unit * a), float(estimate + unit * b)) for a, b in pieces)


def _singular_points(constant: Array, linear: Array, square: Array) -> list[float]:
    """The real t at which constant + t·linear + t²·square is singular, in order."""
    size = max(np.abs(term).max() for term in (constant, linear, square))
    one, zero = size * np.eye(len(square)), np.zeros_like(square)
    roots = linalg.eigvals(
        np.block([[zero, one], [-constant, -linear]]), np.block([[one, zero], [zero, square]])
    )
    return sorted(set(roots[np.isfinite(roots) & (roots.imag == 0)].real.tolist()))


def _where(holds: Callable[[float], bool], ends: list[float]) -> list[tuple[float, float]]:
    """The intervals on which a condition holds, given every point at which it may change."""
    reach = 2 * max(map(abs, ends), default=0) + 1
    pieces: list[tuple[float, float]] = []
    for low, high in pairwise([-math.inf, *ends, math.inf]):
        if holds((max(low, -reach) + min(high, reach)) / 2):
            joined = pieces and pieces[-1][1] == low
            pieces.append((pieces.pop()[0] if joined else low, high))
    return pieces
