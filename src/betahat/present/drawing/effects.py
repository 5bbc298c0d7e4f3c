"""A fit along each predictor: alone as an effect, or through the data with both bands."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from betahat.arrays import Array
from betahat.data.sampling import row_uniforms
from betahat.data.source import as_names
from betahat.data.summaries import Moments
from betahat.design.batch import Batch
from betahat.design.rows import Rows
from betahat.errors import BetahatError, check_choice
from betahat.fit.capabilities import require
from betahat.fit.combination import Combinations
from betahat.fit.fit import Fit
from betahat.fit.links import Link
from betahat.fit.means import MeanScale
from betahat.inference.marginal.axes import Axis, Predictors
from betahat.inference.marginal.grid import ReferenceGrid
from betahat.inference.marginal.means import mean_table
from betahat.present.drawing import canvas
from betahat.present.drawing.binned import BinMeans
from betahat.present.drawing.canvas import COLOURS, RED, Figure, Terms
from betahat.present.drawing.cloud import Cloud, shading
from betahat.questions.outcome import chance_of
from betahat.questions.typical import Typical
from betahat.results import estimate_table
from betahat.wording import percent

_STEPS = 121
# An average over the rows builds them all again at each step.
_AVERAGED_STEPS = 25
_AVERAGES = {"proportional": "over the data's own mix", "equal": "equally over their levels"}


class Curve(NamedTuple):
    """The mean response along a predictor, with its confidence interval."""

    axis: Axis
    mean: Array
    interval: tuple[Array, Array]
    grid: ReferenceGrid

    @classmethod
    def along(
        cls,
        predictors: Predictors,
        axis: Axis,
        given: Sequence[Axis],
        on: MeanScale,
        level: float,
        weights: str,
    ) -> Curve:
        if _over_rows(predictors, on, weights):
            weights = "observed"
            if not axis.levels:
                axis = axis.take(np.linspace(0, axis.size - 1, _AVERAGED_STEPS, dtype=int).tolist())
        grid = ReferenceGrid(predictors, [axis], given, weights, whole_sample=True)
        mean, low, high = canvas.with_intervals(mean_table(grid, on, axis.labels, level))
        return cls(axis, mean, (low, high), grid)

    @property
    def x(self) -> Array:
        return np.asarray(
            np.arange(self.axis.size) if self.axis.levels else self.axis.values, float
        )

    @property
    def linear(self) -> Combinations:
        """The linear predictor along it."""
        return self.grid.fit.combine(self.grid.rows())

    def prediction_band(self, link: Link, variance: Array | float, level: float) -> Any:
        """For one new observation, whose error has this `variance`."""
        eta = self.linear
        errors = np.sqrt(eta.std_error**2 + variance)
        table = estimate_table(self.axis.labels, eta.estimate, errors, eta.df, level)
        return tuple(map(link.inverse, canvas.with_intervals(table)[1:]))


def _over_rows(predictors: Predictors, on: MeanScale, weights: str) -> bool:
    """Through a generalised link, the mean at the others' means is not the mean over their mix."""
    curved = predictors.fit.link.generalized and not on.link.linear
    return bool(curved) and weights == "proportional" and predictors.fit.rows is not None


def drawn_scale(fit: Fit, scale: str | None) -> tuple[MeanScale, str]:
    """By default the response's own scale, with a sentence if the curve is then not a mean."""
    try:
        return MeanScale.of(fit, scale or fit.link.scale), ""
    except BetahatError:
        if scale not in (None, "response") or not fit.link.smeared:
            raise
    said = f" The fit is transformed back from {fit.design.response}, so it is typical, not a mean."
    return MeanScale(replace(fit.link, smeared=False)), said


def _chance(fit: Fit, on: MeanScale) -> str:
    """What the vertical axis shows the chance of, if it shows a chance."""
    return chance_of(fit) if on.link.scale == "response" else ""


def effects(
    fit: Fit,
    *,
    terms: Terms = None,
    level: float | None = None,
    weights: str = "proportional",
    scale: str | None = None,
) -> Figure:
    """The mean response along each predictor, at several values of one it interacts with."""
    require(fit.ranges, 'The plot "effects"')
    predictors, level = Predictors(fit), fit.level if level is None else level
    (names, cut), (on, typical_only) = _chosen(predictors, terms), drawn_scale(fit, scale)
    caption = f"With {percent(level)} confidence intervals.{_held(predictors, on, weights)}"
    caption += typical_only + cut
    others = [_partner(predictors, name) for name in names]
    if any(set(predictors.partners(a)) - {b} for a, b in zip(names, others, strict=True)):
        caption += " The curves also vary with other predictors, through interactions not drawn."
    title = f"Predicted {_chance(fit, on) or f'`{on.link.name}`'} by "
    title += f"`{names[0]}`" if len(names) == 1 else "predictor"
    figure, panels = canvas.panels(title, len(names), caption=caption, sharey=True)
    if any(map(predictors.partners, names)):  # room for the keys
        figure.set_figheight(1.15 * figure.get_figheight())
    typical = Typical(predictors, filter(None, others))
    for axes, name, other in zip(panels, names, others, strict=True):
        axis, partner = _sweep(predictors, name), typical.of(other) if other else None
        settings = [[partner.take([k])] for k in range(partner.size)] if partner else [[]]
        curves = [Curve.along(predictors, axis, given, on, level, weights) for given in settings]
        lines = [_effect(axes, curve, k, len(curves)) for k, curve in enumerate(curves)]
        if partner:
            canvas.legend(axes, list(zip(lines, partner.labels, strict=True)), partner.name)
        _finish(axes, predictors, on, curves)
    return figure


def _effect(axes: Axes, curve: Curve, place: int, count: int) -> Any:
    look = canvas.series(place, marker=bool(curve.axis.levels))
    if not curve.axis.levels:
        axes.fill_between(curve.x, *curve.interval, color=look["color"], alpha=0.18, linewidth=0)
        return axes.plot(curve.x, curve.mean, linewidth=1.8, **look)[0]
    x, few = curve.x + 0.6 * (place - (count - 1) / 2) / count, curve.axis.size <= 30
    axes.vlines(x, *curve.interval, color=look["color"], linewidth=1.6 if few else 0.5)
    return axes.plot(x, curve.mean, linestyle="", markersize=5 if few else 2, **look)[0]


def data_and_fit(
    fit: Fit,
    *,
    terms: Terms = None,
    level: float | None = None,
    weights: str = "proportional",
    scale: str | None = None,
) -> Figure:
    """The rows, the fit, and the bands for the mean and for one new observation.

    With one predictor, or a number and a small factor, the points are the data. Otherwise each is
    its residual added to the curve: what the row would show with the others at their usual values.
    A generalised linear model's points are the means of bins of rows.
    """
    rows, predictors = fit.require_rows("This plot"), Predictors(fit)
    level = fit.level if level is None else level
    (names, cut), (on, typical_only) = _chosen(predictors, terms), drawn_scale(fit, scale)
    group = _grouping(predictors) if terms is None and not fit.absorbed else None
    as_observed = not fit.absorbed and (bool(group) or len(predictors.names) == 1)
    if group:
        (name,) = set(names) - {group.name}
        curves = [
            Curve.along(predictors, axis, [group.take([place])], on, level, "equal")
            for place, axis in enumerate(_within_groups(predictors, rows, name, group))
        ]
    else:
        sweeps = (_sweep(predictors, name) for name in names)
        curves = [Curve.along(predictors, axis, [], on, level, weights) for axis in sweeps]
    points: Sequence[Cloud | BinMeans]
    alike = fit.equal_variances and not fit.link.generalized
    centre = "mean" if fit.link.quantile is None else fit.link.average
    band = "darker band" if alike else "band"
    caption = f"The {band} is the {percent(level)} confidence interval for the {centre}"
    if fit.link.generalized:
        points = _binned(curves, fit, on, group, as_observed)
        caption += ". Each dot is the mean of a group of rows."
    else:
        points = _around(curves, fit, on, group, as_observed)
        cut = shading(*points) + cut
        caption += (
            ", and the lighter one the prediction interval for one new observation."
            if alike
            else ". There is no prediction band, as the model has no single error variance."
        )
    if all(np.isnan(curve.interval).all() for curve in curves):
        caption = "There are no bands, because this fit gives the overall level no standard error."
    if not as_observed:
        caption += f"{_held(predictors, on, weights)} The points are adjusted to match."
    figure, panels = canvas.panels(
        f"`{on.link.name}`: the data and the fit",
        len(curves),
        caption=caption + typical_only + cut,
        sharex=bool(group),
        sharey=True,
    )
    first = rows.first()
    for place, (axes, curve) in enumerate(zip(panels, curves, strict=True)):
        cloud = points[place]
        cloud.draw(axes)
        if alike:
            band = curve.prediction_band(on.link, fit.error_variance(first, curve.mean), level)
            _band(axes, curve, band, alpha=0.11, edged=isinstance(cloud, Cloud) and cloud.binned)
        _band(axes, curve, curve.interval, alpha=0.35, edged=False)
        if curve.axis.levels:
            axes.hlines(curve.mean, curve.x - 0.35, curve.x + 0.35, color=RED, linewidth=1.8)
        else:
            axes.plot(curve.x, curve.mean, color=RED, linewidth=1.6)
        title = f"`{group.name}` = {group.labels[place]}" if group else ""
        _finish(axes, predictors, on, [curve], title)
    return figure


def _places(curves: Sequence[Curve], batch: Batch, group: Axis | None) -> Iterator[Array]:
    """Each row's place along each curve; NaN if the curve is for another group."""
    codes = group.codes(batch) if group else None
    for place, (axis, *_) in enumerate(curves):
        x = np.asarray(axis.codes(batch) if axis.levels else batch.column(axis.name), float)
        yield x if codes is None else np.where(codes == place, x, np.nan)


def _around(
    curves: Sequence[Curve], fit: Fit, on: MeanScale, group: Axis | None, as_observed: bool
) -> list[Cloud]:
    """The points for each curve: the responses, or the linear predictor plus the residuals."""
    rows, theta = fit.require_rows("This plot"), -fit.solution.theta
    heights = [curve.linear.estimate for curve in curves]

    def measure(batch: Batch) -> list[Cloud]:
        residuals, clouds = batch.matrix.dot(theta) - fit.held_effects(batch), []
        for curve, eta, x in zip(curves, heights, _places(curves, batch, group), strict=True):
            y = rows.response(batch) if as_observed else _read_off(curve, eta, x) + residuals
            jitter = 0.4 * (row_uniforms(batch.positions(), 0) - 0.5) if curve.axis.levels else 0
            across = np.where(x < 0, np.nan, x + jitter) if curve.axis.levels else x
            clouds.append(Cloud(across, on.link.inverse(y)))
        return clouds

    return rows.reduce(measure)


def _binned(
    curves: Sequence[Curve], fit: Fit, on: MeanScale, group: Axis | None, as_observed: bool
) -> list[BinMeans]:
    """A bin's mean, or the curve moved by the gap between its observed and fitted means' links."""
    rows, link = fit.require_rows("This plot"), fit.link

    def measure(batch: Batch) -> list[Array]:
        y, mean = rows.response(batch), link.mean(fit.linear_predictor(rows, batch))
        pairs = zip(curves, _places(curves, batch, group), strict=True)
        return [BinMeans.sums(curve.axis, x, y, mean, batch.weights) for curve, x in pairs]

    found = []
    for curve, sums in zip(curves, rows.reduce(measure), strict=True):
        bins = BinMeans.of(curve.axis, sums)
        eta = link(bins.observed)
        if not as_observed:
            with np.errstate(invalid="ignore"):
                eta += on.link(_read_off(curve, curve.mean, bins.x)) - link(bins.expected)
        found.append(bins._replace(observed=on.link.inverse(eta)))
    return found


def _within_groups(predictors: Predictors, rows: Rows, name: str, group: Axis) -> list[Axis]:
    """The number `name` over its range in each group, so that a curve stops where its rows do."""

    def measure(batch: Batch) -> list[Moments]:
        x, codes = np.asarray(batch.column(name), float), group.codes(batch)
        return [Moments(x[(codes == place) & np.isfinite(x)]) for place in range(group.size)]

    ranges = rows.reduce(measure)
    return [Axis.of_numbers(name, np.linspace(each.low, each.high, _STEPS)) for each in ranges]


def _read_off(curve: Curve, heights: Array, x: Array) -> Array:
    """The `heights` along a curve, at x. Its steps are even, so there is nothing to search."""
    ends = curve.x[[0, -1]]
    steps = np.nan_to_num((x - ends[0]) * ((len(heights) - 1) / (np.ptp(ends) or 1)))
    below = (steps + 1e-9).astype(np.intp).clip(0, len(heights) - 1)
    rise = np.nan_to_num(np.diff(heights, append=np.nan))
    return np.asarray(heights[below] + (steps - below) * rise[below])


def _band(axes: Axes, curve: Curve, band: tuple[Array, Array], alpha: float, edged: bool) -> None:
    x, low, high = curve.x, *band
    if curve.axis.levels:  # a box for each level, with a gap between
        x = (x[:, None] + [-0.35, 0.35, np.nan]).ravel()
        low, high = np.repeat(band, 3, axis=1)
    axes.fill_between(x, low, high, color=RED, alpha=alpha, linewidth=0, zorder=1.7)
    if edged:  # a tint alone is lost on dark cells
        axes.plot(x, low, x, high, color=RED, linewidth=1, linestyle="--")


def _finish(
    axes: Axes, predictors: Predictors, on: MeanScale, curves: list[Curve], title: str = ""
) -> None:
    axis, leftmost = curves[0].axis, axes.get_subplotspec().is_first_col()  # type: ignore[union-attr]
    chance = _chance(predictors.fit, on)
    canvas.label(axes, axis.name, (chance or on.link.name) if leftmost else "", title)
    if chance:
        canvas.as_percent(axes.yaxis)
    if axis.levels:
        canvas.name_columns(axes, axis.labels)
    elif predictors.kind(axis.name) == "date":
        canvas.as_dates(axes.xaxis)
    if all(np.isnan(curve.mean).all() for curve in curves):
        why = "The data cannot separate this\nfrom the other predictors"
        if any(note.code == "separation" for note in predictors.fit.caveats):
            why = "This average needs an\nestimate that is infinite"
        canvas.explain_empty(axes, why)


def _chosen(predictors: Predictors, terms: Terms) -> tuple[Sequence[str], str]:
    variables = predictors.fit.design.formula.variables
    estimated = [name for node in variables for name in predictors.of(node)] or predictors.names
    names = [predictors.resolve(name) for name in as_names(terms)] or estimated
    if not names:
        raise BetahatError('This model has no predictors to draw. Use the kind "coefficients".')
    return canvas.first_few(list(dict.fromkeys(names)), "predictors")


def _held(predictors: Predictors, on: MeanScale, weights: str) -> str:
    """A sentence on what is done with the predictors that a panel does not show."""
    if len(predictors.names) == 1:
        return ""
    if _over_rows(predictors, on, weights):
        return " The curve averages over the rows, with their other predictors as observed."
    if not any(predictors.usual(name).levels for name in predictors.names):
        return " Other predictors are at their means."
    how = _AVERAGES[check_choice("weights", weights, _AVERAGES)]
    return f" Other predictors are at their means, or averaged {how}."


def _sweep(predictors: Predictors, name: str) -> Axis:
    """A predictor at its levels, or at even steps over its range."""
    if (usual := predictors.usual(name)).levels:
        return usual
    low, high, *_ = predictors.extent(name)
    return Axis.of_numbers(name, np.linspace(low, high, _STEPS))


def _partner(predictors: Predictors, name: str) -> str | None:
    """The first number or small factor that `name` interacts with."""
    others = predictors.partners(name)
    return next((other for other in others if predictors.usual(other).size <= len(COLOURS)), None)


def _grouping(predictors: Predictors) -> Axis | None:
    """The factor, in a model of one number and one small factor."""
    if len(predictors.names) != 2 or predictors.fit.design.formula.offsets:
        return None
    factors = [axis for axis in map(predictors.usual, predictors.names) if axis.levels]
    return factors[0] if len(factors) == 1 and factors[0].size <= len(COLOURS) else None
