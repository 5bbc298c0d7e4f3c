"""Quantile regression (Koenker and Bassett 1978)."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from betahat.covariance.covariance import Covariance
from betahat.covariance.scores import Scores
from betahat.data.changes import in_one_call
from betahat.data.opening import Data
from betahat.design.frame import RowCounts
from betahat.design.least_squares import least_squares
from betahat.design.rows import Rows
from betahat.errors import BetahatError, check_choice, check_fraction
from betahat.estimators.assembly import assemble
from betahat.estimators.limits import check_size
from betahat.estimators.quantile.density import Density, Neighbours, ResidualTally, bandwidth
from betahat.estimators.quantile.fit import QuantileFit, QuantileFits, loss_rows
from betahat.estimators.quantile.preprocessing import solve_quantiles
from betahat.estimators.quantile.standard_errors import NID, QuantileErrors
from betahat.fit.capabilities import NO_SCORES, Unavailable
from betahat.fit.request import Request
from betahat.formula.terms import Formula
from betahat.linalg.solution import Solution
from betahat.notes import Note, option
from betahat.wording import amount, counted, percent, quantile_name

_COVARIANCES = ("nid", "HC1", "CR1", "CR2", "HAC", "DK")
_ROUNDING = 1e-11
_NO_SPREAD = "the rows show no spread about the fitted quantile"


@in_one_call
def rq(
    formula: str | Formula,
    data: Data,
    *,
    quantile: float | Sequence[float] = 0.5,
    weights: str | None = None,
    weight_type: str = "precision",
    subset: str | None = None,
    cov: str | None = None,
    cluster: str | list[str] | None = None,
    lags: int | None = None,
    group: str | None = None,
    time: str | None = None,
    level: float = 0.95,
) -> Any:
    """Fit a quantile τ of the response, minimising Σ wᵢρ(yᵢ − xᵢᵀβ) for ρ(r) = r·(τ − [r < 0]).

    The solution is exact, as `quantreg::rq`. The standard errors are those of
    `summary.rq(se = "nid")`, and the intervals allow for the densities in them being estimated.

    The arguments that are not listed here are as for `lm`.

    Args:
        quantile: τ, which gives a `QuantileFit`; or several, which give `QuantileFits`.
        weights: A column or an expression that multiplies each row's loss.
        cov: "nid" gives quantreg's intervals too, on n − k degrees of freedom. "HC1", "CR1",
            "CR2", "HAC" and "DK" are as for `lm`.
    """
    arguments = dict(locals())
    several = isinstance(quantile, Iterable) and not isinstance(quantile, str)
    given: Any = quantile if several else [quantile]
    taus = sorted({check_fraction("quantile", each, 0.9) for each in given})
    if not taus:
        raise BetahatError(option("quantile") + " is empty. Give at least one, such as 0.5.")
    cov = cov and check_choice("cov", cov, _COVARIANCES)
    request = Request.of(rq, arguments | {"cov": "classical" if cov == "nid" else cov})
    rows = request.rows(formula, data)
    check_size("rq", len(rows.design.names))
    plain, counts = least_squares(loss_rows(rows))
    fits = {
        tau: _fit(request.recording(quantile=tau, cov=cov), rows, plain, counts, tau, cov == "nid")
        for tau in taus
    }
    return _together(fits) if several else fits[taus[0]]


def _fit(
    request: Request, rows: Rows, plain: Solution, counts: RowCounts, tau: float, customary: bool
) -> QuantileFit:
    """One quantile's fit. `plain` is the least-squares solution of the `loss_rows`."""
    n, weighted = counts.used, loss_rows(rows)
    neighbours = _neighbours(weighted, plain, n, tau)
    tally: ResidualTally = weighted.blocks(neighbours.tally)
    density = Density.of(neighbours, tally, n, plain.rank)
    scores: Scores | Unavailable
    if density.typical and n > plain.rank > 0:
        errors, notes = QuantileErrors(weighted, plain, n, density), list[Note]()
        if request.errors.kind == "classical":
            scores, covariance = errors.nid(customary=customary, crossed=tally.crossed > 0)
        else:
            scores, covariance, notes = errors.sandwich(request.errors)
        solution, notes = scores.solution, [*notes, *_notes(density)]
    else:
        scores = NO_SCORES.because(_NO_SPREAD)
        covariance = Covariance("nid", NID, n - plain.rank, math.nan)
        solution = plain.at(neighbours.thetas[:, 1], 0.0 if plain.perfect else plain.rss)
        text = f"There are no standard errors: {_NO_SPREAD}."
        notes = [Note("no_density", text, "Use more rows, or a quantile nearer the middle.")]
    return assemble(
        QuantileFit,
        request,
        rows,
        solution,
        counts,
        notes=notes,
        method=f"quantile regression for the {quantile_name(tau)}",
        covariance=covariance,
        own_scores=scores,
        quantile=tau,
        loss=tally.loss,
    )


def _neighbours(rows: Rows, plain: Solution, n: int, tau: float) -> Neighbours:
    h = bandwidth(tau, n)
    if plain.perfect or not plain.rank:
        thetas = np.column_stack([plain.theta] * 3)
    else:
        thetas = np.column_stack(solve_quantiles(rows, plain, n, (tau - h, tau, tau + h)))
    # Rounding goes by the terms of the fitted values, since outliers can make y any size.
    terms = np.linalg.norm(plain.factor.r[:, :-1], axis=0) @ np.abs(thetas[:-1]).max(axis=1)
    level = 1e-4 * abs(plain.shift.by[-1]) * np.linalg.norm(plain.factor.r[:, 0])
    y = np.abs(rows.first().whitened().dense[-1])
    usual = np.median(y[y > 0]) if y.any() else 0
    return Neighbours(tau, h, thetas, _ROUNDING * float((terms + level) / math.sqrt(n) + usual))


def _notes(density: Density) -> Iterator[Note]:
    if density.step:
        yield Note(
            "tied_response",
            f"Many rows share the same values, so the fitted quantile moves in steps of about "
            f"{amount(density.step, 3)} and can hide a smaller difference.",
        )


def _together(fits: dict[float, QuantileFit]) -> QuantileFits:
    first = next(iter(fits.values()))
    tables = [
        fit.table.select(pl.lit(tau).alias("quantile"), pl.all()) for tau, fit in fits.items()
    ]
    title = (
        f"{first.formula}\nQuantile regressions on {counted(first.n, 'row')}, "
        f"with {percent(first.level)} intervals"
    )
    notes = dict.fromkeys(note for fit in fits.values() for note in fit.notes)
    return QuantileFits(title, pl.concat(tables), tuple(notes), fits)
