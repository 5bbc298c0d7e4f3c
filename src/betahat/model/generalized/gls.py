"""Generalised least squares: errors that are correlated, or of unequal variance."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from betahat.arrays import Array, frozen
from betahat.data.levels import UNSEEN, Levels
from betahat.data.opening import Data, as_source
from betahat.data.source import as_names
from betahat.errors import BetahatError, check_choice, check_fraction, suggestion
from betahat.formula.syntax import Node, column_node
from betahat.formula.terms import Formula
from betahat.model.covariances.sandwich import Errors, estimate_covariance
from betahat.model.fit import Fit, Recipe
from betahat.model.generalized import whitening
from betahat.model.generalized.correlation import Autoregressive, Correlation, Known
from betahat.model.generalized.likelihood import Estimates, Profile
from betahat.model.generalized.structure import Structure, asked_for
from betahat.model.generalized.whitening import WhitenedBatch, WhitenedRows, Whitening
from betahat.model.lm import constant_direction, least_squares, with_caveats
from betahat.model.notes import with_warnings
from betahat.model.prepare import expand_on, prepare
from betahat.model.rows import Batch, Rows
from betahat.model.saved import Saved, require
from betahat.model.storage import fit_fields
from betahat.wording import amount, listing, number

_MOST_VARIANCES = 500
_NOTABLE = 0.05  # a difference in correlation


@dataclass(frozen=True, eq=False, repr=False)
class GLSFit(Fit):
    """A fit by generalised least squares. `solution` and `rss` are those of the whitened rows.

    Attributes:
        structure: The errors' correlation and variances.
        reml: Whether `loglik` is the restricted likelihood, which compares only fits with one X.
        diagonal: The value all along the diagonal of V; None if it varies.
    """

    model: ClassVar[str] = "gls"

    structure: Structure = Structure()  # noqa: RUF009
    reml: bool = True
    diagonal: float | None = 1.0

    @property
    def _size(self) -> int:
        """The number of observations in the likelihood."""
        return self.df_resid if self.reml else self.n

    @property
    def sigma(self) -> float:
        """√(RSS/(n − k)) under REML and √(RSS/n) under ML, as nlme."""
        return math.sqrt(self.rss / self._size) if self.df_resid else math.nan

    @property
    def loglik(self) -> float:
        """The log-likelihood, restricted under REML, with nlme's constant."""
        if not (self.reml and self.rss and self.df_resid):
            return super().loglik
        pivots = self.solution.factor.r.diagonal()[:-1][self.solution.kept]
        fit = self.df_resid * (math.log(2 * math.pi * self.rss / self.df_resid) + 1)
        return (self.log_weights - fit) / 2 - float(np.log(pivots).sum())

    @property
    def parameters(self) -> int:
        return super().parameters + self.structure.parameters

    @property
    def bic(self) -> float:
        """Schwarz's criterion, with n − k observations under REML, as nlme."""
        return -2 * self.loglik + math.log(max(self._size, 1)) * self.parameters

    @property
    def error_inputs(self) -> tuple[Node, ...]:
        return (*super().error_inputs, *map(column_node, as_names(self.structure.variance)))

    def error_variance(self, batch: Batch, mean: Array) -> Array | float:
        """The variance of one observation from a new group, with σ² on n − k degrees of freedom."""
        variance = super().error_variance(batch, mean) * self._size / max(self.df_resid, 1)
        structure = self.structure
        if structure.power is not None:
            with np.errstate(divide="ignore"):
                variance = variance * np.abs(mean) ** (2 * structure.power)
        if structure.levels and structure.variance:
            codes = structure.levels.codes(batch.column(structure.variance))
            if codes.min(initial=0) == UNSEEN:
                raise BetahatError(
                    f"`{structure.variance}` in row {batch.positions()[codes.argmin()] + 1} is a "
                    "level that the fit never saw, so its variance is unknown. "
                    + suggestion("", structure.levels.labels)
                )
            variance = variance * np.square(structure.scales)[codes]
        if self.diagonal is not None:
            return variance * self.diagonal
        if isinstance(batch, WhitenedBatch) and isinstance(v := batch.whitening.correlation, Known):
            return variance * v.variances
        raise BetahatError(
            "The variances in `V` differ by row, so that of a new row is unknown. Give them as "
            '`weights` and the correlations as `V`, or use interval="confidence".'
        )

    def details(self) -> Iterator[str]:
        yield from self.structure.describe()
        if self.df_resid and self.rss:
            kind = "Restricted log-likelihood" if self.reml else "Log-likelihood"
            yield f"{kind} {self.loglik:.2f}, AIC {self.aic:.2f}, BIC {self.bic:.2f}"

    def to_saved(self) -> dict[str, Any]:
        mine = {
            "structure": self.structure.to_saved(),
            "reml": self.reml,
            "diagonal": self.diagonal,
        }
        return super().to_saved() | mine

    def _values(self) -> dict[str, Any]:
        return super()._values() | {"structure": self.structure.to_dict(), "reml": self.reml}


def from_saved(saved: Saved) -> GLSFit:
    structure = Structure.from_saved(saved.part("structure"))
    diagonal = saved.number("diagonal") if "diagonal" in saved else None
    require(diagonal > 0 if diagonal is not None else structure.correlation == "known", "diagonal")
    reml = saved.get("reml", bool)
    return GLSFit(**fit_fields(saved), structure=structure, reml=reml, diagonal=diagonal)


def gls(
    formula: str | Formula,
    data: Data,
    *,
    V: Any = None,
    correlation: str | None = None,
    group: str | None = None,
    time: str | None = None,
    variance: str | None = None,
    method: str = "REML",
    weights: str | None = None,
    subset: str | None = None,
    cov: str | None = None,
    cluster: str | list[str] | None = None,
    lags: int | None = None,
    level: float = 0.95,
) -> GLSFit:
    """Fit a linear model whose errors have covariance σ²V, minimising (y − Xβ)ᵀV⁻¹(y − Xβ).

    V is given, or is estimated by its likelihood as nlme's `gls` does. Standard errors treat the
    estimate as known, and use n − k degrees of freedom under either method.

    Args:
        formula: Such as "distance ~ age * sex".
        data: A file, a table, or a dict of columns. A row with a missing value is dropped.
        V: A known covariance matrix, up to scale, with a row and a column for each row of `data`.
        correlation: "ar1" for ρ^|t − s|, or "exchangeable" for one ρ between any two rows.
        group: The column within whose groups the errors are correlated.
        time: For "ar1", a column of numbers or dates; by default the order of the rows.
        variance: "power" for a standard deviation of σ·mean^power, or a column whose levels each
            have their own. Write a column called power in backticks.
        method: "REML" or "ML". Only ML likelihoods compare different formulas.
        weights: Known inverse variances, as in `lm`. They multiply the rest.
        subset: A condition such as "age >= 18".
        cov: A sandwich covariance, as in `lm`, for when the structure may be wrong.
            "CR1" and "CR2" cluster by `group` unless `cluster` is given.
        cluster: The column or two to cluster by. Each group must lie within one cluster.
        lags: For "HAC", how many lags.
        level: The confidence level of the table's intervals.
    """
    v = None if V is None else _square(V)
    options: dict[str, Any] = {"V": v, "correlation": correlation, "group": group, "time": time}
    options |= {"variance": variance, "method": method, "weights": weights, "subset": subset}
    recipe = Recipe(gls, options | {"cov": cov, "cluster": cluster, "lags": lags, "level": level})
    method, level = check_choice("method", method, ("REML", "ML")), check_fraction("level", level)
    kind = str(cov).upper()
    if kind.startswith("CR") and not cluster:
        cluster = group
    errors = Errors.of(cov, cluster, lags, time if kind == "HAC" else None)
    asked = asked_for(v is not None, correlation, group, time, variance, hac=kind == "HAC")
    groups = list(dict.fromkeys([*as_names(group), *as_names(asked.variance), *errors.clusters]))
    source = as_source(data)
    if not isinstance(formula, Formula):  # a column with its own variances may have its own means
        aside = [*as_names(group), *errors.clusters, *as_names(weights)]
        formula = expand_on(formula, source, list(filter(source.find, aside)))
    errors.check_source(source)
    purpose = "A fit with correlated errors" if asked.correlation else "A power of the mean"
    if whole := asked.correlation or asked.power is not None:
        source.require_memory(purpose)
    rows = prepare(
        formula, source, weights=weights, subset=subset, groups=groups, extra=as_names(time)
    )
    if whole:
        rows = whitening.in_one_batch(rows, purpose)
    links = _correlation(asked, rows, v)
    _check_clusters(errors, asked, rows, links)
    structure, found = _estimate(asked, rows, links, reml=method == "REML")
    by = (asked.variance, rows.groups[asked.variance]) if asked.variance else None
    transform = Whitening(links, found.u, found.scales, by)
    whitened = WhitenedRows.of(rows, transform)
    solution, census = least_squares(whitened)
    covariance, notes = estimate_covariance(errors, whitened, solution, census.used)
    fit = GLSFit(
        rows.design,
        solution,
        covariance,
        census.used,
        constant_direction(whitened, solution),
        f"generalised least squares ({method})",
        rows.framing.weights,
        census.log_weights - transform.log_det(),
        level,
        rows=whitened,
        recipe=recipe,
        subset=subset,
        structure=structure,
        reml=method == "REML",
        diagonal=_diagonal(links),
    )
    notes += _notes(structure, errors, transform, gaps=bool(census.incomplete))
    return with_warnings(with_caveats(fit, [*census.notes(), *notes]), _warnings(found))


def _square(given: Any) -> Array:
    try:
        v = np.array(given, float)
    except (TypeError, ValueError):
        raise BetahatError("`V` must be a square matrix of numbers, such as an array.") from None
    if v.ndim != 2 or v.shape[0] != v.shape[1]:
        raise BetahatError(
            f"`V` must be a square matrix, and its shape is {v.shape}. For variances alone, give "
            "their inverses as `weights`."
        )
    return frozen(v)


def _correlation(asked: Structure, rows: Rows, v: Array | None) -> Correlation:
    if v is not None:
        return whitening.known(v, rows.first())
    if asked.correlation is None:
        return Correlation()
    if rows.first().n < 3:
        raise BetahatError("A correlation cannot be estimated from fewer than 3 rows. Add more.")
    if asked.correlation == "ar1":
        return whitening.autoregressive(rows, asked.group, asked.time)
    return whitening.exchangeable(rows, str(asked.group))


def _check_clusters(errors: Errors, asked: Structure, rows: Rows, links: Correlation) -> None:
    """Whitening mixes the rows of a group, so their scores must be summed together."""
    if not (errors.clusters and asked.correlation):
        return
    for name in errors.clusters:
        clusters = rows.group_codes(rows.first(), name)
        if isinstance(links, Known):
            if not links.crosses(clusters):
                return
            continue
        groups = whitening.group_codes(rows, asked.group)
        cluster_of = np.zeros(groups.max() + 1, clusters.dtype)
        cluster_of[groups] = clusters
        if (cluster_of[groups] == clusters).all():
            return
    remedy = f"Cluster by `{asked.group}` or by larger units" if asked.group else "Use `lm`"
    raise BetahatError(
        f"The errors are modelled as correlated across the clusters of {listing(errors.clusters)}, "
        f"which a clustered covariance takes to be independent. {remedy}."
    )


def _estimate(
    asked: Structure, rows: Rows, links: Correlation, *, reml: bool
) -> tuple[Structure, Estimates]:
    if links.range is None and asked.power is None and asked.variance is None:
        return asked, Estimates()
    levels = _variance_levels(rows, asked.variance) if asked.variance else None
    ordinary, census = least_squares(rows)
    if ordinary.perfect or census.used - ordinary.rank < 2:
        raise BetahatError(
            "The model leaves too little in the residuals to estimate their structure from: it "
            "fits perfectly, or has nearly as many coefficients as rows. Use fewer terms, or `lm`."
        )
    profile = Profile(rows, ordinary, census.used, links, reml=reml)
    if asked.variance:
        found = profile.variance_by_level(asked.variance)
        asked = asked._replace(levels=levels, scales=tuple(np.asarray(found.scales).tolist()))
    else:
        found = profile.equal_variances() if asked.power is None else profile.variance_by_power()
    return asked._replace(rho=links.rho(found.u), power=found.power), found


def _variance_levels(rows: Rows, name: str) -> Levels:
    levels = rows.groups[name]
    if not 1 < len(levels) <= _MOST_VARIANCES:
        raise BetahatError(
            f"`variance` needs a column with 2 to {_MOST_VARIANCES} levels, and `{name}` has "
            f'{len(levels):,}. For a variance that changes smoothly, use "power" or `weights`.'
        )
    if levels.counts.min() < 2:
        raise BetahatError(
            f"`{name}` is {levels.labels[levels.counts.argmin()]} in a single row, which cannot "
            'show a variance. Merge levels, or use variance="power" or `weights`.'
        )
    return levels


def _diagonal(links: Correlation) -> float | None:
    if not isinstance(links, Known):
        return 1.0
    variances = links.variances
    return float(variances[0]) if np.ptp(variances) <= 1e-10 * variances[0] else None


def _warnings(found: Estimates) -> list[str]:
    if found.means is None or not found.means.min() < 0 < found.means.max():
        return []
    return [
        "The fitted means change sign, so the variance is a power of their size, and rows with a "
        'mean near zero may dominate the fit. Compare it with `lm` and cov="HC3".'
    ]


def _notes(
    structure: Structure, errors: Errors, transform: Whitening, *, gaps: bool
) -> Iterator[str]:
    links, u, *_ = transform
    if isinstance(links, Autoregressive):
        if gaps and not structure.time:
            yield (
                "The rows on either side of a dropped one are taken as neighbours. Give `time` to "
                "keep the gap."
            )
        if abs((usual := links.rho_at_usual_gap(u)) - links.rho(u)) > _NOTABLE:
            yield (
                f"ρ is for times that are 1 apart. At the usual gap in `{structure.time}`, "
                f"which is {amount(links.usual_gap)}, the correlation is {number(usual, 3)}."
            )
        if links.held_at_zero(u):
            yield (
                f"ρ cannot be negative unless `{structure.time}` moves in whole steps of 1, and "
                "it is estimated at about 0. To allow it, number the times 1, 2, 3 and so on."
            )
    if structure.correlation and errors.kind.startswith("HC"):
        remedy = "`cluster`" if structure.group else 'cov="HAC"'
        yield (
            f"{errors.kind} errors allow for wrong variances, but not for a wrong correlation. "
            f"For that, use {remedy}."
        )
