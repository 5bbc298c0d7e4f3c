"""One penalised path of a generalised linear model, by proximal Newton (Lee et al. 2014).

A pass for the information costs many times one for the gradient, so the information is kept for as
long as each step is much shorter than the last, and the latest steps correct for its age. A path
is a generator that asks for each pass, so that one reading of the rows can serve all the folds.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Generator
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array
from betahat.linalg.elastic import ConvergenceError
from betahat.linalg.quadratic import Quadratic
from betahat.linalg.standardized import Scaling

_MOST_STEPS, _MOST_HALVINGS = 300, 40
# Steps are measured by the root of the share of the null deviance that they remove.
_LONG = 0.3
_CONTRACTION = 0.15
# Older secants mislead, as the information changes along a path. So do nearly parallel ones.
_MOST_SECANTS, _PARALLEL = 2, 1e-2
# The objective may rise by this share of the null deviance through rounding alone.
_SLACK = 1e-11


class Query(NamedTuple):
    """A request for the gradient at θ without a `fold` and, if it is `full`, for the rest too."""

    theta: Array
    fold: int
    full: bool


class Derivatives(NamedTuple):
    """The answer to a query. The deviance is infinite if some mean is impossible.

    Attributes:
        quadratic: For a full query, makes the approximation there.
    """

    slope: Array
    deviance: float = math.nan
    quadratic: Callable[[Scaling], Quadratic] | None = None


class TrainingSet(NamedTuple):
    """All the rows but a `fold`, which is −1 for none. `scaling` has the intercept as a column."""

    fold: int
    scaling: Scaling
    weight: float


class _Checked(NamedTuple):
    """Coefficients whose deviance is known, with the approximation there."""

    beta: Array
    slope: Array
    deviance: float
    quadratic: Quadratic


class _Secants:
    """Anderson's (1965) acceleration of the steps that one information matrix gives.

    A secant holds how much the target, and the step to it, changed between two points at one λ.
    That depends on the matrix's error and not on λ, so it corrects the steps at later λs too.
    """

    def __init__(self) -> None:
        self._secants: deque[Array] = deque(maxlen=_MOST_SECANTS)
        self._last: tuple[float, Array] | None = None

    def corrected(self, penalty: float, beta: Array, target: Array) -> Array:
        """Where the steps would end, if the first leads from `beta` to `target`."""
        now = np.array([target, target - beta])
        if self._last and self._last[0] == penalty:
            change = now - self._last[1]
            if size := np.linalg.norm(change[1]):
                self._secants.append(change / size)
        self._last = penalty, now
        if not self._secants:
            return target
        of_targets, of_steps = np.stack(self._secants, axis=2)
        shares = np.linalg.lstsq(of_steps, now[1], rcond=_PARALLEL)[0]
        return np.asarray(target - of_targets @ shares * (target != 0))


class ProximalPath:
    """Minimises deviance/2Σw plus the penalty, until a step is shorter than the `tolerance`."""

    _checked: _Checked

    def __init__(
        self, rows: TrainingSet, l1_ratio: float, tolerance: float, advance: Callable[[float], None]
    ) -> None:
        self._rows, self._l1_ratio, self._tolerance = rows, l1_ratio, tolerance
        self._advance, self._unit = advance, 0.0

    def thetas(self, null: Array, penalties: Array) -> Generator[Query, Derivatives, Array]:
        """θ at each λ, from that of the `null` model."""
        scaling = self._rows.scaling
        beta = null[:-1] * scaling.scales
        first = yield self._query(beta, full=True)
        if math.isinf(first.deviance):
            raise ConvergenceError(penalties[0])
        self._adopt(beta, first)
        # Where the null model is perfect, the rounding error of η sets the scale.
        self._unit = max(first.deviance, 1e-10 * self._checked.quadratic.square(beta), 1e-200)
        betas = np.empty((len(penalties), len(beta)))
        for row, penalty in zip(betas, penalties.tolist(), strict=True):
            try:
                row[:] = yield from self._minimum(penalty * self._rows.weight)
            except ConvergenceError:
                raise ConvergenceError(penalty) from None
            self._advance(1)
        return scaling.thetas(betas)

    def _query(self, beta: Array, *, full: bool) -> Query:
        return Query(np.append(beta * self._rows.scaling.factor, 0), self._rows.fold, full)

    def _adopt(self, beta: Array, found: Derivatives) -> None:
        assert found.quadratic is not None
        quadratic = found.quadratic(self._rows.scaling)
        self._checked = _Checked(beta, found.slope, found.deviance, quadratic)
        self._secants = _Secants()
        self._move(beta, found.slope)

    def _move(self, beta: Array, slope: Array) -> None:
        self._beta = beta
        self._checked.quadratic.expand(beta, slope)

    def _minimum(self, penalty: float) -> Generator[Query, Derivatives, Array]:
        """Quick steps ask for the gradient alone. If they stall, their end is checked; and if the
        objective has risen, the search goes back and takes only Newton's steps, halved as needed.
        """
        before, quick = math.inf, True
        for _ in range(_MOST_STEPS):
            beta, checked = self._beta, self._checked
            target = checked.quadratic.minimum(beta, penalty, self._l1_ratio, self._pause)
            guess = self._secants.corrected(penalty, beta, target)
            square = max(checked.quadratic.square(end - beta) for end in (target, guess))
            length = math.sqrt(square / self._unit)
            contracting = length <= _CONTRACTION * before
            if length < self._tolerance * (1 if contracting else _CONTRACTION**2):
                return target
            if quick and contracting and length < _LONG:
                slope = (yield self._query(guess, full=False)).slope
                if quick := bool(np.isfinite(slope).all()):
                    self._move(guess, slope)
                    before = length
                    continue
            before = math.inf
            if beta is checked.beta:
                yield from self._descend(target, penalty)
            elif not (yield from self._improves(beta, penalty)):
                self._move(checked.beta, checked.slope)
                quick = False
        raise ConvergenceError(penalty)

    def _pause(self) -> None:
        self._advance(0)

    def _descend(self, target: Array, penalty: float) -> Generator[Query, Derivatives, None]:
        for _ in range(_MOST_HALVINGS):
            if (yield from self._improves(target, penalty)):
                return
            target = (target + self._beta) / 2
        raise ConvergenceError(penalty)

    def _improves(self, beta: Array, penalty: float) -> Generator[Query, Derivatives, bool]:
        """Go on from `beta` if it is no worse than the last point that was checked."""
        found, last = (yield self._query(beta, full=True)), self._checked
        rise = (found.deviance - last.deviance) / 2
        rise += penalty * (self._size(beta) - self._size(last.beta))
        if better := rise <= _SLACK * self._unit:
            self._adopt(beta, found)
        return better

    def _size(self, beta: Array) -> float:
        beta, ratio = np.delete(beta, self._rows.scaling.free), self._l1_ratio
        return float(ratio * np.abs(beta).sum() + (1 - ratio) * (beta @ beta) / 2)
