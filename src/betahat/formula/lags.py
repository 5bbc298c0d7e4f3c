"""`lag`, `lead` and `diff`: terms that read a column at another time.

A lag of an expression is that expression in lagged columns. A block of observed rows holds each
such column beside its own, as "lag(x, 2)". A block of chosen values need not: a column without a
history is taken to have always had its value, which gives the total effect of a lasting change.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from betahat.formula import functions
from betahat.formula.syntax import Node, quote_name

_MOST_STEPS = 100_000


class Lag(NamedTuple):
    """A column, some steps earlier. A lead has a negative number of steps."""

    column: str
    steps: int

    @property
    def name(self) -> str:
        """What a block calls it: the column's name, or the call that gives it."""
        if not self.steps:
            return self.column
        return (
            f"{'lag' if self.steps > 0 else 'lead'}({quote_name(self.column)}, {abs(self.steps)})"
        )


def steps_back(call: Node) -> int:
    """How far back a call of `lag`, `lead` or `diff` looks."""
    steps = functions.whole(functions.arguments(call), "k", 1, 0, _MOST_STEPS)
    return -steps if call.value == "lead" else steps


def inputs(node: Node, delay: int = 0) -> Iterator[Lag]:
    """Each column that a node reads, at each time that it does."""
    if node.form == "name":
        yield Lag(node.value, delay)
    elif node.is_call(*functions.LAGS):
        x = functions.arguments(node)["x"]
        yield from inputs(x, delay) if node.value == "diff" else ()
        yield from inputs(x, delay + steps_back(node))
    else:
        for child in node.children:
            yield from inputs(child, delay)


def lags_in(nodes: Iterable[Node]) -> list[Lag]:
    """What the nodes read at other times."""
    found = (lag for node in nodes if node.children for lag in inputs(node))
    return list(dict.fromkeys(lag for lag in found if lag.steps))


def stands_alone(variable: Node, response: Node | None) -> bool:
    """Whether a variable is a predictor in its own right, which no lasting change describes.

    A lasting change leaves a difference as it was, and the response's own past cannot be set.
    """
    if not (lags := lags_in([variable])) or functions.basis_width(variable):
        return False
    own = response.columns() if response else ()
    return any(part.is_call("diff") for part in variable.walk()) or all(
        lag.column in own for lag in lags
    )


def is_plain(variable: Node) -> bool:
    """Whether it is a column as it stands, at this time or another."""
    bare = variable.bare()
    if bare.is_call("lag", "lead"):
        return is_plain(functions.arguments(bare)["x"])
    return bare.form == "name"


def history(names: Iterable[str], column: str) -> list[str]:
    """Those of a block's columns that are this one at other times."""
    quoted = quote_name(column)
    calls = f"lag({quoted}, ", f"lead({quoted}, "
    return [name for name in names if name.startswith(calls)]
