"""Each group's rows, shortened to no more than its columns and stacked for batched algebra."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array, Indices, Mask
from betahat.linalg.coded import coded
from betahat.linalg.groups import by_group, group_order
from betahat.linalg.matrix import Matrix, stack
from betahat.linalg.roots import square_roots

STACK_CELLS = 2**20
_PILE_CELLS = 2**23
_WIDE = 64


class Stack(NamedTuple):
    """Groups of one shape, padded with zeros.

    Attributes:
        groups: Their codes.
        rows: groups × rows × columns: the dense columns, then the sparse ones that each uses.
        places: groups × columns, the places of those columns; None if all are dense.
    """

    groups: Indices
    rows: Array
    places: Indices | None

    def take(self, which: Indices | slice) -> Stack:
        places = None if self.places is None else self.places[which]
        return Stack(self.groups[which], self.rows[which], places)

    def local(self, b: Array) -> Array:
        """The rows of `b` that belong to each group's columns."""
        return b if self.places is None else b[self.places]

    def local_square(self, square: Array) -> Array:
        """The rows and columns of `square` that belong to each group's columns."""
        places = self.places
        return square if places is None else square[places[:, :, None], places[:, None]]

    def matrix(self, values: Array, dense: int, width: int) -> Matrix:
        """`values` (groups × any × columns) as rows of all `width` columns."""
        flat = values.reshape(len(values) * values.shape[1], -1)
        if self.places is None:
            return Matrix(flat.T)
        places = np.repeat(self.places[:, dense:], values.shape[1], axis=0)
        sparse = coded(flat[:, dense:].copy(), places, width)
        sparse.eliminate_zeros()
        return Matrix(flat[:, :dense].T, np.arange(dense), sparse)


@dataclass(frozen=True, eq=False)
class GroupProducts:
    """The cross-products of each of a few groups of dense rows. They add over blocks.

    Where a block has many rows of each group, they are a cheaper way to `GroupRoots`' stacks.
    """

    cross: Array

    @classmethod
    def of(cls, block: Matrix, codes: Indices, count: int) -> GroupProducts:
        return cls(np.array([rows.cross().dense for rows in by_group(block, codes, count)]))

    def __add__(self, other: GroupProducts) -> GroupProducts:
        return GroupProducts(self.cross + other.cross)

    def stacks(self) -> Iterator[Stack]:
        """Every group, with as many rows as columns."""
        yield Stack(np.arange(len(self.cross)), square_roots(self.cross), None)


class GroupRoots:
    """For each group, a few rows with the cross-products of all its rows. They add over blocks.

    Rows pile up, and each group's are replaced by their triangular factor whenever the pile has
    doubled. So memory grows with the groups and not with the rows. Dense columns must come first.
    """

    def __init__(self, block: Matrix, codes: Indices) -> None:
        self._parts = [(block, codes)]
        self._dense, self._width, self._settled = len(block.dense), block.width, 0

    def _cells(self) -> int:
        return sum(block.n for block, _ in self._parts) * (self._dense + 1)

    def __add__(self, other: GroupRoots) -> GroupRoots:
        self._parts += other._parts
        self._settled += other._settled
        if self._cells() > 2 * self._settled + _PILE_CELLS:
            self._parts = [self._rows_of(each) for each in self.stacks()]
            self._settled = self._cells()
        return self

    def _rows_of(self, each: Stack) -> tuple[Matrix, Indices]:
        real = np.flatnonzero(each.rows.any(axis=2))
        rows = each.matrix(each.rows, self._dense, self._width).take(real)
        return rows, each.groups[real // each.rows.shape[1]]

    def stacks(self) -> Iterator[Stack]:
        """Every group, with no more rows than columns. This empties the pile."""
        codes = np.concatenate([codes for _, codes in self._parts]).astype(np.intp)
        pile, self._parts = stack([block for block, _ in self._parts]), []
        order = group_order(codes)
        sizes = np.bincount(codes)
        starts = np.cumsum(sizes) - sizes
        used = np.zeros_like(sizes)
        if pile.sparse is not None:
            pairs = np.repeat(codes, np.diff(pile.sparse.indptr)) * pile.width + pile.sparse.indices
            used = np.bincount(np.unique(pairs) // pile.width, minlength=len(sizes))
        shapes = _rounded_up(sizes) * (2 * pile.width) + _rounded_up(used)
        for shape in np.unique(shapes[sizes > 0]):
            alike = np.flatnonzero(shapes == shape)
            height, extra = int(sizes[alike].max()), int(used[alike].max())
            step = max(STACK_CELLS // (height * (self._dense + extra)), 1)
            for groups in np.split(alike, range(step, len(alike), step)):
                real = np.arange(height) < sizes[groups, None]
                rows = pile.take(order[(starts[groups, None] + np.arange(height))[real]])
                yield _stacked(rows, groups, real, extra)


def _rounded_up(counts: Indices) -> Indices:
    """To three binary digits, which makes few shapes and pads by under a quarter."""
    step = 1 << np.maximum(np.frexp(counts)[1] - 3, 0).astype(np.intp)
    return -(-counts // step) * step


def _stacked(block: Matrix, groups: Indices, real: Mask, extra: int) -> Stack:
    """The rows of `block` fill the `real` slots (groups × rows) in order."""
    dense, (group, row) = len(block.dense), np.nonzero(real)
    places = None
    if block.sparse is not None:
        entries = block.sparse.tocoo()
        owner = group[entries.row]
        pairs, pair = np.unique(owner * block.width + entries.col, return_inverse=True)
        owners = pairs // block.width
        slots = dense + np.arange(len(pairs)) - np.searchsorted(owners, owners)
        places = np.full((len(groups), dense + extra), block.width - 1)
        places[:, :dense], places[owners, slots] = np.arange(dense), pairs % block.width
        if len(groups) == 1 and block.n > dense + len(pairs) == dense + extra > _WIDE:
            # For a tall group of many levels, a QR would be dense.
            cross = block.cross().toarray()[np.ix_(places[0], places[0])]
            return Stack(groups, square_roots(cross[None]), places)
    rows = np.zeros((*real.shape, dense + extra))
    rows[group, row, :dense] = block.dense.T
    if block.sparse is not None:
        rows[owner, row[entries.row], slots[pair]] = entries.data
    if rows.shape[1] > rows.shape[2]:
        rows = np.asarray(np.linalg.qr(rows, mode="r"))
    return Stack(groups, rows, places)
