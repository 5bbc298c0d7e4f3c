"""How closely a row's numbers match the sums, means and other statistics of the rows above it.

Each match has a chance: about how often an ordinary row would match as closely.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from betahat.arrays import Array, Indices

SUMS = ("subtotal", "total", "all")
RECORD = 1.2  # times the largest value above, from which a value may be their sum
ABOUT = 0.03  # the relative error within which a value is about a sum
_FIRST_FEW = 1024
_SIZES_TRIED = 8  # of the groups whose means a row matches, the smallest
# Chances that are small enough with a label, with little else, and alone.
LIKELY, STRONG, CERTAIN = 0.05, 1e-3, 1e-6


class ColumnSums(NamedTuple):
    """Each column's count, sum, sum of squares, least and greatest, over some rows."""

    n: Array
    total: Array
    squares: Array
    low: Array
    high: Array

    @classmethod
    def of(cls, values: Array) -> ColumnSums:
        """`values` has a row for each column of the table."""
        low = np.fmin.reduce(values, axis=1, initial=np.inf)
        high = np.fmax.reduce(values, axis=1, initial=-np.inf)
        n, total = np.full(len(values), float(values.shape[1])), values.sum(axis=1)
        squares = np.einsum("ij,ij->i", values, values)
        for at in np.flatnonzero(np.isnan(total)):
            present = values[at][~np.isnan(values[at])]
            n[at], total[at], squares[at] = len(present), present.sum(), present @ present
        return cls(n, total, squares, low, high)

    def plus(self, other: ColumnSums) -> ColumnSums:
        sums = self.n + other.n, self.total + other.total, self.squares + other.squares
        return ColumnSums(*sums, np.fmin(self.low, other.low), np.fmax(self.high, other.high))

    def without(self, row: Array) -> ColumnSums:
        """The sums less one of their rows. The least and greatest stay as they are."""
        own = ColumnSums.of(row[:, None])
        sums = self.n - own.n, self.total - own.total, self.squares - own.squares
        return ColumnSums(*sums, self.low, self.high)

    def at(self, columns: Sequence[int]) -> ColumnSums:
        return ColumnSums(*(each[columns] for each in self))

    @property
    def peak(self) -> Array:
        return np.fmax(np.fmax(self.high, -self.low), 0)


class Match(NamedTuple):
    """How a row's numbers agree with one statistic: in how many columns, and with what chance."""

    hits: int
    misses: int
    chance: float


def compare(row: Array, above: ColumnSums, kind: str) -> Match:
    """The row against a statistic of the rows above, allowing for its rounding."""
    n, mean = above.n, above.total / above.n
    variance = np.fmax(above.squares - n * mean**2, 0) / (n - 1)
    sd, size, step = np.sqrt(variance), np.abs(row), _last_place(row)
    slack = np.fmin(step, 1) / 2 + 1e-9 * size
    chances = np.fmin(step / sd, 1)
    filled, population = np.isfinite(row), (n - 1) / n

    def near(*values: Array) -> NDArray[np.bool_]:
        return np.any([np.abs(row - value) <= slack for value in values], axis=0) & (n > 1)

    if kind in SUMS:
        # A total may be of the values before they were rounded.
        rounding = np.where(step < 1, np.fmin(step, 0.01) * np.sqrt(n), 0)
        hit = (np.abs(row - above.total) <= slack + rounding) & (size > 0)
        chances = np.fmin((step + 2 * rounding) / np.fmax(size, sd), 1)
        chances *= np.fmin(above.peak / size, 1)
        filled &= hit | ~(near(mean, n) | ((size == 0) | (n == 1)) & (row == above.total))
        # Columns in proportion to one another are one piece of evidence.
        repeats = hit.copy()
        shares = (size / np.sqrt(above.squares))[hit].round(9)
        repeats[np.flatnonzero(hit)[np.unique(shares, return_index=True)[1]]] = False
        hit, filled = hit & ~(repeats & (n > 1)), filled & ~repeats
    elif kind == "median":  # it lies within a standard deviation of the mean, which proves little
        hit, chances = np.abs(row - mean) <= sd + slack, np.ones_like(row)
    else:
        hit = near(
            *{
                "mean": [mean],
                "error": [sd / np.sqrt(n)],
                "deviation": [sd, sd * np.sqrt(population)],
                "variance": [variance, variance * population],
                "count": [n],
                "minimum": [above.low],
                "maximum": [above.high],
            }[kind]
        )
        if kind in ("minimum", "maximum"):  # values often repeat
            chances = np.fmax(chances, 0.15)
        elif kind == "count":
            chances = np.full_like(row, LIKELY)
    hits, misses = int(hit.sum()), int((filled & ~hit).sum())
    # Among many columns, some will match by accident.
    ways = math.lgamma(hits + misses + 1) - math.lgamma(hits + 1) - math.lgamma(misses + 1)
    return Match(hits, misses, math.exp(min(np.log(chances[hit]).sum() + ways, 0)))


def _last_place(row: Array) -> Array:
    """The place value of each number's last digit that is not zero."""
    places = 10.0 ** (np.floor(np.log10(np.abs(row))) - np.arange(13)[:, None])
    multiples = row / places
    whole = np.abs(multiples - np.round(multiples)) <= 1e-13 * np.abs(multiples)
    whole[-1] = True
    return np.where(row == 0, 1, places[whole.argmax(axis=0), np.arange(len(row))])


def chance_of_leading_means(values: Array, groups: int = 3) -> float:
    """The chance of a first row that holds the means of the next few, and of such rows after them.

    Many series start from zero and vary about it, and a cycle returns to its mean, so zeros and
    a row that recurs are no evidence.
    """
    row = np.where(values[:, 0] == 0, np.nan, values[:, 0]) if values.size else np.empty(0)
    if not (groups and np.isfinite(row).any()):
        return 1.0
    slack = np.fmin(_last_place(row), 1) / 2 + 1e-9 * np.abs(row)
    sizes = np.arange(2, values.shape[1])
    for at in np.flatnonzero(np.isfinite(row)):
        below = values[at, 1 : sizes.max(initial=0) + 1]
        means = np.nancumsum(below) / np.cumsum(np.isfinite(below))
        sizes = sizes[np.abs(means[sizes - 1] - row[at]) <= slack[at]]
    chances = [1.0]
    for size in sizes[:_SIZES_TRIED].tolist():
        own = size * compare(row, ColumnSums.of(values[:, 1 : size + 1]), "mean").chance
        recurs = (row == values[:, 1 : size + 2].T)[:, np.isfinite(row)].all(axis=1).any()
        if own < 1 and not recurs:
            chances.append(own * chance_of_leading_means(values[:, size + 1 :], groups - 1))
    return min(chances)


def running_sums(values: Array) -> Array:
    """As `numpy.nancumsum`, which is several times slower where nothing is missing."""
    sums = values.cumsum()
    return np.nancumsum(values) if np.isnan(sums[-1:]).any() else sums


def running_totals(values: Array, total: float, peak: float) -> Indices:
    """Where a value is far beyond all before it, and about their sum. Earlier rows have `total`."""
    size = np.abs(values)
    # A later value is the largest so far only if it is larger than the first few.
    large = size > np.fmax.reduce(size[:_FIRST_FEW], initial=peak)
    large[:_FIRST_FEW] = True
    at = np.flatnonzero(large)
    records = at[size[at] > RECORD * np.fmax.accumulate(np.append(peak, size[at[:-1]]))]
    before = running_sums(np.append(total, values[: records.max(initial=0)]))[records]
    return records[np.abs(values[records] - before) <= ABOUT * size[records]]
