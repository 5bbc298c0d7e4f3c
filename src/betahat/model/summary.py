"""A fit's printed summary."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from betahat.display import Section
from betahat.wording import counted, listing, number, percent

if TYPE_CHECKING:
    from betahat.model.fit import Fit

_LONGEST_FORMULA = 400


def summary(fit: Fit) -> Iterator[Section]:
    """What was fitted, the coefficients, and how well it fits."""
    formula = fit.formula
    if len(formula) > _LONGEST_FORMULA:
        formula = f"{formula[:_LONGEST_FORMULA].rpartition(' + ')[0]} + ..."
    how = f"{fit.method[0].upper()}{fit.method[1:]} on {counted(fit.n, 'row')}"
    if fit.subset:
        how += f" where {fit.subset}"
    if fit.weights:
        how += f", with weights {fit.weights.label} (inverse variances)"
    lines = [
        formula,
        how,
        f"Standard errors: {fit.covariance.description}; {percent(fit.level)} intervals",
    ]
    if references := _references(fit):
        lines.append(f"Reference levels: {listing(references, quote='')}")
    yield "\n".join(lines)
    yield fit.table
    yield "\n".join(_quality(fit))
    if details := "\n".join(fit.details()):
        yield details


def _references(fit: Fit) -> list[str]:
    design = fit.design
    skipping = dict.fromkeys(
        variable
        for term in design.terms
        for variable, skip in zip(term.variables, term.skips, strict=True)
        if skip
    )
    return [f"{node.label} = {design.levels[node.code].labels[0]}" for node in skipping]


def _quality(fit: Fit) -> Iterator[str]:
    if not fit.df_resid:
        yield "No residual degrees of freedom"
        return
    whitened = fit.model == "gls"
    spread = "Residual scale σ =" if whitened else "Residual standard deviation"
    yield f"{spread} {number(fit.sigma)} on {fit.df_resid:,} df"
    if fit.df_model and not fit.constant_response:
        origin = "" if fit.constant is not None else ", measured from zero: there is no intercept"
        rows = " on the whitened rows" if whitened else ""
        yield f"R² {fit.r2:z.4f} (adjusted {fit.adj_r2:z.4f}){rows}{origin}"
        if fit.f_test.statistic >= 0:
            yield f"Overall {fit.f_test.summary}"
