"""From what a user states of the truth, the predictors and the errors, to a `World`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Array
from betahat.covariance.products import ClusterCodes
from betahat.data.opening import Data, as_source
from betahat.data.source import Source
from betahat.design.batch import Batch
from betahat.design.prepare import column_or_expression, columns_of, expand_on, prepare
from betahat.design.rows import Rows
from betahat.design.weights import PRECISION, refuse_sampling
from betahat.errors import BetahatError, check_count, suggestion
from betahat.fit.capabilities import require
from betahat.fit.fit import Fit
from betahat.formula.evaluate import evaluate_numbers
from betahat.formula.parser import parse
from betahat.formula.syntax import Node
from betahat.formula.terms import Formula, sides, updated
from betahat.notes import Note
from betahat.theory.checks import between, covariance_matrix, numbers
from betahat.theory.noise import (
    AutoregressiveRoot,
    CholeskyRoot,
    ExchangeableRoot,
    IdentityRoot,
    Noise,
    Root,
)
from betahat.theory.world import FixedDesign, World
from betahat.wording import amount, counted, listing

DEFAULT_ROWS = 100


class PredictorSpec(NamedTuple):
    """Where X comes from. See `simulate` for these."""

    data: Data
    subset: str | None
    n: int | None
    collinearity: float | None
    seed: int


class NoiseSpec(NamedTuple):
    """What the errors are like. See `simulate` for these."""

    sigma: float | None
    variance: str | None
    rho: float | None
    group: str | None
    V: Any


def make_world(
    truth: Fit | str,
    coef: Any,
    models: Sequence[str],
    predictors: PredictorSpec,
    errors: NoiseSpec,
) -> World:
    """The world in which `truth` holds. Every model has the same rows."""
    fit = truth if isinstance(truth, Fit) else None
    if fit is None:
        source, formula, response = _stated(truth, models, predictors, errors.group)
    else:
        source = _rows_of(fit, predictors)
        formula, response = fit.design.formula, fit.design.response
    formulas = [formula, *(updated(formula, text) for text in models)]
    variance = None
    if errors.variance is not None:
        variance = column_or_expression("variance", errors.variance, source)
    rows, *others = _on_common_rows(
        formulas, source, fit, predictors.subset, variance, errors.group
    )
    true = FixedDesign.of(rows)
    fitted = tuple(map(FixedDesign.of, others)) or (true,)
    for model in fitted:
        model.check_estimable()
    groups = None
    if (name := errors.group) is not None:
        codes = rows.gather(lambda batch: rows.group_codes(batch, name))
        present, codes = np.unique(codes, return_inverse=True)
        groups = ClusterCodes(codes, len(present))
    notes = rows.reduce(lambda batch: batch.frame.row_counts).notes()
    if fit is not None and coef is None:
        notes.append(
            Note("fit_as_truth", "The fit's estimates are taken as the true coefficients.")
        )
    return World(
        response=response,
        truth=true,
        coef=_true_coefficients(coef, true.names, fit),
        noise=_noise(errors, _variances(rows, variance), groups, fit),
        groups=groups,
        models=fitted,
        notes=tuple(notes),
    )


def _stated(
    truth: object, models: Sequence[str], predictors: PredictorSpec, group: str | None
) -> tuple[Source, Formula, str]:
    """The rows, the right side and the response's name, for a truth that is given as text."""
    if not isinstance(truth, str):
        raise BetahatError(
            f'The truth is a fit or a formula such as "y ~ x", not a {type(truth).__name__}. '
            "Fit the model with `lm` first."
        )
    left, right = sides(parse(truth))
    source = _source(predictors, [right, *(sides(parse(text))[1] for text in models)])
    aside = [*(left.columns() if left else ()), *filter(None, [group])]
    text = "~ " + right.span.written
    formula = expand_on(text, source, [name for name in aside if source.find(name)])
    return source, formula, left.label if left else "y"


def _on_common_rows(
    formulas: Sequence[Formula],
    source: Source,
    fit: Fit | None,
    subset: str | None,
    variance: Node | None,
    group: str | None,
) -> Iterator[Rows]:
    """Each formula on the rows that have what any of them needs, and that the fit used."""
    nodes = [node for each in formulas for node in (*each.variables, *each.offsets)]
    nodes += [variance] if variance else []
    like, weights, weight_type = None, None, PRECISION
    if fit is not None:
        frame_spec = fit.require_rows("This").frame_spec
        nodes += [*frame_spec.numeric, *frame_spec.others]
        weighting, weight_type = fit.weights or fit.frequencies, fit.weight_type
        like, weights = fit.design, weighting.code if weighting else None
        refuse_sampling(weight_type, "Taking a fit as the truth", "Give the model as a formula.")
        subset = frame_spec.subset.code if frame_spec.subset else None
    extra = list(dict.fromkeys(columns_of(nodes, source)))
    groups = [] if group is None else [group]
    for formula in formulas:
        # The response is simulated later. A zero in its place leaves minus the offset beside X.
        blank = formula._replace(response=parse("0"))
        yield prepare(
            blank,
            source,
            weights=weights,
            weight_type=weight_type,
            subset=subset,
            groups=groups,
            extra=extra,
            like=like,
        )


def _rows_of(fit: Fit, predictors: PredictorSpec) -> Source:
    source = fit.require_rows("Taking a fit as the truth").source
    source.require_memory("Taking a fit as the truth")
    if not fit.least_squares or fit.least_squares.whitened:
        raise BetahatError(
            "Only a fit from `lm` can stand for the truth. Give its formula, the data and `coef`, "
            "and describe the errors with `variance`, `rho` or `V`."
        )
    for name, value in predictors._asdict().items():
        if name != "seed" and value is not None:
            raise BetahatError(
                f"A fit brings its own rows, so leave out `{name}`, or give a formula as the truth."
            )
    return source


def _source(predictors: PredictorSpec, right_sides: Sequence[Node]) -> Source:
    """The data, or normal predictors whose sample moments are exactly those asked for."""
    if predictors.data is not None:
        if predictors.n is not None or predictors.collinearity is not None:
            raise BetahatError(
                "`n` and `collinearity` make predictors, so leave them or `data` out."
            )
        source = as_source(predictors.data)
        source.require_memory("The theory of a design")
        return source
    names = list(dict.fromkeys(name for side in right_sides for name in side.columns())) or ["x"]
    p = len(names)
    n = check_count("n", DEFAULT_ROWS if predictors.n is None else predictors.n, p + 1)
    rho = between("collinearity", predictors.collinearity or 0, -1 / max(p - 1, 1), 1)
    z = np.random.default_rng([predictors.seed, 1]).standard_normal((p, n)).T
    q, r = np.linalg.qr(z - z.mean(axis=0))
    x = np.linalg.cholesky(rho + (1 - rho) * np.eye(p)) @ (q * np.sign(r.diagonal())).T * n**0.5
    return as_source(dict(zip(names, x, strict=True)))


def _true_coefficients(coef: Any, names: Sequence[str], fit: Fit | None) -> Array:
    if coef is None and fit is None:
        raise BetahatError(f"Give the true coefficients as `coef`, for {listing(names)}.")
    if coef is None or isinstance(coef, Mapping):
        for name in coef or ():
            if name not in names:
                raise BetahatError(f"The truth has no `{name}`. {suggestion(str(name), names)}")
        known = {"Intercept": 0.0}
        if fit is not None:
            if fit.design.names != tuple(names):
                raise BetahatError(
                    "Rows that lack the other models' columns hold a whole level of the fit. "
                    "Fit again without those rows."
                )
            known = dict(zip(names, fit.solution.beta, strict=True))
        known |= coef or {}
        if absent := [name for name in names if name not in known]:
            raise BetahatError(f"`coef` lacks {listing(absent)}. Give each a true value.")
        coef = [known[name] for name in names]
    values = np.atleast_1d(numbers("coef", coef))
    if values.shape != (len(names),):
        raise BetahatError(f"`coef` needs {counted(len(names), 'number')}, for {listing(names)}.")
    return values


def _variances(rows: Rows, variance: Node | None) -> Array:
    """Each row's error variance relative to σ²: as given, or else the inverse of its weight."""

    def of(batch: Batch) -> Array:
        if variance is None:
            return 1 / batch.weights
        values = evaluate_numbers(variance, batch.block, rows.design.learned)
        values = values if batch.frame.used is None else values[batch.frame.used]
        if (wrong := ~((values > 0) & np.isfinite(values))).any():
            raise BetahatError(
                f"The variance `{variance.label}` is {values[wrong][0]:g} in row "
                f"{batch.positions()[wrong][0] + 1}. It must be positive, as exp(x) is."
            )
        return np.asarray(values, float)

    return rows.gather(of)


def _noise(
    errors: NoiseSpec, variances: Array, groups: ClusterCodes | None, fit: Fit | None
) -> Noise:
    sigma = errors.sigma
    if sigma is None:
        sigma = 1.0 if fit is None else require(fit.least_squares, "σ").sigma
    sigma, n = between("sigma", sigma, 0), len(variances)
    root: Root = IdentityRoot()
    kind = "independent errors"
    if errors.V is not None:
        if errors.variance is not None or errors.rho is not None:
            raise BetahatError("`V` describes the errors fully. Leave out `variance` and `rho`.")
        v = covariance_matrix("V", errors.V, n)
        if not (variances := v.diagonal()).all():
            raise BetahatError("`V` has a zero on its diagonal. Every variance must be positive.")
        if np.count_nonzero(v) > n:
            root = CholeskyRoot(v / np.sqrt(np.outer(variances, variances)))
            kind = "errors correlated as in V"
    elif errors.rho and groups is not None:
        rho = between("rho", errors.rho, -1 / max(np.bincount(groups.codes).max() - 1, 1), 1)
        root = ExchangeableRoot(rho, groups.codes)
        kind = f"errors correlated {rho:g} within {errors.group}"
    elif errors.rho:
        rho = between("rho", errors.rho, -1, 1)
        root, kind = AutoregressiveRoot(rho, n), f"AR(1) errors correlated {rho:g}"
    sd = sigma * np.sqrt(variances)
    size = f"from {amount(sd.min())} to {amount(sd.max())}" if np.ptp(sd) else amount(sd[0])
    return Noise(sd, root, f"{kind} (standard deviation {size})")
