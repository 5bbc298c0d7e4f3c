"""The columns that a formula's terms make, with R's treatment coding."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Mapping
from functools import cached_property, lru_cache, reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Array, Indices
from betahat.data.block import Kind
from betahat.data.levels import Levels
from betahat.errors import BetahatError
from betahat.formula import functions
from betahat.formula.evaluate import Learned
from betahat.formula.lags import stands_alone
from betahat.formula.syntax import Node
from betahat.formula.terms import Formula, Term, term_name
from betahat.linalg.coded import coded
from betahat.linalg.matrix import Matrix

MOST_COLUMNS = 10_000
# Up to this many indicators, BLAS on a block of zeros and ones beats sums by group.
_MOST_DENSE_CELLS = 12


class CodedTerm(NamedTuple):
    """A term and its columns.

    Attributes:
        skips: For each variable, 1 if it is a factor whose reference level has no column.
        widths: For each variable, its number of columns.
        columns: The term's places in X. The first variable varies fastest.
    """

    name: str
    variables: Term
    skips: tuple[int, ...]
    widths: tuple[int, ...]
    columns: range


def is_categorical(variable: Node, kinds: Mapping[str, Kind]) -> bool:
    bare = variable.bare()
    if bare.is_call("lag", "lead"):
        return is_categorical(functions.arguments(bare)["x"], kinds)
    if bare.form == "name":
        return kinds.get(bare.value) == "text"
    return bare.is_call("cut", *functions.FACTORS)


class Design:
    """Everything that turns a table's columns into those of X, fixed at the fit.

    Attributes:
        formula: The expanded formula.
        kinds: What each column of the data held.
        learned: The means, polynomials and knots.
        levels: Each categorical variable's levels, by the variable's code.
        terms: The terms, without the intercept.
        names: The names of the columns of X.
        anchor: The columns that sum to one by construction, if any do.
        dense_at: The places of the dense columns in each block of [X y].
    """

    def __init__(
        self,
        formula: Formula,
        kinds: Mapping[str, Kind],
        learned: Learned,
        levels: Mapping[str, Levels],
        most_columns: int = MOST_COLUMNS,
    ) -> None:
        self.formula, self.kinds, self.learned, self.levels = formula, kinds, learned, levels
        self.terms = _code_terms(formula, levels) if levels else _numeric_terms(formula)
        width = self.terms[-1].columns.stop if self.terms else int(formula.intercept)
        _check_width(self.terms, width, most_columns)
        names = ["Intercept"] if formula.intercept else []
        for term in self.terms:
            names += self._column_names(term)
        self.names = tuple(names)
        if len(set(names)) < width:
            twice = Counter(names).most_common(1)[0][0]
            raise BetahatError(f"Two columns of the model are called `{twice}`. Rename one.")
        self.anchor = range(1) if formula.intercept else self._indicators()
        self._sparse: list[CodedTerm] = []
        self._dense: list[CodedTerm] = []
        for term in self.terms:
            # Demeaning fills in every column.
            wide = levels and not formula.absorbed and self._cells(term) > _MOST_DENSE_CELLS
            (self._sparse if wide else self._dense).append(term)
        self.dense_at: Indices | slice = slice(None)
        if self._sparse:
            wide_at = np.concatenate([term.columns for term in self._sparse])
            self.dense_at = np.setdiff1d(np.arange(width + 1), wide_at)
        self.dense_width = width + 1 - sum(len(term.columns) for term in self._sparse)

    @property
    def response(self) -> str:
        return self.formula.response.label if self.formula.response else ""

    @property
    def predictors(self) -> list[str]:
        """The columns of the data that a prediction needs."""
        nodes = (*self.formula.variables, *self.formula.offsets)
        return list(dict.fromkeys(name for node in nodes for name in node.columns()))

    @cached_property
    def standalone(self) -> list[str]:
        """The codes of the numeric variables, such as diff(x), that are set as they stand."""
        numeric = (node for node in self.formula.variables if node.code not in self.levels)
        return [node.code for node in numeric if stands_alone(node, self.formula.response)]

    @cached_property
    def settable(self) -> list[str]:
        """What a question can give values to: those, and the other variables' columns."""
        nodes = (*self.formula.variables, *self.formula.offsets)
        names = ([n.code] if n.code in self.standalone else n.columns() for n in nodes)
        return list(dict.fromkeys(name for each in names for name in each))

    def relaid(self, names: tuple[str, ...], dense_at: Indices | slice) -> Design:
        """A stand-in that tells a pass over other columns their names and which are dense."""
        design = copy.copy(self)
        design.names, design.dense_at = names, dense_at
        return design

    def _column_names(self, term: CodedTerm) -> list[str]:
        if len(term.variables) == 1 and term.variables[0].form == "name" and not self.levels:
            return [term.name]
        parts = []
        for variable, skip in zip(term.variables, term.skips, strict=True):
            if variable.code in self.levels:
                marks = [f"[{label}]" for label in self.levels[variable.code].labels[skip:]]
            elif width := functions.basis_width(variable):
                marks = [f"[{place + 1}]" for place in range(width)]
            else:
                marks = [""]
            parts.append([variable.label + mark for mark in marks])
        return [":".join(reversed(names)) for names in product(*reversed(parts))]

    def _indicators(self) -> range:
        for term in self.terms:
            if not any(term.skips) and all(v.code in self.levels for v in term.variables):
                return term.columns
        return range(0)

    def _cells(self, term: CodedTerm) -> int:
        pairs = zip(term.variables, term.widths, strict=True)
        return math.prod(width for variable, width in pairs if variable.code in self.levels)

    def matrix(self, values: Mapping[str, Any], y: Array, shift: Array | None = None) -> Matrix:
        """A block of [X y] less `shift`, from each variable's numbers or level codes."""
        columns = [self._dense_columns(term, values).ravel() for term in self._dense]
        dense, first = np.empty((self.dense_width, len(y))), int(self.formula.intercept)
        dense[:first] = 1
        # One call for all the columns, since each call hands the GIL to another thread and back.
        np.concatenate([*columns, y], out=dense[first:].reshape(-1))
        if shift is not None:
            dense[first:] -= shift[self.dense_at][first:, None]
        return Matrix(dense, self.dense_at, self._coded(values, len(y)) if self._sparse else None)

    def _dense_columns(self, term: CodedTerm, values: Mapping[str, Any]) -> Any:
        if len(term.variables) == 1 and term.variables[0].code not in self.levels:
            return values[term.variables[0].code]
        return reduce(_interact, self._factors_of(term, values))

    def _factors_of(self, term: CodedTerm, values: Mapping[str, Any]) -> list[Any]:
        """Each variable's own columns, whose products are the term's."""
        return [
            values[variable.code] == np.arange(skip, skip + width)[:, None]
            if variable.code in self.levels
            else np.atleast_2d(values[variable.code])
            for variable, skip, width in zip(term.variables, term.skips, term.widths, strict=True)
        ]

    def _coded(self, values: Mapping[str, Any], n: int) -> Any:
        """The wide categorical terms, in which a row has one entry for each numeric column."""
        all_places, all_entries = [], []
        for term in self._sparse:
            places, entries, stride = np.full((1, n), term.columns.start), np.ones((1, n)), 1
            for variable, skip, width in zip(term.variables, term.skips, term.widths, strict=True):
                value = values[variable.code]
                if variable.code in self.levels:
                    places = places + stride * np.maximum(value - skip, 0)
                    entries = entries * (value >= skip)
                else:
                    places = np.concatenate([places + stride * step for step in range(width)])
                    entries = _interact(entries, np.atleast_2d(value))
                stride *= width
            all_places.append(places)
            all_entries.append(entries)
        places, entries = np.concatenate(all_places).T, np.concatenate(all_entries).T
        return coded(entries, places, len(self.names) + 1)


def _interact(fast: Any, slow: Any) -> Any:
    """Every product of a column of `fast` and one of `slow`."""
    return (slow[:, None] * fast).reshape(len(slow) * len(fast), fast.shape[1])


def _code_terms(formula: Formula, levels: Mapping[str, Levels]) -> tuple[CodedTerm, ...]:
    """R's rule: a factor drops its first level if the rest of its term lies in an earlier term.

    Without an intercept, the first factor keeps every level.
    """
    terms = []
    holders: dict[str, set[int]] = {}
    start, spanned = int(formula.intercept), formula.intercept
    for place, term in enumerate(formula.terms):
        skips, widths = [], []
        for variable in term:
            if variable.code in levels:
                rest = [holders.get(other.code, set()) for other in term if other is not variable]
                margin = not rest or bool(set.intersection(*rest))
                # Absorbed effects may hold the margin, and `ref=` says that they do.
                margin |= bool(formula.absorbed) and functions.has_reference(variable)
                skips.append(int(spanned and margin))
                widths.append(len(levels[variable.code]) - skips[-1])
                spanned = True
            else:
                skips.append(0)
                widths.append((variable.form == "call" and functions.basis_width(variable)) or 1)
        for variable in term if levels else ():
            holders.setdefault(variable.code, set()).add(place)
        columns = range(start, start + math.prod(widths))
        terms.append(CodedTerm(term_name(term), term, tuple(skips), tuple(widths), columns))
        start = columns.stop
    return tuple(terms)


@lru_cache(maxsize=64)
def _numeric_terms(formula: Formula) -> tuple[CodedTerm, ...]:
    """Without factors the coding follows from the formula alone, so a loop of fits shares it."""
    return _code_terms(formula, {})


def _check_width(terms: tuple[CodedTerm, ...], width: int, most: int) -> None:
    if not width:
        raise BetahatError("The model has no columns. Add a term, or keep the intercept.")
    if width > most:
        widest = max(terms, key=lambda term: math.prod(term.widths))
        count = math.prod(widest.widths)
        cause = (
            f"`{widest.name}` alone makes {count:,}. Drop it, merge its levels, or absorb it as a "
            "fixed effect, as in y ~ x | g."
            if count > 1
            else "Use fewer terms, or a penalised fit such as `lasso`."
        )
        raise BetahatError(f"The model has {width:,} columns, and the limit is {most:,}. {cause}")
