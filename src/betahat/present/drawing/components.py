"""Component-plus-residual plots (Larsen and McCleary 1972), which show a predictor's shape."""

from __future__ import annotations

import numpy as np

from betahat.arrays import Array
from betahat.data.source import as_names
from betahat.design.batch import Batch
from betahat.errors import BetahatError
from betahat.fit.fit import Fit
from betahat.inference.marginal.axes import Axis, Predictors
from betahat.inference.marginal.grid import ReferenceGrid
from betahat.present.drawing import canvas
from betahat.present.drawing.canvas import INK, RED, Figure, Terms
from betahat.present.drawing.cloud import Cloud, shading

_STEPS = 121


def component_residual(fit: Fit, *, terms: Terms = None) -> Figure:
    """Each numeric predictor's terms plus the residuals, against the predictor.

    A generalised linear model has its working residuals, on the scale of its link.
    """
    rows, predictors, link = fit.require_rows("This plot"), Predictors(fit), fit.link
    additive = [
        name
        for name in predictors.names
        if not (predictors.partners(name) or predictors.usual(name).levels)
        and _own_coefficients(predictors, name).any()
    ]
    names = [predictors.resolve(name) for name in as_names(terms)] or additive
    if not names or not set(names) <= set(additive):
        raise BetahatError(
            'This plot is for numeric predictors in no interaction. Use the kind "effects".'
        )
    shown, cut = canvas.first_few(names, "predictors")
    theta = np.column_stack([_own_coefficients(predictors, name) for name in shown])
    curves = [_component(predictors, name, own) for name, own in zip(shown, theta.T, strict=True)]

    def measure(batch: Batch) -> list[Cloud]:
        y, eta = rows.response(batch), fit.linear_predictor(rows, batch)
        errors = link.working_residuals(y, eta)
        return [
            Cloud(np.asarray(batch.column(name), float), part - centre + errors)
            for name, part, (*_, centre) in zip(shown, batch.matrix.dot(theta), curves, strict=True)
        ]

    clouds = rows.reduce(measure)
    caption = "The dashed line is the model's shape, and the orange curve a smooth of the points. "
    caption += "Where they part, transform the predictor or give it a spline."
    title = f"Component plus residual for `{fit.design.response}`"
    figure, panels = canvas.panels(title, len(shown), caption=caption + shading(*clouds) + cut)
    for axes, name, cloud, (x, component, centre) in zip(
        panels, shown, clouds, curves, strict=True
    ):
        cloud.draw(axes)
        axes.plot(x, component - centre, color=INK, linestyle="--", linewidth=1.2)
        axes.plot(*cloud.trend(), color=RED, linewidth=1.6)
        canvas.label(axes, name, "Component + residual")
        if predictors.kind(name) == "date":
            canvas.as_dates(axes.xaxis)
    return figure


def _own_coefficients(predictors: Predictors, name: str) -> Array:
    """θ, with zeros except for the terms in this predictor."""
    theta = np.zeros_like(every := predictors.fit.solution.theta)
    for term in predictors.fit.design.terms:
        if name in predictors.of(term.variables[0]):
            theta[term.columns] = every[term.columns]
    return theta


def _component(predictors: Predictors, name: str, theta: Array) -> tuple[Array, Array, float]:
    """Steps over the predictor's range, its component at each, and that at its mean."""
    low, high, mean, _ = predictors.extent(name)
    x = np.linspace(low, high, _STEPS)
    values = ReferenceGrid(predictors, [Axis.of_numbers(name, [*x, mean])]).rows() @ theta
    return x, values[:-1], float(values[-1])
