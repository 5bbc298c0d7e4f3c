"""Several models on one set of rows."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from betahat.data.source import PILOT_ROWS
from betahat.formula.design import Design
from betahat.formula.terms import Term
from betahat.linalg.shift import Shift
from betahat.model.rows import Memory, Rows, make_batch


def distinct(terms: Iterable[Term]) -> tuple[Term, ...]:
    """The terms without repeats, in R's order: main effects first."""
    first: dict[frozenset[object], Term] = {}
    for term in filter(None, terms):
        first.setdefault(frozenset(term), term)
    return tuple(sorted(first.values(), key=len))


def with_terms(rows: Rows, terms: Iterable[Term], intercept: bool = True) -> Rows:
    """The same rows under other terms in the same variables, in the order given."""
    old = rows.design
    formula = old.formula._replace(terms=tuple(terms), intercept=intercept)
    if formula == old.formula:
        return rows
    design = Design(formula, old.kinds, old.learned, old.levels)
    pilot = make_batch(rows.source.head(PILOT_ROWS), rows.framing, design, None)
    shift = Shift.choose(pilot.matrix, design.anchor)
    return replace(rows, design=design, shift=shift, memory=Memory())
