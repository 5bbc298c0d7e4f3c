"""A part of a model's rows, picked out by a column that the data do not have."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, count

from betahat.arrays import Mask
from betahat.data.block import Block
from betahat.data.source import Source
from betahat.data.wrapped import Extended
from betahat.design.folds import Folds
from betahat.design.rows import Rows
from betahat.formula.parser import parse
from betahat.formula.syntax import Node


class _Marked(Extended):
    """A source with one more column, of true and false. It costs a byte a row."""

    def __init__(self, inner: Source, name: str, marks: Mask) -> None:
        super().__init__(inner)
        self._name, self._marks = name, marks
        self.names, self.kinds = [*inner.names, name], {**inner.kinds, name: "boolean"}

    def select(self, names: Sequence[str], keep: Sequence[str] = ()) -> Source:
        inner = self.inner.select([name for name in names if name != self._name], keep)
        return _Marked(inner, self._name, self._marks)

    def extend(self, block: Block) -> Block:
        marks = self._marks[block.start : block.start + block.size].astype(float)
        return block._replace(columns={**block.columns, self._name: marks})


def both(condition: Node | None, more: Sequence[str]) -> str | None:
    """A `subset` for the rows that meet a condition, if there is one, and some `more`."""
    if condition is None:
        return " & ".join(more) or None
    return " & ".join([f"({condition.code})", *more]) if more else condition.code


def training_rows(folds: Folds, repeat: int, fold: int, name: str) -> Rows:
    """The training rows of a fold, in the same columns. Their `subset` calls them `name`."""
    rows = folds.rows
    names = chain([name], (f"{name}_{number}" for number in count(2)))
    name = next(each for each in names if rows.source.find(each) is None)
    frame_spec = rows.frame_spec._replace(
        subset=parse(both(rows.frame_spec.subset, [name]) or name)
    )
    source = _Marked(rows.source, name, folds.training_marks(repeat, fold))
    return replace(rows, source=source, frame_spec=frame_spec, groups={})
