"""What two passes learn of each column of a table, and of each pair."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Array
from betahat.data.block import Block, Labels, is_missing
from betahat.data.levels import Levels, Tally
from betahat.data.source import Source
from betahat.data.summaries import Moments, Passes, quantiles, together

# Past this many distinct values, a column's are no longer counted.
MOST_DISTINCT = 10_000


class Distinct:
    """A tally that gives up when it grows large, and whether any block had a repeat."""

    def __init__(self, tally: Tally | None, repeats: bool) -> None:
        self.tally, self.repeats = tally, repeats

    @classmethod
    def of(cls, values: Any) -> Distinct:
        tally = Tally.of(values).occurring()
        return cls(tally if len(tally) <= MOST_DISTINCT else None, len(tally) < len(values))

    def __add__(self, other: Distinct) -> Distinct:
        tally = None if self.tally is None or other.tally is None else self.tally + other.tally
        small = tally is not None and len(tally) <= MOST_DISTINCT
        return Distinct(tally if small else None, self.repeats or other.repeats)


class Profile(NamedTuple):
    """One column.

    Attributes:
        n: The rows with a value.
        levels: Its distinct values; None if there are too many.
        unique: Whether no value was seen twice.
        moments: Of its finite numbers; None for text.
        whole: Whether every number is a whole one.
    """

    n: int
    levels: Levels | None
    unique: bool
    moments: Moments | None
    quartiles: Array
    whole: bool


def finite(name: str, block: Block) -> Array:
    values = np.asarray(block.columns[name], float)
    kept = np.isfinite(values)
    return values if kept.all() else values[kept]


def profile(name: str, source: Source) -> Passes[Profile]:
    kind = source.kinds[name]

    def measure(block: Block) -> tuple[Any, ...]:
        values = block.columns[name]
        if (missing := is_missing(values)).any():
            values = values[~missing]
        if isinstance(values, Labels):
            return len(values), Distinct.of(values)
        numbers = finite(name, block)
        fractions = int(np.count_nonzero(numbers != np.rint(numbers)))
        return len(values), Distinct.of(values), Moments(numbers), fractions

    def first() -> Passes[Any]:
        return (yield measure)

    jobs = (
        [first()]
        if kind == "text"
        else [first(), quantiles(partial(finite, name), (0.25, 0.5, 0.75))]
    )
    (n, distinct, *numeric), *quartiles = yield from together(jobs)
    levels = None if distinct.tally is None else distinct.tally.levels(None, kind)
    unique = not distinct.repeats if levels is None else len(levels) == n
    if kind == "text":
        return Profile(n, levels, unique, None, np.full(3, np.nan), False)
    return Profile(n, levels, unique, numeric[0], quartiles[0], not numeric[1])


def numbers_of(names: Sequence[str], block: Block) -> Array:
    """These columns as rows of an array, with NaN for what is missing or infinite."""
    values = np.array([block.columns[name] for name in names], float).reshape(
        len(names), block.size
    )
    values[np.isinf(values)] = np.nan
    return values


def correlations(names: Sequence[str], centres: Array) -> Passes[Array]:
    """Pearson's correlations, each pair on the rows that have both, from values near the means."""

    def measure(block: Block) -> Array:
        x = numbers_of(names, block) - centres[:, None]
        if not (gaps := np.isnan(x)).any():
            cross = x @ x.T
            sums = (block.size, x.sum(axis=1)[:, None], cross.diagonal()[:, None], cross)
            return np.array(np.broadcast_arrays(*sums))
        x[gaps], present = 0, (~gaps).astype(float)
        return np.array([present @ present.T, x @ present.T, x**2 @ present.T, x @ x.T])

    n, sums, squares, cross = yield measure
    with np.errstate(divide="ignore", invalid="ignore"):
        spread = squares - sums**2 / n
        spread[spread <= 1e-14 * squares] = np.nan  # constant on the rows that the pair shares
        return np.clip((cross - sums * sums.T / n) / np.sqrt(spread) / np.sqrt(spread.T), -1, 1)
