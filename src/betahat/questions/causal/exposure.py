"""The exposure in a model: its variables, its columns, and the contrasts that are its effect."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from betahat.arrays import Array
from betahat.data.source import Source
from betahat.design.batch import Batch, variable_values
from betahat.design.prepare import column_or_expression
from betahat.design.rows import Rows
from betahat.errors import BetahatError
from betahat.formula.design import Design
from betahat.formula.syntax import Node
from betahat.formula.terms import Formula
from betahat.linalg.groups import GroupSums
from betahat.linalg.matrix import Matrix
from betahat.questions.causal.reformulate import columns_in, distinct


def with_exposure(formula: Formula, exposure: str, source: Source) -> tuple[Formula, list[Node]]:
    """The formula with the exposure's main effects, and its variables.

    A column stands for every variable made from it alone. A term like I(age > 65) is just itself.
    """
    node = column_or_expression("exposure", exposure, source)
    columns = columns_in(node, source)
    if columns & columns_in(formula.response, source):
        raise BetahatError(f"`{exposure}` is in the response, so it cannot be the exposure.")
    variables = []
    for variable in formula.variables if node.form == "name" else ():
        used = columns_in(variable, source)
        if used == columns:
            variables.append(variable)
        elif used > columns:
            raise variable.span.error(
                "This mixes the exposure with a covariate. Write an interaction with `*`."
            )
    if not variables:
        if node.form not in ("name", "call"):
            raise node.span.error("The exposure must be a column or a term, such as log(dose).")
        variables = [node]
    if any(len(set(term) & set(variables)) > 1 for term in formula.terms):
        raise BetahatError(
            f"A term multiplies `{exposure}` by itself. Write the product inside I()."
        )
    terms = distinct([*((v,) for v in variables), *formula.terms])
    return formula._replace(terms=terms), variables


def exposure_columns(design: Design, exposure: Sequence[Node]) -> list[int]:
    """The places of the exposure's main effects."""
    return [
        k for term in design.terms if set(term.variables) <= set(exposure) for k in term.columns
    ]


def exposure_contrasts(rows: Rows, exposure: Sequence[Node], strata: str | None = None) -> Array:
    """The exposure's coefficients as rows, each averaged over its interactions.

    The first axis is the level of `strata` whose rows are averaged over: without them, just one.
    """
    design, count = rows.design, len(rows.groups[strata]) if strata else 1
    places = exposure_columns(design, exposure)
    contrasts = np.zeros((count, len(places), len(design.names) + 1))
    contrasts[:, np.arange(len(places)), places] = 1
    own = [term for term in design.terms if set(term.variables) <= set(exposure)]
    mixed = [t for t in design.terms if t not in own and set(t.variables) & set(exposure)]
    if not mixed:
        return contrasts
    settings = [(t.variables[0], j + t.skips[0]) for t in own for j in range(len(t.columns))]

    def measure(batch: Batch) -> list[GroupSums]:
        weights = batch.weights
        codes = rows.group_codes(batch, strata) if strata else np.zeros(batch.n, np.intp)
        matrices = (_at_setting(design, batch, exposure, each) for each in (None, *settings))
        return [GroupSums(matrix, weights, codes, count) for matrix in matrices]

    sums = np.stack([each.matrix().toarray().T for each in rows.reduce(measure)], axis=1)
    columns = np.concatenate([term.columns for term in mixed])
    contrasts[..., columns] = (sums[:, 1:] - sums[:, :1])[..., columns] / sums[:, :1, -1:]
    return contrasts


def _at_setting(
    design: Design, batch: Batch, exposure: Sequence[Node], setting: tuple[Node, int] | None
) -> Matrix:
    """[X 1] with the exposure's columns at zero, but for the one that `setting` makes one."""
    values = dict(variable_values(design, batch.frame, batch.block))
    for variable in exposure:
        place = setting[1] if setting and setting[0] == variable else None
        values[variable.code] = columns = np.zeros_like(values[variable.code])
        if variable.code in design.levels:
            columns += place or 0
        elif place is not None:
            np.atleast_2d(columns)[place] = 1
    return design.matrix(values, np.ones(batch.n))


def described(rows: Rows, exposure: str, variables: list[Node]) -> tuple[str, str]:
    """The exposure as the model has it, and a sentence on which way its effect runs."""
    first, response = variables[0], rows.design.response
    if (levels := rows.design.levels.get(first.code)) is None:
        name = exposure if variables[1:] else first.label
        if exposure_columns(rows.design, variables)[1:]:
            return name, ""
        if rows.design.kinds.get(first.code) == "boolean":
            return name, f"An effect is the mean {response} at TRUE minus that at FALSE. "
        return name, f"An effect is the change in {response} as {name} rises by 1. "
    reference, *others = levels.labels
    other = "each level" if others[1:] else others[0]
    return (
        f"{exposure} ({other} against {reference})",
        f"An effect is the mean {response} at {other} minus that at {reference}. ",
    )
