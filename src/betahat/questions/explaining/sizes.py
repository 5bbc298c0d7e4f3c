"""Several comparisons in one sentence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from betahat.inference.marginal.axes import Axis
from betahat.questions.explaining.findings import Finding
from betahat.questions.outcome import Difference, Outcome
from betahat.questions.phrasing import ratio_figures


class Subject(NamedTuple):
    """What is compared: a change such as "each 10% increase in `x`", or two kinds of row."""

    text: str
    baseline: str = ""

    def joined(self, by: str = " than ") -> str:
        return by.join(filter(None, self))


class Size(NamedTuple):
    """One comparison, as a reader is told it.

    Attributes:
        effect: The difference, on the scale of the `Outcome` that tells it.
        ratio: The name of the model's own ratio, and the same comparison as that.
    """

    subject: Subject
    effect: Difference
    ratio: tuple[str, Difference] | None = None

    @property
    def aside(self) -> str:
        if not self.ratio:
            return ""
        return "{} {}, {} to {}".format(self.ratio[0], *ratio_figures(self.ratio[1][:3]))


def _amounts(outcome: Outcome, sizes: Sequence[Size], places: Sequence[str]) -> str:
    """Each size with its place. Only the first names its interval."""
    *most, last = (
        f"{outcome.brief(size.effect, size.aside, named=not k)} {place}"
        for k, (size, place) in enumerate(zip(sizes, places, strict=True))
    )
    return ", ".join([*most, f"and {last}"]) if most else last


def _verb(sizes: Sequence[Size]) -> str:
    return "is" if all(size.effect.clear for size in sizes) else "is estimated to be"


def _lead(finding: Finding, size: Size, by: str = " than ") -> str:
    return "for " * finding.straight + size.subject.joined(by).rstrip(",")


def varying(
    outcome: Outcome, finding: Finding, sizes: Sequence[Size], moderator: Axis, unit: str
) -> str:
    """The clause on one comparison at each value of a moderator."""
    first, *rest = moderator.labels
    places = [
        f"where `{moderator.name}` is {first}{unit}",
        *(f"where it is {x}{unit}" for x in rest),
    ]
    lead = _lead(finding, sizes[0], " rather than ")
    return f"{lead}, {outcome.average} {_verb(sizes)} {_amounts(outcome, sizes, places)}"


def constant(outcome: Outcome, finding: Finding, sizes: Sequence[Size]) -> str:
    """The clause on all the comparisons of a predictor that is in no interaction."""
    axis, start = finding.axis, f"{outcome.average} {_verb(sizes)}"
    if len(sizes) == 1:
        return f"{start} {_amounts(outcome, sizes, [_lead(finding, sizes[0])])}"
    pairs = zip(finding.starts, finding.ends, strict=True)
    if finding.shape == "curve":
        later = [f"from {axis.labels[a]} to {axis.labels[b]}" for a, b in pairs][1:]
        return f"{start} {_amounts(outcome, sizes, [_lead(finding, sizes[0]), *later])}"
    places = [f"for {axis.labels[end]}" for _, end in pairs]
    reference = f"compared with where `{axis.name}` is {axis.labels[0]}"
    return f"{reference}, {start} {_amounts(outcome, sizes, places)}"
