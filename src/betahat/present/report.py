"""One self-contained page on a fit: findings, plots, tables, checks and the method."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import polars as pl

from betahat import __version__
from betahat.data.source import as_names
from betahat.data.write import PathLike, check_not_input, write_text
from betahat.diagnostics.check import check
from betahat.diagnostics.vif import vif
from betahat.display import Section
from betahat.errors import BetahatError
from betahat.formula.syntax import Node
from betahat.inference.anova import Anova, anova
from betahat.inference.marginal.axes import Predictors
from betahat.model.fit import Fit, check_fit
from betahat.model.instrumental.iv import IVFit
from betahat.present import report_parts as parts
from betahat.present.embedding import embedded
from betahat.present.plots import plot
from betahat.present.report_parts import Picture, Question, Verdict
from betahat.questions.explain import Explanation, explain, overall_sentences
from betahat.questions.optimizing.optimize import Optimum, optimize
from betahat.questions.what_if import WhatIf
from betahat.questions.what_if import what_if as ask_what_if
from betahat.results import Result
from betahat.wording import listing, printable, split_names

T = TypeVar("T")
Change = WhatIf | Mapping[str, Any]
Goal = Optimum | Mapping[str, Any]

# Past these, a page describes and draws the predictors with the strongest evidence.
MOST_DESCRIBED, MOST_DRAWN = 30, 6
_EQUATION = re.compile(r"\b([pF]) ([=<]) (?=\d)")


@dataclass(frozen=True, eq=False, repr=False)
class Report(Result):
    """A page that has been written. It serves as its own path, and `notes` say what it lacks.

    Attributes:
        table: The page's sections, in order: `section, anchor`.
        html: The whole page.
    """

    path: Path
    title: str
    table: pl.DataFrame
    notes: tuple[str, ...]
    html: str = field(repr=False)

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def sections(self) -> Iterator[Section]:
        yield f"Wrote {self.path}: {listing(self.table['section'].str.to_lowercase(), quote='')}."


def report(
    fit: Fit,
    path: PathLike,
    *,
    focus: str | Sequence[str] | None = None,
    title: str | None = None,
    subtitle: str | None = None,
    what_if: Change | Sequence[Change] | None = None,
    optimum: Goal | Sequence[Goal] | None = None,
) -> Report:
    """Write one HTML page that a client can read, with nothing outside it and no scripts.

    The findings lead, in sentences. Whatever this kind of fit cannot give, such as the checks of
    one that was loaded without its rows, is listed at the end with the reason.

    Args:
        fit: Any fit. Every part uses its covariance.
        path: The file, ending in .html. It is replaced only once the page is complete.
        focus: The predictors to describe and draw. The tables still have every term.
        title: The heading. By default it names the response and the predictors.
        subtitle: A line beneath it, for the client, the author or the date.
        what_if: A result of `what_if`, or amounts to add such as {"TV": 20}; or a list of either.
        optimum: A result of `optimize`, or its arguments such as {"over": ["TV", "radio"],
            "total": 100}; or a list of either.
    """
    check_fit(fit, "report")
    target = _target(path, fit)
    draft = _Draft(fit, as_names(focus))
    changes = _answers(
        "what_if", what_if, WhatIf, lambda add: ask_what_if(fit, add, level=fit.level)
    )
    optima = _answers("optimum", optimum, Optimum, lambda given: _optimum(fit, given))

    page = draft.page(changes, optima)
    heading = parts.title(fit, draft.focus or draft.predictors) if title is None else str(title)
    html = _render(title=heading, subtitle=subtitle, **page)
    write_text(target, html)
    anchors, sections = zip(*page["contents"].items(), strict=True)
    notes = (f"{what}: {why}" for what, reasons in page["left_out"].items() for why in reasons)
    table = pl.DataFrame({"section": sections, "anchor": anchors})
    return Report(target, heading, table, tuple(f"Left out. {note}" for note in notes), html)


def _target(path: PathLike, fit: Fit) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise BetahatError('`path` must name the file to write, such as "report.html".')
    check_not_input(path, fit.rows.source.files if fit.rows else ())
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise BetahatError(
            f"A report is a web page, so end `{os.fspath(path)}` with .html. "
            "For a PDF, print the page from a browser."
        )
    return Path(path).expanduser()


def _answers(name: str, given: object, kind: type[T], ask: Callable[[Any], T]) -> list[T]:
    """An option's results: each was either made already, or is made from a mapping."""
    items = [] if given is None else given if isinstance(given, (list, tuple)) else [given]
    for item in items:
        if not isinstance(item, (kind, Mapping)):
            example = '{"TV": 20}' if kind is WhatIf else '{"over": ["TV", "radio"], "total": 100}'
            raise BetahatError(
                f"`{name}` takes a result of `{'what_if' if kind is WhatIf else 'optimize'}` or a "
                f"mapping such as {example}, not a {type(item).__name__}."
            )
    return [item if isinstance(item, kind) else ask(item) for item in items]


def _optimum(fit: Fit, options: Mapping[str, Any]) -> Optimum:
    known = {"over", *(optimize.__kwdefaults__ or ())}
    if "over" not in options or not known.issuperset(options):
        raise BetahatError(f"`optimum` needs `over`, and takes only {listing(sorted(known))}.")
    return optimize(fit, **{"level": fit.level, **options})


class _Draft:
    """Gathers a page's parts, and the reason for each that this fit cannot give."""

    def __init__(self, fit: Fit, focus: Sequence[str]) -> None:
        self._fit, self._known = fit, Predictors(fit)
        self.focus = list(dict.fromkeys(map(self._known.resolve, focus)))
        self.predictors = self._behind(fit.design.formula.variables)
        self._left_out: dict[str, list[str]] = {}

    def _behind(self, variables: Iterable[Node]) -> list[str]:
        """The predictors that these variables of the formula are made from."""
        return list(dict.fromkeys(name for node in variables for name in self._known.of(node)))

    def _omit(self, what: str, why: str) -> None:
        self._left_out.setdefault(what, []).append(why)

    def _attempt(self, what: str, make: Callable[[], T], *, needs_rows: bool = False) -> T | None:
        if needs_rows and self._fit.rows is None:
            self._omit(what, "This fit has only its estimates, without the rows of the data.")
            return None
        try:
            return make()
        except BetahatError as error:
            self._omit(what, str(error))
            return None

    def page(self, changes: Sequence[WhatIf], optima: Sequence[Optimum]) -> dict[str, Any]:
        """The template's variables."""
        fit, terms = self._fit, self._fit.design.terms
        tests = self._attempt("Tests of terms", lambda: anova(fit)) if terms else None
        said = self._explanation(tests)
        verdicts, check_notes = self._checks()
        ranges = None if fit.model == "summary" else parts.ranges(fit)
        overlap = self._attempt("Overlap of terms", lambda: vif(fit)) if len(terms) > 1 else None
        page: dict[str, Any] = {
            "facts": list(parts.facts(fit, verdicts)),
            "findings": parts.findings(fit, said, verdicts),
            "changes": [parts.change(result) for result in changes],
            "optima": [self._optimum(result) for result in optima],
            "pictures": list(filter(None, self._pictures(tests))),
            "tables": list(
                filter(None, [parts.coefficients(fit), tests and parts.tests(tests), ranges])
            ),
            "checks": verdicts,
            "check_notes": check_notes,
            "residuals": self._residuals(),
            "overlap": overlap and parts.overlap(overlap),
            "method": parts.method(fit),
            "left_out": self._left_out,
        }
        sections = (
            ("findings", "Findings", True),
            ("what-if", "What if", changes),
            ("optimum", "Best choice", optima),
            ("plots", "Plots", page["pictures"]),
            ("tables", "Tables", True),
            ("checks", "Checks", verdicts or overlap or page["residuals"]),
            ("method", "Method", True),
            ("left-out", "Left out", self._left_out),
        )
        return page | {"contents": {anchor: name for anchor, name, filled in sections if filled}}

    def _explanation(self, tests: Anova | None) -> Explanation:
        """With too many predictors to describe, it still opens with all of them together."""
        fit = self._fit
        if self.focus or fit.constant_response or len(self.predictors) <= MOST_DESCRIBED:
            return explain(fit, focus=self.focus or None)
        said = explain(fit, focus=self._strongest(tests, MOST_DESCRIBED, "Sentences"))
        lead = overall_sentences(fit, self.predictors)
        topics = ("overall",) * len(lead) + said.topics
        return replace(said, sentences=lead + said.sentences, topics=topics)

    def _strongest(self, tests: Anova | None, most: int, what: str) -> list[str]:
        """The focus, or else every predictor; of too many, those with the best evidence."""
        names = list(self.focus or self.predictors)
        if len(names) <= most:
            return names
        chosen, how = names[:most], "the first"
        if tests and not self.focus:
            terms = {term.name: term.variables for term in self._fit.design.terms}
            table = tests.table.drop_nulls("p_value").drop_nans("p_value")
            order = table.sort("p_value", "statistic", descending=[False, True])["term"]
            ranked = self._behind(node for term in order for node in terms.get(term, ()))
            best = list(dict.fromkeys([*ranked, *names]))[:most]
            chosen, how = [name for name in names if name in best], "the most clearly associated"
        self._omit(
            what,
            f"These cover {most} of the {len(names):,} predictors: {how}. `focus` chooses others.",
        )
        return chosen

    def _checks(self) -> tuple[list[Verdict], Sequence[str]]:
        fit = self._fit
        if isinstance(fit, IVFit):
            self._omit(
                "Residual checks", "They rest on least squares, and this fit uses instruments."
            )
            return list(parts.instrument_verdicts(fit)), ()
        checks = self._attempt("Checks", lambda: check(fit), needs_rows=True)
        return (list(parts.verdicts(checks)), checks.notes) if checks else ([], ())

    def _picture(
        self,
        what: str,
        title: str,
        caption: str,
        kind: str,
        *,
        needs_rows: bool = False,
        **options: Any,
    ) -> Picture | None:
        def draw() -> Picture:
            return Picture(title, caption, embedded(plot(self._fit, kind, **options)))

        return self._attempt(what, draw, needs_rows=needs_rows)

    def _pictures(self, tests: Anova | None) -> Iterator[Picture | None]:
        drawn = self._strongest(tests, MOST_DRAWN, "Plots")
        if not drawn:
            return
        yield self._picture(
            "Effect plots",
            "One predictor at a time",
            f"The model's average `{self._fit.design.response}` as each predictor varies.",
            "effects",
            terms=drawn,
        )
        yield self._picture(
            "Plot of the data",
            "The data and the fit",
            "",
            "fit",
            needs_rows=True,
            terms=None if drawn == self.predictors else drawn,
        )
        yield self._picture(
            "Coefficient plot",
            "The estimates and their uncertainty",
            "An interval that crosses zero leaves the direction open.",
            "coefficients",
        )

    def _residuals(self) -> Picture | None:
        if self._fit.model == "iv":
            return None
        return self._picture(
            "Residual plots",
            "What the model leaves unexplained",
            "A sound model leaves residuals with no curve or funnel, close to the normal line, and "
            "no row far from the rest.",
            "residuals",
            needs_rows=True,
        )

    def _optimum(self, result: Optimum) -> Question:
        caption = f"The expected {result.objective} as the amounts move away from the best."
        picture = self._attempt(
            "Plot of the optimum",
            lambda: Picture("Around the best choice", caption, embedded(plot(result))),
        )
        return parts.optimum(result, picture)


def _render(**variables: Any) -> str:
    import jinja2
    from markupsafe import Markup

    def shown(value: object) -> object:
        return value if isinstance(value, Markup) else printable(str(value))

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("betahat.present"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["split_names"] = split_names
    environment.filters["unbroken"] = lambda text: _EQUATION.sub("\\1\xa0\\2\xa0", text)
    return environment.get_template("report.html").render(version=__version__, **variables)
