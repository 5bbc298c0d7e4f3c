"""The reference grid (Searle, Speed and Milliken 1980), as rows for `Fit.combine`.

    grid = reference_grid(fit, ["TV", "region"], at={"TV": [0, 100, 200]})
    fit.combine(grid.rows())  # a mean for each combination of grid.axes

A term's columns depend only on that term's own predictors, so each term is averaged over its own
small grid. The cost is the sum of those, and not the product of every factor's levels.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from betahat.arrays import Array, Indices
from betahat.data.block import Block, Labels
from betahat.data.levels import UNSEEN
from betahat.design.batch import Batch
from betahat.errors import BetahatError, check_choice
from betahat.fit.fit import Fit
from betahat.fit.links import Link
from betahat.fit.means import MeanScale
from betahat.formula.syntax import Node
from betahat.inference.marginal.axes import Axis, Predictors
from betahat.inference.marginal.cells import crossed, flat_index
from betahat.inference.marginal.hierarchy import Nest, find_nests
from betahat.inference.marginal.observed import observed_means
from betahat.inference.marginal.points import rates, rows_at
from betahat.linalg.groups import GroupSums
from betahat.linalg.matrix import Matrix
from betahat.notes import option
from betahat.wording import listing

MOST_CELLS = 100_000
_MOST_ENTRIES = 2**27
_EMPTY_SHARE = 1e-12

Names = tuple[str, ...]


def reference_grid(
    fit: Fit,
    names: Sequence[str] = (),
    *,
    at: Mapping[str, Any] | None = None,
    weights: str = "equal",
) -> ReferenceGrid:
    """Every combination of the values of `names`, and of whatever `at` gives several values.

    Args:
        fit: The fit.
        names: Predictors. Each takes its values in `at`, or else its levels or its mean.
        at: A value, or a list of them, for any predictors.
        weights: How the levels of the other factors are averaged: "equal" or "proportional".
            With "observed", every other predictor takes the values of the fit's own rows.
    """
    predictors = Predictors(fit, at if isinstance(at, Mapping) else ())
    given = predictors.settings("at", at)
    wanted = [predictors.resolve(name) for name in names]
    if twice := [name for name in wanted if wanted.count(name) > 1]:
        raise BetahatError(f"`{twice[0]}` is named twice. Name it once.")
    wanted += [name for name, axis in given.items() if axis.size > 1 and name not in wanted]
    axes = [given.pop(name) if name in given else predictors.usual(name) for name in wanted]
    return ReferenceGrid(predictors, axes, list(given.values()), weights, nested=True)


class ReferenceGrid:
    """Some predictors at chosen values, and the others at their means or averaged.

    With `nested`, a factor that lies within another is averaged within it, as in emmeans. With
    `whole_sample`, proportional weights are those of all the rows, whatever levels were chosen,
    and a fit without its rows has them too.

    Attributes:
        axes: The predictors whose combinations are the cells. The first varies fastest.
        given: Other predictors that were each given one value.
        fixed: Those, and the numbers that are at their means.
        averaged: The discrete predictors whose levels are averaged.
        weights: "equal", "proportional" or "observed".
        unset: The predictors that were given no value.
        size: The number of cells.
        nests: For each averaged factor whose levels depend on others', the nestings that say how.
    """

    def __init__(
        self,
        predictors: Predictors,
        axes: Sequence[Axis],
        given: Sequence[Axis] = (),
        weights: str = "equal",
        *,
        nested: bool = False,
        whole_sample: bool = False,
    ) -> None:
        self.predictors, self.fit = predictors, predictors.fit
        self.axes, self.given, self._whole_sample = list(axes), list(given), whole_sample
        self.weights = check_choice("weights", weights, ("equal", "proportional", "observed"))
        self._chosen = {axis.name: axis for axis in (*axes, *given)}
        self.unset = [name for name in predictors.names if name not in self._chosen]
        rest = [] if self.weights == "observed" else list(map(predictors.usual, self.unset))
        self.fixed = [*given, *(axis for axis in rest if axis.size == 1)]
        self.averaged = [axis for axis in rest if axis.size > 1]
        self._all = {axis.name: axis for axis in (*self.axes, *self.averaged, *self.fixed)}
        self.size = math.prod(axis.size for axis in axes)
        most = min(MOST_CELLS, _MOST_ENTRIES // len(self.fit.solution.theta))
        if self.size > most:
            raise BetahatError(
                f"{listing(axis.name for axis in axes)} make {self.size:,} combinations, and the "
                f"limit is {most:,}. Choose some of their values with " + option("at") + "."
            )
        self.nests = self._find_nests() if nested else {}

    def _find_nests(self) -> dict[str, list[Nest]]:
        """Nested factors alias some columns, so a fit of full rank is spared the pass."""
        if not (self.averaged and self.fit.aliased and self.fit.rows):
            return {}
        factors = [*self.averaged, *(usual for usual, _ in self._chosen_levels.values())]
        nests: dict[str, list[Nest]] = {}
        for nest in find_nests(self.fit.rows, factors):
            if free := [name for name in (nest.inner, nest.outer) if name not in self._chosen]:
                nests.setdefault(free[0], []).append(nest)
        return nests

    @cached_property
    def _chosen_levels(self) -> dict[str, tuple[Axis, Indices]]:
        """Each factor that was given some of its levels: all of them, and the codes of those."""
        chosen = {}
        for name, axis in self._chosen.items():
            if self.predictors.is_factor(name) or name in self.fit.support.extents:
                usual = self.predictors.usual(name)
                if usual.levels and UNSEEN not in (codes := usual.levels.codes(axis.values)):
                    chosen[name] = usual, codes
        return chosen

    @cached_property
    def places(self) -> Indices:
        """For each axis, the place of each cell among its values."""
        return crossed([axis.size for axis in self.axes])

    @property
    def settings(self) -> list[Axis]:
        """The predictors that were given values, whose combinations are the cells."""
        return [*self.axes, *self.given]

    def rows(self) -> Array:
        """A shifted row of [X y] for each cell, whose value is the linear predictor there."""
        if self.weights == "observed":
            return observed_means(self.fit, self.settings, MeanScale(Link("", "model"))).gradients
        return self._average(rows_at(self.fit, self._block))

    def slopes(self, name: str) -> Array:
        """A row for each cell, whose value is the derivative of that in a numeric predictor."""
        return self._average(rates(self.fit, self._block, name))

    @cached_property
    def _parts(self) -> dict[Names, list[int]]:
        """The columns of [X y], grouped by the predictors that vary among them, axes first."""
        design = self.fit.design
        order = {axis.name: k for k, axis in enumerate(self._all.values()) if axis.size > 1}
        pieces: list[tuple[Sequence[Node], Sequence[int]]] = [((), range(design.formula.intercept))]
        pieces += [(term.variables, term.columns) for term in design.terms]
        parts: dict[Names, list[int]] = {}
        for nodes, columns in (*pieces, (design.formula.offsets, [len(design.names)])):
            names = {name for node in nodes for name in self.predictors.of(node)}
            used = self._with_nesting(names) & order.keys()
            parts.setdefault(tuple(sorted(used, key=order.__getitem__)), []).extend(columns)
        return parts

    def _with_nesting(self, names: set[str]) -> set[str]:
        """The predictors, and those that decide which of their levels are averaged."""
        nests = (nest for name in names for nest in self.nests.get(name, ()))
        more = {name for nest in nests for name in (nest.inner, nest.outer)} - names
        return self._with_nesting(names | more) if more else names

    def _sizes(self, names: Sequence[str]) -> list[int]:
        return [self._all[name].size for name in names]

    @cached_property
    def _block(self) -> Block:
        """Each part's own grid, one after another."""
        lengths = [math.prod(self._sizes(names)) for names in self._parts]
        if (total := sum(lengths)) * (self.fit.design.dense_width + len(self._all)) > _MOST_ENTRIES:
            widest = list(self._parts)[int(np.argmax(lengths))]
            raise BetahatError(
                f"{listing(widest)} have {max(lengths):,} combinations, too many to average. "
                "Fix some of them with " + option("at") + "."
            )
        places, start = {name: np.zeros(total, np.intp) for name in self._all}, 0
        for names, length in zip(self._parts, lengths, strict=True):
            for name, each in zip(names, crossed(self._sizes(names)), strict=True):
                places[name][start : start + length] = each
            start += length
        return Block(0, total, {name: self._all[name].values[at] for name, at in places.items()})

    def _average(self, matrix: Matrix) -> Array:
        rows, start = np.empty((self.size, matrix.width)), 0
        places = {axis.name: each for axis, each in zip(self.axes, self.places, strict=True)}
        for names, columns in self._parts.items():
            own = [name for name in names if name in places]
            count, length = math.prod(self._sizes(own)), math.prod(self._sizes(names))
            stop = start + length
            # With the last column, since a matrix needs one that is dense.
            part = matrix.take(slice(start, stop)).columns(np.union1d(columns, matrix.width - 1))
            if length > count:
                cells = np.arange(length) % count
                part = GroupSums(part, self._point_shares(names), cells, count).matrix()
            cell = flat_index([places[name] for name in own], self._sizes(own), self.size)
            rows[:, columns] = part.toarray()[: len(columns)].T[cell]
            start = stop
        return rows

    def _point_shares(self, names: Names) -> Array:
        """The weight of each point of a part's grid in the mean of its cell."""
        sizes, free = self._sizes(names), self._free(names)
        places, n = dict(zip(names, crossed(sizes), strict=True)), math.prod(sizes)
        shares = self._shares[free][flat_index([places[k] for k in free], self._sizes(free), n)]
        for name in names:
            if name in self.nests:
                within = self._within(name, places).reshape(sizes, order="F")
                axis = names.index(name)
                # Outer levels that never meet keep every level, so their mean has no estimate.
                within = np.where(within.any(axis, keepdims=True), within, 1.0)
                shares = shares * (within / within.sum(axis, keepdims=True)).ravel(order="F")
        return shares

    def _within(self, name: str, places: Mapping[str, Indices]) -> Array:
        """The weight of a nested factor's level at each point: 0 where it does not occur."""
        first = np.zeros_like(places[name])
        codes = dict(places)
        codes |= {k: at[places.get(k, first)] for k, (_, at) in self._chosen_levels.items()}
        nests = self.nests[name]
        weights = np.prod([nest.occurs(codes) for nest in nests], axis=0)
        if self.weights == "proportional" and nests[0].inner == name:
            weights *= nests[0].totals[places[name]]
        return np.asarray(weights)

    def _free(self, names: Names) -> Names:
        """Those predictors that are averaged in the same way whatever the others' levels."""
        return tuple(name for name in names if name not in self._chosen and name not in self.nests)

    @cached_property
    def _shares(self) -> dict[Names, Array]:
        """For each set of free factors that some term averages, the weight of each combination."""
        sets = set(map(self._free, self._parts))
        totals = {names: np.ones(math.prod(self._sizes(names))) for names in sets}
        if self.weights == "proportional" and (wanted := sorted(sets - {()})):
            totals |= zip(wanted, self._frequencies(wanted), strict=True)
        return {names: total / total.sum() for names, total in totals.items()}

    def _frequencies(self, sets: list[Names]) -> list[Any]:
        """As in emmeans: the rows' total weight, among those at the levels that `at` allows."""
        limits = [(usual, at) for usual, at in self._chosen_levels.values() if len(at) < usual.size]
        if self._whole_sample:
            if self.fit.rows is None:
                return list(map(self._recovered_shares, sets))
            limits = []
        if not (limits or self.fit.weights or any(len(names) > 1 for names in sets)):
            return [self._all[name].levels.counts for (name,) in sets]  # type: ignore[union-attr]

        def count(batch: Batch) -> list[Any]:
            weights = batch.weights
            for axis, allowed in limits:
                weights = weights * np.isin(axis.codes(batch), allowed)
            codes = {axis.name: axis.codes(batch) for axis in self.averaged}
            for each in codes.values():
                weights = weights * (each >= 0)
            return [
                np.bincount(
                    flat_index([codes[name].clip(0) for name in names], sizes, batch.n),
                    weights,
                    math.prod(sizes),
                )
                for names, sizes in zip(sets, map(self._sizes, sets), strict=True)
            ]

        rows = self.fit.require_rows("Averaging in proportion to these factors' mix")
        totals = rows.counted().reduce(count)
        if not totals[0].any():
            equal = "Use " + option("weights", "equal", flag="--average") + "."
            raise BetahatError(
                "No row has the levels in " + option("at") + ", so they have no mix. " + equal
            )
        return totals

    def _recovered_shares(self, names: Names) -> Array:
        """The share of each combination of some factors' levels, without the rows.

        Least squares keeps the means of X's columns, and those of the factors' own terms fix the
        shares. Where they do not, the factors are taken as independent.
        """
        fit, axes = self.fit, [self._all[name] for name in names]
        margins = zip(axes, crossed(self._sizes(names)), strict=True)
        shares = np.prod([a.levels.counts[at] / fit.n for a, at in margins if a.levels], axis=0)
        squares, has_intercept = fit.least_squares, fit.design.formula.intercept
        known = squares and not squares.whitened and (squares.weighted or len(names) > 1)
        if not (known and has_intercept and fit.constant is not None):
            return np.asarray(shares)
        columns = [0]
        for term in fit.design.terms:
            if all(set(self.predictors.of(node)) <= set(names) for node in term.variables):
                columns += term.columns
        sums = fit.constant @ fit.solution.coordinates[:, columns]
        cells = ReferenceGrid(self.predictors, axes).rows()[:, columns].T
        shares += np.linalg.lstsq(cells, sums / sums[0] - cells @ shares)[0]
        return np.where(shares > _EMPTY_SHARE, shares, 0)

    def outside(self) -> list[str]:
        """The predictors that were given a value beyond their range in the data."""
        extents = self.fit.support.extents
        return [
            name
            for name, axis in self._chosen.items()
            if name in extents
            and not isinstance(values := axis.values, Labels)
            and (values.min() < extents[name].low or values.max() > extents[name].high)
        ]

    def conditions(self, among: Sequence[str] | None = None) -> list[str]:
        """Phrases that say what was done with the other predictors, or those `among` some."""
        fixed, averaged = (
            [axis for axis in axes if among is None or axis.name in among]
            for axes in (self.fixed, self.averaged)
        )
        given = [f"{a.name} = {a.labels[0]}" for a in fixed if a.name in self._chosen]
        usual = [f"{a.name} = {a.labels[0]}" for a in fixed if a.name not in self._chosen]
        phrases = [f"at {listing(given, quote='')}"] if given else []
        if self.weights == "observed" and (
            rest := [k for k in self.unset if among is None or k in among]
        ):
            phrases.append(f"averaged over {listing(rest, quote='', most=6)} as observed")
        if usual:
            mean = "the mean" if len(usual) == 1 else "the means"
            phrases.append(f"at {mean} {listing(usual, quote='', most=6)}")
        if averaged:
            how = "with equal weights" if self.weights == "equal" else "with proportional weights"
            names = listing((axis.name for axis in averaged), quote="", most=6)
            phrases.append(f"averaged over {names} {how}")
        outers: dict[str, list[str]] = {}
        for nest in (nest for nests in self.nests.values() for nest in nests):
            outers.setdefault(nest.inner, []).append(nest.outer)
        phrases += [f"{k} is nested in {listing(names, quote='')}" for k, names in outers.items()]
        return phrases
