"""The rows and columns of a table that are to be summarised."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from betahat.data.block import Block
from betahat.data.source import Source, as_names, block_size
from betahat.data.summaries import run
from betahat.design.frame import condition
from betahat.design.prepare import column_or_expression, columns_of
from betahat.errors import BetahatError
from betahat.formula.date_checks import check_date_comparisons
from betahat.formula.evaluate import evaluate_numbers
from betahat.formula.learn import learn, learners
from betahat.formula.syntax import column_node
from betahat.notes import Note

T = TypeVar("T")

MOST_COLUMNS = 1000


def column_names(
    source: Source, columns: str | Sequence[str] | None, required: list[str], function: str
) -> list[str]:
    asked = [source.resolve(name) for name in as_names(columns)]
    names = list(dict.fromkeys([*(asked or source.names), *required]))
    if len(names) > MOST_COLUMNS:
        raise BetahatError(
            f"The table has {len(names):,} columns, and `{function}` takes {MOST_COLUMNS:,}. "
            "Choose some with `columns`."
        )
    return names


class SelectedRows:
    """The rows that meet the condition. A column that cannot be read is left out, with a note."""

    def __init__(
        self, source: Source, names: list[str], subset: str | None, required: list[str]
    ) -> None:
        self._condition = None if subset is None else column_or_expression("subset", subset, source)
        conditions = [self._condition] if self._condition else []
        needed = [*required, *columns_of(conditions, source)]
        self.names, self.unread = names, []
        try:
            self.source = source.select([*names, *needed])
        except BetahatError:
            failures = {name: error for name in names if (error := _failure(source, name))}
            self.names = [name for name in names if name not in failures]
            self.unread = [
                Note("unread_column", f"Left out `{name}`.", str(error))
                for name, error in failures.items()
            ]
            self.source = source.select([*(self.names or names), *needed])
        check_date_comparisons(conditions, self.source.kinds)
        self._learned: dict[str, tuple[float, ...]] = {}
        run(learn(learners(conditions), self._learned), self.source)
        self.kinds = {name: self.source.kinds[name] for name in self.names}
        self._coded: list[str] = []

    def use_codes(self, name: str) -> None:
        """Describe this column by its codes, if it has value labels."""
        if getattr(self.source.head(1).columns[name], "numbers", None) is not None:
            self.kinds[name], self._coded = "number", [name]

    def reduce(self, measure: Callable[[Block], T]) -> T:
        """A pass: the sum of `measure` over the blocks."""
        return self.source.reduce(
            lambda block: measure(self._within(block)), block_size(len(self.names))
        )

    def _within(self, block: Block) -> Block:
        codes = {name: evaluate_numbers(column_node(name), block, {}) for name in self._coded}
        columns = {**block.columns, **codes}
        if self._condition is None:
            return block._replace(columns=columns)
        kept = condition(self._condition, evaluate_numbers(self._condition, block, self._learned))
        return Block(
            block.start, int(kept.sum()), {name: columns[name][kept] for name in self.names}
        )


def _failure(source: Source, name: str) -> BetahatError | None:
    try:
        source.select([name])
    except BetahatError as error:
        return error
    return None
