"""The one way in which an estimator's solution becomes a finished fit."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

from betahat.covariance.absorbed import with_level_error
from betahat.covariance.covariance import Covariance
from betahat.covariance.sandwich import estimate_covariance
from betahat.design.demeaning import demeaning_of
from betahat.design.frame import RowCounts
from betahat.design.least_squares import constant_direction
from betahat.design.prepare import reading_notes
from betahat.design.rows import Rows
from betahat.errors import warn
from betahat.fit.absorbed import Absorbed
from betahat.fit.capabilities import require
from betahat.fit.fit import Fit
from betahat.fit.notes import degeneracies, weight_notes
from betahat.fit.request import Request
from betahat.linalg.solution import Solution
from betahat.notes import Note

F = TypeVar("F", bound=Fit)


def assemble(
    kind: type[F],
    request: Request,
    rows: Rows,
    solution: Solution,
    counts: RowCounts,
    *,
    notes: Iterable[Note] = (),
    warnings: Iterable[Note] = (),
    **fields: Any,
) -> F:
    """The finished fit, with the covariance that was asked for and the notes that all fits get.

    Args:
        kind: The estimator's subclass of `Fit`. Its `scores` give the covariance.
        request: The call.
        rows: The rows, with any transforms that whiten them. They may be `Rows.counted`.
        solution: The estimates, and the factor of their information.
        counts: The rows used and dropped.
        notes, warnings: The estimator's own.
        fields: The fit's `method` and the subclass's own fields. These also take the place of
            any that would be worked out here, such as `dependence` or `covariance`.
    """
    if "constant" not in fields:
        fields["constant"] = constant_direction(rows.untransformed(), solution)
    shared: dict[str, Any] = {
        "design": rows.design,
        "solution": solution,
        "covariance": Covariance("classical", "classical", 0),
        "n": counts.used,
        "weights": rows.frame_spec.weights,
        "weight_type": rows.frame_spec.weight_type,
        "frequencies": rows.frame_spec.frequencies,
        "mean_weight": counts.weight / counts.used if counts.weight else 1.0,
        "log_weights": counts.log_weights,
        "dependence": request.errors.dependence,
        "level": request.level,
        "rows": rows,
        "recipe": request.recipe,
        "subset": request.subset,
    }
    if demeaning := demeaning_of(rows):
        shared["absorbed"], notes = Absorbed.of(demeaning), [*notes, *demeaning.notes()]
    fit, on_covariance = kind(**(shared | fields)), list[Note]()
    if "covariance" not in fields:
        scores = require(fit.scores, "A covariance")
        covariance, on_covariance = estimate_covariance(request.errors, scores)
        fit = replace(fit, covariance=covariance)
    if demeaning:
        covariance = with_level_error(fit.covariance, rows, solution, request.errors.clusters)
        fit = replace(fit, covariance=covariance)
    if rows.frame_spec.counted:
        fit = replace(fit, rows=rows.repeated())
    return finish(
        fit, [*counts.notes(), *weight_notes(fit, counts), *on_covariance, *notes], warnings
    )


def finish(fit: F, notes: Iterable[Note] = (), warnings: Iterable[Note] = ()) -> F:
    """A new fit with its notes in order, once the warnings among them have been given."""
    record, on_reading = reading_notes(fit.rows) if fit.rows else ([], [])
    warnings = [*warnings, *fit.own_warnings(), *on_reading, *degeneracies(fit)]
    for warning in warnings:
        warn(warning)
    caveats = (*warnings, *record, *notes, *fit.own_notes())
    return fit if caveats == fit.caveats else replace(fit, caveats=caveats)
