"""Absorbing fixed effects, as a transform of the rows (Frisch and Waugh 1933; Lovell 1963).

Each column loses its fit by the effects and keeps its overall mean. So the intercept stays, as the
mean of the effects, and a row of X still stands for a prediction: that at the average effect.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import EPSILON, Array, Indices
from betahat.design.batch import Batch, Transform
from betahat.design.effects import EffectLevels, level_sums
from betahat.design.frame import RowCounts
from betahat.design.least_squares import least_squares
from betahat.design.rows import Rows
from betahat.errors import BetahatError
from betahat.linalg.factor import FAST_AMPLIFICATION, Factor, factorize, skipping_cholesky
from betahat.linalg.groups import GroupSums
from betahat.linalg.matrix import Matrix
from betahat.linalg.pairs import PairSums
from betahat.linalg.shift import Shift
from betahat.linalg.solution import Solution
from betahat.notes import Note

if TYPE_CHECKING:
    from betahat.linalg.absorption import Absorption

Reduce = Callable[[Callable[[Batch], Any]], Any]

# The most columns, besides the largest effect's, for which each row's leverage is computed.
MOST_EXACT = 2000
_CELLS = 2**21
# What the effects leave of a column is rounding error below this share of its length.
_EXPLAINED = 1e-12
_LARGEST = 1e200


class OutOfRangeError(BetahatError):
    """A sum of squares would overflow or underflow."""


@dataclass(frozen=True, eq=False)
class Demeaning(Transform):
    """Takes the absorbed effects from columns of which the first is the intercept.

    Attributes:
        shift: What was taken from the columns before, whose rounding errors remain.
        system: The effects' normal equations, under the rows' weights.
        coefficients: For each effect, levels × its columns × the columns of [X y]. Each effect's
            part of a column has the mean zero.
        cross: The cross-products of [X y] before the transform.
        within: Those after it, if they follow from `cross` without losing digits.
        dependence: If the effects explain a combination of the columns, the map that makes that
            exact, so that the usual rule finds the aliased column.
    """

    effects: tuple[EffectLevels, ...]
    shift: Shift
    system: Absorption
    coefficients: Sequence[Array]
    cross: Array
    counts: RowCounts
    within: Array | None = None
    dependence: Array | None = None

    @classmethod
    def of(cls, effects: tuple[EffectLevels, ...], shift: Shift, reduce: Reduce) -> Demeaning:
        """In one pass, unless the effects explain nearly all of some combination of columns."""
        from betahat.linalg.absorption import Absorption  # SciPy's sparse arrays load slowly

        products, counts, sums, links = reduce(partial(_first_pass, effects))
        cross, width = products.toarray(), len(products.dense)
        if not all(1 / _LARGEST < each < _LARGEST or not each for each in cross.diagonal()):
            raise OutOfRangeError("Some column's values are too large or too small. Rescale it.")
        sums = list(map(_by_level, sums))
        own = [np.concatenate([each[..., :1], each[..., width:]], axis=2) for each in sums]
        pairs = combinations(range(len(effects)), 2)
        system = Absorption(own, {p: each.matrix() for p, each in zip(pairs, links, strict=True)})
        sums = [each[..., :width] for each in sums]
        coefficients = _solved(system, sums)
        found = cls(effects, shift, system, coefficients, cross, counts)
        explained = sum(_flat(a).T @ _flat(b) for a, b in zip(coefficients, sums, strict=True))
        within = cross - (explained + np.transpose(explained)) / 2
        factor = Factor.of(skipping_cholesky(within, np.zeros(width)))
        amplification = np.sqrt(cross.diagonal() @ factor.inverse**2)
        if factor.independent.all() and amplification.max() <= FAST_AMPLIFICATION:
            return replace(found, within=within)
        return found._refined(reduce)

    def for_columns(self, reduce: Reduce) -> Demeaning:
        return self.of(self.effects, self.shift, reduce)

    def _refined(self, reduce: Reduce) -> Demeaning:
        """Take out what rounding left of the effects, and find the columns that they explain."""

        def left(batch: Batch) -> list[list[GroupSums]]:
            matrix = self(batch, batch.whitened())
            return [_sums(each, *each.rows(batch), matrix) for each in self.effects]

        more = _solved(self.system, list(map(_by_level, reduce(left))))
        better = replace(self, coefficients=list(map(np.add, self.coefficients, more)))

        def blocks(measure: Callable[[Matrix], Any]) -> Any:
            return reduce(lambda batch: measure(better(batch, batch.whitened())))

        unshifted = Shift.none(len(self.cross))
        factor = factorize(blocks(Matrix.cross).toarray(), blocks, unshifted)[0]
        offsets = np.abs(self.shift.by).max(initial=0) * self.cross[0, 0] ** 0.5
        if len(self.shift.by) == len(self.cross):
            offsets = np.abs(self.shift.by) * self.cross[0, 0] ** 0.5
        noise = _EXPLAINED * np.sqrt(self.cross.diagonal()) + 100 * EPSILON * offsets
        return replace(better, dependence=_dependence(factor.r, noise))

    def __call__(self, batch: Batch, matrix: Matrix) -> Matrix:
        fitted = self.fitted(batch)
        if (matrix.dense[0] != 1).any():  # the intercept holds what each row has been scaled by
            fitted *= matrix.dense[0]
        dense = np.subtract(matrix.dense, fitted, order="C")
        return Matrix(dense if self.dependence is None else self.dependence.T @ dense)

    def fitted(self, batch: Batch) -> Array:
        """The effects' part of each column."""
        return effects_on(self.effects, self.coefficients, batch)

    def of_columns(self, places: Indices) -> Demeaning:
        """The transform of some of the columns."""
        square, dependence = np.ix_(places, places), self.dependence
        if dependence is not None:
            on_others = np.delete(dependence[:, places], places, axis=0).any(axis=0)
            dependence = np.where(on_others, np.eye(len(places)), dependence[square])
        return replace(
            self,
            shift=self.shift.take(places),
            coefficients=[each[..., places] for each in self.coefficients],
            cross=self.cross[square],
            within=None,
            dependence=dependence,
        )

    @cached_property
    def _rank(self) -> tuple[int, bool]:
        return self.system.rank()

    @property
    def parameters(self) -> int:
        """How many effects are estimated besides the intercept."""
        return self._rank[0] - 1

    def notes(self) -> Iterator[Note]:
        if not self._rank[1]:
            text = (
                "The absorbed effects have more linear dependencies than were counted, so the "
                "degrees of freedom are a lower bound and the standard errors slightly too large."
            )
            yield Note("bounded_df", text, "Remove any effect that the others imply.")

    def clusters_of_levels(self, rows: Rows, cluster: str) -> list[Indices | None]:
        """For each effect, the cluster that each level lies in; None if some level spans two."""
        known = vars(self).setdefault("_nested", {})
        if cluster not in known:
            known[cluster] = [_nested(each, rows.untransformed(), cluster) for each in self.effects]
        return list(known[cluster])

    def nested_in(self, rows: Rows, cluster: str) -> list[bool]:
        """For each effect, whether every level lies within one cluster."""
        return [each is not None for each in self.clusters_of_levels(rows, cluster)]

    def leverage_by_level(self, batch: Batch) -> Array:
        """The sum of what each effect would add to a row's leverage, if it were the only one."""
        each = zip(self.effects, self.system.whitening, strict=True)
        return np.sum([_own_leverage(effect, whitening, batch) for effect, whitening in each], 0)

    def require_exact(self, purpose: str, remedy: str) -> None:
        """Refuse what needs each row's leverage, if that would cost too much."""
        if self.system.size > MOST_EXACT:
            raise BetahatError(
                f"{purpose} needs each row's leverage, which is computed for up to {MOST_EXACT:,} "
                f"absorbed levels besides those of the largest effect. Here there are "
                f"{self.system.size:,}. " + remedy
            )


def demeaning_of(rows: Rows) -> Demeaning | None:
    return next((each for each in rows.transforms if isinstance(each, Demeaning)), None)


def absorbed_leverage(rows: Rows, batch: Batch, whitened: Matrix) -> Array | float:
    """What any absorbed effects add to the leverage of a batch's rows.

    Past the limit of `require_exact` it is the largest effect's part alone, which is a lower bound.
    """
    if (found := demeaning_of(rows)) is None:
        return 0.0
    if (system := found.system).size > MOST_EXACT:
        own = _own_leverage(found.effects[system.first], system.whitening[system.first], batch)
        return whitened.dense[0] ** 2 * np.maximum(own - 1 / found.cross[0, 0], 0)
    return whitened.dense[0] ** 2 * effects_leverage(found.effects, found.system, batch)


def demeaned(rows: Rows, effects: tuple[EffectLevels, ...]) -> Rows:
    """The rows, with any effects absorbed after their other transforms."""
    if not effects:
        return rows
    try:
        with rows.between_passes():
            demeaning = Demeaning.of(effects, rows.shift, rows.reduce)
    except OutOfRangeError:
        least_squares(rows)  # whose error names the column
        raise
    return replace(rows, transforms=(*rows.transforms, demeaning))


def within_least_squares(rows: Rows) -> tuple[Solution, RowCounts]:
    """Least squares, without another pass if demeaning has given the cross-products."""
    last = rows.transforms[-1] if rows.transforms else None
    if not isinstance(last, Demeaning) or last.within is None:
        return least_squares(rows)
    factor = Factor.of(skipping_cholesky(last.within, np.zeros(len(last.within))))
    return Solution.of(factor, rows.shift), last.counts


def effect_values(coefficients: Sequence[Array], theta: Array) -> list[Array]:
    """Each effect's estimates about their mean, as levels × its columns × 1."""
    return [each @ -theta[:, None] for each in coefficients]


def effects_on(
    effects: Sequence[EffectLevels], coefficients: Sequence[Array], batch: Batch
) -> Array:
    """(Dα)ᵀ on a batch's rows: NaN for an unseen level, and 0 for an effect that they lack."""
    total = None
    for each, alpha in zip(effects, coefficients, strict=True):
        if not each.is_in(batch.block):
            continue
        codes, values = each.rows(batch)
        taken = alpha.take(codes, axis=0)
        part = taken[:, 0] if len(values) == 1 else np.einsum("nak,an->nk", taken, values)
        if codes.min(initial=0) < 0:
            part[codes < 0] = np.nan
        total = part if total is None else np.add(total, part, out=total)
    return np.zeros((coefficients[0].shape[2], batch.n)) if total is None else total.T


def effects_leverage(effects: Sequence[EffectLevels], system: Absorption, batch: Batch) -> Array:
    """d(DᵀWD)⁻dᵀ for each row d of the indicators, less the intercept's part of that."""
    codes, values = zip(*(each.rows(batch) for each in effects), strict=True)
    found, step = np.empty(batch.n), max(_CELLS // max(system.size, 1), 1)
    for start in range(0, batch.n, step):
        some = slice(start, start + step)
        head, rest = system.orthonormal(
            [np.maximum(each[some], 0) for each in codes], [each[:, some] for each in values]
        )
        found[some] = head.power(2).sum(axis=1) + np.vecdot(rest, rest)
    return np.maximum(found - 1 / system.own[0][:, 0, 0].sum(), 0)


def _own_leverage(effect: EffectLevels, whitening: Array, batch: Batch) -> Array:
    codes, values = effect.rows(batch)
    return np.asarray((np.einsum("an,nab->bn", values, whitening[codes]) ** 2).sum(axis=0))


def _first_pass(effects: Sequence[EffectLevels], batch: Batch) -> tuple[Any, ...]:
    matrix = batch.whitened()
    scales, each = matrix.dense[0], [effect.rows(batch) for effect in effects]
    sums = []
    for effect, (codes, values) in zip(effects, each, strict=True):
        columns = [matrix.dense, values[1:] * scales]  # the slopes' products with one another too
        beside = Matrix(np.vstack(columns)) if effect.width > 1 else matrix
        sums.append(_sums(effect, codes, values, beside))
    pairs = combinations(zip(effects, each, strict=True), 2)
    links = [_links(f, g, *left, *right, scales**2) for (f, left), (g, right) in pairs]
    with np.errstate(over="ignore", invalid="ignore"):
        return matrix.cross(), batch.frame.row_counts, sums, links


def _sums(effect: EffectLevels, codes: Indices, values: Array, matrix: Matrix) -> list[GroupSums]:
    """The products of an effect's columns with those of a whitened matrix."""
    return [GroupSums(matrix, matrix.dense[0] * each, codes, len(effect.levels)) for each in values]


def _links(
    f: EffectLevels, g: EffectLevels, rows: Indices, u: Array, columns: Indices, v: Array, w: Array
) -> PairSums:
    """The products of two effects' columns."""
    p, q = f.width, g.width
    shape = p * len(f.levels), q * len(g.levels)
    if p * q == 1:
        return PairSums(w, rows, columns, shape)
    places = rows * p + np.arange(p)[:, None, None], columns * q + np.arange(q)[:, None]
    values, rows, columns = (a.ravel() for a in np.broadcast_arrays(u[:, None] * v * w, *places))
    return PairSums(values, rows, columns, shape)


def _by_level(sums: list[GroupSums]) -> Array:
    return np.stack([each.matrix().dense.T for each in sums], axis=1)


def _flat(by_level: Array) -> Array:
    return by_level.reshape(-1, by_level.shape[2])


def _solved(system: Absorption, sums: Sequence[Array]) -> list[Array]:
    """The effects' coefficients for columns with these `sums`, less each effect's mean."""
    means = sums[0][:, 0].sum(axis=0) / sums[0][:, 0, 0].sum()
    solved = system.solve([each - each[..., :1] * means for each in sums])
    centre_effects(solved, system)
    return solved


def centre_effects(coefficients: Sequence[Array], system: Absorption) -> list[Array]:
    """Take each effect's weighted mean from it, in place, and return those means."""
    means = []
    for alpha, own in zip(coefficients, system.own, strict=True):
        means.append(own[:, 0].ravel() @ _flat(alpha) / own[:, 0, 0].sum())
        alpha[:, 0] -= means[-1]
        alpha[own[:, 0, 0] == 0] = 0  # a level that a refit leaves out has the mean effect
    return means


def _dependence(r: Array, noise: Array) -> Array | None:
    """U, such that in MU each column that follows from earlier ones does so exactly.

    `r` is M's factor, and `noise` the length of each column's rounding error.
    """
    width = len(r)
    u, axes, inverse = np.eye(width), np.zeros((width, width)), np.zeros((width, width))
    for j, column in enumerate(r.T):
        along = column @ axes
        along += (column - axes @ along) @ axes
        left, share = column - axes @ along, inverse @ along
        allowed = noise[j] + np.abs(share) @ noise
        if (length := np.linalg.norm(left)) > allowed:
            axes[:, j], inverse[:, j] = left / length, (u[:, j] - share) / length
        else:
            needed = np.abs(share) * np.linalg.norm(r, axis=0) > allowed
            u[:, j] = share * needed
    return None if u.diagonal().all() else u


def _nested(effect: EffectLevels, rows: Rows, cluster: str) -> Indices | None:
    if cluster in effect.effect.columns:
        return effect.part_codes()[effect.effect.columns.index(cluster)]
    if len(effect.levels) < len(rows.groups[cluster]):
        return None
    rows = rows.without_x()
    sums = rows.reduce(lambda batch: level_sums(effect, batch, [rows.group_codes(batch, cluster)]))
    means = sums.matrix().dense[0] / effect.levels.counts

    def strays(batch: Batch) -> int:
        own = means[effect.codes(batch.block, batch.frame.used)]
        return int(np.count_nonzero(own != rows.group_codes(batch, cluster)))

    return None if (means % 1).any() or rows.reduce(strays) else means.astype(np.intp)
