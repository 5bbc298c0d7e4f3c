"""Analysis of deviance: each term's likelihood-ratio test, as car's `Anova` gives for a GLM."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

import numpy as np

from betahat.fit.capabilities import require
from betahat.fit.fit import Fit
from betahat.inference.coding import sum_to_zero
from betahat.results import Test, f_test


def by_deviance(fit: Fit) -> bool:
    """Whether its terms are tested by refitting. A sandwich, or the lack of rows, leaves Wald's."""
    deviance = fit.deviance_tests
    return bool(deviance and deviance.rise and fit.covariance.classical)


def term_tests(fit: Fit, kind: int) -> Iterator[Test | None]:
    """Each term's test; None where leaving it out would bring back a column that is aliased."""
    deviance = require(fit.deviance_tests, "`anova`")
    refit, terms, free = require(deviance.rise, "`anova`"), fit.design.terms, deviance.free
    k = sum_to_zero(fit.design) if kind == 3 else None
    constraints = np.eye(len(free), len(free) + 1) if k is None else np.pad(k, ((0, 0), (0, 1)))
    shared = np.zeros(len(free), bool)
    if fit.aliased and kind == 2:
        shared = free & ~fit.constrain(np.eye(len(free))).estimable

    @cache
    def rise(columns: frozenset[int]) -> float:
        return refit(constraints[sorted(columns)]) if columns else 0.0

    for place, term in enumerate(terms):
        later = terms[place + 1 :] if kind == 1 else ()
        above = [t for t in terms if {*term.variables} < {*t.variables}] if kind == 2 else later
        without = [column for other in above for column in other.columns]
        both = [*term.columns, *without]
        if shared[both].any() and not np.delete(free, both).all():
            yield None
            continue
        ours, theirs = (frozenset(j for j in part if free[j]) for part in (both, without))
        if df := len(ours) - len(theirs):
            statistic = max(rise(ours) - rise(theirs), 0.0) / df / deviance.dispersion
            yield f_test(term.name, statistic, df, deviance.df)
        else:
            yield None
