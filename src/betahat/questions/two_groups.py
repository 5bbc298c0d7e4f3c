"""One model, fitted to each of a column's two groups and compared between them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from betahat.design.prepare import prepare
from betahat.errors import BetahatError
from betahat.fit.fit import Fit
from betahat.formula.syntax import quote_name
from betahat.inference.chow import compare_groups
from betahat.notes import option
from betahat.results import Test
from betahat.wording import listing


def compare_by(fit: Fit, by: str, subset: str | None, terms: Sequence[str] | None) -> Test:
    """`compare_groups` for the two levels that the column `by` has within the `subset`."""
    source = fit.require_rows("Comparing groups").source
    rows = prepare(fit.design.formula, source, subset=subset, groups=[by])
    if len(levels := rows.groups[by]) != 2:
        found = f" needs two groups, and `{by}` has {listing(levels.labels, most=5)}. "
        raise BetahatError(option("by") + found + "Choose two with " + option("subset") + ".")
    within = f"({rows.frame_spec.subset.code}) & " if rows.frame_spec.subset else ""
    a, b = (fit.update(subset=f"{within}{quote_name(by)} == {v!r}") for v in levels.values)
    result = compare_groups(a, b, terms=terms, level=fit.level)
    return replace(result, title=f"{by}: {' against '.join(levels.labels)}\n{result.title}")
