"""The shape that every result shares: a table, notes, plain data, and printing."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import polars as pl
from scipy import special

from betahat import wording
from betahat.arrays import Array
from betahat.display import Document, Section, html, text
from betahat.errors import check_fraction
from betahat.notes import Note, as_typed

ESTIMATE_COLUMNS = ("estimate", "std_error", "statistic", "p_value", "conf_low", "conf_high")
_MOST_PRINTED_ROWS = 60


class Result:
    """What every function returns. Subclasses are frozen dataclasses, with `repr=False`.

    Attributes:
        table: The numbers, as a Polars DataFrame.
        notes: Sentences on anything that needs a look.
    """

    table: pl.DataFrame
    notes: tuple[Note, ...]

    def sections(self) -> Iterator[Section]:
        """The paragraphs and tables that print above the notes."""
        yield self.table

    def typed_sections(self) -> Iterator[Section]:
        """The sections for the command line. Override it if a table's cells mention code."""
        return self.sections()

    def document(self, most_rows: int | None = None, *, typed: bool = False) -> Document:
        """All that it shows, for any format; if `typed`, with advice for the command line."""
        if not typed:
            return Document.of(self.sections(), self.notes, most_rows)
        sections = (as_typed(s) if isinstance(s, str) else s for s in self.typed_sections())
        return Document.of(sections, map(as_typed, self.notes), most_rows)

    @property
    def input_files(self) -> Sequence[str]:
        """The data files that it is known to come from, which no output may replace."""
        return ()

    def _values(self) -> dict[str, Any]:
        """What `to_dict` holds besides the table and notes: the fields not marked `repr=False`."""
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return {field.name: getattr(self, field.name) for field in fields if field.repr}

    def to_dict(self) -> dict[str, Any]:
        """The result in plain JSON types. A table is a list of rows, and NaN is None."""
        values = self._values() | {"table": self.table, "notes": self.notes}
        return {name: plain(value) for name, value in values.items()}

    def to_pandas(self) -> Any:
        """The table as a pandas DataFrame. PyArrow is not needed.

        Its index counts from 0, whatever the data's was. To put a column beside your own rows,
        assign its `.to_numpy()`, or pandas will match the two by their labels.
        """
        import pandas

        return pandas.DataFrame({column.name: column.to_numpy() for column in self.table})

    def __repr__(self) -> str:
        return text.write(self.document(_MOST_PRINTED_ROWS))

    def _repr_html_(self) -> str:
        return html.fragment(self.document(_MOST_PRINTED_ROWS))


@dataclass(frozen=True, eq=False, repr=False)
class Titled(Result):
    """A result that is a table under a heading."""

    title: str
    table: pl.DataFrame
    notes: tuple[Note, ...]

    @property
    def subheading(self) -> str:
        """The title's lines after the first."""
        return self.title.partition("\n")[2]

    def sections(self) -> Iterator[Section]:
        yield self.title
        yield self.table


@dataclass(frozen=True, eq=False, repr=False)
class Test(Result):
    """An F test or, where `df_denom` is infinite, a chi-squared test.

    Attributes:
        estimates: What was tested, as an estimate table. Without it, `table` is the test's row.
    """

    __test__ = False  # pytest would otherwise collect this class from users' test modules

    title: str
    statistic: float
    df: float
    df_denom: float
    p_value: float
    notes: tuple[Note, ...] = ()
    estimates: pl.DataFrame | None = dataclasses.field(default=None, repr=False)

    @cached_property
    def table(self) -> pl.DataFrame:  # type: ignore[override]
        if self.estimates is not None:
            return self.estimates
        names = ("statistic", "df", "df_denom", "p_value")
        return pl.DataFrame({name: [float(getattr(self, name))] for name in names})

    @property
    def summary(self) -> str:
        """The test in one line."""
        chi_squared = math.isinf(self.df_denom)
        dfs = [self.df] if chi_squared else [self.df, self.df_denom]
        statistic = f"{self.statistic:.2f}" if 1 <= self.statistic < 1e10 else None
        return (
            f"{'Chi-squared' if chi_squared else 'F'} = "
            f"{statistic or wording.number(self.statistic, 3)} "
            f"on {' and '.join(map(wording.amount, dfs))} df, {wording.p_clause(self.p_value)}"
        )

    def sections(self) -> Iterator[Section]:
        yield f"{self.title}\n{self.summary}"
        if self.estimates is not None:
            yield self.estimates


def f_tail(statistic: Any, df: Any, df_denom: Any) -> Any:
    """P(F > statistic). With infinite `df_denom`, df·F is chi-squared."""
    chi_squared = special.chdtrc(df, np.multiply(df, statistic))
    return np.where(np.isinf(df_denom), chi_squared, special.fdtrc(df, df_denom, statistic))[()]


def f_quantile(level: float, df: Any, df_denom: Any) -> Any:
    """The value that F stays below with this probability. `df_denom` may be infinite."""
    chi_squared = special.chdtri(df, 1 - level) / df
    return np.where(np.isinf(df_denom), chi_squared, special.fdtri(df, df_denom, level))[()]


def f_test(title: str, statistic: float, df: int, df_denom: float, **rest: Any) -> Test:
    """The `Test` of an F statistic, which is reported as chi-squared if `df_denom` is infinite."""
    shown = statistic * df if math.isinf(df_denom) else statistic
    return Test(title, float(shown), df, df_denom, float(f_tail(statistic, df, df_denom)), **rest)


def t_quantile(level: float, df: float | Array) -> Any:
    """The multiple of a standard error that makes a two-sided interval."""
    return -special.stdtrit(df, (1 - check_fraction("level", level)) / 2)


def estimate_table(
    terms: Sequence[str], estimate: Array, std_error: Array, df: float | Array, level: float = 0.95
) -> pl.DataFrame:
    """Estimates with their t tests against zero and their confidence intervals."""
    with np.errstate(divide="ignore", invalid="ignore"):
        statistic = estimate / std_error
    margin = t_quantile(level, df) * std_error
    p_value = 2 * special.stdtr(df, -np.abs(statistic))
    columns = (estimate, std_error, statistic, p_value, estimate - margin, estimate + margin)
    # On a small fit, converting six arrays one by one would take a fifth of the whole time.
    cells, rows = pl.Series(np.concatenate(columns)), len(terms)
    named = [cells.slice(k * rows, rows).alias(name) for k, name in enumerate(ESTIMATE_COLUMNS)]
    return _term_column(tuple(terms)).hstack(named)


@lru_cache(maxsize=16)
def _term_column(terms: tuple[str, ...]) -> pl.DataFrame:
    return pl.Series("term", terms, pl.String).to_frame()


def plain(value: Any) -> Any:
    """`value` in the types of JSON, which has no NaN or infinity: those become None."""
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, Result):
        return value.to_dict()
    if isinstance(value, pl.DataFrame):
        return plain(value.to_dicts())
    if isinstance(value, Mapping):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, (list, tuple, pl.Series)):
        return [plain(item) for item in value]
    return str(value)
