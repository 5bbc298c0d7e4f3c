"""Stata, SPSS and SAS files, whose value labels become levels."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

import polars as pl
import pyreadstat

from betahat.data.file import DataFile
from betahat.data.formats.options import Options
from betahat.data.formats.streams import reading
from betahat.wording import amount, listing


class Labelled(DataFile):
    """A file of one of the kinds that pyreadstat reads: dta, sav, por, sas7bdat or xport."""

    def __init__(self, path: str, location: str, kind: str, options: Options) -> None:
        self.path, self._location, self._kind, self._options = path, location, kind, options
        about = self._read(kind, location, metadataonly=True)[1]
        self.names = about.column_names
        self.size = 8 * len(self.names) * (about.number_rows or 0) or os.path.getsize(location)
        sets = dict(about.value_labels)
        if kind == "sas7bdat":  # SAS keeps labels in a catalog beside the data
            stem, folder = os.path.splitext(location)[0], os.path.dirname(location)
            catalogs = (f"{stem}.sas7bcat", os.path.join(folder, "formats.sas7bcat"))
            if catalog := next(filter(os.path.isfile, catalogs), None):
                sets |= self._read("sas7bcat", catalog)[1].value_labels
        self._labels: dict[str, dict[Any, str]] = {
            name: sets[key] for name, key in about.variable_to_label.items() if key in sets
        }

    def _read(self, kind: str, location: str, **options: Any) -> tuple[pl.DataFrame, Any]:
        if self._options.encoding and kind != "por":
            options["encoding"] = self._options.encoding
        with reading(self.path, pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError):
            return getattr(pyreadstat, f"read_{kind}")(location, output_format="polars", **options)

    def whole(self, columns: Sequence[str]) -> pl.DataFrame:
        frame = self._read(self._kind, self._location, usecols=list(columns or self.names[:1]))[0]
        if not columns:
            return frame.drop(frame.columns)
        return pl.DataFrame([self._labelled(frame[name]) for name in columns])

    def _labelled(self, column: pl.Series) -> pl.Series:
        """Levels in the order of their codes, if every value has a label."""
        text = column.dtype == pl.String
        column = self._options.without_codes(column.replace("", None) if text else column)
        if column.name in self._options.text or not (text or column.dtype.is_numeric()):
            return column
        known = self._labels.get(column.name, {})
        labels = {code: label for code, label in known.items() if isinstance(code, str) == text}
        if not labels:
            return column
        values = column.drop_nulls().unique().sort().to_list()
        named = [value for value in values if value in labels]
        if len(named) < len(values) and not text:
            some = listing((f"{amount(code, 10)} is {labels[code]!r}" for code in named), quote="")
            note = (
                f"`{column.name}` is read as numbers, since only some values have labels ({some}). "
                "Give any that mean no answer as `missing`."
            )
            self.notes += (note,) if named and note not in self.notes else ()
            return column
        labels = {value: value for value in values} | labels
        uses = Counter(labels.values())
        levels = {
            code: label if label and uses[label] == 1 else f"{label} ({code})".strip()
            for code, label in sorted(labels.items())
        }
        spelled = [levels[value] for value in values]
        column = column.replace_strict(values, spelled, return_dtype=pl.String)
        return self._options.without_codes(column.cast(pl.Enum(list(levels.values()))))
