"""Rows of [X y] for values of the predictors that were chosen rather than observed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from betahat.arrays import Array, Mask
from betahat.data.block import Block, Labels, Values
from betahat.data.levels import UNSEEN
from betahat.design.batch import Batch
from betahat.errors import BetahatError
from betahat.fit.fit import Fit
from betahat.formula import functions
from betahat.formula.design import Design
from betahat.formula.evaluate import evaluate, evaluate_numbers
from betahat.formula.lags import history, is_plain
from betahat.formula.syntax import Node
from betahat.inference.marginal.axes import Axis, in_words
from betahat.linalg.matrix import Matrix
from betahat.notes import command
from betahat.wording import listing

# With this step, a five-point difference loses as much to rounding as to curvature.
_STEP = 2.0**-12
_JUMP = 0.05


def encode(design: Design, block: Block) -> dict[str, Any]:
    """Each variable's numbers or level codes. A column named for a computed factor replaces it."""
    values: dict[str, Any] = {}
    functions.refuse_row_numbers([*design.formula.variables, *design.formula.offsets])
    for node in (*design.formula.variables, *design.formula.offsets):
        if node.code not in design.levels:
            values[node.code] = _numbers(design, node, block)
            continue
        given = block.columns.get(node.code) if node.children else None
        found = evaluate(node, block, design.learned) if given is None else given
        values[node.code] = codes = design.levels[node.code].codes(found)
        if codes.min(initial=0) == UNSEEN:
            raise BetahatError(
                f"`{node.label}` has no level {_where(design, node, block, codes == UNSEEN)}. "
                f"Its levels are {listing(design.levels[node.code].labels)}."
            )
    return values


def _numbers(design: Design, node: Node, block: Block) -> Array:
    if node.code in design.standalone:
        return np.asarray(block.columns[node.code], float)
    basis = functions.basis_width(node)
    numbers: Any = (evaluate if basis else evaluate_numbers)(node, block, design.learned)
    if not (finite := np.isfinite(numbers)).all():
        where = _where(design, node, block, ~finite)
        raise BetahatError(f"`{node.label}` is undefined {where}. Choose other values.")
    return numbers


def _where(design: Design, node: Node, block: Block, rows: Mask) -> str:
    """The inputs of the first of the marked `rows` (last axis)."""
    row = int(np.atleast_2d(rows).any(axis=0).argmax())
    inputs = {name: block.columns[name] for name in node.columns()}
    spelled = (
        f"`{name}` is "
        + (v.label(row) if isinstance(v, Labels) else in_words(float(v[row]), design.kinds[name]))
        for name, v in inputs.items()
    )
    return f"where {listing(spelled, quote='')}"


def to_matrix(design: Design, values: Mapping[str, Any], n: int, shift: Array | None) -> Matrix:
    """[X y] with minus the offsets for y, so that a row times θ is its prediction."""
    y = np.zeros(n)
    for offset in design.formula.offsets:
        y -= values[offset.code]
    return design.matrix(values, y, shift)


def with_columns(block: Block, columns: Mapping[str, Values]) -> Block:
    """The same rows with some columns replaced, at every time unless their lags are given too."""
    stale = {lag for name in columns for lag in history(block.columns, name)}
    kept = {name: values for name, values in block.columns.items() if name not in stale}
    return block._replace(columns={**kept, **columns})


def observed_columns(design: Design, batch: Batch) -> dict[str, Values]:
    """What a batch's predictions depend on, with any lags."""
    lags = (lag for name in design.settable for lag in history(batch.block.columns, name))
    return {name: batch.column(name) for name in (*design.settable, *lags)}


def at_every_time(block: Block, name: str, change: Callable[[Array], Array]) -> dict[str, Values]:
    """A numeric column and its lags, all changed alike."""
    names = (name, *history(block.columns, name))
    return {each: change(np.asarray(block.columns[each], float)) for each in names}


def repeated(axes: Sequence[Axis], places: Sequence[Any], size: int) -> dict[str, Values]:
    """Columns of `size` rows, with each axis at its place: one for all the rows, or one each."""
    return {
        axis.name: axis.values[np.broadcast_to(place, size)]
        for axis, place in zip(axes, places, strict=True)
    }


def rows_at(fit: Fit, block: Block) -> Matrix:
    """The shifted rows of [X y] for a block of the predictors' values."""
    return to_matrix(fit.design, encode(fit.design, block), block.size, fit.solution.shift.by)


def combined(first: Matrix, second: Matrix, sign: int) -> Matrix:
    """The sum of two matrices in the same columns, or with a `sign` of −1 their difference."""
    sparse = None if first.sparse is None else first.sparse + sign * second.sparse
    return Matrix(first.dense + sign * second.dense, first.at, sparse)


def rates(fit: Fit, block: Block, name: str) -> Matrix:
    """The derivative of those rows in a numeric predictor.

    A term is linear in each of its variables, which makes the product rule exact.
    """
    design, values = fit.design, encode(fit.design, block)
    total = to_matrix(design, values, block.size, None).scaled(np.zeros(block.size))
    for node in (*design.formula.variables, *design.formula.offsets):
        read = [node.code] if node.code in design.standalone else node.columns()
        if name in read and node.code not in design.levels:
            rate = _derivative(design, node, block, name, _span(fit, block, name))
            moved, still = (
                to_matrix(design, values | {node.code: each}, block.size, None)
                for each in (rate, np.zeros_like(rate))
            )
            total = combined(total, combined(moved, still, -1), 1)
    return total


def _span(fit: Fit, block: Block, name: str) -> Array:
    """A positive predictor may be logged or inverted, which changes fastest near zero."""
    x = np.asarray(block.columns[name], float)
    if (extent := fit.support.extents.get(name)) is None:
        return np.where(x, np.abs(x), 1.0)
    low, _, _, sd = extent
    return np.where((low >= 0) & (x > 0), np.minimum(x, sd or x), sd or 1.0)


def _derivative(design: Design, node: Node, block: Block, name: str, spread: Array) -> Array:
    """The derivative of a numeric variable in the column `name`.

    `spread` is, for each row, a distance over which the variable might change its shape.
    """
    if is_plain(node) or node.code == name:
        return np.ones(block.size)
    x, step = np.asarray(block.columns[name], float), _STEP * 2 ** np.floor(np.log2(spread))

    def central(h: Array) -> Array:
        ends = (
            with_columns(block, at_every_time(block, name, partial(np.add, d))) for d in (h, -h)
        )
        above, below = (_numbers(design, node, end) for end in ends)
        return (above - below) / ((x + h) - (x - h))

    near, far = central(step), central(2 * step)
    # Across a jump the quotient halves as the step doubles, and dwarfs the variable's own size.
    size = np.abs(_numbers(design, node, block))
    jumps = (np.abs(near - 2 * far) < _JUMP * np.abs(near)) & (np.abs(near) * spread > size + 1)
    if jumps.any():
        where = _where(design, node, block, jumps)
        raise BetahatError(
            f"`{node.label}` jumps {where}, so it has no slope there. Use "
            + command("what_if")
            + " instead."
        )
    return near + (near - far) / 3
