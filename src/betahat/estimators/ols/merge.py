"""One fit from several made apart, or from a fit and more rows, without the old rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from betahat.arrays import Array
from betahat.data.levels import Levels
from betahat.data.opening import Data
from betahat.design.factors import united_levels
from betahat.design.least_squares import constant_direction, least_squares
from betahat.design.prepare import prepare
from betahat.design.weights import SAMPLING
from betahat.errors import BetahatError
from betahat.estimators.assembly import finish
from betahat.fit.fit import Fit, check_fit
from betahat.fit.support import Extent, Support
from betahat.formula.categorical import learned_alike
from betahat.formula.design import Design
from betahat.formula.functions import refuse_row_numbers
from betahat.formula.parser import parse
from betahat.formula.recoding import column_map
from betahat.linalg.factor import refactor
from betahat.linalg.shift import Shift
from betahat.linalg.solution import Solution
from betahat.notes import Advice, Note, option
from betahat.wording import listing


def add_rows(fit: Fit, data: Data, *, subset: str | None = None) -> Fit:
    """The fit to its old rows and these, which may have new levels. The old rows are not read.

    Means and knots stay as first learned, and so does the fit's `subset` unless another is given.
    """
    _check_mergeable(fit, "add_rows")
    design, weighting = fit.design, fit.weights or fit.frequencies
    if not subset and fit.subset and "row_number()" in parse(fit.subset).code:
        raise BetahatError(
            "The fit's `subset` numbers the rows of its own table. Give the new rows their own, or "
            + option("subset", "TRUE")
            + " for them all."
        )
    refuse_row_numbers(design.formula.variables)
    subset = subset or fit.subset
    rows = prepare(
        design.formula,
        data,
        weights=weighting.code if weighting else None,
        weight_type=fit.weight_type,
        subset=subset,
        extending=design,
    )
    solution, counts = least_squares(rows.counted())
    added = replace(
        fit,
        design=rows.design,
        solution=solution,
        n=counts.used,
        constant=constant_direction(rows.counted(), solution),
        log_weights=counts.log_weights,
        rows=rows,
        saved_support=None,
        subset=subset,
    )
    notes = [Note(note.code, f"Among the new rows: {note}") for note in counts.notes()]
    return finish(_merged([fit, added]), notes)


def merge(*fits: Fit) -> Fit:
    """The fit to all the rows of fits made apart. Levels are matched by their labels.

    The fits, which may be loaded ones, need the same formula, weights, means and knots, and the
    classical covariance. The result has no rows.
    """
    if len(fits) < 2:
        how = Advice("as merge(a, b)", "or one and --rows")
        raise BetahatError("Give at least two fits to merge, " + how + ".")
    for fit in fits:
        _check_mergeable(fit, "merge")
        _check_alike(fits[0], fit)
    return finish(_merged(fits))


def _check_mergeable(fit: Fit, function: str) -> None:
    check_fit(fit, function)
    if fit.absorbed:
        raise BetahatError(
            f"`{function}` cannot join absorbed effects, which each part has estimated on its own. "
            "Fit all the rows at once, from several files if need be."
        )
    if (
        not fit.least_squares
        or fit.least_squares.whitened
        or not fit.unrounded
        or not fit.covariance.classical
        or fit.weight_type is SAMPLING
    ):
        raise BetahatError(
            "Only fits by `lm` with the classical covariance can be merged or extended: any other "
            "needs the old rows' new residuals. Fit all the rows together instead."
        )


def _check_alike(a: Fit, b: Fit) -> None:
    alike = (a.weights, a.frequencies) == (b.weights, b.frequencies)
    if a.design.formula[:4] != b.design.formula[:4] or not alike:
        raise BetahatError(
            f"Fits to merge need the same formula and weights, unlike `{a.formula}` and "
            f"`{b.formula}`{'' if alike else ', whose weights differ'}."
        )
    learned = a.design.learned.items()
    if unlike := [code for code, v in learned if not learned_alike(v, b.design.learned.get(code))]:
        raise BetahatError(
            f"{listing(unlike)} learned other knots or scalings in each fit. Fix them in the "
            "formula (`knots=` with `Boundary.knots=`, or `raw=TRUE`), or use `add_rows`."
        )


def _merged(fits: Sequence[Fit]) -> Fit:
    first = fits[0]
    design = _united_design([fit.design for fit in fits])
    maps = [column_map(fit.design, design) for fit in fits]
    by = np.zeros(len(design.names) + 1)
    if design.anchor:
        by[design.dense_at] = (first.solution.shift.by @ maps[0])[design.dense_at]
        by[: design.anchor.stop] = 0
    elif all(fit.constant is not None for fit in fits):
        raise BetahatError("These fits only imply an intercept. To merge them, write it out.")
    # Subtracting the shifts before they meet a factor keeps a large offset from costing digits.
    parts = [
        fit.solution.factor.r @ (to + np.outer(old.anchor, old.by @ to - by))
        for fit, to, old in zip(fits, maps, (fit.solution.shift for fit in fits), strict=True)
    ]
    shift = Shift.of(by, design.anchor)
    solution = Solution.of(refactor(np.vstack(parts), shift), shift)
    n = sum(fit.n for fit in fits)
    df = n - solution.rank
    return replace(
        first,
        design=design,
        solution=solution,
        covariance=replace(
            first.covariance, df=df, scale=(solution.rss / df) ** 0.5 if df else np.nan
        ),
        n=n,
        constant=solution.direction(shift.anchor) if design.anchor else None,
        log_weights=sum(fit.log_weights for fit in fits),
        subset=first.subset if len({fit.subset for fit in fits}) == 1 else None,
        rows=None,
        recipe=None,
        saved_support=_merged_support(fits, [part @ solution.basis for part in parts]),
    )


def _united_design(designs: Sequence[Design]) -> Design:
    first = designs[0]
    for name, kind in first.kinds.items():
        kinds = {design.kinds.get(name, kind) for design in designs}
        if len(kinds) > 1 and kinds != {"number", "boolean"}:
            raise BetahatError(f"`{name}` holds {listing(sorted(kinds))} values. Store it alike.")
    levels: dict[str, Levels] = {
        variable.code: united_levels(variable, [d.levels[variable.code] for d in designs])
        for variable in first.formula.variables
        if variable.code in first.levels
    }
    return Design(first.formula, first.kinds, first.learned, levels)


def _merged_support(fits: Sequence[Fit], in_basis: Sequence[Array]) -> Support:
    """Ranges and means are exact, the largest leverage is an upper bound, and smearing is lost."""
    extents = {}
    for name in {name for fit in fits for name in fit.support.extents}:
        parts = [(fit.n, *fit.support.extents[name]) for fit in fits if name in fit.support.extents]
        n, low, high, means, sds = np.nan_to_num(parts).T
        mean = float(np.average(means, weights=n))
        squares = (n - 1) @ sds**2 + n @ (means - mean) ** 2
        sd = float(np.sqrt(squares / max(n.sum() - 1, 1)))
        extents[name] = Extent(float(low.min()), float(high.max()), mean, sd)
    leverage = max(
        (fit.support.leverage or 1) * float(np.linalg.norm(part, 2)) ** 2
        for fit, part in zip(fits, in_basis, strict=True)
    )
    return Support(
        dict(sorted(extents.items())), leverage, (np.nan,) * len(fits[0].support.smearing)
    )
