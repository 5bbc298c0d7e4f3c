"""Calls that mend the failed checks of a mixed model, each tried by fitting it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from betahat.data.sampling import RowSample
from betahat.diagnostics.added_columns import SampleRegression
from betahat.diagnostics.calls import any_of, leaving_out, reformulating
from betahat.diagnostics.missing_terms import best_change, candidates
from betahat.diagnostics.remedies import is_positive
from betahat.diagnostics.residuals import sampled
from betahat.errors import BetahatError, without_warnings
from betahat.fit.capabilities import require
from betahat.fit.diagnosis import PROBLEM, SHAPE, Diagnosis
from betahat.fit.fit import Fit


def with_calls(fit: Fit, findings: Sequence[Diagnosis], seed: int) -> Iterator[Diagnosis]:
    """The findings, with a call as each problem's remedy where one is found."""

    @cache
    def mended_by(change: str) -> set[str]:
        try:
            with without_warnings():
                checks = fit.update(change).own_checks()
                return {each.check.name for each in checks if each.verdict != PROBLEM}
        except BetahatError:
            return set()

    for found in findings:
        if found.verdict != PROBLEM:
            yield found
            continue
        changes = _changes(fit, seed, of_shape=found.check == SHAPE)
        calls = [
            reformulating(fit, each) for each in changes if found.check.name in mended_by(each)
        ]
        remedy = any_of("Try", calls)
        if not remedy and found.check.name == "outliers":
            remedy = "Check it for a mistake, and use " + leaving_out(fit, _furthest(fit)) + "."
        yield found._replace(remedy=remedy or found.remedy)


def _changes(fit: Fit, seed: int, *, of_shape: bool) -> Iterator[str]:
    """A log of a positive response, and for a wrong shape the term that fits the residuals best."""
    rows, residuals = fit.require_rows("`check`"), require(fit.multilevel, "`check`").standardized
    response = rows.frame_spec.numeric[0].bare()
    plain = response.form == "name" and not (fit.weights or fit.design.formula.offsets)
    if plain and is_positive(rows):
        yield f"log({response.code}) ~ ."
    if not of_shape:
        return
    sample = sampled(fit, seed, lambda batch: batch.matrix.with_response(residuals(batch)))
    if terms := list(candidates(fit, sample)):
        model = SampleRegression(sample, rows.shift)
        effects = (model.new_axes(term.columns(sample)) @ sample.dense[-1] for term in terms)
        yield best_change(terms, [each @ each for each in effects], sample)


def _furthest(fit: Fit) -> int:
    """The row, counted from 1, with the largest standardised residual."""
    residuals = require(fit.multilevel, "`check`").standardized
    found = fit.require_rows("`check`").reduce(
        lambda batch: RowSample(-np.abs(residuals(batch)), batch.origins().astype(float), 1)
    )
    return int(found.values[0]) + 1
