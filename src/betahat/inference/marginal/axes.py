"""A model's predictors as things to set: their names, their levels and their usual values."""

from __future__ import annotations

import datetime
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from betahat.arrays import Array, Indices
from betahat.data.block import Kind, Labels, Values, is_missing
from betahat.data.levels import Levels, Tally, spell, text_to_numbers
from betahat.data.summaries import drive, quantiles, together
from betahat.design.batch import Batch
from betahat.design.rows import Rows
from betahat.errors import BetahatError, suggestion
from betahat.fit.fit import Fit
from betahat.fit.support import Extent, two_values
from betahat.formula import functions
from betahat.formula.categorical import Coding
from betahat.formula.design import Design
from betahat.formula.syntax import Node, quote_name
from betahat.notes import option
from betahat.wording import amount


class Axis(NamedTuple):
    """A predictor and some values for it.

    Attributes:
        name: A column of the data, or a factor that is computed from some: `factor(age > 40)`.
        values: Numbers, or labels.
        labels: The values in words.
        levels: All the values that it has in the data, if it is discrete.
        kind: What the numbers of one that is not discrete stand for.
    """

    name: str
    values: Values
    labels: tuple[str, ...]
    levels: Levels | None = None
    kind: Kind = "number"

    @classmethod
    def of_levels(cls, name: str, levels: Levels) -> Axis:
        values: Values = Labels(np.arange(len(levels)), levels.values)
        if levels.kind != "text":
            values = levels.values.to_numpy()
        return cls(name, values, levels.labels, levels)

    @classmethod
    def of_numbers(cls, name: str, numbers: Iterable[float], kind: Kind = "number") -> Axis:
        values = np.array(list(numbers), float)
        labels = tuple(in_words(value, kind) for value in values.tolist())
        if len(set(labels)) < len(labels):
            labels = tuple(spell(value) for value in values.tolist())
        return cls(name, values, labels, kind=kind)

    @property
    def size(self) -> int:
        return len(self.labels)

    def take(self, places: Sequence[int]) -> Axis:
        """The same predictor at some of these values."""
        labels = tuple(self.labels[place] for place in places)
        return self._replace(values=self.values[np.array(places)], labels=labels)

    def codes(self, batch: Batch) -> Indices:
        """Each row's place among `levels`; `UNSEEN` where it has no value."""
        assert self.levels is not None
        return self.levels.codes(batch.column(self.name))


def in_words(value: float, kind: Kind = "number") -> str:
    """A value for a label: exactly if that is short, and otherwise rounded."""
    if kind == "date" or (kind == "boolean" and value in (0, 1)):
        return spell(value, kind).partition(".")[0]  # to the second
    return text if len(text := spell(value)) <= 9 or not value % 1 else amount(value, 5)


class Predictors:
    """The predictors of a fit, each at the values that stand for it when none is asked for.

    As in emmeans, a factor and a number that takes only two values have all their levels, and
    any other number is at its mean.

    Args:
        fit: The fit.
        named: Columns that will be given values. A factor computed from one follows from them.
    """

    def __init__(self, fit: Fit, named: Iterable[str] = ()) -> None:
        self.fit, design = fit, fit.design
        self._nodes = [*design.formula.variables, *design.formula.offsets]
        self._factors = _factors(design, self._nodes, set(named))
        self._computed = {name for name in self._factors if name not in design.kinds}
        self._computed.update(design.standalone)
        self._uses: dict[str, list[Node]] = {}
        for node in self._nodes:
            for name in self.of(node):
                self._uses.setdefault(name, []).append(node)
        self.names = list(self._uses)
        self._usual: dict[str, Axis] = {}

    def of(self, variable: Node) -> list[str]:
        """The predictors that one of the formula's variables depends on."""
        return [variable.code] if variable.code in self._computed else variable.columns()

    def partners(self, name: str, *also: str) -> list[str]:
        """The other predictors in the terms that have this one, and `also` those."""
        named = {name, *also}
        terms = (term for term in self._terms.get(name, ()) if named.issubset(term))
        return list(dict.fromkeys(other for term in terms for other in term if other not in named))

    @cached_property
    def _terms(self) -> dict[str, list[list[str]]]:
        """For each predictor, the predictors of each term or offset that it is in."""
        terms: dict[str, list[list[str]]] = {}
        formula = self.fit.design.formula
        for term in (*formula.terms, *((offset,) for offset in formula.offsets)):
            names = [name for node in term for name in self.of(node)]
            for name in names:
                terms.setdefault(name, []).append(names)
        return terms

    def variables(self, name: str) -> list[Node]:
        """The formula's variables and offsets that depend on a predictor."""
        return self._uses[name]

    def resolve(self, name: Any) -> str:
        """The predictor that `name` means: itself, in any letter case, or as `factor(name)`."""
        if not isinstance(name, str):
            raise BetahatError(f"A variable is chosen by its name, not by a {type(name).__name__}.")
        if name in self.names:
            return name
        aliases = {known: known for known in self.names}
        for node in self._nodes:
            if node.code in self.fit.design.levels and len(used := self.of(node)) == 1:
                aliases |= dict.fromkeys([node.code, *node.columns()], used[0])
        found = {known for alias, known in aliases.items() if _loose(alias) == _loose(name)}
        if len(found) == 1:
            return found.pop()
        hint = suggestion(name, self.names) or "It has none: add one to the formula."
        raise BetahatError(f"`{name}` is not a predictor in this model. {hint}")

    def is_factor(self, name: str) -> bool:
        """Whether the model knows the predictor only at its levels."""
        return name in self._factors or self.kind(name) == "text"

    def kind(self, name: str) -> Kind:
        design = self.fit.design
        return design.kinds.get(name, "number" if name in design.standalone else "text")

    def extent(self, name: str) -> Extent:
        if (extent := self.fit.support.extents.get(name)) is None:
            raise BetahatError(
                f"The fit has no typical value of `{name}`. Give one with " + option("at") + "."
            )
        return extent

    def usual(self, name: str) -> Axis:
        """The predictor at all its levels, or at its mean."""
        if name not in self._usual:
            self._usual[name] = self._find_usual(name)
        return self._usual[name]

    def stand_in(self, name: str) -> Axis:
        """One value, for a predictor that does not affect the answer. Any would do."""
        if name in self._factors or name in self.fit.support.extents:
            return self.usual(name).take([0])
        if self.kind(name) == "text":
            return Axis(name, Labels.of("1"), ("1",))
        return Axis.of_numbers(name, [1.0])

    def _find_usual(self, name: str) -> Axis:
        if name in self._factors:
            return Axis.of_levels(name, self._factors[name])
        if self.kind(name) == "text":
            rows = self.fit.require_rows(f"Listing the levels of `{name}`")
            return Axis.of_levels(name, count_levels(rows, name))
        extent = self.extent(name)
        if levels := _two_values(extent, self.fit.n, self.kind(name)):
            return Axis.of_levels(name, levels)
        return Axis.of_numbers(name, [extent.mean], self.kind(name))

    def at(self, name: str, given: Any) -> Axis:
        """The predictor at a value, or at a list of them."""
        several = isinstance(given, Iterable) and not isinstance(given, (str, bytes, Mapping))
        items = list(given) if several and getattr(given, "shape", None) != () else [given]
        if not items:
            raise BetahatError(f"The list of values for `{name}` is empty. Give at least one.")
        if not self.is_factor(name):
            kind = self.kind(name)
            return Axis.of_numbers(name, (as_number(name, item, kind) for item in items), kind)
        if name not in self._factors and self.fit.rows is None:
            labels = tuple(map(str, items))
            return Axis(name, Labels(np.arange(len(labels)), pl.Series(labels)), labels)
        usual = self.usual(name)
        if isinstance(coding := self.fit.design.learned.get(quote_name(name)), Coding):
            items = list(map(coding.label, items))
        return usual.take([place_among(usual, item) for item in items])

    def settings(self, option: str, given: Mapping[str, Any] | None) -> dict[str, Axis]:
        """An option that maps names to values, such as `at`."""
        return {name: self.at(name, values) for name, values in self.keyed(option, given).items()}

    def keyed(self, option: str, given: Mapping[str, Any] | None) -> dict[str, Any]:
        """The same mapping, by the predictors' own names."""
        if given is not None and not isinstance(given, Mapping):
            example = self.names[0] if self.names else "x"
            raise BetahatError(f'`{option}` maps names to values, as {{"{example}": ...}} does.')
        return {self.resolve(name): values for name, values in (given or {}).items()}


def _loose(name: str) -> str:
    return "".join(name.casefold().split()).strip("`")


def _factors(design: Design, nodes: list[Node], named: set[str]) -> dict[str, Levels]:
    """The levels of each factor that can be set directly, by its column's name or its code."""
    factors = {}
    for node in nodes:
        if node.code not in design.levels:
            continue
        inner = functions.unwrapped(node)
        if inner.form == "name":
            factors[inner.value] = design.levels[node.code]
            continue
        elsewhere = {name for other in nodes if other != node for name in other.columns()}
        if (named | elsewhere).isdisjoint(node.columns()):
            factors[node.code] = design.levels[node.code]
    return factors


def _two_values(extent: Extent, n: int, kind: Kind) -> Levels | None:
    if not two_values(extent, n):
        return None
    low, high, mean, _ = extent
    upper = round((mean - low) / (high - low) * n)
    return Levels(pl.Series([low, high]), np.array([n - upper, upper]), kind)


def as_number(name: str, item: Any, kind: Kind = "number") -> float:
    """A finite number from a number, a truth value, a date, or text that spells one."""
    value = np.nan
    if isinstance(item, (Real, np.bool_)) or (isinstance(item, np.ndarray) and not item.ndim):
        value = float(item)
    elif isinstance(item, (str, datetime.date, np.datetime64)):
        value = float(text_to_numbers(pl.Series([str(item)]), kind)[0])
    if not np.isfinite(value):
        wanted = {"date": "a date such as '2024-03-31'", "boolean": "true or false"}
        raise BetahatError(f"`{name}` needs {wanted.get(kind, 'a finite number')}, not {item!r}.")
    return value


def place_among(axis: Axis, item: Any) -> int:
    """Which of an axis's values `item` is: by its spelling, or else by the number it stands for."""
    text = str(item)
    if text in axis.labels:
        return axis.labels.index(text)
    same = np.array([label.casefold() == text.casefold() for label in axis.labels])
    if not same.any():
        kind = axis.levels.kind if axis.levels else "number"
        values = axis.values
        numbers = text_to_numbers(pl.Series(axis.labels)) if isinstance(values, Labels) else values
        same = numbers == text_to_numbers(pl.Series([text]), kind)[0]
    if same.sum() != 1:
        shown = spell(item) if isinstance(item, float) else text
        raise BetahatError(
            f"`{axis.name}` has no level {shown!r} here. {suggestion(shown, axis.labels)}"
        )
    return int(same.argmax())


def count_levels(rows: Rows, name: str) -> Levels:
    """The values of a column on the rows used, in one pass."""

    def tally(batch: Batch) -> Tally:
        values = batch.column(name)
        present, copies = ~is_missing(values), batch.frame.copies
        return Tally.of(values[present], copies if copies is None else copies[present])

    return rows.counted().reduce(tally).levels(name, rows.source.kinds[name])


def column_quantiles(
    rows: Rows, names: Sequence[str], probabilities: Sequence[float]
) -> dict[str, Array]:
    """Quantiles of numeric columns on the rows used, in two passes for them all."""
    rows = rows.counted()

    def finite(name: str, of_copies: bool) -> Any:
        def numbers(batch: Batch) -> Any:
            values = np.asarray(batch.column(name), float)
            return np.asarray(batch.copies if of_copies else values)[np.isfinite(values)]

        return numbers if rows.frame_spec.counted or not of_copies else None

    job = together([quantiles(finite(k, False), probabilities, finite(k, True)) for k in names])
    return dict(zip(names, drive(job, rows.reduce), strict=True))
