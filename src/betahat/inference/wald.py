"""What every Wald test shares: independent constraints, then orthonormal directions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from scipy.linalg import solve_triangular

from betahat.arrays import Array
from betahat.covariance.covariance import Covariance
from betahat.errors import BetahatError
from betahat.fit.combination import Combinations
from betahat.fit.fit import Fit
from betahat.notes import Note, option
from betahat.results import Test, f_test
from betahat.wording import counted, listing

# An entry that elimination leaves this small, beside the terms that made it, is zero. The bound
# grows with the square of the steps that changed its row, as rounding error can.
_CANCELLED = 1e-13
_ON_EVERY_TEST = ("searched", "separation", "overdispersion", "clipped_covariance")


class Departure(NamedTuple):
    """How far the estimates lie from a hypothesis: the arguments of `Covariance.wald`.

    Attributes:
        directions: Orthonormal loadings, one to a row.
        gaps: The distance along each. Their sum of squares is the hypothesis's.
    """

    directions: Array
    gaps: Array

    @classmethod
    def of(cls, loadings: Array, estimate: Array) -> Departure:
        """From independent functions that should be zero. The first k span the first k rows."""
        q, r = np.linalg.qr(loadings.T)
        return cls(q.T, solve_triangular(r, estimate, trans="T", check_finite=False))


def echelon(rows: Array, weights: Array, tolerance: float = _CANCELLED) -> Array:
    """[K m] after Gaussian elimination. A row of K that follows from earlier ones becomes zero.

    Pivots are chosen by |Kᵢⱼ|·weightⱼ, and cancellation is judged entry by entry, so the result
    depends on the units of neither the rows nor the columns.
    """
    rows, sizes, steps = rows.copy(), np.abs(rows), np.ones(len(rows))
    for place, row in enumerate(rows):
        row[np.abs(row) <= tolerance * steps[place] ** 2 * sizes[place]] = 0
        pivot = int((np.abs(row[:-1]) * weights).argmax())
        if not (row[pivot] and weights[pivot]):
            row[:-1] = 0
            continue
        row /= row[pivot]
        later = place + 1 + np.flatnonzero(rows[place + 1 :, pivot])
        change = np.outer(rows[later, pivot], row)
        rows[later] -= change
        sizes[later] += np.abs(change)
        steps[later] += 1
    return rows


def coefficient_lengths(fit: Fit) -> Array:
    """The length of each coefficient's loadings, which carries its units; 0 if it is aliased."""
    coefficients = fit.coefficients
    return np.asarray(np.linalg.norm(coefficients.loadings, axis=1) * coefficients.estimable)


def recentred(fit: Fit, rows: Array) -> Array:
    """Independent constraints [K m], recombined so that their loadings are far from parallel.

    Beside a column with a large offset, the intercept and the slope are almost one function.
    Elimination in the shifted columns separates them exactly, which no later step could.
    """
    if len(rows) == 1 or not rows[:, fit.design.anchor].any() or not fit.factor:
        return rows
    shift, weights = fit.solution.shift, np.linalg.norm(fit.solution.basis[:-1], axis=1)
    return shift.unshifted(echelon(shift.rows(rows), weights, tolerance=0))


def subset_of(functions: Combinations, places: Iterable[int]) -> Combinations:
    """The functions at these places."""
    estimate, loadings, estimable, covariance = functions
    chosen = list(places)
    return Combinations(estimate[chosen], loadings[chosen], estimable[chosen], covariance)


def unit_rows(fit: Fit, places: Sequence[int]) -> Array:
    """[K m] for the constraints that some coefficients are zero."""
    return np.equal.outer(places, np.arange(len(fit.design.names) + 1)).astype(float)


def wald(covariance: Covariance, departure: Departure) -> tuple[float, float]:
    """The F statistic and its denominator's degrees of freedom, or an error that says why not."""
    if not covariance.df:
        raise BetahatError(
            "The fit has no residual degrees of freedom, so nothing can be tested. "
            "Use more rows or fewer terms."
        )
    statistic, df_denom = covariance.wald(*departure)
    if not math.isnan(statistic) and not math.isnan(df_denom):
        return statistic, df_denom
    if covariance.classical or not covariance.spread(departure.directions).any():
        raise BetahatError("The fit is perfect, so there is no error to test against.")
    if covariance.rests_on_undefined(departure.directions).any():
        raise BetahatError(
            f"This rests on a single row or cluster, whose variance {covariance.name} cannot "
            "estimate. Merge rare levels, or leave their coefficients out of the test."
        )
    raise BetahatError(
        f"{covariance.name} cannot support {counted(len(departure.gaps), 'constraint')} at once: "
        "there are too few clusters or blocks of time, or a coefficient rests on a single row. "
        "Test fewer at a time, or use more data."
    )


def joint_test(title: str, functions: Combinations, **rest: Any) -> Test:
    """The Wald test that some independent functions of the coefficients are all zero."""
    departure = Departure.of(functions.loadings, functions.estimate)
    statistic, df_denom = wald(functions.covariance, departure)
    return f_test(title, statistic, len(departure.gaps), df_denom, **rest)


def under(covariance: Covariance) -> str:
    """The end of a title, which names the covariance unless it is the classical one."""
    return "" if covariance.classical else f"\nStandard errors: {covariance.description}"


def not_estimable(fit: Fit, what: str) -> BetahatError:
    if fit.infinite and not fit.aliased:
        return BetahatError(
            f"There is no Wald test or interval for `{what}`, because separation leaves "
            f"{listing(fit.infinite, most=5)} without a finite estimate. Use `anova` on a fit with "
            + option("cov", "classical")
            + ", or fit with "
            + option("method", "firth")
            + "."
        )
    return BetahatError(
        f"The data cannot estimate `{what}`: the answer would depend on which aliased column was "
        f"dropped (here {listing(fit.aliased, most=5)}). Remove the redundant columns from the "
        "formula, or test whole terms with `anova`."
    )


def unmeasured_level(fit: Fit, table: pl.DataFrame) -> list[Note]:
    """A note, if estimates have no standard error because absorbed effects fit the periods."""
    lacking = table["estimate"].is_finite() & table["std_error"].is_nan()
    if not (fit.absorbed and fit.dependence.serial and lacking.any()):
        return []
    text = (
        "Some estimates have no interval: they depend on the intercept, whose error "
        "cannot be measured once the absorbed effects fit each period's mean."
    )
    remedy = "Differences have intervals under " + option("scale", "model") + "."
    return [Note("unmeasured_level", text, remedy)]


def caveats(fit: Fit) -> tuple[Note, ...]:
    """Notes that bear on every test of a fit."""
    notes = [note for note in fit.caveats if note.code in _ON_EVERY_TEST]
    if fit.df_resid and fit.perfect:
        text = "The fit is perfect, so its tests and intervals reflect only rounding."
        notes.append(Note("perfect_fit", text))
    return tuple(notes)
