"""The choice of what a bootstrap resamples, in which way, and for which kind of interval."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import polars as pl

from betahat.arrays import Array, Indices, Mask
from betahat.covariance.sandwich import estimate_covariance
from betahat.covariance.spec import CovarianceSpec
from betahat.data.source import as_names
from betahat.errors import (
    BetahatError,
    without_warnings,
)
from betahat.fit.capabilities import require
from betahat.fit.fit import Fit
from betahat.inference.resampling.pairs import Pairs
from betahat.inference.resampling.schemes import (
    LinearScheme,
    Parametric,
    Refitting,
    Residual,
    Scheme,
    Wild,
)
from betahat.inference.resampling.units import ResampledUnits
from betahat.notes import option
from betahat.wording import listing

SCHEMES: dict[str, type[LinearScheme]] = {"pairs": Pairs, "residual": Residual, "wild": Wild}
OTHER_METHODS = option("method", "wild") + " or " + option("method", "pairs")
# Percentile intervals cover too seldom with fewer clusters or rows than these, or with fewer units
# than this carrying a coefficient.
_FEW_CLUSTERS, _FEW_ROWS, _FEW_CARRYING = 60, 80, 12


class Plan(NamedTuple):
    """What is resampled, and how.

    Attributes:
        size: The number of clusters, or else of rows.
        units: Their scores, if the fit has any.
        carrying: For each coefficient, how many of them it effectively rests on.
        undefined: Whether that is a single one, so that resampling cannot show its variance.
        few: Whether they are too few for a percentile interval.
        least: Intervals that the default ones must contain. On six clusters even the restricted
            wild bootstrap covers only 91%.
    """

    cluster: str | None
    size: int
    units: ResampledUnits | None
    carrying: Array
    undefined: Mask
    few: bool
    least: pl.DataFrame | None
    interval: str
    scheme: Scheme

    @classmethod
    def of(cls, fit: Fit, method: str, interval: str | None, level: float) -> Plan:
        if method == "parametric":
            return cls._parametric(fit, interval, level)
        cluster, codes = _independent_units(fit)
        _check_method(fit, method, interval, cluster, codes)
        count = fit.n if codes is None else int(codes.max()) + 1
        units = ResampledUnits.of(fit.scores, cluster, codes, count) if fit.scores else None
        carrying = units.effective_counts() if units else np.full(len(fit.design.names), count)
        weak = (carrying < _FEW_CARRYING) & fit.reported.estimable
        few = count < _FEW_CLUSTERS if cluster else fit.df_resid < _FEW_ROWS
        sandwich = _small_sample_table(fit, cluster, level) if few or weak.any() else None
        undefined = weak if sandwich is None else weak & np.isnan(sandwich["std_error"].to_numpy())
        few = few or bool((weak & ~undefined).any())
        least = sandwich if few and not interval else None
        scheme: Scheme
        if units and fit.least_squares:
            scheme, careful = SCHEMES[method](units), "studentized"
        else:
            scheme, careful = Refitting(fit, codes, count), "expanded"
        interval = interval or (careful if few else "percentile")
        return cls(cluster, count, units, carrying, undefined, few, least, interval, scheme)

    @classmethod
    def _parametric(cls, fit: Fit, interval: str | None, level: float) -> Plan:
        """A variance estimated too low is simulated too low, so the t intervals are a floor."""
        scheme, found = Parametric(fit), fit.coefficients
        fit.require_rows("`bootstrap`").source.require_memory("`bootstrap`")
        if interval == "bca":
            require(fit.scores, "A BCa interval")
        carrying = 1 + np.broadcast_to(found.df, len(found.estimate))
        least = None if interval else found.table(fit.design.names, level)
        few, undefined = bool(carrying.min() < _FEW_CLUSTERS), np.zeros(len(carrying), bool)
        return cls(
            None, fit.n, None, carrying, undefined, few, least, interval or "studentized", scheme
        )

    @property
    def restricted(self) -> Wild | None:
        """The wild bootstrap, if it is to impose the null."""
        imposed = self.few and self.interval == "studentized"
        return self.scheme if imposed and isinstance(self.scheme, Wild) else None


def _independent_units(fit: Fit) -> tuple[str | None, Indices | None]:
    """The column whose groups are independent, and each row's group; None if the rows are."""
    rows, groups = fit.require_rows("`bootstrap`"), fit.dependence.units
    rows.source.require_memory("`bootstrap`")
    whole = require(fit.refit, "`bootstrap`").whole
    groups = groups or as_names(whole)
    if not fit.df_resid:
        raise BetahatError("The fit has as many coefficients as rows. Use fewer terms to resample.")
    if len(groups) > 1 and fit.multilevel:
        raise BetahatError(
            f"The groups of {listing(groups)} are crossed, so none is independent of the others "
            "and they cannot be resampled. Use " + option("method", "parametric") + "."
        )
    if len(groups) > 1:
        raise BetahatError(
            f"The fit is clustered by {listing(groups)}, so there are no independent groups to "
            "resample. Cluster by one of them, or use the fit's own errors."
        )
    if fit.dependence.inseparable:
        raise BetahatError(
            "The fit's errors are correlated across all its rows, and resampling would break that. "
            "Use the fit's own errors, or refit with `cluster` or `group` for independent groups."
        )
    if not groups:
        return None, None
    if len(rows.groups[groups[0]]) < 2:
        raise BetahatError(f"`{groups[0]}` has a single group, so there is nothing to resample.")
    return groups[0], rows.gather(lambda batch: rows.group_codes(batch, groups[0]))


def _check_method(
    fit: Fit, method: str, interval: str | None, cluster: str | None, codes: Indices | None
) -> None:
    if not (lacking := fit.least_squares) and (method != "pairs" or interval == "studentized"):
        asked = option("method", method) if method != "pairs" else option("interval", interval)
        require(lacking.because(lacking.reason, "Leave out " + asked + "."), "This bootstrap")
    if interval == "bca":
        require(fit.scores, "A BCa interval")
    if method == "residual" and codes is not None and np.ptp(sizes := np.bincount(codes)):
        raise BetahatError(
            f"The residual bootstrap swaps whole groups' residuals, and those of `{cluster}` "
            f"have {sizes.min():,} to {sizes.max():,} rows. Use " + OTHER_METHODS + "."
        )


def _small_sample_table(fit: Fit, cluster: str | None, level: float) -> pl.DataFrame | None:
    """The estimates under the sandwich that holds best with few of these units.

    A mixed model's own degrees of freedom already allow for few groups.
    """
    if fit.multilevel:
        return fit.coefficients.table(fit.design.names, level)
    if not fit.scores:
        return None
    spec = CovarianceSpec.of("CR2" if cluster else "HC3", cluster)
    with without_warnings():
        try:
            covariance, _ = estimate_covariance(spec, fit.scores)
        except BetahatError:  # too many levels are absorbed for their leverages
            spec = spec._replace(kind="CR1" if cluster else "HC1")
            covariance, _ = estimate_covariance(spec, fit.scores)
    return fit.coefficients._replace(covariance=covariance).table(fit.design.names, level)
