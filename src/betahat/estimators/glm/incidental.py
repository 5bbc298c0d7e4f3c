"""Removing the bias that many effects, each from few rows, give a binomial model's coefficients."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array
from betahat.design.batch import Batch
from betahat.design.effects import EffectLevels
from betahat.design.weights import SAMPLING
from betahat.estimators.glm.absorbed import AbsorbedProblem, Iterate
from betahat.estimators.glm.model import observations
from betahat.estimators.glm.newton import not_converged
from betahat.linalg.conditional import ConditionalLogit
from betahat.linalg.factor import Factor
from betahat.linalg.solution import Solution
from betahat.notes import Note, option

# Conditioning is for levels of at most this many trials on average, and in the largest.
SHORT, _LONGEST = 12, 1000
_MOST_OTHERS = 100
# With fewer trials to a level than this, the first-order correction leaves a clear bias.
_TOO_SHORT = 4
_WHY = "An effect that rests on few rows biases a binomial model's coefficients away from zero."
_BY_ML = "For the uncorrected estimates, use " + option("method", "ML") + "."


class BiasCorrected(NamedTuple):
    """The estimates without that bias, with the effects estimated again beside them.

    Attributes:
        chances: After conditioning, each row's chance given its level's total, by its position.
    """

    found: Iterate
    note: Note
    chances: Array | None = None


def corrected(problem: AbsorbedProblem, found: Iterate) -> BiasCorrected:
    """By conditioning, for a logit of short groups, and otherwise by a first-order correction."""
    system = found.demeaning.system
    largest = problem.effects[system.first]
    trials = _trials(problem)
    mean = trials / len(largest.levels) if trials else largest.levels.counts.mean()
    short = trials and mean <= SHORT and largest.levels.counts.max() <= _LONGEST
    plain = largest.width == 1 and system.size <= _MOST_OTHERS
    if short and plain and problem.model.link.function == "logit" and found.point.step.rank > 1:
        return _conditional(problem, found, largest)
    text = f"{_WHY} These are corrected for that, by Fernández-Val and Weidner's method."
    note = Note("bias_corrected", text, _BY_ML)
    if mean < _TOO_SHORT * largest.width:
        text += f" With {mean:.1f} rows to a level, a large bias may remain."
        remedy = "It is removed exactly under the logit link, with one large effect and no slopes."
        note = Note("bias_remains", text, remedy)
    return BiasCorrected(_given(problem, found, _first_order(problem, found)), note)


def _trials(problem: AbsorbedProblem) -> int:
    """How many trials the rows count; 0 unless those and their events are whole numbers."""

    def measure(batch: Batch) -> Array:
        rows = observations(problem.rows.design.formula, batch)
        counts = np.array([batch.weights, batch.weights * rows.y])
        return np.array([rows.total_weight, (np.abs(counts - counts.round()) > 1e-8).sum()])

    total, fractional = problem.rows.reduce(measure)
    return 0 if fractional or problem.rows.frame_spec.weight_type is SAMPLING else round(total)


def _given(problem: AbsorbedProblem, found: Iterate, move: Array) -> Iterate:
    """The best effects, once the slopes have made this `move` in the orthonormal basis."""
    solution = found.point.step
    theta, slopes = found.at.theta + solution.basis[:, 1:] @ move, np.flatnonzero(solution.kept)[1:]
    held = np.eye(len(theta))[slopes]
    held[:, -1] = theta[slopes]
    return replace(problem, constraints=held).maximise(found.at) if len(slopes) else found


def _first_order(problem: AbsorbedProblem, found: Iterate) -> Array:
    """½(X̃ᵀWX̃)⁻¹Σhᵢ(μ″/μ′)x̃ᵢ, for demeaned rows x̃ and the effects' leverages h.

    That is minus the bias, by Fernández-Val and Weidner (2016).
    """
    model, demeaning = problem.model, found.demeaning

    def measure(batch: Batch) -> Array:
        rows = problem.observed(found.at, batch)
        mean = model.link.moments(eta := rows.eta(found.at.theta))
        leverage = model.information(rows, mean) * demeaning.leverage_by_level(batch)
        if problem.multiples:  # each copy of a level has its own effect, and adds its own bias
            leverage *= problem.multiples(batch)
        within = batch.matrix.dense - demeaning.fitted(batch)
        return np.asarray(within @ (leverage * model.weight_slope(eta, mean)[0]) / 2)

    return np.asarray(problem.rows.reduce(measure) @ found.point.step.basis[:, 1:])


def _conditional(problem: AbsorbedProblem, found: Iterate, largest: EffectLevels) -> BiasCorrected:
    """The `largest` effect is conditioned out, and the others are estimated with the slopes."""
    problem.rows.source.require_memory("A conditional logit")
    solution, demeaning = found.point.step, found.demeaning

    def gathered(batch: Batch) -> Array:
        rows, trials = problem.observed(found.at, batch), batch.weights
        codes, values = zip(*(each.rows(batch) for each in problem.effects), strict=True)
        others = demeaning.system.orthonormal(codes, values)[1].T
        slopes = solution.basis[:, 1:].T @ (batch.matrix.dense - demeaning.fitted(batch))
        marks = [batch.positions(), codes[demeaning.system.first], trials, trials * rows.y]
        return np.vstack([*marks, rows.weights / trials, rows.eta(found.at.theta), others, slopes])

    table = problem.rows.gather(gathered)
    positions, groups, trials, events = table[:4].round().astype(np.intp)
    used = trials * (table[4] > 0)
    owner = np.repeat(np.arange(len(used)), used)  # a row for each trial
    y = 1.0 * (np.arange(len(owner)) - (used.cumsum() - used)[owner] < events[owner])
    weights, eta = table[4:6, owner]
    if not (fit := ConditionalLogit(table[6:, owner], y, eta, groups[owner], weights).maximise()):
        raise not_converged(problem.model)
    slopes = slice(1 - solution.rank, None)
    final = _given(problem, found, fit.coefficients[slopes])
    # The slopes take the conditional information, net of the other effects.
    r = final.point.step.factor.r.copy()
    root = np.linalg.cholesky(fit.information).T[slopes, slopes]
    r[np.flatnonzero(solution.kept)[1:]] = root @ solution.coordinates[1:]
    step = Solution.of(Factor.of(r), solution.shift)
    chances = np.zeros(positions.max() + 1)
    chances[positions] = np.bincount(owner, fit.chances, len(trials)) / trials
    text = f"{_WHY} These avoid that, by conditioning on each `{largest.effect.group}`'s total."
    note = Note("conditional", text, _BY_ML)
    return BiasCorrected(final._replace(point=final.point._replace(step=step)), note, chances)
