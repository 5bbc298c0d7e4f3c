"""Other rows than those fitted, in the fit's columns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from betahat.data.block import Block, Kind, Labels
from betahat.data.file import Labelling
from betahat.data.levels import text_to_numbers
from betahat.data.source import Source, block_size
from betahat.design.frame import frame_spec_for
from betahat.design.lagged import SteadyState, Timeline, check_lags, with_lags
from betahat.design.rows import Rows
from betahat.errors import BetahatError
from betahat.formula.date_checks import check_date_comparisons
from betahat.formula.design import Design, is_categorical
from betahat.formula.functions import refuse_row_numbers
from betahat.formula.lags import lags_in
from betahat.formula.syntax import Node
from betahat.linalg.shift import Shift


def _in_kinds(kinds: Mapping[str, Kind], block: Block) -> Block:
    """Text among new rows may spell the dates or booleans that the fit had."""
    columns = dict(block.columns)
    for name, values in block.columns.items():
        if isinstance(values, Labels) and (kind := kinds.get(name)) in ("date", "boolean"):
            numbers = text_to_numbers(values.levels, kind)
            if not values.spread(np.isnan(numbers), False).any():
                columns[name] = values.spread(numbers, np.nan)
    return block._replace(columns=columns)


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
    """Other rows in a design's columns. `extra` names numbers to read, such as their weights.

    Lags are found among these rows, unless they are `SteadyState`.
    """
    formula = design.formula
    refuse_row_numbers([*formula.variables, *formula.offsets])
    observed = [formula.response] if response and formula.response else []
    frame_spec = frame_spec_for(
        [*observed, *formula.variables, *formula.offsets, *extra],
        lambda node: (
            node.code in design.levels or (node in extra and is_categorical(node, design.kinds))
        ),
        weights=None,
        subset=subset,
        learned=design.learned,
        observed=response,
    )
    if source.read_from or source.metadata.spellings:
        source = source.with_labels(_labels_of(design))
    names = [name for node in frame_spec.nodes for name in node.columns()]
    if not isinstance(source, SteadyState) and (lags := lags_in(frame_spec.nodes)):
        timeline = check_lags(source, Timeline.of(design.learned))
        source = with_lags(source.select([*names, *timeline.columns], keep), lags, timeline)
    else:
        source = source.select(names, keep)
    check_date_comparisons(frame_spec.nodes, source.kinds)
    for name, kind in source.kinds.items():
        if {kind, design.kinds.get(name)} == {"date", "number"}:
            raise BetahatError(
                f"`{name}` held a {design.kinds[name]} at the fit, and holds a {kind} here. "
                "Give it in the same form."
            )
    size, recode = block_size(design.dense_width), partial(_in_kinds, design.kinds)
    return Rows(source, frame_spec, design, shift, {}, size, recode=recode)


def _labels_of(design: Design) -> Labelling:
    """The columns that held text at the fit, each with the levels that were made from it."""
    known: dict[str, list[str]] = {n: [] for n, kind in design.kinds.items() if kind == "text"}
    for node in design.formula.variables:
        for name in known.keys() & set(node.columns()) if node.code in design.levels else ():
            known[name] += design.levels[node.code].labels
    return known
