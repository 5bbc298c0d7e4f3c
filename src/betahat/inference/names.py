"""The names of a fit's coefficients and terms, as users type them."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import permutations

from betahat.data.source import as_names
from betahat.errors import BetahatError, suggestion
from betahat.formula.design import CodedTerm, Design
from betahat.formula.syntax import Span

_MOST_REORDERED = 3
_WORD = re.compile(r"[\w.\u0300-\u036f]")
_NUMBER = re.compile(r"[-+]?[\d.]+(?:[eE][-+]?\d+)?")
_IGNORED = re.compile(r"[\s`*^'\"]")
_WITH_LEVEL = re.compile(r"(?:[\w.:]+(?:\([^()]*\))?\[[^\]]*\])+")
_SPACED = re.compile(r"\s*([(\[:])\s*")


class Names:
    """Finds coefficients and terms by name, whatever the spacing or the order of a product."""

    def __init__(self, design: Design) -> None:
        self.coefficients = design.names
        self._references = {
            f"{variable.label}[{design.levels[variable.code].labels[0]}]"
            for variable in design.formula.variables
            if variable.code in design.levels
        }
        self._places = {term.name: term.columns for term in design.terms}
        self._places |= {name: range(j, j + 1) for j, name in enumerate(design.names)}
        self._spellings = {name: name for name in self._places}
        for term in design.terms:
            if 1 < len(term.variables) <= _MOST_REORDERED:
                for name in (term.name, *(design.names[j] for j in term.columns)):
                    for spelling in _reordered(name, term):
                        self._spellings.setdefault(spelling, name)
        self._by_key: dict[str, list[str]] = {}
        for spelling in self._spellings:
            self._by_key.setdefault(_IGNORED.sub("", spelling), []).append(spelling)
        self._keys = sorted(self._by_key)

    def find(self, text: str, start: int) -> tuple[str, int] | None:
        """The longest name at a place in `text`, and its end: the parser's `find_name`."""
        found = list(self._matches(text, start))
        if len(found) > 1 and text[found[-2][1] :].lstrip()[0] in "+-*/^=":
            raise Span(text, start, found[-1][1]).error(
                "This could be one name or arithmetic. Put each name in backticks."
            )
        end = found[-1][1] if found else start
        if (level := _WITH_LEVEL.match(text, start)) and level.end() > end:
            raise Span(text, start, level.end()).error(self.unknown(level[0]))
        return found[-1] if found else None

    def _matches(self, text: str, start: int) -> Iterator[tuple[str, int]]:
        key, quoted = "", False
        for end in range(start + 1, len(text) + 1):
            last, after = text[end - 1], text[end : end + 1]
            quoted ^= last == "`"
            if not _IGNORED.match(last):
                key += last
                place = bisect_left(self._keys, key)
                if place == len(self._keys) or not self._keys[place].startswith(key):
                    return
            if quoted or last.isspace() or (_WORD.match(last) and _WORD.match(after)):
                continue
            typed = text[start:end]
            is_call = after == "(" and typed.isidentifier()
            if not (is_call or _NUMBER.fullmatch(typed)) and (name := self._named(typed, key)):
                yield name, end

    def _named(self, typed: str, key: str) -> str | None:
        for exact in (typed, typed.replace("`", "")):
            if exact in self._spellings:
                return self._spellings[exact]
        alike = [s for s in self._by_key.get(key, ()) if _outline(s) == _outline(typed)]
        return self._spellings[alike[0]] if len(alike) == 1 else None

    def places(self, name: str) -> range | None:
        """The columns of a coefficient or of a whole term; None if there is no such name."""
        known = self._named(name, _IGNORED.sub("", name))
        return None if known is None else self._places[known]

    def unknown(self, name: str) -> str:
        if name in self._references:
            return (
                f"`{name}` is the reference level, so it has no coefficient: the other levels' are "
                "differences from it. Write 0 in its place, or use `contrasts`."
            )
        return f"The fit has no coefficient `{name}`. {suggestion(name, self._places)}"

    def select(self, terms: str | Sequence[str]) -> list[int]:
        """The columns of some coefficients or terms, in the order given and each once."""
        chosen: list[int] = []
        for name in as_names(terms):
            if (places := self.places("Intercept" if name == "(Intercept)" else name)) is None:
                raise BetahatError(self.unknown(name))
            chosen += places
        if not chosen:
            raise BetahatError("`terms` is empty. Name at least one coefficient or term.")
        return list(dict.fromkeys(chosen))


def _reordered(name: str, term: CodedTerm) -> Iterator[str]:
    """An interaction's name with its parts in every order."""
    parts = []
    for variable in term.variables[1:]:
        part, _, rest = name.partition(f":{variable.label}")
        parts.append(part)
        name = variable.label + rest
    return map(":".join, permutations([*parts, name]))


def _outline(name: str) -> str:
    """A name without optional spaces. Those outside brackets tell `a - b` from a column `a-b`."""
    text = _SPACED.sub(r"\1", name.replace("`", "").replace("**", "^").replace('"', "'"))
    kept, depth = [], 0
    for character in text.strip():
        depth += (character in "([") - (character in ")]")
        if not (depth > 0 and character.isspace()):
            kept.append(character)
    return "".join(kept)
