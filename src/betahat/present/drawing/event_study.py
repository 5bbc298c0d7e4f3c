"""The picture of an event study."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from betahat.errors import BetahatError, check_fraction
from betahat.inference.differences import event_studies
from betahat.present.drawing import canvas
from betahat.present.drawing.canvas import BLUE, GREY, Figure
from betahat.wording import percent

if TYPE_CHECKING:
    from betahat.fit.fit import Fit

_MOST_TICKS = 12


def event_study(fit: Fit, *, level: float | None = None) -> Figure:
    """Each period's estimate, with the reference period at zero."""
    if (study := next(event_studies(fit), None)) is None:
        raise BetahatError(
            "An event study needs a factor of periods with a reference, beside absorbed effects: "
            "y ~ treated:C(year, ref=1985) | unit + year."
        )
    level = check_fraction("level", fit.level if level is None else level)
    estimate, low, high = canvas.with_intervals(study.table(level))
    start = study.periods[study.reference]
    who = f"rows where {study.treated.on}" if study.treated else "the treated rows"
    caption = (
        f"The gap between {who.replace('`', '')} and the rest, relative to {start}. Lines are "
        f"{percent(level)} confidence intervals."
    )
    title = f"Event study of `{fit.design.response}`"
    figure, (axes,) = canvas.panels(title, caption=caption, size=(7.5, 4.2))
    every = np.arange(len(study.periods))
    places = np.delete(every, study.reference)
    canvas.rule(axes, y=0)
    axes.axvline(study.reference + 0.5, color=GREY, linewidth=0.8, linestyle=":")
    axes.vlines(places, low, high, BLUE, linewidth=1.8)
    axes.plot(places, estimate, "o", color=BLUE, markersize=5.5)
    axes.plot(study.reference, 0, "o", color=GREY, markerfacecolor="white", markersize=5.5)
    step = -(-len(every) // _MOST_TICKS)
    ticks = every[study.reference % step :: step]
    axes.set_xticks(ticks, [canvas.literal(study.periods[place], 12, 1) for place in ticks])
    canvas.label(axes, study.time, "Difference in differences")
    return figure
