"""A fit by generalised least squares."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from betahat.arrays import Array
from betahat.data.levels import UNSEEN
from betahat.data.saved import Saved, check_field
from betahat.data.source import as_names
from betahat.design.batch import Batch
from betahat.errors import BetahatError, suggestion
from betahat.estimators.gls.known import KnownCovariance
from betahat.estimators.gls.structure import Structure
from betahat.estimators.gls.whitening import Decorrelation
from betahat.estimators.ols.fit import LeastSquaresFit
from betahat.estimators.profiled import ProfiledFit
from betahat.fit.capabilities import LeastSquares
from betahat.fit.likelihood import Likelihood
from betahat.fit.storage import fit_fields
from betahat.formula.syntax import Node, column_node
from betahat.notes import option


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GLSFit(ProfiledFit, LeastSquaresFit):
    """A fit by generalised least squares. `solution` and `rss` are those of the whitened rows.

    Attributes:
        structure: The errors' correlation and variances.
        diagonal: The value all along the diagonal of V; None if it varies.
        given: V, if it was given. A fit that was loaded has none.
    """

    saved_as: ClassVar[str] = "gls"

    structure: Structure
    diagonal: float | None
    given: Array | None = None

    @property
    def abbreviation(self) -> str:
        return "GLS"

    @property
    def least_squares(self) -> LeastSquares:
        return super().least_squares._replace(whitened=True)

    @property
    def likelihood(self) -> Likelihood:
        """As nlme, whose BIC counts n − k observations under REML."""
        return self._likelihood()._replace(
            observations=self._observations,
            structure=self.structure.estimated,
            given=self.given,
            maximised=self.structure.power is None,
        )

    @property
    def parameters(self) -> int:
        return super().parameters + self.structure.parameters

    @property
    def error_inputs(self) -> tuple[Node, ...]:
        return (*super().error_inputs, *map(column_node, as_names(self.structure.variance)))

    def error_variance(self, batch: Batch, mean: Array) -> Array | float:
        """The variance of one observation from a new group, with σ² on n − k degrees of freedom."""
        variance = super().error_variance(batch, mean) * self._observations / max(self.df_resid, 1)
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
        for each in batch.transforms:  # only the fit's own rows have any
            if isinstance(each, Decorrelation) and isinstance(each.correlation, KnownCovariance):
                return variance * each.correlation.variances[each.spans.of(batch)]
        raise BetahatError(
            "The variances in `V` differ by row, so that of a new row is unknown. Give them as "
            "weights and the correlations as `V`, or use " + option("interval", "confidence") + "."
        )

    @property
    def equal_variances(self) -> bool:
        return super().equal_variances and self.diagonal is not None

    @property
    def has_error_variance(self) -> bool:
        return self.diagonal is not None

    def details(self) -> Iterator[str]:
        yield "\n".join(self._quality("Residual scale σ =", " on the whitened rows"))
        if lines := "\n".join(self._structure_lines()):
            yield lines

    def _structure_lines(self) -> Iterator[str]:
        yield from self.structure.describe()
        if self.df_resid and self.rss:
            yield self.likelihood.summary

    def to_saved(self) -> dict[str, Any]:
        own = {"structure": self.structure.to_saved(), "diagonal": self.diagonal}
        return super().to_saved() | own

    def _values(self) -> dict[str, Any]:
        return super()._values() | {"structure": self.structure.to_dict(), "reml": self.reml}


def from_saved(saved: Saved) -> GLSFit:
    structure = Structure.from_saved(saved.part("structure"))
    diagonal = saved.number("diagonal") if "diagonal" in saved else None
    check_field(
        diagonal > 0 if diagonal is not None else structure.correlation == "known", "diagonal"
    )
    reml = saved.get("reml", bool)
    return GLSFit(**fit_fields(saved), structure=structure, reml=reml, diagonal=diagonal)
