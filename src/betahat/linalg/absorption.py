"""The normal equations DᵀDα = Dᵀm of several factors' indicators D, which are never formed.

A factor's columns are made orthonormal level by level, so its own block of DᵀD is I. The factor
with most columns is then eliminated. With C for its products with the others, that leaves the
*reduced system* S = (the others' products) − CᵀC. A small S is factored. A large one is solved by
conjugate gradients, which take few steps if the levels are well connected, and otherwise
by a sparse factor.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from betahat.arrays import EPSILON, Array, Indices, Mask
from betahat.errors import BetahatError
from betahat.linalg.matrix import Sparse
from betahat.linalg.semidefinite import (
    NULL_PIVOT,
    Operator,
    banded_inverse,
    conjugate_gradients,
    pivoted_inverse_root,
    refinement,
)

MOST_STEPS = 10_000
MOST_HIDDEN = 128
_MOST_DENSE = 1000
_QUICK_STEPS = 40
_MOST_PRODUCTS = 2e8
_TOLERANCE = 1e-10
_COLLINEAR = 1e-11


def level_whitening(products: Array) -> Array:
    """For each level's q × q products A, a T with TᵀAT = I, or zero columns where A is singular."""
    lengths = np.sqrt(products.diagonal(axis1=1, axis2=2))
    scales = np.divide(1, lengths, out=np.zeros_like(lengths), where=lengths > 0)[:, :, None]
    if products.shape[1] == 1:
        return scales
    squares, axes = np.linalg.eigh(products * scales * scales.mT)
    kept = squares > _COLLINEAR
    return np.asarray(scales * axes * (kept / np.sqrt(np.where(kept, squares, 1)))[:, None])


class Absorption:
    """DᵀD, ready to solve. A factor has q columns for each level: its indicator, then its slopes.

    Attributes:
        own: For each factor, levels × q × q: each level's products with itself.
        links: For factors f < g, the products of f's columns with g's, dense or sparse.
        whitening: For each factor, each level's `level_whitening`.
        first: The factor that is eliminated.
        size: The number of the others' columns.
    """

    def __init__(self, own: Sequence[Array], links: Mapping[tuple[int, int], Any]) -> None:
        self.own, self.links = own, links
        self.whitening = [level_whitening(each) for each in own]
        self._sizes = [each.shape[0] * each.shape[1] for each in own]
        self.first = int(np.argmax(self._sizes))
        others = [f for f in range(len(own)) if f != self.first]
        coupling = {f: self._whitened(self.first, f) for f in others}
        # The dense blocks come first. Their part of CᵀC is cheap to form, and so is formed.
        self._others = sorted(others, key=lambda f: sparse.issparse(coupling[f]))
        edges = list(accumulate((self._sizes[f] for f in self._others), initial=0))
        self._places = dict(zip(self._others, (slice(*e) for e in pairwise(edges)), strict=True))
        self.size, height = edges[-1], self._sizes[self.first]
        dense = [coupling[f] for f in self._others if not sparse.issparse(coupling[f])]
        wide = [coupling[f] for f in self._others[len(dense) :]]
        self._dense = dense[0] if len(dense) == 1 else np.hstack([np.empty((height, 0)), *dense])
        self._wide = sparse.hstack(wide, "csr") if wide else sparse.csr_array((height, 0))
        self._split = self._dense.shape[1]

    def _link(self, f: int, g: int) -> Any:
        return self.links[f, g] if f < g else self.links[g, f].T

    def _whitened(self, f: int, g: int) -> Any:
        link, left, right = self._link(f, g), self.whitening[f], self.whitening[g]
        if left.shape[1] > 1 or right.shape[1] > 1:
            return _block_diagonal(left).T @ link @ _block_diagonal(right)
        if not sparse.issparse(link):
            return link * left[:, 0] * right.ravel()
        link = link.tocsr()
        scales = np.repeat(left.ravel(), np.diff(link.indptr)) * right.ravel()[link.indices]
        return sparse.csr_array((link.data * scales, link.indices, link.indptr), link.shape)

    @cached_property
    def _formed(self) -> Sparse:
        """S, but for the product of C's sparse part with itself."""
        blocks: dict[tuple[int, int], Any] = {}
        for place, f in enumerate(self._others):
            blocks[f, f] = sparse.diags_array(self._present(f).astype(float))
            for g in self._others[:place]:
                blocks[f, g] = sparse.csr_array(self._whitened(f, g))
                blocks[g, f] = blocks[f, g].T
        among = sparse.block_array([[blocks[f, g] for g in self._others] for f in self._others])
        if not self._split:
            return among.tocsr()
        mixed = sparse.csr_array(self._wide.T @ self._dense)
        square = sparse.csr_array(self._dense.T @ self._dense)
        return (among - sparse.block_array([[square, mixed.T], [mixed, None]])).tocsr()

    def _present(self, f: int) -> Mask:
        return np.asarray(self.whitening[f].any(axis=1).ravel())

    def _whole(self) -> Sparse:
        """S."""
        corner = sparse.csr_array((self._split, self._split))
        return self._formed - sparse.block_diag([corner, self._wide.T @ self._wide], "csr")

    @cached_property
    def root(self) -> Array:
        """G, dense, such that GGᵀ is a generalised inverse of S."""
        return pivoted_inverse_root(self._whole().toarray()) if self.size else np.empty((0, 0))

    @cached_property
    def _diagonal(self) -> Array:
        diagonal: Array = self._formed.diagonal()
        wide = self._wide
        diagonal[self._split :] -= np.bincount(wide.indices, wide.data**2, wide.shape[1])
        return diagonal

    @cached_property
    def _free(self) -> Mask:
        """The columns of S that are left once one level is fixed in each connected set."""
        free = self._diagonal > NULL_PIVOT
        order = [self.first, *self._others]
        for place, f in enumerate(self._others, 1):
            fixed = max((self._one_of_each_set(g, f) for g in order[:place]), key=len)
            # The indicator has a part in this column, so fixing the column fixes the level.
            q = self.own[f].shape[1]
            column = np.abs(self.own[f][fixed, :1] @ self.whitening[f][fixed])[:, 0].argmax(axis=1)
            free[self._places[f].start + fixed * q + column] = False
        return free

    def _one_of_each_set(self, g: int, f: int) -> Indices:
        """A level of f from each set that is connected through the levels of g."""
        link, (p, q) = self._link(g, f), (self.own[each].shape[1] for each in (g, f))
        link = link[::p, ::q] if p * q > 1 else link
        weights = self.own[f][:, 0, 0]
        if not sparse.issparse(link) and (link[:, weights > 0] != 0).all(axis=1).any():
            return np.array([weights.argmax()])
        link = sparse.csr_array(link)
        if not link.data.all():  # rows of weight zero connect nothing
            link = sparse.csr_array(link != 0)
        height, total = link.shape[0], sum(link.shape)
        starts = np.pad(link.indptr, (0, total - height), "edge")
        graph = sparse.csr_array((link.data, link.indices + height, starts), (total, total))
        sets = connected_components(graph, directed=False)[1][height:]
        heaviest = np.argsort(-weights, kind="stable")
        return np.asarray(heaviest[np.unique(sets[heaviest], return_index=True)[1]])

    def _times(self, x: Array) -> Array:
        image: Array = self._formed @ x
        image[self._split :] -= self._wide.T @ (self._wide @ x[self._split :])
        return image * self._free[:, None]

    def _by_diagonal(self, b: Array) -> Array:
        return np.asarray(b / np.where(self._free, self._diagonal, 1)[:, None])

    @cached_property
    def _products(self) -> float:
        """The work of forming S."""
        counts = np.diff(self._wide.indptr).astype(float)
        return float(counts @ counts)

    @cached_property
    def _by_factor(self) -> Operator | None:
        if self._products > _MOST_PRODUCTS:
            return None
        free = sparse.diags_array(self._free.astype(float))
        s = free @ self._whole() @ free + sparse.diags_array(1.0 - self._free)
        return banded_inverse(s, EPSILON if self._two_way else NULL_PIVOT)

    @property
    def _two_way(self) -> bool:
        """Whether there are two factors and no slopes, so that connected sets give the rank."""
        return len(self.own) == 2 and all(each.shape[1] == 1 for each in self.own)

    def _reduced(self, b: Array, noise: Array | float = 0.0) -> Array:
        """A solution of Sx = b, whose columns have rounding errors as long as `noise`."""
        if self.size <= _MOST_DENSE:
            return np.asarray(self.root @ (self.root.T @ b))
        b = b * self._free[:, None]
        lengths = np.linalg.norm(b, axis=0)
        # Where few levels link to more than one other, S is sparse and the steps would be many.
        if self._products > 4 * self._wide.nnz and not vars(self).get("_by_factor"):
            allowed = _TOLERANCE * lengths + noise
            x = conjugate_gradients(self._times, self._by_diagonal, b, allowed, _QUICK_STEPS)
            if x is not None:
                return x
        # Slow convergence means small eigenvalues, and so more error for the same residual.
        allowed = _TOLERANCE / 100 * lengths + noise
        method = refinement if self._by_factor else conjugate_gradients
        x = method(self._times, self._by_factor or self._by_diagonal, b, allowed, MOST_STEPS)
        if x is None:
            raise BetahatError(
                f"The absorbed effects did not converge in {MOST_STEPS:,} steps: their levels are "
                "too weakly connected. Absorb fewer effects, or keep the best connected rows."
            )
        return x

    def _coupled(self, x: Array) -> Array:
        """Cx."""
        product: Array = self._dense @ x[: self._split]
        return product + self._wide @ x[self._split :] if self._wide.shape[1] else product

    def solve(self, sums: Sequence[Array]) -> list[Array]:
        """α from Dᵀm for several columns m. Each factor's part is levels × q × columns."""
        b = [_by_level(t.mT, each) for t, each in zip(self.whitening, sums, strict=True)]
        b = [each.reshape(-1, each.shape[2]) for each in b]
        head = b[self.first]
        if not self.size:
            return self._unwhitened(head, head[:0])
        reduced = np.vstack([b[f] for f in self._others])
        noise = 100 * EPSILON * np.sqrt(sum(np.einsum("ij,ij->j", each, each) for each in b))
        reduced -= np.vstack([self._dense.T @ head, self._wide.T @ head])
        x = self._reduced(reduced, noise)
        return self._unwhitened(head - self._coupled(x), x)

    def _unwhitened(self, head: Array, rest: Array) -> list[Array]:
        parts = {self.first: head} | {f: rest[place] for f, place in self._places.items()}
        return [
            _by_level(t, parts[f].reshape(*t.shape[:2], -1)) for f, t in enumerate(self.whitening)
        ]

    def level_totals(self, f: int, alpha: Sequence[Array]) -> Array:
        """The weighted sum of Dα in each level of factor f, for an α of one column."""
        totals = np.vecdot(self.own[f][:, 0], alpha[f][..., 0])
        for g in range(len(alpha)):
            if g != f:
                totals += (self._link(f, g) @ alpha[g].ravel())[:: self.own[f].shape[1]]
        return np.asarray(totals)

    def ranks(self) -> list[int]:
        """That of each factor's columns alone."""
        return [int(self._present(f).sum()) for f in range(len(self.own))]

    def rank(self) -> tuple[int, bool]:
        """The rank of D, and whether that is exact rather than an upper bound.

        Connected sets give it for two factors without slopes. Other dependences are counted by
        solving Sx = Sz for random z, since z − x then spans the null space.
        """
        head = int(self._present(self.first).sum())
        if self.size <= _MOST_DENSE:
            return head + self.root.shape[1], True
        bound = head + int(self._free.sum())
        if self._two_way:
            return bound, True
        for count in (1, 8, MOST_HIDDEN + 1):
            z = np.random.default_rng(0).normal(size=(self.size, count)) * self._free[:, None]
            hidden = int(np.linalg.matrix_rank(z - self._reduced(self._times(z)), tol=1e-3))
            if hidden < count:
                break
        return bound - hidden, hidden < count

    def null_vector(self) -> list[Array]:
        """A random α with Dα = 0. A new row d is estimable just when dα = 0 too."""
        rng = np.random.default_rng(0)
        z = rng.normal(size=(self.size, 1))
        if self.size:
            image = self._formed @ z
            image[self._split :] -= self._wide.T @ (self._wide @ z[self._split :])
            z -= self._reduced(image, 100 * EPSILON * self.size**0.5)
        found = self._unwhitened(-self._coupled(z), z)
        # A level's slope has no estimate if its variable never varies there.
        for alpha, own in zip(found, self.own, strict=True):
            alpha += rng.normal(size=alpha.shape) * (own.diagonal(axis1=1, axis2=2) == 0)[..., None]
        return found

    def orthonormal(self, codes: Sequence[Indices], values: Sequence[Array]) -> tuple[Any, Array]:
        """Some rows of D in an orthonormal basis: the first factor's columns, and the others'.

        A factor's `values` are q × rows. The first result is sparse, and both have the rows first.
        """
        parts = []
        for whitening, level, value in zip(self.whitening, codes, values, strict=True):
            (count, q, _), n = whitening.shape, len(level)
            entries = np.einsum("an,nab->nb", value, whitening[level]).ravel()
            places = (level[:, None] * q + np.arange(q)).ravel()
            parts.append(sparse.csr_array((entries, places, np.arange(n + 1) * q), (n, count * q)))
        head = parts[self.first]
        rest = -(head @ self._dense) @ self.root[: self._split]
        rest -= (head @ self._wide) @ self.root[self._split :]
        for f, place in self._places.items():
            rest += parts[f] @ self.root[place]
        return head, rest

    def constant(self) -> Array:
        """The constant's direction among the first factor's orthonormal columns."""
        along = (self.own[self.first][:, :1] @ self.whitening[self.first]).ravel()
        return np.asarray(along / np.linalg.norm(along))


def _by_level(matrices: Array, columns: Array) -> Array:
    return np.asarray(matrices * columns if matrices.shape[1] == 1 else matrices @ columns)


def _block_diagonal(blocks: Array) -> Sparse:
    count, q, _ = blocks.shape
    layout = blocks, np.arange(count), np.arange(count + 1)
    return sparse.bsr_array(layout, shape=(count * q, count * q)).tocsr()
