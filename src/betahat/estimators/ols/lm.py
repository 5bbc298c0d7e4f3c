"""Ordinary and weighted least squares."""

from __future__ import annotations

from collections.abc import Sequence

from betahat.data.changes import in_one_call
from betahat.data.opening import Data
from betahat.design.demeaning import demeaned, within_least_squares
from betahat.design.rows import Rows
from betahat.design.singletons import informative
from betahat.estimators.assembly import assemble
from betahat.estimators.ols.fit import LeastSquaresFit
from betahat.fit.request import Request
from betahat.formula.terms import Formula
from betahat.notes import Note


@in_one_call
def lm(
    formula: str | Formula,
    data: Data,
    *,
    weights: str | None = None,
    weight_type: str = "precision",
    subset: str | None = None,
    cov: str | None = None,
    cluster: str | list[str] | None = None,
    lags: int | None = None,
    group: str | None = None,
    time: str | None = None,
    level: float = 0.95,
) -> LeastSquaresFit:
    """Fit a linear model by least squares, minimising Σ wᵢ(yᵢ − xᵢᵀβ)².

    Args:
        formula: Such as "sales ~ TV * radio + log(price)". Fixed effects after a bar are absorbed:
            "y ~ x | firm + year".
        data: A file, a table, or a dict of columns. A row with a missing value is dropped.
        weights: A column or an expression such as "1/x^2".
        weight_type: "precision" for inverse variances; "frequency" for counts, as if each row were
            repeated; or "sampling" for survey weights, whose default covariance is HC1.
        subset: A condition such as "sex == 'Male' & !is.na(age)".
        cov: "classical" (the default), "HC0" to "HC3", "CR1", "CR2", "HAC" or "DK". With
            `cluster` the default is CR1, or CR2 if few clusters carry a coefficient.
        cluster: One or two columns within whose groups the errors may be correlated.
        lags: For "HAC" or "DK", how many lags; by default ⌊4(n/100)^(2/9)⌋, or ⌊T^¼⌋ in a panel.
        group: In a panel, the column that names each series. Lags and "HAC" work within it.
        time: The column of times, for `lag`, `lead` and `diff`, and for "HAC" or "DK".
        level: The confidence level of the table's intervals.
    """
    request = Request.of(lm, locals())
    rows, effects, notes = informative(request.rows(formula, data, absorbs=True).counted())
    return fit_rows(request, demeaned(rows, effects), notes)


def fit_rows(request: Request, rows: Rows, notes: Sequence[Note] = ()) -> LeastSquaresFit:
    """The least-squares fit to prepared rows."""
    rows = rows.counted()
    method = "weighted least squares" if rows.frame_spec.weights else "least squares"
    solved = within_least_squares(rows)
    return assemble(LeastSquaresFit, request, rows, *solved, method=method, notes=notes)
