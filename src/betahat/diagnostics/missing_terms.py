"""The search for terms that would straighten a model."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import special

from betahat.arrays import Array
from betahat.diagnostics.added_columns import SampleRegression, explained_share
from betahat.fit.diagnosis import ALPHA
from betahat.fit.fit import Fit
from betahat.formula.syntax import Node
from betahat.linalg.matrix import Matrix

_MOST_PAIRED, _MOST_SQUARED, _MOST_CROSSED, _MOST_COLUMNS = 20, 200, 6, 30
_MOST_ADDED = 4
_KNOTS = 6
# Twice the gain in log-likelihood that a term must bring: t = 3.5, and more for each other column.
_CLEAR, _FOR_A_COLUMN = 3.5**2, 6.0
# A term that is harder to read than a square or a product must explain this much more.
_PREFERENCE = 1.1


class AddedTerm(NamedTuple):
    """A change to a formula's right side, such as "+ x:z".

    Attributes:
        columns: Makes the columns (rows) that it adds, from any block of [X y].
        plain: Whether it is a square or a product, which are easy to read.
        factors: For a square or a product of numeric terms, the two that are multiplied.
    """

    change: str
    columns: Callable[[Matrix], Array]
    plain: bool = True
    factors: tuple[Node, ...] = ()

    def merit(self, gain: float, width: int) -> float:
        """Twice its gain in log-likelihood, less a charge for being wide or hard to read."""
        return gain / (1 if self.plain else _PREFERENCE) - _FOR_A_COLUMN * (width - 1)


class _Predictor(NamedTuple):
    """A numeric term's place among the dense columns, its largest size there, and its shift."""

    place: int
    size: float
    shift: float

    def values(self, rows: Matrix) -> Array:
        return np.asarray(rows.dense[self.place][None] / self.size)

    def powers(self, exponents: tuple[int, ...], rows: Matrix) -> Array:
        return np.vstack([self.values(rows) ** each for each in exponents])

    def log(self, least: float, rows: Matrix) -> Array:
        return np.asarray(np.log(np.maximum(self.values(rows) * self.size + self.shift, least)))

    def spline(self, knots: Array, rows: Matrix) -> Array:
        """What a natural cubic spline adds to a straight line."""
        cubes = np.maximum(self.values(rows) - knots[:, None], 0) ** 3
        slopes = (cubes[:-1] - cubes[-1]) / (knots[-1] - knots[:-1, None])
        return np.asarray(slopes[:-1] - slopes[-1])


def _numeric_terms(fit: Fit, sample: Matrix) -> dict[Node, _Predictor]:
    design = fit.design
    places = np.arange(len(design.names) + 1)[design.dense_at].tolist()
    return {
        term.variables[0]: _Predictor(
            place := places.index(term.columns[0]),
            np.abs(sample.dense[place]).max(initial=0) or 1,
            fit.solution.shift.by[term.columns[0]],
        )
        for term in design.terms
        if term.widths == (1,) and term.variables[0].code not in design.levels
    }


def squares_and_products(
    fit: Fit, sample: Matrix, squared: int, paired: int = _MOST_CROSSED
) -> Iterator[AddedTerm]:
    """The squares of the first `squared` numeric terms, and the products of the first `paired`."""
    numeric = _numeric_terms(fit, sample)
    nodes = list(numeric)
    for a, b in [*((node, node) for node in nodes[:squared]), *combinations(nodes[:paired], 2)]:
        change = f"+ I({a.code}^2)" if a == b else f"+ {a.code}:{b.code}"
        columns = partial(_product, numeric[a].values, numeric[b].values)
        yield AddedTerm(change, columns, factors=(a, b))


def candidates(fit: Fit, sample: Matrix, *, few: bool = False) -> Iterator[AddedTerm]:
    """Powers, logs and splines of the numeric terms, and products of pairs of terms.

    `few` keeps all but the squares to the first terms, for trials that take a pass over the rows.
    """
    design, most = fit.design, _MOST_CROSSED if few else _MOST_PAIRED
    yield from squares_and_products(fit, sample, _MOST_SQUARED, most)
    paired = {node.code: x for node, x in list(_numeric_terms(fit, sample).items())[:most]}
    for code, x in paired.items():
        yield AddedTerm(f"+ I({code}^2) + I({code}^3)", partial(x.powers, (2, 3)), False)
        if (least := sample.dense[x.place].min() + x.shift) > 0:
            yield AddedTerm(f"+ log({code})", partial(x.log, least), False)
        if len(np.unique(x.values(sample))) > 3 * _KNOTS:
            quantiles = np.quantile(x.values(sample), np.linspace(0, 1, _KNOTS + 1))
            knots = np.unique(quantiles).astype(float)
            change = f"- {code} + ns({code}, df = {_KNOTS})"
            yield AddedTerm(change, partial(x.spline, knots), False)
    alone = {term.variables[0].code: term for term in design.terms if len(term.variables) == 1}
    factors = [code for code in alone if code in design.levels][:_MOST_CROSSED]
    for a, b in combinations([*factors, *list(paired)[:_MOST_CROSSED]], 2):
        if a in factors and len(alone[a].columns) * len(alone[b].columns) <= _MOST_COLUMNS:
            first, second = (partial(_columns, alone[code].columns) for code in (a, b))
            yield AddedTerm(f"+ {a}:{b}", partial(_product, first, second))


def _columns(columns: range, rows: Matrix) -> Array:
    return rows.dot(np.eye(rows.width, len(columns), -columns.start))


def _product(
    first: Callable[[Matrix], Array], second: Callable[[Matrix], Array], rows: Matrix
) -> Array:
    return np.concatenate(first(rows)[:, None] * second(rows))


def best_change(terms: Sequence[AddedTerm], gains: Sequence[float], sample: Matrix) -> str:
    """The change to the formula that adds the best of the terms, given each one's gain."""
    pairs = zip(terms, np.nan_to_num(gains, nan=-np.inf), strict=True)
    merits = [term.merit(gain, len(term.columns(sample))) for term, gain in pairs]
    return f". ~ . {terms[int(np.argmax(merits))].change}"


def straightening(
    offered: Sequence[tuple[AddedTerm, Array]],
    y: Array,
    bends: Callable[[Array], Array],
    model: SampleRegression,
    df: int,
    slight: float,
) -> tuple[str, float] | None:
    """The changes that leave no curve, best first, and the share of the RSS that they explain.

    Args:
        offered: The candidates, each with its whitened columns.
        y: The whitened response.
        bends: Gives the whitened columns that RESET adds, from the whitened fitted values.
        model: The regression on the model's whitened columns.
        df: The model's residual degrees of freedom.
        slight: The share of the RSS below which a curve does not matter.
    """
    residuals, changes = model.residuals(y), list[str]()
    total, added = residuals @ residuals, np.empty((0, len(y)))

    def merit(candidate: AddedTerm, columns: Array) -> float:
        axes, left = model.new_axes(columns, added), df - len(added)
        if not 0 < len(axes) < left - 3:
            return -math.inf
        return candidate.merit(-left * math.log1p(-explained_share(axes, residuals)), len(axes))

    def curved() -> bool:
        axes = model.new_axes(bends(y - residuals), added)
        share = explained_share(axes, residuals)
        p = special.betainc((df - len(added) - len(axes)) / 2, len(axes) / 2, 1 - share)
        return bool(share > slight and p < ALPHA)

    while offered and len(changes) < _MOST_ADDED:
        merits = [merit(*each) for each in offered]
        best, columns = offered[int(np.argmax(merits))]
        if max(merits) < _CLEAR / 2:
            break
        axes = model.new_axes(columns, added)
        before = residuals
        added, residuals = np.vstack([added, axes]), residuals - axes @ residuals @ axes
        if (still := curved()) and max(merits) < _CLEAR:  # a doubtful term has to finish the job
            residuals = before
            break
        changes.append(best.change)
        if not still:
            break
    return (" ".join(changes), float(1 - residuals @ residuals / total)) if changes else None
