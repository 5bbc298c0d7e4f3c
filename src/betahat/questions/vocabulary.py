"""What a reader calls the variables, and the units that they are measured in."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from betahat.errors import BetahatError, suggestion
from betahat.fit.fit import Fit
from betahat.notes import Advice, Note, option
from betahat.wording import printable, split_names

ByName = Mapping[str, str] | None


@dataclass(frozen=True)
class Vocabulary:
    """Labels and units, by the names of the data's columns."""

    labels: Mapping[str, str] = field(default_factory=dict)
    units: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, fit: Fit | None, labels: ByName = None, units: ByName = None) -> Vocabulary:
        """Those given, over the variable labels of the fit's file. Without a fit, any name goes."""
        if fit is None:
            return cls(_checked("labels", labels, None), _checked("units", units, None))
        design, source = fit.design, fit.rows.source if fit.rows else None
        known = [*design.kinds, design.response, *design.names, *(t.name for t in design.terms)]
        known += source.names if source else ()
        declared = source.metadata.variable_labels if source else {}
        # A label that two columns share would hide which of them is meant.
        uses = Counter(declared.values())
        own = {name: label for name, label in declared.items() if label and uses[label] == 1}
        given = _checked("labels", labels, known)
        return cls(_checked("labels", own, None) | given, _checked("units", units, known))

    @cached_property
    def _names(self) -> re.Pattern[str]:
        """A level in brackets, which is left alone; a name that is not a function's; a colon."""
        names = "|".join(map(re.escape, sorted(self.labels, key=len, reverse=True)))
        return re.compile(rf"(?<![\w.])(?:{names})(?![\w.(])|\[.*?\](?=:|$)|:")

    def label(self, name: str) -> str:
        """A variable's label. It carries into a term or a coefficient, such as log(x):g[b]."""
        if name in self.labels or not self.labels:
            return self.labels.get(name, name)
        if self.labels.keys().isdisjoint(self._names.findall(name)):
            return name
        words = {":": " × ", **self.labels}
        return self._names.sub(lambda found: words.get(found[0], found[0]), name)

    def heading(self, name: str) -> str:
        """The label with its unit, as for an axis."""
        return self.label(name) + (f" ({self.units[name]})" if name in self.units else "")

    def suffix(self, name: str) -> str:
        """What follows a number of this variable: " kg", or " × $1,000" if the unit has its own."""
        if not (unit := self.units.get(name)):
            return ""
        return f" × {unit}" if re.match(r"\W?\d", unit) else f" {unit}"

    def text(self, text: str) -> str:
        """The text with a label for each name in backticks."""
        pieces = split_names(text)
        pieces[1::2] = (f"`{self.label(name)}`" for name in pieces[1::2])
        return "".join(pieces)

    def plain(self, text: str) -> str:
        """The same without the backticks, as for a cell of a table."""
        return "".join(split_names(self.text(text)))

    def note(self, note: Note) -> Note:
        """Its remedy keeps the columns' names, since those are what the analyst types."""
        return Note(note.code, self.text(note.text), note.remedy) if self.labels else note


def _checked(argument: str, given: ByName, known: Collection[str] | None) -> dict[str, str]:
    if given is not None and not isinstance(given, Mapping):
        example = Advice('{"weight": "..."}', '"weight=..."')
        raise BetahatError(option(argument) + " maps names to words, as in " + example + ".")
    for name in given or ():
        if known is not None and name not in known:
            hint = suggestion(str(name), known)
            raise BetahatError(f"There is no `{name}` for " + option(argument) + f". {hint}")
    # A backtick would end the name that it stands in.
    words = {name: printable(str(text)).replace("`", "'") for name, text in (given or {}).items()}
    return {name: text for name, text in words.items() if text}
