"""The search for the Ψ that maximises the likelihood.

Fisher scoring in Ψ comes close in a few steps, and with many groups it arrives. A trust-region
Newton search finishes in a square root L of Ψ. There a variance of zero, or a correlation of ±1,
is an ordinary minimum and needs no bound. With few groups the likelihood can have several maxima,
so that search is also made from other starts.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.optimize import minimize

from betahat.arrays import Array, Mask
from betahat.errors import BetahatError
from betahat.estimators.mixed.deviance import Evaluation, MixedDeviance
from betahat.notes import command

MOST_STEPS = 200
_MOST_SCORING_STEPS = 60
# Slopes of the deviance, for changes of about one standard error.
_ARRIVED, _SCORED, _NEARLY = 2e-5, 5e-4, 2e-2
_DIFFERENCE = 1e-5
# Variances, as shares of `MixedDeviance.scale`.
_ZERO, _LEAST_START = 1e-7, 0.02
_MOST_RATIO = 1e11  # of a variance between groups to that within them
_FEW_GROUPS, _FEW_EFFECTS = 20, 5_000  # the first is for each entry of a factor's Ψ
_NO_BETTER = 1e-7
_COSTLY = 200  # crossed effects


class RootCoordinates:
    """Ψ = (PL)(PL)ᵀ, for the free entries of a lower-triangular L.

    P is chosen at a starting point, so that L is diagonal there, with its largest entries first,
    and a change of 1 in an entry is about one standard error.
    """

    def __init__(self, deviance: MixedDeviance, near: Evaluation) -> None:
        self.deviance, scale = deviance, deviance.scale(near)
        axes, shares = [], []
        for term in deviance.terms:
            root = np.linalg.cholesky(scale[term, term])
            inverse = np.linalg.inv(root)
            values, vectors = np.linalg.eigh(inverse @ near.psi[term, term] @ inverse.T)
            axes.append(root @ vectors[:, ::-1])
            shares.append(np.maximum(values[::-1], 0))
        self.shares = np.concatenate(shares)
        self._sizes = np.concatenate(
            [np.full(f.width, f.groups**0.5) for f in deviance.sums.factors]
        )
        self._axes = block_diag(*axes) / self._sizes
        self._known = {self.diagonal(self.shares).tobytes(): near}
        self._last_hessian: tuple[bytes, Array] = b"", np.empty(0)

    def diagonal(self, shares: Array) -> Array:
        """The point whose variances along the axes are these shares of the scale."""
        return np.asarray(np.diag(np.sqrt(shares) * self._sizes)[self.deviance.entries])

    def root(self, point: Array) -> Array:
        lower = np.zeros(self._axes.shape)
        lower[self.deviance.entries] = point
        return lower

    def psi(self, point: Array) -> Array:
        root = self._axes @ self.root(point)
        return root @ root.T

    def jacobian(self, point: Array) -> Array:
        """For each coordinate, the derivatives of Ψ's free entries."""
        rows, columns = self.deviance.entries
        half = self._axes.T[rows, :, None] * (self._axes @ self.root(point)).T[columns, None, :]
        return np.asarray((half + half.mT)[:, rows, columns])

    def at(self, point: Array) -> Evaluation | None:
        if (found := self._known.get(key := point.tobytes())) is None:
            found = self.deviance.at(self.psi(point))
            self._known = {key: found} if found else {}
        return found

    def value_and_gradient(self, point: Array) -> tuple[float, Array]:
        if (found := self.at(point)) is None:
            return math.inf, np.zeros(len(point))
        return found.deviance, self.jacobian(point) @ found.gradient

    def hessian(self, point: Array) -> Array:
        """By forward differences of the gradient."""
        if self._last_hessian[0] != point.tobytes():
            here, rows = self.value_and_gradient(point)[1], []
            steps = _DIFFERENCE * np.maximum(self._sizes[self.deviance.entries[0]], np.abs(point))
            for step in np.diag(steps):
                found = self.deviance.at(self.psi(point + step))
                moved = self.jacobian(point + step) @ found.gradient if found else here
                rows.append((moved - here) / step.sum())
            self._last_hessian = point.tobytes(), (np.array(rows) + np.transpose(rows)) / 2
        return self._last_hessian[1]

    def on_boundary(self, point: Array) -> tuple[Array, Mask]:
        """The point with its vanishing columns of L made zero, and which those are."""
        root = self.root(point)
        vanishes = ((root / self._sizes) ** 2).sum(axis=0) < _ZERO
        return np.where(vanishes, 0, root)[self.deviance.entries], vanishes


class MixedOptimum(NamedTuple):
    """The likelihood's maximum.

    Attributes:
        point: Where it lies in the `coordinates`.
        ranks: The rank of each term's covariance.
    """

    coordinates: RootCoordinates
    point: Array
    evaluation: Evaluation
    ranks: list[int]

    @property
    def deviance(self) -> MixedDeviance:
        return self.coordinates.deviance


def maximize(deviance: MixedDeviance, *, thorough: bool = True) -> MixedOptimum:
    """The highest maximum that is found. Unless it is `thorough`, one start is enough."""
    scored, arrived = _fisher_scoring(deviance, _first_guess(deviance))
    coordinates = RootCoordinates(deviance, scored)
    shares = coordinates.shares if arrived else np.maximum(coordinates.shares, _LEAST_START)
    best = _newton(coordinates, coordinates.diagonal(shares), _SCORED if arrived else _ARRIVED)
    for start in _other_starts(deviance) if thorough or not best else ():
        if near := deviance.at(start):
            other = RootCoordinates(deviance, near)
            found = _newton(other, other.diagonal(other.shares))
            least = best.evaluation.deviance - _NO_BETTER if best else math.inf
            if found and found.evaluation.deviance < least:
                best = found
    if best is None:
        raise _too_little_within()
    return best


def _other_starts(deviance: MixedDeviance) -> Iterator[Array]:
    factors = deviance.sums.factors
    few = any(f.groups < _FEW_GROUPS * f.width * (f.width + 1) / 2 for f in factors)
    if few and deviance.effects <= _FEW_EFFECTS:
        unit = deviance.unit * np.eye(deviance.width)
        yield from (ratio * unit for ratio in (0.003, 30.0))
        if deviance.saturated:  # the likelihood may be highest as σ nears zero
            yield 1e5 * unit


def _first_guess(deviance: MixedDeviance) -> Array:
    """Ψ = I or, where a step is costly, what each factor suggests when it is fitted alone."""
    sums, likelihood, unit = deviance.sums, deviance.likelihood, deviance.unit
    coupled = deviance.elimination.coupled
    if not coupled or coupled.sets > 1 or coupled.largest < _COSTLY:
        return unit * np.eye(deviance.width)
    shares = []
    for factor in sums.factors:
        alone = MixedDeviance(sums._replace(factors=[factor], overlaps={}), (), likelihood)
        psi = _fisher_scoring(alone, unit * np.eye(factor.width))[0].psi
        shares.append(psi / (unit + psi.trace()))  # of the whole variance
    whole = block_diag(*shares)
    return np.asarray(unit * whole / max(1 - whole.trace(), _LEAST_START))


def _fisher_scoring(deviance: MixedDeviance, start: Array) -> tuple[Evaluation, bool]:
    """Fisher scoring while it gains, and whether it arrived inside the boundary."""
    if (here := deviance.at(start)) is None:
        raise _too_little_within()
    for _ in range(_MOST_SCORING_STEPS):
        information = deviance.information(here)
        sizes = np.sqrt(np.abs(information.diagonal()))
        step = np.linalg.lstsq(information / sizes / sizes[:, None], -here.gradient / sizes)[0]
        if abs(step @ (here.gradient / sizes)) < (_SCORED / 4) ** 2:
            return here, True
        psi, inside = here.psi + np.tensordot(step / sizes, deviance.units, 1), True
        for term in deviance.terms:
            values, axes = np.linalg.eigh(psi[term, term])
            inside &= bool(values[0] > 0)
            psi[term, term] = axes * np.maximum(values, 0) @ axes.T
        if deviance.ratio(psi) > _MOST_RATIO:
            raise _too_little_within()
        there = deviance.at(psi)
        if there is None or there.deviance > here.deviance + _rounding(deviance):
            break
        here, gain = there, here.deviance - there.deviance
        if not inside and gain < 1:
            break
    return here, False


def _rounding(deviance: MixedDeviance) -> float:
    return 1e-13 * deviance.likelihood.n


def _newton(
    coordinates: RootCoordinates, start: Array, slope: float = _ARRIVED
) -> MixedOptimum | None:
    """The minimum that a start leads to; None if the search does not arrive."""
    deviance = coordinates.deviance
    found = minimize(
        coordinates.value_and_gradient,
        start,
        jac=True,
        hess=coordinates.hessian,
        method="trust-exact",
        options={"gtol": slope, "maxiter": MOST_STEPS, "initial_trust_radius": 2.0},
    )
    point, vanishes = coordinates.on_boundary(found.x)
    end = coordinates.at(point)
    if end is None or deviance.ratio(end.psi) > _MOST_RATIO:
        return None
    # Where the likelihood rises without limit as σ nears zero, the search has nowhere to arrive.
    if np.abs(found.jac).max() > _NEARLY and not deviance.fits_every_row(end.psi):
        return None
    return MixedOptimum(
        coordinates, point, end, [int((~vanishes[t]).sum()) for t in deviance.terms]
    )


def _too_little_within() -> BetahatError:
    return BetahatError(
        "The fit did not converge: the groups' own coefficients fit the response almost exactly, "
        "which leaves no variation within groups. Check for repeated rows, or model one row for "
        "each group with " + command("lm") + "."
    )
