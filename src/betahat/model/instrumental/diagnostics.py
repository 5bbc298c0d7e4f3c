"""What the data can say of a set of instruments."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
from scipy import linalg, special

from betahat.arrays import Array
from betahat.model.instrumental.stages import Stages
from betahat.results import Test, f_test

Intervals = tuple[tuple[float, float], ...]

_MOST_SECANTS = 12


def diagnose(stages: Stages, residual: Array) -> dict[str, Test]:
    """The three tests of AER's `ivreg`, given the coordinates of y − Xβ̂.

    With several endogenous columns there is also a first stage for each.
    """
    each = {name: _first_stage(stages, name, column) for name, column in stages.endogenous.items()}
    tests = {"weak_instruments": min(each.values(), key=lambda test: test.statistic)}
    if len(each) > 1:
        tests |= {f"weak_instruments[{name}]": test for name, test in each.items()}
    return tests | {"wu_hausman": _wu_hausman(stages), "sargan": _sargan(stages, residual)}


def _first_stage(stages: Stages, name: str, column: Array) -> Test:
    """The F test that the excluded instruments do not predict an endogenous column."""
    statistic, df = stages.on_instruments(column).test()
    if df and not column[stages.joint.instruments :].any():
        statistic = math.inf
    title = f"Strength of the instruments for {name}"
    return f_test(title, statistic, stages.excluded.shape[1], df)


def cragg_donald(stages: Stages) -> float:
    """The least classical first-stage F of any combination of the endogenous columns."""
    joint = stages.joint
    beyond = np.column_stack(list(stages.endogenous.values()))[joint.exogenous :]
    explained = np.linalg.qr(beyond)[0][: joint.instruments - joint.exogenous]
    r2 = float(np.linalg.svd(explained, compute_uv=False)[-1] ** 2)
    scale = (stages.n - stages.z_rank) / stages.excluded.shape[1]
    return r2 / (1 - r2) * scale if r2 < 1 else math.inf


def _wu_hausman(stages: Stages) -> Test:
    """The F test that the first stages' residuals add nothing to the regression of y on X."""
    count = int(stages.factor.independent[stages.joint.instruments : -1].sum())
    statistic, df = math.nan, float(stages.n - stages.kept.sum() - count)
    if count and stages.factor.independent[-1]:
        statistic, df = stages.on_controls().test()
    return f_test("Wu–Hausman test that least squares is consistent", statistic, count, df)


def _sargan(stages: Stages, residual: Array) -> Test:
    """n times the share of the residuals' sum of squares that lies along Z."""
    title = "Sargan test that the instruments agree"
    if not (surplus := stages.z_rank - int(stages.kept.sum())):
        note = "With no more instruments than endogenous columns, their validity cannot be tested."
        return Test(title, math.nan, 0, math.inf, math.nan, (note,))
    along, rss = residual[: stages.joint.instruments], float(residual @ residual)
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
    (x,) = stages.endogenous.values()
    u = stages.factor.r[:, -1] - estimate * x
    start, count = stages.joint.exogenous, stages.excluded.shape[1]
    x, u = x.copy(), u.copy()
    x[:start] = u[:start] = 0
    if not (size := np.linalg.norm(u)):
        return ((estimate, estimate),)
    unit = size / np.linalg.norm(x)  # t = (b − estimate)/unit, and y − bx is along u − tx
    walds = [stages.on_instruments(v / size) for v in (u, u - unit * x, u + unit * x)]
    middle, above, below = (wald.covariance.matrix(wald.directions) for wald in walds)
    g, slope = walds[0].effects, (x @ stages.excluded) * unit / size
    statistic, df = walds[0]._replace(effects=slope).test()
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

    def excess(t: float) -> float:
        statistic, df = stages.on_instruments((u - t * unit * x) / size).test()
        return float(statistic / special.fdtri(count, df, level) - 1)

    pieces = _where(accepted, _singular_points(*terms))
    if len(stages.errors.clusters) > 1:  # clipping eigenvalues leaves Ω only nearly quadratic
        pieces = [(_polished(excess, a), _polished(excess, b)) for a, b in pieces]
    return tuple((float(estimate + unit * a), float(estimate + unit * b)) for a, b in pieces)


def _polished(function: Callable[[float], float], guess: float) -> float:
    """The root near a guess by the secant method, or the guess if there is none."""
    if not math.isfinite(guess):
        return guess
    last, root = guess * (1 + 1e-3), guess
    before = function(last)
    for _ in range(_MOST_SECANTS):
        if abs(value := function(root)) < 1e-10:
            return root
        if not abs(value - before) > 0:
            break
        last, root, before = root, root - value * (root - last) / (value - before), value
        if abs(root - guess) > abs(guess):
            break
    return guess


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
