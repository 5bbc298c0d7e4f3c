"""A penalty's path: the coefficients and the validation error at each λ."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes

from betahat.arrays import Mask
from betahat.errors import BetahatError
from betahat.present.drawing import canvas
from betahat.present.drawing.canvas import BLUE, COLOURS, INK, Figure
from betahat.wording import number

if TYPE_CHECKING:
    from betahat.estimators.penalized.path import PenaltyPath

_MOST_LINES = 200


def path(result: PenaltyPath) -> Figure:
    """The standardised coefficients and, if there was validation, its curve beneath."""
    validated, shown = result.validation is not None, _shown(result)
    lambdas, values = result.lambdas[shown], result.standardized[shown]
    order = np.argsort(-np.abs(values).max(axis=0), kind="stable")
    named, others = order[: len(COLOURS)], order[len(COLOURS) : _MOST_LINES]
    caption = f"The {len(named)} largest of {len(order):,} columns are named. " * bool(len(others))
    figure, panels = canvas.panels(
        _title(result),
        1 + validated,
        caption=caption + _marks(result),
        columns=1,
        size=(7, 3 if validated else 4.2),
        sharex=True,
    )
    axes = panels[0]
    marker = "o" if len(lambdas) < 10 else ""
    if len(others):
        axes.plot(lambdas, values[:, others], color="#BBBBBB", linewidth=0.7, marker=marker)
    entries = []
    for place, j in enumerate(named):
        (line,) = axes.plot(lambdas, values[:, j], marker=marker, **canvas.series(place))
        entries.append((line, result.terms[j + 1]))
    canvas.rule(axes, y=0, linestyle="-", linewidth=0.6)
    canvas.legend(axes, entries)
    _penalty_axis(axes, result)
    curved = result.distribution and not result.link.linear
    unit = f"Change in {result.link.function}" if curved else "Coefficient"
    canvas.label(axes, "" if validated else "Penalty λ", f"{unit} per SD")
    if validated:
        _curve(panels[1], result)
    return figure


def validation(result: PenaltyPath) -> Figure:
    """The held-out error at each λ."""
    if result.validation is None:
        raise BetahatError("This path was not validated. Fit it again with `folds`.")
    figure, (axes,) = canvas.panels(_title(result), caption=_marks(result))
    _curve(axes, result)
    return figure


def _curve(axes: Axes, result: PenaltyPath) -> None:
    assert result.validation is not None
    shown = _shown(result)
    lambdas, loss = result.lambdas[shown], result.validation.loss[shown]
    margin = result.validation.std_error[shown]
    axes.fill_between(lambdas, loss - margin, loss + margin, color=BLUE, alpha=0.2, linewidth=0)
    axes.plot(lambdas, loss, "o-", color=BLUE, markersize=2.5)
    _penalty_axis(axes, result)
    measure = "deviance" if result.distribution else "squared error"
    canvas.label(axes, "Penalty λ", f"Held-out {measure}")


def _shown(result: PenaltyPath) -> Mask:
    """A logarithmic axis has no place for λ = 0."""
    return np.asarray((result.lambdas > 0) | (not result.lambdas.any()))


def _penalty_axis(axes: Axes, result: PenaltyPath) -> None:
    for penalty, dashes in ((result.lambda_min, "--"), (result.lambda_1se, ":")):
        if penalty:
            canvas.rule(axes, x=penalty, color=INK, linestyle=dashes)
    if result.lambdas.any():
        canvas.log_x(axes)


def _title(result: PenaltyPath) -> str:
    return f"{result.method.capitalize()} for {result.design.response}"


def _marks(result: PenaltyPath) -> str:
    if result.lambda_min is None or result.lambda_1se is None:
        return ""
    return (
        f"The error is least at λ = {number(result.lambda_min, 3)} (dashed), and within one "
        f"standard error (the band) of that up to λ = {number(result.lambda_1se, 3)} (dotted)."
    )
