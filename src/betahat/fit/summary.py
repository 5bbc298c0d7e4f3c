"""A fit's printed summary."""

from __future__ import annotations

from collections.abc import Iterator

from betahat.design.weights import SAMPLING
from betahat.display import Section
from betahat.fit.estimates import Estimates
from betahat.wording import counted, listing, percent

_LONGEST_FORMULA = 400


def summary(fit: Estimates) -> Iterator[Section]:
    """What was fitted, the coefficients, and how well it fits."""
    formula = fit.formula
    if len(formula) > _LONGEST_FORMULA:
        formula = f"{formula[:_LONGEST_FORMULA].rpartition(' + ')[0]} + ..."
    how = f"{fit.method[0].upper()}{fit.method[1:]} on {counted(fit.n, 'row')}"
    if fit.subset:
        how += f" where {fit.subset}"
    if fit.frequencies:
        how += f", counted by the frequencies {fit.frequencies.label}"
    if fit.weights:
        # They may count trials, or multiply a loss that is not a square.
        unnamed = (fit.distribution or fit.link.quantile) and fit.weight_type is not SAMPLING
        how += f", with weights {fit.weights.label}" + f" ({fit.weight_type.meaning})" * (
            not unnamed
        )
    lines = [
        formula,
        how,
        f"Standard errors: {fit.covariance.description}; {percent(fit.level)} intervals",
    ]
    if fit.absorbed:
        lines.append(f"Absorbed effects: {fit.absorbed.description}")
    if references := _references(fit):
        lines.append(f"Reference levels: {listing(references, quote='')}")
    yield "\n".join(lines)
    # A warning names the terms that absorbed effects explain, which can have many columns.
    table = fit.table.filter(~fit.table["term"].is_in(fit.aliased)) if fit.absorbed else fit.table
    if table.height:
        yield table
    yield from fit.details()


def _references(fit: Estimates) -> list[str]:
    design = fit.design
    skipping = dict.fromkeys(
        variable
        for term in design.terms
        for variable, skip in zip(term.variables, term.skips, strict=True)
        if skip
    )
    return [f"{node.label} = {design.levels[node.code].labels[0]}" for node in skipping]
