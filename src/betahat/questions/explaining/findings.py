"""The comparisons that describe one predictor's part in a fit, whatever terms it enters."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array, Indices
from betahat.data.block import Block
from betahat.fit.fit import Fit
from betahat.inference.marginal.axes import Axis, Predictors
from betahat.inference.marginal.grid import ReferenceGrid
from betahat.inference.marginal.points import encode, repeated, to_matrix
from betahat.inference.marginal.quantities import Estimated, Quantities
from betahat.questions.explaining.shapes import Shape, shape_of
from betahat.questions.phrasing import MOST_NAMED
from betahat.questions.typical import Typical, measured, rounded, span
from betahat.results import Test, f_test
from betahat.wording import listing

# A logged predictor is described by this multiple.
RATIO = 1.1
# More than a reader will follow.
MOST_LEVELS, MOST_COMPARISONS, MOST_MODERATORS = 8, 12, 3
_NOISE, _NEGLIGIBLE = 1e-9, 1e-12
_CURVE_POINTS, _SURFACE_POINTS = 201, 31


class View(NamedTuple):
    """A predictor's comparisons at each value of a moderator, or just once.

    Attributes:
        moderator: The predictor that they differ with.
        differs: The test that they are the same at all its values.
        found: The comparisons, for one value of the moderator after another; None if too many.
        at_mean, averaged: What was done with the other predictors that this one interacts with.
    """

    moderator: Axis | None
    differs: Test | None
    found: Estimated | None
    at_mean: Sequence[str] = ()
    averaged: Sequence[str] = ()

    def setting(self, group: int | None = None, *, others: bool = True) -> str:
        """In words, the moderator's value for a `group`, and where the `others` were put."""
        at_mean, averaged = (self.at_mean, self.averaged) if others else ((), ())
        places = []
        if self.moderator and group is not None:
            places.append(f"`{self.moderator.name}` is {self.moderator.labels[group]}")
        if at_mean:
            verb = "is at its mean" if len(at_mean) == 1 else "are at their means"
            places.append(f"{listing(at_mean, most=MOST_NAMED)} {verb}")
        parts = [f"where {' and '.join(places)}"] if places else []
        if averaged:
            names = listing(averaged, most=MOST_NAMED)
            parts.append(f"averaging equally over the levels of {names}")
        return ", ".join(parts)


class Finding(NamedTuple):
    """What a fit says of one predictor.

    Attributes:
        axis: The values that are compared: each of `ends` less the same place of `starts`.
        step: For a line, the increase that is described.
        overall: The test that the response is the same at all its values, if that takes several.
        turn: Where a curve has its only peak (+1) or trough (−1).
        partners: The predictors that it interacts with, and the test of each interaction.
        anywhere: With partners, the test that it has no association at any of their values.
    """

    shape: Shape
    axis: Axis
    starts: Indices
    ends: Indices
    step: float
    overall: Test | None = None
    turn: tuple[str, int] | None = None
    partners: Mapping[str, Test] = MappingProxyType({})
    views: Sequence[View] = ()
    anywhere: Test | None = None

    @property
    def continuous(self) -> bool:
        """Whether its comparisons are steps along a scale, rather than between kinds of row."""
        return self.straight or self.shape == "curve"

    @property
    def straight(self) -> bool:
        """Whether one step describes it, wherever that is taken."""
        return self.shape in ("line", "log")


class Finder:
    """Works out a `Finding` for any of the predictors `names`, with two passes for them all."""

    def __init__(self, known: Predictors, names: Sequence[str]) -> None:
        self.known, self.fit = known, known.fit
        self._shapes = {name: shape_of(known, name) for name in names}
        wanted = [name for name in names if self._shapes[name][0] == "curve"]
        wanted += [other for name in names for other in known.partners(name)]
        self._stand_ins = [known.stand_in(name) for name in known.names]
        self._typical = Typical(known, wanted)
        self._crossed: dict[tuple[object, ...], Array] = {}

    def finding(self, name: str) -> Finding:
        """A view for each of its first few partners, or else one that averages over them."""
        shape, values = self._shapes[name]
        axis = Axis.of_numbers(name, values) if len(values) else self._typical.of(name)
        ends = np.arange(1, axis.size)
        starts = ends - 1 if shape == "curve" else 0 * ends
        step = self._step(name) if shape == "line" else 1.0
        scale = 1.0
        if shape in ("line", "log"):
            low, high = values
            scale = step / (high - low) if shape == "line" else math.log(RATIO, high / low)
        finding = Finding(shape, axis, starts, ends, step)
        if not self.fit.factor:
            return finding._replace(views=[self._from_coefficients(finding, scale)])
        finding = self._tested(finding)
        views = []
        for other, differs in list(finding.partners.items())[:MOST_MODERATORS]:
            moderator, view = self._typical.of(other), View(None, None, None)
            if moderator.size * len(ends) <= MOST_COMPARISONS and axis.size <= MOST_LEVELS:
                view = self._view(finding, scale, moderator)
            views.append(view._replace(moderator=moderator, differs=differs))
        if all(view.found is None for view in views):
            views.append(self._view(finding, scale, None))
        return finding._replace(views=views)

    def _tested(self, finding: Finding) -> Finding:
        """With its tests; and for a factor of many levels, narrowed to the two furthest apart."""
        axis, curved = finding.axis, finding.shape == "curve"
        # A test of a curve needs at least as many points as the curve has freedom.
        fine = self._across(axis.name, _CURVE_POINTS) if curved else axis
        coarse = self._across(axis.name, _SURFACE_POINTS) if curved else axis
        within = {other: self._within(coarse, other) for other in self.known.partners(axis.name)}
        tests = [(other, self._interaction(rows)) for other, rows in within.items()]
        if len(tests) > MOST_MODERATORS:  # so that the clearest are the ones described
            tests.sort(key=lambda pair: np.nan_to_num(pair[1].p_value, nan=1))
        if partners := {other: test for other, test in tests if test.df}:
            flat = [rows.reshape(-1, rows.shape[-1]) for rows in within.values()]
            anywhere = joint_test(self.fit, np.vstack([*flat, self._higher_orders(axis.name)]))
            finding = finding._replace(partners=partners, anywhere=anywhere)
        if fine.size == 2:
            return finding
        rows = self._grid(fine).rows()
        if not finding.partners:
            turn = self._turn(fine, rows) if curved else None
            finding = finding._replace(overall=joint_test(self.fit, rows[1:] - rows[0]), turn=turn)
        if axis.size > MOST_LEVELS:
            means = self.fit.combine(rows - rows[0]).estimate
            return finding._replace(
                starts=np.array([np.nanargmin(means)]), ends=np.array([np.nanargmax(means)])
            )
        return finding

    def _across(self, name: str, count: int) -> Axis:
        return Axis.of_numbers(name, np.linspace(*span(self.known, name), count))

    def _view(self, finding: Finding, scale: float, moderator: Axis | None) -> View:
        grid = self._grid(finding.axis, moderator)
        cells = self._cells(finding.axis, moderator) if moderator else grid.rows()[None]
        at_mean, averaged = (
            [axis.name for axis in axes if axis.name in finding.partners]
            for axes in (grid.fixed, grid.averaged)
        )
        rows = scale * np.concatenate(cells[:, finding.ends] - cells[:, finding.starts])
        found = Quantities.linear(self.fit, rows).estimates(self.fit).found
        found = found._replace(estimate=without_noise(self.fit, rows, found.estimate))
        return View(moderator, None, found, at_mean, averaged)

    def _from_coefficients(self, finding: Finding, scale: float) -> View:
        """A printout has no covariances, so it gives only comparisons that are one coefficient."""
        axis, fit, design = finding.axis, self.fit, self.fit.design
        if self.known.partners(axis.name) or axis.size > MOST_LEVELS:
            fit.solution  # noqa: B018 (refused, with what the printout lacks)
        columns = repeated(self._stand_ins, [0] * len(self._stand_ins), axis.size)
        values = encode(design, Block(0, axis.size, columns | {axis.name: axis.values}))
        rows = to_matrix(design, values, axis.size, None).toarray().T
        rows = scale * (rows[finding.ends] - rows[finding.starts])
        each = (fit.constrain(row[None, :-1], row[-1]) for row in rows)
        found = np.array([(one.estimate[0], one.std_error[0], one.df) for one in each], float)
        return View(None, None, Estimated(*found.T))

    def _step(self, name: str) -> float:
        """One unit, unless that is far beyond the data's range or lost within it."""
        if not measured(self.known, name) or not (sd := self.known.extent(name).sd) > 0:
            return 1.0
        low, high = span(self.known, name)
        return 1.0 if high - low >= 2 and sd < 1000 else 10.0 ** math.floor(math.log10(sd))

    def _grid(self, axis: Axis, moderator: Axis | None = None) -> ReferenceGrid:
        """Predictors that share no term with this one cancel, so they need not be averaged."""
        involved = {axis.name, *self.known.partners(axis.name)}
        rest = [each for each in self._stand_ins if each.name not in involved]
        return ReferenceGrid(self.known, [axis, moderator] if moderator else [axis], rest)

    def _cells(self, axis: Axis, moderator: Axis) -> Array:
        """A row for each value of `moderator` and of `axis`. Two factors share one such table."""
        if not (axis.levels and moderator.levels) or axis.size * moderator.size > MOST_LEVELS**2:
            return self._grid(axis, moderator).rows().reshape(moderator.size, axis.size, -1)
        involved = frozenset([axis.name, *self.known.partners(axis.name)])
        if (mirror := self._crossed.get((moderator.name, axis.name, involved))) is not None:
            return mirror.swapaxes(0, 1)
        if (key := (axis.name, moderator.name, involved)) not in self._crossed:
            rows = self._grid(axis, moderator).rows()
            self._crossed[key] = rows.reshape(moderator.size, axis.size, -1)
        return self._crossed[key]

    def _higher_orders(self, name: str) -> Array:
        """Rows for its interactions of three or more, which can vanish in every two-way table."""
        design, own, columns = self.fit.design, set(self.known.variables(name)), list[int]()
        for term in design.terms:
            coded = zip(term.variables, term.skips, strict=True)
            contrasts = all(skip or node.code not in design.levels for node, skip in coded)
            if len(term.variables) > 2 and contrasts and own.intersection(term.variables):
                columns += term.columns
        rows = np.zeros((len(columns), len(design.names) + 1))
        rows[np.arange(len(columns)), columns] = 1
        return self.fit.solution.shift.rows(rows)

    def _within(self, axis: Axis, other: str) -> Array:
        """Rows for the differences along `axis`, at each value of `other`."""
        moderator = self._typical.of(other)
        if moderator.levels is None and any(n.children for n in self.known.variables(other)):
            moderator = self._across(other, _SURFACE_POINTS)
        rows = self._cells(axis, moderator)
        return rows[:, 1:] - rows[:, :1]

    def _interaction(self, within: Array) -> Test:
        """The test that those differences are the same at every value."""
        across = within[1:] - within[0]
        across[np.abs(across) <= _NOISE * np.abs(within).max(axis=(0, 1))] = 0
        return joint_test(self.fit, across.reshape(-1, within.shape[-1]))

    def _turn(self, fine: Axis, rows: Array) -> tuple[str, int] | None:
        """A turning point is reported only if the curve clearly falls away on both sides."""
        rises = np.sign(self.fit.combine(np.diff(rows, axis=0)).estimate)
        turns = np.flatnonzero(rises[1:] * rises[:-1] < 0) + 1
        if len(turns) != 1:
            return None
        sides = self.fit.combine(rows[turns] - rows[[0, -1]]).table(["low", "high"])
        if not (sides["p_value"].to_numpy() < 1 - self.fit.level).all():
            return None
        # The vertex of the parabola through the three nearest points.
        x, y = np.asarray(fine.values), rows[turns[0] - 1 : turns[0] + 2] @ self.fit.solution.theta
        vertex = x[turns] + (x[1] - x[0]) * (y[0] - y[2]) / (2 * (y[0] - 2 * y[1] + y[2]))
        return rounded(self.known, fine.name, vertex).labels[0], int(rises[turns[0] - 1])


def without_noise(fit: Fit, rows: Array, estimates: Array) -> Array:
    """The `estimates` of some rows, with zero for any that is only rounding error.

    Each is judged by its sum of squares: against the RSS or, in a perfect fit, the rounding in y.
    """
    if not (solution := fit.unrounded):
        return estimates
    lengths = np.linalg.norm(rows @ solution.basis, axis=1)
    effects = np.divide(estimates, lengths, out=np.full(len(estimates), np.inf), where=lengths > 0)
    if solution.perfect:
        return np.where([solution.is_noise(effect**2) for effect in effects], 0.0, estimates)
    return np.where(np.abs(effects) <= _NEGLIGIBLE * math.sqrt(solution.rss), 0.0, estimates)


def joint_test(fit: Fit, rows: Array) -> Test:
    """The Wald test that every estimable combination of some rows is zero. They may be dependent.

    Its `df` is 0 if the rows involve no coefficient, and its statistic NaN if there is no test.
    """
    if not rows[:, :-1].any():
        return f_test("", math.nan, 0, math.nan)
    rows = rows if len(rows) <= rows.shape[1] else np.asarray(np.linalg.qr(rows, mode="r"))
    null, slack = fit.solution.null_space()
    lengths = float(np.linalg.norm(rows @ fit.solution.basis))
    if null.size:
        left, sizes, _ = np.linalg.svd(rows @ null / (slack * lengths + 1e-300))
        rows = left[:, np.count_nonzero(sizes > 1) :].T @ rows
    found = fit.combine(rows)
    left, sizes, directions = np.linalg.svd(found.loadings, full_matrices=False)
    kept = sizes > _NOISE * lengths
    if not kept.any() or not fit.df_resid:
        return f_test("", math.nan, max(int(kept.sum()), 1), math.nan)
    gaps = left[:, kept].T @ (rows @ fit.solution.theta) / sizes[kept]
    statistic, df_denom = fit.covariance.wald(directions[kept], gaps)
    return f_test("", statistic, int(kept.sum()), df_denom)
