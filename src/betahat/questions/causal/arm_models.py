"""The outcome's model in each arm of a study, and the checks that it can serve the other arm."""

from __future__ import annotations

import numpy as np

from betahat.arrays import Indices
from betahat.errors import BetahatError
from betahat.estimators.glm.auxiliary import FamilyModel
from betahat.notes import Note, command, option
from betahat.questions.causal.arms import Arms
from betahat.questions.causal.balance import TRIM_OR_SUBSET
from betahat.questions.causal.estimators import Study
from betahat.questions.causal.nuisance import Nuisance, generalized, regression
from betahat.wording import counted


def require_events(glm: FamilyModel, study: Study, labels: tuple[str, str]) -> None:
    for label, arm in zip(labels, study.arms, strict=True):
        if abs(edge := glm.edge(study.outcome[arm]).mean()) == 1:
            raise BetahatError(
                f"The arm {label!r} has {'only' if edge > 0 else 'no'} events, so the effect has "
                "no interval. Give more rows, or fit "
                + command("glm")
                + " with "
                + option("method", "firth")
                + "."
            )


def arm_fits(
    arms: Arms, kept: Indices | slice, study: Study, glm: FamilyModel | None, warnings: list[Note]
) -> list[Nuisance | None]:
    """The outcome model of each arm, which must be able to predict for every target row."""
    rows, matrix = arms.for_outcome.rows, arms.for_outcome.matrix.take(kept)
    models: list[Nuisance | None] = [None, None]
    for place in range(2 - study.on_treated):
        own, label = np.flatnonzero(study.arms[place]), arms.labels[place]
        model = regression(matrix, rows.shift, own)
        solution = model.solution
        if len(own) <= solution.rank:
            raise BetahatError(
                f"The arm {label!r} has {counted(len(own), 'row')}, too few for a model with "
                f"{len(rows.design.names):,} columns. Use fewer covariates, or "
                + option("method", "ipw")
                + "."
            )
        (null, slack), aliased = solution.null_space(), np.flatnonzero(~solution.kept)
        for column, direction, allowed in zip(aliased, null.T, slack, strict=True):
            unlike = study.target & (np.abs(matrix.dot(direction)) > allowed)
            if strays := int(np.count_nonzero(unlike)):
                raise BetahatError(
                    f"The arms do not overlap in `{rows.design.names[column]}`: the arm "
                    f"{label!r} has nothing like {counted(strays, 'row')} of the other. "
                    "Merge rare levels, or leave such rows out with " + TRIM_OR_SUBSET + "."
                )
        if glm and arms.offset is not None:
            offset, arm = arms.offset[kept], study.arms[place]
            try:
                found = generalized(glm, matrix, rows.shift, study.outcome, offset, arm)
            except BetahatError:
                found = None
            model = _checked(found, label, warnings)
        models[place] = model
    return models


def _checked(model: Nuisance | None, label: str, warnings: list[Note]) -> Nuisance:
    """An arm's generalised linear model, which must give every row a finite mean."""
    remedy = "Merge rare levels, use fewer covariates, or use " + option("method", "ipw") + "."
    if model is None or not np.isfinite(model.fitted).all():
        raise BetahatError(
            f"The outcome's model has no finite fit in the arm {label!r}: the covariates predict "
            "its outcomes perfectly (separation), or the link allows impossible means. " + remedy
        )
    if certain := int(np.count_nonzero(model.slope == 0)):
        text = (
            f"The model of the arm {label!r} predicts the outcome of {counted(certain, 'row')} "
            "with certainty (separation), and the standard error takes that as known."
        )
        warnings.append(Note("separation", text, remedy))
    return model
