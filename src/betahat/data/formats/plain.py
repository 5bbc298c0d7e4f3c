"""Columns of plain numbers, such as -12.5, which Polars converts without cell-by-cell checks."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from itertools import compress

import numpy as np
import polars as pl

from betahat.data.formats.cells import MISSING
from betahat.data.formats.numerals import mark_shown

_MARK_CELLS = 40


class PlainNumbers:
    """The decimal mark of each column of a table, by its position, once a cell has shown it.

    A column with no mark is tried as integers.
    """

    def __init__(self) -> None:
        self._examples: dict[str, tuple[str, int]] = {}

    def mark(self, at: str) -> str | None:
        return mark_shown(self._examples[at][0]) if at in self._examples else None

    @property
    def marks(self) -> set[str | None]:
        return set(map(self.mark, self._examples))

    def learn(self, at: str, cells: Iterable[str | None], lines: Iterable[int]) -> None:
        """Take a column's mark from the first of these cells that shows one."""
        for cell, line in zip(cells, lines, strict=False):
            if cell and not cell.isdigit() and mark_shown(cell := cell.strip()):
                self._examples[at] = cell, line
                return

    def forget(self, lines: Collection[int]) -> None:
        """Drop what was learnt from lines that proved not to be data."""
        self._examples = {at: cell for at, cell in self._examples.items() if cell[1] not in lines}

    def example(self, numbers: pl.Series, lines: pl.Series) -> tuple[str, int]:
        """The cell that showed a column's mark, or else its largest integer, with its line."""
        if numbers.dtype == pl.Float64:
            return self._examples[numbers.name]
        row = int(np.nanargmax(np.abs(numbers.to_numpy(), dtype=float)))
        return str(numbers[row]), lines[row]

    def converted(self, texts: pl.DataFrame, lines: pl.Series) -> dict[str, pl.Series]:
        """Those of these columns whose every cell is a plain number or is missing, as numbers."""
        for at in set(texts.columns).difference(self._examples):
            self.learn(at, texts[at].head(_MARK_CELLS), lines.head(_MARK_CELLS))
        numbers = self._cast(texts)
        if rest := [at for at in texts.columns if at not in numbers]:
            trimmed = pl.col(rest).str.strip_chars()
            numbers |= self._cast(texts.select(pl.when(~trimmed.is_in(MISSING)).then(trimmed)))
        return numbers

    def _cast(self, texts: pl.DataFrame) -> dict[str, pl.Series]:
        whole, points, commas = (
            [at for at in texts.columns if self.mark(at) == mark] for mark in (None, *".,")
        )
        # Beside decimal commas a point groups thousands, so it must not be parsed.
        spoiled = pl.col(commas).str.replace(".", "?", literal=True)
        numbers = texts.select(
            pl.col(whole).cast(pl.Int64, strict=False),
            pl.col(points).cast(pl.Float64, strict=False),
            spoiled.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False),
        )
        found = {
            each.name: each for each in numbers if 0 < each.count() == texts[each.name].count()
        }
        if whole := [at for at in whole if at in found]:
            # Integers must keep their spelling: no leading zero, and no plus sign.
            text = pl.col(whole)
            odd = texts.select((((text < "1") & (text > "0")) | (text < "-")).any()).row(0)
            for at in compress(whole, odd):
                del found[at]
        return found
