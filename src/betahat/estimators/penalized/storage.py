"""Reading a saved penalised fit. `docs/shrinkage.md` describes the fields."""

from __future__ import annotations

import numpy as np

from betahat.arrays import frozen
from betahat.data.saved import Saved, check_field
from betahat.estimators.glm.model import model_from_saved
from betahat.estimators.penalized.objective import Objective
from betahat.estimators.penalized.path import (
    MOST_COEFFICIENTS,
    MOST_PENALIZED_COLUMNS,
    PenaltyPath,
    ranged_predictors,
)
from betahat.estimators.penalized.smearing import SmearingGroups
from betahat.estimators.penalized.solving import ErrorCurve
from betahat.fit.scales import response_link
from betahat.fit.storage import design_from_saved
from betahat.formula.design import Design
from betahat.formula.parser import parse
from betahat.linalg.shift import Shift


def from_saved(saved: Saved) -> PenaltyPath:
    """Read what `PenaltyPath.save` wrote, refusing fields that do not agree."""
    design = design_from_saved(saved.part("design"), MOST_PENALIZED_COLUMNS + 1)
    width, lambdas = len(design.names), saved.array("lambdas", None)
    check_field(lambdas.size and lambdas[-1] >= 0 and (np.diff(lambdas) <= 0).all(), "lambdas")
    check_field(len(lambdas) * width <= MOST_COEFFICIENTS, "lambdas")
    check_field(0 <= (l1_ratio := saved.number("l1_ratio")) <= 1, "l1_ratio")
    check_field((n := saved.get("n", int)) > 0, "n")
    used = saved.array("used", None)
    check_field(np.isin(used, np.arange(width)).all() and (np.diff(used) > 0).all(), "used")
    thetas = np.zeros((len(lambdas), width + 1))
    thetas[:, used.astype(int)], thetas[:, -1] = saved.array("thetas", len(lambdas), len(used)), -1
    objective, validation = _objective(saved, design), None
    if "validation" in saved:
        part = saved.part("validation")
        names, finite = (objective.loss, "std_error"), objective.model is None
        curve = [part.array(name, len(lambdas), finite=finite) for name in names]
        check_field(not np.less(curve, 0).any(), "validation")
        validation = ErrorCurve(part.get("description", str), *curve)
    shift = saved.array("shift", width + 1)
    check_field(not (shift[0] if design.formula.intercept else shift.any()), "shift")
    smearing = saved.array("smearing", len(lambdas), None, finite=False)
    link = objective.model.link if objective.model else response_link(design)
    groups = SmearingGroups.from_saved(saved, width)
    terms, over = divmod(smearing.shape[1], groups.membership.shape[1])
    check_field(link.accepts(terms) and not over, "smearing")
    return PenaltyPath(
        design,
        Shift.of(shift, design.anchor),
        objective,
        l1_ratio,
        lambdas,
        frozen(thetas),
        saved.array("scales", width),
        n,
        saved.get("weights", str) if "weights" in saved else None,
        parse(saved.get("precisions", str)) if "precisions" in saved else None,
        validation,
        saved.notes("notes"),
        saved_ranges=saved.array("ranges", len(ranged_predictors(design)), 2, finite=False),
        saved_smearing=smearing,
        saved_groups=groups,
    )


def _objective(saved: Saved, design: Design) -> Objective:
    """A file without these fields is of least squares, with a penalty on every term."""
    unpenalized = saved.get("unpenalized", list) if "unpenalized" in saved else []
    names = [term.name for term in design.terms]
    check_field(all(name in names for name in unpenalized), "unpenalized")
    model = model_from_saved(saved, design.response) if "link" in saved else None
    return Objective(model, tuple(unpenalized))
