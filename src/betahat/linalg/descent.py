"""The inner loops of the elastic net, which minimises ½‖y − Zβ‖² + l₁‖β‖₁ + ½l₂‖β‖².

Every kernel works on a matrix `m` and a vector `state` = target − mᵀβ, in one of two forms. If
`crossed`, m is ZᵀZ and the state is Zᵀ(y − Zβ). Otherwise m is Zᵀ and the state is the residual.
Only the `candidates` among the rows of m are read, and only their coefficients may be nonzero.
"""

from __future__ import annotations

import math

import numpy as np

from betahat.arrays import Array, Indices
from betahat.linalg.compiled import compiled

# Added to the diagonal of the factored matrix, in proportion. Along a dependence among the columns
# Newton's step is then long but finite, and stops where it takes a coefficient to zero.
JITTER = 1e-12
MOST_JOINING = 64
# The multiplications after which a kernel returns, so that Ctrl-C is seen.
WORK = 2e8
_DEPENDENT = 1e-9
_MOST_ROUNDS = 50
_FAST = {"reassoc", "contract"}


@compiled(fastmath=_FAST)
def _dot(a: Array, b: Array) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@compiled(fastmath=_FAST)
def _subtract(a: Array, times: float, b: Array) -> None:
    for i in range(len(a)):
        a[i] -= times * b[i]


@compiled
def restate(m: Array, state: Array, beta: Array, candidates: Indices) -> None:
    """Take mᵀβ from a fresh copy of the target, which clears the rounding of many updates."""
    for j in candidates:
        if beta[j]:
            _subtract(state, beta[j], m[j])


@compiled
def violation(
    m: Array, crossed: bool, state: Array, beta: Array, candidates: Indices, l1: float, l2: float
) -> float:
    """The largest breach of the conditions gⱼ = l₁·sign βⱼ, or |gⱼ| ≤ l₁ where βⱼ = 0."""
    worst = 0.0
    for j in candidates:
        pull = (state[j] if crossed else _dot(m[j], state)) - l2 * beta[j]
        breach = abs(pull - math.copysign(l1, beta[j])) if beta[j] else abs(pull) - l1
        if breach > worst or math.isnan(breach):
            worst = breach
    return worst


@compiled
def descend(
    m: Array,
    crossed: bool,
    state: Array,
    beta: Array,
    candidates: Indices,
    l1: float,
    l2: float,
    diagonal: Array,
    tolerance: float,
    sweeps: int,
) -> None:
    """Coordinate descent (Friedman, Hastie and Tibshirani 2010), for l₂ > 0."""
    for _ in range(sweeps):
        largest = 0.0
        for j in candidates:
            pull = (state[j] if crossed else _dot(m[j], state)) + diagonal[j] * beta[j]
            new = (
                math.copysign(abs(pull) - l1, pull) / (diagonal[j] + l2) if abs(pull) > l1 else 0.0
            )
            step = new - beta[j]
            if step:
                _subtract(state, step, m[j])
                beta[j] = new
                largest = max(largest, abs(step) * (diagonal[j] + l2))
        if largest <= tolerance / 10:
            return


@compiled
def _forward(r: Array, size: int, b: Array) -> None:
    """Solve Rᵀx = b in place."""
    for i in range(size):
        b[i] /= r[i, i]
        _subtract(b[i + 1 : size], b[i], r[i, i + 1 : size])


@compiled(fastmath=_FAST)
def _remove(r: Array, size: int, place: int) -> None:
    """Delete a column of the triangular R, and restore its shape by Givens rotations."""
    for i in range(size):
        row = r[i, place if i <= place else i - 1 : size]
        for k in range(len(row) - 1):
            row[k] = row[k + 1]
    for i in range(place, size - 1):
        upper, lower = r[i, i : size - 1], r[i + 1, i : size - 1]
        length = math.sqrt(upper[0] * upper[0] + lower[0] * lower[0])
        cos, sin = upper[0] / length, lower[0] / length
        for k in range(len(upper)):
            upper[k], lower[k] = cos * upper[k] + sin * lower[k], cos * lower[k] - sin * upper[k]


@compiled
def settle(
    m: Array,
    crossed: bool,
    state: Array,
    beta: Array,
    candidates: Indices,
    l1: float,
    l2: float,
    diagonal: Array,
    tolerance: float,
    r: Array,
    active: Indices,
    size: int,
) -> int:
    """The active-set method (Osborne, Presnell and Turlach 2000). It gives the new `size`.

    With the signs fixed the objective is quadratic, so one Newton step solves it. A round admits
    the columns that most breach the conditions, then steps, dropping each column whose coefficient
    reaches zero on the way. The first `size` of `active` are the nonzero coefficients, and `r`
    holds the Cholesky factor of their ZᵀZ + l₂I. Both are kept up to date.
    """
    room = len(active)
    signs, slope, step, start = np.empty(room), np.empty(room), np.empty(room), np.empty(room)
    pulls = np.empty(len(candidates))
    work = 0.0
    for turn in range(_MOST_ROUNDS):
        unsettled = False
        for i in range(size):
            j = active[i]
            start[i], signs[i] = beta[j], math.copysign(1.0, beta[j])
            slope[i] = (state[j] if crossed else _dot(m[j], state)) - l2 * beta[j] - l1 * signs[i]
            unsettled |= abs(slope[i]) > tolerance / 2

        # At a new λ the old columns move first, which clears most of the others' breaches.
        before = size
        if turn or not unsettled:
            for k in range(len(candidates)):
                j = candidates[k]
                pulls[k] = 0.0 if beta[j] else state[j] if crossed else _dot(m[j], state)
            for _ in range(MOST_JOINING):
                best, pull = -1, l1 + tolerance / 2
                for k in range(len(candidates)):
                    if abs(pulls[k]) > pull:
                        best, pull = k, abs(pulls[k])
                if best < 0 or size == room:
                    break
                j, sign = candidates[best], math.copysign(1.0, pulls[best])
                pulls[best] = 0.0
                for i in range(size):
                    step[i] = m[j, active[i]] if crossed else _dot(m[j], m[active[i]])
                _forward(r, size, step)
                pivot = diagonal[j] + l2 - _dot(step[:size], step[:size])
                if size > before and pivot < _DEPENDENT * diagonal[j]:
                    continue  # it can only replace a column, and that is done one at a time
                for i in range(size):
                    r[i, size] = step[i]
                r[size, size] = math.sqrt((pivot if pivot > 0 else 0.0) + JITTER * diagonal[j])
                active[size], start[size], signs[size], slope[size] = j, 0, sign, sign * (pull - l1)
                size += 1
        if size == before and not unsettled:
            break
        work += (size - before + 2) * size * (size + len(state)) + len(candidates) * len(state)

        while size:
            for i in range(size):
                step[i] = slope[i]
            _forward(r, size, step)
            share, leaving = 1.0, -1
            for i in range(size - 1, -1, -1):
                step[i] = (step[i] - _dot(r[i, i + 1 : size], step[i + 1 : size])) / r[i, i]
                if signs[i] * (beta[active[i]] + share * step[i]) <= 0:
                    share, leaving = -beta[active[i]] / step[i] if step[i] else 0.0, i
            for i in range(size):
                beta[active[i]] += share * step[i]
                slope[i] *= 1 - share
            if leaving < 0:
                break
            beta[active[leaving]] = 0.0
            _subtract(state, -start[leaving], m[active[leaving]])
            _remove(r, size, leaving)
            size -= 1
            for i in range(leaving, size):
                active[i], start[i] = active[i + 1], start[i + 1]
                signs[i], slope[i] = signs[i + 1], slope[i + 1]
            work += 3 * size * size
        for i in range(size):
            _subtract(state, beta[active[i]] - start[i], m[active[i]])
        if turn and work > WORK:
            break
    return size
