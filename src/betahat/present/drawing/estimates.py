"""Dots with intervals, and bars: a row for each named thing."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes

from betahat.arrays import Array, Mask
from betahat.data.source import as_names
from betahat.errors import BetahatError, suggestion
from betahat.present.drawing import canvas
from betahat.present.drawing.canvas import BLUE, GREY, RED, Figure, Terms
from betahat.wording import number, percent

if TYPE_CHECKING:
    from betahat.fit.fit import Fit
    from betahat.present.side_by_side import SideBySide
    from betahat.results import Result

MOST_ROWS = 40
# A level in a column's name, up to the bracket that ends its variable: it may hold a colon.
_LEVEL = re.compile(r"\[.*?\](?=:|$)")


def places_of(names: Sequence[str], terms: Terms) -> list[int]:
    """The places of the names asked for, where a term stands for all its columns.

    By default they are all but an intercept, whose size would dwarf the others.
    """
    places = []
    for term in as_names(terms):
        found = [j for j, name in enumerate(names) if term in (name, _LEVEL.sub("", name))]
        if not found:
            raise BetahatError(f"`{term}` is not a term here. {suggestion(term, names)}")
        places += found
    usual = [j for j, name in enumerate(names) if name != "Intercept"]
    return list(dict.fromkeys(places)) or usual or list(range(len(names)))


def rows_of(title: str, names: Sequence[str], caption: str = "") -> tuple[Figure, Axes]:
    """One panel, as tall as its named rows need."""
    if not names:
        raise BetahatError("This result's table has no rows, so there is nothing to draw.")
    pitch = 0.36 if max(map(len, names)) > 36 else 0.27
    figure, (axes,) = canvas.panels(title, caption=caption, size=(7.5, 1 + pitch * len(names)))
    canvas.name_rows(axes, names)
    return figure, axes


def write_beside(axes: Axes, texts: Sequence[str]) -> None:
    """A column of text to the right of the rows."""
    for place, text in enumerate(texts):
        at = {"xycoords": ("axes fraction", "data"), "textcoords": "offset points"}
        look: dict[str, Any] = {"va": "center", "size": 8.5, "color": GREY, **at}
        axes.annotate(canvas.literal(text, 44, 1), (1, place), (6, 0), **look)


def dots(
    title: str,
    names: Sequence[str],
    table: pl.DataFrame,
    *,
    axis: str = "Estimate",
    caption: str = "",
    null: float | None = 0.0,
    ratios: bool = False,
) -> Figure:
    """An estimate table, with its numbers written beside it and a line at the `null` value.

    `ratios` have a log axis, on which a half and a double are equally far from 1.
    """
    names, cut = canvas.first_few(names, "rows", MOST_ROWS)
    figure, axes = rows_of(title, names, caption + cut)
    estimate, low, high = canvas.with_intervals(table.head(MOST_ROWS))
    places = np.arange(len(names))
    texts = [
        _in_figures(*row) if row[0] or not ratios else "0, with no interval"
        for row in zip(estimate, low, high, strict=True)
    ]
    if ratios:
        estimate, null = np.where(estimate > 0, estimate, np.nan), 1.0
    axes.plot(estimate, places, "o", color=BLUE, markersize=5.5)
    bounded = np.isfinite(low) & np.isfinite(high) & ~((low == 0) & ratios)
    axes.hlines(places[bounded], low[bounded], high[bounded], color=BLUE, linewidth=1.8)
    if null is not None:
        canvas.rule(axes, x=null)
    if ratios:
        canvas.log_x(axes)
    left, right = axes.set_xlim(axes.get_xlim())
    for k in np.flatnonzero(~bounded & (low < high)):  # one-sided: it runs off the panel
        axes.hlines(k, max(low[k], left), min(high[k], right), color=BLUE, linewidth=1.8)
    write_beside(axes, texts)
    canvas.label(axes, axis)
    return figure


def _in_figures(estimate: float, low: float, high: float) -> str:
    if np.isnan(estimate):
        return "not estimable"
    if np.isinf(estimate):
        return "infinite"
    if np.isnan(high - low):
        return number(estimate, 3)
    digits = next((d for d in range(3, 8) if number(low, d - 1) != number(high, d - 1)), 3)
    return "{}  ({}, {})".format(*(number(value, digits) for value in (estimate, low, high)))


def bars(
    title: str,
    names: Sequence[str],
    values: Array,
    texts: Sequence[str],
    *,
    axis: str,
    caption: str = "",
    marked: Mask | bool = False,
) -> tuple[Figure, Axes]:
    """A bar for each name, with some text beside it. The `marked` ones stand out."""
    colours = np.where(np.broadcast_to(marked, len(names)), RED, BLUE)[:MOST_ROWS]
    names, cut = canvas.first_few(names, "rows", MOST_ROWS)
    figure, axes = rows_of(title, names, caption + cut)
    lengths = np.where(np.isfinite(values), values, 0)[:MOST_ROWS]
    axes.barh(range(len(names)), lengths, 0.6, color=colours.tolist())
    axes.grid(False, axis="y")
    write_beside(axes, texts[:MOST_ROWS])
    canvas.label(axes, axis)
    return figure, axes


def confidence(result: Result, marks: str = "Lines") -> str:
    """The caption for a result's intervals."""
    level = getattr(result, "level", None)
    return f"{marks} are {percent(level) + ' ' if level else ''}confidence intervals."


def heading(result: Result) -> str:
    """The first line of a result's title."""
    return str(getattr(result, "title", "Estimates")).partition("\n")[0]


def estimates(result: Result, *, terms: Terms = None) -> Figure:
    """Any result whose table is an estimate table."""
    names = getattr(result, "labels", None) or result.table["term"].to_list()
    places, means = places_of(names, terms), getattr(result, "kind", None) == "means"
    ratios = getattr(result, "exponentiated", False)
    return dots(
        heading(result),
        [names[j] for j in places],
        result.table[places],
        axis="Ratio" if ratios else "Mean" if means else getattr(result, "quantity", "Estimate"),
        caption=confidence(result),
        null=None if means else 0.0,
        ratios=ratios,
    )


def coefficients(fit: Fit, *, terms: Terms = None) -> Figure:
    """A fit's coefficients under its own covariance: as ratios, if those have a name."""
    table = fit.table[places_of(fit.table["term"].to_list(), terms)]
    if (name := fit.ratio_name) and "Intercept" not in table["term"]:
        return dots(
            f"{name.capitalize()}s for `{fit.design.response}`",
            table["term"].to_list(),
            table.with_columns(pl.col("estimate", "conf_low", "conf_high").exp()),
            axis=f"{name.capitalize()} (log scale)",
            caption=f"{confidence(fit)} Each ratio is per unit of its own column.",
            ratios=True,
        )
    caption = f"{confidence(fit)} Each coefficient is per unit of its own column."
    title = f"Coefficients for `{fit.design.response}`"
    return dots(title, table["term"].to_list(), table, axis="Coefficient", caption=caption)


def models(result: SideBySide, *, terms: Terms = None) -> Figure:
    """Several models' coefficients, with a row for each term and a mark for each model."""
    every = result.table["term"].unique(maintain_order=True).to_list()
    names, cut = canvas.first_few(
        [every[j] for j in places_of(every, terms)], "terms", MOST_ROWS // 2
    )
    shown, fewer = canvas.first_few(result.names, "models", len(canvas.COLOURS))
    figure, axes = rows_of(heading(result), names, confidence(result) + cut + fewer)
    figure.set_figheight(figure.get_figheight() + 0.4 + 0.08 * len(shown) * len(names))
    entries = []
    for place, model in enumerate(shown):
        own = result.table.filter(pl.col("model") == model, pl.col("term").is_in(names))
        dodge = 0.7 * (place - (len(shown) - 1) / 2) / len(shown)
        y = [names.index(term) + dodge for term in own["term"]]
        look = canvas.series(place, marker=True)
        estimate, low, high = canvas.with_intervals(own)
        axes.hlines(y, low, high, color=look["color"])
        entries.append((axes.plot(estimate, y, linestyle="", **look)[0], model))
    canvas.rule(axes, x=int(result.exponentiated))
    if result.exponentiated:
        canvas.log_x(axes)
    canvas.legend(axes, entries)
    canvas.label(axes, "Ratio (log scale)" if result.exponentiated else "Coefficient")
    return figure
