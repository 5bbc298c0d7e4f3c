"""What a GLS fit assumes of its errors: the options that ask for it, and its estimates."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from betahat.data.levels import Levels, levels_from_saved, levels_to_saved
from betahat.data.saved import Saved, check_field
from betahat.errors import BetahatError, check_choice
from betahat.notes import option
from betahat.wording import amount, listing, number

CORRELATIONS = ("ar1", "exchangeable")


class Structure(NamedTuple):
    """What was assumed and estimated of the errors. A part that does not apply is None.

    Attributes:
        correlation: "ar1", "exchangeable", or "known" for a given V.
        group, time, variance: The columns that were named; `variance` is None for a power.
        rho: The correlation of two rows of a group; under AR(1), one step apart.
        power: The standard deviation is σ·|mean|^power.
        levels, scales: The levels of `variance` and their `ratios`, in order.
        step: The step of `time`, in words. A fit saved without it has ρ for one unit.
    """

    correlation: str | None = None
    group: str | None = None
    time: str | None = None
    variance: str | None = None
    rho: float | None = None
    power: float | None = None
    levels: Levels | None = None
    scales: tuple[float, ...] = ()
    step: str | None = None

    @property
    def ratios(self) -> Mapping[str, float] | None:
        """Each level's standard deviation over σ, which is the first level's."""
        if self.levels is None:
            return None
        return MappingProxyType(dict(zip(self.levels.labels, self.scales, strict=True)))

    @property
    def parameters(self) -> int:
        """How many numbers were estimated, besides σ."""
        return (self.rho is not None) + (self.power is not None) + len(self.scales[1:])

    @property
    def estimated(self) -> dict[str, str]:
        """The parts that were estimated, in words."""
        parts = {}
        if self.rho is not None:
            where = (
                f" in {self.time}" if self.time else "",
                f" within {self.group}" if self.group else "",
            )
            parts["correlation"] = f"{self.correlation}{''.join(where)}"
        if self.variance or self.power is not None:
            parts["variance"] = self.variance or "power"
        return parts

    @property
    def needs_every_row(self) -> bool:
        """Whether fitting it keeps something for each row, and so cannot stream."""
        return self.correlation is not None or self.power is not None

    def to_dict(self) -> dict[str, Any]:
        names = ("correlation", "group", "time", "variance", "rho", "step", "power")
        ratios = self.ratios and dict(self.ratios)
        return {name: getattr(self, name) for name in names} | {"ratios": ratios}

    def to_saved(self) -> dict[str, Any]:
        return self._asdict() | {"levels": self.levels and levels_to_saved(self.levels)}

    @classmethod
    def from_saved(cls, saved: Saved) -> Structure:
        correlation, group, time, variance = (
            saved.get(name, str) if name in saved else None for name in cls._fields[:4]
        )
        rho, power = (saved.number(name) if name in saved else None for name in ("rho", "power"))
        levels = levels_from_saved(saved.part("levels")) if variance else None
        scales = tuple(saved.array("scales", len(levels or ())).tolist())
        check_field(correlation in (None, "known", *CORRELATIONS), "correlation")
        check_field(
            abs(rho or 0) <= 1 and (rho is not None) == (correlation in CORRELATIONS), "rho"
        )
        check_field(all(scale > 0 for scale in scales), "scales")
        step = saved.get("step", str) if "step" in saved else None
        return cls(correlation, group, time, variance, rho, power, levels, scales, step)

    def __repr__(self) -> str:
        parts = (f"{name}={value!r}" for name, value in self.to_dict().items() if value is not None)
        return f"Structure({', '.join(parts)})"

    def describe(self) -> Iterator[str]:
        """A line for each part."""
        if self.correlation == "known":
            yield "Covariance of the errors: σ² times the given V"
        if self.rho is not None:
            kind = "exchangeable"
            if self.correlation == "ar1":
                kind = f"AR(1) in {self.time or 'the order of the rows'}"
            within = f" within {self.group}" if self.group else ""
            nines = -math.floor(math.log10(max(1 - abs(self.rho), 1e-12)))
            apart = f" for times {self.step} apart" if self.step not in (None, "1") else ""
            yield f"Correlation: {kind}{within}, ρ = {self.rho:.{max(4, nines + 2)}f}{apart}"
        if self.power is not None:
            yield f"Standard deviation: σ × mean^{number(self.power)}"
        if self.ratios:
            each = (f"{amount(ratio)} for {label}" for label, ratio in self.ratios.items())
            yield f"Standard deviation by {self.variance}, over σ: {listing(each, quote='')}"


def asked_for(
    known: bool,
    correlation: str | None,
    group: str | None,
    time: str | None,
    variance: str | None,
    *,
    hac: bool,
) -> Structure:
    """The structure that the options of `gls` ask for, once they agree with one another."""
    for name, column in (("group", group), ("time", time), ("variance", variance)):
        if not isinstance(column, str | None):
            raise BetahatError(f"`{name}` takes one column's name, not a {type(column).__name__}.")
    ar1, either = option("correlation", "ar1"), option("correlation")
    if correlation is not None:
        correlation = check_choice("correlation", correlation, CORRELATIONS)
        if known:
            given = option("V", flag="--matrix")
            raise BetahatError(
                given + " already holds the correlations. Give it or " + either + "."
            )
    elif group:
        raise BetahatError(
            option("group") + " needs " + ar1 + " or " + option("correlation", "exchangeable")
            + ". For clustered standard errors alone, use " + option("cluster") + "."
        )  # fmt: skip
    if correlation == "exchangeable" and not group:
        raise BetahatError(
            "An exchangeable correlation holds within groups. Name them in " + option("group") + "."
        )
    if time and correlation != "ar1" and not hac:
        raise BetahatError(option("time") + " goes with " + ar1 + ". Add that, or leave it out.")
    if hac and group:
        advice = "With groups, use " + option("cov", "CR2") + "."
        raise BetahatError(option("cov", "HAC") + " is for a single series. " + advice)
    asked = Structure("known" if known else correlation, group, time)
    if variance == "power":
        return asked._replace(power=0.0)
    return asked._replace(variance=variance and variance.strip("`"))
