"""The interface of a structure for the errors' correlation matrix C.

M is [X y]. Whitening is M ↦ WM with WᵀW = C⁻¹, and leaves each row in its place. It goes by blocks:
one pass collects what a block needs from the others, such as its groups' means. A block's *span* is
its place among all the rows used. The search is for u, which is ρ on an unbounded scale.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, TypeVar

from betahat.arrays import Array, Indices
from betahat.errors import BetahatError
from betahat.linalg.matrix import Matrix
from betahat.notes import Note

T = TypeVar("T")

# The whitened cross-products, given u and a multiplier for each level's rows.
CrossByLevel = Callable[[float, Array], Array]


class Pass(Protocol):
    """The sum of `measure` over the blocks of M, each given with its span."""

    def __call__(self, measure: Callable[[Matrix, slice], T], /) -> T: ...


class BlockedMatrix(NamedTuple):
    """M, by blocks.

    Attributes:
        shared: What `Correlation.share` gave for it.
        size, width: The most rows in a block, and the number of columns.
    """

    total: Pass
    shared: Matrix | None
    size: int
    width: int


class SearchRange(NamedTuple):
    """The values of u to try first, and the limits, where ρ is at its extremes."""

    grid: Array
    low: float
    high: float


class Correlation:
    """A structure for the correlations. Its methods are by default those for no correlation.

    Attributes:
        range: Where to search; None if there is nothing to estimate.
        step: The gap in time at which the correlation is ρ, if it has one.
        diagonal: The value all along the matrix's diagonal; None if it varies.
        independent: Whether the matrix is the identity.
    """

    range: SearchRange | None = None
    step: str | None = None
    diagonal: float | None = 1.0
    independent = False

    def rho(self, u: float) -> float | None:
        return None

    def share(self, total: Pass) -> Matrix | None:
        """The rows that `whiten` needs beside a block's own. They are linear in M and free of u."""
        return None

    def whiten(self, matrix: Matrix, span: slice, shared: Matrix | None, u: float) -> Matrix:
        """One block of WM."""
        return matrix

    def log_det(self, u: float) -> float:
        return 0.0

    def sufficient(
        self, blocked: BlockedMatrix, levels: Indices, count: int
    ) -> CrossByLevel | None:
        """The whitened cross-products from `class_sums`; None if the classes are too many.

        `levels` has each row's code among `count` levels that may differ in variance.
        """
        return None

    def crosses(self, clusters: Indices) -> bool:
        """Whether it links rows of different clusters."""
        return False

    def notes(self, u: float) -> Iterator[Note]:
        """What a reader of the estimate should know."""
        return iter(())

    def limit_error(self, u: float, rank: int) -> BetahatError:
        """The error for a search that ends at u, a limit of the `range`, for X of this rank."""
        return BetahatError(
            f"The fit did not converge: the correlation runs to {'1' if u > 0 else '−1'}, so one "
            "residual in a group determines the others. Check for repeated rows, or model the "
            "changes or the groups' means instead."
        )


class Independent(Correlation):
    """Errors that are not correlated."""

    independent = True
