"""Which covariance was asked for, and which rows are independent of one another."""

from __future__ import annotations

from typing import NamedTuple

from betahat.data.source import Source, as_names
from betahat.design.weights import FREQUENCY, PRECISION, WeightType
from betahat.errors import BetahatError, check_choice, check_count
from betahat.notes import option
from betahat.wording import listing

KINDS = ("classical", "HC0", "HC1", "HC2", "HC3", "CR1", "CR2", "HAC", "DK")
SERIAL = {"HAC": "Newey–West", "DK": "Driscoll–Kraay"}


class Dependence(NamedTuple):
    """Which rows' errors may be correlated. Resampling and validation keep those together.

    Attributes:
        clusters: The columns by which the covariance is clustered.
        group: The column that names a panel's series, or within whose groups the model
            itself correlates the rows.
        time: The column that puts the rows in order.
        modelled: Whether the estimator correlates rows, so that whitening mixes them.
        serial: Whether neighbours in time are taken to be correlated.
        lags: How many of them, if the user said.
        series: The column that names a panel's series, even if they are not independent.
    """

    clusters: tuple[str, ...] = ()
    group: str | None = None
    time: str | None = None
    modelled: bool = False
    serial: bool = False
    lags: int | None = None
    series: str | None = None

    @property
    def units(self) -> tuple[str, ...]:
        """The columns whose groups are independent: none, one, or two that cross."""
        return self.clusters or as_names(self.group)

    @property
    def inseparable(self) -> bool:
        """Whether correlation runs through all the rows, so that no part is independent."""
        return (self.modelled or self.serial) and not self.units


class CovarianceSpec(NamedTuple):
    """The covariance that was asked for.

    Attributes:
        adaptive: Whether the kind or the lags are only a default. Where that would not cover, it
            gives way to CR2 or is widened. HC3 may use approximate leverages for absorbed effects.
        group: The column that names a panel's series.
    """

    kind: str
    clusters: tuple[str, ...]
    lags: int | None
    time: str | None
    adaptive: bool = False
    group: str | None = None

    @classmethod
    def of(
        cls,
        cov: str | None,
        cluster: str | list[str] | None,
        lags: int | None = None,
        time: str | None = None,
        group: str | None = None,
        weight_type: WeightType = PRECISION,
    ) -> CovarianceSpec:
        """Check the options against one another."""
        clusters = as_names(cluster)
        default = "CR1" if clusters else weight_type.covariance
        kind = default if cov is None else check_choice("cov", cov, KINDS)
        by, cr1 = option("cluster"), option("cov", "CR1")
        if kind.startswith("CR") and not clusters:
            raise BetahatError(f"{kind} errors need " + by + ": the column that groups the rows.")
        if clusters and not kind.startswith("CR"):
            remedy = "Use " + cr1 + " or " + option("cov", "CR2") + " with it."
            raise BetahatError(f"{kind} errors take no account of " + by + ". " + remedy)
        if len(clusters) > 2 or len(set(clusters)) < len(clusters):
            raise BetahatError(
                by + f" takes one column or two different ones, not {listing(clusters)}."
            )
        if kind == "CR2" and len(clusters) > 1:
            raise BetahatError("CR2 takes one " + by + " column. For two, use " + cr1 + ".")
        if lags is not None and kind not in SERIAL:
            remedy = "Add " + option("cov", "HAC") + "."
            raise BetahatError(option("lags") + " is for Newey–West errors. " + remedy)
        for name, value in (("time", time), ("group", group)):
            if not isinstance(value, str | None):
                raise BetahatError(f"`{name}` takes a column's name, not a {type(value).__name__}.")
        if time is None and kind == "DK":
            raise BetahatError("DK errors need " + option("time") + ": the column of periods.")
        if time is None and group is not None:
            raise BetahatError(
                option("group")
                + " names the series of a panel, and needs "
                + option("time")
                + ". For errors that are correlated within groups, use "
                + by
                + "."
            )
        if weight_type is FREQUENCY and (time is not None or kind in SERIAL):
            raise BetahatError(
                "Rows that are repeated by their frequencies have no order in time. Leave out "
                + option("weight_type")
                + ", or "
                + option("time" if time else "cov")
                + "."
            )
        lags = None if lags is None else check_count("lags", lags, 0)
        adaptive = lags is None if kind in SERIAL else cov is None and bool(clusters)
        return cls(kind, clusters, lags, time, adaptive, group)

    @classmethod
    def like(cls, kind: str, dependence: Dependence) -> CovarianceSpec:
        """That of a fit whose covariance is of this `kind`, for another regression on its rows."""
        if kind not in SERIAL:
            return cls.of(kind, list(dependence.clusters))
        group = None if dependence.modelled else dependence.group
        return cls.of(kind, None, dependence.lags, dependence.time, group)

    @property
    def groups(self) -> tuple[str, ...]:
        """The columns whose levels are counted."""
        return *self.clusters, *as_names(self.group), *(self.extra if self.kind == "DK" else ())

    @property
    def extra(self) -> tuple[str, ...]:
        """The columns besides those that a row needs."""
        return as_names(self.time)

    @property
    def dependence(self) -> Dependence:
        """What this covariance allows for."""
        group = None if self.kind == "DK" else self.group  # under DK no series is independent
        serial = self.kind in SERIAL
        return Dependence(
            self.clusters, group, self.time, serial=serial, lags=self.lags, series=self.group
        )

    def check_source(self, source: Source) -> None:
        """Refuse a stream, before any pass over it, if this covariance needs all the rows."""
        if self.kind in SERIAL:
            source.require_memory(f"The {SERIAL[self.kind]} covariance")

    def check_time_is_used(self) -> None:
        """For a model without lags: refuse a `time` that would do nothing."""
        if self.time is not None and self.group is None and self.kind not in SERIAL:
            remedy = "Add " + option("cov", "HAC") + "."
            raise BetahatError(option("time") + " is for Newey–West errors and lags. " + remedy)
