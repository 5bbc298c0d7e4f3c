"""The correlations and group means of a table's numeric columns, and a sample of its rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from betahat.arrays import Array, Indices, Mask
from betahat.data.block import Block
from betahat.data.levels import Levels
from betahat.data.sampling import RowSample, row_uniforms
from betahat.linalg.gram import gram
from betahat.wording import unused

SAMPLE_ROWS = 2000


class Grouping(NamedTuple):
    """The column that defines the groups, and its levels."""

    name: str
    levels: Levels


class Associations(NamedTuple):
    """How the numeric columns vary with one another and with the groups.

    Attributes:
        correlations: Pearson's, each pair on the rows that have both.
        sample: A random sample of the rows, with their groups.
        group_means: Each group's rows, and its mean of each column over the values present.
    """

    correlations: Array
    sample: pl.DataFrame
    group_means: pl.DataFrame | None


def measure_associations(
    reduce: Callable[[Callable[[Block], Any]], Any],
    means: Mapping[str, float],
    groups: Grouping | None,
    seed: int,
) -> Associations:
    """One pass by `reduce` over the columns whose `means` are given."""
    names, centres = list(means), np.array(list(means.values()))[:, None]

    def measure(block: Block) -> tuple[Array, RowSample, Array | float]:
        x = np.array([block.columns[name] for name in names], float).reshape(len(names), block.size)
        gaps = ~np.isfinite(x)
        x[gaps] = np.nan
        codes = (
            groups.levels.codes(block.columns[groups.name]) if groups else np.zeros(block.size, int)
        )
        drawn = row_uniforms(block.start + np.arange(block.size), seed)
        sample = RowSample(drawn, np.vstack([x, codes]), SAMPLE_ROWS)
        by_group = _group_sums(x, gaps, codes, len(groups.levels)) if groups else 0.0
        x -= centres
        x[gaps] = 0
        return _pair_sums(x, gaps), sample, by_group

    pair_sums, sample, group_sums = reduce(measure)
    return Associations(
        _correlations(*pair_sums),
        _sample_table(names, sample.values, groups),
        _group_means(names, group_sums, groups) if groups else None,
    )


def _pair_sums(x: Array, gaps: Mask) -> Array:
    """n, Σxⱼ, Σxⱼ² and Σxⱼxₖ over the rows that have both j and k. `x` is zero in its gaps."""
    cross = gram(x)
    whole = (x.shape[1], x.sum(axis=1)[:, None], cross.diagonal()[:, None], cross)
    sums = np.array(np.broadcast_arrays(*whole))
    # A column without gaps leaves the other of its pair every row.
    if (gapped := gaps.any(axis=1)).any():
        present = (~gaps[gapped]).astype(float)
        sums[0][gapped] = present.sum(axis=1)[:, None]
        for total, values in zip(sums, (~gaps, x, x**2), strict=False):
            total[:, gapped] = np.dot(values, present.T)
    return sums


def _correlations(n: Array, sums: Array, squares: Array, cross: Array) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):
        spread = squares - sums**2 / n
        spread[spread <= 1e-14 * squares] = np.nan  # constant on the rows that the pair shares
        return np.clip((cross - sums * sums.T / n) / np.sqrt(spread) / np.sqrt(spread.T), -1, 1)


def _sample_table(names: list[str], values: Array, groups: Grouping | None) -> pl.DataFrame:
    *numbers, codes = values
    columns = dict(zip(names, numbers, strict=True))
    if groups:
        labels = groups.levels.labels
        named = [labels[int(code)] if code >= 0 else None for code in codes]
        columns[groups.name] = pl.Series(named, dtype=pl.Enum(labels))
    return pl.DataFrame(columns)


def _group_sums(x: Array, gaps: Mask, codes: Indices, count: int) -> Array:
    """For each column and group, the number of values and their sum."""
    sums = np.empty((2, len(x), count))
    for place, (values, missing) in enumerate(zip(x, gaps, strict=True)):
        bins = np.where(missing, 0, codes + 1)  # the first takes what lacks a value or a group
        sums[:, place] = [np.bincount(bins, weights, count + 1)[1:] for weights in (None, values)]
    return sums


def _group_means(names: list[str], sums: Array, groups: Grouping) -> pl.DataFrame:
    counts, totals = sums
    with np.errstate(invalid="ignore"):
        means = dict(zip(names, totals / counts, strict=True))
    means.pop(groups.name, None)
    sizes = {unused("n", [groups.name, *means]): groups.levels.counts}
    return pl.DataFrame({groups.name: groups.levels.labels} | sizes | means)
