"""Regression that resists outliers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from betahat.arrays import Array
from betahat.covariance.covariance import Covariance
from betahat.covariance.sandwich import estimate_covariance
from betahat.covariance.scores import Scores
from betahat.covariance.widened import widened
from betahat.data.changes import in_one_call
from betahat.data.opening import Data
from betahat.design.batch import Batch, Weighting
from betahat.design.least_squares import least_squares
from betahat.design.rows import Rows
from betahat.design.weights import SAMPLING
from betahat.errors import BetahatError, check_choice
from betahat.estimators.assembly import assemble
from betahat.estimators.limits import check_size
from betahat.estimators.resistant.fit import METHODS, ResistantFit
from betahat.fit.capabilities import NO_SCORES
from betahat.fit.request import Request
from betahat.formula.terms import Formula
from betahat.linalg.matrix import Matrix
from betahat.linalg.resistant import ResistantEstimate, resistant_fit
from betahat.linalg.solution import Solution
from betahat.notes import Note, command, option

_VANISHING = 1e-30
_EXACT = "most rows lie exactly on the fit"
_COUNTED = "classical, from the rows that count"


@in_one_call
def rlm(
    formula: str | Formula,
    data: Data,
    *,
    method: str = "MM",
    weights: str | None = None,
    weight_type: str = "precision",
    subset: str | None = None,
    cov: str | None = None,
    cluster: str | list[str] | None = None,
    lags: int | None = None,
    group: str | None = None,
    time: str | None = None,
    level: float = 0.95,
) -> ResistantFit:
    """Fit a linear model that gives outlying rows little or no weight, as `MASS::rlm`.

    Both methods lose only 5% of the efficiency of least squares when the errors are normal.

    The arguments that are not listed here are as for `lm`.

    Args:
        weight_type: "precision" or "frequency", as for `lm`.
        method: "MM" (Yohai 1987) withstands outliers in up to half of the rows, wherever they
            lie. "huber" limits the pull of a wild response, but not that of a wild predictor.
        cov: As for `lm`. By default the standard errors are those of MASS, and the intervals
            allow for the rows that were discounted. "classical" gives MASS's intervals too.
    """
    method = check_choice("method", method, METHODS)
    request = Request.of(rlm, locals())
    if request.weight_type is SAMPLING:
        raise BetahatError(
            "A resistant fit takes no sampling weights. For the median, which also resists "
            "outliers, use " + command("rq") + "."
        )
    rows = request.rows(formula, data)
    rows.source.require_memory("`rlm`")
    check_size("rlm", len(rows.design.names), rows.source.height or 0)
    plain, counts = least_squares(rows)
    with rows.between_passes():
        block = rows.gather(Batch.whitened)
        found = resistant_fit(block, plain, method)
    n, u, notes = counts.used, found.standardized(block), list[Note]()
    if not found.scale or not plain.rank:
        solution = plain.at(found.theta, 0.0 if plain.perfect else plain.rss)
        unknown = Covariance("classical", "classical", n - plain.rank, math.nan)
        fields = {"own_scores": NO_SCORES.because(_EXACT), "covariance": unknown}
    else:
        if request.errors.kind == "classical":
            scores, covariance = _classical(rows, plain, found, u, customary=cov is not None)
        else:
            scores = _local_scores(rows, found, u)
            covariance, notes = estimate_covariance(request.errors, scores)
        solution, fields = scores.solution, {"own_scores": scores, "covariance": covariance}
    return assemble(
        ResistantFit,
        request,
        rows,
        solution,
        counts,
        notes=notes,
        warnings=_warnings(found, plain, n),
        method=METHODS[method],
        estimator=method,
        sigma=found.scale,
        noise=found.noise,
        **fields,
    )


def _standardized(found: ResistantEstimate, batch: Batch) -> Array:
    """The residuals over the scale, whatever further weights the batch has been given."""
    return found.standardized(batch._replace(transforms=()).whitened())


def _error_scale(found: ResistantEstimate, u: Array, k: int) -> float:
    """Huber's (1981) σ for the covariance σ²(XᵀX)⁻¹, with his correction for small samples."""
    n, slopes, pulls = len(u), found.psi.slopes(u), u * found.psi.weights(u)
    correction = 1 + k * slopes.var(ddof=1) / (n * slopes.mean() ** 2)
    return float(found.scale * math.sqrt(pulls @ pulls / (n - k)) * correction / slopes.mean())


def _classical(
    rows: Rows, plain: Solution, found: ResistantEstimate, u: Array, *, customary: bool
) -> tuple[Scores, Covariance]:
    """The errors if the residuals' distribution is the same in every row."""
    n, k, psi = len(u), plain.rank, found.psi
    sigma, slope = _error_scale(found, u, k), psi.slopes(u).mean()
    mean_weight = psi.weights(u).mean()

    def pulls(batch: Batch) -> Array:
        u = _standardized(found, batch)
        return np.asarray(found.scale * u * psi.weights(u) / slope)

    def counted(batch: Batch) -> Array:
        return np.maximum(psi.weights(_standardized(found, batch)) / mean_weight, _VANISHING)

    solution = plain.at(found.theta, (n - k) * sigma**2)
    scores = Scores(rows, solution, n, lambda batch: (batch.whitened(), pulls(batch)))
    if customary:
        return scores, Covariance("classical", "classical", n - k, sigma)
    # This σ varies more than a standard deviation does. Half the df restore the coverage.
    usual = Covariance("classical", "classical", max((n - k) / 2, 1), sigma)
    # XᵀX credits a discounted row with all its leverage, though it tells the fit nothing.
    discounted = rows.transformed(Weighting(counted))
    weighted = least_squares(discounted)[0].at(found.theta, solution.rss)
    if both := widened(usual, sigma * plain.coordinates @ weighted.basis, plain.loadings):
        return scores, both

    def of(batch: Batch) -> tuple[Matrix, Array]:
        return batch.whitened(), pulls(batch) / np.sqrt(counted(batch))

    return Scores(discounted, weighted, n, of), replace(usual, description=_COUNTED)


def _local_scores(rows: Rows, found: ResistantEstimate, u: Array) -> Scores:
    """The scores ψᵢxᵢ, with the bread from Σψ′ᵢxᵢxᵢᵀ. Negative ψ′ are shared among the others."""
    psi, slopes = found.psi, found.psi.slopes(u)
    share = slopes.sum() / np.maximum(slopes, 0).sum()

    def curvature(u: Array) -> Array:
        return np.maximum(share * psi.slopes(u), 1e-3 * psi.weights(u) + _VANISHING)

    def of(batch: Batch) -> tuple[Matrix, Array]:
        u = _standardized(found, batch)
        return batch.whitened(), found.scale * u * psi.weights(u) / np.sqrt(curvature(u))

    weighted = rows.transformed(Weighting(lambda batch: curvature(_standardized(found, batch))))
    solution = least_squares(weighted)[0].at(found.theta, len(u) * found.scale**2)
    return Scores(weighted, solution, len(u), of)


def _warnings(found: ResistantEstimate, plain: Solution, n: int) -> Iterator[Note]:
    if not found.converged:
        yield Note(
            "not_converged",
            "The estimates had not converged at the last iteration.",
            "Try fewer terms, or the other " + option("method") + ".",
        )
    if not found.scale and not plain.perfect and n > plain.rank:
        glm = command("glm")
        yield Note(
            "exact_majority",
            f"There are no standard errors: {_EXACT}, and the others count for nothing.",
            "For a count or a yes-or-no response, use " + glm + ".",
        )
