"""One model, fitted to each of a column's two groups and compared between them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from betahat.errors import BetahatError
from betahat.fit.fit import Fit
from betahat.formula.syntax import quote_name
from betahat.inference.chow import compare_groups
from betahat.inference.marginal.axes import count_levels
from betahat.notes import option
from betahat.results import Test
from betahat.wording import listing


def compare_by(fit: Fit, by: str, terms: Sequence[str] | None) -> Test:
    """`compare_groups` for the two levels that the column `by` has on the fit's rows."""
    rows = fit.require_rows("Comparing groups").reading([by])
    if len(levels := count_levels(rows, by)) != 2:
        found = f" needs two groups, and `{by}` has {listing(levels.labels, most=5)}. "
        raise BetahatError(option("by") + found + "Choose two with " + option("subset") + ".")
    within = f"({rows.frame_spec.subset.code}) & " if rows.frame_spec.subset else ""
    a, b = (fit.update(subset=f"{within}{quote_name(by)} == {v!r}") for v in levels.values)
    dependence = fit.dependence
    for unit in dependence.units if dependence.modelled else dependence.clusters:
        first, second, both = (_count(each, unit) for each in (a, b, fit))
        if first + second > both:
            raise BetahatError(
                f"The groups of `{by}` share levels of `{unit}`, so they are not independent. Fit "
                f"one model in which `{by}` interacts with the terms, and test those interactions."
            )
    result = compare_groups(a, b, terms=terms, level=fit.level)
    return replace(result, title=f"{by}: {' against '.join(levels.labels)}\n{result.title}")


def _count(fit: Fit, column: str) -> int:
    return len(count_levels(fit.require_rows("Comparing groups").reading([column]), column))
