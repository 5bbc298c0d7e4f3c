"""The two ways to lay out a table of models, and the digits that its estimates get."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from betahat.display.table import DisplayTable, Entry, Row
from betahat.fit.fit import Fit
from betahat.present.model_table.coefficients import MatchedRow
from betahat.results import ESTIMATE_COLUMNS
from betahat.wording import number, p_value, percent

SHOWN = {
    "se": "Standard errors in parentheses.",
    "ci": "{level} confidence intervals in brackets.",
    "t": "{statistic} statistics in parentheses.",
    "p": "p-values in parentheses.",
    "none": "",
}
_STARS = (0.05, 0.01, 0.001)


class TableStyle(NamedTuple):
    """The options of `side_by_side` that say how its estimates look."""

    medical: bool
    show: str
    stars: bool
    digits: int
    level: float
    exponentiate: bool

    def table(
        self,
        fits: Sequence[Fit],
        head: Sequence[Row],
        lines: Sequence[MatchedRow],
        foot: Sequence[Row],
        notes: Sequence[str],
    ) -> DisplayTable:
        """Each row of `head` and `foot` has a label and then a cell for each of the `fits`."""
        footnotes = list(filter(None, [self._legend(fits), *notes]))
        if not self.medical:
            body = [row for line in lines for row in self._stacked(line)]
            return DisplayTable.of_rows(head, body, foot, footnotes=footnotes, alignment="center")
        names = [Entry()]
        for fit in fits:
            name = (fit.ratio_name or "exponentiated estimate") if self.exponentiate else "estimate"
            names += [Entry(f"{name.capitalize()} ({percent(self.level)} CI)"), Entry("p")]
        head, foot = [*map(_widened, head), names], list(map(_widened, foot))
        return DisplayTable.of_rows(
            head, list(map(self._medical, lines)), foot, footnotes=footnotes
        )

    def _legend(self, fits: Sequence[Fit]) -> str:
        letters = " or ".join(sorted({"z" if math.isinf(f.covariance.df) else "t" for f in fits}))
        shown = SHOWN[self.show].format(level=percent(self.level), statistic=letters)
        key = ", ".join(f"{'*' * count} p < {p}" for count, p in enumerate(_STARS, 1))
        return (shown * (not self.medical) + f" {key}." * self.stars).strip()

    def _stars(self, p: float) -> int:
        return sum(p < threshold for threshold in _STARS) * self.stars

    def _stacked(self, line: MatchedRow) -> Iterator[Row]:
        """A coefficient's estimates, and the row beneath them."""
        spell = _speller([each.values for each in line.coefficients if each], self.digits)
        above, below = [Entry(line.label)], [Entry()]
        for each in line.coefficients:
            if each is None or each.lacking:
                above.append(Entry(each.lacking if each else ""))
                below.append(Entry())
                continue
            estimate, error, t, p, low, high = map(each.values.__getitem__, ESTIMATE_COLUMNS)
            above.append(Entry(spell(estimate), (estimate,), self._stars(p)))
            beneath = {
                "se": Entry(f"({spell(error)})", (error,)),
                "ci": Entry(f"[{spell(low)}, {spell(high)}]", (low, high)),
                "t": Entry(f"({t:.2f})", (t,)),
                "p": Entry(f"({p_value(p)})", (p,)),
            }
            below.append(beneath.get(self.show, Entry()))
        yield above
        if self.show != "none":
            yield below

    def _medical(self, line: MatchedRow) -> Row:
        """For each fit, a coefficient with its interval and then its p-value."""
        row, digits = [Entry(line.label)], self.digits
        for each in line.coefficients:
            if each is None or each.lacking:
                row += [Entry(each.lacking if each else ""), Entry()]
                continue
            values, p = each.values, each.values["p_value"]
            numbers = values["estimate"], values["conf_low"], values["conf_high"]
            if self.exponentiate:
                spell = _ratio_speller(numbers, digits)
            else:
                spell = _speller([{**values, "estimate": max(map(abs, numbers))}], digits)
            row.append(Entry("{} ({} to {})".format(*map(spell, numbers)), numbers, self._stars(p)))
            row.append(Entry.of_p_value(f"{p:.3f}", p))
        return row


def _widened(row: Row) -> Row:
    """With a blank after each fit's cell, where the medical layout has its p-values."""
    return [row[0], *(each for cell in row[1:] for each in (cell, Entry()))]


def _ratio_speller(ratios: Sequence[float], digits: int) -> Callable[[float], str]:
    """Two decimals by default, and more if the interval is too narrow to show in those."""
    width = ratios[2] - ratios[1]
    places = max(digits - 1, min(-math.floor(math.log10(width)) + 1, 8) if 0 < width < 0.05 else 0)
    return lambda value: f"{value:.{places}f}" if 0.01 <= value < 1000 else number(value, 2)


def _speller(row: Sequence[Mapping[str, Any]], digits: int) -> Callable[[float], str]:
    """Decimals for a row: `digits` of its largest estimate, and one fewer of its least error.

    An error far below its estimate, as in a near-perfect fit, adds no more than three decimals.
    """

    def decimals(column: str, pick: Callable[..., float], wanted: int) -> list[int]:
        sizes = [abs(values[column]) for values in row if 0 < abs(values[column]) < math.inf]
        return [wanted - 1 - math.floor(math.log10(pick(sizes)))] if sizes else []

    least = max(decimals("estimate", max, digits), default=digits - 1)
    places = min(max([least, *decimals("std_error", min, max(digits - 1, 1))]), least + 3)

    def spell(value: float) -> str:
        if not math.isfinite(value):
            return number(value)
        if places > digits + 4 or abs(value) >= 1e10:
            return f"{value:.{digits - 1}e}"
        fixed = f"{value:.{max(places, 0)}f}"
        return fixed if float(fixed) or not value else number(value, 1)

    return spell
