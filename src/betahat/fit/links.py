"""Links: the way from a fit's linear predictor η to the mean of its response.

One interface serves a transformed response, such as log(y) = η + e, whose mean depends on the
residuals, and a generalised linear model, whose mean is a function of η alone.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy import special

from betahat.arrays import Array
from betahat.wording import quantile_name


class Mean(NamedTuple):
    """μ, 1 − μ and ∂μ/∂η. The second is computed apart, so that it keeps its digits near μ = 1.

    Attributes:
        beyond: Where a chance would underflow, these are at the last η at which it does not, and
            this is how much further η lies. It is a plain 0 if no row is that far out.
    """

    value: Array
    complement: Array
    slope: Array
    beyond: Any = 0.0


def _within(eta: Array, low: float, high: float) -> tuple[Array, Any]:
    """η brought within these bounds, and how far a finite one lay beyond them."""
    if low <= eta.min(initial=0) and eta.max(initial=0) <= high:
        return eta, 0.0
    inside = np.clip(eta, low, high)
    return inside, np.where(np.isfinite(eta), eta - inside, 0)


@dataclass(frozen=True)
class Link:
    """y = origin + unit·g(η). Here g is the identity, and each subclass has its own.

    Attributes:
        name: What y is.
        scale: "response", or "model" if y is simply what the formula's left side says.
        generalized: Whether the model is for the link of y's mean, not for a transformed y.
        smeared: Whether a mean averages g(η + e) over the residuals e (Duan 1983).
        quantile: The quantile of the formula's left side that η gives; None for its mean.
    """

    # What the link is called, and whether g is a straight line.
    function: ClassVar[str] = "identity"
    linear: ClassVar[bool] = True

    name: str
    scale: str = "response"
    origin: float = 0.0
    unit: float = 1.0
    generalized: bool = False
    smeared: bool = False
    quantile: float | None = None

    @property
    def average(self) -> str:
        """What a sentence calls that which η gives of the formula's left side."""
        return "average" if self.quantile is None else quantile_name(self.quantile)

    @property
    def centre(self) -> str:
        """What the fit gives of y: "mean", or such as "median" or "90th percentile"."""
        if self.quantile is None:
            return "mean"
        return quantile_name(self.quantile if self.rising else 1 - self.quantile)

    @property
    def rising(self) -> bool:
        """Whether y rises with η, as it does not under a reciprocal or a change of sign."""
        first, second = self(self.origin + self.unit * np.array([0.25, 0.5]))
        return bool((second - first) * self.unit > 0)

    @property
    def of_left_side(self) -> str:
        """The function that takes the mean of the formula's left side to η."""
        return self.function if self.generalized else Link.function

    @property
    def default_scale(self) -> str:
        return "response" if self.generalized else "model"

    @property
    def log_ratio(self) -> float | None:
        """What turns a difference in η into the log of a ratio of y − origin, if it is one."""
        return None

    @property
    def has_ratios(self) -> bool:
        """Whether ratios of means are reported beside their differences."""
        return self.generalized or not self.linear

    def __call__(self, y: Array) -> Array:
        """The η that stands for y."""
        with np.errstate(all="ignore"):
            return np.asarray(self._forward((y - self.origin) / self.unit))

    def inverse(self, eta: Array) -> Array:
        """The y that η stands for. This takes quantiles to quantiles."""
        return self.mean(eta)

    def observed(self, response: Array) -> Array:
        """The formula's left side, as values of y."""
        return response if self.generalized else self.inverse(response)

    def linearized(self, response: Array) -> Array:
        """The formula's left side, on the scale of η."""
        return self(response) if self.generalized else response

    def fitted(self, eta: Array) -> Array:
        """What η predicts of the formula's left side."""
        return self.mean(eta) if self.generalized else eta

    def working_residuals(self, response: Array, eta: Array) -> Array:
        """The formula's left side less what η predicts, to first order on the scale of η."""
        with np.errstate(all="ignore"):
            slope = self.mean(eta, (), 1) if self.generalized else 1
            return np.asarray((response - self.fitted(eta)) / slope)

    def mean(self, eta: Array, smearing: Any = (), derivative: int = 0) -> Array:
        """The mean of y at η, or its first or second derivative in η.

        `smearing` holds the means of the `residual_terms`: one of each, or one for each η.
        """
        with np.errstate(all="ignore"):
            if self.smeared and len(smearing):
                values = self._smeared(eta, smearing, derivative)
            else:
                values = self._curve(eta, derivative)
        return np.asarray(self.unit * values + (0 if derivative else self.origin))

    def moments(self, eta: Array) -> Mean:
        """What fitting a generalised linear model needs at η."""
        value = self._curve(eta, 0)
        return Mean(value, 1 - value, value if self.function == "log" else self._curve(eta, 1))

    def residual_terms(self, residuals: Array) -> Array:
        """Rows whose means are all that `mean` needs of the residuals."""
        with np.errstate(over="ignore"):
            terms = self._terms(residuals) if self.smeared else []
        return np.reshape(terms, (len(terms), *residuals.shape))

    def accepts(self, count: int) -> bool:
        """Whether a saved fit may have so many means of `residual_terms`.

        Format version 1 has none for a power other than a square root.
        """
        return count == len(self.residual_terms(np.zeros(1))) or (
            not count and self.function == "power"
        )

    def _forward(self, y: Array) -> Any:
        return y

    def _curve(self, eta: Array, derivative: int) -> Any:
        return 0 * eta + (derivative == 1) if derivative else eta

    def _terms(self, residuals: Array) -> list[Array]:
        return []

    def _smeared(self, eta: Array, smearing: Any, derivative: int) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class Log(Link):
    """g(η) = exp(rate·η), where `rate` is the natural log of the base."""

    function, linear = "log", False

    rate: float = 1.0

    @property
    def log_ratio(self) -> float:
        return self.rate

    def _forward(self, y: Array) -> Any:
        return np.log(y) / self.rate

    def _curve(self, eta: Array, derivative: int) -> Any:
        return self.rate**derivative * np.exp(self.rate * eta)

    def _terms(self, residuals: Array) -> list[Array]:
        return [np.exp(self.rate * residuals)]

    def _smeared(self, eta: Array, smearing: Any, derivative: int) -> Any:
        return self._curve(eta, derivative) * smearing[0]


class Asinh(Link):
    """g(η) = sinh(η), which undoes a transform that is like a log but takes any sign."""

    function, linear = "asinh", False

    def _forward(self, y: Array) -> Any:
        return np.arcsinh(y)

    def _curve(self, eta: Array, derivative: int) -> Any:
        return np.cosh(eta) if derivative == 1 else np.sinh(eta)

    def _terms(self, residuals: Array) -> list[Array]:
        return [np.exp(residuals), np.exp(-residuals)]

    def _smeared(self, eta: Array, smearing: Any, derivative: int) -> Any:
        return (np.exp(eta) * smearing[0] - (-1) ** derivative * np.exp(-eta) * smearing[1]) / 2


@dataclass(frozen=True)
class PowerLink(Link):
    """g undoes η = offset + stretch·y^power. Past the end of η's range, y is 0 or infinite."""

    function, linear = "power", False

    power: float = 0.5
    offset: float = 0.0
    stretch: float = 1.0

    def _forward(self, y: Array) -> Any:
        return self.offset + self.stretch * y**self.power

    def _curve(self, eta: Array, derivative: int) -> Any:
        base, exponent = np.maximum((eta - self.offset) / self.stretch, 0), 1 / self.power
        factor = math.prod((exponent - k) / self.stretch for k in range(derivative))
        values = factor * base ** (exponent - derivative)
        return np.where((base == 0) & (exponent > 0), 0.0, values)

    def _terms(self, residuals: Array) -> list[Array]:
        return [residuals**k for k in range(1, 3 if self.power == 0.5 else 5)]

    def _smeared(self, eta: Array, smearing: Any, derivative: int) -> Any:
        """Two moments give a square's mean. Otherwise three points that have the residuals' four
        moments stand in for them, which is exact for a cube and a fourth power."""
        mean, *raw = smearing
        centre, variance = eta + mean, raw[0] - mean**2
        if self.power == 0.5:
            return self._curve(centre, derivative) + (not derivative) * variance / self.stretch**2
        third = raw[1] - 3 * mean * raw[0] + 2 * mean**3
        fourth = raw[2] - 4 * mean * raw[1] + 6 * mean**2 * raw[0] - 3 * mean**4
        middle = np.divide(third, 2 * variance)
        half = np.sqrt(np.divide(fourth, variance) - 3 * middle**2)
        at_centre = self._curve(centre, derivative)
        rises = (
            (self._curve(centre + point, derivative) - at_centre) / point
            for point in (middle + half, middle - half)
        )
        excess = variance * (next(rises) - next(rises)) / (2 * half)
        values = at_centre + np.where(variance > 0, excess, 0)
        return np.where(np.isfinite(values), values, np.nan)


@dataclass(frozen=True)
class Inverse(PowerLink):
    function = "inverse"

    power: float = -1.0


class Logit(Link):
    function, linear = "logit", False

    def _forward(self, y: Array) -> Any:
        return special.logit(y)

    def moments(self, eta: Array) -> Mean:
        eta, beyond = _within(eta, -500, 500)
        against = np.exp(-eta)  # several times faster than two calls of expit
        value = 1 / (1 + against)
        complement = against * value
        return Mean(value, complement, value * complement, beyond)

    def _curve(self, eta: Array, derivative: int) -> Any:
        if not derivative:
            return special.expit(eta)
        density = special.expit(eta) * special.expit(-eta)
        return density if derivative == 1 else -np.tanh(eta / 2) * density


class Probit(Link):
    function, linear = "probit", False

    def _forward(self, y: Array) -> Any:
        return special.ndtri(y)

    def moments(self, eta: Array) -> Mean:
        eta, beyond = _within(eta, -32, 32)
        return Mean(special.ndtr(eta), special.ndtr(-eta), self._curve(eta, 1), beyond)

    def _curve(self, eta: Array, derivative: int) -> Any:
        if not derivative:
            return special.ndtr(eta)
        density = np.exp(-(eta**2) / 2) / math.sqrt(2 * math.pi)
        return density if derivative == 1 else -np.clip(eta, -40, 40) * density


class CLogLog(Link):
    function, linear = "cloglog", False

    def _forward(self, y: Array) -> Any:
        return np.log(-np.log1p(-y))

    def moments(self, eta: Array) -> Mean:
        eta, beyond = _within(eta, -500, 6.2)
        return Mean(self._curve(eta, 0), np.exp(-np.exp(eta)), self._curve(eta, 1), beyond)

    def _curve(self, eta: Array, derivative: int) -> Any:
        if not derivative:
            return -np.expm1(-np.exp(eta))
        eta = np.minimum(eta, 700)
        density = np.exp(eta - np.exp(eta))
        return density if derivative == 1 else -np.expm1(eta) * density


LINKS = {kind.function: kind for kind in (Logit, Probit, CLogLog, Log, Link, Inverse)}


def generalized_link(function: str, response: str) -> Link:
    """The link of a generalised linear model, by its name in `LINKS`."""
    return LINKS[function](response, generalized=True)
