"""Simulations and exact results."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes

from betahat.data.source import as_names
from betahat.errors import BetahatError
from betahat.present.drawing import canvas, densities
from betahat.present.drawing.canvas import BLUE, COLOURS, GREY, INK, RED, Figure, Terms, numbers
from betahat.present.drawing.estimates import MOST_ROWS, heading, places_of, rows_of, write_beside
from betahat.wording import amount, number, percent

if TYPE_CHECKING:
    from betahat.theory.normal import MultivariateNormal, QuadraticForm
    from betahat.theory.omitted import OmittedBias
    from betahat.theory.projection import Projection
    from betahat.theory.simulate import Simulation

Point = tuple[float, float]


def _fits(table: pl.DataFrame) -> list[str]:
    """For each row, its model and method: whichever of them differ between rows."""
    keys = [key for key in ("model", "method") if table[key].n_unique() > 1] or ["method"]
    return [", ".join(row) for row in table[keys].rows()]


def _key(figure: Figure, entries: dict[str, Any]) -> None:
    """One key for all the panels, at their right."""
    names = [" " + canvas.literal(name, 26, 3) for name in entries]
    figure.legend(entries.values(), names, loc="outside right center", frameon=False, fontsize=8.5)
    figure.set_figwidth(figure.get_figwidth() + 0.7 + 0.065 * min(max(map(len, entries)), 26))


def draws(result: Simulation, *, terms: Terms = None) -> Figure:
    """Each coefficient's sampling distribution under each model and method, beside the truth."""
    table, fits = result.table, _fits(result.table)
    names = table["term"].unique(maintain_order=True).to_list()
    places, cut = canvas.first_few(places_of(names, terms), "coefficients")
    shown, fewer = canvas.first_few(list(dict.fromkeys(fits)), "fits", len(COLOURS))
    caption = (
        f"The vertical line is the true value. Each histogram is scaled to one height.{cut}{fewer}"
    )
    figure, panels = canvas.panels(
        f"Estimates from {heading(result)}", len(places), caption=caption
    )
    looks = {fit: canvas.series(place) for place, fit in enumerate(shown)}
    for axes, name in zip(panels, (names[j] for j in places), strict=True):
        own = [k for k in (table["term"] == name).arg_true() if fits[k] in looks]
        for k in own:
            values, look = result.draws[:, k], looks[fits[k]]
            bins = densities.edges(values, bins=int(np.clip(math.sqrt(result.reps) / 2, 8, 40)))
            counts = densities.heights(values, bins)
            shape = counts / (counts.max() or 1)
            x, shape = np.r_[bins[0], (bins[1:] + bins[:-1]) / 2, bins[-1]], np.pad(shape, 1)
            axes.fill_between(x, shape, color=look["color"], alpha=0.14, linewidth=0)
            axes.plot(x, shape, linewidth=1.6, **look)
        for truth in table["truth"].gather(own).drop_nulls().unique():
            canvas.rule(axes, x=truth, color=INK, linestyle="-", linewidth=1.4)
        densities.without_heights(axes)
        canvas.label(axes, name)
    if len(looks) > 1:
        _key(figure, {fit: canvas.line_key(**look) for fit, look in looks.items()})
    return figure


def coverage(result: Simulation, *, terms: Terms = None) -> Figure:
    """The share of intervals that held the truth, against the share that should."""
    table = result.table.filter(pl.col("coverage").is_not_null())
    table = table[places_of(table["term"].to_list(), terms)]
    labels = [f"{term} in {fit}" for term, fit in zip(table["term"], _fits(table), strict=True)]
    names, cut = canvas.first_few(labels, "rows", MOST_ROWS)
    caption = f"Intervals that keep their level fall in the band 19 times in 20.{cut}"
    figure, axes = rows_of(f"Coverage of {percent(result.level)} intervals", names, caption)
    shares, level = numbers(table["coverage"])[:MOST_ROWS], result.level
    margin = 1.96 * math.sqrt(level * (1 - level) / result.reps)
    axes.use_sticky_edges = False
    axes.axvspan(level - margin, min(level + margin, 1), color=GREY, alpha=0.15, linewidth=0)
    canvas.rule(axes, x=level)
    axes.plot(shares, range(len(names)), "o", color=BLUE)
    write_beside(axes, [f"{share:.1%}" for share in shares])
    canvas.as_percent(axes.xaxis)
    canvas.label(axes, "Share that held the truth")
    return figure


def prediction(result: Simulation) -> Figure:
    """The error on new responses in its three parts, and the error on the fit's own."""
    names, cut = canvas.first_few(_fits(result.prediction), "fits", MOST_ROWS)
    table, places = result.prediction.head(len(names)), range(len(names))
    figure, axes = rows_of("Error in predicting new responses", names, cut)
    figure.set_figheight(figure.get_figheight() + 0.5)
    entries: list[tuple[Any, str]] = []
    left = np.zeros(len(names))
    for column, colour in (("noise", "#CCCCCC"), ("squared_bias", RED), ("variance", BLUE)):
        part = np.nan_to_num(numbers(table[column]))
        bar = axes.barh(places, part, 0.6, left, color=colour)
        entries.append((bar, column.replace("_", " ").capitalize()))
        left = left + part
    if (unsplit := np.isnan(numbers(table["variance"]))).any():  # the lasso has no exact parts
        part = np.where(unsplit, numbers(table["test_mse"]) - left, 0)
        entries.append((axes.barh(places, part, 0.6, left, color=COLOURS[3]), "Bias and variance"))
        left = left + part
    (marks,) = axes.plot(numbers(table["training_mse"]), places, "D", color=INK, markersize=4.5)
    write_beside(axes, [number(value) for value in numbers(table["test_mse"])])
    canvas.legend(axes, [*entries, (marks, "Training error")])
    canvas.label(axes, "Mean squared error")
    return figure


def bias(result: OmittedBias, *, terms: Terms = None) -> Figure:
    """Each estimate's exact distribution under normal errors, beside the true value."""
    places, cut = canvas.first_few(places_of(result.table["term"].to_list(), terms), "terms")
    caption = f"The vertical line is the true value. The curves are for normal errors.{cut}"
    figure, panels = canvas.panels(heading(result), len(places), caption=caption)
    estimators = {
        "Least squares": ("expected", "sd"),
        "With nothing left out": ("truth", "full_sd"),
        "GLS": ("truth", "gls_sd"),
    }
    if result.omitted:  # GLS is then biased too, by an amount that the table does not have
        del estimators["GLS"]
    entries = {}
    for axes, row in zip(panels, result.table[list(places)].rows(named=True), strict=True):
        for place, (name, (mean, sd)) in enumerate(estimators.items()):
            if row.get(sd):
                x = row[mean] + row[sd] * np.linspace(-4, 4, 121)
                density = densities.normal_density(x, row[mean], row[sd])
                (entries[name],) = axes.plot(x, density, linewidth=1.8, **canvas.series(place))
        canvas.rule(axes, x=row["truth"], color=INK, linestyle="-", linewidth=1.2)
        densities.without_heights(axes)
        canvas.label(axes, row["term"])
    if len(entries) > 1:
        _key(figure, entries)
    return figure


def triangle(result: Projection) -> Figure:
    """The response, the fitted values and the residuals, to scale in the plane that they span."""
    explained, residual, total = numbers(result.table["sum_sq"])[:3]
    if not total:
        raise BetahatError("The response does not vary, so there is no triangle to draw.")
    base, height = math.sqrt(explained / total), math.sqrt(residual / total)
    caption = "Each number is a sum of squares, the square of that side's length. "
    caption += f"The angle is {result.angle:.1f}°, "
    caption += f"and its squared cosine is R² = {explained / total:.3f}."
    title = f"{result.fit.design.response} projected onto the model's columns"
    figure, (axes,) = canvas.panels(title, caption=caption, size=(7, 2 + 3.2 * height))
    corner = min(0.04, base / 2, height / 2)
    axes.plot([base - corner, base - corner, base], [0, corner, corner], color=GREY, linewidth=0.8)
    origin, foot, top = (0, 0), (base, 0), (base, height)
    _side(axes, origin, top, INK, f"Response: {amount(total)}", (-8, 8), ha="right", va="bottom")
    _side(axes, origin, foot, BLUE, f"Fitted: {amount(explained)}", (0, -8), ha="center", va="top")
    _side(axes, foot, top, RED, f"Residuals: {amount(residual)}", (8, 0), ha="left", va="center")
    axes.set(xlim=(base / 2 - 0.6, base / 2 + 0.85), ylim=(-0.12, height + 0.08), aspect="equal")
    axes.set_axis_off()
    return figure


def _side(
    axes: Axes, start: Point, end: Point, colour: str, words: str, away: Point, **alignment: Any
) -> None:
    """An arrow, with its words `away` from its middle by so many points."""
    arrow = {"arrowstyle": "-|>", "color": colour, "linewidth": 2, "shrinkA": 0, "shrinkB": 0}
    axes.annotate("", end, start, arrowprops=arrow)
    middle = (start[0] + end[0]) / 2, (start[1] + end[1]) / 2
    axes.annotate(words, middle, away, textcoords="offset points", color=colour, **alignment)


def normal(result: MultivariateNormal, *, terms: Terms = None) -> Figure:
    """One component's density, or the ellipses that hold 50%, 90% and 99% of each pair."""
    result = result.marginal(*as_names(terms)) if terms is not None else result
    k = len(result.names)
    if k == 1:
        if not result.sd[0]:
            raise BetahatError(f"`{result.names[0]}` does not vary, so it has no density to draw.")
        figure, (axes,) = canvas.panels("Normal density")
        x = result.mean[0] + result.sd[0] * np.linspace(-4, 4, 201)
        axes.plot(x, densities.normal_density(x, result.mean[0], result.sd[0]), color=BLUE)
        axes.set_ylim(bottom=0)
        canvas.label(axes, result.names[0], "Density")
        return figure
    pairs, cut = canvas.first_few([(i, j) for j in range(k) for i in range(j)], "pairs")
    caption = f"The ellipses hold 50%, 90% and 99% of each pair's distribution.{cut}"
    figure, panels = canvas.panels("Multivariate normal", len(pairs), caption=caption)
    turn = np.linspace(0, 2 * np.pi, 181)
    for axes, (i, j) in zip(panels, pairs, strict=True):
        r = np.nan_to_num(result.correlation[i, j]).clip(-1, 1)
        unit = np.cos([turn, turn + np.arccos(r)]).T * result.sd[[i, j]]
        for share in (0.99, 0.9, 0.5):
            outline = result.mean[[i, j]] + math.sqrt(-2 * math.log1p(-share)) * unit
            axes.fill(*outline.T, facecolor=(BLUE, 0.16), edgecolor=BLUE, linewidth=1)
        axes.plot(*result.mean[[i, j]], "+", color=INK)
        canvas.label(axes, result.names[i], result.names[j])
    return figure


def quadratic_form(result: QuadraticForm) -> Figure:
    """Simulated values, under the chi-squared density if the form has one."""
    figure, (axes,) = canvas.panels("The distribution of the quadratic form")
    bins = densities.edges(result.draws, bins=60)
    drawn = axes.stairs(densities.heights(result.draws, bins), bins, fill=True, color=(BLUE, 0.5))
    entries: list[tuple[Any, str]] = [(drawn, f"{len(result.draws):,} draws")]
    if result.df and (scale := result.scale):
        exact = densities.chi_squared_heights(bins / scale, result.df, result.noncentrality or 0)
        (curve,) = axes.plot((bins[1:] + bins[:-1]) / 2, exact / abs(scale), color=RED)
        name = f"{amount(scale)} × " * (scale != 1) + f"chi-squared on {result.df} df"
        shift = f", noncentrality {amount(result.noncentrality)}" if result.noncentrality else ""
        entries.append((curve, name + shift))
    canvas.legend(axes, entries)
    canvas.label(axes, "Value", "Density")
    return figure
