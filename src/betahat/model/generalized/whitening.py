"""Rows whose errors are correlated or unequal, and the layout that their structure needs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from betahat.arrays import Array, Indices
from betahat.data.levels import Levels, spell
from betahat.data.parallel import add
from betahat.errors import BetahatError
from betahat.linalg.matrix import Matrix
from betahat.model.covariances import serial
from betahat.model.generalized.correlation import Autoregressive, Correlation, Exchangeable, Known
from betahat.model.rows import Batch, Rows

T = TypeVar("T")


class Whitening(NamedTuple):
    """Var(ε) = σ²DCD, where C is the correlation at u, and D holds the scales over √weights.

    Attributes:
        scales: One for each row, or for each level `by` a column; None if they are all 1.
    """

    correlation: Correlation
    u: float = 0.0
    scales: Array | None = None
    by: tuple[str, Levels] | None = None

    @property
    def needs_every_row(self) -> bool:
        return not self.correlation.independent or (self.scales is not None and not self.by)

    def scales_of(self, batch: Batch) -> Array | None:
        if self.scales is None or self.by is None:
            return self.scales
        name, levels = self.by
        return self.scales[levels.codes(batch.column(name))]

    def log_det(self) -> float:
        """log|DCD|, the weights aside."""
        logs = 0 if self.scales is None else np.log(self.scales)
        counts = self.by[1].counts if self.by else 1
        return self.correlation.log_det(self.u) + 2 * float(np.sum(counts * logs))


class WhitenedBatch(Batch):
    """Rows in the input's order. Whitening leaves each in its place."""

    def __init__(self, batch: Batch, whitening: Whitening) -> None:
        super().__init__(batch.matrix, batch.frame, batch.block)
        self.whitening = whitening

    def whiten(self, matrix: Matrix) -> Matrix:
        correlation, u, *_ = self.whitening
        scales = self.whitening.scales_of(self)
        matrix = super().whiten(matrix)
        return correlation.whiten(matrix if scales is None else matrix.scaled(1 / scales), u)


@dataclass(frozen=True, eq=False, kw_only=True)
class WhitenedRows(Rows):
    """Under a correlation these come as one batch, since a row's neighbours may lie anywhere."""

    whitening: Whitening

    @classmethod
    def of(cls, rows: Rows, whitening: Whitening) -> WhitenedRows:
        """A borrowed table is read afresh at each later pass, so that no copy of it is kept."""
        parts = rows.source, rows.framing, rows.design, rows.shift, rows.groups, rows.size
        whitened = cls(*parts, rows.memory, whitening=whitening)
        if rows.only and not rows.source.borrowed:
            object.__setattr__(whitened, "only", rows.only)
        return whitened

    def map(self, function: Callable[[Batch], T]) -> Iterator[T]:
        return super().map(lambda batch: function(WhitenedBatch(batch, self.whitening)))

    def reduce(self, function: Callable[[Batch], T], merge: Callable[[T, T], T] = add) -> T:
        return super().reduce(lambda batch: function(WhitenedBatch(batch, self.whitening)), merge)

    def first(self) -> Batch:
        if self.whitening.needs_every_row:
            return self.reduce(lambda batch: batch)
        return WhitenedBatch(super().first(), self.whitening)


def in_one_batch(rows: Rows, purpose: str) -> Rows:
    """The same rows, built once and whole."""
    rows.source.require_memory(purpose)
    whole = replace(rows, size=max(rows.source.height or 0, 1))
    batch = rows.only or whole.reduce(lambda batch: batch)
    batch.frame.census.check_some_used()
    batch.matrix.dense.setflags(write=False)
    object.__setattr__(whole, "only", batch)
    return whole


def known(v: Array, batch: Batch) -> Known:
    """The part of V for the rows used. It may cover every row of the data, or just those."""
    positions, height = batch.positions(), batch.block.size
    if len(v) == batch.n:
        return Known(v, np.arange(batch.n))
    if len(v) != height:
        raise BetahatError(
            f"`V` is {len(v):,} × {len(v):,}, and the data have {height:,} rows. "
            "Give it a row and a column for each."
        )
    return Known(v[np.ix_(positions, positions)], positions)


def group_codes(rows: Rows, group: str | None) -> Indices:
    """Each row's group. Without a column, the rows are all in one."""
    batch = rows.first()
    if group is None:
        return np.zeros(batch.n, np.intp)
    codes = rows.group_codes(batch, group)
    if len(rows.groups[group]) == batch.n:
        raise BetahatError(
            f"Every value of `{group}` has a single row, so there is no correlation within its "
            "groups to estimate. Check the column, or use `lm`."
        )
    return codes


def exchangeable(rows: Rows, group: str) -> Exchangeable:
    codes = group_codes(rows, group)
    if len(sizes := np.bincount(codes)) < 2:
        raise BetahatError(
            f"`{group}` has only one value in the rows used, and an exchangeable correlation "
            "needs several groups. Check the column, or use `lm`."
        )
    return Exchangeable(codes, sizes)


def autoregressive(rows: Rows, group: str | None, time: str | None) -> Autoregressive:
    """Link each row to the one before it in its group."""
    batch, codes = rows.first(), group_codes(rows, group)
    times = _times(rows, group, time)
    order = np.arange(batch.n)
    steps = np.diff(codes)
    if ((steps < 0) | ((steps == 0) & (times[1:] < times[:-1]))).any():
        order = np.lexsort((times, codes))
    follows = np.flatnonzero(np.diff(codes[order]) == 0)
    earlier, later = order[follows], order[follows + 1]
    previous, gaps = np.arange(batch.n), np.full(batch.n, np.inf)
    previous[later], gaps[later] = earlier, times[later] - times[earlier]
    if not gaps.all():
        row = int(gaps.argmin())
        first, second = batch.positions()[[previous[row], row]] + 1
        within = f" where `{group}` is {rows.groups[group].labels[codes[row]]}" if group else ""
        remedy = "Average or remove repeats" if group else "Name the series with `group`"
        kind = rows.design.kinds[str(time)]
        moment = "the same" if kind == "text" else spell(times[row].item(), kind)
        raise BetahatError(
            f"`{time}` is {moment} in both row {first} and row {second}{within}, and AR(1) allows "
            f"one row at a time. {remedy}."
        )
    return Autoregressive(previous, gaps)


def _times(rows: Rows, group: str | None, time: str | None) -> Any:
    """Without a column, a row's place in its group; one that was dropped leaves no gap."""
    batch = rows.first()
    if time is None:
        if group is None:
            return np.arange(batch.n)
        order = np.argsort(rows.group_codes(batch, group), kind="stable")
        places = np.empty(batch.n, np.intp)
        places[order] = np.arange(batch.n)
        return places
    times = serial.times(batch, time)
    return times.astype(float if times.dtype.kind == "f" else np.int64)
