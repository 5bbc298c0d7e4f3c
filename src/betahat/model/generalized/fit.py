"""A fit by generalised least squares."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from betahat.arrays import Array
from betahat.data.levels import UNSEEN
from betahat.data.source import as_names
from betahat.errors import BetahatError, suggestion
from betahat.formula.syntax import Node, column_node
from betahat.model.batch import Batch
from betahat.model.fit import Fit
from betahat.model.generalized.known import Known
from betahat.model.generalized.structure import Structure
from betahat.model.generalized.whitening import WhitenedBatch
from betahat.model.saved import Saved, require
from betahat.model.storage import fit_fields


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
    def options(self) -> Mapping[str, Any]:
        """The options that it was fitted with. Under CR1 and CR2, `cluster` defaults to `group`."""
        given = super().options
        if given and self.covariance.name.startswith("CR") and not given["cluster"]:
            return {**given, "cluster": given["group"]}
        return given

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
            return variance * v.variances[batch.whitening.span(batch)]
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
