"""How well a generalised linear model's fitted means match and rank the responses."""

from __future__ import annotations

import numpy as np

from betahat.diagnostics.fitted_cells import FittedCells, even_groups
from betahat.fit.capabilities import require
from betahat.fit.fit import Fit
from betahat.present.drawing import canvas
from betahat.present.drawing.canvas import BLUE, GREY, Figure
from betahat.questions.outcome import chance_of, event
from betahat.results import t_quantile
from betahat.wording import percent

_GROUPS = 10
_OWN_ROWS = "These are the rows that the model was fitted to, so new rows will look a little worse."


def calibration(fit: Fit) -> Figure:
    """The mean response against the mean prediction, in groups of rows with like predictions."""
    purpose = 'The plot "calibration"'
    cells, chance = FittedCells.of(fit, purpose), chance_of(fit)
    groups = cells.groups(_GROUPS, 2.5) if chance else even_groups(cells.weight, _GROUPS)
    parts = (cells.weight, cells.observed, cells.expected, cells.variance)
    sums = np.array([np.bincount(groups, each) for each in parts])
    weight, observed, expected, variance = sums[:, sums[0] > 0]
    dispersion = require(fit.deviance_tests, purpose).dispersion
    margin = t_quantile(fit.level, np.inf) * np.sqrt(dispersion * variance) / weight
    observed, expected = observed / weight, expected / weight
    caption = (
        "Each dot is a group of rows with similar predictions. If the model is right, about "
        f"{percent(fit.level)} of the dots lie within the grey bars. {_OWN_ROWS}"
    )
    figure, (axes,) = canvas.panels(
        f"Calibration of the fit of `{fit.design.response}`", caption=caption, size=(5.5, 4.4)
    )
    limits = (0 if min(observed) >= 0 else -np.inf, 1 if chance else np.inf)
    ends = np.clip([expected - margin, expected + margin], *limits)
    axes.vlines(expected, *ends, color=GREY, alpha=0.35, linewidth=4)
    canvas.diagonal(axes, expected[0])
    axes.plot(expected, observed, "o", color=BLUE, markersize=6)
    if chance:
        canvas.as_percent(axes.xaxis)
        canvas.as_percent(axes.yaxis)
        canvas.label(axes, f"Predicted {chance}", "Observed share")
    else:
        canvas.label(axes, f"Predicted `{fit.design.response}`", "Observed mean")
    return figure


def roc(fit: Fit) -> Figure:
    """The share of events above each threshold of the prediction, against that of the others."""
    false, true, area = FittedCells.of(fit, 'The plot "roc"').roc()
    caption = (
        f"The area under the curve is {area:.2f}: the chance that an event has a higher prediction "
        f"than a non-event. Guessing gives 0.5, on the dashed line. {_OWN_ROWS}"
    )
    title = f"ROC curve for {event(fit)}"
    figure, (axes,) = canvas.panels(title, caption=caption, size=(5.5, 4.4))
    axes.plot(false, true, color=BLUE, linewidth=1.8)
    canvas.diagonal(axes)
    canvas.as_percent(axes.xaxis)
    canvas.as_percent(axes.yaxis)
    canvas.label(axes, "Non-events flagged (1 − specificity)", "Events flagged (sensitivity)")
    return figure
