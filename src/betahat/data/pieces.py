"""A table that comes in pieces (parts of files, or partitions), each of which fits in memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from betahat.data.block import Block, Kind, Labels, Values, is_missing
from betahat.data.source import PILOT_ROWS
from betahat.data.table import Table
from betahat.errors import BetahatError

_HOLDS = {"number": "numbers", "boolean": "true or false", "date": "dates", "text": "text"}


class Piece(NamedTuple):
    """Some rows, and what to call their origin in an error."""

    origin: str
    table: Table


class Preview(NamedTuple):
    """The first rows of a table in pieces, and what its columns hold."""

    head: Block
    kinds: dict[str, Kind]


def is_blank(table: Table, name: str) -> bool:
    """Whether a selected column has no values, and so says nothing of its kind."""
    return bool(is_missing(table.block(0, table.height).columns[name]).all())


def preview(pieces: Iterable[Piece], names: Sequence[str], keep: Sequence[str]) -> Preview:
    """Read only as far as it takes to see a value in every column."""
    kinds: dict[str, Kind] = {}
    first = None
    for piece in pieces:
        table = piece.table.select(names, keep)
        first = piece if first is None or not first.table.height else first
        kinds |= {n: table.kinds[n] for n in names if n not in kinds and not is_blank(table, n)}
        if table.height and len(kinds) == len(set(names)):
            break
    assert first is not None
    kinds = {name: kinds.get(name, "number") for name in names}
    return Preview(_detached(next(blocks_of(first, kinds, keep, 0, PILOT_ROWS))), kinds)


def _detached(block: Block) -> Block:
    """A copy, which does not keep its whole piece in memory."""
    rows = np.arange(block.size)
    columns = {name: values[rows] for name, values in block.columns.items()}
    return Block(0, block.size, columns, None if block.kept is None else block.kept[rows])


def first_rows(block: Block, size: int) -> Block:
    size = min(size, block.size)
    columns = {name: values[:size] for name, values in block.columns.items()}
    return Block(block.start, size, columns, None if block.kept is None else block.kept[:size])


def blocks_of(
    piece: Piece, kinds: Mapping[str, Kind], keep: Sequence[str], start: int, size: int
) -> Iterator[Block]:
    """A piece's blocks, numbered from `start`. There is one even if the piece is empty."""
    table = piece.table.select(list(kinds), keep, copy=False)
    unlike = [name for name, kind in kinds.items() if table.kinds[name] != kind]
    for name in unlike:
        if not is_blank(table, name):
            raise disagreement(name, table.kinds[name], piece.origin, kinds[name])
    for offset in range(0, max(table.height, 1), size):
        block = table.block(offset, size)
        blanks = {name: _blank(kinds[name], block.size) for name in unlike}
        yield block._replace(start=start + offset, columns={**block.columns, **blanks})


def _blank(kind: Kind, size: int) -> Values:
    if kind != "text":
        return np.full(size, np.nan)
    return Labels(np.full(size, -1), Labels.of("").levels.clear())


def disagreement(name: str, found: Kind, origin: str, expected: Kind) -> BetahatError:
    return BetahatError(
        f"`{name}` holds {_HOLDS[found]} in {origin}, but {_HOLDS[expected]} before that. "
        "Look there for a stray value, or store the column alike throughout."
    )
