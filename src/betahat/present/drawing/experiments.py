"""Interaction plots, power curves, calibration and the terms' shares of R²."""

from __future__ import annotations

from itertools import combinations

import numpy as np

from betahat.data.source import as_names
from betahat.errors import BetahatError
from betahat.fit.fit import Fit
from betahat.inference.importance import Importance
from betahat.inference.marginal.axes import Predictors
from betahat.inference.marginal.cells import cell_labels
from betahat.inference.marginal.layout import Marginal
from betahat.inference.marginal.means import means
from betahat.inference.power import Power
from betahat.present.drawing import canvas
from betahat.present.drawing.canvas import BLUE, COLOURS, INK, RED, Figure, Terms, numbers
from betahat.present.drawing.estimates import bars, confidence, heading
from betahat.questions.calibrate import Calibration
from betahat.wording import listing, percent


def interaction(
    fit: Fit, *, terms: Terms = None, level: float | None = None, weights: str = "proportional"
) -> Figure:
    """The means of two factors, by default the first two that interact."""
    predictors = Predictors(fit)
    factors = [name for name in predictors.names if predictors.usual(name).levels]
    if not (names := as_names(terms)) and len(factors) < 2:
        raise BetahatError('An interaction plot needs two factors. Use the kind "effects".')
    pairs = sorted(combinations(factors, 2), key=lambda p: p[1] not in predictors.partners(p[0]))
    names = names or tuple(sorted(pairs[0], key=lambda name: -predictors.usual(name).size))
    term = names[0] if len(names) == 1 else names
    return joined_means(means(fit, term, weights=weights, level=level or fit.level))


def joined_means(result: Marginal) -> Figure:
    """Means along the first factor, with a line for each level of the second.

    Any other factors make the panels.
    """
    if result.kind != "means":
        raise BetahatError(f'This plot is of means. For {result.kind}, use the kind "estimates".')
    across, lines, rest = result.axes[0], result.axes[1:2], result.axes[2:]
    if len(names := cell_labels(lines, named=False)) > 2 * len(COLOURS):
        raise BetahatError(f"`{lines[0].name}` has too many levels for a line each. Name it first.")
    titles, cut = canvas.first_few(cell_labels(rest, named=True), "panels")
    caption = confidence(result, "Bars")
    caption += " Without an interaction, the lines are parallel on the model's scale." * bool(lines)
    caption += f" {result.conditions}." if result.conditions else ""
    title = f"{result.response} by {listing((a.name for a in result.axes), quote='')}"
    figure, panels = canvas.panels(title, len(titles), caption=caption + cut, sharey=True)
    columns = canvas.with_intervals(result.table)
    cells = np.stack([column.reshape(-1, len(names), across.size) for column in columns], axis=2)
    for axes, words, own in zip(panels, titles, cells, strict=False):
        drawn = []
        for place, (mean, low, high) in enumerate(own):
            look = canvas.series(place) | canvas.series(place, marker=True)
            x = np.arange(across.size) + 0.2 * (place - (len(names) - 1) / 2) / len(names)
            axes.vlines(x, low, high, color=look["color"], linewidth=1.2)
            drawn += axes.plot(x, mean, markersize=5.5, linewidth=1.6, **look)
        canvas.name_columns(axes, across.labels)
        first = axes is panels[0]
        canvas.label(
            axes, f"{across.name} ({words})" if words else across.name, result.response * first
        )
        if lines and first:
            canvas.legend(axes, list(zip(drawn, names, strict=True)), lines[0].name)
    return figure


def power_curve(result: Power) -> Figure:
    """The power against the number of rows, with those in the table marked."""
    curve, n, power = result.curve, numbers(result.table["n"]), numbers(result.table["power"])
    sizes = np.linspace(curve.rows_for(0), max(curve.rows_for(0.98), 1.15 * n.max()), 300)
    caption = result.subheading + ". The dashed line is at 80%."
    figure, (axes,) = canvas.panels(heading(result), caption=caption)
    axes.plot(sizes, curve(sizes), color=BLUE, linewidth=1.8)
    axes.plot(n, power, "o", color=RED)
    for rows, chance in zip(n, power, strict=True) if len(n) <= 6 else ():
        words = f"{rows:,.0f} rows: {chance:.0%}"
        axes.annotate(words, (rows, chance), (6, -12), textcoords="offset points", size=9)
    canvas.rule(axes, y=0.8)
    axes.set(xlim=(0, sizes[-1]), ylim=(0, 1.02))
    canvas.as_percent(axes.yaxis)
    canvas.label(axes, "Rows in the study", "Power")
    return figure


def calibration(result: Calibration) -> Figure:
    """The fit and its band, with each response read across to the predictor."""
    curve, table = result.curve, result.table
    estimate, low, high = canvas.with_intervals(table)
    ends = np.r_[curve.range, estimate, low, high]
    ends = ends[np.isfinite(ends)]
    x = np.linspace(max(ends.min(), curve.x[0]), min(ends.max(), curve.x[-1]), 200)
    link, own_scale = curve.fit.link, result.scale == "response"
    fitted, *band = (link.inverse(part) if own_scale else part for part in curve(x))
    caption = f"The band is the {percent(result.level)} {result.interval} band. Each orange line "
    caption += "is a response, drawn across the values at which the band holds it."
    figure, (axes,) = canvas.panels(heading(result), caption=caption)
    axes.fill_between(x, band[0], band[1], color=BLUE, alpha=0.18, linewidth=0)
    axes.plot(x, fitted, color=BLUE, linewidth=1.8)
    y = numbers(table["response"])
    axes.hlines(y, np.maximum(low, x[0]), np.minimum(high, x[-1]), color=RED, linewidth=1.8)
    axes.plot(estimate, y, "o", color=INK, markersize=5)
    response = link.name if own_scale else curve.fit.design.response
    canvas.label(axes, result.variable, response)
    return figure


def shares(result: Importance) -> Figure:
    """Each term's part of R², largest first."""
    table = result.table.sort("share", descending=True)
    values, caption = numbers(table["share"]), result.subheading + "."
    texts, axis = [f"{value:.1%}" for value in values], "Share of the variation explained"
    names = table["term"].to_list()
    figure, axes = bars(heading(result), names, values, texts, axis=axis, caption=caption)
    canvas.as_percent(axes.xaxis)
    return figure
