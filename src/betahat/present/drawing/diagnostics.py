"""Influence, variance inflation and the checks."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from betahat.arrays import Array
from betahat.data.sampling import RowSample
from betahat.design.batch import Batch
from betahat.diagnostics.deletion import LARGE_COOKS_D, Deletion, InfluenceMeasures
from betahat.errors import BetahatError
from betahat.fit.fit import Fit
from betahat.present.drawing import canvas
from betahat.present.drawing.canvas import Figure, numbers
from betahat.present.drawing.cloud import Cloud, shading
from betahat.present.drawing.estimates import bars, heading
from betahat.present.drawing.residuals import name_points
from betahat.wording import number, p_clause

if TYPE_CHECKING:
    from betahat.diagnostics.check import Checks
    from betahat.diagnostics.influence import Influence
    from betahat.diagnostics.vif import Inflation

_NAMED = 5
_SMALLEST_P = 1e-6
_CHECKS = {
    "reset": "Shape (RESET)",
    "breusch_pagan": "Equal variance (Breusch–Pagan)",
    "shapiro_wilk": "Normality (Shapiro–Wilk)",
    "durbin_watson": "Independence (Durbin–Watson)",
}


def cooks_d(result: Influence) -> Figure:
    """Cook's distance, row by row."""
    figure = _influence(result.fit, lambda row, m: (row, m.cooks_d), "Row", "Cook's distance")
    if figure.axes[0].get_ylim()[1] > LARGE_COOKS_D:
        canvas.rule(figure.axes[0], y=LARGE_COOKS_D)
    return figure


def leverage(result: Influence) -> Figure:
    """Studentised residuals against leverage."""
    names = "Leverage", "Studentised residual"
    figure = _influence(result.fit, lambda _, m: (m.leverage, m.student_resid), *names)
    canvas.rule(figure.axes[0], y=0)
    return figure


def _influence(
    fit: Fit, choose: Callable[[Array, InfluenceMeasures], tuple[Array, Array]], x: str, y: str
) -> Figure:
    """From the fit's rows, since the result's table may have been streamed to a file."""
    deletion = Deletion(fit)

    def measure(batch: Batch) -> tuple[Cloud, RowSample]:
        row, measures = np.asarray(batch.origins() + 1, float), deletion(batch, batch.whitened())
        points, size = choose(row, measures), measures.cooks_d
        return Cloud(*points), RowSample(-size, np.array([*points, row, size]), _NAMED)

    cloud, largest = fit.require_rows("This plot").reduce(measure)
    if not len(cloud.x):
        raise BetahatError("The fit is perfect, so no row has an influence to draw.")
    caption = "Numbers are the rows that move the fit most, counted from 1." + shading(cloud)
    figure, (axes,) = canvas.panels(f"Influence on {fit.design.response}", caption=caption)
    cloud.draw(axes)
    name_points(axes, largest.values)
    canvas.label(axes, x, y)
    return figure


def vif(result: Inflation) -> Figure:
    """How many times wider each term's intervals are than if it were unrelated to the others."""
    table = result.table.fill_nan(None).sort("widening", descending=True)
    widening, vifs = numbers(table["widening"]), numbers(table["vif"])
    texts = [f"VIF {number(value, 3)}" if np.isfinite(value) else "aliased" for value in vifs]
    axis = "Widening of its confidence intervals"
    caption = "At the dashed line, a term is unrelated to the others."
    names = table["term"].to_list()
    figure, axes = bars(heading(result), names, widening, texts, axis=axis, caption=caption)
    canvas.rule(axes, x=1)
    return figure


def checks(result: Checks) -> Figure:
    """The evidence against each assumption, and its verdict."""
    table = result.table
    p_values, verdicts = numbers(table["p_value"]), table["verdict"].to_list()
    figure, axes = bars(
        heading(result),
        [_CHECKS.get(name, name.replace("_", " ").capitalize()) for name in table["check"]],
        -np.log10(np.maximum(p_values, _SMALLEST_P)),
        [
            v if np.isnan(p) else f"{v}, {p_clause(p)}"
            for v, p in zip(verdicts, p_values, strict=True)
        ],
        axis="p-value",
        caption="A longer bar is stronger evidence of a departure, which may still be too small to "
        "matter. Orange marks a problem, and the dashed line p = 0.05.",
        marked=np.array(verdicts) == "problem",
    )
    axes.set_xticks([0, 1, 2, 3, 4, 6], ["1", "0.1", "0.01", "0.001", "0.0001", "≤ 1e-6"])
    axes.set_xlim(0, 6.1)
    canvas.rule(axes, x=-np.log10(0.05))
    return figure
