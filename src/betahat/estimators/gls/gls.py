"""Generalised least squares: errors that are correlated, or of unequal variance."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from numpy.typing import ArrayLike

from betahat.arrays import Array
from betahat.covariance.spec import SERIAL, CovarianceSpec
from betahat.data.changes import in_one_call
from betahat.data.opening import Data, as_source
from betahat.data.source import Source, as_names
from betahat.design.least_squares import least_squares, least_squares_beside
from betahat.design.rows import Rows
from betahat.design.weights import FREQUENCY, refuse_sampling
from betahat.errors import BetahatError, check_choice
from betahat.estimators.assembly import assemble
from betahat.estimators.gls.autoregressive import autoregressive
from betahat.estimators.gls.correlation import Correlation, Independent
from betahat.estimators.gls.exchangeable import (
    NegativeAtLimit,
    ZeroCorrelation,
    curvature_at_zero,
    exchangeable,
)
from betahat.estimators.gls.fit import GLSFit
from betahat.estimators.gls.known import as_square, known
from betahat.estimators.gls.levels import check_levels, variance_by_level
from betahat.estimators.gls.positions import RowPositions, Spans
from betahat.estimators.gls.power import variance_by_power
from betahat.estimators.gls.search import StructureEstimate, StructureSearch, equal_variances
from betahat.estimators.gls.structure import Structure, asked_for
from betahat.estimators.gls.whitening import Decorrelation
from betahat.estimators.profiled import METHODS, ProfiledLikelihood
from betahat.fit.request import Request
from betahat.formula.terms import Formula
from betahat.linalg.solution import Solution
from betahat.notes import Note, command, option
from betahat.wording import listing


@in_one_call
def gls(
    formula: str | Formula,
    data: Data,
    *,
    V: ArrayLike | None = None,
    correlation: str | None = None,
    group: str | None = None,
    time: str | None = None,
    variance: str | None = None,
    method: str = "REML",
    df: str = "satterthwaite",
    weights: str | None = None,
    weight_type: str = "precision",
    subset: str | None = None,
    cov: str | None = None,
    cluster: str | list[str] | None = None,
    lags: int | None = None,
    level: float = 0.95,
) -> GLSFit:
    """Fit a linear model whose errors have covariance σ²V, minimising (y − Xβ)ᵀV⁻¹(y − Xβ).

    V is given, or is estimated by its likelihood as nlme's `gls` does. The degrees of freedom
    of every test allow for having estimated it.

    Args:
        formula: Such as "distance ~ age * sex".
        data: A file, a table, or a dict of columns. A row with a missing value is dropped.
        V: A known covariance matrix, up to scale, with a row and a column for each row of `data`.
        correlation: "ar1" for ρ^|t − s|, or "exchangeable" for one ρ between any two rows.
        group: The column within whose groups the errors are correlated.
        time: For "ar1", a column of numbers or dates; by default the order of the rows.
        variance: "power" for a standard deviation of σ·mean^power, or a column whose levels each
            have their own. Write a column called power in backticks.
        method: "REML" or "ML". Only ML likelihoods compare different formulas.
        df: "satterthwaite", or "residual" for nlme's n − k, which treats V as known.
        weights: Known inverse variances, as in `lm`. They multiply the rest.
        weight_type: "precision", or "frequency" where the rows have no order in time.
        subset: A condition such as "age >= 18".
        cov: A sandwich covariance, as in `lm`, for when the structure may be wrong.
            "CR1" and "CR2" cluster by `group` unless `cluster` is given.
        cluster: The column or two to cluster by. Each group must lie within one cluster.
        lags: For "HAC", how many lags.
        level: The confidence level of the table's intervals.
    """
    arguments = dict(locals())
    v = arguments["V"] = None if V is None else as_square(V)
    method = check_choice("method", method, METHODS)
    df = check_choice("df", df, ("satterthwaite", "residual"))
    kind = str(cov).upper()
    if kind.startswith("CR") and not cluster:
        cluster = group
    errors = CovarianceSpec.of(cov, cluster, lags, time if kind in SERIAL else None)
    asked = asked_for(v is not None, correlation, group, time, variance, hac=kind == "HAC")
    request = Request.of(gls, arguments, errors)
    refuse_sampling(
        request.weight_type, "`gls`", "Use " + command("lm") + " with " + option("cluster") + "."
    )
    if request.weight_type is FREQUENCY and (v is not None or time or asked.correlation == "ar1"):
        raise BetahatError(
            "Rows that are repeated by their frequencies have no order in time, and no place in "
            "`V`. Leave out " + option("weight_type") + "."
        )
    if kind == "DK":
        raise BetahatError(
            "DK errors are for " + command("lm") + ". Use that, or " + option("cov", "CR2") + "."
        )
    rows = _prepare(request, formula, as_source(data), asked)
    reml = method == "REML"
    with rows.between_passes():
        structure, found, decorrelation = _search(asked, rows, v, errors, reml=reml)
        wanted = df == "satterthwaite" and errors.kind == "classical"
        curvature = found.curvature() if wanted else None
    if found.scaling:
        whitened, log_det = rows.transformed(found.scaling, decorrelation), found.scaling.log_det()
    else:  # what the blocks share is already that of these columns
        whitened, log_det = replace(rows, transforms=(decorrelation,)), 0.0
    solution, counts = least_squares(whitened)
    if curvature and len(curvature.likelihood.kept) - 1 != solution.rank:
        curvature = None
    if wanted and group and isinstance(decorrelation.correlation, ZeroCorrelation):
        curvature = curvature_at_zero(whitened, group, solution, reml=reml, of_variances=curvature)
    own: dict[str, Any] = {}
    if curvature and solution.rank:
        # As in nlme, the standard errors have n − k under ML too.
        sigma = (solution.rss / (counts.used - solution.rank)) ** 0.5
        own["covariance"] = curvature.satterthwaite(solution, sigma)
    dependence = errors.dependence._replace(
        group=group,
        time=time,
        modelled=asked.correlation is not None,
        serial=errors.dependence.serial or asked.correlation == "ar1",
    )
    return assemble(
        GLSFit,
        request,
        whitened,
        solution,
        counts,
        method=f"generalised least squares ({method})",
        log_weights=counts.log_weights - (log_det + decorrelation.log_det()),
        dependence=dependence,
        structure=structure,
        reml=reml,
        diagonal=decorrelation.correlation.diagonal,
        given=v,
        warnings=_warnings(found),
        notes=[*decorrelation.correlation.notes(found.u), *_sandwich_notes(structure, errors)],
        **own,
    )


def _prepare(request: Request, formula: str | Formula, source: Source, asked: Structure) -> Rows:
    """The model's rows, with the columns that the structure and the covariance read."""
    group = as_names(asked.group)
    if not isinstance(formula, Formula):  # a column with its own variances may have its own means
        formula = request.expanded(formula, source, group)
    request.errors.check_source(source)
    if asked.needs_every_row:
        purpose = "A fit with correlated errors" if asked.correlation else "A power of the mean"
        source.require_memory(purpose)
    return request.rows(formula, source, [*group, *as_names(asked.variance)], as_names(asked.time))


def _search(
    asked: Structure, rows: Rows, v: Array | None, errors: CovarianceSpec, *, reml: bool
) -> tuple[Structure, StructureEstimate, Decorrelation]:
    """The structure at the likelihood's maximum, and the transform that undoes its correlation."""
    start = Decorrelation(Independent(), Spans({}))
    if asked.needs_every_row:
        ordinary, counts, measured = least_squares_beside(rows, RowPositions.measure)
        start = _decorrelation(asked, RowPositions.of(rows, counts, measured), v, errors)
    elif asked.variance:
        ordinary, counts = least_squares(rows)
    else:
        return asked, StructureEstimate(), start
    try:
        structure, found = _estimate(asked, rows, ordinary, counts.used, start, reml=reml)
    except NegativeAtLimit as limit:
        start = Decorrelation(limit.instead, start.spans)
        structure, found = _estimate(asked, rows, ordinary, counts.used, start, reml=reml)
    return structure, found, replace(start, u=found.u)


def _decorrelation(
    asked: Structure, positions: RowPositions, v: Array | None, errors: CovarianceSpec
) -> Decorrelation:
    """The transform that undoes the correlation, before its parameter is known."""
    correlation = _correlation(asked, positions, v)
    # Whitening mixes the rows of a group, so their scores must be summed together.
    if errors.clusters and all(
        correlation.crosses(positions.codes(name)) for name in errors.clusters
    ):
        remedy = (
            f"Cluster by `{asked.group}` or by larger units"
            if asked.group
            else "Use " + command("lm")
        )
        raise BetahatError(
            "The errors are modelled as correlated across the clusters of "
            f"{listing(errors.clusters)}, which a clustered covariance takes to be independent. "
            + remedy
            + "."
        )
    return Decorrelation(correlation, positions.spans).for_columns(positions.rows.reduce)


def _correlation(asked: Structure, positions: RowPositions, v: Array | None) -> Correlation:
    if v is not None:
        return known(v, positions.whole)
    if asked.correlation is None:
        return Independent()
    if positions.whole.n < 3:
        raise BetahatError("A correlation cannot be estimated from fewer than 3 rows. Add more.")
    if asked.correlation == "ar1":
        return autoregressive(positions, asked.group, asked.time)
    return exchangeable(positions, str(asked.group))


def _estimate(
    asked: Structure, rows: Rows, ordinary: Solution, n: int, start: Decorrelation, *, reml: bool
) -> tuple[Structure, StructureEstimate]:
    """The search under one kind of correlation, from the n rows' `ordinary` least squares."""
    if start.correlation.range is None and asked.power is None and asked.variance is None:
        return asked._replace(rho=start.correlation.rho(0)), StructureEstimate()
    if asked.variance:
        check_levels(asked.variance, rows.groups[asked.variance])
    likelihood = ProfiledLikelihood.of(ordinary, n, reml=reml)
    search = StructureSearch(rows, ordinary, likelihood, start)
    if asked.variance:
        levels = rows.groups[asked.variance]
        found = variance_by_level(search, asked.variance, levels)
        assert found.scaling is not None
        asked = asked._replace(levels=levels, scales=tuple(found.scaling.scales.tolist()))
    else:
        found = equal_variances(search) if asked.power is None else variance_by_power(search)
    rho, step = start.correlation.rho(found.u), start.correlation.step
    return asked._replace(rho=rho, step=step, power=found.power), found


def _warnings(found: StructureEstimate) -> Iterator[Note]:
    if found.means is not None and found.means.min() < 0 < found.means.max():
        yield Note(
            "means_change_sign",
            "The fitted means change sign, so the variance is a power of their size, and rows "
            "with a mean near zero may dominate the fit.",
            "Compare it with " + command("lm") + " and " + option("cov", "HC3") + ".",
        )


def _sandwich_notes(structure: Structure, errors: CovarianceSpec) -> Iterator[Note]:
    if structure.correlation and errors.kind.startswith("HC"):
        yield Note(
            "correlation_trusted",
            f"{errors.kind} errors allow for wrong variances, but not for a wrong correlation.",
            "For that, use " + option("cov", "CR2" if structure.group else "HAC") + ".",
        )
