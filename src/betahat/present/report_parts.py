"""What a report says: results turned into the plain text that its template lays out."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import polars as pl

from betahat import display
from betahat.diagnostics.check import MINOR, OK, PROBLEM, UNTESTED, Checks
from betahat.diagnostics.vif import Inflation
from betahat.inference.anova import Anova
from betahat.inference.marginal.axes import in_words
from betahat.model.fit import Fit
from betahat.model.instrumental.iv import WEAK, IVFit
from betahat.present.embedding import Image
from betahat.questions.explain import Explanation
from betahat.questions.optimizing.optimize import Optimum
from betahat.questions.phrasing import explained, figures
from betahat.questions.what_if import WhatIf
from betahat.wording import amount, counted, listing, number, p_clause, percent

# More rows than anyone reads, in a table and for one of its terms.
MOST_ROWS, _MOST_LEVELS = 200, 20
_HEADINGS = {
    "term": "Term",
    "estimate": "Estimate",
    "std_error": "Std. error",
    "p_value": "p-value",
    "sum_sq": "Sum of squares",
    "df_denom": "Error df",
    "vif": "VIF",
    "widening": "Widening",
}
_CHECKS = {
    "reset": ("Is the shape right?", "RESET F"),
    "breusch_pagan": ("Is the spread of the errors even?", "Breusch–Pagan statistic"),
    "durbin_watson": ("Are neighbouring rows independent?", "Durbin–Watson statistic"),
    "shapiro_wilk": ("Are the errors close to normal?", "Shapiro–Wilk W"),
    "outliers": ("Is every row near its fitted value?", "Largest studentised residual"),
    "influence": ("Do the estimates hold without any one row?", "Largest Cook's distance"),
    "collinearity": ("Can the predictors be told apart?", "Largest VIF of a separate term"),
}


class Table(NamedTuple):
    """Rows of text, each led by its name."""

    title: str
    caption: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()


class Picture(NamedTuple):
    title: str
    caption: str
    image: Image


class Findings(NamedTuple):
    overall: Sequence[str]
    topics: Mapping[str, Sequence[str]]
    cautions: Sequence[str]
    notes: Sequence[str]


class Answer(NamedTuple):
    """The figure to remember, a line to go beneath it, and the whole in a sentence."""

    figure: str
    detail: str
    sentence: str


class Question(NamedTuple):
    """A what-if or an optimum."""

    title: str
    answer: Answer | None
    table: Table | None
    notes: Sequence[str]
    picture: Picture | None = None


class Verdict(NamedTuple):
    question: str
    evidence: str
    verdict: str
    advice: str = ""


def _typeset(text: str) -> str:
    """A number with a true minus sign, or a dash where there is none."""
    return "–" if text == "NaN" else re.sub("^-", "−", text)


def _sentences(lines: str) -> str:
    return lines.replace("\n", ". ") + "."


def _cells(column: pl.Series) -> list[str]:
    cells = display.cells(column)
    if column.name in ("sum_sq", "vif", "widening"):
        cells = ["" if value is None else number(value, 3) for value in column]
    return list(map(_typeset, cells)) if column.dtype.is_numeric() else cells


def _estimates(table: pl.DataFrame) -> dict[str, list[str]]:
    """Each row's estimate, error and interval, to the precision that the interval deserves."""
    columns: dict[str, list[str]] = {"estimate": [], "std_error": [], "conf_low": []}
    for row in table.select("estimate", "conf_low", "conf_high", "std_error").rows():
        estimate, low, high, std_error = map(_typeset, figures(row, row[:3]))
        columns["estimate"].append(estimate)
        columns["std_error"].append(std_error)
        columns["conf_low"].append(low if math.isnan(row[1]) else f"{low} to {high}")
    return columns


def _table(
    title: str,
    caption: str,
    table: pl.DataFrame,
    notes: Sequence[str] = (),
    level: float = 0.95,
    **headings: str,
) -> Table:
    """A result's table under plain headings, with an interval as one column."""
    if table.height > MOST_ROWS:
        notes = (*notes, f"These are the first {MOST_ROWS} of {table.height:,} rows.")
        table = table.head(MOST_ROWS)
    columns = {column.name: _cells(column) for column in table}
    if "conf_low" in columns:
        columns |= _estimates(table)
        del columns["conf_high"]
    names = _HEADINGS | {"conf_low": f"{percent(level)} interval"} | headings
    rows = list(zip(*columns.values(), strict=True))
    return Table(title, caption, [names.get(name, name) for name in columns], rows, notes)


def title(fit: Fit, names: Sequence[str]) -> str:
    response = fit.design.response or "the response"
    if not names:
        return f"The average of {response}"
    others = listing(names, quote="") if len(names) <= 4 else f"{len(names):,} predictors"
    return f"The association of {response} with {others}"


def facts(fit: Fit, verdicts: Sequence[Verdict]) -> Iterator[tuple[str, str]]:
    """The figures under the title. Those that a kind of fit would make misleading are left out."""
    yield "Rows used", f"{fit.n:,}"
    if fit.model in ("lm", "summary") and fit.constant is not None and fit.df_model and fit.r2 >= 0:
        yield "Variation explained", explained(fit.r2)
    if fit.df_model and fit.f_test.p_value >= 0:
        yield "Overall test", p_clause(fit.f_test.p_value)
    if verdicts:
        problems = sum(each.verdict == PROBLEM for each in verdicts)
        yield "Checks", counted(problems, "problem") if problems else "No problems"


def findings(fit: Fit, said: Explanation, verdicts: Sequence[Verdict]) -> Findings:
    """The sentences by topic, with whatever should make a reader doubt them ahead of the rest."""
    topics: dict[str, list[str]] = {}
    for topic, sentence in zip(said.topics, said.sentences, strict=True):
        topics.setdefault(topic, []).append(sentence)
    overall = [] if "overall" in fit.design.predictors else topics.pop("overall", [])
    cautions = [note for note in fit.caveats if note not in _reading_notes(fit)]
    if failed := [each.question for each in verdicts if each.verdict == PROBLEM]:
        questions = listing((f"“{question}”" for question in failed), quote="")
        cautions.append(
            f"The model fails {counted(len(failed), 'check')}, so the numbers below may mislead. "
            f"Under Checks, see {questions}"
        )
    return Findings(overall, topics, cautions, [n for n in said.notes if n not in fit.notes])


def _reading_notes(fit: Fit) -> list[str]:
    """How the file was read, which belongs with the method unless rows may have been lost."""
    source = fit.rows.source if fit.rows else None
    return [note for note in source.notes if note not in source.cautions] if source else []


def _interval(estimate: float, low: float, high: float, level: float) -> tuple[str, str]:
    values = [estimate, low, high]
    figure, start, end = map(_typeset, figures(values, values))
    return figure, "" if math.isnan(low) else f"{percent(level)} interval {start} to {end}"


def change(result: WhatIf) -> Question:
    what, _, setting = result.title.partition("\n")
    setting = _sentences(setting)
    heading, table = result.change, result.table
    subject = what.removesuffix(f": {result.change}")
    if table.height > 1 or result.by or math.isnan(table["estimate"][0]):
        table = table.select("estimate", "conf_low", "conf_high", "std_error", "p_value")
        table = table.insert_column(0, pl.Series("term", result.labels))
        groups = _table(subject, setting, table, level=result.level, term="Where")
        return Question(heading, None, groups, result.notes)
    estimate, low, high = table.select("estimate", "conf_low", "conf_high").row(0)
    figure, interval = _interval(estimate, low, high, result.level)
    figure = "+" * (estimate > 0) + figure
    sentence = f"{subject}: {figure}{f' ({interval})' * bool(interval)}."
    answer = Answer(figure, "; ".join(filter(None, [subject, interval])), sentence)
    return Question(heading, answer, None, (setting, *result.notes))


def optimum(result: Optimum, picture: Picture | None) -> Question:
    heading = f"For the {'lowest' if result.minimize else 'highest'} {result.objective}"
    heading += "" if result.total is None else f", with {result.total:,.15g} to split"
    value, interval = _interval(result.value, *result.interval, result.level)
    amounts = (f"{name} {_typeset(amount(each, 3))}" for name, each in result.allocation.items())
    detail = "; ".join(filter(None, [f"Expected {result.objective} {value}", interval]))
    answer = Answer(listing(amounts, quote="", most=4), detail, result.sentence)
    headings, rows = ["Variable", "Amount"], []
    for name, each in result.allocation.items():
        share = [f"{each / result.total:.1%}"] if result.total else []
        rows.append([name, _typeset(amount(each)), *share])
    caption = "The interval above takes these amounts as given; they are themselves estimates."
    table = Table("The amounts", caption, headings + ["Share"] * bool(result.total), rows)
    return Question(heading, answer, table, result.notes, picture)


def coefficients(fit: Fit) -> Table:
    wide = [term for term in fit.design.terms if len(term.columns) > _MOST_LEVELS]
    hidden = [place for term in wide for place in term.columns[_MOST_LEVELS:]]
    table = fit.table.filter(~pl.int_range(pl.len()).is_in(hidden))
    notes = [
        f"Only {_MOST_LEVELS} of the {len(term.columns):,} coefficients of `{term.name}` are shown."
        for term in wide
    ]
    notes += [note for note in fit.notes if note not in fit.caveats]
    columns = ("term", "estimate", "conf_low", "conf_high", "std_error", "statistic", "p_value")
    caption = "Each is the association of one column of the model with the others held fixed."
    return _table("Coefficients", caption, table[columns], notes, fit.level, statistic="t")


def tests(result: Anova) -> Table:
    table = result.table.drop("mean_sq")
    if table["sum_sq"].is_null().all():
        table = table.drop("sum_sq").drop_nulls("statistic")
    return _table(
        "Tests of whole terms", _sentences(result.title), table, result.notes, statistic="F"
    )


def overlap(result: Inflation) -> Table:
    caption = (
        "Widening is how many times wider a term's intervals are than if it were unrelated to the "
        "other terms."
    )
    return _table("Overlap among the terms", caption, result.table, result.notes)


def _spread(low: float, mean: float, high: float, sd: float) -> list[str]:
    """Enough digits to tell the values apart, however far from zero they lie."""
    size = max(abs(low), abs(high))
    digits = 3 + (max(math.floor(math.log10(size / sd)), 0) if size > 0 and sd > 0 else 0)
    return [amount(low, digits + 1), amount(mean, digits), amount(high, digits + 1), amount(sd, 3)]


def ranges(fit: Fit) -> Table | None:
    """Where the numeric predictors lie."""
    rows = []
    for name, (low, high, mean, sd) in list(fit.support.extents.items())[:MOST_ROWS]:
        if fit.design.kinds[name] == "date":
            middle = round(mean) if low.is_integer() and high.is_integer() else mean
            cells = [
                *(in_words(day, "date") for day in (low, middle, high)),
                f"{amount(sd, 3)} days",
            ]
        else:
            cells = [_typeset(text) for text in _spread(low, mean, high, sd)]
        rows.append([name, *cells])
    caption = "Beyond these ranges, the model's answers rest on its form and not on evidence."
    headings = ["Predictor", "Lowest", "Mean", "Highest", "Std. deviation"]
    return Table("What the data cover", caption, headings, rows) if rows else None


def verdicts(result: Checks) -> Iterator[Verdict]:
    for row in result.table.iter_rows(named=True):
        question, statistic = _CHECKS.get(row["check"], (row["check"], "Statistic"))
        evidence = []
        if row["statistic"] is not None:
            evidence.append(f"{statistic} {_typeset(number(row['statistic'], 3))}")
        if row["p_value"] is not None:
            evidence.append(p_clause(row["p_value"]))
        yield Verdict(question, ", ".join(evidence), row["verdict"], row["advice"])


def instrument_verdicts(fit: IVFit) -> Iterator[Verdict]:
    strength, agreement = fit.diagnostics["weak_instruments"], fit.diagnostics["sargan"]
    questions = ("Are the instruments strong?", "Do the instruments agree with one another?")
    if strength.statistic >= WEAK:
        yield Verdict(questions[0], strength.summary, OK)
    elif strength.statistic >= 0:
        advice = f"A first-stage F below {WEAK:g} leaves the estimates and intervals unreliable."
        yield Verdict(questions[0], strength.summary, PROBLEM, advice)
    else:
        yield Verdict(questions[0], "", UNTESTED, "The data allow no test of them.")
    if not agreement.p_value >= 0:
        yield Verdict(questions[1], "", UNTESTED, "That takes more instruments than are needed.")
    elif agreement.p_value >= 0.05:
        yield Verdict(questions[1], agreement.summary, OK)
    else:
        advice = "They imply different effects, so at least one may be invalid."
        verdict = PROBLEM if agreement.p_value < 0.01 else MINOR
        yield Verdict(questions[1], agreement.summary, verdict, advice)


def method(fit: Fit) -> dict[str, list[str]]:
    """Enough to fit the model again, in the words of its printed summary."""
    head, _, *foot = (part.split("\n") if isinstance(part, str) else [] for part in fit.sections())
    formula, *how = head
    # The folders stay out: they say nothing to a reader, and may say too much.
    files = [Path(file).name for file in fit.rows.source.files] if fit.rows else []
    parts = {
        "Formula": [formula],
        "Data": [listing(files, quote="", most=4), *_reading_notes(fit)] if files else [],
        "Estimation": how,
        "Fit": [line for lines in foot for line in lines],
        "Intervals": [
            f"If the model is right, {percent(fit.level)} of intervals made this way hold the true "
            "value. They allow for chance, and not for a wrong model or unrepresentative data."
        ],
    }
    return {label: lines for label, lines in parts.items() if lines}
