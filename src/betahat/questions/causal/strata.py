"""An exposure's adjusted effect within each level of a column."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial, reduce
from itertools import islice
from typing import TypeVar

import numpy as np
import polars as pl

from betahat.data.block import Kind
from betahat.data.source import Source
from betahat.design.batch import Batch
from betahat.design.prepare import column_or_expression
from betahat.design.rows import Rows
from betahat.errors import BetahatError
from betahat.formula.syntax import Node, column_node, quote_name
from betahat.formula.terms import Formula
from betahat.inference.marginal.quantities import with_ratios
from betahat.linalg.groups import by_group
from betahat.linalg.matrix import CrossProducts, Matrix
from betahat.linalg.solution import Solution, solve
from betahat.notes import Note
from betahat.questions.causal.exposure import exposure_columns, exposure_contrasts
from betahat.questions.causal.joint_estimates import JointEstimates
from betahat.questions.causal.reformulate import columns_in, distinct
from betahat.questions.causal.submodels import (
    ColumnRegression,
    StackedEffects,
    StackedErrors,
    SubmodelEffect,
)
from betahat.results import Test
from betahat.wording import counted, listing

T = TypeVar("T")

_MOST_ESTIMATES = 200
_MOST_CELLS = 2**22


def check_strata(rows: Rows, exposure: list[Node], strata: str) -> None:
    """Refuse a column with one level, or with too many."""
    levels = rows.groups[strata]
    most = max(_MOST_ESTIMATES // len(exposure_columns(rows.design, exposure)), 2)
    if not 1 < len(levels) <= most:
        raise BetahatError(
            f"`{strata}` has {counted(len(levels), 'value')}, and strata need 2 to {most}. "
            "Give a column of a few groups."
        )


def with_strata(formula: Formula, strata: str, kind: Kind, source: Source) -> Formula:
    """The formula with the strata as a factor, unless it already has a term for their column."""
    node = column_node(strata)
    own = [term[0] for term in formula.terms if len(term) == 1] + [formula.response]
    if any(columns_in(each, source) == columns_in(node, source) for each in own):
        return formula
    if kind not in ("text", "boolean"):
        node = column_or_expression("strata", f"factor({quote_name(strata)})", source)
    return formula._replace(terms=distinct([*formula.terms, (node,)]))


def linear_effects(rows: Rows, exposure: list[Node], strata: str) -> list[SubmodelEffect]:
    """The effect in each stratum, by least squares."""
    pairs = zip(_solutions(rows, strata), exposure_contrasts(rows, exposure, strata), strict=True)
    return [ColumnRegression.of(solution).effect(contrasts) for solution, contrasts in pairs]


def within_strata(
    rows: Rows,
    effects: list[list[SubmodelEffect]],
    strata: str,
    errors: StackedErrors,
    names: list[str],
    level: float,
) -> tuple[pl.DataFrame, Test]:
    """The strata's estimates, and the test that they are equal.

    The `effects` are the differences in each stratum, and then any logs of ratios.
    """
    sizes, labels = rows.groups[strata].counts, rows.groups[strata].labels
    terms, each = [f"{strata}[{label}]" for label in labels], np.eye(len(sizes))
    scarce = sizes <= [effect.model.solution.rank for effect in effects[0]]

    def jointly(effects: list[SubmodelEffect]) -> JointEstimates:
        joint = StackedEffects(effects, strata).jointly(rows, errors)
        return joint._replace(estimates=np.where(scarce[:, None], np.nan, joint.estimates))

    joint, *logs = map(jointly, effects)
    table = joint.table(terms, each, names, level)
    table = reduce(with_ratios, (log.table(terms, each, names, level) for log in logs), table)
    # The differences are from the stratum that is best estimated.
    df = joint.covariance.own_df.reshape(len(sizes), -1) + 0 * joint.estimates
    fullest = int(np.nansum(df, axis=1).argmax())
    differences = np.delete(each - each[fullest], fullest, axis=0)
    test = joint.test(f"Test of one adjusted effect in every level of {strata}", differences)
    return table.with_columns(n=np.repeat(sizes, len(names))), test


def _solutions(rows: Rows, strata: str) -> Iterator[Solution]:
    """Each stratum's fit. As many share a pass as their cross-products leave room for."""
    sizes = rows.groups[strata].counts.tolist()
    step = max(_MOST_CELLS // (len(rows.design.names) * rows.design.dense_width), 1)

    def products(first: int, batch: Batch) -> list[CrossProducts]:
        parts = by_group(batch.whitened(), rows.group_codes(batch, strata), len(sizes))
        return [part.cross() for part in islice(parts, first, first + step)]

    def blocks(level: int, measure: Callable[[Matrix], T]) -> T:
        def inside(batch: Batch) -> Matrix:
            return batch.whitened().take(np.flatnonzero(rows.group_codes(batch, strata) == level))

        return rows.reduce(lambda batch: measure(inside(batch)))

    for first in range(0, len(sizes), step):
        for level, cross in enumerate(rows.reduce(partial(products, first)), first):
            yield solve(cross.toarray(), sizes[level], partial(blocks, level), rows.shift)


def blank_strata(table: pl.DataFrame) -> Iterator[Note]:
    if blank := dict.fromkeys(table.filter(pl.col("std_error").is_nan())["term"]):
        yield Note(
            "blank_strata",
            f"An estimate or its error is missing in {listing(blank)}: there are too few rows "
            "or clusters there, or the exposure or the response does not vary enough.",
        )
