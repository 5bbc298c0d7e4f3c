"""The part that each covariate plays: confounder, modifier, or a gain in precision."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from betahat.arrays import Array
from betahat.covariance.products import ScoreProducts, cluster_codes
from betahat.covariance.stacked import Stacked
from betahat.design.batch import Batch
from betahat.design.rows import Rows
from betahat.formula.design import Design
from betahat.formula.terms import Term, term_name
from betahat.linalg.roots import scaled_square_root
from betahat.questions.causal.joint_estimates import JointEstimates
from betahat.questions.causal.submodels import StackedEffects, StackedErrors, SubmodelEffect

_CONFOUNDS = 0.1
_SHARPENS = 0.95
_ESTIMATES_AT_ONCE = 20


def comparisons(design: Design, own: list[Term], covariates: list[Term]) -> list[tuple[int, ...]]:
    """The columns of the crude and adjusted models; then, given each covariate and all but it."""
    columns, terms = {term.variables: term.columns for term in design.terms}, design.formula.terms
    models = [own, list(terms)]
    for term in covariates:
        models.append([other for other in terms if other in own or set(other) <= set(term)])
        models.append([other for other in terms if not set(term) <= set(other)])
    return [
        tuple(sorted({*design.anchor, *(k for t in model for k in columns[t])})) for model in models
    ]


def covariate_steps(
    rows: Rows, effects: Sequence[SubmodelEffect], main: Stacked, errors: StackedErrors
) -> list[JointEstimates]:
    """For each covariate: the effect crude, adjusted for it, for all but it, and for all.

    The `effects` are the crude, the adjusted, and then two for each covariate. Their covariance has
    no correction for leverage, and borrows its degrees of freedom from the `main` two.
    """
    (kind, cluster, degrees), width = errors, len(effects[0].estimate)
    kind = "CR1" if cluster else "HC0" if kind == "HC0" else "HC1"
    step = 2 * max(_ESTIMATES_AT_ONCE // (2 * width), 1)
    starts = range(2, len(effects), step)
    stacks = [StackedEffects([*effects[:2], *effects[at : at + step]]) for at in starts]

    def measure(batch: Batch) -> list[ScoreProducts]:
        x, clusters = batch.whitened(), cluster_codes(rows, batch, cluster)
        return [ScoreProducts(stack.influences(batch, x), clusters=clusters) for stack in stacks]

    steps, df = [], np.tile(main.own_df, 2)
    for stack, products in zip(stacks, rows.reduce(measure) if stacks else (), strict=True):
        root = scaled_square_root(products.matrix(kind, degrees))
        for at in range(2, len(stack.estimates), 2):
            models = np.array([0, at, at + 1, 1])
            places = (models[:, None] * width + np.arange(width)).ravel()
            covariance = replace(main, root=root[places], own_df=df)
            steps.append(JointEstimates(stack.estimates[models], covariance))
    return steps


def _largest(changes: Array, std_errors: Array) -> float:
    """The change of the contrast that moves by the most standard errors."""
    return float(changes[np.argmax(np.abs(changes) / np.where(std_errors > 0, std_errors, np.inf))])


def covariate_roles(
    covariates: list[Term],
    joints: list[JointEstimates],
    modifiers: list[float | None],
    alpha: float,
) -> pl.DataFrame:
    """A confounder moves the estimate by a tenth, and by more than chance would."""
    records, bar = [], alpha / max(len(covariates), 1)
    for term, joint, p_value in zip(covariates, joints, modifiers, strict=True):
        std_errors, changes, roles = joint.std_errors, [], []
        for mix, after in (([-1, 1, 0, 0], 1), ([0, 0, -1, 1], 3)):
            change = joint.estimates[after] - joint.estimates[after - 1]
            changes.append(_largest(change, std_errors[after]))
            large = (np.abs(change) >= _CONFOUNDS * np.abs(joint.estimates[after])).any()
            if large and joint.test("", mix).p_value < alpha / 2:
                roles = ["confounder"]
        ratio = float(np.mean(std_errors[3] / std_errors[2]))
        if p_value is not None and p_value < bar:
            roles.append("modifier")
        if "confounder" not in roles and ratio < _SHARPENS:
            roles.append("precision")
        records.append((term_name(term), *changes, ratio, p_value, ", ".join(roles) or "none"))
    numbers = ("change_alone", "change_last", "se_ratio", "modifier_p_value")
    schema = {"term": pl.String} | dict.fromkeys(numbers, pl.Float64) | {"role": pl.String}
    return pl.DataFrame(records, schema, orient="row")
