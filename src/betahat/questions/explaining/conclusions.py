"""The one sentence that sums up a predictor, and the comparisons behind it, for a report."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from betahat.questions.explaining.comparisons import ComparedFinding, ComparedView, Comparer
from betahat.questions.explaining.findings import Finding
from betahat.questions.explaining.sentences import turning_point
from betahat.questions.explaining.sizes import Size, Subject, constant, varying
from betahat.questions.phrasing import sentence
from betahat.wording import listing


class Conclusion(NamedTuple):
    """What a fit says of one predictor, through all its terms.

    Attributes:
        p_value: Of the test that it has no association with the response; NaN if there is none.
        sentence: How large the association is, or why that cannot be said.
        sizes: Its comparisons, for a table. Each subject says where the others are.
        remarks: The sentences on whatever those leave unsaid.
        covers: For a difference in differences, the predictors that it is made from.
    """

    name: str
    p_value: float
    sentence: str
    sizes: Sequence[Size] = ()
    remarks: Sequence[str] = ()
    covers: Collection[str] = ()


def conclusion(comparer: Comparer, compared: ComparedFinding, said: Sequence[str]) -> Conclusion:
    """From its view with the clearest interaction. `said` are the predictor's full sentences."""
    finding, views = compared.finding, [each for each in compared.views if each.comparisons]
    differ = [each.view.differs.p_value if each.view.differs else 1 for each in views]
    shown = views[int(np.nan_to_num(differ, nan=1).argmin())]
    p_values = [each.effect.p_value for each in shown.comparisons if each.effect.estimate] or [1.0]
    name, test = finding.axis.name, finding.anywhere or finding.overall
    p_value = test.p_value if test else min(p_values) * len(p_values)  # Bonferroni's bound
    if compared.unbounded or comparer.fit.perfect:
        p_value = math.nan
    if not shown.sizes:
        return Conclusion(name, p_value, said[-1], (), said)
    sizes = []
    for size, each in zip(shown.sizes, shown.comparisons, strict=True):
        where = shown.view.setting(each.group, others=not comparer.averages)
        text = sentence(size.subject.joined(" rather than ").rstrip(","), where).removesuffix(".")
        sizes.append(size._replace(subject=Subject(text)))
    brief = _brief(comparer, finding, shown)
    return Conclusion(name, p_value, brief, sizes, list(turning_point(comparer.fit, finding)))


def _brief(comparer: Comparer, finding: Finding, shown: ComparedView) -> str:
    """In an interaction, the largest comparison at the two ends of the moderator's range."""
    view, sizes = shown.view, [size._replace(ratio=None) for size in shown.sizes]
    if not (moderator := view.moderator):
        varies = f" That varies with {listing(finding.partners, most=4)}." * bool(finding.partners)
        return sentence(constant(comparer.measure, finding, sizes)) + varies
    grid = np.reshape([size.effect.estimate for size in sizes], (moderator.size, -1))
    pair = int(np.abs(grid).sum(axis=0).argmax())
    ends = [0, moderator.size - 1]
    if moderator.levels and np.ptp(grid[:, pair]):
        ends = sorted([int(grid[:, pair].argmin()), int(grid[:, pair].argmax())])
    chosen = [sizes[end * len(finding.ends) + pair] for end in ends]
    unit = comparer.suffix(moderator.name)
    told = varying(comparer.measure, finding, chosen, moderator.take(ends), unit)
    doubt = view.differs and view.differs.p_value >= 1 - comparer.level
    return sentence(told, "though the gap between those could be chance" if doubt else "")
