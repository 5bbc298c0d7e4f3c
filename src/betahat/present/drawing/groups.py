"""Plots of a mixed model's groups: their lines, their effects and the residuals within them."""

from __future__ import annotations

import numpy as np
import polars as pl

from betahat.arrays import Array
from betahat.data.sampling import row_uniforms
from betahat.data.source import as_names
from betahat.design.batch import Batch
from betahat.errors import BetahatError, check_choice
from betahat.fit.capabilities import require
from betahat.fit.fit import Fit
from betahat.inference.group_effects import EffectsByGroup, group_effects
from betahat.present.drawing import canvas
from betahat.present.drawing.canvas import BLUE, GREY, INK, Figure, Terms, numbers
from betahat.present.drawing.cloud import Cloud, shading
from betahat.present.drawing.residuals import OrderStatistics
from betahat.results import estimate_table

_MOST_NAMED, _MOST_DRAWN = 30, 400


def lines(fit: Fit, *, terms: Terms = None, group: str | None = None) -> Figure:
    """For some of the groups, their rows, their own fitted values and the population's."""
    factors = {each.name: each for each in require(fit.multilevel, "This plot").factors}
    factor = factors[check_choice("group", group or next(iter(factors)), factors)]
    rows, name = fit.require_rows("This plot"), _along(fit, terms, list(factor.slopes))
    count = len(factor.labels)
    chosen = np.unique(np.linspace(0, count - 1, canvas.MOST_PANELS).round().astype(int))

    def measure(batch: Batch) -> Array:
        y, codes, own = rows.response(batch), factor.codes(batch), fit.linear_predictor(rows, batch)
        columns = codes, batch.column(name), y, own - fit.added_effects(batch), own
        return np.array(columns, float)[:, np.isin(codes, chosen)]

    found = rows.gather(measure)
    cut = f" These are {len(chosen)} of the {count:,} groups." * (len(chosen) < count)
    caption = "Solid lines join a group's own fitted values, and dashes the population's." + cut
    title = f"`{fit.design.response}` against `{name}`, by `{factor.name}`"
    figure, panels = canvas.panels(
        title, len(chosen), caption=caption, columns=4, size=(2.2, 1.9), sharex=True, sharey=True
    )
    for place, (axes, code) in enumerate(zip(panels, chosen, strict=True)):
        own = found[1:, found[0] == code]
        x, y, population, fitted = own[:, np.argsort(own[0], kind="stable")]
        axes.plot(x, y, "o", color=INK, markersize=3, alpha=0.7, rasterized=len(x) > _MOST_DRAWN)
        axes.plot(x, population, "--", color=GREY, linewidth=1.1)
        axes.plot(x, fitted, color=BLUE, linewidth=1.6)
        lowest, first = place >= len(chosen) - 4, not place % 4
        canvas.label(axes, name * lowest, fit.design.response * first, factor.labels[code])
        if fit.design.kinds[name] == "date":
            canvas.as_dates(axes.xaxis)
    return figure


def _along(fit: Fit, terms: Terms, varying: list[str]) -> str:
    """The numeric column for the horizontal axis: by default, one whose slope varies."""
    columns = [
        *fit.design.predictors,
        *(n for each in fit.effect_variables for n in each.columns()),
    ]
    numeric = [name for name in columns if fit.design.kinds[name] != "text"]
    if not numeric:
        raise BetahatError(
            "The groups' lines need a numeric predictor. For their effects, use the kind "
            '"group_effects".'
        )
    usual = next((name for name in numeric if name in varying), numeric[0])
    return str(check_choice("terms", (*as_names(terms), usual)[0], numeric))


def effects_of_fit(fit: Fit, *, level: float | None = None) -> Figure:
    return effects(group_effects(fit), level=level or fit.level)


def effects(result: EffectsByGroup, *, level: float = 0.95) -> Figure:
    """Each term's effects in order of size, with their intervals if they have standard errors."""
    every = result.table.partition_by("group", "term")
    parts, cut = canvas.first_few(every, "terms")
    if any(len(part) > _MOST_DRAWN for part in parts):
        cut += f" Of more than {_MOST_DRAWN} groups, that many are drawn, evenly spaced by rank."
    bounded = "std_error" in result.table.columns
    caption = f"Lines are {100 * level:g}% intervals." * bounded + cut
    height = 1.4 + 0.15 * min(max(map(len, parts)), _MOST_NAMED)
    size = (7.0 if len(parts) == 1 else 3.6, height)
    figure, panels = canvas.panels(result.title, len(parts), caption=caption.strip(), size=size)
    for axes, part in zip(panels, parts, strict=True):
        ranks = np.unique(np.linspace(0, len(part) - 1, _MOST_DRAWN).round().astype(int))
        part = part.sort(pl.col("estimate"), descending=True)[ranks]
        estimate, places = numbers(part["estimate"]), np.arange(len(part))
        if bounded:
            errors = numbers(part["std_error"])
            table = estimate_table(part["level"].to_list(), estimate, errors, np.inf, level)
            _, low, high = canvas.with_intervals(table)
            axes.hlines(places, low, high, color=(BLUE, 0.6), linewidth=1)
        axes.plot(estimate, places, "o", color=BLUE, markersize=3.5)
        canvas.rule(axes, x=0)
        if len(part) <= _MOST_NAMED:
            canvas.name_rows(axes, part["level"].to_list())
        else:
            axes.set(yticks=[], ylim=(len(part), -1))
        canvas.label(axes, part["term"][0], title=part["group"][0])
    return figure


def residuals(fit: Fit) -> Figure:
    """The standardised residuals within groups, against the fitted values and normal scores."""
    rows, multilevel = fit.require_rows("This plot"), require(fit.multilevel, "This plot")

    def measure(batch: Batch) -> tuple[Cloud, OrderStatistics]:
        scaled = multilevel.standardized(batch)
        cloud = Cloud(fit.linear_predictor(rows, batch), scaled)
        return cloud, OrderStatistics.of(scaled, row_uniforms(batch.positions(), 0))

    cloud, ordered = rows.reduce(measure)
    caption = "Residuals are about each group's own fitted values." + shading(cloud)
    figure, (left, right) = canvas.panels(
        f"Residuals of `{fit.design.response}`", 2, caption=caption
    )
    cloud.draw(left)
    canvas.rule(left, y=0)
    canvas.label(left, "Fitted value", "Standardised residual")
    right.plot(*ordered.points(), "o", color=BLUE, markersize=3, alpha=0.7)
    canvas.diagonal(right)
    canvas.label(right, "Normal score", "Standardised residual")
    return figure
