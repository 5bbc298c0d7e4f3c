"""Quantile regression (Koenker and Bassett 1978)."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from betahat.arrays import Array
from betahat.covariance.covariance import Covariance
from betahat.covariance.meat import square_root
from betahat.covariance.sandwich import estimate_covariance
from betahat.covariance.scores import Scores
from betahat.covariance.widened import widened
from betahat.data.opening import Data
from betahat.design.batch import Batch, Weighting
from betahat.design.frame import RowCounts
from betahat.design.least_squares import least_squares
from betahat.design.rows import Rows
from betahat.errors import BetahatError, check_choice, check_fraction
from betahat.estimators.assembly import assemble
from betahat.estimators.limits import check_size
from betahat.estimators.quantile.density import Density, Neighbours, ResidualTally, bandwidth
from betahat.estimators.quantile.fit import (
    QuantileFit,
    QuantileFits,
    loss_rows,
)
from betahat.estimators.quantile.preprocessing import solve_quantiles
from betahat.fit.capabilities import NO_SCORES
from betahat.fit.recipe import Recipe
from betahat.fit.request import Request
from betahat.formula.terms import Formula
from betahat.linalg.lengths import RowLengths
from betahat.linalg.matrix import Matrix
from betahat.linalg.solution import Solution
from betahat.notes import Note, option
from betahat.wording import amount, counted, percent, quantile_name

_COVARIANCES = ("nid", "HC1", "CR1", "CR2", "HAC", "DK")
_NID = "from each row's density at the quantile (nid)"
_STEADIED = "from each row's density at the quantile, kept from extremes"
_ROUNDING = 1e-11
_NO_DENSITY = 1e-10
# With more rows than this between the neighbouring fits for each coefficient, the densities hold.
_AMPLE = 200
_NO_SPREAD = "the rows show no spread about the fitted quantile"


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
    several = isinstance(quantile, Iterable) and not isinstance(quantile, str)
    given: Any = quantile if several else [quantile]
    taus = sorted({check_fraction("quantile", each, 0.9) for each in given})
    if not taus:
        raise BetahatError(option("quantile") + " is empty. Give at least one, such as 0.5.")
    cov = cov and check_choice("cov", cov, _COVARIANCES)
    options: dict[str, Any] = {"weights": weights, "weight_type": weight_type, "subset": subset}
    options |= {"cluster": cluster, "lags": lags, "group": group, "time": time, "level": level}
    request = Request.of(rq, options | {"cov": "classical" if cov == "nid" else cov})
    request = request._replace(recipe=Recipe(rq, options | {"cov": cov}))
    rows = request.rows(formula, data)
    check_size("rq", len(rows.design.names))
    plain, counts = least_squares(loss_rows(rows))
    problem = _Problem(request, rows, plain, counts)
    fits = {tau: problem.fit(tau) for tau in taus}
    return _together(fits) if several else fits[taus[0]]


class _Problem(NamedTuple):
    """What the fits of all quantiles share. `plain` is the least-squares solution."""

    request: Request
    rows: Rows
    plain: Solution
    counts: RowCounts

    def fit(self, tau: float) -> QuantileFit:
        request, rows, plain, counts = self
        n, scaled = counts.used, loss_rows(rows)
        neighbours = self._neighbours(tau)
        tally: ResidualTally = scaled.blocks(neighbours.tally)
        density = Density.of(neighbours, tally, n, plain.rank)
        if density.typical and n > plain.rank > 0:
            scores, covariance, notes = self._errors(density, tally)
            fields: dict[str, Any] = {"own_scores": scores, "covariance": covariance}
            solution = scores.solution
        else:
            unknown = Covariance("nid", _NID, n - plain.rank, math.nan)
            fields = {"own_scores": NO_SCORES.because(_NO_SPREAD), "covariance": unknown}
            solution = plain.at(neighbours.thetas[:, 1], 0.0 if plain.perfect else plain.rss)
            text = f"There are no standard errors: {_NO_SPREAD}."
            notes = [Note("no_density", text, "Use more rows, or a quantile nearer the middle.")]
        recipe = Recipe(rq, {**request.recipe.options, "quantile": tau})
        return assemble(
            QuantileFit,
            request._replace(recipe=recipe),
            rows,
            solution,
            counts,
            notes=notes,
            method=f"quantile regression for the {quantile_name(tau)}",
            quantile=tau,
            loss=tally.loss,
            **fields,
        )

    def _neighbours(self, tau: float) -> Neighbours:
        n, plain = self.counts.used, self.plain
        h = bandwidth(tau, n)
        if plain.perfect or not plain.rank:
            thetas = np.column_stack([plain.theta] * 3)
        else:
            taus = tau - h, tau, tau + h
            thetas = np.column_stack(solve_quantiles(loss_rows(self.rows), plain, n, taus))
        # Rounding goes by the terms of the fitted values, since outliers can make y any size.
        terms = np.linalg.norm(plain.factor.r[:, :-1], axis=0) @ np.abs(thetas[:-1]).max(axis=1)
        level = 1e-4 * abs(plain.shift.by[-1]) * np.linalg.norm(plain.factor.r[:, 0])
        y = np.abs(loss_rows(self.rows).first().whitened().dense[-1])
        usual = np.median(y[y > 0]) if y.any() else 0
        return Neighbours(tau, h, thetas, _ROUNDING * float((terms + level) / math.sqrt(n) + usual))

    def _scores(self, density: Density, relative: Callable[[Matrix], Array]) -> Scores:
        """The scores ψᵢxᵢ, whose bread is the inverse of Σfᵢxᵢxᵢᵀ for the densities f."""
        n, neighbours = self.counts.used, density.neighbours

        def scaled(batch: Batch) -> Matrix:
            weights = batch.frame.weights
            return batch.matrix if weights is None else batch.matrix.scaled(weights)

        def of(batch: Batch) -> tuple[Matrix, Array]:
            block = scaled(batch)
            roots = np.sqrt(relative(block))
            return block.scaled(roots), density.sparsity * neighbours.signs(block) / roots

        rows = loss_rows(self.rows).transformed(Weighting(lambda batch: relative(scaled(batch))))
        variance = neighbours.tau * (1 - neighbours.tau) * density.sparsity**2
        solution = least_squares(rows)[0].at(neighbours.thetas[:, 1], n * variance)
        return Scores(rows, solution, n, of)

    def _root(self, scores: Scores) -> Array:
        """A root of τ(1 − τ)·H⁻¹XᵀXH⁻¹ for H = Σfᵢxᵢxᵢᵀ, in the basis of the scores."""
        solution = scores.solution
        return math.sqrt(solution.rss / scores.n) * (self.plain.coordinates @ solution.basis).T

    def _errors(
        self, density: Density, tally: ResidualTally
    ) -> tuple[Scores, Covariance, list[Note]]:
        (n, k), spec = (self.counts.used, self.plain.rank), self.request.errors
        customary = self.request.recipe.options["cov"] == "nid"
        between, notes = 2 * density.neighbours.h * n, list(_notes(density))
        # A spread that is measured across m rows is as steady as a variance on m/2 df.
        df = max(min(between / 2, n - k), 1)
        if spec.kind != "classical":
            scores = self._scores(density, density.steadied)
            covariance, cautions = estimate_covariance(spec, scores)
            if covariance.name != "CR2":
                covariance = replace(covariance, df=min(covariance.df, df))
            return scores, self._with_steps(covariance, density, scores), [*cautions, *notes]
        scores = self._scores(density, density.relative)
        lost = scores.solution.rank < k or self._least_density(scores) < _NO_DENSITY
        if lost:
            scores = self._scores(density, density.steadied)
        root, solution = self._root(scores), scores.solution
        usual = Covariance(
            "nid", _STEADIED if lost else _NID, n - k if customary else df, 1.0, root
        )
        if customary:
            return scores, usual, notes
        if density.step:
            return scores, self._with_steps(usual, density, scores), notes
        if lost or (between > _AMPLE * k and not tally.crossed):
            return scores, usual, notes
        steadied = self._scores(density, density.steadied)
        safer = solution.coordinates @ steadied.solution.basis @ self._root(steadied)
        if both := widened(usual, safer, solution.loadings):
            return scores, both, notes
        return steadied, replace(usual, description=_STEADIED, root=self._root(steadied)), notes

    def _least_density(self, scores: Scores) -> float:
        """The least relative density that any combination of the coefficients rests on."""
        return float(np.linalg.norm(self.plain.coordinates @ scores.solution.basis, 2) ** -2)

    def _with_steps(self, covariance: Covariance, density: Density, scores: Scores) -> Covariance:
        """Add that a tied quantile could be a step away, where the neighbouring fits differ."""
        if not density.step or covariance.root is None:
            return covariance
        basis = self.plain.basis
        leverage = RowLengths(basis, self.rows.design.dense_at)

        def measure(block: Matrix) -> Any:
            jumps = np.minimum(density.neighbours.gaps(block), density.step) / 1.96
            return block.scaled(jumps / np.sqrt(leverage(block) + 1e-300)).cross()

        jumps = basis.T @ loss_rows(self.rows).blocks(measure).toarray() @ basis
        added = scores.solution.coordinates @ basis @ square_root(jumps)
        root = square_root(covariance.root @ covariance.root.T + added @ added.T)
        description = f"{covariance.description}, allowing for ties"
        return replace(covariance, root=root, description=description)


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
