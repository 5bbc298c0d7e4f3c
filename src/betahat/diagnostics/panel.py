"""Checks of a fit with absorbed effects: correlation within groups, and staggered treatment."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import permutations

import numpy as np
import polars as pl
from scipy import special

from betahat.arrays import Array, Indices
from betahat.covariance.sandwich import estimate_covariance
from betahat.covariance.spec import CovarianceSpec
from betahat.design.batch import Batch
from betahat.design.effects import EffectLevels
from betahat.design.rows import Rows
from betahat.errors import without_warnings
from betahat.fit.diagnosis import HANDLED, MINOR, PROBLEM, UNTESTED, Check, Diagnosis
from betahat.fit.fit import Fit
from betahat.notes import option
from betahat.wording import amount, counted

_CLUSTERING = Check(
    "clustering", "Are a group's rows independent?", "Clustered standard error over the fit's"
)
_TIMING = Check("staggered", "Does treatment start at one time?", "Sum of the negative weights")
_WIDER = 1.15
_FEWEST_CLUSTERS = 6
_NEGLIGIBLE = 1e-9
_TIME = re.compile(r"(?i)year|yr|quarter|month|week|day|date|time|period|wave|^t$")


def panel_checks(fit: Fit) -> Iterator[Diagnosis]:
    if not (fit.absorbed and fit.rows and fit.panel_unit):
        return
    yield _clustering(fit, fit.panel_unit)
    if found := next(_staggered(fit, fit.rows, fit.absorbed.effects), None):
        yield found


def _clustering(fit: Fit, name: str) -> Diagnosis:
    """Effects take out a group's mean, but not a drift (Bertrand, Duflo and Mullainathan 2004)."""
    found = Diagnosis(_CLUSTERING)
    if fit.dependence.clusters or fit.dependence.serial:
        return found.ruled(HANDLED, f"The standard errors are {fit.covariance.description}.")
    if not (fit.scores and fit.df_model and len(fit.scores.rows.groups[name]) > 2):
        return found.ruled(UNTESTED, "This fit gives no clustered errors to compare with.")
    with without_warnings():
        covariance, _ = estimate_covariance(CovarianceSpec.of(None, name), fit.scores)
    own, clustered = fit.reported, fit.reported._replace(covariance=covariance)
    ratios = clustered.std_error / own.std_error
    groups = len(fit.scores.rows.groups[name])
    df = np.minimum(clustered.df, groups - 1)
    chances = special.chdtrc(df, df * ratios**2)
    if not (tested := np.count_nonzero(chances >= 0)):
        return found.ruled(UNTESTED, f"No estimate has a standard error by `{name}`.")
    worst = int(np.nanargmin(chances))
    found = Diagnosis(_CLUSTERING, float(ratios[worst]), min(tested * float(chances[worst]), 1))
    if not found.clear:
        return found
    text = (
        f"Clustered by `{name}`, the standard error of `{fit.design.names[worst]}` would be "
        f"{amount(ratios[worst], 3)} times as large."
    )
    if ratios[worst] < _WIDER:
        return found.ruled(MINOR, text)
    if groups < _FEWEST_CLUSTERS:
        remedy = f"{groups} groups are too few to cluster by. Let the slope differ by `{name}`."
        return found.ruled(PROBLEM, text, remedy)
    return found.ruled(PROBLEM, text, "Use " + option("cluster", name) + ".")


def _staggered(fit: Fit, rows: Rows, effects: Sequence[EffectLevels]) -> Iterator[Diagnosis]:
    """A finding for each treatment of zeros and ones that stays on, and starts at several times."""
    pairs = [(unit, time) for unit, time in permutations(effects, 2) if time.width == 1]
    if not pairs:
        return
    unit, time = max(pairs, key=lambda pair: (_time_like(fit, pair[1]), len(pair[0].levels)))
    for term in fit.design.terms:
        if len(term.columns) == 1 and fit.solution.kept[column := term.columns[0]]:
            starts = _starts(rows, column, unit, time)
            if starts > 1:
                yield _weights(fit, rows, column, starts)


def _time_like(fit: Fit, effect: EffectLevels) -> tuple[bool, ...]:
    name = effect.effect.columns[-1]
    dated = effect.parts[-1].kind == "date"
    return name == fit.dependence.time, dated, bool(_TIME.search(name))


def _values(rows: Rows, column: int, batch: Batch) -> Array:
    return np.asarray(batch.matrix.dense[column] + rows.shift.by[column])


def _starts(rows: Rows, column: int, unit: EffectLevels, time: EffectLevels) -> int:
    """The fewest starting times that would explain a treatment's column; 0 if it is none."""
    if not np.isin(_values(rows, column, rows.first()), (0, 1)).all():
        return 0
    periods, name = time.parts[-1], time.effect.columns[-1]
    bounds = pl.col("off").max(), pl.col("on").min(), pl.col("binary").all()

    def measure(batch: Batch) -> pl.DataFrame:
        values, when = _values(rows, column, batch), periods.codes(batch.column(name))
        columns: dict[str, Indices] = {
            "unit": unit.codes(batch.block, batch.frame.used),
            "off": np.where(values == 0, when, -1),
            "on": np.where(values == 1, when, len(periods)),
        }
        table = pl.DataFrame(columns).with_columns(binary=np.isin(values, (0, 1)))
        return table.group_by("unit").agg(bounds)

    units = pl.concat(rows.map(measure)).group_by("unit").agg(bounds)
    if not (units["binary"] & (units["off"] < units["on"])).all():
        return 0
    # A unit started after its last row without treatment, and by its first with it.
    count, last = 0, -1
    for on, off in (
        units.filter(pl.col("on") < len(periods))["on", "off"].unique().sort("on").rows()
    ):
        if not count or off >= last:
            count, last = count + 1, on
    return count


def _weights(fit: Fit, rows: Rows, column: int, starts: int) -> Diagnosis:
    """The estimate is Σwᵢτᵢ over the treated rows (de Chaisemartin and D'Haultfœuille 2020).

    Each w is the row's residual of the treatment on the other terms and the effects, rescaled.
    """
    direction = fit.solution.basis @ fit.solution.loadings[column]

    def measure(batch: Batch) -> Array:
        whitened, treated = batch.whitened(), _values(rows, column, batch) == 1
        weights = (whitened.dot(direction) * whitened.dense[0])[treated]
        negative = weights < -_NEGLIGIBLE / fit.n
        return np.array([weights[negative].sum(), negative.sum(), treated.sum()])

    total, negative, treated = rows.reduce(measure).tolist()
    text = (
        f"`{fit.design.names[column]}` starts at {starts:,} different times. If its effect differs "
        "by group or grows with time, two-way effects can be biased, even in sign, because rows "
        "that are already treated serve as controls. "
    )
    remedy = "Compare each starting group with the untreated alone, by " + option("subset") + "."
    if not negative:
        text += "Here no treated row has a negative weight, so the estimate averages their effects."
        return Diagnosis(_TIMING, 0.0).ruled(MINOR, text)
    text += (
        f"Here {negative:,.0f} of the {counted(int(treated), 'treated row')} have negative "
        f"weights, which sum to {amount(total, 3)}, where all the weights sum to 1."
    )
    return Diagnosis(_TIMING, total).ruled(PROBLEM, text, remedy)
