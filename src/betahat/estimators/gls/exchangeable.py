"""Errors that are equally correlated throughout a group."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from scipy.linalg import block_diag

from betahat.arrays import Array, Indices
from betahat.design.rows import Rows
from betahat.errors import BetahatError
from betahat.estimators.gls import class_sums
from betahat.estimators.gls.correlation import (
    BlockedMatrix,
    Correlation,
    CrossByLevel,
    Independent,
    Pass,
    SearchRange,
)
from betahat.estimators.gls.positions import RowPositions
from betahat.estimators.profiled import Curvature, ProfiledLikelihood
from betahat.linalg.coded import mixed, padded
from betahat.linalg.groups import GroupSums
from betahat.linalg.matrix import CrossProducts, Matrix
from betahat.linalg.solution import Solution
from betahat.notes import Note, command, option

_MOST_ENTRIES = 2**28


class Exchangeable(Correlation):
    """Corr = ρ for any two rows of a group.

    In a group of g rows, the mean has the eigenvalue 1 + (g − 1)ρ and the deviations from it have
    1 − ρ. Whitening divides each by its root. u is the log of their ratio in the largest group.
    """

    def __init__(self, groups: Indices, sizes: Indices) -> None:
        self._groups, self._sizes = groups, sizes
        self._distinct, self._size_of, self._counts = np.unique(
            sizes, return_inverse=True, return_counts=True
        )
        self._largest = int(self._distinct[-1])
        reach = math.log(self._largest)
        self.range = SearchRange(np.arange(-1, reach + 5, dtype=float), -13, reach + 21)

    def rho(self, u: float) -> float:
        return math.expm1(u) / (math.exp(u) + self._largest - 1)

    def _eigenvalues(self, u: float) -> tuple[float, Array]:
        """That of the deviations, and that of the mean for each size."""
        within = self._largest / (math.exp(u) + self._largest - 1)
        share = self._distinct / self._largest
        return within, within * (1 - share + share * math.exp(u))

    def share(self, total: Pass) -> Matrix:
        """The groups' means."""
        means = _sums(total, self._groups, len(self._sizes)).scaled(1 / self._sizes)
        if means.sparse is None:
            return means
        if (longest := int(np.diff(means.sparse.indptr).max())) * len(self._groups) > _MOST_ENTRIES:
            raise BetahatError(
                f"A group spans {longest:,} levels of a categorical term, which is too many to "
                "decorrelate on so many rows. Merge levels, or use "
                + command("lm")
                + " with "
                + option("cluster")
                + "."
            )
        return means._replace(sparse=padded(means.sparse))

    def whiten(self, matrix: Matrix, span: slice, shared: Matrix | None, u: float) -> Matrix:
        assert shared is not None
        (within, between), groups = self._eigenvalues(u), self._groups[span]
        extra = (between**-0.5 - within**-0.5)[self._size_of[groups]]
        return mixed(matrix, within**-0.5, shared.take(groups), extra)

    def log_det(self, u: float) -> float:
        within, between = self._eigenvalues(u)
        return float(self._counts @ ((self._distinct - 1) * math.log(within) + np.log(between)))

    def _by_group(self, codes: Indices) -> Indices | None:
        """Each group's code, if all its rows have the same."""
        of_group = np.zeros(len(self._sizes), np.intp)
        of_group[self._groups] = codes
        return of_group if (of_group[self._groups] == codes).all() else None

    def sufficient(
        self, blocked: BlockedMatrix, levels: Indices, count: int
    ) -> CrossByLevel | None:
        """From the deviations' products by level, and the means' by level and size of group."""
        if (level_of := self._by_group(levels)) is None:
            return self._sufficient_across(blocked, levels, count)
        (size, level), classes = class_sums.classify(
            (self._size_of, level_of), (len(self._distinct), count)
        )
        means = blocked.shared
        if means is None or not class_sums.worthwhile(
            count + len(size), len(levels), blocked.width
        ):
            return None

        def measure(matrix: Matrix, span: slice) -> list[CrossProducts]:
            deviations = mixed(matrix, 1.0, means.take(self._groups[span]), -1.0)
            return class_sums.by_class(deviations, levels[span], count)

        sums = class_sums.stacked(
            blocked.total(measure) + class_sums.by_class(means, classes, len(size))
        )

        def cross(u: float, by: Array) -> Array:
            within, between = self._eigenvalues(u)
            weights = by**2 / within, by[level] ** 2 * (self._distinct / between)[size]
            return np.asarray(np.concatenate(weights) @ sums)

        return cross

    def _sufficient_across(
        self, blocked: BlockedMatrix, levels: Indices, count: int
    ) -> CrossByLevel | None:
        """Where levels vary within a group, its sums by level stand side by side in one row."""
        groups, sizes, width = len(self._sizes), len(self._distinct), blocked.width
        too_many = groups * count * width > class_sums.MOST_CELLS
        if too_many or not class_sums.worthwhile(sizes * count**2, len(levels), width):
            return None
        cells = _sums(blocked.total, levels.astype(np.intp) * groups + self._groups, count * groups)
        sums = Matrix(cells.toarray().reshape(width * count, groups))
        pairs = class_sums.stacked(class_sums.by_class(sums, self._size_of, sizes))
        totals = class_sums.stacked(
            blocked.total(lambda m, at: class_sums.by_class(m, levels[at], count))
        )

        def cross(u: float, by: Array) -> Array:
            within, between = self._eigenvalues(u)
            of_sums = ((1 / between - 1 / within) / self._distinct) @ pairs
            by_level = of_sums.reshape(width, count, width, count)
            return np.asarray((by**2 / within) @ totals + by @ (by_level @ by))

        return cross

    def crosses(self, clusters: Indices) -> bool:
        return self._by_group(clusters) is None

    def limit_error(self, u: float, rank: int) -> BetahatError:
        if u > 0:
            return super().limit_error(u, rank)
        # If the largest groups are more than X can fit, chance is not what made their means agree.
        if len(self._distinct) > 1 and self._counts[-1] <= rank:
            return NegativeAtLimit(self._largest)
        return BetahatError(
            "The fit did not converge: the correlation falls to the least that a group of "
            f"{self._largest:,} rows allows, so the groups' means vary less than chance "
            "would make them. Remove any term that fits each group's mean, or use "
            + command("lmm")
            + ", whose correlation is never negative."
        )


class NegativeAtLimit(BetahatError):
    """In uneven groups, the likelihood rises all the way to the least ρ that the largest allows."""

    def __init__(self, largest: int) -> None:
        super().__init__("The correlation falls to its lower limit.")
        self.instead = ZeroCorrelation(largest)


class ZeroCorrelation(Independent):
    """ρ = 0, in place of its lower limit.

    At that limit the largest group's mean has no variance, so the fit would pass through it and
    claim to know it exactly. Chance alone often leads there when the correlation is slight.
    """

    def __init__(self, largest: int) -> None:
        self._largest = largest

    def rho(self, u: float) -> float:
        return 0.0

    def notes(self, u: float) -> Iterator[Note]:
        yield Note(
            "correlation_at_zero",
            "ρ is taken as 0, as in a mixed model. The groups' means vary so little that the "
            f"likelihood rises to the least ρ that a group of {self._largest:,} rows allows, where "
            "that group's mean would have no error.",
        )


def curvature_at_zero(
    whitened: Rows, group: str, solution: Solution, *, reml: bool, of_variances: Curvature | None
) -> Curvature:
    """That of any variances, and the expected one in ρ at 0, which is still only an estimate.

    With J marking the pairs of rows in one group and P the projection on the m residual
    directions, the restricted deviance's expected second derivative is tr(PJPJ) − tr(PJ)²/m.
    """
    sizes = whitened.groups[group].counts.astype(float)
    n, rank = int(sizes.sum()), solution.rank
    totals = whitened.reduce(
        lambda b: GroupSums(b.whitened(), np.ones(b.n), whitened.group_codes(b, group), len(sizes))
    )
    sums = totals.matrix().dot(solution.basis)
    between = sums @ sums.T
    trace = n - between.trace()
    squares = sizes @ sizes - 2 * sizes @ (sums**2).sum(axis=0) + (between**2).sum()
    change = -block_diag(between, trace / (n - rank))
    others = of_variances or Curvature(
        ProfiledLikelihood.of(solution, n, reml=reml), np.empty((0, *change.shape)), np.eye(0)
    )
    return others._replace(
        changes=np.concatenate([others.changes, [change]]),
        hessian=block_diag(others.hessian, squares - trace**2 / (n - rank)),
    )


def _sums(total: Pass, codes: Indices, count: int) -> Matrix:
    return total(lambda m, span: GroupSums(m, np.ones(m.n), codes[span], count)).matrix()


def exchangeable(positions: RowPositions, group: str) -> Exchangeable:
    codes = positions.groups(group)
    if len(sizes := np.bincount(codes)) < 2:
        raise BetahatError(
            f"`{group}` has only one value in the rows used, and an exchangeable correlation "
            "needs several groups. Check the column, or use " + command("lm") + "."
        )
    return Exchangeable(codes, sizes)
