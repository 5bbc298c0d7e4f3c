"""A generalised linear model with absorbed effects. Each Newton step is one demeaning pass."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Array, Mask
from betahat.data.block import Block
from betahat.data.parallel import add, thread_map
from betahat.design.batch import Batch
from betahat.design.demeaning import Demeaning, centre_effects, effects_on, within_least_squares
from betahat.design.effects import EffectLevels, level_sums
from betahat.design.rows import Rows
from betahat.design.singletons import at_a_bound, informative, keeping
from betahat.errors import BetahatError
from betahat.estimators.glm.families import NegativeBinomial
from betahat.estimators.glm.model import GLMSpec, Observations, observations, passes_over
from betahat.estimators.glm.newton import MOST_STEPS, GLMProblem, LikelihoodAt, not_converged
from betahat.estimators.glm.separation import open_edges
from betahat.estimators.glm.solve import negative_binomial
from betahat.notes import Note
from betahat.wording import counted

_MOST_HALVINGS = 30
# A step that moves no η by more than this is taken without another pass.
_CONVERGED = 1e-7
# A step this long that gains next to nothing is a march toward infinity.
_MARCHING, _NEGLIGIBLE = 0.1, 1e-9
_SLACK = 1e-11
_MOST_KEPT = 2**24  # cells of [X y]


class Coefficients(NamedTuple):
    """Those of the shifted columns, and each effect's as levels × its columns × 1."""

    theta: Array
    values: Sequence[Array]

    def moved(self, by: Coefficients, share: float = 1.0) -> Coefficients:
        values = [a + share * b for a, b in zip(self.values, by.values, strict=True)]
        return Coefficients(self.theta + share * by.theta, values)


class Iterate(NamedTuple):
    """The likelihood at some coefficients.

    Attributes:
        point: Its `step` is the regression of the working residuals on the demeaned X.
        demeaning: Under the working weights.
    """

    model: GLMSpec
    at: Coefficients
    point: LikelihoodAt
    demeaning: Demeaning

    def centred(self, at: Coefficients) -> Iterate:
        """At these coefficients, with each effect's mean (by working weight) in the intercept.

        A level that a refit leaves out gets that mean, and nothing of the value it started from.
        """
        theta, values = at.theta.copy(), [each.copy() for each in at.values]
        for mean in centre_effects(values, self.demeaning.system):
            theta[0] += mean.item()
        return self._replace(at=Coefficients(theta, values), point=self.point._replace(theta=theta))

    def absorbed(self) -> Demeaning:
        """The transform for the finished fit, whose last column gives the effects' estimates."""
        pairs, beta = zip(self.demeaning.coefficients, self.at.values, strict=True), self.at.theta
        each = [np.dstack([a[..., :-1], v + a[..., :-1] @ beta[:-1, None]]) for a, v in pairs]
        return replace(self.demeaning, coefficients=each, within=None)


class Separated(Exception):
    """Some rows can be fitted perfectly, at infinite coefficients. `rows` marks a batch's."""

    def __init__(self, rows: Callable[[Batch], Mask], count: int) -> None:
        self.rows, self.count = rows, count


@dataclass(frozen=True)
class AbsorbedProblem:
    """A likelihood to maximise over the coefficients and the effects.

    Attributes:
        constraints: Rows m of shifted [X y] for which mθ must be zero.
        multiples: What each row's weight is multiplied by.
    """

    model: GLMSpec
    rows: Rows
    effects: tuple[EffectLevels, ...]
    constraints: Array | None = None
    multiples: Callable[[Batch], Array] | None = None

    def observed(self, at: Coefficients | None, batch: Batch) -> Observations:
        """A batch's rows, with the effects in their offset."""
        found = observations(self.rows.design.formula, batch)
        if self.multiples:
            found = found._replace(weights=found.weights * self.multiples(batch))
        if at is None:
            return found
        return found._replace(offset=found.offset + effects_on(self.effects, at.values, batch)[0])

    def _eta(self, rows: Observations, theta: Array) -> Array:
        """A row that a refit leaves out must not bound it, so it gets a mean that all allow."""
        eta = rows.eta(theta)
        if self.multiples:
            eta[rows.weights == 0] = self.model.link(np.array([0.5]))[0]
        return eta

    @cached_property
    def _batches(self) -> list[Batch] | None:
        """Those of a table in memory, kept for every step if they take little room."""
        source = self.rows.source
        cells = (source.height or 0) * self.rows.design.dense_width
        return (
            list(self.rows.map(lambda b: b)) if source.in_memory and cells <= _MOST_KEPT else None
        )

    def _pass(self, measure: Callable[[Batch], Any]) -> Any:
        if self._batches is None:
            return self.rows.reduce(measure)
        return functools.reduce(add, thread_map(measure, self._batches))

    @cached_property
    def _level_means(self) -> tuple[list[EffectLevels], list[Array]]:
        """The mean response in the largest effect's levels, which steadies the first step."""
        effect = max(self.effects, key=lambda each: len(each.levels))
        effect = effect._replace(effect=effect.effect._replace(slopes=()))
        sums = self._pass(lambda batch: level_sums(effect, batch, [self.rows.response(batch)]))
        return [effect], [(sums.matrix().dense[0] / effect.levels.counts)[:, None, None]]

    def _working(
        self, at: Coefficients | None, expected: bool, batch: Batch
    ) -> tuple[Batch, Array]:
        """The batch as least squares sees it, and its deviance and weight."""
        model, rows = self.model, self.observed(at, batch)
        with np.errstate(all="ignore"):
            if at:
                matrix, deviance = model.newton_rows(rows, self._eta(rows, at.theta), expected)
            else:
                guess = (rows.y + effects_on(*self._level_means, batch)[0]) / 2
                matrix, deviance = model.first_rows(rows, guess), 0.0
        totals = np.array([deviance, rows.total_weight])
        return Batch(matrix, batch.frame._replace(weights=None), batch.block), totals

    def at(
        self, at: Coefficients | None, most: float = math.inf, expected: bool = False
    ) -> Iterate | None:
        """One pass; None if the deviance is above `most`. Without `at`, y stands for the means."""
        totals: list[Array] = []

        def reduce(measure: Callable[[Batch], Any]) -> Any:
            def both(batch: Batch) -> tuple[Any, Array]:
                batch, sums = self._working(at, expected, batch)
                with np.errstate(all="ignore"):
                    return measure(batch), sums

            found, sums = self._pass(both)
            totals.append(sums)
            if not (math.isfinite(sums[0]) and sums[0] <= most):
                raise FloatingPointError
            return found

        try:
            demeaning = Demeaning.of(self.effects, self.rows.shift, reduce)
        except FloatingPointError:
            return None
        seen = replace(self.rows, derived=(self.rows, lambda b: self._working(at, expected, b)[0]))
        step, counts = within_least_squares(replace(seen, transforms=(demeaning,)))
        if at is None:
            zeros = [0 * each[..., :1] for each in demeaning.coefficients]
            at = Coefficients(-np.eye(len(step.theta))[-1], zeros)
        (deviance, weight), pearson = totals[0].tolist(), float(demeaning.cross[-1, -1])
        point = LikelihoodAt(at.theta, deviance, deviance, step, pearson, counts.used, weight)
        return Iterate(self.model, at, point, demeaning)

    def _step(self, found: Iterate) -> tuple[Coefficients, float]:
        """Newton's step, and roughly the most that it moves any η."""
        point, demeaning = found.point, found.demeaning
        move = point.move(self.constraints)
        change = point.step.basis @ move
        values = [each @ np.append(-change[:-1], 1)[:, None] for each in demeaning.coefficients]
        lengths = [np.linalg.norm(move) / demeaning.cross[0, 0] ** 0.5]
        for value, own in zip(values, demeaning.system.own, strict=True):
            squares = own.diagonal(axis1=1, axis2=2) / np.maximum(own[:, :1, 0], 1e-300)
            lengths.append(np.abs(value[..., 0] * np.sqrt(squares)).max())
        # A term that only rows of little weight carry shows in its coefficient alone.
        lengths.append(np.abs(change[:-1] * self._sizes).max())
        return Coefficients(change, values), float(max(lengths))

    def _with_exact_totals(self, found: Iterate, step: Coefficients) -> Coefficients:
        """Where Newton moves a Poisson level's η by d on average, log(1 + d) fits its total.

        Levels with few events are otherwise the last to converge.
        """
        if (self.model.family.distribution, self.model.link.function) != ("poisson", "log"):
            return step
        demeaning, values = found.demeaning, [each.copy() for each in step.values]
        system, cross = demeaning.system, demeaning.cross
        totals = system.level_totals(system.first, [a[..., -1:] for a in demeaning.coefficients])
        weights = system.own[system.first][:, 0, 0]
        d = totals / np.maximum(weights, 1e-300) + cross[0, -1] / cross[0, 0]
        d = np.where((weights > 0) & (d > -1), d, 0)
        values[system.first][:, 0, 0] += np.log1p(d) - d
        return step._replace(values=values)

    @cached_property
    def _sizes(self) -> Array:
        """Each shifted column's root mean square."""
        squares = self._pass(lambda batch: batch.matrix.cross()).toarray().diagonal()
        return np.asarray(np.sqrt(squares[:-1] / squares[0]))

    def maximise(self, start: Coefficients | None = None) -> Iterate:
        """The maximum, with the expected information."""
        if start is None:
            _ = self._level_means  # its pass must not start within another
        found = first = self.at(start)
        if first and (start is None or self.constraints is not None):
            found = self.at(first.at.moved(self._step(first)[0]))
        if first and not found and start is None:  # that step gave some row an impossible mean
            plain = GLMProblem(self.model, passes_over(self.rows), self.rows.shift)
            found = self.at(first.at._replace(theta=plain.constant_mean()))
        if not found:
            raise not_converged(self.model)
        for _ in range(MOST_STEPS):
            (step, length), point = self._step(found), found.point
            if length < _CONVERGED * self._unit(point):
                return self._finished(found, step)
            found = self._descend(found, self._with_exact_totals(found, step))
            gain = point.deviance - found.point.deviance
            # Other families' deviances, and η under some links, have the response's units.
            size = point.weight if self.model.family.discrete else point.deviance
            if length > _MARCHING * self._unit(point) and gain < _NEGLIGIBLE * size:
                if self.multiples or self.constraints is not None:
                    return found.centred(found.at)  # all that is finite has settled
                self._check_separation(step)
        raise not_converged(self.model)

    def _unit(self, point: LikelihoodAt) -> float:
        """The size of η, which has the response's units under the identity or inverse link."""
        if self.model.link.function not in ("identity", "inverse"):
            return 1.0
        r = point.step.factor.r
        return float((np.linalg.norm(r[:, :-1] @ point.theta[:-1]) + point.pearson**0.5) / r[0, 0])

    def _finished(self, found: Iterate, step: Coefficients) -> Iterate:
        at = found.at.moved(step)
        if self.model.link.function == self.model.family.canonical:
            return found.centred(at)
        if (final := self.at(at, expected=True)) is None:
            raise not_converged(self.model)
        return final.centred(at)

    def _descend(self, found: Iterate, step: Coefficients) -> Iterate:
        most = found.point.deviance + _SLACK * (found.point.deviance + found.point.weight)
        for halvings in range(_MOST_HALVINGS):
            if after := self.at(found.at.moved(step, 0.5**halvings), most):
                return after
        raise not_converged(self.model)

    def _check_separation(self, step: Coefficients) -> None:
        """A step that takes some rows toward their own bounds, and moves no other, is proof."""

        def moves(batch: Batch) -> tuple[Array, Array]:
            change = batch.matrix.dot(step.theta) + effects_on(self.effects, step.values, batch)[0]
            return change, open_edges(self.model, self.observed(None, batch).y) * change

        def tally(batch: Batch) -> Array:
            change, outward = moves(batch)
            astray = (np.abs(change) > 1e-4) & (outward <= 0)
            return np.array([np.count_nonzero(outward > _MARCHING), np.count_nonzero(astray)])

        marching, astray = self.rows.reduce(tally)
        if marching and not astray:
            raise Separated(lambda batch: moves(batch)[1] > _MARCHING, int(marching))

    def reweighted(self, multiples: Callable[[Batch], Array]) -> AbsorbedProblem:
        """Under other weights, without the levels whose outcome then never varies."""
        if not self.model.family.discrete:
            return replace(self, multiples=multiples)
        dropped = [np.zeros(len(each.levels), bool) for each in self.effects]

        def kept(batch: Batch) -> Array:
            codes = (each.codes(batch.block, batch.frame.used) for each in self.effects)
            gone = np.any([levels[at] for levels, at in zip(dropped, codes, strict=True)], axis=0)
            return np.asarray(multiples(batch) * ~gone)

        def interior(batch: Batch) -> Array:
            return _away_from_bounds(self.model, self.rows, batch) * kept(batch)

        while True:
            before, dropped = dropped, at_a_bound(self.rows, self.effects, interior)
            if all(levels.all() for levels in dropped):
                raise BetahatError("No level of the absorbed effects has outcomes that vary.")
            if all(map(np.array_equal, before, dropped)):
                return replace(self, multiples=kept)

    def solve(self, start: Coefficients | None = None) -> Iterate:
        """As `maximise`, with the negative binomial's θ estimated too."""
        if not isinstance(self.model.family, NegativeBinomial):
            return self.maximise(start)

        def given(theta: float, last: Iterate | None) -> Iterate:
            model = self.model._replace(family=NegativeBinomial(theta=theta))
            return replace(self, model=model).maximise(last.at if last else start)

        def passes(found: Iterate, measure: Callable[[Observations, Array], Any]) -> Any:
            def of(batch: Batch) -> Any:
                rows = self.observed(found.at, batch)
                return measure(rows, self._eta(rows, found.at.theta))

            return self.rows.reduce(of)

        return negative_binomial(self.model, given, passes)


def solve_absorbed(model: GLMSpec, rows: Rows) -> tuple[AbsorbedProblem, Iterate, list[Note]]:
    """The problem without the rows that infinite estimates fit exactly, and its maximum."""
    notes: list[Note] = []
    interior = partial(_away_from_bounds, model, rows) if model.family.discrete else None
    while True:
        rows, effects, dropped = informative(rows, interior)
        problem, notes = AbsorbedProblem(model, rows, effects), notes + dropped
        try:
            found = problem.solve()
        except Separated as proof:
            if proof.count == rows.reduce(lambda batch: batch.n):
                raise BetahatError(
                    "The terms and the absorbed effects predict every outcome perfectly, so no "
                    "coefficient has a finite estimate. Use fewer terms."
                ) from None
            rows = keeping(rows, partial(_not_separated, rows, proof.rows))
            text = (
                f"Dropped {counted(proof.count, 'row')} whose outcomes the terms and the absorbed "
                "effects predict perfectly. A term that does so has no finite estimate."
            )
            notes.append(Note("separation", text))
        else:
            return problem, found, notes


def _not_separated(rows: Rows, separated: Callable[[Batch], Mask], block: Block) -> Mask:
    batch = rows.batch(block)
    return np.asarray(~batch.spread(separated(batch)))


def _away_from_bounds(model: GLMSpec, rows: Rows, batch: Batch) -> Array:
    """For each bound that only an infinite η reaches, whether each response is away from it."""
    edges = open_edges(model, observations(rows.design.formula, batch).y)
    return np.array([edges != -1, edges != 1])
