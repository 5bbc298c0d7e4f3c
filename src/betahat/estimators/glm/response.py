"""The first pass: it checks the response, counts the rows, and takes a sample across the table."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from betahat.data.summaries import Gathered
from betahat.design.batch import Batch
from betahat.design.frame import RowCounts
from betahat.design.rows import Rows
from betahat.estimators.glm.families import Family
from betahat.estimators.glm.model import Observations, check_response, observations
from betahat.linalg.matrix import stack

# A sample has this many rows for each column, and is worth taking if it is at most this share.
_ROWS_A_COLUMN, _FEWEST_ROWS, _GREATEST_SHARE = 200, 20_000, 0.25
_MOST_CELLS = 2**23
_GOLDEN = (5**0.5 - 1) / 2


class ResponseSummary(NamedTuple):
    """What the first pass found.

    Attributes:
        mean: The response's weighted mean.
        sample: None if the table is small, or if reading it costs more than its information does.
    """

    counts: RowCounts
    weight: float
    mean: float
    sample: Observations | None


def scan_response(rows: Rows, family: Family) -> ResponseSummary:
    formula, share = rows.design.formula, _share(rows)

    def measure(batch: Batch) -> tuple[Any, ...]:
        check_response(family, rows, batch)
        # Steps of the golden ratio spread evenly, and follow no period that the rows may have.
        chosen = (np.arange(round(batch.n * share)) * _GOLDEN % 1 * batch.n).astype(np.intp)
        sample = Gathered(
            [observations(formula, rows.some_of(batch, np.sort(chosen)))] if share else []
        )
        weights = batch.weights
        return batch.frame.row_counts, weights.sum(), np.dot(weights, rows.response(batch)), sample

    counts, weight, total, parts = rows.without_x().reduce(measure)
    counts.check_some_used()
    return ResponseSummary(
        counts, float(weight), float(total / weight), joined(parts) if parts else None
    )


def saturated_loglik(rows: Rows, family: Family, batch: Batch) -> float:
    """The part of a batch's log-likelihood that does not depend on the means."""
    each = observations(rows.design.formula, batch)
    if (sizes := rows.trials(batch)) is None:
        sizes = each.weights / each.copies
    with np.errstate(all="ignore"):
        return family.saturated(each.y, each.weights, sizes)


def sample_size(columns: int) -> int:
    """The rows of a sample from which a long table's fit can start."""
    return max(_ROWS_A_COLUMN * columns, _FEWEST_ROWS)


def _share(rows: Rows) -> float:
    if not (rows.source.in_memory and rows.source.height) or rows.design.formula.absorbed:
        return 0.0
    wanted = sample_size(len(rows.design.names))
    share = min(wanted, _MOST_CELLS / rows.design.dense_width) / rows.source.height
    # Wide factors make the information cheap, and have levels that a sample would miss.
    return share if share <= _GREATEST_SHARE and isinstance(rows.design.dense_at, slice) else 0.0


def joined(parts: list[Observations]) -> Observations:
    matrices, *columns = zip(*parts, strict=True)
    joined = (np.concatenate(each) if np.ndim(each[0]) else each[0] for each in columns)
    return Observations(stack(list(matrices)), *joined)
