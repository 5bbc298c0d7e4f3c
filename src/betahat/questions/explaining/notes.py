"""The notes that tell a reader how to take a fit's sentences."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from betahat.design.weights import PRECISION
from betahat.fit.fit import Fit
from betahat.notes import Advice, Note, command, option
from betahat.questions.causes import carry_over_notes, causal_note
from betahat.questions.explaining.comparisons import ComparedFinding, Comparer
from betahat.questions.explaining.differences import PARALLEL_TRENDS, Statement
from betahat.questions.outcome import chance_of
from betahat.wording import percent

# With this many comparisons, the reader is reminded of what chance alone would show.
_MANY = 10


def reading_notes(
    comparer: Comparer,
    names: Sequence[str],
    described: Sequence[ComparedFinding],
    differences: Sequence[Statement],
    *,
    unclear: bool,
) -> Iterator[Note]:
    """For the predictors `names`. `unclear` is whether the overall test was told as unclear."""
    fit, alpha = comparer.fit, 1 - comparer.level
    intervals = sum(len(each.stated) for each in described) + len(differences)
    if comparer.averages:
        yield from comparer.averages.notes() if intervals else ()
    else:
        yield from _on_scale(comparer)
    if differences:
        yield PARALLEL_TRENDS
    if any(map(_quotes_typical_values, described)):
        values = "its 10th, 50th and 90th percentiles"
        if fit.rows is None:
            values = "its mean and a standard deviation to either side"
        text = f"The values quoted for a numeric predictor are {values}, rounded."
        yield Note("typical_values", text)
    yield from _on_errors(fit)
    yield from carry_over_notes(fit, names)
    if unclear or any(_is_unclear(each, alpha) for each in described):
        yield Note(
            "unclear",
            "An unclear result is not evidence of absence: the interval shows how large an "
            "association the data allow.",
        )
    if intervals >= _MANY:
        yield Note(
            "many_intervals",
            f"Each of the {intervals:,} intervals stands alone, so about {percent(alpha)} of them "
            "will miss by chance.",
            Advice("`intervals` and `contrasts`", "`betahat means --contrasts`")
            + " can allow for that.",
        )
    if endogenous := [name for name in names if name in comparer.endogenous]:
        yield causal_note(fit, endogenous)
    if rest := [name for name in names if name not in endogenous]:
        yield causal_note(fit, rest if len(rest) == 1 else ())


def _on_scale(comparer: Comparer) -> Iterator[Note]:
    outcome, link = comparer.outcome, comparer.fit.link
    if outcome.geometric:
        yield Note(
            "geometric_mean",
            f"The response is logged, so differences are percentages of typical {outcome.name}: "
            "its geometric mean.",
        )
    elif not (link.linear or outcome.logged):
        call = command("what_if") + " with " + option("scale", "response")
        remedy = f"For `{link.name}` itself, use " + call + "."
        yield Note("model_scale", f"Differences are in {outcome.name}.", remedy)


def _on_errors(fit: Fit) -> Iterator[Note]:
    if not fit.covariance.classical:
        text = f"Intervals and tests use these standard errors: {fit.covariance.description}."
        yield Note("covariance", text)
    elif (
        fit.weights
        and fit.weight_type is PRECISION
        and not chance_of(fit)
        and "precision_weights" not in {note.code for note in fit.caveats}
    ):
        text = "Intervals take the weights as inverse variances, which survey weights are not."
        yield Note("precision_weights", text)


def _quotes_typical_values(compared: ComparedFinding) -> bool:
    moderators = (each.view.moderator for each in compared.views if each.comparisons)
    return compared.finding.shape == "curve" or any(m and not m.levels for m in moderators)


def _is_unclear(compared: ComparedFinding, alpha: float) -> bool:
    """Whether one of its sentences says that a test or an interval is unclear."""
    tests = [each.view.differs for each in compared.views]
    tests += [] if compared.unbounded else [compared.finding.overall]
    return any(test and test.p_value >= alpha for test in tests) or any(
        each.effect.low <= 0 <= each.effect.high and not each.vanishes for each in compared.stated
    )
