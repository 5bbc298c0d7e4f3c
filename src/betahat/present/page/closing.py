"""A report's closing part, for the analyst: the checks, their remedies and the method."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from betahat.fit.diagnosis import OK, PROBLEM, Diagnosis
from betahat.fit.fit import Fit
from betahat.present.page.blocks import Paragraph, ReportBlock, Topics
from betahat.wording import listing, number, p_clause, percent, typeset

# A finding's own remedy is a call, and a report shows no code. These say the same in words.
_SHAPE = "Add the missing curve or interaction, or transform a variable, and check again."
_ROBUST = "Use robust standard errors, or model the spread."
_ROWS = "Check those rows for mistakes, and compare with a fit that leaves them out."
_REMEDIES = {
    "reset": _SHAPE,
    "shape": _SHAPE,
    "calibration": _SHAPE,
    "link": "Look for a missing term, or try another link.",
    "breusch_pagan": _ROBUST,
    "variance": _ROBUST,
    "durbin_watson": "Use standard errors that allow for the correlation, or model it.",
    "clustering": "Cluster the standard errors by group.",
    "shapiro_wilk": "Transform the response, or bootstrap the intervals.",
    "outliers": _ROWS,
    "influence": _ROWS,
    "collinearity": "Test the overlapping predictors together, or keep only one of them.",
    "overdispersion": "Use a quasi-likelihood or negative binomial model.",
    "excess_zeros": "Try a negative binomial model, or model the zeros separately.",
    "events": "Use fewer terms, or Firth's penalised likelihood.",
    "separation": "Use Firth's penalised likelihood, or merge sparse levels.",
    "weak_instruments": "Rely on the Anderson–Rubin interval, or find stronger instruments.",
    "sargan": "Reconsider whether each instrument affects the response in some other way.",
    "group_effects": "Look for unusual groups, or for a predictor that tells them apart.",
    "groups": "Treat so few groups as a factor, unless the question is about other groups.",
    "tail_rows": "Fit a quantile nearer the middle, or use fewer terms.",
    "staggered": "Estimate the effect separately for each starting time.",
}


def checks(findings: Sequence[Diagnosis]) -> Topics:
    """Each check's question, evidence and finding. Those that failed come first."""
    items = []
    for found in sorted(findings, key=lambda each: (each.verdict != PROBLEM, each.verdict == OK)):
        evidence = [p_clause(found.p_value)] if found.p_value is not None else []
        if found.statistic is not None:
            evidence.insert(0, f"{found.check.statistic} {typeset(number(found.statistic, 3))}")
        remedy = _REMEDIES.get(found.check.name, "") * (found.verdict == PROBLEM)
        said = (
            found.check.question,
            f"({', '.join(evidence)})" * bool(evidence),
            found.text,
            remedy,
        )
        items.append((found.verdict, " ".join(filter(None, said))))
    return Topics(items, "checks")


def method(fit: Fit) -> Iterator[ReportBlock]:
    """Enough to fit the model again, in the words of its printed summary."""
    head, *rest = (part.split("\n") for part in fit.sections() if isinstance(part, str))
    formula, *how = head
    # The folders stay out: they say nothing to a reader, and may say too much.
    files = listing((Path(file).name for file in fit.input_files), quote="", most=4)
    parts = {
        "Data": [files],
        "Estimation": how,
        "Fit": [line for lines in rest for line in lines],
        "Notes": [note.text for note in fit.caveats],
        "Intervals": [
            f"If the model is right, {percent(fit.level)} of intervals made this way hold the true "
            "value. They allow for chance, and not for a wrong model or unrepresentative data."
        ],
    }
    yield Paragraph(formula, "formula", "Model")
    yield Topics([(label, "\n".join(lines)) for label, lines in parts.items() if any(lines)])
