"""Several fits in one table, as papers print them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import polars as pl

from betahat import display
from betahat.data.source import as_names
from betahat.data.write import PathLike, check_not_input, write_text
from betahat.errors import BetahatError, check_choice, check_count, suggestion
from betahat.model.fit import Fit, check_fit
from betahat.present import markup
from betahat.present.markup import Cell, Row, Sheet
from betahat.results import Result
from betahat.wording import listing, number, p_value, percent

FORMATS = {".txt": "text", ".md": "markdown", ".html": "html", ".tex": "latex"}
_SHOWN = {
    "se": "Standard errors in parentheses.",
    "ci": "{} confidence intervals in brackets.",
    "t": "t statistics in parentheses.",
    "p": "p-values in parentheses.",
    "none": "",
}
_STATISTICS: dict[str, tuple[str, Callable[[float], str]]] = {
    "n": ("Observations", "{:,}".format),
    "r2": ("R²", "{:.3f}".format),
    "adj_r2": ("Adjusted R²", "{:.3f}".format),
    "sigma": ("Residual SD", lambda sigma: number(sigma, 3)),
    "loglik": ("Log-likelihood", "{:.1f}".format),
    "aic": ("AIC", "{:.1f}".format),
    "bic": ("BIC", "{:.1f}".format),
}
_STARS = (0.05, 0.01, 0.001)
_METHODS = {"lm": "OLS", "gls": "GLS", "iv": "2SLS", "summary": "from a summary"}
# Terms that were left out of the table get a row each, up to this many.
_MOST_UNLISTED = 8

# A column's parts, in any order: TV:radio and radio:TV share a row.
Key = frozenset[tuple[str, str]]


@dataclass(frozen=True, eq=False, repr=False)
class SideBySide(Result):
    """A table of models. `table` has the numbers: `model`, then an estimate table's columns."""

    title: ClassVar[str] = "Coefficients, model by model"

    names: tuple[str, ...]
    level: float
    statistics: pl.DataFrame
    table: pl.DataFrame
    notes: tuple[str, ...]
    sheet: Sheet = field(repr=False)
    inputs: tuple[str, ...] = field(repr=False)

    @property
    def labels(self) -> tuple[str, ...]:
        """A name for each row of `table`, which a plot of it uses."""
        return tuple(f"{term} in {model}" for term, model in self.table["term", "model"].rows())

    def to_text(self) -> str:
        """The table in columns of spaces."""
        below = display.as_text(["\n".join(self.sheet.footnotes)], ())
        return f"{markup.to_text(self.sheet)}\n\n{below}".rstrip()

    def to_markdown(self) -> str:
        """A pipe table."""
        return markup.to_markdown(self.sheet)

    def to_html(self) -> str:
        """A fragment of HTML."""
        return markup.to_html(self.sheet)

    def to_latex(self) -> str:
        """A `tabular`, which needs the booktabs package."""
        return markup.to_latex(self.sheet)

    def render(self, format: str = "text") -> str:
        """The table as "text", "markdown", "html" or "latex"."""
        return getattr(self, f"to_{check_choice('format', format, FORMATS.values())}")()

    def save(self, path: PathLike, format: str | None = None) -> None:
        """Write the table, by default in the format that the suffix names: .txt .md .html .tex."""
        if (format := format or FORMATS.get(Path(path).suffix.lower())) is None:
            raise BetahatError(f"Name the file with {listing(FORMATS, last='or', quote='')}.")
        check_not_input(path, self.inputs)
        start = '<!doctype html>\n<meta charset="utf-8">\n' * (format.lower() == "html")
        write_text(path, f"{start}{self.render(format)}\n")

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return self.to_html()


class _Coefficient(NamedTuple):
    """A column of one fit. Each of its `parts` is a variable and a mark: ("sex", "[male]")."""

    term: str
    parts: tuple[tuple[str, str], ...]
    values: Mapping[str, Any]

    @property
    def name(self) -> str:
        return self.values["term"]


def side_by_side(
    *fits: Fit,
    names: Sequence[str] | None = None,
    terms: str | Sequence[str] | None = None,
    labels: Mapping[str, str] | None = None,
    show: str = "se",
    stars: bool = False,
    statistics: str | Sequence[str] = ("n", "r2", "adj_r2", "sigma"),
    digits: int = 3,
    level: float | None = None,
) -> SideBySide:
    """A column for each fit and a row for each coefficient, each under its fit's own covariance.

    The result prints as text, and has `to_markdown`, `to_html`, `to_latex` and `save`.

    Args:
        fits: The fits.
        names: A heading for each. By default they are numbered.
        terms: The coefficients or whole terms to show, in order. The rest are marked as included.
        labels: What to call a coefficient, a variable or a response, by its name.
        show: What goes under each estimate: "se", "ci", "t", "p" or "none".
        stars: Mark p-values below 0.05, 0.01 and 0.001.
        statistics: The rows at the foot, from "n", "r2", "adj_r2", "sigma", "loglik", "aic", "bic".
        digits: The significant digits of a row's largest estimate.
        level: The intervals' confidence level; by default the first fit's.
    """
    if len(fits) == 1 and isinstance(fits[0], (list, tuple)):
        fits = tuple(fits[0])
    if not fits:
        raise BetahatError("Give the fits to set side by side: side_by_side(first, second).")
    for fit in fits:
        check_fit(fit, "side_by_side")
    headings = _headings(names, len(fits))
    show = check_choice("show", show, _SHOWN)
    stars = check_choice("stars", stars, (False, True))
    digits = min(check_count("digits", digits), 17)
    wanted = [check_choice("statistics", name, _STATISTICS) for name in as_names(statistics)]
    level = fits[0].level if level is None else level

    models = [_coefficients(fit, level) for fit in fits]
    every = _merged(models)
    shown = _chosen(models, every, as_names(terms))
    labels = _checked(labels, models, [fit.design.response for fit in fits])
    body = [
        row
        for key in shown
        for row in _rows(
            _label(every[key], labels), [m.get(key) for m in models], show, stars, digits
        )
    ]
    unlisted, also = _unlisted(models, every, shown, labels)
    measures = {name: [getattr(fit, name) for fit in fits] for name in wanted}
    responses = [Cell(labels.get(fit.design.response, fit.design.response)) for fit in fits]
    head = [[Cell(), *map(Cell, headings)], [Cell("Response"), *responses]]
    foot = [*unlisted, *_foot(fits, measures)]
    notes = (
        *also,
        *_notes(fits, headings, wanted, [[m[k] for k in shown if k in m] for m in models]),
    )
    legend = [_SHOWN[show].format(percent(level))]
    legend += [", ".join(f"{'*' * n} p < {p}" for n, p in enumerate(_STARS, 1)) + "."] * stars
    footnotes = filter(None, [" ".join(legend).strip(), *(note.replace("`", "") for note in notes)])
    numbers = [
        {"model": heading, **model[key].values, "term": every[key].name}
        for key in shown
        for heading, model in zip(headings, models, strict=True)
        if key in model
    ]
    return SideBySide(
        headings,
        level,
        pl.DataFrame({"model": headings} | measures),
        pl.DataFrame(numbers, {"model": pl.String, **fits[0].table.schema}),
        notes,
        Sheet([group for group in (head, body, foot) if group], tuple(footnotes)),
        tuple(file for fit in fits if fit.rows for file in fit.rows.source.files),
    )


def _headings(names: Sequence[str] | None, count: int) -> tuple[str, ...]:
    if names is None:
        return tuple(f"({place})" for place in range(1, count + 1))
    headings = as_names(names)
    if not len(set(headings)) == len(headings) == count:
        raise BetahatError(
            f"`names` must give one name to each fit, all different: {count} in all."
        )
    return headings


def _coefficients(fit: Fit, level: float) -> dict[Key, _Coefficient]:
    table = fit.table if level == fit.level else fit.coefficients.table(fit.design.names, level)
    owners = {place: term for term in fit.design.terms for place in term.columns}
    found = {}
    for place, values in enumerate(table.iter_rows(named=True)):
        name, term = values["term"], owners.get(place)
        parts = _parts(name, [node.label for node in term.variables] if term else [name])
        found[frozenset(parts)] = _Coefficient(term.name if term else name, parts, values)
    return found


def _parts(name: str, variables: Sequence[str]) -> tuple[tuple[str, str], ...]:
    """A column's name cut where each of its variables starts. A level may itself have a colon."""
    marks, rest = [], name.removeprefix(variables[0])
    for variable in variables[1:]:
        start = rest.find(f"]:{variable}") + 1 if rest.startswith("[") else 0
        marks.append(rest[:start])
        rest = rest[start + 1 + len(variable) :]
    return tuple(zip(variables, [*marks, rest], strict=True))


def _merged(models: Sequence[Mapping[Key, _Coefficient]]) -> dict[Key, _Coefficient]:
    """Every coefficient once: a term's together, and interactions after the main effects."""
    every: dict[Key, _Coefficient] = {}
    places: dict[frozenset[str], int] = {}
    for model in models:
        for key, coefficient in model.items():
            every.setdefault(key, coefficient)
            places.setdefault(_variables(key), len(places))

    def place(key: Key) -> tuple[bool, int, int]:
        return every[key].name != "Intercept", len(key), places[_variables(key)]

    return {key: every[key] for key in sorted(every, key=place)}


def _variables(key: Key) -> frozenset[str]:
    return frozenset(variable for variable, _ in key)


def _chosen(
    models: Sequence[Mapping[Key, _Coefficient]], every: Mapping[Key, Any], terms: Sequence[str]
) -> list[Key]:
    known: dict[str, list[Key]] = {}
    for model in models:
        for key, coefficient in model.items():
            known.setdefault(coefficient.term, []).append(key)
            known.setdefault(coefficient.name, []).append(key)
    for name in terms:
        if name not in known:
            raise BetahatError(f"None of the fits has a term `{name}`. {suggestion(name, known)}")
    return list(dict.fromkeys(key for name in terms for key in known[name]) or every)


def _checked(
    labels: Mapping[str, str] | None,
    models: Sequence[Mapping[Key, _Coefficient]],
    responses: Sequence[str],
) -> dict[str, str]:
    if labels is None:
        return {}
    if not isinstance(labels, Mapping):
        raise BetahatError('`labels` maps names to labels, such as {"TV": "TV budget"}.')
    known = dict.fromkeys(responses)
    for model in models:
        for key, coefficient in model.items():
            known |= dict.fromkeys([coefficient.name, coefficient.term, *sorted(_variables(key))])
    for name in labels:
        if name not in known:
            raise BetahatError(f"There is no `{name}` to label. {suggestion(str(name), known)}")
    return {name: str(label) for name, label in labels.items()}


def _label(coefficient: _Coefficient, labels: Mapping[str, str]) -> str:
    if coefficient.name in labels:
        return labels[coefficient.name]
    named = [
        labels.get(variable + mark)
        or (f"{labels[variable]} {mark}".rstrip() if variable in labels else None)
        for variable, mark in coefficient.parts
    ]
    if not any(named):
        return coefficient.name
    pairs = zip(named, coefficient.parts, strict=True)
    return " × ".join(label or "".join(part) for label, part in pairs)


def _rows(
    label: str, found: Sequence[_Coefficient | None], show: str, stars: bool, digits: int
) -> Iterator[Row]:
    """A coefficient's estimates, and the row beneath them."""
    spell = _speller([each.values for each in found if each], digits)
    above, below = [Cell(label)], [Cell()]
    for each in found:
        if each is None or math.isnan(each.values["estimate"]):
            above.append(Cell("aliased" if each else ""))
            below.append(Cell())
            continue
        values = each.values
        count = sum(values["p_value"] < threshold for threshold in _STARS) * stars
        above.append(Cell(spell(values["estimate"]), count, number=True))
        beneath = {
            "se": f"({spell(values['std_error'])})",
            "ci": f"[{spell(values['conf_low'])}, {spell(values['conf_high'])}]",
            "t": f"({values['statistic']:.2f})",
            "p": f"({p_value(values['p_value'])})",
        }
        below.append(Cell(beneath.get(show, ""), number=True))
    yield above
    if show != "none":
        yield below


def _speller(row: Sequence[Mapping[str, Any]], digits: int) -> Callable[[float], str]:
    """Decimals for a row: `digits` of its largest estimate, and one fewer of its least error.

    An error far below its estimate, as in a near-perfect fit, adds no more than three decimals.
    """

    def decimals(column: str, pick: Callable[..., float], wanted: int) -> list[int]:
        sizes = [abs(values[column]) for values in row if 0 < abs(values[column]) < math.inf]
        return [wanted - 1 - math.floor(math.log10(pick(sizes)))] if sizes else []

    least = max(decimals("estimate", max, digits), default=digits - 1)
    places = min(max([least, *decimals("std_error", min, max(digits - 1, 1))]), least + 3)

    def spell(value: float) -> str:
        if not math.isfinite(value):
            return number(value)
        if places > digits + 4 or abs(value) >= 1e10:
            return f"{value:.{digits - 1}e}"
        text = f"{value:.{max(places, 0)}f}"
        return text if float(text) or not value else number(value, 1)

    return spell


def _unlisted(
    models: Sequence[Mapping[Key, _Coefficient]],
    every: Mapping[Key, _Coefficient],
    shown: Sequence[Key],
    labels: Mapping[str, str],
) -> tuple[list[Row], list[str]]:
    """Rows that say which fits include the terms that are not shown, or a note if they are many."""
    listed = set(shown)
    terms = {_variables(key): each.term for key, each in every.items() if key not in listed}
    terms.pop(frozenset(["Intercept"]), None)
    if len(terms) > _MOST_UNLISTED:
        return [], [
            f"Included in one or more of the fits, but not shown: {listing(terms.values())}."
        ]
    partly = set(map(_variables, shown))
    hidden = [{_variables(key) for key in model if key not in listed} for model in models]
    rows: list[Row] = [
        [
            Cell(labels.get(name, name) + " (the rest)" * (term in partly)),
            *(Cell("yes" if term in each else "no") for each in hidden),
        ]
        for term, name in terms.items()
    ]
    return rows, []


def _foot(fits: Sequence[Fit], measures: Mapping[str, Sequence[float]]) -> Iterator[Row]:
    for name, values in measures.items():
        label, spell = _STATISTICS[name]
        cells = (Cell(spell(v), number=name != "n") if math.isfinite(v) else Cell() for v in values)
        yield [Cell(label), *cells]
    settings = {
        "Method": (
            ["WLS" if f.weights and f.model == "lm" else _METHODS[f.model] for f in fits],
            "OLS",
        ),
        "Weights": ([fit.weights.label if fit.weights else "" for fit in fits], ""),
        "Rows": ([fit.subset or "all" for fit in fits], "all"),
        "Standard errors": ([fit.covariance.name for fit in fits], "classical"),
    }
    for label, (texts, usual) in settings.items():
        if set(texts) != {usual}:
            yield [Cell(label), *map(Cell, texts)]


def _notes(
    fits: Sequence[Fit],
    headings: Sequence[str],
    statistics: Sequence[str],
    shown: Sequence[Sequence[_Coefficient]],
) -> Iterator[str]:
    """What a reader needs in order to compare the columns."""
    said: dict[str, list[str]] = {}
    for fit, heading, coefficients in zip(fits, headings, shown, strict=True):
        for text in _remarks(fit, coefficients, "r2" in statistics or "adj_r2" in statistics):
            said.setdefault(text, []).append(heading)
    for text, which in said.items():
        yield text if len(which) == len(fits) else f"{listing(which, quote='')} – {text}"
    if len({fit.n for fit in fits}) > 1:
        yield "The fits use different rows, which may itself move the estimates."
    kinds = {
        (fit.n, fit.subset, fit.design.response, getattr(fit, "reml", False) and fit.design.names)
        for fit in fits
    }
    if len(kinds) > 1 and {"loglik", "aic", "bic"} & set(statistics):
        yield "Likelihoods, AIC and BIC do not compare across rows, responses or REML formulas."


def _remarks(fit: Fit, shown: Sequence[_Coefficient], with_r2: bool) -> Iterator[str]:
    design, names = fit.design, {variable for each in shown for variable, _ in each.parts}
    references = {
        f"{node.label} = {design.levels[node.code].labels[0]}": None
        for term in design.terms
        for node, skip in zip(term.variables, term.skips, strict=True)
        if skip and node.label in names
    }
    if references:
        yield f"Levels are compared with {listing(references, quote='')}."
    if not fit.covariance.classical:
        yield f"Standard errors: {fit.covariance.description}."
    if with_r2 and fit.model == "gls":
        yield "R² is that of the whitened rows."
    if with_r2 and fit.constant is None:
        yield "R² is measured from zero, as there is no intercept."
    reading = fit.rows.source.notes if fit.rows else ()
    yield from (caveat for caveat in fit.caveats if caveat not in reading)
