"""One block of a model's rows: its [X y], beside the values that it was made from."""

from __future__ import annotations

import copy
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import polars as pl

from betahat.arrays import Array, Indices
from betahat.data.block import Block, Labels
from betahat.data.levels import UNSEEN, Levels, spell
from betahat.errors import BetahatError, suggestion
from betahat.formula.design import Design
from betahat.formula.syntax import Node
from betahat.linalg.matrix import Matrix
from betahat.model.frame import Frame, Framing


class Batch:
    """The used rows of one block.

    Attributes:
        matrix: [X y], shifted. Here y is the response less any offset. New rows have no response
            and count it as zero, so `matrix.dot(theta)` is their prediction.
        frame: The variables' values, the weights, and which of the block's rows these are.
        block: All the block's rows, as they were read.
    """

    def __init__(self, matrix: Matrix, frame: Frame, block: Block) -> None:
        self.matrix, self.frame, self.block = matrix, frame, block

    @property
    def n(self) -> int:
        return self.matrix.n

    @property
    def weights(self) -> Array:
        """Each row's weight, which is 1 in a model that has none."""
        return np.ones(self.n) if self.frame.weights is None else self.frame.weights

    def whiten(self, matrix: Matrix) -> Matrix:
        """Columns on these rows, transformed so that the errors are equal and uncorrelated."""
        weights = self.frame.weights
        return matrix if weights is None else matrix.scaled(np.sqrt(weights))

    def whitened(self) -> Matrix:
        """[X y] as least squares sees it."""
        return self.whiten(self.matrix)

    def with_matrix(self, matrix: Matrix) -> Batch:
        """The same rows, whitened in the same way, with other columns."""
        batch = copy.copy(self)
        batch.matrix = matrix
        return batch

    def sums(self) -> list[float]:
        """The sum of each dense column, of the coded entries and of the weights."""
        others = (getattr(self.matrix.sparse, "data", None), self.frame.weights)
        sums = np.einsum("ij->i", self.matrix.dense).tolist()
        return [*sums, *(float(part.sum()) for part in others if part is not None)]

    def positions(self) -> Indices:
        """The rows' places in the whole input, from 0."""
        used = self.frame.used
        return self.block.start + (np.arange(self.n) if used is None else used)

    def column(self, name: str) -> Any:
        """A column of the data, on the used rows."""
        values = self.block.columns[name]
        return values if self.frame.used is None else values[self.frame.used]

    def spread(self, values: Any) -> Any:
        """Values for the used rows (last axis), among all the block's: NaN or False elsewhere."""
        if self.frame.used is None:
            return values
        blank = False if values.dtype == bool else np.nan
        every = np.full((*values.shape[:-1], self.block.size), blank)
        every[..., self.frame.used] = values
        return every

    def table(self, columns: Mapping[str, Any]) -> pl.DataFrame:
        """A row for each of the block's rows: the kept columns, then these."""
        kept = [] if self.block.kept is None else self.block.kept.get_columns()
        if clash := [column.name for column in kept if column.name in columns]:
            raise BetahatError(
                f"The result has its own column `{clash[0]}`. Rename the one to keep."
            )
        return pl.DataFrame([*kept, *(pl.Series(k, self.spread(v)) for k, v in columns.items())])


def make_batch(
    block: Block,
    framing: Framing,
    design: Design,
    shift: Array | None,
    doubted: Container[Node] | None = None,
) -> Batch:
    frame = framing.frame(block, doubted)
    values, formula = frame.values, design.formula
    if design.levels:
        values = dict(values)
        for variable in formula.variables:
            if variable.code in design.levels:
                levels = design.levels[variable.code]
                values[variable.code] = _level_codes(variable, levels, frame, block)
    y = response_of(frame, framing)
    for offset in formula.offsets:
        y = y - values[offset.code]
    return Batch(design.matrix(values, y, shift), frame, block)


def response_of(frame: Frame, framing: Framing) -> Any:
    return (
        frame.values[framing.numeric[0].code] if framing.observed else np.zeros(frame.census.used)
    )


def _level_codes(variable: Node, levels: Levels, frame: Frame, block: Block) -> Indices:
    values = frame.values[variable.code]
    codes = levels.codes(values)
    if codes.min(initial=0) == UNSEEN:
        place = int(codes.argmin())
        label = values.label(place) if isinstance(values, Labels) else spell(values[place].item())
        row = block.start + (place if frame.used is None else frame.used[place]) + 1
        raise BetahatError(
            f"`{variable.label}` is {label!r} in row {row}, a level that the fit never saw. "
            + suggestion(label, levels.labels)
        )
    return codes
