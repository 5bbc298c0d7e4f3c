"""A fit's absorbed effects: what they add to a row, their table, and their saved form."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from betahat.arrays import Array
from betahat.data.levels import levels_from_saved, levels_to_saved
from betahat.data.saved import Saved, check_field
from betahat.design.batch import Batch
from betahat.design.demeaning import (
    MOST_EXACT,
    Demeaning,
    effect_values,
    effects_leverage,
    effects_on,
)
from betahat.design.effects import EffectLevels
from betahat.formula.design import Design
from betahat.linalg.matrix import Matrix
from betahat.linalg.solution import Solution
from betahat.notes import Note, command
from betahat.wording import counted, listing

if TYPE_CHECKING:
    from betahat.linalg.absorption import Absorption

_MOST_SAVED_LINKS = 10**6
_ESTIMABLE = 1e-5
_ROUNDING = 1e-8


@dataclass(frozen=True, eq=False)
class Absorbed:
    """The effects that were absorbed. A fit's intercept is their mean, and is not reported.

    Attributes:
        coefficients, dependence: As `Demeaning` has them.
        parameters: How many effects were estimated besides the intercept.
        squares: The sum of squares of each column of [X y] about its mean.
        weight: The sum of the rows' weights.
        system: The effects' normal equations; None if they were too large to save.
        saved_null: For a fit that was loaded, `null`.
    """

    effects: tuple[EffectLevels, ...]
    coefficients: Sequence[Array]
    dependence: Array | None
    parameters: int
    squares: Array
    weight: float
    system: Absorption | None
    saved_null: Sequence[Array] = ()

    @classmethod
    def of(cls, found: Demeaning) -> Absorbed:
        cross = found.cross
        squares = np.maximum(cross.diagonal() - cross[0] ** 2 / cross[0, 0], 0)
        parts = found.coefficients, found.dependence, found.parameters, squares, cross[0, 0]
        return cls(found.effects, *parts, found.system)

    @property
    def inputs(self) -> tuple[str, ...]:
        """The columns that name a row's levels, and those of the slopes."""
        effects = [each.effect for each in self.effects]
        slopes = [name for effect in effects for node in effect.slopes for name in node.columns()]
        return tuple(dict.fromkeys([*(n for effect in effects for n in effect.columns), *slopes]))

    @property
    def largest(self) -> EffectLevels:
        """The effect with most levels."""
        return max(self.effects, key=lambda each: len(each.levels))

    @property
    def description(self) -> str:
        each = (f"{e.effect.label} ({counted(len(e.levels), 'level')})" for e in self.effects)
        return ", ".join(each)

    def values(self, theta: Array) -> list[Array]:
        """Each effect's estimates about their mean, as levels × its columns × 1."""
        return effect_values(self.coefficients, theta)

    def on(self, batch: Batch, theta: Array) -> Array:
        """What the effects add to each row's Xβ."""
        return np.asarray(-theta @ effects_on(self.effects, self.coefficients, batch))

    @cached_property
    def null(self) -> Sequence[Array]:
        """A change in the effects that changes no fitted value."""
        return self.system.null_vector() if self.system and not self.saved_null else self.saved_null

    def within(self, batch: Batch) -> Matrix:
        """Any rows of X less their levels' means, on which a prediction's error depends.

        A row is NaN if it has an unseen level, or levels that the data do not connect.
        """
        dense = batch.matrix.dense - effects_on(self.effects, self.coefficients, batch)
        if self.dependence is not None:
            exact, sizes = self.dependence.T @ dense, np.sqrt(self.squares / self.weight)
            dense = np.where(np.abs(exact - dense) <= _ROUNDING * sizes[:, None], exact, dense)
        if all(each.is_in(batch.block) for each in self.effects):
            dense[:, np.abs(effects_on(self.effects, self.null, batch)[0]) > _ESTIMABLE] = np.nan
        return Matrix(dense)

    @property
    def has_leverage(self) -> bool:
        return self.system is not None and self.system.size <= MOST_EXACT

    def leverage(self, batch: Batch, known: bool = True) -> Array:
        """The variance of each row's effects over σ²: 0 without levels, and NaN if not `known`."""
        present = [each.is_in(batch.block) for each in self.effects]
        if not (known and all(present) and self.system and self.has_leverage):
            return np.full(batch.n, np.nan if any(present) else 0.0)
        return effects_leverage(self.effects, self.system, batch)

    def prediction_notes(self, columns: Container[str], classical: bool) -> Iterator[Note]:
        """What to say of predictions for rows that have these `columns`."""
        absent = [name for name in self.inputs if name not in columns]
        if absent:
            text = f"The rows lack {listing(absent)}, so these are predictions at the mean effect."
            yield Note("average_effects", text, "For particular levels, add their columns.")
        if len(absent) < len(self.inputs) and (absent or not (classical and self.has_leverage)):
            text = (
                "There are no intervals. An absorbed effect's own error is known only under the "
                f"classical covariance, for rows that name every effect, and up to {MOST_EXACT:,} "
                "levels besides the largest effect's."
            )
            yield Note(
                "no_effect_variance", text, "Changes have intervals in " + command("what_if") + "."
            )

    def table(self, solution: Solution) -> pl.DataFrame:
        """As fixest has them: the first effect holds the intercept, and the others start at 0."""
        values = [each[..., 0] for each in self.values(solution.theta)]
        for each, alpha in zip(self.effects, values, strict=True):
            if each.effect.slopes:
                alpha[:, 0] -= np.vecdot(alpha[:, 1:], each.origins.T)
        starts = [alpha[0, 0] for alpha in values[1:]]
        for alpha, move in zip(values, [-solution.beta[0] - sum(starts), *starts], strict=True):
            alpha[:, 0] -= move
        return pl.concat(self._tables(values))

    def _tables(self, values: Sequence[Array]) -> Iterator[pl.DataFrame]:
        for each, alpha in zip(self.effects, values, strict=True):
            levels, effect = pl.Series(each.labels(), dtype=pl.String), each.effect
            terms = ["Intercept", *(node.label for node in effect.slopes)]
            for term, estimate in zip(terms, alpha.T, strict=True):
                columns = {"group": effect.group, "level": levels, "term": term}
                yield pl.DataFrame(columns | {"estimate": estimate})

    def to_saved(self) -> dict[str, Any]:
        effects = [
            {
                "levels": list(map(levels_to_saved, each.parts)),
                "cells": levels_to_saved(each.cells) if each.cells else None,
                "origins": each.origins if each.effect.slopes else None,
                "coefficients": alpha,
                "null": null,
            }
            for each, alpha, null in zip(self.effects, self.coefficients, self.null, strict=True)
        ]
        saved: dict[str, Any] = {
            "effects": effects,
            "dependence": self.dependence,
            "squares": self.squares,
        }
        saved |= {"parameters": self.parameters, "weight": self.weight}
        return saved | {"system": _system_to_saved(self.system)}


def _system_to_saved(system: Absorption | None) -> dict[str, Any] | None:
    from scipy import sparse

    if not system or system.size > MOST_EXACT:
        return None
    links = [sparse.coo_array(each) for each in system.links.values()]
    if sum(each.nnz for each in links) > _MOST_SAVED_LINKS:
        return None
    return {
        "own": [{"products": each} for each in system.own],
        "links": [{"values": each.data, "rows": each.row, "columns": each.col} for each in links],
    }


def absorbed_from_saved(saved: Saved, design: Design) -> Absorbed:
    """The inverse of `Absorbed.to_saved`."""
    parts, width = saved.parts("effects"), len(design.names) + 1
    check_field(len(parts) == len(design.formula.absorbed), "effects")
    effects, coefficients, null = [], [], []
    for effect, part in zip(design.formula.absorbed, parts, strict=True):
        levels = tuple(levels_from_saved(each, least=1) for each in part.parts("levels"))
        cells = levels_from_saved(part.part("cells"), least=1) if len(levels) > 1 else None
        check_field(len(levels) == len(effect.columns), "levels")
        count, slopes = len(cells or levels[0]), len(effect.slopes)
        origins = part.array("origins", slopes, count) if slopes else np.empty((0, 0))
        effects.append(EffectLevels(effect, levels, cells, origins, design.learned))
        coefficients.append(part.array("coefficients", count, 1 + slopes, width))
        null.append(part.array("null", count, 1 + slopes, 1))
    dependence = saved.array("dependence", width, width) if "dependence" in saved else None
    system = _system_from_saved(saved.part("system"), effects) if "system" in saved else None
    check_field((parameters := saved.get("parameters", int)) >= 0, "parameters")
    sizes = saved.array("squares", width), saved.number("weight")
    return Absorbed(tuple(effects), coefficients, dependence, parameters, *sizes, system, null)


def _system_from_saved(saved: Saved, effects: Sequence[EffectLevels]) -> Absorption:
    from scipy import sparse

    from betahat.linalg.absorption import Absorption

    pairs, links = list(combinations(range(len(effects)), 2)), {}
    check_field(len(saved.parts("own")) == len(effects), "own")
    check_field(len(saved.parts("links")) == len(pairs), "links")
    own = [
        part.array("products", len(each.levels), each.width, each.width)
        for each, part in zip(effects, saved.parts("own"), strict=True)
    ]
    for pair, part in zip(pairs, saved.parts("links"), strict=True):
        values, shape = part.array("values", None), [own[f][..., 0].size for f in pair]
        places = np.array([part.array(name, len(values)) for name in ("rows", "columns")], np.intp)
        check_field(places.min() >= 0 and (places.max(axis=1) < shape).all(), "links")
        links[pair] = sparse.csr_array((values, tuple(places)), shape)
    return Absorption(own, links)
