"""A report's first screen: which predictors matter, by how much, and the caveat that counts."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from betahat.diagnostics.fitted_cells import FittedCells
from betahat.fit.diagnosis import PROBLEM, Diagnosis
from betahat.fit.fit import Fit
from betahat.notes import Note
from betahat.questions.explaining.conclusions import Conclusion
from betahat.questions.outcome import chance_of
from betahat.questions.phrasing import explained, sentence
from betahat.questions.vocabulary import Vocabulary
from betahat.wording import amount, counted, listing

_MOST_NAMED, _MOST_SIZED = 6, 4
# Among this many predictors, one that is clear by chance alone is to be expected.
_MANY = 10
# Notes that say how the rows were taken, and give no reason to doubt the answer.
_ROUTINE = {"missing_values", "zero_weights", "lag_step", "bounded_df", "respelled", "singletons"}
_ROUTINE |= {"absorbed_term"}
# A p-value within this factor of the threshold is told as weaker evidence.
_WEAK = 5
# What a causal reading needs, the most particular first.
_ASSUMED = ("parallel_trends", "instruments_assumed", "association")


def title(fit: Fit, names: Sequence[str], vocabulary: Vocabulary) -> str:
    """A question, since to name the predictors after "association" would prejudge it."""
    response = vocabulary.label(fit.link.name) or "the response"
    if not names:
        return f"The {fit.link.average} of {response}"
    others = listing(map(vocabulary.label, names), quote="")
    if len(names) > 4 or len(others) > 60:
        others = counted(len(names), "predictor")
    return f"How does {response} vary with {others}?"


def facts(fit: Fit, checks: Sequence[Diagnosis]) -> Iterator[tuple[str, str]]:
    """The figures under the title. Those that a kind of fit would make misleading are left out."""
    yield "Rows used", f"{fit.n:,}"
    squares = fit.least_squares
    r2 = squares.r2 if squares and not (squares.whitened or squares.demeaned) else math.nan
    if fit.constant is not None and fit.df_model and r2 >= 0:
        yield "Variation explained", explained(r2)
    if chance_of(fit) and fit.rows:
        cells = FittedCells.of(fit, "`report`")
        events = cells.observed.sum()
        yield "Events", f"{events:,.0f} ({amount(100 * events / cells.weight.sum(), 3)}%)"
    if checks:
        problems = sum(each.verdict == PROBLEM for each in checks)
        yield "Checks", counted(problems, "problem") if problems else "No problems"


def _split(fit: Fit, found: Sequence[Conclusion]) -> tuple[list[Conclusion], list[Conclusion]]:
    """The predictors that are clearly associated, the clearest first, and those that are not."""
    alpha = 1 - fit.level
    clear = sorted((each for each in found if each.p_value < alpha), key=lambda each: each.p_value)
    return clear, [each for each in found if each.p_value >= alpha]


def verdict(fit: Fit, found: Sequence[Conclusion], others: bool) -> str:
    """Which predictors matter and which show nothing. The model may have `others` besides."""
    associated, rest = _split(fit, found)
    clear = [each.name for each in associated if each.p_value * _WEAK < 1 - fit.level]
    weak, unclear = [each.name for each in associated[len(clear) :]], [each.name for each in rest]
    response = f"the {chance}" if (chance := chance_of(fit)) else f"`{fit.link.name}`"
    response = response if fit.link.name else "the response"
    allowing = "once the other predictors are allowed for" * (others or len(found) > 1)
    said = []
    if clear:
        who = listing(clear, most=_MOST_NAMED)
        verb = "are each" if len(clear) > 1 else "is"
        said.append(sentence(f"{who} {verb} clearly associated with {response}"))
    if weak:
        who = listing(weak, most=_MOST_NAMED)
        text = f"there is some evidence of an association of {who} with {response}"
        said.append(sentence(f"the evidence for {who} is weaker" if clear else text))
    if unclear:
        who = listing(unclear, last="or", most=_MOST_NAMED)
        link = f"for {who}" if associated else f"of {who} with {response}"
        said.append(sentence(f"the data show no clear association {link}", allowing))
    return " ".join(said)


def sizes(fit: Fit, found: Sequence[Conclusion]) -> list[str]:
    """How much: for the clearest and the untested, or else for those that show nothing."""
    clear, unclear = _split(fit, found)
    untested = [each for each in found if math.isnan(each.p_value)]
    chosen = [*untested[:1], *clear, *untested[1:]] or unclear
    said = [each.sentence for each in chosen[:_MOST_SIZED]]
    if rest := [each.name for each in chosen[_MOST_SIZED:]]:
        said.append(f"The next section also covers {listing(rest, most=_MOST_NAMED)}.")
    return said


def caveats(
    fit: Fit,
    found: Sequence[Conclusion],
    checks: Sequence[Diagnosis],
    notes: Sequence[Note],
    doubts: Sequence[str],
) -> Iterator[str]:
    """The reasons for doubt, the gravest first. `doubts` are those of the what-ifs and optima."""
    reading = fit.rows.source.notes if fit.rows else ()
    yield from (n.text for n in fit.caveats if n.code not in _ROUTINE and n not in reading)
    if failed := [each for each in checks if each.verdict == PROBLEM]:
        which = "one of its checks" if len(failed) == 1 else f"{len(failed)} of its checks"
        yield f"The model fails {which}, so these numbers may mislead. {failed[0].text}"
    yield from (note.text for note in fit.notes if note.code == "overlap")
    yield from doubts
    doubtful = [
        each for each in _split(fit, found)[0] if each.p_value * len(found) >= 1 - fit.level
    ]
    if len(found) >= _MANY and doubtful:
        yield (
            "Among so many predictors, some seem associated by chance alone. That could account "
            f"for {listing((each.name for each in doubtful), most=_MOST_NAMED)}."
        )
    for code in _ASSUMED if found else ():
        yield from (note.text for note in notes if note.code == code)
