"""The capability that a search needs: fits by maximum likelihood to some of a model's columns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from betahat.arrays import Array, Mask
from betahat.design.frame import RowCounts
from betahat.design.rows import Rows
from betahat.fit.links import Link


class Submodel(NamedTuple):
    """A maximum of the likelihood or, under separation, its limit.

    Attributes:
        theta: The finite coefficients among all the shifted columns, and then −1.
        kept: Whether each of its own columns has one.
        rank: The number of its coefficients, with any that are infinite.
        loglik: NaN if the family has none.
    """

    theta: Array
    kept: Mask
    rank: int
    deviance: float
    loglik: float
    dispersion: float
    separated: bool


class SubmodelFits(Protocol):
    """The submodels of some rows.

    Attributes:
        extreme: If every row has the least possible response, or the greatest, that value.
    """

    row_counts: RowCounts
    extreme: float | None

    def fit(self, columns: Sequence[int], start: Array | None = None) -> Submodel:
        """The fit to these columns, in order. `start` is the θ of a model that lies within it.

        It raises `CompletelySeparated` if no estimate is finite, and otherwise `BetahatError` if
        the fit does not converge.
        """


class SubmodelFitter(NamedTuple):
    """A family and a link, as a search needs them.

    Attributes:
        on: The submodels of some rows. It takes a pass, which checks the response.
        options: Those that ask the estimator for the same model.
        distribution: The family, as `prepare` takes it.
        loss: As `Refit.loss`. A negative binomial's is Poisson's, since θ varies by model.
        extra_parameters: What the information criteria count besides the coefficients.
        without_likelihood: What has no likelihood, where a `loglik` is NaN.
    """

    on: Callable[[Rows], SubmodelFits]
    options: Mapping[str, str]
    distribution: str
    link: Link
    loss: Callable[[Array, Array], Array]
    known_dispersion: bool
    extra_parameters: int
    without_likelihood: str
