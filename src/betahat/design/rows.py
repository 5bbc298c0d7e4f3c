"""A model's rows, as blocks of [X y]. Every pass over the data goes through here."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from betahat.arrays import Array, Indices, frozen
from betahat.data.block import Block
from betahat.data.changes import one_call
from betahat.data.levels import Levels
from betahat.data.parallel import add, single_threaded_blas
from betahat.data.source import PILOT_ROWS, Source, block_size
from betahat.design.batch import Batch, Transform, bare_batch, make_batch, response_of, with_columns
from betahat.design.binomial import trials
from betahat.design.frame import FrameSpec
from betahat.design.repeated import Repeated
from betahat.design.weights import SAMPLING
from betahat.formula.design import Design
from betahat.formula.evaluate import evaluate_numbers
from betahat.linalg.matrix import Matrix, stack
from betahat.linalg.shift import Shift

T = TypeVar("T")

_NARROW = 300


class CachedBatch(NamedTuple):
    """A small table's one batch, with the source, frame, design and shift that it was made from."""

    batch: Batch
    inputs: tuple[Source, FrameSpec, Design, Shift]


@dataclass(frozen=True, eq=False)
class Rows:
    """A source seen through a design.

    Under frequency weights the rows are repeated, and have no weights. See `counted` and `once`.

    Attributes:
        groups: The levels of columns that sort rows into clusters or folds, by name.
        size: The rows in a block, the same in every pass.
        cached: The batch itself, when there is just one and nothing can change it.
        transforms: What whitens each batch, after its weights.
        recode: What is done to each block before anything is computed from it.
        bare: Whether a batch's matrix may be left empty. See `without_x`.
        derived: For rows in other columns, the original rows and how a batch is made from theirs.
    """

    source: Source
    frame_spec: FrameSpec
    design: Design
    shift: Shift
    groups: Mapping[str, Levels]
    size: int
    cached: CachedBatch | None = None
    transforms: tuple[Transform, ...] = ()
    recode: Callable[[Block], Block] | None = None
    bare: bool = False
    derived: tuple[Rows, Callable[[Batch], Batch]] | None = None

    @property
    def only(self) -> Batch | None:
        """The cached batch, unless these rows have since been given other columns or values."""
        if self.cached is None or self.recode or self.derived:
            return None
        inputs = self.source, self.frame_spec, self.design, self.shift
        return self.cached.batch if all(map(operator.is_, inputs, self.cached.inputs)) else None

    def batch(self, block: Block) -> Batch:
        """The used rows of any block, with the model's columns."""
        block = self.recode(block) if self.recode else block
        if self.bare:
            return bare_batch(block, self.frame_spec, self.design)
        return make_batch(block, self.frame_spec, self.design, self.shift.by)

    def some_of(self, batch: Batch, places: Indices) -> Batch:
        """Some of a batch's rows, with the model's columns even if the batch is without them."""
        some = batch._replace(frame=batch.frame.take(places))
        return with_columns(some, self.frame_spec, self.design, self.shift.by)

    def _apply(self, function: Callable[[Batch], T], block: Block) -> T:
        return function(self.batch(block))

    def _transforming(self, function: Callable[[Batch], T]) -> Callable[[Batch], T]:
        """The function, for batches that are still in the original columns and untransformed."""
        if not (self.transforms or self.derived):
            return function
        transforms, derive = self.transforms, self.derived[1] if self.derived else _unchanged
        return lambda batch: function(derive(batch)._replace(transforms=transforms))

    def map(self, function: Callable[[Batch], T]) -> Iterator[T]:
        """The function of each batch, in the input's order. It may run on several threads."""
        function = self._transforming(function)
        if self.derived:
            return self.derived[0].map(function)
        if only := self.only:
            return iter([function(only)])
        return self.source.map(functools.partial(self._apply, function), self.size)

    def reduce(self, function: Callable[[Batch], T], merge: Callable[[T, T], T] = add) -> T:
        """The function of each batch, merged: by default added, a tuple item by item."""
        function = self._transforming(function)
        if self.derived:
            return self.derived[0].reduce(function, merge)
        if only := self.only:
            return function(only)
        return self.source.reduce(functools.partial(self._apply, function), self.size, merge)

    @contextlib.contextmanager
    def between_passes(self) -> Iterator[None]:
        """A context for several passes, in which the user's arrays are checked only once.

        BLAS keeps to one thread for the small algebra: once woken, its other threads would spin
        through the next pass and take cores from it.
        """
        narrow = self.only is None and len(self.design.names) <= _NARROW
        with one_call(), single_threaded_blas() if narrow else contextlib.nullcontext():
            yield

    def without_x(self) -> Rows:
        """These rows for a pass that does not read [X y], which is then not built."""
        return replace(self, bare=True)

    def zero_filled(self) -> Rows:
        """These rows for a pass that only sums products of [X y], to which zeros add nothing.

        Where it can, a batch then has zeros for a dropped row, which spares a copy of the rest.
        """
        spec = self.frame_spec
        weighted = spec.weights or spec.frequencies or self.transforms
        if self.only or self.derived or weighted or self.design.levels:
            return self
        return replace(self, frame_spec=spec._replace(compacted=False))

    def first(self) -> Batch:
        """The first few rows."""
        if self.derived:
            batch = self.derived[0].first()
        else:
            whole = any(transform.needs_whole_blocks for transform in self.transforms)
            batch = self.only or self.batch(self.source.head(self.size if whole else PILOT_ROWS))
        return self._transforming(_unchanged)(batch)

    def response(self, batch: Batch) -> Any:
        """The response on a batch's rows; zero for new rows, which have none."""
        return response_of(batch.frame, self.frame_spec)

    def blocks(self, measure: Callable[[Matrix], T]) -> T:
        """A pass over the whitened rows, as `linalg` takes it."""
        return self.reduce(lambda batch: measure(batch.whitened()))

    def per_row(self, function: Callable[[Batch], Array]) -> Array:
        """A value for every row of the input (last axis), with NaN for a row that was not used."""
        parts = list(self.once().map(lambda batch: batch.spread(function(batch))))
        return frozen(np.concatenate(parts, axis=-1))

    def gather(self, function: Callable[[Batch], Any]) -> Any:
        """A value for every used row (last axis), or a `Matrix` of them."""
        parts = list(self.map(function))
        return stack(parts) if isinstance(parts[0], Matrix) else np.concatenate(parts, axis=-1)

    def group_codes(self, batch: Batch, name: str) -> Indices:
        """Each used row's place among the levels of a grouping column."""
        return self.groups[name].codes(batch.column(name))

    def averaging_weights(self, batch: Batch) -> Array:
        """What each row counts for in an average over rows. Precisions and trials do not count."""
        if self.frame_spec.weight_type is not SAMPLING:
            return np.ones(batch.n) * batch.copies
        sizes = self.trials(batch)
        return batch.weights if sizes is None else batch.weights / sizes

    def trials(self, batch: Batch) -> Array | None:
        """Each row's successes and failures together; None unless the response is a `cbind`."""
        if not (count := trials(self.design.formula.response)):
            return None
        sizes = evaluate_numbers(count, batch.block, self.design.learned)
        return sizes if batch.frame.used is None else sizes[batch.frame.used]

    def reading(self, names: Sequence[str] = (), keep: Sequence[str] = ()) -> Rows:
        """The same rows, with more columns in each block, and `keep` carried into its tables."""
        if not names and not keep:
            return self
        return replace(self, source=self.source.select([*self.source.kinds, *names], keep))

    def once(self) -> Rows:
        """One copy of each repeated row, for a result that has a row for each row of the input."""
        return self._unrepeated(counted=False)

    def counted(self) -> Rows:
        """One copy of each repeated row, weighted by its `copies`, for a pass that allows for them.

        That takes no longer for large counts. Every transform must treat each row by itself.
        """
        return self._unrepeated(counted=True)

    def _unrepeated(self, counted: bool) -> Rows:
        if not isinstance(self.source, Repeated):
            return self
        derived = self.derived and (self.derived[0]._unrepeated(counted), self.derived[1])
        frame_spec = self.frame_spec._replace(counted=counted)
        return replace(self, source=self.source.inner, frame_spec=frame_spec, derived=derived)

    def repeated(self) -> Rows:
        """The inverse of `counted`."""
        if not (self.frame_spec.counted and (weights := self.frame_spec.frequencies)):
            return self
        derived = self.derived and (self.derived[0].repeated(), self.derived[1])
        source = Repeated(self.source, weights, self.frame_spec.learned)
        frame_spec = self.frame_spec._replace(counted=False)
        return replace(self, source=source, frame_spec=frame_spec, derived=derived)

    def transformed(self, *transforms: Transform) -> Rows:
        """The same rows, whitened by these too. One that mixes rows may take a pass."""
        rows = self
        for transform in transforms:
            rows = replace(rows, transforms=(*rows.transforms, transform.for_columns(rows.reduce)))
        return rows

    def untransformed(self) -> Rows:
        """The same rows, with their own weights and no other whitening."""
        return replace(self, transforms=()) if self.transforms else self

    def seen_as(
        self, design: Design, shift: Shift, through: Callable[[Batch], Batch] | None = None
    ) -> Rows:
        """The same rows, whitened alike, in other columns that `through` makes from each batch."""
        derived = self, through or _unchanged
        rows = replace(self, design=design, shift=shift, transforms=(), derived=derived)
        return rows.transformed(*self.transforms)

    def under(self, design: Design) -> Rows:
        """The same rows, built by another design in the same variables."""
        moved = bool(self.shift.by[-1])
        own = self.counted()
        rows = shifted_rows(own.source, own.frame_spec, design, self.groups, shift_response=moved)
        return rows if own is self else rows.repeated()


def _unchanged(batch: Batch) -> Batch:
    return batch


def shifted_rows(
    source: Source,
    frame_spec: FrameSpec,
    design: Design,
    groups: Mapping[str, Levels],
    *,
    shift_response: bool = True,
) -> Rows:
    """Rows with a shift chosen from the first few."""
    size = block_size(design.dense_width)
    single = source.in_memory and not source.borrowed and (source.height or 0) <= size
    pilot = make_batch(source.head(size if single else PILOT_ROWS), frame_spec, design, None)
    shift = Shift.choose(pilot.matrix, design.anchor)
    shift.by[-1] *= shift_response
    cached = None
    if single:
        dense = pilot.matrix.dense
        dense -= shift.by[design.dense_at, None]
        dense.setflags(write=False)
        cached = CachedBatch(pilot, (source, frame_spec, design, shift))
    return Rows(source, frame_spec, design, shift, groups, size, cached)
