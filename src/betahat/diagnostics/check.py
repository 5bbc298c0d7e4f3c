"""The checks of a fit's assumptions, gathered in one table."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field

import polars as pl

from betahat.diagnostics.assumptions import least_squares_checks
from betahat.diagnostics.generalized import GeneralizedChecks
from betahat.diagnostics.multilevel import with_calls
from betahat.diagnostics.panel import panel_checks
from betahat.diagnostics.scored_shape import exogenous_scores, scored_shape
from betahat.diagnostics.vif import collinearity
from betahat.display import Section
from betahat.errors import check_count
from betahat.fit.capabilities import require
from betahat.fit.diagnosis import PROBLEM, Diagnosis
from betahat.fit.fit import Fit, check_fit
from betahat.notes import Note
from betahat.results import Titled
from betahat.wording import counted

_OF_SHAPE = frozenset({"reset", "shape"})
_SCHEMA = pl.Schema(
    {"check": str, "statistic": float, "p_value": float, "verdict": str, "advice": str}
)


@dataclass(frozen=True, eq=False, repr=False)
class Checks(Titled):
    """A row for each check: `check, statistic, p_value, verdict, advice`.

    The verdict is "ok"; "minor", for a departure that need not matter; "handled", for one that the
    fit's covariance allows for; "problem"; or "untested", where the check does not apply.

    Attributes:
        problems: The checks whose verdict is "problem".
        findings: The same rows, with each one's text and remedy apart.
    """

    problems: tuple[str, ...]
    findings: tuple[Diagnosis, ...] = field(repr=False)

    def typed_sections(self) -> Iterator[Section]:
        yield self.title
        yield self.table.with_columns(advice=pl.Series([f.advice.typed for f in self.findings]))


def check(fit: Fit, *, seed: int = 0) -> Checks:
    """Test a fit's assumptions, and say what to do about those that fail.

    The rows are `reset` (curvature: fitted² and fitted³, under the fit's covariance),
    `breusch_pagan` (unequal variance, Koenker's form), `durbin_watson` (correlation between
    neighbouring rows), `shapiro_wilk` (normality), `outliers` (the largest studentised residual,
    with Bonferroni's p-value), `influence` (the largest Cook's distance) and `collinearity` (the
    largest variance inflation). A weighted or GLS fit is checked on its whitened residuals.

    A generalised linear model has, as they apply, `shape` (a missing square or product), `link`,
    `calibration`, `overdispersion`, `variance`, `excess_zeros`, `events` (for each coefficient),
    `separation`, `influence` and `collinearity`. Other kinds of fit have checks of their own,
    and `reset` as a score test unless they have instruments. Absorbed effects add `clustering`
    (correlation within their groups) and `staggered` (negative weights, if a treatment starts at
    several times).

    Args:
        fit: A fit that still has its rows.
        seed: Chooses the 5,000 rows on which normality is tested, when there are more.
    """
    check_fit(fit, "check")
    seed = check_count("seed", seed, 0)
    with fit.rows.between_passes() if fit.rows else nullcontext():
        findings, notes = _findings(fit, seed)
    rows = [(f.check.name, f.statistic, f.p_value, f.verdict, str(f.advice)) for f in findings]
    problems = tuple(each.check.name for each in findings if each.verdict == PROBLEM)
    if _OF_SHAPE.intersection(problems) and len(problems) > 1:
        text = "A missing curve or interaction can make the other checks fail too."
        notes.append(Note("shape_first", text, "Mend it first, and check again."))
    tally = counted(len(problems), "problem") if problems else "no problems"
    title = f"Checks of the model for {fit.design.response}: {tally}"
    table = pl.DataFrame(rows, _SCHEMA, orient="row")
    return Checks(title, table, tuple(notes), problems, tuple(findings))


def _findings(fit: Fit, seed: int) -> tuple[list[Diagnosis], list[Note]]:
    """Each capability brings its own checks. Scores test the shape if nothing else has."""
    findings, notes = least_squares_checks(fit, seed) if fit.least_squares else ([], [])
    if fit.distribution:
        findings += GeneralizedChecks(fit)
    own = list(fit.own_checks())
    findings += with_calls(fit, own, seed) if fit.multilevel else own
    scores = exogenous_scores(fit)
    if not findings:
        require(scores, "`check`")
    if scores and _OF_SHAPE.isdisjoint(each.check.name for each in findings):
        findings.insert(0, scored_shape(fit, seed))
    return [*findings, *panel_checks(fit), collinearity(fit)], notes
