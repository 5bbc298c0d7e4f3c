"""Differences in differences and event studies, in sentences."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from betahat.arrays import Indices
from betahat.fit.combination import Combinations
from betahat.fit.fit import Fit
from betahat.formula.design import CodedTerm
from betahat.inference.differences import EventStudy, double_differences, event_studies
from betahat.notes import Note
from betahat.questions.outcome import Difference, Outcome
from betahat.questions.phrasing import sentence

PARALLEL_TRENDS = Note(
    "parallel_trends",
    "A difference in differences is the effect of a treatment only if, without it, the treated and "
    "the other rows would have followed parallel trends.",
)


class Statement(NamedTuple):
    """What is said of a term, and the one estimate that it states."""

    term: CodedTerm
    sentences: list[str]
    label: str
    estimate: Combinations


def statements(fit: Fit, outcome: Outcome) -> Iterator[Statement]:
    if not fit.unrounded or fit.perfect:  # an estimate may then be only rounding error
        return
    for term, (first, second), estimate in double_differences(fit):
        where = f"where {first.on} and {second.on} than if both groups had changed alike"
        told = outcome.difference(where, _effect(estimate, outcome))
        said = [sentence(f"by the difference in differences, {told}")]
        yield Statement(term, said, f"{term.name}: difference in differences", estimate)
    for study in event_studies(fit):
        later = np.flatnonzero(study.estimates.estimable)
        if len(later := later[later >= study.reference]):
            yield _event_study(study, later, outcome)


def _effect(estimate: Combinations, outcome: Outcome) -> Difference:
    return Difference.each(estimate.table([""], outcome.level))[0]


def _event_study(study: EventStudy, later: Indices, outcome: Outcome) -> Statement:
    found, start = study.estimates, study.periods[study.reference]
    parts = (each[later].mean(axis=0, keepdims=True) for each in (found.estimate, found.loadings))
    mean = Combinations(next(parts), next(parts), np.ones(1, bool), found.covariance)
    who = f"where {study.treated.on}" if study.treated else "in the treated rows"
    told = outcome.difference(
        f"{who} than if those rows had followed the others' trend", _effect(mean, outcome)
    )
    said = [sentence(f"averaged over the values of `{study.time}` after {start}", told)]
    if (test := study.before()) and not math.isnan(test.p_value):
        if test.p_value < 1 - outcome.level:
            verdict = f"already had different trends ({test.summary}), which casts doubt on that"
        else:
            verdict = f"show no clear difference in trend ({test.summary})"
        said.append(sentence(f"up to {start}", f"the two groups {verdict}"))
    if not study.treated:
        said.append(
            "If groups start at different times and their effects differ, both the estimates and "
            "any test of the earlier periods can be biased."
        )
    return Statement(study.term, said, f"{study.term.name}: mean after {start}", mean)
