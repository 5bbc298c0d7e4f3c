"""The inner loops of the elastic net, which minimises ½‖y − Zβ‖² + l₁‖β‖₁ + ½l₂‖β‖².

Every kernel works on a matrix `m` and a vector `state` = target − mᵀβ, in one of two forms. If
`crossed`, m is ZᵀZ and the state is Zᵀ(y − Zβ). Otherwise m is Zᵀ and the state is the residual.
Only the `candidates` among the rows of m are read, and only their coefficients may be nonzero.
A column's pull is its entry of Zᵀ(y − Zβ), the objective's downhill slope without the penalty.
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
# The optimality conditions hold to this share of the response's standard deviation, or to a
# millionth of the penalty if that is less, unless rounding allows no better.
_TOLERANCE = 1e-10
_OF_PENALTY = 1e-6
_ROUNDING = 2e-14
_MOST_ATTEMPTS = 10
_DEPENDENT = 1e-9
_MOST_ROUNDS = 50
# Up to this length a sum is taken in order, so that it has the same bits compiled or not.
SHORT = 12


@compiled(fastmath={"reassoc", "contract"})
def _long_dot(a: Array, b: Array) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@compiled
def _dot(a: Array, b: Array) -> float:
    if len(a) > SHORT:
        return _long_dot(a, b)
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@compiled
def _subtract(a: Array, times: float, b: Array) -> None:
    for i in range(len(a)):
        a[i] -= times * b[i]


@compiled
def recompute_state(m: Array, state: Array, beta: Array, candidates: Indices) -> None:
    """Take mᵀβ from a fresh copy of the target, which clears the rounding of many updates."""
    for j in candidates:
        if beta[j]:
            _subtract(state, beta[j], m[j])


@compiled
def allowances(
    beta: Array, candidates: Indices, diagonal: Array, l1: float, spread: float, largest: float
) -> Array:
    """For each candidate, the breach that is allowed, with the rounding error in zᵀ(y − Zβ).

    `spread` is ‖y‖, and `largest` is the largest entry of `diagonal`, that of ZᵀZ. An entry below
    1 is what the free columns left, and has the rounding error of the whole.
    """
    allowed, size = np.empty(len(beta)), spread
    for j in candidates:
        allowed[j] = math.sqrt(min(max(diagonal[j], 1.0), largest))
        size += abs(beta[j]) * allowed[j]
    for j in candidates:
        allowed[j] = min(_TOLERANCE * spread, _OF_PENALTY * l1) + _ROUNDING * size * allowed[j]
    return allowed


@compiled
def optimal(
    m: Array,
    crossed: bool,
    state: Array,
    beta: Array,
    candidates: Indices,
    l1: float,
    l2: float,
    allowed: Array,
) -> bool:
    """Whether the conditions hold: gⱼ = l₁·sign βⱼ, or |gⱼ| ≤ l₁ where βⱼ = 0."""
    for j in candidates:
        pull = (state[j] if crossed else _dot(m[j], state)) - l2 * beta[j]
        breach = abs(pull - math.copysign(l1, beta[j])) if beta[j] else abs(pull) - l1
        if not breach <= allowed[j]:
            return False
    return True


@compiled
def coordinate_descent(
    m: Array,
    crossed: bool,
    state: Array,
    beta: Array,
    candidates: Indices,
    l1: float,
    l2: float,
    diagonal: Array,
    allowed: Array,
    sweeps: int,
) -> None:
    """Coordinate descent (Friedman, Hastie and Tibshirani 2010), for l₂ > 0."""
    for _ in range(sweeps):
        moving = False
        for j in candidates:
            pull = (state[j] if crossed else _dot(m[j], state)) + diagonal[j] * beta[j]
            new = (
                math.copysign(abs(pull) - l1, pull) / (diagonal[j] + l2) if abs(pull) > l1 else 0.0
            )
            step = new - beta[j]
            if step:
                _subtract(state, step, m[j])
                beta[j] = new
                moving |= abs(step) * (diagonal[j] + l2) > allowed[j] / 10
        if not moving:
            return


@compiled
def _forward(r: Array, size: int, b: Array) -> None:
    """Solve Rᵀx = b in place."""
    for i in range(size):
        b[i] /= r[i, i]
        _subtract(b[i + 1 : size], b[i], r[i, i + 1 : size])


@compiled
def _border(
    m: Array, crossed: bool, r: Array, active: Indices, size: int, j: int, scratch: Array
) -> float:
    """Put column j beside the factor of `size` active ones, and give what they explain of it."""
    for i in range(size):
        scratch[i] = m[j, active[i]] if crossed else _dot(m[j], m[active[i]])
    _forward(r, size, scratch)
    for i in range(size):
        r[i, size] = scratch[i]
    return _dot(scratch[:size], scratch[:size])


@compiled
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
def active_set(
    m: Array,
    crossed: bool,
    state: Array,
    beta: Array,
    candidates: Indices,
    l1: float,
    l2: float,
    diagonal: Array,
    allowed: Array,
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
    capacity = len(active)
    signs, slope = np.empty(capacity), np.empty(capacity)
    step, start = np.empty(capacity), np.empty(capacity)
    pulls = np.empty(len(candidates))
    work = 0.0
    for turn in range(_MOST_ROUNDS):
        unsettled = False
        for i in range(size):
            j = active[i]
            start[i], signs[i] = beta[j], math.copysign(1.0, beta[j])
            slope[i] = (state[j] if crossed else _dot(m[j], state)) - l2 * beta[j] - l1 * signs[i]
            unsettled |= abs(slope[i]) > allowed[j] / 2

        # At a new λ the old columns move first, which clears most of the others' breaches.
        before = size
        if turn or not unsettled:
            for k in range(len(candidates)):
                j = candidates[k]
                pull = 0.0 if beta[j] else state[j] if crossed else _dot(m[j], state)
                pulls[k] = pull if abs(pull) > l1 + allowed[j] / 2 else 0.0
            for _ in range(MOST_JOINING):
                best, pull = -1, 0.0
                for k in range(len(candidates)):
                    if abs(pulls[k]) > pull:
                        best, pull = k, abs(pulls[k])
                if best < 0 or size == capacity:
                    break
                j, sign = candidates[best], math.copysign(1.0, pulls[best])
                pulls[best] = 0.0
                pivot = diagonal[j] + l2 - _border(m, crossed, r, active, size, j, step)
                if size > before and pivot < _DEPENDENT * diagonal[j]:
                    continue  # it can only replace a column, and that is done one at a time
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


@compiled
def whole_path(
    m: Array,
    crossed: bool,
    target: Array,
    diagonal: Array,
    spread: float,
    largest: float,
    l1s: Array,
    l2s: Array,
    columns: Indices,
    betas: Array,
) -> bool:
    """`active_set` at each penalty in turn, on all the `columns`. False if one did not converge."""
    width = len(diagonal)
    r, active, scratch = np.empty((width, width)), np.empty(width, np.intp), np.empty(width)
    beta, state, size = np.zeros(width), target.copy(), 0
    for place in range(len(l1s)):
        l1, l2 = l1s[place], l2s[place]
        for i in range(size if l2 else 0):
            j = active[i]
            pivot = diagonal[j] + l2 - _border(m, crossed, r, active, i, j, scratch)
            r[i, i] = math.sqrt(max(pivot, 0.0) + JITTER * diagonal[j])
        for _ in range(_MOST_ATTEMPTS):
            shared = m, crossed, state, beta, columns, l1, l2
            allowed = allowances(beta, columns, diagonal, l1, spread, largest)
            size = active_set(*shared, diagonal, allowed, r, active, size)
            for k in range(len(state)):
                state[k] = target[k]
            recompute_state(m, state, beta, columns)
            if optimal(*shared, allowances(beta, columns, diagonal, l1, spread, largest)):
                break
        else:
            return False
        for k in range(width):
            betas[place, k] = beta[k]
    return True
