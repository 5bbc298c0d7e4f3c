"""A report's tables, as text under plain headings."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import polars as pl

from betahat.diagnostics.vif import Inflation
from betahat.display.table import Entry, cells
from betahat.fit.fit import Fit
from betahat.inference.anova import Anova
from betahat.inference.marginal.axes import in_words
from betahat.present.page.blocks import Exhibit
from betahat.questions.explaining.explain import Explanation
from betahat.questions.outcome import Outcome
from betahat.questions.phrasing import figures, ratio_figures
from betahat.questions.vocabulary import Vocabulary
from betahat.wording import amount, number, percent

# More rows than anyone reads, in a table and for one of its terms.
_MOST_ROWS, _MOST_LEVELS = 200, 20
_HEADINGS = {
    "term": "Term",
    "estimate": "Estimate",
    "std_error": "Std. error",
    "p_value": "p-value",
    "sum_sq": "Sum of squares",
    "df_denom": "Error df",
    "ratio": "Ratio",
    "vif": "VIF",
    "widening": "Widening",
}


def sentences(lines: str) -> str:
    """The lines of a result's title, as a caption."""
    return lines.replace("\n", ". ") + "."


def _cells(column: pl.Series) -> list[Entry]:
    if column.name in ("sum_sq", "vif", "widening"):
        return [Entry() if x is None else Entry.of(number(x, 3), x) for x in column]
    entry = Entry.of_p_value if column.name == "p_value" else Entry.of
    return [entry(cell.text, *cell.numbers) if cell.numbers else cell for cell in cells(column)]


def _labelled(table: pl.DataFrame, vocabulary: Vocabulary) -> pl.DataFrame:
    return table.with_columns(term=pl.Series(map(vocabulary.label, table["term"]), dtype=pl.String))


def _estimates(table: pl.DataFrame) -> dict[str, list[Entry]]:
    """Each row's estimate, error and interval, to the precision that the interval deserves."""
    columns: dict[str, list[Entry]] = {"estimate": [], "std_error": [], "conf_low": []}
    errors = table.get_column("std_error", default=None)
    for row in table.select(
        "estimate", "conf_low", "conf_high", std_error=math.nan if errors is None else errors
    ).rows():
        estimate, low, high, std_error = figures(row, row[:3])
        columns["estimate"].append(Entry.of(estimate, row[0]))
        columns["std_error"].append(Entry.of(std_error, row[3]))
        columns["conf_low"].append(Entry.of(f"{low} to {high}", *row[1:3]))
    return {name: entries for name, entries in columns.items() if name in table.columns}


def tabulated(
    title: str,
    caption: str,
    table: pl.DataFrame,
    notes: Sequence[str] = (),
    level: float = 0.95,
    more: Mapping[str, list[Entry]] | None = None,
    **headings: str,
) -> Exhibit:
    """A result's table under plain headings, with an interval as one column, and `more` columns."""
    if table.height > _MOST_ROWS:
        notes = (*notes, f"These are the first {_MOST_ROWS} of {table.height:,} rows.")
        table = table.head(_MOST_ROWS)
    columns = {column.name: _cells(column) for column in table}
    if "conf_low" in columns:
        columns |= _estimates(table)
        del columns["conf_high"]
    columns |= {name: entries[:_MOST_ROWS] for name, entries in (more or {}).items()}
    names = _HEADINGS | {"conf_low": f"{percent(level)} interval"} | headings
    rows = list(zip(*columns.values(), strict=True))
    return Exhibit.of(title, caption, [names.get(name, name) for name in columns], rows, notes)


def in_units(outcome: Outcome) -> str:
    """The parentheses that give a column's unit."""
    unit = outcome.unit.removeprefix(" ×").strip()
    return f" ({unit})" * bool(unit)


def comparisons(said: Explanation, vocabulary: Vocabulary, *, held: bool) -> Exhibit | None:
    """Each predictor's comparisons in the response's own units, and as the model's ratios."""
    outcome, sizes = said.measure, [size for c in said.conclusions for size in c.sizes]
    if not sizes:
        return None
    table = pl.DataFrame(
        [
            (vocabulary.plain(s.subject.text), *outcome.told(s.effect), s.effect.p_value)
            for s in sizes
        ],
        ["term", "estimate", "conf_low", "conf_high", "p_value"],
        orient="row",
    )
    caption = f"The difference in {outcome.average}{in_units(outcome)}"
    caption += ", with the other predictors held fixed." if held else "."
    ratios = {}
    if name := next((size.ratio[0] for size in sizes if size.ratio), None):
        ratios[name.capitalize()] = [
            Entry.of("{} ({} to {})".format(*ratio_figures(s.ratio[1][:3])), *s.ratio[1][:3])
            if s.ratio
            else Entry()
            for s in sizes
        ]
    return tabulated(
        "How much", caption, table, (), said.level, ratios, term="", estimate="Difference"
    )


def _shown(fit: Fit, vocabulary: Vocabulary) -> tuple[pl.DataFrame, list[str]]:
    """The fit's table with only the first coefficients of a wide term, and notes that say so."""
    wide = [term for term in fit.design.terms if len(term.columns) > _MOST_LEVELS]
    hidden = [place - fit.listed.start for term in wide for place in term.columns[_MOST_LEVELS:]]
    table = fit.table.filter(~pl.int_range(pl.len()).is_in(hidden))
    notes = [
        f"Only {_MOST_LEVELS} of the {len(term.columns):,} coefficients of `{term.name}` are shown."
        for term in wide
    ]
    notes += [note.text for note in fit.notes if note not in fit.caveats]
    return _labelled(table, vocabulary), notes


def ratios(fit: Fit, vocabulary: Vocabulary) -> Exhibit | None:
    """The exponentiated coefficients, where those have a name."""
    table, notes = _shown(fit, vocabulary)
    table = table.slice(fit.design.formula.intercept - fit.listed.start)
    if not ((name := fit.ratio_name) and table.height):
        return None
    table = table.select("term", pl.col("estimate", "conf_low", "conf_high").exp(), "p_value")
    caption = (
        "Each is for one unit of its column, with the others held fixed. 1 means no association."
    )
    title = name.capitalize()
    return tabulated(f"{title}s", caption, table, notes, fit.level, estimate=title)


def coefficients(fit: Fit, vocabulary: Vocabulary) -> Exhibit:
    table, notes = _shown(fit, vocabulary)
    columns = ("term", "estimate", "conf_low", "conf_high", "std_error", "statistic", "p_value")
    caption = "Each is the association of one column of the model with the others held fixed."
    if fit.link.generalized and not fit.link.linear:
        caption += f" They are on the {fit.link.function} scale."
    letter = "z" if math.isinf(fit.covariance.df) else "t"
    return tabulated("Coefficients", caption, table[columns], notes, fit.level, statistic=letter)


def tests(result: Anova, vocabulary: Vocabulary) -> Exhibit:
    table = _labelled(result.table, vocabulary).drop("mean_sq")
    if table["sum_sq"].is_null().all():
        table = table.drop("sum_sq").drop_nulls("statistic")
    name = "Chi-squared" if math.inf in table.get_column("df_denom", default=()) else "F"
    table = table.drop("df_denom") if name != "F" else table
    return tabulated(
        "Tests of whole terms",
        sentences(result.title),
        table,
        [note.text for note in result.notes],
        statistic=name,
    )


def overlap(result: Inflation, vocabulary: Vocabulary) -> Exhibit:
    caption = (
        "Widening is how many times wider a term's intervals are than if it were unrelated to the "
        "other terms."
    )
    table, notes = _labelled(result.table, vocabulary), [note.text for note in result.notes]
    return tabulated("Overlap among the terms", caption, table, notes)


def _spread(low: float, mean: float, high: float, sd: float) -> list[str]:
    """Enough digits to tell the values apart, however far from zero they lie."""
    size = max(abs(low), abs(high))
    digits = 3 + (max(math.floor(math.log10(size / sd)), 0) if size > 0 and sd > 0 else 0)
    return [amount(low, digits + 1), amount(mean, digits), amount(high, digits + 1), amount(sd, 3)]


def ranges(fit: Fit, vocabulary: Vocabulary) -> Exhibit | None:
    """Where the numeric predictors lie."""
    rows = []
    for name, (low, high, mean, sd) in list(fit.support.extents.items())[:_MOST_ROWS]:
        if fit.design.kinds.get(name) == "date":
            middle = round(mean) if low.is_integer() and high.is_integer() else mean
            days = (in_words(day, "date") for day in (low, middle, high))
            entries = [*map(Entry, days), Entry(f"{amount(sd, 3)} days")]
        else:
            entries = list(map(Entry.of, _spread(low, mean, high, sd), (low, mean, high, sd)))
        rows.append([Entry(vocabulary.heading(name)), *entries])
    caption = "Beyond these ranges, the model's answers rest on its form and not on evidence."
    headings = ["Predictor", "Lowest", "Mean", "Highest", "Std. deviation"]
    return Exhibit.of("What the data cover", caption, headings, rows) if rows else None


def components(fit: Fit) -> Exhibit | None:
    """A mixed model's standard deviations and correlations."""
    if not (multilevel := fit.multilevel):
        return None
    rows = []
    for group, term, parameter, *values in multilevel.components.rows():
        what = "Correlation" if parameter == "correlation" else "Standard deviation"
        name = (
            f"{what} of {term}, between the groups of {group}" if term else f"{what} within groups"
        )
        rows.append([Entry(name), *(Entry.of(number(x, 3), x) for x in values)])
    headings = ["Component", "Estimate", "From", "To"][: len(rows[0])]
    caption = "How much each coefficient varies between groups, and the rows within them."
    return Exhibit.of("Variance components", caption, headings, rows)
