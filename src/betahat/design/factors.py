"""The levels of a model's factors: counted, checked, and put in order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from betahat.data.block import Block, Kind, Labels
from betahat.data.levels import Levels, Tally, case_twins, text_to_numbers, united
from betahat.data.source import Source, block_size
from betahat.data.summaries import Passes, together
from betahat.design.frame import FrameSpec, RowCounts
from betahat.design.repeated import frequencies
from betahat.errors import BetahatError, suggestion
from betahat.formula import functions
from betahat.formula.evaluate import evaluate, not_a_number
from betahat.formula.learn import learn, learners
from betahat.formula.syntax import Node
from betahat.notes import option
from betahat.wording import listing


def learn_all(
    calls: list[Node],
    learned: dict[str, tuple[float, ...]],
    frame_spec: FrameSpec,
    wanted: list[Node],
    source: Source,
) -> Passes[dict[str, Levels]]:
    """Learn the terms and count the levels, in shared passes unless the levels must wait."""
    counts = frame_spec.frequencies if frame_spec.counted else None
    learning = learn(calls, learned, partial(frequencies, counts, learned) if counts else None)
    if wanted and (early := _before_learning(frame_spec, wanted)):
        frame_spec = early
    else:
        yield from learning
    jobs: list[Passes[Any]] = [_count(frame_spec, wanted, source.kinds), learning]
    counted, _ = yield from together(jobs)
    return counted


def _before_learning(frame_spec: FrameSpec, wanted: list[Node]) -> FrameSpec | None:
    """A specification that uses the same rows and needs nothing learned, if there is one.

    A term such as `ns(x)` has a value wherever `x` does, which can therefore stand in for it.
    """
    learning = [node for node in frame_spec.nodes if learners([node])]
    needed = (frame_spec.weights, frame_spec.frequencies, frame_spec.subset, *wanted)
    for node in learning:
        rowwise = node.is_call("center", "scale", "poly", *functions.SPLINES)
        if not rowwise or learners(node.children) or node in needed:
            return None
    numeric, others = (
        tuple(node for node in nodes if node not in learning)
        for nodes in (frame_spec.numeric, frame_spec.others)
    )
    stand_ins = (functions.arguments(node)["x"] for node in learning)
    others += tuple(node for node in stand_ins if node not in numeric)
    return frame_spec._replace(numeric=numeric, others=others)


def _count(
    frame_spec: FrameSpec, wanted: list[Node], kinds: Mapping[str, Kind]
) -> Passes[dict[str, Levels]]:
    if not wanted:
        return {}
    tallies, row_counts = yield partial(_tally, frame_spec, wanted)
    row_counts.check_some_used()
    return {
        node.code: tally.levels(node.label, functions.kind_of(node, kinds))
        for node, tally in zip(wanted, tallies, strict=True)
    }


def _tally(
    frame_spec: FrameSpec, wanted: list[Node], block: Block
) -> tuple[list[Tally], RowCounts]:
    frame = frame_spec.frame(block)
    for node in wanted:
        if getattr(frame.values[node.code], "ndim", 1) > 1:
            raise node.span.error("A factor must be made from one column.")
    return [Tally.of(frame.values[node.code], frame.copies) for node in wanted], frame.row_counts


def united_levels(variable: Node, each: Sequence[Levels]) -> Levels:
    """A factor's levels over several sets of rows."""
    if len({levels.kind == "text" for levels in each}) > 1:
        raise BetahatError(f"`{variable.label}` is text in only some of the rows. Store it alike.")
    return _in_stated_order(variable, united(each, reference(variable.bare()) is not None))


def factor_levels(variable: Node, levels: Levels, source: Source) -> Levels:
    """A factor's levels in order. Text that was not meant as a factor is refused."""
    if len(levels) < 2:
        raise BetahatError(
            f"`{variable.label}` has only the level {levels.labels[0]!r} in the rows used, "
            "so there is nothing to compare. Remove it from the formula."
        )
    if variable.bare().form == "name":
        _check_text(variable, levels, source)
    return _in_stated_order(variable, levels)


def _in_stated_order(variable: Node, levels: Levels) -> Levels:
    """The levels in the order of the variable's `levels=`, and with its `ref=` first."""
    bare = variable.bare()
    if bare.is_call(*functions.FACTORS) and (stated := functions.arguments(bare).get("levels")):
        places = [_place(item, levels) for item in functions.listed(stated)]
        order = [place for place in places if place >= 0]  # as in R, unused levels are dropped
        if len(set(order)) < len(order):
            raise stated.span.error("A level is listed twice. List each once.")
        if unlisted := [label for j, label in enumerate(levels.labels) if j not in order]:
            raise stated.span.error(
                f"The rows also have {listing(map(repr, unlisted), quote='', most=6)}. List every "
                "level as the data spell it, or leave those rows out with " + option("subset") + "."
            )
        levels = levels.reordered(order)
    if (ref := reference(bare)) is None:
        return levels
    if (first := _place(ref, levels)) < 0:
        hint = suggestion(ref.value, levels.labels)
        raise ref.span.error(f"This is not a level of the rows used. {hint}")
    return levels.reordered([first, *(place for place in range(len(levels)) if place != first)])


def _place(level: Node, levels: Levels) -> int:
    """Where a level that is written in a formula stands among the `levels`; −1 if nowhere."""
    given = Labels.of(level.value) if level.form == "text" else np.array([functions.literal(level)])
    return int(levels.codes(given)[0])


def _check_text(variable: Node, levels: Levels, source: Source) -> None:
    head = evaluate(variable, source.head(1), {})
    if isinstance(head, Labels) and head.declared:
        return
    remedy = f"If they are meant as separate categories, write factor({variable.code})."
    numeric = ~np.isnan(text_to_numbers(levels.values))
    numbers, words = levels.counts[numeric].sum(), levels.counts[~numeric].sum()
    if not words:  # a word in a row that was left out has still made the column text
        numbers, words = source.reduce(partial(_count_cells, variable), block_size(1))
    if numbers > words > 0:
        errors = source.map(partial(_first_word, variable), block_size(1))
        raise BetahatError(f"{next(filter(None, errors))} {remedy.replace('they', 'its values')}")
    if twins := case_twins(levels):
        raise BetahatError(
            f"`{variable.label}` has the levels {listing(map(repr, twins), quote='')}, which "
            f"differ only in letter case or form. Spell them alike. {remedy}"
        )


def _count_cells(variable: Node, block: Block) -> tuple[int, int]:
    """How many cells of a column of text are numbers, and how many are words."""
    values = evaluate(variable, block, {})
    if not isinstance(values, Labels):
        return 0, 0
    is_word = np.isnan(text_to_numbers(values.levels))
    return int(values.spread(~is_word, False).sum()), int(values.spread(is_word, False).sum())


def _first_word(variable: Node, block: Block) -> BetahatError | None:
    values = evaluate(variable, block, {})
    return not_a_number(variable.label, values, block.start) if isinstance(values, Labels) else None


def reference(node: Node) -> Node | None:
    """The `ref=` of a call of `factor`."""
    given = functions.arguments(node) if node.is_call(*functions.FACTORS) else {}
    for name, what in (("ref", "the reference level"), ("levels", "each level")):
        if name in given and given[name].columns():
            raise given[name].span.error(f"Put {what} in quotes.")
    return given.get("ref")
