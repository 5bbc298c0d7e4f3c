"""What every figure shares: its colours, its panels and its words. Nothing here is global."""

from __future__ import annotations

import io
import math
import re
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import polars as pl
from matplotlib import dates, figure, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.lines import Line2D

from betahat.arrays import Array
from betahat.wording import printable, split_names

T = TypeVar("T")
# A plot's option that chooses among predictors, coefficients or columns.
Terms = str | Sequence[str] | None

# Okabe and Ito's (2008) colours, which stay apart under each kind of colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
BLUE, RED = COLOURS[:2]
INK, GREY, FAINT = "#222222", "#666666", "#E8E8E8"
_DASHES = ("-", "--", "-.", ":", (0, (5, 1)), (0, (3, 1, 1, 1, 1, 1)))
_MARKERS = "os^DvP"

MOST_PANELS = 12
_LETTERS_PER_INCH = 11
# Matplotlib's dates fail if a tick falls outside the years 1 to 9999. These leave it a margin.
_FIRST_DAY, _LAST_DAY = np.array(["1000", "5000"], "datetime64[D]").astype(int)


class Figure(figure.Figure):
    """A Matplotlib figure that a notebook shows without pyplot.

    It keeps its words as they were before they were cut to fit, so that they can be labelled.
    In a title, a caption or an axis's words, names may be marked by backticks.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.title = self.caption = ""
        self.axis_words: dict[Axes, tuple[str, str, str]] = {}
        self.row_names: dict[Axes, Sequence[str]] = {}
        self.key_names: dict[Axes, str] = {}

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def literal(text: str, width: int = 40, lines: int = 2) -> str:
    """Text that is drawn as it is spelled, never as mathematics, in so many lines at most."""
    wrapped = [""]
    for piece in re.findall(rf"\[?[^ :\[]{{1,{width - 2}}}[ :]?|.", printable(text)):
        if len((wrapped[-1] + piece).rstrip()) > width:
            wrapped.append("")
        wrapped[-1] += piece
    if len(wrapped) > lines:  # long names tend to differ at their ends
        wrapped[lines - 1 :] = ["…" + "".join(wrapped[lines - 1 :])[1 - width :]]
    return "\n".join(line.strip() for line in wrapped).replace("$", r"\$")


def panels(
    title: str,
    count: int = 1,
    *,
    caption: str = "",
    columns: int | None = None,
    size: tuple[float, float] | None = None,
    **sharing: Any,
) -> tuple[Figure, list[Axes]]:
    """A figure with `count` panels, each of `size` inches, between a title and a caption."""
    columns = columns or (2 if count == 4 else min(count, 3))
    rows = math.ceil(count / columns)
    width, height = size or {1: (7.0, 4.0), 2: (4.0, 3.0)}.get(columns, (3.0, 2.8))
    letters = int(width * columns * _LETTERS_PER_INCH)
    above, below = literal(title, letters - 8, 3), literal(caption, int(1.3 * letters), 6)
    margins = 0.2 * (above.count("\n") + 2) + 0.16 * (below.count("\n") + bool(below))
    page = Figure((width * columns, height * rows + margins), dpi=110, facecolor="white")
    page.set_layout_engine("constrained", w_pad=0.08, h_pad=0.06)
    entitle(page, title, caption)
    every = list(page.subplots(rows, columns, squeeze=False, **sharing).flat)
    for spare in every[count:]:
        spare.remove()
    for axes in every[:count]:
        _style(axes)
    return page, every[:count]


def _unmarked(text: str) -> str:
    return "".join(split_names(text))


def _figure(axes: Axes) -> Figure:
    assert isinstance(axes.figure, Figure)
    return axes.figure


def entitle(page: Figure, title: str, caption: str) -> None:
    page.title, page.caption = title, caption
    letters = int(page.get_figwidth() * _LETTERS_PER_INCH)
    drawn = literal(_unmarked(title), letters - 8, 3)
    page.suptitle(drawn, x=0.012, ha="left", size=11.5, weight="bold", color=INK)
    if caption:
        drawn = literal(_unmarked(caption), int(1.3 * letters), 7)
        page.supxlabel(drawn, x=0.012, ha="left", size=8.5, color=GREY)


def _style(axes: Axes) -> None:
    axes.set(facecolor="white", axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.tick_params(which="both", color=GREY, labelcolor=INK, labelsize=9)
    axes.grid(color=FAINT, linewidth=0.6)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(Ticks())
        axis.set_major_formatter(Numbers())
        axis.get_offset_text().set(size=8, color=INK)


class Ticks(ticker.MaxNLocator):
    """Round values, as many as have room for their labels."""

    def __init__(self) -> None:
        super().__init__(steps=[1, 2, 5, 10])
        self._last: tuple[object, Any] = None, None

    def tick_values(self, vmin: float, vmax: float) -> Any:
        axis: Any = self.axis
        space = axis.get_tick_space()  # in labels of about four and a half digits
        # Laying out and drawing a figure asks the same question a dozen times.
        question = vmin, vmax, space, axis.get_major_formatter()
        if question == self._last[0]:
            return self._last[1].copy()
        for bins in range(min(max(space, 3), 8), 0, -1):
            self.set_params(nbins=bins)
            values = np.asarray(super().tick_values(vmin, vmax))
            longest = max(map(len, axis.get_major_formatter().format_ticks(values)))
            across = abs(vmax - vmin) / (values[1] - values[0])
            if axis.axis_name == "y" or across * (longest + 1.5) <= 4.7 * space:
                break
        self._last = question, values.copy()
        return values


class Numbers(ticker.ScalarFormatter):
    """Plain ticks, with thousands as k, M and B so that neighbours do not touch."""

    def __init__(self) -> None:
        super().__init__(useMathText=False)
        self.set_powerlimits((-5, 12))

    def format_ticks(self, values: list[float]) -> list[str]:
        labels = super().format_ticks(values)
        largest = max(map(abs, values), default=0)
        for unit, mark in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
            if largest >= max(unit, 1e4) and not self.get_offset():
                short = [f"{value / unit:.12g}{mark}" if value else "0" for value in values]
                if max(map(len, short)) < max(map(len, labels)):
                    return [self.fix_minus(text) for text in short]
        return labels


def label(axes: Axes, x: str = "", y: str = "", title: str = "") -> None:
    """Name a panel and its axes, in lines that fit it."""
    _figure(axes).axis_words[axes] = x, y, title
    (width, height), (x, y, title) = _letters(axes), map(_unmarked, (x, y, title))
    axes.set_xlabel(literal(x, width), size=9.5, color=INK)
    axes.set_ylabel(literal(y, height), size=9.5, color=INK)
    if title:
        axes.set_title(literal(title, width), loc="left", size=10, color=INK)


def _letters(axes: Axes) -> tuple[int, int]:
    """How many letters fit along a panel's width and its height."""
    rows, columns = axes.get_gridspec().get_geometry()  # type: ignore[union-attr]
    inches = (np.array(axes.figure.bbox.size) / axes.figure.dpi - (0, 0.7)) / (columns, rows) - 0.55
    width, height = (max(int(length * _LETTERS_PER_INCH), 12) for length in inches)
    return width, height


def series(place: int, *, marker: bool = False) -> dict[str, Any]:
    """The look of one of several series. They differ in shape too, for print in grey."""
    turn, place = divmod(place, len(COLOURS))
    shape = {"marker": _MARKERS[place]} if marker else {"linestyle": _DASHES[(place + turn) % 6]}
    return {"color": COLOURS[place], **shape}


def legend(axes: Axes, entries: Sequence[tuple[Any, str]], title: str = "") -> None:
    """A key above the panel, where it hides nothing."""
    _figure(axes).key_names[axes] = title
    limit = int(1.3 * _letters(axes)[0])
    # Matplotlib leaves out a label that starts with an underscore.
    names = [" " * name.startswith("_") + literal(name, limit - 4, 1) for _, name in entries]
    axes.legend(
        [handle for handle, _ in entries],
        names,
        title=literal(title, limit, 1) or None,
        ncols=max(1, limit // (max(map(len, names)) + 5)),
        loc="lower left",
        bbox_to_anchor=(0, 1),
        alignment="left",
        frameon=False,
        fontsize=8.5,
        title_fontsize=8.5,
        labelcolor=INK,
        borderaxespad=0,
        columnspacing=1,
        handletextpad=0.4,
        labelspacing=0.25,
    )


def rule(axes: Axes, *, x: float | None = None, y: float | None = None, **look: Any) -> Line2D:
    """A reference line across the panel."""
    look = {"color": GREY, "linewidth": 0.9, "linestyle": "--", "zorder": 1.8, **look}
    return axes.axhline(y or 0, **look) if x is None else axes.axvline(x, **look)


def diagonal(axes: Axes, through: float = 0) -> None:
    """The reference line y = x. The view widens to hold the point that it is drawn `through`."""
    axes.axline((through, through), slope=1, color=GREY, linewidth=0.9, linestyle="--")


def name_rows(axes: Axes, names: Sequence[str]) -> None:
    """Put names down the side, at 0, 1, 2… from the top."""
    _figure(axes).row_names[axes] = names
    axes.set_yticks(range(len(names)), [literal(name, 36) for name in names])
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)


def name_columns(
    axes: Axes, names: Sequence[str], most: int = 12, *, slanted: bool = False
) -> None:
    """Put names along the bottom, at 0, 1, 2…: slanted if they are long, and `most` at most."""
    places = range(0, len(names), math.ceil(len(names) / most))
    shown = [names[place] for place in places]
    if not slanted and (max(map(len, shown)) + 1) * len(shown) <= 1.2 * _letters(axes)[0]:
        axes.set_xticks(places, [literal(name, 60, 1) for name in shown])
    else:
        slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        axes.set_xticks(places, [literal(name, 20, 1) for name in shown], **slant)
        page = _figure(axes)  # taller, so that the panel keeps its height
        page.set_figheight(page.get_figheight() + 0.025 * min(max(map(len, shown)), 20))
    axes.set_xlim(-0.6, len(names) - 0.4)
    axes.grid(False, axis="x")


def explain_empty(axes: Axes, why: str) -> None:
    """Say why a panel is empty."""
    axes.set_xticks([])
    axes.text(0.5, 0.5, why, transform=axes.transAxes, ha="center", size=9, color=GREY)


def as_dates(axis: Axis) -> None:
    """Label an axis that counts days from 1970. Call it once the data are drawn."""
    low, high = axis.get_view_interval()
    if low > _FIRST_DAY and high < _LAST_DAY:
        locator = dates.AutoDateLocator(minticks=2, maxticks=6)  # type: ignore[no-untyped-call]
        axis.set_major_locator(locator)
        axis.set_major_formatter(dates.ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
        return
    unit = "Y" if high - low > 3650 else "D"
    axis.set_major_locator(ticker.MaxNLocator(4, integer=True))
    axis.set_major_formatter(
        lambda day, _: str(np.datetime64(round(day), "D").astype(f"datetime64[{unit}]"))
    )


def as_counts(axis: Axis) -> None:
    axis.set_major_locator(ticker.MaxNLocator("auto", integer=True, min_n_ticks=1))


def as_percent(axis: Axis) -> None:
    axis.set_major_formatter(lambda value, _: f"{100 * value:.6g}%")


def log_x(axes: Axes) -> None:
    """A logarithmic horizontal axis with plain numbers. Call it once the data are drawn."""
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    if high < 4 * low:
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    elif high < 300 * low:
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}")
    axes.xaxis.set_minor_locator(ticker.NullLocator())


def first_few(items: Sequence[T], noun: str, most: int = MOST_PANELS) -> tuple[Sequence[T], str]:
    """As many items as a figure holds, and a sentence for its caption if some are left out."""
    cut = f" These are the first {most} of {len(items):,} {noun}." if len(items) > most else ""
    return items[:most], cut


def line_key(**look: Any) -> Line2D:
    """A legend's sample of a line or a marker."""
    return Line2D([], [], **look)


def numbers(column: pl.Series) -> Array:
    """A table's column as floats, with NaN for a null."""
    return np.asarray(column.cast(float).to_numpy(), float)


def with_intervals(table: pl.DataFrame) -> list[Array]:
    """An estimate table's estimates, and the two ends of their intervals."""
    return list(map(numbers, table["estimate", "conf_low", "conf_high"]))
