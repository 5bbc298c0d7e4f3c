"""Other rows than those fitted, in the fit's columns."""

from __future__ import annotations

from collections.abc import Container, Sequence

import numpy as np

from betahat.data.block import Block, Labels
from betahat.data.levels import text_to_numbers
from betahat.data.source import Source, block_size
from betahat.errors import BetahatError
from betahat.formula.design import Design, is_categorical
from betahat.formula.evaluate import check_date_comparisons
from betahat.formula.syntax import Node
from betahat.linalg.shift import Shift
from betahat.model.batch import Batch
from betahat.model.frame import framing_for
from betahat.model.rows import Rows


class NewRows(Rows):
    """Rows that a design was not learned from. Text among them may spell a date or a truth."""

    def batch(self, block: Block, doubted: Container[Node] | None = None) -> Batch:
        columns = dict(block.columns)
        for name, values in block.columns.items():
            kind = self.design.kinds.get(name)
            if isinstance(values, Labels) and kind in ("date", "boolean"):
                numbers = text_to_numbers(values.levels, kind)
                if not values.spread(np.isnan(numbers), False).any():
                    columns[name] = values.spread(numbers, np.nan)
        return super().batch(block._replace(columns=columns), doubted)


def new_rows(
    design: Design,
    shift: Shift,
    source: Source,
    *,
    response: bool = False,
    extra: Sequence[Node] = (),
    subset: Node | None = None,
    keep: Sequence[str] = (),
) -> Rows:
    """Other rows in a design's columns. `extra` names numbers to read, such as their weights."""
    formula = design.formula
    observed = [formula.response] if response and formula.response else []
    framing = framing_for(
        [*observed, *formula.variables, *formula.offsets, *extra],
        lambda node: (
            node.code in design.levels or (node in extra and is_categorical(node, design.kinds))
        ),
        weights=None,
        subset=subset,
        learned=design.learned,
        observed=response,
    )
    source = source.select([name for node in framing.nodes for name in node.columns()], keep)
    check_date_comparisons(framing.nodes, source.kinds)
    for name, kind in source.kinds.items():
        if {kind, design.kinds.get(name)} == {"date", "number"}:
            raise BetahatError(
                f"`{name}` held a {design.kinds[name]} at the fit, and holds a {kind} here. "
                "Give it in the same form."
            )
    return NewRows(source, framing, design, shift, {}, block_size(design.dense_width))
