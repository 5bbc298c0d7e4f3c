"""Plots of a fit's residuals. Each takes one pass over the rows."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy import special

from betahat.arrays import Array
from betahat.data.sampling import RowSample, row_uniforms
from betahat.design.batch import Batch
from betahat.design.rows import Rows
from betahat.diagnostics.deletion import Deletion
from betahat.diagnostics.quantile_residuals import QuantileResiduals
from betahat.errors import BetahatError, check_count
from betahat.fit.capabilities import require
from betahat.fit.fit import Fit
from betahat.present.drawing import canvas
from betahat.present.drawing.canvas import BLUE, INK, RED, Figure, Terms
from betahat.present.drawing.cloud import Cloud, shading
from betahat.present.drawing.effects import drawn_scale
from betahat.present.drawing.estimates import places_of
from betahat.wording import number

_NAMED = 3
_SAMPLE = 20_000
_TAIL = 2000


class OrderStatistics:
    """Enough of some values for a Q–Q plot: both tails in full, and a sample. They add."""

    def __init__(self, n: int, sample: RowSample, lowest: RowSample, highest: RowSample) -> None:
        self.n, self._parts = n, (sample, lowest, highest)

    @classmethod
    def of(cls, values: Array, drawn: Array) -> OrderStatistics:
        finite = np.isfinite(values)
        values, drawn = values[finite], drawn[finite]
        tails = (RowSample(sign * values, values, _TAIL) for sign in (1, -1))
        return cls(len(values), RowSample(drawn, values, _SAMPLE), *tails)

    def __add__(self, other: OrderStatistics) -> OrderStatistics:
        return OrderStatistics(self.n + other.n, *map(RowSample.__add__, self._parts, other._parts))

    def points(self) -> tuple[Array, Array]:
        """Normal scores, as R's `qqnorm`, and the values. A crowded middle is thinned."""
        n, (sample, lowest, highest) = self.n, (np.sort(part.values) for part in self._parts)
        ranks = np.arange(min(n, 1000))
        if n > 1000:
            lower = np.unique(np.geomspace(1, n / 2, 500).astype(int)) - 1
            ranks = np.union1d(lower, n - 1 - lower)
        values = sample[ranks * len(sample) // max(n, 1)]
        if n > _SAMPLE:
            low, high = ranks < _TAIL, ranks >= n - _TAIL
            values = values.clip(lowest[-1], highest[0])
            values[low], values[high] = lowest[ranks[low]], highest[ranks[high] - n]
        a = 3 / 8 if n <= 10 else 1 / 2
        return special.ndtri((ranks + 1 - a) / (n + 1 - 2 * a)), values


def four_plots(fit: Fit, *, seed: int = 0) -> Figure:
    """Residuals against fitted values, the normal Q–Q plot, scale–location, and leverage.

    A generalised linear model's are quantile residuals, which `seed` randomises for counts.
    """
    rows, deletion, theta = _rows(fit, "residuals"), Deletion(fit), fit.solution.theta
    if fit.perfect or not fit.df_resid:
        raise BetahatError(
            'The fit is perfect, so it has no residuals to draw. Use the kind "fit".'
        )
    quantiles = QuantileResiduals.of(fit, check_count("seed", seed, 0))

    def measure(batch: Batch) -> tuple[Cloud, Cloud, Cloud, OrderStatistics, RowSample, RowSample]:
        whitened, positions = batch.whitened(), batch.positions()
        measures = deletion(batch, whitened)
        leverage, standard, cooks_d = measures.leverage, measures.std_resid, measures.cooks_d
        fitted, residual, pulled = fit.fitted_values(rows, batch), whitened.dot(-theta), standard
        if fit.distribution:
            with np.errstate(all="ignore"):  # Pearson's, of which Cook's distance is a function
                pulled = np.sign(standard) * np.sqrt(
                    cooks_d * (fit.rank + fit.absorbed_rank) * (1 / leverage - 1)
                )
            residual = standard = quantiles(batch, fitted) if quantiles else standard
        size, row = np.abs(standard), batch.origins() + 1
        return (
            Cloud(fitted, residual),
            Cloud(fitted, np.sqrt(size)),
            Cloud(leverage, pulled),
            OrderStatistics.of(standard, row_uniforms(positions, seed + 1)),
            RowSample(-size, np.array([fitted, residual, row, size]), _NAMED),
            RowSample(-cooks_d, np.array([leverage, pulled, row, cooks_d]), _NAMED),
        )

    pattern, spread, pull, order, outliers, pulling = rows.reduce(measure)
    caption = "Numbers are rows of the data, counted from 1. Orange curves are smooths."
    x, y = f"Fitted `{fit.design.response}`", "Standardised residual"
    residual, standard = "Residual", y
    if quantiles:
        residual = standard = "Quantile residual"
        caption += " Quantile residuals are normal if the model is right"
        caption += "; each is drawn at random within its count's range." if quantiles.steps else "."
    elif fit.distribution:
        residual = standard = "Deviance residual"
        caption += " The model assumes no distribution, so these need not be normal."
    else:
        caption += _transformed(fit)
    figure, (first, second, third, fourth) = canvas.panels(
        f"Residuals of `{fit.design.response}`", 4, caption=caption + shading(pattern)
    )
    for axes, cloud in ((first, pattern), (third, spread)):
        cloud.draw(axes)
        axes.plot(*cloud.trend(), color=RED, linewidth=1.6)
    canvas.rule(first, y=0)
    name_points(first, outliers.values)
    _quantiles(second, order)
    pull.draw(fourth)
    _cooks_contours(fourth, fit.rank + fit.absorbed_rank)
    name_points(fourth, pulling.values)
    canvas.label(first, x, residual, "Is a pattern left over?")
    canvas.label(
        second,
        "Normal quantile",
        standard,
        "Are they normal?" if fit.distribution else "Are the errors normal?",
    )
    canvas.label(third, x, f"√|{standard.lower()}|", "Is the spread even?")
    canvas.label(fourth, "Leverage", y, "Does any row pull the fit?")
    return figure


def _rows(fit: Fit, kind: str) -> Rows:
    require(fit.deviance_tests or fit.least_squares, f'The plot "{kind}"')
    return fit.require_rows(f'The plot "{kind}"')


def _transformed(fit: Fit) -> str:
    if fit.least_squares and fit.least_squares.whitened:
        return " The rows are whitened by the fitted error structure."
    if fit.distribution:
        return " They are on the link's scale, and each row is scaled by its precision."
    return " Each row is scaled by the root of its weight." if fit.weights else ""


def _quantiles(axes: Axes, order: OrderStatistics) -> None:
    axes.scatter(*order.points(), 10, BLUE, alpha=0.7, linewidths=0, zorder=2)
    canvas.diagonal(axes)


def _cooks_contours(axes: Axes, rank: int) -> None:
    """Where Cook's distance r²h/(k(1 − h)) is 0.5 and 1, if that is in view."""
    canvas.rule(axes, y=0)
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    axes.set(xlim=(max(left, 0), right), ylim=(bottom, top))
    h, entries = np.linspace(0, min(right, 1), 200)[1:], []
    for distance, dashes in ((0.5, ":"), (1, "-.")):
        r = np.sqrt(distance * rank * (1 - h) / h)
        if r[-1] < max(top, -bottom):
            lines = axes.plot(h, r, h, -r, color=RED, linewidth=1, linestyle=dashes)
            entries.append((lines[0], f"Cook's distance {distance}"))
    if entries:
        axes.legend(*zip(*entries, strict=True), fontsize=8, edgecolor="none", labelcolor=INK)


def name_points(axes: Axes, points: Array) -> None:
    """Number the points (x, y, row, importance), leaving out a number that would cover another."""
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    taken: list[tuple[float, float]] = []
    for x, y, row, _ in points.T[np.argsort(-points[3])]:
        across, up = (x - left) / (right - left), (y - bottom) / (top - bottom)
        text, side = f"{row:.0f}", -1 if across > 0.6 else 1
        reach = 0.025 * len(text) + 0.02
        across += side * reach / 2
        if np.isfinite(up) and all(abs(across - a) > reach or abs(up - b) > 0.06 for a, b in taken):
            taken.append((across, up))
            axes.plot(x, y, "o", markersize=5, color=INK, fillstyle="none", markeredgewidth=0.8)
            look: dict[str, Any] = {"ha": "left" if side > 0 else "right", "va": "center"}
            axes.annotate(text, (x, y), (5 * side, 0), textcoords="offset points", size=8, **look)


def added_variable(fit: Fit, *, terms: Terms = None) -> Figure:
    """The response against each column, both less their regression on the other columns.

    The slope is the column's coefficient (Frisch, Waugh and Lovell). With a its loadings in the
    orthonormal basis Q, what is left of the column is Qa/‖a‖², so nothing is refitted.
    """
    rows, names, solution = _rows(fit, "added_variable"), fit.design.names, fit.solution
    estimated = np.isfinite(fit.reported.estimate)
    wanted = [j for j in places_of(names, terms) if estimated[j]]
    if not wanted:
        raise BetahatError("Those columns have no estimate of their own. Choose others.")
    places, cut = canvas.first_few(wanted, "columns")
    loadings, slopes = fit.coefficients.loadings[list(places)], solution.beta[list(places)]
    directions = solution.basis @ (loadings.T / (loadings**2).sum(axis=1))

    def measure(batch: Batch) -> list[Cloud]:
        whitened = batch.whitened()
        residuals = fit.weighted_residuals(batch, whitened).pearson
        remainders = whitened.dot(directions)
        return [Cloud(x, b * x + residuals) for x, b in zip(remainders, slopes, strict=True)]

    clouds, response = rows.reduce(measure), fit.design.response
    caption = "Both axes are residuals, after the other columns. Each slope is the coefficient."
    figure, panels = canvas.panels(
        f"What each column adds to the fit of `{response}`",
        len(places),
        caption=caption + _transformed(fit) + shading(*clouds) + cut,
    )
    for axes, j, slope, cloud in zip(panels, places, slopes, clouds, strict=True):
        cloud.draw(axes)
        ends = np.array([cloud.x.min(), cloud.x.max()])
        axes.plot(ends, slope * ends, color=RED, linewidth=1.6)
        canvas.label(axes, names[j], response, f"Slope {number(slope, 3)}")
    return figure


def observed(fit: Fit, *, scale: str | None = None) -> Figure:
    """The response against its fitted values."""
    rows, (on, typical_only) = fit.require_rows("This plot"), drawn_scale(fit, scale)
    response = on.link.name

    def measure(batch: Batch) -> Cloud:
        y = rows.response(batch)
        y = on.link.observed(y) if on.link.scale == "response" else fit.link.linearized(y)
        return Cloud(on.mean(fit.linear_predictor(rows, batch), batch.matrix), y)

    cloud = rows.reduce(measure)
    caption = "A row on the line is fitted exactly." + typical_only + shading(cloud)
    figure, (axes,) = canvas.panels(f"Observed and fitted `{response}`", caption=caption)
    cloud.draw(axes)
    axes.axline((cloud.x[0], cloud.x[0]), slope=1, color=RED, linewidth=1.6)
    canvas.label(axes, f"Fitted `{response}`", f"Observed `{response}`")
    return figure
