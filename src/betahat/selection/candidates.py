"""The models that a search may choose among."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations, islice
from typing import NamedTuple

from betahat.errors import BetahatError
from betahat.formula.design import Design
from betahat.formula.lookup import find_terms
from betahat.formula.syntax import Node
from betahat.notes import Note, option
from betahat.wording import counted

Terms = frozenset[int]


class Candidate(NamedTuple):
    """A fitted model: its terms' places, and the rank of its columns with the intercept.

    Attributes:
        misfit: What fitting minimised: the RSS, −2 log-likelihood or, without one, the deviance.
            It is infinite if the model cannot be fitted.
        exact: False if an exact search stopped short of proving it the best of its size.
    """

    terms: Terms
    rank: int
    misfit: float
    exact: bool = True


@dataclass(frozen=True, eq=False)
class Scope:
    """Which sets of a design's terms are models.

    Attributes:
        needs: For each term, all the terms without which it may not appear. They come before it.
        kept: The terms of every model.
    """

    design: Design
    needs: tuple[Terms, ...]
    kept: Terms
    notes: tuple[Note, ...]

    @classmethod
    def of(cls, design: Design, keep: str | Sequence[str] | None) -> Scope:
        needs, notes = _needs(design), []
        kept = find_terms(design, keep, "keep")
        factors = [
            place
            for place, term in enumerate(design.terms)
            if len(term.variables) == 1 and term.variables[0].code in design.levels
        ]
        if not design.formula.intercept and len(factors) > 1 and factors[0] not in kept:
            kept.add(factors[0])
            name = design.terms[factors[0]].name
            text = f"`{name}` takes the place of the intercept, so every model keeps it."
            notes.append(Note("kept_for_intercept", text))
        return cls(design, needs, _closed(kept, needs), tuple(notes))

    @property
    def intercept(self) -> int:
        return int(self.design.formula.intercept)

    @property
    def free(self) -> list[int]:
        """The terms that a search may add or drop."""
        return [term for term in range(len(self.needs)) if term not in self.kept]

    def completed(self, terms: Iterable[int]) -> Terms:
        """The smallest model that has these terms."""
        return self.kept | _closed(terms, self.needs)

    def columns(self, terms: Iterable[int]) -> list[int]:
        """The places in X of the intercept and these terms, in the design's order."""
        own = (column for term in sorted(terms) for column in self.design.terms[term].columns)
        return [*range(self.intercept), *own]

    def names(self, terms: Iterable[int]) -> tuple[str, ...]:
        return tuple(self.design.terms[term].name for term in sorted(terms))

    def most_rank(self, n: int, max_size: int | None) -> int:
        """The most coefficients that a model may have: it must leave a degree of freedom."""
        return n - 1 if max_size is None else min(n - 1, max_size + self.intercept)

    def check_size(self, rank: int, n: int, max_size: int | None) -> None:
        """Refuse if the smallest model, which has this rank, is already too large."""
        if rank >= n:
            raise BetahatError(
                f"The search has {counted(n, 'row')}, and the smallest model has "
                f"{counted(rank, 'coefficient')}. Use more rows, or keep fewer terms."
            )
        if rank > self.most_rank(n, max_size):
            raise BetahatError(
                f"The terms that are kept make {counted(rank - self.intercept, 'column')}, which "
                "is more than " + option("max_size", max_size) + ". Raise it, or keep fewer terms."
            )


def _closed(terms: Iterable[int], needs: Sequence[Terms]) -> Terms:
    return frozenset(needed for term in terms for needed in (term, *needs[term]))


def _needs(design: Design) -> tuple[Terms, ...]:
    """A term needs those that it contains, and any other that decides how it is coded.

    In `x:z + x:g` the factor g has a reference level only because x lies in an earlier term.
    """
    needs: list[Terms] = []
    earlier: dict[frozenset[Node], int] = {}
    for place, term in enumerate(design.terms):
        variables = frozenset(term.variables)
        if 2 ** len(variables) > len(earlier):
            within = [earlier[other] for other in earlier if other < variables]
        else:
            parts = (part for k in range(1, len(variables)) for part in combinations(variables, k))
            within = [earlier[part] for part in map(frozenset, parts) if part in earlier]
        for variable, skip in zip(term.variables, term.skips, strict=True):
            if skip and (rest := variables - {variable}) and rest not in earlier:
                within.append(next(earlier[other] for other in earlier if rest <= other))
                if not design.formula.intercept:  # the first factor has no reference level
                    factors = (t for t in earlier if any(v.code in design.levels for v in t))
                    within += [earlier[first] for first in islice(factors, 1)]
        needs.append(_closed(within, needs))
        earlier[variables] = place
    return tuple(needs)
