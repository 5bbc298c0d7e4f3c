"""The rows of a study with two arms, in the columns of its outcome and propensity models."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Array, Indices, Mask, frozen
from betahat.data.source import Source
from betahat.design.batch import Batch
from betahat.design.frame import RowCounts
from betahat.design.prepare import expand_on, prepare
from betahat.design.rows import Rows
from betahat.errors import BetahatError
from betahat.estimators.glm.auxiliary import FamilyModel
from betahat.formula.syntax import quote_name
from betahat.formula.terms import Formula, Term
from betahat.linalg.matrix import Matrix, stack
from betahat.notes import option
from betahat.questions.causal.labels import treated_place
from betahat.questions.causal.reformulate import columns_in, distinct, with_terms


class ModelRows(NamedTuple):
    """A model's rows, and its shifted [X y] on them all."""

    rows: Rows
    matrix: Matrix


class Arms(NamedTuple):
    """The used rows, in memory.

    Attributes:
        whole: The columns of both models together.
        outcome, offset: The outcome, less its shift, and what a family's model of it adds to η.
        labels: The control's label and the treated's.
        cells: Each row's combination of the columns to match exactly.
        height: The number of rows in the input.
    """

    whole: ModelRows
    for_outcome: ModelRows
    for_propensity: ModelRows
    outcome: Array
    offset: Array | None
    treated: Mask
    labels: tuple[str, str]
    cells: Indices | None
    clusters: Indices | None
    positions: Indices
    height: int
    row_counts: RowCounts

    def in_input_order(self, values: Array | Mask) -> Array:
        if len(values) == self.height:
            return frozen(np.asarray(values, float))
        every = np.full(self.height, np.nan)
        every[self.positions] = values
        return frozen(every)


def read_arms(
    text: str,
    source: Source,
    treatment: str,
    treated: Any,
    on_treated: bool,
    propensity: str | None,
    exact: tuple[str, ...],
    clusters: tuple[str, ...],
    subset: str | None,
    glm: FamilyModel | None,
) -> Arms:
    """The rows that have every column of both models, and the arm of each."""
    source.require_memory("`treatment_effect`")
    aside = [treatment, *clusters]
    formula = other = expand_on(text, source, aside)
    outcomes = columns_in(formula.response, source)
    if source.resolve(treatment) in outcomes:
        raise BetahatError(
            f"The formula is outcome ~ covariates, and `{treatment}` is not an outcome."
        )
    if formula.offsets and not glm:
        raise formula.offsets[0].span.error(
            "A treatment effect takes no offset without a family. Subtract it from the outcome, "
            "as in I(y - z) ~ x."
        )
    if glm and formula.response and formula.response.is_call("cbind"):
        raise formula.response.span.error(
            "A treatment effect needs a row for each trial. For grouped counts, use `adjust`."
        )
    if propensity is not None:
        other = _propensity_formula(propensity, treatment, outcomes, source, aside)
    terms = [_covariates(each, treatment, source) for each in (formula, other)]
    cautions = tuple(dict.fromkeys(formula.cautions + other.cautions))
    both = formula._replace(terms=distinct(terms[0] + terms[1]), intercept=True, cautions=cautions)
    both = both._replace(absorbed=formula.absorbed + other.absorbed)  # so that they are refused
    groups = list(dict.fromkeys([treatment, *exact, *clusters]))
    distribution = glm.distribution if glm else None
    rows = prepare(both, source, subset=subset, groups=groups, distribution=distribution)
    place = treated_place(treatment, rows.groups[treatment], treated, on_treated)

    def read(batch: Batch) -> tuple[Any, ...]:
        codes = np.array([rows.group_codes(batch, name) for name in groups])
        return batch.matrix, codes, batch.positions(), batch.block.size, batch.frame.row_counts

    matrices, codes, positions, sizes, row_counts = zip(*rows.map(read), strict=True)
    coded = dict(zip(groups, np.concatenate(codes, axis=1), strict=True))
    whole = ModelRows(rows, stack(list(matrices)))
    del matrices  # as large as the table, and two more may follow
    for_outcome, for_propensity = (
        whole if own is rows else ModelRows(own, own.gather(Batch.whitened))
        for own in (with_terms(rows, each) for each in terms)
    )
    labels, outcome, offset = rows.groups[treatment].labels, whole.matrix.dense[-1], None
    if glm:
        glm.check(rows)
        outcome = rows.gather(rows.response)
        offset = outcome - whole.matrix.dense[-1]
    return Arms(
        whole,
        for_outcome,
        for_propensity,
        outcome,
        offset,
        coded[treatment] == place,
        (labels[1 - place], labels[place]),
        functools.reduce(_crossed, (coded[name] for name in exact)) if exact else None,
        coded[clusters[0]] if clusters else None,
        np.concatenate(positions),
        sum(sizes),
        sum(row_counts, RowCounts()),
    )


def _crossed(first: Indices, second: Indices) -> Indices:
    """Codes for the pairs of codes that occur."""
    pairs = first.astype(np.int64) * (int(second.max()) + 1) + second
    return np.unique(pairs, return_inverse=True)[1]


def _propensity_formula(
    text: str, treatment: str, outcomes: set[str], source: Source, aside: list[str]
) -> Formula:
    if not isinstance(text, str):
        raise BetahatError(option("propensity") + ' takes a formula, such as "~ age + sex".')
    whole = text if "~" in text else f"{quote_name(treatment)} ~ {text}"
    formula = expand_on(whole, source, [*aside, *outcomes])
    if formula.response and columns_in(formula.response, source) != {source.resolve(treatment)}:
        raise formula.response.span.error(
            f"The propensity is the chance of `{treatment}`. Leave the left side empty."
        )
    if formula.offsets or formula.random or formula.absorbed:
        raise BetahatError(
            option("propensity") + " takes no offset and no |. For groups, add factor(g)."
        )
    for variable in formula.variables:
        if outcomes and outcomes <= columns_in(variable, source):
            raise variable.span.error("The propensity cannot depend on the outcome. Remove it.")
    return formula


def _covariates(formula: Formula, treatment: str, source: Source) -> tuple[Term, ...]:
    """The terms without the treatment, whose interactions a fit in each arm has already."""
    own = set()
    for variable in formula.variables:
        columns = columns_in(variable, source)
        if source.resolve(treatment) in columns:
            if len(columns) > 1:
                raise variable.span.error("A covariate cannot depend on the treatment. Remove it.")
            own.add(variable)
    return distinct(tuple(v for v in term if v not in own) for term in formula.terms)
