"""One block of a model's rows: its [X y], beside the values that it was made from."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from betahat.arrays import Array, Indices
from betahat.data.block import Block, Labels
from betahat.data.levels import UNSEEN, Levels, spell
from betahat.design.frame import Frame, FrameSpec
from betahat.errors import BetahatError, suggestion
from betahat.formula.categorical import with_codes
from betahat.formula.design import Design
from betahat.formula.syntax import Node
from betahat.linalg.matrix import Matrix


class Transform:
    """A linear map of a block's rows, such as weighting, decorrelating or demeaning them.

    A model's rows carry a sequence of these. After the last, the errors are equal and uncorrelated.
    """

    @property
    def needs_whole_blocks(self) -> bool:
        """Whether it finds a row by its place in its block, and so cannot take just a few."""
        return False

    def __call__(self, batch: Batch, matrix: Matrix) -> Matrix:
        """The `matrix`, whose rows are the batch's, transformed."""
        raise NotImplementedError

    def for_columns(self, reduce: Callable[[Callable[[Batch], Any]], Any]) -> Transform:
        """The transform for the columns that a pass by `reduce` sees.

        One that mixes rows across blocks sums here what it needs of them, such as group means.
        Each batch's `whitened()` then has only the earlier transforms applied.
        """
        return self


@dataclass(frozen=True)
class Weighting(Transform):
    """Multiplies each row by the square root of a further weight."""

    weights: Callable[[Batch], Array]

    def __call__(self, batch: Batch, matrix: Matrix) -> Matrix:
        return matrix.scaled(np.sqrt(self.weights(batch)))


class Batch(NamedTuple):
    """The used rows of one block.

    Attributes:
        matrix: [X y], shifted. Here y is the response less any offset. New rows have no response
            and count it as zero, so `matrix.dot(theta)` is their prediction.
        frame: The variables' values, the weights, and which of the block's rows these are.
        block: All the block's rows, as they were read.
        transforms: What `whiten` applies after the weights.
    """

    matrix: Matrix
    frame: Frame
    block: Block
    transforms: tuple[Transform, ...] = ()

    @property
    def n(self) -> int:
        return self.matrix.n

    @property
    def weights(self) -> Array:
        """Each row's weight, which is 1 in a model that has none."""
        return np.ones(self.n) if self.frame.weights is None else self.frame.weights

    @property
    def copies(self) -> Array | float:
        """How many rows each stands for: 1, except in `Rows.counted` under frequency weights."""
        return 1.0 if self.frame.copies is None else self.frame.copies

    def whiten(self, matrix: Matrix) -> Matrix:
        """Columns on these rows, transformed so that the errors are equal and uncorrelated."""
        if self.frame.weights is not None:
            matrix = matrix.scaled(np.sqrt(self.frame.weights))
        for transform in self.transforms:
            matrix = transform(self, matrix)
        return matrix

    def whitened(self) -> Matrix:
        """[X y] as least squares sees it."""
        return self.whiten(self.matrix)

    def with_matrix(self, matrix: Matrix) -> Batch:
        """The same rows, whitened in the same way, with other columns."""
        return self._replace(matrix=matrix)

    def positions(self) -> Indices:
        """The rows' places in the whole input, from 0."""
        used = self.frame.used
        return self.block.start + (np.arange(self.n) if used is None else used)

    def origins(self) -> Indices:
        """Their places in the user's table, by which to name them. Copies of a row share one."""
        origins = self.block.origins
        return self.positions() if origins is None else origins[self.positions() - self.block.start]

    def column(self, name: str) -> Any:
        """A column of the data, or else a variable by its code, on the used rows."""
        if name not in self.block.columns:
            return self.frame.values[name]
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


def make_batch(block: Block, frame_spec: FrameSpec, design: Design, shift: Array | None) -> Batch:
    return with_columns(bare_batch(block, frame_spec, design), frame_spec, design, shift)


def bare_batch(block: Block, frame_spec: FrameSpec, design: Design) -> Batch:
    """A block's used rows, in a matrix of no columns."""
    block = with_codes(block, design.kinds, design.learned)
    frame = frame_spec.frame(block)
    n = block.size if frame.used is None else len(frame.used)
    return Batch(Matrix(np.empty((0, n))), frame, block)


def with_columns(batch: Batch, frame_spec: FrameSpec, design: Design, shift: Array | None) -> Batch:
    """The rows of the batch's frame, with their [X y]."""
    frame, block = batch.frame, batch.block
    values = variable_values(design, frame, block)
    y = response_of(frame, frame_spec)
    # Rows that are to be zeroed may hold anything.
    with nullcontext() if frame.dropped is None else np.errstate(all="ignore"):
        for offset in design.formula.offsets:
            y = y - values[offset.code]
        matrix = design.matrix(values, y, shift)
    if frame.dropped is not None:
        for column in matrix.dense:  # three times as quick as all the columns at once
            column[frame.dropped] = 0
    return Batch(matrix, frame, block)


def variable_values(design: Design, frame: Frame, block: Block) -> Mapping[str, Any]:
    """A frame's values as `Design.matrix` takes them, with codes in place of the factors'."""
    if not design.levels:
        return frame.values
    return frame.values | {
        variable.code: _level_codes(variable, design.levels[variable.code], frame, block)
        for variable in design.formula.variables
        if variable.code in design.levels
    }


def response_of(frame: Frame, frame_spec: FrameSpec) -> Any:
    return (
        frame.values[frame_spec.numeric[0].code]
        if frame_spec.observed
        else np.zeros(frame.row_counts.used)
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
