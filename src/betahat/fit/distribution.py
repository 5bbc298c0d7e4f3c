"""What a generalised linear model says of a row's response, given its mean."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from betahat.arrays import Array
from betahat.design.batch import Batch
from betahat.design.rows import Rows
from betahat.fit.capabilities import Unavailable

NO_DISTRIBUTION: Unavailable = Unavailable(
    "a generalised linear model", "this fit is not one", "Use the plots of its residuals."
)


class Distribution(NamedTuple):
    """The response's distribution, as checks, sentences and plots need it.

    Attributes:
        family: Its name, as the option `family` takes it.
        chance: Whether the mean is the chance of an event. The weights then count trials.
        counts: Whether the response counts events, without an upper limit.
        fixed_spread: Whether the mean alone sets the variance, with nothing estimated for it.
        links: The links that it takes.
        variance: V(μ), which is multiplied by the dispersion and divided by the weight.
        cumulative: P(Y ≤ y) from y, μ and the weights; None if only a variance is assumed.
        deviance: Each row's deviance for a weight of 1, from its response and its η.
        check: Refuses a batch of the rows if its response has an impossible value.
    """

    family: str
    chance: bool
    counts: bool
    fixed_spread: bool
    links: tuple[str, ...]
    variance: Callable[[Array], Array]
    cumulative: Callable[[Array, Array, Array], Array] | None
    deviance: Callable[[Array, Array], Array]
    check: Callable[[Rows, Batch], None]
