"""The levels of absorbed effects, and each row's place among them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import EPSILON, Array, Indices
from betahat.data.block import Block
from betahat.data.levels import UNSEEN, Levels, Tally
from betahat.design.batch import Batch
from betahat.design.rows import Rows
from betahat.errors import BetahatError
from betahat.formula.absorbed import Effect
from betahat.formula.evaluate import Learned, evaluate_numbers
from betahat.linalg.groups import GroupSums
from betahat.linalg.matrix import Matrix


class EffectLevels(NamedTuple):
    """One absorbed effect, with the levels that it has in the rows used.

    Attributes:
        parts: The levels of each of its columns.
        cells: The combinations of those that occur, as numbers; None for a single column.
        origins: Slopes × levels: each level's means, from which its slopes are measured.
        learned: What the slopes' expressions have learned.
    """

    effect: Effect
    parts: tuple[Levels, ...]
    cells: Levels | None
    origins: Array
    learned: Learned

    @property
    def levels(self) -> Levels:
        return self.cells or self.parts[0]

    @property
    def width(self) -> int:
        """The columns that each level has: its indicator and its slopes."""
        return 1 + len(self.effect.slopes)

    def part_codes(self) -> tuple[Indices, ...]:
        """For each of its columns, the code that each of its levels has there."""
        if self.cells is None:
            return (np.arange(len(self.levels)),)
        return np.unravel_index(self.cells.values.to_numpy(), [len(p) for p in self.parts])

    def labels(self) -> list[str]:
        if self.cells is None:
            return list(self.levels.labels)
        places = self.part_codes()
        each = (np.array(p.labels, object)[at] for p, at in zip(self.parts, places, strict=True))
        return list(map(":".join, zip(*each, strict=True)))

    def is_in(self, block: Block) -> bool:
        """Whether rows have its columns. New ones may not."""
        slopes = (name for node in self.effect.slopes for name in node.columns())
        return all(name in block.columns for name in (*self.effect.columns, *slopes))

    def numbered(self, block: Block, used: Indices | None) -> Indices:
        """Each row's combination of levels as one number, which is negative if one is unseen."""
        columns = (block.columns[name] for name in self.effect.columns)
        number, *rest = (
            part.codes(column if used is None else column[used])
            for part, column in zip(self.parts, columns, strict=True)
        )
        for part, codes in zip(self.parts[1:], rest, strict=True):
            number = np.where(codes < 0, UNSEEN, number.astype(np.int64) * len(part) + codes)
        return number

    def codes(self, block: Block, used: Indices | None = None) -> Indices:
        """Each row's level, or `UNSEEN`."""
        number = self.numbered(block, used)
        return self.cells.codes(number) if self.cells else number

    def slopes(self, batch: Batch) -> Array:
        """The slopes' variables on a batch's rows."""
        used = slice(None) if batch.frame.used is None else batch.frame.used
        values = [evaluate_numbers(n, batch.block, self.learned)[used] for n in self.effect.slopes]
        return np.array(values, float).reshape(len(values), batch.n)

    def rows(self, batch: Batch) -> tuple[Indices, Array]:
        """Each row's level, and its values in that level's columns, which have the rows last."""
        codes = self.codes(batch.block, batch.frame.used)
        if not self.effect.slopes:
            return codes, np.broadcast_to(1.0, (1, batch.n))
        origins = self.origins[:, codes]
        centred = self.slopes(batch) - origins
        centred[np.abs(centred) <= 1000 * EPSILON * np.abs(origins)] = 0  # a mean's rounding
        return codes, np.vstack([np.ones(batch.n), centred])


def effect_levels(rows: Rows) -> tuple[EffectLevels, ...]:
    """Those of the formula's effects. Combined columns take a pass, and so do slopes."""
    found, rows = list(_by_column(rows)), rows.without_x()
    if combined := [each for each in found if len(each.parts) > 1]:
        tallies = iter(rows.reduce(partial(_tally_cells, combined)))
        found = [
            each._replace(cells=next(tallies).levels(None, "number"))
            if len(each.parts) > 1
            else each
            for each in found
        ]
    if sloped := [each for each in found if each.effect.slopes]:
        sums = iter(rows.reduce(partial(_sum_slopes, sloped)))
        found = [
            each._replace(origins=next(sums).matrix().dense / each.levels.counts)
            if each.effect.slopes
            else each
            for each in found
        ]
    return tuple(found)


def _by_column(rows: Rows) -> Iterator[EffectLevels]:
    for effect in rows.design.formula.absorbed:
        parts = tuple(rows.groups[name] for name in effect.columns)
        if math.prod(map(len, parts)) >= 2**63:
            raise BetahatError(
                f"`{effect.group}` has too many possible combinations to number. Add them to the "
                "table as one column."
            )
        yield EffectLevels(effect, parts, None, np.empty((0, 0)), rows.design.learned)


def _tally_cells(effects: list[EffectLevels], batch: Batch) -> list[Tally]:
    used, copies = batch.frame.used, batch.frame.copies
    return [Tally.of(each.numbered(batch.block, used), copies) for each in effects]


def _sum_slopes(effects: list[EffectLevels], batch: Batch) -> list[GroupSums]:
    return [level_sums(each, batch, each.slopes(batch)) for each in effects]


def level_sums(effect: EffectLevels, batch: Batch, columns: Any) -> GroupSums:
    """The sums, for each level, of some columns on a batch's rows and their copies."""
    codes = effect.codes(batch.block, batch.frame.used)
    matrix = Matrix(np.array(columns, float).reshape(len(columns), batch.n))
    return GroupSums(matrix, np.full(batch.n, batch.copies), codes, len(effect.levels))
