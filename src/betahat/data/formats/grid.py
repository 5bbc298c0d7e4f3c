"""What text files and sheets share: a grid of cells, whose rows and types must be judged.

One pass over the rows surveys the columns and finds the rows of totals. It keeps the columns that
were asked for, so that the text is parsed once however many passes follow. In the middle of a long
file it parses no others, unless some row could be a summary.
"""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import polars as pl

from betahat.data.file import DataFile, Hold, Labelling
from betahat.data.formats.cells import GAPS, MISSING, CellSurvey, Rule, decide
from betahat.data.formats.layout import Layout
from betahat.data.formats.numerals import Notation, amounts, choose_notation, is_number
from betahat.data.formats.options import Options
from betahat.data.formats.plain import PlainNumbers
from betahat.data.formats.streams import shown
from betahat.data.formats.totals import SummaryRowFinder
from betahat.data.source import ROW_NAMES
from betahat.data.spool import keep_in_memory
from betahat.errors import BetahatError, suggestion
from betahat.notes import option
from betahat.wording import listing

# A piece's columns are named by their positions, and this one holds each row's line in the file.
LINE = "line"
_LABEL_COLUMNS = 3

# Some rows, by column. A DataFrame is several times slower at giving out its columns.
Columns = dict[str, pl.Series]


class ColumnRequest(NamedTuple):
    """What a pass needs of the columns, by their positions.

    Attributes:
        as_text: Those that must come as they are written. Any other may come as plain numbers.
        kept: Those whose values are kept, so that an integer such as 007 must stay text.
        only: Those to parse, if the rest may be left out.
        at_ends: More to parse in the first piece and the last.
    """

    as_text: Collection[str] = ()
    kept: Collection[str] = ()
    only: Collection[str] = ()
    at_ends: Collection[str] = ()


class Grid(DataFile):
    """A table of cells as text.

    Attributes:
        unit: What the file's rows are called in a message.
    """

    unit = "line"
    _skips_columns = False  # whether the file is long enough to gain from leaving some unparsed

    def __init__(self, path: str, options: Options, layout: Layout, sep: str) -> None:
        self.path, self.names, self.notes = path, list(layout.columns), layout.notes
        self._options, self._layout, self._sep = options, layout, sep
        for name in options.text:
            if name not in layout.columns:
                hint = suggestion(name, self.names)
                raise BetahatError(f"`text` names `{name}`, which is not a column. {hint}")
        self._at = {name: str(at) for name, at in layout.columns.items()}
        self._rules = dict.fromkeys(options.text, Rule("text", frozenset()))
        self._numeric = [  # the columns that a row of totals might sum
            name
            for name, at in layout.columns.items()
            if at not in layout.words and name not in options.text
        ]
        self._surveys: dict[str, CellSurvey] = {}
        self._plain = PlainNumbers()
        self._totals: list[int] | None = [] if options.totals == "keep" else None
        self._ledger: SummaryRowFinder | None = None
        self._remarks: dict[str, str] = {}  # notes that apply once a column is read
        self._held: tuple[Collection[str], list[Callable[[], pl.DataFrame]]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": None}

    @abstractmethod
    def _cells(self, wanted: ColumnRequest) -> Iterator[pl.DataFrame]:
        """The columns by their positions, and `LINE`, in at least one piece with no empty rows.

        A column comes as floats only with the decimal mark that `_plain` has for it.
        """

    def _name_late_columns(self) -> None:
        """Add the columns with no name whose first values are far down."""
        columns = self._layout.columns
        if not (unnamed := set(range(self._layout.width)).difference(columns.values())):
            return
        filled = pl.col(map(str, unnamed)).str.contains(r"\S").any()
        found = pl.concat(piece.select(filled) for piece in self._cells(ColumnRequest()))
        late = [int(each.name) for each in found if each.any()]
        first = min([*late, *columns.values()], default=0)
        columns = {ROW_NAMES if at == first else f"V{at + 1}": at for at in late} | columns
        self._layout = replace(
            self._layout, columns=dict(sorted(columns.items(), key=itemgetter(1)))
        )
        self._at = {name: str(at) for name, at in self._layout.columns.items()}
        self.names = list(self._at)

    def _note(self, *notes: str) -> None:
        self.notes = tuple(dict.fromkeys((*self.notes, *notes)))

    def _note_footnotes(self, lines: Sequence[int]) -> None:
        if lines and self._options.footer is None:
            self._note(f"Left out as footnotes: {self._lines(lines)}.")

    def _pieces(
        self,
        columns: Sequence[str],
        as_text: Collection[str],
        compared: Sequence[str] = (),
        at_ends: Sequence[str] = (),
    ) -> Iterator[Columns]:
        """The rows of data, with these columns and those in which totals are sought."""
        kept, text, more, ends = (
            {self._at[name] for name in names} for names in (columns, as_text, compared, at_ends)
        )
        only = {*kept, *more, *self._label_places} if self._skips_columns else ()
        numeric = {self._at[name] for name in (*self._numeric, *self._rules)} - text
        numeric &= kept | more | ends
        for piece in self._cells(ColumnRequest(text, kept, only, ends)):
            piece = self._without_dividers(piece)
            if self._totals:
                piece = piece.filter(~pl.col(LINE).is_in(self._totals))
            cells = piece.to_dict()
            if texts := [
                cells[at] for at in cells if at in numeric and cells[at].dtype == pl.String
            ]:
                cells |= self._plain.converted(pl.DataFrame(texts), cells[LINE])
            yield cells

    def _frame(self, piece: Columns, columns: Sequence[str]) -> pl.DataFrame:
        return pl.DataFrame([piece[self._at[name]] for name in columns])

    def _without_dividers(self, piece: pl.DataFrame) -> pl.DataFrame:
        """The piece less any row that repeats the names or is ruled, as joined files have."""
        if piece.dtypes.count(pl.String()) < piece.width - 1:  # every row has a number
            return piece
        numeric = set(self._layout.numeric)
        if not (names := {str(at): n for n, at in self._layout.columns.items() if at in numeric}):
            return piece
        # Numbers below names that are numbers, such as years, could be data.
        repeated = [pl.col(at).str.strip_chars(" \ufeff") == name for at, name in names.items()]
        repeated.append(pl.lit(not all(map(is_number, names.values()))))
        ruled = (
            pl.exclude(LINE).cast(pl.String).fill_null("").str.contains(r"^ *([-=][-=+ ]{2,})?$")
        )
        rows = piece.filter(
            ~pl.col(next(iter(names))).str.contains(r"^-?\d[\d.,]*$").fill_null(False)
        )
        if not len(rows := rows.filter(pl.all_horizontal(repeated) | pl.all_horizontal(ruled))):
            return piece
        self._note("Rows that repeat the names, or are ruled lines, were left out.")
        return piece.filter(~pl.col(LINE).is_in(rows[LINE].to_list()))

    def survey(self, columns: Sequence[str], hold: Hold | None = None) -> None:
        if self._numeric and (self._totals is None or self._uncompared(columns)):
            self._find_totals(columns, hold)
        if self._unseen(columns) or (hold and not self._holds(columns)):
            for _ in self._surveyed(columns, hold):
                pass

    def _unseen(self, columns: Sequence[str]) -> list[str]:
        return [name for name in columns if name not in self._rules and name not in self._surveys]

    def _uncompared(self, columns: Sequence[str]) -> bool:
        """Whether one of these columns was left unparsed when the totals were sought."""
        skipped = set(self._numeric).difference(self._ledger.columns) if self._ledger else set()
        return any(name in skipped and name not in self._rules for name in columns)

    def _find_totals(self, columns: Sequence[str], hold: Hold | None) -> None:
        """Survey the columns in the same pass, which stands if no row is to be left out."""
        if (ledger := self._screened(columns, hold)) is None:
            self._held = None if hold else self._held
            ledger = self._new_ledger(self._numeric)
            for piece in self._surveyed(columns, hold, self._numeric):
                self._enter(ledger, piece)
            ledger.close()
        totals = ledger.summaries()
        if totals and self._totals is not None:  # it is too late to leave rows out
            raise BetahatError(
                f"In {shown(self.path)}, {self._lines(totals[:1])} is a total or another summary, "
                "which the columns that were read first did not show. Remove it. If every row is "
                "data, give " + option("totals", "keep") + "."
            )
        self._totals, self._ledger = totals, ledger
        if gone := set(self._totals):  # those rows must have no say in a column's type
            self._note(f"Left out as totals or other summaries: {self._lines(self._totals)}.")
            self._plain.forget(gone)
            self._surveys, self._held = {}, None

    def _screened(self, columns: Sequence[str], hold: Hold | None) -> SummaryRowFinder | None:
        """The ledger of a long file's few columns, or None if all of them must be compared.

        The other columns are compared in the first piece and the last, where a table's totals and
        its first and last subtotals lie.
        """
        every, labels = self._numeric, self._label_places
        few = [name for name in every if name in columns or self._at[name] in labels] or every[:1]
        if not self._skips_columns or few == every:
            return None
        ledger, ends = self._new_ledger(few), self._new_ledger(every)
        # Which other pieces come with every column depends on the threads, so they have no say.
        for place, piece in enumerate(self._surveyed(columns, hold, few, at_ends=every)):
            self._enter(ledger, piece)
            if not place:
                self._enter(ends, piece)
            if ledger.alerted or ends.alerted:
                return None
        if place:
            self._enter(ends, piece)
        ledger.close()
        ends.close()
        return None if ledger.alerted or ends.alerted else ledger

    def _new_ledger(self, columns: Sequence[str]) -> SummaryRowFinder:
        return SummaryRowFinder(columns, self._options, shown(self.path), self.unit)

    def _enter(self, ledger: SummaryRowFinder, piece: Columns) -> None:
        numbers = [self._amounts(piece[self._at[name]]) for name in ledger.columns]
        labels = (piece[at] for at in self._label_places)
        ledger.add(piece[LINE], numbers, [each for each in labels if each.dtype == pl.String])

    def _surveyed(
        self,
        columns: Sequence[str],
        hold: Hold | None,
        compared: Sequence[str] = (),
        at_ends: Sequence[str] = (),
    ) -> Iterator[Columns]:
        """The pieces. Once all have passed, these columns have been surveyed and are held."""
        surveys = {name: CellSurvey(shown(self.path), self.unit) for name in self._unseen(columns)}
        as_text, held = [name for name, rule in self._rules.items() if not rule.numeric], []
        for piece in self._pieces(columns, as_text, compared, at_ends):
            for name, survey in surveys.items():
                self._add(survey, piece[self._at[name]], piece[LINE])
            yield piece
            if hold and (fetch := hold(self._frame(piece, columns))):
                held.append(fetch)
            else:
                hold = None
        self._surveys |= surveys
        self._held = (set(columns), held) if hold else self._held

    def _lines(self, lines: Sequence[int]) -> str:
        return f"{self.unit}{'s' * (len(lines) > 1)} {listing(map(str, lines), quote='')}"

    def _add(self, survey: CellSurvey, cells: pl.Series, lines: pl.Series) -> None:
        if cells.dtype == pl.String:
            survey.add_text(cells, lines, self._options)
        else:
            survey.add_numbers(cells, *self._plain.example(cells, lines))

    def _amounts(self, column: pl.Series) -> pl.Series:
        """A numeric column, read well enough to be summed before its rule is known."""
        if column.dtype == pl.String:
            marks = self._plain.marks
            usual = "," if "," in marks or (self._sep == ";" and "." not in marks) else "."
            column = amounts(column, self._options.decimal or ("." if self._sep == "," else usual))
        return self._options.without_codes(column)

    @property
    def _label_places(self) -> list[str]:
        """The columns in which a row may be called a total: the first, and the first of words."""
        places = [*list(self._layout.columns.values())[:2], *self._layout.words[:_LABEL_COLUMNS]]
        return list(map(str, sorted(set(places))))

    def _marks_shown(self) -> set[str]:
        surveyed = filter(None, map(self._surveys.get, self._numeric))
        return {mark for survey in surveyed if (mark := survey.mark)}

    def _holds(self, columns: Sequence[str]) -> bool:
        return self._held is not None and all(name in self._held[0] for name in columns)

    @classmethod
    def settle(cls, parts: Sequence[DataFile], columns: Sequence[str]) -> None:
        grids = [part for part in parts if isinstance(part, Grid)]
        if not (names := [n for n in columns if any(n not in grid._rules for grid in grids)]):
            return
        options = grids[0]._options
        if (last := grids[-1]._ledger) and len(grids) > 1:
            for grid in grids[:-1] if last.alerted else ():
                if grid._uncompared(grid._numeric):
                    grid.survey(grid._numeric)
            last.check_last_row([each._ledger for each in grids[:-1] if each._ledger])
        if not options.decimal and any(g._surveys[n].lacks_mark for g in grids for n in names):
            for grid in grids:
                grid.survey(grid._numeric)
        marks = [grid._marks_shown() for grid in grids]
        anywhere = set().union(*marks)
        notations = [
            Notation(options.decimal)
            if options.decimal
            else choose_notation(own or anywhere, grid._sep)
            for grid, own in zip(grids, marks, strict=True)
        ]
        for name in names:
            _check_units(name, grids)
            rules = decide(name, [grid._surveys[name] for grid in grids], notations, options)
            for grid, rule in zip(grids, rules, strict=True):
                grid._rules[name] = rule
                if grid._surveys[name].parsed and not rule.numeric:
                    grid._held = None

    def parts(self, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        pieces = self._settled(columns)
        for name in columns:
            if self._rules[name].kind == "mixed":
                self._surveys[name].refuse_strays(name)
        for piece in pieces:
            yield self._converted(piece, columns)

    def whole(self, columns: Sequence[str]) -> pl.DataFrame:
        pieces = self._settled(columns, keep_in_memory)
        runs = (pl.concat(alike) for _, alike in groupby(pieces, attrgetter("schema")))
        table = pl.concat([self._converted(run, columns) for run in runs])
        self._held = None
        return table

    def _settled(self, columns: Sequence[str], hold: Hold | None = None) -> Iterator[pl.DataFrame]:
        """Decide how to read these columns, and give the pieces that have them."""
        self.survey(columns, hold)
        self.settle([self], columns)
        self._note(*(note for name in columns for note in self._rules[name].notes))
        self._note(*filter(None, map(self._remarks.get, columns)))
        if self._held and self._holds(columns):
            return (fetch() for fetch in self._held[1])
        as_text = [name for name in columns if not self._is_number(name)]
        return (self._frame(piece, columns) for piece in self._pieces(columns, as_text))

    def _converted(self, piece: pl.DataFrame, columns: Sequence[str]) -> pl.DataFrame:
        return pl.DataFrame(
            {n: self._rules[n].convert(piece[self._at[n]], self._options) for n in columns}
        )

    def with_labels(self, labels: Labelling) -> Grid:
        read = {name for name, rule in self._rules.items() if rule.kind == "text"}
        if not (names := set(self.names).intersection(labels) - read):
            return self
        twin = copy.copy(self)
        twin._surveys, twin._held = dict(self._surveys), None
        twin._rules = self._rules | {
            name: Rule("text", (GAPS if self._is_number(name) else MISSING) - set(labels[name]))
            for name in names
        }
        return twin

    def is_respelled(self, name: str) -> bool:
        shapes = self._surveys[name].shapes.values() if self._is_number(name) else ()
        cells = (shape.first.text for shape in shapes)
        return not all(cell in GAPS or cell.removeprefix("-").isdigit() for cell in cells)

    def spellings(self, name: str) -> Iterator[pl.DataFrame]:
        for piece in self._pieces([name], [name]):
            text = piece[self._at[name]].unique().str.strip_chars()
            value = self._rules[name].convert(text, self._options).cast(pl.Float64)
            yield pl.DataFrame({"text": text, "value": value})

    def _is_number(self, name: str) -> bool:
        return name in self._rules and self._rules[name].numeric


def _check_units(name: str, grids: Sequence[Grid]) -> None:
    """The parts of a table that have a row of units must give a column the same one."""
    units = {grid._layout.units.get(grid._layout.columns[name]): grid.path for grid in grids}
    if len(given := [f"{unit} in {shown(path)}" for unit, path in units.items() if unit]) > 1:
        raise BetahatError(f"`{name}` is in {given[0]}, but in {given[1]}. Use one unit.")
