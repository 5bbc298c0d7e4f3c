"""The estimates that separation makes infinite, and the words for them."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import compress
from typing import Any

import numpy as np

from betahat.arrays import Array, Mask
from betahat.data.summaries import Gathered
from betahat.design.batch import Batch
from betahat.design.rows import Rows
from betahat.errors import CompletelySeparated
from betahat.estimators.glm.cone import Cone, find_cone
from betahat.estimators.glm.model import GLMSpec, observations, passes_over
from betahat.estimators.glm.separation import separated
from betahat.estimators.glm.solve import Maximum
from betahat.fit.combination import is_estimable
from betahat.formula.design import Design
from betahat.linalg.matrix import Matrix
from betahat.linalg.solution import Solution
from betahat.notes import Note, option
from betahat.wording import counted, listing

_FIRTH = "For finite estimates, use " + option("method", "firth")


def infinite_estimates(rows: Rows, found: Maximum, n: int) -> tuple[Array, Cone | None, list[Note]]:
    """For each coefficient 0 if it is finite, else ±∞ or, with no sure sign, NaN; and a warning."""
    design, limit = rows.design, found.solution
    limits = np.zeros(len(design.names))
    if not found.separations:
        return limits, None, []
    before = found.separations[0].before
    affected = (before.kept & ~limit.kept) | (_determined(before) & ~_determined(limit))
    cone = find_cone(passes_over(rows), found.separations, limit)
    # Each coefficient is that of the model without its aliased columns, as the finite ones are.
    units = _units(limit)[affected]
    limits[affected] = cone._replace(slack=cone.slack + np.inf).limits(Matrix(units.T))
    names = list(compress(design.names, affected))
    cause = listing(_one_sided_levels(rows, found), quote="", most=6) or (
        f"{listing(_terms(design, affected), most=6)} can predict the outcome of "
        f"{counted(n - found.point.n, 'row')} perfectly (separation)"
    )
    cause = cause[0].upper() + cause[1:]
    if not (limit.kept & ~affected).any():
        raise CompletelySeparated(
            f"{cause}, so no coefficient has a finite estimate. " + _FIRTH + "."
        )
    text = (
        f"{cause}, so {listing(names, most=6)} ha{'s' if len(names) == 1 else 've'} no finite "
        "estimate, standard error or Wald test. The others come from the remaining rows."
    )
    return limits, cone, [Note("separation", text, _FIRTH + ", or merge rare levels.")]


def nothing_finite(rows: Rows, model: GLMSpec) -> CompletelySeparated:
    """The error for rows that are all predicted perfectly. It names any column that does so."""
    design = rows.design

    def measure(batch: Batch) -> Gathered[Array]:
        x, edges = batch.matrix.dense[:-1], model.family.edge(rows.response(batch))
        sides = [(sign * x)[:, edges == edge] for edge in (-1, 1) for sign in (-1, 1)]
        return Gathered([np.array([side.max(axis=1, initial=-np.inf) for side in sides])])

    below, above = np.max(rows.reduce(measure), axis=0).reshape(2, 2, -1)
    if np.isinf([below, above]).any():
        events = "only events" if np.isinf(below).all() else "no events"
        return CompletelySeparated(
            f"`{design.response}` never varies: the rows used have {events}, so no coefficient has "
            "a finite estimate. Check the response and " + option("subset") + "."
        )
    alone = np.zeros(len(design.names) + 1, bool)
    alone[np.arange(len(alone))[design.dense_at][:-1]] = (below + above[::-1] < 0).any(axis=0)
    cause = listing(_terms(design, alone), most=6) or (
        f"Together, {listing((term.name for term in design.terms), most=6)}"
    )
    return CompletelySeparated(
        f"{cause} can predict every outcome perfectly (separation), so no coefficient has a finite "
        "estimate. " + _FIRTH + ", or remove a term that gives the outcome away."
    )


def _units(solution: Solution) -> Array:
    """The shifted row that stands for each coefficient."""
    return solution.shift.rows(np.eye(len(solution.beta), len(solution.theta)))


def _determined(solution: Solution) -> Mask:
    return is_estimable(_units(solution), solution)


def _terms(design: Design, columns: Mask) -> Iterator[str]:
    return (term.name for term in design.terms if columns[term.columns].any())


def _one_sided_levels(rows: Rows, found: Maximum) -> Iterator[str]:
    """The levels of factors in which every row has an event, or none has."""
    design = rows.design
    factors = [node for node in design.formula.variables if node.code in design.levels]

    def measure(batch: Batch) -> list[Any]:
        edges = found.model.family.edge(observations(design.formula, batch).y)
        edges = edges * separated(found.separations, batch.matrix)
        return [
            np.bincount(levels.codes(batch.frame.values[node.code]), edges, len(levels))
            for node in factors
            for levels in [design.levels[node.code]]
        ]

    for node, totals in zip(factors, rows.reduce(measure) if factors else [], strict=True):
        levels = design.levels[node.code]
        for place in np.flatnonzero(np.abs(totals) == levels.counts).tolist():
            events = "only events" if totals[place] > 0 else "no events"
            yield f"level {levels.labels[place]} of `{node.label}` has {events}"
