"""Each term's part of R², averaged over orders of entry (Lindeman, Merenda and Gold 1980)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from betahat.arrays import Array, Mask
from betahat.errors import BetahatError, check_count
from betahat.fit.capabilities import require
from betahat.fit.fit import Fit, check_fit
from betahat.linalg.factor import refactor
from betahat.linalg.shift import Shift
from betahat.notes import Advice, Note
from betahat.results import Titled
from betahat.wording import number

MOST_EXACT_TERMS = 20
MOST_SAMPLED_COLUMNS = 1000
_MOST_CELLS = 2**25
_DEPENDENT = 1e-9
_SWEEPS = 200


@dataclass(frozen=True, eq=False, repr=False)
class Importance(Titled):
    """The table `term, share`, whose shares add up to `r2`.

    Attributes:
        orders: How many orders were sampled, which adds a `std_error`; None if all were taken.
    """

    r2: float
    orders: int | None


def importance(fit: Fit, *, seed: int = 0) -> Importance:
    """Share R² among the terms: what each adds, averaged over every order in which they can enter.

    This is the LMG measure. An interaction enters only after the terms that it contains. It is
    read off the fit's factor, exactly for up to 20 terms and from sampled orders beyond.

    Args:
        fit: A least-squares fit.
        seed: The seed for sampled orders.
    """
    check_fit(fit, "importance")
    if not (squares := fit.least_squares):
        instead = "Compare the terms with `anova`" + Advice(
            ", or with standardised `intervals`.", "."
        )
        squares = require(squares.because(squares.reason, instead), "`importance`")
    require(fit.unrounded, "`importance`")
    if not fit.df_model or fit.constant_response:
        raise BetahatError("Nothing is explained here: the model or the response is a constant.")
    terms, spans = fit.design.terms, _spans(fit)
    y = fit.explained / np.sqrt(fit.explained @ fit.explained + fit.solution.rss)
    sets = [set(term.variables) for term in terms]
    before = np.array([[lower < higher for lower in sets] for higher in sets])
    widest = np.argsort([-span.shape[1] for span in spans], kind="stable")
    table, orders, notes = pl.DataFrame({"term": [term.name for term in terms]}), None, []
    if _is_small([spans[j].shape[1] for j in widest]):
        shares = _averaged(_every_r2([spans[j] for j in widest], y), before[np.ix_(widest, widest)])
        table = table.with_columns(share=shares[np.argsort(widest)])
    else:
        gains = _sampled(spans, y, before, np.random.default_rng(check_count("seed", seed, 0)))
        orders, errors = len(gains), gains.std(axis=0, ddof=1) / np.sqrt(len(gains))
        table = table.with_columns(share=gains.mean(axis=0), std_error=errors)
        text = f"There are too many orders of entry to try all, so {orders:,} were sampled. "
        text += f"A share's standard error is at most {number(errors.max(), 2)}."
        notes.append(Note("sampled_orders", text))
    if squares.whitened and not squares.demeaned:
        notes.append(Note("whitened", "The shares are those of the decorrelated rows."))
    title = (
        f"Each term's part in explaining {fit.design.response}, averaged over orders of entry\n"
        f"The shares add up to {'the within ' if squares.demeaned else ''}R² = {y @ y:.4f}"
    )
    return Importance(title, table, tuple(notes), float(y @ y), orders)


def _spans(fit: Fit) -> list[Array]:
    """An orthonormal basis for each term's columns, less their means."""
    columns = fit.solution.coordinates[:, :-1]
    lengths = np.linalg.norm(columns, axis=0)
    if fit.constant is not None:
        columns = columns - np.outer(fit.constant, fit.constant @ columns)
    columns = columns / np.where(lengths, lengths, 1)
    return [_orthonormal(columns[:, term.columns]) for term in fit.design.terms]


def _orthonormal(columns: Array) -> Array:
    """A basis for the columns of each of a stack of matrices, with zeros for dependent ones."""
    if columns.shape[-1] == 1:
        lengths = np.linalg.norm(columns, axis=-2, keepdims=True)
        return np.asarray(columns / np.where(lengths > _DEPENDENT, lengths, np.inf))
    basis, lengths, _ = np.linalg.svd(columns, full_matrices=False)
    return np.asarray(basis * (lengths > _DEPENDENT)[..., None, :])


def _is_small(widths: Sequence[int]) -> bool:
    """Whether `_every_r2` can hold all the subsets of terms so wide."""
    cells = (2**j * sum(widths[j:]) ** 2 for j in range(len(widths)))
    return len(widths) <= MOST_EXACT_TERMS and max(cells) <= _MOST_CELLS


def _every_r2(spans: Sequence[Array], y: Array) -> Array:
    """R² for each subset of the terms. Bit j of a subset's place says whether it has term j.

    Each term doubles a stack that holds what the subsets so far leave of the later columns and y.
    """
    stack = np.column_stack([*spans, y])[None]
    for span in spans:
        if stack.shape[1] > 2 * stack.shape[2]:
            stack = np.asarray(np.linalg.qr(stack, mode="r"))
        basis, later = _orthonormal(stack[..., : span.shape[1]]), stack[..., span.shape[1] :]
        stack = np.concatenate([later, later - basis @ (basis.mT @ later)])
    return np.asarray(y @ y - (stack**2).sum(axis=(1, 2)))


def _averaged(r2: Array, before: Mask) -> Array:
    """Each term's gain in R² over every subset, weighted by the orders that pass through both."""
    count, subsets = len(before), np.arange(len(r2))
    bits = 1 << np.arange(count)
    steps = list(zip(bits, before @ bits, strict=True))
    layers = [subsets[np.bitwise_count(subsets) == size] for size in range(count)]
    into, onward, shares = np.zeros(len(r2)), np.zeros(len(r2)), np.zeros(count)
    into[0] = onward[-1] = 1
    for layer in layers:
        for bit, needed in steps:
            start = layer[layer & (bit | needed) == needed]
            into[start | bit] += into[start]
    for layer in reversed(layers):
        for j, (bit, needed) in enumerate(steps):
            start = layer[layer & (bit | needed) == needed]
            onward[start] += onward[start | bit]
            shares[j] += (into[start] * onward[start | bit]) @ (r2[start | bit] - r2[start])
    return np.asarray(np.maximum(shares / into[-1], 0))


def _sampled(spans: Sequence[Array], y: Array, before: Mask, rng: np.random.Generator) -> Array:
    """Each term's gain in R² (columns) in some random orders."""
    owners = np.repeat(np.arange(len(spans)), [span.shape[1] for span in spans])
    if (width := len(owners)) > MOST_SAMPLED_COLUMNS:
        raise BetahatError(
            f"With so many terms, `importance` takes at most {MOST_SAMPLED_COLUMNS:,} columns, "
            f"and the model has {width:,}. Use fewer terms, or absorb the widest factor."
        )
    # A last row for the residuals keeps the factor on its fast route.
    columns = np.vstack([np.column_stack([*spans, y]), np.eye(1, width + 1, width)])
    unshifted, gains = Shift.none(width + 1), []
    for times in _entry_times(before, int(np.clip(1e10 / width**3, 100, 4000)), rng).T:
        order = np.argsort(times[owners], kind="stable")
        effects = refactor(columns[:, [*order, width]], unshifted).r[:-1, -1]
        gains.append(np.bincount(owners[order], effects**2, len(spans)))
    return np.array(gains)


def _entry_times(before: Mask, count: int, rng: np.random.Generator) -> Array:
    """Uniform times for the terms (rows) that respect `before`, each by a Gibbs sampler."""
    times, depth = rng.random((len(before), count)), before.sum(axis=1)
    tied = np.flatnonzero(depth + before.sum(axis=0))
    times[tied] = (times[tied] + depth[tied, None]) / (depth.max() + 1)
    for j in np.tile(tied, _SWEEPS):
        low, high = times[before[j]].max(0, initial=0), times[before[:, j]].min(0, initial=1)
        times[j] = rng.uniform(low, high)
    return times
