"""The coefficients of several fits, matched with one another, chosen and labelled."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from betahat.errors import BetahatError, suggestion
from betahat.fit.fit import Fit
from betahat.inference.intervals import exponentiated

# A variable and the mark of one of its columns: ("sex", "[male]"), or ("TV", "").
Piece = tuple[str, str]
# A column's parts, in any order: TV:radio and radio:TV share a row.
Key = frozenset[Piece]


class FittedColumn(NamedTuple):
    """A column of one fit: the name of its term, its parts, and its row of the estimate table.

    Attributes:
        lacking: What is shown in place of an estimate that is not finite.
    """

    term: str
    parts: tuple[Piece, ...]
    values: Mapping[str, Any]
    lacking: str

    @property
    def name(self) -> str:
        return self.values["term"]

    @property
    def variables(self) -> frozenset[str]:
        return frozenset(variable for variable, _ in self.parts)


class MatchedRow(NamedTuple):
    """One coefficient in each fit, with None where a fit lacks it."""

    name: str
    label: str
    coefficients: Sequence[FittedColumn | None]


class HiddenTerm(NamedTuple):
    """A term with coefficients that are not shown, and whether each fit has any of those."""

    name: str
    partly: bool
    included: Sequence[bool]


class CoefficientRows:
    """A row for each coefficient that `terms` names, or for every one.

    Attributes:
        labels: What to call a coefficient, a term, a variable or a response, by its name.
        rows: The coefficients to show, in order.
        hidden: The other terms, besides the intercept.
    """

    def __init__(
        self,
        fits: Sequence[Fit],
        level: float,
        terms: Sequence[str],
        labels: Mapping[str, str] | None,
        exponentiate: bool,
    ) -> None:
        self._models = [_coefficients(fit, level, exponentiate) for fit in fits]
        self._pooled = [pair for model in self._models for pair in model.items()]
        every = self._merged()
        shown = {key: every[key] for key in self._named(terms) or every}
        self.labels = self._checked(labels, [fit.design.response for fit in fits])
        self.rows = [
            MatchedRow(each.name, self._label(each), [model.get(key) for model in self._models])
            for key, each in shown.items()
        ]
        self.hidden = list(self._hidden(every, shown))

    def shown_variables(self, place: int) -> set[str]:
        """The variables behind the coefficients that are shown for one of the fits."""
        shown = filter(None, (row.coefficients[place] for row in self.rows))
        return {variable for coefficient in shown for variable in coefficient.variables}

    def _merged(self) -> dict[Key, FittedColumn]:
        """Every coefficient once: a term's together, and interactions after the main effects."""
        every: dict[Key, FittedColumn] = {}
        places: dict[frozenset[str], int] = {}
        for key, coefficient in self._pooled:
            every.setdefault(key, coefficient)
            places.setdefault(coefficient.variables, len(places))

        def place(key: Key) -> tuple[bool, int, int]:
            return every[key].name != "Intercept", len(key), places[every[key].variables]

        return {key: every[key] for key in sorted(every, key=place)}

    def _named(self, terms: Sequence[str]) -> list[Key]:
        known: dict[str, list[Key]] = {}
        for key, coefficient in self._pooled:
            known.setdefault(coefficient.term, []).append(key)
            known.setdefault(coefficient.name, []).append(key)
        for name in terms:
            if name not in known:
                raise BetahatError(
                    f"None of the fits has a term `{name}`. {suggestion(name, known)}"
                )
        return [key for name in terms for key in known[name]]

    def _checked(
        self, labels: Mapping[str, str] | None, responses: Sequence[str]
    ) -> dict[str, str]:
        if labels is None:
            return {}
        if not isinstance(labels, Mapping):
            raise BetahatError('`labels` maps names to labels, such as {"TV": "TV budget"}.')
        known = dict.fromkeys(responses)
        for _, each in self._pooled:
            known |= dict.fromkeys([each.name, each.term, *sorted(each.variables)])
        for name in labels:
            if name not in known:
                raise BetahatError(f"There is no `{name}` to label. {suggestion(str(name), known)}")
        return {name: str(label) for name, label in labels.items()}

    def _label(self, coefficient: FittedColumn) -> str:
        """Its own label; or, if any of its parts has one, those of its parts."""
        labels = self.labels
        if coefficient.name in labels:
            return labels[coefficient.name]
        named = [
            labels.get(variable + mark)
            or (f"{labels[variable]} {mark}".rstrip() if variable in labels else None)
            for variable, mark in coefficient.parts
        ]
        if not any(named):
            return coefficient.name
        pairs = zip(named, coefficient.parts, strict=True)
        return " × ".join(label or "".join(part) for label, part in pairs)

    def _hidden(
        self, every: Mapping[Key, FittedColumn], shown: Mapping[Key, FittedColumn]
    ) -> Iterator[HiddenTerm]:
        def rest(model: Mapping[Key, FittedColumn]) -> dict[frozenset[str], str]:
            return {each.variables: each.term for key, each in model.items() if key not in shown}

        partly = {each.variables for each in shown.values()}
        rests = list(map(rest, self._models))
        for variables, name in rest(every).items():
            if variables != {"Intercept"}:
                yield HiddenTerm(name, variables in partly, [variables in own for own in rests])


def _coefficients(fit: Fit, level: float, exponentiate: bool) -> dict[Key, FittedColumn]:
    table = fit.table
    if level != fit.level:
        table = fit.reported.table(fit.design.names, level)[fit.listed]
    estimates = table["term", "estimate"].rows()
    lacking = {name: _lacking(fit, value, name, exponentiate) for name, value in estimates}
    table = exponentiated(table) if exponentiate else table
    owners = {place: term for term in fit.design.terms for place in term.columns}
    found = {}
    for place, values in enumerate(table.iter_rows(named=True), fit.listed.start):
        name, term = values["term"], owners.get(place)
        parts = _parts(name, [node.label for node in term.variables] if term else [name])
        found[frozenset(parts)] = FittedColumn(
            term.name if term else name, parts, values, lacking[name]
        )
    return found


def _lacking(fit: Fit, estimate: float, name: str, exponentiate: bool) -> str:
    if math.isinf(estimate):
        return "∞" if estimate > 0 else "0" if exponentiate else "−∞"
    if not math.isnan(estimate):
        return ""
    # With nothing aliased, only separation can leave a coefficient without a value.
    return "not finite" if fit.infinite and (name in fit.infinite or not fit.aliased) else "aliased"


def _parts(name: str, variables: Sequence[str]) -> tuple[Piece, ...]:
    """A column's name cut where each of its variables starts. A level may itself have a colon."""
    marks, rest = [], name.removeprefix(variables[0])
    for variable in variables[1:]:
        start = rest.find(f"]:{variable}") + 1 if rest.startswith("[") else 0
        marks.append(rest[:start])
        rest = rest[start + 1 + len(variable) :]
    return tuple(zip(variables, [*marks, rest], strict=True))
