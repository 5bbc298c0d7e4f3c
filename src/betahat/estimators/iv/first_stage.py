"""The first stages, as least-squares fits of their own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from betahat.design.demeaning import demeaned, demeaning_of
from betahat.estimators.iv.stages import Stages
from betahat.estimators.ols.fit import LeastSquaresFit
from betahat.estimators.ols.lm import fit_rows, lm
from betahat.fit.recipe import Recipe
from betahat.fit.request import Request
from betahat.formula import functions
from betahat.formula.design import CodedTerm, Design
from betahat.formula.parser import parse
from betahat.formula.syntax import Node


def first_stages(stages: Stages, recipe: Recipe, level: float) -> dict[str, LeastSquaresFit]:
    """The regression of each endogenous column on Z, with the fit's rows and covariance."""
    rows, z = stages.joint.rows, stages.joint.z
    options = {k: v for k, v in recipe.options.items() if k not in ("endogenous", "instruments")}
    request, found = Request(Recipe(lm, options), stages.errors, level), {}
    effects = demeaning.effects if (demeaning := demeaning_of(rows)) else ()
    for term in rows.design.terms:
        names = [rows.design.names[column] for column in term.columns]
        if stages.endogenous.keys().isdisjoint(names):
            continue
        for name, response in zip(names, _expressions(term, rows.design), strict=True):
            formula = z.formula._replace(response=response, offsets=(), cautions=())
            spec = rows.frame_spec._replace(numeric=(response, *rows.frame_spec.numeric))
            own = replace(rows, frame_spec=spec).under(
                Design(formula, z.kinds, z.learned, z.levels)
            )
            if name in stages.endogenous:
                found[name] = fit_rows(request, demeaned(own, effects))
    return found


def _expressions(term: CodedTerm, design: Design) -> Iterator[Node]:
    """Each of a term's columns, written as a response."""
    pairs = zip(term.variables, term.skips, strict=True)
    for parts in product(*reversed([_columns(node, skip, design) for node, skip in pairs])):
        alone = len(parts) == 1 and not parts[0].startswith("(")
        yield parse(parts[0] if alone else f"I({' * '.join(reversed(parts))})")


def _columns(node: Node, skip: int, design: Design) -> list[str]:
    if functions.basis_width(node):
        raise node.span.error("For first stages, write these columns as terms, such as x + I(x^2).")
    if (levels := design.levels.get(node.code)) is None:
        return [node.code]
    inner = functions.unwrapped(node)
    quoted = levels.kind in ("text", "date")
    labels = (
        Node("text", each, node.span).code if quoted else each for each in levels.labels[skip:]
    )
    return [f"(({inner.code}) == {label})" for label in labels]
