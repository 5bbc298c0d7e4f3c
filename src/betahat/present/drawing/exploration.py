"""A table before any model: pairs, correlations and missing values."""

from __future__ import annotations

from itertools import product
from typing import TYPE_CHECKING

import numpy as np
from matplotlib import ticker
from matplotlib.colors import LinearSegmentedColormap

from betahat.arrays import Array, Mask
from betahat.data.source import as_names
from betahat.errors import BetahatError, suggestion
from betahat.present.drawing import canvas, densities
from betahat.present.drawing.canvas import BLUE, COLOURS, FAINT, INK, RED, Figure, Terms, numbers
from betahat.present.drawing.estimates import bars

if TYPE_CHECKING:
    from betahat.questions.exploring.explore import Exploration

_MOST_PAIRED = 6
_MOST_CORRELATED = 30
_DIVERGING = LinearSegmentedColormap.from_list("correlation", [RED, "white", BLUE])


def _columns(result: Exploration, terms: Terms, most: int) -> tuple[list[str], str]:
    """Those asked for, or else the response, last, and the columns most correlated with it."""
    known = [name for name in result.correlations[:, 0] if name in result.sample.columns]
    if unknown := [name for name in as_names(terms) if name not in known]:
        raise BetahatError(
            f"`{unknown[0]}` is not a numeric column. {suggestion(unknown[0], known)}"
        )
    names = list(dict.fromkeys(as_names(terms))) or [name for name in known if name != result.by]
    if not names:
        raise BetahatError('No column holds numbers. Use the kind "missing".')
    if terms is not None or result.response not in names:
        shown, cut = canvas.first_few(names, "numeric columns", most)
        return list(shown), cut
    strength = dict(result.table["column", "correlation"].fill_nan(None).rows())
    others = [name for name in names if name != result.response]
    strongest = sorted(others, key=lambda name: -abs(strength[name] or 0))[: most - 1]
    cut = f" Of {len(others):,} columns, these are the most correlated with {result.response}."
    shown = [name for name in others if name in strongest]
    return [*shown, str(result.response)], cut * (len(names) > most)


def _matrix(result: Exploration, names: list[str]) -> Array:
    known = result.correlations[:, 0].to_list()
    places = [known.index(name) for name in names]
    return np.asarray(result.correlations[:, 1:].to_numpy(), float)[np.ix_(places, places)]


def _groups(result: Exploration) -> dict[str, Mask]:
    """The sample's rows in each group, if the groups are few enough to tell apart."""
    if result.by in result.sample.columns:
        column = result.sample[str(result.by)]
        if 0 < len(levels := column.drop_nulls().unique().sort()) <= len(COLOURS):
            groups = {str(v): (column == v).fill_null(False).to_numpy() for v in levels}
            return groups | (
                {"(missing)": column.is_null().to_numpy()} if column.has_nulls() else {}
            )
    return {"": np.ones(len(result.sample), bool)}


def pairs(result: Exploration, *, terms: Terms = None) -> Figure:
    """Each pair of numeric columns below the diagonal, and their correlation above it."""
    names, cut = _columns(result, terms, _MOST_PAIRED)
    k, groups, r = len(names), _groups(result), _matrix(result, names)
    values = [numbers(result.sample[name]) for name in names]
    caption = "Numbers are correlations, over all the rows." * (k > 1) + cut
    if len(result.sample) < result.n:
        caption += f" The points are a sample of {len(result.sample):,} of the {result.n:,} rows."
    side = max(1.6, 6 / k)
    title = "The numeric columns, pair by pair" if k > 1 else f"The distribution of {names[0]}"
    figure, panels = canvas.panels(
        title, k * k, caption=caption, columns=k, size=(side, 0.9 * side), sharex="col"
    )
    dot = float(np.clip(60 * side / np.sqrt(len(result.sample) or 1), 3, 20))
    for axes, (i, j) in zip(panels, product(range(k), repeat=2), strict=True):
        if j > i:
            axes.set_axis_off()
            words = f"{r[i, j]:.2f}".replace("-", "−") if np.isfinite(r[i, j]) else ""
            size = 9 + 7 * abs(np.nan_to_num(r[i, j]))
            axes.text(
                0.5, 0.5, words, transform=axes.transAxes, ha="center", va="center", size=size
            )
            continue
        for place, own in enumerate(groups.values()):
            look, x = canvas.series(place, marker=True), values[j][own]
            if i == j:
                bins = densities.edges(values[j], bins=20)
                axes.stairs(np.histogram(x, bins)[0], bins, fill=True, color=(look["color"], 0.55))
            else:
                axes.scatter(x, values[i][own], dot, alpha=0.6, linewidths=0, **look)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(ticker.MaxNLocator(int(1.9 * side), steps=[1, 2, 5, 10]))
        if i == j:
            densities.without_heights(axes)
        axes.tick_params(labelsize=8, labelleft=j == 0)
        axes.yaxis.get_offset_text().set_visible(j == 0)
        x_name = canvas.literal(names[j] * (i == k - 1), int(11.5 * side))
        axes.set_xlabel(x_name, size=8.5)
        axes.set_ylabel(canvas.literal(names[i] * (j == 0 < k - 1), int(11 * side)), size=8.5)
    if len(groups) > 1:
        keys = [
            canvas.line_key(linestyle="", **canvas.series(p, marker=True))
            for p in range(len(groups))
        ]
        labels = [" " + canvas.literal(name, 14) for name in groups]
        by = canvas.literal(str(result.by), 16)
        look = {"frameon": False, "fontsize": 8.5, "title_fontsize": 9, "handletextpad": 0}
        figure.legend(keys, labels, title=by, loc="outside right center", **look)
        figure.set_figwidth(figure.get_figwidth() + 1.2)
    return figure


def correlations(result: Exploration, *, terms: Terms = None) -> Figure:
    """The correlations, as colours and, while there is room, as numbers."""
    names, cut = _columns(result, terms, _MOST_CORRELATED)
    r, side = _matrix(result, names), min(4 + 0.35 * len(names), 9)
    figure, (axes,) = canvas.panels("Correlations", caption=cut, size=(side + 1.2, side - 0.6))
    image = axes.imshow(r, _DIVERGING.with_extremes(bad=FAINT), vmin=-1, vmax=1, aspect="auto")
    figure.colorbar(image, ticks=[-1, -0.5, 0, 0.5, 1], shrink=0.7)
    canvas.name_rows(axes, names)
    canvas.name_columns(axes, names, len(names), slanted=True)
    axes.grid(False)
    axes.spines[:].set_visible(False)
    for i, j in np.argwhere(np.isfinite(r) & (len(names) <= 12)):
        ink = "white" if abs(r[i, j]) > 0.75 else INK
        axes.text(j, i, f"{r[i, j]:.2f}", ha="center", va="center", size=8.5, color=ink)
    return figure


def missing(result: Exploration) -> Figure:
    """The share of each column that is missing."""
    table = result.table.sort("missing", descending=True, maintain_order=True)
    shares = numbers(table["missing"]) / max(result.n, 1)
    figure, axes = bars(
        "Missing values",
        table["column"].to_list(),
        shares,
        [f"{count:,}" for count in table["missing"]],
        axis="Share of the rows",
        caption=f"{result.complete:,} of {result.n:,} rows are complete.",
    )
    axes.set_xlim(0, 1.05 * shares.max() or 1)
    canvas.as_percent(axes.xaxis)
    return figure
