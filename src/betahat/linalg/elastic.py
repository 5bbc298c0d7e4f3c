"""The elastic net's path: minimise ½‖y − Zβ‖² + λ(a‖β‖₁ + ½(1 − a)‖β‖²) for a falling λ.

Each solution starts from the last. The strong rule (Tibshirani et al. 2012) picks candidates, the
problem is solved on those, and any other column that breaches the optimality conditions joins them.

The lasso uses the active-set method throughout: its Cholesky factor does not depend on λ, so a step
costs about as much as a sweep of coordinate descent, and is exact. With a ridge term the factor
must be made afresh, so coordinate descent goes first, for about as long as that would take.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from betahat.arrays import Array, Indices, Mask
from betahat.linalg import descent
from betahat.linalg.compiled import interpreted
from betahat.linalg.standardized import Problem

_NARROW, _NARROW_WITH_RIDGE, _MOST_AT_ONCE = 400, 64, 1000
_FEWEST_CANDIDATES = 128
_MOST_STEPS = 200
# Solving for the residual loses digits when l₂ is tiny. The active-set method then finishes.
_MOST_DUAL_SOLVES = 3
_LEAST_DUAL_RIDGE = 1e-9
_BISECTIONS = 30


class ConvergenceError(ArithmeticError):
    """The optimality conditions could not be met. The argument is the λ."""


def elastic_path(
    problem: Problem,
    penalties: Array,
    l1_ratio: float,
    advance: Callable[[float], None] = lambda steps: None,
) -> Array:
    """The coefficients of Z, a row for each λ.

    `advance` is called often, with the number of λ finished. It may raise to stop the work.
    """
    if not l1_ratio:
        betas = problem.ridge(penalties, lambda: advance(0))
        advance(len(penalties))
        return problem.completed(betas)
    betas = np.empty((len(penalties), len(problem.diagonal)))
    if _solved_at_once(problem, penalties * l1_ratio, penalties * (1 - l1_ratio), betas):
        advance(len(penalties))
        return problem.completed(betas)
    solver = WarmSolver(problem, advance)
    for beta, penalty in zip(betas, penalties.tolist(), strict=True):
        if not solver.solve(penalty * l1_ratio, penalty * (1 - l1_ratio)):
            raise ConvergenceError(penalty)
        beta[:] = solver.beta
        advance(1)
    return problem.completed(betas)


def _sizes(problem: Problem) -> tuple[float, float]:
    return float(problem.response) ** 0.5, float(problem.diagonal.max())


def _solved_at_once(problem: Problem, l1s: Array, l2s: Array, betas: Array) -> bool:
    """Fill in a narrow path by one call, since Python's part in each λ would be most of it."""
    width = len(problem.diagonal)
    narrow = width <= (_NARROW_WITH_RIDGE if l2s.any() else _NARROW)
    if not (problem.crossed and narrow) or len(l1s) > _MOST_AT_ONCE or l2s.any() != l2s.all():
        return False
    data = problem.matrix, problem.crossed, problem.target, problem.diagonal, *_sizes(problem)
    with interpreted(descent.whole_path, small=width <= descent.SHORT):
        return descent.whole_path(*data, l1s, l2s, np.arange(width), betas)


class WarmSolver:
    """One path's coefficients, and what carries over from one λ, or one y, to the next."""

    def __init__(
        self, problem: Problem, advance: Callable[[float], None], start: Array | None = None
    ) -> None:
        self._problem, self._advance = problem, advance
        self._sizes = _sizes(problem)
        self._start(start)

    def _start(self, start: Array | None = None) -> None:
        problem = self._problem
        self.beta = np.zeros(len(problem.diagonal))
        if start is not None:
            problem.load(np.flatnonzero(start))
            self.beta = np.where(problem.diagonal > 0, start, 0)
        self.recompute_state()
        self._l1 = self._l2 = 0.0
        self._factor, self._active, self._size = np.empty((0, 0)), np.empty(0, np.intp), 0
        self._stale = bool(self.beta.any())

    def recompute_state(self) -> None:
        """Find the state afresh, as is needed once the problem's y has changed."""
        self._state = self._problem.target.copy()
        descent.recompute_state(
            self._problem.matrix, self._state, self.beta, np.flatnonzero(self.beta)
        )

    def solve(self, l1: float, l2: float) -> bool:
        """Move to the solution at these penalties, and say whether it was reached."""
        if self._l2 and not l2:  # only the ridge term kept dependent columns apart
            self._start()
        threshold, self._l1, self._l2 = min(max(2 * l1 - self._l1, l1 / 2), l1), l1, l2
        chosen = self.beta != 0
        joining = self._strongest(chosen, threshold)
        while True:
            chosen[joining] = True
            self._problem.load(joining)
            if not self._solve_among(np.flatnonzero(chosen)):
                return False
            if not (joining := self._strongest(chosen, l1)).size:
                return True

    def _strongest(self, chosen: Mask, threshold: float) -> Indices:
        """Other columns whose pull passes the threshold: at most as many again as are chosen."""
        found, pulls = self._problem.above(self._state, threshold, chosen)
        if len(found) > (most := max(int(np.count_nonzero(chosen)), _FEWEST_CANDIDATES)):
            found = found[np.argsort(-pulls, kind="stable")[:most]]
        return found

    def _allowed(self, candidates: Indices) -> Array:
        diagonal = self._problem.diagonal
        return descent.allowances(self.beta, candidates, diagonal, self._l1, *self._sizes)

    def _solve_among(self, candidates: Indices) -> bool:
        """Meet the conditions on these columns, by the cheapest method that has not yet failed."""
        problem, l1, l2 = self._problem, self._l1, self._l2
        shared = (problem.matrix, problem.crossed, self._state, self.beta, candidates, l1, l2)
        width = len(self._state)
        sweeps = 20 + min(len(candidates), width) // 8 if l2 else 0
        stale, duals = bool(l2) or self._stale, _MOST_DUAL_SOLVES if l2 > _LEAST_DUAL_RIDGE else 0
        for _ in range(_MOST_STEPS + len(candidates)):
            self._advance(0)
            allowed = self._allowed(candidates)
            if sweeps:
                now = min(sweeps, int(descent.WORK // (len(candidates) * width + 1)) + 1)
                descent.coordinate_descent(*shared, problem.diagonal, allowed, now)
                sweeps -= now
            elif duals and stale and np.count_nonzero(self.beta) > 1.5 * width + _FEWEST_CANDIDATES:
                self._dual_newton(candidates)
                duals -= 1
            else:
                self._prepare_factor(stale)
                held = (self._factor, self._active, self._size)
                self._size = descent.active_set(*shared, problem.diagonal, allowed, *held)
                stale = self._stale = False
            self._state[:] = problem.target
            descent.recompute_state(problem.matrix, self._state, self.beta, candidates)
            if descent.optimal(*shared, self._allowed(candidates)):
                return True
        return False

    def _prepare_factor(self, stale: bool) -> None:
        """Leave space in the factor for the columns that may join, and remake it if it is stale."""
        size = self._size
        if stale:
            active = np.flatnonzero(self.beta)
            gram, size = self._problem.gram(active), len(active)
            # The trace alone would let one long column swamp the others.
            sizes = np.minimum(gram.trace(), size * np.maximum(gram.diagonal(), 1))
            gram.flat[:: size + 1] += self._l2 + descent.JITTER * sizes
            factor = np.linalg.cholesky(gram).T
        else:
            active, factor = self._active[:size], self._factor[:size, :size]
        if grow := len(self._active) < min(size + descent.MOST_JOINING, len(self.beta)):
            capacity = min(size + size // 2 + 2 * descent.MOST_JOINING, len(self.beta))
            self._factor, self._active = np.empty((capacity, capacity)), np.empty(capacity, np.intp)
        if grow or stale:
            self._factor[:size, :size], self._active[:size], self._size = factor, active, size

    def _dual_newton(self, candidates: Indices) -> None:
        """With far more nonzero coefficients than rows, solve for the residual r instead.

        β = soft(Zᵀr)/l₂, and r minimises ½‖r − y‖² + ½l₂‖β‖², which is convex and piecewise
        quadratic. Newton's method with a line search ends when the signs stop changing.
        """
        z, y, l1, l2 = self._problem.matrix[candidates], self._problem.target, self._l1, self._l2

        def coefficients(pulls: Array) -> Array:
            return (pulls - pulls.clip(-l1, l1)) / l2

        residual = self._state.copy()
        pulls = z @ residual
        for _ in range(_MOST_STEPS):
            self._advance(0)
            beta = coefficients(pulls)
            active = z[beta != 0]
            hessian = np.eye(len(y)) + active.T @ active / l2
            step = np.linalg.solve(hessian, y - residual - beta @ z)
            change = z @ step
            if (np.sign(coefficients(pulls + change)) == np.sign(beta)).all():
                # One step of refinement: rounding in the pulls is magnified by 1/l₂.
                beta = coefficients(pulls + change)
                signed = beta != 0
                slope = active @ (y - beta @ z) - l2 * beta[signed] - l1 * np.sign(beta[signed])
                absorbed = active @ np.linalg.solve(hessian, slope @ active) / l2
                beta[signed] += (slope - absorbed) / l2
                break
            low, high = 0.0, 1.0
            for _ in range(_BISECTIONS):
                share = (low + high) / 2
                rising = (residual + share * step - y) @ step
                rising += coefficients(pulls + share * change) @ change
                low, high = (low, share) if rising > 0 else (share, high)
            residual += high * step
            pulls += high * change
        self.beta[candidates] = beta
