"""Rows of [X y] for values of the predictors that were chosen rather than observed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from betahat.arrays import Array, Mask
from betahat.data.block import Block, Labels, Values
from betahat.data.levels import UNSEEN
from betahat.errors import BetahatError
from betahat.formula import functions
from betahat.formula.design import Design
from betahat.formula.evaluate import evaluate, evaluate_numbers
from betahat.formula.syntax import Node
from betahat.inference.marginal.axes import in_words
from betahat.linalg.matrix import Matrix
from betahat.wording import listing

# With this step, a five-point difference loses as much to rounding as to curvature.
_STEP = 2.0**-12
_JUMP = 0.05


def encode(design: Design, block: Block) -> dict[str, Any]:
    """Each variable's numbers or level codes. A column named for a computed factor replaces it."""
    values: dict[str, Any] = {}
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
    """The same rows with some columns replaced."""
    return block._replace(columns={**block.columns, **columns})


def derivative(design: Design, node: Node, block: Block, name: str, spread: Array) -> Array:
    """The derivative of a numeric variable in the column `name`.

    `spread` is, for each row, a distance over which the variable might change its shape.
    """
    if node.bare().form == "name":
        return np.ones(block.size)
    x, step = np.asarray(block.columns[name], float), _STEP * 2 ** np.floor(np.log2(spread))

    def central(h: Array) -> Array:
        ends = (with_columns(block, {name: end}) for end in (x + h, x - h))
        above, below = (_numbers(design, node, end) for end in ends)
        return (above - below) / ((x + h) - (x - h))

    near, far = central(step), central(2 * step)
    # Across a jump the quotient halves as the step doubles, and dwarfs the variable's own size.
    size = np.abs(_numbers(design, node, block))
    jumps = (np.abs(near - 2 * far) < _JUMP * np.abs(near)) & (np.abs(near) * spread > size + 1)
    if jumps.any():
        where = _where(design, node, block, jumps)
        raise BetahatError(
            f"`{node.label}` jumps {where}, so it has no slope there. Use `what_if` instead."
        )
    return near + (near - far) / 3
