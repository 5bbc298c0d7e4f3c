"""Where the rows used lie, for structures that tie a row to others or give each its own scale."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Indices
from betahat.data.summaries import Gathered
from betahat.design.batch import Batch
from betahat.design.frame import Frame, RowCounts
from betahat.design.rows import Rows
from betahat.errors import BetahatError
from betahat.linalg.matrix import Matrix
from betahat.notes import command


class Spans(NamedTuple):
    """The places of a batch's rows among all the rows used.

    Attributes:
        by_start: For each block, by its `start`. It is empty for rows that are streamed.
        origins: Under frequency weights, the row of the table that each row used is a copy of.
    """

    by_start: Mapping[int, slice]
    origins: Indices | None = None

    def of(self, batch: Batch) -> Any:
        """A slice or, for a batch that has each repeated row just once, their first copies."""
        if self.origins is not None and batch.block.origins is None:
            return np.searchsorted(self.origins, batch.positions())
        return self.by_start[batch.block.start] if self.by_start else slice(None)


class RowPositions(NamedTuple):
    """The rows used of a table in memory.

    Attributes:
        whole: All of them, with the data's columns but none of the model's.
        spans: Each block's place among them.
    """

    rows: Rows
    whole: Batch
    spans: Spans

    @staticmethod
    def measure(batch: Batch) -> Gathered[tuple[int, Indices]]:
        """What a pass over the rows must gather for `of`."""
        return Gathered([(batch.block.start, batch.positions())])

    @classmethod
    def of(
        cls, rows: Rows, row_counts: RowCounts, measured: Gathered[tuple[int, Indices]]
    ) -> RowPositions:
        starts, positions = zip(*measured, strict=True)
        block = rows.source.head(rows.source.height or 0)
        used = None if row_counts.used == block.size else np.concatenate(positions)
        whole = Batch(
            Matrix(np.empty((0, row_counts.used))), Frame(used, {}, None, row_counts), block
        )
        spans = (slice(*ends) for ends in pairwise(accumulate(map(len, positions), initial=0)))
        origins = None if block.origins is None else whole.origins()
        return cls(rows, whole, Spans(dict(zip(starts, spans, strict=True)), origins))

    def codes(self, name: str) -> Indices:
        """Each row's place among the levels of a column."""
        return self.rows.group_codes(self.whole, name)

    def groups(self, name: str | None) -> Indices:
        """Each row's group of correlated errors. Without a column, the rows are all in one."""
        if name is None:
            return np.zeros(self.whole.n, np.intp)
        if len(self.rows.groups[name]) == self.whole.n:
            raise BetahatError(
                f"Every value of `{name}` has a single row, so there is no correlation within its "
                "groups to estimate. Check the column, or use " + command("lm") + "."
            )
        return self.codes(name)
