"""Where and how a command's result goes."""

from __future__ import annotations

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter

from betahat import display
from betahat.cli.opening import inputs
from betahat.data.write import TABLE_SUFFIXES, check_not_input, write_table, write_text
from betahat.results import Result
from betahat.wording import printable

Saveable = Any  # a fit, or a penalised path

_MOST_ROWS = 10_001


@Parameter(name="*", group=Group("Output", sort_key=2))
@dataclass(frozen=True)
class Output:
    """The options for a result."""

    json: bool = False
    """Print the result as JSON."""
    output: Annotated[Path | None, Parameter(alias="-o")] = None
    """Write to a file: the table (.csv, .tsv, .parquet, .arrow), or .json, .html or text."""

    @property
    def table_file(self) -> Path | None:
        """The output file, if it is for the table alone."""
        if self.output is None or self.json or self.output.suffix.lower() not in TABLE_SUFFIXES:
            return None
        check_not_input(self.output, inputs)
        return self.output

    def show(self, result: Result, *, streamed: bool = False) -> None:
        """Print or write a result. If its rows were `streamed`, `table_file` has them already."""
        if file := self.table_file:
            if not streamed:
                write_table(file, [result.table])
            for note in result.notes:  # a table has no place for them
                print("Note:", printable(note), file=sys.stderr)
        elif self.output is None:
            print(self._text(result, ""))
        else:
            check_not_input(self.output, inputs)
            write_text(self.output, self._text(result, self.output.suffix.lower()) + "\n")

    def _text(self, result: Result, suffix: str) -> str:
        if self.json or suffix == ".json":
            return json.dumps(result.to_dict(), indent=2)
        if suffix == ".html":
            page = display.as_html(result.sections(), result.notes, _MOST_ROWS)
            return f'<!doctype html>\n<meta charset="utf-8">\n<title>betahat</title>\n{page}'
        return display.as_text(result.sections(), result.notes, _MOST_ROWS)


def stored(model: Saveable, path: Path | None) -> Saveable:
    """The model, after saving it if `--save` asked for that."""
    if path is not None:
        check_not_input(path, inputs)
        model.save(path)
        inputs.append(str(path))
    return model
