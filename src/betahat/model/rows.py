"""A model's rows, as blocks of [X y]. Every pass over the data goes through here."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import polars as pl

from betahat.arrays import Array, Indices, frozen
from betahat.data.block import Block, Labels
from betahat.data.levels import UNSEEN, Levels, spell, text_to_numbers
from betahat.data.parallel import add
from betahat.data.source import PILOT_ROWS, Source, block_size
from betahat.errors import BetahatError, suggestion
from betahat.formula.design import Design, is_categorical
from betahat.formula.evaluate import check_date_comparisons
from betahat.formula.syntax import Node
from betahat.linalg.matrix import Matrix, stack
from betahat.linalg.shift import Shift
from betahat.model.frame import Frame, Framing, framing_for

T = TypeVar("T")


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


class Memory:
    """What passes over the same rows tell one another.

    Attributes:
        doubted: The variables in which a missing number has been met.
        sums: Each block's column sums at the first pass, to notice edits to borrowed arrays.
    """

    def __init__(self, doubted: frozenset[Node] = frozenset()) -> None:
        self.doubted = doubted
        self.sums: dict[int, list[float]] = {}


@dataclass(frozen=True, eq=False)
class Rows:
    """A source seen through a design.

    Attributes:
        groups: The levels of columns that sort rows into clusters or folds, by name.
        size: The rows in a block, the same in every pass.
        only: The batch itself, when there is just one and nothing can change it.
        memory: What earlier passes found.
    """

    source: Source
    framing: Framing
    design: Design
    shift: Shift
    groups: Mapping[str, Levels]
    size: int
    only: Batch | None = field(default=None, init=False)
    memory: Memory = field(default_factory=Memory)

    def batch(self, block: Block) -> Batch:
        """The used rows of any block with the model's columns."""
        return make_batch(block, self.framing, self.design, self.shift.by)

    def _apply(self, function: Callable[[Batch], T], block: Block) -> T:
        batch, sums = self._batch_and_sums(block)
        if self.source.borrowed and self.memory.sums.setdefault(block.start, sums) != sums:
            raise BetahatError(
                "The table was changed after the fit, which reads a large table in place. "
                "Fit again, or fit to a copy."
            )
        return function(batch)

    @functools.cached_property
    def _unsummed(self) -> frozenset[Node]:
        """The variables that a row must have, though the design leaves them out of [X y]."""
        formula = self.design.formula
        summed = {formula.response, *formula.variables, *formula.offsets}
        return frozenset(node for node in self.framing.numeric if node not in summed)

    def _batch_and_sums(self, block: Block) -> tuple[Batch, list[float]]:
        """Finite column sums stand in for a search of the variables that have had no gap so far."""
        batch, sums, doubted = None, [], self.memory.doubted | self._unsummed
        with contextlib.suppress(BetahatError), np.errstate(all="ignore"):
            batch = make_batch(block, self.framing, self.design, self.shift.by, doubted)
            sums = batch.sums()
        if batch is None or not math.isfinite(sum(sums)):
            batch = self.batch(block)
            sums = batch.sums()
        self.memory.doubted |= self.framing.with_gaps(batch.frame.census)
        return batch, sums

    def map(self, function: Callable[[Batch], T]) -> Iterator[T]:
        """The function of each batch, in the input's order. It may run on several threads."""
        if self.only is not None:
            return iter([function(self.only)])
        return self.source.map(functools.partial(self._apply, function), self.size)

    def reduce(self, function: Callable[[Batch], T], merge: Callable[[T, T], T] = add) -> T:
        """The function of each batch, merged: by default added, a tuple item by item."""
        if self.only is not None:
            return function(self.only)
        return self.source.reduce(functools.partial(self._apply, function), self.size, merge)

    def first(self) -> Batch:
        """The first few rows."""
        return self.only or self.batch(self.source.head(PILOT_ROWS))

    def response(self, batch: Batch) -> Any:
        """The response on a batch's rows; zero for new rows, which have none."""
        return _response(batch.frame, self.framing)

    def blocks(self, measure: Callable[[Matrix], T]) -> T:
        """A pass over the whitened rows, as `linalg` takes it."""
        return self.reduce(lambda batch: measure(batch.whitened()))

    def per_row(self, function: Callable[[Batch], Array]) -> Array:
        """A value for every row of the input (last axis), with NaN for a row that was not used."""
        parts = list(self.map(lambda batch: batch.spread(function(batch))))
        return frozen(np.concatenate(parts, axis=-1))

    def gather(self, function: Callable[[Batch], Any]) -> Any:
        """A value for every used row (last axis), or a `Matrix` of them."""
        parts = list(self.map(function))
        return stack(parts) if isinstance(parts[0], Matrix) else np.concatenate(parts, axis=-1)

    def group_codes(self, batch: Batch, name: str) -> Indices:
        """Each used row's place among the levels of a grouping column."""
        return self.groups[name].codes(batch.column(name))

    def reading(self, names: Sequence[str] = (), keep: Sequence[str] = ()) -> Rows:
        """The same rows, with more columns in each block, and `keep` carried into its tables."""
        if not names and not keep:
            return self
        return replace(self, source=self.source.select([*self.source.kinds, *names], keep))

    def seen_as(
        self, design: Design, shift: Shift, through: Callable[[Batch], Batch] = lambda batch: batch
    ) -> Rows:
        """The same rows in other columns, which `through` makes from each batch."""
        parts = self.source, self.framing, design, shift, self.groups, self.size
        return _Seen(*parts, base=self, through=through)

    def under(self, design: Design) -> Rows:
        """The same rows, built by another design in the same variables."""
        return shifted_rows(self.source, self.framing, design, self.groups)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Seen(Rows):
    base: Rows
    through: Callable[[Batch], Batch]

    def map(self, function: Callable[[Batch], T]) -> Iterator[T]:
        return self.base.map(lambda batch: function(self.through(batch)))

    def reduce(self, function: Callable[[Batch], T], merge: Callable[[T, T], T] = add) -> T:
        return self.base.reduce(lambda batch: function(self.through(batch)), merge)

    def first(self) -> Batch:
        return self.through(self.base.first())


def shifted_rows(
    source: Source, framing: Framing, design: Design, groups: Mapping[str, Levels]
) -> Rows:
    """Rows with a shift chosen from the first few."""
    size = block_size(design.dense_width)
    single = source.in_memory and not source.borrowed and (source.height or 0) <= size
    pilot = make_batch(source.head(size if single else PILOT_ROWS), framing, design, None)
    shift = Shift.choose(pilot.matrix, design.anchor)
    rows = Rows(
        source, framing, design, shift, groups, size, Memory(framing.with_gaps(pilot.frame.census))
    )
    if single:
        dense = pilot.matrix.dense
        dense -= shift.by[design.dense_at, None]
        dense.setflags(write=False)
        object.__setattr__(rows, "only", pilot)
    return rows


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
    y = _response(frame, framing)
    for offset in formula.offsets:
        y = y - values[offset.code]
    return Batch(design.matrix(values, y, shift), frame, block)


def _response(frame: Frame, framing: Framing) -> Any:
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


class NewRows(Rows):
    """Rows that a design was not learned from. Text among them may spell a date or a truth."""

    def _batch_and_sums(self, block: Block) -> tuple[Batch, list[float]]:
        """Always by `batch`: the shortcut would read a date spelled 20240106 as a number."""
        return self.batch(block), []

    def batch(self, block: Block) -> Batch:
        columns = dict(block.columns)
        for name, values in block.columns.items():
            kind = self.design.kinds.get(name)
            if isinstance(values, Labels) and kind in ("date", "boolean"):
                numbers = text_to_numbers(values.levels, kind)
                if not values.spread(np.isnan(numbers), False).any():
                    columns[name] = values.spread(numbers, np.nan)
        return super().batch(block._replace(columns=columns))


def new_rows(
    design: Design,
    shift: Shift,
    source: Source,
    *,
    response: bool = False,
    extra: Sequence[Node] = (),
    subset: Node | None = None,
    keep: Sequence[str] = (),
) -> Rows:
    """Other rows in a design's columns. `extra` names numbers to read, such as their weights."""
    formula = design.formula
    observed = [formula.response] if response and formula.response else []
    framing = framing_for(
        [*observed, *formula.variables, *formula.offsets, *extra],
        lambda node: (
            node.code in design.levels or (node in extra and is_categorical(node, design.kinds))
        ),
        weights=None,
        subset=subset,
        learned=design.learned,
        observed=response,
    )
    source = source.select([name for node in framing.nodes for name in node.columns()], keep)
    check_date_comparisons(framing.nodes, source.kinds)
    for name, kind in source.kinds.items():
        if {kind, design.kinds.get(name)} == {"date", "number"}:
            raise BetahatError(
                f"`{name}` held a {design.kinds[name]} at the fit, and holds a {kind} here. "
                "Give it in the same form."
            )
    return NewRows(source, framing, design, shift, {}, block_size(design.dense_width))
