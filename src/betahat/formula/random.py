"""The random terms of a mixed model, written as in lme4: `(1 + x | g)`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from betahat.formula import functions
from betahat.formula.parser import parse
from betahat.formula.syntax import Node
from betahat.formula.terms import Formula, random_term, terms_of

# The columns whose combinations are the groups.
Grouping = tuple[str, ...]


class RandomTerm(NamedTuple):
    """Coefficients that vary between groups, and may be correlated with one another."""

    effects: Formula
    grouping: Grouping


def random_terms(formula: Formula) -> list[RandomTerm]:
    """A formula's random terms, with `a/b` and `||` written out."""
    found: list[RandomTerm] = []
    for bar in (node.children[0] for node in formula.random):
        left, right = bar.children
        effects = _effects(left)
        parts = list(_apart(effects)) if bar.marks == ("||",) else [effects]
        found += [RandomTerm(part, grouping) for grouping in _groupings(right) for part in parts]
    return found


def grouping_columns(text: str) -> list[str]:
    """The columns that a formula's text groups by, which are no part of its `.`."""
    bars = filter(None, map(random_term, parse(text).walk()))
    return [name for bar in bars for name in bar.children[0].children[1].columns()]


def _effects(node: Node) -> Formula:
    effects = terms_of(node)
    if effects.random or effects.offsets or any(part.form == "dot" for part in node.walk()):
        raise node.span.error("Name the terms whose coefficients vary, as in (1 + x | g).")
    if not (effects.intercept or effects.terms):
        raise node.span.error("Nothing is left to vary. For an intercept, write (1 | g).")
    return effects


def _apart(effects: Formula) -> Iterator[Formula]:
    """The intercept and each term on its own. As in lme4, a factor's levels stay together."""
    if effects.intercept:
        yield Formula(None, ())
    for term in effects.terms:
        yield Formula(None, (term,), intercept=False)


def _groupings(node: Node) -> list[Grouping]:
    groups = terms_of(node)
    if not groups.terms or groups.random or groups.offsets:
        raise node.span.error(
            "The groups are a column, `a:b` for combinations, or `a/b` if nested."
        )
    return [tuple(map(_column, term)) for term in groups.terms]


def _column(node: Node) -> str:
    inner = functions.unwrapped(node)
    if inner.form != "name":
        raise node.span.error("The groups must be a column. Add these values to the table as one.")
    return inner.value
