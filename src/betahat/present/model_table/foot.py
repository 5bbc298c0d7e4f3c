"""The rows beneath a table's coefficients: what else each fit has, and how well it fits."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from betahat.data.source import as_names
from betahat.display.table import Entry, Row
from betahat.errors import check_choice
from betahat.fit.fit import Fit
from betahat.present.model_table.coefficients import CoefficientRows
from betahat.wording import number

_STATISTICS: dict[str, tuple[str, Callable[[float], str]]] = {
    "n": ("Observations", "{:,}".format),
    "r2": ("R²", "{:.3f}".format),
    "adj_r2": ("Adjusted R²", "{:z.3f}".format),
    "within_r2": ("Within R²", "{:.3f}".format),
    "first_stage_f": ("First-stage F", "{:.1f}".format),
    "sigma": ("Residual SD", lambda sigma: number(sigma, 3)),
    "deviance": ("Deviance", "{:,.1f}".format),
    "dispersion": ("Dispersion", lambda dispersion: number(dispersion, 3)),
    "theta": ("θ", lambda theta: number(theta, 3)),
    "loglik": ("Log-likelihood", "{:.1f}".format),
    "aic": ("AIC", "{:.1f}".format),
    "bic": ("BIC", "{:.1f}".format),
}
# The default rows: these where some fit has them, and for a fit with a deviance also the AIC.
_USUAL = ("r2", "adj_r2", "within_r2", "first_stage_f", "sigma", "deviance", "theta")
# Terms that were left out of the table get a row each, up to this many.
MOST_UNLISTED = 8


def measures(fits: Sequence[Fit], names: str | Sequence[str] | None) -> dict[str, list[float]]:
    """Each fit's value of the statistics named, or of the usual ones; NaN where it has none."""

    def of_each(name: str) -> list[float]:
        return [fit.n if name == "n" else float(fit.statistics.get(name, math.nan)) for fit in fits]

    if names is None:
        usual = ["n", *_USUAL, *["aic"] * any(fit.deviance_tests for fit in fits)]
        names = [name for name in usual if any(map(math.isfinite, of_each(name)))]
    wanted = (check_choice("statistics", name, _STATISTICS) for name in as_names(names))
    return {name: of_each(name) for name in wanted}


def foot_rows(
    fits: Sequence[Fit], matched: CoefficientRows, statistics: Mapping[str, Sequence[float]]
) -> Iterator[Row]:
    """Which fits have the terms that are not shown, then the statistics and unusual settings."""

    def included(name: str, ending: str, by_fit: Sequence[bool]) -> Row:
        cells = (Entry("yes" if each else "no") for each in by_fit)
        return [Entry(matched.labels.get(name, name) + ending), *cells]

    for term in matched.hidden if len(matched.hidden) <= MOST_UNLISTED else ():
        yield included(term.name, " (the rest)" * term.partly, term.included)
    absorbed = [[effect.label for effect in fit.design.formula.absorbed] for fit in fits]
    for name in dict.fromkeys(name for own in absorbed for name in own):
        yield included(name, " fixed effects", [name in own for own in absorbed])
    for name, values in statistics.items():
        label, spell = _STATISTICS[name]
        cells = (Entry(spell(v), (v,)) if math.isfinite(v) else Entry() for v in values)
        yield [Entry(label), *cells]
    settings = (
        ("Method", "OLS", [fit.abbreviation for fit in fits]),
        ("Weights", "", [w.label if (w := fit.frequencies or fit.weights) else "" for fit in fits]),
        ("Rows", "all", [fit.subset or "all" for fit in fits]),
        ("Standard errors", "classical", [fit.covariance.name for fit in fits]),
    )
    for label, usual, texts in settings:
        if set(texts) != {usual}:
            yield [Entry(label), *map(Entry, texts)]
