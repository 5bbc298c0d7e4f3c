"""Dropping the rows that absorbed effects fit exactly, which say nothing of the other terms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from betahat.arrays import Array, Mask
from betahat.data.block import Block
from betahat.data.summaries import run
from betahat.design.batch import Batch
from betahat.design.effects import EffectLevels, effect_levels, level_sums
from betahat.design.factors import factor_levels, learn_all
from betahat.design.rows import Rows
from betahat.errors import BetahatError
from betahat.formula.design import Design
from betahat.formula.syntax import column_node
from betahat.linalg.groups import GroupSums
from betahat.notes import Note
from betahat.wording import counted, listing

# For each bound of the response (first axis), whether each of a batch's rows is away from it.
Interior = Callable[[Batch], Array]


def informative(
    rows: Rows, interior: Interior | None = None
) -> tuple[Rows, tuple[EffectLevels, ...], list[Note]]:
    """The rows without singletons, the effects' levels in them, and notes on what was dropped.

    Given `interior`, a level is also dropped if all its responses lie at one bound.
    """
    if not (effects := effect_levels(rows)):
        return rows, effects, []
    total, bounded = _count(effects), 0
    while True:
        dropped, before = at_a_bound(rows, effects, interior) if interior else [], _count(effects)
        extreme = any(levels.any() for levels in dropped)
        dropped = dropped if extreme else _singletons(rows, effects)
        if not any(levels.any() for levels in dropped):
            break
        rows = keeping(rows, partial(_kept, effects, [np.append(each, False) for each in dropped]))
        effects = effect_levels(rows)
        bounded += (before - _count(effects)) * extreme
        if not interior:
            break
    return rows, effects, _notes(rows, total - bounded - _count(effects), bounded)


def _count(effects: Sequence[EffectLevels]) -> int:
    return int(effects[0].levels.counts.sum())


def _notes(rows: Rows, single: int, bounded: int) -> list[Note]:
    names = " or ".join(f"`{effect.group}`" for effect in rows.design.formula.absorbed)
    reasons = [
        ("singletons", single, f"alone in a level of {names}"),
        ("constant_groups", bounded, f"in levels of {names} whose outcome never varies"),
    ]
    return [
        Note(code, f"Dropped {counted(count, 'row')} {why}: the effects fit such rows exactly.")
        for code, count, why in reasons
        if count
    ]


def at_a_bound(rows: Rows, effects: Sequence[EffectLevels], interior: Interior) -> list[Mask]:
    """For each effect, the levels that have no response away from one of the bounds."""

    def measure(batch: Batch) -> list[GroupSums]:
        away = interior(batch)
        return [level_sums(each, batch, away) for each in effects]

    return [(sums.matrix().dense == 0).any(axis=0) for sums in rows.without_x().reduce(measure)]


def _singletons(rows: Rows, effects: Sequence[EffectLevels]) -> list[Mask]:
    """The levels that are left with no rows once singletons are dropped, over and over.

    Each level keeps the number of its rows and the sums of their codes. When one row is left, the
    sums are that row's codes, so no row has to be kept or read again.
    """
    if all(each.levels.counts.min() > 1 for each in effects):
        return []

    def measure(batch: Batch) -> list[GroupSums]:
        columns = [
            *(each.codes(batch.block, batch.frame.used) for each in effects),
            np.ones(batch.n),
        ]
        return [level_sums(each, batch, columns) for each in effects]

    found = rows.without_x().reduce(measure)
    sums = [each.matrix().dense.T.astype(np.int64, order="C") for each in found]
    suspects = [[np.flatnonzero(each[:, -1] == 1)] for each in sums]
    while any(suspects):
        for f, own in enumerate(sums):
            levels = np.unique(np.concatenate([np.empty(0, np.intp), *suspects[f]]))
            alone, suspects[f] = own[levels[own[levels, -1] == 1]], []
            for g, other in enumerate(sums if len(alone) else ()):
                np.subtract.at(other, alone[:, g], alone)
                suspects[g].append(alone[:, g])
    return [each[:, -1] == 0 for each in sums]


def _kept(effects: Sequence[EffectLevels], dropped: Sequence[Mask], block: Block) -> Mask:
    """A row of an unseen level lacks some value, and is left to be counted for that."""
    pairs = zip(effects, dropped, strict=True)
    return ~np.any([levels[each.codes(block)] for each, levels in pairs], axis=0)


def keeping(rows: Rows, keep: Callable[[Block], Mask]) -> Rows:
    """Those of the rows that `keep` marks, with every factor's levels counted again."""
    spec, design = rows.frame_spec, rows.design
    spec = spec._replace(filters=(*spec.filters, keep))
    factors = [node for node in design.formula.variables if node.code in design.levels]
    wanted = list(dict.fromkeys([*factors, *map(column_node, rows.groups)]))
    try:
        found = run(learn_all([], dict(design.learned), spec, wanted, rows.source), rows.source)
    except BetahatError:  # these rows have been read before, so none can be left
        names = listing(effect.group for effect in design.formula.absorbed)
        raise BetahatError(
            f"No rows are left: the effects of {names} fit every row exactly, as each level has "
            "one row or one outcome. Absorb a coarser grouping."
        ) from None
    levels = {node.code: factor_levels(node, found[node.code], rows.source) for node in factors}
    groups = {name: found[column_node(name).code] for name in rows.groups}
    design = Design(design.formula, design.kinds, design.learned, levels)
    return replace(rows, frame_spec=spec, groups=groups).under(design)
