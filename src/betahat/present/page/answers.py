"""A what-if or a best choice, as one sentence and the table behind it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from betahat.display.table import Entry
from betahat.fit.fit import Fit
from betahat.notes import Note
from betahat.present.page.blocks import Exhibit
from betahat.present.page.tables import in_units, sentences, tabulated
from betahat.questions.optimizing.optimize import Optimum
from betahat.questions.outcome import Difference, Outcome, chance_of
from betahat.questions.phrasing import figures
from betahat.questions.vocabulary import Vocabulary
from betahat.questions.what_if import WhatIf
from betahat.wording import amount, listing, percent, typeset

# A what-if is in doubt if it takes this share of the rows beyond the data.
_MUCH_BEYOND = 0.1


class Answer(NamedTuple):
    """`doubt` is what one of its notes says, if that is reason enough to distrust it."""

    sentence: str
    exhibit: Exhibit
    notes: Sequence[Note]
    doubt: str


def _text(notes: Sequence[Note], code: str) -> str:
    return next((note.text for note in notes if note.code == code), "")


def _with_interval(values: Sequence[float], level: float, unit: str = "") -> tuple[str, str]:
    """An estimate with its unit, and the parentheses that give its interval."""
    estimate, low, high = map(typeset, figures(values, values))
    mark = "%" * (unit == "%")
    interval = f" ({percent(level)} interval {low}{mark} to {high}{mark})"
    return estimate + unit, interval * (not math.isnan(values[1]))


def _outcome(fit: Fit, result: WhatIf, vocabulary: Vocabulary) -> Outcome:
    """The words for the scale on which the changes were found."""
    if result.scale == "response":
        return Outcome.of_mean(fit, result.level, vocabulary)
    if fit.link.generalized:
        return Outcome.of_link(fit, result.level)
    return Outcome.of(fit, result.level, vocabulary)


def change(fit: Fit, result: WhatIf, vocabulary: Vocabulary) -> Answer:
    outcome, ends = _outcome(fit, result, vocabulary), ["estimate", "conf_low", "conf_high"]
    subject, told = outcome.average, list(map(outcome.told, Difference.each(result.table)))
    condition = f"If {result.scenario.clause(vocabulary)}"
    if held := [f"`{name}` is {value}" for name, value in result.held.items()]:
        condition += f" where {listing(held, quote='')}"
    groups = [
        ", ".join(f"{vocabulary.label(name)} = {value}" for name, value in row.items())
        for row in result.table.select(pl.col(result.table.columns[: len(result.by)])).to_dicts()
    ] or ["Overall"]
    table = pl.DataFrame(told, ends, orient="row").insert_column(0, pl.Series("term", groups))
    table = table.hstack(result.table[["p_value", *["ratio"] * bool(result.before)]])
    exhibit = tabulated(
        condition,
        f"The change in {subject}{in_units(outcome)}. " + sentences(result.subheading),
        table,
        level=result.level,
        term="Where",
        estimate="Change",
    )

    def signed(place: int) -> tuple[str, str]:
        size, interval = _with_interval(told[place], result.level, outcome.unit)
        return "+" * (told[place][0] > 0) + size, interval

    known = sorted(
        (k for k, row in enumerate(told) if not math.isnan(row[0])), key=told.__getitem__
    )
    if not known:
        text = f"{condition}, the data cannot say how {subject} changes."
    elif len(told) > 1:
        least, most = (f"{signed(k)[0]} ({groups[k]})" for k in (known[0], known[-1]))
        span = f"runs from {least} to {most}"
        if len(known) == len(told) and signed(known[0]) == signed(known[-1]):
            span = f"is {''.join(signed(0))} in each case"
        text = f"{condition}, the predicted change in {subject} {span}."
    else:
        text = f"{condition}, the predicted change in {subject} is {''.join(signed(0))}"
        text += _before_and_after(outcome, result) if result.before and fit.link.generalized else ""
        text += "."
    far = sum(result.beyond) >= _MUCH_BEYOND * sum(result.rows)
    return Answer(text, exhibit, result.notes, _text(result.notes, "extrapolation") * far)


def _before_and_after(outcome: Outcome, result: WhatIf) -> str:
    span = outcome.span(result.before[0], result.before[0] + result.table["estimate"][0])
    ratios = result.table["ratio", "ratio_low", "ratio_high"].row(0)
    ratio, interval = _with_interval(ratios, result.level)
    return f", {span}. That is {ratio} times as {'likely' if outcome.chance else 'much'}{interval}"


def optimum(fit: Fit, result: Optimum, vocabulary: Vocabulary) -> Answer:
    goal = f"{result.centre} `{result.objective}`"
    factor, unit = 1, vocabulary.suffix(result.objective)
    if (chance := chance_of(fit)) and result.objective == fit.link.name:
        goal, factor, unit = chance, 100, "%"
    values = [factor * each for each in (result.value, *result.interval)]
    aim = f"the {'lowest' if result.minimize else 'highest'} {goal}"
    amounts = (
        f"`{name}` at {typeset(amount(each, 3))}{vocabulary.suffix(name)}"
        for name, each in result.allocation.items()
    )
    lead = f"For {aim}" + ("" if result.total is None else f" from a total of {result.total:,.15g}")
    text = f"{lead}, put {listing(amounts, quote='', most=6)}. "
    text += f"That gives {''.join(_with_interval(values, result.level, unit))}."
    headings, rows = ["Variable", "Amount"] + ["Share (%)"] * bool(result.total), []
    for name, each in result.allocation.items():
        rows.append([Entry(vocabulary.heading(name)), Entry.of(amount(each), each)])
        if result.total:
            rows[-1].append(Entry.of(f"{(share := 100 * each / result.total):.1f}", share))
    exhibit = Exhibit.of(lead, "These amounts are themselves estimates.", headings, rows)
    return Answer(text, exhibit, result.notes, _text(result.notes, "assumed_beyond"))
