"""Box–Cox profiles, resistant and quantile residuals, and regressions of several quantiles."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from scipy import special

from betahat.arrays import Array
from betahat.data.sampling import row_uniforms
from betahat.design.batch import Batch
from betahat.errors import BetahatError
from betahat.fit.capabilities import require
from betahat.fit.fit import Fit
from betahat.present.drawing import canvas
from betahat.present.drawing.canvas import BLUE, GREY, RED, Figure, Terms, numbers
from betahat.present.drawing.cloud import Cloud, shading
from betahat.present.drawing.estimates import places_of
from betahat.present.drawing.residuals import name_points
from betahat.wording import amount, percent, quantile_name

if TYPE_CHECKING:
    from betahat.diagnostics.boxcox import BoxCox
    from betahat.estimators.quantile.fit import QuantileFits

_MOST_POINTS, _MOST_LINES, _MOST_NAMED = 3000, 12, 8
_DISCOUNTED = 0.5
_MOST_GROUPS, _ROWS_BEYOND, _ROUNDING = 10, 4, 1e-9


def profile(result: BoxCox) -> Figure:
    """The log-likelihood of each power, with the interval and the suggestion."""
    power, loglik = (numbers(result.profile[name]) for name in ("power", "loglik"))
    caption = "A power of 1 leaves the response as it is, 0.5 is a square root and 0 a log."
    figure, (axes,) = canvas.panels(f"Box–Cox power for {result.response}", caption=caption)
    cut = -special.chdtri(1, 1 - result.level) / 2
    axes.plot(power, loglik, color=BLUE)
    band = axes.fill_between(power, cut, loglik, where=loglik >= cut, color=BLUE, alpha=0.2, lw=0)
    canvas.rule(axes, y=cut)
    line = canvas.rule(axes, x=result.power, color=RED, linestyle="-", linewidth=1.4)
    entries = [(band, f"{percent(result.level)} interval")]
    canvas.legend(axes, [*entries, (line, f"Suggested power, {amount(result.power)}")])
    canvas.label(axes, "Power", "Log-likelihood, from its maximum")
    return figure


def discounted(fit: Fit) -> Figure:
    """The residuals against the fitted values, with the rows that count for little marked."""
    discounts = require(fit.discounts, "This plot")
    fitted, residuals, weights = fit.fitted, discounts.residuals(), discounts.weights()
    caption = (
        "Numbers are rows of the data. Outliers stand out here, since they hardly move the fit."
    )
    title = f"Residuals of the resistant fit of {fit.design.response}"
    figure, (axes,) = canvas.panels(title, caption=caption)
    entries = []
    for place, (chosen, name) in enumerate(
        [(weights >= _DISCOUNTED, "Weight of a half or more"), (weights < _DISCOUNTED, "Less")]
    ):
        rows = np.flatnonzero(chosen)
        rows = rows[row_uniforms(rows, 0) * len(rows) < _MOST_POINTS]
        look = {"markersize": 4, "alpha": 0.7, "linestyle": "", **canvas.series(place, marker=True)}
        entries.append((axes.plot(fitted[rows], residuals[rows], **look)[0], name))
    worst = np.argsort(-np.abs(residuals))[:_MOST_NAMED]
    worst = worst[weights[worst] < _DISCOUNTED]
    axes.plot(fitted[worst], residuals[worst], **look)  # the thinning may have left them out
    name_points(axes, np.array([fitted[worst], residuals[worst], worst + 1, abs(residuals[worst])]))
    canvas.rule(axes, y=0)
    canvas.legend(axes, entries)
    canvas.label(axes, "Fitted value", "Residual, in resistant standard deviations")
    return figure


def shares_below(fit: Fit) -> Figure:
    """The residuals, and in groups of like fitted values the share of the rows below the fit."""
    rows, tau = fit.require_rows('The plot "residuals"'), fit.link.quantile or 0.5

    def measure(batch: Batch) -> Array:
        fitted = fit.linear_predictor(rows, batch)
        return np.array([fitted, rows.response(batch) - fitted, batch.weights])

    fitted, residuals, weights = rows.gather(measure)
    count = int(np.clip(fit.n * min(tau, 1 - tau) / _ROWS_BEYOND, 2, _MOST_GROUPS))
    edges = np.quantile(fitted, np.arange(1, count) / count)
    groups = np.unique(np.searchsorted(edges, fitted), return_inverse=True)[1]
    totals = np.bincount(groups, weights)

    def mean(values: Array) -> Array:
        return np.bincount(groups, weights * values) / totals

    # A row on the fit may count for either side.
    noise = _ROUNDING * np.abs(fitted).max()
    shares = np.clip(tau, mean(residuals < -noise), mean(residuals <= noise))
    chance = 2 * np.sqrt(tau * (1 - tau) * mean(weights) / totals)
    cloud, response = Cloud(fitted, residuals), fit.design.response
    caption = f"With the right shape, {percent(tau)} of the rows lie below the fit in every group. "
    caption += "The bars reach two standard errors, for independent rows."
    title = f"Residuals from the {quantile_name(tau)} of {response}"
    figure, (left, right) = canvas.panels(title, 2, caption=caption + shading(cloud))
    cloud.draw(left)
    canvas.rule(left, y=0)
    bars = np.minimum(chance, [shares, 1 - shares])
    right.errorbar(mean(fitted), shares, bars, fmt="o", color=BLUE, markersize=4)
    canvas.rule(right, y=tau)
    canvas.label(left, f"Fitted {response}", "Residual", "Is a pattern left over?")
    canvas.label(right, f"Fitted {response}", "Share below the fit", "Is the share even?")
    return figure


def coefficients(result: QuantileFits, *, terms: Terms = None) -> Figure:
    """Each coefficient against the quantile."""
    first, taus = next(iter(result.fits.values())), np.array(list(result.fits))
    names = first.design.names
    places, cut = canvas.first_few(places_of(names, terms), "coefficients")
    caption = (
        f"The band joins {percent(first.level)} intervals. A level line means that the term moves "
        "the whole distribution alike."
    )
    title = f"Coefficients for each quantile of {first.design.response}"
    figure, panels = canvas.panels(title, len(places), caption=caption + cut)
    for axes, place in zip(panels, places, strict=True):
        table = result.table.filter(pl.col("term") == names[place])
        estimate, low, high = canvas.with_intervals(table)
        axes.fill_between(taus, low, high, color=BLUE, alpha=0.2, linewidth=0)
        axes.plot(taus, estimate, "o-", color=BLUE, markersize=4)
        bottom, top = axes.get_ylim()
        if bottom < 0 < top:
            canvas.rule(axes, y=0)
        axes.set_xlim(0, 1)
        canvas.label(axes, "Quantile", "Coefficient", names[place])
    return figure


def lines(result: QuantileFits) -> Figure:
    """The data and each quantile's curve, for a model of one numeric predictor."""
    first = next(iter(result.fits.values()))
    design, rows = first.design, first.require_rows("This plot")
    if len(design.predictors) != 1 or design.levels or not first.support.extents:
        raise BetahatError(
            'The plot "lines" needs a single numeric predictor. Use the kind "coefficients".'
        )
    (name,), link, share = design.predictors, first.link, _MOST_POINTS / first.n

    def drawn(batch: Batch) -> Array:
        points = np.array([batch.column(name), link.observed(rows.response(batch))], float)
        return points[:, row_uniforms(batch.positions(), 0) < share]

    x, y = rows.gather(drawn)
    shown, cut = canvas.first_few(list(result.fits.values()), "quantiles", _MOST_LINES)
    sampled = f"The dots are {len(x):,} of the rows, drawn at random." if share < 1 else ""
    figure, (axes,) = canvas.panels(f"Quantiles of {link.name}", caption=sampled + cut)
    axes.plot(x, y, "o", color=GREY, alpha=0.4, markersize=3, markeredgewidth=0)
    grid, entries = np.linspace(x.min(), x.max(), 100), []
    for place, fit in enumerate(shown):
        curve = numbers(fit.predict({name: grid}, scale=link.scale).table["estimate"])
        entries.append((axes.plot(grid, curve, **canvas.series(place))[0], fit.link.centre))
    canvas.legend(axes, entries)
    canvas.label(axes, name, link.name)
    return figure
