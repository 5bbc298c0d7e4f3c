"""The combinations of some predictors' values: their order, their columns and their labels."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import polars as pl

from betahat.arrays import Indices
from betahat.data.block import Labels
from betahat.inference.marginal.axes import Axis


def crossed(sizes: Sequence[int]) -> Indices:
    """For each axis, its place in every combination. The first varies fastest, as in R."""
    return np.indices(sizes[::-1]).reshape(len(sizes), math.prod(sizes))[::-1]


def flat_index(places: Sequence[Indices], sizes: Sequence[int], n: int) -> Indices:
    """The inverse of `crossed`, for n combinations."""
    if not sizes:
        return np.zeros(n, np.intp)
    return np.ravel_multi_index(tuple(places), tuple(sizes), order="F")


def cell_columns(axes: Sequence[Axis], taken: Sequence[str] = ()) -> pl.DataFrame:
    """A row for each combination of the axes. A name that is `taken` gets "by_" before it."""
    columns = []
    for axis, places in zip(axes, crossed([axis.size for axis in axes]), strict=True):
        in_words = axis.levels or axis.kind == "date" or isinstance(axis.values, Labels)
        name = f"by_{axis.name}" if axis.name in taken else axis.name
        values = axis.labels if in_words else np.asarray(axis.values)
        columns.append(pl.Series(name, values).gather(places))
    return pl.DataFrame(columns)


def cell_labels(axes: Sequence[Axis], *, named: bool) -> list[str]:
    """A label for each combination. A number always has its predictor's name beside it."""
    words = [
        [f"{axis.name} = {label}" if named or not axis.levels else label for label in axis.labels]
        for axis in axes
    ]
    return [
        ", ".join(labels[place] for labels, place in zip(words, places, strict=True))
        for places in crossed([axis.size for axis in axes]).T.tolist()
    ]
