"""How much CR2 itself varies, which gives its degrees of freedom (Pustejovsky and Tipton 2018).

Let cluster g have rows Z, so that the residuals' covariance is I + ZCZᵀ when the errors' is I, and
let A be its adjustment. For loadings a, put u = Za, t = Au and n = Zᵀt. Under that working model
the clusters' scores have the covariances P(g, g) = uᵀu and P(g, h) = n(g)ᵀC n(h). So for q sets of
loadings, the estimated q × q covariance has the mean ΣP(g, g), and its entries' variances add to

    Σ over g and h of  (tr P(g, h))² + tr P(g, h)².

The sum over pairs of clusters comes from the cross-products of n, in time linear in the clusters.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Array
from betahat.covariance.variability import Bounded, Tabulated
from betahat.linalg.matrix import stack
from betahat.linalg.roots import square_roots
from betahat.linalg.stacks import STACK_CELLS, Stack

# A table has k⁴ entries. These are the most coefficients for one in memory, and in a saved file.
_MOST_TABULATED, _MOST_SAVED = 40, 24
# The limits on an exact joint test.
_MOST_WORK, _MOST_CELLS = 1e11, 2**24
# Below this, dense products for all the functions at once beat sparse ones for each in turn.
_SMALL_WORK = 1e9


class Clusters(NamedTuple):
    """A stack of clusters.

    Attributes:
        stack: Z, without the directions in which the residuals cannot vary.
        adjustment: A, for each cluster.
        heavy: Whether A is so large that P(g, g) would swamp a sum over all pairs.
    """

    stack: Stack
    adjustment: Array
    heavy: bool

    def take(self, which: Any) -> Clusters:
        return Clusters(self.stack.take(which), self.adjustment[which], self.heavy)

    def images(self, b: Array) -> tuple[Array, Array, Array]:
        """u, t and n for each cluster, with a row for each column of `b`."""
        u = self.stack.local(b).mT @ self.stack.rows.mT
        t = u @ self.adjustment
        return u, t, t @ self.stack.rows


@dataclass(frozen=True, eq=False)
class ByCluster:
    """CR2's `Variability`, worked out from the clusters for the loadings at hand.

    The sum over pairs comes from the cross-products of n, which cost G·w² for G clusters and w
    columns of Z. `variances` and `total_variance` depart from that where it would be too slow.

    Attributes:
        mean: The estimate's mean.
        lift: Takes loadings to the columns of Z.
        kernel: C.
        dense: How many columns of Z are dense.
    """

    mean: Array
    lift: Array
    kernel: Array
    dense: int
    clusters: tuple[Clusters, ...]

    @property
    def count(self) -> int:
        return sum(len(each.adjustment) for each in self.clusters)

    @property
    def _heavy(self) -> bool:
        return any(each.heavy for each in self.clusters)

    def variances(self, loadings: Array) -> Array:
        width, count, rank = len(self.kernel), self.count, len(self.mean)
        # Many functions of few coefficients, as in `predict`, share a table that is made once.
        if len(loadings) > rank**2 and rank <= _MOST_TABULATED and not self._heavy:
            return self._tabulated.variances(loadings)
        # Each cluster has only a few of a wide factor's levels.
        cells = width * min(count, width)
        sparse = self.dense < width < 4 * count and not self._heavy
        if sparse and len(loadings) * count * cells > _SMALL_WORK:
            return np.array([self._sparse_variance(self.lift @ row) for row in loadings])
        found, step = np.empty(len(loadings)), max(4 * STACK_CELLS // cells, 1)
        for at in range(0, len(loadings), step):
            found[at : at + step] = self._totals(loadings[at : at + step, None], count <= width)
        return found

    def total_variance(self, loadings: Array) -> float:
        q, width, count = len(loadings), len(self.kernel), self.count
        cells = (q * width) ** 2
        too_wide = q > 1 and (cells > _MOST_CELLS or count * cells > _MOST_WORK)
        pairwise = too_wide or count <= width
        most = max(int(min((_MOST_WORK / width) ** 0.5 / q, _MOST_CELLS / (q * width))), 2)
        if pairwise and q > 1 and count > most:
            return self._sampled(loadings, -(-count // most))
        return float(self._totals(loadings[None], pairwise)[0])

    def _pieces(self, columns: int, stride: int = 1) -> Iterator[Clusters]:
        """Every `stride`th cluster, few enough at a time for their images to be small."""
        step, passed = max(STACK_CELLS // (columns * len(self.kernel)), 1), 0
        for each in self.clusters:
            chosen = each.take(slice(-passed % stride, None, stride))
            passed += len(each.adjustment)
            for start in range(0, len(chosen.adjustment), step):
                yield chosen.take(slice(start, start + step))

    def _full(self, piece: Clusters, n: Array) -> Array:
        """n in all the columns of Z."""
        if piece.stack.places is None:
            return n
        full = piece.stack.matrix(n, self.dense, len(self.kernel)).toarray()
        return full.T.reshape(*n.shape[:2], -1)

    def _totals(self, loadings: Array, pairwise: bool) -> Array:
        """The total variance for each of several sets (the first axis) of q loadings.

        Heavy clusters are taken a pair at a time, and so are all the others if `pairwise`.
        """
        sets, q, rank = loadings.shape
        b, own = self.lift @ loadings.reshape(-1, rank).T, np.zeros(sets)
        apart, products = [], None
        for piece in self._pieces(sets * q):
            u, t, n = piece.images(b)
            u, t = (each.reshape(len(each), sets, q, -1) for each in (u, t))
            n = self._full(piece, n).reshape(len(n), sets, -1).swapaxes(0, 1)
            own += _own(u)
            if pairwise or piece.heavy:
                apart.append(n)
            else:
                own -= _traces(u @ u.mT - t @ t.mT).sum(axis=0)  # `products` pairs g with itself
                n = np.ascontiguousarray(n)
                products = n.mT @ n + (0 if products is None else products)
        if products is not None:
            own += self._paired(products, products, q)
        if apart:
            n = np.concatenate(apart, axis=1)
            own += self._pairwise(n, q)
            if products is not None:
                own += 2 * self._paired(n.mT @ n, products, q)
        return own

    def _sampled(self, loadings: Array, stride: int) -> float:
        """Pairs make about k/G of the total, so every `stride`th cluster can stand for the rest."""
        b = self.lift @ loadings.T
        q, inner, own = len(loadings), b @ b.T, 0.0
        for piece in self._pieces(1):
            rows = piece.stack.rows
            own += _traces(rows @ piece.stack.local_square(inner) @ rows.mT).sum()
        images = [self._full(each, each.images(b)[2]) for each in self._pieces(q, stride)]
        taken = sum(map(len, images))
        pairs = self._pairwise(np.concatenate(images).reshape(1, taken, -1), q)[0]
        return float(own + pairs * self.count * (self.count - 1) / (taken * (taken - 1)))

    def _paired(self, left: Array, right: Array, q: int) -> Array:
        """The sum over every g of one set of clusters and h of another, from their Σnnᵀ."""
        width = len(self.kernel)
        left, right = (
            (each.reshape(-1, width) @ self.kernel).reshape(-1, q, width, q, width)
            for each in (left, right)
        )
        return np.einsum("bsitj,btjsi->b", left, right) + np.einsum("bsitj,bsjti->b", left, right)

    def _pairwise(self, n: Array, q: int) -> Array:
        """The sum over g ≠ h, a pair at a time."""
        sets, count, _ = n.shape
        n = n.reshape(sets, count * q, -1)
        total, step = np.zeros(sets), max(4 * STACK_CELLS // (sets * count * q * q), 1)
        for start in range(0, count, step):
            p = n[:, start * q : (start + step) * q] @ self.kernel @ n.mT
            terms = _traces(p.reshape(sets, -1, q, count, q).swapaxes(2, 3))
            total += terms.sum(axis=(1, 2), where=~np.eye(terms.shape[1], count, start, bool))
        return total

    def _sparse_variance(self, b: Array) -> float:
        """As `_totals` for one function, at a cost that follows the levels each cluster has."""
        own, rows = 0.0, []
        for each in self.clusters:
            u, t, n = each.images(b[:, None])
            plain, adjusted = np.vecdot(u, u), np.vecdot(t, t)
            own += float((plain**2 - (plain - adjusted) ** 2).sum())
            rows.append(each.stack.matrix(n, self.dense, len(self.kernel)))
        product = self._sparse_kernel @ stack(rows).cross().toarray()
        return 2 * (own + float(np.einsum("ij,ji->", product, product)))

    @cached_property
    def _sparse_kernel(self) -> Any:
        from scipy.sparse import csr_array

        return csr_array(self.kernel)

    @cached_property
    def _tabulated(self) -> Tabulated:
        """The covariance of every two entries of the estimate."""
        width, k = self.lift.shape
        products, own = np.zeros((k * width,) * 2), np.zeros((k * k,) * 2)
        for piece in self._pieces(k):
            u, t, n = piece.images(self.lift)
            n = self._full(piece, n).reshape(len(n), -1)
            plain = (u @ u.mT).reshape(len(n), -1)
            with_itself = plain - (t @ t.mT).reshape(len(n), -1)
            products += n.T @ n
            own += plain.T @ plain - with_itself.T @ with_itself
        y = products.reshape(k, width, k, width) @ self.kernel
        pairs = np.einsum("sitj,vjui->stuv", y, y, optimize=True)
        pairs = pairs + own.reshape(k, k, k, k).swapaxes(1, 2)
        return Tabulated.of(self.mean, (pairs + pairs.swapaxes(2, 3)).reshape(k * k, -1))

    def _bound(self) -> Array:
        """`Bounded.bound`, which is 2c²·ΣB², where each cluster has tᵀt = aᵀBa.

        P is at most c·diag(tᵀt) for the largest eigenvalue c of I + ZCZᵀ, and (aᵀBa)² ≤ aᵀa·aᵀB²a.
        """
        width, inner = len(self.kernel), self.lift @ self.lift.T
        squares, cross = np.zeros((2, width, width))
        for each, adjustment, _ in self._pieces(1):
            adjusted = adjustment @ each.rows
            roots = square_roots(adjusted @ each.local_square(inner) @ adjusted.mT) @ adjusted
            squares += each.matrix(roots, self.dense, width).cross().toarray()
            cross += each.matrix(each.rows, self.dense, width).cross().toarray()
        z = square_roots(cross[None])[0]
        largest = 1 + max(np.linalg.eigvalsh(z @ self.kernel @ z.T)[-1], 0)
        return np.asarray(2 * largest**2 * self.lift.T @ squares @ self.lift)

    def to_saved(self, coefficients: Array, overall: Array) -> dict[str, Any]:
        """The clusters hold rows of X, so they are never saved."""
        if len(self.mean) <= _MOST_SAVED and not self._heavy:
            return self._tabulated.to_saved(coefficients, overall)
        untested = np.linalg.svd(overall)[2][len(overall) :] if len(overall) else overall
        total = self.total_variance(overall) if len(overall) else 0.0
        exact = self.variances(coefficients)
        bounded = Bounded(self.mean, self._bound(), coefficients, exact, untested, total)
        return bounded.to_saved(coefficients, overall)


def _traces(p: Array) -> Array:
    """(tr P)² + tr P², over the last two axes."""
    return np.einsum("...ii->...", p) ** 2 + np.einsum("...ij,...ji->...", p, p)


def _own(u: Array) -> Array:
    """The terms with g = h. Either product of u with itself has the same traces."""
    return _traces(u @ u.mT if u.shape[-2] < u.shape[-1] else u.mT @ u).sum(axis=0)
