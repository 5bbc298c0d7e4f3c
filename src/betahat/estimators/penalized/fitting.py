"""The lasso, the elastic net and ridge regression: whole paths, validated by folds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from betahat.arrays import Array, frozen
from betahat.data.changes import in_one_call
from betahat.data.opening import Data
from betahat.design.folds import fold_columns, make_folds
from betahat.design.prepare import prepare, reading_notes
from betahat.design.rows import Rows
from betahat.design.weights import PRECISION, weight_type_of
from betahat.errors import BetahatError, check_count, warn
from betahat.estimators.glm.families import Family, family_and_link
from betahat.estimators.glm.model import GLMSpec
from betahat.estimators.penalized.objective import Objective, Paths
from betahat.estimators.penalized.path import (
    MOST_COEFFICIENTS,
    MOST_PENALIZED_COLUMNS,
    PenaltyPath,
)
from betahat.fit.links import generalized_link
from betahat.formula.lookup import find_terms
from betahat.linalg.shift import Shift
from betahat.linalg.standardized import Scaling
from betahat.notes import Advice, Note, command, option
from betahat.wording import listing

Lambdas = float | Sequence[float] | Array | None

# A coefficient this many times the response's spread is cancelling another, at a cost in digits.
_CANCELLING = 1e4
# Without an intercept, two columns this many standard deviations from zero so nearly coincide that
# the lasso keeps about four digits.
_FARTHEST = 1e5


def lasso(
    formula: str,
    data: Data,
    *,
    family: str = "gaussian",
    link: str | None = None,
    unpenalized: str | Sequence[str] | None = None,
    lambdas: Lambdas = None,
    n_lambdas: int = 100,
    folds: int | str | None = 10,
    group: str | None = None,
    weights: str | None = None,
    weight_type: str = "precision",
    subset: str | None = None,
    seed: int = 0,
) -> PenaltyPath:
    """Minimise RSS/2n + λ‖β‖₁, which sets some coefficients to zero. See `elastic_net`."""
    return elastic_net(l1_ratio=1.0, **locals())


def ridge(
    formula: str,
    data: Data,
    *,
    family: str = "gaussian",
    link: str | None = None,
    unpenalized: str | Sequence[str] | None = None,
    lambdas: Lambdas = None,
    n_lambdas: int = 100,
    folds: int | str | None = 10,
    group: str | None = None,
    weights: str | None = None,
    weight_type: str = "precision",
    subset: str | None = None,
    seed: int = 0,
) -> PenaltyPath:
    """Minimise RSS/2n + λ‖β‖²/2, which shrinks every coefficient. See `elastic_net`."""
    return elastic_net(l1_ratio=0.0, **locals())


@in_one_call
def elastic_net(
    formula: str,
    data: Data,
    *,
    l1_ratio: float = 0.5,
    family: str = "gaussian",
    link: str | None = None,
    unpenalized: str | Sequence[str] | None = None,
    lambdas: Lambdas = None,
    n_lambdas: int = 100,
    folds: int | str | None = 10,
    group: str | None = None,
    weights: str | None = None,
    weight_type: str = "precision",
    subset: str | None = None,
    seed: int = 0,
) -> PenaltyPath:
    """Minimise RSS/2n + λ(a‖β‖₁ + (1 − a)‖β‖²/2) along a path of λ (Zou and Hastie 2005).

    The penalty is on columns scaled to unit variance (with divisor n), within each fold when
    validating. The response is as given, and the intercept is free. Coefficients are reported in
    the data's units. Under a `family` the deviance takes the place of the RSS, as in glmnet.

    Args:
        formula: Such as "y ~ .". It may make more columns than there are rows.
        data: A file, a table, or a dict of columns. A row with a missing value is dropped.
        l1_ratio: a, from 0 for ridge to 1 for the lasso.
        family: As in `glm`, but for "negbin".
        link: As in `glm`.
        unpenalized: Terms that have no penalty, such as a treatment or known confounders.
        lambdas: The penalties, which are put in falling order. By default a path is chosen.
        n_lambdas: The length of the default path.
        folds: A count, "loo", a column of folds, or None to skip validation.
        group: A column whose groups stay in one fold.
        weights: A column or an expression. RSS/n, the scaling and the validation error are then
            weighted means, so only the weights' ratios matter.
        weight_type: "precision" and "sampling" give the same path. Under "frequency" the copies of
            a row are dealt to the folds one by one.
        subset: A condition on the rows.
        seed: The seed of the random folds.
    """
    is_number = isinstance(l1_ratio, Real) and not isinstance(l1_ratio, bool)
    if not (is_number and 0 <= l1_ratio <= 1):
        raise BetahatError(f"`l1_ratio` must be from 0 (ridge) to 1 (lasso), not {l1_ratio!r}.")
    l1_ratio, (distribution, link) = float(l1_ratio), family_and_link(family, link)
    _check_family(distribution, link)
    generalized = (distribution.name, link) != ("gaussian", "identity")
    given = None if lambdas is None else _checked(lambdas)
    count = check_count("n_lambdas", n_lambdas, 2) if given is None else len(given)
    groups, most = fold_columns(folds, group), MOST_PENALIZED_COLUMNS + 1
    rows = prepare(
        formula,
        data,
        weights=weights,
        weight_type=weight_type_of(weight_type, weights),
        subset=subset,
        groups=groups,
        most_columns=most,
        distribution=distribution.distribution if generalized else None,
    )
    design = rows.design
    free = sorted(find_terms(design, unpenalized, "unpenalized"))
    if len(free) == len(design.terms):
        plain = Advice("`glm`" if generalized else "`lm`", "`betahat fit`")
        raise BetahatError(
            "The formula has nothing to penalise. Add predictors, or use " + plain + "."
        )
    model = GLMSpec(distribution, generalized_link(link, design.response)) if generalized else None
    objective = Objective(model, tuple(design.terms[place].name for place in free))
    if count * len(design.names) > MOST_COEFFICIENTS:
        raise BetahatError(
            f"{count:,} values of λ for {len(design.names):,} columns are over the limit of "
            f"{MOST_COEFFICIENTS:,} coefficients. Use fewer values."
        )
    if not design.formula.intercept:  # indicators that sum to one cannot absorb a shift unpenalised
        rows = replace(rows, shift=Shift.of(np.zeros(len(rows.shift.by)), design.anchor))
    dealt = None if folds is None else make_folds(rows, folds, group=group, seed=seed)
    paths = objective.paths(dealt.rows if dealt else rows, dealt)
    if l1_ratio:
        _check_distances(design.names, paths.scaling)
    penalties = _default_lambdas(paths, l1_ratio, count) if given is None else given
    thetas, validation = paths.solve(penalties, l1_ratio)
    record, warnings = reading_notes(rows)
    warnings += _warnings(rows, paths)
    warnings += () if generalized else _least_squares_warnings(rows, paths.scaling, thetas)
    for warning in warnings:
        warn(warning)
    weighting = rows.frame_spec.weights or rows.frame_spec.frequencies
    return PenaltyPath(
        design,
        rows.shift,
        objective,
        l1_ratio,
        frozen(penalties),
        frozen(thetas),
        frozen(paths.scaling.scales),
        paths.row_counts.used,
        weighting.label if weighting else None,
        rows.frame_spec.weights if rows.frame_spec.weight_type is PRECISION else None,
        validation,
        (*warnings, *record, *paths.row_counts.notes()),
        rows,
    )


def _check_family(family: Family, link: str) -> None:
    if family.name == "negbin":
        raise BetahatError(
            "A penalised fit cannot estimate the negative binomial's θ. Use "
            + option("family", "poisson")
            + ", which estimates the same means and does not rely on the variance."
        )
    if family.discrete and link in ("identity", "log") and link != family.canonical:
        raise BetahatError(
            f"Under the {link} link, a penalised {family.name} fit can push means to the edge of "
            "what is possible, where it has no solution. Use "
            + option("link", family.canonical)
            + "."
        )


def _check_distances(names: Sequence[str], scaling: Scaling) -> None:
    if len(far := np.flatnonzero(scaling.diagonal > _FARTHEST**2)) > 1:
        raise BetahatError(
            f"{listing(names[place] for place in far.tolist())} are over {_FARTHEST:,.0f} standard "
            "deviations from zero, which without an intercept leaves too few correct digits. "
            "Keep the intercept, `center` the columns, or use `ridge`."
        )


def _checked(lambdas: Any) -> Array:
    try:
        values = np.array(lambdas, float).ravel()
    except (TypeError, ValueError):
        values = np.empty(0)
    if not (values.size and np.isfinite(values).all()):
        raise BetahatError("`lambdas` takes finite numbers, such as [1, 0.1]. Or leave it out.")
    if values.min() < 0:
        raise BetahatError(
            f"A penalty cannot be negative, and `lambdas` has {values.min():g}. Use values of 0 or "
            "more, or leave `lambdas` out for a path that is chosen from the data."
        )
    return np.unique(values)[::-1].copy()


def _default_lambdas(paths: Paths, l1_ratio: float, count: int) -> Array:
    """Evenly spaced logs, from where the first column enters down to almost no penalty.

    For the lasso this is glmnet's sequence. A ridge term has no units, and is slight only when it
    is well below the loss's curvature, so with one the path runs on until that holds.
    """
    n, p, curvature = (
        paths.row_counts.used,
        np.count_nonzero(paths.scaling.diagonal),
        paths.curvature,
    )
    depth = 1e-4 if n >= p else 1e-2
    if not l1_ratio:
        return curvature * np.geomspace(1e3 * max(p / n, 1), depth / 10, count)
    entry = paths.lambda_max or 1.0
    last = depth * entry / max(1, entry * (1 - l1_ratio) / curvature)
    return np.geomspace(entry / l1_ratio, last, count)


def _warnings(rows: Rows, paths: Paths) -> Iterator[Note]:
    design, scaling = rows.design, paths.scaling
    constant = np.flatnonzero(scaling.factor == 0)[int(design.formula.intercept) :]
    if constant.size:
        names = listing(design.names[place] for place in constant)
        text = f"No variation in {names} in the rows used. A constant column's coefficient is 0."
        yield Note("constant_column", text)
    for variable in design.formula.variables if design.levels else ():
        if len(design.levels.get(variable.code, ())) == paths.row_counts.used:
            yield Note(
                "identifier",
                f"`{variable.label}` has a level for every row, as an ID does, so it cannot help "
                "to predict.",
                f"Take it out with `- {variable.code}`.",
            )


def _least_squares_warnings(rows: Rows, scaling: Scaling, thetas: Array) -> Iterator[Note]:
    standardized = np.abs(thetas[-1, :-1]) * scaling.scales
    if not scaling.response:
        text = f"`{rows.design.response}` is constant, so there is nothing to explain."
        yield Note("constant_response", text)
    elif standardized.max() > _CANCELLING * scaling.response**0.5:
        yield Note(
            "cancelling",
            "At the smallest λ, large coefficients of nearly dependent columns cancel, and may "
            "have few correct digits.",
            "For no penalty at all, use " + command("lm") + ".",
        )
