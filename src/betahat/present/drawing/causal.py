"""Adjustment, balance between arms, and sensitivity to what was not measured."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from betahat.errors import BetahatError
from betahat.present.drawing import canvas, densities
from betahat.present.drawing.canvas import BLUE, GREY, INK, RED, Figure, numbers
from betahat.present.drawing.estimates import MOST_ROWS, confidence, dots, heading, rows_of
from betahat.wording import amount, number

if TYPE_CHECKING:
    from betahat.questions.causal.adjust import Adjustment
    from betahat.questions.causal.sensitivity import Sensitivity
    from betahat.questions.causal.treatment import TreatmentEffect

_BALANCED = 0.1


def adjustment(result: Adjustment) -> Figure:
    """The crude and adjusted effects, their difference, and the effect in each stratum."""
    tables = [table for table in (result.table, result.strata) if table is not None]
    table = pl.concat(t["term", "estimate", "conf_low", "conf_high"] for t in tables)
    return dots(heading(result), table["term"].to_list(), table, caption=confidence(result))


def balance(result: TreatmentEffect) -> Figure:
    """Love's plot: each covariate's standardised difference, before and after adjustment."""
    table = result.balance.sort(pl.col("smd_before").abs(), descending=True)
    if table.is_empty():
        raise BetahatError('There are no covariates to balance. Use the kind "estimates".')
    names, cut = canvas.first_few(table["term"].to_list(), "covariates", MOST_ROWS)
    caption = f"Differences within the band, ±{_BALANCED}, are commonly taken as balanced.{cut}"
    figure, axes = rows_of(f"Balance between the arms of {result.treatment}", names, caption)
    figure.set_figheight(figure.get_figheight() + 0.3)
    before, after = (numbers(table[f"smd_{when}"])[:MOST_ROWS] for when in ("before", "after"))
    places = np.arange(len(names))
    axes.use_sticky_edges = False
    axes.axvspan(-_BALANCED, _BALANCED, color=GREY, alpha=0.12, linewidth=0)
    canvas.rule(axes, x=0)
    axes.hlines(places, before, after, color=GREY, linewidth=0.8)
    (first,) = axes.plot(before, places, "s", color=RED, markerfacecolor="white")
    (second,) = axes.plot(after, places, "o", color=BLUE)
    canvas.legend(axes, [(first, "Before"), (second, "After adjustment")])
    canvas.label(axes, f"Standardised difference, {result.treated} − {result.control}")
    return figure


def overlap(result: TreatmentEffect) -> Figure:
    """The propensity score in each arm, back to back."""
    caption = "Where only one arm has rows, the effect rests on extrapolation."
    figure, (axes,) = canvas.panels(f"Overlap of the arms of {result.treatment}", caption=caption)
    bins, entries = np.linspace(0, 1, 41), []
    for arm, name, sign, colour in ((1, result.treated, 1, BLUE), (0, result.control, -1, RED)):
        shares = densities.heights(result.propensity[result.arm == arm], bins) * np.diff(bins)
        entries.append((axes.stairs(sign * shares, bins, fill=True, color=(colour, 0.7)), name))
    axes.yaxis.set_major_formatter(lambda share, _: f"{abs(100 * share):.6g}%")
    canvas.legend(axes, entries, result.treatment)
    canvas.label(axes, f"Chance that {result.treatment} is {result.treated}", "Share of the arm")
    return figure


def contours(result: Sensitivity) -> Figure:
    """The estimate under a confounder of each strength (Cinelli and Hazlett 2020)."""
    bounds = [] if result.bounds is None else result.bounds.rows(named=True)
    strengths = [row[key] for row in bounds for key in ("r2_term", "r2_response")]
    reach = float(np.clip(1.35 * np.nanmax([result.robustness_value, *strengths]), 0.02, 0.99))
    steps = reach * np.linspace(0, 1, 121) ** 2  # the contours bend sharply near the axes
    x, y = np.meshgrid(steps, steps)
    z, goal = result.adjusted(x, y), result.estimate * (1 - result.reduce)
    caption = f"Each curve is what the estimate, {number(result.estimate, 3)}, would become. "
    caption += f"On the orange one it is {amount(goal, 3)}."
    figure, (axes,) = canvas.panels(heading(result), caption=caption, size=(6.5, 5.2))
    # Contours are spaced evenly along the diagonal, and labelled where they cross it.
    crossings = reach * np.linspace(0.12, 0.9, 7)
    crossings = crossings[np.abs(crossings - result.robustness_value) > 0.06 * reach]
    levels = np.unique([float(f"{value:.3g}") for value in result.adjusted(crossings, crossings)])
    lines = axes.contour(x, y, z, levels, colors=GREY, linewidths=0.8, linestyles="-")
    axes.clabel(lines, fmt="%g", fontsize=8.5, manual=[(at, at) for at in crossings])
    axes.contour(x, y, z, [goal], colors=RED, linewidths=2, linestyles="-")
    (mark,) = axes.plot(*[result.robustness_value] * 2, "o", color=RED, markersize=7)
    entries = [(mark, f"Robustness value, {number(100 * result.robustness_value, 3)}%")]
    for place, name in enumerate(dict.fromkeys(row["benchmark"] for row in bounds)):
        own = [row for row in bounds if row["benchmark"] == name]
        points = np.array([(row["r2_term"], row["r2_response"]) for row in own])
        look = canvas.series(2 * place, marker=True)
        look["marker"] = "Ds^"[place % 3]
        (line,) = axes.plot(*points.T, linestyle="", markeredgecolor=INK, clip_on=False, **look)
        entries.append((line, f"{', '.join(amount(row['strength']) for row in own)} × {name}"))
    for axis in (axes.xaxis, axes.yaxis):
        canvas.as_percent(axis)
    axes.grid(False)
    canvas.legend(axes, entries)
    strength = "The confounder's partial R² with"
    canvas.label(axes, f"{strength} {result.term}", f"{strength} the response")
    return figure
