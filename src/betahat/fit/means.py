"""A fit's means on a chosen scale, with what the delta method needs for their intervals."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import special

from betahat.arrays import Array
from betahat.covariance.covariance import Covariance
from betahat.errors import BetahatError
from betahat.fit.equation import Equation
from betahat.fit.estimates import Estimates
from betahat.fit.links import Link
from betahat.fit.scales import choose_scale
from betahat.fit.smearing import Smearing
from betahat.linalg.matrix import Matrix
from betahat.notes import Note, command, option

# The share of an error by which the smearing is moved, to find a derivative.
_STEP = 2.0**-10


class Expansion(NamedTuple):
    """A mean, or its derivative in η, to first order at each of some rows (last axis).

    Attributes:
        slope: Its derivative in η.
        smeared: Its dependence on the smearing: for each group the part of `slope` that lies in
            it, and then the change that each of the smearing's errors makes. These add over rows.
    """

    value: Array
    slope: Array
    smeared: Array


class MeanScale(NamedTuple):
    """The scale on which a fit's means are given.

    Attributes:
        link: The way there from the linear predictor.
        smearing: What it needs of the residuals, if anything.
        notes: What the reader is told of it.
    """

    link: Link
    smearing: Smearing | None = None
    notes: tuple[Note, ...] = ()

    @classmethod
    def of(cls, fit: Estimates | Equation, scale: str | None) -> MeanScale:
        """The scale "model" or "response", or for None the fit's default."""
        link, notes = choose_scale(fit.design, fit.link, scale)
        if not link.smeared:
            return cls(link, None, tuple(notes))
        if (smearing := fit.smearing) is None:
            raise BetahatError(
                f"A mean of `{link.name}` needs the residuals, which a merged fit or a summary "
                "lacks. Use " + option("scale", "model") + ", or fit the model to all the rows."
            )
        if smearing.contradiction:
            raise BetahatError(
                f"A mean of `{link.name}` cannot be found from the residuals of "
                f"`{fit.design.response}`, because {smearing.contradiction}. Model `{link.name}` "
                "itself, such as by "
                + command("glm")
                + " with "
                + option("link", "log")
                + " and "
                + option("cov", "HC3")
                + ", or use "
                + option("scale", "model")
                + "."
            )
        if smearing.by:
            text = f"The spread differs with {smearing.by}, so each level has its own smearing."
            notes.append(Note("smearing_by_group", text))
        return cls(link, smearing, tuple(notes))

    def mean(self, eta: Array, rows: Matrix) -> Array:
        """The mean at some shifted rows of [X y], whose linear predictor is η."""
        smearing = self.smearing
        return self.link.mean(eta, smearing.at(rows) if smearing else ())

    def expand(self, eta: Array, rows: Matrix, derivative: int = 0) -> Expansion:
        """That mean, or its `derivative`, with its dependence on η and on the smearing."""
        link, smearing = self.link, self.smearing
        if smearing is None:
            value, slope = (link.mean(eta, (), derivative + k) for k in (0, 1))
            return Expansion(value, slope, np.empty((0, len(eta))))
        shares = smearing.shares(rows)
        terms = smearing.means.T @ shares
        value, slope = (link.mean(eta, terms, derivative + k) for k in (0, 1))
        changes = [
            (link.mean(eta, terms + _STEP * np.outer(error, share), derivative) - value) / _STEP
            for errors, share in zip(smearing.errors, shares, strict=True)
            for error in errors
        ]
        return Expansion(value, slope, np.vstack([slope * shares, *changes]))

    def centred(
        self, loadings: Array, smeared: Array, covariance: Covariance
    ) -> tuple[Array, Array]:
        """Some quantities' loadings and `smeared`, recast so that their errors are independent."""
        if self.smearing is None:
            return loadings, smeared
        groups, smeared = len(self.smearing.centres), smeared.copy()
        loadings, gained = self.smearing.centred(loadings, smeared[:groups].T, covariance)
        smeared[groups] += gained
        return loadings, smeared

    def _changes(self, smeared: Array) -> Array:
        return smeared[len(self.smearing.centres) :] if self.smearing else smeared

    def std_error(self, from_coefficients: Array, smeared: Array) -> Array:
        """The standard errors that the coefficients and the smearing give together."""
        return np.hypot(from_coefficients, np.linalg.norm(self._changes(smeared), axis=0))

    def margins(
        self, margin: Array, smeared: Array, level: float, *, transformed: bool = True
    ) -> tuple[Array, Array]:
        """How far intervals reach below and above, given the coefficients' part, `margin`.

        The parts' own margins add in squares, as in Zou and Donner's (2008) method. Those that are
        `transformed` afterwards, by `interval` or from a log ratio, get their curvature then.
        """
        if self.smearing is None:
            return margin, margin
        changes = self._changes(smeared)
        down, up = (multiples[:, None] for multiples in self.smearing.multiples(level))
        if self.link.log_ratio and not transformed:
            up = up * special.exprel(up * self.smearing.errors[:, 0] / self.smearing.means)
        below, above = (
            np.hypot(margin, np.linalg.norm(changes * np.where(changes > 0, a, b), axis=0))
            for a, b in ((down, up), (up, down))
        )
        return below, above

    def interval(
        self, mean: Array, below: Array, above: Array, eta: Array | None = None
    ) -> tuple[Array, Array]:
        """The interval of a mean: its margins are taken on the link's scale, and transformed.

        Where the mean is at one η, giving that keeps the digits of a probability near 1.
        """
        link = self.link
        eta = link(mean) if eta is None or self.smearing else eta
        slope = link.mean(eta, derivative=1)
        with np.errstate(all="ignore"):
            steps = (np.where(margin == 0, 0, margin / slope) for margin in (-below, above))
            low, high = (link.inverse(eta + step) for step in steps)
        return low, high
