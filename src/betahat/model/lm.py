"""Ordinary and weighted least squares."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from betahat.arrays import Array
from betahat.data.opening import Data, as_source
from betahat.errors import BetahatError, check_fraction
from betahat.formula.terms import Formula
from betahat.linalg.matrix import CrossProducts, Matrix
from betahat.linalg.solution import Solution, solve
from betahat.model.covariances.sandwich import Errors, estimate_covariance
from betahat.model.fit import Fit, Recipe
from betahat.model.frame import Census
from betahat.model.notes import degeneracies, with_warnings
from betahat.model.prepare import prepare, reading_notes
from betahat.model.rows import Batch, Rows
from betahat.wording import amount

T = TypeVar("T")
F = TypeVar("F", bound=Fit)

# Beyond these sums of squares, a variance would overflow or underflow.
_LEAST_SQUARES, _MOST_SQUARES = 1e-200, 1e200
CLASSICAL = Errors.of(None, None)


def lm(
    formula: str | Formula,
    data: Data,
    *,
    weights: str | None = None,
    subset: str | None = None,
    cov: str | None = None,
    cluster: str | list[str] | None = None,
    lags: int | None = None,
    time: str | None = None,
    level: float = 0.95,
) -> Fit:
    """Fit a linear model by least squares, minimising Σ wᵢ(yᵢ − xᵢᵀβ)².

    Args:
        formula: Such as "sales ~ TV * radio + log(price)".
        data: A file, a table, or a dict of columns. A row with a missing value is dropped.
        weights: A column or an expression such as "1/x^2". Weights are inverse variances.
        subset: A condition such as "sex == 'Male' & !is.na(age)".
        cov: "classical" (the default), "HC0" to "HC3", "CR1" (the default with `cluster`),
            "CR2" or "HAC".
        cluster: One or two columns within whose groups the errors may be correlated.
        lags: For "HAC", how many lags; by default ⌊4(n/100)^(2/9)⌋.
        time: For "HAC", the column that orders the rows.
        level: The confidence level of the table's intervals.
    """
    options = {"weights": weights, "subset": subset, "cov": cov, "cluster": cluster}
    recipe = Recipe(lm, options | {"lags": lags, "time": time, "level": level})
    errors = Errors.of(cov, cluster, lags, time)
    level = check_fraction("level", level)
    source = as_source(data)
    errors.check_source(source)
    rows = prepare(
        formula, source, weights=weights, subset=subset, groups=errors.clusters, extra=errors.extra
    )
    return with_caveats(*fit_rows(rows, errors, level=level, recipe=recipe, subset=subset))


def fit_rows(rows: Rows, errors: Errors = CLASSICAL, **fields: Any) -> tuple[Fit, list[str]]:
    """The least-squares fit to prepared rows, and the notes for `with_caveats`."""
    solution, census = least_squares(rows)
    covariance, notes = estimate_covariance(errors, rows, solution, census.used)
    weights = rows.framing.weights
    fit = Fit(
        rows.design,
        solution,
        covariance,
        census.used,
        constant_direction(rows, solution),
        "least squares" if weights is None else "weighted least squares",
        weights,
        census.log_weights,
        rows=rows,
        **fields,
    )
    return fit, [*census.notes(), *notes]


def least_squares(rows: Rows) -> tuple[Solution, Census]:
    """The solution, in one pass unless the columns are ill conditioned."""
    try:
        return _least_squares(rows)
    except MemoryError:
        k = len(rows.design.names)
        raise BetahatError(
            f"There is not enough memory for the model's {k:,} columns, which need several "
            f"matrices of {amount(8e-6 * k * k, 2)} MB. Use fewer terms or levels."
        ) from None


def _least_squares(rows: Rows) -> tuple[Solution, Census]:
    products, census = rows.reduce(cross_products)
    census.check_some_used()
    cross = products.toarray()
    for place, squares in enumerate(cross.diagonal().tolist()):
        if not _LEAST_SQUARES < squares < _MOST_SQUARES and (squares or _varies(rows, place)):
            name = (*rows.design.names, rows.design.response)[place]
            raise BetahatError(
                f"The values of `{name}` are too {'small' if squares < 1 else 'large'} to compute "
                "with. Rescale them to lie between 1e-100 and 1e100."
            )
    return solve(cross, census.used, rows.blocks, rows.shift), census


def cross_products(batch: Batch) -> tuple[CrossProducts, Census]:
    """All that a block sends back in the pass for the fit."""
    with np.errstate(over="ignore", invalid="ignore"):  # `least_squares` reports it by column
        return batch.whitened().cross(), batch.frame.census


def _varies(rows: Rows, place: int) -> bool:
    """Whether a column whose squares sum to zero has other values, going by the first rows."""
    unit = np.arange(len(rows.shift.by)) == place
    return bool(rows.first().matrix.dot(unit.astype(float)).any())


def constant_direction(rows: Rows, solution: Solution) -> Array | None:
    """The constant in the orthonormal basis, if the columns span it: shares that sum to one do."""
    if rows.design.anchor:
        return solution.direction(rows.shift.anchor)
    first = rows.first()
    if first.n and not _regress_ones(lambda measure: measure(first), rows).perfect:
        return None  # the first rows usually settle it, without a pass
    ones = _regress_ones(rows.reduce, rows)
    return solution.direction(np.append(ones.beta, 0)) if ones.perfect else None


def _regress_ones(reduce: Callable[[Callable[[Batch], Any]], Any], rows: Rows) -> Solution:
    def blocks(measure: Callable[[Matrix], T]) -> T:
        return reduce(lambda batch: measure(batch.whiten(batch.matrix.with_response(1))))

    return solve(blocks(Matrix.cross).toarray(), 1, blocks, rows.shift)


def with_caveats(fit: F, notes: list[str]) -> F:
    """Finish a new fit: give its warnings, and put them and the `notes` first among its notes."""
    record, warnings = reading_notes(fit.rows) if fit.rows else ([], [])
    object.__setattr__(fit, "caveats", (*record, *notes))
    return with_warnings(fit, warnings + degeneracies(fit))
