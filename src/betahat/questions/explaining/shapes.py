"""Whether a predictor enters a model as levels, a condition, a line, a log or a curve."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from betahat.arrays import Array
from betahat.data.block import Block
from betahat.formula import functions
from betahat.formula.evaluate import evaluate
from betahat.formula.lags import is_plain
from betahat.formula.syntax import Node, quote_name
from betahat.inference.marginal.axes import Axis, Predictors
from betahat.inference.marginal.points import repeated
from betahat.questions.typical import discrete, span

Shape = Literal["levels", "condition", "line", "log", "curve"]

# A line may bend by this share of its rise, through rounding.
_NOISE = 1e-9


def shape_of(known: Predictors, name: str) -> tuple[Shape, Sequence[float]]:
    """How the terms depend on a predictor, and two values that show it if two can.

    This goes by the terms' values across its range, so it does not matter how they are spelled.
    """
    if discrete(known, name):
        return "levels", ()
    nodes, (low, high) = known.variables(name), span(known, name)
    own = set(nodes)
    if len(own) > 1 and any(len(own & set(t)) > 1 for t in known.fit.design.formula.terms):
        return "curve", ()
    if all(is_plain(node) or node.code == name for node in nodes):
        return "line", (low, high)
    if len(nodes) == 1 and nodes[0].bare().code == f"is.na({quote_name(name)})":
        return "condition", (low, math.nan)
    # Uneven steps, so that no period fits them; and the numbers at which a term might break.
    marks = [functions.literal(p) for node in nodes for p in node.walk() if p.form == "number"]
    x = np.unique(
        np.clip([*(low + (high - low) * np.linspace(0, 1, 33) ** 1.5), *marks], low, high)
    )
    values = np.vstack([_probe(known, node, name, x) for node in nodes])
    if len(nodes) == 1 and nodes[0].columns() == [name] and set(values.flat) == {0, 1}:
        return "condition", (x[values[0].argmin()], x[values[0].argmax()])
    if not any(node.code in known.fit.design.levels for node in nodes):
        if _straight(values, x):
            return "line", (low, high)
        if low > 0 and _straight(values, np.log(x)):
            return "log", (low, high)
    return "curve", ()


def _probe(known: Predictors, node: Node, name: str, x: Array) -> Array:
    """A variable where `name` is x, and any other column in it is at its last value."""
    others = [_range(known, other) for other in node.columns() if other != name]
    block = Block(0, len(x), repeated(others, [-1] * len(others), len(x)) | {name: x})
    return np.asarray(evaluate(node, block, known.fit.design.learned), float)


def _range(known: Predictors, name: str) -> Axis:
    if known.is_factor(name):
        return known.usual(name)
    return Axis.of_numbers(name, span(known, name))


def _straight(values: Array, x: Array) -> bool:
    """Whether each row of `values` is a straight line in x, and some row is not flat."""
    rise = values[:, -1:] - values[:, :1]
    line = values[:, :1] + rise * (x - x[0]) / (x[-1] - x[0])
    slack = _NOISE * np.abs(rise) + 1e-14 * np.abs(values).max(axis=1, keepdims=True)
    return bool(rise.any() and (np.abs(values - line) <= slack).all())
